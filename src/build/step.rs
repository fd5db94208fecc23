//! One package: what goes into it, and what comes of it.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Instant;

use indexmap::IndexMap;

use super::commands::Commands;
use super::compilers::{Compilers, LANGUAGES};
use super::fetch::{Origin, WheelOrder};
use super::freeze::{self, Products, programs_in};
use super::graph::Node;
use super::history::Build;
use super::manifest::{self, Manifest};
use super::software::set_all;
use super::tree::{State, Tree};
use super::{BuildTarget, Builder, Fresh, Frozen, Installed, Software};
use crate::diagnostic::{Error, Result, console};
use crate::host::{Digest, Word};
use crate::recipe::{FILE_NAME, Package, System};
use crate::shape::TimeLimit;

/// What a prefix is taken to hold before it is built.
const USUAL_FOLDERS: [&str; 3] = ["bin", "lib", "include"];
/// Keys that say where the source is had or the build is run, and so do not change the result.
const CIRCUMSTANCES: [&str; 8] =
    ["git", "ref", "url", "sha256", "request", "test", "tools", "dependents"];

/// A digest of each thing that goes into a build, by the name that a person knows it by.
pub type Inputs = IndexMap<String, String>;

pub(super) struct Step {
    pub node: Rc<Node>,
    /// `System::None` until `settle` is called, which takes a look at the source.
    pub system: System,
    /// The whole source, and the path in it where the build starts.
    pub root: PathBuf,
    pub subdir: PathBuf,
    /// The source was downloaded, or there is none. Otherwise it is `frozen`.
    pub is_fixed: bool,
    pub frozen: Option<Rc<Frozen>>,
    /// Why it is built, where its inputs do not tell.
    pub cause: Option<String>,
    /// The tree has its copy of the source.
    pub is_copied: Cell<bool>,
    /// A traced attempt has failed for being traced.
    pub is_untraced: Cell<bool>,
    pub software: Software,
    pub compilers: Compilers,
    pub inputs: Inputs,
    pub tree: Tree,
    /// For what pip downloads.
    pub downloads: PathBuf,
    /// Under which the history lists it.
    pub key: String,
    jobs: u32,
}

