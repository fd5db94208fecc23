//! Finds out what the stores hold of one package.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::copy::{self, TreeCopy, TreeNotes};
use super::inputs::{REVISION, hash_of};
use super::manifest::{self, Manifest};
use super::outside::{self, OutsideInputs};
use super::plan::{Edits, FinishedBuild, LastBuild, PackageFacts, TreeContents};
use super::step::BuildStep;
use super::tree::TreeState;
use super::{BuildContext, Installed};
use crate::diagnostic::Result;
use crate::host::{Digest, Lock, files, mark};
use crate::snapshot::Snapshot;

/// The packages that `--fresh` builds from nothing, although they are up to date.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub enum Fresh {
    #[default]
    Nothing,
    All,
    Only(String),
}

/// What this call and its build jobs have done so far.
#[derive(Default)]
pub struct Completed {
    /// The packages that were built or found up to date, in that order, by their trees.
    pub packages: IndexMap<PathBuf, Installed>,
    /// The same for Python environments, by all that they depend on.
    pub pythons: IndexMap<String, std::rc::Rc<super::BuiltPython>>,
    /// The packages to build from nothing, unless their keys are among `updated_keys`.
    pub fresh: Fresh,
    /// The history's keys of the packages that were brought up to date.
    pub(super) updated_keys: HashSet<String>,
    /// The prefixes that build jobs have made, and the trees that they have found up to date.
    pub(super) built_by_jobs: HashSet<PathBuf>,
    pub(super) checked_by_jobs: HashSet<PathBuf>,
    pub(super) warnings: HashSet<String>,
}

/// Reads the stores, with what this call has already done in mind.
pub struct Gatherer<'a> {
    pub context: &'a BuildContext<'a>,
    pub completed: &'a Completed,
    pub belongs_elsewhere: bool,
}

/// The facts about a package, and the lock on its tree, which keeps them true. A dry run takes no
/// lock, and a fixed source that is up to date needs none.
type Gathered = (PackageFacts, Option<Lock>);

