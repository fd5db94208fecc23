use std::io::Write;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use tempfile::TempDir;

use super::*;
use crate::host::Command;

fn bash(folder: &Path, script: &str) {
    let bash = Command::new("bash", &Environment::of_this_process()).dir(folder);
    bash.args(["-e", "-c", script]).read(Duration::from_secs(300)).unwrap();
}

/// A small library with these sections added.
fn library_with(sections: &[(&str, Vec<u8>)]) -> (TempDir, std::path::PathBuf) {
    let folder = TempDir::new().unwrap();
    let mut script = "echo 'int puts(); int f() { return puts(); }' >a.c
        gcc -w -fno-builtin -shared -fPIC -s -Wl,-z,noseparate-code,-rpath,'$ORIGIN',--default-symver a.c -o a.so"
        .to_owned();
    for (name, contents) in sections {
        std::fs::write(folder.path().join(name), contents).unwrap();
        script += &format!("; objcopy --add-section {name}={name} a.so");
    }
    bash(folder.path(), &script);
    let path = folder.path().join("a.so");
    (folder, path)
}

fn bundle(arch: &str) -> Vec<u8> {
    let name = format!("hipv4-amdgcn-amd-amdhsa--{arch}");
    let numbers = [1, 56 + name.len() as u64, 0, name.len() as u64].map(u64::to_le_bytes).concat();
    [b"__CLANG_OFFLOAD_BUNDLE__", &numbers[..], name.as_bytes()].concat()
}

/// As LLVM's manual lays out each version, with zlib.
fn compressed(version: u16, bundle: &[u8]) -> Vec<u8> {
    let mut packed = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::best());
    packed.write_all(bundle).unwrap();
    let packed = packed.finish().unwrap();
    let sizes = match version {
        1 => vec![0; 4],
        2 => [24 + packed.len() as u32, 0].map(u32::to_le_bytes).concat(),
        _ => [32 + packed.len() as u64, 0].map(u64::to_le_bytes).concat(),
    };
    [b"CCOB", &version.to_le_bytes()[..], &[0; 2], &sizes, &[0; 8], &packed].concat()
}

fn fatbin(kind: u16, arch: u32) -> Vec<u8> {
    let mut entry = [0; 64];
    entry[..2].copy_from_slice(&kind.to_le_bytes());
    entry[4] = 64;
    entry[28..32].copy_from_slice(&arch.to_le_bytes());
    [b"\x50\xed\x55\xba\x01\x00\x10\x00", &64_u64.to_le_bytes()[..], &entry].concat()
}

fn report_of(section: &str, contents: Vec<u8>) -> BinaryReport {
    let (_folder, path) = library_with(&[(section, contents)]);
    inspect(&path, &Environment::default()).unwrap()
}

#[test]
fn reads_each_version_of_compressed_bundles() {
    let all = [(1, "gfx906"), (2, "gfx908"), (3, "gfx90a")]
        .map(|(version, arch)| [compressed(version, &bundle(arch)), vec![0; 999]].concat());
    let report = report_of(".hip_fatbin", all.concat());
    assert_eq!(report.targets_of(&report.file), "gfx906, gfx908, gfx90a");
    assert!(matches!(report.fit("gfx942"), GpuSupport::No(_)));
}

#[test]
fn code_that_cannot_be_read_is_never_a_mismatch() {
    let cut_short = [fatbin(2, 75), fatbin(2, 80)[..40].to_vec()].concat();
    let portable = [bundle("gfx908"), bundle("amdgcnspirv")].concat();
    let newer = [bundle("gfx908"), compressed(4, &bundle("gfx90a"))].concat();
    for (section, contents, arch) in [
        (".nv_fatbin", cut_short, "sm_80"),
        (".nv_fatbin", fatbin(8, 80), "sm_80"),
        (".hip_fatbin", portable, "gfx90a"),
        (".hip_fatbin", newer, "gfx90a"),
        ("__CLANG_OFFLOAD_BUNDLE__sycl-spir64", vec![1], "gfx90a"),
    ] {
        assert!(
            matches!(report_of(section, contents).fit(arch), GpuSupport::Unknown(_)),
            "{section}"
        );
    }
}

#[test]
fn the_cache_that_ldconfig_writes_is_read() {
    let root = TempDir::new().unwrap();
    bash(
        root.path(),
        "mkdir -p etc opt/mpi; echo 'int f() {}' >f.c; echo /opt/mpi >etc/ld.so.conf
         gcc -shared -nostdlib f.c -Wl,-soname,libmpi.so.12 -o opt/mpi/libmpi.so.12
         unshare -r /sbin/ldconfig -r . || /sbin/ldconfig -r .",
    );
    let cache = cache::LoaderCache::read(&root.path().join("etc/ld.so.cache"));
    assert_eq!(cache.paths("libmpi.so.12"), [Path::new("/opt/mpi/libmpi.so.12")]);
    assert!(cache.paths("libmpi.so").is_empty());
}

#[test]
fn a_damaged_file_gets_an_answer_or_a_refusal() {
    let hip = [bundle("gfx908"), compressed(2, &bundle("gfx90a"))].concat();
    let (_folder, path) = library_with(&[(".hip_fatbin", hip), (".nv_fatbin", fatbin(2, 80))]);
    let whole = std::fs::read(&path).unwrap();
    let byte = prop_oneof![Just(0), Just(0xff), any::<u8>()];
    let changes = prop::collection::vec((0..whole.len(), 1..9_usize, byte), 1..12);
    let cases = (changes, prop::option::weighted(0.1, 0..whole.len()));
    let config = ProptestConfig::with_cases(1500);
    let mut runner = TestRunner::new_with_rng(config, TestRunner::deterministic().new_rng());
    let survived = runner.run(&cases, |(changes, length)| {
        let mut bytes = whole.clone();
        for (at, run, value) in changes {
            bytes.iter_mut().skip(at).take(run).for_each(|byte| *byte = value);
        }
        bytes.truncate(length.unwrap_or(whole.len()));
        std::fs::write(&path, bytes).unwrap();
        match inspect(&path, &Environment::default()) {
            Ok(report) => {
                prop_assert!(
                    report.fit("sm_0") != GpuSupport::Native || !report.gpu_code.is_empty()
                )
            }
            Err(error) => prop_assert!(error.message().starts_with("cannot inspect")),
        }
        Ok(())
    });
    survived.unwrap();
}
