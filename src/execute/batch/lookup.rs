//! What a submission's folder says of its job, and which of Slurm's jobs that is.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::execute::Submission;
use crate::host::files;
use crate::job::names;
use crate::record::{Events, JobStatus};
use crate::slurm::{
    AccountedJob, Ending, QueuedJob, SbatchAnswer, in_plain_words, job_of_task, task_id,
};

/// For how long a job counts as new. This is longer than a site keeps a copy of the queue for `squeue`.
pub const NEW: Duration = Duration::from_secs(120);
/// For how long a job whose `sbatch` gave no clear answer may still turn up in the queue.
pub const IN_FLIGHT: Duration = Duration::from_secs(600);

/// The files of one submission. They are read before the queue is, so that a job which is accepted
/// in between does not seem to have left the queue.
pub struct JobLookup<'a> {
    pub job: &'a Submission,
    pub events: Events,
    status_if_untried: JobStatus,
    /// This is `None` if `sbatch` has not been called since the run was last resumed.
    pub answer: Option<SbatchAnswer>,
    pub answer_file: PathBuf,
    pub id: Option<String>,
    /// Its number in its array.
    task: Option<u32>,
}

fn is_task(id: &str, task: u32) -> bool {
    id.split_once('_').is_some_and(|(_, own)| own.parse() == Ok(task))
}

/// The time since `file` was last written.
pub fn age_of(file: &Path) -> Option<Duration> {
    Some(file.metadata().ok()?.modified().ok()?.elapsed().unwrap_or_default())
}

impl<'a> JobLookup<'a> {
    /// As `of`, but a job that rests in the queue is taken to be there still, and nothing is read.
    pub fn hoping_it_waits(job: &'a Submission) -> Self {
        let Some(text) = &job.queued_with else { return Self::of(job) };
        let events = Events::parse(text.as_bytes());
        Self {
            job,
            status_if_untried: JobStatus::Gone(String::new()),
            answer: None,
            answer_file: job.answer_file_by(&events),
            id: job.job_id.clone(),
            task: job.task().or_else(|| events.claim.as_ref()?.task),
            events,
        }
    }

    pub fn of(job: &'a Submission) -> Self {
        let mut events = Events::read(&job.folder);
        let status_if_untried = job.status_if_untried(&events);
        // The submitter may have claimed the run just before it ended.
        if job.member().is_some() && job.job_id.is_none() {
            events = Events::read(&job.folder);
        }
        let answer_file = job.answer_file_by(&events);
        let task = job.task().or_else(|| events.claim.as_ref()?.task);
        let is_earlier = |id: &String| events.earlier.jobs.contains(id);
        let as_task = |answer| match (answer, task) {
            (SbatchAnswer::Accepted { id, cluster }, Some(task)) => {
                SbatchAnswer::Accepted { id: task_id(&id, task), cluster }
            }
            (answer, _) => answer,
        };
        let answer = (files::read_bytes(&answer_file, 1 << 20).ok())
            .map(|printed| as_task(SbatchAnswer::parse(&String::from_utf8_lossy(&printed))))
            .filter(|it| !matches!(it, SbatchAnswer::Accepted { id, .. } if is_earlier(id)));
        let recorded = job.job_id.clone().filter(|id| !is_earlier(id));
        let id = match &answer {
            Some(SbatchAnswer::Accepted { id, .. }) => Some(id.clone()),
            // The job notes its own id as it starts.
            Some(_) => recorded.or_else(|| events.attempts.first().map(|first| first.job.clone())),
            None => recorded,
        };
        Self { job, events, status_if_untried, answer, answer_file, id, task }
    }

    /// The cluster, or the list of clusters, that has the job.
    pub fn cluster(&self) -> Option<&str> {
        match &self.answer {
            Some(SbatchAnswer::Accepted { cluster: Some(cluster), .. }) => Some(cluster),
            _ => self.job.destination(),
        }
    }

    /// The time since `sbatch` last wrote.
    fn age(&self) -> Option<Duration> {
        age_of(&self.answer_file)
    }

    /// Whether `test` holds for the job's folder, which Slurm gives without symbolic links.
    fn is_folder(&self, test: impl Fn(&str) -> bool) -> bool {
        let folder = match (self.job.own_script(), self.job.member()) {
            (Some(script), _) => &script.folder,
            (_, Some(sweep)) if self.task.is_some() => &sweep.folder,
            _ => self.job.files().0,
        };
        let test = |path: &Path| test(&path.to_string_lossy());
        test(folder) || folder.canonicalize().is_ok_and(|real| test(&real))
    }

