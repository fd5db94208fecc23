//! The folder in which one configuration of a package is built again and again.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use super::copy::TreeNotes;
use super::outside::{self, OutsideInputs};
use super::plan::FinishedBuild;
use super::read_stored;
use super::step::BuildStep;
use crate::diagnostic::Result;
use crate::host::{Command, Digest, Environment, files};
use crate::recipe::System;
use crate::snapshot::key_of;

/// Whatever a killed build wrote this shortly before its end may be unfinished.
const SUSPECT: Duration = Duration::from_secs(60);
const LONGEST_COPY: Duration = Duration::from_secs(4 * 3600);
pub const WORK: &str = "work";
const SOURCE: &str = "source";
const STATE: &str = "state.json";
/// Holds `TreeNotes`. It is absent while the copy or the build is being changed.
pub const NOTES: &str = "notes.json";
/// Present while the script runs.
const RUNNING: &str = "running";

/// The folder with a package's copy of the source, its build files, its script and its log.
#[derive(Default)]
pub struct Tree {
    pub folder: PathBuf,
}

/// The last build that succeeded.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TreeState {
    pub source: String,
    pub products: String,
    pub prefix: PathBuf,
}

impl TreeState {
    pub fn of(step: &BuildStep, products: String, prefix: &Path) -> Self {
        Self { source: step.inputs["source"].clone(), products, prefix: prefix.to_owned() }
    }

    pub fn finished(&self, searched: Vec<String>) -> FinishedBuild {
        FinishedBuild { prefix: self.prefix.clone(), searched, stamp: Some(self.stamp()) }
    }

    /// What the stamp holds. Tests that run in a build folder read the copy of the source too.
    fn stamp(&self) -> String {
        Digest::default().add(&self.products).add(&self.source).short()
    }
}

/// The name, in a tree, of the copy of the source. CMake alone builds beside it, and not in it.
pub fn copy_name(system: System) -> &'static str {
    if system == System::CMake { SOURCE } else { WORK }
}

impl Tree {
    /// Where the commands run.
    pub fn work(&self) -> PathBuf {
        self.folder.join(WORK)
    }

    pub fn copy(&self, system: System) -> PathBuf {
        self.folder.join(copy_name(system))
    }

    pub fn script(&self) -> PathBuf {
        self.folder.join("build.sh")
    }

    pub fn log(&self) -> PathBuf {
        self.folder.join("build.log")
    }

    /// The stamp is absent while a build is under way, and after one has failed.
    pub fn stamp(&self) -> PathBuf {
        self.folder.join("stamp")
    }

    pub fn state(&self) -> Option<TreeState> {
        read_stored(&self.folder.join(STATE))
    }

    pub fn notes(&self) -> Option<TreeNotes> {
        read_stored(&self.folder.join(NOTES))
    }

    pub fn write_notes(&self, notes: &TreeNotes) -> Result<()> {
        files::write_compact_json(&self.folder.join(NOTES), notes)
    }

    pub fn outside(&self) -> Option<OutsideInputs> {
        read_stored(&self.folder.join(outside::FILE))
    }

    pub fn note_outside(&self, outside: &OutsideInputs) -> Result<()> {
        files::write_compact_json(&self.folder.join(outside::FILE), outside)
    }

    /// Fails if a newer release has built here.
    pub fn refuse_newer(&self) -> Result<()> {
        let own = [STATE, outside::FILE, NOTES].map(|name| self.folder.join(name));
        own.iter().try_for_each(|file| files::refuse_newer(file))
    }

    /// Removes the stamp and the notes, before the tree is changed.
    pub fn forget_success(&self) -> Result<()> {
        files::remove(&self.stamp()).and_then(|()| files::remove(&self.folder.join(NOTES)))
    }

    pub fn note_success(&self, state: &TreeState) -> Result<()> {
        files::write_json(&self.folder.join(STATE), state)?;
        files::write_atomic(&self.stamp(), state.stamp())
    }

    /// Runs `build`, and leaves a mark if sortie or the script is killed meanwhile.
    pub fn marked(&self, build: impl FnOnce() -> Result<i32>) -> Result<i32> {
        files::write_atomic(&self.folder.join(RUNNING), "")?;
        let status = build()?;
        if status < 128 {
            files::remove(&self.folder.join(RUNNING))?;
        }
        Ok(status)
    }

    /// Makes the tree ready for a source that never changes. A build that was stopped goes on, if
    /// it `may_resume`.
    pub fn prepare_fixed(
        &self,
        system: System,
        source: &Path,
        may_resume: bool,
        environment: &Environment,
    ) -> Result<()> {
        let mark = self.folder.join("copied");
        let resumes = may_resume && mark.exists() && system.is_incremental();
        files::remove(&self.stamp())?;
        files::remove(&mark)?;
        if resumes { self.remove_unfinished() } else { self.clear() }?;
        let copy = self.copy(system);
        [&copy, &self.work()].into_iter().try_for_each(fs_err::create_dir_all)?;
        // With `-u`, only what a purge has taken is copied again.
        let cp = Command::new("cp", environment).args(["-RPu", "--preserve=timestamps"]);
        cp.arg(source.join(".")).arg(&copy).read(LONGEST_COPY)?;
        Command::new("chmod", environment).args(["-R", "u+w"]).arg(copy).read(LONGEST_COPY)?;
        files::write_atomic(&mark, "")
    }

    /// Removes all but the script, the log, and the note of the last success.
    pub fn clear(&self) -> Result<()> {
        let names = [NOTES, "stamp", "copied", "prepared.json", outside::FILE, WORK, SOURCE];
        names.iter().try_for_each(|name| files::remove(&self.folder.join(name)))
    }

    /// The files of the copy and the build, by their paths from the tree's folder. None is opened.
    pub fn files(&self) -> Vec<String> {
        let walk = |top| {
            let is_repository =
                |it: &walkdir::DirEntry| it.depth() == 1 && it.file_name() == ".git";
            WalkDir::new(self.folder.join(top))
                .into_iter()
                .filter_entry(move |it| !is_repository(it))
        };
        let entries =
            walk(WORK).chain(walk(SOURCE)).flatten().filter(|it| !it.file_type().is_dir());
        entries.filter_map(|it| Some(key_of(it.path().strip_prefix(&self.folder).ok()?))).collect()
    }

    fn remove_unfinished(&self) -> Result<()> {
        let Some(began) = modified(&self.folder.join(RUNNING)) else { return Ok(()) };
        let files = WalkDir::new(self.work()).into_iter().flatten();
        let written: Vec<_> = (files.filter(|entry| entry.file_type().is_file()))
            .map(walkdir::DirEntry::into_path)
            .filter_map(|path| Some((modified(&path).filter(|time| *time >= began)?, path)))
            .collect();
        let Some(last) = written.iter().map(|(time, _)| *time).max() else { return Ok(()) };
        written
            .iter()
            .filter(|(time, _)| *time + SUSPECT >= last)
            .try_for_each(|(_, path)| files::remove(path))
    }
}

fn modified(path: &Path) -> Option<SystemTime> {
    std::fs::metadata(path).ok()?.modified().ok()
}
