//! Brings packages up to date, one after another.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::fetch::{LockFile, Origin, WheelOrder};
use super::graph::{Needs, Node};
use super::history::History;
use super::job::Venue;
use super::toolchain::Tools;
use super::trial::Tester;
use super::{Frozen, Installed, Software, Store};
use crate::diagnostic::Result;
use crate::host::{Document, Environment, Lock};
use crate::job::MpiInUse;
use crate::modules::{LoadedModules, ModuleList};
use crate::recipe::{Recipe, RecipeView};
use crate::shape::{Memory, Request};
use crate::site::{Config, Site, Toolchain};
use crate::slurm::variable;

/// One compiler can take this much memory on heavy C++.
pub(super) const MEBIBYTES_PER_JOB: u64 = 2048;
/// On a login node whose site states no limit.
const POLITE_JOBS: u32 = 16;

/// What a build is for: the recipe as it reads there, the toolchain, and the job's request.
#[derive(Debug, Clone)]
pub struct BuildTarget {
    pub view: RecipeView,
    pub toolchain: Toolchain,
    pub request: Request,
}

/// The software that one job, or one command, wants.
#[derive(Clone, Copy)]
pub struct Requirements<'a> {
    pub target: &'a BuildTarget,
    pub needs: &'a [String],
    /// Loaded last.
    pub modules: &'a [String],
    /// Where `needs` is written.
    pub written: &'a Document,
    pub with_project: bool,
}

/// The packages that are built from nothing, although they are up to date.
#[derive(Debug, Clone, Default, serde::Serialize, serde::Deserialize)]
pub enum Fresh {
    #[default]
    Nothing,
    All,
    Only(String),
}

/// Whether a builder builds, and what it prints if it does not.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BuildMode {
    Build,
    /// Prints what would be built, with the commands.
    DryRun,
    /// Names what would be built, without the commands.
    Check,
    /// Prints nothing, and takes the last build of a package that is out of date.
    Inspect,
}

pub struct Builder<'a> {
    pub recipe: &'a Recipe,
    pub site: &'a Site,
    pub environment: &'a Environment,
    pub store: Store,
    pub(super) config: &'a Config,
    /// Colleagues' stores, which are only read.
    shared_stores: Vec<Store>,
    /// Says what would be built, and changes nothing.
    pub dry_run: bool,
    /// In a dry run, takes the last build of a stale package, and says nothing of its commands.
    pub only_looks: bool,
    /// In a dry run, names what would be built, without the commands.
    pub is_brief: bool,
    pub fresh: Fresh,
    /// Asks git about each source as it is frozen, for the records of runs.
    pub records_git: bool,
    /// Gives jobs the source folders themselves, for a script that is only checked or printed.
    pub gives_live_source: bool,
    /// The recipe's folder, without links in its path.
    pub(super) real_root: std::cell::OnceCell<PathBuf>,
    /// What jobs list under `data`, of which a snapshot needs no copy.
    pub data: BTreeSet<PathBuf>,
    /// By the real path of each source folder.
    pub(super) frozen: indexmap::IndexMap<PathBuf, Rc<Frozen>>,
    /// The copy of the recipe's folder, where jobs use that without a build of it.
    pub(super) job_source: Option<PathBuf>,
    pub venue: Venue,
    pub tester: Option<Tester<'a>>,
    /// The one job that the software is for. It need not wait for a test that is the job itself.
    pub testing: Option<String>,
    pub(super) compile_jobs: u32,
    /// sortie's own folders, which are no part of a source.
    pub own_folders: Vec<PathBuf>,
    pub(super) history: History,
    /// Read when the first pin is asked for.
    pub(super) lock_file: Option<LockFile>,
    /// The packages whose source is used after their build.
    pub(super) sources_in_use: HashSet<String>,
    pub(super) loaded: Vec<(ModuleList, Option<Rc<LoadedModules>>)>,
    pub(super) mpis: HashMap<String, Option<MpiInUse>>,
    /// What this call has dealt with, by its build tree.
    pub(super) done: indexmap::IndexMap<PathBuf, Installed>,
    /// Present where pip's downloads are being listed.
    pub(super) wheel_orders: Option<Vec<WheelOrder>>,
    /// The warnings that this call has given, each once.
    pub warned: Vec<String>,
    _lease: Option<Lock>,
}

