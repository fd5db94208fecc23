//! A toolchain and built packages, as the environment in which a build or a job uses them.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::graph::Needs;
use super::probe::Prober;
use super::{BuildTarget, BuiltPython, FrozenSource, PackageNode, SpackSettings, gpus};
use crate::diagnostic::{Error, Result};
use crate::host::{Document, Environment, Word};
use crate::job::{MpiInUse, Setup};
use crate::modules::{LoadedModules, ModuleList};
use crate::recipe::{Placeholders, Variables};
use crate::site::{ModuleReset, Toolchain};
use crate::slurm::SRUN;

/// Each folder that a prefix may have, the search path that it always joins, and the one for builds.
pub(super) const SEARCHED: [(&str, Option<&str>, Option<&str>); 8] = [
    (".", Some("PATH"), None),
    ("bin", Some("PATH"), None),
    ("lib64", Some("LD_LIBRARY_PATH"), Some("LIBRARY_PATH")),
    ("lib", Some("LD_LIBRARY_PATH"), Some("LIBRARY_PATH")),
    ("include", None, Some("CPATH")),
    ("share/pkgconfig", None, Some("PKG_CONFIG_PATH")),
    ("lib64/pkgconfig", None, Some("PKG_CONFIG_PATH")),
    ("lib/pkgconfig", None, Some("PKG_CONFIG_PATH")),
];

/// A package in its prefix, or in a dry run as it would be.
#[derive(Debug, Clone)]
pub struct Installed {
    pub node: Rc<PackageNode>,
    pub prefix: PathBuf,
    /// The folders of `SEARCHED` that the prefix has.
    pub folders: Vec<String>,
    pub source: PathBuf,
    /// Where the package was compiled.
    pub build_folder: PathBuf,
    /// A file, and what it holds until `build_folder` changes.
    pub stamp: (PathBuf, String),
    /// False when the package was up to date.
    pub built: bool,
    /// The package was installed by the site or by hand.
    pub is_external: bool,
    /// Present for a source folder that a person edits.
    pub frozen: Option<Rc<FrozenSource>>,
}

/// The toolchain, modules and packages with which a build or a job runs.
#[derive(Debug, Clone)]
pub struct Software {
    pub toolchain: Toolchain,
    pub setup: Setup,
    /// Absent where the modules cannot be loaded, as in a dry run for another cluster.
    pub loaded: Option<Rc<LoadedModules>>,
    /// Present when MPI is needed, or when the toolchain names one.
    pub mpi: Option<MpiInUse>,
    pub needs_mpi: bool,
    /// The packages, in the order of building.
    pub packages: Vec<Installed>,
    /// The Python environment that was built for a job, which `setup` enters.
    pub python: Option<Rc<BuiltPython>>,
    pub placeholders: Placeholders,
    /// Present in the build of a package that Spack installs.
    pub spack: Option<SpackSettings>,
}

impl Software {
    pub fn project(&self) -> Option<&Installed> {
        self.packages.iter().rfind(|package| package.node.is_project)
    }

    /// Whether a part of it was built by this call or, in a dry run, would be.
    pub fn is_new(&self) -> bool {
        self.packages.iter().any(|it| it.built) || self.python.as_ref().is_some_and(|it| it.built)
    }

    /// The variables that a script has once it is set up.
    pub fn environment(&self) -> Option<Environment> {
        self.loaded.as_ref().map(|loaded| self.setup.applied_to(&loaded.environment))
    }

    /// Lets compilers and build systems find the packages.
    pub fn add_build_paths(&mut self) {
        for package in self.packages.iter().filter(|package| !package.node.is_project) {
            self.setup.put_first("CMAKE_PREFIX_PATH", package.prefix.clone());
            for (folder, _, path) in SEARCHED {
                if let Some(path) = path.filter(|_| package.has(folder)) {
                    self.setup.put_first(path, package.prefix.join(folder));
                }
            }
        }
    }
}

impl Installed {
    fn has(&self, folder: &str) -> bool {
        self.folders.iter().any(|own| own == folder)
    }

    /// The prefix, the tree that it was built in, and the source, which may have been downloaded.
    pub fn folders_in_store(&self) -> [PathBuf; 3] {
        let tree = self.stamp.0.with_file_name("").components().collect();
        [self.prefix.clone(), tree, self.source.clone()]
    }

    pub(super) fn describe_in(&self, placeholders: &mut Placeholders) {
        placeholders.set_path("source", &self.source);
        placeholders.set_path("build", &self.build_folder);
        placeholders.set_path("prefix", &self.prefix);
    }
}

pub(super) fn set_all(
    setup: &mut Setup,
    variables: &Variables,
    placeholders: &Placeholders,
    document: &Document,
) -> Result<()> {
    for (name, value) in &variables.0 {
        setup.set(name, placeholders.filling(document).scalar(value)?);
    }
    Ok(())
}

