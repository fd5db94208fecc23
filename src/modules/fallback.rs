//! Takes the cluster's default where a version that a shipped profile names is gone.

use indexmap::IndexMap;

use super::load::{LoadFailure, available_in, loaded_in, resolve};
use super::plan::{family, is_versioned, is_year};
use super::{LoadedModules, ModuleList};
use crate::diagnostic::{Error, Result};
use crate::host::{Document, Environment};

impl ModuleList {
    /// Loads the modules over `environment`. A mistake is shown where `written` names the module.
    pub fn load(&self, environment: &Environment, written: &Document) -> Result<LoadedModules> {
        let mut instead = IndexMap::<String, String>::new();
        let mut unloads = Vec::new();
        loop {
            let names = self.names.iter().map(|name| instead.get(name).unwrap_or(name).clone());
            let names = unloads.iter().cloned().chain(names);
            let list = Self { names: names.collect(), shipped: Vec::new(), ..self.clone() };
            let failure = match list.load_exactly(environment, written) {
                Ok(loaded) => return Ok(with_replacements(loaded, instead)),
                Err(failure) => failure,
            };
            // Environment Modules does not swap a version that the user's shell has loaded.
            let is_in_the_way = |old: &String| {
                let failed =
                    failure.name.as_ref().filter(|_| self.reset.is_none() && is_versioned(old));
                failed.is_some_and(|new| family(new) == family(old)) && !self.names.contains(old)
            };
            let old =
                loaded_in(environment).into_iter().find(is_in_the_way).map(|old| format!("-{old}"));
            if let Some(unload) = old.filter(|unload| !unloads.contains(unload)) {
                unloads.push(unload);
                continue;
            }
            let more = self.fallbacks(&failure, &instead);
            if more.is_empty() {
                return Err(self.blaming_profile(*failure, &instead));
            }
            instead.extend(more);
        }
    }

    /// The names to try next after `failure`, for versions that are not yet among those replaced.
    fn fallbacks(
        &self,
        failure: &LoadFailure,
        replaced: &IndexMap<String, String>,
    ) -> Vec<(String, String)> {
        let mut pins = Vec::from_iter(self.shipped.iter().filter(|it| !replaced.contains_key(*it)));
        let failed = pins.iter().copied().find(|name| failure.name.as_ref() == Some(name));
        let Some(name) = failed else {
            // A default may demand newer versions of the modules before it.
            pins.retain(|name| is_versioned(name) && !replaced.is_empty());
            return pins.into_iter().map(|name| (name.clone(), family(name).into())).collect();
        };
        let available = available_in(&failure.environment).unwrap_or_default();
        // A version that is still there fails for another reason, unless it does not suit a default.
        if available.contains(name) && replaced.is_empty() {
            return Vec::new();
        }
        let default = match is_versioned(name) {
            true => available.iter().map(|it| family(it)).find(|it| *it == family(name)),
            false => newest_year(name, &available),
        };
        Vec::from_iter(default.map(|default| (name.clone(), default.to_owned())))
    }

    fn blaming_profile(&self, failure: LoadFailure, replaced: &IndexMap<String, String>) -> Error {
        let is_meant = |name: &&String| failure.name.as_ref() == replaced.get(*name).or(Some(name));
        match self.shipped.iter().find(is_meant) {
            Some(name) => failure.error.hint(format!(
                "sortie's profile of this site asks for `{name}`, and may be out of date; \
                 list the right `modules` under `[toolchain.default]` in the recipe"
            )),
            None if replaced.is_empty() => failure.error,
            None => failure.error.hint(format!(
                "the cluster no longer has `{}`, so its default versions were loaded first",
                replaced.keys().next().map_or("", String::as_str)
            )),
        }
    }
}

/// A stack that is named by its year has no default.
fn newest_year<'a>(name: &str, available: &'a [String]) -> Option<&'a str> {
    available.iter().map(String::as_str).filter(|it| is_year(it)).max().filter(|_| is_year(name))
}

fn with_replacements(loaded: LoadedModules, instead: IndexMap<String, String>) -> LoadedModules {
    let exact = |(asked, name): (String, String)| {
        let taken = resolve(&name, &loaded.all).ok()?;
        (taken != asked).then(|| (asked, taken.to_owned()))
    };
    LoadedModules { replaced: instead.into_iter().filter_map(exact).collect(), ..loaded }
}