impl Gatherer<'_> {
    /// Completes the inputs of `step`, which may give it another tree. Returns `None` if this call
    /// has already dealt with that tree.
    pub fn gather(&self, step: &mut BuildStep) -> Result<Option<Gathered>> {
        match step.frozen().cloned() {
            Some(_) if self.is_done(step) => Ok(None),
            Some(frozen) => self.gather_edited(step, &frozen.source.snapshot).map(Some),
            None => self.gather_fixed(step),
        }
    }

    fn is_done(&self, step: &BuildStep) -> bool {
        self.completed.packages.contains_key(&step.tree.folder)
    }

    fn wants_fresh(&self, step: &BuildStep) -> bool {
        let is_named = match &self.completed.fresh {
            Fresh::Nothing => false,
            Fresh::All => true,
            Fresh::Only(name) => name.eq_ignore_ascii_case(&step.node.name),
        };
        is_named && !self.completed.updated_keys.contains(&step.key)
    }

    fn lock(&self, step: &BuildStep) -> Result<Lock> {
        self.context.store.lock(&step.tree.folder, &format!("another build of {}", step.node.name))
    }

    /// The facts about a package of which no earlier build can be used.
    fn unbuilt(&self, step: &BuildStep, prefix: PathBuf, cause: Option<String>) -> PackageFacts {
        let by_inputs = || self.context.history().reason(&step.key, &step.node.name, &step.inputs);
        PackageFacts {
            last_build: LastBuild::Missing,
            tree: TreeContents::Unusable,
            reason: cause.unwrap_or_else(by_inputs),
            prefix,
            belongs_elsewhere: self.belongs_elsewhere,
        }
    }

    /// A folder that a person edits has one tree for each configuration, and a prefix for each build.
    fn gather_edited(&self, step: &mut BuildStep, snapshot: &Snapshot) -> Result<Gathered> {
        let lock = (!self.context.is_dry_run()).then(|| self.lock(step)).transpose()?;
        step.tree.refuse_newer()?;
        let source = TreeCopy::of(step, snapshot, self.context.environment).fingerprint();
        step.inputs.insert("source".into(), source.clone());
        let (state, outside) = (step.tree.state(), step.tree.outside());
        let prefix = self.new_prefix(step, state.as_ref());
        let cause = match &outside {
            _ if self.wants_fresh(step) => {
                return Ok((self.unbuilt(step, prefix, Some("`--fresh`".into())), lock));
            }
            Some(outside) => self.outside_change(step, outside, &step.tree.folder)?,
            None => None,
        };
        let unchanged_outside = outside.filter(|_| cause.is_none());
        let mut facts = self.unbuilt(step, prefix, cause);
        if let Some(state) = &state
            && let Some(Manifest { searched, .. }) = Manifest::of_whole(&state.prefix)
        {
            let build = state.finished(searched);
            facts.last_build = match unchanged_outside.is_some() && step.tree.stamp().exists() {
                true if state.source == source => LastBuild::Current(build),
                true => LastBuild::OfOtherSource(build),
                false => LastBuild::Stale(build),
            };
        }
        let may_build = lock.is_some() && !matches!(facts.last_build, LastBuild::Current(_));
        if let Some(outside) = unchanged_outside.filter(|_| may_build)
            && let Some(TreeNotes { versions, trace: Some(trace), removed }) = step.tree.notes()
        {
            let copy = TreeCopy::of(step, snapshot, self.context.environment);
            let mut changes = copy::changes(&versions, &copy.versions());
            if step.jobs_use_tree {
                copy.find_changes_by_jobs(&versions, &trace, &mut changes);
            }
            let can_be_incremental = step.system.is_incremental();
            let products = state.map(|state| state.products).unwrap_or_default();
            let edits = Edits { trace, changes, can_be_incremental, outside, removed, products };
            facts.tree = TreeContents::Traced(Box::new(edits));
        }
        Ok((facts, lock))
    }

    /// A name that no finished prefix has, since a queued job may use any of those.
    fn new_prefix(&self, step: &BuildStep, earlier: Option<&TreeState>) -> PathBuf {
        let mut hash = Digest::default();
        hash.add(step.tree.folder.as_os_str().as_encoded_bytes()).add(&step.inputs["source"]);
        hash.add(earlier.map_or(&[][..], |state| state.prefix.as_os_str().as_encoded_bytes()));
        loop {
            let prefix = self.context.store.prefix(&step.node.name, &hash.short());
            if !prefix.exists() || mark::is_on(&prefix) {
                return prefix;
            }
            hash.add("again");
        }
    }

    /// The prefix of a source that never changes is named by its inputs alone. So it is found
    /// without the source, in this store or in a colleague's.
    fn gather_fixed(&self, step: &mut BuildStep) -> Result<Option<Gathered>> {
        let mut facts = self.find_revision(step)?;
        if self.is_done(step) {
            return Ok(None);
        }
        let is_missing = |facts: &PackageFacts| matches!(facts.last_build, LastBuild::Missing);
        let mut lock = None;
        // Whoever held the lock may have built the package, or taken its revision.
        while is_missing(&facts) && !self.context.is_dry_run() && lock.is_none() {
            let (tree, held) = (step.tree.folder.clone(), self.lock(step)?);
            facts = self.find_revision(step)?;
            lock = (step.tree.folder == tree).then_some(held);
        }
        if is_missing(&facts) && lock.is_some() && !self.wants_fresh(step) {
            let outside = step.tree.outside().unwrap_or_default();
            if self.outside_change(step, &outside, &step.tree.folder)?.is_none() {
                facts.tree = TreeContents::Resumable(Box::new(outside));
            }
        }
        Ok(Some((facts, lock)))
    }

    /// Names `step` for the revision that is up to date, or else for the one that is to be built.
    /// A prefix that is out of date stays as it is, since a queued job may use it.
    fn find_revision(&self, step: &mut BuildStep) -> Result<PackageFacts> {
        let store = &self.context.store;
        let noted = self.context.history().revision(&step.key);
        let (mut free, mut cause) = (None, None);
        for revision in noted.into_iter().chain(0..) {
            self.name_revision(step, revision);
            let own = store.prefix_of(&step.tree);
            if self.is_done(step) {
                return Ok(self.unbuilt(step, own, None));
            }
            for (prefix, Manifest { searched, .. }) in self.whole_prefixes(step) {
                let Some(against) = self.cause_against(step, &prefix)? else {
                    let stamp =
                        step.jobs_use_tree.then(|| fs_err::read_to_string(step.tree.stamp()));
                    let build = FinishedBuild { prefix, searched, stamp: stamp.transpose()? };
                    let last_build = LastBuild::Current(build);
                    return Ok(PackageFacts { last_build, ..self.unbuilt(step, own, None) });
                };
                cause.get_or_insert(against);
            }
            Manifest::refuse_newer(&own)?;
            if !self.whole_prefixes(step).any(|(prefix, _)| prefix == own) {
                free = Some(free.map_or(revision, |other: u32| other.min(revision)));
                // `clean` leaves gaps, and the history names the one revision that matters beyond them.
                if Some(revision) != noted || revision == 0 {
                    break;
                }
            }
        }
        self.name_revision(step, free.unwrap_or_default());
        Ok(self.unbuilt(step, store.prefix_of(&step.tree), cause))
    }

    fn name_revision(&self, step: &mut BuildStep, revision: u32) {
        step.inputs.shift_remove(REVISION);
        step.inputs.extend((revision > 0).then(|| (REVISION.to_owned(), revision.to_string())));
        step.tree = self.context.store.tree(&step.node.name, &hash_of(&step.inputs));
    }

    /// The finished builds under the name that `step` has, starting with the user's own store.
    fn whole_prefixes(&self, step: &BuildStep) -> impl Iterator<Item = (PathBuf, Manifest)> {
        // Jobs that use the tree need a build in the user's own store, with its tree intact.
        let stores =
            if step.jobs_use_tree { step.tree.stamp().exists().into() } else { usize::MAX };
        // A prefix names the prefixes that it was built on, which may be in another store.
        let is_there = |prefix: &PathBuf| {
            step.software.packages.iter().any(|package| package.prefix == *prefix)
                || Manifest::of_whole(prefix).is_some()
        };
        self.context.stores().take(stores).filter_map(move |store| {
            let prefix = store.prefix_of(&step.tree);
            let manifest = Manifest::of_whole(&prefix)?;
            manifest.built_on.iter().all(is_there).then_some((prefix, manifest))
        })
    }

    /// Why the finished `prefix` will not do for `step`.
    fn cause_against(&self, step: &BuildStep, prefix: &Path) -> Result<Option<String>> {
        if self.wants_fresh(step) {
            return Ok(Some("`--fresh`".into()));
        }
        let own = prefix.join(manifest::OWN);
        Manifest::refuse_newer(prefix)?;
        if let Some(outside) = super::read_stored(&own.join(outside::FILE)) {
            return self.outside_change(step, &outside, &own);
        }
        // Without that file, only what was installed by hand is likely to have changed.
        let mut installed = step.software.packages.iter();
        let external = installed.find(|it| it.is_external && !it.folders.is_empty());
        Ok(external.map(|it| format!("{} may have changed", it.node.name)))
    }

    /// The first change to `outside`, which is kept in `folder`, as a reason to build `step`.
    fn outside_change(
        &self,
        step: &BuildStep,
        outside: &OutsideInputs,
        folder: &Path,
    ) -> Result<Option<String>> {
        let Some(environments) = step.environments() else { return Ok(None) };
        let Some(change) = outside.first_change(&environments) else { return Ok(None) };
        if !self.completed.checked_by_jobs.contains(&step.tree.folder) {
            return Ok(Some(format!("{change} changed")));
        }
        // A build job has just found it up to date, so the two nodes only see different things.
        if folder.starts_with(&self.context.store.root) {
            let mut adopted = outside.clone();
            adopted.adopt(&environments);
            files::write_compact_json(&folder.join(outside::FILE), &adopted)?;
        }
        Ok(None)
    }
}
