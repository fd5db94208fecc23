//! Runs as Slurm batch jobs.
//!
//! Whenever sortie is killed, the job must still be found, and it is never submitted again. So
//! `sbatch` runs in its own session and writes straight to a file in the run's folder, the job notes
//! its own id, and its comment holds the run's token.

use std::collections::HashMap;
use std::time::Duration;

use super::{Refusal, Scheduler, not_submitted};
use crate::diagnostic::{Error, Result, talk};
use crate::host::{Environment, files};
use crate::job::names;
use crate::record::{Ending, Events, Outcome, Run, Sighting};
use crate::slurm::{AccountedJob, Client, QueuedJob, in_plain_words, submitted_id};

const STATUS_LINE: &str = "sbatch ended with status ";
/// After these, the controller may have accepted the job although `sbatch` failed.
const DOUBTFUL: &[&str] = &[
    "timed out",
    "Zero Bytes were transmitted",
    "Unexpected message",
    "receive failure",
    "Connection reset",
];
/// For how long a submission without an answer may still turn up in the queue.
const IN_FLIGHT: Duration = Duration::from_secs(600);

pub struct Slurm {
    client: Client,
}

/// What `job.submit` says.
enum Submission {
    NotTried,
    Accepted(String),
    Refused(String),
    Unanswered { recently: bool },
}

impl Submission {
    fn of(run: &Run) -> Self {
        let path = run.dir.join(names::SUBMISSION);
        let Ok(printed) = files::read_bytes(&path, 1 << 20) else { return Self::NotTried };
        let printed = String::from_utf8_lossy(&printed);
        if let Some(id) = submitted_id(&printed) {
            return Self::Accepted(id.to_owned());
        }
        match printed
            .rsplit_once(STATUS_LINE)
            .and_then(|(said, status)| Some((said, status.trim().parse().ok()?)))
        {
            Some((said, 1..=127u8)) if !DOUBTFUL.iter().any(|words| said.contains(words)) => {
                Self::Refused(said.to_owned())
            }
            _ => {
                let age = std::fs::metadata(&path)
                    .and_then(|file| file.modified())
                    .map(|time| time.elapsed());
                Self::Unanswered { recently: !matches!(age, Ok(Ok(age)) if age > IN_FLIGHT) }
            }
        }
    }
}

impl Slurm {
    pub fn new(environment: &Environment) -> Self {
        Self { client: Client::new(&environment.without(crate::slurm::overrides_a_script)) }
    }

    fn submit_one(&self, run: &mut Run) -> Result<()> {
        // The shell makes the file, so that it exists only if sbatch is really started.
        let script = format!(
            "exec >{} 2>&1 || exit; sbatch --parsable {}; echo \"{STATUS_LINE}$?\"",
            names::SUBMISSION,
            names::SCRIPT
        );
        let mut child = self
            .client
            .command("bash")
            .args(["-c", &script])
            .dir(&run.dir)
            .in_own_session()
            .spawn()?;
        let answered = crate::host::wait_for(&mut child, self.client.patience() * 2)?.is_some();
        let id = match Submission::of(run) {
            Submission::Accepted(id) => Some(id),
            Submission::Refused(said) => {
                return Err(Error::new("Slurm refused the job").quoting(said));
            }
            Submission::NotTried if answered => {
                return Err(Error::new(format!("cannot write in {}", run.dir.display()))
                    .hint("check the space and your quota there"));
            }
            _ => {
                let found = self
                    .client
                    .queued_jobs()
                    .unwrap_or_default()
                    .into_iter()
                    .find(|job| belongs_to(job, run));
                if found.is_none() {
                    talk::warn(
                        &Error::new(format!("sbatch gave no clear answer for {}, so the job may or may not be queued", run.id()))
                            .hint("`sortie status` finds it if it is; it is never submitted twice"),
                    );
                }
                found.map(|job| job.id)
            }
        };
        run.update(Outcome { scheduler_id: id, ..run.record.outcome.clone() });
        Ok(())
    }
}

/// Ids come round again, and clusters that share a file system have the same ones.
fn belongs_to(job: &QueuedJob, run: &Run) -> bool {
    job.labels.contains(&run.record.token) || job.labels.ends_with(&*run.dir.to_string_lossy())
}

fn known_id(run: &Run, submission: &Submission) -> Option<String> {
    match submission {
        Submission::Accepted(id) => Some(id.clone()),
        Submission::Unanswered { .. } => (run.record.outcome.scheduler_id.clone())
            .or_else(|| Events::read(&run.dir).attempts.first().map(|attempt| attempt.job.clone())),
        _ => run.record.outcome.scheduler_id.clone(),
    }
}

