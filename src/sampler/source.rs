//! A process that prints samples: the sampler of this node, or the `srun` of those on the others.

use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::process::{Child, Stdio};

use crate::diagnostic::{OkOrLog, Result};
use crate::host::{Command, shell_status};
use crate::usage::Message;

/// A longer line is no sample, as from a centre's prolog.
const LONGEST_LINE: usize = 1 << 16;

/// The process, with what it has printed of its next line.
pub struct Source {
    process: Child,
    unfinished: Vec<u8>,
    /// Whether it has sent any message.
    pub was_heard: bool,
}

impl Source {
    pub fn start(command: Command) -> Result<Self> {
        let process =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        Ok(Self { process, unfinished: Vec::new(), was_heard: false })
    }

    /// This is `None` once its output has ended.
    pub fn output(&self) -> Option<BorrowedFd<'_>> {
        self.process.stdout.as_ref().map(AsFd::as_fd)
    }

    /// Reads once, which does not wait if `output` was found readable.
    pub fn read(&mut self) -> Vec<Message> {
        let mut block = [0; LONGEST_LINE];
        match self.process.stdout.as_mut().map(|output| output.read(&mut block)) {
            Some(Ok(length @ 1..)) => self.unfinished.extend_from_slice(&block[..length]),
            _ => self.process.stdout = None,
        }
        let end = memchr::memrchr(b'\n', &self.unfinished).map_or(0, |last| last + 1);
        let lines = self.unfinished[..end].split(|byte| *byte == b'\n');
        let messages = Vec::from_iter(lines.filter_map(|line| serde_json::from_slice(line).ok()));
        self.unfinished.drain(..end);
        self.unfinished.truncate(LONGEST_LINE);
        self.was_heard |= !messages.is_empty();
        messages
    }

    pub fn order(&mut self, order: &str) {
        if let Some(orders) = &mut self.process.stdin {
            orders.write_all(format!("{order}\n").as_bytes()).ok_or_log();
        }
    }

    /// Has its samplers take their last samples and end.
    pub fn dismiss(&mut self) {
        self.process.stdin = None;
    }

    /// Its exit status. If it has not closed its output, it is ended first.
    pub fn end(mut self) -> Option<i32> {
        use rustix::process::{Pid, Signal, kill_process};
        if self.output().is_some() {
            // srun takes its step with it on TERM, and this node's sampler ends with its stdin.
            kill_process(Pid::from_child(&self.process), Signal::TERM).ok_or_log();
            return None;
        }
        self.process.wait().ok_or_log().map(shell_status)
    }
}
