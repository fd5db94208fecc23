//! Waits for runs to end. Their own files are watched closely, and the scheduler is asked seldom.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::refresh_unless;
use crate::diagnostic::Result;
use crate::host::Environment;
use crate::record::{Events, Resting, Run, RunState};

const SHORTEST_PAUSE: Duration = Duration::from_millis(300);
/// Slurm's manual asks clients not to call it in a tight loop, and sites limit the rate.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// The most runs whose files are looked at between two calls, to spare a shared file system.
const MOST_WATCHED: usize = 16;
/// NFS may show a job's files up to a minute later than Slurm shows its end.
const LATE_FILES: Duration = Duration::from_secs(70);
/// The shorter wait for a job whose script was killed, and which has most likely written all that it will.
const LATE_LINES: Duration = Duration::from_secs(4);

/// Whether Ctrl-C has been pressed. A second one ends sortie at once.
pub struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    pub fn catch() -> Result<Self> {
        use signal_hook::{consts::SIGINT, flag};
        // A handler cannot be taken back, so there is one, and a flag that makes Ctrl-C fatal.
        static IS_FATAL: OnceLock<Arc<AtomicBool>> = OnceLock::new();
        let is_first = IS_FATAL.get().is_none();
        let is_fatal = IS_FATAL.get_or_init(Arc::default);
        is_fatal.store(false, Ordering::Relaxed);
        if is_first {
            flag::register_conditional_default(SIGINT, Arc::clone(is_fatal))?;
            flag::register(SIGINT, Arc::clone(is_fatal))?;
        }
        Ok(Self(Arc::clone(is_fatal)))
    }

    pub fn is_pressed(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

impl Drop for Interrupt {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Waits for runs to end, a moment at a time, so that its caller can show their progress.
#[derive(Default)]
pub struct Follower {
    began: Option<Instant>,
    /// When the scheduler was last asked, and how long to wait before asking again.
    asked: Option<Instant>,
    pause: Duration,
    /// For each run, since when its verdict has been held back for late files.
    awaited_since: Vec<Option<Instant>>,
    /// The lengths of the watched runs' events, and their `progress`, when they were last looked at.
    lengths: Vec<u64>,
    progress: Vec<Progress>,
    resting: Resting,
    is_over: bool,
}

/// What `Follower::next` has done.
#[derive(Clone, Copy, PartialEq)]
pub enum Moment {
    Waited,
    /// The records have been brought up to date.
    Refreshed,
}

impl Follower {
    /// Returns within half a second, or `None` once all `runs` have ended. `runs` must hold whole
    /// sweeps, and be the same in each call.
    pub fn next(&mut self, runs: &mut [Run], environment: &Environment) -> Option<Moment> {
        if self.is_over {
            return None;
        }
        let asks_slurm = runs.iter().any(|run| run.record.scheduler.is_batch());
        if self.asked.is_some_and(|asked| asked.elapsed() < self.pause) {
            let moment = self.began.get_or_insert_with(Instant::now).elapsed() / 20;
            std::thread::sleep(moment.clamp(Duration::from_millis(10), Duration::from_millis(500)));
            if self.has_progressed(runs) {
                // With many runs, one of them is always starting or ending.
                let active = runs.iter().filter(|run| run.state().is_active()).count().min(30);
                self.pause =
                    if asks_slurm { SHORTEST_PAUSE * active as u32 } else { Duration::ZERO };
            }
            return Some(Moment::Waited);
        }
        let longest = if asks_slurm { LONGEST_PAUSE } else { Duration::from_secs(2) };
        self.pause = self.pause.mul_f32(1.6).clamp(SHORTEST_PAUSE, longest);
        (self.progress, self.lengths) = (progress(runs), Vec::new());
        self.resting.renew(runs);
        refresh_unless(&self.resting, runs, environment);
        self.asked = Some(Instant::now());
        if let Some(waited) = self.wait_for_late_files(runs) {
            self.pause = waited.clamp(SHORTEST_PAUSE, LONGEST_PAUSE / 3);
            return Some(Moment::Waited);
        }
        self.is_over = runs.iter().all(|run| !run.state().is_active());
        Some(Moment::Refreshed)
    }

    fn has_progressed(&mut self, runs: &[Run]) -> bool {
        let lengths = Vec::from_iter(watched(runs).map(Run::events_length));
        std::mem::replace(&mut self.lengths, lengths) != self.lengths
            && std::mem::replace(&mut self.progress, progress(runs)) != self.progress
    }

    /// The shortest time for which a verdict has been held back, if one still is.
    fn wait_for_late_files(&mut self, runs: &[Run]) -> Option<Duration> {
        self.awaited_since.resize(runs.len(), None);
        let mut is_in_doubt = false;
        for (run, since) in runs.iter().zip(&mut self.awaited_since) {
            let timeout = wait_for_files(run);
            *since = since.or(self.asked).filter(|_| !timeout.is_zero());
            is_in_doubt |= since.is_some_and(|since| since.elapsed() < timeout);
        }
        self.awaited_since.iter().flatten().map(Instant::elapsed).min().filter(|_| is_in_doubt)
    }
}

/// For how long the verdict on `run` is held back, in case its files are only late.
fn wait_for_files(run: &Run) -> Duration {
    let outcome = &run.record.outcome;
    match (outcome.awaits_files, outcome.state) {
        (true, RunState::Failed) if outcome.host.is_some() => LATE_LINES,
        (true, RunState::Failed | RunState::Lost) => LATE_FILES,
        (false, RunState::Lost) if run.record.scheduler.is_batch() => LATE_LINES,
        _ => Duration::ZERO,
    }
}

fn watched(runs: &[Run]) -> impl Iterator<Item = &Run> {
    runs.iter().filter(|run| !run.has_ended()).take(MOST_WATCHED)
}

/// A value that changes when a job starts, ends or is cancelled.
type Progress = (usize, bool, bool, bool);

fn progress(runs: &[Run]) -> Vec<Progress> {
    let of = |run: &Run| {
        let events = Events::read(&run.dir);
        let has_exited = events.attempts.last().is_some_and(|attempt| attempt.status.is_some());
        (events.attempts.len(), has_exited, events.ending().is_some(), events.cancel_requested)
    };
    watched(runs).map(of).collect()
}
