//! Why a job waits, in plain words.

use std::sync::LazyLock;

use serde::Deserialize;

#[derive(Deserialize)]
struct Table {
    reasons: Vec<(String, String)>,
}

static TABLE: LazyLock<Table> = LazyLock::new(|| {
    toml::from_str(include_str!("../../data/queue-reasons.toml")).expect("a test reads this table")
});

/// The plain words for squeue's `reason`, followed by the reason itself for looking up.
pub fn in_plain_words(reason: &str) -> String {
    let fits = |pattern: &str| match pattern.split_once('*') {
        Some((start, part)) => reason.strip_prefix(start).is_some_and(|rest| rest.contains(part)),
        None => reason == pattern,
    };
    match TABLE.reasons.iter().find(|(pattern, _)| fits(pattern)) {
        Some((_, words)) if reason == "None" => words.clone(),
        Some((_, words)) => format!("{words} ({reason})"),
        None => format!("Slurm gives the reason {reason}"),
    }
}

impl super::QueuedJob {
    /// Whether it would start if enough nodes were free.
    pub fn waits_for_nodes(&self) -> bool {
        ["Resources", "Priority", "Nodes required for job are"]
            .iter()
            .any(|it| self.reason.starts_with(it))
    }

    /// If it waits for a limit on what running jobs hold together, whether only the user's own count.
    pub fn is_limit_per_user(&self) -> Option<bool> {
        let has = |part: &str| self.reason.contains(part);
        let is_own = has("PerUser") || has("AssocMaxJobs");
        (is_own || has("PerAccount") || (has("Grp") && !has("Minutes") && !has("Wall")))
            .then_some(is_own)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn families_of_reasons_share_their_words() {
        assert!(in_plain_words("QOSGrpBillingMinutes").contains("budget"));
        assert!(in_plain_words("AssocMaxWallDurationPerJobLimit").contains("never"));
        assert!(
            in_plain_words("ReqNodeNotAvail, Reserved for maintenance").contains("maintenance")
        );
        assert!(in_plain_words("Novel").contains("Novel"));
    }
}
