//! The files that some runs of one call were made from, each by the path that it had.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::keeping::{FOLDER, Kept, Surroundings};
use crate::diagnostic::{OkOrLog, Result};
use crate::host::{Digest, Document, Readers, files, look, stand_in};
use crate::job::names;
use crate::record::{Events, InputUsed, ProjectCopy, Record, Run, RunState, WatchKind};
use crate::run::frozen_inputs;
use crate::snapshot::{FirstScan, SourceEntry, SourceListing, key_of, pack_file, path_of};

/// Everything from which a stand-in is made. An archive holds one for each call.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Originals {
    pub surroundings: Surroundings,
    /// The source folders.
    pub scans: BTreeMap<String, FirstScan>,
    pub items: BTreeMap<String, Item>,
    /// In an archive: the size of each piece of `data`, by which a copy of it is recognised.
    pub data_sizes: BTreeMap<String, u64>,
    /// In an archive: the number of personal files that it does without, as no run needed them.
    pub unneeded: usize,
    #[serde(skip)]
    pub personal: BTreeMap<String, Personal>,
    /// The files that a build or sortie itself has read.
    #[serde(skip)]
    pub used: BTreeSet<String>,
}

/// An item of a source that is hidden, that git ignores, or that lies behind a link out of the source.
#[derive(Debug, Clone, Copy)]
pub struct Personal {
    /// The length of the source's path, with which its own begins.
    pub root: usize,
    /// The number of folders between the source and the first part of its path that makes it personal.
    pub depth: usize,
}

/// A folder, a link or a file.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Item {
    Folder,
    Link(String),
    File(KeptFile),
}

/// A file, and where its contents are now.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct KeptFile {
    pub size: u64,
    /// Its SHA-256, or the first half of that.
    pub digest: Option<String>,
    pub mode: u32,
    /// When it was last written, in nanoseconds.
    pub modified: i64,
    /// A run was given it by name, and so is another computation without it.
    pub is_input: bool,
    /// Why its contents are not there.
    pub lack: Option<String>,
    /// In an archive, its path there.
    pub member: Option<String>,
    /// A folder above it was closed to others, although the source as a whole was not.
    #[serde(skip)]
    pub is_hidden: bool,
    #[serde(skip)]
    pub place: Place,
}

/// Where the contents of a file can be read.
#[derive(Debug, Clone, Default)]
pub enum Place {
    #[default]
    Nowhere,
    /// In this file, from this offset on.
    At(PathBuf, u64),
    Text(String),
}

impl KeptFile {
    pub fn open(&self) -> Result<Box<dyn Read + '_>> {
        match &self.place {
            _ if self.size == 0 => Ok(Box::new(std::io::empty())),
            Place::Nowhere => Err(error!("its contents were not kept")),
            Place::Text(text) => Ok(Box::new(text.as_bytes())),
            Place::At(path, offset) => {
                let mut file = files::open(path)?;
                std::io::Seek::seek(&mut file, std::io::SeekFrom::Start(*offset))?;
                Ok(Box::new(file.take(self.size)))
            }
        }
    }

    /// Whether `sum`, a whole SHA-256, is that of its contents.
    pub fn has_digest(&self, sum: &str) -> bool {
        self.digest.as_ref().is_some_and(|own| own.len() >= 32 && sum.starts_with(own))
    }

    /// Takes its contents from `path`, if that is a file with the same ones.
    pub fn find_at(&mut self, path: &Path) -> bool {
        let file = path.metadata().ok().filter(|it| it.is_file() && self.digest.is_some());
        let size = file.map(|it| it.len()).filter(|size| self.size == 0 || self.size == *size);
        let is_same = |_: &u64| Digest::of_file(path).is_ok_and(|sum| self.has_digest(&sum));
        let Some(size) = size.filter(is_same) else { return false };
        (self.size, self.lack, self.place) = (size, None, Place::At(path.to_owned(), 0));
        true
    }
}

pub(super) const PURGED: &str = "its frozen copy is gone";

fn key(path: &Path) -> String {
    key_of(&stand_in::plain(&stand_in::original(path)))
}

/// Whether `dir` still holds the run that `run` was made after, as it passed. After `clean`, a later run
/// can have its name.
pub fn is_still_there(dir: &Path, run: &Run) -> bool {
    Run::open(dir)
        .is_ok_and(|it| it.record.created <= run.record.created && it.state() == RunState::Passed)
}

