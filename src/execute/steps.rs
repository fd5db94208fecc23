//! What a job asks of sortie at its start and its end, so that chains and long runs need no client.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use super::refresh;
use crate::diagnostic::text::count;
use crate::diagnostic::{OkOrLog, Result};
use crate::host::{Digest, Environment, glob};
use crate::record::{Attempt, Events, JobStatus, MEND_RESTART, Note, Run, RunState};
use crate::slurm::{Client, TIME_LIMIT_REASON};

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
    // The job may have requeued itself just as it was cancelled.
    if events.cancel_requested && continuation.until.is_some() {
        return Note::Unmet("it was cancelled").append(dir).map(|()| false);
    }
    run.save_values(&events)?;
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

/// Requeues an attempt that has left more to do. Returns false if the jobs after this one must not start.
pub fn end(dir: &Path, environment: &Environment) -> Result<bool> {
    let (run, events) = (Run::open(dir)?, Events::read(dir));
    let Some(attempt) = events.attempts.last() else { return Ok(false) };
    let client = Client::new(environment);
    let requeue = |id| {
        let Err(error) = client.requeue(id) else { return Ok(()) };
        let why = error.quoted().unwrap_or(error.message());
        Note::Last(&format!("it could not be requeued ({why}); `sortie resume` continues it"))
            .append(dir)
    };
    let was_preempted = run.record.goal().is_some()
        && attempt.slurm.as_ref().is_some_and(|job| job.was_preempted)
        && run.judge(None, &JobStatus::Gone(String::new()), &events).state != RunState::Passed;
    match slurm_job(&run, &events).filter(|_| !events.cancel_requested) {
        Some(id) if attempt.ran_out_of_time() => {
            let timeout =
                if attempt.was_being_ended() { CHECKPOINT_TIMEOUT } else { Duration::ZERO };
            if may_continue(&run, &events, timeout)? {
                requeue(id)?;
            }
            return Ok(false);
        }
        // Some sites cancel a job that is preempted. Where Slurm has requeued it already, this fails.
        Some(id) if was_preempted => {
            if has_attempts_left(&run, &events)? {
                client.requeue(id).ok_or_log();
            }
            return Ok(false);
        }
        Some(id) if attempt.is_short => {
            // Reading the metrics takes time, and a requeue would undo a `scancel` that came meanwhile.
            let is_stopped = || {
                let shown = client.shown_job(id).ok_or_log().flatten();
                let is_out_of_time = || {
                    let queue = client.queued_jobs().ok_or_log().unwrap_or_default();
                    queue.iter().any(|job| job.id == id && job.reason == TIME_LIMIT_REASON)
                };
                shown.is_some_and(|job| !job.state.is_undisturbed()) && !is_out_of_time()
            };
            if may_go_on_to_goal(&run, &events)? && !is_stopped() {
                requeue(id)?;
            }
            return Ok(false);
        }
        _ if attempt.is_short => return Ok(false),
        _ => {}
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
    if run.record.checkpoint().is_none() {
        return Ok(false);
    }
    let failure = run.note_goal_when_stopped(events)?;
    if let Some(why) = failure.or_else(|| run.why_goal_is_out_of_reach(&Events::read(&run.dir))) {
        return Note::Last(&why).append(&run.dir).map(|()| false);
    }
    if !has_attempts_left(run, events)? {
        return Ok(false);
    }
    let at_start = events.attempts.last().and_then(|attempt| attempt.checkpoint.clone());
    let has_advanced =
        || at_start.as_ref().is_some_and(|at_start| *at_start != checkpoint_digest(run));
    if has_advanced() {
        return Ok(true);
    }
    // Noted first, since Slurm may kill the job during the wait.
    let why = "its checkpoint did not advance, so it is not continued; `sortie resume --time` gives it longer";
    Note::Last(why).append(&run.dir)?;
    let deadline = Instant::now() + timeout;
    while Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(250));
        if has_advanced() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether an attempt that ended by itself is short of its goal, and should be followed by another. If
/// it is short and should not, the events say why.
pub(super) fn may_go_on_to_goal(run: &Run, events: &Events) -> Result<bool> {
    let is_short = |it: &&Attempt| it.expects_another() && it.ended_by_itself();
    let Some(attempt) = events.attempts.last().filter(is_short) else { return Ok(false) };
    if !run.is_only_short(events) {
        return Note::Rejected.append(&run.dir).map(|()| false);
    }
    let (now, pattern) = (checkpoint_digest(run), run.record.checkpoint().unwrap_or_default());
    let why = match run.why_goal_is_out_of_reach(events) {
        Some(why) => why,
        None if now == Digest::default().short() => format!(
            "it left no checkpoint `{pattern}` to go on from; see that the program writes that file"
        ),
        None if attempt.checkpoint == Some(now) => {
            format!("it made no progress, since its checkpoint did not advance; {MEND_RESTART}")
        }
        None => return has_attempts_left(run, events),
    };
    Note::Last(&why).append(&run.dir).map(|()| false)
}

/// If it has none, the events say so.
fn has_attempts_left(run: &Run, events: &Events) -> Result<bool> {
    let most = run.record.continuation.as_ref().map_or(1, |it| it.attempts);
    match (events.attempts.len() as u32) < most {
        true => Ok(true),
        false => Note::Last(&attempts_spent(most)).append(&run.dir).map(|()| false),
    }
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
