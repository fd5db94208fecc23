//! The one place that starts processes.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, kill_process_group};

use super::Environment;
use crate::diagnostic::{Error, OkOrLog, Result};

/// The most bytes that one program may print. A listing of 100,000 nodes takes about a tenth of that.
const LARGEST_REPLY: usize = 128 << 20;

/// A program to start, with its arguments and environment. Each start is logged under `-v`.
pub struct Command {
    inner: std::process::Command,
    stdout_redirected: bool,
    stderr_redirected: bool,
}

/// The exit status of a program that has ended, and what it printed.
#[derive(Debug)]
pub struct Output {
    /// The status as the shell gives it, so 128 plus the signal for a process that was killed.
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub fn succeeded(&self) -> bool {
        self.status == 0
    }
}

impl Command {
    /// Makes a command that gets exactly `environment`, is looked up on its `PATH`, and has no stdin.
    pub fn new(program: impl AsRef<OsStr>, environment: &Environment) -> Self {
        #[expect(clippy::disallowed_methods, reason = "this is the one runner")]
        let mut inner = std::process::Command::new(program);
        inner.env_clear().envs(environment.iter()).stdin(Stdio::null());
        Self { inner, stdout_redirected: false, stderr_redirected: false }
    }

    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.inner.arg(argument);
        self
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.inner.args(arguments);
        self
    }

    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.inner.env(name, value);
        self
    }

    pub fn dir(mut self, folder: &Path) -> Self {
        self.inner.current_dir(folder);
        self
    }

    pub fn stdin(mut self, source: impl Into<Stdio>) -> Self {
        self.inner.stdin(source);
        self
    }

    pub fn stdout(mut self, target: impl Into<Stdio>) -> Self {
        self.inner.stdout(target);
        self.stdout_redirected = true;
        self
    }

    pub fn stderr(mut self, target: impl Into<Stdio>) -> Self {
        self.inner.stderr(target);
        self.stderr_redirected = true;
        self
    }

    /// Starts the program in a session of its own, out of reach of Ctrl-C and of a logout.
    pub fn in_own_session(mut self) -> Self {
        // SAFETY: setsid is async-signal-safe, and the closure allocates nothing.
        unsafe {
            self.inner.pre_exec(|| Ok(rustix::process::setsid().map(drop)?));
        }
        self
    }

    /// Calls `prepare` in the new process, before the program starts.
    ///
    /// # Safety
    /// `prepare` may only make calls that are async-signal-safe, and must allocate nothing.
    pub unsafe fn prepared_by(
        mut self,
        prepare: impl FnMut() -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        // SAFETY: the caller guarantees that `prepare` is async-signal-safe.
        unsafe { self.inner.pre_exec(prepare) };
        self
    }

    pub fn spawn(mut self) -> Result<Child> {
        let child = self.inner.spawn().map_err(|error| self.not_started(&error))?;
        log::debug!("started process {}: {}", child.id(), self.shown());
        Ok(child)
    }

    /// Runs the program to its end, and returns its status as the shell would give it.
    pub fn status(self) -> Result<i32> {
        let (program, began) = (self.program(), Instant::now());
        Ok(logged_status(&program, self.spawn()?.wait()?, began))
    }

    /// As `status`, but returns `None` and leaves the program running once `limit` has passed.
    pub fn status_within(self, limit: Duration) -> Result<Option<i32>> {
        let (program, began) = (self.program(), Instant::now());
        let status = wait_until(&mut self.spawn()?, began + limit)?;
        Ok(status.map(|status| logged_status(&program, status, began)))
    }

    /// Replaces this process with the program. Returns only when that fails.
    pub fn exec(mut self) -> Error {
        log::debug!("becoming {}", self.shown());
        let error = self.inner.stdin(Stdio::inherit()).exec();
        self.not_started(&error)
    }

    /// Runs the program and collects what it prints, whatever its status. After `limit` the program is
    /// killed with all its children, which is an error.
    pub fn output(mut self, limit: Duration) -> Result<Output> {
        let (program, began) = (self.program(), Instant::now());
        let deadline = began + limit;
        if !self.stdout_redirected {
            self.inner.stdout(Stdio::piped());
        }
        if !self.stderr_redirected {
            self.inner.stderr(Stdio::piped());
        }
        self.inner.process_group(0);
        let mut child = self.spawn()?;
        let pipes =
            [child.stdout.take().map(OwnedFd::from), child.stderr.take().map(OwnedFd::from)];
        let failure = match drain(pipes, deadline) {
            Err(error) => Error::from(error).within(format!("cannot read from `{program}`")),
            Ok(printed) => {
                if let Some([stdout, stderr]) = printed
                    && let Some(status) = wait_until(&mut child, deadline)?
                {
                    let status = logged_status(&program, status, began);
                    return Ok(Output { status, stdout, stderr });
                }
                error!("`{program}` gave no answer within {} s", limit.as_secs())
            }
        };
        log::debug!("{failure}");
        kill_process_group(Pid::from_child(&child), Signal::KILL).ok_or_log();
        child.wait()?;
        Err(failure)
    }

    /// Returns the program's stdout or, if the program fails, an error that quotes its stderr.
    pub fn read(self, limit: Duration) -> Result<String> {
        let program = self.program();
        let output = self.output(limit)?;
        if output.succeeded() {
            return Ok(output.stdout);
        }
        Err(error!("`{program}` failed with status {}", output.status).quoting(output.stderr))
    }

    fn program(&self) -> String {
        self.inner.get_program().to_string_lossy().into_owned()
    }

    /// The command line for the log, without its secrets.
    fn shown(&self) -> String {
        let words = [self.inner.get_program()].into_iter().chain(self.inner.get_args());
        let mut words = Vec::from_iter(words.map(|word| word.to_string_lossy().into_owned()));
        super::secrets::mask_words(&mut words);
        super::shell::join(words)
    }

    fn not_started(&self, error: &io::Error) -> Error {
        let program = self.program();
        let failure = error!("cannot start `{program}`: {error}");
        let hint = format!("install `{program}`, or load the module that provides it");
        if error.kind() == io::ErrorKind::NotFound { failure.hint(hint) } else { failure }
    }
}

