//! Brings packages up to date, one after another.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::fetch::LockFile;
use super::graph::{Needs, Node};
use super::history::History;
use super::{Installed, Software, Store};
use crate::diagnostic::Result;
use crate::host::{Document, Environment, Lock};
use crate::job::MpiInUse;
use crate::modules::{Loaded, Plan};
use crate::recipe::{Recipe, View};
use crate::shape::Request;
use crate::site::{Config, Site, Toolchain};

/// One compiler can take this much memory on heavy C++.
const MEBIBYTES_PER_JOB: u64 = 2048;
/// On a login node whose site states no limit.
const POLITE_JOBS: u32 = 16;

/// What a build is for: the recipe as it reads there, the toolchain, and the job's request.
#[derive(Debug, Clone)]
pub struct Target {
    pub view: View,
    pub toolchain: Toolchain,
    pub request: Request,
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
    pub(super) compile_jobs: u32,
    /// sortie's own folders, which are no part of a source.
    pub(super) own_folders: Vec<PathBuf>,
    pub(super) history: History,
    /// Read when the first pin is asked for.
    pub(super) lock_file: Option<LockFile>,
    /// The packages whose source is used after their build.
    pub(super) sources_in_use: HashSet<String>,
    pub(super) loaded: Vec<(Plan, Option<Rc<Loaded>>)>,
    pub(super) mpis: HashMap<String, Option<MpiInUse>>,
    /// What this call has dealt with, by its build tree.
    pub(super) done: indexmap::IndexMap<PathBuf, Installed>,
    _lease: Option<Lock>,
}

impl<'a> Builder<'a> {
    pub fn new(
        recipe: &'a Recipe,
        site: &'a Site,
        config: &'a Config,
        environment: &'a Environment,
        dry_run: bool,
    ) -> Result<Self> {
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
            only_looks: false,
            compile_jobs: compile_jobs(site, environment),
            history: History::read(&store, &recipe.root),
            _lease: (!dry_run).then(|| store.lease()).transpose()?,
            own_folders: own_folders
                .map(|folder| folder.canonicalize().unwrap_or(folder))
                .collect(),
            store,
            loaded: Vec::new(),
            mpis: HashMap::new(),
            done: Default::default(),
        })
    }

    /// Builds the project and `needs`, which `written` lists, and returns their environment with
    /// `modules` loaded last.
    pub fn provide(
        &mut self,
        target: &Target,
        needs: &[String],
        modules: &[String],
        written: &Document,
    ) -> Result<Software> {
        let needs = self.needs_with_sources(target, needs, written, true)?;
        let packages = self.build_all(target, &needs)?;
        self.assemble(target, &target.toolchain, &needs, packages, modules)
    }

    /// Builds one package and what it needs, without the project.
    pub fn build_package(&mut self, target: &Target, name: &str) -> Result<()> {
        let needs =
            self.needs_with_sources(target, &[name.to_owned()], &Document::default(), false)?;
        self.build_all(target, &needs).map(drop)
    }

    /// Every package that this call has built or found up to date, in that order.
    pub fn packages(&self) -> impl Iterator<Item = &Installed> {
        self.done.values()
    }

    /// Tells `clean` where to look for runs that need something in the store.
    pub fn note_runs_folder(&mut self, folder: &Path) -> Result<()> {
        self.history.update(&self.store, |history| {
            let is_new = !history.runs.iter().any(|known| known == folder);
            history.runs.extend(is_new.then(|| folder.to_owned()));
            is_new
        })
    }

    /// The own store first.
    pub(super) fn stores(&self) -> impl Iterator<Item = &Store> {
        [&self.store].into_iter().chain(&self.shared_stores)
    }

    fn note_sources_in_use(&mut self, target: &Target, needs: &Needs) {
        let documents = needs.packages.iter().map(|node| &node.document);
        for (_, text) in documents.chain([&target.view.document]).flat_map(Document::strings) {
            let named =
                text.split("{package.").skip(1).filter_map(|rest| rest.split_once(".source}"));
            self.sources_in_use.extend(named.map(|(name, _)| name.to_owned()));
        }
        let exports_it = |node: &&Rc<Node>| {
            node.package.env.0.values().any(|value| value.to_string().contains("{source}"))
        };
        self.sources_in_use
            .extend(needs.packages.iter().filter(exports_it).map(|node| node.name.clone()));
    }

    fn build_all(&mut self, target: &Target, needs: &Needs) -> Result<Vec<Installed>> {
        self.note_sources_in_use(target, needs);
        let mut installed: Vec<Installed> = Vec::new();
        for node in &needs.packages {
            let is_needed = |package: &&Installed| {
                node.needs.packages.iter().any(|needed| Rc::ptr_eq(needed, &package.node))
            };
            let dependencies = installed.iter().filter(is_needed).cloned().collect();
            let toolchain = self.toolchain_of(&node.document, node.is_project, target)?;
            let software = self.assemble(
                target,
                &toolchain,
                &node.needs,
                dependencies,
                &node.package.modules,
            )?;
            installed.push(self.bring_up_to_date(node, target, software)?);
        }
        Ok(installed)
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
    let (cpus, mebibytes) = match number("SLURM_CPUS_ON_NODE") {
        Some(granted) => {
            let memory = number("SLURM_MEM_PER_NODE")
                .or(number("SLURM_MEM_PER_CPU").map(|each| each.saturating_mul(granted)));
            (cpus.min(granted), memory.unwrap_or(installed))
        }
        None if site.scheduler == crate::site::SchedulerKind::Slurm => {
            (cpus.min(site.build.max_login_jobs.unwrap_or(POLITE_JOBS).into()), installed)
        }
        None => (cpus, installed),
    };
    number("SORTIE_JOBS").unwrap_or(cpus.min(mebibytes / MEBIBYTES_PER_JOB)).clamp(1, 4096) as u32
}