/// The toolchain's modules, those that it has for `provided`, those of `packages`, and `modules`.
pub(super) fn module_list<'a>(
    toolchain: &Toolchain,
    provided: &[String],
    packages: impl IntoIterator<Item = &'a Rc<PackageNode>>,
    modules: &[String],
) -> ModuleList {
    let reset = match toolchain.module_reset {
        ModuleReset::Keep => None,
        reset => Some(reset.as_str()),
    };
    let shipped = toolchain.shipped_modules.clone();
    let mut list = ModuleList { reset, shipped, ..ModuleList::default() };
    list.add(&toolchain.modules);
    let provided = provided.iter().filter_map(|name| toolchain.provides.get(name));
    provided.for_each(|provided| list.add(&provided.modules));
    packages.into_iter().for_each(|node| list.add_exact(&node.package.modules));
    list.add_exact(modules);
    list.pin(&toolchain.earlier_modules);
    list.add_exact(&toolchain.added_modules);
    list
}

impl Prober<'_> {
    /// The environment with `packages`, which are those of `needs`, and then `modules`.
    /// `source` is what `{source}` means, unless the project is among them.
    pub(super) fn software(
        &mut self,
        target: &BuildTarget,
        toolchain: &Toolchain,
        needs: &Needs,
        packages: Vec<Installed>,
        modules: &[String],
        source: &Path,
    ) -> Result<Software> {
        let provided: Vec<_> =
            needs.provided.iter().filter_map(|name| toolchain.provides.get(name)).collect();
        let nodes = packages.iter().map(|package| &package.node);
        let list = module_list(toolchain, &needs.provided, nodes, modules);
        let loaded = self.load(&list, &target.view.document)?;

        let mut setup = Setup::default();
        setup.modules = loaded.as_ref().map_or(list, |loaded| loaded.pinned.clone());
        setup.has_untried_modules = loaded.is_none();
        setup.module_guard = loaded.as_ref().map(|loaded| loaded.guard()).unwrap_or_default();
        if !self.context.site.is_here() {
            // Away from the cluster, a script shows the profile's own versions.
            setup.modules.shipped.clear();
        }
        let mut placeholders = self.placeholders(target, &packages, source);
        for (name, value) in
            toolchain.env.iter().chain(provided.iter().flat_map(|provided| &provided.env))
        {
            setup.set(name, placeholders.filling(&target.view.document).word(value)?);
        }
        for package in &packages {
            for (folder, path, _) in SEARCHED {
                if let Some(path) = path.filter(|_| package.has(folder)) {
                    setup.put_first(path, package.prefix.join(folder).components().collect());
                }
            }
        }
        let environment = loaded.as_ref().map(|loaded| setup.applied_to(&loaded.environment));
        let mpi = match (needs.mpi || toolchain.mpi.is_some(), &environment) {
            (false, _) => None,
            (true, None) => MpiInUse::declared(toolchain),
            (true, Some(environment)) => match self.find_mpi(toolchain, None, environment)? {
                None if needs.mpi => return Err(no_mpi(toolchain, &target.view.document)),
                found => found,
            },
        };
        let flags = mpi.as_ref().map(|mpi| [mpi.cflags.clone(), mpi.libs.clone()]);
        for (name, words) in ["mpi_cflags", "mpi_libs"].into_iter().zip(flags.unwrap_or_default()) {
            match mpi.is_some() || needs.mpi {
                true => placeholders.set_words(name, words),
                false => placeholders.set_absent(name, "add \"mpi\" to `needs`"),
            }
        }
        let launcher = match (toolchain.launcher.as_ref().and_then(|words| words.first()), &mpi) {
            (Some(configured), _) => configured,
            _ if self.context.site.has_slurm() => SRUN,
            (None, mpi) => mpi.as_ref().map_or("mpiexec", |mpi| &mpi.launcher),
        };
        placeholders.set_words("launcher", vec![Word::parse(launcher)]);
        for package in &packages {
            let mut own = placeholders.clone();
            package.describe_in(&mut own);
            set_all(&mut setup, &package.node.package.env, &own, &package.node.document)?;
        }
        Ok(Software {
            toolchain: toolchain.clone(),
            setup,
            loaded,
            mpi,
            needs_mpi: needs.mpi,
            packages,
            python: None,
            placeholders,
            spack: None,
        })
    }

    fn placeholders(
        &self,
        target: &BuildTarget,
        packages: &[Installed],
        source: &Path,
    ) -> Placeholders {
        let mut placeholders = Placeholders::default();
        placeholders.set_path("source", source);
        for name in ["build", "prefix"] {
            placeholders.set_absent(name, "the recipe has no `[build]`");
        }
        for package in packages {
            if package.node.is_project {
                package.describe_in(&mut placeholders);
            }
            placeholders.set_path(&format!("package.{}", package.node.name), &package.prefix);
            placeholders
                .set_path(&format!("package.{}.source", package.node.name), &package.source);
        }
        placeholders.set("jobs", self.context.compile_jobs);
        gpus::describe(&target.gpus(), &mut placeholders);
        placeholders
    }
}

fn no_mpi(toolchain: &Toolchain, recipe: &Document) -> Error {
    error!("the recipe needs MPI, and toolchain `{}` has no `mpicc`", toolchain.name)
        .at(recipe.locate(&["build", "needs", "mpi"]).filter(|place| place.text.contains("mpi")))
        .hint("load an MPI's module or list it in the toolchain's `modules`; on a laptop, install Open MPI or MPICH")
}
