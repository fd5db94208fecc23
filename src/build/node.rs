//! One package of the graph, and what its own keys say.

use std::path::{Path, PathBuf};

use super::context::MEBIBYTES_PER_JOB;
use super::graph::Needs;
use super::{BuildContext, BuildTarget};
use crate::diagnostic::{Error, Result, console};
use crate::host::{Document, Word};
use crate::recipe::{GpuTargets, Package, System};
use crate::shape::Memory;

/// A package, or the project's own build, with all that it needs.
#[derive(Debug, Clone, Default)]
pub struct PackageNode {
    pub name: String,
    pub package: Package,
    pub document: Document,
    pub is_project: bool,
    /// sortie added this package, to install the wheels among its needs into.
    pub is_python_environment: bool,
    pub needs: Needs,
}

impl PackageNode {
    pub fn uses_pip(&self) -> bool {
        self.is_wheel() || self.is_python_environment
    }

    pub fn is_wheel(&self) -> bool {
        self.package.system == Some(System::Pip)
    }

    /// Whether the packages that are built on this one must share its single GPU target.
    pub fn passes_on_one_gpu(&self) -> bool {
        self.package.gpu_targets == Some(GpuTargets::One)
            || self.package.dependents.cxxflags.iter().any(|flag| flag.contains("{gpu_"))
    }

    /// Whether the package uses a GPU placeholder anywhere but in one of CMake's lists of targets.
    pub fn names_one_gpu(&self) -> bool {
        let is_list = |key: &str| key.ends_with("_ARCHITECTURES") || key.ends_with("GPU_TARGETS");
        self.document.strings().iter().any(|(key, text)| text.contains("{gpu_") && !is_list(key))
    }

    /// Whether `{build}` may be used once the build is over.
    pub fn is_tree_used(&self, target: &BuildTarget) -> Result<bool> {
        let names_it = |table: Document| {
            let strings = table.strings();
            strings.iter().any(|(key, text)| *key == "templates" || text.contains("{build}"))
        };
        Ok(names_it(self.document.table("env")?)
            || (self.is_project && names_it(target.view.document.without(&["build", "package"]))))
    }

    /// The most compilers at once that the package's `request` allows, up to `most`.
    pub fn compile_jobs(&self, most: u32) -> u32 {
        let request = self.package.request.clone().unwrap_or_default();
        let memory = request.memory.filter(|memory| *memory != Memory::ALL);
        let by_memory = memory.map(|it| (it.mebibytes() / MEBIBYTES_PER_JOB).clamp(1, 4096) as u32);
        request.cores.map(u32::from).into_iter().chain(by_memory).fold(most, u32::min)
    }

    pub fn with_version(&self, text: &str) -> Result<String> {
        match &self.package.version {
            Some(version) => Ok(text.replace(Package::VERSION, version)),
            None if !text.contains(Package::VERSION) => Ok(text.to_owned()),
            None => Err(error!("`{}` has no value here", Package::VERSION)
                .at(self.document.locate_text(Package::VERSION))
                .hint("set the package's `version`")),
        }
    }

    /// Where `path` leads, as far as that is known before anything is built.
    pub fn folder(&self, context: &BuildContext) -> Result<PathBuf> {
        let path = self.with_version(self.package.path.as_deref().unwrap_or("."))?;
        let path = Word::parse(&path.replace("{source}", "."));
        Ok(context.recipe.resolve_path(&path, context.environment))
    }

    pub fn declared_system(&self) -> Option<System> {
        self.package.system.or(self.package.script.as_ref().map(|_| System::Script))
    }

    pub fn subdir(&self) -> Result<PathBuf> {
        use std::path::Component::{CurDir, Normal};
        let written = self.with_version(self.package.subdir.as_deref().unwrap_or_default())?;
        match Path::new(&written).components().all(|part| matches!(part, Normal(_) | CurDir)) {
            true => Ok(Path::new(&written).components().collect()),
            false => Err(Error::new("`subdir` must lie inside the source")
                .at(self.document.locate(&["subdir"]))
                .hint("name another source with `path`")),
        }
    }

    /// The build system of the source at `root`. A dry run only warns of a missing source,
    /// since the recipe may be tried away from it.
    pub fn system_in(&self, root: &Path, is_dry_run: bool) -> Result<System> {
        let (package, top) = (&self.package, root.join(self.subdir()?));
        let system = self.declared_system().or_else(|| System::detect(&top));
        let (name, shown) = (&self.name, top.display());
        let refuse = |key, message: String, hint: &str| {
            Error::new(message).at(self.document.locate(&[key])).hint(hint)
        };
        let missing = match system {
            Some(System::Script) if package.script.is_none() => {
                let message = format!("{name} has no `script` to run");
                return Err(refuse("system", message, "add `script = \"...\"`"));
            }
            Some(system) if system != System::Script && package.script.is_some() => {
                let message = format!("a {system} build does not use `script`");
                let hint = "set `system = \"script\"`, or move these lines to `after`";
                return Err(refuse("script", message, hint));
            }
            _ if !root.is_dir() => {
                let hint = "the path starts from the recipe's folder";
                refuse("path", format!("there is no folder {shown}"), hint)
            }
            _ if !top.is_dir() => {
                let hint = "it starts inside the source, without an archive's single top folder";
                refuse("subdir", format!("there is no folder {shown}"), hint)
            }
            Some(system @ (System::Script | System::None)) => return Ok(system),
            // `before` may make the build file, as by copying one of several.
            Some(system) if system.build_file_in(&top).is_some() || package.before.is_some() => {
                return Ok(system);
            }
            Some(system) => {
                let hint = match System::detect(&top) {
                    Some(other) => format!("it looks like a {other} project"),
                    None => "name the folder that has its build files with `subdir`".into(),
                };
                refuse("system", format!("{shown} has nothing for {system} to build"), &hint)
            }
            None => {
                let hint = "set `system`, or give a `script`";
                refuse("system", format!("cannot tell how to build {shown}"), hint)
            }
        };
        let system = system.filter(|_| is_dry_run).ok_or(missing.clone())?;
        console::warn(&missing);
        Ok(system)
    }
}
