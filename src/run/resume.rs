//! Submits runs again, in their own folders: those that did not pass, and those that never were.

use std::collections::HashSet;
use std::path::PathBuf;

use super::unchanged::changed_variable;
use crate::build::Store;
use crate::build::clean::is_unfinished;
use crate::diagnostic::{Context, Error, Result};
use crate::execute;
use crate::host::shell::{quote, quote_path};
use crate::host::{Environment, files};
use crate::job::names;
use crate::record::{Note, Run, RunState, Runs};
use crate::site::Config;

/// Resumes those of `chosen`, places in `runs`, that can be, and returns their places.
pub fn resume(runs: &mut [Run], chosen: &[usize], environment: &Environment) -> Result<Vec<usize>> {
    // `clean` must not remove what the runs need between the look at it and their submission.
    let stores = Config::load(environment)?.store_dirs().into_iter();
    let is_used = |store: &PathBuf| {
        let mut held = chosen.iter().flat_map(|index| &runs[*index].record.holds);
        store.is_dir() && held.any(|folder| folder.starts_with(store))
    };
    let leases = stores.filter(is_used).map(|store| Store::new(store)?.lease());
    let _leases = leases.collect::<Result<Vec<_>>>()?;
    let mut folders: Vec<_> = chosen.iter().filter_map(|index| runs[*index].dir.parent()).collect();
    folders.sort();
    folders.dedup();
    // Read again under the lock, so that two callers cannot both find that a run has ended.
    let _locks = folders.into_iter().map(Runs::lock).collect::<Result<Vec<_>>>()?;
    for index in chosen {
        runs[*index] = Run::open(&runs[*index].dir)?;
    }
    // One that appears later is from an `sbatch` that outlived its sortie, and must stay.
    let submissions: HashSet<PathBuf> = chosen
        .iter()
        .map(|index| runs[*index].submission_file())
        .filter(|file| file.exists())
        .collect();
    execute::refresh(runs, environment);
    let has_failed = |run: &Run| {
        run.record.outcome.alone.as_ref().is_some_and(|alone| alone.state != RunState::Passed)
    };
    let resumed: Vec<usize> = chosen
        .iter()
        .copied()
        .filter(|index| has_failed(&runs[*index]) || execute::is_deferred(&runs[*index]))
        .collect();
    let failed = || resumed.iter().map(|index| &runs[*index]).filter(|run| has_failed(run));
    if let Some(copy) =
        resumed.iter().map(|index| &runs[*index]).find(|run| !run.is_where_it_was_made())
    {
        return Err(Error::new(format!(
            "{} cannot be resumed: its folder was copied or moved to {}",
            copy.id(),
            copy.dir.display()
        ))
        .hint("resume the original, or move the folder back"));
    }
    failed().try_for_each(|run| check(run, runs))?;
    for run in resumed.iter().map(|index| &runs[*index]) {
        if let Some(name) = changed_variable(&run.record, environment) {
            return Err(Error::new(format!(
                "{} cannot be resumed: it uses `${name}`, which is not as it was at the submission",
                run.id()
            ))
            .hint(format!(
                "set it as before; `sortie run {}` starts anew with this value",
                quote(&run.record.job)
            )));
        }
    }
    require_no_jobs(&failed().collect::<Vec<_>>(), environment)?;
    // In this order, a kill leaves each run either ended or ready to be submitted.
    failed()
        .map(Run::submission_file)
        .filter(|file| submissions.contains(file))
        .try_for_each(|file| files::remove(&file))?;
    for run in failed() {
        Note::Resumed(run.record.outcome.scheduler_id.as_deref()).append(&run.dir)?;
    }
    execute::refresh(runs, environment);
    let mut again: Vec<&mut Run> = runs
        .iter_mut()
        .enumerate()
        .filter(|(index, _)| resumed.binary_search(index).is_ok())
        .map(|(_, run)| run)
        .collect();
    for same in again.chunk_by_mut(|a, b| a.record.scheduler == b.record.scheduler) {
        execute::submit(same, environment).map_err(|refused| refused.error)?;
    }
    execute::refresh(runs, environment);
    Ok(resumed)
}

fn require_no_jobs(runs: &[&Run], environment: &Environment) -> Result<()> {
    for (run, is_queued) in runs.iter().zip(execute::still_queued(runs, environment)) {
        let unsure = || format!("cannot tell whether the job of {} has ended", run.id());
        if is_queued.context(unsure)? {
            let id = run.record.outcome.scheduler_id.as_ref().map(|id| format!(" {id}"));
            let id = id.unwrap_or_default();
            return Err(Error::new(format!(
                "{} cannot be resumed: Slurm still has its job{id}",
                run.id()
            ))
            .hint(format!("wait for it, or end it with `scancel{id}`")));
        }
    }
    Ok(())
}

fn check(run: &Run, all: &[Run]) -> Result<()> {
    let refuse = |why: String, hint: &str| {
        Err(Error::new(format!("{} cannot be resumed: {why}", run.id())).hint(hint))
    };
    let anew = format!("`sortie run {}` starts it anew", quote(&run.record.job));
    if run.record.scheduler.is_allocation() {
        return refuse("it was made inside an allocation".into(), &anew);
    }
    // A downloaded package's build folder goes as soon as it is installed, and is seldom needed.
    let scripts = [
        Some(run.dir.join(names::SCRIPT)),
        run.record.pack.as_ref().map(|leader| leader.join(names::PACK_SCRIPT)),
    ];
    let scripts: String = scripts
        .iter()
        .flatten()
        .map(|file| files::read_text(file, 64 << 20))
        .collect::<Result<_>>()?;
    let is_used = |folder: &&PathBuf| {
        run.record.packages.iter().any(|package| package.prefix == **folder)
            || scripts.contains(quote_path(folder).trim_matches('\''))
    };
    if let Some(gone) = run.record.holds.iter().filter(is_used).find(|folder| !folder.exists()) {
        return refuse(format!("{} has been removed", gone.display()), &anew);
    }
    let mut prefixes = run.record.packages.iter().map(|package| &package.prefix);
    if let Some(prefix) = prefixes.find(|prefix| is_unfinished(prefix)) {
        return refuse(format!("{} is no longer whole", prefix.display()), &anew);
    }
    let is_running_beside = |other: &&Run| {
        run.record.pack.is_some()
            && other.record.pack == run.record.pack
            && !other.has_ended()
            && !execute::is_deferred(other)
    };
    match all.iter().find(is_running_beside) {
        Some(other) => refuse(
            format!("{} is in the same pack, and has not ended", other.id()),
            "wait for it, or cancel it",
        ),
        None => Ok(()),
    }
}
