//! Runs as Slurm batch jobs.

mod handover;
mod submission;

use std::collections::HashMap;

use super::{Refusal, Scheduler, not_submitted, pack};
use crate::diagnostic::Result;
use crate::host::Environment;
use crate::record::{Ending, Events, Note, Run, Sighting};
use crate::slurm::{AccountedJob, Client, QueuedJob, in_plain_words, overrides_a_script};
use handover::Handover;
use submission::Submission;

const WAITING: [&str; 7] = [
    "PENDING",
    "REQUEUED",
    "REQUEUE_HOLD",
    "REQUEUE_FED",
    "RESV_DEL_HOLD",
    "SPECIAL_EXIT",
    "EXPEDITING",
];

pub struct Slurm {
    client: Client,
}

/// What a run's folder says of its job. It is read before the queue is, so that a job which is
/// accepted in between does not seem to have left it.
struct Trail<'a> {
    run: &'a Run,
    untried: Sighting,
    events: Events,
    submission: Submission,
    id: Option<String>,
}

impl Slurm {
    pub fn new(environment: &Environment) -> Self {
        Self { client: Client::new(&environment.without(overrides_a_script)) }
    }

    /// Empty where Slurm keeps no accounts, or does not answer: the events then decide.
    fn accounts(
        &self,
        trails: &[Trail],
        queued: &[Option<&QueuedJob>],
    ) -> HashMap<String, AccountedJob> {
        let has_left = |job: &Option<&QueuedJob>| {
            job.is_none_or(|job| Ending::from_slurm_state(&job.state).is_some())
        };
        let left = trails
            .iter()
            .zip(queued)
            .filter(|(_, job)| has_left(job))
            .filter_map(|(trail, _)| trail.id.as_deref());
        let ids: Vec<&str> = left.collect::<indexmap::IndexSet<_>>().into_iter().collect();
        let Some(oldest) =
            trails.iter().map(|trail| trail.run.record.created).min().filter(|_| !ids.is_empty())
        else {
            return HashMap::new();
        };
        let since =
            (oldest - jiff::SignedDuration::from_hours(24)).strftime("%Y-%m-%d").to_string();
        self.client.accounted_jobs(&ids, &since).unwrap_or_default()
    }
}

/// Ids come round again, and clusters that share a file system have the same ones.
fn belongs_to(job: &QueuedJob, run: &Run) -> bool {
    let dir = run.record.pack.as_ref().unwrap_or(&run.dir);
    job.labels.contains(&run.record.token) || job.labels.ends_with(&*dir.to_string_lossy())
}

impl<'a> Trail<'a> {
    fn of(run: &'a Run) -> Self {
        let events = Events::read(&run.dir);
        let untried = not_submitted(run, &events);
        let submission = Submission::of(run, &events);
        Self { run, untried, id: submission.id(run, &events), events, submission }
    }

