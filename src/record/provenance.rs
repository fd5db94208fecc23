//! Which code a run ran: the commit, and the changes that were not committed.

use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::host::{Command, Digest, Environment};

/// A larger difference is data rather than code; its files are still named.
const LARGEST_DIFF: usize = 1 << 20;
const MOST_NAMES: usize = 100;
/// In place of the names, so that the checkout does not pass for a clean one.
const UNKNOWN: &str = "(unknown, as `git diff` failed)";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Provenance {
    /// `None` outside a git repository.
    pub commit: Option<String>,
    /// Tracked files that differ from the commit.
    pub changed: Vec<String>,
    /// Tells one set of uncommitted changes from another.
    pub diff_digest: Option<String>,
}

impl Provenance {
    /// Also returns the uncommitted changes as a patch, when there are some.
    pub fn of(root: &Path, environment: &Environment) -> (Self, Option<String>) {
        let git = |arguments: &[&str]| {
            let command = Command::new("git", environment).dir(root).arg("--no-optional-locks");
            command.args(arguments).read(Duration::from_secs(60)).ok()
        };
        let Some(commit) = git(&["rev-parse", "HEAD"]) else { return (Self::default(), None) };
        let names = git(&["diff", "--name-only", "-z", "HEAD"]).unwrap_or_else(|| UNKNOWN.into());
        let changed: Vec<String> =
            names.split_terminator('\0').take(MOST_NAMES).map(str::to_owned).collect();
        let diff = match changed.is_empty() {
            true => None,
            false => git(&["diff", "--no-ext-diff", "--no-color", "HEAD"]),
        };
        let diff_digest = diff.as_ref().map(|diff| Digest::default().add(diff).short());
        let provenance = Self { commit: Some(commit.trim().to_owned()), changed, diff_digest };
        (provenance, diff.filter(|diff| diff.len() <= LARGEST_DIFF))
    }
}
