//! Explains a run, by its output and by its record.

use std::io::{ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::catalogue::{CATALOGUE, LineRole};
use super::{Cause, Explanation, explanation, scan};
use crate::diagnostic::{OkOrLog, Result};
use crate::host::lines::Blocks;
use crate::record::{Events, Run, RunState};
use crate::site::Site;

/// Explains only the last attempt, and finds nothing in a run that passed with no failure at all.
pub fn run(run: &Run, site: Option<&Site>) -> Result<Explanation> {
    let seen = run.record.outcome.seen.as_deref();
    if run.state() == RunState::Passed && seen.is_none_or(|it| it.handled.is_empty()) {
        return Ok(Explanation::default());
    }
    let mut explained = last_attempt(run, None, site)?;
    // What came before a script's failed launch may be harmless, and so goes second.
    if let Some(start) = seen.and_then(|it| it.failure_start) {
        let mut own = last_attempt(run, Some(start), site)?;
        explained.causes.retain(|earlier| own.causes.iter().all(|it| it.name != earlier.name));
        if !own.causes.is_empty() {
            own.causes.append(&mut explained.causes);
        }
        explained = own;
    }
    if let Some(found) = redirected_log(run).and_then(|log| super::file(log, site).ok_or_log())
        && (!found.causes.is_empty() || explained.causes.is_empty() && found.first_error.is_some())
    {
        // The launcher's own errors in the job's output are only the effects.
        explained = found;
    }
    // Slurm leaves no line in the output of a job that waits, nor always in one that it ends.
    // What the state gives as a cause, such as memory, goes before the symptoms in the output.
    let is_cause = |name: &str| {
        CATALOGUE.entries.iter().any(|it| it.name == name && it.role == LineRole::Cause)
    };
    let known = &explained.causes;
    let is_new = |cause: &Cause| {
        known.is_empty() || (is_cause(&cause.name) && !known.iter().any(|it| is_cause(&it.name)))
    };
    let file = format!("the state of {}", run.id());
    let of_state = run.record.outcome.reason.iter().flat_map(|reason| super::text(reason, site));
    let placed = |cause| Cause { file: file.clone(), ..cause };
    let of_state = Vec::from_iter(of_state.filter(is_new).map(placed));
    explained.causes.splice(..0, of_state);
    Ok(explained)
}

/// The file to which a script's failed launch wrote its errors, unless it has been written since.
fn redirected_log(run: &Run) -> Option<&Path> {
    // The clocks of the node and of the file server may differ by this many seconds.
    const SKEW: u64 = 5;
    let log = run.record.outcome.seen.as_ref()?.failure_log.as_deref()?;
    let ended = Events::read(&run.dir).attempts.last()?.time.end;
    (log.metadata().ok()?.mtime() as u64 <= ended + SKEW).then_some(log)
}

/// Explains the last attempt's output, or that from the offset `from`.
fn last_attempt(run: &Run, from: Option<u64>, site: Option<&Site>) -> Result<Explanation> {
    let output = match fs_err::File::open(run.output()) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Explanation::default()),
        other => other?,
    };
    let events = Events::read(&run.dir).of_job(run.record.outcome.scheduler_id.as_deref());
    let start =
        events.attempts.last().filter(|_| events.started() > 1).map_or(0, |last| last.output.start);
    // What a job prints as `stop_if_idle` ends it is an effect of that, and no cause.
    let end = events.attempts.last().and_then(|last| last.output_when_idle);
    let (mut output, mut line) = (output.take(end.unwrap_or(u64::MAX)), 1);
    let mut earlier = Blocks::new(output.by_ref().take(from.unwrap_or(start)));
    while let Some(block) = earlier.next_block()? {
        line += memchr::memchr_iter(b'\n', block).count();
    }
    Ok(explanation(&run.output().to_string_lossy(), &scan::scan(output, line)?, site))
}
