//! One pass over a job's output, for its metrics and for the messages that say it was interrupted.

use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;
use std::sync::LazyLock;

use memchr::memmem;
use regex::bytes::Regex;

use super::abort::ENDINGS;
use super::{Abort, Attempt, Ending};
use crate::diagnostic::Result;
use crate::host::files;
use crate::host::lines::Blocks;

/// Calls `visit` with each block of lines among the `bytes` of a file, and that block's offset.
pub(super) fn scan(
    path: &Path,
    bytes: Range<u64>,
    mut visit: impl FnMut(&[u8], u64),
) -> Result<()> {
    let start = bytes.start;
    let mut file = files::open(path)?;
    file.seek(SeekFrom::Start(start))?;
    // A program that is still writing must not keep the reader going for ever.
    let length = file.metadata()?.len().min(bytes.end).saturating_sub(start);
    let mut blocks = Blocks::new(file.take(length));
    let mut offset = start;
    while let Some(block) = blocks.next_block()? {
        visit(block, offset);
        offset += block.len() as u64;
    }
    Ok(())
}

/// What Slurm's and MPI's lines, such as `*** JOB 7 ON node CANCELLED AT ... ***`, say of an attempt.
#[derive(Debug, Default)]
pub(super) struct Interruptions {
    pub job: Option<Ending>,
    /// The command's step got a signal, which also happens when one of its ranks dies.
    pub step_signalled: bool,
    /// A node could not start the command's tasks, after which srun can still exit with 0.
    pub launch_failed: bool,
    /// The offset of Slurm's message that the step got a signal.
    signal_at: Option<u64>,
    /// The offset of srun's first message that a rank has died.
    death_at: Option<u64>,
    /// A rank ended the step, or something other than KILL or TERM ended a rank.
    rank_failed: bool,
    pub abort: Option<Abort>,
    /// In the output of a person's own script, an abort that left no failed status.
    pub silent_abort: Option<Abort>,
    /// The ranks that failed first, as srun names them, and their status.
    pub first_failure: Option<(String, i32)>,
    /// The same from what an MPI prints, since `mpiexec` may end with the status of a rank's peers. The
    /// ranks may be unnamed.
    pub listed_failure: Option<(String, i32)>,
    /// The step in which Slurm killed a process for its memory.
    pub out_of_memory: Option<String>,
}

/// Matches srun's message about ranks that have ended: `srun: error: n1: tasks 0-1: Killed`.
static DEATH: LazyLock<Regex> = LazyLock::new(|| {
    let pattern =
        r"srun: error: \S+: tasks? ([0-9,-]+): (?:Exited with exit code (\d+)|(\w+(?: \w+)*))";
    Regex::new(pattern).expect("this pattern is valid")
});

/// Matches Intel MPI's list of each rank's wait status, with a line for each node.
static STATUSES: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\[mpiexec@\S+\] Exit codes: ((?:\[\S+\] [0-9,]+\s*)+)")
        .expect("this pattern is valid")
});

/// The first rank in such a list that failed by itself, and its status as a shell gives it.
fn first_failure_in(list: &str) -> Option<(String, i32)> {
    let statuses = list.split([',', ' ', '\n']).filter_map(|word| word.parse::<i32>().ok());
    let is_own = |status: &i32| ![0, libc::SIGKILL, libc::SIGTERM].contains(status);
    let (rank, status) = statuses.enumerate().find(|(_, status)| is_own(status))?;
    Some((rank.to_string(), if status > 0xff { status >> 8 } else { status | 128 }))
}

/// Matches Open MPI's report of a rank's crash.
static CRASH: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\[\S+:\d+\] Signal: [A-Za-z ]+ \((\d\d?)\)").expect("this pattern is valid")
});

/// Slurm 22 writes `oom-kill event(s)`, and later versions `oom_kill event` or `events`.
static OUT_OF_MEMORY: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"Detected \d+ oom.kill event\S* in (?:StepId=|step )(\d+\.\w+)")
        .expect("this pattern is valid")
});

/// Whether Slurm says in `text` that it has killed a process for its memory.
pub fn reports_out_of_memory(text: &str) -> bool {
    OUT_OF_MEMORY.is_match(text.as_ref())
}

impl Interruptions {
    /// Whether the step was stopped from outside, as by `scancel JOB.STEP`. Slurm prints the same
    /// when it stops the other ranks of one that failed, but that leaves more signs.
    pub fn step_was_cancelled(&self) -> bool {
        !self.rank_failed && self.signal_at.is_some_and(|at| self.death_at > Some(at))
    }

