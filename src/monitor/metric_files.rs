//! Tells what an attempt wrote in the files of its metrics from what they held before.

use std::collections::{HashMap, HashSet};
use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::folder::{FileList, FileVersion, is_older};
use super::old_file::{Budget, OldFile, TouchWatcher};
use crate::diagnostic::{OkOrLog, Result};
use crate::record::{FilePart, FileParts, Note, Run, WatchKind, fingerprint};

/// The search for the original of a file stops after so many entries of the source and the data.
const MOST_ORIGINALS: usize = 50_000;

/// The files that the metrics of a run read, and what they held before its command started.
pub struct MetricFiles<'a> {
    run: &'a Run,
    /// The old files by device and inode, so that a file which is renamed stays old.
    old: HashMap<(u64, u64), OldFile>,
    /// All that the folder held once the inputs were in place, and the file system's time then.
    inputs: FileList,
    inputs_time: Option<SystemTime>,
    old_versions: HashSet<FileVersion>,
    touches: TouchWatcher,
    budget: Budget,
}

fn identity(file: &Metadata) -> (u64, u64) {
    (file.dev(), file.ino())
}

impl<'a> MetricFiles<'a> {
    pub fn new(run: &'a Run) -> Self {
        let (old, inputs, inputs_time, old_versions, budget) = Default::default();
        Self { run, old, inputs, inputs_time, old_versions, budget, touches: TouchWatcher::new() }
    }

    /// Opens the metrics' files that exist. Each comes with its path from the run's folder.
    fn open_all(&self) -> impl Iterator<Item = (PathBuf, File, Metadata)> + use<'a> {
        let run = self.run;
        let patterns = run.record.expectations.values().filter_map(|metric| metric.file.as_deref());
        let names: indexmap::IndexSet<PathBuf> =
            patterns.flat_map(|it| run.files_named(it)).collect();
        names.into_iter().filter(|name| run.work_folder().join(name).is_file()).filter_map(|name| {
            let file = fs_err::File::open(run.work_folder().join(&name)).ok_or_log()?.into_file();
            let metadata = file.metadata().ok()?;
            Some((name, file, metadata))
        })
    }

    pub fn note_inputs(&mut self, listing: &FileList) -> Result<()> {
        self.inputs = listing.clone();
        self.old_versions = self.inputs.versions();
        self.inputs_time = self.run.dir.join(crate::job::names::EVENTS).metadata()?.modified().ok();
        self.note_old(|_| true)
    }

    /// Notes as old the files that the recipe's `before` unpacked, linked or copied. What it computed is
    /// new.
    pub fn note_before(&mut self, listing: &FileList) -> Result<()> {
        let renewed = self.open_all().filter(|(_, file, now)| self.old_bytes(file, now) == 0);
        let renewed: Vec<_> = renewed.map(|(_, _, now)| identity(&now)).collect();
        self.old.retain(|identity, _| !renewed.contains(identity));
        let inputs_time = self.inputs_time;
        let is_unpacked = |file: &Metadata| inputs_time.is_some_and(|time| is_older(file, time));
        let originals = std::cell::LazyCell::new(|| self.originals());
        let is_copied = |(_, file, now): &(PathBuf, File, Metadata)| {
            let is_copy_of = |path: &&PathBuf| {
                let other = File::open(path).and_then(|other| fingerprint(&other, now.len()));
                path.metadata().is_ok_and(|other| identity(&other) != identity(now))
                    && other.is_ok_and(|other| fingerprint(file, now.len()).ok() == Some(other))
            };
            is_unpacked(now)
                || originals.get(&now.len()).into_iter().flatten().any(|it| is_copy_of(&it))
        };
        let copied: HashSet<PathBuf> = self.open_all().filter(is_copied).map(|it| it.0).collect();
        drop(originals);
        let unpacked = listing.0.iter().map(|(_, file)| file).filter(|file| is_unpacked(file));
        self.old_versions.extend(unpacked.map(FileVersion::of));
        self.note_old(|name| copied.contains(name))
    }

    /// The files from which `before` may have copied, by their lengths.
    fn originals(&self) -> HashMap<u64, Vec<PathBuf>> {
        let record = &self.run.record;
        let is_copyable =
            |kind| matches!(kind, WatchKind::Data | WatchKind::Awaited | WatchKind::Frozen);
        let watched = record.watched.iter().filter(|it| is_copyable(it.kind)).map(|it| &it.path);
        let tops = watched.chain(&record.dependencies).flat_map(walkdir::WalkDir::new);
        let elsewhere = tops.take(MOST_ORIGINALS).flatten().filter_map(|entry| {
            let file = entry.metadata().ok().filter(|it| it.is_file())?;
            Some((entry.into_path(), file.len()))
        });
        let here = self.inputs.0.iter().map(|(name, file)| (self.run.dir.join(name), file.len()));
        let mut by_length: HashMap<u64, Vec<PathBuf>> = HashMap::new();
        here.chain(elsewhere)
            .for_each(|(path, length)| by_length.entry(length).or_default().push(path));
        by_length
    }

    fn note_old(&mut self, is_old: impl Fn(&Path) -> bool) -> Result<()> {
        for (name, file, metadata) in self.open_all() {
            if is_old(&name) && !self.old.contains_key(&identity(&metadata)) {
                let key = identity(&metadata);
                let old = OldFile::new(&file, metadata, &mut self.budget, &self.touches)?;
                self.old.insert(key, old);
            }
        }
        self.note(false)
    }

    fn old_bytes(&self, file: &File, now: &Metadata) -> u64 {
        match self.old.get(&identity(now)) {
            Some(old) => old.bytes_left(file, now, &self.touches),
            None if self.old_versions.contains(&FileVersion::of(now)) => now.len(),
            None => 0,
        }
    }

    /// Appends an event that says which part of each file this attempt wrote, and `at_end` also its
    /// length.
    pub fn note(&self, at_end: bool) -> Result<()> {
        let mut parts = FileParts::default();
        for (name, file, now) in self.open_all() {
            let end = at_end.then(|| fingerprint(&file, now.len())).transpose()?;
            let end = end.map(|fingerprint| (now.len(), fingerprint));
            parts.insert(&name, FilePart { start: self.old_bytes(&file, &now), end });
        }
        let reads_files = self.run.record.expectations.values().any(|metric| metric.file.is_some());
        if reads_files { Note::Files(&parts).append(&self.run.dir) } else { Ok(()) }
    }
}
