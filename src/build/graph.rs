//! The packages that a list of `needs` leads to, each after those that it is built on.

use std::rc::Rc;

use super::fetch::{Downloads, Origin};
use super::probe::Prober;
use super::shipped::Shipped;
use super::software::module_list;
use super::toolkit::Toolkit;
use super::{BuildContext, BuildTarget, PackageNode, encoding, tools};
use crate::diagnostic::console::note_once;
use crate::diagnostic::{Error, Result};
use crate::host::{Document, Environment, Word, Words};
use crate::modules::{LoadedModules, ModuleList};
use crate::recipe::{GpuTargets, Package, System};
use crate::site::Toolchain;

/// The longest chain of needs. No real one comes near it, and recursion goes much deeper.
const DEEPEST: usize = 200;
/// In `needs`, this name means the toolchain's MPI.
const MPI: &str = "mpi";
const PYTHON_ENVIRONMENT: &str = "python-environment";

/// All that something needs, also through its packages.
#[derive(Debug, Clone, Default)]
pub struct Needs {
    /// The packages, in the order of building.
    pub packages: Vec<Rc<PackageNode>>,
    pub mpi: bool,
    /// Names that the toolchain provides.
    pub provided: Vec<String>,
}

impl Needs {
    pub fn contains(&self, node: &Rc<PackageNode>) -> bool {
        self.packages.iter().any(|listed| Rc::ptr_eq(listed, node))
    }

