//! Runs on this machine, one after another, under a supervisor that outlives the terminal.

use std::io::Write;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process_group};
use serde::{Deserialize, Serialize};

use super::{Refusal, Scheduler, not_submitted};
use crate::diagnostic::Result;
use crate::host::{Command, Environment, ProcessId, files, own_program};
use crate::record::{Ending, Events, JobStatus, Note, Run};
use crate::slurm::Client;

pub struct Local {
    environment: Environment,
}

/// `job.submit`, for a run without a scheduler.
#[derive(Serialize, Deserialize)]
pub(super) struct Processes {
    pub supervisor: ProcessId,
    pub script: Option<ProcessId>,
}

impl Processes {
    fn of(run: &Run) -> Option<Self> {
        files::read_json(&run.submission_file()).ok()
    }
}

impl Local {
    pub fn new(environment: &Environment) -> Self {
        Self { environment: environment.clone() }
    }

    /// The supervisor starts nothing until it has the whole list, and each run knows it by then.
    fn start(&self, runs: &[&mut Run]) -> Result<()> {
        let mut supervisor = Command::new(own_program()?, &self.environment)
            .args(["supervise", "queue"])
            // The checkout may be moved or removed meanwhile.
            .dir(std::path::Path::new("/"))
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .in_own_session()
            .spawn()?;
        let processes = Processes { supervisor: ProcessId::of(supervisor.id()), script: None };
        for run in runs {
            files::write_json(&run.submission_file(), &processes)?;
        }
        let dirs: Vec<_> = runs.iter().map(|run| &run.dir).collect();
        let list = serde_json::to_vec(&dirs).map_err(std::io::Error::other)?;
        Ok(supervisor.stdin.take().expect("it is piped").write_all(&list)?)
    }
}

impl Scheduler for Local {
    fn submit(&self, runs: &mut [&mut Run]) -> Result<(), Refusal> {
        self.start(runs).map_err(|error| Refusal { first_refused: 0, error })
    }

    fn job_status(&self, runs: &[&Run]) -> Vec<(Option<String>, JobStatus)> {
        let allocations = std::cell::LazyCell::new(|| Client::new(&self.environment).queued_jobs());
        let job_status = |run: &Run| {
            let untried = not_submitted(run, &Events::read(&run.dir));
            let Some(Processes { supervisor, script }) = Processes::of(run) else { return untried };
            let alive = match script.as_ref().and_then(ProcessId::is_alive) {
                Some(true) => Some(true),
                _ => supervisor.is_alive(),
            };
            let events = Events::read(&run.dir);
            if let Some(ending) = events.ending().cloned() {
                return JobStatus::Ended { ending, seconds: None, peak_memory: None };
            }
            let allocation_lives = || {
                let id = run
                    .record
                    .outcome
                    .scheduler_id
                    .as_ref()
                    .filter(|_| run.record.scheduler.is_allocation())?;
                let is_it = |job: &crate::slurm::QueuedJob| {
                    job.id == *id && Ending::from_slurm_state(&job.state).is_none()
                };
                Some(allocations.as_ref().ok()?.iter().any(is_it))
            };
            match (alive.or_else(allocation_lives), script) {
                (Some(true), Some(_)) => JobStatus::Running,
                (Some(true), None) if events.cancel_requested => JobStatus::Gone(String::new()),
                (Some(true), None) => JobStatus::Waiting("it waits for the runs before it".into()),
                (Some(false), _) => JobStatus::Gone(
                    "its process is gone, and its events do not say how it ended".into(),
                ),
                (None, _) => JobStatus::Unknown(format!(
                    "it was started on {}, and can be seen only from there",
                    supervisor.host
                )),
            }
        };
        runs.iter().map(|run| (run.record.outcome.scheduler_id.clone(), job_status(run))).collect()
    }

    /// The supervisor acts on the request, also from another machine. Without one, it is done here.
    fn cancel(&self, runs: &[&Run]) -> Result<()> {
        for run in runs {
            Note::Cancel.append(&run.dir)?;
            if let Some(Processes { supervisor, script: Some(script) }) = Processes::of(run)
                && supervisor.is_alive() == Some(false)
                && script.is_alive() == Some(true)
                && let Some(group) = Pid::from_raw(script.pid as i32)
            {
                let _ = kill_process_group(group, Signal::TERM);
            }
        }
        Ok(())
    }
}
