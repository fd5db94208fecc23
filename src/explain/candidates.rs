//! The causes that one line may have, the best supported first.

use super::Confidence;
use super::catalogue::{CATALOGUE, KnownFailure, LineRole};
use super::condition::{Condition, Facts};
use super::scan::Hit;

/// One cause of a line, and what speaks for it beyond the line's words.
pub struct Candidate {
    pub entry: &'static KnownFailure,
    pub confidence: Confidence,
    pub evidence: Vec<String>,
    pub is_supported: bool,
}

/// The order of a line's candidates.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Support {
    /// Evidence speaks for it as the cause of this very message.
    Particular,
    /// It is the only cause that the message is known to have.
    Known,
    /// The kind of error and further parts of the message speak for it.
    Parts,
    /// It is among the known causes of the message.
    Listed,
    /// Only the kind of error speaks for it.
    Kind,
}

/// The candidates for `hit`, of which `facts` hold. There are none for a line that nothing explains.
pub fn of(hit: &Hit, facts: &Facts) -> Vec<Candidate> {
    let mut found: Vec<(Support, usize, &'static KnownFailure, Vec<&str>)> = Vec::new();
    for entry in &CATALOGUE.entries {
        for condition in entry.when.iter().filter(|it| applies(it, hit)) {
            let Some(evidence) = condition.evidence(facts) else { continue };
            let support = match (condition.needs("line:"), condition.weight()) {
                (true, _) => Support::Particular,
                (false, 1) => Support::Kind,
                (false, _) => Support::Parts,
            };
            found.push((support, condition.weight(), entry, evidence));
        }
    }
    let is_out = |entry: &KnownFailure| entry.unless.iter().any(|it| it.evidence(facts).is_some());
    found.retain(|(_, _, entry, _)| !is_out(entry));
    found.sort_by_key(|(support, weight, ..)| (*support, usize::MAX - weight));
    let is_known = hit.entry.symptom.is_none() && hit.entry.role <= LineRole::Ending;
    if found.first().is_some_and(|first| first.0 < Support::Kind) {
        found.retain(|(support, ..)| *support < Support::Kind);
    }
    // Beside a known cause, the parts matter only where they say more than its own words.
    found.retain(|(support, _, entry, evidence)| {
        let adds = !evidence.is_empty() && entry.confidence != Confidence::Possible;
        !is_known || *support == Support::Particular || adds
    });
    // A line that is known only by its parts has the candidates of the entry that those point to.
    let is_unknown = hit.entry.cause.is_empty();
    let head = found.first().filter(|_| is_unknown).map_or(hit.entry, |first| first.2);
    let others = head.others.iter().filter_map(|name| CATALOGUE.entry(name));
    for entry in [hit.entry].into_iter().filter(|_| !is_unknown).chain(others) {
        let rule = entry.rule.as_ref().and_then(|rule| facts.clause(&format!("rule:{rule}")));
        let support = match rule {
            _ if is_out(entry) => continue,
            Some(_) => Support::Particular,
            None if is_unknown => Support::Kind,
            None if is_known && std::ptr::eq(entry, hit.entry) => Support::Known,
            None => Support::Listed,
        };
        found.push((support, 0, entry, rule.into_iter().collect()));
    }
    found.sort_by_key(|(support, ..)| *support);
    let is_alone = found.iter().all(|it| std::ptr::eq(it.2, found[0].2));
    let mut candidates: Vec<Candidate> = Vec::new();
    for (support, _, entry, evidence) in found {
        if candidates.iter().any(|earlier| std::ptr::eq(earlier.entry, entry)) {
            continue;
        }
        let is_supported = [Support::Particular, Support::Parts].contains(&support);
        let is_proved = std::ptr::eq(entry, hit.entry) && entry.symptom.is_none();
        let leads = candidates.is_empty() && (support < Support::Listed || is_alone);
        let confidence = match entry.confidence {
            Confidence::Certain if is_proved => Confidence::Certain,
            declared if leads => declared.min(Confidence::Likely),
            _ => Confidence::Possible,
        };
        let evidence = evidence.into_iter().map(String::from).collect();
        candidates.push(Candidate { entry, confidence, evidence, is_supported });
    }
    candidates
}

/// The parts of a line that only follows a failure say nothing of that failure.
fn applies(condition: &Condition, hit: &Hit) -> bool {
    condition.needs("line:") || ![LineRole::Consequence, LineRole::Ending].contains(&hit.entry.role)
}