impl Builder<'_> {
    pub(super) fn bring_up_to_date(
        &mut self,
        node: &Rc<Node>,
        target: &BuildTarget,
        software: Software,
    ) -> Result<Installed> {
        let (step, mut installed) = match self.origin_of(node)? {
            Origin::Prefix(configured) => return self.take_installed(node, configured, &software),
            Origin::Folder => self.provide_edited(node, target, software)?,
            Origin::Fixed(remote) => self.provide_fixed(node, remote.as_ref(), target, software)?,
        };
        if let Some(orders) = &mut self.wheel_orders
            && node.uses_pip()
            && !self.done.contains_key(&step.tree.folder)
        {
            orders.push(WheelOrder::of(&step, &installed.prefix));
        }
        // A build that is only planned may turn out to read them.
        let is_known = !(self.dry_run && installed.built);
        for warning in
            step.unused_options(&installed.prefix, FILE_NAME).into_iter().filter(|_| is_known)
        {
            if !self.warned.iter().any(|said| said == warning.message()) {
                console::warn(&warning);
                self.warned.push(warning.message().to_owned());
            }
        }
        installed.built |= self.venue.has_built(&installed.prefix);
        if !self.dry_run && !self.done.contains_key(&step.tree.folder) {
            let folders = installed.folders_in_store().to_vec();
            let build = Build { name: node.name.clone(), inputs: step.inputs, folders };
            self.history.update(&self.store, |history| {
                history.builds.insert(step.key.clone(), build.clone()).as_ref() != Some(&build)
            })?;
        }
        self.venue.note_seen_to(&step.key);
        self.done.entry(step.tree.folder).or_insert_with(|| installed.clone());
        Ok(installed)
    }

    /// What this call has already made of the same step.
    pub(super) fn done_before(&self, step: &Step) -> Option<Installed> {
        let done = self.done.get(&step.tree.folder)?;
        Some(Installed { node: Rc::clone(&step.node), ..done.clone() })
    }

    /// `own` are the inputs that depend on the kind of source.
    pub(super) fn plan(
        &mut self,
        node: &Rc<Node>,
        (root, is_fixed): (PathBuf, bool),
        own: &[(&str, &str)],
        target: &BuildTarget,
        mut software: Software,
    ) -> Result<Step> {
        let compilers = software.add_compilers(node, target, self.site)?;
        if node.package.spack.is_some() {
            software.spack = Some(self.spack_settings(target, &software)?);
        }
        software.add_build_paths();
        let jobs = self.jobs_for(node);
        software.placeholders.set("jobs", jobs);
        let inputs = self.inputs(node, own, is_fixed, &software, &compilers)?;
        let tree = self.store.tree(&node.name, &hash_of(&inputs));
        let (toolchain, gpus) = (&software.toolchain.name, target.architectures().join(","));
        Ok(Step {
            node: Rc::clone(node),
            system: System::None,
            root,
            subdir: node.subdir()?,
            is_fixed,
            frozen: None,
            cause: None,
            is_copied: Cell::new(false),
            is_untraced: Cell::new(false),
            key: format!("{} {} {toolchain} {gpus}", node.name, self.site.name),
            downloads: self.downloads_for(&software),
            software,
            compilers,
            inputs,
            tree,
            jobs,
        })
    }

    /// A dry run only warns of a missing source, since the recipe may be tried away from it.
    pub(super) fn system_of(&self, node: &Node, root: &Path, subdir: &Path) -> Result<System> {
        let (package, top) = (&node.package, root.join(subdir));
        let system = node.declared_system().or_else(|| System::detect(&top));
        let refuse = |key, message: String, hint: &str| {
            Error::new(message).at(node.document.locate(&[key])).hint(hint)
        };
        let missing = match system {
            Some(System::Script) if package.script.is_none() => {
                return Err(refuse(
                    "system",
                    format!("{} has no `script` to run", node.name),
                    "add `script = \"...\"`",
                ));
            }
            Some(system) if system != System::Script && package.script.is_some() => {
                let hint = "set `system = \"script\"`, or move these lines to `after`";
                return Err(refuse(
                    "script",
                    format!("a {system} build does not use `script`"),
                    hint,
                ));
            }
            _ if !top.is_dir() => {
                let (key, hint) = match root.is_dir() {
                    true => (
                        "subdir",
                        "it starts inside the source, without an archive's single top folder",
                    ),
                    false => ("path", "the path starts from the recipe's folder"),
                };
                refuse(key, format!("there is no folder {}", top.display()), hint)
            }
            Some(system @ (System::Script | System::None)) => return Ok(system),
            // `before` may make the build file, as by copying one of several.
            Some(system) if system.sign_in(&top).is_some() || package.before.is_some() => {
                return Ok(system);
            }
            Some(system) => {
                let hint =
                    System::detect(&top).map(|other| format!("it looks like a {other} project"));
                let hint = hint
                    .as_deref()
                    .unwrap_or("name the folder that has its build files with `subdir`");
                refuse(
                    "system",
                    format!("{} has nothing for {system} to build", top.display()),
                    hint,
                )
            }
            None => refuse(
                "system",
                format!("cannot tell how to build {}", top.display()),
                "set `system`, or give a `script`",
            ),
        };
        let system = system.filter(|_| self.dry_run).ok_or(missing.clone())?;
        console::warn(&missing);
        Ok(system)
    }

    /// Says what a build would do. Without `commands`, the build system is not known yet.
    pub(super) fn describe(&self, step: &Step, prefix: &Path, commands: bool) -> Result<Installed> {
        let (name, reason) = (&step.node.name, self.reason(step));
        match (self.only_looks, commands) {
            (true, _) => {
                return Ok(Installed {
                    folders: Vec::new(),
                    built: true,
                    ..step.installed(prefix)
                });
            }
            _ if self.is_brief => console::step("Would", format!("build {name} ({reason})")),
            (false, false) => console::step(
                "Would",
                format!("build {name} ({reason}), as its source turns out to need"),
            ),
            (false, true) => {
                let steps = step.commands(prefix, |commands| {
                    Ok(commands.software.setup.summary() + &commands.steps()?)
                })?;
                console::step("Would", format!("build {name} ({reason}):\n{}", steps.trim_end()));
            }
        }
        Ok(Installed { built: true, ..step.installed(prefix) })
    }

    pub(super) fn reason(&self, step: &Step) -> String {
        let by_inputs = || self.history.reason(&step.key, &step.node.name, &step.inputs);
        step.cause.clone().unwrap_or_else(by_inputs)
    }

    /// Whether `--fresh` names the package, and no build job of this call has seen to that.
    pub(super) fn wants_fresh(&self, step: &Step) -> bool {
        let is_named = match &self.fresh {
            Fresh::Nothing => false,
            Fresh::All => true,
            Fresh::Only(name) => name.eq_ignore_ascii_case(&step.node.name),
        };
        is_named && !self.venue.has_seen_to(&step.key)
    }

    /// All that affects a build.
    fn inputs(
        &mut self,
        node: &Node,
        own: &[(&str, &str)],
        is_portable: bool,
        software: &Software,
        compilers: &Compilers,
    ) -> Result<Inputs> {
        // The names in a store say all, so that a build is the same in any store.
        let stores: Vec<String> = self
            .stores()
            .filter(|_| is_portable)
            .map(|store| format!("{}/", store.root.display()))
            .collect();
        let portable =
            |text: String| stores.iter().fold(text, |text, store| text.replace(store, ""));
        let mut inputs = Inputs::new();
        let mut add = |name: &str, value: String| {
            inputs.insert(name.to_owned(), Digest::default().add(portable(value)).short())
        };
        for (name, value) in own {
            add(name, value.to_string());
        }
        if let Ok(serde_json::Value::Object(keys)) = serde_json::to_value(&node.package) {
            let defaults = serde_json::to_value(Package::default()).unwrap_or_default();
            // Keys that are not set stay out, so that a release with new keys rebuilds nothing.
            for (key, value) in keys.iter().filter(|(key, value)| defaults.get(key) != Some(value))
            {
                if !CIRCUMSTANCES.contains(&key.as_str()) {
                    add(&format!("`{key}`"), value.to_string());
                }
            }
        }
        let toolchain = &software.toolchain;
        add(
            "toolchain",
            super::encoding::toolchain(toolchain, &compilers.flags, &compilers.libraries),
        );
        // A makefile may find the toolchain's MPI by itself.
        if let Some(mpi) = &software.mpi {
            add("MPI", format!("{} {:?}", mpi.kind, mpi.wrappers));
        }
        if !compilers.gpus.is_empty() {
            let names = compilers.gpus.iter().map(|gpu| format!("{} {}", gpu.arch, gpu.kokkos));
            add("GPU target", names.collect());
        }
        if let (Some(loaded), Some(environment)) = (&software.loaded, software.environment()) {
            add("modules", loaded.all.join(" "));
            let flags =
                environment.iter().filter(|(name, _)| name.to_str().is_some_and(is_for_compilers));
            let subject = format!(
                "{} {} {:?}",
                node.name,
                software.setup.for_script(),
                Vec::from_iter(flags)
            );
            add("compilers", self.remember(&subject, || Ok(compilers.identity(&environment)))?);
            let settings = node.document.strings().into_iter().filter(|(key, _)| {
                !["before", "script", "after"].contains(key) && !CIRCUMSTANCES.contains(key)
            });
            let settings =
                settings.map(|(_, text)| text).chain(toolchain.env.values().map(String::as_str));
            add(
                "variables",
                settings
                    .filter(|text| text.contains('$'))
                    .map(|text| Word::parse(text).expand(&environment))
                    .collect(),
            );
        }
        for package in &software.packages {
            let name = &package.node.name;
            add(name, package.prefix.to_string_lossy().into_owned());
            // An edit of such a source can leave its prefix as it was.
            if let Some(frozen) =
                package.frozen.as_ref().filter(|_| self.sources_in_use.contains(name))
            {
                add(&format!("the source of {name}"), frozen.source.snapshot.listing.fingerprint());
            }
        }
        Ok(inputs)
    }
}

