//! One package: what goes into it, whether it is up to date, and building it if not.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Instant;

use indexmap::IndexMap;

use super::commands::Commands;
use super::compilers::Compilers;
use super::freeze::{Products, programs_in};
use super::graph::Node;
use super::history::Build;
use super::manifest::{self, Manifest};
use super::software::set_all;
use super::source::Listing;
use super::tree::{State, Tree};
use super::{Builder, Installed, Software, Target, progress};
use crate::diagnostic::{Error, Result, talk};
use crate::host::{Digest, Lock, Word, files};
use crate::recipe::System;
use crate::shape::TimeLimit;

/// What a prefix is taken to hold before it is built.
const USUAL_FOLDERS: [&str; 3] = ["bin", "lib", "include"];

struct Step {
    node: Rc<Node>,
    system: System,
    /// The whole source, and the path in it where the build starts.
    root: PathBuf,
    subdir: PathBuf,
    software: Software,
    compilers: Compilers,
    /// A digest of each thing that goes into the build, by the name that a person knows it by.
    inputs: IndexMap<String, String>,
    tree: Tree,
    jobs: u32,
}

impl Builder<'_> {
    pub(super) fn bring_up_to_date(
        &mut self,
        node: &Rc<Node>,
        target: &Target,
        software: Software,
    ) -> Result<Installed> {
        let mut step = self.plan(node, target, software)?;
        if let Some(done) = self.done.get(&step.tree.folder) {
            return Ok(Installed { node: Rc::clone(node), ..done.clone() });
        }
        let lock = (!self.dry_run)
            .then(|| self.store.lock(&step.tree.folder, &format!("another build of {}", node.name)))
            .transpose()?;
        // A dry run that has no earlier build to compare with need not read the source.
        let state = step.tree.state();
        let listing = match (self.dry_run, &state) {
            (true, None) => Listing::default(),
            _ => Listing::of(&step.root, &self.own_folders)?,
        };
        step.inputs.insert("source".into(), listing.fingerprint());
        let key = format!(
            "{} {} {} {}",
            node.name,
            self.site.name,
            step.software.toolchain.name,
            target.architectures().join(",")
        );
        let installed = match self.current(&step, state.as_ref(), &listing, lock.as_ref())? {
            Some(installed) => installed,
            None => {
                let mut hash = Digest::default();
                hash.add(step.tree.folder.as_os_str().as_encoded_bytes())
                    .add(&step.inputs["source"]);
                hash.add(
                    state
                        .as_ref()
                        .map_or(&[][..], |state| state.prefix.as_os_str().as_encoded_bytes()),
                );
                let prefix = self.store.prefix(&node.name, &hash.short());
                let reason = self.history.reason(&key, &node.name, &step.inputs);
                match &lock {
                    Some(lock) => self.build(&step, prefix, &reason, &listing, state, lock)?,
                    None if self.only_looks => step.last_built(state).unwrap_or(Installed {
                        folders: Vec::new(),
                        built: true,
                        ..step.installed(&prefix)
                    }),
                    None => self.describe(&step, prefix, &reason)?,
                }
            }
        };
        if !self.dry_run {
            let folders = installed.folders_in_store().to_vec();
            let build = Build { name: node.name.clone(), inputs: step.inputs, folders };
            self.history.update(&self.store, |history| {
                history.builds.insert(key.clone(), build.clone()).as_ref() != Some(&build)
            })?;
        }
        self.done.insert(step.tree.folder, installed.clone());
        Ok(installed)
    }

    fn plan(&self, node: &Rc<Node>, target: &Target, mut software: Software) -> Result<Step> {
        let package = &node.package;
        let filling = software.placeholders.filling(&node.document);
        let root = match &package.path {
            Some(path) => self.recipe.resolve_path(&filling.word(path)?, self.environment),
            None if node.is_project => self.recipe.root.clone(),
            None => {
                return Err(Error::new(format!("package `{}` has no source", node.name))
                    .at(node.document.locate(&[]))
                    .hint("give its folder as `path`"));
            }
        };
        let root = root.canonicalize().unwrap_or(root);
        let subdir: PathBuf =
            Path::new(package.subdir.as_deref().unwrap_or_default()).components().collect();
        let system = self.system_of(node, &root, &subdir)?;
        let mut compilers = software.add_compilers(target)?;
        if !node.is_project && system != System::CMake {
            compilers.flags.iter_mut().for_each(|flags| flags.push(Word::literal("-fPIC")));
        }
        software.add_build_paths();
        let inputs = inputs(node, &root, target, &software, &compilers);
        let hash = inputs.iter().fold(Digest::default(), |mut hash, (name, digest)| {
            hash.add(name).add(digest);
            hash
        });
        let tree = self.store.tree(&node.name, &hash.short());
        Ok(Step {
            node: Rc::clone(node),
            system,
            root,
            subdir,
            software,
            compilers,
            inputs,
            tree,
            jobs: self.compile_jobs,
        })
    }

    /// A dry run only warns of a missing source, since the recipe may be tried away from it.
    fn system_of(&self, node: &Node, root: &Path, subdir: &Path) -> Result<System> {
        let (package, top) = (&node.package, root.join(subdir));
        let system = package
            .system
            .or(package.script.as_ref().map(|_| System::Script))
            .or_else(|| System::detect(&top));
        let refuse = |key, message: String, hint: &str| {
            Error::new(message).at(node.document.locate(&[key])).hint(hint)
        };
        if subdir.components().any(|part| {
            !matches!(part, std::path::Component::Normal(_) | std::path::Component::CurDir)
        }) {
            return Err(refuse(
                "subdir",
                "`subdir` must lie inside the source".into(),
                "name another source with `path`",
            ));
        }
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
                let key = if root.is_dir() { "subdir" } else { "path" };
                refuse(
                    key,
                    format!("there is no folder {}", top.display()),
                    "the path starts from the recipe's folder",
                )
            }
            Some(system @ (System::Script | System::None)) => return Ok(system),
            Some(system) if system.sign_in(&top).is_some() => return Ok(system),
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
        talk::warn(&missing);
        Ok(system)
    }

    /// The last build, if it is whole and nothing has changed since.
    fn current(
        &self,
        step: &Step,
        state: Option<&State>,
        listing: &Listing,
        lock: Option<&Lock>,
    ) -> Result<Option<Installed>> {
        let Some(state) = state
            .filter(|state| state.source == step.inputs["source"] && !step.tree.was_interrupted())
        else {
            return Ok(None);
        };
        let Some(manifest) =
            Manifest::of_whole(&state.prefix).filter(|_| step.tree.stamp().exists())
        else {
            return Ok(None);
        };
        // CMake alone builds from the source in place, so it alone can use files outside it.
        if let Some(lock) = lock.filter(|_| step.node.is_project && step.system == System::CMake) {
            let script = step.tree.folder.join("refresh.sh");
            let (text, _) =
                step.commands(&state.prefix, |commands| Ok(commands.refreshing_script()))?;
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

    fn describe(&self, step: &Step, prefix: PathBuf, reason: &str) -> Result<Installed> {
        let (steps, installed) = step.commands(&prefix, |commands| {
            Ok(commands.software.setup.summary() + &commands.steps()?)
        })?;
        talk::step("Would", format!("build {} ({reason}):\n{}", step.node.name, steps.trim_end()));
        Ok(Installed { built: true, ..installed })
    }

    fn build(
        &self,
        step: &Step,
        prefix: PathBuf,
        reason: &str,
        listing: &Listing,
        earlier: Option<State>,
        lock: &Lock,
    ) -> Result<Installed> {
        let (node, tree) = (&step.node, &step.tree);
        for (key, bash) in [("script", &node.package.script), ("after", &node.package.after)] {
            bash.iter()
                .try_for_each(|bash| bash.check_syntax(self.environment))
                .map_err(|error| error.at(node.document.locate(&[key])))?;
        }
        let (script, _) = step.commands(&prefix, |commands| commands.script())?;
        talk::step("Building", format!("{} ({reason})", node.name));
        let began = Instant::now();
        fs_err::create_dir_all(&tree.folder)?;
        tree.prepare(step.system, &step.root, listing, &prefix)?;
        files::write_script(&tree.script(), &script)?;
        files::remove(&prefix)?;
        fs_err::create_dir_all(&prefix)?;
        let products = self
            .compile(step, &prefix, listing, lock)
            .inspect_err(|_| drop(files::remove(&prefix)))?;

        // An edit that changes nothing that is installed needs no new prefix, and rebuilds no dependent.
        let unchanged = earlier
            .and_then(|earlier| Some((Manifest::of_whole(&earlier.prefix)?, earlier.prefix)));
        let (manifest, prefix, built) = match unchanged
            .filter(|(_, earlier)| manifest::hold_the_same(earlier, &prefix))
        {
            Some((manifest, earlier)) => {
                files::remove(&prefix)?;
                (manifest, earlier, false)
            }
            None => {
                let own = prefix.join(manifest::OWN);
                fs_err::create_dir_all(&own)?;
                fs_err::copy(tree.script(), own.join("build.sh"))?;
                fs_err::copy(tree.log(), own.join("build.log"))?;
                let modules = step
                    .software
                    .loaded
                    .as_ref()
                    .map(|loaded| loaded.all.clone())
                    .unwrap_or_default();
                (Manifest::finish(&prefix, &node.name, step.inputs.clone(), modules)?, prefix, true)
            }
        };
        let state = State { source: step.inputs["source"].clone(), products, prefix };
        tree.note_success(&state)?;
        let result = if built { "" } else { ", with the same result as before" };
        talk::step(
            "Built",
            format!(
                "{} in {}{result}",
                node.name,
                TimeLimit::from_seconds(began.elapsed().as_secs())
            ),
        );
        Ok(Installed {
            folders: manifest.searched,
            stamp: (tree.stamp(), state.stamp()),
            built,
            ..step.installed(&state.prefix)
        })
    }

    /// Runs the script and fills `prefix`. Returns the fingerprint of the products.
    fn compile(
        &self,
        step: &Step,
        prefix: &Path,
        listing: &Listing,
        lock: &Lock,
    ) -> Result<String> {
        let tree = &step.tree;
        let status = tree
            .marked(|| progress::run_logged(&tree.script(), &tree.log(), self.environment, lock))?;
        if status != 0 {
            return Err(super::failure::describe(&step.node.name, status, &tree.log(), self.site));
        }
        let products = step.products(listing);
        let has_programs =
            programs_in(&prefix.join("bin")).chain(programs_in(prefix)).next().is_some();
        let installs = step.node.package.install != Some(false);
        if step.system != System::None
            && (!installs || manifest::is_empty(prefix) || (step.node.is_project && !has_programs))
        {
            products.freeze(prefix)?;
        }
        Ok(products.fingerprint())
    }
}

impl Step {
    fn installed(&self, prefix: &Path) -> Installed {
        let source = self.root.join(&self.subdir).components().collect();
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
        }
    }

    fn last_built(&self, state: Option<State>) -> Option<Installed> {
        let prefix = state?.prefix;
        Some(Installed {
            folders: Manifest::of_whole(&prefix)?.searched,
            ..self.installed(&prefix)
        })
    }

    fn products(&self, listing: &Listing) -> Products {
        let nothing = Listing::default();
        Products::of(
            &self.tree.work(),
            if self.system == System::CMake { &nothing } else { listing },
        )
    }

    /// What `write` makes of the commands that build into `prefix`.
    fn commands(
        &self,
        prefix: &Path,
        write: impl Fn(&Commands) -> Result<String>,
    ) -> Result<(String, Installed)> {
        let installed = self.installed(prefix);
        let mut software = self.software.clone();
        installed.describe_in(&mut software.placeholders);
        set_all(
            &mut software.setup,
            &self.node.package.env,
            &software.placeholders,
            &self.node.document,
        )?;
        let text = write(&Commands {
            node: &self.node,
            system: self.system,
            software: &software,
            compilers: &self.compilers,
            filling: software.placeholders.filling(&self.node.document),
            source: &installed.source,
            folder: &installed.build_folder,
            prefix,
            jobs: self.jobs,
        })?;
        Ok((text, installed))
    }
}

