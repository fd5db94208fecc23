//! The monitor of a person's own script: `sortie supervise script`.
//!
//! It is the job's batch process, and the script is its child. The script gets the environment, the
//! files and the signals that Slurm would have given it, and the monitor ends as the script did.

mod attempt;
mod failures;
mod launches;
mod log_copy;
mod programs;
mod sharing;
mod shell;
mod signals;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{ExitStatus, Stdio};

use crate::diagnostic::{Error, OkOrLog, Result};
use crate::host::{Command, Environment, files, shell_status, words_ended_by_nul};
use crate::job::{ENVIRONMENT_DESCRIPTOR, names};
use attempt::Attempt;

/// Runs the script whose submission lies in `leader`. Returns only if the script cannot be started.
pub fn run(leader: &Path, arguments: &[OsString], own_environment: &Environment) -> Error {
    let environment = original_environment().unwrap_or_else(|| own_environment.clone());
    let status = match Attempt::of(leader, &environment) {
        Ok(Some(attempt)) => attempt.run(arguments, environment),
        // A job that sortie did not submit, or that it cannot keep a record of, runs as under sbatch.
        other => {
            other.inspect_err(|it| eprintln!("sortie: this job is not recorded: {it}")).ok();
            let script = leader.join(names::SPOOL).join(names::OWN_SCRIPT);
            let text = files::read_bytes(&script, crate::check::LARGEST_SCRIPT);
            text.and_then(|text| command(&script, &text, arguments, &environment))
                .and_then(|command| Err(command.exec()))
        }
    };
    status.map_or_else(|error| error, end_as)
}

/// bash changes a few variables as it starts, such as `PWD`, which a script in another language would see.
fn original_environment() -> Option<Environment> {
    let bytes = std::fs::read(format!("/proc/self/fd/{ENVIRONMENT_DESCRIPTOR}")).ok_or_log()?;
    // SAFETY: nothing in this process owns the descriptor, and the script must not inherit it.
    unsafe { libc::close(ENVIRONMENT_DESCRIPTOR) };
    (!bytes.is_empty()).then(|| Environment::from_entries(words_ended_by_nul(&bytes)))
}

/// Starts `script` as the kernel would by its first line, which also works where files cannot be executed.
fn command(
    script: &Path,
    text: &[u8],
    arguments: &[impl AsRef<OsStr>],
    environment: &Environment,
) -> Result<Command> {
    let line = text.split(|byte| *byte == b'\n').next().unwrap_or_default();
    let line = line.strip_prefix(b"#!").unwrap_or_default().trim_ascii();
    let end = line.iter().position(|byte| b" \t".contains(byte)).unwrap_or(line.len());
    let (interpreter, option) =
        (Path::new(OsStr::from_bytes(&line[..end])), line[end..].trim_ascii());
    if environment.which(&Path::new(".").join(interpreter).to_string_lossy()).is_none() {
        return Err(error!(
            "the script's interpreter, {}, is not on the node",
            interpreter.display()
        ));
    }
    let option = (!option.is_empty()).then(|| OsStr::from_bytes(option));
    let command = Command::new(interpreter, environment).args(option).arg(script).args(arguments);
    Ok(command.stdin(Stdio::inherit()))
}

/// Ends this process with `status`, so that Slurm records what it would have without sortie.
fn end_as(status: ExitStatus) -> Error {
    use rustix::process::{Resource, Rlimit, setrlimit};
    if let Some(signal) = status.signal() {
        setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).ok_or_log();
        // SAFETY: the default action needs no handler.
        unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
    std::process::exit(shell_status(status))
}
