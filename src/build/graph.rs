//! The packages that a list of `needs` leads to, each after those that it is built on.

use std::path::PathBuf;
use std::rc::Rc;

use super::fetch::Origin;
use super::gpus::note_once;
use super::shipped::Shipped;
use super::software::module_plan;
use super::{BuildTarget, Builder, tools};
use crate::diagnostic::{Error, Result};
use crate::host::{Document, Environment, Word};
use crate::recipe::{GpuTargets, Package, System};
use crate::site::Toolchain;

/// Far above any real stack, and far below the depth at which recursion fails.
const DEEPEST: usize = 200;
/// In `needs`, the toolchain's MPI.
const MPI: &str = "mpi";
const PYTHON_ENVIRONMENT: &str = "python-environment";

#[derive(Debug, Clone, Default)]
pub struct Node {
    pub name: String,
    pub package: Package,
    pub document: Document,
    pub is_project: bool,
    /// sortie's own package, into which the wheels of its needs are installed.
    pub is_python_environment: bool,
    pub needs: Needs,
}

impl Node {
    pub fn uses_pip(&self) -> bool {
        self.is_wheel() || self.is_python_environment
    }

    pub fn is_wheel(&self) -> bool {
        self.package.system == Some(System::Pip)
    }

    /// Whether what is built on it must be for its one GPU target too.
    pub fn passes_on_one_gpu(&self) -> bool {
        self.package.gpu_targets == Some(GpuTargets::One)
            || self.package.dependents.cxxflags.iter().any(|flag| flag.contains("{gpu_"))
    }

    /// Whether it has a GPU's placeholder anywhere but in one of CMake's lists of targets.
    pub fn names_one_gpu(&self) -> bool {
        let is_list = |key: &str| key.ends_with("_ARCHITECTURES") || key.ends_with("GPU_TARGETS");
        self.document.strings().iter().any(|(key, text)| text.contains("{gpu_") && !is_list(key))
    }
}

/// All that something needs, also through its packages.
#[derive(Debug, Clone, Default)]
pub struct Needs {
    /// In the order of building.
    pub packages: Vec<Rc<Node>>,
    pub mpi: bool,
    /// Names that the toolchain provides.
    pub provided: Vec<String>,
}

impl Needs {
    fn add(&mut self, node: &Rc<Node>) {
        for package in node.needs.packages.iter().chain([node]) {
            if !self.packages.iter().any(|listed| Rc::ptr_eq(listed, package)) {
                self.packages.push(Rc::clone(package));
            }
        }
        self.mpi |= node.needs.mpi;
        node.needs.provided.iter().for_each(|name| self.provide(name));
    }

    fn has(&self, name: &str) -> bool {
        let mut names = self.packages.iter().map(|node| &node.name).chain(&self.provided);
        names.any(|own| own.eq_ignore_ascii_case(name))
    }

    fn wheels(&self) -> impl Iterator<Item = &Rc<Node>> {
        self.packages.iter().filter(|node| node.is_wheel())
    }

    fn provide(&mut self, name: &str) {
        if !self.provided.iter().any(|listed| listed == name) {
            self.provided.push(name.to_owned());
        }
    }
}

impl Builder<'_> {
    /// What `names`, which `written` lists, need; `with_project`, also `[build]`.
    pub(super) fn needs(
        &mut self,
        target: &BuildTarget,
        names: &[String],
        written: &Document,
        with_project: bool,
    ) -> Result<Needs> {
        let (packages, project) = (target.view.packages()?, &self.recipe.name);
        let mut graph =
            Graph { builder: self, target, packages, finished: Vec::new(), open: Vec::new() };
        let mut needs = graph.needs(names, written)?;
        if let Some(document) = target.view.build()?.filter(|_| with_project) {
            needs.add(&graph.node(project, document, true)?);
        }
        graph.install_wheels(&mut needs);
        Ok(needs)
    }

    /// As `needs`, once the sources are here that may still say what builds them.
    pub(super) fn needs_with_sources(
        &mut self,
        target: &BuildTarget,
        names: &[String],
        written: &Document,
        with_project: bool,
    ) -> Result<Needs> {
        let needs = self.needs(target, names, written, with_project)?;
        // What a colleague has built needs no source.
        if self.dry_run || self.stores().count() > 1 {
            return Ok(needs);
        }
        let mut has_news = false;
        for node in &needs.packages {
            if matches!(node.declared_system(), None | Some(System::CMake | System::Pip))
                && !self.history.builds.values().any(|build| build.name == node.name)
                && let Origin::Fixed(Some(remote)) = self.origin_of(node)?
            {
                self.fetch(node, &remote, false)?;
                has_news = true;
            }
        }
        if has_news { self.needs(target, names, written, with_project) } else { Ok(needs) }
    }

    /// The project's own choice is already the target's, unless the job has overruled it.
    pub(super) fn toolchain_of(
        &self,
        package: &Document,
        is_project: bool,
        target: &BuildTarget,
    ) -> Result<Toolchain> {
        let BuildTarget { view, toolchain, request } = target;
        match package.value::<String>("toolchain")?.filter(|_| !is_project) {
            None => Ok(toolchain.clone()),
            name => (self.site.toolchain(name.as_deref(), request, &view.toolchains()?))
                .map_err(|error| error.at(package.locate(&["toolchain"]))),
        }
    }

    /// Where `path` leads, as far as that is known before anything is built.
    pub(super) fn folder_of(&self, node: &Node) -> Result<PathBuf> {
        let path = node.with_version(node.package.path.as_deref().unwrap_or("."))?;
        Ok(self.recipe.resolve_path(&Word::parse(&path.replace("{source}", ".")), self.environment))
    }
}

