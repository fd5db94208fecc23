//! Proof that a program has no MPI, and cannot load or start one.

use std::io::Read;
use std::path::Path;
use std::sync::LazyLock;

use regex::bytes::Regex;

use super::{FileKind, Loader};
use crate::host::{Environment, look};

/// A name of MPI's own, which a statically linked copy keeps in its messages even when it is stripped,
/// or a call by which a program becomes an interpreter or a wrapper.
static SIGNS: LazyLock<Regex> = LazyLock::new(|| {
    let signs = r"(?-u)(?:MPI_Init|mpi_init|MPI_INIT|MPI_Session_init|PMIx?_Init|PMI2_Init)|\x00(?:dlm?open|exec[lv]p?e?|posix_spawnp?)\x00";
    Regex::new(signs).expect("this pattern is valid")
});
/// Longer than any of the signs.
const OVERLAP: usize = 32;

/// False wherever there is a doubt: for a script, a static program or one whose libraries are not all here.
pub fn lacks_mpi(program: &Path, environment: &Environment) -> bool {
    let Ok(report) = Loader::new(Path::new("/"), environment).inspect_linking(program) else {
        return false;
    };
    // Compilers' and GPUs' run-time libraries load plugins of their own, and none of those is MPI.
    let is_runtime =
        |name: &str| super::knowledge::KNOWLEDGE.runtimes.iter().any(|it| name.starts_with(it));
    let libraries =
        report.libraries.iter().filter(|it| !is_runtime(&it.name) && !it.awaits_driver());
    let is_clean = |path: &Path| has_sign(path).is_ok_and(|has| !has);
    let is_plain =
        |path: &Path| !is_interpreter(path) && (look::is_of_the_system(path) || is_clean(path));
    report.kind == FileKind::Program && report.mpi.is_empty() && is_clean(program) && { libraries }
        .all(|library| library.path.as_deref().is_some_and(is_plain))
}

/// An interpreter's program may be no more than a call of its library.
fn is_interpreter(library: &Path) -> bool {
    let name = library.file_name().unwrap_or_default().to_string_lossy();
    super::knowledge::KNOWLEDGE.interpreters.iter().any(|start| name.starts_with(start))
}

fn has_sign(path: &Path) -> std::io::Result<bool> {
    let (mut file, mut bytes) = (std::fs::File::open(path)?, Vec::new());
    while file.by_ref().take(4 << 20).read_to_end(&mut bytes)? > 0 {
        if SIGNS.is_match(&bytes) {
            return Ok(true);
        }
        bytes.drain(..bytes.len().saturating_sub(OVERLAP));
    }
    Ok(false)
}
