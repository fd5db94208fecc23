//! Executes the plan for one package: runs its script in its tree, and finishes its prefix.

mod edited;
mod script;

use std::cell::Cell;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

pub use edited::reuse;

use super::freeze::{self, Products, is_compiled, programs_in};
use super::incremental::Trace;
use super::manifest::{self, Manifest};
use super::outside::{self, OutsideInputs};
use super::plan::{BuildMethod, BuildPlan};
use super::step::BuildStep;
use super::tree::{TreeState, copy_name};
use super::{BuildContext, Installed, SourceFolders, failure};
use crate::check::BuiltWith;
use crate::diagnostic::{Error, OkOrLog, Result, console};
use crate::host::{Lock, Readers, files, mark, readers, secrets};
use crate::recipe::{Package, System};
use crate::shape::TimeLimit;
use crate::snapshot::path_of;

/// One build of one package into a new prefix.
pub struct Executor<'a> {
    context: &'a BuildContext<'a>,
    sources: &'a SourceFolders<'a>,
    step: &'a BuildStep,
    prefix: PathBuf,
    /// The lock on the tree.
    lock: &'a Lock,
    /// Turns false once the script has failed for being traced.
    may_trace: Cell<bool>,
}

impl<'a> Executor<'a> {
    pub fn run(
        context: &'a BuildContext<'a>,
        sources: &'a SourceFolders<'a>,
        step: &'a BuildStep,
        BuildPlan { method, reason, prefix, previous }: BuildPlan,
        lock: &'a Lock,
    ) -> Result<Installed> {
        let executor = Self { context, sources, step, prefix, lock, may_trace: Cell::new(true) };
        executor.check()?;
        console::step("Building", format!("{} ({reason})", step.node.name));
        mark::create_private(&step.tree.folder)?;
        let began = Instant::now();
        let installed = match step.frozen() {
            Some(frozen) => executor.build_edited(&frozen.source.snapshot, method, previous)?,
            None => executor.build_fixed(method)?,
        };
        let took = TimeLimit::from_seconds(began.elapsed().as_secs());
        let remark = if installed.built { "" } else { ", with the same result as before" };
        console::step("Built", format!("{} in {took}{remark}", step.node.name));
        Ok(installed)
    }

    /// Refuses what cannot be built, before the tree is changed.
    fn check(&self) -> Result<()> {
        let (step, node) = (self.step, &self.step.node);
        if step.frozen().is_none() {
            step.tree.refuse_newer()?;
        }
        step.compilers.check(&step.software, node)?;
        let Package { before, script, after, .. } = &node.package;
        for (key, bash) in [("before", before), ("script", script), ("after", after)] {
            let checked = bash.iter().try_for_each(|it| it.check_syntax(self.context.environment));
            checked.map_err(|error| error.at(node.document.locate(&[key])))?;
        }
        step.commands(&step.tree.folder)?.script().map(drop)
    }

    fn build_fixed(&self, method: BuildMethod) -> Result<Installed> {
        let step = self.step;
        let products = self.install_fixed(method).map_err(|error| self.abandon(error))?;
        // The build is as private as the download that it was made from.
        let download = step.root.with_file_name("");
        let manifest = self.finish(Readers::alone(&download, &fs_err::metadata(&download)?))?;
        let state = TreeState::of(step, products, &self.prefix);
        match step.jobs_use_tree {
            true => step.tree.note_success(&state)?,
            // Nothing needs the tree any more, and quotas count its files.
            false => files::discard(&step.tree.folder)?,
        }
        Ok(Installed { built: true, ..step.installed_as(state.finished(manifest.searched)) })
    }

    /// Fills the prefix, and returns the fingerprint of the products.
    fn install_fixed(&self, method: BuildMethod) -> Result<String> {
        let (step, tree, environment) = (self.step, &self.step.tree, self.context.environment);
        let mut resumed =
            if let BuildMethod::Resume(outside) = method { Some(*outside) } else { None };
        let run = loop {
            tree.prepare_fixed(step.system, &step.root, resumed.is_some(), environment)?;
            let run = self.run_script(&Trace::default())?;
            if !self.retries_untraced(&run) {
                break run;
            }
            resumed = None;
        };
        let mut outside: OutsideInputs = resumed.unwrap_or_default();
        self.note_reads(&run, &Default::default(), &mut outside);
        let saved = tree.note_outside(&outside);
        self.require_success(&run).and(saved)?;
        self.copy_products(&tree.files(), |path| {
            let name = path_of(path.strip_prefix(copy_name(step.system))?.strip_prefix('/')?);
            step.root.join(name).exists().then(|| is_compiled(&tree.folder.join(path_of(path))))
        })
    }

