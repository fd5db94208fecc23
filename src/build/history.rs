//! What a project built last. It explains each rebuild, and tells `clean` what is in use.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::Store;
use super::inputs::{BuildInputs, REVISION};
use super::store::PROJECTS;
use crate::diagnostic::Result;
use crate::host::{Digest, Lock, files};

/// The stored record of one project in one store.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    pub project: PathBuf,
    /// The folders that hold the project's runs.
    pub runs: Vec<PathBuf>,
    /// The names of the store's folders that those runs may need, or `None` if that is not known.
    pub held: Option<BTreeSet<String>>,
    /// The keys name the package, the site, the toolchain and the GPUs.
    pub builds: IndexMap<String, LatestBuild>,
    /// The sources that were fetched last, by package and site.
    pub sources: IndexMap<String, PathBuf>,
    /// Each test that has passed, with the site and the prefix.
    pub passed: Vec<String>,
    /// What build jobs have told the login node, and the checksums of archives on this machine.
    pub facts: IndexMap<String, serde_json::Value>,
}

/// The last build of a package for one site, toolchain and set of GPUs.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LatestBuild {
    pub name: String,
    pub inputs: BuildInputs,
    /// The prefix, and then the other folders of the store that the build uses.
    pub folders: Vec<PathBuf>,
}

impl History {
    fn file(store: &Store, project: &Path) -> PathBuf {
        let hash = Digest::default().add(project.as_os_str().as_encoded_bytes()).short();
        store.root.join(PROJECTS).join(format!("{hash}.json"))
    }

    pub fn lock(store: &Store, project: &Path) -> Result<Lock> {
        store.lock(&Self::file(store, project), "another build of this project")
    }

    /// A file that is damaged counts as empty, and one of a newer format is refused.
    pub fn read(store: &Store, project: &Path) -> Result<Self> {
        let file = Self::file(store, project);
        let empty = || Self { project: project.to_owned(), ..Self::default() };
        super::read_stored(&file).map_or_else(|| files::refuse_newer(&file).map(|()| empty()), Ok)
    }

    /// Applies `change`, which says whether it changed anything, here and in the file.
    pub fn update(&mut self, store: &Store, change: impl Fn(&mut Self) -> bool) -> Result<()> {
        if !change(self) {
            return Ok(());
        }
        let _lock = Self::lock(store, &self.project)?;
        *self = Self::read(store, &self.project)?;
        change(self);
        fs_err::create_dir_all(store.root.join(PROJECTS))?;
        files::write_json(&Self::file(store, &self.project), self)
    }

    /// Returns whether `folder` is new.
    pub fn add_runs_folder(&mut self, folder: &Path) -> bool {
        self.add_held(&BTreeSet::new());
        let is_new = !self.runs.iter().any(|known| known == folder);
        self.runs.extend(is_new.then(|| folder.to_owned()));
        is_new
    }

    /// Returns whether any of `names` is new.
    pub fn add_held(&mut self, names: &BTreeSet<String>) -> bool {
        // The list can be complete only if it starts before the project's first run.
        if self.runs.is_empty() {
            self.held.get_or_insert_default();
        }
        let held = self.held.as_mut().filter(|held| !names.is_subset(held));
        held.map(|held| held.extend(names.iter().cloned())).is_some()
    }

    /// The revision of the last build under `key`, unless that was the first revision.
    pub fn revision(&self, key: &str) -> Option<u32> {
        self.builds.get(key)?.inputs.get(REVISION)?.parse().ok()
    }

    /// How `inputs` differ from those of the last build under `key`, or of the same package.
    pub fn reason(&self, key: &str, name: &str, inputs: &BuildInputs) -> String {
        let Some(last) =
            self.builds.get(key).or(self.builds.values().rfind(|build| build.name == name))
        else {
            return "first build".into();
        };
        let names: indexmap::IndexSet<&String> = inputs.keys().chain(last.inputs.keys()).collect();
        let changed: Vec<&str> = names
            .into_iter()
            .filter(|name| inputs.get(*name) != last.inputs.get(*name))
            .filter(|name| *name != REVISION)
            .map(String::as_str)
            .collect();
        match changed.is_empty() {
            true => "its last build is missing or incomplete".into(),
            false => format!("{} changed", changed.join(", ")),
        }
    }
}
