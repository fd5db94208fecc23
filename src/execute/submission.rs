//! A job as the scheduler sees it, apart from what it is for.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::diagnostic::Result;
use crate::host::{Environment, ProcessId, files, unique_token};
use crate::job::names;
use crate::record::{Events, JobStatus, Note, OwnScript, Rest, Run, RunState};
use crate::shape::Request;

/// For how long another machine's sortie is trusted to be about to submit a job that it has prepared.
const SUBMISSION_TIMEOUT: SignedDuration = SignedDuration::from_mins(30);

/// All that is needed to submit a script exactly once, and to find its job again.
///
/// A run's record holds these values under the same keys. A build job stores them alone.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Submission {
    /// What messages call the job.
    #[serde(rename = "id")]
    pub label: String,
    /// The folder that holds the job's events.
    #[serde(skip)]
    pub folder: PathBuf,
    #[serde(skip)]
    pub kind: SubmissionKind,
    /// The id of its run's sweep.
    #[serde(skip)]
    pub sweep: String,
    /// The job's comment, by which it is found if its id was never written down.
    pub token: String,
    #[serde(rename = "scheduler_name")]
    pub job_name: String,
    #[serde(rename = "scheduler_id")]
    pub job_id: Option<String>,
    pub request: Request,
    /// The cluster that Slurm's commands reached when the job was prepared.
    pub cluster: Option<String>,
    pub created: Timestamp,
    pub submitter: Option<ProcessId>,
    /// The most jobs that the site lets a user have queued in the job's partition.
    pub queue_limit: Option<u32>,
    /// The folders of the runs that must pass first.
    #[serde(skip)]
    pub dependencies: Vec<PathBuf>,
    /// The state that sortie gave the job when it saw it end.
    #[serde(skip)]
    pub verdict: Option<RunState>,
    /// This call has submitted it, found it submitted, or kept it for later.
    #[serde(skip)]
    pub is_taken: bool,
    /// Its events, if it is known to rest in the queue. Its folder is then read only once it has left that.
    #[serde(skip)]
    pub queued_with: Option<String>,
}

/// Whether a submission has a Slurm job to itself.
#[derive(Debug, Clone, Default)]
pub enum SubmissionKind {
    #[default]
    Single,
    /// It takes turns with others in one job, whose files lie in the folder `leader`.
    Pack { leader: PathBuf },
    /// It is a person's own script, or one task of its array. `sbatch` answers in the file `answer` of
    /// the script's leader, once for all the tasks that are submitted together.
    Script { script: OwnScript, answer: String },
    /// It is submitted with others of its sweep, and its events say in which call of `sbatch`.
    Sweep(SweepMember),
}

/// What decides which runs of a sweep share an array.
#[derive(Debug, Clone)]
pub struct SweepMember {
    /// These two are those of the run's `Grouping`.
    pub folder: PathBuf,
    pub round: Option<u32>,
    pub options: Vec<String>,
    pub at_once: Option<u32>,
}

/// The file in a sweep's `folder` that holds the answer for the claim `name`.
pub(super) fn answer_of_claim(folder: &Path, name: &str) -> PathBuf {
    folder.join(format!("{name}.submit"))
}

impl Submission {
    /// A new submission of the script in `folder`.
    pub fn new(folder: &Path, name: &str, request: Request, environment: &Environment) -> Self {
        Self {
            label: name.to_owned(),
            folder: folder.to_owned(),
            token: Self::new_token(),
            job_name: name.to_owned(),
            request,
            cluster: crate::slurm::default_cluster(environment),
            created: Timestamp::now(),
            ..Self::default()
        }
    }

    pub fn new_token() -> String {
        Self::token_of(&unique_token())
    }

    pub(super) fn token_of(name: &str) -> String {
        format!("sortie:{name}")
    }

    pub fn of_run(run: &Run) -> Self {
        Self::of_resting_run(run, None)
    }

