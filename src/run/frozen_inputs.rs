//! The inputs of one call. Each is copied once, however many runs use it, into a folder beside the
//! runs. A run makes its own copy of that as it starts.

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::inputs::{self, Input, Kind};
use crate::diagnostic::{Context, Error, Result};
use crate::host::{Digest, Lock, Readers, files, look, mark, readers};
use crate::snapshot;

/// In a project's folder of runs.
pub const FOLDER: &str = ".inputs";
/// In the folder where a call gathers its copies. It is held until the runs are made.
pub const LOCK: &str = "lock";
const LARGEST_TEMPLATE: u64 = 16 << 20;

#[derive(Debug, Clone)]
pub struct FrozenInput {
    /// Named by its contents, so that calls with the same input share one copy.
    pub path: PathBuf,
    /// For a file, what `sha256sum` prints. A dry run takes none.
    pub digest: Option<String>,
}

/// An input, and the paths inside it that are `data`.
type Key = (PathBuf, Vec<PathBuf>);

/// One entry of an input, through its links.
struct Item {
    path: PathBuf,
    /// `None` for `data`, which is linked.
    metadata: Option<std::fs::Metadata>,
}

pub struct FrozenInputs {
    folder: PathBuf,
    dry_run: bool,
    /// Whether the rule `large-copy` is waived for the inputs that are frozen next.
    pub allows_large: bool,
    own_folders: Vec<PathBuf>,
    staging: Option<(PathBuf, Lock)>,
    copies: HashMap<Key, FrozenInput>,
    /// What each pattern matched and each template held, when this call first asked.
    matches: HashMap<PathBuf, Vec<PathBuf>>,
    templates: HashMap<PathBuf, String>,
    /// The files so far, by device and inode, and their size together.
    counted: HashSet<(u64, u64)>,
    bytes: u64,
}

impl FrozenInputs {
    /// `runs` is the project's folder of runs. No input gets a copy of `own_folders`.
    pub fn new(runs: &Path, own_folders: &[PathBuf], dry_run: bool) -> Self {
        Self {
            folder: runs.join(FOLDER),
            dry_run,
            allows_large: false,
            own_folders: own_folders.to_vec(),
            staging: None,
            copies: HashMap::new(),
            matches: HashMap::new(),
            templates: HashMap::new(),
            counted: HashSet::new(),
            bytes: 0,
        }
    }

    pub fn find(&mut self, pattern: &Path) -> Result<Vec<PathBuf>> {
        if !self.matches.contains_key(pattern) {
            self.matches.insert(pattern.to_owned(), inputs::find(pattern)?);
        }
        Ok(self.matches[pattern].clone())
    }

    pub fn template(&mut self, path: &Path) -> Result<&str> {
        if !self.templates.contains_key(path) {
            self.templates.insert(path.to_owned(), files::read_text(path, LARGEST_TEMPLATE)?);
        }
        Ok(&self.templates[path])
    }

    fn key(input: &Input, all: &[Input]) -> Key {
        let inside = all
            .iter()
            .filter(|it| matches!(it.kind, Kind::Data) && it.from.starts_with(&input.from));
        (input.from.clone(), inside.map(|it| it.from.clone()).collect())
    }

