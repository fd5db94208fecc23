//! The message for a build that failed.

use std::path::Path;

use super::tree::Tree;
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

/// Whether the build in `tree` has met a full quota, or a small file no longer fits there. A tool that
/// fails may have made room again by removing its output.
pub fn is_out_of_space(tree: &Tree) -> bool {
    let probe = files::temporary_beside(&tree.folder.join("probe"));
    let written = files::write_atomic(&probe, vec![1; 1 << 18]);
    fs_err::remove_file(probe).ok_or_log();
    written.is_err_and(|error| error.lacks_room())
        || files::tail(&tree.log()).is_some_and(|it| it.contains("Disk quota exceeded"))
}