fn logged_status(program: &str, status: ExitStatus, began: Instant) -> i32 {
    let status = shell_status(status);
    log::debug!("`{program}` ended with status {status} after {:.0?}", began.elapsed());
    status
}

pub fn shell_status(status: ExitStatus) -> i32 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0))
}

/// Keeps this process alive through the signals that stop a job, so that it can finish its own work.
pub fn ignore_signals() {
    use libc::{SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU, SIGXFSZ};
    for signal in [SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU, SIGXFSZ] {
        // SAFETY: ignoring a signal installs no handler.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
}

pub fn check_reply_size(bytes: usize) -> io::Result<()> {
    let excess = || format!("it printed more than the limit of {} MiB", LARGEST_REPLY >> 20);
    if bytes > LARGEST_REPLY { Err(io::Error::other(excess())) } else { Ok(()) }
}

/// Reads both pipes to their ends. Returns `None` when the deadline comes first.
fn drain(pipes: [Option<OwnedFd>; 2], deadline: Instant) -> io::Result<Option<[String; 2]>> {
    let mut pipes = pipes.map(|pipe| pipe.map(std::fs::File::from));
    let mut collected = [Vec::new(), Vec::new()];
    let mut buffer = vec![0; 64 * 1024];
    while pipes.iter().any(Option::is_some) {
        check_reply_size(collected[0].len() + collected[1].len())?;
        let Some(left) = deadline.checked_duration_since(Instant::now()) else { return Ok(None) };
        let left = Timespec::try_from(left).map_err(io::Error::other)?;
        let mut watched: Vec<PollFd> =
            pipes.iter().flatten().map(|pipe| PollFd::new(pipe, PollFlags::IN)).collect();
        match poll(&mut watched, Some(&left)) {
            Err(rustix::io::Errno::INTR) => continue,
            other => other?,
        };
        let ready: Vec<bool> = watched.iter().map(|pipe| !pipe.revents().is_empty()).collect();
        let open = pipes.iter_mut().zip(&mut collected).filter(|(pipe, _)| pipe.is_some());
        for ((pipe, bytes), ready) in open.zip(ready) {
            if ready && let Some(file) = pipe {
                match file.read(&mut buffer)? {
                    0 => *pipe = None,
                    length => bytes.extend_from_slice(&buffer[..length]),
                }
            }
        }
    }
    Ok(Some(collected.map(|bytes| String::from_utf8_lossy(&bytes).into_owned())))
}

/// Returns the child's status as the shell gives it, or `None` if it is still running after `limit`.
pub fn wait_for(child: &mut Child, limit: Duration) -> Result<Option<i32>> {
    let status = wait_until(child, Instant::now() + limit)?.map(shell_status);
    Ok(status.inspect(|status| log::debug!("process {} ended with status {status}", child.id())))
}

fn wait_until(child: &mut Child, deadline: Instant) -> io::Result<Option<ExitStatus>> {
    let mut pause = Duration::from_micros(100);
    loop {
        let status = child.try_wait()?;
        if status.is_some() || Instant::now() >= deadline {
            return Ok(status);
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(10));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bash(script: &str) -> Command {
        Command::new("bash", &Environment::of_this_process()).args(["-c", script])
    }

    #[test]
    fn collects_both_streams_beyond_a_pipe_buffer() {
        let script = "printf '%100000s' a; printf '%100000s' b >&2; exit 3";
        let output = bash(script).output(Duration::from_secs(60)).unwrap();
        assert_eq!((output.status, output.stdout.len(), output.stderr.len()), (3, 100000, 100000));
    }

    #[test]
    fn a_command_that_hangs_is_an_error() {
        let error = bash("sleep 600 & wait").output(Duration::from_millis(50)).unwrap_err();
        assert!(error.message().contains("no answer"));
    }
}
