//! Starts several ranks on this machine, for a program that needs no MPI.

use std::ffi::OsString;
use std::process::Child;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::diagnostic::{OkOrLog, Result};
use crate::host::{Command, Environment, shell_status};
use crate::job::names::{OWN_RANK, OWN_RANKS};

/// After one rank has failed, the others have this long to end.
const GRACE: Duration = Duration::from_secs(10);

/// Returns the status of the first rank that fails, or 0.
pub fn start_ranks(ranks: u32, command: &[OsString], environment: &Environment) -> Result<i32> {
    let start = |rank: u32| {
        let own = Command::new(&command[0], environment).args(&command[1..]);
        let own = own.env(OWN_RANK, rank.to_string()).env(OWN_RANKS, ranks.to_string());
        own.stdout(std::io::stdout()).stderr(std::io::stderr()).spawn()
    };
    let mut running = (0..ranks).map(start).collect::<Result<Vec<Child>>>()?;
    // The job's signals reach the ranks themselves, and this process must outlast them.
    crate::host::ignore_signals();
    let mut failure: Option<(i32, Instant)> = None;
    while !running.is_empty() {
        std::thread::sleep(Duration::from_millis(50));
        let had_failed = failure.is_some();
        running.retain_mut(|rank| {
            let status = rank.try_wait().ok_or_log().flatten().map(shell_status);
            failure = failure.or(status.filter(|it| *it != 0).map(|it| (it, Instant::now())));
            status.is_none()
        });
        let signal = match failure {
            Some(_) if !had_failed => Signal::TERM,
            Some((_, time)) if time.elapsed() > GRACE => Signal::KILL,
            _ => continue,
        };
        running.iter().for_each(|rank| _ = kill_process(Pid::from_child(rank), signal).ok_or_log());
    }
    Ok(failure.map_or(0, |(status, _)| status))
}
