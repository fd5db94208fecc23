//! The nearest valid word to a mistyped one.

use super::text::quoted_list;

/// The most names that a hint lists.
const MOST_LISTED: usize = 40;

/// The candidate that `word` most likely means, whatever its letter case.
pub fn nearest<S: AsRef<str>>(word: &str, candidates: impl IntoIterator<Item = S>) -> Option<S> {
    let word = word.to_lowercase();
    let length = word.chars().count();
    candidates
        .into_iter()
        .filter_map(|candidate| {
            let lower = candidate.as_ref().to_lowercase();
            let allowed = length.div_ceil(3);
            if lower.chars().count().abs_diff(length) > allowed {
                return None;
            }
            let distance = strsim::osa_distance(&word, &lower);
            (distance <= allowed && distance < length).then_some((distance, candidate))
        })
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, candidate)| candidate)
}

/// A hint that names the nearest valid word or, when none is near, all of them.
pub fn suggestion<S: AsRef<str>>(word: &str, valid: impl IntoIterator<Item = S>) -> Option<String> {
    let valid: Vec<S> = valid.into_iter().collect();
    match nearest(word, &valid) {
        Some(near) => Some(format!("did you mean `{}`?", near.as_ref())),
        None if valid.is_empty() || valid.len() > MOST_LISTED => None,
        None => Some(format!("choose from {}", quoted_list(&valid))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn suggests_only_what_is_near() {
        let keys = ["nodes", "ranks", "ranks_per_node"];
        assert_eq!(nearest("Ranks-per-node", keys), Some("ranks_per_node"));
        assert_eq!(nearest("ndoes", keys), Some("nodes"));
        assert_eq!(nearest("colour", keys), None);
    }
}