/// Whether `run` found in `dir`, the folder of an earlier run, what is there now.
pub fn is_as_read(dir: &Path, run: &Run) -> bool {
    let awaited = run.record.watched.iter().filter(|it| it.kind == WatchKind::Awaited);
    let states = awaited.clone().map(|it| look::at(&it.path).unwrap_or_default());
    let at_start = Events::read(&run.dir).attempts.pop().and_then(|it| it.awaited_data);
    let has_other_data = awaited.clone().any(|it| it.path.starts_with(dir))
        && at_start.is_some_and(|then| then != Digest::default().add_all(states).short());
    let time = |dir: &Path| dir.join(names::EVENTS).metadata().ok().map(|it| look::modified(&it));
    let went_on = Run::open(dir).is_ok_and(|it| it.record.outcome.resumes > 0)
        && time(dir).zip(time(&run.dir)).is_some_and(|(earlier, own)| earlier > own);
    !has_other_data && !went_on
}

impl Originals {
    /// `runs` are of one call. Returns `None` if that has kept nothing.
    pub fn of(runs: &[&Run]) -> Result<Option<Self>> {
        let Some(kept) = Kept::of(runs[0])? else { return Ok(None) };
        let folder = runs[0].dir.with_file_name(FOLDER);
        let mut all = Self { surroundings: kept.surroundings.clone(), ..Self::default() };
        for (root, name) in &kept.sources {
            let listing: SourceListing = files::read_json(&folder.join(name))?;
            all.add(root.clone(), Item::Folder);
            all.add_listing(&path_of(root), &listing, &folder);
            // A source inside another comes later, and decides about its own files.
            all.personal.remove(root);
            for name in listing.entries.keys() {
                let path = key(&path_of(root).join(path_of(name)));
                match listing.personal_depth(name).filter(|_| path.starts_with(root)) {
                    Some(depth) => all.personal.insert(path, Personal { root: root.len(), depth }),
                    None => all.personal.remove(&path),
                };
            }
            let SourceListing { left_out, extras, repository, .. } = listing;
            all.scans.insert(root.clone(), FirstScan { left_out, extras, repository });
        }
        for (alias, root) in &kept.aliases {
            let inside = format!("{alias}/");
            all.items.retain(|name, _| !name.starts_with(&inside));
            let up = "../".repeat(alias.matches('/').count().saturating_sub(1));
            all.items.insert(alias.clone(), Item::Link(format!("{up}.{root}")));
        }
        if let Some(name) = &kept.singles {
            let (top, listing) = (Path::new("/"), files::read_json(&folder.join(name))?);
            all.add_listing(top, &listing, &folder);
            let files = listing.entries.iter().filter(|(_, entry)| entry.file().is_some());
            all.used.extend(files.map(|(name, _)| key(&top.join(path_of(name)))));
        }
        all.used.extend(kept.personal_reads.iter().cloned());
        let mut seen = BTreeSet::new();
        for (run, input) in
            runs.iter().flat_map(|run| run.record.inputs.iter().map(move |it| (run, it)))
        {
            if input.digest.is_some() && seen.insert(&input.from) {
                all.add_input(&kept, run, input);
            }
        }
        Ok(Some(all))
    }

    /// An input replaces the same file of a source. What lies behind a link is there already.
    fn add(&mut self, name: String, item: Item) {
        let is_link = |it: &Path| matches!(self.items.get(&key_of(it)), Some(Item::Link(_)));
        let is_input = matches!(&item, Item::File(file) if file.is_input);
        if path_of(&name).ancestors().any(is_link) {
            return;
        }
        match (self.items.get_mut(&name), item) {
            (Some(Item::File(known)), Item::File(new))
                if new.lack.is_some() && known.lack.is_none() =>
            {
                known.is_input |= is_input && new.digest.is_none_or(|it| known.has_digest(&it));
            }
            (Some(Item::File(known)), Item::File(new)) if is_input => {
                let KeptFile { is_hidden, mode, modified, .. } = *known;
                *known = KeptFile { is_hidden, mode, modified, ..new };
            }
            (Some(_), _) => {}
            (None, item) => drop(self.items.insert(name, item)),
        }
    }

