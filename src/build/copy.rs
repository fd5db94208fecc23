//! The copy of a snapshot in a tree, from which an edited source is built.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::incremental::{Changes, Recording, Trace};
use super::step::BuildStep;
use super::tree::{NOTES, Tree, copy_name};
use crate::diagnostic::Result;
use crate::host::{Digest, Environment, files, look};
use crate::recipe::System;
use crate::snapshot::{Repository, Snapshot, SourceEntry, Unpacker, key_of, path_of};

/// The version of each entry of a copy, by its path from the tree's folder.
pub type Versions = BTreeMap<String, String>;

/// What a tree's copy holds, and what the builds there have done with it.
#[derive(serde::Serialize, serde::Deserialize)]
pub struct TreeNotes {
    pub versions: Versions,
    /// Absent where the build could not be traced.
    pub trace: Option<Trace>,
    /// A digest of the names of the copied files that the build removes.
    pub removed: String,
}

/// Makes and updates the copy of `snapshot` in `tree`.
pub struct TreeCopy<'a> {
    pub tree: &'a Tree,
    pub system: System,
    pub snapshot: &'a Snapshot,
    pub environment: &'a Environment,
}

impl<'a> TreeCopy<'a> {
    pub fn of(step: &'a BuildStep, snapshot: &'a Snapshot, environment: &'a Environment) -> Self {
        Self { tree: &step.tree, system: step.system, snapshot, environment }
    }

    fn repository(&self) -> Option<&Repository> {
        self.snapshot.listing.repository.as_ref().filter(|_| self.system != System::None)
    }

    fn add_repository(&self) -> Result<()> {
        let top = self.tree.copy(self.system);
        let absent = self.repository().filter(|_| !top.join(Repository::FOLDER).exists());
        absent.map_or(Ok(()), |it| it.recreate_in(&top, &self.snapshot.listing, self.environment))
    }

    /// The name in the snapshot of `path`, which starts from the tree's folder.
    pub fn name_of<'p>(&self, path: &'p str) -> Option<&'p str> {
        path.strip_prefix(copy_name(self.system))?.strip_prefix('/')
    }

    pub fn entry(&self, path: &str) -> Option<&SourceEntry> {
        self.snapshot.listing.entries.get(self.name_of(path)?)
    }

    /// Text that changes whenever the copy would.
    pub fn fingerprint(&self) -> String {
        self.snapshot.listing.fingerprint()
            + &self.repository().map(Repository::version).unwrap_or_default()
    }

    pub fn versions(&self) -> Versions {
        let entries =
            self.snapshot.listing.entries.iter().map(|(name, it)| (name.as_str(), it.version()));
        let of_repository = self.repository().into_iter().flat_map(|it| {
            [(Repository::FOLDER, it.version()), (Repository::STATE, it.is_dirty.to_string())]
        });
        let all = entries.chain(of_repository);
        all.map(|(name, version)| (format!("{}/{name}", copy_name(self.system)), version)).collect()
    }

    /// Clears the tree, and copies the whole snapshot into it.
    pub fn make(&self) -> Result<()> {
        self.tree.clear()?;
        let top = self.tree.copy(self.system);
        [&top, &self.tree.work()].into_iter().try_for_each(fs_err::create_dir_all)?;
        let mut unpacker = self.snapshot.unpacker();
        for name in self.snapshot.listing.entries.keys() {
            self.put(&mut unpacker, name, None)?;
        }
        self.add_repository()
    }

    /// Applies `changes`, and puts each path of `reset` as it is in a fresh copy.
    pub fn update<'p>(
        &self,
        changes: &Changes,
        reset: impl Iterator<Item = &'p str>,
    ) -> Result<()> {
        changes.left_by_jobs.iter().try_for_each(|file| files::remove(file))?;
        let mut unpacker = self.snapshot.unpacker();
        let mut renew = |path: &str, time| {
            files::remove(&self.tree.folder.join(path_of(path)))?;
            self.name_of(path).map_or(Ok(()), |name| self.put(&mut unpacker, name, time))
        };
        reset.into_iter().try_for_each(|path| renew(path, None))?;
        // Changed files get the present time, by which the build tool sees that they are new.
        let mut changed = changes.removed.iter().chain(&changes.added).chain(&changes.edited);
        changed.try_for_each(|path| renew(path, Some(SystemTime::now())))?;
        self.add_repository()
    }

    /// Adds to `changes` what jobs have done in the tree since the build that `trace` describes.
    /// `versions` are what the copy held then.
    pub fn find_changes_by_jobs(&self, versions: &Versions, trace: &Trace, changes: &mut Changes) {
        let changed = |path: &Path| path.symlink_metadata().ok().map(|it| look::changed(&it));
        let built_at = changed(&self.tree.folder.join(NOTES));
        let built: HashSet<&str> = trace.written_paths().collect();
        for path in self.tree.files() {
            let file = self.tree.folder.join(path_of(&path));
            match (versions.contains_key(&path), built.contains(path.as_str())) {
                _ if changed(&file) <= built_at => {}
                (true, _) => changes.edited.push(path),
                (false, true) => changes.replaced.push(path),
                (false, false) if trace.is_bookkeeping(&path) => {}
                (false, false) => changes.left_by_jobs.push(file),
            }
        }
    }

    /// A file of the original that `recording` read by its absolute path, and that is no longer as
    /// the snapshot has it.
    pub fn edited_original(&self, recording: &Recording) -> Option<PathBuf> {
        let has_changed = |real: &PathBuf| {
            let name = real.strip_prefix(&self.snapshot.root).ok().map(key_of);
            name.and_then(|name| self.snapshot.listing.file(&name)).is_some_and(|file| {
                !Digest::of_file(real).is_ok_and(|now| now.starts_with(&file.contents.digest))
            })
        };
        let read = recording.outside.iter().filter(|(_, seen)| seen.is_read).map(|(path, _)| path);
        let own = read.filter(|path| !look::is_of_the_system(path));
        own.filter_map(|path| path.canonicalize().ok()).find(has_changed)
    }

    /// Without a `time`, files keep their order in time, which autotools relies on.
    fn put(&self, unpacker: &mut Unpacker, name: &str, time: Option<SystemTime>) -> Result<()> {
        let Some(entry) = self.snapshot.listing.entries.get(name) else { return Ok(()) };
        // A file that was compiled by hand gets an old time, so that make builds it again if it can.
        let is_product =
            entry.file().is_some_and(|it| it.contents.is_compiled || name.ends_with(".mod"));
        let old = is_product.then(|| SystemTime::UNIX_EPOCH + Duration::from_secs(86_400));
        unpacker.unpack(entry, &self.tree.copy(self.system).join(path_of(name)), old.or(time))
    }
}

pub fn changes(before: &Versions, now: &Versions) -> Changes {
    let is_file = |version: &str| !version.starts_with(['/', '>']);
    let mut changes = Changes::default();
    changes.removed.extend(before.keys().filter(|path| !now.contains_key(*path)).cloned());
    for (path, version) in now {
        match before.get(path) {
            Some(old) if old == version => {}
            Some(old) if is_file(old) && is_file(version) => {
                let is_altered = old.split_once(' ').zip(version.split_once(' '));
                let is_altered = is_altered.is_some_and(|(old, new)| old.0 != new.0);
                changes.altered.extend(is_altered.then(|| path.clone()));
                changes.edited.push(path.clone());
            }
            Some(_) => changes.replaced.push(path.clone()),
            None => changes.added.push(path.clone()),
        }
    }
    changes
}