impl<'a> Builder<'a> {
    pub fn new(
        recipe: &'a Recipe,
        site: &'a Site,
        config: &'a Config,
        environment: &'a Environment,
        mode: BuildMode,
    ) -> Result<Self> {
        let dry_run = mode != BuildMode::Build;
        let store = Store::new(config.store_dir(&site.name))?;
        let own_folders = [store.root.clone(), config.runs_dir(&site.name), config.state_dir()];
        let own_folders =
            own_folders.into_iter().chain(environment.get("SORTIE_HOME").map(PathBuf::from));
        Ok(Self {
            recipe,
            site,
            environment,
            dry_run,
            config,
            shared_stores: (config.shared_stores(&site.name).into_iter().map(Store::new))
                .collect::<Result<_>>()?,
            lock_file: None,
            sources_in_use: HashSet::new(),
            only_looks: mode == BuildMode::Inspect,
            is_brief: mode == BuildMode::Check,
            fresh: Fresh::Nothing,
            records_git: false,
            gives_live_source: false,
            real_root: Default::default(),
            data: BTreeSet::new(),
            frozen: Default::default(),
            job_source: None,
            venue: Venue::default(),
            tester: None,
            testing: None,
            compile_jobs: compile_jobs(site, environment),
            history: History::read(&store, &recipe.root)?,
            _lease: (!dry_run).then(|| store.lease()).transpose()?,
            own_folders: own_folders
                .map(|folder| folder.canonicalize().unwrap_or(folder))
                .collect(),
            store,
            loaded: Vec::new(),
            mpis: HashMap::new(),
            done: Default::default(),
            wheel_orders: None,
            warned: Vec::new(),
        })
    }

    pub fn is_dry_run(&self) -> bool {
        self.dry_run
    }

    pub fn site(&self) -> &'a Site {
        self.site
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn own_folders(&self) -> &[PathBuf] {
        &self.own_folders
    }

    pub fn has_warned(&self) -> bool {
        !self.warned.is_empty()
    }

    /// Builds the project and `needs`, which `written` lists, and returns their environment with
    /// `modules` loaded last.
    pub fn provide(
        &mut self,
        target: &BuildTarget,
        needs: &[String],
        modules: &[String],
        written: &Document,
    ) -> Result<Software> {
        self.grant(Requirements { target, needs, modules, written, with_project: true })
    }

    pub fn grant(&mut self, wish: Requirements) -> Result<Software> {
        Ok(self.fulfil(&[wish])?.remove(0))
    }

    /// As `grant`, as far as that is possible on this node.
    pub(super) fn attempt(&mut self, wish: &Requirements) -> Result<Software> {
        let Requirements { target, modules, .. } = *wish;
        let needs = self.needs_of(wish)?;
        let (tools, packages) = self.build_all(target, &needs, target, 0)?;
        let (needs, packages) = tools.before(&needs, packages);
        let source = self.job_source.clone().unwrap_or(self.recipe.root.clone());
        let mut software =
            self.assemble(target, &target.toolchain, &needs, packages, modules, &source)?;
        if software.loaded.is_none() {
            self.pin_known_modules(&mut software.setup.modules);
        }
        Ok(software)
    }

    fn needs_of(&mut self, wish: &Requirements) -> Result<Needs> {
        let mut tested = self.under_test(wish)?;
        let with_project = wish.with_project && tested.is_empty();
        tested.retain(|name| !wish.target.toolchain.needs.contains(name));
        self.needs_with_sources(
            wish.target,
            &[wish.needs, &tested].concat(),
            wish.written,
            with_project,
        )
    }

    /// All that `wish` leads to, in the order of building.
    pub(super) fn chain_of(&mut self, wish: &Requirements) -> Result<Vec<Rc<Node>>> {
        let needs = self.needs_of(wish)?;
        self.chain(wish.target, &needs, 0)
    }

    fn chain(
        &mut self,
        target: &BuildTarget,
        needs: &Needs,
        depth: usize,
    ) -> Result<Vec<Rc<Node>>> {
        let mut nodes: Vec<Rc<Node>> = Vec::new();
        let mut targets = vec![target.clone()];
        for node in &needs.packages {
            targets.extend(self.own_target(node, target)?);
        }
        for target in &targets {
            for (earlier, needs) in self.stages(target, depth)?.0 {
                nodes.extend(self.chain(&earlier, &needs, depth + 1)?);
            }
        }
        Ok(nodes.into_iter().chain(needs.packages.iter().cloned()).collect())
    }

    /// Where the package names another toolchain than the target's.
    fn own_target(&self, node: &Node, target: &BuildTarget) -> Result<Option<BuildTarget>> {
        let toolchain = self.toolchain_of(&node.document, node.is_project, target)?;
        let is_tool = target.toolchain.needs.contains(&node.name);
        Ok((toolchain != target.toolchain && !is_tool)
            .then(|| BuildTarget { toolchain, ..target.clone() }))
    }

    /// Every package that this call has built or found up to date, in that order.
    pub fn packages(&self) -> impl Iterator<Item = &Installed> {
        self.done.values()
    }

    /// Tells `clean` where to look for runs that need something in the store.
    pub fn note_runs_folder(&mut self, folder: &Path) -> Result<()> {
        self.history.update(&self.store, |history| {
            let is_new = !history.runs.iter().any(|known| known == folder);
            // Of the runs before the first note, it is not known what they hold.
            if history.runs.is_empty() {
                history.held.get_or_insert_default();
            }
            history.runs.extend(is_new.then(|| folder.to_owned()));
            is_new
        })
    }

