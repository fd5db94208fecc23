//! A job that sortie did not submit: how it stands, where its files are, and what could not be known.

mod causes;
mod ending;
mod logs;
mod script;
mod usage;

use std::path::Path;

use crate::diagnostic::console::STRONG;
use crate::diagnostic::{Error, OkOrLog, keywords};
use crate::host::Environment;
use crate::record::{Run, RunState};
use crate::slurm::{Accounts, Client, Ending, Inquiry, JobFacts, JobId, Wait, WaitExaminer};
pub use logs::JobLog;
use logs::OtherWriters;
use script::Scripts;
pub use script::{JobScript, ScriptSource};
pub use usage::{JobUsage, accounts_of_unsampled};

keywords! {
    /// How far a foreign job has come. Nothing checks its results, so it never passes.
    pub enum ForeignState as "state" {
        Pending = "pending",
        Running = "running",
        Completed = "completed",
        Failed = "failed",
        Cancelled = "cancelled",
        /// Slurm does not tell how it ended.
        Lost = "lost",
    }
}

/// A job that is no run of sortie's.
#[derive(Debug, Clone)]
pub struct ForeignJob {
    pub facts: JobFacts,
    pub state: ForeignState,
    pub reason: Option<String>,
    pub wait: Wait,
    /// Its output, and then its error stream if that has a file of its own.
    pub logs: Vec<JobLog>,
    pub script: Option<JobScript>,
    /// What could not be known or read, apart from what the logs say of themselves.
    pub unknown: Vec<String>,
}

impl ForeignState {
    pub fn is_active(self) -> bool {
        matches!(self, Self::Pending | Self::Running)
    }

    pub fn style(self) -> anstyle::Style {
        match self {
            Self::Failed | Self::Lost => RunState::Failed.style(),
            Self::Cancelled => RunState::Cancelled.style(),
            Self::Pending | Self::Running | Self::Completed => STRONG,
        }
    }

    fn of(job: &JobFacts, inquiry: &Inquiry) -> Self {
        match job.state.ending() {
            Some(Ending::Completed) => Self::Completed,
            Some(Ending::Cancelled) => Self::Cancelled,
            Some(_) => Self::Failed,
            None if !job.is_in_queue && inquiry.queue_error.is_none() => Self::Lost,
            None if job.state.is_waiting() => Self::Pending,
            None => Self::Running,
        }
    }
}

/// The last line of a command's complaint, or else the error's own message.
pub fn complaint(error: &Error) -> &str {
    error.quoted().and_then(|said| said.lines().last()).unwrap_or(error.message())
}

/// Looks into why a run waits in Slurm's queue, as for a foreign job.
pub fn wait_of(run: &Run, environment: &Environment) -> Option<Wait> {
    let is_queued = run.state() == RunState::Pending && run.record.scheduler.is_batch();
    let id = JobId::parse(run.record.outcome.scheduler_id.as_deref().filter(|_| is_queued)?)?;
    let client = Client::for_jobs(environment).on(run.record.cluster.as_deref());
    let job = client.queued_job(&id).ok_or_log()?.filter(|job| job.state.is_waiting())?;
    let mut inquiry = Inquiry::new(client);
    Some(WaitExaminer::new(&mut inquiry, [&job].into_iter()).examine(&job))
}

impl ForeignJob {
    /// Says how `jobs` stand, and why those wait that do. No file is looked at.
    pub fn outline(jobs: Vec<JobFacts>, inquiry: &mut Inquiry) -> Vec<Self> {
        let mut outlined = Vec::from_iter(jobs.into_iter().map(|facts| {
            let state = ForeignState::of(&facts, inquiry);
            let (reason, unknown) =
                (ending::reason(&facts, state), unknown_of(&facts, state, inquiry));
            Self {
                facts,
                state,
                reason,
                wait: Wait::default(),
                logs: Vec::new(),
                script: None,
                unknown,
            }
        }));
        let waiting =
            Vec::from_iter(outlined.iter_mut().filter(|job| job.state == ForeignState::Pending));
        let mut examiner = WaitExaminer::new(inquiry, waiting.iter().map(|job| &job.facts));
        for job in waiting {
            examiner.sharpen_reason(&mut job.facts);
            job.reason = ending::reason(&job.facts, job.state);
            job.wait = examiner.examine(&job.facts);
        }
        outlined
    }

    /// Finds the scripts and the logs of those `jobs` of which Slurm tells, in a bounded number of calls.
    pub fn find_files(jobs: &mut [Self], inquiry: &mut Inquiry) {
        let mut scripts = Scripts::default();
        let is_told = |job: &&mut Self| job.facts.is_in_queue || job.facts.is_in_accounts;
        for Self { facts, logs, script, unknown, .. } in jobs.iter_mut().filter(is_told) {
            let owner = facts.with_the_script();
            *script = scripts.of(owner, inquiry).map_err(|why| unknown.extend(why)).ok();
            *logs = logs::find(owner, script.as_ref())
                .map_err(|why| unknown.extend(why))
                .unwrap_or_default();
        }
        let writers = OtherWriters::ask(jobs, inquiry);
        jobs.iter_mut().for_each(|job| writers.raise_doubts(job));
    }

