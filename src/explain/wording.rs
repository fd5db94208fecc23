//! Fills the catalogue's texts in, from the log and from the site.

use indexmap::IndexSet;

use crate::diagnostic::text::quoted_list;
use crate::site::{NodeType, Partition, Site, Toolchain};
use crate::slurm::SRUN;

/// Longer lists end with "and more".
const MOST_ITEMS: usize = 12;

/// Replaces each `{name}` but not a shell's `${NAME}`. Returns `None` when `value` lacks a name.
pub fn fill(template: &str, value: impl Fn(&str) -> Option<String>) -> Option<String> {
    let mut filled = String::new();
    let mut rest = template;
    while let Some((before, after)) = rest.split_once('{') {
        let (name, after) = after.split_once('}')?;
        filled += before;
        filled += &if before.ends_with('$') { format!("{{{name}}}") } else { value(name)? };
        rest = after;
    }
    Some(filled + rest)
}

/// Returns the value of a `{name}` in `site_fix`, or `None` where the site does not say.
pub fn site_fact(site: &Site, name: &str) -> Option<String> {
    let partitions = || site.partitions().iter();
    let nodes = || partitions().flat_map(|partition| &partition.node_types);
    match name {
        "site" => Some(site.name.clone()),
        "partitions" => list(partitions().map(|partition| partition.name.clone())),
        "time_limits" => list(partitions().filter_map(time_limit)),
        "gpus" => list(nodes().filter_map(gpu)),
        "nodes" => list(nodes().filter_map(node)),
        "modules" => list(main_toolchain(site)?.modules.into_iter()),
        "compilers" => {
            let toolchain = main_toolchain(site)?;
            let compilers: Vec<_> =
                [toolchain.cc, toolchain.cxx, toolchain.fc].into_iter().flatten().collect();
            (!compilers.is_empty()).then(|| quoted_list(compilers))
        }
        "launcher" => {
            let toolchain = main_toolchain(site)?;
            let launcher = toolchain.launcher?.join(" ");
            Some(match toolchain.mpi.and_then(|mpi| mpi.pmi) {
                Some(pmi) if launcher == SRUN => format!("`{SRUN} --mpi={pmi}`"),
                _ => format!("`{launcher}`"),
            })
        }
        "gpu_mpi" => {
            let mpi = main_toolchain(site)?.mpi?;
            let variables = mpi.env.iter().map(|(name, value)| format!("{name}={value}"));
            list(mpi.gpu_library.iter().map(|library| format!("{library} linked")).chain(variables))
        }
        _ => None,
    }
}

/// The toolchain that a job on the site's main GPUs gets.
fn main_toolchain(site: &Site) -> Option<Toolchain> {
    let mut nodes = site.partitions().iter().flat_map(|partition| &partition.node_types);
    let default =
        nodes.find_map(NodeType::backend).and_then(|gpus| site.default_toolchain.get(&gpus));
    let name = default.or(site.default_toolchain.values().next())?;
    site.toolchains().ok()?.into_iter().find(|toolchain| toolchain.name == *name)
}

fn time_limit(partition: &Partition) -> Option<String> {
    Some(format!("{} {}", partition.name, partition.max_time?))
}

fn gpu(node: &NodeType) -> Option<String> {
    let model = node.gpu_model()?;
    Some(format!("{} ({}, Kokkos_ARCH_{})", model.name, model.arch, model.kokkos))
}

fn node(node: &NodeType) -> Option<String> {
    let gpus = if node.gpus > 0 { format!(", {} GPUs", node.gpus) } else { String::new() };
    let memory = node.memory.map(|memory| format!(", {memory}")).unwrap_or_default();
    Some(format!("{} ({} usable cores{gpus}{memory})", node.name, node.usable_cores()?))
}

fn list(items: impl Iterator<Item = String>) -> Option<String> {
    let mut items: Vec<String> = items.collect::<IndexSet<_>>().into_iter().collect();
    if items.len() > MOST_ITEMS {
        items.splice(MOST_ITEMS.., ["and more".into()]);
    }
    (!items.is_empty()).then(|| items.join(", "))
}
