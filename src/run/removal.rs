//! Which of a project's runs and frozen inputs `clean` may remove.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::frozen_inputs;
use crate::execute;
use crate::host::{Environment, Lock, files, glob, mark};
use crate::record::{Run, RunState, Runs};
use crate::site::Config;

/// Splits `chosen`, which are among the project's runs `own`, into those that can go and those that must stay.
pub fn removable<'r>(
    chosen: &[&'r Run],
    own: &[Run],
    project: &Runs,
    config: &Config,
    environment: &Environment,
) -> (Vec<&'r Run>, Vec<&'r Run>) {
    if chosen.is_empty() {
        return Default::default();
    }
    // Another project may have named a run's output as its `data`.
    let folders = super::finding::all_folders(config).into_iter().map(|(folder, _)| folder);
    let folders: HashSet<PathBuf> = folders.chain(project.folders().iter().cloned()).collect();
    let known: HashSet<&PathBuf> = own.iter().map(|run| &run.dir).collect();
    let dirs =
        folders.iter().flat_map(|folder| Runs::dirs_in(folder)).filter(|dir| !known.contains(dir));
    let others: Vec<Run> =
        dirs.filter_map(|dir| Run::open(&dir).ok()).filter(Run::may_run_again).collect();

    let ended: Vec<&Run> = chosen
        .iter()
        .copied()
        .filter(|run| !run.state().is_active() && run.has_its_own_name())
        .collect();
    let still_queued = execute::still_queued(&ended, environment);
    let is_over = |(run, is_queued): &(&Run, crate::diagnostic::Result<bool>)| {
        !is_queued.as_ref().map_or(run.state() == RunState::Lost, |it| *it)
    };
    let mut doomed: Vec<&Run> =
        ended.into_iter().zip(still_queued).filter(is_over).map(|(run, _)| run).collect();
    loop {
        let going: HashSet<&PathBuf> = doomed.iter().map(|run| &run.dir).collect();
        let staying = own.iter().filter(|run| !going.contains(&run.dir) && run.may_run_again());
        let users: Vec<&Run> = staying.chain(&others).collect();
        let before = doomed.len();
        doomed.retain(|run| !users.iter().any(|user| user.needs(run)));
        if doomed.len() == before {
            let kept = chosen.iter().copied().filter(|run| !going.contains(&run.dir)).collect();
            return (doomed, kept);
        }
    }
}

/// What is left over in the project's `folder` of runs once those in `doomed` are gone: frozen inputs
/// that no run needs, and what a killed sortie left.
pub fn leftovers(folder: &Path, doomed: &HashSet<PathBuf>) -> Vec<PathBuf> {
    let entries = |folder: &Path| {
        Vec::from_iter(glob::names_in(folder).into_iter().map(|name| folder.join(name)))
    };
    let mut found: Vec<PathBuf> =
        entries(folder).into_iter().filter(|it| files::is_abandoned(it)).collect();
    let inputs = folder.join(frozen_inputs::FOLDER);
    let dirs = Runs::dirs_in(folder).filter(|dir| !doomed.contains(dir) && Run::may_be_at(dir));
    // A record that cannot be read may need any of them.
    let runs = mark::is_on(&inputs)
        .then(|| dirs.map(|dir| Run::open(&dir).ok()).collect::<Option<Vec<_>>>());
    let Some(runs) = runs.flatten() else { return found };
    let held = runs.iter().filter(|run| run.may_run_again()).flat_map(|run| &run.record.holds);
    let held: HashSet<_> = held.filter_map(|path| path.file_name()).collect();
    found.extend(entries(&inputs).into_iter().filter(|path| {
        let name = path.file_name().unwrap_or_default();
        match frozen_inputs::is_name_of_copy(&name.to_string_lossy()) {
            true => !held.contains(name),
            false => files::is_abandoned(path) && !Lock::is_held(&path.join(frozen_inputs::LOCK)),
        }
    }));
    found
}
