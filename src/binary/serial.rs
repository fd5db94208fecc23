//! Proof that a program has no MPI, and cannot load or start one.

use std::io::Read;
use std::path::Path;
use std::sync::LazyLock;

use regex::bytes::Regex;

use super::{FileKind, Loader, mpi::starts_with_any, names::KNOWN_NAMES};
use crate::diagnostic::OkOrLog;
use crate::host::{Environment, look};

/// Matches MPI's own names, which a statically linked copy keeps in its messages even when stripped, and
/// the calls by which a program becomes an interpreter or a wrapper.
static MPI_SYMBOLS: LazyLock<Regex> = LazyLock::new(|| {
    let symbols = r"(?-u)(?:MPI_Init|mpi_init|MPI_INIT|MPI_Session_init|PMIx?_Init|PMI2_Init)|\x00(?:dlm?open|exec[lv]p?e?|posix_spawnp?)\x00";
    Regex::new(symbols).expect("this pattern is valid")
});
/// Blocks of a file overlap by more than the longest symbol, so that none is cut in two.
const OVERLAP: usize = 32;

/// Returns false in any doubt: for a script, a static program, or a program with a missing library.
pub fn lacks_mpi(program: &Path, environment: &Environment) -> bool {
    let loader = Loader::new(environment);
    let Some(report) = loader.inspect_linking(program).ok_or_log() else { return false };
    // Compilers' and GPUs' run-time libraries load plugins of their own, and none of those is MPI.
    let is_runtime = |name: &str| starts_with_any(name, &KNOWN_NAMES.runtimes);
    let mut libraries =
        report.libraries.iter().filter(|it| !is_runtime(&it.name) && !it.needs_gpu_driver());
    let is_clean = |path: &Path| has_mpi_symbol(path).ok_or_log() == Some(false);
    // An interpreter's program may be no more than a call of its library.
    let is_plain = |path: &Path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        !starts_with_any(&name, &KNOWN_NAMES.interpreters)
            && (look::is_of_the_system(path) || is_clean(path))
    };
    report.kind == FileKind::Program
        && report.mpi.is_empty()
        && is_clean(program)
        && libraries.all(|library| library.path.as_deref().is_some_and(is_plain))
}

fn has_mpi_symbol(path: &Path) -> std::io::Result<bool> {
    let (mut file, mut bytes) = (fs_err::File::open(path)?, Vec::new());
    while file.by_ref().take(4 << 20).read_to_end(&mut bytes)? > 0 {
        if MPI_SYMBOLS.is_match(&bytes) {
            return Ok(true);
        }
        bytes.drain(..bytes.len().saturating_sub(OVERLAP));
    }
    Ok(false)
}
