//! Loads modules in a shell of their own, and checks that the right ones ended up loaded.

use std::time::Duration;

use indexmap::IndexMap;

use super::ModuleList;
use super::plan::{FIND_MODULE, family, is_versioned, stem};
use crate::diagnostic::text::quoted_list;
use crate::diagnostic::{Error, OkOrLog, Result, nearest};
use crate::host::{Command, Document, Environment, shell};

/// Loading modules with a cold cache on a busy file system can take minutes.
pub(super) const TIMEOUT: Duration = Duration::from_secs(300);

/// The result of loading a `ModuleList`.
#[derive(Debug, Clone)]
pub struct LoadedModules {
    /// The list with each name as it resolved, so that a job gets the same versions.
    pub pinned: ModuleList,
    /// Every module that is loaded, also those that others brought in.
    pub all: Vec<String>,
    /// Each version of a shipped profile that could not be had, and the module that took its place.
    pub replaced: IndexMap<String, String>,
    pub environment: Environment,
}

/// The loaded modules that can affect a build. sortie's own is left out, so an upgrade rebuilds nothing.
pub fn loaded_in(environment: &Environment) -> Vec<String> {
    names_in(environment.get("LOADEDMODULES").unwrap_or_default())
}

/// As `loaded_in`, for a value of `LOADEDMODULES`.
pub fn names_in(list: &str) -> Vec<String> {
    let is_own = |name: &str| family(name).eq_ignore_ascii_case(env!("CARGO_PKG_NAME"));
    list.split(':').filter(|name| !name.is_empty() && !is_own(name)).map(str::to_owned).collect()
}

/// Each loaded module and its file, where the module system tells it.
pub(super) fn files_in(environment: &Environment) -> impl Iterator<Item = (&str, &str)> {
    let list = |name| environment.get(name).into_iter().flat_map(|it| it.split(':'));
    list("LOADEDMODULES").zip(list("_LMFILES_"))
}

pub(super) fn listed_in(environment: &Environment) -> Vec<String> {
    let names = environment.get("LOADEDMODULES").unwrap_or_default().split(':');
    names.filter(|name| !name.is_empty()).map(str::to_owned).collect()
}

/// Why a list of modules did not load.
pub(super) struct LoadFailure {
    /// The first module that is not loaded in the end, if there is one.
    pub name: Option<String>,
    /// The environment at the point of the failure.
    pub environment: Environment,
    pub error: Error,
}

impl ModuleList {
    /// Loads exactly the modules that are named. A mistake is shown where `written` names the module.
    pub(super) fn load_exactly(
        &self,
        environment: &Environment,
        written: &Document,
    ) -> Result<LoadedModules, Box<LoadFailure>> {
        self.load_as_listed(environment, written).or_else(|failure| {
            let (shorter, replacing) = self.with_siblings_replaced();
            let retried =
                (!replacing.is_empty()).then(|| shorter.load_as_listed(environment, written));
            // The retry counts only if the name is loaded as written, and so is a version and not a
            // folder.
            let are_versions =
                |loaded: &LoadedModules| replacing.last().is_some_and(|it| loaded.all.contains(it));
            retried.and_then(Result::ok).filter(are_versions).ok_or(failure)
        })
    }

    fn load_as_listed(
        &self,
        base: &Environment,
        written: &Document,
    ) -> Result<LoadedModules, Box<LoadFailure>> {
        let failure = |name: Option<&String>, environment: &Environment, error| {
            Box::new(LoadFailure { name: name.cloned(), environment: environment.clone(), error })
        };
        let (after, stderr, succeeded) = match self.changes_nothing() {
            true => (base.clone(), String::new(), true),
            false => self.run(base).map_err(|error| failure(None, base, error))?,
        };
        let (all, listed) = (loaded_in(&after), listed_in(&after));
        let mut pinned = Self { reset: self.reset, ..Self::default() };
        for name in &self.names {
            if !self.wanted().any(|wanted| wanted == name) {
                pinned.names.push(name.clone());
                continue;
            }
            let place = || written.locate_text(name).filter(|place| place.text.contains(name));
            match resolve(name, &listed) {
                Ok(resolved) => pinned.names.push(resolved.to_owned()),
                Err(error) => pinned.names.push(behind_alias(name, &after).ok_or_else(|| {
                    let error = error.unwrap_or_else(|| not_loaded(name, succeeded, &after));
                    failure(Some(name), &after, error.at(place()).quoting(&stderr))
                })?),
            }
        }
        if !succeeded {
            let error = error!("loading {} failed", quoted_list(&self.names))
                .quoting(stderr)
                .hint("try the same `module load` commands by hand");
            return Err(failure(None, &after, error));
        }
        if self.reset.is_none() {
            let kept = loaded_in(base).into_iter().filter(|name| all.contains(name));
            pinned.inherited = kept.filter(|name| !pinned.names.contains(name)).collect();
        }
        Ok(LoadedModules { pinned, all, replaced: IndexMap::new(), environment: after })
    }

