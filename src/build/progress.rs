//! Runs a build script into its log, and shows its progress on a terminal.

use std::io::{IsTerminal, Write};
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use crate::diagnostic::Result;
use crate::diagnostic::text::one_line;
use crate::host::{Command, Environment, Lock, files, wait_for};
use crate::shape::TimeLimit;

/// Returns the script's status. `lock` stays held while the script lives, also if sortie is killed.
pub fn run_logged(
    script: &Path,
    log: &Path,
    environment: &Environment,
    lock: &Lock,
) -> Result<i32> {
    watch(gated(script, environment), log, environment, lock)
}

/// A command that starts `script` once `let_through` is called. The lock must know of it by then,
/// or a kill in between would let a second build in.
pub fn gated(script: &Path, environment: &Environment) -> Command {
    // Under `make`, these would hand the build a job server that it cannot reach.
    let environment =
        environment.without(|name| ["MAKEFLAGS", "MFLAGS", "MAKELEVEL", "DESTDIR"].contains(&name));
    Command::new("bash", &environment)
        .args(["-c", "read -r && exec bash \"$0\" </dev/null"])
        .arg(script)
        .stdin(Stdio::piped())
}

pub fn let_through(child: &mut Child, lock: &Lock) -> Result<()> {
    let gate = child.stdin.take();
    lock.share_with(child.id())?;
    // The write fails only if the script has died, which its status will show.
    gate.into_iter().for_each(|mut gate| drop(gate.write_all(b"\n")));
    Ok(())
}

/// Returns `command` with all its output going to a new `log`.
pub fn logged(command: Command, log: &Path) -> Result<Command> {
    let file = fs_err::File::create(log)?.into_file();
    Ok(command.stdout(file.try_clone()?).stderr(file))
}

/// Like `run_logged`, for any command.
pub fn watch(command: Command, log: &Path, environment: &Environment, lock: &Lock) -> Result<i32> {
    let mut child = logged(command, log)?.spawn()?;
    let shared = let_through(&mut child, lock);
    let began = Instant::now();
    loop {
        let status = wait_for(&mut child, Duration::from_millis(250))?;
        if let Some(status) = status {
            show(environment, "");
            return shared.map(|()| status);
        }
        show_last_line(environment, began, log);
    }
}

/// On a terminal, replaces the line of progress.
pub fn show(environment: &Environment, line: &str) {
    if std::io::stderr().is_terminal() && environment.get("TERM") != Some("dumb") {
        let size = rustix::termios::tcgetwinsize(std::io::stderr());
        let width = size.map_or(80, |size| usize::from(size.ws_col));
        let shown: String = line.chars().take(width.saturating_sub(1)).collect();
        let _ = write!(std::io::stderr(), "\r\x1b[K{shown}");
    }
}

pub fn show_last_line(environment: &Environment, began: Instant, log: &Path) {
    let elapsed = TimeLimit::from_seconds(began.elapsed().as_secs()).to_string();
    show(environment, &format!("{elapsed:>10} {}", last_line(log).unwrap_or_default()));
}

fn last_line(log: &Path) -> Option<String> {
    Some(one_line(files::tail(log)?.trim().rsplit(['\n', '\r']).next()?).into_owned())
}
