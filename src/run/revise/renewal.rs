//! The inputs that a run gets anew. A job that goes on from a checkpoint copies none itself.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::commit::{LEFTOVERS, has_checkpoint};
use super::leftovers::{is_in_data, leftovers};
use crate::diagnostic::{Result, console};
use crate::host::{Readers, files, glob, readers};
use crate::job::names;
use crate::record::{Events, Record, Run};

/// An input that is not as the run had it.
pub enum Renewal {
    /// The frozen file or folder `from` belongs at `to` in the run's folder.
    Copy {
        from: PathBuf,
        to: PathBuf,
    },
    Link {
        from: PathBuf,
        to: PathBuf,
    },
}

/// Puts in `staging` the files that the folder of `run` needs for its `new` record. Its checkpoint and
/// the files of its metrics stay as they are, and so does each file that only the job has changed.
pub fn stage(renewals: &[Renewal], run: &Run, new: &Record, staging: &Path) -> Result<()> {
    let mut leftovers = leftovers(renewals, run, new);
    if renewals.is_empty()
        && leftovers.is_empty()
        && new.inputs == run.record.inputs
        && new.checkpoint() == run.record.checkpoint()
    {
        return Ok(());
    }
    let has_started = Events::read(&run.dir).all_attempts().any(|it| it.command_time.start > 0);
    let goes_on = has_started && has_checkpoint(run, new.checkpoint());
    let of_metrics = new.expectations.values().filter_map(|metric| metric.file.as_deref());
    let patterns =
        [new.checkpoint(), run.record.checkpoint()].into_iter().flatten().chain(of_metrics);
    let results = Vec::from_iter(patterns.flat_map(|it| glob::matching(&run.dir.join(it))));
    let is_result = |name: &Path| {
        let place = run.dir.join(name);
        goes_on
            && !is_in_data(run, name)
            && results.iter().any(|it| place.starts_with(it) || it.starts_with(&place))
    };
    leftovers.retain(|name| !is_result(name));
    let list = leftovers.iter().map(|name| name.as_os_str().as_bytes());
    files::write_atomic(&staging.join(LEFTOVERS), Vec::from_iter(list).join(&0))?;
    let place_for = |name: &Path| {
        let place = staging.join(name);
        fs_err::create_dir_all(place.parent().unwrap_or(staging)).map(|()| place)
    };
    for renewal in renewals {
        let (from, to) = match renewal {
            Renewal::Copy { from, to } if goes_on => (from, to),
            Renewal::Link { from, to }
                if run.dir.join(to).read_link().ok().as_ref() != Some(from) && !is_result(to) =>
            {
                fs_err::os::unix::fs::symlink(from, place_for(to)?)?;
                continue;
            }
            // The job would copy into what the link leads to.
            Renewal::Copy { to, .. } if run.dir.join(to).is_symlink() => {
                files::remove(&run.dir.join(to))?;
                continue;
            }
            _ => continue,
        };
        for entry in WalkDir::new(from) {
            let entry = entry.map_err(std::io::Error::from)?;
            let inner = entry.path().strip_prefix(from).unwrap_or(Path::new(""));
            let name: PathBuf = to.join(inner).components().collect();
            let (present, is_inside) = (run.dir.join(&name), entry.depth() > 0);
            let is_as_before = || {
                let mut frozen = run.record.holds.iter().filter(|it| it.parent() == from.parent());
                frozen.any(|old| files::are_same(&old.join(inner), entry.path()))
            };
            let is_other_input = || {
                new.inputs.iter().any(|it| {
                    it.name != *to && it.name.starts_with(to) && name.starts_with(&it.name)
                })
            };
            let is_needless = files::are_same(entry.path(), &present)
                || (is_inside && (is_other_input() || (present.exists() && is_as_before())));
            let is_folder = |it: &Path| it.symlink_metadata().is_ok_and(|it| it.is_dir());
            if entry.file_type().is_dir() && is_folder(&present) && !is_in_data(run, &name) {
                // The original may have been closed to others since.
                let [new, old] =
                    [entry.path(), &present].map(|it| fs_err::metadata(it).map(|it| it.mode()));
                readers::set_mode(&present, old? & (new? | 0o7700) & 0o7777)?;
            }
            // What was `data` is still the user's original, however alike it is.
            let is_linked = is_in_data(run, &name) && !entry.path_is_symlink();
            if entry.file_type().is_dir() && is_linked {
                fs_err::create_dir_all(staging.join(&name))?;
            }
            if entry.file_type().is_dir() || (is_needless && !is_linked) {
                continue;
            }
            if is_result(&name) {
                let name = name.display();
                console::note_once(format!(
                    "the input `{name}` is not copied again, since the run has written its own"
                ));
            } else if is_inside && entry.path_is_symlink() {
                fs_err::os::unix::fs::symlink(fs_err::read_link(entry.path())?, place_for(&name)?)?;
            } else {
                let place = place_for(&name)?;
                files::copy(entry.path(), &place)?;
                // The frozen copy has its original's rights, but an earlier job's file has not.
                if !from.parent().is_some_and(|it| it.ends_with(names::INPUTS)) {
                    Readers::Owner.restrict(&place)?;
                }
            }
        }
    }
    match (goes_on, run.dir.join(names::COPIED)) {
        (true, mark) if mark.exists() => Ok(()),
        (true, _) => Ok(fs_err::write(staging.join(names::COPIED), "")?),
        // The job then copies them all, even if one of them is a checkpoint.
        (false, mark) => files::remove(&mark),
    }
}
