//! Records in a prefix what it was built with, so that the environment of a later job can be compared.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::binary::{Library, Loader};
use crate::diagnostic::{OkOrLog, Result};
use crate::host::{Environment, files};
use crate::modules::loaded_in;

const FILE: &str = ".sortie/built-with.json";
/// A few programs are enough to read, since those of one package link much the same libraries.
const MOST_PROGRAMS: usize = 8;

/// The modules and libraries that a build had.
#[derive(Debug, Serialize, Deserialize)]
pub struct BuiltWith {
    pub modules: Vec<String>,
    /// The folder of each library, with links resolved. Only the folder counts, since a patch release
    /// stays in it.
    libraries: BTreeMap<String, PathBuf>,
}

impl BuiltWith {
    /// Notes in `prefix` what its `programs` load under `environment`, which is the build's.
    pub fn record(
        prefix: &Path,
        programs: impl Iterator<Item = PathBuf>,
        environment: &Environment,
    ) -> Result<()> {
        let loader = Loader::new(environment);
        let found = programs.filter_map(|program| loader.libraries(&program).ok());
        let found = found.take(MOST_PROGRAMS).flatten();
        let own = prefix.canonicalize()?;
        let libraries =
            found.filter_map(|library| Some((library.name.clone(), folder_of(&library)?)));
        let libraries = libraries.filter(|(_, folder)| !folder.starts_with(&own)).collect();
        files::write_json(&prefix.join(FILE), &Self { modules: loaded_in(environment), libraries })
    }

    /// The record of the prefix that holds `program`, if sortie built it.
    pub(super) fn of(program: &Path) -> Option<Self> {
        let program = program.canonicalize().ok()?;
        let mut files = program.ancestors().skip(1).take(3).map(|prefix| prefix.join(FILE));
        files.find_map(|file| file.exists().then(|| files::read_json(&file).ok_or_log())?)
    }

    /// Returns the libraries that now load from elsewhere: the name, the old folder and the new one.
    pub(super) fn moved<'a>(&'a self, now: &'a [Library]) -> Vec<(&'a str, &'a Path, PathBuf)> {
        let moved = |library: &'a Library| {
            let (then, now) = (self.libraries.get(&library.name)?, folder_of(library)?);
            (*then != now).then_some((library.name.as_str(), then.as_path(), now))
        };
        now.iter().filter_map(moved).collect()
    }
}

fn folder_of(library: &Library) -> Option<PathBuf> {
    Some(library.path.as_ref()?.canonicalize().ok()?.parent()?.to_owned())
}