    fn add(&mut self, node: &Rc<PackageNode>) {
        for package in node.needs.packages.iter().chain([node]) {
            if !self.contains(package) {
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

    pub(super) fn wheels(&self) -> impl Iterator<Item = &Rc<PackageNode>> {
        self.packages.iter().filter(|node| node.is_wheel())
    }

    fn provide(&mut self, name: &str) {
        if !self.provided.iter().any(|listed| listed == name) {
            self.provided.push(name.to_owned());
        }
    }
}

/// Turns names into packages. It loads modules and reads sources, to see which tools are missing.
pub struct Resolver<'r, 'a> {
    pub context: &'r BuildContext<'a>,
    pub prober: &'r mut Prober<'a>,
    pub downloads: &'r mut Downloads<'a>,
}

impl Resolver<'_, '_> {
    /// What `names` need, and `[build]` too if `with_project`. `written` is the table that lists them.
    pub(super) fn needs(
        &mut self,
        target: &BuildTarget,
        names: &[String],
        written: &Document,
        with_project: bool,
    ) -> Result<Needs> {
        let (packages, project) = (target.view.packages()?, &self.context.recipe.name);
        let mut graph =
            Graph { resolver: self, target, packages, finished: Vec::new(), open: Vec::new() };
        let mut needs = graph.needs(names, written)?;
        if let Some(document) = target.view.build()?.filter(|_| with_project) {
            needs.add(&graph.node(project, document, true)?);
        }
        graph.install_wheels(&mut needs);
        Ok(needs)
    }

    /// Like `needs`, but first fetches the sources that may show which tools they need.
    pub(super) fn needs_with_sources(
        &mut self,
        target: &BuildTarget,
        names: &[String],
        written: &Document,
        with_project: bool,
    ) -> Result<Needs> {
        let needs = self.needs(target, names, written, with_project)?;
        // A package that a colleague has built needs no source.
        if self.context.is_dry_run() || self.context.stores().count() > 1 {
            return Ok(needs);
        }
        let mut has_fetched = false;
        for node in &needs.packages {
            if matches!(node.declared_system(), None | Some(System::CMake | System::Pip))
                && !self.context.history().builds.values().any(|build| build.name == node.name)
                && let Origin::Fixed(Some(remote)) = node.origin(self.context)?
            {
                self.downloads.fetch(node, &remote, false)?;
                has_fetched = true;
            }
        }
        if has_fetched { self.needs(target, names, written, with_project) } else { Ok(needs) }
    }

    /// The toolchain that builds a package. For the project, the target already has the right one.
    pub(super) fn toolchain_of(
        &self,
        package: &Document,
        is_project: bool,
        target: &BuildTarget,
    ) -> Result<Toolchain> {
        let BuildTarget { view, toolchain, request } = target;
        match package.value::<String>("toolchain")?.filter(|_| !is_project) {
            None => Ok(toolchain.clone()),
            name => (self.context.site.toolchain(name.as_deref(), request, &view.toolchains()?))
                .map_err(|error| error.at(package.locate(&["toolchain"]))),
        }
    }
}

struct Graph<'g, 'r, 'a> {
    resolver: &'g mut Resolver<'r, 'a>,
    target: &'g BuildTarget,
    packages: Document,
    finished: Vec<Rc<PackageNode>>,
    /// The packages whose needs are being followed, the outermost first.
    open: Vec<String>,
}

impl Graph<'_, '_, '_> {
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

    /// The name of one of the recipe's packages, as the recipe spells it.
    fn own_name(&self, name: &str) -> Option<String> {
        let exact = self.packages.keys().find(|key| *key == name);
        exact.or(self.packages.keys().find(|key| key.eq_ignore_ascii_case(name))).map(str::to_owned)
    }

    fn package(&mut self, name: &str) -> Result<Rc<PackageNode>> {
        let (own, shipped) = (self.own_name(name), Shipped::named(name));
        let name = own.as_deref().or(shipped.map(Shipped::name)).unwrap_or(name);
        if let Some(node) = self.finished.iter().find(|node| node.name == name) {
            return Ok(Rc::clone(node));
        }
        if let Some(start) = self.open.iter().position(|open| open == name) {
            let cycle = self.open[start..].join(" -> ");
            return Err(error!("packages need each other in a cycle: {cycle} -> {name}")
                .hint("remove one of these needs"));
        }
        if self.open.len() == DEEPEST {
            return Err(error!("the chain of needs is above the limit of {DEEPEST} packages"));
        }
        let mut document = self.packages.table(name)?;
        if let Some(shipped) = shipped {
            let BuildContext { config, site, .. } = self.resolver.context;
            let is_installed = config.package_prefix(&site.name, name).is_some();
            let (target, own) = (self.target, &document);
            let toolchain = self.resolver.toolchain_of(own, false, target)?;
            let mut toolkit_version = |name: &str, toolkit: &Toolkit| {
                self.toolkit_version(name, toolkit, &toolchain, own)
            };
            let version = match is_installed {
                true => None,
                false => shipped.version(own, target, toolchain.backend, &mut toolkit_version)?,
            };
            document =
                shipped.under(own, is_installed, version.as_deref(), target, toolchain.backend)?;
        }
        self.open.push(name.to_owned());
        let node = self.node(name, document, false)?;
        self.open.pop();
        self.finished.push(Rc::clone(&node));
        Ok(node)
    }

    fn node(
        &mut self,
        name: &str,
        document: Document,
        is_project: bool,
    ) -> Result<Rc<PackageNode>> {
        let package: Package = document.decode()?;
        let needs = self.needs(&package.needs, &document)?;
        let name = name.to_owned();
        let mut node = PackageNode {
            name,
            package,
            document,
            is_project,
            is_python_environment: false,
            needs,
        };
        let source = match node.origin(self.resolver.context)? {
            Origin::Prefix(_) => return Ok(Rc::new(node)),
            Origin::Folder => Some(node.folder(self.resolver.context)?),
            Origin::Fixed(None) => None,
            Origin::Fixed(Some(remote)) => {
                self.resolver.downloads.unchecked_source(&node, &remote)?
            }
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
        let toolchain = self.resolver.toolchain_of(&node.document, is_project, self.target)?;
        for (tool, oldest) in tools::needed_by(&seen, source.as_deref()) {
            self.add_tool(&mut node.needs, &tool, &oldest, &toolchain, &seen.modules)
                .map_err(|error| error.at(node.document.locate(&["tools", &tool])))?;
        }
        if !node.is_wheel() {
            self.install_wheels(&mut node.needs);
        }
        Ok(Rc::new(node))
    }

    /// The loaded modules, and the environment in which programs are looked for.
    fn load(
        &mut self,
        list: &ModuleList,
        toolchain: &Toolchain,
    ) -> Result<Option<(Rc<LoadedModules>, Environment)>> {
        let loaded = self.resolver.prober.load(list, &self.target.view.document)?;
        Ok(loaded.map(|loaded| {
            let mut environment = loaded.environment.clone();
            if let Some(path) = toolchain.env.get("PATH") {
                environment.set("PATH", Word::parse(path).expand(&environment));
            }
            (loaded, environment)
        }))
    }

    /// The version of a toolkit that the package with the keys `own` gets. It is empty if unknown.
    fn toolkit_version(
        &mut self,
        name: &str,
        toolkit: &Toolkit,
        toolchain: &Toolchain,
        own: &Document,
    ) -> Result<Vec<u32>> {
        let list_of = |key| Ok::<_, Error>(own.value::<Words>(key)?.unwrap_or_default());
        let (needs, modules) = (list_of("needs")?, list_of("modules")?);
        // A package of that name takes the place of the installed toolkit.
        let mut needed = needs.iter().chain(&toolchain.needs);
        if self.own_name(name).is_some() && needed.any(|it| it.eq_ignore_ascii_case(name)) {
            return Ok(Vec::new());
        }
        let provided = Vec::from_iter(needs.iter().cloned());
        let list = module_list(toolchain, &provided, [], &modules);
        let Some((loaded, mut environment)) = self.load(&list, toolchain)? else {
            return Ok(toolkit.version(&list.names, Vec::new()));
        };
        let folder =
            toolkit.folder_variable.as_ref().and_then(|it| toolchain.env.get_key_value(it));
        if let Some((variable, value)) = folder {
            environment.set(variable, Word::parse(value).expand(&environment));
        }
        let question = format!("{} version of {name}", encoding::modules(&list));
        let ask = || Ok(toolkit.installed_version(&environment));
        Ok(toolkit.version(&loaded.all, self.resolver.prober.remember(&question, ask)?))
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
        let list = module_list(toolchain, &needs.provided, &needs.packages, modules);
        // Where the modules cannot be loaded, the site is taken to have the tool.
        let Some((_, environment)) = self.load(&list, toolchain)? else { return Ok(()) };
        let shipped = Shipped::named(name);
        let program = shipped.map(Shipped::program).transpose()?.flatten();
        let program = Word::parse(program.as_deref().unwrap_or(name)).expand(&environment);
        let question = format!("{} {program} {oldest:?}", encoding::modules(&list));
        let ask = || Ok(tools::shortfall(&program, oldest, &environment));
        let Some(shortfall) = self.resolver.prober.remember(&question, ask)? else { return Ok(()) };
        let wanted = match oldest {
            [] => name.to_owned(),
            _ => format!("{name} {} or newer", tools::dotted(oldest)),
        };
        if shipped.is_none() && self.own_name(name).is_none() {
            return Err(error!("the build needs {wanted}, and {shortfall}").hint(format!(
                "list its module in `modules`, or describe it in `[package.{name}]`"
            )));
        }
        note_once(format!("{wanted} is needed and {shortfall}, so package `{name}` is used"));
        needs.add(&self.package(name)?);
        Ok(())
    }

    /// Adds a Python environment with all the wheels among `needs`, unless there is one.
    fn install_wheels(&mut self, needs: &mut Needs) {
        let holds_all = |node: &Rc<PackageNode>| {
            let holds = |wheel| node.needs.contains(wheel) || Rc::ptr_eq(node, wheel);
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
            let (system, gpu_targets) = (Some(System::None), Some(GpuTargets::None));
            Rc::new(PackageNode {
                name: PYTHON_ENVIRONMENT.into(),
                package: Package { system, gpu_targets, ..Package::default() },
                is_python_environment: true,
                needs: own,
                ..PackageNode::default()
            })
        });
        self.finished.push(Rc::clone(&node));
        needs.add(&node);
    }
}