struct Graph<'a, 'b> {
    builder: &'a mut Builder<'b>,
    target: &'a BuildTarget,
    packages: Document,
    finished: Vec<Rc<Node>>,
    /// The packages whose needs are being followed, the outermost first.
    open: Vec<String>,
}

impl Graph<'_, '_> {
    /// Each name is the recipe's package, else what the toolchain provides, else a shipped package.
    fn needs(&mut self, names: &[String], document: &Document) -> Result<Needs> {
        let toolchain = &self.target.toolchain;
        let mut needs = Needs::default();
        for name in names {
            let is_name = |other: &&str| other.eq_ignore_ascii_case(name);
            let placed = |error: Error| error.at(document.locate(&["needs", name]));
            let mut provided = toolchain.provides.keys().map(String::as_str);
            if self.own_name(name).is_some() {
                needs.add(&self.package(name).map_err(placed)?);
            } else if let Some(provided) = provided.clone().find(is_name) {
                needs.provide(provided);
            } else if let Some(shipped) = Shipped::named(name) {
                match shipped.program()? {
                    Some(_) => self.add_tool(&mut needs, shipped.name(), &[], toolchain, &[])?,
                    None => needs.add(&self.package(name).map_err(placed)?),
                }
            } else if !is_name(&MPI) {
                let shipped = Shipped::all().map(|shipped| -> &str { shipped.name() });
                let known = self.packages.keys().chain(&mut provided).chain(shipped).chain([MPI]);
                return Err(placed(Error::unknown("package", name, known).hint(format!(
                    "describe it in `[package.{name}]`, or list its modules under \
                     `provides.{name}` of toolchain `{}`",
                    toolchain.name
                ))));
            }
            needs.mpi |= is_name(&MPI);
        }
        Ok(needs)
    }

    /// As the recipe spells it.
    fn own_name(&self, name: &str) -> Option<String> {
        let exact = self.packages.keys().find(|key| *key == name);
        exact.or(self.packages.keys().find(|key| key.eq_ignore_ascii_case(name))).map(str::to_owned)
    }

    fn package(&mut self, name: &str) -> Result<Rc<Node>> {
        let (own, shipped) = (self.own_name(name), Shipped::named(name));
        let name = own.as_deref().or(shipped.map(Shipped::name)).unwrap_or(name);
        if let Some(node) = self.finished.iter().find(|node| node.name == name) {
            return Ok(Rc::clone(node));
        }
        if let Some(start) = self.open.iter().position(|open| open == name) {
            let cycle = self.open[start..].join(" -> ");
            return Err(Error::new(format!(
                "packages need each other in a cycle: {cycle} -> {name}"
            ))
            .hint("remove one of these needs"));
        }
        if self.open.len() == DEEPEST {
            return Err(Error::new(format!(
                "the chain of needs is above the limit of {DEEPEST} packages"
            )));
        }
        let mut document = self.packages.table(name)?;
        if let Some(shipped) = shipped {
            let Builder { config, site, .. } = self.builder;
            let is_installed = config.package_prefix(&site.name, name).is_some();
            let backend = self.builder.toolchain_of(&document, false, self.target)?.backend;
            document = shipped.under(&document, is_installed, self.target, backend)?;
        }
        self.open.push(name.to_owned());
        let node = self.node(name, document, false)?;
        self.open.pop();
        self.finished.push(Rc::clone(&node));
        Ok(node)
    }

