//! Submits runs in order, as far as the queue has room and the jobs that they depend on are known.

use std::collections::HashMap;

use super::submission::Submission;
use super::trail::JobLookup;
use crate::diagnostic::{Error, Result, console};
use crate::host::files;
use crate::record::{Ending, Events, Note, Outcome, Run, RunState};
use crate::slurm::{Client, QueuedJob};

/// Slurm's name for each limit on queued jobs holds one of these.
const QUEUE_IS_FULL: [&str; 2] = ["MaxSubmit", "GrpSubmit"];
/// What `sbatch` says when no job of anyone's can be submitted just now.
const TRY_LATER: [&str; 2] = ["connect failure", "Resource temporarily unavailable"];

pub struct Submitter<'a> {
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

impl<'a> Submitter<'a> {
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
        self.call_sbatch(run, events, options, true)
    }

    fn call_sbatch(
        &mut self,
        run: &Run,
        events: &Events,
        options: Vec<String>,
        may_retry: bool,
    ) -> Result<Option<Submission>> {
        let said = match Submission::make(run, events, options.clone(), self.client)? {
            Submission::Refused(said) => said,
            Submission::Unanswered { .. } => {
                return Ok(Some(
                    self.look_for(run).ok().flatten().unwrap_or_else(|| in_doubt(run)),
                ));
            }
            accepted => return Ok(Some(accepted)),
        };
        let says = |words: &[&str]| words.iter().any(|word| said.contains(word));
        let (is_full, is_busy) = (says(&QUEUE_IS_FULL), says(&TRY_LATER));
        let must_wait = if is_full {
            self.ask_queue().is_none_or(|queue| !queue.is_empty())
        } else if is_busy {
            events.deferred
        } else if let Ok(Some(found)) = self.look_for(run) {
            // A site's wrapper can fail after the job is in.
            return Ok(Some(found));
        } else {
            false
        };
        if must_wait {
            *self.room_for(run) = 0;
            Note::Deferred.append(&run.dir)?;
            return files::remove(&run.submission_file()).map(|()| None);
        }
        // With nothing queued, either the last job has just ended or the budget is spent.
        if is_full && may_retry {
            files::remove(&run.submission_file())?;
            return self.call_sbatch(run, events, options, false);
        }
        Err(Error::new(format!("Slurm refused {}", run.id())).quoting(said))
    }

    fn look_for(&self, run: &Run) -> Result<Option<Submission>> {
        let trail = JobLookup::of(run);
        let id = match trail.id.clone() {
            None => {
                self.client.queued_jobs()?.into_iter().find(|job| trail.owns(job)).map(|job| job.id)
            }
            noted => noted,
        };
        Ok(id.map(|id| Submission::Accepted { id, cluster: None }))
    }

    /// `None` if Slurm does not answer.
    fn ask_queue(&mut self) -> Option<&[QueuedJob]> {
        let answer = self.client.queued_jobs();
        let has_answered = answer.is_ok();
        let queue = self.queue.insert(answer.unwrap_or_default());
        queue.retain(|job| Ending::from_slurm_state(&job.state).is_none());
        has_answered.then_some(queue)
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

fn in_doubt(run: &Run) -> Submission {
    console::warn(
        &Error::new(format!(
            "sbatch gave no clear answer for {}, so the job may or may not be queued",
            run.id()
        ))
        .hint("`sortie status` finds it if it is; it is never submitted twice"),
    );
    Submission::Unanswered { recently: true }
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
                if alone.state == RunState::Passed && earlier.state() != RunState::Failed => {}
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
