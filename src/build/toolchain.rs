//! A toolchain whose `needs`, such as its compiler, are built first and with another toolchain.

use std::rc::Rc;

use super::graph::{Needs, Resolver};
use super::{BuildTarget, Installed, PackageNode};
use crate::diagnostic::Result;
use crate::host::Words;
use crate::site::Toolchain;

/// No real chain of compilers that build each other is this long.
const DEEPEST: usize = 8;

/// What a toolchain adds to all that is built or run with it.
#[derive(Default)]
pub struct ToolchainPackages {
    packages: Vec<Installed>,
    /// The MPI and the toolchain's own libraries, where its `needs` name them.
    others: Needs,
}

impl ToolchainPackages {
    pub fn add(&mut self, package: Installed) {
        // The package finds its libraries by its run paths, and its modules may clash with its users'.
        let mut node = PackageNode::clone(&package.node);
        node.package.modules = Words::default();
        self.packages.retain(|tool| tool.node.name != node.name);
        self.packages.push(Installed { node: Rc::new(node), ..package });
    }

    /// Returns `needs` and their `packages`, with those of the toolchain before them.
    pub fn before(&self, needs: &Needs, packages: Vec<Installed>) -> (Needs, Vec<Installed>) {
        let mut needs = needs.clone();
        needs.mpi |= self.others.mpi;
        needs.provided.extend(self.others.provided.iter().cloned());
        let is_shadowed =
            |tool: &Installed| packages.iter().any(|own| own.node.name == tool.node.name);
        let tools: Vec<Installed> =
            self.packages.iter().filter(|tool| !is_shadowed(tool)).cloned().collect();
        (needs, tools.into_iter().chain(packages).collect())
    }
}

impl Resolver<'_, '_> {
    /// The packages of `needs`, after those of their toolchains. `depth` is as for `stages`.
    pub fn chain(
        &mut self,
        target: &BuildTarget,
        needs: &Needs,
        depth: usize,
    ) -> Result<Vec<Rc<PackageNode>>> {
        let (mut nodes, mut targets) = (Vec::new(), vec![target.clone()]);
        for node in &needs.packages {
            targets.extend(self.own_target(node, target)?);
        }
        for target in &targets {
            for (earlier, needs) in self.stages(target, depth)?.0 {
                nodes.extend(self.chain(&earlier, &needs, depth + 1)?);
            }
        }
        Ok([nodes, needs.packages.clone()].concat())
    }

    /// The target of a package that names another toolchain than that of `target`.
    pub fn own_target(
        &self,
        node: &PackageNode,
        target: &BuildTarget,
    ) -> Result<Option<BuildTarget>> {
        let toolchain = self.toolchain_of(&node.document, node.is_project, target)?;
        let is_own = toolchain != target.toolchain && !target.toolchain.needs.contains(&node.name);
        Ok(is_own.then(|| BuildTarget { toolchain, ..target.clone() }))
    }

    /// Each package that the toolchain needs, with the target that builds it, and then the
    /// toolchain's other needs. `depth` counts the toolchains that wait for this one.
    pub(super) fn stages(
        &mut self,
        target: &BuildTarget,
        depth: usize,
    ) -> Result<(Vec<(BuildTarget, Needs)>, ToolchainPackages)> {
        let (mut stages, mut others) = (Vec::new(), Needs::default());
        for name in &target.toolchain.needs {
            let names = std::slice::from_ref(name);
            let toolchains = target.view.toolchains()?;
            let written = toolchains.table(&target.toolchain.name)?;
            let needs = self.needs(target, names, &written, false)?;
            let Some(node) =
                needs.packages.iter().find(|node| node.name.eq_ignore_ascii_case(name))
            else {
                others.mpi |= needs.mpi;
                others.provided.extend(needs.provided);
                continue;
            };
            let place = node.document.locate(&["toolchain"]);
            if depth > DEEPEST {
                return Err(error!(
                    "toolchain `{}` needs {name}, which needs that toolchain: a cycle",
                    target.toolchain.name
                )
                .at(place)
                .hint("build the package with a `toolchain` that is there already"));
            }
            let own = node.package.toolchain.as_deref();
            let toolchain = self.context.site.toolchain(own, &target.request, &toolchains);
            let toolchain = toolchain.map_err(|error| error.at(place))?;
            let toolchain = if own.is_some() { toolchain } else { without_needs(toolchain) };
            let earlier = BuildTarget { toolchain, ..target.clone() };
            let needs = self.needs_with_sources(&earlier, names, &written, false)?;
            stages.push((earlier, needs));
        }
        Ok((stages, ToolchainPackages { packages: Vec::new(), others }))
    }
}

/// Drops all that `toolchain` builds, since the default toolchain may be the one that is being built.
fn without_needs(mut toolchain: Toolchain) -> Toolchain {
    let is_built = |text: &String| text.contains("{package.");
    toolchain.needs.clear();
    toolchain.env.retain(|_, value| !is_built(value));
    for compiler in [&mut toolchain.cc, &mut toolchain.cxx, &mut toolchain.fc] {
        compiler.take_if(|name| is_built(name));
    }
    toolchain
}
