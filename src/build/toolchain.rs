//! A toolchain whose `needs`, such as its compiler, are built first and with another toolchain.

use std::rc::Rc;

use super::graph::{Needs, Node};
use super::{BuildTarget, Builder, Installed};
use crate::diagnostic::{Error, Result};
use crate::host::Words;
use crate::site::Toolchain;

/// Above any real chain of compilers that build each other.
const DEEPEST: usize = 8;

/// What a toolchain adds to all that is built or run with it.
#[derive(Default, Clone)]
pub(super) struct Tools {
    packages: Vec<Installed>,
    /// The MPI and the toolchain's own libraries, where its `needs` name them.
    others: Needs,
}

impl Tools {
    /// `needs` and their `packages`, with the tools before them.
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

impl Builder<'_> {
    /// Builds what the toolchain of `target` needs. `depth` counts the toolchains that wait for it.
    pub(super) fn tools_of(&mut self, target: &BuildTarget, depth: usize) -> Result<Tools> {
        let (stages, others) = self.stages(target, depth)?;
        let mut tools = Tools { packages: Vec::new(), others };
        for (earlier, needs) in stages {
            let (_, built) = self.build_all(&earlier, &needs, target, depth + 1)?;
            for package in built {
                // It finds its own libraries by its run paths, and its modules may clash with its users'.
                let mut node = Node::clone(&package.node);
                node.package.modules = Words::default();
                tools.packages.retain(|tool| tool.node.name != node.name);
                tools.packages.push(Installed { node: Rc::new(node), ..package });
            }
        }
        Ok(tools)
    }

    /// Each package that the toolchain needs, with the target that builds it; and its other needs.
    pub(super) fn stages(
        &mut self,
        target: &BuildTarget,
        depth: usize,
    ) -> Result<(Vec<(BuildTarget, Needs)>, Needs)> {
        let (mut stages, mut others) = (Vec::new(), Needs::default());
        for name in &target.toolchain.needs {
            let names = std::slice::from_ref(name);
            let written = target.view.toolchains()?.table(&target.toolchain.name)?;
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
                return Err(Error::new(format!(
                    "toolchain `{}` needs {name}, which needs that toolchain: a cycle",
                    target.toolchain.name
                ))
                .at(place)
                .hint("build the package with a `toolchain` that is there already"));
            }
            let own = node.package.toolchain.as_deref();
            let toolchain = self.site.toolchain(own, &target.request, &target.view.toolchains()?);
            let toolchain = toolchain.map_err(|error| error.at(place))?;
            let toolchain = if own.is_some() { toolchain } else { without_needs(toolchain) };
            let earlier = BuildTarget { toolchain, ..target.clone() };
            let needs = self.needs_with_sources(&earlier, names, &written, false)?;
            stages.push((earlier, needs));
        }
        Ok((stages, others))
    }
}

/// The default toolchain may be the very one that is being built.
fn without_needs(mut toolchain: Toolchain) -> Toolchain {
    let is_built = |text: &String| text.contains("{package.");
    toolchain.needs.clear();
    toolchain.env.retain(|_, value| !is_built(value));
    for compiler in [&mut toolchain.cc, &mut toolchain.cxx, &mut toolchain.fc] {
        compiler.take_if(|name| is_built(name));
    }
    toolchain
}
