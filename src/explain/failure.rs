//! Judges each matched line by itself: what may have caused it, and whether the job outlived it.

use super::candidates::{self, Candidate};
use super::catalogue::LineRole;
use super::evidence::{Evidence, JobResult};
use super::scan::{Hit, Scanned};
use super::{Confidence, parts};

/// The clue that a program has come to its normal end.
pub const NORMAL_END: &str = "normal-end";
/// The entry for what a launcher prints as it ends the ranks.
const TEARDOWN: &str = "launcher-clean-up";
/// A log ends with a line if no more than so many follow it.
const LAST_LINES: usize = 3;

/// A line that may tell of a failure, with its causes.
pub struct Failure<'a> {
    pub hit: &'a Hit,
    /// The role that it has, now that its causes are known.
    pub role: LineRole,
    pub candidates: Vec<Candidate>,
    /// Whether the job went on as if nothing had happened.
    pub is_outlived: bool,
}

impl Failure<'_> {
    /// Whether the line reports an error, as a warning or a wait does not.
    pub fn is_error(&self) -> bool {
        ![LineRole::Doubt, LineRole::Wait].contains(&self.role)
    }

    /// Whether scripts often go on after such a line, so that a later failure may be unrelated to it.
    pub fn is_slip(&self) -> bool {
        let is_guess = self.hit.role == LineRole::Suspect && !self.candidates[0].is_supported;
        self.is_outlived || self.hit.entry.survivable || is_guess
    }

    /// Lowers the confidence in each of its causes to `most`.
    pub fn doubt(&mut self, most: Confidence) {
        self.candidates.iter_mut().for_each(|it| it.confidence = it.confidence.min(most));
    }
}

/// Whether the job is known to have failed, or `failures` show it.
pub fn has_failed(failures: &[Failure], evidence: &Evidence) -> bool {
    evidence.result == JobResult::Failed
        || failures.iter().any(|it| it.is_error() && !it.is_outlived)
}

/// The failures of a log in the order of their lines, without the warnings and waits that mean nothing.
pub fn all<'a>(scanned: &'a Scanned, evidence: &Evidence) -> Vec<Failure<'a>> {
    let hits = &scanned.hits;
    let mut of_log = evidence.facts.clone();
    for hit in hits {
        of_log.add("seen", &hit.entry.name, format!("line {} has `{}`", hit.line, hit.quoted()));
    }
    let size = evidence.size.at_least(hits.iter().map(|hit| &hit.spread));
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
        Failure { hit, role, candidates, is_outlived: is_outlived(scanned, hit) }
    };
    let mut all = Vec::from_iter(hits.iter().filter(|hit| hit.role != LineRole::Clue).map(failure));
    let has_failed = has_failed(&all, evidence);
    all.retain(|it| match it.role {
        LineRole::Wait | LineRole::Doubt if evidence.result == JobResult::Succeeded => false,
        LineRole::Symptom => !is_in_aftermath(scanned, it.hit),
        LineRole::Wait => ends_with(scanned, it.hit),
        LineRole::Doubt => has_failed || !it.is_outlived && is_all_there_is(scanned, it.hit),
        _ => true,
    });
    all
}

/// Whether a job does not go on after `hit`.
pub fn is_final(hit: &Hit) -> bool {
    !hit.entry.survivable && (hit.role <= LineRole::Symptom || hit.role == LineRole::Consequence)
}

/// Whether the job was already being torn down, since the launcher has said so before any error, and more has followed.
fn is_in_aftermath(scanned: &Scanned, hit: &Hit) -> bool {
    let before = scanned.hits.iter().filter(|it| it.stretch == hit.stretch && it.line < hit.line);
    let mut before = before.filter(|it| it.role <= LineRole::Suspect).peekable();
    before.peek().is_some_and(|first| first.entry.name == TEARDOWN)
        && before.filter(|it| it.role == LineRole::Consequence).count() > 1
}

fn is_outlived(scanned: &Scanned, hit: &Hit) -> bool {
    let (hits, entry) = (&scanned.hits, hit.entry);
    let is_slight =
        hit.role == LineRole::Doubt || entry.cause.is_empty() && hit.role != LineRole::Consequence;
    // A script may announce its end whatever has failed, so that needs work before it, and no abort.
    let work_until = hit.last_line + if is_slight { 0 } else { LAST_LINES };
    let is_aborted =
        hits.iter().any(|it| it.stretch == hit.stretch && it.role == LineRole::Consequence);
    let has_ended_well = !is_aborted
        && hits.iter().any(|it| it.entry.name == NORMAL_END && it.last_line > work_until);
    let has_gone_on = has_ended_well
        || hit.stretch < scanned.last_stretch
        || !is_aborted && parts::is_followed_by_work(hit);
    let next = hits.iter().find(|next| next.line > hit.line && is_final(next));
    match hit.role {
        _ if entry.survivable => has_gone_on || next.is_some_and(|it| it.role == LineRole::Ending),
        _ if is_slight => has_gone_on,
        LineRole::Cause | LineRole::Symptom => {
            has_ended_well && entry.confidence != Confidence::Certain && !entry.repeated
        }
        _ => false,
    }
}

/// Whether the program's output ends with `hit`, apart from what ending the job has printed.
fn ends_with(scanned: &Scanned, hit: &Hit) -> bool {
    let is_end = |it: &&Hit| {
        [LineRole::Ending, LineRole::Consequence].contains(&it.role) || it.entry.name == "cancelled"
    };
    let ending = scanned.hits.iter().filter(is_end).find(|it| it.line > hit.last_line);
    ending.map_or(scanned.last_line, |it| it.line - 1)
        <= hit.last_line + hit.entry.lines_after.unwrap_or(LAST_LINES)
}

/// Whether the log is an excerpt that ends with the warning `hit`, and so is asked about for that.
fn is_all_there_is(scanned: &Scanned, hit: &Hit) -> bool {
    let most = if hit.entry.role == LineRole::Doubt { 2 * LAST_LINES } else { LAST_LINES };
    let repeats = hit.spread.lines as usize;
    let is_last = hit.last_line == scanned.last_line;
    (is_last || !hit.entry.cause.is_empty())
        && scanned.last_line < most + repeats
        && ends_with(scanned, hit)
}
