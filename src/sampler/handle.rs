//! How an attempt's monitor starts and ends its sampling. Nothing here can fail the job or hold it up long.

use std::io::Read;
use std::path::Path;
use std::process::{Child, Stdio};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::collector::LONGEST_END;
use super::step::StepStatus;
use crate::diagnostic::OkOrLog;
use crate::host::procfs;
use crate::host::{Command, Environment, own_program};

/// The collector of one attempt.
pub struct Sampling(Child);

impl Sampling {
    /// The job's environment `at_start`, whose GPUs are all that it holds. A `process` that has the
    /// recipe's modules and variables adds where the driver's library is, and sortie's own settings.
    pub fn environment(at_start: &Environment, process: Option<i32>) -> Environment {
        let (mut environment, later) =
            (at_start.clone(), process.and_then(procfs::environment).unwrap_or_default());
        for name in
            later.names().filter(|name| *name == "LD_LIBRARY_PATH" || name.starts_with("SORTIE_"))
        {
            environment.set(name, later.raw(name).unwrap_or_default());
        }
        environment
    }

    /// Starts to sample the run in `dir`, whose topmost process on this node is `script`.
    pub fn start(dir: &Path, script: i32, environment: &Environment) -> Option<Self> {
        if environment.get("SORTIE_SAMPLE") == Some("off") {
            return None;
        }
        let collector = Command::new(own_program().ok_or_log()?, environment)
            .args(["supervise", "collect", &script.to_string()])
            .arg(dir)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        collector.in_own_session().spawn().ok_or_log().map(Self)
    }

    /// Waits for the last samples.
    pub fn finish(mut self) -> StepStatus {
        self.0.stdin = None;
        let Some(mut answer) = self.0.stdout.take() else { return StepStatus::UNKNOWN };
        let limit = Timespec::try_from(2 * LONGEST_END).ok();
        let wait = || poll(&mut [PollFd::new(&answer, PollFlags::IN)], limit.as_ref());
        let (is_ready, mut status) = (rustix::io::retry_on_intr(wait) == Ok(1), [0]);
        match is_ready && answer.read_exact(&mut status).is_ok() {
            true => StepStatus(status[0]),
            false => StepStatus::UNKNOWN,
        }
    }
}
