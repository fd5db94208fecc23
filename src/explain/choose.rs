//! Tells the failure that came first from what followed it, and from what the job outlived.

use super::candidates::{self, Candidate};
use super::catalogue::LineRole;
use super::evidence::{Evidence, JobResult};
use super::scan::{Hit, Scanned};
use super::{Confidence, MOST_CAUSES, parts};

/// A cause that stands so few lines after a crash is a part of its report.
const LINES_OF_A_REPORT: usize = 12;
/// A log ends with a line if no more than so many follow it.
const LAST_LINES: usize = 3;
/// The clue that a program has come to its normal end.
pub const NORMAL_END: &str = "normal-end";

/// A line that may tell of a failure, with its causes.
pub struct Failure<'a> {
    pub hit: &'a Hit,
    /// The role that it has, now that its causes are known.
    pub role: LineRole,
    pub candidates: Vec<Candidate>,
    /// Whether the job went on as if nothing had happened.
    pub is_outlived: bool,
}

/// What is to be said of a log.
pub struct Choice<'a> {
    /// The failures that have a cause, the likeliest origin first.
    pub failures: Vec<Failure<'a>>,
    pub first_error: Option<&'a Hit>,
}

pub fn choose<'a>(scanned: &'a Scanned, evidence: &Evidence) -> Choice<'a> {
    let mut all = failures(scanned, evidence);
    let is_error = |it: &Failure| ![LineRole::Doubt, LineRole::Wait].contains(&it.role);
    let has_failed = evidence.result == JobResult::Failed
        || all.iter().any(|it| is_error(it) && !it.is_outlived);
    all.retain(|it| match it.role {
        LineRole::Wait => evidence.result != JobResult::Succeeded && ends_with(scanned, it.hit),
        LineRole::Doubt if evidence.result == JobResult::Succeeded => false,
        LineRole::Doubt => has_failed || !it.is_outlived && is_all_there_is(scanned, it.hit),
        _ => true,
    });
    let (known, unknown): (Vec<_>, Vec<_>) =
        all.into_iter().partition(|it| !it.candidates.is_empty());
    let (mut outlived, current): (Vec<_>, Vec<_>) =
        known.into_iter().partition(|it| it.is_outlived);
    let mut failures = in_order(current);
    let own = unknown.iter().filter(|it| is_error(it) && it.role != LineRole::Consequence);
    let first_known = failures.first().filter(|it| is_error(it)).map(|it| it.hit);
    let is_before = |it: &&Failure| {
        first_known.is_none_or(|known| it.hit.line < known.line && !is_same_report(it.hit, known))
    };
    let earlier = own.clone().filter(is_before).find(|it| !it.is_outlived).map(|it| it.hit);
    // Whatever follows another error may be its effect, and what a log goes on after may be harmless.
    let ends_in_failure = evidence.result == JobResult::Failed
        || scanned.hits.iter().any(|it| it.stretch == scanned.last_stretch && is_final(it));
    let mut follows = earlier.is_some();
    for failure in &mut failures {
        if follows || failure.hit.stretch < scanned.last_stretch && !ends_in_failure {
            failure.candidates.iter_mut().for_each(|it| it.confidence = it.confidence.lower());
        }
        follows |= !failure.hit.entry.survivable;
    }
    // A slip is not shown to have ended the job where another failure stands after it.
    if let [first, _, ..] = &mut failures[..]
        && first.hit.entry.survivable
    {
        first.doubt(Confidence::Likely);
    }
    let first_error = earlier
        .or(own.clone().find(is_before).map(|it| it.hit))
        .or(first_known)
        .or(outlived.iter().find(|it| is_error(it)).map(|it| it.hit))
        .or(unknown.iter().find(|it| it.role == LineRole::Consequence).map(|it| it.hit));
    if has_failed {
        outlived.retain(|it| is_error(it) || failures.is_empty());
        outlived.iter_mut().for_each(|it| it.doubt(Confidence::Possible));
        failures.append(&mut outlived);
    }
    Choice { failures: shared_out(failures), first_error }
}

