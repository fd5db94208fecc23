//! One pass over a job's output, for its metrics and for Slurm's word that it was interrupted.

use std::io::{Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::LazyLock;

use memchr::memmem;
use regex::bytes::Regex;

use super::{Attempt, Ending};
use crate::diagnostic::Result;
use crate::host::files;
use crate::host::lines::Blocks;

/// Calls `visit` with each block of lines from byte `start` on, and that block's offset.
pub(super) fn scan(path: &Path, start: u64, mut visit: impl FnMut(&[u8], u64)) -> Result<()> {
    let mut file = files::open(path)?;
    file.seek(SeekFrom::Start(start))?;
    // A program that is still writing must not keep the reader going for ever.
    let length = file.metadata()?.len().saturating_sub(start);
    let mut blocks = Blocks::new(file.take(length));
    let mut offset = start;
    while let Some(block) = blocks.next_block()? {
        visit(block, offset);
        offset += block.len() as u64;
    }
    Ok(())
}

/// What slurmstepd's `*** JOB 7 ON node CANCELLED AT ... DUE TO ... ***` lines say of an attempt.
#[derive(Debug, Default)]
pub(super) struct Interruptions {
    pub job: Option<Ending>,
    /// The command's step got a signal. So does one whose other rank has died.
    pub step_signalled: bool,
    /// A node could not start the command's tasks, after which srun can still exit with 0.
    pub launch_failed: bool,
    /// Where Slurm says that the step got a signal, and where srun says that a rank has died of one.
    signal_at: Option<u64>,
    death_at: Option<u64>,
    /// A rank ended the step, or something other than KILL or TERM ended a rank.
    rank_failed: bool,
}

/// What MPI, Slurm's PMIx plugin, its memory guard and Slurm 26 print when a rank ends its step.
const OWN_FAILURES: [&str; 7] =
    ["MPI_ABORT", "MPI_Abort", "Abort(", "mpi/pmix", "oom-kill", "oom_kill", "DUE TO TASK FAILURE"];

/// What srun says of ranks that have ended: `srun: error: n1: tasks 0-1: Killed`.
static DEATH: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"srun: error: \S+: tasks? [0-9,-]+: (\w+)").expect("this pattern is valid")
});

impl Interruptions {
    /// Whether the step was stopped from outside, as by `scancel JOB.STEP`. Slurm prints the same
    /// when it stops the other ranks of one that failed, but that leaves more signs.
    pub fn step_was_cancelled(&self) -> bool {
        !self.rank_failed && self.signal_at.is_some_and(|at| self.death_at > Some(at))
    }

    fn read_deaths(&mut self, block: &[u8], offset: u64, attempt: &Attempt) {
        let is_own = |at: usize| attempt.command_output.contains(&(offset + at as u64));
        self.rank_failed |=
            OWN_FAILURES.iter().any(|words| memmem::find_iter(block, words).any(is_own));
        for death in DEATH.captures_iter(block).filter(|death| is_own(death.get_match().start())) {
            self.death_at.get_or_insert(offset + death.get_match().start() as u64);
            self.rank_failed |= !matches!(&death[1], b"Killed" | b"Terminated");
        }
    }

    pub fn read(&mut self, block: &[u8], offset: u64, attempt: &Attempt) {
        if matches!(attempt.status, Some(137 | 143)) {
            self.read_deaths(block, offset, attempt);
        }
        self.launch_failed |= memmem::find_iter(block, b"srun: error: task ").any(|at| {
            let line = block[at..].split(|byte| *byte == b'\n').next().unwrap_or_default();
            attempt.command_output.contains(&(offset + at as u64))
                && memmem::find(line, b" launch failed: ").is_some()
        });
        for at in memmem::find_iter(block, b" CANCELLED AT ") {
            let position = offset + at as u64;
            let start = memchr::memrchr(b'\n', &block[..at]).map_or(0, |newline| newline + 1);
            let end =
                memchr::memchr(b'\n', &block[at..]).map_or(block.len(), |newline| at + newline);
            let line = String::from_utf8_lossy(
                &block[start.max(at.saturating_sub(400))..end.min(at + 200)],
            );
            let is_job = line.contains(&format!("*** JOB {} ON ", attempt.job));
            let is_step = line.contains(&format!("*** STEP {}.", attempt.job));
            if position < attempt.output.start || !(is_job || is_step) {
                continue;
            }
            let named = [
                ("DUE TO TIME LIMIT", Ending::TimeLimit),
                ("DUE TO PREEMPTION", Ending::Preempted),
                ("DUE TO NODE FAILURE", Ending::NodeFailure),
                ("DUE TO JOB REQUEUE", Ending::Other("REQUEUED".into())),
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
