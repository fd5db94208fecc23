//! What a prefix was built with, kept in it so that a later job's environment can be compared.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::binary::{Library, Loader};
use crate::diagnostic::Result;
use crate::host::{Environment, files};
use crate::modules::loaded_in;

const FILE: &str = ".sortie/built-with.json";
/// The programs of one package link much the same libraries.
const MOST_PROGRAMS: usize = 8;

#[derive(Debug, Serialize, Deserialize)]
pub struct BuiltWith {
    pub modules: Vec<String>,
    /// The folder that each library really lies in. A patched library stays in its folder.
    libraries: BTreeMap<String, PathBuf>,
}

impl BuiltWith {
    /// Notes in `prefix` what its `programs` load under `environment`, which is the build's.
    pub fn record(
        prefix: &Path,
        programs: impl Iterator<Item = PathBuf>,
        environment: &Environment,
    ) -> Result<()> {
        let loader = Loader::new(Path::new("/"), environment);
        let found = programs
            .filter_map(|program| loader.libraries(&program).ok())
            .take(MOST_PROGRAMS)
            .flatten();
        let own = prefix.canonicalize()?;
        let libraries =
            found.filter_map(|library| Some((library.name.clone(), folder_of(&library)?)));
        let libraries = libraries.filter(|(_, folder)| !folder.starts_with(&own)).collect();
        files::write_json(&prefix.join(FILE), &Self { modules: loaded_in(environment), libraries })
    }

    /// The record of the prefix that holds `program`, if sortie built it.
    pub(super) fn of(program: &Path) -> Option<Self> {
        let program = program.canonicalize().ok()?;
        program
            .ancestors()
            .skip(1)
            .take(3)
            .find_map(|prefix| files::read_json(&prefix.join(FILE)).ok())
    }

    /// The libraries that now come from elsewhere: each name, with the folders of then and now.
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
