//! A started program, and what it left.

use std::fmt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tempfile::NamedTempFile;

use super::PATIENCE;

/// A running program. Dropping it kills its process group.
pub struct Background {
    child: Child,
    command: String,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Background {
    pub fn start(command: &mut Command) -> Self {
        // Files, unlike pipes, never fill up and are not held open by a detached job.
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        command.stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap());
        let words: Vec<_> = [command.get_program()].into_iter().chain(command.get_args()).collect();
        let text = format!("{words:?}");
        let child = command.process_group(0).spawn();
        let child = child.unwrap_or_else(|error| panic!("cannot start {text}: {error}"));
        Self { child, command: text, stdout, stderr }
    }

    /// What it has printed so far.
    pub fn stdout(&self) -> String {
        contents(&self.stdout)
    }

    pub fn stderr(&self) -> String {
        contents(&self.stderr)
    }

    /// Signals the program alone, not its children.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Signals its children too, as Ctrl-C does.
    pub fn signal_group(&self, signal: Signal) {
        kill_process_group(Pid::from_child(&self.child), signal).unwrap();
    }

    #[track_caller]
    pub fn wait(mut self) -> Outcome {
        let start = Instant::now();
        let status = loop {
            if let Some(status) = self.child.try_wait().unwrap() {
                break status;
            }
            let waited = start.elapsed();
            assert!(
                waited < PATIENCE,
                "{} hangs:\n{}{}",
                self.command,
                self.stdout(),
                self.stderr()
            );
            std::thread::sleep(
                (waited / 10).clamp(Duration::from_millis(1), Duration::from_millis(50)),
            );
        };
        Outcome {
            status: status.code().unwrap_or_else(|| 128 + status.signal().unwrap()),
            stdout: self.stdout(),
            stderr: self.stderr(),
            command: self.command.clone(),
        }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            kill_process_group(Pid::from_child(&self.child), Signal::KILL).ok();
            self.child.wait().ok();
        }
    }
}

fn contents(file: &NamedTempFile) -> String {
    String::from_utf8_lossy(&std::fs::read(file).unwrap()).into_owned()
}

/// A program that has ended. Its checks show all of its output when they fail.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// As a shell gives it: 128 plus the signal's number after a signal.
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
    command: String,
}

impl Outcome {
    #[track_caller]
    pub fn success(self) -> Self {
        self.status(0)
    }

    #[track_caller]
    pub fn status(self, expected: i32) -> Self {
        assert!(self.status == expected, "expected status {expected} of {self}");
        self
    }

    /// Checks that stdout or stderr holds `text`.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        let found = self.stdout.contains(text) || self.stderr.contains(text);
        assert!(found, "expected {text:?} from {self}");
        self
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        match serde_json::from_str(&self.stdout) {
            Ok(document) => document,
            Err(error) => panic!("expected JSON ({error}) from {self}"),
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { status, stdout, stderr, command } = self;
        write!(f, "{command}\nstatus: {status}\n--- stdout\n{stdout}--- stderr\n{stderr}")
    }
}
