//! Runs as Slurm batch jobs.

mod handover;
mod submission;
mod trail;

use std::collections::HashMap;

use indexmap::{IndexMap, IndexSet};

use super::{Refusal, Scheduler, pack};
use crate::diagnostic::{Error, Result};
use crate::host::Environment;
use crate::record::{Attempt, Ending, JobStatus, Note, Run, RunState};
use crate::slurm::{AccountedJob, Client, QueuedJob};
use handover::Submitter;
use trail::JobLookup;

pub struct Slurm {
    client: Client,
}

impl Slurm {
    pub fn new(environment: &Environment) -> Self {
        Self { client: Client::for_jobs(environment) }
    }

    /// What `ask` says of each of `runs`. It is called once for each cluster, since clusters that
    /// share a file system know nothing of each other's jobs, and give out the same ids.
    fn on_each_cluster<T>(
        &self,
        runs: &[&Run],
        ask: impl Fn(&Client, Vec<JobLookup>) -> Vec<T>,
    ) -> Vec<T> {
        let mut clusters: IndexMap<Option<String>, (Vec<usize>, Vec<JobLookup>)> = IndexMap::new();
        for (place, trail) in runs.iter().map(|run| JobLookup::of(run)).enumerate() {
            let (places, trails) = clusters.entry(trail.cluster().map(str::to_owned)).or_default();
            places.push(place);
            trails.push(trail);
        }
        let mut answers = Vec::new();
        for (cluster, (places, trails)) in clusters {
            let client = self.client.on(cluster.as_deref());
            answers.extend(places.into_iter().zip(ask(&client, trails)));
        }
        answers.sort_by_key(|(place, _)| *place);
        answers.into_iter().map(|(_, answer)| answer).collect()
    }

    /// Whether Slurm still has a job for each of `runs`, though they are judged to have ended.
    pub fn still_has(&self, runs: &[&Run]) -> Vec<Result<bool>> {
        self.on_each_cluster(runs, |client, mut trails| {
            let queue = match client.queued_jobs() {
                Ok(queue) => queue,
                Err(error) => return trails.iter().map(|_| Err(error.clone())).collect(),
            };
            let listed = find(&mut trails, &queue);
            let has = |(trail, job): (&JobLookup, Option<&QueuedJob>)| {
                // A pack goes on without the runs that have had their turn.
                if trail.run.record.pack.is_some() && trail.events.ending().is_some() {
                    return Ok(false);
                }
                let unlisted = match &trail.id {
                    Some(id) if job.is_none() && is_in_doubt(trail) => client.shown_job(id)?,
                    _ => None,
                };
                let job = job.or(unlisted.as_ref().filter(|job| trail.owns(job)));
                Ok(job.is_some_and(|job| Ending::from_slurm_state(&job.state).is_none()))
            };
            trails.iter().zip(listed).map(has).collect()
        })
    }
}

/// Whether the verdict may rest on no more than the job's absence from a listing.
fn is_in_doubt(trail: &JobLookup) -> bool {
    let last = trail.events.attempts.last();
    trail.run.state() == RunState::Lost
        || (trail.run.state() == RunState::Failed && !last.is_some_and(Attempt::ended_by_itself))
}

/// The job of each trail, which learns its id if it lacked it.
fn find<'q>(trails: &mut [JobLookup], queue: &'q [QueuedJob]) -> Vec<Option<&'q QueuedJob>> {
    let mut by_id: HashMap<&str, Vec<&QueuedJob>> = HashMap::new();
    queue.iter().for_each(|job| by_id.entry(&job.id).or_default().push(job));
    let find_one = |trail: &mut JobLookup| {
        let job = match &trail.id {
            Some(id) => by_id.get(id.as_str())?.iter().copied().find(|job| trail.owns(job)),
            None if trail.was_tried() => queue.iter().find(|job| trail.owns(job)),
            None => None,
        }?;
        trail.id = Some(job.id.clone());
        Some(job)
    };
    trails.iter_mut().map(find_one).collect()
}

/// Empty where Slurm keeps no accounts, or does not answer: the events then decide.
fn accounts(
    client: &Client,
    trails: &[JobLookup],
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
    let ids: Vec<&str> = left.collect::<IndexSet<_>>().into_iter().collect();
    let Some(oldest) =
        trails.iter().map(|trail| trail.run.record.created).min().filter(|_| !ids.is_empty())
    else {
        return HashMap::new();
    };
    let since = (oldest - jiff::SignedDuration::from_hours(24)).strftime("%Y-%m-%d").to_string();
    client.accounted_jobs(&ids, &since).unwrap_or_default()
}