    fn node(&mut self, name: &str, document: Document, is_project: bool) -> Result<Rc<Node>> {
        let package: Package = document.decode()?;
        let needs = self.needs(&package.needs, &document)?;
        let name = name.to_owned();
        let mut node =
            Node { name, package, document, is_project, is_python_environment: false, needs };
        let source = match self.builder.origin_of(&node)? {
            Origin::Prefix(_) => return Ok(Rc::new(node)),
            Origin::Folder => Some(self.builder.folder_of(&node)?),
            Origin::Fixed(None) => None,
            Origin::Fixed(Some(remote)) => self.builder.unchecked_source(&node, &remote)?,
        };
        let subdir = node.subdir()?;
        let source = source.map(|root| root.join(subdir));
        let mut seen = node.package.clone();
        if seen.script.is_none() {
            seen.system = seen.system.or(source.as_deref().and_then(System::detect));
        }
        if seen.system == Some(System::Pip) {
            node.package.system = seen.system;
        } else if seen.spack.is_some() {
            node.package.system = Some(System::None);
        }
        let toolchain = self.builder.toolchain_of(&node.document, is_project, self.target)?;
        for (tool, oldest) in tools::needed_by(&seen, source.as_deref()) {
            self.add_tool(&mut node.needs, &tool, &oldest, &toolchain, &seen.modules)
                .map_err(|error| error.at(node.document.locate(&["tools", &tool])))?;
        }
        if !node.is_wheel() {
            self.install_wheels(&mut node.needs);
        }
        Ok(Rc::new(node))
    }

    /// Takes the toolchain's module for the tool, and builds the tool if it is then missing or too old.
    fn add_tool(
        &mut self,
        needs: &mut Needs,
        name: &str,
        oldest: &[u32],
        toolchain: &Toolchain,
        modules: &[String],
    ) -> Result<()> {
        let is_built = needs.packages.iter().any(|node| node.name.eq_ignore_ascii_case(name));
        if is_built || self.open.iter().any(|open| open == name) {
            return Ok(());
        }
        if toolchain.provides.contains_key(name) && !needs.has(name) {
            needs.provide(name);
        }
        let plan = module_plan(toolchain, &needs.provided, &needs.packages, modules);
        // Where the modules cannot be loaded, the site is taken to have it.
        let Some(loaded) = self.builder.load(&plan, &self.target.view.document)? else {
            return Ok(());
        };
        let mut environment: Environment = loaded.environment.clone();
        if let Some(path) = toolchain.env.get("PATH") {
            environment.set("PATH", Word::parse(path).expand(&environment));
        }
        let shipped = Shipped::named(name);
        let program = shipped.map(Shipped::program).transpose()?.flatten();
        let program = Word::parse(program.as_deref().unwrap_or(name)).expand(&environment);
        let look = || Ok(tools::shortfall(&program, oldest, &environment));
        let Some(shortfall) = self
            .builder
            .remember(&format!("{} {program} {oldest:?}", super::encoding::modules(&plan)), look)?
        else {
            return Ok(());
        };
        let wanted = match oldest {
            [] => name.to_owned(),
            _ => format!("{name} {} or newer", tools::dotted(oldest)),
        };
        if shipped.is_none() && self.own_name(name).is_none() {
            return Err(Error::new(format!("the build needs {wanted}, and {shortfall}")).hint(
                format!("list its module in `modules`, or describe it in `[package.{name}]`"),
            ));
        }
        note_once(format!("{wanted} is needed and {shortfall}, so package `{name}` is used"));
        needs.add(&self.package(name)?);
        Ok(())
    }

    /// Adds a Python environment with all the wheels among `needs`, unless there is one.
    fn install_wheels(&mut self, needs: &mut Needs) {
        let holds_all = |node: &Rc<Node>| {
            let holds = |wheel: &Rc<Node>| {
                node.needs.wheels().chain([node]).any(|own| Rc::ptr_eq(own, wheel))
            };
            (node.is_python_environment || (node.is_project && node.is_wheel()))
                && needs.wheels().all(holds)
        };
        if needs.wheels().next().is_none() || needs.packages.iter().any(holds_all) {
            return;
        }
        let mut own = Needs::default();
        needs.wheels().for_each(|wheel| own.add(wheel));
        let node = self.finished.iter().find(|node| holds_all(node)).cloned();
        let node = node.unwrap_or_else(|| {
            Rc::new(Node {
                name: PYTHON_ENVIRONMENT.into(),
                package: Package {
                    system: Some(System::None),
                    gpu_targets: Some(GpuTargets::None),
                    ..Package::default()
                },
                document: Document::default(),
                is_project: false,
                is_python_environment: true,
                needs: own,
            })
        });
        self.finished.push(Rc::clone(&node));
        needs.add(&node);
    }
}
