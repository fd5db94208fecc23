//! The folder in which one configuration of a package is built again and again.
//!
//! Build tools trust times and their own lists of dependencies. Where those would let stale code
//! through, the tree is cleared first.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use super::source::Listing;
use crate::diagnostic::Result;
use crate::host::{Command, Environment, files};
use crate::recipe::System;

/// Whatever a killed build wrote this shortly before its end may be unfinished.
const SUSPECT: Duration = Duration::from_secs(60);
const LONGEST_COPY: Duration = Duration::from_secs(4 * 3600);
const HEADER_ENDINGS: [&str; 7] = ["h", "hh", "hpp", "hxx", "cuh", "inc", "inl"];

pub struct Tree {
    pub folder: PathBuf,
}

/// The last build that succeeded.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct State {
    pub source: String,
    pub products: String,
    pub prefix: PathBuf,
}

impl State {
    pub fn stamp(&self) -> String {
        self.products.clone()
    }
}

impl Tree {
    /// CMake's build folder, or the copy of the source.
    pub fn work(&self) -> PathBuf {
        self.folder.join("work")
    }

    /// What CMake reads in place of a downloaded source, since some projects write into theirs.
    pub fn source_copy(&self) -> PathBuf {
        self.folder.join("source")
    }

    pub fn script(&self) -> PathBuf {
        self.folder.join("build.sh")
    }

    pub fn log(&self) -> PathBuf {
        self.folder.join("build.log")
    }

    /// Absent while a build is under way, and after one has failed.
    pub fn stamp(&self) -> PathBuf {
        self.folder.join("stamp")
    }

    /// Present while the script runs.
    fn running_mark(&self) -> PathBuf {
        self.folder.join("running")
    }

    pub fn state(&self) -> Option<State> {
        files::read_json(&self.folder.join("state.json")).ok()
    }

    pub fn was_interrupted(&self) -> bool {
        self.running_mark().exists()
    }

    pub fn note_success(&self, state: &State) -> Result<()> {
        files::write_json(&self.folder.join("state.json"), state)?;
        files::write_atomic(&self.stamp(), state.stamp())
    }

    /// Runs `build`, and leaves a mark if sortie or the script is killed meanwhile.
    pub fn marked(&self, build: impl FnOnce() -> Result<i32>) -> Result<i32> {
        files::write_atomic(&self.running_mark(), "")?;
        let status = build()?;
        if status < 128 {
            files::remove(&self.running_mark())?;
        }
        Ok(status)
    }

    /// Makes the tree ready for building `listing`, the files of `source`, into `prefix`.
    pub fn prepare(
        &self,
        system: System,
        source: &Path,
        listing: &Listing,
        prefix: &Path,
    ) -> Result<()> {
        #[derive(Serialize, Deserialize)]
        struct Prepared<L> {
            listing: L,
            prefix: PathBuf,
        }
        let record = self.folder.join("prepared.json");
        let prepared_at = modified(&record);
        let earlier: Option<Prepared<Listing>> = files::read_json(&record).ok();
        files::remove(&self.stamp())?;
        files::remove(&record)?;
        let earlier = earlier.filter(|earlier| {
            let mut changed = listing.changed_since(&earlier.listing);
            match system {
                System::Pip | System::Script | System::None => false,
                // A file that was put back from an older copy.
                System::CMake => !changed.any(|name| {
                    modified(&source.join(name)).is_some_and(|time| Some(time) < prepared_at)
                        && is_code(name)
                }),
                System::Make => !changed
                    .any(|name| is_makefile(name) || (is_header(name) && !self.tracks_headers())),
                System::Autotools => true,
            }
        });
        match &earlier {
            None => files::remove(&self.work())?,
            Some(earlier) => {
                self.remove_unfinished()?;
                if system == System::CMake && listing.changed_since(&earlier.listing).any(is_cmake)
                {
                    self.remove_cache_and_products()?;
                }
                if system != System::CMake && earlier.prefix != prefix {
                    self.remove_products_naming(&earlier.prefix)?;
                }
            }
        }
        fs_err::create_dir_all(self.work())?;
        if system != System::CMake {
            listing.copy(
                source,
                &self.work(),
                &earlier.map(|earlier| earlier.listing).unwrap_or_default(),
            )?;
        }
        files::write_json(&record, &Prepared { listing, prefix: prefix.to_owned() })
    }

