//! One pass over a job's output, for its metrics and for Slurm's word that it was interrupted.

use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use memchr::memmem;

use super::{Attempt, Ending};
use crate::diagnostic::Result;
use crate::host::lines::Blocks;

/// Calls `visit` with each block of lines from byte `start` on, and that block's offset.
pub(super) fn scan(path: &Path, start: u64, mut visit: impl FnMut(&[u8], u64)) -> Result<()> {
    let mut file = fs_err::File::open(path)?;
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
}

impl Interruptions {
    pub fn read(&mut self, block: &[u8], offset: u64, attempt: &Attempt) {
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
                _ => self.step_signalled |= attempt.command_output.contains(&position),
            }
        }
    }
}
