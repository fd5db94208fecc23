//! One run of a package's build script, traced where this machine allows it, and what surrounds it.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use super::incremental::{self, Places, Recorder, Recording, Trace, Wildcards};
use super::manifest::{self, Manifest};
use super::outside::{self, Environments, Outside};
use super::step::Step;
use super::{Builder, failure, freeze::programs_in, progress};
use crate::check::BuiltWith;
use crate::diagnostic::{Error, Result, console};
use crate::execute::Interrupt;
use crate::host::{Lock, Readers, files, look, mark, readers, secrets};
use crate::recipe::{Package, System};
use crate::snapshot::path_of;
use crate::trace::{self, Method};

/// No build file is larger, so a larger one is not searched for the names of variables.
const LARGEST_TEXT: u64 = 4 << 20;
/// Where a build that was not traced is likely to have found its headers and libraries.
const SEARCH_PATHS: [&str; 6] = [
    "CPATH",
    "C_INCLUDE_PATH",
    "CPLUS_INCLUDE_PATH",
    "LIBRARY_PATH",
    "CMAKE_PREFIX_PATH",
    "PKG_CONFIG_PATH",
];

pub struct Attempt {
    pub status: i32,
    /// `None` where it could not be traced.
    pub recording: Option<Recording>,
    was_interrupted: bool,
}

impl Attempt {
    pub fn whole_recording(&self) -> Option<&Recording> {
        self.recording.as_ref().filter(|recording| !recording.is_incomplete)
    }
}

impl Step {
    fn environments(&self) -> Option<Environments<'_>> {
        let loaded = &self.software.loaded.as_ref()?.environment;
        Some(Environments { loaded, whole: self.software.environment()? })
    }
}

