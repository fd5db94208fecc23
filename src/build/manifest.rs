//! What marks a prefix as finished, and shows later that it is still whole.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use super::freeze::programs_in;
use super::software::SEARCHED;
use super::{outside, read_stored};
use crate::diagnostic::Result;
use crate::host::{Digest, files, look};

/// sortie's own folder in a prefix.
pub const OWN: &str = ".sortie";
const MANIFEST: &str = ".sortie/manifest.json";
const FILE_LIST: &str = ".sortie/files.json";

/// Describes a prefix. It is written last, so a prefix without one is unfinished.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Manifest {
    pub name: String,
    /// The name of the prefix, so that a person's copy of the folder does not count as sortie's.
    pub folder: Option<String>,
    /// A digest of each thing that went into the build.
    pub inputs: IndexMap<String, String>,
    pub modules: Vec<String>,
    /// The prefixes of its dependencies.
    #[serde(default)]
    pub built_on: Vec<PathBuf>,
    /// The folders that join search paths.
    pub searched: Vec<String>,
    /// Each folder with its time. Deleting a file changes that time, so the files need no check.
    pub(super) folders: Vec<(String, i64)>,
}

#[derive(Serialize, Deserialize)]
struct FileList {
    files: Vec<String>,
}

fn entries(prefix: &Path) -> impl Iterator<Item = (PathBuf, walkdir::DirEntry)> {
    let walk = WalkDir::new(prefix).sort_by_file_name().into_iter();
    let walk = walk.filter_entry(|entry| entry.file_name() != OWN).flatten();
    walk.filter_map(move |it| Some((it.path().strip_prefix(prefix).ok()?.to_owned(), it)))
}

fn time_of(folder: &Path) -> Option<i64> {
    folder.metadata().ok().map(|folder| look::modified(&folder))
}

impl Manifest {
    pub fn new(name: &str, folder: &Path) -> Self {
        let folder = folder.file_name().map(|name| name.to_string_lossy().into_owned());
        Self { name: name.to_owned(), folder, ..Self::default() }
    }

    /// Fails if a newer release made `prefix`, which must then stay as it is.
    pub fn refuse_newer(prefix: &Path) -> Result<()> {
        let own =
            [prefix.join(MANIFEST), prefix.join(FILE_LIST), prefix.join(OWN).join(outside::FILE)];
        own.iter().try_for_each(|file| files::refuse_newer(file))
    }

    /// Whether `prefix` holds the manifest that sortie wrote for that very folder.
    pub fn is_in(prefix: &Path) -> bool {
        let own = prefix.file_name().unwrap_or_default().to_string_lossy();
        let Some(manifest) = read_stored::<Self>(&prefix.join(MANIFEST)) else { return false };
        Self::refuse_newer(prefix).is_ok()
            && match manifest.folder {
                Some(folder) => folder == own,
                None => super::store::is_name_of(&own, &manifest.name),
            }
    }

    /// Notes what `prefix` holds, and writes the manifest there.
    pub fn finish(self, prefix: &Path) -> Result<Self> {
        fs_err::create_dir_all(prefix.join(OWN))?;
        let (mut folders, mut files) = (Vec::new(), Vec::new());
        for (path, entry) in entries(prefix) {
            let Some(name) = path.to_str().map(str::to_owned) else { continue };
            match entry.file_type().is_dir() {
                true => folders.extend(time_of(entry.path()).map(|time| (name, time))),
                false => files.push(name),
            }
        }
        let manifest = Self { searched: searched_in(prefix), folders, ..self };
        files::write_json(&prefix.join(FILE_LIST), &FileList { files })?;
        files::write_json(&prefix.join(MANIFEST), &manifest)?;
        Ok(manifest)
    }

    /// Returns `None` if the prefix is absent or unfinished, or has lost a file, as in a scratch purge.
    pub fn of_whole(prefix: &Path) -> Option<Self> {
        let manifest: Self = read_stored(&prefix.join(MANIFEST))?;
        let is_touched = |(name, time): &&(String, i64)| time_of(&prefix.join(name)) != Some(*time);
        let touched: HashSet<&Path> =
            manifest.folders.iter().filter(is_touched).map(|(name, _)| Path::new(name)).collect();
        // Python adds its caches to a few folders among thousands, and only those need a look.
        let is_there = |name: &String| {
            Path::new(name).parent().is_some_and(|folder| !touched.contains(folder))
                || prefix.join(name).symlink_metadata().is_ok()
        };
        let list = || read_stored::<FileList>(&prefix.join(FILE_LIST));
        let is_whole = touched.is_empty() || list()?.files.iter().all(is_there);
        is_whole.then_some(manifest)
    }
}

/// The folders of `prefix` that join search paths.
pub fn searched_in(prefix: &Path) -> Vec<String> {
    let is_used = |folder: &&str| match *folder {
        "." => programs_in(prefix).next().is_some(),
        _ => prefix.join(folder).read_dir().is_ok_and(|mut entries| entries.next().is_some()),
    };
    SEARCHED.iter().map(|(folder, ..)| *folder).filter(is_used).map(str::to_owned).collect()
}

pub fn is_empty(prefix: &Path) -> bool {
    entries(prefix).all(|(_, entry)| entry.file_type().is_dir())
}

/// Whether two prefixes hold the same files with the same contents.
pub fn hold_the_same(a: &Path, b: &Path) -> bool {
    let describe = |(path, entry): (PathBuf, walkdir::DirEntry)| {
        let file = entry.path().symlink_metadata().ok().filter(|file| file.is_file());
        (path, file.map(|file| (file.len(), file.mode())), entry.path().read_link().ok())
    };
    let same_contents = |(path, entry): (PathBuf, walkdir::DirEntry)| {
        !entry.file_type().is_file()
            || matches!((Digest::of_file(entry.path()), Digest::of_file(&b.join(path))), (Ok(a), Ok(b)) if a == b)
    };
    entries(a).map(describe).eq(entries(b).map(describe)) && entries(a).all(same_contents)
}
