//! Loads modules and asks MPI, each once in a call. Where only compute nodes have modules and
//! compilers, a build job stores the answers in the history, and the login node reads them there.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use indexmap::IndexMap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{BuildContext, encoding};
use crate::diagnostic::text::quoted_list;
use crate::diagnostic::{OkOrLog, Result, console};
use crate::host::{Digest, Document, Environment, look, secrets, shell};
use crate::job::MpiInUse;
use crate::modules::{LoadedModules, ModuleList, family, is_versioned, loaded_in, purged_from};
use crate::site::{MpiKind, Toolchain};

/// Each build adds a few answers to the history, and the oldest are dropped.
const MOST_FACTS: usize = 2000;

/// Finds out what the site's modules, compilers and MPI are.
pub struct Prober<'a> {
    pub(super) context: Rc<BuildContext<'a>>,
    loaded: Vec<(ModuleList, Option<Rc<LoadedModules>>)>,
    mpis: HashMap<String, Option<MpiInUse>>,
}

/// What loading a list of modules changes. It holds no other variable, since those may be secret.
#[derive(Serialize, Deserialize)]
struct ModuleEffect {
    names: Vec<String>,
    inherited: Vec<String>,
    all: Vec<String>,
    #[serde(default)]
    replaced: IndexMap<String, String>,
    /// The modules' files, each after its state, by which a login node can tell that one has changed.
    #[serde(default)]
    files: Vec<(String, PathBuf)>,
    /// Each variable's new value, cut where its old value stood.
    variables: Vec<(String, Vec<String>)>,
}

impl<'a> Prober<'a> {
    pub(super) fn new(context: &Rc<BuildContext<'a>>) -> Self {
        Self { context: Rc::clone(context), loaded: Vec::new(), mpis: HashMap::new() }
    }

    /// Returns `None` where the modules cannot be loaded, and no build job has loaded them yet.
    pub(super) fn load(
        &mut self,
        list: &ModuleList,
        written: &Document,
    ) -> Result<Option<Rc<LoadedModules>>> {
        if let Some((_, loaded)) = self.loaded.iter().find(|(other, _)| other == list) {
            return Ok(loaded.clone());
        }
        let (site, is_dry_run) = (self.context.site, self.context.is_dry_run());
        let loaded = match self.context.lacks_modules() || (is_dry_run && !site.is_here()) {
            true => self.recall_modules(list),
            false => match list.load(self.context.environment, written) {
                Ok(loaded) => self.store_modules(list, &loaded).map(|()| Some(Rc::new(loaded)))?,
                // This may be another cluster than the profile's, which a dry run must allow.
                Err(error) if is_dry_run && !site.is_recognised() => {
                    console::warn(&error);
                    None
                }
                Err(error) => return Err(error),
            },
        };
        for (asked, taken) in loaded.iter().flat_map(|loaded| &loaded.replaced) {
            console::note_once(format!(
                "the profile of {} names module {asked}, which cannot be had; using the cluster's default, {taken}",
                site.name
            ));
        }
        self.loaded.push((list.clone(), loaded.clone()));
        Ok(loaded)
    }

    /// Names the user's own modules that `list`, of `toolchain`, unloads.
    pub(super) fn note_purged(&mut self, list: &ModuleList, toolchain: &str, written: &Document) {
        let shell = self.context.environment;
        let is_new = self.loaded.iter().all(|(other, _)| other != list);
        let Some(reset) = list.reset.filter(|_| is_new && !loaded_in(shell).is_empty()) else {
            return;
        };
        // The caller loads the list again, and reports a failure then.
        let Some(Some(loaded)) = self.load(list, written).ok_or_log() else { return };
        let mut purged = purged_from(shell, &loaded.all);
        // A profile chooses among such modules as `partition/L` and `partition/G` to suit the job's nodes.
        purged.retain(|name| {
            is_versioned(name) || list.shipped.iter().all(|it| family(it) != family(name))
        });
        if purged.is_empty() {
            return;
        }
        let mut with_them = list.clone();
        with_them.add_exact(&purged);
        let advice = match with_them.load(shell, written).ok_or_log() {
            Some(_) => {
                let flags = shell::join(purged.iter().flat_map(|name| ["--module", name]));
                format!("to build and run with what you had loaded, add `{flags}`")
            }
            None => "`--module NAME` keeps one, but these do not all suit that toolchain; \
                     `sortie site show` lists others, for `--toolchain`"
                .into(),
        };
        console::note_once(format!(
            "toolchain `{toolchain}` starts with `module {reset}`, and so leaves out your {}\n{advice}",
            quoted_list(&purged)
        ));
    }