    pub(super) fn of_resting_run(run: &Run, rest: Option<&Rest>) -> Self {
        let queued_with = rest.and_then(Rest::events_in_queue);
        let record = &run.record;
        let pack = record.pack.clone().map(|leader| SubmissionKind::Pack { leader });
        let script = record.script.clone().map(|script| {
            let events = match queued_with {
                Some(text) => Events::parse(text.as_bytes()),
                None => script.task.map(|_| Events::read(&run.dir)).unwrap_or_default(),
            };
            SubmissionKind::Script { script, answer: events.answer_file().to_owned() }
        });
        let sweep = record.grouping.as_ref().map(|grouping| {
            SubmissionKind::Sweep(SweepMember {
                folder: grouping.folder.clone(),
                round: grouping.round,
                options: record.shared_options(),
                at_once: record.at_once.filter(|most| *most > 0),
            })
        });
        Self {
            label: record.id.clone(),
            folder: run.dir.clone(),
            kind: pack.or(script).or(sweep).unwrap_or_default(),
            sweep: record.sweep.clone(),
            token: record.token.clone(),
            job_name: record.scheduler_name.clone(),
            job_id: record.outcome.scheduler_id.clone(),
            request: record.request.clone(),
            cluster: record.cluster.clone(),
            created: record.created,
            submitter: record.submitter.clone(),
            queue_limit: record.queue_limit,
            dependencies: record.dependencies.clone(),
            verdict: run.has_ended().then(|| run.state()),
            is_taken: false,
            queued_with: queued_with.map(str::to_owned),
        }
    }

    /// The folder that holds the job's files, and the names of its script and its output there.
    pub fn files(&self) -> (&Path, &str, &str) {
        match &self.kind {
            SubmissionKind::Single | SubmissionKind::Sweep(_) => {
                (&self.folder, names::SCRIPT, names::OUTPUT)
            }
            SubmissionKind::Pack { leader } => (leader, names::PACK_SCRIPT, names::PACK_OUTPUT),
            SubmissionKind::Script { script, .. } => (&script.leader, names::SCRIPT, names::OUTPUT),
        }
    }

    /// The file of `sbatch`'s answer, or of the processes of a job without a scheduler.
    pub fn answer_file(&self) -> PathBuf {
        self.answer_file_by(&self.member().map(|_| Events::read(&self.folder)).unwrap_or_default())
    }

    pub(super) fn answer_file_by(&self, events: &Events) -> PathBuf {
        match (&self.kind, &events.claim) {
            (SubmissionKind::Script { script, answer }, _) => script.leader.join(answer),
            (SubmissionKind::Sweep(sweep), Some(claim)) => {
                answer_of_claim(&sweep.folder, &claim.name)
            }
            _ => self.files().0.join(names::SUBMISSION),
        }
    }

    /// Frees the job for another call of `sbatch`, if its answer is one of `known`.
    pub fn forget_answer_among(&self, known: &HashSet<PathBuf>) -> Result<()> {
        let events = Events::read(&self.folder);
        match (self.answer_file_by(&events), events.claim) {
            (file, _) if !known.contains(&file) => Ok(()),
            // The other runs of the array still need the file.
            (_, Some(claim)) => Note::Released(&claim.name).append(&self.folder),
            (file, None) => files::remove(&file),
        }
    }

    pub(super) fn note_submitted(&mut self, id: Option<String>) {
        (self.job_id, self.is_taken) = (id, true);
    }

    /// Keeps the job for later. Its events may say so already.
    pub(super) fn defer(&mut self, is_noted: bool) -> Result<()> {
        if !is_noted {
            Note::Deferred.append(&self.folder)?;
        }
        self.is_taken = true;
        Ok(())
    }

    pub fn member(&self) -> Option<&SweepMember> {
        if let SubmissionKind::Sweep(member) = &self.kind { Some(member) } else { None }
    }

    pub fn own_script(&self) -> Option<&OwnScript> {
        match &self.kind {
            SubmissionKind::Script { script, .. } => Some(script),
            _ => None,
        }
    }

    /// Its number in the array of a person's own script.
    pub fn task(&self) -> Option<u32> {
        self.own_script()?.task
    }

    /// The cluster, or the list of clusters, that the job is submitted to.
    pub fn destination(&self) -> Option<&str> {
        self.request.option("clusters").or(self.cluster.as_deref())
    }

    /// Whether the job still waits for a client to submit it.
    pub fn is_deferred(&self) -> bool {
        self.verdict.is_none() && self.job_id.is_none() && !self.answer_file().exists()
    }

    /// The status of the job, given that nothing has tried to start it.
    pub(super) fn status_if_untried(&self, events: &Events) -> JobStatus {
        let is_recent = || Timestamp::now().duration_since(self.created) < SUBMISSION_TIMEOUT;
        let is_at_work = |sortie: &ProcessId| sortie.is_alive().unwrap_or_else(is_recent);
        if events.cancel_requested {
            JobStatus::Gone(String::new())
        } else if events.deferred {
            let why = "it is not submitted yet; `sortie resume` submits it once the queue has room";
            JobStatus::Waiting(why.into())
        } else if self.submitter.as_ref().is_some_and(is_at_work) {
            JobStatus::Waiting("sortie is about to submit it".into())
        } else {
            JobStatus::Gone("it was never submitted, because sortie was stopped first".into())
        }
    }
}
