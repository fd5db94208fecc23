//! The part of a scheduler that local runs need: one at a time, a time limit, and cancelling.

use std::path::{Path, PathBuf};
use std::process::Child;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};

use super::local::Processes;
use crate::diagnostic::Result;
use crate::host::{Command, Environment, ProcessId, files, wait_for};
use crate::job::names;
use crate::record::{Ending, Events, Run};

const TICK: Duration = Duration::from_millis(200);
/// Between TERM and KILL, for the program to write a checkpoint.
const GRACE: Duration = Duration::from_secs(10);

/// Runs the job scripts in the folders that `list` names, as JSON.
pub fn supervise(list: impl std::io::Read, environment: &Environment) -> Result<()> {
    let dirs: Vec<PathBuf> = serde_json::from_reader(list).map_err(std::io::Error::other)?;
    for dir in dirs {
        let ending = run_one(&dir, environment).unwrap_or_else(|error| {
            let _ = files::append_line(&dir.join(names::OUTPUT), &format!("sortie: {error}"));
            Ending::Failed
        });
        // A folder that has been removed must not stop the runs after it.
        let _ = Events::note_ending(&dir, &ending);
    }
    Ok(())
}

fn run_one(dir: &Path, environment: &Environment) -> Result<Ending> {
    let run = Run::open(dir)?;
    if Events::read(dir).cancel_requested {
        return Ok(Ending::Cancelled);
    }
    let output =
        fs_err::OpenOptions::new().append(true).create(true).open(run.output())?.into_file();
    let mut script = Command::new("bash", environment)
        .arg(dir.join(names::SCRIPT))
        .dir(dir)
        .stdout(output.try_clone()?)
        .stderr(output)
        .in_own_session()
        .spawn()?;
    let processes =
        Processes { supervisor: ProcessId::current(), script: Some(ProcessId::of(script.id())) };
    // Without it the run is still supervised; it only shows as pending meanwhile.
    let _ = files::write_json(&dir.join(names::SUBMISSION), &processes);
    let deadline =
        run.record.request.time.map(|limit| Instant::now() + Duration::from_secs(limit.seconds()));
    let mut events_read = 0;
    let ending = loop {
        if let Some(status) = wait_for(&mut script, TICK)? {
            break if status == 0 { Ending::Completed } else { Ending::Failed };
        }
        if deadline.is_some_and(|deadline| Instant::now() > deadline) {
            break Ending::TimeLimit;
        }
        let length = run.events_length();
        if std::mem::replace(&mut events_read, length) != length
            && Events::read(dir).cancel_requested
        {
            break Ending::Cancelled;
        }
    };
    stop(&mut script)?;
    Ok(ending)
}

/// Ends the script and whatever it has left running.
fn stop(script: &mut Child) -> Result<()> {
    let group = Pid::from_child(script);
    let _ = kill_process_group(group, Signal::TERM);
    if wait_for(script, GRACE)?.is_none() {
        let _ = kill_process_group(group, Signal::KILL);
        script.wait()?;
    }
    Ok(())
}