    /// Tells a colleague's `clean`, which may not be able to read the runs, what they need.
    pub fn note_held<'p>(&mut self, folders: impl Iterator<Item = &'p PathBuf>) -> Result<()> {
        let names = self.store.names_of(folders);
        self.history.update(&self.store, |history| {
            if history.runs.is_empty() {
                history.held.get_or_insert_default();
            }
            let held = history.held.as_mut().filter(|held| !names.is_subset(held));
            held.map(|held| held.extend(names.iter().cloned())).is_some()
        })
    }

    /// The most compilers at once, for one package.
    pub(super) fn jobs_for(&self, node: &Node) -> u32 {
        let request = node.package.request.clone().unwrap_or_default();
        let by_memory = request
            .memory
            .filter(|memory| *memory != Memory::ALL)
            .map(|memory| (memory.mebibytes() / MEBIBYTES_PER_JOB).clamp(1, 4096) as u32);
        request.cores.map(u32::from).into_iter().chain(by_memory).fold(self.compile_jobs, u32::min)
    }

    /// The own store first.
    pub(super) fn stores(&self) -> impl Iterator<Item = &Store> {
        [&self.store].into_iter().chain(&self.shared_stores)
    }

    /// Freezes the source folders of `nodes` now, since the builds before theirs may take hours.
    pub(super) fn freeze_folders(&mut self, nodes: &[Rc<Node>]) -> Result<()> {
        for node in nodes {
            if matches!(self.origin_of(node)?, Origin::Folder)
                && let Ok(root) = self.folder_of(node)?.canonicalize()
            {
                self.freeze_for_build(&root)?;
            }
        }
        Ok(())
    }

    fn note_sources_in_use(&mut self, target: &BuildTarget, needs: &Needs) {
        let documents = needs.packages.iter().map(|node| &node.document);
        for (_, text) in documents.chain([&target.view.document]).flat_map(Document::strings) {
            let named =
                text.split("{package.").skip(1).filter_map(|rest| rest.split_once(".source}"));
            self.sources_in_use.extend(named.map(|(name, _)| name.to_owned()));
        }
        let exports_it = |node: &&Rc<Node>| {
            let names_it = |key| {
                let table = node.document.table(key).unwrap_or_default();
                table.strings().iter().any(|(_, text)| text.contains("{source}"))
            };
            names_it("env") || names_it("dependents")
        };
        self.sources_in_use
            .extend(needs.packages.iter().filter(exports_it).map(|node| node.name.clone()));
    }

    /// `user` is the target of the job that it is all for. `depth` is as for `tools_of`.
    pub(super) fn build_all(
        &mut self,
        target: &BuildTarget,
        needs: &Needs,
        user: &BuildTarget,
        depth: usize,
    ) -> Result<(Tools, Vec<Installed>)> {
        self.note_sources_in_use(target, needs);
        self.venue.note_requests(needs);
        self.freeze_folders(&needs.packages)?;
        let tools = self.tools_of(target, depth)?;
        let mut installed: Vec<Installed> = Vec::new();
        for node in
            needs.packages.iter().filter(|node| !target.toolchain.needs.contains(&node.name))
        {
            let is_needed = |package: &&Installed| {
                node.needs.packages.iter().any(|needed| Rc::ptr_eq(needed, &package.node))
            };
            let dependencies = installed.iter().filter(is_needed).cloned().collect();
            let own = self.own_target(node, target)?;
            let own_tools = own.as_ref().map(|own| self.tools_of(own, depth)).transpose()?;
            let (needs, packages) =
                own_tools.as_ref().unwrap_or(&tools).before(&node.needs, dependencies);
            let toolchain = &own.as_ref().unwrap_or(target).toolchain;
            let (modules, source) = (&node.package.modules, &self.recipe.root);
            let software = self.assemble(target, toolchain, &needs, packages, modules, source)?;
            if software.loaded.is_none() && !self.dry_run {
                return Err(self.stop_at(node));
            }
            let package = self.bring_up_to_date(node, target, software)?;
            self.require_test(&package, user)?;
            installed.push(package);
        }
        Ok((tools, installed))
    }
}

/// As many as the cores and the memory that this process may use allow.
fn compile_jobs(site: &Site, environment: &Environment) -> u32 {
    let number = |name| {
        environment.get(name).and_then(|text| text.parse::<u64>().ok()).filter(|number| *number > 0)
    };
    let cpus = std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u64);
    let installed = rustix::system::sysinfo();
    let installed = (installed.totalram * u64::from(installed.mem_unit)) >> 20;
    let (cpus, mebibytes) = match number(variable::CPUS_ON_NODE) {
        Some(granted) => {
            let memory = number(variable::MEM_PER_NODE)
                .or(number(variable::MEM_PER_CPU).map(|each| each.saturating_mul(granted)));
            (cpus.min(granted), memory.unwrap_or(installed))
        }
        None if site.has_slurm() => {
            (cpus.min(site.build.max_login_jobs.unwrap_or(POLITE_JOBS).into()), installed)
        }
        None => (cpus, installed),
    };
    number("SORTIE_JOBS").unwrap_or(cpus.min(mebibytes / MEBIBYTES_PER_JOB)).clamp(1, 4096) as u32
}