/// All that affects a build, apart from the contents of its source.
fn inputs(
    node: &Node,
    root: &Path,
    target: &Target,
    software: &Software,
    compilers: &Compilers,
) -> IndexMap<String, String> {
    let mut inputs = IndexMap::new();
    let mut add = |name: &str, value: String| {
        inputs.insert(name.to_owned(), Digest::default().add(value).short())
    };
    add("source folder", root.to_string_lossy().into_owned());
    if let Ok(serde_json::Value::Object(keys)) = serde_json::to_value(&node.package) {
        let defaults = serde_json::to_value(crate::recipe::Package::default()).unwrap_or_default();
        // Keys that are not set stay out, so that a release with new keys rebuilds nothing.
        for (key, value) in keys.iter().filter(|(key, value)| defaults.get(key) != Some(value)) {
            add(&format!("`{key}`"), value.to_string());
        }
    }
    let toolchain = &software.toolchain;
    add(
        "toolchain",
        format!(
            "{:?}",
            (toolchain.backend.as_str(), &toolchain.env, &compilers.flags, &compilers.libraries)
        ),
    );
    if target.uses_gpus() || node.document.strings().iter().any(|(_, text)| text.contains("{gpu_"))
    {
        add("GPU target", target.architectures().join(" "));
    }
    if let (Some(loaded), Some(environment)) = (&software.loaded, software.environment()) {
        add("modules", loaded.all.join(" "));
        add("compilers", compilers.identity(&environment));
        let settings = node
            .document
            .strings()
            .into_iter()
            .filter(|(key, _)| !["script", "after"].contains(key));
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
        add(&package.node.name, package.prefix.to_string_lossy().into_owned());
    }
    inputs
}
