//! Submits jobs in order, as far as the queue has room and the jobs that they depend on are known.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::dependencies::{self, Dependencies, EarlierRuns};
use super::lookup::JobLookup;
use crate::diagnostic::{Error, OkOrLog, Result, console};
use crate::execute::Submission;
use crate::execute::pack::script_to_submit;
use crate::host::{Environment, files};
use crate::job::names;
use crate::recipe::MOST_RUNS;
use crate::record::{Ending, Events, Note, ScriptCall};
use crate::slurm::own_script::submitting_environment;
use crate::slurm::tasks::ArrayLimits;
use crate::slurm::{self, Array, Client, QueuedJob, Refusal, SbatchAnswer};

/// Submits jobs to one cluster, and counts the room that is left in its queue.
pub struct Submitter<'a> {
    pub(super) client: &'a Client,
    environment: &'a Environment,
    /// The tasks that are resumed together, by the file of their answer.
    resumed_tasks: HashMap<PathBuf, Vec<u32>>,
    /// Slurm is asked once for these two, and only when they matter.
    queue: Option<Option<Vec<QueuedJob>>>,
    array_limits: Option<ArrayLimits>,
    /// How many more jobs may be queued, by partition and QOS.
    room: HashMap<[Option<String>; 2], usize>,
}

/// What came of one call of `sbatch`.
pub enum Reply {
    /// The job is, or may be, with Slurm. Its id is not always known yet.
    Submitted(Option<String>),
    Refused(Refusal),
}

impl<'a> Submitter<'a> {
    pub fn new(client: &'a Client, jobs: &[Submission], environment: &'a Environment) -> Self {
        let mut resumed_tasks: HashMap<PathBuf, Vec<u32>> = HashMap::new();
        for (job, task) in jobs.iter().filter_map(|job| Some((job, job.task()?))) {
            if !job.answer_file().ends_with(names::SUBMISSION) {
                resumed_tasks.entry(job.answer_file()).or_default().push(task);
            }
        }
        Self {
            client,
            environment,
            resumed_tasks,
            queue: None,
            array_limits: None,
            room: HashMap::new(),
        }
    }

    /// Submits `job` and notes its id. A job that has been submitted or cancelled is left alone.
    pub fn submit(&mut self, job: &mut Submission, earlier: &mut EarlierRuns) -> Result<()> {
        let JobLookup { events, answer, id, .. } = JobLookup::of(job);
        if events.cancel_requested || answer.is_some() {
            job.note_submitted(id);
            return Ok(());
        }
        let mut options = match earlier.of(job)? {
            Dependencies::After(conditions) => dependencies::options(job, &conditions),
            Dependencies::NotSubmitted => return job.defer(events.deferred),
            Dependencies::Failed => {
                return Note::Cancel.append(&job.folder).and_then(|()| job.defer(events.deferred));
            }
        };
        let room = self.room_for(job);
        let Some(left) = room.checked_sub(1) else { return job.defer(events.deferred) };
        *room = left;
        let (folder, _, output) = job.files();
        options.extend(slurm::escaped_output(&folder.join(output)));
        self.call_sbatch(job, &options, events.deferred, true)
    }

    /// Calls `sbatch` as the user would have, for a script whose files lie in `leader`.
    fn submit_own_script(&self, leader: &Path, added: &[String], answer: &Path) -> Result<bool> {
        let ScriptCall { folder, mut options, link, arguments, variables, array, .. } =
            ScriptCall::read(leader)?;
        options.extend_from_slice(added);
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
        job: &mut Submission,
        options: &[String],
        was_deferred: bool,
        may_retry: bool,
    ) -> Result<()> {
        let (folder, script, answer) = (job.files().0, script_to_submit(job)?, job.answer_file());
        let has_ended = match job.own_script() {
            Some(own) => self.submit_own_script(folder, &own.options, &answer),
            None => self.client.submit(folder, options, &[script.into()], &answer),
        }?;
        match self.reply(job, has_ended)? {
            Reply::Submitted(id) => job.note_submitted(id),
            Reply::Refused(refusal) if self.must_wait(&refusal, was_deferred) => {
                *self.room_for(job) = 0;
                job.defer(false)?;
                files::remove(&answer)?;
            }
            // With nothing queued, either the last job has just ended or the budget is spent.
            Reply::Refused(refusal) if refusal.is_queue_full() && may_retry => {
                files::remove(&answer)?;
                self.call_sbatch(job, options, was_deferred, false)?;
            }
            Reply::Refused(refusal) => return Err(refused(job, &refusal)),
        }
        Ok(())
    }

    /// Reads the answer for `job`, once its `sbatch` has ended or is no longer waited for.
    pub(super) fn reply(&self, job: &Submission, has_ended: bool) -> Result<Reply> {
        let lookup = JobLookup::of(job);
        Ok(match &lookup.answer {
            Some(SbatchAnswer::Accepted { .. }) => Reply::Submitted(lookup.id),
            Some(SbatchAnswer::Refused(refusal)) => {
                // A site's wrapper around sbatch can fail after the job is queued.
                let is_certain = refusal.is_queue_full() || refusal.is_temporary();
                let id = (!is_certain).then(|| self.find_id(&lookup, true)).flatten();
                id.map_or(Reply::Refused(refusal.clone()), |id| Reply::Submitted(Some(id)))
            }
            None if has_ended => {
                let folder = lookup.answer_file.parent().unwrap_or(&job.folder);
                return Err(error!("cannot write in {}", folder.display())
                    .hint("check the space and your quota there"));
            }
            None | Some(SbatchAnswer::Unclear) => {
                let id = self.find_id(&lookup, false);
                if id.is_none() {
                    warn_of_unclear_answer(job);
                }
                Reply::Submitted(id)
            }
        })
    }

    /// Whether a job that got `refusal` is to be tried again later.
    pub(super) fn must_wait(&mut self, refusal: &Refusal, was_deferred: bool) -> bool {
        match refusal.is_queue_full() {
            true => {
                self.queue = None;
                self.queue().is_none_or(|queue| !queue.is_empty())
            }
            false => refusal.is_temporary() && was_deferred,
        }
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

    /// The user's jobs that have not ended, or `None` if Slurm does not answer.
    pub(super) fn queue(&mut self) -> Option<&[QueuedJob]> {
        let ask = || {
            let mut queue = self.client.queued_jobs().ok_or_log()?;
            queue.retain(|job| !job.state.has_ended());
            Some(queue)
        };
        self.queue.get_or_insert_with(ask).as_deref()
    }

    pub(super) fn array_limits(&mut self) -> ArrayLimits {
        *self.array_limits.get_or_insert_with(|| self.client.array_limits())
    }

    pub(super) fn room_for(&mut self, job: &Submission) -> &mut usize {
        let [partition, qos] = ["partition", "qos"].map(|name| job.request.option(name));
        let competes = |other: &&QueuedJob| {
            partition.is_none_or(|name| name == other.partition)
                && qos.is_none_or(|name| name == other.qos)
        };
        let queue = job.queue_limit.and_then(|_| self.queue());
        let queued = queue.into_iter().flatten().filter(competes).count();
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

pub(super) fn refused(job: &Submission, refusal: &Refusal) -> Error {
    error!("Slurm refused {}", job.label).quoting(&refusal.0)
}
