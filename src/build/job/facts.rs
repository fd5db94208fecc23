//! What a compute node has learnt of the modules and the compilers, for a login node that has neither.

use std::rc::Rc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::build::{Builder, encoding};
use crate::diagnostic::Result;
use crate::host::{Digest, shell};
use crate::modules::{LoadedModules, ModuleList};

/// Each build adds a few, and the oldest go.
const MOST_FACTS: usize = 2000;

/// What loading a list of modules does. It holds no other variable, since those may be secret.
#[derive(Serialize, Deserialize)]
struct Effect {
    names: Vec<String>,
    inherited: Vec<String>,
    all: Vec<String>,
    /// Each variable's new value, cut where its old value stood.
    variables: Vec<(String, Vec<String>)>,
}

impl Builder<'_> {
    /// What `find` returns on a compute node, where only those can tell. `subject` says all that
    /// the answer depends on.
    pub(in crate::build) fn remember<T: Serialize + DeserializeOwned>(
        &mut self,
        subject: &str,
        find: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        match self.recall(subject) {
            Some(known) => Ok(known),
            None => find().and_then(|found| self.learn(subject, &found).map(|()| found)),
        }
    }

    pub(in crate::build) fn recall<T: DeserializeOwned>(&self, subject: &str) -> Option<T> {
        let known = self.lacks_modules().then(|| self.history.facts.get(&self.key(subject)))??;
        T::deserialize(known).ok()
    }

    fn learn(&mut self, subject: &str, fact: &impl Serialize) -> Result<()> {
        if self.dry_run || !self.site.builds_need_job() || self.lacks_modules() {
            return Ok(());
        }
        let (key, fact) = (self.key(subject), serde_json::to_value(fact).unwrap_or_default());
        self.history.update(&self.store, |history| {
            let is_new = history.facts.insert(key.clone(), fact.clone()).as_ref() != Some(&fact);
            history.facts.drain(..history.facts.len().saturating_sub(MOST_FACTS));
            is_new
        })
    }

    fn key(&self, subject: &str) -> String {
        Digest::default().add(&self.site.name).add(subject).short()
    }

    pub(in crate::build) fn learn_modules(
        &mut self,
        plan: &ModuleList,
        loaded: &LoadedModules,
    ) -> Result<()> {
        let is_telling = |name: &&str| {
            shell::is_variable_name(name)
                && !name.starts_with('_')
                && !["PWD", "OLDPWD", "SHLVL"].contains(name)
        };
        let change = |name: &str| {
            let (old, new) = (self.environment.get(name), loaded.environment.raw(name)?);
            let cut = old.filter(|_| name.ends_with("PATH")).and_then(|old| new.split_once(old));
            let pieces =
                cut.map_or(vec![new.to_owned()], |(a, b)| vec![a.to_owned(), b.to_owned()]);
            (self.environment.raw(name) != Some(new)).then(|| (name.to_owned(), pieces))
        };
        let effect = Effect {
            names: loaded.pinned.names.clone(),
            inherited: loaded.pinned.inherited.clone(),
            all: loaded.all.clone(),
            variables: loaded.environment.names().filter(is_telling).filter_map(change).collect(),
        };
        self.learn(&encoding::modules(plan), &effect)
    }

    /// Gives a list that no job has loaded yet the versions that the last build had.
    pub(in crate::build) fn pin_known_modules(&self, plan: &mut ModuleList) {
        let known =
            self.loaded.iter().rev().find_map(|(asked, loaded)| Some((asked, loaded.as_ref()?)));
        let is_paired = |(asked, loaded): &(&ModuleList, &Rc<LoadedModules>)| {
            asked.names.len() == loaded.pinned.names.len()
        };
        let Some((asked, loaded)) = known.filter(is_paired) else { return };
        for name in &mut plan.names {
            let mut pairs = asked.names.iter().zip(&loaded.pinned.names);
            pairs
                .find(|(asked, _)| *asked == name)
                .into_iter()
                .for_each(|(_, pinned)| name.clone_from(pinned));
        }
    }

    pub(in crate::build) fn recall_modules(&self, plan: &ModuleList) -> Option<Rc<LoadedModules>> {
        let Effect { names, inherited, all, variables } = self.recall(&encoding::modules(plan))?;
        let mut environment = self.environment.clone();
        for (name, pieces) in variables {
            environment.set(&name, pieces.join(self.environment.get(&name).unwrap_or_default()));
        }
        Some(Rc::new(LoadedModules {
            pinned: ModuleList { reset: plan.reset, inherited, names },
            all,
            environment,
        }))
    }
}
