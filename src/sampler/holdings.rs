//! What a run holds on each of its nodes, which its use is measured against.

use crate::diagnostic::OkOrLog;
use crate::host::Environment;
use crate::record::Record;
use crate::shape::Memory;
use crate::slurm::{Allocation, HeldNode, hostlist, variable};
use crate::usage::{GpuUse, NodeUse};

fn bytes(memory: Option<Memory>) -> Option<u64> {
    memory.filter(|it| *it != Memory::ALL).map(|it| it.mebibytes() << 20)
}

/// The run's nodes as its request describes them, until Slurm has answered.
pub fn as_requested(record: &Record, this_node: &str, environment: &Environment) -> Vec<NodeUse> {
    let request = &record.request;
    let node = |host: String, ranks: u32| NodeUse {
        host,
        cores: ranks.saturating_mul(request.cores_per_rank),
        memory_limit: bytes(request.memory).filter(|_| record.scheduler.is_batch()),
        gpus: vec![GpuUse::default(); request.gpus_per_node as usize],
        ..NodeUse::default()
    };
    if record.scheduler.is_allocation() && !record.side_by_side {
        return record
            .ranks_by_node
            .iter()
            .map(|(host, ranks)| node(host.clone(), *ranks))
            .collect();
    }
    let list =
        environment.get(variable::JOB_NODELIST).filter(|_| record.scheduler.is_under_slurm());
    match list.and_then(|list| hostlist::expand(list).ok_or_log()) {
        Some(hosts) => hosts.map(|host| node(host, request.ranks_per_node)).collect(),
        None => {
            let mut only = node(this_node.to_owned(), request.ranks_per_node);
            // Without Slurm, a script's directives do not count, and it may use the whole machine.
            if record.script.is_some() {
                only.cores =
                    std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
            }
            vec![only]
        }
    }
}

/// Puts in what Slurm has granted, which may be more than was asked for.
pub fn take_grant(nodes: &mut [NodeUse], record: &Record, granted: &Allocation) {
    if record.side_by_side {
        return;
    }
    let by_name: std::collections::HashMap<&str, &HeldNode> =
        granted.nodes.iter().map(|node| (node.name.as_str(), node)).collect();
    for node in nodes {
        let Some(part) = by_name.get(node.host.as_str()) else { continue };
        let gpus = part.held.gpus as usize;
        if record.scheduler.is_allocation() {
            node.shares_gpus = gpus > record.request.gpus_per_node as usize;
            continue;
        }
        (node.cores, node.is_whole) = (part.held.cores, part.is_whole());
        node.memory_limit = bytes(part.held.memory).or(node.memory_limit);
        // A script's directives may only bound its GPUs, as `--gpus` does for each node.
        let sampled =
            node.gpus.iter().rposition(|gpu| *gpu != GpuUse::default()).map_or(0, |last| last + 1);
        if gpus > 0 || record.script.is_some() {
            node.gpus.resize(gpus.max(sampled), GpuUse::default());
        }
    }
}
