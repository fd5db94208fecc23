//! A source that never changes. Its prefix is named by what goes into it alone, so it is found
//! without a look at the source, in this store or in a colleague's.

use std::path::PathBuf;
use std::rc::Rc;

use super::fetch::{CONTENTS, Remote};
use super::graph::Node;
use super::manifest::Manifest;
use super::source::Listing;
use super::step::Step;
use super::tree::State;
use super::{Builder, Installed, Software, Target};
use crate::diagnostic::{Result, talk};
use crate::host::{Document, Lock, files};

impl Builder<'_> {
    pub(super) fn provide_fixed(
        &mut self,
        node: &Rc<Node>,
        remote: Option<&Remote>,
        target: &Target,
        software: Software,
    ) -> Result<(Step, Installed)> {
        let pin = remote.map(|remote| self.pin(node, remote)).transpose()?.flatten();
        let pin_or_none = pin.as_deref().unwrap_or_default();
        let keeps_tree = needs_tree(node, target)?;
        let own = [("source", pin_or_none), ("use of `{build}`", "kept")];
        let root = self.store.source(&node.name, pin_or_none).join(CONTENTS);
        let mut step =
            self.plan(node, (root, true), &own[..1 + usize::from(keeps_tree)], target, software)?;
        if let Some(done) = self.done_before(&step) {
            return Ok((step, done));
        }
        let source = remote.map(|remote| (remote, pin.as_deref()));
        let installed = self.find_or_build(&mut step, source, keeps_tree)?;
        if let Some((remote, Some(pin))) = source {
            self.record_pin(node, remote, pin)?;
        }
        Ok((step, installed))
    }

    fn find_or_build(
        &mut self,
        step: &mut Step,
        source: Option<(&Remote, Option<&str>)>,
        keeps_tree: bool,
    ) -> Result<Installed> {
        let name = step.node.name.clone();
        let mut found = self.find_built(step, keeps_tree);
        let is_source_used =
            keeps_tree || step.node.is_project || self.sources_in_use.contains(&name);
        let mut lock = None;
        if found.is_none() && !self.dry_run {
            lock = Some(self.store.lock(&step.tree.folder, &format!("another build of {name}"))?);
            found = self.find_built(step, keeps_tree);
        }
        if found.is_none() {
            self.admit(step)?;
        }
        let is_settled = (found.is_none() || is_source_used) && self.open_source(step, source)?;
        let prefix = self.store.prefix_of(&step.tree);
        match (found, lock) {
            (Some((prefix, manifest)), _) => {
                let mut installed =
                    Installed { folders: manifest.searched, ..step.installed(&prefix) };
                if let Some(state) = keeps_tree.then(|| step.tree.state()).flatten() {
                    installed.stamp.1 = state.stamp();
                }
                Ok(installed)
            }
            (None, Some(lock)) => self.build_once(step, prefix, keeps_tree, &lock),
            (None, None) => self.describe(step, &prefix, is_settled),
        }
    }

    fn find_built(&self, step: &Step, keeps_tree: bool) -> Option<(PathBuf, Manifest)> {
        if keeps_tree && !step.tree.stamp().exists() {
            return None;
        }
        // A prefix names those that it was built on, which may be in another store than today's.
        let is_there = |prefix: &PathBuf| {
            step.software.packages.iter().any(|package| package.prefix == *prefix)
                || Manifest::of_whole(prefix).is_some()
        };
        self.stores().take(if keeps_tree { 1 } else { usize::MAX }).find_map(|store| {
            let prefix = store.prefix_of(&step.tree);
            let manifest = Manifest::of_whole(&prefix)?;
            manifest.built_on.iter().all(is_there).then_some((prefix, manifest))
        })
    }

    /// Gets the source, and returns whether its build system is known, as in a dry run it may not be.
    fn open_source(
        &mut self,
        step: &mut Step,
        source: Option<(&Remote, Option<&str>)>,
    ) -> Result<bool> {
        let node = Rc::clone(&step.node);
        let root = match source {
            None if self.dry_run => None,
            None => Some(step.root.clone()).filter(|root| fs_err::create_dir_all(root).is_ok()),
            Some((remote, _)) if !self.dry_run => Some(self.fetch(&node, remote, false)?.path),
            Some((remote, pin)) => {
                let at_hand = pin.and_then(|pin| self.source_at_hand(&node.name, pin));
                if at_hand.is_none() && !self.only_looks {
                    talk::step("Would", format!("fetch {} from {remote}", node.name));
                }
                at_hand
            }
        };
        let system = match root {
            Some(root) => {
                step.root = root;
                Some(self.system_of(&node, &step.root, &step.subdir)?)
            }
            None => node.declared_system(),
        };
        system.into_iter().for_each(|system| step.settle(system));
        Ok(system.is_some())
    }

    fn build_once(
        &self,
        step: &Step,
        prefix: PathBuf,
        keeps_tree: bool,
        lock: &Lock,
    ) -> Result<Installed> {
        let listing = Listing::of(&step.root, &[])?;
        let prepare = || step.tree.prepare_fixed(step.system, &step.root, self.environment);
        let (products, began) = self.compile(step, &prefix, &listing, lock, prepare)?;
        let manifest = step.finish(&prefix)?;
        let state = State { source: step.inputs["source"].clone(), products, prefix };
        match keeps_tree {
            true => step.tree.note_success(&state)?,
            // Quotas count files.
            false => files::discard(&step.tree.folder)?,
        }
        step.announce_built(began, "");
        Ok(Installed {
            folders: manifest.searched,
            stamp: (step.tree.stamp(), state.stamp()),
            built: true,
            ..step.installed(&state.prefix)
        })
    }
}

/// Whether `{build}` may be used once the build is over.
fn needs_tree(node: &Node, target: &Target) -> Result<bool> {
    let names_it = |document: &Document| {
        document.strings().iter().any(|(key, text)| *key == "templates" || text.contains("{build}"))
    };
    Ok(names_it(&node.document.table("env")?)
        || (node.is_project && names_it(&target.view.document.without(&["build", "package"]))))
}