fn sighting_in_queue(job: &QueuedJob, accounted: Option<&AccountedJob>) -> Sighting {
    if let Some(ending) = Ending::from_slurm_state(&job.state) {
        let accounted = accounted.filter(|accounted| accounted.state == job.state);
        return ended(ending, accounted);
    }
    match job.state.as_str() {
        "PENDING" | "REQUEUED" | "REQUEUE_HOLD" | "REQUEUE_FED" | "RESV_DEL_HOLD"
        | "SPECIAL_EXIT" | "EXPEDITING" => {
            let estimate =
                job.start.as_ref().map(|start| format!("; Slurm expects to start it at {start}"));
            Sighting::Waiting(in_plain_words(&job.reason) + &estimate.unwrap_or_default())
        }
        _ => Sighting::Running,
    }
}

fn ended(ending: Ending, accounted: Option<&AccountedJob>) -> Sighting {
    let (seconds, peak_memory) = accounted.map_or((None, None), |job| (job.seconds, job.memory));
    Sighting::Ended { ending, seconds, peak_memory }
}

impl Scheduler for Slurm {
    fn submit(&self, runs: &mut [Run]) -> Result<(), Refusal> {
        for (first_refused, run) in runs.iter_mut().enumerate() {
            if !Events::read(&run.dir).cancel_requested {
                self.submit_one(run).map_err(|error| Refusal { first_refused, error })?;
            }
        }
        Ok(())
    }

    fn sight(&self, runs: &[&Run]) -> Vec<(Option<String>, Sighting)> {
        // Read before the queue is: a job that is accepted in between must not seem to have left it.
        let untried: Vec<Sighting> = runs.iter().map(|run| not_submitted(run)).collect();
        let submissions: Vec<Submission> = runs.iter().map(|run| Submission::of(run)).collect();
        let mut ids: Vec<Option<String>> =
            runs.iter().zip(&submissions).map(|(run, how)| known_id(run, how)).collect();
        let queue = match self.client.queued_jobs() {
            Ok(queue) => queue,
            Err(error) => {
                let why =
                    format!("Slurm does not answer: {}", error.quoted().unwrap_or(error.message()));
                return ids.into_iter().map(|id| (id, Sighting::Unknown(why.clone()))).collect();
            }
        };
        let by_id: HashMap<&str, &QueuedJob> =
            queue.iter().map(|job| (job.id.as_str(), job)).collect();
        let mut queued = Vec::new();
        for ((run, id), submission) in runs.iter().zip(&mut ids).zip(&submissions) {
            let job = match (&id, submission) {
                (Some(id), _) => by_id.get(id.as_str()).copied().filter(|job| belongs_to(job, run)),
                (None, Submission::Unanswered { .. }) => {
                    queue.iter().find(|job| belongs_to(job, run))
                }
                (None, _) => None,
            };
            *id = id.take().or(job.map(|job| job.id.clone()));
            queued.push(job);
        }
        let has_left = |job: &Option<&QueuedJob>| {
            job.is_none_or(|job| Ending::from_slurm_state(&job.state).is_some())
        };
        let left: Vec<&str> = ids
            .iter()
            .zip(&queued)
            .filter(|(_, job)| has_left(job))
            .filter_map(|(id, _)| id.as_deref())
            .collect();
        let oldest = runs.iter().map(|run| run.record.created).min().unwrap_or_default();
        let accounts = match left.is_empty() {
            true => None,
            false => {
                let since = (oldest - jiff::SignedDuration::from_hours(24))
                    .strftime("%Y-%m-%d")
                    .to_string();
                self.client.accounted_jobs(&left, &since).ok().flatten()
            }
        };
        let sightings = (0..runs.len()).map(|index| {
            let accounted = ids[index].as_ref().and_then(|id| accounts.as_ref()?.get(id));
            let accounted = accounted.filter(|job| job.name == runs[index].record.scheduler_name);
            let ending = accounted.and_then(|job| Ending::from_slurm_state(&job.state));
            match (queued[index], ending, &ids[index], &submissions[index]) {
                (Some(job), ..) => sighting_in_queue(job, accounted),
                (None, Some(ending), ..) => ended(ending, accounted),
                (None, None, Some(_), _) => Sighting::Gone(
                    "Slurm no longer knows the job, and its events do not say how it ended".into(),
                ),
                (.., Submission::Unanswered { recently: true }) => Sighting::Waiting(
                    "sbatch has not answered, and the job is not in the queue yet".into(),
                ),
                (.., Submission::Refused(said)) => {
                    Sighting::Gone(format!("Slurm refused it: {}", said.trim()))
                }
                (.., Submission::NotTried) => untried[index].clone(),
                _ => {
                    Sighting::Gone("sbatch never answered, and Slurm does not know the job".into())
                }
            }
        });
        ids.iter().cloned().zip(sightings).collect()
    }

    fn cancel(&self, runs: &[&Run]) -> Result<()> {
        let ids: Vec<&str> =
            runs.iter().filter_map(|run| run.record.outcome.scheduler_id.as_deref()).collect();
        if !ids.is_empty() {
            self.client.ask("scancel", &ids)?;
        }
        runs.iter().try_for_each(|run| Events::note_cancel_request(&run.dir))
    }
}
