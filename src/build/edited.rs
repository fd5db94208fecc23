//! A source folder that a person edits: it is built from a snapshot, and incrementally where the
//! trace of the last build proves that to be the same as afresh.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use serde::{Deserialize, Serialize};

use super::attempt::Attempt;
use super::copy::{self, Copy, Versions};
use super::fixed::needs_tree;
use super::graph::Node;
use super::incremental::{Changes, Plan, Redo, Trace};
use super::manifest::{self, Manifest};
use super::outside::Outside;
use super::step::Step;
use super::tree::State;
use super::{BuildTarget, Builder, Installed, Software};
use crate::diagnostic::text::quoted_list;
use crate::diagnostic::{Error, Result, console};
use crate::host::{Digest, Lock, Readers, files, mark};
use crate::snapshot::{Entry, LeftOut, Snapshot, path_of};

/// What a tree's copy holds, and what the builds there have done with it.
#[derive(Default, Serialize, Deserialize)]
struct Notes {
    versions: Versions,
    /// `None` where the build could not be traced.
    trace: Option<Trace>,
    /// A digest of the names of the copied files that the build removes.
    removed: String,
}

/// A build that has run to its end, or to its failure.
struct Ended {
    attempt: Attempt,
    notes: Notes,
    /// All the files of the tree afterwards.
    files: Vec<String>,
}