/// Every hit that is no clue, with its candidates.
fn failures<'a>(scanned: &'a Scanned, evidence: &Evidence) -> Vec<Failure<'a>> {
    let hits = &scanned.hits;
    let mut of_log = evidence.facts.clone();
    for hit in hits {
        let found = crate::host::secrets::mask(&hit.text[hit.columns.clone()]).into_owned();
        let found = crate::diagnostic::text::shortened(found.trim(), 60);
        of_log.add("seen", &hit.entry.name, format!("line {} has `{found}`", hit.line));
    }
    let size = evidence.size.at_least(hits.iter().map(|hit| &hit.spread));
    let last_of = |is_meant: &dyn Fn(&Hit) -> bool| {
        hits.iter().filter(|hit| is_meant(hit)).map(|hit| hit.last_line).max().unwrap_or(0)
    };
    let normal_end = last_of(&|hit| hit.entry.name == NORMAL_END);
    let failure = |hit: &'a Hit| {
        let mut facts = of_log.clone();
        facts.add("line", &hit.entry.name, "");
        parts::add(hit, &mut facts);
        hit.spread.add_facts(size, &mut facts);
        let candidates = candidates::of(hit, &facts);
        let role = match hit.role {
            LineRole::Suspect if !candidates.is_empty() => LineRole::Crash,
            LineRole::Consequence if !candidates.is_empty() => LineRole::Symptom,
            role => role,
        };
        let may_be_outlived = hit.entry.survivable
            || hit.entry.cause.is_empty() && hit.role != LineRole::Consequence
            || hit.role == LineRole::Doubt;
        let next = hits.iter().find(|next| next.line > hit.line && is_final(next));
        // A script may announce its end whatever has failed, so that counts only without an abort.
        let work = if hit.role == LineRole::Doubt { 0 } else { LAST_LINES };
        let has_ended_well = normal_end > hit.last_line + work
            && !hits.iter().any(|it| it.role == LineRole::Consequence && it.stretch == hit.stretch);
        let went_on = hit.stretch < scanned.last_stretch
            || has_ended_well
            || hit.entry.survivable && next.is_some_and(|next| next.role == LineRole::Ending);
        let is_proved = hit.entry.confidence == Confidence::Certain || hit.entry.repeated;
        let is_minor = has_ended_well && !is_proved && hit.role == LineRole::Cause;
        Failure { hit, role, candidates, is_outlived: may_be_outlived && went_on || is_minor }
    };
    hits.iter().filter(|hit| hit.role != LineRole::Clue).map(failure).collect()
}

/// Whether a job does not go on after `hit`.
fn is_final(hit: &Hit) -> bool {
    !hit.entry.survivable && (hit.role <= LineRole::Symptom || hit.role == LineRole::Consequence)
}

/// Whether the program's output ends with `hit`, apart from what ending the job has printed.
fn ends_with(scanned: &Scanned, hit: &Hit) -> bool {
    let is_end = |it: &&Hit| {
        [LineRole::Ending, LineRole::Consequence].contains(&it.role) || it.entry.name == "cancelled"
    };
    let ending = scanned.hits.iter().filter(is_end).find(|it| it.line > hit.last_line);
    ending.map_or(scanned.last_line, |it| it.line - 1) <= hit.last_line + LAST_LINES
}

/// Whether the log is an excerpt that ends with the known message `hit`, and so is asked about for that.
fn is_all_there_is(scanned: &Scanned, hit: &Hit) -> bool {
    let most = if hit.entry.role == LineRole::Doubt { 2 * LAST_LINES } else { LAST_LINES };
    let repeats = hit.spread.lines as usize;
    !hit.entry.cause.is_empty() && scanned.last_line < most + repeats && ends_with(scanned, hit)
}

