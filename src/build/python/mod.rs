//! Builds the Python environment that a `uv.lock`, a requirements file or a conda file describes.
//!
//! `definition` reads the file. Unless it is a lock itself, a first script resolves it to `Pins`,
//! which go in `sortie.lock`. The definition, its pins and the interpreter name the prefix.

mod conda;
mod definition;
mod execute;
mod indexes;
mod local;
mod pins;
mod requirements;
mod script;
mod uv_lock;

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use pins::Pins;
pub use uv_lock::split_extras;

use super::fetch::LockFile;
use super::history::History;
use super::manifest::Manifest;
use super::software::module_list;
use super::{BuildMode, Builder, Fresh, Requirements, read_stored};
use crate::diagnostic::{OkOrLog, Result, console};
use crate::host::{Command, Digest, Environment, Sorting, files, secrets};
use crate::job::{EnvironmentKind, PythonEnvironment, Setup};
use definition::{Definition, DefinitionKind, Surroundings};

/// The name of such an environment among the packages of a build or a run.
pub const NAME: &str = "python-environment";
/// In the folder of work: the last pins, for a checkout whose `sortie.lock` has none.
const LAST_PINS: &str = "pins.json";
const IMPORTS: &str = ".sortie/imports.json";
const TIMEOUT: Duration = Duration::from_secs(60);

/// What to do about an environment that is not in the store.
#[derive(Clone, Copy, PartialEq)]
pub enum PythonAction {
    Build,
    /// Its pins do not hold.
    Renew,
    /// Only say that it would be built, although the builder builds other things.
    Announce,
}

/// An environment in the store, or in a dry run as it would be.
#[derive(Debug)]
pub struct BuiltPython {
    /// Its file, as the recipe names it.
    pub file: String,
    pub environment: PythonEnvironment,
    /// False when it was up to date.
    pub built: bool,
    /// Whether the prefix is yet to be built.
    pub is_missing: bool,
    /// A digest of its exact packages.
    pub pin: String,
    /// The folders from which the project's own packages are imported. Jobs get their frozen copies.
    pub imports: Vec<PathBuf>,
    /// All that it is built from, apart from the frozen source.
    pub files: Vec<PathBuf>,
}

/// For each local package of a definition, the folders in it from which Python imports.
#[derive(Default, Serialize, Deserialize)]
struct Imports {
    folders: Vec<Vec<PathBuf>>,
}

/// One definition, with all else that its environment depends on.
struct Order {
    definition: Definition,
    /// The pins, without any packages.
    subject: Pins,
    /// A digest of all but the pins.
    key: String,
    setup: Setup,
    /// The caller's variables, outside any environment that is active.
    outside: Environment,
    /// The same with the modules loaded.
    loaded: Environment,
    modules: Vec<String>,
    /// The private folder for the caches and the log.
    work: PathBuf,
}

/// `environment` without the caller's own venv or conda environment, unless nothing else has a Python.
fn deactivated(environment: &Environment) -> Environment {
    let is_base = environment.get("CONDA_DEFAULT_ENV") == Some("base");
    let names = ["VIRTUAL_ENV"].into_iter().chain((!is_base).then_some("CONDA_PREFIX"));
    let active =
        Vec::from_iter(names.filter_map(|it| Some(Path::new(environment.get(it)?).join("bin"))));
    let path = environment.get("PATH").unwrap_or_default().split(':');
    let kept = Vec::from_iter(path.filter(|it| !active.iter().any(|bin| bin == Path::new(it))));
    let mut outside = environment.without(|name| name == "VIRTUAL_ENV");
    outside.set("PATH", kept.join(":"));
    if outside.which("python3").is_some() { outside } else { environment.clone() }
}

/// The version of `python3`, as in `3.11`, and all that tells it from others.
fn interpreter(folder: &Path, environment: &Environment) -> Option<(String, String)> {
    const ASK: &str = "import os, sys; print('%d.%d' % sys.version_info[:2]); \
                       print(os.path.realpath(getattr(sys, '_base_executable', sys.executable)))";
    let command = Command::new(environment.which("python3")?, environment).dir(folder);
    let answer = command.args(["-I", "-S", "-c", ASK]).read(TIMEOUT).ok_or_log()?;
    Some((answer.lines().next()?.to_owned(), answer.clone()))
}

/// The Python that the user has asked uv for.
fn requested_python(folder: &Path, environment: &Environment) -> Option<String> {
    let read = |it: &Path| files::read_text(&it.join(".python-version"), 4096).ok();
    let text = environment
        .get("UV_PYTHON")
        .map(str::to_owned)
        .or_else(|| folder.ancestors().find_map(read))?;
    text.lines().map(str::trim).find(|it| !it.is_empty() && !it.starts_with('#')).map(str::to_owned)
}

/// Masks the credentials in the addresses that a tool has written to `file`.
fn mask_file(file: &Path, limit: u64) -> Result<()> {
    let bytes = files::read_bytes(file, limit)?;
    let text = String::from_utf8_lossy(&bytes);
    let masked = secrets::mask_addresses(&text);
    if masked == text { Ok(()) } else { files::write_atomic(file, masked.as_bytes()) }
}