    fn read_deaths(&mut self, block: &[u8], offset: u64, attempt: &Attempt) {
        let is_own = |at: usize| attempt.last_stage_output().contains(&(offset + at as u64));
        self.rank_failed |=
            ENDINGS.own_failures.iter().any(|words| memmem::find_iter(block, words).any(is_own));
        if let Some(list) = STATUSES.captures_iter(block).find(|it| is_own(it.get_match().start()))
        {
            self.listed_failure = first_failure_in(&String::from_utf8_lossy(&list[1]));
        }
        let crash = CRASH.captures_iter(block).find(|it| is_own(it.get_match().start()));
        if let Some(crash) = crash.filter(|_| self.listed_failure.is_none()) {
            let signal = String::from_utf8_lossy(&crash[1]).parse::<i32>().ok();
            self.listed_failure = signal.map(|signal| (String::new(), 128 + signal));
        }
        for death in DEATH.captures_iter(block).filter(|death| is_own(death.get_match().start())) {
            let at = offset + death.get_match().start() as u64;
            let text = |group| death.get(group).map(|it| String::from_utf8_lossy(it.as_bytes()));
            let of_signal = text(3).and_then(|name| ENDINGS.signals.get(&*name).copied());
            let status = of_signal.or(text(2).and_then(|code| code.parse().ok()));
            let is_stopped = matches!(text(3).as_deref(), Some("Killed" | "Terminated"));
            // Slurm stops the other ranks of one that fails, and may report those first.
            let is_first = self.death_at.is_none() && self.signal_at.is_none_or(|it| it > at);
            if self.first_failure.is_none() && (!is_stopped || is_first) {
                self.first_failure = text(1).map(Into::into).zip(status);
            }
            self.death_at.get_or_insert(at);
            self.rank_failed |= !is_stopped;
        }
    }

    pub fn read(&mut self, block: &[u8], offset: u64, attempt: &Attempt) {
        self.read_signals(block, offset, attempt);
        if attempt.script.is_some() || attempt.status.is_some_and(|status| status != 0) {
            self.read_deaths(block, offset, attempt);
        }
        self.abort = self.abort.or_else(|| Abort::in_text(block));
        if attempt.script.is_some() && self.abort.is_some() {
            self.silent_abort = self.silent_abort.or_else(|| Abort::silent_in(block));
        }
        if self.out_of_memory.is_none() && memmem::find(block, b"kill event").is_some() {
            let found = OUT_OF_MEMORY.captures_iter(block);
            let mut steps = found.map(|it| String::from_utf8_lossy(&it[1]).into_owned());
            self.out_of_memory =
                steps.find(|step| step.starts_with(&format!("{}.", attempt.job_number)));
        }
    }

    fn read_signals(&mut self, block: &[u8], offset: u64, attempt: &Attempt) {
        self.launch_failed |= memmem::find_iter(block, b"srun: error: task ").any(|at| {
            let line = block[at..].split(|byte| *byte == b'\n').next().unwrap_or_default();
            attempt.command_output.contains(&(offset + at as u64))
                && memmem::find(line, b" launch failed: ").is_some()
        });
        for at in memmem::find_iter(block, b" CANCELLED AT ") {
            let position = offset + at as u64;
            let start = memchr::memrchr(b'\n', &block[..at]).map_or(0, |newline| newline + 1);
            let end = memchr::memchr(b'\n', &block[at..]).map_or(block.len(), |length| at + length);
            let near = start.max(at.saturating_sub(400))..end.min(at + 200);
            let line = String::from_utf8_lossy(&block[near]);
            let is_job = line.contains(&format!("*** JOB {} ON ", attempt.job_number));
            let is_step = line.contains(&format!("*** STEP {}.", attempt.job_number));
            if position < attempt.output.start || !(is_job || is_step) {
                continue;
            }
            let named = [
                ("DUE TO TIME LIMIT", Ending::TimeLimit),
                ("DUE TO PREEMPTION", Ending::Preempted),
                ("DUE TO NODE FAILURE", Ending::NodeFailure),
                ("DUE TO JOB REQUEUE", Ending::requeued()),
            ];
            match named.into_iter().find(|(words, _)| line.contains(words)) {
                Some((_, ending)) if is_job || attempt.command_output.contains(&position) => {
                    self.job = Some(ending)
                }
                None if is_job => self.job = self.job.take().or(Some(Ending::Cancelled)),
                _ if attempt.command_output.contains(&position) => {
                    self.step_signalled = true;
                    self.signal_at.get_or_insert(position);
                }
                _ => {}
            }
        }
    }
}
