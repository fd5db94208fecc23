//! Lays what Slurm reports over a profile. Slurm's counts win, and the profile adds what Slurm does not
//! know, such as prices and the layout of the nodes.

use std::cmp::Reverse;

use super::live::LiveCluster;
use super::{NodeType, Partition, Site};
use crate::host::Sorting;
use crate::shape::Memory;

/// Whether the profile of `site` is about this cluster, and not about one that a dry run is meant for.
pub fn is_described_by(cluster: &LiveCluster, site: &Site) -> bool {
    // Names such as `debug` are everywhere, so the same GPUs must be there too.
    let is_here = |written: &Partition| {
        let same = cluster.reported.iter().filter(|live| live.partition == written.partition);
        let mut nodes = same.flat_map(|live| &live.node_types);
        nodes.any(|node| (node.gpus > 0) == written.has_gpus() && known_as(node, written).is_some())
    };
    let mut telling = site
        .partitions
        .iter()
        .filter(|it| it.has_gpus() || !site.partitions.iter().any(Partition::has_gpus));
    site.is_recognised() || site.ask_cluster || site.partitions.is_empty() || telling.any(is_here)
}

/// The profile's partitions that the cluster still has, and then the cluster's others.
pub fn partitions(cluster: &LiveCluster, site: &Site) -> Vec<Partition> {
    let today = |written: &Partition| {
        let Some(name) = &written.partition else { return Some(written.clone()) };
        let takes_jobs =
            !matches!(cluster.fields_of(name)?.get("State"), Some("DRAIN" | "INACTIVE"));
        let mut partition = match cluster.reported.iter().find(|live| live.name == *name) {
            Some(live) => merge(written, live, cluster.settings.enforces_limits()),
            None => Partition { by_request: true, ..written.clone() },
        };
        let is_set = |key| cluster.fields_of(name).and_then(|it| it.get(key)) == Some("YES");
        partition.by_request |= !takes_jobs || is_set("ReqResv") || is_set("RootOnly");
        Some(partition)
    };
    let kept = Vec::from_iter(site.partitions.iter().filter_map(today));
    let has_substitute = |live: &Partition| {
        let has_gpus = live.has_gpus();
        let serves = |partitions: &[Partition]| {
            let open = partitions.iter().filter(|it| !it.by_request);
            open.flat_map(|it| &it.node_types).any(|node| (node.gpus > 0) == has_gpus)
        };
        // Where the profile never offered such nodes, it is no loss that none is left.
        serves(&kept) || (!serves(&site.partitions) && kept.iter().any(|it| !it.by_request))
    };
    let is_new = |live: &&Partition| kept.iter().all(|known| known.partition != live.partition);
    let new = cluster.reported.iter().filter(is_new).map(|live| Partition {
        by_request: (live.by_request || has_substitute(live)) && !site.prefer.contains(&live.name),
        ..live.clone()
    });
    let mut all = Vec::from_iter(kept.iter().cloned().chain(new));
    // The first open partition decides whether a job gets GPUs, so one like the profile's stays first.
    if let Some(first) = site.partitions.iter().find(|it| !it.by_request)
        && kept.iter().all(|it| it.name != first.name || it.by_request)
    {
        let usual = &first.node_types[0];
        let unlikeness = |node: &NodeType| {
            (
                (node.gpus > 0) != (usual.gpus > 0),
                node.backend() != usual.backend(),
                node.gpu != usual.gpu,
            )
        };
        all.order_by_key(|partition| unlikeness(&partition.node_types[0]));
    }
    site.put_preferred_first(&mut all);
    all
}

/// With `has_accounting`, a limit of the profile that is tighter than the partition's may be that of a
/// QOS. It then stays, until a job runs into it and `Site::with_live_limits` is asked.
fn merge(written: &Partition, live: &Partition, has_accounting: bool) -> Partition {
    fn limit<T: Ord + Copy>(written: Option<T>, live: Option<T>, may_stay: bool) -> Option<T> {
        if may_stay { written.into_iter().chain(live).min() } else { live.or(written) }
    }
    let max_time = limit(written.max_time, live.max_time, has_accounting);
    let mut steps = written.max_time_by_nodes.clone();
    steps.retain(|step| max_time.is_none_or(|most| step.time <= most));
    let partition = Partition {
        slurm_default: written.slurm_default && live.slurm_default,
        sharing: written.sharing.max(live.sharing),
        min_nodes: live.min_nodes.or(written.min_nodes),
        max_nodes: limit(written.max_nodes, live.max_nodes, has_accounting),
        max_time,
        max_time_by_nodes: steps,
        max_cores_per_node: live.max_cores_per_node,
        max_memory_per_node: live.max_memory_per_node,
        ..written.clone()
    };
    // A constraint narrows the nodes in a way that only Slurm can tell.
    match written.constraint.is_none() && live.node_types[0].is_described() {
        true => partition.with_node_types(node_types(written, live)),
        false => partition,
    }
}

fn node_types(written: &Partition, live: &Partition) -> Vec<NodeType> {
    let mut nodes = Vec::from_iter(live.node_types.iter().map(|node| {
        let (mut node, index) = (node.clone(), known_as(node, written));
        if let Some(known) = index.map(|index| &written.node_types[index]) {
            node.gpu = known.gpu.clone().or(node.gpu);
            node.gpu_memory = known.gpu_memory;
            node.toolchain.clone_from(&known.toolchain);
            if known.cores == node.cores && known.gpus == node.gpus {
                node.take_layout_of(known);
            }
        }
        (index.unwrap_or(usize::MAX), node)
    }));
    let is_renamed = |(index, node): &(usize, NodeType)| {
        written.node_types.get(*index).is_some_and(|known| known.name == node.name)
    };
    nodes.order_by_key(|it| (it.0, Reverse(is_renamed(it).then_some(it.1.memory))));
    nodes.dedup_by(|(_, a), (_, b)| (&a.name, &a.gres) == (&b.name, &b.gres));
    nodes.into_iter().map(|(_, node)| node).collect()
}

/// The position of the node type in `written` that is most like `node`, among those with its GPUs.
fn known_as(node: &NodeType, written: &Partition) -> Option<usize> {
    let with_gpus = || written.node_types.iter().filter(|known| known.gpus > 0);
    let is_only_model = |known: &NodeType| with_gpus().all(|other| other.gpu == known.gpu);
    let has_same_gpus = |known: &NodeType| match (&node.gpu, &node.gres) {
        _ if known.gpus == 0 || node.gpus == 0 => known.gpus == node.gpus,
        (_, Some(_)) if known.gres == node.gres => true,
        (Some(_), _) => known.gpu == node.gpu,
        (None, Some(_)) => known.gres.is_none() && is_only_model(known),
        (None, None) => is_only_model(known),
    };
    let size = |node: &NodeType| node.memory.map_or(0, Memory::mebibytes);
    let distance = |(_, known): &(usize, &NodeType)| {
        (known.gpus != node.gpus, known.cores != node.cores, size(known).abs_diff(size(node)))
    };
    let alike = written.node_types.iter().enumerate();
    let alike = alike.filter(|(_, known)| known.is_described() && has_same_gpus(known));
    alike.min_by_key(distance).map(|(index, _)| index)
}