    fn add_listing(&mut self, root: &Path, listing: &SourceListing, packs: &Path) {
        let mut lengths = BTreeMap::new();
        for (name, entry) in &listing.entries {
            let item = match entry {
                SourceEntry::Folder => Item::Folder,
                SourceEntry::Link(target) => Item::Link(target.clone()),
                SourceEntry::File(file) => {
                    let (contents, pack) = (&file.contents, pack_file(packs, &file.contents.pack));
                    let length = || pack.metadata().map_or(0, |it| it.len());
                    let lack = match *lengths.entry(&contents.pack).or_insert_with(length) {
                        length if file.size == 0 || length >= contents.offset + file.size => None,
                        _ if contents.pack.is_empty() => Some("it is large, and git ignores it"),
                        _ => Some(PURGED),
                    };
                    Item::File(KeptFile {
                        size: file.size,
                        digest: Some(contents.digest.clone()),
                        mode: file.mode,
                        modified: file.modified,
                        // A source with such holes is not the same code.
                        is_input: lack == Some(PURGED),
                        lack: lack.map(String::from),
                        member: None,
                        is_hidden: file.readers == Readers::Owner
                            && listing.readers != Readers::Owner,
                        place: Place::At(pack, contents.offset),
                    })
                }
            };
            self.add(key(&root.join(path_of(name))), item);
        }
    }

    fn add_input(&mut self, kept: &Kept, run: &Run, input: &InputUsed) {
        let (name, digest) = (key(&input.from), input.digest.clone());
        let blank = KeptFile { is_input: true, mode: 0o644, digest, ..KeptFile::default() };
        let template = kept.templates.get(&name);
        if let Some((text, mode)) =
            template.filter(|it| blank.has_digest(&Digest::of_bytes(it.0.as_bytes())))
        {
            let (size, place) = (text.len() as u64, Place::Text(text.clone()));
            return self.add(name, Item::File(KeptFile { size, mode: *mode, place, ..blank }));
        }
        let frozen = run.dir.with_file_name(frozen_inputs::FOLDER);
        let copies =
            kept.inputs.iter().filter(|it| it.from == name && blank.has_digest(&it.digest));
        let mut copies = copies.map(|it| (frozen.join(path_of(&it.copy)), it.mode));
        match copies.find(|(copy, _)| copy.symlink_metadata().is_ok()) {
            // The input is a device, such as /dev/null.
            Some((copy, _)) if copy.is_symlink() => {}
            Some((copy, mode)) if copy.is_dir() => self.add_folder(&input.from, &copy, mode, true),
            Some((copy, mode)) => {
                let size = copy.metadata().map_or(0, |it| it.len());
                let place = Place::At(copy, 0);
                self.add(name, Item::File(KeptFile { size, mode, place, ..blank }));
            }
            None => {
                let mut file = KeptFile { lack: Some(PURGED.into()), ..blank };
                file.find_at(&run.dir.join(&input.name));
                self.add(name, Item::File(file));
            }
        }
    }

    /// Adds all that `copy` holds as lying in `original`, whose mode is `mode`.
    fn add_folder(&mut self, original: &Path, copy: &Path, mode: u32, is_input: bool) {
        let is_shut = |mode: u32| mode & 0o044 == 0;
        let tells_modes = copy.metadata().is_ok_and(|it| !is_shut(it.mode()));
        let walk = walkdir::WalkDir::new(copy).sort_by_file_name().into_iter();
        for entry in walk
            .filter_entry(|it| {
                is_input || it.depth() != 1 || !names::is_own(it.file_name().as_ref())
            })
            .flatten()
        {
            let path = original.join(entry.path().strip_prefix(copy).unwrap_or(entry.path()));
            let Some(file) = entry.path().symlink_metadata().ok_or_log() else { continue };
            let item = match file.file_type() {
                kind if kind.is_dir() => Item::Folder,
                // Under a private folder every copy is private, so the original has to say more.
                kind if kind.is_file() => Item::File(KeptFile {
                    size: file.len(),
                    mode: match stand_in::original(&path).metadata() {
                        _ if tells_modes || is_shut(mode) => file.mode() & 0o777,
                        own => file.mode() & 0o700 | own.map_or(0o044, |it| it.mode() & 0o077),
                    },
                    modified: look::modified(&file),
                    is_input,
                    place: Place::At(entry.into_path(), 0),
                    ..KeptFile::default()
                }),
                _ => continue,
            };
            self.add(key(&path), item);
        }
    }

