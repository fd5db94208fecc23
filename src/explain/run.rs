//! Explains a run, by its output and by its record.

use std::io::{ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::catalogue::LineRole;
use super::evidence::{Evidence, JobResult, SubmittedScript};
use super::{Cause, Explanation, explanation, of_file, of_text, scan};
use crate::diagnostic::{OkOrLog, Result};
use crate::host::lines::Blocks;
use crate::job::names;
use crate::record::{Events, Run, RunState, ScriptCall};
use crate::site::Site;

/// Explains only the last attempt, and finds nothing in a run that passed with no failure at all.
pub fn run(run: &Run, site: Option<&Site>) -> Result<Explanation> {
    let seen = run.record.outcome.seen.as_deref();
    if run.state() == RunState::Passed && seen.is_none_or(|it| it.handled.is_empty()) {
        return Ok(Explanation::default());
    }
    let evidence = &evidence(run, site);
    let mut explained = last_attempt(run, None, evidence, site)?;
    // What came before a script's failed launch may be harmless, and so goes second.
    if let Some(start) = seen.and_then(|it| it.failure_start) {
        let earlier =
            std::mem::replace(&mut explained, last_attempt(run, Some(start), evidence, site)?);
        if !explained.causes.is_empty() {
            let doubted = |cause: Cause| Cause { confidence: cause.confidence.lower(), ..cause };
            let causes = earlier.causes.into_iter().map(doubted).collect();
            explained.absorb(Explanation::of(causes));
        }
    }
    if let Some(found) =
        redirected_log(run).and_then(|log| of_file(log, evidence, site).ok_or_log())
        && (!found.causes.is_empty() || explained.causes.is_empty() && found.first_error.is_some())
    {
        // The launcher's own errors in the job's output are only the effects.
        explained = found;
    }
    // Slurm leaves no line in the output of a job that waits, nor always in one that it ends.
    // What the state gives as a cause, such as memory, goes before the symptoms in the output.
    let has_cause = |causes: &[Cause]| causes.iter().any(|it| it.role == LineRole::Cause);
    let reason = run.record.outcome.reason.as_deref().unwrap_or_default();
    let causes = of_text(&format!("the state of {}", run.id()), reason, evidence, site);
    if explained.causes.is_empty() || has_cause(&causes) && !has_cause(&explained.causes) {
        let in_output = std::mem::replace(&mut explained, Explanation::of(causes));
        explained.absorb(in_output);
    }
    Ok(explained.finish(evidence))
}

/// What the run's record says, and its script if that is a person's own.
fn evidence(run: &Run, site: Option<&Site>) -> Evidence {
    let result = match run.state_alone() {
        RunState::Failed => JobResult::Failed,
        RunState::Passed => JobResult::Succeeded,
        _ => JobResult::Unknown,
    };
    let mut evidence = Evidence { result, ..Evidence::default() };
    let (request, script) = (&run.record.request, run.record.script.as_ref());
    let ranks = request.ranks.saturating_mul(request.workers.max(1));
    // A script may ask for its GPUs in a way that the request does not count.
    let gpus = Some(request.gpus_per_node.saturating_mul(request.nodes));
    let gpus = gpus.filter(|gpus| *gpus > 0 || script.is_none());
    evidence.add_shape(Some(request.nodes), Some(ranks), gpus);
    let (usage, findings) = run.usage();
    evidence.add_usage(&usage);
    evidence.add_findings(&findings);
    if let Some(script) = script
        && let Some(call) = ScriptCall::read(&script.leader).ok_or_log()
        && let frozen = script.leader.join(names::SPOOL).join(names::OWN_SCRIPT)
        && let Some(text) = crate::check::read_script(&frozen).ok_or_log()
    {
        let (text, options) =
            (&String::from_utf8_lossy(&text), &[call.options, script.options.clone()].concat());
        evidence.add_script(
            &SubmittedScript { path: &script.path, text, folder: &call.folder, options },
            site,
        );
    }
    evidence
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
fn last_attempt(
    run: &Run,
    from: Option<u64>,
    evidence: &Evidence,
    site: Option<&Site>,
) -> Result<Explanation> {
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
    Ok(explanation(&run.output().to_string_lossy(), &scan::scan(output, line)?, evidence, site))
}