impl Builder<'_> {
    /// Refuses what cannot be built, and says that the build starts.
    pub(super) fn begin(&self, step: &Step) -> Result<Instant> {
        let node = &step.node;
        step.compilers.check(&step.software, node)?;
        let Package { before, script, after, .. } = &node.package;
        for (key, bash) in [("before", before), ("script", script), ("after", after)] {
            bash.iter()
                .try_for_each(|bash| bash.check_syntax(self.environment))
                .map_err(|error| error.at(node.document.locate(&[key])))?;
        }
        step.commands(&step.tree.folder, |commands| commands.script())?;
        console::step("Building", format!("{} ({})", node.name, self.reason(step)));
        mark::create_private(&step.tree.folder)?;
        Ok(Instant::now())
    }

    /// Runs the script in the prepared tree, with a new and empty `prefix`. `earlier` is the trace
    /// of what the tree holds.
    pub(super) fn run_script(
        &self,
        step: &Step,
        prefix: &Path,
        earlier: &Trace,
        lock: &Lock,
    ) -> Result<Attempt> {
        let tree = &step.tree;
        step.is_copied.set(true);
        files::write_script(&tree.script(), &step.commands(prefix, |commands| commands.script())?)?;
        self.store.create_prefix(prefix)?;
        // A build job is stopped by Slurm. Elsewhere the trace outlives Ctrl-C, so the next build goes on.
        let interrupt = (!self.venue.is_build_job()).then(Interrupt::catch).transpose()?;
        let is_pressed = || interrupt.as_ref().is_some_and(Interrupt::is_pressed);
        let (mut recording, began, log) = (None, Instant::now(), tree.log());
        let environment = self.environment;
        let is_fresh = !tree.work().join("CMakeCache.txt").exists();
        let status = tree.marked(|| {
            for method in self.methods(step)? {
                let tick = || {
                    progress::show_last_line(environment, began, &log);
                    !is_pressed()
                };
                let command = progress::logged(progress::gated(&tree.script(), environment), &log)?;
                let mut recorder = Recorder::new(self.places(step, prefix)?, earlier, tick);
                let mut shared = Ok(());
                let started = |child: &mut _| shared = progress::let_through(child, lock);
                if let Some(status) = trace::run(method, command, started, &mut recorder)? {
                    progress::show(environment, "");
                    recording = Some(recorder.finish(status == 0));
                    return shared.map(|()| status);
                }
            }
            progress::run_logged(&tree.script(), &log, environment, lock)
        })?;
        step.note_unused_options(is_fresh)?;
        let was_interrupted = is_pressed();
        Ok(Attempt {
            status: if was_interrupted { 130 } else { status },
            recording,
            was_interrupted,
        })
    }

    /// The ways to trace `step`, in the order in which to try them.
    fn methods(&self, step: &Step) -> Result<Vec<Method>> {
        let chosen = self.environment.get("SORTIE_TRACE").map(str::parse).transpose();
        Ok(match chosen.map_err(|error: Error| error.within("SORTIE_TRACE"))? {
            // Spack keeps its own account of what each build depends on.
            _ if step.node.package.spack.is_some() || step.is_untraced.get() => Vec::new(),
            Some(method) => vec![method],
            None => vec![Method::Listener, Method::Ptrace],
        })
    }

    /// Whether `attempt` may have failed only for being traced. If so, the next one is not.
    pub(super) fn retries_untraced(&self, step: &Step, attempt: &Attempt) -> bool {
        let needs_privilege = attempt.recording.as_ref().is_some_and(|it| it.needs_privilege);
        let retries = needs_privilege && (1..128).contains(&attempt.status);
        if retries {
            console::step(
                "Building",
                format!("{} again and untraced, as it runs a setuid program", step.node.name),
            );
            step.is_untraced.set(true);
        }
        retries
    }

    fn places(&self, step: &Step, prefix: &Path) -> Result<Places> {
        let real = |path: &Path| path.canonicalize().ok();
        let named = |variable| real(Path::new(self.environment.get(variable)?));
        let project = self.recipe.builtin_job.is_none().then(|| real(&self.recipe.root)).flatten();
        // Compilers keep their caches in the home, so that cannot be guarded as a whole.
        let holds_home = |root: &PathBuf| named("HOME").is_some_and(|home| home.starts_with(root));
        let guarded: Vec<PathBuf> =
            self.frozen.keys().cloned().chain(project).filter(|root| !holds_home(root)).collect();
        let writable =
            self.own_folders.iter().cloned().chain(named("TMPDIR")).chain(real(&self.store.root));
        let is_inside = |inner: &PathBuf| guarded.iter().any(|root| inner.starts_with(root));
        let tree = fs_err::canonicalize(&step.tree.folder)?;
        Ok(Places {
            log: tree.join(step.tree.log().file_name().unwrap_or_default()),
            copy: super::tree::copy_name(step.system),
            tree,
            prefix: fs_err::canonicalize(prefix)?,
            stores: self.stores().filter_map(|store| real(&store.root)).collect(),
            unguarded: writable.filter(is_inside).collect(),
            guarded,
        })
    }

    /// An error unless the script succeeded.
    pub(super) fn judge(&self, step: &Step, attempt: &Attempt) -> Result<()> {
        let name = &step.node.name;
        let refused = attempt.recording.as_ref().and_then(|it| it.refused.as_ref()).map(|path| {
            format!("it was kept from writing {}, which is in your source; `{{source}}` is its own copy", path.display())
        });
        match (attempt.status, refused) {
            _ if attempt.was_interrupted => {
                Err(Error::new(format!("the build of {name} was interrupted"))
                    .hint("the same command goes on with it"))
            }
            (0, None) => Ok(()),
            (0, Some(refused)) => {
                console::warn(&Error::new(refused).within(format!("the build of {name}")));
                Ok(())
            }
            (status, refused) => {
                let error = failure::describe(name, status, &step.tree.log(), self.site);
                Err(refused.into_iter().fold(error, Error::hint))
            }
        }
    }

    /// Removes the prefix of a build that has failed with `error`.
    pub(super) fn abandon(&self, step: &Step, prefix: &Path, error: Error) -> Error {
        let is_full = failure::is_out_of_space(&step.tree.folder);
        if mark::is_on(prefix) {
            let _ = self.store.remove_prefix(prefix);
        }
        // Any file there may be cut short, and the next build needs the room.
        if is_full && step.tree.clear().is_ok() {
            return error.hint("the store's disk or quota is full: free some space (`sortie clean`), or move it with `sortie config store DIR`");
        }
        error
    }

    /// Marks `prefix` as finished, with the script and the log that made it, and opens it to `readers`.
    pub(super) fn finish(&self, step: &Step, prefix: &Path, readers: Readers) -> Result<Manifest> {
        let own = prefix.join(manifest::OWN);
        files::remove(&own)?;
        fs_err::create_dir(&own)?;
        // The script quotes the recipe, and the log may quote the script.
        let script = String::from_utf8_lossy(&fs_err::read(step.tree.script())?).into_owned();
        let of_recipe = match secrets::mask(&script) == script {
            true => self.recipe.readers(),
            false => Readers::Owner,
        };
        for (file, name) in [(step.tree.script(), "build.sh"), (step.tree.log(), "build.log")] {
            fs_err::copy(file, own.join(name))?;
            of_recipe.restrict(&own.join(name))?;
        }
        if let Some(environment) = step.software.environment() {
            let programs = programs_in(&prefix.join("bin")).chain(programs_in(prefix));
            BuiltWith::record(prefix, programs, &environment)?;
        }
        step.keep_unused_options(&own)?;
        if step.is_fixed {
            fs_err::copy(step.tree.folder.join(outside::FILE), own.join(outside::FILE))?;
        }
        // What a dependency holds may have been linked or copied into this one.
        let built_on = step.software.packages.iter().filter(|it| !it.is_external);
        let built_on =
            built_on.filter_map(|it| Some(Readers::alone(&it.prefix, &it.prefix.metadata().ok()?)));
        let readers = built_on.fold(readers, Readers::and);
        // A folder that was just made shows what the user's umask and the store's group allow.
        let usual = fs_err::metadata(&own)?;
        readers::set_mode(prefix, readers.limit(usual.mode(), usual.gid()))?;
        let software = &step.software;
        let manifest = Manifest {
            inputs: step.inputs.clone(),
            modules: software.loaded.as_ref().map(|loaded| loaded.all.clone()).unwrap_or_default(),
            built_on: software.packages.iter().map(|package| package.prefix.clone()).collect(),
            ..Manifest::new(&step.node.name, prefix)
        };
        let manifest = manifest.finish(prefix)?;
        files::remove(&mark::beside(prefix)).map(|()| manifest)
    }

    /// Adds to `outside` what `attempt` read there.
    pub(super) fn note_reads(
        &self,
        step: &Step,
        attempt: &Attempt,
        wildcards: &Wildcards,
        outside: &mut Outside,
    ) {
        let Some(environments) = step.environments() else { return };
        let (tree, recording) = (&step.tree, attempt.whole_recording());
        let mut read: Vec<PathBuf> = match recording {
            // Nothing is run on the files that are only copied.
            _ if step.system == System::None && !step.node.is_python_environment => Vec::new(),
            Some(recording) => {
                recording.sources_read().map(|it| tree.folder.join(path_of(it))).collect()
            }
            None => tree.files().iter().map(|it| tree.folder.join(path_of(it))).collect(),
        };
        if let Some(recording) = &attempt.recording {
            // An update of the system must not rebuild a whole stack, and a compute node has its own.
            outside.add(
                recording,
                wildcards,
                !step.is_fixed && !self.venue.is_build_job(),
                &environments,
            );
            let is_build_file = |path: &Path| {
                !look::is_of_the_system(path) || path.extension().is_some_and(|it| it == "cmake")
            };
            let others =
                recording.outside.iter().filter(|(path, seen)| seen.is_read && is_build_file(path));
            read.extend(others.map(|(path, _)| path.clone()));
        }
        if recording.is_none() {
            let installed = step.software.packages.iter().filter(|it| it.is_external);
            let searched = SEARCH_PATHS.iter().filter_map(|name| environments.loaded.get(name));
            let searched = searched
                .flat_map(std::env::split_paths)
                .filter(|it| !it.starts_with(&self.store.root));
            outside.add_looks(installed.map(|it| it.prefix.clone()).chain(searched));
        }
        let texts = read
            .iter()
            .filter(|it| it.is_file())
            .filter_map(|it| files::read_bytes(it, LARGEST_TEXT).ok());
        let bash = step.node.document.strings().into_iter();
        let bash = bash
            .filter(|(key, _)| ["before", "script", "after"].contains(key))
            .map(|(_, it)| it.into());
        let in_programs = recording.is_some_and(|it| it.ran_own_program(&tree.folder));
        let mut names: BTreeSet<String> = incremental::named_in(texts.chain(bash), in_programs);
        // A compiler wrapper reads whatever its modules set.
        let is_of_module =
            |name: &&str| environments.loaded.raw(name) != self.environment.raw(name);
        let of_modules = environments.loaded.names().filter(is_of_module);
        names.extend(of_modules.filter(|name| !incremental::is_passing(name)).map(str::to_owned));
        outside.add_variables(names, &environments);
    }

    /// What has changed of `outside`, which is kept in `folder`, as a cause for building `step`.
    pub(super) fn outside_change(
        &self,
        step: &Step,
        outside: &Outside,
        folder: &Path,
    ) -> Result<Option<String>> {
        let Some(environments) = step.environments() else { return Ok(None) };
        let Some(change) = outside.first_change(&environments) else { return Ok(None) };
        if !self.venue.vouches_for(step) {
            return Ok(Some(format!("{change} changed")));
        }
        if folder.starts_with(&self.store.root) {
            let mut adopted = outside.clone();
            adopted.adopt(&environments);
            files::write_compact_json(&folder.join(outside::FILE), &adopted)?;
        }
        Ok(None)
    }
}