    fn run(&self, environment: &Environment) -> Result<(Environment, String, bool)> {
        let script = format!("exec 3>&1 1>&2\ntrap 'env -0 >&3' EXIT\nset -e\n{}", self.loading());
        let output = bash(&script, environment).output(TIMEOUT)?;
        Ok((parse_env(&output.stdout), output.stderr.clone(), output.succeeded()))
    }
}

/// Reads the output of `env -0`.
pub(super) fn parse_env(text: &str) -> Environment {
    text.split_terminator('\0').filter_map(|entry| entry.split_once('=')).collect()
}

pub(super) fn bash(script: &str, environment: &Environment) -> Command {
    Command::new("bash", environment).env("LMOD_PAGER", "None").args(["-c", script])
}

/// Finds the loaded module that `name` means. The error is `None` when nothing like it is loaded.
pub(super) fn resolve<'a>(name: &str, loaded: &'a [String]) -> Result<&'a str, Option<Error>> {
    let stem = stem(name);
    let is_suffix = |rest: &str| {
        rest.is_empty()
            || rest.starts_with('/')
            || (stem.contains('/') && rest.starts_with(['.', '-']))
    };
    let matches_name = |module: &&String| module.strip_prefix(stem).is_some_and(is_suffix);
    let found = loaded.iter().rfind(matches_name);
    let other =
        loaded.iter().find(|module| Some(*module) != found && family(module) == family(name));
    match (found, other) {
        (Some(found), None) => Ok(found),
        // Folders such as `tools/a` and `tools/b` hold unrelated modules; versions start with a digit.
        (Some(found), Some(other)) if !is_versioned(other) => Ok(found),
        (Some(found), Some(other)) => {
            Err(Some(error!("modules `{found}` and `{other}` are both loaded").hint(format!(
                "unload one first, with `module unload {other}` or the entry `-{other}`"
            ))))
        }
        (None, Some(other)) => {
            Err(Some(error!("module `{name}` was asked for, but `{other}` was loaded").hint(
                format!("name `{other}` if it will do, or see `module avail {}`", family(name)),
            )))
        }
        (None, None) => Err(None),
    }
}

/// Finds the loaded module that an alias such as `gcc/stable` stands for. A version number that loads
/// another version does not count as an alias.
fn behind_alias(name: &str, environment: &Environment) -> Option<String> {
    let show = format!("{FIND_MODULE}module show {} 2>&1", shell::quote(name));
    let shown =
        (!is_versioned(name)).then(|| bash(&show, environment).read(TIMEOUT))?.ok_or_log()?;
    let is_shown =
        |file: &str| shown.lines().any(|line| line.trim().strip_suffix(':') == Some(file));
    let (module, _) = files_in(environment).find(|(_, file)| is_shown(file))?;
    Some(module.to_owned())
}

/// The modules that can be loaded next, without aliases, or `None` if there is no module system.
pub(super) fn available_in(environment: &Environment) -> Option<Vec<String>> {
    let listing = format!("{FIND_MODULE}type module >/dev/null && module -t avail 2>&1");
    let listing = bash(&listing, environment).read(TIMEOUT).ok_or_log()?;
    let modules =
        listing.lines().filter(|line| !line.ends_with([':', '/']) && !line.contains("(@"));
    Some(modules.filter_map(|line| line.split(['(', ' ']).next()).map(str::to_owned).collect())
}

pub(super) fn not_loaded(name: &str, succeeded: bool, environment: &Environment) -> Error {
    let Some(available) = available_in(environment) else {
        return error!("module `{name}` is needed, but this machine has no `module` command")
            .hint("put modules under `[on.SITE]`, so that they apply only on that cluster")
            .hint("to see what would run on a cluster that you are not on, add `--dry-run`");
    };
    if succeeded {
        return error!("module `{name}` is not loaded in the end, although `module` succeeded")
            .hint("a later module may have replaced it or made it inactive: check their order and versions");
    }
    let available = Vec::from_iter(available.iter().map(String::as_str));
    let error = error!("cannot load module `{name}`").breaking("missing-module");
    let versions: Vec<&str> =
        available.iter().copied().filter(|other| family(other) == family(name)).collect();
    let families = available.iter().map(|other| family(other));
    if versions.contains(&name) {
        error.hint("it exists: see above for what it conflicts with or needs first")
    } else if !versions.is_empty() {
        error.hint(format!("the versions here are {}", quoted_list(versions)))
    } else if let Some(near) = nearest(name, available.iter().copied().chain(families)) {
        error.hint(format!("did you mean `{near}`?"))
    } else {
        let family = family(name);
        error.hint(format!("look for it with `module spider {family}` or `module avail {family}`"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_answered_by_its_own_versions_only() {
        let loaded = ["gcc-native/13.2", "rocm/6.3.4", "tools/a", "tools/b"].map(String::from);
        for (name, answer) in
            [("rocm", "rocm/6.3.4"), ("rocm/6.3", "rocm/6.3.4"), ("tools/a", "tools/a")]
        {
            assert_eq!(resolve(name, &loaded).unwrap(), answer);
        }
        assert!(resolve("gcc", &loaded).unwrap_err().is_none());
        assert!(resolve("rocm/6.0.3", &loaded).unwrap_err().is_some());
    }
}
