//! Submits jobs in order, as far as the queue has room and the jobs that they depend on are known.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::lookup::JobLookup;
use crate::diagnostic::{Error, OkOrLog, Result, console};
use crate::execute::Submission;
use crate::host::{Environment, files};
use crate::job::names;
use crate::recipe::MOST_RUNS;
use crate::record::{Ending, Events, Note, Run, RunState, ScriptCall};
use crate::slurm::own_script::submitting_environment;
use crate::slurm::{self, Array, Client, QueuedJob, SbatchAnswer};

/// Submits jobs to one cluster, and counts the room that is left in its queue.
pub struct Submitter<'a> {
    client: &'a Client,
    environment: &'a Environment,
    /// The tasks that are resumed together, by the file of their answer.
    resumed_tasks: HashMap<PathBuf, Vec<u32>>,
    /// The user's jobs that have not ended. Slurm is asked once, and only when a limit matters.
    queue: Option<Vec<QueuedJob>>,
    /// How many more jobs may be queued, by partition and QOS.
    room: HashMap<[Option<String>; 2], usize>,
}

enum Dependencies {
    /// The conditions as Slurm writes them, such as `afterok:7`.
    After(Vec<String>),
    NotSubmitted,
    Failed,
}

/// What came of trying to submit a job.
enum Progress {
    /// The job is, or may be, with Slurm. Its id is not always known yet.
    Submitted(Option<String>),
    MustWait,
}

impl<'a> Submitter<'a> {
    pub fn new(client: &'a Client, jobs: &[Submission], environment: &'a Environment) -> Self {
        let mut resumed_tasks: HashMap<PathBuf, Vec<u32>> = HashMap::new();
        for (job, task) in jobs.iter().filter_map(|job| Some((job, job.task()?))) {
            if !job.answer_file().ends_with(names::SUBMISSION) {
                resumed_tasks.entry(job.answer_file()).or_default().push(task);
            }
        }
        Self { client, environment, resumed_tasks, queue: None, room: HashMap::new() }
    }

    /// Submits `job` and notes its id. A job that has been submitted or cancelled is left alone.
    pub fn submit(&mut self, job: &mut Submission) -> Result<()> {
        let JobLookup { events, answer, id, .. } = JobLookup::of(job);
        let progress = match answer {
            _ if events.cancel_requested => return Ok(()),
            Some(_) => Progress::Submitted(id),
            None => self.try_now(job, events.deferred)?,
        };
        match progress {
            Progress::Submitted(id) => job.job_id = id,
            Progress::MustWait if events.deferred => {}
            Progress::MustWait => Note::Deferred.append(&job.folder)?,
        }
        Ok(())
    }

    fn try_now(&mut self, job: &Submission, was_deferred: bool) -> Result<Progress> {
        let mut options = Vec::new();
        match dependencies(&job.dependencies)? {
            Dependencies::NotSubmitted => return Ok(Progress::MustWait),
            Dependencies::Failed => {
                return Note::Cancel.append(&job.folder).map(|()| Progress::MustWait);
            }
            Dependencies::After(conditions) if conditions.is_empty() => {}
            Dependencies::After(mut conditions) => {
                conditions.extend(job.request.option("dependency").map(str::to_owned));
                options.push(format!("--dependency={}", conditions.join(",")));
                options.push("--kill-on-invalid-dep=yes".into());
            }
        }
        let room = self.room_for(job);
        let Some(left) = room.checked_sub(1) else { return Ok(Progress::MustWait) };
        *room = left;
        let (folder, _, output) = job.files();
        options.extend(slurm::escaped_output(&folder.join(output)));
        self.call_sbatch(job, &options, was_deferred, true)
    }

    /// Calls `sbatch` as the user would have, for a script whose files lie in `leader`.
    fn submit_own_script(&self, leader: &Path, answer: &Path) -> Result<bool> {
        let ScriptCall { folder, mut options, link, arguments, variables, array, .. } =
            ScriptCall::read(leader)?;
        if let Some(tasks) = self.resumed_tasks.get(answer) {
            let at_once = array.and_then(|it| Array::parse(&it, MOST_RUNS).ok()?.at_once);
            options.push(Array { tasks: tasks.clone(), at_once }.option());
        }
        if !folder.is_dir() {
            return Err(error!(
                "{}, which the script is submitted from, is gone",
                folder.display()
            ));
        }
        let script =
            Vec::from_iter([link.to_string_lossy().into_owned()].into_iter().chain(arguments));
        let environment = submitting_environment(self.environment, variables.iter());
        self.client.with_environment(environment).submit(&folder, &options, &script, answer)
    }

