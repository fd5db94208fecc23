//! The archive of `report --output FILE.tar.gz`: runs with their logs, and all that repeats them.
//!
//! Its single top folder holds `archive.json`, `report.html`, a folder for each run under `runs`, and
//! under `files` the source and the inputs of each call, by their old paths.

mod needs;
mod packing;
mod reading;
mod withholding;

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::rerun::Originals;
pub use packing::{LeftOut, Packing};
pub use reading::Archive;
pub use withholding::without_secrets_of;

const CONTENTS: &str = "archive.json";
const PAGE: &str = "report.html";
const RUNS: &str = "runs";
const FILES: &str = "files";
const KIND: &str = "runs of sortie";
/// `data` with more entries than these is not measured.
const MOST_MEASURED: usize = 100_000;

/// The contents of `archive.json`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Contents {
    kind: String,
    sortie_version: String,
    runs: Vec<PackedRun>,
    calls: Vec<Originals>,
    /// The SHA-256 of every other file in the archive, by its path from the top folder.
    digests: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
struct PackedRun {
    /// The name of its folder under `runs`.
    folder: String,
    /// The index of its call, unless nothing was kept of that.
    call: Option<usize>,
}

/// Whether the name of `path` is that of an archive.
pub fn has_ending(path: &Path) -> bool {
    let name = path.as_os_str().to_string_lossy().to_lowercase();
    name.ends_with(".tar.gz") || name.ends_with(".tgz")
}

/// The size of a file, or of all in a folder. Returns `None` if that is absent, or too wide to look at.
pub(super) fn size_within_reach(path: &Path) -> Option<u64> {
    let mut entries = walkdir::WalkDir::new(path).follow_links(true).into_iter();
    let sizes = entries.by_ref().take(MOST_MEASURED).map(|entry| {
        let file = entry.ok()?.metadata().ok()?;
        Some(if file.is_file() { file.len() } else { 0 })
    });
    sizes.sum::<Option<u64>>().filter(|size| *size > 0 && entries.next().is_none())
}