    /// Freezes what `lists`, the inputs of some runs, name. All is measured before anything is copied.
    pub fn freeze<'i>(&mut self, lists: impl Iterator<Item = &'i [Input]>) -> Result<()> {
        let mut new: indexmap::IndexMap<Key, Vec<Item>> = Default::default();
        for list in lists {
            for input in list.iter().filter(|it| matches!(it.kind, Kind::Copy) && !it.is_awaited) {
                let key = Self::key(input, list);
                if !self.copies.contains_key(&key) && !new.contains_key(&key) {
                    let items = self.list(&key)?;
                    new.insert(key, items);
                }
            }
        }
        for (key, items) in new {
            let copy = self
                .copy(&key.0, &items)
                .context(|| format!("cannot copy the input {}", key.0.display()))?;
            self.copies.insert(key, copy);
        }
        Ok(())
    }

    /// The frozen form of `input`, which is one of `all`. `None` for what is linked or awaited.
    pub fn of(&mut self, input: &Input, all: &[Input]) -> Result<Option<FrozenInput>> {
        match &input.kind {
            Kind::Template(text) => self.copy_template(&input.from, text).map(Some),
            Kind::Copy if !input.is_awaited => Ok(self.copies.get(&Self::key(input, all)).cloned()),
            _ => Ok(None),
        }
    }

    fn list(&mut self, (top, data): &Key) -> Result<Vec<Item>> {
        let mut items = Vec::new();
        let mut walk = WalkDir::new(top).follow_links(true).sort_by_file_name().into_iter();
        while let Some(entry) = walk.next() {
            let entry = match entry {
                Ok(entry) => entry,
                // A link in a circle, or to nothing, has no contents to copy.
                Err(error)
                    if error.depth() > 0
                        && error
                            .path()
                            .is_none_or(|it| error.loop_ancestor().is_some() || !it.exists()) =>
                {
                    continue;
                }
                Err(error) => return Err(Error::new(format!("cannot read the input: {error}"))),
            };
            let (path, kind) = (entry.path().to_owned(), entry.file_type());
            let is_own = || {
                kind.is_dir() && path.canonicalize().is_ok_and(|it| self.own_folders.contains(&it))
            };
            let is_data = data.contains(&path);
            if is_data || is_own() {
                items.extend(is_data.then_some(Item { path, metadata: None }));
                kind.is_dir().then(|| walk.skip_current_dir());
            } else if kind.is_dir() || kind.is_file() {
                let metadata = fs_err::metadata(&path)?;
                if kind.is_file() && self.counted.insert((metadata.dev(), metadata.ino())) {
                    self.bytes = self.bytes.saturating_add(metadata.len());
                }
                items.push(Item { path, metadata: Some(metadata) });
            } else if entry.depth() == 0 {
                // A device or a pipe, such as /dev/null.
                items.push(Item { path, metadata: None });
            }
            if !self.allows_large {
                let what = format!("the inputs, with {},", top.display());
                snapshot::check_size(&what, self.counted.len(), self.bytes)?;
            }
        }
        Ok(items)
    }

    /// A new path in the folder where this call gathers its copies.
    fn next_place(&mut self) -> Result<PathBuf> {
        if self.staging.is_none() {
            mark::create_private(&self.folder)?;
            let staging = files::temporary_beside(&self.folder.join(LOCK));
            let lock = Lock::acquire(&staging.join(LOCK), "the inputs")?;
            self.staging = Some((staging, lock));
        }
        Ok(self.staging.as_ref().map(|(folder, _)| folder.join("next")).unwrap_or_default())
    }

    fn in_dry_run(&self, from: &Path) -> FrozenInput {
        FrozenInput { path: self.folder.join(from.file_name().unwrap_or_default()), digest: None }
    }

    fn copy(&mut self, top: &Path, items: &[Item]) -> Result<FrozenInput> {
        if self.dry_run {
            return Ok(self.in_dry_run(top));
        }
        let place = self.next_place()?;
        let group = fs_err::metadata(&self.folder)?.gid();
        let (mut contents, mut rights, mut of_file) = (Digest::default(), Digest::default(), None);
        let mut readers: HashMap<&Path, Readers> = HashMap::new();
        for Item { path, metadata } in items {
            let inner = path.strip_prefix(top).unwrap_or(path);
            let copy: PathBuf = place.join(inner).components().collect();
            contents.add(inner.as_os_str().as_encoded_bytes());
            let Some(metadata) = metadata else {
                rights.add(path.as_os_str().as_encoded_bytes());
                fs_err::os::unix::fs::symlink(path, copy)?;
                continue;
            };
            let own = match path.parent().and_then(|above| readers.get(above)) {
                Some(above) if !path.is_symlink() => above.and(Readers::alone(path, metadata)),
                _ => Readers::of(path),
            };
            let mode = own.limit(metadata.mode() & 0o777, group)
                | if metadata.is_dir() { 0o700 } else { 0o600 };
            rights.add(mode.to_le_bytes());
            if metadata.is_dir() {
                readers.insert(path, own);
                fs_err::create_dir(&copy)?;
            } else {
                files::copy_contents(
                    fs_err::File::open(path)?.file_mut(),
                    fs_err::File::create(&copy)?.file_mut(),
                )?;
                let digest = Digest::of_file(&copy)?;
                contents.add(&digest);
                of_file = (path == top).then_some(digest);
            }
            readers::set_mode(&copy, mode)?;
        }
        let digest = of_file.unwrap_or(contents.hex());
        let path = self.keep(&place, rights.add(&digest))?;
        Ok(FrozenInput { path, digest: Some(digest) })
    }

    /// The digest is that of the template itself, which the points of a sweep share.
    fn copy_template(&mut self, from: &Path, text: &str) -> Result<FrozenInput> {
        if self.dry_run {
            return Ok(self.in_dry_run(from));
        }
        let digest = Digest::of_bytes(self.template(from)?.as_bytes());
        let place = self.next_place()?;
        let written = if files::is_executable(from) { 0o777 } else { 0o666 };
        let mode = Readers::of(from).limit(written, fs_err::metadata(&self.folder)?.gid());
        let mut file =
            std::fs::File::options().write(true).create_new(true).mode(mode).open(&place)?;
        std::io::Write::write_all(&mut file, text.as_bytes())?;
        let path = self.keep(&place, Digest::default().add(text).add(mode.to_le_bytes()))?;
        Ok(FrozenInput { path, digest: Some(digest) })
    }

    /// Gives the copy at `place` its name, and returns where `publish` will put it.
    fn keep(&self, place: &Path, identity: &Digest) -> Result<PathBuf> {
        let name = &identity.hex()[..32];
        files::remove(&place.with_file_name(name))?;
        fs_err::rename(place, place.with_file_name(name))?;
        Ok(self.folder.join(name))
    }

    /// Puts each copy in its place, unless an earlier call's is there and whole. Returns a look at
    /// each. The caller holds the lock on the project's runs.
    pub fn publish(&self) -> Result<HashMap<PathBuf, Option<String>>> {
        let mut looks = HashMap::new();
        let Some((staging, _)) = &self.staging else { return Ok(looks) };
        for name in crate::host::glob::names_in(staging).iter().filter(|name| is_name_of_copy(name))
        {
            let (new, place) = (staging.join(name), self.folder.join(name));
            if !sizes_under(&new).eq(sizes_under(&place)) {
                files::discard(&place)?;
                fs_err::rename(new, &place)?;
            }
            looks.insert(place.clone(), look::inside(&place));
        }
        Ok(looks)
    }
}

impl Drop for FrozenInputs {
    fn drop(&mut self) {
        // `clean` removes what stays.
        self.staging.iter().for_each(|(folder, _)| drop(files::remove(folder)));
    }
}

pub fn is_name_of_copy(name: &str) -> bool {
    name.len() == 32 && name.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn sizes_under(top: &Path) -> impl Iterator<Item = (PathBuf, Option<u64>)> {
    let entries =
        WalkDir::new(top).follow_root_links(false).sort_by_file_name().into_iter().flatten();
    entries.map(move |entry| {
        let size = entry.metadata().ok().filter(|it| it.is_file()).map(|it| it.len());
        (entry.path().strip_prefix(top).unwrap_or(top).to_owned(), size)
    })
}
