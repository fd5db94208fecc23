//! Submits runs in order, as far as the queue has room and the jobs that they depend on are known.

use std::collections::HashMap;

use super::belongs_to;
use super::submission::Submission;
use crate::diagnostic::{Error, Result, talk};
use crate::host::files;
use crate::record::{Ending, Events, Note, Outcome, Run, State};
use crate::slurm::{Client, QueuedJob};

/// Slurm's name for each limit on queued jobs holds one of these.
const QUEUE_IS_FULL: [&str; 2] = ["MaxSubmit", "GrpSubmit"];

pub struct Handover<'a> {
    client: &'a Client,
    /// The user's jobs that have not ended, asked for once and only when a limit matters.
    queue: Option<Vec<QueuedJob>>,
    /// By the options that select a partition.
    room: HashMap<[Option<String>; 2], usize>,
}

enum Dependencies {
    /// Each as Slurm writes it, such as `afterok:7`.
    After(Vec<String>),
    NotSubmitted,
    Failed,
}

impl<'a> Handover<'a> {
    pub fn new(client: &'a Client) -> Self {
        Self { client, queue: None, room: HashMap::new() }
    }

    /// Does nothing for a run that has been submitted or cancelled.
    pub fn submit(&mut self, run: &mut Run) -> Result<()> {
        let events = Events::read(&run.dir);
        let submission = match Submission::of(run, &events) {
            _ if events.cancel_requested => return Ok(()),
            Submission::NotTried => match self.try_now(run, &events)? {
                Some(submission) => submission,
                None if events.deferred => return Ok(()),
                None => return Note::Deferred.append(&run.dir),
            },
            tried => tried,
        };
        let scheduler_id = submission.id(run, &events);
        run.update(Outcome { scheduler_id, ..run.record.outcome.clone() });
        Ok(())
    }

    /// `None` when it must wait.
    fn try_now(&mut self, run: &Run, events: &Events) -> Result<Option<Submission>> {
        let mut options = Vec::new();
        match dependencies(run)? {
            Dependencies::NotSubmitted => return Ok(None),
            Dependencies::Failed => return Note::Cancel.append(&run.dir).map(|()| None),
            Dependencies::After(ids) if ids.is_empty() => {}
            Dependencies::After(ids) => {
                let own = run.record.request.option("dependency").map(|own| format!(",{own}"));
                options.push(format!("--dependency={}{}", ids.join(","), own.unwrap_or_default()));
                options.push("--kill-on-invalid-dep=yes".into());
            }
        }
        let room = self.room_for(run);
        let Some(left) = room.checked_sub(1) else { return Ok(None) };
        *room = left;
        match Submission::make(run, events, options, self.client)? {
            // With nothing queued, the same words mean that the budget is spent.
            Submission::Refused(said)
                if QUEUE_IS_FULL.iter().any(|name| said.contains(name))
                    && !self.ask_queue().is_empty() =>
            {
                *self.room_for(run) = 0;
                Note::Deferred.append(&run.dir)?;
                files::remove(&run.submission_file()).map(|()| None)
            }
            Submission::Refused(said) => {
                Err(Error::new(format!("Slurm refused {}", run.id())).quoting(said))
            }
            Submission::Unanswered { .. } => Ok(Some(self.look_for(run, events))),
            accepted => Ok(Some(accepted)),
        }
    }

    fn look_for(&mut self, run: &Run, events: &Events) -> Submission {
        let queue = self.client.queued_jobs().unwrap_or_default();
        if let Some(job) = queue
            .into_iter()
            .find(|job| belongs_to(job, run) && !events.earlier.jobs.contains(&job.id))
        {
            return Submission::Accepted(job.id);
        }
        talk::warn(
            &Error::new(format!(
                "sbatch gave no clear answer for {}, so the job may or may not be queued",
                run.id()
            ))
            .hint("`sortie status` finds it if it is; it is never submitted twice"),
        );
        Submission::Unanswered { recently: true }
    }

    fn ask_queue(&mut self) -> &[QueuedJob] {
        let mut queue = self.client.queued_jobs().unwrap_or_default();
        queue.retain(|job| Ending::from_slurm_state(&job.state).is_none());
        self.queue.insert(queue)
    }

    fn room_for(&mut self, run: &Run) -> &mut usize {
        let request = &run.record.request;
        let [partition, qos] = ["partition", "qos"].map(|name| request.option(name));
        if run.record.queue_limit.is_some() && self.queue.is_none() {
            self.ask_queue();
        }
        let competes = |job: &&QueuedJob| {
            partition.is_none_or(|name| name == job.partition)
                && qos.is_none_or(|name| name == job.qos)
        };
        let queued = self.queue.iter().flatten().filter(competes).count();
        let room = run
            .record
            .queue_limit
            .map_or(usize::MAX, |limit| (limit as usize).saturating_sub(queued));
        self.room.entry([partition, qos].map(|name| name.map(str::to_owned))).or_insert(room)
    }
}

/// Slurm refuses to wait for a job that it has forgotten, so those that have passed are left out.
fn dependencies(run: &Run) -> Result<Dependencies> {
    // With the number of a job's runs that are not waited for.
    let mut ids = indexmap::IndexMap::new();
    for dir in &run.record.dependencies {
        let earlier = Run::open(dir)?;
        let events = Events::read(dir);
        let is_current = earlier.record.outcome.resumes == events.earlier.jobs.len();
        match (
            earlier.record.outcome.alone.as_ref().filter(|_| is_current),
            Submission::of(&earlier, &events).id(&earlier, &events),
        ) {
            (Some(alone), _)
                if alone.state == State::Passed && earlier.state() != State::Failed => {}
            (Some(_), _) => return Ok(Dependencies::Failed),
            (None, Some(id)) => {
                let runs =
                    if earlier.record.pack.is_some() { earlier.record.batch_size } else { 1 };
                let others = ids.entry(id).or_insert(runs);
                *others = others.saturating_sub(1);
            }
            (None, None) => return Ok(Dependencies::NotSubmitted),
        }
    }
    // A pack fails with any of its runs, so the job that needs only some checks them as it starts.
    let condition = |(id, others)| format!("after{}:{id}", if others == 0 { "ok" } else { "any" });
    Ok(Dependencies::After(ids.into_iter().map(condition).collect()))
}