    fn call_sbatch(
        &mut self,
        job: &Submission,
        options: &[String],
        was_deferred: bool,
        may_retry: bool,
    ) -> Result<Progress> {
        let (folder, script, _) = job.files();
        let has_ended = match job.own_script() {
            Some(_) => self.submit_own_script(folder, &job.answer_file()),
            None => self.client.submit(folder, options, &[script.into()], &job.answer_file()),
        }?;
        let lookup = JobLookup::of(job);
        let refusal = match &lookup.answer {
            Some(SbatchAnswer::Accepted { .. }) => return Ok(Progress::Submitted(lookup.id)),
            Some(SbatchAnswer::Refused(refusal)) => refusal,
            None if has_ended => {
                return Err(error!("cannot write in {}", folder.display())
                    .hint("check the space and your quota there"));
            }
            None | Some(SbatchAnswer::Unclear) => {
                let id = self.find_id(&lookup, false);
                if id.is_none() {
                    warn_of_unclear_answer(job);
                }
                return Ok(Progress::Submitted(id));
            }
        };
        let must_wait = if refusal.is_queue_full() {
            self.ask_queue().is_none_or(|queue| !queue.is_empty())
        } else if refusal.is_temporary() {
            was_deferred
        } else if let Some(id) = self.find_id(&lookup, true) {
            // A site's wrapper around sbatch can fail after the job is queued.
            return Ok(Progress::Submitted(Some(id)));
        } else {
            false
        };
        if must_wait {
            *self.room_for(job) = 0;
            Note::Deferred.append(&job.folder)?;
            return files::remove(&job.answer_file()).map(|()| Progress::MustWait);
        }
        // With nothing queued, either the last job has just ended or the budget is spent.
        if refusal.is_queue_full() && may_retry {
            files::remove(&job.answer_file())?;
            return self.call_sbatch(job, options, was_deferred, false);
        }
        Err(error!("Slurm refused {}", job.label).quoting(&refusal.0))
    }

    /// Slurm lists some jobs that it has refused, as failed. Where it `has_refused`, those do not count.
    fn find_id(&self, lookup: &JobLookup, has_refused: bool) -> Option<String> {
        lookup.id.clone().or_else(|| {
            let queue = self.client.queued_jobs().ok_or_log()?;
            let found = queue.into_iter().find(|queued| lookup.owns(queued))?;
            let is_refusal = has_refused
                && found.state.ending() == Some(Ending::Failed)
                && Events::read(&lookup.job.folder).attempts.is_empty();
            (!is_refusal).then_some(found.id)
        })
    }

    /// Returns `None` if Slurm does not answer.
    fn ask_queue(&mut self) -> Option<&[QueuedJob]> {
        let answer = self.client.queued_jobs().ok_or_log();
        let has_answered = answer.is_some();
        let queue = self.queue.insert(answer.unwrap_or_default());
        queue.retain(|job| !job.state.has_ended());
        has_answered.then_some(queue)
    }

    fn room_for(&mut self, job: &Submission) -> &mut usize {
        let [partition, qos] = ["partition", "qos"].map(|name| job.request.option(name));
        if job.queue_limit.is_some() && self.queue.is_none() {
            self.ask_queue();
        }
        let competes = |other: &&QueuedJob| {
            partition.is_none_or(|name| name == other.partition)
                && qos.is_none_or(|name| name == other.qos)
        };
        let queued = self.queue.iter().flatten().filter(competes).count();
        let room =
            job.queue_limit.map_or(usize::MAX, |limit| (limit as usize).saturating_sub(queued));
        self.room.entry([partition, qos].map(|name| name.map(str::to_owned))).or_insert(room)
    }
}

fn warn_of_unclear_answer(Submission { label, .. }: &Submission) {
    let message =
        format!("sbatch gave no clear answer for {label}, so the job may or may not be queued");
    let hint = "`sortie status` finds it if it is; it is never submitted twice";
    console::warn(&Error::new(message).hint(hint));
}

/// The jobs of the runs in `folders`. Those that have passed are left out, since Slurm refuses to
/// wait for a job that it has forgotten.
fn dependencies(folders: &[PathBuf]) -> Result<Dependencies> {
    // Each id comes with the number of the job's runs that are not waited for.
    let mut ids = indexmap::IndexMap::new();
    for folder in folders {
        let earlier = Run::open(folder)?;
        let (record, job) = (&earlier.record, Submission::of_run(&earlier));
        let JobLookup { events, id, .. } = JobLookup::of(&job);
        let is_current = record.outcome.resumes == events.earlier.jobs.len();
        match (record.outcome.alone.as_ref().filter(|_| is_current), id) {
            (Some(alone), _)
                if alone.state == RunState::Passed && earlier.state() != RunState::Failed => {}
            (Some(_), _) => return Ok(Dependencies::Failed),
            (None, Some(id)) => {
                let runs = if record.pack.is_some() { record.sweep_size } else { 1 };
                let others = ids.entry(id).or_insert(runs);
                *others = others.saturating_sub(1);
            }
            (None, None) => return Ok(Dependencies::NotSubmitted),
        }
    }
    // A pack fails with any of its runs, so a job that needs only some checks them as it starts.
    let condition = |(id, others)| format!("after{}:{id}", if others == 0 { "ok" } else { "any" });
    Ok(Dependencies::After(ids.into_iter().map(condition).collect()))
}
