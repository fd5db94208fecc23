//! What a project built last. It tells why a package is built again, and `clean` what is in use.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::Store;
use super::store::PROJECTS;
use crate::diagnostic::Result;
use crate::host::{Digest, files};

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    pub project: PathBuf,
    /// The folders that hold its runs.
    pub runs: Vec<PathBuf>,
    /// The names of the store's folders that those runs may need. `None` if that is not known.
    pub held: Option<BTreeSet<String>>,
    /// By package, site, toolchain and GPUs.
    pub builds: IndexMap<String, Build>,
    /// The sources that it fetched last, by package and site.
    pub sources: IndexMap<String, PathBuf>,
    /// Each test that has passed, with the site and the prefix.
    pub passed: Vec<String>,
    /// What build jobs have told the login node, and the checksums of archives on this machine.
    pub facts: IndexMap<String, serde_json::Value>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Build {
    pub name: String,
    pub inputs: IndexMap<String, String>,
    /// Its prefix first, and then the other folders of the store that it uses.
    pub folders: Vec<PathBuf>,
}

impl History {
    pub fn file(store: &Store, project: &Path) -> PathBuf {
        let hash = Digest::default().add(project.as_os_str().as_encoded_bytes()).short();
        store.root.join(PROJECTS).join(format!("{hash}.json"))
    }

    /// One that is damaged counts as empty, and one of a newer format is refused.
    pub fn read(store: &Store, project: &Path) -> Result<Self> {
        let file = Self::file(store, project);
        let empty = || Self { project: project.to_owned(), ..Self::default() };
        files::read_json(&file).or_else(|_| files::refuse_newer(&file).map(|()| empty()))
    }

    /// Applies `change`, which says whether it changed anything, here and in the file.
    pub fn update(&mut self, store: &Store, change: impl Fn(&mut Self) -> bool) -> Result<()> {
        if !change(self) {
            return Ok(());
        }
        let file = Self::file(store, &self.project);
        let _lock = store.lock(&file, "another build of this project")?;
        *self = Self::read(store, &self.project)?;
        change(self);
        fs_err::create_dir_all(store.root.join(PROJECTS))?;
        files::write_json(&file, self)
    }

    /// How `inputs` differ from those of the last build under `key`, or of the same package.
    pub fn reason(&self, key: &str, name: &str, inputs: &IndexMap<String, String>) -> String {
        let Some(last) =
            self.builds.get(key).or(self.builds.values().rfind(|build| build.name == name))
        else {
            return "first build".into();
        };
        let names: indexmap::IndexSet<&String> = inputs.keys().chain(last.inputs.keys()).collect();
        let changed: Vec<&str> = names
            .into_iter()
            .filter(|name| inputs.get(*name) != last.inputs.get(*name))
            .filter(|name| *name != super::fixed::REVISION)
            .map(String::as_str)
            .collect();
        match changed.is_empty() {
            true => "its last build is missing or incomplete".into(),
            false => format!("{} changed", changed.join(", ")),
        }
    }
}