    /// As `prepare`, for a source that never changes: a build that was stopped goes on.
    pub fn prepare_fixed(
        &self,
        system: System,
        source: &Path,
        environment: &Environment,
    ) -> Result<()> {
        let mark = self.folder.join("copied");
        let resumes =
            mark.exists() && matches!(system, System::CMake | System::Make | System::Autotools);
        files::remove(&self.stamp())?;
        files::remove(&mark)?;
        if resumes { self.remove_unfinished() } else { self.clear() }?;
        let copy = if system == System::CMake { self.source_copy() } else { self.work() };
        [&copy, &self.work()].into_iter().try_for_each(fs_err::create_dir_all)?;
        // With `-u`, only what a purge has taken is copied again.
        let cp = Command::new("cp", environment).args(["-RPu", "--preserve=timestamps"]);
        cp.arg(source.join(".")).arg(copy).read(LONGEST_COPY)?;
        files::write_atomic(&mark, "")
    }

    /// Removes all but the script and the log.
    pub fn clear(&self) -> Result<()> {
        let marks = ["copied", "prepared.json"].map(|name| self.folder.join(name));
        marks
            .iter()
            .chain([&self.work(), &self.source_copy()])
            .try_for_each(|path| files::remove(path))
    }

    fn files(&self) -> impl Iterator<Item = PathBuf> {
        let entries = WalkDir::new(self.work()).into_iter().flatten();
        entries.filter(|entry| entry.file_type().is_file()).map(walkdir::DirEntry::into_path)
    }

    fn tracks_headers(&self) -> bool {
        self.files().any(|path| path.extension().is_some_and(|ending| ending == "d"))
    }

    fn remove_unfinished(&self) -> Result<()> {
        let Some(began) = modified(&self.running_mark()) else { return Ok(()) };
        let written: Vec<_> = self
            .files()
            .filter_map(|path| Some((modified(&path).filter(|time| *time >= began)?, path)))
            .collect();
        let Some(last) = written.iter().map(|(time, _)| *time).max() else { return Ok(()) };
        written
            .iter()
            .filter(|(time, _)| *time + SUSPECT >= last)
            .try_for_each(|(_, path)| files::remove(path))
    }

    /// CMake keeps an option's old default, and the program of a target that is gone.
    fn remove_cache_and_products(&self) -> Result<()> {
        let work = self.work();
        let is_product = |path: &PathBuf| {
            let is_kept = |part: &std::ffi::OsStr| part == "CMakeFiles" || part == "_deps";
            let mut start = [0; 4];
            !path.strip_prefix(&work).is_ok_and(|inner| inner.iter().any(is_kept))
                && fs_err::File::open(path).and_then(|mut it| it.read_exact(&mut start)).is_ok()
                && [b"\x7fELF", b"!<ar"].contains(&&start)
        };
        files::remove(&work.join("CMakeCache.txt"))?;
        self.files().filter(is_product).try_for_each(|path| files::remove(&path))
    }

    /// make does not notice that the prefix, which is new for each build, was compiled in.
    fn remove_products_naming(&self, prefix: &Path) -> Result<()> {
        let name =
            memchr::memmem::Finder::new(prefix.file_name().unwrap_or_default().as_encoded_bytes());
        let mut bytes = Vec::new();
        for path in self.files().filter(|path| !is_makefile(&path.to_string_lossy())) {
            bytes.clear();
            fs_err::File::open(&path)?.read_to_end(&mut bytes)?;
            if name.find(&bytes).is_some() {
                files::remove(&path)?;
            }
        }
        Ok(())
    }
}

fn modified(path: &Path) -> Option<SystemTime> {
    std::fs::metadata(path).ok()?.modified().ok()
}

fn ending(name: &str) -> String {
    Path::new(name).extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

fn is_header(name: &str) -> bool {
    HEADER_ENDINGS.contains(&ending(name).as_str())
}

fn is_makefile(name: &str) -> bool {
    let file = name.rsplit('/').next().unwrap_or(name).to_lowercase();
    file.starts_with("make") || file.ends_with("makefile") || ending(name) == "mk"
}

fn is_cmake(name: &str) -> bool {
    name.ends_with("CMakeLists.txt") || ending(name) == "cmake"
}

fn is_code(name: &str) -> bool {
    !["md", "rst", "png", "pdf", "log", "out"].contains(&ending(name).as_str())
}
