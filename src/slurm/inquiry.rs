//! Finds any user's jobs by their ids, in the controller and in the accounts.

use std::collections::BTreeMap;
use std::time::Duration;

use indexmap::IndexSet;
use jiff::{SignedDuration, Timestamp};

use super::{Client, JobFacts, JobId, JobPart};
use crate::diagnostic::{Error, OkOrLog, Result};
use crate::host::Sorting;

/// Slurm gives a job a new time of submission as it requeues it. A longer gap means that the id was reused.
const LONGEST_REQUEUE: SignedDuration = SignedDuration::from_hours(24);

/// The controller sends a job's end to the accounts within seconds, unless they are down.
const LONGEST_LAG: SignedDuration = SignedDuration::from_secs(15);
const LAG_PAUSES: [u64; 3] = [1, 2, 3];

/// A series of questions to Slurm. A service that has failed once is not waited for again.
pub struct Inquiry {
    pub(super) client: Client,
    /// Why the controller did not answer.
    pub queue_error: Option<Error>,
    pub accounts: Accounts,
}

/// Whether `sacct` can be asked.
pub enum Accounts {
    /// It can, for these fields.
    Kept(Vec<&'static str>),
    NotKept,
    Unanswered(Error),
}

impl Accounts {
    fn after(error: Error) -> Self {
        let is_disabled = error.quoted().is_some_and(|it| it.contains("storage is disabled"));
        if is_disabled { Self::NotKept } else { Self::Unanswered(error) }
    }
}

impl Inquiry {
    pub fn new(client: Client) -> Self {
        let accounts = client.account_fields().map_or_else(Accounts::after, Accounts::Kept);
        Self { client, queue_error: None, accounts }
    }

    pub(super) fn queue(&mut self, selection: &str) -> Vec<JobFacts> {
        if self.queue_error.is_some() {
            return Vec::new();
        }
        self.client.queue_listing(selection).unwrap_or_else(|error| {
            self.queue_error = Some(error);
            Vec::new()
        })
    }

    fn listed(&mut self, ids: IndexSet<String>) -> Vec<JobFacts> {
        if ids.is_empty() {
            return Vec::new();
        }
        let selection = selection_of(ids);
        // The controller is asked last, so that its word is always the newer one.
        let accounted = match &self.accounts {
            Accounts::Kept(fields) => self.client.account_listing(fields, &[&selection]),
            _ => Ok(Vec::new()),
        };
        let accounted = accounted.unwrap_or_else(|error| {
            self.accounts = Accounts::after(error);
            Vec::new()
        });
        merge(accounted, self.queue(&selection))
    }

    /// The jobs that each of `ids` names. The number of calls does not depend on the number of ids.
    pub fn jobs(&mut self, ids: &[JobId]) -> Vec<Vec<JobFacts>> {
        let mut jobs = self.listed(ids.iter().map(as_asked).collect());
        // The accounts list a task that never started only with its array, and a component's own number
        // does not give the first component, which has the script.
        let unlisted = ids.iter().filter(|id| {
            matches!(id.part, JobPart::Task(_)) && !jobs.iter().any(|job| id.covers(&job.id))
        });
        let without_first = jobs.iter().map(|job| &job.id).filter(|id| {
            matches!(id.part, JobPart::Component(_)) && first_component(&jobs, id).is_none()
        });
        let further = IndexSet::<u32>::from_iter(unlisted.chain(without_first).map(|id| id.number));
        let more = self.listed(further.iter().map(u32::to_string).collect());
        jobs.retain(|job| !more.iter().any(|it| it.id == job.id));
        jobs.extend(more);
        ids.iter().map(|id| named(&jobs, id)).collect()
    }

    /// As `jobs`, but if the jobs have only just ended, the accounts get a moment to catch up.
    pub fn jobs_in_full(&mut self, ids: &[JobId]) -> Vec<Vec<JobFacts>> {
        let is_over = |job: &JobFacts| job.state.has_ended() || job.state.is_completing();
        let lags = |job: &JobFacts| {
            let is_recent =
                job.ended.is_none_or(|end| Timestamp::now().duration_since(end) < LONGEST_LAG);
            is_recent && job.started.is_some() && !job.is_accounted_to_its_end
        };
        let mut jobs = self.jobs(ids);
        for pause in LAG_PAUSES {
            let all = || jobs.iter().flatten();
            if !(matches!(self.accounts, Accounts::Kept(_))
                && all().all(is_over)
                && all().any(lags))
            {
                break;
            }
            std::thread::sleep(Duration::from_secs(pause));
            jobs = self.jobs(ids);
        }
        jobs
    }

