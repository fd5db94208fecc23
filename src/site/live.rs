//! Partitions as the cluster itself reports them, laid over what the profile says.

use super::{NodeType, Partition, Sharing, Site};
use crate::diagnostic::Result;
use crate::node::GpuModel;
use crate::shape::Memory;
use crate::slurm::{Client, Fields, NodeGroup, Version};

/// A default memory below this much for each core is too little for most programs.
const SCANT_MEBIBYTES_PER_CORE: u64 = 1000;

/// Slurm's version and partitions, merged with the profile's.
#[derive(Debug, Clone)]
pub struct LiveCluster {
    pub version: Option<Version>,
    pub partitions: Vec<Partition>,
}

impl LiveCluster {
    pub fn ask(site: &Site) -> Result<Self> {
        let client = Client::new(&site.environment);
        let reported = client.partitions()?;
        let groups = client.node_groups()?;
        let settings = client.settings()?;
        let mut found: Vec<Partition> =
            reported.iter().map(|fields| partition(fields, &groups, &settings)).collect();
        found.sort_by_key(|partition| !partition.slurm_default);

        let mut partitions = Vec::new();
        for written in &site.partitions {
            let same = found.iter().find(|live| live.partition == written.partition);
            partitions.push(match same {
                Some(live) if written.constraint.is_none() => merge(written, live),
                _ => written.clone(),
            });
        }
        for mut live in found {
            if partitions.iter().all(|known| known.partition != live.partition) {
                live.by_request |= !site.partitions.is_empty();
                live.by_request &= !site.prefer.contains(&live.name);
                partitions.push(live);
            }
        }
        site.put_preferred_first(&mut partitions);
        Ok(Self { version: settings.version(), partitions })
    }
}

/// Merges two descriptions of a partition. Slurm's counts win, and the profile adds what Slurm does not
/// know, such as the price.
fn merge(written: &Partition, live: &Partition) -> Partition {
    let written_index = |node: &NodeType| {
        let is_alike =
            |known: &NodeType| known.gpu == node.gpu && (known.gpus > 0) == (node.gpus > 0);
        written.node_types.iter().position(is_alike)
    };
    let mut nodes: Vec<NodeType> =
        live.node_types.iter().filter(|node| node.is_described()).cloned().collect();
    nodes.sort_by_key(|node| written_index(node).unwrap_or(usize::MAX));
    for node in &mut nodes {
        if let Some(known) = written_index(node).map(|index| &written.node_types[index]) {
            node.gpu_memory = known.gpu_memory;
            node.toolchain.clone_from(&known.toolchain);
            if known.cores == node.cores && known.gpus == node.gpus {
                node.take_layout_of(known);
            }
        }
    }
    Partition {
        sharing: written.sharing.max(live.sharing),
        max_nodes: [written.max_nodes, live.max_nodes].into_iter().flatten().min(),
        max_time: [written.max_time, live.max_time].into_iter().flatten().min(),
        ..written.clone()
    }
    .with_node_types(nodes)
}