fn is_whole(prefix: &Path) -> bool {
    // The interpreter is a link, which may lead to a Python that the site has removed.
    prefix.join("bin/python").exists() && Manifest::of_whole(prefix).is_some()
}

impl Order {
    fn needs_pins(&self) -> bool {
        !matches!(self.definition.kind, DefinitionKind::UvLock { .. })
    }

    fn digest_with(&self, pins: &Pins, revision: u64) -> String {
        let mut digest = Digest::default();
        digest.add(&self.key).add_all(pins.conda.iter().chain(&pins.pip));
        digest.add(revision.to_le_bytes()).short()
    }
}

impl Builder<'_> {
    /// Whether what is `required` includes pip packages, which get an environment of their own.
    pub fn builds_pip_packages(&mut self, required: &Requirements) -> Result<bool> {
        Ok(self.needs_of(required)?.wheels().next().is_some())
    }

    /// The environment of `file`, which the recipe calls `name`, for the modules that are `required`.
    pub fn python_environment(
        &mut self,
        required: &Requirements,
        name: &str,
        file: &Path,
        action: PythonAction,
    ) -> Result<Rc<BuiltPython>> {
        let order = self.order(required, name, file)?;
        if let Some(known) = self.completed.pythons.get(&order.key) {
            return Ok(Rc::clone(known));
        }
        self.freeze_own_packages(&order.definition)?;
        let may_build = !self.is_dry_run() && action != PythonAction::Announce;
        let is_fresh = match &self.completed.fresh {
            Fresh::Only(package) => package == NAME,
            fresh => matches!(fresh, Fresh::All),
        };
        let find = |builder: &Self| -> Result<_> {
            let pins = builder
                .known_pins(&order)?
                .filter(|_| action != PythonAction::Renew || !order.needs_pins());
            let whole =
                pins.as_ref().filter(|_| !is_fresh).and_then(|it| builder.whole_prefix(&order, it));
            Ok((pins, whole))
        };
        let (mut pins, mut whole) = find(self)?;
        let mut built = whole.is_none();
        if built && may_build {
            let lock = self.store().lock(
                Path::new(&format!("python-{}", order.key)),
                "another build of the Python environment",
            )?;
            // Whoever held the lock may have built it.
            (pins, whole) = find(self)?;
            built = false;
            if whole.is_none() {
                if is_fresh {
                    self.advance_revision(&order)?;
                }
                let made = self.make_python(&order, pins, action, &lock)?;
                (pins, whole, built) = (Some(made.pins), Some(made.prefix), made.is_new);
            }
        } else if built && self.context.mode != BuildMode::Inspect {
            console::step("Would", format!("build the Python environment of {name}"));
        }
        if let Some((pins, prefix)) = pins.as_ref().zip(whole.as_ref()).filter(|_| may_build) {
            self.record_python_pins(&order, pins)?;
            let Requirements { target, modules, .. } = required;
            let key = format!(
                "{NAME} {name} {} {} {modules:?}",
                self.context.site.name, target.toolchain.name
            );
            self.context.note_source(&key, prefix)?;
            self.context.note_source(&format!("pins of {key}"), &order.work)?;
        }
        let pins = pins.unwrap_or_default();
        let prefix = whole.clone().unwrap_or_else(|| self.own_prefix(&order, &pins));
        let unbuilt = match order.definition.kind {
            DefinitionKind::Conda(_) => {
                EnvironmentKind::Conda { has_variables: false, has_scripts: false }
            }
            _ => EnvironmentKind::Venv,
        };
        let mut environment =
            PythonEnvironment::new(&prefix, EnvironmentKind::of(&prefix).unwrap_or(unbuilt));
        (environment.is_built, environment.is_of_uv) = (true, !order.needs_pins());
        let python = Rc::new(BuiltPython {
            file: name.to_owned(),
            imports: self.import_folders(&order.definition, &prefix),
            files: self.files_of(&order.definition)?,
            environment,
            built,
            is_missing: whole.is_none(),
            pin: order.digest_with(&pins, 0),
        });
        self.completed.pythons.insert(order.key, Rc::clone(&python));
        Ok(python)
    }

    fn files_of(&self, definition: &Definition) -> Result<Vec<PathBuf>> {
        let mut files = definition.files.clone();
        let above = |name| definition.folder().ancestors().map(move |it| it.join(name));
        files.extend(above(".python-version").find(|it| it.is_file()));
        files.push(definition.folder().join("uv.toml"));
        for package in definition.local.iter().filter(|it| !it.is_edited) {
            let entries = package.entries(&self.sources)?.into_iter();
            let own = entries.filter(|(_, entry)| entry.file().is_some());
            files.extend(own.map(|(path, _)| package.folder.join(path)));
        }
        Ok(files)
    }

    fn read_definition(&self, name: &str, file: &Path) -> Result<Definition> {
        let around =
            Surroundings { root: &self.sources.real_root, environment: self.context.environment };
        Definition::read(file, &split_extras(name).1, around)
    }

    fn order(&mut self, required: &Requirements, name: &str, file: &Path) -> Result<Order> {
        let definition = self.read_definition(name, file)?;
        let needs = self.needs_of(required)?;
        let list = module_list(&required.target.toolchain, &needs.provided, [], required.modules);
        // A login node without modules must name the same environment as a compute node does.
        let loaded = match self.context.site.builds_need_job() {
            true => None,
            false => self.prober.load(&list, &required.target.view.document)?,
        };
        let mut setup = Setup::default();
        setup.modules = loaded.as_ref().map(|it| it.pinned.clone()).unwrap_or_default();
        let modules = loaded.as_ref().map(|it| it.all.clone()).unwrap_or_default();
        let outside = deactivated(self.context.environment);
        let loaded = loaded.map_or(outside.clone(), |it| deactivated(&it.environment));
        let mut platform = std::env::consts::ARCH.to_owned();
        let mut key = definition.digest.clone();
        if !matches!(definition.kind, DefinitionKind::Conda(_)) {
            let (version, identity) = interpreter(definition.folder(), &loaded).unwrap_or_default();
            platform += &format!(
                " python {}",
                requested_python(definition.folder(), &loaded).unwrap_or(version)
            );
            key.add(identity);
        }
        for package in definition.local.iter().filter(|it| !it.is_edited) {
            key.add(package.contents(&self.sources)?);
        }
        let key = key.add(&platform).add(&self.context.site.name).add_all(&modules).short();
        let subject = Pins {
            file: name.to_owned(),
            platform,
            digest: definition.digest.short(),
            ..Pins::default()
        };
        let work = self.store().source("python", &key);
        Ok(Order { definition, subject, key, setup, outside, loaded, modules, work })
    }

    /// The pins of `sortie.lock`, or else those that the store has from another checkout.
    fn known_pins(&self, order: &Order) -> Result<Option<Pins>> {
        if !order.needs_pins() {
            return Ok(Some(order.subject.clone()));
        }
        let is_same = |it: &Pins| {
            (&it.platform, &it.digest) == (&order.subject.platform, &order.subject.digest)
        };
        let mut pinned = LockFile::read(&self.context.recipe.root)?.python;
        pinned.order_by_key(|it| it.file != order.subject.file);
        let known =
            pinned.into_iter().find(is_same).or_else(|| read_stored(&order.work.join(LAST_PINS)));
        Ok(known.map(|pins| Pins { file: order.subject.file.clone(), ..pins }))
    }

    fn record_python_pins(&self, order: &Order, pins: &Pins) -> Result<()> {
        let project = &self.context.recipe.root;
        if !order.needs_pins() || LockFile::read(project)?.python.contains(pins) {
            return Ok(());
        }
        let _lock = History::lock(self.store(), project)?;
        let mut file = LockFile::read(project)?;
        file.python.retain(|old| (&old.file, &old.platform) != (&pins.file, &pins.platform));
        file.python.push(pins.clone());
        file.python.sort();
        if let Err(error) = file.write(project) {
            console::warn(&error.within(format!("the packages of {} are not pinned", pins.file)));
        }
        Ok(())
    }

    /// How often `build --fresh` has replaced the environment. Queued runs keep the earlier ones.
    fn revision(&self, order: &Order) -> u64 {
        let history = self.context.history();
        history.facts.get(&format!("{NAME} {}", order.key)).and_then(|it| it.as_u64()).unwrap_or(0)
    }

    fn advance_revision(&self, order: &Order) -> Result<()> {
        let (key, next) = (format!("{NAME} {}", order.key), self.revision(order) + 1);
        self.context.update_history(|history| {
            history.facts.insert(key.clone(), next.into());
            true
        })
    }

    fn own_prefix(&self, order: &Order, pins: &Pins) -> PathBuf {
        self.store().usable_prefix(NAME, &order.digest_with(pins, self.revision(order)))
    }

    fn whole_prefix(&self, order: &Order, pins: &Pins) -> Option<PathBuf> {
        let hash = order.digest_with(pins, self.revision(order));
        self.context.stores().map(|store| store.usable_prefix(NAME, &hash)).find(|it| is_whole(it))
    }

    fn freeze_own_packages(&mut self, definition: &Definition) -> Result<()> {
        for package in definition.local.iter().filter(|it| it.is_edited) {
            self.sources.freeze_around(&package.folder)?;
        }
        Ok(())
    }

    fn import_folders(&self, definition: &Definition, prefix: &Path) -> Vec<PathBuf> {
        let known: Imports = read_stored(&prefix.join(IMPORTS)).unwrap_or_default();
        let mut all = Vec::new();
        for (number, package) in definition.local.iter().enumerate().filter(|(_, it)| it.is_edited)
        {
            let usual = || {
                vec![PathBuf::from(if package.folder.join("src").is_dir() { "src" } else { "" })]
            };
            let folders = known.folders.get(number).cloned().unwrap_or_else(usual);
            all.extend(folders.iter().map(|it| package.folder.join(it).components().collect()));
        }
        all
    }
}
