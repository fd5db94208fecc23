//! Makes the stand-in: the folder in which an earlier run's files lie as they did then.

use std::collections::BTreeMap;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::Serialize;

use super::keeping::FOLDER;
use super::originals::{Item, KeptFile, Originals};
use crate::diagnostic::{Context, OkOrLog, Result};
use crate::host::files::{self, Versioned};
use crate::host::{Digest, Lock, look, mark, readers, stand_in};
use crate::recipe::FILE_NAME;
use crate::snapshot::{FirstScans, path_of};

/// What a stand-in has beside the kept files. Each path is an original one.
#[derive(Default, Serialize)]
pub struct Additions {
    /// The recipe's folder.
    pub root: PathBuf,
    pub folders: Vec<PathBuf>,
    /// What is used where it lies, with the path that it has today.
    pub links: BTreeMap<PathBuf, PathBuf>,
    pub image: Option<PathBuf>,
    /// A file of the top folder, and its contents.
    pub notes: Vec<(&'static str, String)>,
    /// Nothing in it may be started, since the user only wants to look at someone else's files.
    pub is_inert: bool,
}

/// A stand-in that `clean` leaves alone while this exists.
pub struct StandIn {
    pub top: PathBuf,
    _lock: Option<Lock>,
    _scratch: Option<tempfile::TempDir>,
}

impl StandIn {
    /// Makes it beside the runs in `runs_folder`, or for a dry run in a temporary folder.
    pub fn make(
        originals: &Originals,
        additions: &Additions,
        runs_folder: Option<&Path>,
    ) -> Result<Self> {
        // The same files get the same folder, and so the same builds.
        let contents = Vec::from_iter(originals.files().map(|(_, it)| format!("{:?}", it.place)));
        let (kept, added) =
            (Versioned::compact_json(originals)?, Versioned::compact_json(additions)?);
        let mut digest = Digest::default();
        let undigested =
            originals.files().zip(&contents).filter(|((_, it), _)| it.digest.is_none());
        let name =
            stand_in::name(&digest.add(kept).add(added).add_all(undigested.map(|it| it.1)).hex());
        let Some(folder) = runs_folder.map(|it| it.join(FOLDER)) else {
            let scratch = tempfile::tempdir()?;
            let top = fs_err::canonicalize(scratch.path())?.join(name);
            fill(&top, originals, additions)?;
            return Ok(Self { top, _lock: None, _scratch: Some(scratch) });
        };
        mark::create_private(&folder)?;
        let top = fs_err::canonicalize(folder)?.join(name);
        let lock = Lock::acquire(&top.with_extension("lock"), "another rerun of the same run")?;
        let noted = std::fs::read_to_string(top.with_extension("look")).ok();
        if noted.is_none() || noted != look::at_all_of(&top) {
            let staging = files::temporary_beside(&top);
            let made = fill(&staging, originals, additions).and_then(|()| {
                files::discard(&top)?;
                Ok(fs_err::rename(&staging, &top)?)
            });
            made.inspect_err(|_| _ = files::remove(&staging).ok_or_log())?;
            let state = look::at_all_of(&top).unwrap_or_default();
            files::write_atomic(&top.with_extension("look"), state)?;
        }
        Ok(Self { top, _lock: Some(lock), _scratch: None })
    }
}

/// Links come last, so that nothing is written through one.
fn fill(top: &Path, originals: &Originals, additions: &Additions) -> Result<()> {
    readers::create_private(top)?;
    let (place, around) = (|path: &Path| stand_in::place(top, path), &originals.surroundings);
    let git = around.repository.iter().map(|it| it.join(".git"));
    let folders = additions.folders.iter().chain([&additions.root]).chain(&around.home).cloned();
    for folder in folders.chain(git) {
        fs_err::create_dir_all(place(&folder))?;
    }
    let folders = originals.scans.clone();
    FirstScans { folders }.write(top)?;
    for (name, text) in &additions.notes {
        files::write_atomic(&top.join(name), text)?;
    }
    let mut links = Vec::new();
    for (name, item) in &originals.items {
        let path = place(&path_of(name));
        fs_err::create_dir_all(path.parent().filter(|_| path != top).unwrap_or(top))?;
        match item {
            Item::Folder => fs_err::create_dir_all(&path)?,
            Item::Link(target) => links.push((path, path_of(target))),
            Item::File(file) if file.lack.is_some() => {}
            Item::File(file) => write(file, &path, additions.is_inert)
                .context(|| format!("cannot restore {}", path_of(name).display()))?,
        }
    }
    if !around.recipe.is_empty() {
        let file = place(&additions.root).join(FILE_NAME);
        if !file.is_file() || std::fs::read(&file)? != around.recipe.as_bytes() {
            files::write_atomic(&file, &around.recipe)?;
        }
    }
    let real = fs_err::canonicalize(top)?;
    for (path, target) in &links {
        fs_err::os::unix::fs::symlink(target, path)?;
    }
    for (path, target) in &links {
        let depth = path.strip_prefix(top).map_or(0, |inner| inner.iter().count());
        let climbs = target.iter().filter(|part| *part == "..").count();
        if target.is_absolute()
            || climbs >= depth
            || path.canonicalize().is_ok_and(|it| !it.starts_with(&real))
        {
            let name = Path::new("/").join(path.strip_prefix(top).unwrap_or(path));
            return Err(error!(
                "the link {} leads out of the files that were kept",
                name.display()
            )
            .hint("do not trust this archive"));
        }
    }
    let home = around
        .home
        .iter()
        .map(|it| (top.join(stand_in::HOME), stand_in::place(Path::new("."), it)));
    let image = additions.image.iter().map(|it| (top.join(stand_in::IMAGE), it.clone()));
    let in_place = additions.links.iter().map(|(path, target)| (place(path), target.clone()));
    for (path, target) in home.chain(image).chain(in_place) {
        let existing = path.ancestors().find(|it| it.symlink_metadata().is_ok());
        let is_inside =
            |it: &Path| it != path && it.canonicalize().is_ok_and(|it| it.starts_with(&real));
        if existing.is_some_and(is_inside) {
            fs_err::create_dir_all(path.parent().unwrap_or(top))?;
            fs_err::os::unix::fs::symlink(target, path)?;
        }
    }
    Ok(())
}

fn write(file: &KeptFile, path: &Path, is_inert: bool) -> Result<()> {
    let mode = file.mode & if is_inert { 0o666 } else { 0o777 } | 0o600;
    let mut copy = std::fs::File::options().write(true).create_new(true).mode(mode).open(path)?;
    std::io::copy(&mut file.open()?, &mut copy)?;
    files::flush(&copy)?;
    if file.digest.is_some() && !file.has_digest(&Digest::of_file(path)?) {
        return Err(error!("the copy that was kept of it is damaged"));
    }
    let time = SystemTime::UNIX_EPOCH + Duration::from_nanos(file.modified.max(0) as u64);
    let time = if file.modified == 0 { SystemTime::now() } else { time.min(SystemTime::now()) };
    Ok(copy.set_modified(time)?)
}
