//! The part of a scheduler that local and packed runs need: one at a time, a time limit, and cancelling.

use std::path::{Path, PathBuf};
use std::process::Child;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use super::local::Processes;
use super::side_by_side::{self, Progress};
use super::{restored, steps};
use crate::diagnostic::{OkOrLog, Result};
use crate::host::{Command, Environment, ProcessId, files, wait_for};
use crate::job::names;
use crate::record::{Attempt, Ending, Events, Note, Run};

const TICK: Duration = Duration::from_millis(200);
/// The time between TERM and KILL, in which the program can write a checkpoint.
const GRACE: Duration = Duration::from_secs(10);

/// Runs the job scripts in the folders that `list` names, as JSON, unless they have had their turn.
/// Returns whether all of those succeeded.
pub fn supervise(list: impl std::io::Read, environment: &Environment) -> Result<bool> {
    let dirs: Vec<PathBuf> = serde_json::from_reader(list).map_err(std::io::Error::other)?;
    let mut succeeded = true;
    let waiting = dirs.iter().filter(|dir| Events::read(dir).ending().is_none());
    let mut waiting = waiting.map(|dir| (dir, Run::open(dir))).peekable();
    while let Some((dir, run)) = waiting.next() {
        let is_allocation = run.as_ref().is_ok_and(|run| run.record.scheduler.is_allocation());
        let progress = match run {
            Ok(first) if first.record.side_by_side => {
                let sweep = first.record.sweep.clone();
                let is_beside = |(_, run): &(_, Result<Run>)| {
                    run.as_ref().is_ok_and(|it| it.record.side_by_side && it.record.sweep == sweep)
                };
                let others = std::iter::from_fn(|| waiting.next_if(is_beside)?.1.ok());
                side_by_side::supervise([first].into_iter().chain(others).collect(), environment)
            }
            // The runs of one supervisor may be of different calls. A pack's job has their variables already.
            Ok(run) if !run.record.scheduler.is_batch() => {
                take_turn(dir, restored(&run.record, environment))
            }
            _ => take_turn(dir, environment.clone()),
        };
        let Progress::Done { has_succeeded } = progress else {
            // A pack may be requeued, but an allocation never comes back.
            let has_not_started = |dir: &&PathBuf| {
                let events = Events::read(dir);
                is_allocation && events.attempts.is_empty() && events.ending().is_none()
            };
            for dir in dirs.iter().filter(has_not_started) {
                Note::Ended(&Ending::Cancelled).append(dir).ok_or_log();
            }
            return Ok(false);
        };
        succeeded &= has_succeeded;
    }
    Ok(succeeded)
}

fn take_turn(dir: &Path, environment: Environment) -> Progress {
    let ending = ending_of(dir, Ok(environment));
    // A folder that has been removed must not stop the runs after it.
    Note::Ended(&ending).append(dir).ok_or_log();
    match Events::read(dir).attempts.last().is_some_and(Attempt::was_being_ended) {
        true => Progress::Interrupted,
        false => Progress::Done { has_succeeded: ending == Ending::Completed },
    }
}

/// Runs the run in `dir`, if its `environment` could be made. An error goes to its output.
pub(super) fn ending_of(dir: &Path, environment: Result<Environment>) -> Ending {
    environment.and_then(|it| run_to_its_end(dir, &it)).unwrap_or_else(|error| {
        files::append_line(&dir.join(names::OUTPUT), &format!("sortie: {error}")).ok_or_log();
        Ending::Failed
    })
}

fn run_to_its_end(dir: &Path, environment: &Environment) -> Result<Ending> {
    let run = Run::open(dir)?;
    if Events::read(dir).cancel_requested || steps::unmet_dependency(&run, environment).is_some() {
        return Ok(Ending::Cancelled);
    }
    loop {
        let ending = attempt(&run, environment)?;
        let events = Events::read(dir);
        let ran_out_of_time = ending == Ending::TimeLimit
            || events.attempts.last().is_some_and(Attempt::ran_out_of_time);
        let goes_on = match () {
            () if events.cancel_requested => false,
            () if ran_out_of_time => steps::may_continue(&run, &events, Duration::ZERO)?,
            () => ending == Ending::Completed && steps::may_go_on_to_goal(&run, &events)?,
        };
        if !goes_on {
            return Ok(ending);
        }
    }
}

fn attempt(run: &Run, environment: &Environment) -> Result<Ending> {
    let output =
        fs_err::OpenOptions::new().append(true).create(true).open(run.output())?.into_file();
    let mut script = Command::new("bash", environment)
        .arg(run.dir.join(names::SCRIPT))
        .dir(&run.dir)
        .stdout(output.try_clone()?)
        .stderr(output)
        .in_own_session()
        .spawn()?;
    if run.record.pack.is_none() && !run.record.side_by_side {
        let script = Some(ProcessId::of(script.id()));
        let processes = Processes { supervisor: ProcessId::current(), script };
        // If this file cannot be written, the run only shows as pending while it runs.
        files::write_json(&run.dir.join(names::SUBMISSION), &processes).ok_or_log();
    }
    let ending = watch(run, &mut script)?;
    let group = Pid::from_child(&script);
    // The signal also ends whatever a finished script has left running.
    kill_process_group(group, Signal::TERM).ok_or_log();
    if wait_for(&mut script, GRACE)?.is_none() {
        kill_process_group(group, Signal::KILL).ok_or_log();
        script.wait()?;
    }
    Ok(ending)
}

/// Returns when the script has ended, or must be stopped.
fn watch(run: &Run, script: &mut Child) -> Result<Ending> {
    let (began, limit) = (Instant::now(), run.record.request.time);
    let mut warning = run.record.continuation.as_ref().and_then(|it| it.signal).zip(limit);
    // A node may have a hundred runs side by side, and each look is a call to a shared file system.
    let (mut events_read, tick) = (0, if run.record.side_by_side { 5 * TICK } else { TICK });
    loop {
        if let Some(status) = wait_for(script, tick)? {
            return Ok(if status == 0 { Ending::Completed } else { Ending::Failed });
        }
        let elapsed = began.elapsed().as_secs();
        if let Some((warning, _)) =
            warning.take_if(|(warning, limit)| elapsed + warning.lead(*limit) >= limit.seconds())
        {
            let signal =
                if warning.signal_for_script() == "USR2" { Signal::USR2 } else { Signal::USR1 };
            kill_process(Pid::from_child(script), signal).ok_or_log();
        } else if limit.is_some_and(|limit| elapsed >= limit.seconds()) {
            return Ok(Ending::TimeLimit);
        }
        let length = run.events_length();
        if std::mem::replace(&mut events_read, length) != length
            && Events::read(&run.dir).cancel_requested
        {
            return Ok(Ending::Cancelled);
        }
    }
}
