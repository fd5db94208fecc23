//! Runs that take turns in one Slurm job, under the supervisor.

use std::path::{Path, PathBuf};

use crate::host::files;
use crate::job::names;
use crate::record::{Events, JobStatus, Run};

/// The runs of the pack that is kept in the folder `leader`, in their order.
pub fn members(leader: &Path) -> Vec<PathBuf> {
    let list = files::read_bytes(&leader.join(names::PACK_LIST), 64 << 20).unwrap_or_default();
    serde_json::from_slice(&list).unwrap_or_default()
}

pub fn has_nothing_left(leader: &Path) -> bool {
    members(leader)
        .iter()
        .map(|dir| Events::read(dir))
        .all(|events| events.cancel_requested || events.ending().is_some())
}

/// A run that has had its turn does not share in what happens to the job afterwards.
pub fn sighting_of_member(run: &Run, of_job: JobStatus) -> JobStatus {
    let events = Events::read(&run.dir);
    if let Some(ending) = events.ending() {
        return JobStatus::Ended { ending: ending.clone(), seconds: None, peak_memory: None };
    }
    match of_job {
        JobStatus::Waiting(_) | JobStatus::Running
            if events.attempts.is_empty() && events.cancel_requested =>
        {
            JobStatus::Gone(String::new())
        }
        JobStatus::Running if events.attempts.is_empty() => {
            JobStatus::Waiting("it waits for its turn in the pack".into())
        }
        JobStatus::Ended { ending, .. } => {
            JobStatus::Ended { ending, seconds: None, peak_memory: None }
        }
        other => other,
    }
}
