//! What a run's folder holds of inputs and `data` that its new record no longer has.

use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::renewal::Renewal;
use crate::host::{Digest, files};
use crate::job::names;
use crate::record::{Record, Run, WatchKind};

/// Links to `data` are looked for down to this depth, which spares a walk through all the results.
const DEEPEST_LINK: usize = 4;

fn data_of(record: &Record) -> impl Iterator<Item = &Path> {
    let is_data = |kind| matches!(kind, WatchKind::Data | WatchKind::Awaited);
    record.watched.iter().filter(move |it| is_data(it.kind)).map(|it| it.path.as_path())
}

/// Whether the path `name` in the folder of `run` leads through a link to its `data`.
pub fn is_in_data(run: &Run, name: &Path) -> bool {
    let mut targets = name.ancestors().filter_map(|it| run.dir.join(it).read_link().ok());
    targets.any(|target| data_of(&run.record).any(|data| data == target))
}

/// The paths, in the folder of `run`, that its job must not find under the `new` record. A file that the
/// job has changed is the run's own, and stays.
pub fn leftovers(renewals: &[Renewal], run: &Run, new: &Record) -> Vec<PathBuf> {
    let old = &run.record;
    let is_dropped = |it: &&PathBuf| {
        !new.holds.contains(it) && it.parent().is_some_and(|it| it.ends_with(names::INPUTS))
    };
    let dropped = Vec::from_iter(old.holds.iter().filter(is_dropped).filter(|it| it.is_dir()));
    let mut found = Vec::new();
    for input in old.inputs.iter().filter(|it| it.digest.is_some()) {
        let today = renewals.iter().find_map(|renewal| match renewal {
            Renewal::Copy { from, to } if *to == input.name => Some(from),
            _ => None,
        });
        let place = run.dir.join(&input.name);
        let is_kept = new.inputs.iter().any(|it| input.name.starts_with(&it.name));
        if place.is_symlink() || (is_kept && today.is_none()) {
            continue;
        }
        if !is_kept && place.is_file() && Digest::of_file(&place).ok() == input.digest {
            found.push(input.name.clone());
        }
        for frozen in dropped.iter().filter(|_| place.is_dir()) {
            for entry in WalkDir::new(frozen).into_iter().flatten() {
                let inner = entry.path().strip_prefix(frozen).unwrap_or(entry.path());
                let name = input.name.join(inner);
                if today.is_none_or(|it| it.join(inner).symlink_metadata().is_err())
                    && new
                        .inputs
                        .iter()
                        .all(|it| it.name == input.name || !name.starts_with(&it.name))
                    && files::are_same(entry.path(), &place.join(inner))
                {
                    found.push(name);
                }
            }
        }
    }
    let unlisted = Vec::from_iter(data_of(old).filter(|it| data_of(new).all(|other| other != *it)));
    let depth = if unlisted.is_empty() { 0 } else { DEEPEST_LINK };
    let walk = WalkDir::new(&run.dir).min_depth(1).max_depth(depth).into_iter();
    for entry in walk.filter_entry(|it| it.file_name() != names::EARLIER).flatten() {
        if entry.path_is_symlink()
            && entry.path().read_link().is_ok_and(|it| unlisted.contains(&&*it))
        {
            found.extend(entry.path().strip_prefix(&run.dir).map(Path::to_owned));
        }
    }
    // Nothing is ever moved out of a folder that a link leads to.
    found.retain(|name| {
        name.ancestors().skip(1).all(|it| it == "" || !run.dir.join(it).is_symlink())
    });
    found
}
