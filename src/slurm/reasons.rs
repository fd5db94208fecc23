//! Why a job waits, in plain words.

use std::sync::LazyLock;

use serde::Deserialize;

#[derive(Deserialize)]
struct Table {
    reasons: Vec<KnownReason>,
    columns: Vec<(String, String)>,
}

/// One entry of `data/queue-reasons.toml`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct KnownReason {
    reason: String,
    words: String,
    pub help: String,
    pub about: Option<Subject>,
}

/// What is looked up to say more about a reason.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Subject {
    /// How many jobs are ahead in its partition.
    Queue,
    Maintenance,
    /// Its earliest start.
    Begin,
    /// The jobs that it depends on, and their states.
    Dependency,
    /// How many tasks may run at once.
    Array,
    Reservation,
    Licences,
    Features,
    PartitionTime,
    PartitionSize,
    /// The value of the limit, in its QOS or its association.
    Limit,
    /// As `Limit`, and the user's running jobs that count against it.
    SharedLimit,
}

static TABLE: LazyLock<Table> = LazyLock::new(|| {
    toml::from_str(include_str!("../../data/queue-reasons.toml")).expect("a test reads this table")
});

fn fits(pattern: &str, reason: &str) -> bool {
    match pattern.split_once('*') {
        Some((start, part)) => reason.strip_prefix(start).is_some_and(|rest| rest.contains(part)),
        None => reason == pattern,
    }
}

pub(super) fn known(reason: &str) -> Option<&'static KnownReason> {
    TABLE.reasons.iter().find(|known| fits(&known.reason, reason))
}

/// The column of `sacctmgr` that holds the limit which `reason` names.
pub(super) fn limit_column(reason: &str) -> Option<&'static str> {
    TABLE.columns.iter().find(|(pattern, _)| fits(pattern, reason)).map(|(_, column)| &**column)
}

/// The plain words for squeue's `reason`, followed by the reason itself for looking up.
pub fn in_plain_words(reason: &str) -> String {
    match known(reason) {
        Some(known) if reason == "None" => known.words.clone(),
        Some(known) => format!("{} ({reason})", known.words),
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
        assert!(in_plain_words("AssocGrpCPURunMinutesLimit").contains("at once"));
    }

    #[test]
    fn a_limit_s_reason_gives_its_column() {
        let reasons =
            "AssocGrpCPURunMinutesLimit QOSMaxCpuMinutesPerJobLimit AssocGrpGRES Priority";
        let columns = [Some("GrpTRESRunMins"), Some("MaxTRESMins"), Some("GrpTRES"), None];
        assert_eq!(Vec::from_iter(reasons.split(' ').map(limit_column)), columns);
    }
}