    pub(super) fn find_mpi(
        &mut self,
        toolchain: &Toolchain,
        kind: Option<MpiKind>,
        environment: &Environment,
    ) -> Result<Option<MpiInUse>> {
        let wrappers = ["mpicc", "mpiexec"].map(|name| environment.which(name));
        let key = format!("{:?}", (&toolchain.mpi, &toolchain.cc, kind, wrappers));
        if let Some(found) = self.mpis.get(&key) {
            return Ok(found.clone());
        }
        let question =
            |kind| encoding::mpi_search(toolchain, kind, environment.get("LOADEDMODULES"));
        let found = match self.recall::<MpiInUse>(&question(None)) {
            Some(known) if kind == Some(known.kind) => Some(known),
            _ => self.remember(&question(kind), || MpiInUse::find(toolchain, kind, environment))?,
        };
        self.mpis.insert(key, found.clone());
        Ok(found)
    }

    /// Returns what `find` gives, or what it gave on a compute node where only those can tell.
    /// `question` must name all that the answer depends on.
    pub(super) fn remember<T: Serialize + DeserializeOwned>(
        &self,
        question: &str,
        find: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        match self.recall(question) {
            Some(known) => Ok(known),
            None => find().and_then(|found| self.store(question, &found).map(|()| found)),
        }
    }

    fn recall<T: DeserializeOwned>(&self, question: &str) -> Option<T> {
        let history = self.context.lacks_modules().then(|| self.context.history())?;
        T::deserialize(history.facts.get(&self.key(question))?).ok_or_log()
    }

    fn store(&self, question: &str, answer: &impl Serialize) -> Result<()> {
        let context = &self.context;
        if context.is_dry_run() || !context.site.builds_need_job() || context.lacks_modules() {
            return Ok(());
        }
        let (key, fact) = (self.key(question), serde_json::to_value(answer).unwrap_or_default());
        context.update_history(|history| {
            let is_new = history.facts.insert(key.clone(), fact.clone()).as_ref() != Some(&fact);
            history.facts.drain(..history.facts.len().saturating_sub(MOST_FACTS));
            is_new
        })
    }

    fn key(&self, question: &str) -> String {
        Digest::default().add(&self.context.site.name).add(question).short()
    }

    fn store_modules(&self, list: &ModuleList, loaded: &LoadedModules) -> Result<()> {
        let before = self.context.environment;
        let is_stored = |name: &&str| {
            shell::is_variable_name(name)
                && !name.starts_with('_')
                && !["PWD", "OLDPWD", "SHLVL"].contains(name)
        };
        let change = |name: &str| {
            let (old, new) = (before.get(name), loaded.environment.raw(name)?);
            let cut = old.filter(|_| name.ends_with("PATH")).and_then(|old| new.split_once(old));
            let pieces = cut.map_or(vec![new.into()], |(a, b)| vec![a.into(), b.into()]);
            // Colleagues can read the history, so it gets neither a module's secret nor a copy of the shell's.
            let is_secret = |name: &str| secrets::mask_value(name, new) != new;
            let mut copied_from = before.names().filter(|other| before.get(other) == Some(new));
            let is_public = !is_secret(name) && !copied_from.any(is_secret);
            (before.raw(name) != Some(new) && is_public).then(|| (name.to_owned(), pieces))
        };
        let effect = ModuleEffect {
            names: loaded.pinned.names.clone(),
            inherited: loaded.pinned.inherited.clone(),
            all: loaded.all.clone(),
            replaced: loaded.replaced.clone(),
            files: loaded.files().filter_map(|(_, file)| Some((look::at(&file)?, file))).collect(),
            variables: loaded.environment.names().filter(is_stored).filter_map(change).collect(),
        };
        self.store(&encoding::modules(list), &effect)
    }

    fn recall_modules(&self, list: &ModuleList) -> Option<Rc<LoadedModules>> {
        let effect: ModuleEffect = self.recall(&encoding::modules(list))?;
        // A login node that does not see the tree of a module can tell nothing.
        let has_changed = |(then, file): &(String, PathBuf)| match look::at(file) {
            Some(now) => now != *then,
            None => file.ancestors().nth(2).is_some_and(Path::exists),
        };
        let is_exact_now = |asked: &String| !list.shipped.contains(asked);
        if effect.files.iter().any(has_changed) || effect.replaced.keys().any(is_exact_now) {
            return None;
        }
        let mut environment = self.context.environment.clone();
        for (name, pieces) in effect.variables {
            let value = pieces.join(self.context.environment.get(&name).unwrap_or_default());
            environment.set(&name, value);
        }
        let ModuleEffect { inherited, names, all, replaced, .. } = effect;
        let pinned = ModuleList { reset: list.reset, inherited, names, shipped: Vec::new() };
        Some(Rc::new(LoadedModules { pinned, all, replaced, environment }))
    }

    /// Gives a list that no job has loaded yet the versions that the last build had.
    pub(super) fn pin_known_modules(&self, list: &mut ModuleList) {
        let mut known = self.loaded.iter().filter_map(|(asked, it)| Some((asked, it.as_ref()?)));
        let Some((asked, loaded)) = known.next_back() else { return };
        let (asked, pinned) = (&asked.names, &loaded.pinned.names);
        for name in list.names.iter_mut().filter(|_| asked.len() == pinned.len()) {
            if let Some(index) = asked.iter().position(|it| it == name) {
                list.shipped.retain(|it| it != name);
                name.clone_from(&pinned[index]);
            }
        }
    }
}
