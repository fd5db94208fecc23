//! Submissions as Slurm batch jobs.

mod dependencies;
mod lanes;
mod lookup;
mod submit;
mod sweep;

use std::collections::{HashMap, HashSet};

use indexmap::{IndexMap, IndexSet};

use super::{Submission, SubmissionKind, pack};
use crate::diagnostic::{OkOrLog, Result};
use crate::host::{Environment, Sorting};
use crate::record::{Ending, JobStatus, Note, RunState};
use crate::slurm::{AccountedJob, Client, QueuedJob, job_of_task};
use dependencies::EarlierRuns;
use lookup::JobLookup;
use submit::Submitter;

/// Submits `jobs` in order, and stops at the first that Slurm refuses.
pub fn submit(jobs: &mut [Submission], environment: &Environment) -> Result<()> {
    let client = Client::for_jobs(environment);
    for same in jobs.chunk_by_mut(|a, b| a.destination() == b.destination()) {
        let client = client.on(same[0].destination());
        let mut submitter = Submitter::new(&client, same, environment);
        for sweep in same.chunk_by_mut(|a, b| a.sweep == b.sweep) {
            if let Some(member) = sweep.iter().find_map(Submission::member).cloned() {
                submitter.submit_sweep(sweep, &member)?;
            } else {
                let mut earlier = EarlierRuns::default();
                sweep.iter_mut().try_for_each(|job| submitter.submit(job, &mut earlier))?;
            }
        }
    }
    Ok(())
}

/// The id and the status of each of `jobs`. One that rested in the queue gets no id if its folder now names
/// another job, of which this answer cannot tell.
pub fn status(jobs: &[Submission], environment: &Environment) -> Vec<(Option<String>, JobStatus)> {
    on_each_cluster(jobs, environment, status_on)
}

/// Cancels `jobs`. A pack's job is cancelled only with the last of its runs.
pub fn cancel(jobs: Vec<Submission>, environment: &Environment) -> Result<()> {
    let note = |job: &Submission| Note::Cancel.append(&job.folder);
    let (single, mut packed): (Vec<_>, Vec<_>) =
        jobs.into_iter().partition(|job| !matches!(job.kind, SubmissionKind::Pack { .. }));
    packed.iter().try_for_each(note)?;
    packed.dedup_by(|a, b| a.files() == b.files());
    packed.retain(pack::has_nothing_else_to_run);
    let cancel = |client: &Client, lookups: Vec<JobLookup>| {
        vec![client.cancel_jobs(&Vec::from_iter(lookups.into_iter().filter_map(|it| it.id)))]
    };
    let results = on_each_cluster(&[&single[..], &packed].concat(), environment, cancel);
    results.into_iter().collect::<Result<()>>()?;
    single.iter().try_for_each(note)
}

/// Whether Slurm still has each of `jobs`, although they are judged to have ended.
pub fn still_queued(jobs: &[Submission], environment: &Environment) -> Vec<Result<bool>> {
    on_each_cluster(jobs, environment, |client, mut lookups| {
        let queue = match client.queued_jobs() {
            Ok(queue) => queue,
            Err(error) => return vec![Err(error); lookups.len()],
        };
        let listed = find(&mut lookups, &queue);
        let is_queued = |(lookup, listed): (&JobLookup, Option<&QueuedJob>)| {
            let JobLookup { job, events, id, .. } = lookup;
            // A pack goes on without the runs that have had their turn.
            if matches!(job.kind, SubmissionKind::Pack { .. }) && events.ending().is_some() {
                return Ok(false);
            }
            // Such a verdict may rest on no more than the job's absence from a listing.
            let is_in_doubt = job.verdict == Some(RunState::Lost)
                || (job.verdict == Some(RunState::Failed) && !lookup.has_finished());
            let unlisted = match id {
                Some(id) if listed.is_none() && is_in_doubt => client.shown_job(id)?,
                _ => None,
            };
            let found = listed.or(unlisted.as_ref().filter(|job| lookup.owns(job)));
            Ok(found.is_some_and(|job| !job.state.has_ended()))
        };
        lookups.iter().zip(listed).map(is_queued).collect()
    })
}

/// What `ask` says of each of `jobs`. It is called once for each cluster, since clusters that share a
/// file system know nothing of each other's jobs, and give out the same ids.
fn on_each_cluster<T>(
    jobs: &[Submission],
    environment: &Environment,
    ask: impl Fn(&Client, Vec<JobLookup>) -> Vec<T>,
) -> Vec<T> {
    let mut clusters: IndexMap<Option<String>, (Vec<usize>, Vec<JobLookup>)> = IndexMap::new();
    for (index, lookup) in jobs.iter().map(JobLookup::hoping_it_waits).enumerate() {
        let (indices, lookups) = clusters.entry(lookup.cluster().map(str::to_owned)).or_default();
        indices.push(index);
        lookups.push(lookup);
    }
    let (client, mut answers) = (Client::for_jobs(environment), Vec::new());
    for (cluster, (indices, lookups)) in clusters {
        answers.extend(indices.into_iter().zip(ask(&client.on(cluster.as_deref()), lookups)));
    }
    answers.order_by_key(|(index, _)| *index);
    answers.into_iter().map(|(_, answer)| answer).collect()
}

