//! Copies the programs and libraries of a project that installs nothing into its prefix.

use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::tree::{Tree, WORK};
use crate::diagnostic::Result;
use crate::host::files::{self, is_executable};
use crate::host::{Digest, Sorting};
use crate::snapshot::path_of;

/// The copies keep their places under this folder, so that run paths from `$ORIGIN` still hold.
const FROZEN: &str = "built";

/// Whether `path` is an object, a library, a program or a Fortran module.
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

/// Replaces each link in `prefix` that leads into `tree` by a copy, as the next build changes the tree.
pub fn replace_links_into(tree: &Path, prefix: &Path) -> Result<()> {
    let tree = fs_err::canonicalize(tree)?;
    let links =
        WalkDir::new(prefix).into_iter().flatten().filter(walkdir::DirEntry::path_is_symlink);
    for link in links.map(walkdir::DirEntry::into_path).collect::<Vec<_>>() {
        let Some(target) = link.canonicalize().ok().filter(|it| it.starts_with(&tree)) else {
            continue;
        };
        files::remove(&link)?;
        for entry in WalkDir::new(&target).follow_links(true).into_iter().flatten() {
            let inner = entry.path().strip_prefix(&target).unwrap_or(Path::new(""));
            let copy: PathBuf = link.join(inner).components().collect();
            match entry.file_type().is_dir() {
                true => fs_err::create_dir(copy)?,
                false => files::copy(entry.path(), &copy)?,
            }
        }
    }
    Ok(())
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
    /// `files` are those of `tree`. Of each that came from the source, `is_compiled_source` tells
    /// whether it is compiled: a script of the source is no product.
    pub fn of(
        tree: &Tree,
        files: &[String],
        is_compiled_source: impl Fn(&str) -> Option<bool>,
    ) -> Self {
        let folder = tree.work();
        let is_own = |path: &Path| path.iter().all(|part| part != "CMakeFiles" && part != ".mpi");
        let is_product = |path: &Path| path.is_file() && (is_library(path) || is_executable(path));
        let mut paths: Vec<PathBuf> = (files.iter())
            .filter(|path| is_compiled_source(path) != Some(false))
            .filter_map(|path| Some(path_of(path.strip_prefix(WORK)?.strip_prefix('/')?)))
            .filter(|path| is_own(path) && is_product(&folder.join(path)))
            .collect();
        paths.order_by_cached_key(|path| (path.components().count(), path.clone()));
        Self { folder, paths }
    }

    /// Text that changes when any of the products is built again.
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

    /// Copies the products into `prefix`, and links each from `bin` or `lib` unless that name is taken.
    pub fn freeze(&self, prefix: &Path) -> Result<()> {
        for path in &self.paths {
            let (from, to) = (self.folder.join(path), prefix.join(FROZEN).join(path));
            fs_err::create_dir_all(to.parent().unwrap_or(prefix))?;
            match std::fs::read_link(&from) {
                Ok(link) if link.components().count() == 1 => {
                    fs_err::os::unix::fs::symlink(link, &to)?
                }
                _ => files::copy(&from, &to)?,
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
