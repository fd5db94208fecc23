//! Starting, watching and stopping the jobs of runs.

mod follow;
mod local;
mod pack;
mod refresh;
mod relay;
mod slurm;
pub mod steps;
mod supervisor;

pub use follow::{Interrupt, Watcher, follow};
pub use refresh::refresh;
pub use relay::{Relay, Sink};
pub use supervisor::supervise;

use crate::diagnostic::{Error, Result};
use crate::host::Environment;
use crate::record::{Events, JobStatus, Run};
use crate::shape::JobHost;

pub trait Scheduler {
    /// Hands over `runs` in order, and stops at the first that is refused. Those for which the queue
    /// has no room are deferred.
    fn submit(&self, runs: &mut [&mut Run]) -> Result<(), Refusal>;

    /// The scheduler's id for each run's job and what it says of it, in a fixed number of calls.
    fn job_status(&self, runs: &[&Run]) -> Vec<(Option<String>, JobStatus)>;

    fn cancel(&self, runs: &[&Run]) -> Result<()>;
}

/// The runs from `first_refused` on are certainly not with the scheduler.
pub struct Refusal {
    pub first_refused: usize,
    pub error: Error,
}

pub fn scheduler(choice: JobHost, environment: &Environment) -> Box<dyn Scheduler> {
    match choice {
        JobHost::Batch => Box::new(slurm::Slurm::new(environment)),
        JobHost::Local | JobHost::Allocation => Box::new(local::Local::new(environment)),
    }
}

/// Asks each run's scheduler to end it.
pub fn cancel(runs: &[&Run], environment: &Environment) -> Result<()> {
    for same in runs.chunk_by(|a, b| a.record.scheduler == b.record.scheduler) {
        scheduler(same[0].record.scheduler, environment).cancel(same)?;
    }
    Ok(())
}

/// Whether each of `runs`, which are judged to have ended, has a job all the same. A listing can
/// leave one out, and a person can requeue one.
pub fn still_queued(runs: &[&Run], environment: &Environment) -> Vec<Result<bool>> {
    let is_batch = |run: &&Run| run.record.scheduler.is_batch();
    let batch: Vec<&Run> = runs.iter().copied().filter(is_batch).collect();
    let mut answers = slurm::Slurm::new(environment).still_has(&batch).into_iter();
    runs.iter()
        .map(|run| is_batch(run).then(|| answers.next()).flatten().unwrap_or(Ok(false)))
        .collect()
}

/// Whether `run` waits for a client to submit it.
pub fn is_deferred(run: &Run) -> bool {
    run.state() == crate::record::RunState::Pending
        && run.record.outcome.scheduler_id.is_none()
        && !run.submission_file().exists()
}

/// For how long another machine's sortie is trusted to be about to submit a run that it made.
const SUBMISSION_PATIENCE: jiff::SignedDuration = jiff::SignedDuration::from_mins(30);

/// What to say of a run that nothing has tried to start.
fn not_submitted(run: &Run, events: &Events) -> JobStatus {
    if events.cancel_requested {
        return JobStatus::Gone(String::new());
    }
    if events.deferred {
        return JobStatus::Waiting(
            "it is not submitted yet; `sortie resume` submits it once the queue has room".into(),
        );
    }
    let is_recent =
        || jiff::Timestamp::now().duration_since(run.record.created) < SUBMISSION_PATIENCE;
    match run
        .record
        .submitter
        .as_ref()
        .is_some_and(|sortie| sortie.is_alive().unwrap_or_else(is_recent))
    {
        true => JobStatus::Waiting("sortie is about to submit it".into()),
        false => JobStatus::Gone("it was never submitted, because sortie was stopped first".into()),
    }
}