/// Cancels the jobs that turned up only after their runs were cancelled.
fn cancel_latecomers(client: &Client, trails: &[JobLookup], queued: &[Option<&QueuedJob>]) {
    let mut late: IndexMap<&String, &Run> = IndexMap::new();
    for (JobLookup { run, events, .. }, job) in trails.iter().zip(queued) {
        if let Some(job) = job.filter(|job| ["PENDING", "RUNNING"].contains(&job.state.as_str()))
            && events.cancel_requested
            && run.record.outcome.alone.is_none()
        {
            late.insert(&job.id, run);
        }
    }
    late.retain(|_, run| run.record.pack.as_deref().is_none_or(pack::has_nothing_left));
    let ids: Vec<String> = late.into_keys().cloned().collect();
    // The next look tries again.
    let _ = client.cancel_jobs(&ids);
}

/// Whether the listing may be older than the newest job, as where a site answers from a cache.
fn is_stale(client: &Client, trails: &[JobLookup], queued: &[Option<&QueuedJob>]) -> bool {
    let mut newest_first = trails.iter().zip(queued).rev();
    let missed = newest_first.find(|(trail, job)| job.is_none() && trail.is_new());
    missed.is_some_and(|(trail, _)| match trail.id.as_ref().map(|id| client.shown_job(id)) {
        Some(Ok(shown)) => shown
            .is_some_and(|job| trail.owns(&job) && Ending::from_slurm_state(&job.state).is_none()),
        _ => true,
    })
}

fn sight_on(client: &Client, mut trails: Vec<JobLookup>) -> Vec<(Option<String>, JobStatus)> {
    let queue = match client.queued_jobs() {
        Ok(queue) => queue,
        Err(error) => {
            let said = error.quoted().unwrap_or(error.message());
            let unheard = |trail: JobLookup| {
                let status = match client.other_cluster() {
                    Some(cluster) => trail.seen_from_afar(cluster),
                    None => JobStatus::Unknown(format!("Slurm does not answer: {said}")),
                };
                (trail.id, status)
            };
            return trails.into_iter().map(unheard).collect();
        }
    };
    let queued = find(&mut trails, &queue);
    cancel_latecomers(client, &trails, &queued);
    let accounts = accounts(client, &trails, &queued);
    let is_stale = is_stale(client, &trails, &queued);
    let job_status = |(trail, job): (JobLookup, Option<&QueuedJob>)| {
        let accounted = trail.id.as_ref().and_then(|id| accounts.get(id));
        let status = match trail.status(job, accounted) {
            JobStatus::Gone(_) if is_stale && trail.is_new() => {
                JobStatus::Unknown("Slurm has just accepted it, but squeue does not list it".into())
            }
            status => status,
        };
        match trail.run.record.pack {
            Some(_) => (trail.id, pack::sighting_of_member(trail.run, status)),
            None => (trail.id, status),
        }
    };
    trails.into_iter().zip(queued).map(job_status).collect()
}

impl Scheduler for Slurm {
    fn submit(&self, runs: &mut [&mut Run]) -> Result<(), Refusal> {
        let mut before = 0;
        for same in runs.chunk_by_mut(|a, b| a.record.destination() == b.record.destination()) {
            let client = self.client.on(same[0].record.destination());
            let mut handover = Submitter::new(&client);
            for run in same {
                handover.submit(run).map_err(|error| Refusal { first_refused: before, error })?;
                before += 1;
            }
        }
        Ok(())
    }

    fn job_status(&self, runs: &[&Run]) -> Vec<(Option<String>, JobStatus)> {
        self.on_each_cluster(runs, sight_on)
    }

    /// A pack's job is cancelled only with the last of its runs.
    fn cancel(&self, runs: &[&Run]) -> Result<()> {
        let (packed, single): (Vec<&Run>, Vec<&Run>) =
            runs.iter().partition(|run| run.record.pack.is_some());
        packed.iter().try_for_each(|run| Note::Cancel.append(&run.dir))?;
        let mut packs: Vec<&Run> = packed;
        packs.dedup_by_key(|run| run.record.pack.clone());
        packs.retain(|run| run.record.pack.as_deref().is_some_and(pack::has_nothing_left));
        let errors =
            self.on_each_cluster(&[single.as_slice(), &packs].concat(), |client, trails| {
                let ids: Vec<String> = trails.into_iter().filter_map(|trail| trail.id).collect();
                Vec::from_iter(client.cancel_jobs(&ids).err())
            });
        errors.into_iter().next().map_or(Ok(()), Err::<(), Error>)?;
        single.iter().try_for_each(|run| Note::Cancel.append(&run.dir))
    }
}