    /// What the accounts alone have of each of `ids`. The controller is not asked.
    pub fn accounted(&self, ids: &[JobId]) -> Vec<Option<JobFacts>> {
        // An array's number lists all its tasks, and keeps the command line short.
        let selection = selection_of(ids.iter().map(|id| id.number.to_string()).collect());
        let listed = match &self.accounts {
            Accounts::Kept(fields) => {
                self.client.account_listing(fields, &[&selection]).ok_or_log()
            }
            _ => None,
        };
        let jobs = merge(listed.unwrap_or_default(), Vec::new());
        let find = |id| jobs.binary_search_by(|job| job.id.cmp(id)).ok().map(|at| jobs[at].clone());
        ids.iter().map(find).collect()
    }

    /// The jobs of a user that the controller has, and those that ran within `period`.
    pub fn jobs_of_user(&mut self, uid: u32, period: Option<[Timestamp; 2]>) -> Vec<JobFacts> {
        let user = format!("--user={uid}");
        let accounted = match (&self.accounts, period) {
            (Accounts::Kept(fields), Some(period)) => {
                // Times that count from now mean the same in every time zone.
                let ago = |time: Timestamp| Timestamp::now().duration_since(time).as_secs().max(0);
                let start = format!("--starttime=now-{}", ago(period[0]) + 60);
                let end = format!("--endtime=now-{}", ago(period[1]));
                self.client.account_listing(fields, &["-X", &user, &start, &end]).ok_or_log()
            }
            _ => None,
        };
        merge(accounted.unwrap_or_default(), self.queue(&user))
    }

    /// The script as it was submitted, and the command that prints it, if Slurm has kept it.
    pub fn stored_script(&self, job: &JobFacts) -> Option<(String, String)> {
        let id = as_asked(&job.id);
        let ask = |program: &str, arguments: &[&str]| {
            let printed = self.client.ask(program, arguments).ok_or_log()?;
            // The accounts put a title above the script, or above the word NONE.
            let start = if printed.starts_with("#!") { 0 } else { printed.find("\n#!")? + 1 };
            let script = printed[start..].split("\nBatch Script for ").next()?.trim_end();
            Some((format!("{script}\n"), format!("{program} {}", arguments.join(" "))))
        };
        let (in_queue, in_accounts) =
            (job.is_in_queue && self.queue_error.is_none(), job.is_in_accounts);
        let of_controller = || ask("scontrol", &["write", "batch_script", &id, "-"]);
        let of_accounts = || ask("sacct", &["-B", "-j", &id]);
        (in_queue.then(of_controller).flatten()).or_else(|| in_accounts.then(of_accounts).flatten())
    }
}

impl Client {
    /// The controller's word on one job, or `None` if it has forgotten the job.
    pub fn queued_job(&self, id: &JobId) -> Result<Option<JobFacts>> {
        Ok(named(&self.queue_listing(&format!("--jobs={}", as_asked(id)))?, id).into_iter().next())
    }
}

fn selection_of(ids: IndexSet<String>) -> String {
    format!("--jobs={}", Vec::from_iter(ids).join(","))
}

/// The commands agree only on the ids of whole jobs and of single tasks.
fn as_asked(id: &JobId) -> String {
    if let JobPart::Task(_) = id.part { id.to_string() } else { id.number.to_string() }
}

fn first_component<'a>(jobs: &'a [JobFacts], id: &JobId) -> Option<&'a JobFacts> {
    jobs.iter().find(|job| job.id == JobId { number: id.number, part: JobPart::Component(0) })
}

/// Those of `jobs` that `id` names.
fn named(jobs: &[JobFacts], id: &JobId) -> Vec<JobFacts> {
    let is_named = |job: &&JobFacts| id.covers(&job.id) || *id == JobId::whole(job.number);
    let mut found = Vec::from_iter(jobs.iter().filter(is_named).cloned());
    // Slurm reuses its numbers, and the accounts keep the jobs that had them before.
    let family = |job: &JobFacts| {
        (job.id.number, job.id.is_of_array(), job.id.part == JobPart::Whole, job.uid)
    };
    let newest = found.iter().max_by_key(|job| (job.is_in_queue, job.submitted)).map(family);
    found.retain(|job| Some(family(job)) == newest);
    if let JobPart::Task(_) = id.part {
        found.order_by_key(|job| (!job.is_in_queue, job.id != *id));
        found.truncate(1);
        found.iter_mut().for_each(|job| job.id = id.clone());
    }
    for job in found.iter_mut().filter(|job| matches!(job.id.part, JobPart::Component(1..))) {
        if let Some(first) = first_component(jobs, &job.id) {
            job.first_component = Some(Box::new(first.clone()));
        }
    }
    found
}

