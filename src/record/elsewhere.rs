//! Runs whose folders were copied from another machine.

use std::path::Path;

use super::{Events, JobStatus, Run, RunState};
use crate::diagnostic::{Error, Result, console};
use crate::job::names;

/// Enough for a copy of all the folder of runs, which holds projects, which hold runs.
const DEEPEST: usize = 3;

/// The oldest first. No scheduler is asked, since their job ids mean nothing here, and nothing is
/// written.
pub fn runs_under(path: &Path) -> Result<Vec<Run>> {
    let folder = match path.parent().filter(|_| path.ends_with(names::RECORD)) {
        Some(parent) => Path::new(".").join(parent),
        None => path.to_owned(),
    };
    let mut walk = walkdir::WalkDir::new(folder).max_depth(DEEPEST).follow_links(true).into_iter();
    let (mut runs, mut skipped) = (Vec::new(), 0);
    while let Some(entry) = walk.next() {
        let Some(entry) = entry.ok().filter(|entry| entry.file_type().is_dir()) else { continue };
        let dir = entry.path();
        if entry.depth() > 0 && entry.file_name().as_encoded_bytes().starts_with(b".") {
            walk.skip_current_dir();
        } else if Run::is_at(dir) || dir.join(names::EVENTS).exists() {
            walk.skip_current_dir();
            match Run::open(dir) {
                Ok(run) => runs.push(judged_afar(run)),
                Err(error) => {
                    skipped += 1;
                    console::warn(&error.within("skipping a run"));
                }
            }
        }
    }
    if runs.is_empty() && skipped == 0 {
        return Err(Error::new(format!("there is no run in {}", path.display())).hint(format!(
            "a run's folder holds `{}`; `sortie status RUN` names it",
            names::RECORD
        )));
    }
    runs.sort_by_cached_key(|Run { record, .. }| {
        (record.created, record.id.len(), record.id.clone())
    });
    Ok(runs)
}

/// A run that was copied before anyone asked for its verdict has its events to go by.
fn judged_afar(mut run: Run) -> Run {
    if !run.has_ended() && run.state().is_active() {
        let id = run.record.outcome.scheduler_id.clone();
        let events = Events::read(&run.dir).of_job(id.as_deref());
        let mut outcome = run.judge(id, &JobStatus::Gone(String::new()), &events);
        if outcome.state == RunState::Passed && run.record.compares_with_siblings() {
            outcome.state = RunState::Running;
            outcome.reason =
                Some("its sweep is not judged; run `sortie status` where it ran".into());
        }
        if outcome.state != RunState::Lost {
            run.record.outcome = outcome;
        }
    }
    run
}
