//! The inputs of one call. Each is copied once, however many runs use it, into a folder beside the
//! runs. A run makes its own copy of that as it starts.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::inputs::{self, Input, InputKind, Places};
use crate::diagnostic::{Context, OkOrLog, Result};
use crate::host::{Digest, Lock, Readers, files, look, mark, readers, secrets};
use crate::job::InputCopy;
use crate::record::{InputUsed, Record, WatchKind, Watched};
use crate::snapshot;

/// The folder of frozen inputs, inside a project's folder of runs.
pub const FOLDER: &str = crate::job::names::INPUTS;
/// The lock in the folder where a call gathers its copies. It is held until the runs are made.
pub const LOCK: &str = "lock";
const LARGEST_TEMPLATE: u64 = 16 << 20;
/// A job copies this many files one by one, and more from one folder.
const MOST_LOOSE_FILES: usize = 16;

#[derive(Debug, Clone)]
struct FrozenInput {
    /// The copy is named by its contents, so that calls with the same input share it.
    path: PathBuf,
    /// For a file, what `sha256sum` prints. A dry run takes none.
    digest: Option<String>,
    is_file: bool,
}

/// An input, and the paths inside it that are `data`.
type Key = (PathBuf, Vec<PathBuf>);

/// One entry of an input, through its links.
struct Item {
    path: PathBuf,
    /// This is `None` for `data`, which is linked and not copied.
    metadata: Option<std::fs::Metadata>,
}

/// The folder where a call gathers its copies, which goes when the call is done.
struct Staging {
    folder: PathBuf,
    _lock: Lock,
}

/// The copies that one call makes of its inputs.
#[derive(Default)]
pub struct FrozenInputs {
    folder: PathBuf,
    dry_run: bool,
    /// Whether the rule `large-copy` is waived for the inputs that are frozen next.
    pub allows_large: bool,
    own_folders: Vec<PathBuf>,
    staging: Option<Staging>,
    copies: HashMap<Key, FrozenInput>,
    /// What each pattern matched and each template held, when this call first asked.
    matches: HashMap<PathBuf, Vec<PathBuf>>,
    templates: HashMap<PathBuf, String>,
    /// For a copy that was gathered with others, each place that it has in such a folder.
    gathered: HashMap<PathBuf, BTreeSet<PathBuf>>,
    /// The files so far, by device and inode, and their size together.
    counted: HashSet<(u64, u64)>,
    bytes: u64,
}

impl FrozenInputs {
    /// `runs` is the project's folder of runs. No input gets a copy of `own_folders`.
    pub fn new(runs: &Path, own_folders: &[PathBuf], dry_run: bool) -> Self {
        let (folder, own_folders) = (runs.join(FOLDER), own_folders.to_vec());
        Self { folder, dry_run, own_folders, ..Self::default() }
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

    /// The text of each template, before it is filled in.
    pub fn templates(&self) -> &HashMap<PathBuf, String> {
        &self.templates
    }

    /// Each input with its digest, and each path from the folder of copies at which it may be published.
    pub fn copies(&self) -> impl Iterator<Item = (&Path, &str, &Path)> {
        self.copies.iter().flat_map(move |((from, _), copy)| {
            let places =
                [&copy.path].into_iter().chain(self.gathered.get(&copy.path).into_iter().flatten());
            places.filter_map(move |it| {
                Some((&**from, copy.digest.as_deref()?, it.strip_prefix(&self.folder).ok()?))
            })
        })
    }

    /// Each of `inputs` that is frozen as a copy of a file or a folder, with its key.
    fn keys(inputs: &[Input]) -> impl Iterator<Item = (&Input, Key)> {
        let data = BTreeSet::from_iter(inputs.iter().filter(|it| it.is_data()).map(|it| &it.from));
        let copied =
            inputs.iter().filter(|it| matches!(it.kind, InputKind::Copy) && !it.is_awaited);
        copied.map(move |input @ Input { from, .. }| {
            let inside = data.range::<&PathBuf, _>(from..).take_while(|it| it.starts_with(from));
            (input, (from.clone(), inside.map(|it| it.to_path_buf()).collect()))
        })
    }

    /// Freezes what `lists`, the inputs of some runs, name. All is measured before anything is copied.
    pub fn freeze<'i>(&mut self, lists: impl Iterator<Item = &'i [Input]>) -> Result<()> {
        let mut new: indexmap::IndexMap<Key, Vec<Item>> = Default::default();
        for (_, key) in lists.flat_map(Self::keys) {
            if !self.copies.contains_key(&key) && !new.contains_key(&key) {
                let items = self.list(&key)?;
                new.insert(key, items);
            }
        }
        for (key, items) in new {
            let attempt = || format!("cannot copy the input {}", key.0.display());
            let copy = self.copy(&key.0, &items).context(attempt)?;
            self.copies.insert(key, copy);
        }
        Ok(())
    }

