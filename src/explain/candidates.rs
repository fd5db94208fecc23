//! The causes that one line may have, the best supported first.

use super::catalogue::{CATALOGUE, KnownFailure, LineRole};
use super::condition::{Condition, Facts};
use super::scan::Hit;
use super::{Confidence, parts};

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
    /// It is a usual cause of any error of the component that raised this one.
    Origin,
}

/// A candidate with its support, and the clauses of the facts that give it.
type Supported<'a> = (Support, &'static KnownFailure, Vec<&'a str>);

/// The entries with a `when` that holds for `hit`, the best supported first.
fn inferred<'a>(hit: &Hit, facts: &'a Facts) -> Vec<Supported<'a>> {
    let mut found = Vec::new();
    for entry in CATALOGUE.entries.iter().filter(|entry| !is_ruled_out(entry, facts)) {
        for condition in entry.when.iter().filter(|it| applies(it, hit)) {
            let Some(evidence) = condition.evidence(facts) else { continue };
            let support = match condition.weight() {
                _ if condition.needs("line:") => Support::Particular,
                _ if condition.needs(parts::ANY_ERROR) => Support::Origin,
                1 => Support::Kind,
                _ => Support::Parts,
            };
            // Beside a known cause, the parts matter only where they say more than its own words.
            let says_more = !evidence.is_empty() && entry.confidence != Confidence::Possible;
            let is_wanted = match support {
                Support::Parts => hit.entry.role > LineRole::Ending || says_more,
                _ => support == Support::Particular || hit.entry.cause.is_empty(),
            };
            found.extend(is_wanted.then_some((condition.weight(), (support, entry, evidence))));
        }
    }
    found.sort_by_key(|(weight, (support, ..))| (*support, usize::MAX - weight));
    found.into_iter().map(|(_, supported)| supported).collect()
}

fn is_ruled_out(entry: &KnownFailure, facts: &Facts) -> bool {
    entry.unless.iter().any(|condition| condition.evidence(facts).is_some())
}

/// The candidates for `hit`, of which `facts` hold. There are none for a line that nothing explains.
pub fn of(hit: &Hit, facts: &Facts) -> Vec<Candidate> {
    let mut found = inferred(hit, facts);
    let is_known = hit.entry.symptom.is_none() && hit.entry.role <= LineRole::Ending;
    // A line that is known only by its parts has the candidates of the entry that those point to.
    let is_unknown = hit.entry.cause.is_empty();
    let head = found.first().filter(|_| is_unknown).map_or(hit.entry, |first| first.1);
    let others = head.others.iter().filter_map(|name| CATALOGUE.entry(name));
    for entry in [hit.entry].into_iter().filter(|_| !is_unknown).chain(others) {
        let rule = entry.rule.as_ref().and_then(|rule| facts.clause(&format!("rule:{rule}")));
        let support = match rule {
            _ if is_ruled_out(entry, facts) => continue,
            Some(_) => Support::Particular,
            None if is_unknown && found[0].0 < Support::Kind => Support::Listed,
            None if is_unknown => Support::Origin,
            None if is_known && std::ptr::eq(entry, hit.entry) => Support::Known,
            None => Support::Listed,
        };
        found.push((support, entry, rule.into_iter().collect()));
    }
    found.sort_by_key(|(support, ..)| *support);
    let is_alone = found.iter().all(|it| std::ptr::eq(it.1, found[0].1) && it.0 != Support::Origin);
    let mut candidates: Vec<Candidate> = Vec::new();
    for (support, entry, evidence) in found {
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
    // What the line proves goes before a mere possibility.
    candidates.sort_by_key(|it| it.confidence == Confidence::Possible);
    candidates
}

/// The parts of a line that only follows a failure say nothing of that failure.
fn applies(condition: &Condition, hit: &Hit) -> bool {
    condition.needs("line:") || ![LineRole::Consequence, LineRole::Ending].contains(&hit.entry.role)
}
