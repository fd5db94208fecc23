//! What a job asks of sortie at its start and its end, so that chains and long runs need no client.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use super::refresh;
use crate::diagnostic::text::count;
use crate::diagnostic::{OkOrLog, Result};
use crate::host::{Digest, Environment, glob};
use crate::record::{Events, JobStatus, Note, Run, RunState};
use crate::slurm::Client;

/// A larger file of a checkpoint is told by its size and time, which spares the nodes reading it.
const LARGEST_READ: u64 = 64 << 20;
/// The wait for a program that writes its checkpoint on Slurm's TERM. Slurm usually allows 30 seconds.
const CHECKPOINT_TIMEOUT: Duration = Duration::from_secs(20);
/// The pauses, in seconds, for a shared file system to show this node how the earlier jobs ended.
const DEPENDENCY_PAUSES: [u64; 6] = [1, 2, 4, 8, 15, 30];

/// Whether the attempt that has just started may run its command. If not, the events say why.
pub fn begin(dir: &Path, environment: &Environment) -> Result<bool> {
    let run = Run::open(dir)?;
    if let Some(why) = unmet_dependency(&run, environment) {
        return Note::Unmet(&why).append(dir).map(|()| false);
    }
    let Some(continuation) = &run.record.continuation else { return Ok(true) };
    let events = Events::read(dir);
    let attempt = events.attempts.len() as u32;
    if attempt > continuation.attempts {
        return Note::Last(&attempts_spent(continuation.attempts)).append(dir).map(|()| false);
    }
    if let Some(id) = slurm_job(&run, &events).filter(|_| attempt == continuation.attempts) {
        // If this fails, a requeued job stops itself above.
        Client::new(environment).forbid_requeue(id).ok_or_log();
    }
    Ok(true)
}

/// Notes what an attempt starts from, once its inputs are there.
pub fn note_checkpoint(run: &Run) -> Result<()> {
    let note = |_| Note::Checkpoint(&checkpoint_digest(run)).append(&run.dir);
    run.record.continuation.as_ref().map_or(Ok(()), note)
}

/// Requeues an attempt that ran out of time. Returns false if the jobs after this one must not start.
pub fn end(dir: &Path, environment: &Environment) -> Result<bool> {
    let (run, events) = (Run::open(dir)?, Events::read(dir));
    let Some(attempt) = events.attempts.last() else { return Ok(false) };
    if let Some(id) = slurm_job(&run, &events).filter(|_| attempt.ran_out_of_time()) {
        let timeout = if attempt.was_being_ended() { CHECKPOINT_TIMEOUT } else { Duration::ZERO };
        if may_continue(&run, &events, timeout)?
            && let Err(error) = Client::new(environment).requeue(id)
        {
            let why = format!(
                "it could not be requeued ({}); `sortie resume` continues it",
                error.quoted().unwrap_or(error.message())
            );
            Note::Last(&why).append(dir)?;
        }
        return Ok(false);
    }
    // A verdict that rests on a doubt is left to the start of the next job.
    if run.record.is_depended_on
        && attempt.status == Some(0)
        && run.judge(None, &JobStatus::Gone(String::new()), &events).state == RunState::Failed
    {
        return Note::Rejected.append(dir).map(|()| false);
    }
    Ok(true)
}

/// Whether an attempt that ran out of time should be followed by another. If not, the events say why.
pub(super) fn may_continue(run: &Run, events: &Events, timeout: Duration) -> Result<bool> {
    let continuation = run.record.continuation.as_ref().filter(|it| it.checkpoint.is_some());
    let Some(continuation) = continuation else { return Ok(false) };
    if events.attempts.len() as u32 >= continuation.attempts {
        return Note::Last(&attempts_spent(continuation.attempts)).append(&run.dir).map(|()| false);
    }
    let at_start = events.attempts.last().and_then(|attempt| attempt.checkpoint.clone());
    let has_advanced =
        || at_start.as_ref().is_some_and(|at_start| *at_start != checkpoint_digest(run));
    if has_advanced() {
        return Ok(true);
    }
    // Noted first, since Slurm may kill the job during the wait.
    Note::Last("its checkpoint did not advance, so it is not continued").append(&run.dir)?;
    let deadline = Instant::now() + timeout;
    while Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(250));
        if has_advanced() {
            return Ok(true);
        }
    }
    Ok(false)
}

fn attempts_spent(attempts: u32) -> String {
    format!("it has had its {}; `sortie resume` gives it as many again", count(attempts, "attempt"))
}

fn slurm_job<'a>(run: &Run, events: &'a Events) -> Option<&'a str> {
    let is_own_job = run.record.scheduler.is_batch() && run.record.pack.is_none();
    events.attempts.last().filter(|_| is_own_job).map(|attempt| attempt.job.as_str())
}

fn checkpoint_digest(run: &Run) -> String {
    let pattern = run.record.continuation.as_ref().and_then(|it| it.checkpoint.as_ref());
    let tops = pattern.map(|pattern| glob::matching(&run.dir.join(pattern))).unwrap_or_default();
    let entries =
        tops.iter().flat_map(|top| walkdir::WalkDir::new(top).sort_by_file_name()).flatten();
    let mut digest = Digest::default();
    for path in entries.map(walkdir::DirEntry::into_path) {
        let Some(file) = path.metadata().ok().filter(|file| file.is_file()) else { continue };
        let contents = (file.len() <= LARGEST_READ).then(|| Digest::of_file(&path).ok_or_log());
        let stamp = || format!("{:?}", (file.len(), file.mtime(), file.mtime_nsec()));
        digest
            .add(path.as_os_str().as_encoded_bytes())
            .add(contents.flatten().unwrap_or_else(stamp));
    }
    digest.short()
}

/// Why `run` must not start, if a run that it depends on has not passed.
pub(super) fn unmet_dependency(run: &Run, environment: &Environment) -> Option<String> {
    let opened = run.record.dependencies.iter().map(|dir| Run::open(dir));
    let mut earlier = match opened.collect::<Result<Vec<Run>>>() {
        Ok(earlier) => earlier,
        Err(error) => {
            return Some(format!("a run that it depends on is gone: {}", error.message()));
        }
    };
    let mut pauses = DEPENDENCY_PAUSES.iter().filter(|_| run.record.scheduler.is_batch());
    loop {
        refresh(&mut earlier, environment);
        let unpassed = || earlier.iter().filter(|run| run.state() != RunState::Passed);
        let is_certain = |run: &&Run| matches!(run.state(), RunState::Failed | RunState::Cancelled);
        match (unpassed().find(is_certain), unpassed().next()?, pauses.next()) {
            (None, _, Some(seconds)) => std::thread::sleep(Duration::from_secs(*seconds)),
            (certain, first, _) => return Some(certain.unwrap_or(first).as_unmet_dependency()),
        }
    }
}
