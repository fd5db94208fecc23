//! A source folder that a person edits: it is scanned each time, and built incrementally.

use std::path::PathBuf;
use std::rc::Rc;

use super::graph::Node;
use super::manifest::{self, Manifest};
use super::source::Listing;
use super::step::Step;
use super::tree::State;
use super::{Builder, Installed, Software, Target, progress};
use crate::diagnostic::Result;
use crate::host::{Digest, Lock, files};
use crate::recipe::System;

impl Builder<'_> {
    pub(super) fn provide_edited(
        &mut self,
        node: &Rc<Node>,
        target: &Target,
        software: Software,
    ) -> Result<(Step, Installed)> {
        let root = match &node.package.path {
            Some(path) => {
                let path = software
                    .placeholders
                    .filling(&node.document)
                    .word(&node.with_version(path)?)?;
                self.recipe.resolve_path(&path, self.environment)
            }
            None => self.recipe.root.clone(),
        };
        let root = root.canonicalize().unwrap_or(root);
        let system = self.system_of(node, &root, &node.subdir()?)?;
        let own = [("source folder", &*root.to_string_lossy()), ("build system", system.as_str())];
        let mut step = self.plan(node, (root.clone(), false), &own, target, software)?;
        step.settle(system);
        let installed = match self.done_before(&step) {
            Some(done) => done,
            None => self.update(&mut step)?,
        };
        Ok((step, installed))
    }

    fn update(&mut self, step: &mut Step) -> Result<Installed> {
        let name = &step.node.name;
        let lock = (!self.dry_run)
            .then(|| self.store.lock(&step.tree.folder, &format!("another build of {name}")))
            .transpose()?;
        // A dry run that has no earlier build to compare with need not read the source.
        let state = step.tree.state();
        let listing = match (self.dry_run, &state) {
            (true, None) => Listing::default(),
            _ => Listing::of(&step.root, &self.own_folders)?,
        };
        step.inputs.insert("source".into(), listing.fingerprint());
        if let Some(installed) = self.current(step, state.as_ref(), &listing, lock.as_ref())? {
            return Ok(installed);
        }
        self.admit(step)?;
        let earlier = state.map(|state| state.prefix);
        let mut hash = Digest::default();
        hash.add(step.tree.folder.as_os_str().as_encoded_bytes()).add(&step.inputs["source"]);
        hash.add(earlier.as_ref().map_or(&[][..], |prefix| prefix.as_os_str().as_encoded_bytes()));
        let prefix = self.store.prefix(name, &hash.short());
        let earlier = earlier.and_then(|prefix| Some((Manifest::of_whole(&prefix)?, prefix)));
        match (&lock, earlier) {
            (Some(lock), earlier) => self.build_again(step, prefix, &listing, earlier, lock),
            (None, Some((manifest, prefix))) if self.only_looks => {
                Ok(Installed { folders: manifest.searched, ..step.installed(&prefix) })
            }
            (None, _) => self.describe(step, &prefix, true),
        }
    }

    /// The last build, if it is whole and nothing has changed since.
    fn current(
        &self,
        step: &Step,
        state: Option<&State>,
        listing: &Listing,
        lock: Option<&Lock>,
    ) -> Result<Option<Installed>> {
        let Some(state) = state.filter(|state| {
            (state.source == step.inputs["source"] || self.venue.vouches_for(step))
                && !step.tree.was_interrupted()
        }) else {
            return Ok(None);
        };
        let Some(manifest) =
            Manifest::of_whole(&state.prefix).filter(|_| step.tree.stamp().exists())
        else {
            return Ok(None);
        };
        // CMake alone builds from the source in place, so it alone can use files outside it.
        if let Some(lock) = lock.filter(|_| {
            step.node.is_project
                && step.system == System::CMake
                && !self.lacks_modules()
                && !self.venue.vouches_for(step)
        }) {
            let script = step.tree.folder.join("refresh.sh");
            let text = step.commands(&state.prefix, |commands| Ok(commands.refreshing_script()))?;
            files::write_script(&script, &text)?;
            let log = step.tree.folder.join("refresh.log");
            let status =
                step.tree.marked(|| progress::run_logged(&script, &log, self.environment, lock))?;
            if status != 0 || step.products(listing).fingerprint() != state.products {
                return Ok(None);
            }
        }
        Ok(Some(Installed {
            folders: manifest.searched,
            stamp: (step.tree.stamp(), state.stamp()),
            ..step.installed(&state.prefix)
        }))
    }

    fn build_again(
        &self,
        step: &Step,
        prefix: PathBuf,
        listing: &Listing,
        earlier: Option<(Manifest, PathBuf)>,
        lock: &Lock,
    ) -> Result<Installed> {
        let prepare = || step.tree.prepare(step.system, &step.root, listing, &prefix);
        let (products, began) = self.compile(step, &prefix, listing, lock, prepare)?;
        // An edit that changes nothing that is installed needs no new prefix, and rebuilds no dependent.
        let (manifest, prefix, built) =
            match earlier.filter(|(_, earlier)| manifest::hold_the_same(earlier, &prefix)) {
                Some((manifest, earlier)) => {
                    files::remove(&prefix)?;
                    (manifest, earlier, false)
                }
                None => (step.finish(&prefix)?, prefix, true),
            };
        let state = State { source: step.inputs["source"].clone(), products, prefix };
        step.tree.note_success(&state)?;
        step.announce_built(began, if built { "" } else { ", with the same result as before" });
        Ok(Installed {
            folders: manifest.searched,
            stamp: (step.tree.stamp(), state.stamp()),
            built,
            ..step.installed(&state.prefix)
        })
    }
}