/// One entry for each job: its last attempt, with the controller's word before that of the accounts.
fn merge(mut accounted: Vec<JobFacts>, queued: Vec<JobFacts>) -> Vec<JobFacts> {
    // The accounts lag behind in which tasks of an array still wait.
    let in_queue = IndexSet::<u32>::from_iter(queued.iter().map(|job| job.id.number));
    accounted.retain(|job| {
        job.state.has_ended()
            || !matches!(job.id.part, JobPart::Tasks(_))
            || !in_queue.contains(&job.id.number)
    });
    let is_ended_range =
        |job: &JobFacts| job.state.has_ended() && matches!(job.id.part, JobPart::Tasks(_));
    for newer in queued.iter().filter(|job| is_ended_range(job)) {
        let same =
            accounted.iter_mut().filter(|job| is_ended_range(job) && job.id.covers(&newer.id));
        same.for_each(|job| job.id = newer.id.clone());
    }
    accounted.order_by_key(|job| job.submitted);
    let mut jobs: BTreeMap<JobId, JobFacts> = BTreeMap::new();
    for mut job in accounted.into_iter().chain(queued) {
        if let Some(before) = jobs.remove(&job.id) {
            job.follow(before);
        }
        jobs.insert(job.id.clone(), job);
    }
    jobs.into_values().collect()
}

impl JobFacts {
    /// Takes over what an older entry under the same id knows, if that is of the same job.
    fn follow(&mut self, before: Self) {
        let gap = self.submitted.zip(before.ended).map(|(next, end)| next.duration_since(end));
        if (self.uid, &self.folder) != (before.uid, &before.folder) || gap > Some(LONGEST_REQUEUE) {
            return;
        }
        self.submit_line = self.submit_line.take().or(before.submit_line);
        self.is_in_accounts = true;
        self.earlier = before.earlier;
        if self.is_in_queue && self.submitted == before.submitted && !before.state.is_waiting() {
            (self.cancelled_by, self.unique_id) = (before.cancelled_by, before.unique_id);
            self.is_accounted_to_its_end = before.is_accounted_to_its_end;
            // The sum of the CPU time is whole only once the accounts have the job's end.
            self.cpu_seconds = before.cpu_seconds.filter(|_| before.state.has_ended());
            self.joules = before.joules.filter(|_| before.state.has_ended());
            self.steps = before.steps;
            if self.state.is_completing() && before.state.has_ended() {
                (self.state, self.ended) = (before.state, before.ended);
            }
        } else if before.started.is_some() {
            self.joules = self.joules.zip(before.joules).map(|(last, earlier)| last + earlier);
            self.earlier.push(before.state);
            self.restarts = self.restarts.max(self.earlier.len() as u32);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::slurm::JobState;

    fn attempt(id: &str, state: &str, submitted: i64, uid: u32) -> JobFacts {
        let (id, at) = (JobId::parse(id).unwrap(), |second| Timestamp::from_second(second).ok());
        let (started, ended, state) = (at(submitted), at(submitted + 5), JobState::parse(state));
        let (number, submitted, uid) = (id.number, at(submitted), Some(uid));
        JobFacts { id, number, state, submitted, started, ended, uid, ..JobFacts::default() }
    }

    #[test]
    fn a_requeue_is_told_from_a_reused_id() {
        let accounted = vec![
            attempt("7", "FAILED", 1, 1),
            attempt("7_1", "FAILED", 9, 2),
            attempt("7", "NODE_FAIL", 900_000, 1),
            attempt("7", "COMPLETED", 900_005, 1),
        ];
        let [job] = &named(&merge(accounted, Vec::new()), &JobId::whole(7))[..] else { panic!() };
        assert_eq!((&job.state, job.restarts), (&JobState::parse("COMPLETED"), 1));
        assert_eq!(job.earlier, [JobState::parse("NODE_FAIL")]);
    }
}
