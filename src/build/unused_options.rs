//! Options that a recipe gives and that its CMake project never reads, such as a renamed GPU switch.
//!
//! CMake names them only when it first configures a folder, so the list is kept with the build.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use super::manifest::OWN;
use super::read_stored;
use super::step::BuildStep;
use crate::diagnostic::{Error, OkOrLog, Result, nearest};
use crate::host::files;
use crate::recipe::FILE_NAME;

const FILE: &str = "unused-options.json";
const HEADING: &str = "Manually-specified variables were not used by the project:";
/// How much of a log is read. The output of configuring is at its start.
const LOG_BYTES: u64 = 16 << 20;
/// A recipe for several backends sets `CMAKE_NAME_*` for these names, and no build uses them all.
const PER_LANGUAGE: [&str; 6] = ["C", "CXX", "CUDA", "HIP", "Fortran", "POLICY"];

/// Each unused option, with the project's option whose name is nearest.
#[derive(Default, serde::Serialize, serde::Deserialize)]
struct UnusedOptions {
    options: BTreeMap<String, Option<String>>,
}

fn start_of(file: &Path) -> String {
    let mut bytes = Vec::new();
    fs_err::File::open(file).and_then(|it| it.take(LOG_BYTES).read_to_end(&mut bytes)).ok_or_log();
    String::from_utf8_lossy(&bytes).into_owned()
}

impl BuildStep {
    /// Reads the unused options from the log, if CMake has configured a fresh folder.
    pub(super) fn note_unused_options(&self, is_fresh: bool) -> Result<()> {
        if !is_fresh || self.node.package.options.is_empty() {
            return Ok(());
        }
        let log = start_of(&self.tree.log());
        let lines = log.split(HEADING).skip(1).flat_map(|rest| {
            rest.lines()
                .map(str::trim)
                .skip_while(|line| line.is_empty())
                .take_while(|line| !line.is_empty())
        });
        let cache = std::cell::LazyCell::new(|| start_of(&self.tree.work().join("CMakeCache.txt")));
        let near = |name: &str| {
            let entries = cache.lines().filter_map(|line| line.split_once('=')?.0.split_once(':'));
            let offered =
                entries.filter(|(_, kind)| ["BOOL", "STRING", "PATH", "FILEPATH"].contains(kind));
            nearest(name, offered.map(|(name, _)| name)).map(|near| near.to_string())
        };
        let options = lines.map(|name| (name.to_owned(), near(name))).collect();
        files::write_json(&self.tree.folder.join(FILE), &UnusedOptions { options })
    }

    /// A downloaded package's build folder is removed, so `own`, in its prefix, gets the list too.
    pub(super) fn keep_unused_options(&self, own: &Path) -> Result<()> {
        let noted = self.tree.folder.join(FILE);
        if noted.exists() {
            fs_err::copy(noted, own.join(FILE))?;
        }
        Ok(())
    }

    /// A warning for each unused option that the recipe itself sets.
    pub(super) fn unused_options(&self, prefix: &Path) -> Vec<Error> {
        let node = &self.node;
        let lists = [self.tree.folder.join(FILE), prefix.join(OWN).join(FILE)];
        let read = || lists.iter().find_map(|file| read_stored::<UnusedOptions>(file));
        let unused = (!node.package.options.is_empty()).then(read).flatten().unwrap_or_default();
        let warning = |written: &String| {
            let name = written.trim_start_matches("-D").split(':').next()?;
            let near = unused.options.get(name)?;
            let language = name.strip_prefix("CMAKE_").and_then(|rest| rest.split('_').next());
            let place = node.document.locate(&["options", written]);
            let place = place.filter(|place| place.file.ends_with(FILE_NAME))?;
            let hint = near
                .as_ref()
                .map_or("check its name against the project's, or leave it out".into(), |near| {
                    format!("did you mean `{near}`?")
                });
            let message = format!(
                "the option `{name}` has no effect: the CMake files of {} never read it",
                node.name
            );
            (!language.is_some_and(|it| PER_LANGUAGE.contains(&it)))
                .then(|| Error::new(message).at(place).hint(hint))
        };
        node.package.options.keys().filter_map(warning).collect()
    }
}
