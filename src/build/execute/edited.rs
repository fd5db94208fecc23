//! Builds a source folder that a person edits. The build is made from a snapshot, and is incremental
//! where its trace proves that the result is that of a fresh build.

use std::collections::HashSet;
use std::path::Path;

use super::Executor;
use super::script::ScriptRun;
use crate::build::copy::{TreeCopy, TreeNotes};
use crate::build::freeze::is_compiled;
use crate::build::incremental::{Redo, Trace};
use crate::build::outside::OutsideInputs;
use crate::build::plan::{BuildMethod, Edits, FinishedBuild};
use crate::build::step::BuildStep;
use crate::build::tree::TreeState;
use crate::build::{BuildContext, Installed, manifest};
use crate::diagnostic::text::quoted_list;
use crate::diagnostic::{Error, Result, console};
use crate::host::{Digest, Readers};
use crate::snapshot::{LeftOut, Snapshot, SourceEntry, path_of};

/// A run of the script that has ended, well or badly, with the state in which it left the tree.
struct EndedRun {
    run: ScriptRun,
    notes: TreeNotes,
    files: Vec<String>,
}

/// Renews the edited files in the tree's copy, and notes that `build` is up to date with them.
pub fn reuse(
    context: &BuildContext,
    step: &BuildStep,
    build: FinishedBuild,
    Edits { trace, changes, removed, products, .. }: Edits,
) -> Result<Installed> {
    let frozen = step.frozen().expect("only a source folder has edits");
    let copy = TreeCopy::of(step, &frozen.source.snapshot, context.environment);
    step.tree.forget_success()?;
    copy.update(&changes, std::iter::empty())?;
    step.tree.write_notes(&TreeNotes { versions: copy.versions(), trace: Some(trace), removed })?;
    let state = TreeState::of(step, products, &build.prefix);
    step.tree.note_success(&state)?;
    Ok(step.installed_as(state.finished(build.searched)))
}