fn partition(fields: &Fields, groups: &[NodeGroup], settings: &Fields) -> Partition {
    let name = fields.get("PartitionName").unwrap_or_default();
    let mut own: Vec<&NodeGroup> = groups.iter().filter(|group| group.partition == name).collect();
    // Nodes without GPUs come first, so that a job which asks for no GPU gets none.
    own.sort_by_key(|group| (!group.gpus.is_empty(), std::cmp::Reverse(group.count)));
    let is = |key, value| fields.get(key) == Some(value);
    let is_open = ["AllowGroups", "AllowAccounts"]
        .into_iter()
        .all(|key| fields.get(key).is_none_or(|who| who == "ALL"))
        && is("State", "UP")
        && !is("RootOnly", "YES")
        && !is("ReqResv", "YES")
        && !own.is_empty();
    let preemptible = fields.get("PreemptMode").is_some_and(|mode| mode != "OFF");
    let is_linear = settings.get("SelectType") == Some("select/linear");
    let is_whole = is("OverSubscribe", "EXCLUSIVE") || is("Exclusive", "NODE") || is_linear;
    let memory_per_core = fair_memory(fields, &own, settings);
    let threads = own.iter().map(|group| group.threads_per_core).max().unwrap_or(1);
    let nodes_in_all = fields.read::<u32>("TotalNodes");
    Partition {
        name: name.to_owned(),
        partition: Some(name.to_owned()),
        slurm_default: is("Default", "YES"),
        by_request: (!is_open || preemptible) && !is("Default", "YES"),
        sharing: if is_whole { Sharing::WholeNodes } else { Sharing::Shared },
        preemptible,
        min_nodes: fields.read("MinNodes").filter(|nodes| *nodes > 1),
        max_nodes: [fields.read("MaxNodes"), nodes_in_all].into_iter().flatten().min(),
        max_time: fields.time("MaxTime"),
        max_cores_per_node: fields.read::<u32>("MaxCPUsPerNode").map(|cpus| cpus / threads),
        max_memory_per_node: fields.read("MaxMemPerNode").or(settings.read("MaxMemPerNode")),
        memory_per_core,
        whole_node_memory: memory_per_core.map(|_| Memory::ALL),
        ..Partition::default()
    }
    .with_node_types(own.iter().flat_map(|group| node_types(group, &own)).collect())
}

/// Returns a core's share of its node's memory, if the cluster's own default is too small.
fn fair_memory(fields: &Fields, groups: &[&NodeGroup], settings: &Fields) -> Option<Memory> {
    let per_cpu = |key| fields.read::<u64>(key).or(settings.read(key));
    if fields.get("DefMemPerNode").is_some() {
        return None;
    }
    let threads = u64::from(groups.iter().map(|group| group.threads_per_core).min()?);
    let default = per_cpu("DefMemPerCPU")?.saturating_mul(threads);
    let shares = groups.iter().map(|group| group.memory.mebibytes() / u64::from(group.cores));
    let share = shares.chain(per_cpu("MaxMemPerCPU")).min()?;
    (default < SCANT_MEBIBYTES_PER_CORE && default < share).then(|| Memory::from_mebibytes(share))
}

/// Returns a node type for each kind of GPU in the nodes of `group`.
fn node_types(group: &NodeGroup, neighbours: &[&NodeGroup]) -> Vec<NodeType> {
    let plain = NodeType {
        name: group.sample.clone(),
        sockets: Some(group.sockets).filter(|sockets| group.cores.is_multiple_of(*sockets)),
        cores: Some(group.cores),
        threads_per_core: Some(group.threads_per_core),
        reserved_cores: group.reserved_cores.clone(),
        numbered_by_slurm: true,
        // Without `RealMemory` in its settings, Slurm reports 1 MB and does not count memory.
        memory: Some(group.memory).filter(|memory| memory.mebibytes() > 1),
        ..NodeType::default()
    };
    let with_gpus = |(kind, count): &(Option<String>, u32)| {
        let by_feature = || group.features.iter().find_map(|feature| GpuModel::named(feature));
        let model = kind.as_deref().and_then(GpuModel::find).or_else(by_feature);
        let names_model = |feature: &&String| {
            Some(*feature) == kind.as_ref() || (model.is_some() && GpuModel::find(feature) == model)
        };
        let on_all_alike = |feature: &&String| {
            let mut alike = neighbours.iter().filter(|other| other.gpus == group.gpus);
            kind.is_none() || alike.all(|other| other.features.contains(feature))
        };
        NodeType {
            gpu: model.map(|model| model.name.clone()),
            gpus: *count,
            gres: kind.clone(),
            feature: group.features.iter().filter(names_model).find(on_all_alike).cloned(),
            ..plain.clone()
        }
    };
    if group.gpus.is_empty() { vec![plain] } else { group.gpus.iter().map(with_gpus).collect() }
}