/// Whether `later` is raised in place of the exception `hit`, or is a further line of its message.
fn is_same_report(hit: &Hit, later: &Hit) -> bool {
    let mut after = hit.context.iter().filter(|(number, _)| *number > hit.line);
    let is_chained =
        |line: &str| line.contains(" the above exception") || line.contains("The above exception");
    let is_heading =
        hit.text.trim_end().ends_with(':') && later.line <= hit.line + 2 * LINES_OF_A_REPORT;
    hit.stretch == later.stretch && (is_heading || after.any(|(_, line)| is_chained(line)))
}

/// Keeps of `failures`, which are in the order of their lines, those that are not mere effects.
fn in_order(failures: Vec<Failure>) -> Vec<Failure> {
    let is_cause = |it: &Failure| {
        it.role == LineRole::Cause || it.role == LineRole::Crash && it.candidates[0].is_supported
    };
    let gives_way = |failure: &Failure| {
        let is_supported = failure.candidates[0].is_supported;
        let mut causes =
            failures.iter().filter(|it| is_cause(it) && it.hit.line > failure.hit.line);
        causes.any(|cause| {
            let is_candidate =
                failure.candidates.iter().any(|it| it.entry.name == cause.hit.entry.name);
            let is_in_report = is_same_report(failure.hit, cause.hit)
                || failure.hit.role == LineRole::Crash
                    && cause.hit.line <= failure.hit.line + LINES_OF_A_REPORT;
            let goes_before = !is_supported && !cause.hit.entry.survivable;
            is_candidate || goes_before && (is_in_report || failure.role != LineRole::Crash)
        })
    };
    let mut stays = Vec::new();
    let (mut has_failed, mut has_origin) = (false, false);
    for failure in &failures {
        let is_kept = match failure.role {
            LineRole::Cause | LineRole::Ending => true,
            LineRole::Crash => !has_origin && !gives_way(failure),
            LineRole::Symptom | LineRole::Wait => !has_failed && !gives_way(failure),
            _ => !failures.iter().any(is_cause),
        };
        if is_kept && failure.role != LineRole::Doubt && !failure.hit.entry.survivable {
            has_failed = true;
            has_origin |= failure.role <= LineRole::Crash && failure.hit.role != LineRole::Suspect;
        }
        stays.push(is_kept);
    }
    let kept = failures.into_iter().zip(stays).filter(|(_, is_kept)| *is_kept);
    let mut kept = Vec::from_iter(kept.map(|(failure, _)| failure));
    kept.sort_by_key(|it| it.role == LineRole::Doubt);
    for doubt in kept.iter_mut().filter(|it| it.role == LineRole::Doubt) {
        doubt.doubt(Confidence::Possible);
    }
    kept
}

/// Leaves `MOST_CAUSES` candidates, each once: the first failure's, and the best of the next one.
fn shared_out(mut failures: Vec<Failure>) -> Vec<Failure> {
    let mut named: Vec<&str> = Vec::new();
    failures.retain(|failure| {
        let name = &*failure.candidates[0].entry.name;
        let is_new = !named.contains(&name);
        named.push(name);
        is_new
    });
    let is_telling = |it: &Failure| it.role <= LineRole::Crash && !it.is_outlived;
    let mut kept_for_next = usize::from(failures.iter().skip(1).any(is_telling));
    // A guess from the mere kind of an error leaves the room to a known failure after it.
    if let Some(first) = failures.first_mut().filter(|_| kept_for_next > 0)
        && first.hit.role == LineRole::Suspect
    {
        first.candidates.truncate(1);
    }
    named.clear();
    for failure in &mut failures {
        failure.candidates.retain(|it| !named.contains(&&*it.entry.name));
        failure.candidates.truncate(MOST_CAUSES - named.len() - std::mem::take(&mut kept_for_next));
        named.extend(failure.candidates.iter().map(|it| &*it.entry.name));
    }
    failures.retain(|failure| !failure.candidates.is_empty());
    failures
}

impl Failure<'_> {
    /// Lowers the confidence in each of its causes to `most`.
    fn doubt(&mut self, most: Confidence) {
        self.candidates.iter_mut().for_each(|it| it.confidence = it.confidence.min(most));
    }
}