    /// Copies the products into the prefix where nothing installed them, and returns their
    /// fingerprint. The arguments are as for `Products::of`.
    fn copy_products(
        &self,
        files: &[String],
        is_compiled_source: impl Fn(&str) -> Option<bool>,
    ) -> Result<String> {
        let (BuildStep { node, tree, system, .. }, prefix) = (self.step, &self.prefix);
        freeze::replace_links_into(&tree.folder, prefix)?;
        let products = Products::of(tree, files, is_compiled_source);
        let lacks_programs = node.is_project && programs_of(prefix).next().is_none();
        let installs = node.package.install != Some(false);
        if *system != System::None && (!installs || manifest::is_empty(prefix) || lacks_programs) {
            products.freeze(prefix)?;
        }
        Ok(products.fingerprint())
    }

    /// Removes the prefix of a build that has failed with `error`.
    fn abandon(&self, error: Error) -> Error {
        let is_full = error.lacks_room() || failure::is_out_of_space(&self.step.tree);
        if mark::is_on(&self.prefix) {
            self.context.store.remove_prefix(&self.prefix).ok_or_log();
        }
        // On a full disk any file of the tree may be cut short, and the next build needs the room.
        if is_full && self.step.tree.clear().ok_or_log().is_some() {
            return error.hint("the store's disk or quota is full, or nearly: free some space (`sortie clean`), or move it with `sortie config store DIR`");
        }
        error
    }

    /// Marks the prefix as finished, with the script and the log that made it, and opens it to `readers`.
    fn finish(&self, readers: Readers) -> Result<Manifest> {
        let (step @ BuildStep { tree, software, .. }, prefix) = (self.step, &self.prefix);
        let own = prefix.join(manifest::OWN);
        files::remove(&own)?;
        fs_err::create_dir(&own)?;
        // The script quotes the recipe, and the log may quote the script.
        let script = String::from_utf8_lossy(&fs_err::read(tree.script())?).into_owned();
        let has_secret = secrets::mask(&script) != script;
        let of_recipe = if has_secret { Readers::Owner } else { self.context.recipe.readers() };
        for (file, name) in [(tree.script(), "build.sh"), (tree.log(), "build.log")] {
            files::copy(&file, &own.join(name))?;
            of_recipe.restrict(&own.join(name))?;
        }
        if let Some(environment) = software.environment() {
            BuiltWith::record(prefix, programs_of(prefix), &environment)?;
        }
        step.keep_unused_options(&own)?;
        if step.frozen().is_none() {
            files::copy(&tree.folder.join(outside::FILE), &own.join(outside::FILE))?;
        }
        // What a dependency holds may have been linked or copied into this package.
        let built_on = software.packages.iter().filter(|it| !it.is_external).map(|it| &it.prefix);
        let readers_of =
            |it: &PathBuf| Some(Readers::alone(it, &fs_err::metadata(it).ok_or_log()?));
        let readers = built_on.filter_map(readers_of).fold(readers, Readers::and);
        // A folder that was just made shows what the user's umask and the store's group allow.
        let usual = fs_err::metadata(&own)?;
        readers::set_mode(prefix, readers.limit(usual.mode(), usual.gid()))?;
        let manifest = Manifest {
            inputs: step.inputs.clone(),
            modules: software.loaded.as_ref().map(|loaded| loaded.all.clone()).unwrap_or_default(),
            built_on: software.packages.iter().map(|package| package.prefix.clone()).collect(),
            ..Manifest::new(&step.node.name, prefix)
        };
        let manifest = manifest.finish(prefix)?;
        files::remove(&mark::beside(prefix)).map(|()| manifest)
    }
}

fn programs_of(prefix: &Path) -> impl Iterator<Item = PathBuf> {
    programs_in(&prefix.join("bin")).chain(programs_in(prefix))
}
