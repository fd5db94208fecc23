//! The planner: from a node, a grant and a shape to each local rank's cores, GPUs, NIC and memory.

use std::num::NonZeroU32;

use super::cores::CorePool;
use crate::diagnostic::{Error, Result, text::count};
use crate::node::{CpuSet, GpuIndex, Topology};
use crate::shape::{Request, Shape};

/// What a job holds on one node.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Grant {
    pub cpus: CpuSet,
    /// The GPUs, in the order in which ranks take them.
    pub gpus: Vec<GpuIndex>,
}

/// What the ranks of one node want.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Demand {
    pub ranks: u32,
    /// If this is 1 and the ranks outnumber the GPUs, they share them.
    pub gpus_per_rank: u32,
    /// `None` asks for an equal share, which on a whole node is limited to the cores near each GPU.
    pub cores_per_rank: Option<u32>,
    pub threads_per_core: u32,
}

/// One local rank's part of the node.
#[derive(Debug, Clone, PartialEq)]
pub struct PlannedRank {
    pub cpus: CpuSet,
    pub gpus: Vec<GpuIndex>,
    pub nic: Option<String>,
    pub numa: Vec<u32>,
}

impl Grant {
    pub fn whole(topology: &Topology) -> Self {
        let gpus = topology.gpus.iter().map(|gpu| gpu.index).collect();
        Self { cpus: topology.usable_cpus(), gpus }
    }
}

impl Demand {
    /// The demand on the request's fullest node.
    pub fn of(request: &Request) -> Self {
        Self {
            ranks: request.ranks_per_node,
            gpus_per_rank: request.gpus_per_rank,
            cores_per_rank: Some(request.cores_per_rank),
            threads_per_core: request.threads_per_core,
        }
    }

    /// The demand of a shape on a node that no site describes. Counts that the shape leaves open are
    /// chosen to fill the grant: a rank for each GPU, or else for each core.
    pub fn filling(shape: &Shape, topology: &Topology, grant: &Grant) -> Self {
        let number = |count: Option<NonZeroU32>| count.map(NonZeroU32::get);
        let spread =
            number(shape.ranks).map(|ranks| ranks.div_ceil(number(shape.nodes).unwrap_or(1)));
        let ranks = number(shape.ranks_per_node).or(spread);
        let gpus = grant.gpus.len() as u32;
        let divided = shape.gpus_per_node.and(ranks).map_or(1, |ranks| (gpus / ranks).max(1));
        let gpus_per_rank = shape.gpus_per_rank.unwrap_or(divided.min(gpus));
        let cores_per_rank = number(shape.cores_per_rank);
        let cores = topology.cores_of(&grant.cpus).count() as u32;
        let by_gpus = gpus.checked_div(gpus_per_rank).map(|ranks| ranks.min(cores));
        Self {
            ranks: ranks.or(by_gpus).unwrap_or(cores / cores_per_rank.unwrap_or(1)).max(1),
            gpus_per_rank,
            cores_per_rank,
            threads_per_core: number(shape.threads_per_core).unwrap_or(1),
        }
    }

    /// The GPUs of one local rank among those granted, as positions in that list.
    pub fn gpu_positions(self, rank: u32, granted: usize) -> std::ops::Range<usize> {
        let (rank, ranks, each) = (rank as usize, self.ranks as usize, self.gpus_per_rank as usize);
        let first = if ranks * each <= granted { rank * each } else { rank * granted / ranks };
        first..(first + each).min(granted)
    }
}

/// Returns a placement for each local rank in order, or an error that says what would fit.
pub fn plan(topology: &Topology, grant: &Grant, demand: Demand) -> Result<Vec<PlannedRank>> {
    let pool = CorePool::new(topology, &grant.cpus);
    check_capacity(topology, grant, &pool, demand)?;
    let gpus_of = |rank| grant.gpus[demand.gpu_positions(rank, grant.gpus.len())].to_vec();
    let gpus: Vec<_> = (0..demand.ranks).map(gpus_of).collect();
    let cores = match demand.cores_per_rank {
        Some(cores) => cores as usize,
        None if topology.cores_of(&topology.usable_cpus()).count() == pool.len() => {
            pool.near_share(&gpus)
        }
        None => pool.len() / gpus.len(),
    };
    let cpus = pool.assign(&gpus, cores, demand.threads_per_core as usize);
    let placed = |(cpus, gpus): (CpuSet, Vec<GpuIndex>)| PlannedRank {
        nic: topology.nic_for(gpus.first().and_then(|gpu| topology.gpu(*gpu)), &cpus),
        numa: topology.numa_ids(&cpus),
        cpus,
        gpus,
    };
    Ok(cpus.into_iter().zip(gpus).map(placed).collect())
}

fn check_capacity(
    topology: &Topology,
    grant: &Grant,
    pool: &CorePool,
    demand: Demand,
) -> Result<()> {
    let (ranks, gpus_each) = (demand.ranks as usize, demand.gpus_per_rank as usize);
    let (cores, gpus) = (pool.len(), grant.gpus.len());
    let cores_each = demand.cores_per_rank.unwrap_or(1) as usize;
    if ranks == 0 || cores_each == 0 || demand.threads_per_core == 0 {
        return Err(Error::new("a placement needs at least one rank, core and thread"));
    }
    let threads = topology.threads_per_core();
    if demand.threads_per_core as usize > threads {
        return Err(error!("a core of this node has {}", count(threads, "thread"))
            .hint(format!("use --threads-per-core {threads}")));
    }
    let too_few = |noun: &str, each: usize, available: usize| {
        let wanted = format!("{} with {} each", count(ranks, "rank"), count(each, noun));
        let option = noun.to_lowercase();
        let flags = |(ranks, each)| format!("--ranks-per-node {ranks} --{option}s-per-rank {each}");
        let mut smaller = vec![(ranks, available / ranks), (available / each, each)];
        smaller.retain(|(ranks, each)| ranks * each > 0);
        smaller.extend(smaller.is_empty().then_some((1, available)));
        let fitting = Vec::from_iter(smaller.into_iter().map(flags)).join(", or ");
        error!("{wanted} cannot fit on a node that offers {}", count(available, noun))
            .hint(format!("what fits: {fitting}"))
    };
    if cores == 0 {
        return Err(Error::new("none of the granted CPUs is one that a job can use")
            .hint(format!("jobs can use CPUs {}", topology.usable_cpus())));
    }
    if ranks * cores_each > cores {
        return Err(too_few("core", cores_each, cores));
    }
    if (gpus_each > 1 && ranks * gpus_each > gpus) || gpus_each > gpus {
        return Err(too_few("GPU", gpus_each, gpus));
    }
    Ok(())
}