    /// Adds the files that `run` took by name from the earlier run in `dir`.
    pub fn add_taken(&mut self, run: &Run, dir: &Path) {
        self.add(key(dir), Item::Folder);
        let taken = run.record.inputs.iter().filter(|it| it.digest.is_none());
        for input in
            taken.filter(|it| stand_in::original(&it.from).starts_with(stand_in::original(dir)))
        {
            let digest = run.record.outcome.awaited_inputs.get(&*input.name.to_string_lossy());
            let there = input.from.metadata().ok().filter(|_| is_still_there(dir, run));
            let mut file = KeptFile {
                digest: digest.cloned(),
                mode: there.as_ref().map_or(0o644, |it| it.mode() & 0o777),
                is_input: true,
                lack: Some("the run that wrote it is gone, or the file has changed".into()),
                ..KeptFile::default()
            };
            match there {
                Some(there) if there.is_dir() => {
                    self.add_folder(&input.from, &input.from, there.mode(), true);
                    continue;
                }
                Some(there) if digest.is_none() => {
                    (file.size, file.lack) = (there.len(), None);
                    file.place = Place::At(input.from.clone(), 0);
                }
                _ => _ = file.find_at(&input.from) || file.find_at(&run.dir.join(&input.name)),
            }
            self.add(key(&input.from), Item::File(file));
        }
    }

    /// Adds the files that a Python job copied from the checkout, since they were too large to be frozen.
    pub fn add_large(&mut self, copy: &ProjectCopy) {
        let root = key(&copy.original).len();
        for large in &copy.large {
            let path = stand_in::original(&copy.original).join(&large.name);
            if self.items.contains_key(&key(&path)) {
                continue;
            }
            // The run may be a rerun, whose stand-in has the file.
            let own = copy.original.join(&large.name).canonicalize().ok();
            match own.filter(|it| large.state.is_some() && look::at(it) == large.state) {
                Some(own) => self.add_folder(&path, &own, 0o644, true),
                None => {
                    let lack = Some("it was too large to be frozen, and has changed since".into());
                    self.add(key(&path), Item::File(KeptFile { lack, ..KeptFile::default() }));
                }
            }
            let depth = large.name.iter().count().saturating_sub(1);
            let above = self.personal.get(&key(&path.with_file_name(""))).copied();
            let top = key(&path);
            let inside =
                self.items.range_mut(top.clone()..).take_while(|it| it.0.starts_with(&top));
            for (name, item) in inside.filter(|it| Path::new(it.0).starts_with(&top)) {
                self.personal.insert(name.clone(), above.unwrap_or(Personal { root, depth }));
                if let Item::File(file) = item {
                    file.is_input = large.is_named && *name == top;
                }
                self.used.extend(large.is_named.then(|| name.clone()));
            }
        }
    }

    /// Adds all that the earlier run in `dir` has written.
    pub fn add_results(&mut self, dir: &Path) {
        self.add_folder(dir, dir, 0o755, false);
        let output = dir.join(names::OUTPUT);
        self.add_folder(&output, &output, 0o644, false);
    }

    /// Whether the job of `record` reaches into the earlier runs of `job` otherwise than by naming an input.
    pub fn uses_folder_of(&self, job: &str, record: &Record) -> bool {
        let placeholder = format!("{{run.{job}}}");
        let document = Document::parse("", &self.surroundings.recipe).unwrap_or_default();
        let overlays = document.tables("on").unwrap_or_default().into_iter().map(|(_, it)| it);
        let tables = overlays.chain([document]).flat_map(|it| {
            [it.table("defaults"), it.table("job").and_then(|jobs| jobs.table(&record.job))]
        });
        let tables = Vec::from_iter(tables.flatten());
        let mut texts = Vec::from_iter(tables.iter().flat_map(Document::strings));
        let arguments = record.call.iter().flat_map(|call| &call.arguments);
        texts.retain(|(key, _)| !["inputs", "from", "stdin"].contains(key));
        let templates = self.files().filter_map(|(_, file)| match &file.place {
            Place::Text(text) => Some(text),
            _ => None,
        });
        let others = arguments.chain(templates).map(String::as_str);
        texts.iter().map(|(_, text)| *text).chain(others).any(|text| text.contains(&placeholder))
    }

    pub fn files(&self) -> impl Iterator<Item = (&String, &KeptFile)> {
        self.items.iter().filter_map(|(name, item)| match item {
            Item::File(file) => Some((name, file)),
            _ => None,
        })
    }

    pub fn files_mut(&mut self) -> impl Iterator<Item = (&String, &mut KeptFile)> {
        self.items.iter_mut().filter_map(|(name, item)| match item {
            Item::File(file) => Some((name, file)),
            _ => None,
        })
    }

    /// Whether the stand-in will have `path` as it was.
    pub fn has(&self, path: &Path) -> bool {
        match self.items.get(&key(path)) {
            Some(Item::File(file)) => file.lack.is_none(),
            other => other.is_some(),
        }
    }
}