impl Builder<'_> {
    pub(super) fn provide_edited(
        &mut self,
        node: &Rc<Node>,
        target: &BuildTarget,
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
        let frozen = self.freeze_for_build(&root)?;
        step.frozen = Some(Rc::clone(&frozen));
        let installed = match self.done_before(&step) {
            Some(done) => done,
            None => self.update(&mut step, &frozen.source.snapshot, needs_tree(node, target)?)?,
        };
        if self.sources_in_use.contains(&node.name) && !self.dry_run {
            frozen.source.make()?;
        }
        Ok((step, installed))
    }

    /// With `is_tree_used`, jobs may have written in the tree, through `{build}`.
    fn update(
        &mut self,
        step: &mut Step,
        snapshot: &Snapshot,
        is_tree_used: bool,
    ) -> Result<Installed> {
        let name = step.node.name.clone();
        let lock = (!self.dry_run)
            .then(|| self.store.lock(&step.tree.folder, &format!("another build of {name}")))
            .transpose()?;
        step.tree.refuse_newer()?;
        let (system, environment) = (step.system, self.environment);
        let source = Copy { tree: &step.tree, system, snapshot, environment }.fingerprint();
        step.inputs.insert("source".into(), source.clone());
        let state = step.tree.state();
        let earlier = state.as_ref().and_then(|it| Some((Manifest::of_whole(&it.prefix)?, it)));
        let outside = step.tree.outside();
        step.cause = match &outside {
            _ if self.wants_fresh(step) => Some("`--fresh`".into()),
            Some(outside) => self.outside_change(step, outside, &step.tree.folder)?,
            None => None,
        };
        let is_sound = outside.is_some() && step.cause.is_none();
        let current = earlier.as_ref().filter(|_| is_sound && step.tree.stamp().exists());
        if let Some((manifest, state)) = current.filter(|(_, state)| state.source == source) {
            return Ok(step.installed_as(manifest, state));
        }
        let prefix = self.new_prefix(step, state.as_ref());
        let Some(lock) = lock else {
            self.admit(step)?;
            return match earlier.filter(|_| self.only_looks) {
                Some((manifest, state)) => Ok(step.installed_as(&manifest, state)),
                None => self.describe(step, &prefix, true),
            };
        };
        let copy = Copy { tree: &step.tree, system, snapshot, environment };
        let (notes, versions) =
            (files::read_json::<Notes>(&step.tree.notes()).unwrap_or_default(), copy.versions());
        let mut changes = copy::changes(&notes.versions, &versions);
        if let Some(trace) = notes.trace.as_ref().filter(|_| is_tree_used) {
            copy.undo_jobs(&notes.versions, trace, &mut changes)?;
        }
        let plan = notes
            .trace
            .as_ref()
            .filter(|_| is_sound)
            .map(|it| it.plan(&changes, current.is_none()));
        if let (Some(Plan::Nothing), Some((manifest, state))) = (&plan, current) {
            let state = State { source, ..(*state).clone() };
            files::remove(&step.tree.stamp())?;
            files::remove(&step.tree.notes())?;
            copy.update(&changes, std::iter::empty())?;
            files::write_compact_json(&step.tree.notes(), &Notes { versions, ..notes })?;
            step.tree.note_success(&state)?;
            return Ok(step.installed_as(manifest, &state));
        }
        self.admit(step)?;
        let redo = match plan.filter(|_| system.keeps_its_work()) {
            Some(Plan::Incremental(redo)) => Some((redo, changes, notes)),
            Some(Plan::Afresh(why)) => {
                step.cause = Some(format!("afresh, as {why}"));
                None
            }
            Some(Plan::Nothing) | None => None,
        };
        let copy = Copy { tree: &step.tree, system, snapshot, environment };
        let began = self.begin(step)?;
        note_left_out(step, &copy);
        let built = self.build_edited(step, &copy, &prefix, redo.zip(outside), &lock);
        let (products, readers) = built.map_err(|error| self.abandon(step, &prefix, error))?;
        // An edit that changes nothing that is installed needs no new prefix, and rebuilds no dependent.
        let same = earlier.filter(|(_, it)| {
            !self.wants_fresh(step) && manifest::hold_the_same(&it.prefix, &prefix)
        });
        let (manifest, prefix, built) = match same {
            Some((manifest, earlier)) => {
                self.store.remove_prefix(&prefix)?;
                (manifest, earlier.prefix.clone(), false)
            }
            None => (self.finish(step, &prefix, readers)?, prefix, true),
        };
        let state = State { source, products, prefix };
        step.tree.note_success(&state)?;
        step.announce_built(began, if built { "" } else { ", with the same result as before" });
        Ok(Installed { built, ..step.installed_as(&manifest, &state) })
    }

    /// A name that no prefix has, since a queued job may use any that is there.
    fn new_prefix(&self, step: &Step, earlier: Option<&State>) -> PathBuf {
        let mut hash = Digest::default();
        hash.add(step.tree.folder.as_os_str().as_encoded_bytes()).add(&step.inputs["source"]);
        hash.add(earlier.map_or(&[][..], |state| state.prefix.as_os_str().as_encoded_bytes()));
        loop {
            let prefix = self.store.prefix(&step.node.name, &hash.short());
            if !prefix.exists() || mark::is_on(&prefix) {
                return prefix;
            }
            hash.add("again");
        }
    }

    /// Fills `prefix`. Returns the fingerprint of the products, and who may read them.
    fn build_edited(
        &self,
        step: &Step,
        copy: &Copy,
        prefix: &Path,
        incremental: Option<((Redo, Changes, Notes), Outside)>,
        lock: &Lock,
    ) -> Result<(String, Readers)> {
        files::remove(&step.tree.stamp())?;
        files::remove(&step.tree.notes())?;
        let mut kept = None;
        if let Some(((redo, changes, notes), outside)) = incremental {
            let trace = notes.trace.as_ref().expect("the plan was made from it");
            let updated = copy.update(&changes, redo.paths(trace));
            // A purge may have taken a folder of the copy.
            let ended = match updated {
                Ok(()) => self.run_in_copy(step, copy, prefix, Some((&notes, &redo)), lock)?,
                Err(error) => Err(error.message().to_owned()),
            };
            match ended {
                Ok(ended) => kept = Some((ended, outside)),
                Err(why) => {
                    console::step("Building", format!("{} afresh, as {why}", step.node.name))
                }
            }
        }
        let (Ended { attempt, notes, files }, mut outside) = match kept {
            Some(kept) => kept,
            None => (self.run_afresh(step, copy, prefix, lock)?, Outside::default()),
        };
        let wildcards =
            notes.trace.as_ref().map(|trace| trace.wildcards.clone()).unwrap_or_default();
        self.note_reads(step, &attempt, &wildcards, &mut outside);
        let saved = step.tree.note_outside(&outside);
        let saved = saved.and_then(|()| files::write_compact_json(&step.tree.notes(), &notes));
        self.judge(step, &attempt).map_err(|error| with_left_out(error, &attempt, copy))?;
        saved?;
        if let Some(path) = attempt.recording.as_ref().and_then(|it| copy.read_past(it)) {
            let (name, path) = (&step.node.name, path.display());
            return Err(Error::new(format!(
                "the build of {name} read {path} by its absolute path, and it has been edited since the call began"
            ))
            .hint("run the command again; a relative path or `{source}` leads to the build's own copy"));
        }
        let written: Option<HashSet<&str>> =
            notes.trace.as_ref().map(|it| it.written_paths().collect());
        let is_untouched =
            |path: &str| written.as_ref().is_some_and(|written| !written.contains(path));
        let products = step.freeze(prefix, &files, |path| match copy.entry(path)? {
            Entry::File(file) if is_untouched(path) => Some(file.contents.is_compiled),
            _ => Some(super::freeze::is_compiled(&step.tree.folder.join(path_of(path)))),
        })?;
        let read: Vec<&Entry> = match &notes.trace {
            Some(trace) => trace.read_paths().filter_map(|path| copy.entry(path)).collect(),
            None => copy.snapshot.listing.entries.values().collect(),
        };
        let readers = read.into_iter().filter_map(|entry| Some(entry.file()?.readers));
        let readers = readers.chain([outside.readers()]);
        Ok((products, readers.fold(copy.snapshot.listing.readers, Readers::and)))
    }

    fn run_afresh(&self, step: &Step, copy: &Copy, prefix: &Path, lock: &Lock) -> Result<Ended> {
        loop {
            copy.make()?;
            let ended = self.run_in_copy(step, copy, prefix, None, lock)?.map_err(Error::new)?;
            if !self.retries_untraced(step, &ended.attempt) {
                return Ok(ended);
            }
        }
    }

    /// The inner error says why an incremental build, which is to `redo` a part, cannot be trusted.
    fn run_in_copy(
        &self,
        step: &Step,
        copy: &Copy,
        prefix: &Path,
        incremental: Option<(&Notes, &Redo)>,
        lock: &Lock,
    ) -> Result<Result<Ended, String>> {
        let (no_trace, nothing) = (Trace::default(), Redo::default());
        let earlier = incremental.and_then(|(notes, _)| notes.trace.as_ref()).unwrap_or(&no_trace);
        let redo = incremental.map_or(&nothing, |(_, redo)| redo);
        let attempt = self.run_script(step, prefix, earlier, lock)?;
        let (files, versions) = (step.tree.files(), copy.versions());
        let present: HashSet<&str> = files.iter().map(String::as_str).collect();
        let is_gone = |path: &&String| {
            copy.entry(path).is_some_and(|it| *it != Entry::Folder)
                && !present.contains(path.as_str())
        };
        let removed = Digest::default().add_all(versions.keys().filter(is_gone)).short();
        let trace =
            attempt.whole_recording().map(|it| earlier.after(redo, it, &step.tree.folder, prefix));
        let trace = match (trace, incremental) {
            // The next build has no notes to go by, and so starts afresh.
            (Some(Err(_)), _) if attempt.status >= 128 => None,
            (None, Some(_)) if attempt.status < 128 => {
                return Ok(Err("it could not be traced".into()));
            }
            (_, Some((notes, _))) if notes.removed != removed && attempt.status < 128 => {
                return Ok(Err("files of its copy are gone".into()));
            }
            (Some(Err(why)), _) => return Ok(Err(why)),
            (Some(Ok(mut trace)), _) => {
                trace.note_strangers(
                    present.iter().copied().filter(|path| !versions.contains_key(*path)),
                );
                Some(trace)
            }
            (None, _) => None,
        };
        Ok(Ok(Ended { attempt, notes: Notes { versions, trace, removed }, files }))
    }
}