impl Executor<'_> {
    pub(super) fn build_edited(
        &self,
        snapshot: &Snapshot,
        method: BuildMethod,
        previous: Option<FinishedBuild>,
    ) -> Result<Installed> {
        let (step, prefix) = (self.step, &self.prefix);
        let copy = TreeCopy::of(step, snapshot, self.context.environment);
        note_left_out(&step.node.name, snapshot);
        let installed = self.install_edited(&copy, method);
        let (products, readers) = installed.map_err(|error| self.abandon(error))?;
        // An edit that changes no installed file needs no new prefix, and rebuilds no dependent.
        let (searched, prefix, built) = match previous {
            Some(previous) if manifest::hold_the_same(&previous.prefix, prefix) => {
                self.context.store.remove_prefix(prefix)?;
                (previous.searched, previous.prefix, false)
            }
            _ => (self.finish(readers)?.searched, prefix.clone(), true),
        };
        let state = TreeState::of(step, products, &prefix);
        step.tree.note_success(&state)?;
        Ok(Installed { built, ..step.installed_as(state.finished(searched)) })
    }

    /// Fills the prefix. Returns the fingerprint of the products, and who may read them.
    fn install_edited(&self, copy: &TreeCopy, method: BuildMethod) -> Result<(String, Readers)> {
        let (tree, name) = (&self.step.tree, &self.step.node.name);
        tree.forget_success()?;
        let mut kept = None;
        if let BuildMethod::Incremental(edits, redo) = method {
            // The update fails if a purge has taken a folder of the copy.
            let ended = match copy.update(&edits.changes, redo.paths(&edits.trace)) {
                Ok(()) => self.run_in_copy(copy, Some((&edits, &redo)))?,
                Err(error) => Err(error.message().to_owned()),
            };
            match ended {
                Ok(ended) => kept = Some((ended, edits.outside)),
                Err(why) => console::step("Building", format!("{name} afresh, as {why}")),
            }
        }
        let (EndedRun { run, notes, files }, mut outside) = match kept {
            Some(kept) => kept,
            None => (self.run_afresh(copy)?, OutsideInputs::default()),
        };
        let trace = notes.trace.as_ref();
        let wildcards = trace.map(|trace| trace.wildcards.clone()).unwrap_or_default();
        self.note_reads(&run, &wildcards, &mut outside);
        let saved = tree.note_outside(&outside).and_then(|()| tree.write_notes(&notes));
        self.require_success(&run).map_err(|error| with_left_out(error, &run, copy)).and(saved)?;
        if let Some(path) = run.recording.as_ref().and_then(|it| copy.edited_original(it)) {
            let path = path.display();
            return Err(error!(
                "the build of {name} read {path} by its absolute path, and it has been edited since the call began"
            )
            .hint("run the command again; a relative path or `{source}` leads to the build's own copy"));
        }
        let written: Option<HashSet<&str>> = trace.map(|it| it.written_paths().collect());
        let is_untouched = |path: &str| written.as_ref().is_some_and(|it| !it.contains(path));
        let products = self.copy_products(&files, |path| match copy.entry(path)? {
            SourceEntry::File(file) if is_untouched(path) => Some(file.contents.is_compiled),
            _ => Some(is_compiled(&tree.folder.join(path_of(path)))),
        })?;
        let read: Vec<&SourceEntry> = match trace {
            Some(trace) => trace.read_paths().filter_map(|path| copy.entry(path)).collect(),
            None => copy.snapshot.listing.entries.values().collect(),
        };
        let readers = read.into_iter().filter_map(|entry| Some(entry.file()?.readers));
        let readers = readers.chain([outside.readers()]);
        Ok((products, readers.fold(copy.snapshot.listing.readers, Readers::and)))
    }

    fn run_afresh(&self, copy: &TreeCopy) -> Result<EndedRun> {
        loop {
            copy.make()?;
            let ended = self.run_in_copy(copy, None)?.map_err(Error::new)?;
            if !self.retries_untraced(&ended.run) {
                return Ok(ended);
            }
        }
    }

    /// The inner error says why the result of an `incremental` build cannot be trusted.
    fn run_in_copy(
        &self,
        copy: &TreeCopy,
        incremental: Option<(&Edits, &Redo)>,
    ) -> Result<Result<EndedRun, String>> {
        let (tree, no_trace, nothing) = (&self.step.tree, Trace::default(), Redo::default());
        let (earlier, redo) =
            incremental.map_or((&no_trace, &nothing), |(it, redo)| (&it.trace, redo));
        let run = self.run_script(earlier)?;
        let (files, versions, was_killed) = (tree.files(), copy.versions(), run.status >= 128);
        let present: HashSet<&str> = files.iter().map(String::as_str).collect();
        let is_gone = |path: &&String| {
            copy.entry(path).is_some_and(|it| *it != SourceEntry::Folder)
                && !present.contains(path.as_str())
        };
        let removed = Digest::default().add_all(versions.keys().filter(is_gone)).short();
        let trace =
            run.whole_recording().map(|it| earlier.after(redo, it, &tree.folder, &self.prefix));
        let trace = match (trace, incremental) {
            // Without a trace, the next build starts afresh.
            (Some(Err(_)), _) if was_killed => None,
            (None, Some(_)) if !was_killed => return Ok(Err("it could not be traced".into())),
            (_, Some((edits, _))) if edits.removed != removed && !was_killed => {
                return Ok(Err("files of its copy are gone".into()));
            }
            (Some(Err(why)), _) => return Ok(Err(why)),
            (Some(Ok(mut trace)), _) => {
                let made = present.iter().copied().filter(|path| !versions.contains_key(*path));
                trace.note_unexplained(made);
                Some(trace)
            }
            (None, _) => None,
        };
        Ok(Ok(EndedRun { run, notes: TreeNotes { versions, trace, removed }, files }))
    }
}

fn note_left_out(package: &str, snapshot: &Snapshot) {
    for (kind, why) in [
        (LeftOut::TooLarge, "too large to copy"),
        (LeftOut::Data, "a job's `data`"),
        (LeftOut::Unreadable, "not readable"),
    ] {
        let all = snapshot.listing.left_out.iter().filter(|(_, own)| **own == kind);
        let names: Vec<&String> = all.map(|(name, _)| name).collect();
        let more = names.len().checked_sub(21).map(|more| format!(" and {} more", more + 1));
        if !names.is_empty() {
            let (names, more) = (quoted_list(names.iter().take(20)), more.unwrap_or_default());
            console::note(format!("the build of {package} does not get {names}{more}: {why}"));
        }
    }
}

/// Adds to a failure the files that the build did not find in its copy, although the original has them.
fn with_left_out(error: Error, run: &ScriptRun, copy: &TreeCopy) -> Error {
    let Some(recording) = &run.recording else { return error };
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
