//! Runs that share one Slurm job, under the supervisor.

use std::path::PathBuf;

use super::{Submission, SubmissionKind};
use crate::diagnostic::OkOrLog;
use crate::host::files;
use crate::job::names;
use crate::record::{Attempt, Events, JobStatus};

/// Whether Slurm's job can be cancelled along with `job`, because no other run in it is still to come.
pub fn has_nothing_else_to_run(job: &Submission) -> bool {
    let SubmissionKind::Pack { leader } = &job.kind else { return true };
    let list = files::read_bytes(&leader.join(names::PACK_LIST), 64 << 20).ok_or_log();
    let members: Vec<PathBuf> =
        serde_json::from_slice(&list.unwrap_or_default()).unwrap_or_default();
    let mut events = members.iter().map(|folder| Events::read(folder));
    events.all(|events| events.cancel_requested || events.ending().is_some())
}

/// The runs that the pack of `job` waits for, if its runs depend on different ones.
pub fn waits_for(job: &Submission) -> Option<Vec<PathBuf>> {
    let SubmissionKind::Pack { leader } = &job.kind else { return None };
    serde_json::from_slice(&files::read_bytes(&leader.join(names::PACK_AFTER), 64 << 20).ok()?).ok()
}

/// The status of one run of a pack. A run that has had its turn does not share the job's later fate.
pub fn status_of_member(member: &Submission, of_job: JobStatus) -> JobStatus {
    let events = Events::read(&member.folder);
    if let Some(ending) = events.ending() {
        return JobStatus::Ended { ending: ending.clone(), seconds: None, peak_memory: None };
    }
    match of_job {
        JobStatus::Waiting(_) | JobStatus::Running
            if events.attempts.is_empty() && events.cancel_requested =>
        {
            JobStatus::Gone(String::new())
        }
        // A run that the job's last start left unfinished waits again.
        JobStatus::Running if events.attempts.last().is_none_or(Attempt::was_being_ended) => {
            JobStatus::Waiting("it waits for its turn in the pack".into())
        }
        JobStatus::Ended { ending, .. } => {
            JobStatus::Ended { ending, seconds: None, peak_memory: None }
        }
        other => other,
    }
}
