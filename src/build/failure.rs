//! The message for a build that failed.

use std::path::Path;

use crate::diagnostic::{Error, OkOrLog};
use crate::explain;
use crate::host::files;
use crate::site::Site;

/// Shows the first real error, which is seldom among the log's last lines.
pub fn describe(name: &str, status: i32, log: &Path, site: &Site) -> Error {
    let explanation = explain::file(log, Some(site)).ok_or_log();
    let excerpt = explanation.as_ref().and_then(|it| it.first_error.as_ref());
    let lines =
        excerpt.map(|it| Vec::from_iter(it.lines.iter().map(|(_, text)| &**text)).join("\n"));
    let error = error!("the build of {name} failed with status {status}")
        .quoting(lines.or_else(|| files::tail(log)).unwrap_or_default());
    let cause = explanation.iter().filter_map(|it| Some(it.causes.first()?.as_hint()));
    cause.fold(error, Error::hint).hint(format!("the whole log is {}", log.display()))
}

/// Whether a small file no longer fits in `folder`, for lack of space or of quota.
pub fn is_out_of_space(folder: &Path) -> bool {
    use std::io::ErrorKind::{QuotaExceeded, StorageFull};
    let probe = files::temporary_beside(&folder.join("probe"));
    let written = std::fs::write(&probe, vec![1; 1 << 18]);
    fs_err::remove_file(probe).ok_or_log();
    written.is_err_and(|error| matches!(error.kind(), StorageFull | QuotaExceeded))
}
