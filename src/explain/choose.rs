//! Tells the cause of a failure from what follows it.

use super::{catalogue::LineRole, scan::Hit};

const MOST_CAUSES: usize = 5;
/// A job that prints so many lines after a survivable error has survived it.
const LINES_TO_SURVIVE: usize = 100;

/// The hits to name as causes, the likeliest first. `hits` are in the order of their lines.
pub fn causes(hits: &[Hit]) -> Vec<&Hit> {
    let failures: Vec<&Hit> =
        hits.iter().filter(|hit| hit.entry.role <= LineRole::Symptom).collect();
    let was_survived = |hit: &&Hit| {
        let next = failures.iter().find(|next| next.line > hit.line && !next.entry.survivable);
        hit.entry.survivable
            && next.is_some_and(|next| {
                next.entry.role == LineRole::Ending || next.line > hit.line + LINES_TO_SURVIVE
            })
    };
    let (survived, mut chosen): (Vec<&Hit>, Vec<&Hit>) =
        failures.iter().copied().partition(was_survived);
    // A symptom is named only when it comes first and no cause is known.
    let has_cause = chosen.iter().any(|hit| hit.entry.role == LineRole::Cause);
    let first = chosen.first().map(|hit| hit.line).filter(|_| !has_cause);
    chosen.retain(|hit| hit.entry.role != LineRole::Symptom || Some(hit.line) == first);
    chosen.extend(survived);
    if chosen.is_empty() {
        chosen.extend(hits.iter().filter(|hit| hit.entry.role == LineRole::Doubt));
    }
    chosen.truncate(MOST_CAUSES);
    chosen
}

/// The first line that reports an error, known or not; failing that, the first sign of one.
pub fn first_error(hits: &[Hit]) -> Option<&Hit> {
    let known = causes(hits).into_iter().next().filter(|hit| hit.entry.role != LineRole::Doubt);
    let first = |role| hits.iter().find(|hit| hit.entry.role == role);
    let reports = known.into_iter().chain(first(LineRole::Suspect));
    reports.min_by_key(|hit| hit.line).or(first(LineRole::Consequence))
}
