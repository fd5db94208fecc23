//! A source that never changes. Its prefix is named by what goes into it alone, so it is found
//! without a look at the source, in this store or in a colleague's.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::fetch::{CONTENTS, Remote};
use super::freeze::is_compiled;
use super::graph::Node;
use super::incremental::Trace;
use super::manifest::{self, Manifest};
use super::outside::{self, Outside};
use super::step::{Step, hash_of};
use super::tree::{State, copy_name};
use super::{BuildTarget, Builder, Installed, Software};
use crate::diagnostic::{Result, console};
use crate::host::{Document, Lock, Readers, files, mark};
use crate::snapshot::path_of;

/// The input that counts the builds of one package that differ only in what they read outside.
pub(super) const REVISION: &str = "revision";

impl Builder<'_> {
    pub(super) fn provide_fixed(
        &mut self,
        node: &Rc<Node>,
        remote: Option<&Remote>,
        target: &BuildTarget,
        software: Software,
    ) -> Result<(Step, Installed)> {
        let pin = remote.map(|remote| self.pin(node, remote)).transpose()?.flatten();
        let pin_or_none = pin.as_deref().unwrap_or_default();
        let keeps_tree = needs_tree(node, target)?;
        let own = [("source", pin_or_none), ("use of `{build}`", "kept")];
        let root = self.store.source(&node.name, pin_or_none).join(CONTENTS);
        let mut step =
            self.plan(node, (root, true), &own[..1 + usize::from(keeps_tree)], target, software)?;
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
        let mut found = self.find_revision(step, keeps_tree)?;
        if let Some(done) = self.done_before(step) {
            return Ok(done);
        }
        let is_source_used =
            keeps_tree || step.node.is_project || self.sources_in_use.contains(&name);
        let mut lock = None;
        while found.is_none() && !self.dry_run && lock.is_none() {
            let (tree, waiting) = (step.tree.folder.clone(), format!("another build of {name}"));
            let held = self.store.lock(&tree, &waiting)?;
            found = self.find_revision(step, keeps_tree)?;
            lock = (step.tree.folder == tree).then_some(held);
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
                if keeps_tree {
                    installed.stamp.1 = fs_err::read_to_string(step.tree.stamp())?;
                }
                Ok(installed)
            }
            (None, Some(lock)) => self.build_once(step, prefix, keeps_tree, &lock),
            (None, None) => self.describe(step, &prefix, is_settled),
        }
    }

    /// Finds a build that is up to date, or else names `step` for the revision that is to be built.
    /// A prefix that is out of date stays as it is, since a queued job may use it.
    fn find_revision(
        &self,
        step: &mut Step,
        keeps_tree: bool,
    ) -> Result<Option<(PathBuf, Manifest)>> {
        let noted =
            self.history.builds.get(&step.key).and_then(|it| it.inputs.get(REVISION)?.parse().ok());
        let (mut free, mut cause) = (None, None);
        for revision in noted.into_iter().chain(0..) {
            self.name_revision(step, revision);
            if self.done.contains_key(&step.tree.folder) {
                return Ok(None);
            }
            for (prefix, manifest) in self.whole_prefixes(step, keeps_tree) {
                match self.cause_against(step, &prefix)? {
                    None => return Ok(Some((prefix, manifest))),
                    Some(found) => cause = cause.or(Some(found)),
                }
            }
            let own = self.store.prefix_of(&step.tree);
            Manifest::refuse_newer(&own)?;
            if !self.whole_prefixes(step, keeps_tree).any(|(prefix, _)| prefix == own) {
                free = Some(free.map_or(revision, |other: u32| other.min(revision)));
                // `clean` leaves gaps, and the history has named the one that matters beyond them.
                if Some(revision) != noted || revision == 0 {
                    break;
                }
            }
        }
        self.name_revision(step, free.unwrap_or_default());
        step.cause = cause;
        Ok(None)
    }

    fn name_revision(&self, step: &mut Step, revision: u32) {
        step.inputs.shift_remove(REVISION);
        step.inputs.extend((revision > 0).then(|| (REVISION.to_owned(), revision.to_string())));
        step.tree = self.store.tree(&step.node.name, &hash_of(&step.inputs));
    }

    /// Why the finished `prefix` will not do for `step`.
    fn cause_against(&self, step: &Step, prefix: &Path) -> Result<Option<String>> {
        if self.wants_fresh(step) {
            return Ok(Some("`--fresh`".into()));
        }
        let own = prefix.join(manifest::OWN);
        Manifest::refuse_newer(prefix)?;
        match files::read_json(&own.join(outside::FILE)) {
            Ok(outside) => self.outside_change(step, &outside, &own),
            // Without notes, only what was installed by hand is likely to have changed.
            Err(_) => {
                let mut installed = step.software.packages.iter();
                let external = installed.find(|it| it.is_external && !it.folders.is_empty());
                Ok(external.map(|it| format!("{} may have changed", it.node.name)))
            }
        }
    }

    /// The finished builds under the name that `step` has, the own store's first.
    fn whole_prefixes(
        &self,
        step: &Step,
        keeps_tree: bool,
    ) -> impl Iterator<Item = (PathBuf, Manifest)> {
        let stores = if keeps_tree { usize::from(step.tree.stamp().exists()) } else { usize::MAX };
        // A prefix names those that it was built on, which may be in another store than today's.
        let is_there = |prefix: &PathBuf| {
            step.software.packages.iter().any(|package| package.prefix == *prefix)
                || Manifest::of_whole(prefix).is_some()
        };
        self.stores().take(stores).filter_map(move |store| {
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
            None => {
                let folder = step.root.with_file_name("");
                fs_err::create_dir_all(&step.root)?;
                mark::put_in(&folder, &folder)?;
                Some(step.root.clone())
            }
            Some((remote, _)) if !self.dry_run => Some(self.fetch(&node, remote, false)?.path),
            Some((remote, pin)) => {
                let at_hand = pin.and_then(|pin| self.source_at_hand(&node.name, pin));
                if at_hand.is_none() && !self.only_looks {
                    console::step("Would", format!("fetch {} from {remote}", node.name));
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
        step.tree.refuse_newer()?;
        let began = self.begin(step)?;
        let built = self.build_fixed(step, &prefix, lock);
        let products = built.map_err(|error| self.abandon(step, &prefix, error))?;
        // The download is as private as its origin.
        let download = step.root.with_file_name("");
        let manifest =
            self.finish(step, &prefix, Readers::alone(&download, &fs_err::metadata(&download)?))?;
        let state = State { source: step.inputs["source"].clone(), products, prefix };
        match keeps_tree {
            true => step.tree.note_success(&state)?,
            // Quotas count files.
            false => files::discard(&step.tree.folder)?,
        }
        step.announce_built(began, "");
        Ok(Installed { built: true, ..step.installed_as(&manifest, &state) })
    }

    /// Fills `prefix`, and returns the fingerprint of the products.
    fn build_fixed(&self, step: &Step, prefix: &Path, lock: &Lock) -> Result<String> {
        let tree = &step.tree;
        let mut outside = tree.outside().unwrap_or_default();
        let mut may_resume =
            !self.wants_fresh(step) && self.outside_change(step, &outside, &tree.folder)?.is_none();
        let attempt = loop {
            if !may_resume {
                outside = Outside::default();
            }
            tree.prepare_fixed(step.system, &step.root, may_resume, self.environment)?;
            let attempt = self.run_script(step, prefix, &Trace::default(), lock)?;
            if !self.retries_untraced(step, &attempt) {
                break attempt;
            }
            may_resume = false;
        };
        self.note_reads(step, &attempt, &Default::default(), &mut outside);
        let saved = tree.note_outside(&outside);
        self.judge(step, &attempt)?;
        saved?;
        step.freeze(prefix, &tree.files(), |path| {
            let name = path_of(path.strip_prefix(copy_name(step.system))?.strip_prefix('/')?);
            step.root.join(name).exists().then(|| is_compiled(&tree.folder.join(path_of(path))))
        })
    }
}

/// Whether `{build}` may be used once the build is over.
pub(super) fn needs_tree(node: &Node, target: &BuildTarget) -> Result<bool> {
    let names_it = |document: &Document| {
        document.strings().iter().any(|(key, text)| *key == "templates" || text.contains("{build}"))
    };
    Ok(names_it(&node.document.table("env")?)
        || (node.is_project && names_it(&target.view.document.without(&["build", "package"]))))
}
