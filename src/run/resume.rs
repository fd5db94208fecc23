//! Submits runs again, in their own folders: those that did not pass, and those that never were.

use crate::diagnostic::{Error, Result};
use crate::execute;
use crate::host::{Environment, files};
use crate::record::{Note, Run, Runs, SchedulerChoice, State};

/// Resumes those of `chosen`, places in `runs`, that can be, and returns their places.
pub fn resume(runs: &mut [Run], chosen: &[usize], environment: &Environment) -> Result<Vec<usize>> {
    let mut folders: Vec<_> = chosen.iter().filter_map(|index| runs[*index].dir.parent()).collect();
    folders.sort();
    folders.dedup();
    // Read again under the lock, so that two callers cannot both find that a run has ended.
    let _locks = folders.into_iter().map(Runs::lock).collect::<Result<Vec<_>>>()?;
    for index in chosen {
        runs[*index] = Run::open(&runs[*index].dir)?;
    }
    execute::refresh(runs, environment);
    let has_failed = |run: &Run| {
        run.record.outcome.alone.as_ref().is_some_and(|alone| alone.state != State::Passed)
    };
    let resumed: Vec<usize> = chosen
        .iter()
        .copied()
        .filter(|index| has_failed(&runs[*index]) || execute::is_deferred(&runs[*index]))
        .collect();
    let failed = || resumed.iter().map(|index| &runs[*index]).filter(|run| has_failed(run));
    failed().try_for_each(|run| check(run, runs))?;
    for run in failed() {
        Note::Resumed(run.record.outcome.scheduler_id.as_deref()).append(&run.dir)?;
    }
    failed().try_for_each(|run| files::remove(&run.submission_file()))?;
    execute::refresh(runs, environment);
    let mut again: Vec<&mut Run> = runs
        .iter_mut()
        .enumerate()
        .filter(|(index, _)| resumed.binary_search(index).is_ok())
        .map(|(_, run)| run)
        .collect();
    for same in again.chunk_by_mut(|a, b| a.record.scheduler == b.record.scheduler) {
        execute::scheduler(same[0].record.scheduler, environment)
            .submit(same)
            .map_err(|refusal| refusal.error)?;
    }
    execute::refresh(runs, environment);
    Ok(resumed)
}

fn check(run: &Run, all: &[Run]) -> Result<()> {
    let refuse = |why: String, hint: &str| {
        Err(Error::new(format!("{} cannot be resumed: {why}", run.id())).hint(hint))
    };
    let anew =
        format!("`sortie run {}` starts it anew", crate::host::shell::quote(&run.record.job));
    if run.record.scheduler == SchedulerChoice::Allocation {
        return refuse("it was made inside an allocation".into(), &anew);
    }
    if let Some(gone) = run.record.holds.iter().find(|folder| !folder.exists()) {
        return refuse(format!("{} has been removed", gone.display()), &anew);
    }
    let is_running_beside = |other: &&Run| {
        run.record.pack.is_some()
            && other.record.pack == run.record.pack
            && other.record.outcome.alone.is_none()
    };
    match all.iter().find(is_running_beside) {
        Some(other) => refuse(
            format!("{} is in the same pack, and has not ended", other.id()),
            "wait for it, or cancel it",
        ),
        None => Ok(()),
    }
}
