//! Waits for runs to end. Their own files are watched closely, and the scheduler is asked seldom.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::refresh;
use crate::diagnostic::Result;
use crate::host::Environment;
use crate::record::{Events, Run, RunState};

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

/// Shows the progress of the runs that `follow` waits for.
pub trait Watcher {
    /// Called many times a second, with `is_news` set after the records were brought up to date.
    /// Returns whether to go on.
    fn look(&mut self, runs: &mut [Run], is_news: bool) -> Result<bool>;
}

/// Returns when all `runs` have ended, or `watcher` has had enough. `runs` must hold whole sweeps.
pub fn follow(
    runs: &mut [Run],
    environment: &Environment,
    watcher: &mut dyn Watcher,
) -> Result<()> {
    let asks_slurm = runs.iter().any(|run| run.record.scheduler.is_batch());
    let longest = if asks_slurm { LONGEST_PAUSE } else { Duration::from_secs(2) };
    let began = Instant::now();
    let mut pause = SHORTEST_PAUSE;
    let mut awaited_since: Vec<Option<Instant>> = vec![None; runs.len()];
    loop {
        let progress_before = progress(runs);
        refresh(runs, environment);
        let asked = Instant::now();
        let mut in_doubt = false;
        for (run, since) in runs.iter().zip(&mut awaited_since) {
            let timeout = wait_for_files(run);
            *since = since.or(Some(asked)).filter(|_| !timeout.is_zero());
            in_doubt |= since.is_some_and(|since| since.elapsed() < timeout);
        }
        if in_doubt {
            let waited = awaited_since.iter().flatten().map(Instant::elapsed).min();
            pause = waited.unwrap_or_default().clamp(SHORTEST_PAUSE, LONGEST_PAUSE / 3);
        } else if !watcher.look(runs, true)? || runs.iter().all(|run| !run.state().is_active()) {
            return Ok(());
        }
        let mut seen = progress_before;
        let mut lengths = Vec::new();
        while asked.elapsed() < pause {
            std::thread::sleep(
                (began.elapsed() / 20).clamp(Duration::from_millis(10), Duration::from_millis(500)),
            );
            if !watcher.look(runs, false)? {
                return Ok(());
            }
            let now: Vec<u64> = watched(runs).map(Run::events_length).collect();
            if std::mem::replace(&mut lengths, now) != lengths {
                let now = progress(runs);
                if std::mem::replace(&mut seen, now) != seen {
                    // With many runs, one of them is always starting or ending.
                    let floor = SHORTEST_PAUSE
                        * runs.iter().filter(|run| run.state().is_active()).count().min(30) as u32;
                    pause = if asks_slurm { floor } else { Duration::ZERO };
                }
            }
        }
        pause = pause.mul_f32(1.6).clamp(SHORTEST_PAUSE, longest);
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
fn progress(runs: &[Run]) -> Vec<(usize, bool, bool, bool)> {
    let of = |run: &Run| {
        let events = Events::read(&run.dir);
        let has_exited = events.attempts.last().is_some_and(|attempt| attempt.status.is_some());
        (events.attempts.len(), has_exited, events.ending().is_some(), events.cancel_requested)
    };
    watched(runs).map(of).collect()
}