    fn find<'q>(
        &mut self,
        queue: &'q [QueuedJob],
        by_id: &HashMap<&str, &'q QueuedJob>,
    ) -> Option<&'q QueuedJob> {
        let is_own = |job: &&QueuedJob| {
            belongs_to(job, self.run) && !self.events.earlier.jobs.contains(&job.id)
        };
        let job = match (&self.id, &self.submission) {
            (Some(id), _) => by_id.get(id.as_str()).copied().filter(is_own),
            (None, Submission::Unanswered { .. }) => queue.iter().find(is_own),
            (None, _) => None,
        }?;
        self.id = Some(job.id.clone());
        Some(job)
    }

    fn sighting(&self, job: Option<&QueuedJob>, accounted: Option<&AccountedJob>) -> Sighting {
        let accounted =
            accounted.filter(|accounted| accounted.name == self.run.record.scheduler_name);
        let accounted =
            accounted.filter(|accounted| job.is_none_or(|job| job.state == accounted.state));
        let state = job
            .map(|job| job.state.as_str())
            .or(accounted.map(|accounted| accounted.state.as_str()));
        if let Some(ending) = state.and_then(Ending::from_slurm_state) {
            let (seconds, peak_memory) =
                accounted.map_or((None, None), |job| (job.seconds, job.memory));
            return Sighting::Ended { ending, seconds, peak_memory };
        }
        match (job, &self.submission) {
            (Some(job), _) if WAITING.contains(&job.state.as_str()) => {
                let estimate = job
                    .start
                    .as_ref()
                    .map(|start| format!("; Slurm expects to start it at {start}"));
                Sighting::Waiting(in_plain_words(&job.reason) + &estimate.unwrap_or_default())
            }
            (Some(_), _) => Sighting::Running,
            _ if self.id.is_some() => Sighting::Gone(
                "Slurm no longer knows the job, and its events do not say how it ended".into(),
            ),
            (_, Submission::Unanswered { recently: true }) => Sighting::Waiting(
                "sbatch has not answered, and the job is not in the queue yet".into(),
            ),
            (_, Submission::Refused(said)) => {
                Sighting::Gone(format!("Slurm refused it: {}", said.trim()))
            }
            (_, Submission::NotTried) => self.untried.clone(),
            _ => Sighting::Gone("sbatch never answered, and Slurm does not know the job".into()),
        }
    }
}

impl Scheduler for Slurm {
    fn submit(&self, runs: &mut [&mut Run]) -> Result<(), Refusal> {
        let mut handover = Handover::new(&self.client);
        let mut submit = |(first_refused, run): (usize, &mut &mut Run)| {
            handover.submit(run).map_err(|error| Refusal { first_refused, error })
        };
        runs.iter_mut().enumerate().try_for_each(&mut submit)
    }

    fn sight(&self, runs: &[&Run]) -> Vec<(Option<String>, Sighting)> {
        let mut trails: Vec<Trail> = runs.iter().map(|run| Trail::of(run)).collect();
        let queue = match self.client.queued_jobs() {
            Ok(queue) => queue,
            Err(error) => {
                let why =
                    format!("Slurm does not answer: {}", error.quoted().unwrap_or(error.message()));
                return trails
                    .into_iter()
                    .map(|trail| (trail.id, Sighting::Unknown(why.clone())))
                    .collect();
            }
        };
        let by_id: HashMap<&str, &QueuedJob> =
            queue.iter().map(|job| (job.id.as_str(), job)).collect();
        let queued: Vec<Option<&QueuedJob>> =
            trails.iter_mut().map(|trail| trail.find(&queue, &by_id)).collect();
        let accounts = self.accounts(&trails, &queued);
        let sight = |(trail, job): (Trail, Option<&QueuedJob>)| {
            let sighting = trail.sighting(job, trail.id.as_ref().and_then(|id| accounts.get(id)));
            (
                trail.id,
                if trail.run.record.pack.is_some() {
                    pack::sighting_of_member(trail.run, sighting)
                } else {
                    sighting
                },
            )
        };
        trails.into_iter().zip(queued).map(sight).collect()
    }

    /// A pack's job is cancelled only with the last of its runs.
    fn cancel(&self, runs: &[&Run]) -> Result<()> {
        let (packed, single): (Vec<&Run>, Vec<&Run>) =
            runs.iter().partition(|run| run.record.pack.is_some());
        packed.iter().try_for_each(|run| Note::Cancel.append(&run.dir))?;
        let mut packs: Vec<&Run> = packed;
        packs.dedup_by_key(|run| run.record.pack.clone());
        packs.retain(|run| run.record.pack.as_deref().is_some_and(pack::has_nothing_left));
        let ids: Vec<&str> = single
            .iter()
            .chain(&packs)
            .filter_map(|run| run.record.outcome.scheduler_id.as_deref())
            .collect();
        if !ids.is_empty() {
            self.client.ask("scancel", &ids)?;
        }
        single.iter().try_for_each(|run| Note::Cancel.append(&run.dir))
    }
}
