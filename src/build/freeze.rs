//! For a project that installs nothing: copies its programs and libraries into the prefix.

use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::source::Listing;
use crate::diagnostic::Result;
use crate::host::Digest;
use crate::host::files::is_executable;

/// The copies keep their places under this folder, so that run paths from `$ORIGIN` still hold.
const FROZEN: &str = "built";

/// An object, a library, a program or a Fortran module.
pub fn is_compiled(path: &Path) -> bool {
    let mut start = [0; 4];
    path.extension().is_some_and(|ending| ending == "mod")
        || (std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
            && matches!(&start, b"\x7fELF" | b"!<ar"))
}

pub fn programs_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).filter(|path| is_executable(path))
}

fn is_library(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.ends_with(".so") || name.contains(".so.") || name.ends_with(".a")
}

/// The programs and libraries of one build, by their paths from its folder, the topmost first.
pub struct Products {
    folder: PathBuf,
    paths: Vec<PathBuf>,
}

impl Products {
    /// `copied` lists the files of `folder` that came from the source.
    pub fn of(folder: &Path, copied: &Listing) -> Self {
        let is_own = |entry: &walkdir::DirEntry| {
            entry.file_name() != "CMakeFiles" && entry.file_name() != ".mpi"
        };
        let mut paths: Vec<PathBuf> =
            (WalkDir::new(folder).into_iter().filter_entry(is_own).flatten())
                .filter(|entry| {
                    entry.path().is_file()
                        && (is_library(entry.path()) || is_executable(entry.path()))
                })
                .filter_map(|entry| Some(entry.path().strip_prefix(folder).ok()?.to_owned()))
                .filter(|path| !copied.has(path) || is_compiled(&folder.join(path)))
                .collect();
        paths.sort_by_cached_key(|path| (path.components().count(), path.clone()));
        Self { folder: folder.to_owned(), paths }
    }

    /// Changes when any of them is built again.
    pub fn fingerprint(&self) -> String {
        let mut digest = Digest::default();
        for path in &self.paths {
            let file = self.folder.join(path).metadata().ok();
            digest.add(format!(
                "{path:?} {:?}",
                file.map(|file| (file.len(), file.mtime(), file.mtime_nsec()))
            ));
        }
        digest.short()
    }

    /// Copies them into `prefix`, and links each from `bin` or `lib` unless that name is taken.
    pub fn freeze(&self, prefix: &Path) -> Result<()> {
        for path in &self.paths {
            let (from, to) = (self.folder.join(path), prefix.join(FROZEN).join(path));
            fs_err::create_dir_all(to.parent().unwrap_or(prefix))?;
            match std::fs::read_link(&from) {
                Ok(link) if link.components().count() == 1 => {
                    fs_err::os::unix::fs::symlink(link, &to)?
                }
                _ => drop(fs_err::copy(&from, &to)?),
            }
            let folder = prefix.join(if is_library(path) { "lib" } else { "bin" });
            let link = folder.join(path.file_name().unwrap_or_default());
            if link.symlink_metadata().is_err() {
                fs_err::create_dir_all(folder)?;
                fs_err::os::unix::fs::symlink(Path::new("..").join(FROZEN).join(path), link)?;
            }
        }
        Ok(())
    }
}
