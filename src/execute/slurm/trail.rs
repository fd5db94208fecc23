//! What a run's folder says of its job, and which of Slurm's jobs that is.

use std::path::Path;
use std::time::Duration;

use super::submission::Submission;
use crate::execute::not_submitted;
use crate::record::{Attempt, Ending, Events, JobStatus, Run};
use crate::slurm::{AccountedJob, QueuedJob, in_plain_words};

const WAITING: [&str; 7] = [
    "PENDING",
    "REQUEUED",
    "REQUEUE_HOLD",
    "REQUEUE_FED",
    "RESV_DEL_HOLD",
    "SPECIAL_EXIT",
    "EXPEDITING",
];
/// Longer than a site keeps a copy of the queue for `squeue`.
const NEW: Duration = Duration::from_secs(120);

/// It is read before the queue is, so that a job which is accepted in between does not seem to have
/// left it.
pub struct JobLookup<'a> {
    pub run: &'a Run,
    untried: JobStatus,
    pub events: Events,
    submission: Submission,
    pub id: Option<String>,
}

/// Slurm gives a job's folder without symbolic links.
fn is_folder_of(run: &Run, fits: impl Fn(&str) -> bool) -> bool {
    let dir = run.record.pack.as_ref().unwrap_or(&run.dir);
    let fits = |dir: &Path| fits(&dir.to_string_lossy());
    fits(dir) || dir.canonicalize().is_ok_and(|real| fits(&real))
}

impl<'a> JobLookup<'a> {
    pub fn of(run: &'a Run) -> Self {
        let events = Events::read(&run.dir);
        let untried = not_submitted(run, &events);
        let submission = Submission::of(run, &events);
        Self { run, untried, id: submission.id(run, &events), events, submission }
    }

    /// The cluster, or the list of them, that has the job.
    pub fn cluster(&self) -> Option<&str> {
        match &self.submission {
            Submission::Accepted { cluster: Some(cluster), .. } => Some(cluster),
            _ => self.run.record.destination(),
        }
    }

    pub fn was_tried(&self) -> bool {
        self.submission != Submission::NotTried
    }

    /// Ids come round again, and so do folders once they are cleaned. The token tells, unless the
    /// user or the site has put another comment in its place.
    pub fn owns(&self, job: &QueuedJob) -> bool {
        let record = &self.run.record;
        let is_in_folder = || is_folder_of(self.run, |dir| job.labels.ends_with(dir));
        if self.events.earlier.jobs.contains(&job.id) {
            return false;
        }
        match &self.id {
            Some(id) if *id != job.id => false,
            _ if job.labels.contains(&record.token) => true,
            _ if job.labels.contains("|sortie:") => false,
            Some(_) => {
                job.labels.starts_with(&format!("{}|", record.scheduler_name)) || is_in_folder()
            }
            None => Ending::from_slurm_state(&job.state).is_none() && is_in_folder(),
        }
    }

    fn owns_account(&self, job: &AccountedJob) -> bool {
        let folder = job.labels.strip_prefix(&format!("{}|", self.run.record.scheduler_name));
        folder.is_some_and(|folder| is_folder_of(self.run, |dir| folder == dir))
    }

    /// Whether the script got to its end, with nothing to start it again.
    fn has_finished(&self) -> bool {
        self.events.attempts.last().is_some_and(Attempt::ended_by_itself)
    }

    /// For when the job's cluster cannot be asked from here.
    pub fn seen_from_afar(&self, cluster: &str) -> JobStatus {
        let why = format!("it is on the cluster {cluster}, which does not answer from here");
        if self.has_finished() { JobStatus::Gone(why) } else { JobStatus::Unknown(why) }
    }

    pub fn status(&self, job: Option<&QueuedJob>, accounted: Option<&AccountedJob>) -> JobStatus {
        let accounted = accounted.filter(|accounted| {
            job.is_none_or(|job| job.state == accounted.state) && self.owns_account(accounted)
        });
        let state = job
            .map(|job| job.state.as_str())
            .or(accounted.map(|accounted| accounted.state.as_str()));
        if let Some(ending) = state.and_then(Ending::from_slurm_state) {
            let (seconds, peak_memory) =
                accounted.map_or((None, None), |job| (job.seconds, job.memory));
            let step = accounted.and_then(|job| job.step_out_of_memory.clone());
            let is_own = matches!(ending, Ending::Completed | Ending::Failed | Ending::OutOfMemory);
            let ending = step.filter(|_| is_own).map_or(ending, Ending::StepOutOfMemory);
            return JobStatus::Ended { ending, seconds, peak_memory };
        }
        match (job, &self.submission) {
            (Some(job), _) if WAITING.contains(&job.state.as_str()) => {
                let estimate = job
                    .start
                    .as_ref()
                    .map(|start| format!("; Slurm expects to start it at {start}"));
                JobStatus::Waiting(in_plain_words(&job.reason) + &estimate.unwrap_or_default())
            }
            // All that the first cluster of a federation says of a job that another has taken.
            (Some(job), _) if job.state == "REVOKED" => self.seen_from_afar("that took it over"),
            (Some(_), _) => JobStatus::Running,
            _ if self.id.is_some() => self.unlisted(accounted.is_some()),
            (_, Submission::Unanswered { recently: true }) => JobStatus::Waiting(
                "sbatch has not answered, and the job is not in the queue yet".into(),
            ),
            (_, Submission::Refused(said)) => {
                JobStatus::Gone(format!("Slurm refused it: {}", said.trim()))
            }
            (_, Submission::NotTried) => self.untried.clone(),
            _ => JobStatus::Gone("sbatch never answered, and Slurm does not know the job".into()),
        }
    }

    fn has_exited(&self) -> bool {
        self.events.attempts.last().is_some_and(|last| last.status.is_some())
    }

    /// Whether its job was accepted a moment ago, and nothing says that it has ended.
    pub fn is_new(&self) -> bool {
        self.id.is_some()
            && !self.has_exited()
            && !self.events.cancel_requested
            && Submission::age(self.run).is_some_and(|age| age < NEW)
    }

    fn unlisted(&self, is_open_in_accounts: bool) -> JobStatus {
        let gone = |why: &str| JobStatus::Gone(format!("Slurm no longer knows the job, and {why}"));
        if self.has_exited() {
            gone("did not tell it as it ended whether it was being stopped")
        } else if is_open_in_accounts && !self.events.cancel_requested {
            JobStatus::Unknown("squeue does not list it, but sacct says it has not ended".into())
        } else {
            gone("its events do not say how it ended")
        }
    }
}
