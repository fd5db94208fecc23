//! Snapshots that are kept beside the runs, so that a run can be repeated once the store is cleaned.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::packs::{self, pack_file};
use super::scan::describe;
use super::{LeftOut, Repository, Snapshot, SourceEntry, SourceListing, key_of};
use crate::diagnostic::{OkOrLog, Result};
use crate::host::files::{self, Versioned};
use crate::host::{Digest, Readers, stand_in};

/// A larger file that git ignores is most likely a result, and each of its versions would stay.
pub const LARGEST_KEPT: u64 = 64 << 20;
/// The listing of the single files that were kept last.
pub const LATEST_FILES: &str = "files.json";
/// In a stand-in, the file that holds a `FirstScan` for each of its source folders.
const FIRST_SCANS: &str = ".scans.json";

/// What the scan of a source folder decided, and a scan of its stand-in could not find out again.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct FirstScan {
    pub left_out: BTreeMap<String, LeftOut>,
    pub extras: BTreeSet<String>,
    pub repository: Option<Repository>,
}

/// Each source folder of a stand-in, by its original path.
#[derive(Default, Serialize, Deserialize)]
pub struct FirstScans {
    pub folders: BTreeMap<String, FirstScan>,
}

impl FirstScans {
    pub fn write(&self, top: &Path) -> Result<()> {
        files::write_compact_json(&top.join(FIRST_SCANS), self)
    }

    /// Returns `None` for a `root` outside a stand-in, and for one that was no source.
    pub fn of(root: &Path) -> Option<FirstScan> {
        let mut all: Self = files::read_json(&stand_in::around(root)?.join(FIRST_SCANS)).ok()?;
        all.folders.remove(&key_of(&stand_in::original(root)))
    }
}

impl Snapshot {
    /// Gives `folder` the listing and its packs, which are links where the file system allows.
    /// Returns the names of those files, the listing's first.
    pub fn keep_in(&self, folder: &Path) -> Result<Vec<String>> {
        let mut listing = self.listing.clone();
        let is_extra = |name: &str| {
            Path::new(name).ancestors().any(|top| self.listing.extras.contains(&key_of(top)))
        };
        for (name, entry) in &mut listing.entries {
            if let SourceEntry::File(file) = entry
                && file.size > LARGEST_KEPT
                && is_extra(name)
            {
                file.contents.pack.clear();
            }
        }
        let names = write(&listing, folder)?;
        for name in names.iter().skip(1).filter(|name| !folder.join(name).exists()) {
            let partial = files::temporary_beside(&folder.join(name));
            let copied = files::link_or_copy(&self.folder.join(name), &partial)
                .and_then(|()| Ok(fs_err::rename(&partial, folder.join(name))?));
            files::remove(&partial).ok_or_log();
            copied?;
        }
        Ok(names)
    }
}

/// As `Snapshot::keep_in`, for single files. They are listed by the paths that they stand for.
pub fn keep_files(paths: &BTreeSet<PathBuf>, folder: &Path) -> Result<Vec<String>> {
    let mut listing = SourceListing::default();
    for path in paths {
        let Some(file) = path.metadata().ok().filter(|it| it.is_file()) else { continue };
        if file.len() <= LARGEST_KEPT {
            let described = describe(&file, Readers::All);
            listing.entries.insert(key_of(path), SourceEntry::File(described));
        }
    }
    if listing.entries.is_empty() {
        return Ok(Vec::new());
    }
    let index = folder.join(LATEST_FILES);
    let earlier: SourceListing = files::read_json(&index).unwrap_or_default();
    packs::fill(&mut listing, &earlier, Path::new("/"), folder, true)?;
    if listing != earlier {
        files::write_compact_json(&index, &listing)?;
    }
    write(&listing, folder)
}

fn write(listing: &SourceListing, folder: &Path) -> Result<Vec<String>> {
    let bytes = Versioned::compact_json(listing)?;
    let name = format!("{}.json", &Digest::of_bytes(&bytes)[..32]);
    if !folder.join(&name).exists() {
        files::write_atomic(&folder.join(&name), bytes)?;
    }
    let held = listing.entries.values().filter_map(SourceEntry::file).filter(|it| it.size > 0);
    let packs = BTreeSet::from_iter(held.map(|file| file.contents.pack.as_str()));
    let packs = packs.into_iter().filter(|pack| !pack.is_empty());
    Ok([name].into_iter().chain(packs.map(|it| key_of(&pack_file(Path::new(""), it)))).collect())
}
