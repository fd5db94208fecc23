//! ELF files, static libraries, and the GPU code in them.

use super::{SCRATCH, accepted, as_file};
use crate::binary::Loader;
use crate::host::Environment;

const SECTIONS: [&str; 4] = [".nv_fatbin", "__nv_relfatbin", ".hip_fatbin", ".llvm.offloading"];

/// Input that is no ELF file or archive is taken for GPU code, and wrapped in one.
pub fn binary(input: &[u8]) -> bool {
    let is_whole = input.starts_with(b"\x7fELF") || input.starts_with(b"!<arch>");
    as_file("binary", &if is_whole { input.to_vec() } else { wrapped(input) });
    // With its folder for a root, the only library that it can find is itself.
    let environment = Environment::default();
    let mut loader = Loader::new(&environment);
    loader.root = SCRATCH.with(|root| root.path().into());
    let Some(report) = accepted(loader.inspect("/binary".as_ref())) else { return false };
    let _ = ["sm_80", "gfx90a:xnack+"].map(|gpu| report.fit(gpu));
    serde_json::to_string(&report).is_ok() && !report.gpu_code.is_empty()
}

/// An object file in which each section for GPU code holds `code`.
fn wrapped(code: &[u8]) -> Vec<u8> {
    const HEADER: usize = 64;
    let names = SECTIONS.join("\0") + "\0";
    let count = SECTIONS.len() + 2;
    let names_at = HEADER * (1 + count);
    let mut file = vec![0; names_at];
    let mut put = |at: usize, width: usize, value: usize| {
        file[at..at + width].copy_from_slice(&value.to_le_bytes()[..width]);
    };
    // The type, the place and length of the section table, and the section that holds the names.
    for (at, value) in [(16, 1), (40, HEADER), (60, count), (62, 1)] {
        put(at, 2, value);
    }
    let with_code =
        SECTIONS.map(|it| (names.find(it).unwrap(), names_at + names.len(), code.len()));
    let sections = [(names.len() - 1, names_at, names.len())].into_iter().chain(with_code);
    for ((name, offset, length), at) in sections.zip((2 * HEADER..).step_by(HEADER)) {
        put(at, 4, name);
        put(at + 4, 4, 1);
        put(at + 24, 8, offset);
        put(at + 32, 8, length);
    }
    file[..6].copy_from_slice(b"\x7fELF\x02\x01");
    [&file, names.as_bytes(), code].concat()
}
