//! A source folder that a person edits: what is in it, and keeping a copy of it up to date.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use walkdir::{DirEntry, WalkDir};

use super::freeze::is_compiled;
use crate::diagnostic::{Error, Result};
use crate::host::{Digest, files};

const MOST_FILES: usize = 500_000;
/// A larger file that is not code is linked rather than copied.
const LARGEST_COPY: u64 = 64 << 20;
const IGNORED: [&str; 7] =
    [".git", ".hg", ".svn", ".sortie", "__pycache__", "sortie.toml", "sortie.lock"];
/// A folder that holds one of these was made by a tool.
const MADE_BY_TOOLS: [&str; 3] = ["CMakeCache.txt", "CACHEDIR.TAG", "pyvenv.cfg"];

/// Each entry by its path from the top.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Listing {
    entries: BTreeMap<String, Entry>,
}

/// The size, and the time of the last change in nanoseconds; both 0 for a folder.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Entry(u64, i64);

impl super::Builder<'_> {
    /// Text that changes when a file in `folder` does, sortie's own aside.
    pub fn fingerprint(&self, folder: &Path) -> Result<String> {
        Ok(Listing::of(folder, &self.own_folders)?.fingerprint())
    }
}

impl Listing {
    /// `elsewhere` are sortie's own folders, which may lie inside `root`.
    pub fn of(root: &Path, elsewhere: &[PathBuf]) -> Result<Self> {
        let is_source = |entry: &DirEntry| {
            let is_made = || MADE_BY_TOOLS.iter().any(|sign| entry.path().join(sign).exists());
            let is_foreign = entry.file_type().is_dir()
                && (elsewhere.iter().any(|own| own == entry.path()) || is_made());
            !is_foreign && !IGNORED.iter().any(|name| entry.file_name() == *name)
        };
        let mut entries = BTreeMap::new();
        let mut roots = vec![root.to_owned()];
        let mut linked = Vec::new();
        while let Some(top) = roots.pop() {
            for entry in
                WalkDir::new(&top).min_depth(1).into_iter().filter_entry(is_source).flatten()
            {
                let Ok(metadata) = std::fs::metadata(entry.path()) else { continue };
                if metadata.is_dir() && entry.path_is_symlink() {
                    // Code that is linked in from outside can change too.
                    let target = entry.path().canonicalize()?;
                    if !target.starts_with(root)
                        && !root.starts_with(&target)
                        && !linked.contains(&target)
                    {
                        linked.push(target);
                        roots.push(entry.path().to_owned());
                    }
                }
                let described = match metadata.is_file() {
                    true => Entry(
                        metadata.len(),
                        metadata.ctime() * 1_000_000_000 + metadata.ctime_nsec(),
                    ),
                    false => Entry(0, 0),
                };
                let name = entry.path().strip_prefix(root).ok().and_then(Path::to_str);
                entries.extend(
                    name.filter(|_| metadata.is_file() || metadata.is_dir())
                        .map(|name| (name.to_owned(), described)),
                );
                if entries.len() > MOST_FILES {
                    return Err(Error::new(format!(
                        "{} holds more than {MOST_FILES} files",
                        root.display()
                    ))
                    .hint("move data out of the source, or name a smaller folder with `path`"));
                }
            }
        }
        Ok(Self { entries })
    }

    pub fn fingerprint(&self) -> String {
        let mut digest = Digest::default();
        for (name, Entry(size, changed)) in &self.entries {
            digest.add(name).add(size.to_le_bytes()).add(changed.to_le_bytes());
        }
        digest.short()
    }

    pub fn has(&self, path: &Path) -> bool {
        path.to_str().is_some_and(|name| self.entries.contains_key(name))
    }

    /// What was in `earlier`, and has since been changed or removed.
    pub fn changed_since<'a>(&'a self, earlier: &'a Self) -> impl Iterator<Item = &'a str> {
        let changed =
            earlier.entries.iter().filter(|(name, entry)| self.entries.get(*name) != Some(entry));
        changed.map(|(name, _)| name.as_str())
    }

    /// Makes `copy`, which holds the files of `earlier`, hold those of `root`. What was built there stays.
    pub fn copy(&self, root: &Path, copy: &Path, earlier: &Self) -> Result<()> {
        let stale: Vec<&str> = self.changed_since(earlier).collect();
        stale.iter().try_for_each(|name| files::remove(&copy.join(name)))?;
        fs_err::create_dir_all(copy)?;
        let is_update = !earlier.entries.is_empty();
        for name in self.entries.keys() {
            let (from, to) = (root.join(name), copy.join(name));
            if earlier.entries.contains_key(name) && to.symlink_metadata().is_ok() {
                continue;
            }
            let metadata = fs_err::metadata(&from)?;
            let inner_link = std::fs::read_link(&from).ok().filter(|link| {
                link.is_relative()
                    && from.canonicalize().is_ok_and(|target| target.starts_with(root))
            });
            if metadata.is_dir() && inner_link.is_none() {
                fs_err::create_dir_all(&to)?;
                continue;
            }
            files::remove(&to)?;
            let is_product = metadata.is_file() && is_compiled(&from);
            match inner_link {
                Some(link) => fs_err::os::unix::fs::symlink(link, &to)?,
                None if metadata.len() > LARGEST_COPY && !is_product => {
                    fs_err::os::unix::fs::symlink(&from, &to)?
                }
                None => {
                    fs_err::copy(&from, &to)?;
                    // What was compiled by hand, perhaps elsewhere, looks old, so make builds it again if it
                    // can. In a first copy the rest keep their order in time, which autotools relies on.
                    let time = match (is_product, is_update) {
                        (true, _) => SystemTime::UNIX_EPOCH + Duration::from_secs(86_400),
                        (false, false) => metadata.modified()?.min(SystemTime::now()),
                        (false, true) => SystemTime::now(),
                    };
                    std::fs::File::open(&to)?.set_modified(time)?;
                }
            }
        }
        Ok(())
    }
}