    /// What a run with `inputs`, which are frozen, copies as it starts. `record` is told of it all.
    pub fn copies_for(&mut self, inputs: &[Input], record: &mut Record) -> Result<Vec<InputCopy>> {
        let known = Self::keys(inputs)
            .filter_map(|(input, key)| Some((&input.to, self.copies.get(&key)?.clone())));
        let (known, places): (HashMap<_, _>, _) = (known.collect(), Places::of(inputs));
        let (mut copies, mut loose) = (Vec::new(), Vec::new());
        for Input { from, to, kind, is_awaited } in inputs.iter().filter(|it| it.is_copied()) {
            let frozen = match kind {
                InputKind::Template(text) => Some(self.copy_template(from, text)?),
                _ => known.get(to).cloned(),
            };
            let digest = frozen.as_ref().and_then(|it| it.digest.clone());
            record.inputs.push(InputUsed { name: to.clone(), from: from.clone(), digest });
            let is_loose =
                frozen.as_ref().is_some_and(|it| it.is_file) && to.components().count() == 1;
            let (from, is_inside_another) =
                (frozen.map_or(from.clone(), |it| it.path), places.lie_above(to));
            let copy =
                InputCopy { from, to: to.clone(), is_awaited: *is_awaited, is_inside_another };
            if is_loose { &mut loose } else { &mut copies }.push(copy);
        }
        match loose.len() > MOST_LOOSE_FILES {
            true => copies.push(self.gather(&loose)?),
            false => copies.append(&mut loose),
        }
        for path in copies.iter().map(|it| &it.from).filter(|it| it.starts_with(&self.folder)) {
            record.holds.push(path.clone());
            let (kind, path) = (WatchKind::Frozen, path.clone());
            record.watched.push(Watched { kind, path, state: None, name: None });
        }
        Ok(copies)
    }

    /// Puts the frozen `files` in one folder, so that the job needs one `cp` for them all.
    fn gather(&mut self, files: &[InputCopy]) -> Result<InputCopy> {
        let mut identity = Digest::default();
        let paths = files.iter().flat_map(|it| [&it.from, &it.to]);
        identity.add_all(paths.map(|it| it.as_os_str().as_encoded_bytes()));
        let from = self.folder.join(&identity.hex()[..32]);
        if !self.dry_run {
            for file in files {
                self.gathered.entry(file.from.clone()).or_default().insert(from.join(&file.to));
            }
            let place = self.next_place()?;
            let staged = |path: &Path| place.with_file_name(path.file_name().unwrap_or_default());
            if !staged(&from).exists() {
                fs_err::create_dir(&place)?;
                files.iter().try_for_each(|it| {
                    files::link_or_copy(&staged(&it.from), &place.join(&it.to))
                })?;
                self.keep(&place, &identity)?;
            }
        }
        Ok(InputCopy { from, to: PathBuf::new(), is_awaited: false, is_inside_another: false })
    }