/// The part of a tree's name that follows the package's.
pub(super) fn hash_of(inputs: &Inputs) -> String {
    Digest::default().add_all(inputs.iter().flat_map(|(name, digest)| [name, digest])).short()
}

fn is_for_compilers(variable: &str) -> bool {
    LANGUAGES
        .iter()
        .any(|language| [language.compiler_variable, language.flags_variable].contains(&variable))
        || ["CPPFLAGS", "LDFLAGS"].contains(&variable)
}

impl Node {
    pub(super) fn declared_system(&self) -> Option<System> {
        self.package.system.or(self.package.script.as_ref().map(|_| System::Script))
    }

    pub(super) fn subdir(&self) -> Result<PathBuf> {
        use std::path::Component::{CurDir, Normal};
        let written = self.with_version(self.package.subdir.as_deref().unwrap_or_default())?;
        match Path::new(&written).components().all(|part| matches!(part, Normal(_) | CurDir)) {
            true => Ok(Path::new(&written).components().collect()),
            false => Err(Error::new("`subdir` must lie inside the source")
                .at(self.document.locate(&["subdir"]))
                .hint("name another source with `path`")),
        }
    }
}

impl Step {
    pub fn settle(&mut self, system: System) {
        self.system = system;
        let source = self.root.join(&self.subdir);
        self.software.fit_compilers(&mut self.compilers, &self.node, system, &source);
    }

