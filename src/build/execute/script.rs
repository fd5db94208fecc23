//! Runs a package's build script, traced where this machine allows it, and notes what it read.

use std::path::{Path, PathBuf};
use std::time::Instant;

use super::Executor;
use crate::build::incremental::{self, BuildFolders, Recorder, Recording, Trace, Wildcards};
use crate::build::outside::OutsideInputs;
use crate::build::{failure, progress, tree};
use crate::diagnostic::{Error, Result, console};
use crate::execute::Interrupt;
use crate::host::{files, look};
use crate::recipe::System;
use crate::snapshot::path_of;
use crate::trace::{self, Method};

/// No build file is larger, so a larger file is not searched for the names of variables.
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

/// How one run of the build script ended.
pub struct ScriptRun {
    pub status: i32,
    /// Absent where the script could not be traced.
    pub recording: Option<Recording>,
    was_interrupted: bool,
}

impl ScriptRun {
    pub fn whole_recording(&self) -> Option<&Recording> {
        self.recording.as_ref().filter(|recording| !recording.is_incomplete)
    }
}

impl Executor<'_> {
    /// Runs the script in the prepared tree, with an empty prefix. `earlier` is the tree's trace.
    pub(super) fn run_script(&self, earlier: &Trace) -> Result<ScriptRun> {
        let (tree, environment, lock) = (&self.step.tree, self.context.environment, self.lock);
        let mut commands = self.step.commands(&self.prefix)?;
        commands.source.clone_from(&commands.copy);
        files::write_script(&tree.script(), &commands.script()?)?;
        self.context.store.create_prefix(&self.prefix)?;
        // Catching Ctrl-C lets the trace be saved for the next build. Slurm stops a build job.
        let interrupt = (!self.context.is_build_job()).then(Interrupt::catch).transpose()?;
        let is_pressed = || interrupt.as_ref().is_some_and(Interrupt::is_pressed);
        let (mut recording, began, log) = (None, Instant::now(), tree.log());
        let is_fresh = !tree.work().join("CMakeCache.txt").exists();
        let status = tree.marked(|| {
            for method in self.trace_methods()? {
                let tick = || {
                    progress::show_last_line(environment, began, &log);
                    !is_pressed()
                };
                let command = progress::logged(progress::gated(&tree.script(), environment), &log)?;
                let mut recorder = Recorder::new(self.folders()?, earlier, &tick);
                let mut shared = Ok(());
                let started = |child: &mut _| shared = progress::let_through(child, lock);
                if let Some(status) = trace::run(method, command, started, &mut recorder)? {
                    progress::show(environment, "");
                    recording = Some(recorder.finish(status == 0));
                    return shared.map(|()| status);
                }
                log::debug!("this machine does not allow tracing by {method}");
            }
            progress::run_logged(&tree.script(), &log, environment, lock)
        })?;
        self.step.note_unused_options(is_fresh)?;
        let was_interrupted = is_pressed();
        let status = if was_interrupted { 130 } else { status };
        Ok(ScriptRun { status, recording, was_interrupted })
    }

    /// The methods of tracing, in the order in which to try them.
    fn trace_methods(&self) -> Result<Vec<Method>> {
        let chosen = self.context.environment.get("SORTIE_TRACE").map(str::parse).transpose();
        Ok(match chosen.map_err(|error: Error| error.within("SORTIE_TRACE"))? {
            // Spack keeps its own account of what each build depends on.
            _ if self.step.node.package.spack.is_some() || !self.may_trace.get() => Vec::new(),
            Some(method) => vec![method],
            None => vec![Method::Listener, Method::Ptrace],
        })
    }

    /// Whether `run` may have failed only for being traced. If so, the next run is not traced.
    pub(super) fn retries_untraced(&self, run: &ScriptRun) -> bool {
        let needs_privilege = run.recording.as_ref().is_some_and(|it| it.needs_privilege);
        let retries = needs_privilege && (1..128).contains(&run.status);
        if retries {
            let name = &self.step.node.name;
            let why = "as it runs a setuid program";
            console::step("Building", format!("{name} again and untraced, {why}"));
            self.may_trace.set(false);
        }
        retries
    }

    fn folders(&self) -> Result<BuildFolders> {
        let Self { context, step, .. } = self;
        let real = |path: &Path| path.canonicalize().ok();
        let named = |variable| real(Path::new(context.environment.get(variable)?));
        let project = real(&context.recipe.root).filter(|_| context.recipe.builtin_job.is_none());
        // Compilers keep their caches in the home folder, so that cannot be guarded as a whole.
        let holds_home = |root: &PathBuf| named("HOME").is_some_and(|home| home.starts_with(root));
        let sources = self.sources.frozen.keys().cloned().chain(project);
        let guarded: Vec<PathBuf> = sources.filter(|root| !holds_home(root)).collect();
        let writable = context.own_folders.iter().cloned().chain(named("TMPDIR"));
        let writable = writable.chain(real(&context.store.root));
        let is_inside = |inner: &PathBuf| guarded.iter().any(|root| inner.starts_with(root));
        let tree = fs_err::canonicalize(&step.tree.folder)?;
        Ok(BuildFolders {
            log: tree.join(step.tree.log().file_name().unwrap_or_default()),
            copy: tree::copy_name(step.system),
            tree,
            prefix: fs_err::canonicalize(&self.prefix)?,
            stores: context.stores().filter_map(|store| real(&store.root)).collect(),
            unguarded: writable.filter(is_inside).collect(),
            guarded,
        })
    }

    pub(super) fn require_success(&self, run: &ScriptRun) -> Result<()> {
        let name = &self.step.node.name;
        let refused = run.recording.as_ref().and_then(|it| it.refused.as_ref()).map(|path| {
            format!("it was kept from writing {}, which is in your source; `{{source}}` is its own copy", path.display())
        });
        if run.was_interrupted {
            return Err(error!("the build of {name} was interrupted")
                .hint("the same command goes on with it"));
        }
        if run.status != 0 {
            let error =
                failure::describe(name, run.status, &self.step.tree.log(), self.context.site);
            return Err(refused.into_iter().fold(error, Error::hint));
        }
        if let Some(refused) = refused {
            console::warn(&Error::new(refused).within(format!("the build of {name}")));
        }
        Ok(())
    }

    /// Adds to `outside` the files and the variables that `run` read outside its source.
    pub(super) fn note_reads(
        &self,
        run: &ScriptRun,
        wildcards: &Wildcards,
        outside: &mut OutsideInputs,
    ) {
        let Self { context, step, .. } = self;
        let Some(environments) = step.environments() else { return };
        let (tree, recording, loaded) = (&step.tree, run.whole_recording(), environments.loaded);
        let in_tree = |path: &str| tree.folder.join(path_of(path));
        let mut read: Vec<PathBuf> = match recording {
            // Files that are only copied cannot read a variable.
            _ if step.system == System::None && !step.node.is_python_environment => Vec::new(),
            Some(recording) => recording.sources_read().map(in_tree).collect(),
            None => tree.files().iter().map(|path| in_tree(path)).collect(),
        };
        if let Some(recording) = &run.recording {
            // An update of the operating system must not rebuild a whole stack, and a compute node
            // has other system files than the login node that compares them.
            let with_system = step.frozen().is_some() && !context.is_build_job();
            outside.add(recording, wildcards, with_system, &environments);
            let is_build_file = |path: &Path| {
                !look::is_of_the_system(path) || path.extension().is_some_and(|it| it == "cmake")
            };
            let others =
                recording.outside.iter().filter(|(path, it)| it.is_read && is_build_file(path));
            read.extend(others.map(|(path, _)| path.clone()));
        }
        if recording.is_none() {
            let installed = step.software.packages.iter().filter(|it| it.is_external);
            let searched = SEARCH_PATHS.iter().filter_map(|name| loaded.get(name));
            let searched = searched.flat_map(std::env::split_paths);
            let searched = searched.filter(|it| !it.starts_with(&context.store.root));
            outside.add_folders(installed.map(|it| it.prefix.clone()).chain(searched));
        }
        let texts = read.iter().filter(|it| it.is_file());
        let texts = texts.filter_map(|it| files::read_bytes(it, LARGEST_TEXT).ok());
        let bash = step.node.document.strings().into_iter();
        let bash = bash.filter(|(key, _)| ["before", "script", "after"].contains(key));
        let in_programs = recording.is_some_and(|it| it.ran_own_program(&tree.folder));
        let mut names = incremental::named_in(texts.chain(bash.map(|it| it.1.into())), in_programs);
        // A compiler wrapper reads whatever its modules set.
        let of_modules = loaded.names().filter(|it| loaded.raw(it) != context.environment.raw(it));
        names.extend(of_modules.filter(|name| !incremental::is_volatile(name)).map(str::to_owned));
        outside.add_variables(names, &environments);
    }
}