    fn list(&mut self, (top, data): &Key) -> Result<Vec<Item>> {
        let mut items = Vec::new();
        let mut walk = WalkDir::new(top).follow_links(true).sort_by_file_name().into_iter();
        // A link in a circle, or to nothing, has no contents to copy.
        let is_broken_link = |error: &walkdir::Error| {
            error.path().is_none_or(|it| error.loop_ancestor().is_some() || !it.exists())
        };
        while let Some(entry) = walk.next() {
            let entry = match entry {
                Ok(entry) => entry,
                Err(error) if error.depth() > 0 && is_broken_link(&error) => continue,
                Err(error) => return Err(error!("cannot read the input: {error}")),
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
                // The input is a device or a pipe, such as /dev/null.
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
            let folder = files::temporary_beside(&self.folder.join(LOCK));
            let _lock = Lock::acquire(&folder.join(LOCK), "the inputs")?;
            self.staging = Some(Staging { folder, _lock });
        }
        Ok(self.staging.as_ref().map(|staging| staging.folder.join("next")).unwrap_or_default())
    }

    fn in_dry_run(&self, from: &Path) -> FrozenInput {
        let path = self.folder.join(from.file_name().unwrap_or_default());
        FrozenInput { path, digest: None, is_file: from.is_file() }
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
                let mut original = fs_err::File::open(path)?;
                files::copy_contents(original.file_mut(), fs_err::File::create(&copy)?.file_mut())?;
                let digest = Digest::of_file(&copy)?;
                contents.add(&digest);
                of_file = (path == top).then_some(digest);
            }
            readers::set_mode(&copy, mode)?;
        }
        let is_file = of_file.is_some();
        let digest = of_file.unwrap_or(contents.hex());
        let path = self.keep(&place, rights.add(&digest))?;
        Ok(FrozenInput { path, digest: Some(digest), is_file })
    }

    /// The digest is that of the template itself, which the points of a sweep share.
    fn copy_template(&mut self, from: &Path, text: &str) -> Result<FrozenInput> {
        if self.dry_run {
            return Ok(self.in_dry_run(from));
        }
        let digest = Digest::of_bytes(self.template(from)?.as_bytes());
        let place = self.next_place()?;
        let written = if files::is_executable(from) { 0o777 } else { 0o666 };
        let has_secret = secrets::mask(text) != text
            && secrets::mask(self.template(from)?) != secrets::mask(text);
        let mode = if has_secret { Readers::Owner } else { Readers::of(from) }
            .limit(written, fs_err::metadata(&self.folder)?.gid());
        let mut file =
            std::fs::File::options().write(true).create_new(true).mode(mode).open(&place)?;
        std::io::Write::write_all(&mut file, text.as_bytes())?;
        let path = self.keep(&place, Digest::default().add(text).add(mode.to_le_bytes()))?;
        Ok(FrozenInput { path, digest: Some(digest), is_file: true })
    }

    /// Gives the copy at `place` its name, and returns where `publish` will put it.
    fn keep(&self, place: &Path, identity: &Digest) -> Result<PathBuf> {
        let name = &identity.hex()[..32];
        files::remove(&place.with_file_name(name))?;
        fs_err::rename(place, place.with_file_name(name))?;
        Ok(self.folder.join(name))
    }

    /// Puts each copy among `used` in its place, unless an earlier call's is there and whole. Returns
    /// the state of each. The caller holds the lock on the project's runs.
    pub fn publish<'p>(
        &self,
        used: impl Iterator<Item = &'p PathBuf>,
    ) -> Result<HashMap<PathBuf, Option<String>>> {
        let mut states = HashMap::new();
        let Some(Staging { folder: staging, .. }) = &self.staging else { return Ok(states) };
        let names: HashSet<&Path> =
            used.filter_map(|path| path.strip_prefix(&self.folder).ok()).collect();
        for name in names {
            let (new, place) = (staging.join(name), self.folder.join(name));
            if !is_whole_copy(&new, &place) {
                files::discard(&place)?;
                fs_err::rename(new, &place)?;
            }
            states.insert(place.clone(), look::inside(&place));
        }
        Ok(states)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // If this fails, `clean` removes the folder.
        files::remove(&self.folder).ok_or_log();
    }
}

pub fn is_name_of_copy(name: &str) -> bool {
    name.len() == 32 && name.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Whether the earlier copy at `place` is still like the `new` one.
fn is_whole_copy(new: &Path, place: &Path) -> bool {
    let is_same = |(inner, _): (PathBuf, _)| {
        let [a, b] = [new, place].map(|top| PathBuf::from_iter(top.join(&inner).components()));
        files::are_same(&a, &b)
    };
    sizes_under(new).eq(sizes_under(place))
        && sizes_under(new).filter(|(_, size)| size.is_some()).all(is_same)
}

fn sizes_under(top: &Path) -> impl Iterator<Item = (PathBuf, Option<u64>)> {
    let walk = WalkDir::new(top).follow_root_links(false).sort_by_file_name();
    walk.into_iter().flatten().map(move |entry| {
        let size = entry.metadata().ok().filter(|it| it.is_file()).map(|it| it.len());
        (entry.path().strip_prefix(top).unwrap_or(top).to_owned(), size)
    })
}