/// Each submission's job in `queue`. A lookup that lacked the job's id learns it.
fn find<'q>(lookups: &mut [JobLookup], queue: &'q [QueuedJob]) -> Vec<Option<&'q QueuedJob>> {
    let mut by_id: HashMap<&str, Vec<&QueuedJob>> = HashMap::new();
    queue.iter().for_each(|job| by_id.entry(&job.id).or_default().push(job));
    let find_one = |lookup: &mut JobLookup| {
        let job = match &lookup.id {
            Some(id) => by_id.get(id.as_str())?.iter().copied().find(|job| lookup.owns(job)),
            None if lookup.answer.is_some() => queue.iter().find(|job| lookup.owns(job)),
            None => None,
        }?;
        lookup.id = Some(job.id.clone());
        Some(job)
    };
    lookups.iter_mut().map(find_one).collect()
}

fn status_on(client: &Client, mut lookups: Vec<JobLookup>) -> Vec<(Option<String>, JobStatus)> {
    let queue = match client.queued_jobs() {
        Ok(queue) => queue,
        Err(error) => {
            let why =
                format!("Slurm does not answer: {}", error.quoted().unwrap_or(error.message()));
            let unanswered = |lookup: &JobLookup| match client.other_cluster() {
                Some(cluster) => lookup.status_on_other_cluster(cluster),
                None => JobStatus::Unknown(why.clone()),
            };
            return lookups.iter().map(|lookup| (lookup.id.clone(), unanswered(lookup))).collect();
        }
    };
    let mut listed = find(&mut lookups, &queue);
    for (lookup, listed) in lookups.iter_mut().zip(&mut listed) {
        if lookup.job.queued_with.is_some() && !listed.is_some_and(|it| it.state.is_waiting()) {
            let read = JobLookup::of(lookup.job);
            match (&read.id, read.cluster()) == (&lookup.id, lookup.cluster()) {
                true => *lookup = read,
                false => (lookup.id, *listed) = (None, None),
            }
        }
    }
    let pairs = Vec::from_iter(lookups.iter().zip(listed));
    cancel_late_arrivals(client, &pairs);
    let accounts = accounts(client, &pairs).unwrap_or_default();
    let is_stale = is_listing_stale(client, &pairs);
    let known = queue.iter().map(|job| &job.id).chain(accounts.keys());
    let arrays: HashSet<&str> = known.map(|id| job_of_task(id)).collect();
    let status = |(lookup, listed): Listed| {
        let accounted = lookup.id.as_ref().and_then(|id| accounts.get(id));
        let status = match lookup.status(listed, accounted) {
            // Slurm keeps no record of a task that is cancelled alone before it starts.
            JobStatus::Gone(_) if lookup.is_unstarted_task_of(&arrays) => {
                JobStatus::Ended { ending: Ending::Cancelled, seconds: None, peak_memory: None }
            }
            JobStatus::Gone(_) if is_stale && lookup.is_new() => {
                JobStatus::Unknown("Slurm has just accepted it, but squeue does not list it".into())
            }
            status => status,
        };
        let is_packed = matches!(lookup.job.kind, SubmissionKind::Pack { .. });
        let rests = lookup.job.queued_with.is_some() && matches!(status, JobStatus::Waiting(_));
        let status =
            if is_packed && !rests { pack::status_of_member(lookup.job, status) } else { status };
        (lookup.id.clone(), status)
    };
    pairs.into_iter().map(status).collect()
}

/// A submission, and its job if the queue lists that.
type Listed<'a> = (&'a JobLookup<'a>, Option<&'a QueuedJob>);

/// The accounts of the jobs that have ended. Where Slurm keeps none or does not answer, the events decide.
fn accounts(client: &Client, jobs: &[Listed]) -> Option<HashMap<String, AccountedJob>> {
    let ended = jobs.iter().filter(|(_, listed)| listed.is_none_or(|job| job.state.has_ended()));
    let ids: IndexSet<&str> =
        ended.filter_map(|(lookup, _)| lookup.id.as_deref()).map(job_of_task).collect();
    let oldest =
        jobs.iter().map(|(lookup, _)| lookup.job.created).min().filter(|_| !ids.is_empty())?;
    let since = (oldest - jiff::SignedDuration::from_hours(24)).strftime("%Y-%m-%d").to_string();
    client.accounted_jobs(&Vec::from_iter(ids), &since).ok_or_log()
}

/// Cancels the jobs that turned up only after they were cancelled. If that fails, the next call tries again.
fn cancel_late_arrivals(client: &Client, jobs: &[Listed]) {
    let mut late: IndexMap<String, &Submission> = IndexMap::new();
    for (JobLookup { job, events, .. }, listed) in jobs {
        if let Some(listed) = listed.filter(|listed| listed.state.is_pending_or_running())
            && events.cancel_requested
            && job.verdict.is_none()
        {
            late.insert(listed.id.clone(), job);
        }
    }
    late.retain(|_, job| pack::has_nothing_else_to_run(job));
    client.cancel_jobs(&Vec::from_iter(late.into_keys())).ok_or_log();
}

/// Whether the listing may be older than the newest job, as where a site answers from a cache.
fn is_listing_stale(client: &Client, jobs: &[Listed]) -> bool {
    let missed = jobs.iter().rfind(|(lookup, listed)| listed.is_none() && lookup.is_new());
    missed.is_some_and(|(lookup, _)| match lookup.id.as_ref().map(|id| client.shown_job(id)) {
        Some(Ok(shown)) => shown.is_some_and(|job| lookup.owns(&job) && !job.state.has_ended()),
        _ => true,
    })
}