    /// Whether `queued` is this submission's job. Slurm reuses ids, and `clean` frees folders for reuse,
    /// so the token decides, unless the user or the site has put another comment in its place.
    pub fn owns(&self, queued: &QueuedJob) -> bool {
        let QueuedJob { id, labels, state, .. } = queued;
        let is_in_folder = || self.is_folder(|folder| labels.ends_with(folder));
        // The name of a claim is in the job's comment, and in the name of an array's script.
        let token = self.events.claim.as_ref().map_or(&self.job.token, |claim| &claim.name);
        match &self.id {
            _ if self.events.earlier.jobs.contains(id) => false,
            Some(own) if own != id => false,
            None if self.task.is_some_and(|task| !is_task(id, task)) => false,
            _ if self.job.own_script().is_some() => self.owns_script(queued),
            _ if labels.contains(token) => true,
            _ if labels.contains("|sortie:") => false,
            Some(_) => labels.starts_with(&format!("{}|", self.job.job_name)) || is_in_folder(),
            None => self.task.is_none() && !state.has_ended() && is_in_folder(),
        }
    }

    /// A person's own script keeps its comment, so its job is told by the path that `sbatch` was given.
    fn owns_script(&self, QueuedJob { labels, state, .. }: &QueuedJob) -> bool {
        let is_ours =
            labels.contains(&format!("|{}/", self.job.files().0.join(names::LINK).display()));
        match &self.id {
            Some(_) => is_ours || self.is_folder(|folder| labels.ends_with(folder)),
            None => is_ours && !state.has_ended(),
        }
    }

    fn owns_account(&self, accounted: &AccountedJob) -> bool {
        // A script may rename its job, and a site may move it to another folder.
        if self.job.own_script().is_some() {
            return accounted.labels.starts_with(&format!("{}|", self.job.job_name))
                || self.is_folder(|folder| accounted.labels.ends_with(folder));
        }
        let folder = accounted.labels.strip_prefix(&format!("{}|", self.job.job_name));
        folder.is_some_and(|folder| self.is_folder(|own| folder == own))
    }

    /// Whether the script got to its end, with nothing to start it again.
    pub fn has_finished(&self) -> bool {
        self.events.attempts.last().is_some_and(|it| it.ended_by_itself() && !it.expects_another())
    }

    fn has_exited(&self) -> bool {
        self.events
            .attempts
            .last()
            .is_some_and(|last| last.status.is_some() && !last.expects_another())
    }

    /// Whether the job was accepted a moment ago, and nothing says that it has ended.
    pub fn is_new(&self) -> bool {
        self.id.is_some()
            && !self.has_exited()
            && !self.events.cancel_requested
            && self.age().is_some_and(|age| age < NEW)
    }

    /// Whether it is a task of one of `arrays`, and has never started.
    pub fn is_unstarted_task_of(&self, arrays: &HashSet<&str>) -> bool {
        self.task.is_some()
            && self.events.attempts.is_empty()
            && self.id.as_ref().is_some_and(|id| arrays.contains(job_of_task(id)))
    }

    /// The status of a job on `cluster`, which cannot be asked from here.
    pub fn status_on_other_cluster(&self, cluster: &str) -> JobStatus {
        let why = format!("it is on the cluster {cluster}, which does not answer from here");
        if self.has_finished() { JobStatus::Gone(why) } else { JobStatus::Unknown(why) }
    }

    pub fn status(
        &self,
        queued: Option<&QueuedJob>,
        accounted: Option<&AccountedJob>,
    ) -> JobStatus {
        let accounted = accounted.filter(|accounted| {
            queued.is_none_or(|job| job.state == accounted.state) && self.owns_account(accounted)
        });
        let state = queued.map(|job| &job.state).or(accounted.map(|job| &job.state));
        if let Some(ending) = state.and_then(|state| state.ending()) {
            let (seconds, peak_memory) =
                accounted.map_or((None, None), |job| (job.seconds, job.memory));
            let step = accounted.and_then(|job| job.step_out_of_memory.clone());
            let is_own = matches!(ending, Ending::Completed | Ending::Failed | Ending::OutOfMemory);
            let ending = step.filter(|_| is_own).map_or(ending, Ending::StepOutOfMemory);
            return JobStatus::Ended { ending, seconds, peak_memory };
        }
        match (queued, &self.answer) {
            (Some(job), _) if job.state.is_waiting() => {
                let start =
                    job.start.iter().map(|at| format!("; Slurm expects to start it at {at}"));
                JobStatus::Waiting(in_plain_words(&job.reason) + &String::from_iter(start))
            }
            (Some(job), _) if job.state.is_revoked() => {
                self.status_on_other_cluster("that took it over")
            }
            (Some(_), _) => JobStatus::Running,
            _ if self.id.is_some() => self.status_if_unlisted(accounted.is_some()),
            (_, None) => self.status_if_untried.clone(),
            (_, Some(SbatchAnswer::Refused(refusal))) => {
                JobStatus::Gone(format!("Slurm refused it: {}", refusal.0.trim()))
            }
            _ if self.age().is_none_or(|age| age <= IN_FLIGHT) => JobStatus::Waiting(
                "sbatch has not answered, and the job is not in the queue yet".into(),
            ),
            _ => JobStatus::Gone("sbatch never answered, and Slurm does not know the job".into()),
        }
    }

    fn status_if_unlisted(&self, is_open_in_accounts: bool) -> JobStatus {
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
