//! Explains a run, by its output and by its record.

use std::io::{ErrorKind, Read};

use super::{Cause, Explanation, explanation, scan};
use crate::diagnostic::Result;
use crate::host::lines::Blocks;
use crate::record::{Events, Run, RunState};
use crate::site::Site;

/// Explains only the last attempt, and finds nothing in a run that passed.
pub fn run(run: &Run, site: Option<&Site>) -> Result<Explanation> {
    if run.state() == RunState::Passed {
        return Ok(Explanation::default());
    }
    let mut explained = last_attempt(run, site)?;
    // Slurm leaves no line in the output of a job that waits, nor always in one that it ends.
    if let (true, Some(reason)) = (explained.causes.is_empty(), &run.record.outcome.reason) {
        let file = format!("the state of {}", run.id());
        let placed = |cause| Cause { file: file.clone(), ..cause };
        explained.causes = super::text(reason, site).into_iter().map(placed).collect();
    }
    Ok(explained)
}

fn last_attempt(run: &Run, site: Option<&Site>) -> Result<Explanation> {
    let mut output = match fs_err::File::open(run.output()) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Explanation::default()),
        other => other?,
    };
    let events = Events::read(&run.dir).of_job(run.record.outcome.scheduler_id.as_deref());
    let start =
        events.attempts.last().filter(|_| events.started() > 1).map_or(0, |last| last.output.start);
    let mut line = 1;
    let mut earlier = Blocks::new(output.by_ref().take(start));
    while let Some(block) = earlier.next_block()? {
        line += memchr::memchr_iter(b'\n', block).count();
    }
    Ok(explanation(&run.output().to_string_lossy(), &scan::scan(output, line)?, site))
}