fn note_left_out(step: &Step, copy: &Copy) {
    for (kind, why) in [
        (LeftOut::TooLarge, "too large to copy"),
        (LeftOut::Data, "a job's `data`"),
        (LeftOut::Unreadable, "not readable"),
    ] {
        let all = copy.snapshot.listing.left_out.iter().filter(|(_, own)| **own == kind);
        let names: Vec<&String> = all.map(|(name, _)| name).collect();
        let more = names.len().checked_sub(21).map(|more| format!(" and {} more", more + 1));
        if !names.is_empty() {
            let (names, more) = (quoted_list(names.iter().take(20)), more.unwrap_or_default());
            console::note(format!(
                "the build of {} does not get {names}{more}: {why}",
                step.node.name
            ));
        }
    }
}

/// Adds to a failure what the build looked for in vain, and the original has.
fn with_left_out(error: Error, attempt: &Attempt, copy: &Copy) -> Error {
    let Some(recording) = &attempt.recording else { return error };
    let (root, listing) = (&copy.snapshot.root, &copy.snapshot.listing);
    let mut absent = recording.absent_paths().filter_map(|path| copy.name_of(path));
    let left_out = absent
        .find_map(|name| listing.left_out.keys().find(|top| Path::new(name).starts_with(top)));
    let above = recording.above_copy.iter().find_map(|(levels, path)| {
        Some(root.ancestors().nth(*levels)?.join(path)).filter(|original| original.exists())
    });
    let hints = [
        left_out.map(|name| {
            let path = root.join(name);
            format!("`{name}` is not in the build's copy; the build can read it as {}", path.display())
        }),
        above.map(|path| {
            format!(
                "{} is outside the source, of which the build has a copy; name a folder that holds both \
                 with `path`, and the one to build with `subdir`",
                path.display()
            )
        }),
    ];
    hints.into_iter().flatten().fold(error, Error::hint)
}
