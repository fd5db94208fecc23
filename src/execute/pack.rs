//! Runs that share one Slurm job, under the supervisor.

use std::path::{Path, PathBuf};

use super::{Submission, SubmissionKind};
use crate::diagnostic::{OkOrLog, Result};
use crate::host::files;
use crate::job::names;
use crate::record::{Attempt, Events, JobStatus};

const LARGEST_LIST: u64 = 64 << 20;

/// Whether Slurm's job can be cancelled along with `job`, because no other run in it is still to come.
pub fn has_nothing_else_to_run(job: &Submission) -> bool {
    let SubmissionKind::Pack { leader } = &job.kind else { return true };
    still_to_come(leader).next().is_none()
}

fn still_to_come(leader: &Path) -> impl Iterator<Item = Events> {
    let list = files::read_bytes(&leader.join(names::PACK_LIST), LARGEST_LIST).ok_or_log();
    let members: Vec<PathBuf> =
        serde_json::from_slice(&list.unwrap_or_default()).unwrap_or_default();
    let events = members.into_iter().map(|folder| Events::read(&folder));
    events.filter(|events| !events.cancel_requested && events.ending().is_none())
}

/// The script to submit for `job`. A pack with only a few runs left gets a smaller job than it first had.
pub fn script_to_submit(job: &Submission) -> Result<&str> {
    let usual = job.files().1;
    let SubmissionKind::Pack { leader } = &job.kind else { return Ok(usual) };
    let Ok(list) = files::read_bytes(&leader.join(names::PACK_SMALLER), LARGEST_LIST) else {
        return Ok(usual);
    };
    let smaller: Vec<(usize, String)> = serde_json::from_slice(&list).unwrap_or_default();
    let left = still_to_come(leader).count();
    let Some((_, script)) = smaller.iter().find(|(runs, _)| *runs >= left) else {
        return Ok(usual);
    };
    files::write_script(&leader.join(names::PACK_AGAIN), script).map(|()| names::PACK_AGAIN)
}

/// The runs that the pack of `job` waits for, if its runs depend on different ones.
pub fn waits_for(job: &Submission) -> Option<Vec<PathBuf>> {
    let SubmissionKind::Pack { leader } = &job.kind else { return None };
    serde_json::from_slice(&files::read_bytes(&leader.join(names::PACK_AFTER), LARGEST_LIST).ok()?)
        .ok()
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