    pub fn installed(&self, prefix: &Path) -> Installed {
        let top = self.frozen.as_ref().map_or(self.root.clone(), |frozen| frozen.path());
        let source = top.join(&self.subdir).components().collect();
        let work = self.tree.work();
        Installed {
            node: Rc::clone(&self.node),
            prefix: prefix.to_owned(),
            folders: USUAL_FOLDERS.map(String::from).to_vec(),
            source,
            build_folder: if self.system == System::CMake {
                work
            } else {
                work.join(&self.subdir).components().collect()
            },
            stamp: (self.tree.stamp(), "unbuilt".into()),
            built: false,
            is_external: false,
            frozen: self.frozen.clone(),
        }
    }

    /// The package as the build that `state` describes left it.
    pub fn installed_as(&self, manifest: &Manifest, state: &State) -> Installed {
        Installed {
            folders: manifest.searched.clone(),
            stamp: (self.tree.stamp(), state.stamp()),
            ..self.installed(&state.prefix)
        }
    }

    pub fn announce_built(&self, began: Instant, remark: &str) {
        let took = TimeLimit::from_seconds(began.elapsed().as_secs());
        console::step("Built", format!("{} in {took}{remark}", self.node.name));
    }

    /// Copies the products into `prefix` where nothing installed them, and returns their fingerprint.
    /// `files` and `is_compiled_source` are as for `Products::of`.
    pub fn freeze(
        &self,
        prefix: &Path,
        files: &[String],
        is_compiled_source: impl Fn(&str) -> Option<bool>,
    ) -> Result<String> {
        freeze::replace_links_into(&self.tree.folder, prefix)?;
        let products = Products::of(&self.tree, files, is_compiled_source);
        let has_programs =
            programs_in(&prefix.join("bin")).chain(programs_in(prefix)).next().is_some();
        let installs = self.node.package.install != Some(false);
        if self.system != System::None
            && (!installs || manifest::is_empty(prefix) || (self.node.is_project && !has_programs))
        {
            products.freeze(prefix)?;
        }
        Ok(products.fingerprint())
    }

    /// What `write` makes of the commands that build into `prefix`.
    pub fn commands(
        &self,
        prefix: &Path,
        write: impl Fn(&Commands) -> Result<String>,
    ) -> Result<String> {
        let installed = self.installed(prefix);
        let mut software = self.software.clone();
        let copy: PathBuf = self.tree.copy(self.system).join(&self.subdir).components().collect();
        installed.describe_in(&mut software.placeholders);
        software.placeholders.set_path("source", &copy);
        set_all(
            &mut software.setup,
            &self.node.package.env,
            &software.placeholders,
            &self.node.document,
        )?;
        // A dry run has no copy to look at.
        let source = if self.is_copied.get() { copy.clone() } else { self.root.join(&self.subdir) };
        write(&Commands {
            node: &self.node,
            system: self.system,
            software: &software,
            compilers: &self.compilers,
            filling: software.placeholders.filling(&self.node.document),
            source: &source,
            copy: &copy,
            folder: &installed.build_folder,
            prefix,
            downloads: &self.downloads,
            jobs: self.jobs,
        })
    }
}
