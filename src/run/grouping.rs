//! Which runs of a call go to Slurm in job arrays, and the folder that those of one sweep share.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use super::Draft;
use crate::diagnostic::{OkOrLog, Result};
use crate::host::{files, glob, is_token, mark, secrets};
use crate::record::{Grouping, Record, Run, Runs};
use crate::slurm::tasks;

/// The folder that holds one for each such sweep, inside a project's folder of runs.
const FOLDER: &str = ".sweeps";

/// Marks those of `drafts` that share their request with another run of their sweep, or are to take
/// turns with it.
pub fn group(drafts: &mut [Draft]) {
    for sweep in drafts.chunk_by_mut(|a, b| a.record.sweep == b.record.sweep) {
        let first = &sweep[0].record;
        if sweep.len() < 2 || !first.scheduler.is_batch() || first.pack.is_some() {
            continue;
        }
        let folder = sweep[0].dir.with_file_name(FOLDER).join(&first.sweep);
        // An array for each size would put all the repeats of one size into the same hour.
        let is_timed =
            first.scaling.is_some() || first.expectations.values().any(|it| it.better.is_some());
        let takes_turns = is_timed
            && sweep.iter().any(|draft| draft.record.request.options != first.request.options);
        let keys = Vec::from_iter(sweep.iter().map(|draft| {
            let round = if takes_turns { draft.record.repeat } else { 1 };
            can_be_task(draft).then(|| (round, draft.record.shared_options()))
        }));
        let mut counts: HashMap<_, usize> = HashMap::new();
        keys.iter().flatten().for_each(|key| *counts.entry(key).or_default() += 1);
        for (Draft { record, .. }, key) in sweep.iter_mut().zip(&keys) {
            if record.at_once.is_some() || key.as_ref().is_some_and(|key| counts[key] > 1) {
                let round = key.as_ref().map(|(round, _)| *round);
                record.grouping = Some(Grouping { folder: folder.clone(), round });
            }
        }
    }
}

pub(super) fn can_be_task(Draft { dir, record, .. }: &Draft) -> bool {
    // An array's options are taken from the stored record, which masks secrets.
    let mut stored =
        Record { request: record.request.clone(), vars: record.vars.clone(), ..Record::default() };
    stored.mask_secrets();
    !stored.request.options.iter().any(|option| option.contains(secrets::MASK))
        && tasks::suits(&record.request, dir)
}

/// Makes the `folder` of a sweep, with the `files_of_call` that lie in `staging`.
pub fn create_folder(folder: &Path, staging: &Path, files_of_call: &[&str]) -> Result<()> {
    mark::create_private(folder.parent().unwrap_or(folder))?;
    fs_err::create_dir(folder)?;
    files_of_call.iter().try_for_each(|it| files::link_or_copy(&staging.join(it), &folder.join(it)))
}

/// The folders of the sweeps that have no run left in a `folder` of runs, once the `removed` are gone.
pub fn unused_folders(folder: &Path, removed: &HashSet<PathBuf>) -> Vec<PathBuf> {
    let sweeps = folder.join(FOLDER);
    let mut unused = glob::names_in(&sweeps);
    unused.retain(|name| is_token(name));
    if unused.is_empty() || !mark::is_on(&sweeps) {
        return Vec::new();
    }
    for dir in Runs::dirs_in(folder).filter(|dir| !removed.contains(dir) && Run::may_be_at(dir)) {
        // A run whose record cannot be read may be of any sweep.
        let Some(run) = Run::open(&dir).ok_or_log() else { return Vec::new() };
        unused.retain(|name| *name != *run.record.sweep);
    }
    unused.into_iter().map(|name| sweeps.join(name)).collect()
}