    /// Asks Slurm afresh. A job that Slurm has forgotten meanwhile keeps its logs.
    pub fn looked_at_again(self, environment: &Environment) -> Self {
        let mut inquiry = Inquiry::new(Client::for_jobs(environment));
        let jobs = inquiry.jobs_in_full(std::slice::from_ref(&self.facts.id)).concat();
        match Self::most_telling(Self::outline(jobs, &mut inquiry), true) {
            Some(mut job) => {
                Self::find_files(std::slice::from_mut(&mut job), &mut inquiry);
                job
            }
            None if inquiry.queue_error.is_some() => self,
            None => {
                let reason = Some("Slurm has forgotten it, and does not tell how it ended".into());
                Self { state: ForeignState::Lost, reason, ..self }
            }
        }
    }

    /// The jobs under `id` that only their logs in `folder` tell of. `why` says why Slurm does not.
    pub fn left_in(folder: &Path, id: &JobId, why: &str) -> Vec<Self> {
        let job = |(id, logs): (JobId, Vec<JobLog>)| Self {
            facts: JobFacts { number: id.number, id, folder: folder.into(), ..JobFacts::default() },
            state: ForeignState::Lost,
            reason: Some(format!("{why}, so only its log tells of it")),
            wait: Wait::default(),
            logs,
            script: None,
            unknown: vec!["its state, its script and what it used are not known".into()],
        };
        logs::left_in(folder, id).into_iter().map(job).collect()
    }

    pub fn id(&self) -> String {
        self.facts.id.to_string()
    }

    /// Its reason, and for a job that waits, all that has been found out about that.
    pub fn full_reason(&self) -> Option<String> {
        let clauses =
            Vec::from_iter(self.reason.iter().chain(&self.wait.facts).map(String::as_str));
        (!clauses.is_empty()).then(|| clauses.join("; "))
    }

    /// Whether it failed, or Slurm completed it in spite of a step that failed.
    pub fn has_failure(&self) -> bool {
        self.state == ForeignState::Failed
            || (self.state == ForeignState::Completed && self.reason.is_some())
    }

    /// The one of an array's tasks, or of a job's components, that a person most likely asks about.
    pub fn most_telling(jobs: Vec<Self>, prefers_active: bool) -> Option<Self> {
        jobs.into_iter().min_by_key(|job| {
            let rank = match job.state {
                _ if job.has_failure() => 0,
                ForeignState::Cancelled if job.facts.started.is_some() => 1,
                ForeignState::Running | ForeignState::Lost => 2,
                ForeignState::Pending => 3,
                _ => 4,
            };
            (prefers_active && !job.state.is_active(), rank, job.facts.started.is_none())
        })
    }

    /// Whether it has started, and waiting would bring no log that can be read.
    pub fn logs_are_out_of_reach(&self) -> bool {
        let may_appear = |log: &JobLog| log.path.try_exists().is_ok_and(|exists| !exists);
        self.facts.started.is_some()
            && !self.logs.iter().any(|log| log.is_readable() || may_appear(log))
    }

    /// All that could not be known or read, or is in doubt.
    pub fn remarks(&self) -> Vec<String> {
        self.logs.iter().flat_map(JobLog::remarks).chain(self.unknown.iter().cloned()).collect()
    }
}

fn unknown_of(job: &JobFacts, state: ForeignState, inquiry: &Inquiry) -> Vec<String> {
    let mut unknown = Vec::from_iter(inquiry.queue_error.iter().map(|error| {
        format!(
            "Slurm's controller does not answer, so only the accounts tell of it ({})",
            complaint(error)
        )
    }));
    if job.started.is_none() || state.is_active() {
        return unknown;
    }
    if !job.is_in_queue && job.exit.may_stand_for_signal() {
        let (shown, signalled) = (job.exit.status, job.exit.status + 128);
        unknown.push(format!(
            "its exit status may have been {signalled}, as after signal {shown}: the accounts of some versions of Slurm give that as {shown}"
        ));
    }
    let lacking = "its steps, and the CPU time and memory that it used, are not known";
    let usage = JobUsage::of(job);
    unknown.extend(match &inquiry.accounts {
        Accounts::NotKept => Some(format!("{lacking}: this cluster keeps no accounting")),
        Accounts::Unanswered(error) => {
            Some(format!("{lacking}: the accounts do not answer ({})", complaint(error)))
        }
        _ if !job.is_accounted_to_its_end => {
            Some(format!("{lacking}: the accounts do not have its end yet, or hide it from you"))
        }
        _ if usage.cpu_seconds.is_none() && usage.memory.is_none() => {
            Some("Slurm did not measure the CPU time and the memory that it used".into())
        }
        _ if usage.memory.is_none() => {
            Some("the memory that it used is not known: it ended before Slurm took a sample".into())
        }
        _ => None,
    });
    unknown
}
