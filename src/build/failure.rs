//! The message for a build that failed.

use std::path::Path;

use crate::diagnostic::Error;
use crate::explain;
use crate::site::Site;

/// Shows the first real error, which is seldom among the log's last lines.
pub fn describe(name: &str, status: i32, log: &Path, site: &Site) -> Error {
    let mut error = Error::new(format!("the build of {name} failed with status {status}"));
    let explanation = explain::file(log, Some(site)).ok();
    let excerpt = explanation.as_ref().and_then(|explanation| explanation.first_error.as_ref());
    let lines = excerpt.map(|excerpt| {
        excerpt.lines.iter().map(|(_, text)| text.as_str()).collect::<Vec<_>>().join("\n")
    });
    error = error.quoting(lines.or_else(|| crate::host::files::tail(log)).unwrap_or_default());
    if let Some(cause) = explanation.as_ref().and_then(|explanation| explanation.causes.first()) {
        error = error.hint(cause.as_hint());
    }
    error.hint(format!("the whole log is {}", log.display()))
}

/// Whether a small file no longer fits in `folder`, for lack of space or of quota.
pub fn is_out_of_space(folder: &Path) -> bool {
    use std::io::ErrorKind::{QuotaExceeded, StorageFull};
    let probe = crate::host::files::temporary_beside(&folder.join("probe"));
    let written = std::fs::write(&probe, vec![1; 1 << 18]);
    let _ = std::fs::remove_file(probe);
    written.is_err_and(|error| matches!(error.kind(), StorageFull | QuotaExceeded))
}
