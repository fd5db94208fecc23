//! Works out every count of a request for one node type in one partition, or says why the job cannot run
//! there.

use std::num::NonZeroU32;

use super::{NodeType, Partition};
use crate::diagnostic::text::count;
use crate::shape::{Memory, Request, Shape, TimeLimit};

/// The time limit of a job that gives none: enough for a trial, and short enough to start soon.
const DEFAULT_TIME: TimeLimit = TimeLimit::from_seconds(30 * 60);

/// Why a job cannot run on a node type.
#[derive(Debug, Clone)]
pub struct Rejection {
    pub reason: String,
    /// True if the hardware would do, but a limit of the partition forbids the job.
    pub is_limit: bool,
}

/// A request whose counts, memory and time are settled.
pub struct SizedRequest {
    /// Its options, account, GPU models and cost are still to be filled in.
    pub request: Request,
    /// Whether the job needs whole nodes, as opposed to merely being given them.
    pub fills_nodes: bool,
}

/// A shape, and the node type and partition to size it for.
pub struct Sizing<'a> {
    pub shape: &'a Shape,
    pub partition: &'a Partition,
    /// The descriptions of the partition whose limits count.
    pub limits: &'a [&'a Partition],
    pub node: &'a NodeType,
    /// All the node types that the job could land on, `node` included.
    pub candidates: &'a [&'a NodeType],
    pub uses_gpus: bool,
    /// Whole nodes must be asked for with all their GPUs.
    pub whole_by_count: bool,
}

/// Whether Slurm could put `request` on `node`.
pub fn can_run_on(partition: &Partition, node: &NodeType, request: &Request) -> bool {
    let is_wanted = |model| request.gpu_models.is_empty() || request.gpu_models.contains(model);
    shortfall(partition, node, request).is_none() && node.gpu.as_ref().is_none_or(is_wanted)
}

/// Says what `node` has too little of for `request`, if anything.
fn shortfall(partition: &Partition, node: &NodeType, request: &Request) -> Option<String> {
    if node.is_described() && request.gpus_per_node > node.gpus {
        let present = count(node.gpus, "GPU");
        return Some(format!("a node has {present}, not {}", request.gpus_per_node));
    }
    if let Some(usable) =
        partition.usable_cores(node).filter(|usable| request.cores_per_node() > *usable)
    {
        let ranks = count(request.ranks_per_node, "rank");
        let each = count(request.cores_per_rank, "core");
        return Some(format!("a node has {usable} cores for jobs, too few for {ranks} of {each}"));
    }
    if let Some(threads) = node.threads_per_core.filter(|own| request.threads_per_core > *own) {
        let asked = request.threads_per_core;
        return Some(format!("a core has {}, not {asked}", count(threads, "thread")));
    }
    let (asked, usable) = request.memory.zip(partition.usable_memory(node))?;
    (asked > usable).then(|| format!("a node has {usable} of memory for jobs, not {asked}"))
}

fn number(count: Option<NonZeroU32>) -> Option<u32> {
    count.map(NonZeroU32::get)
}

fn times(memory: Memory, factor: u32) -> Memory {
    Memory::from_mebibytes(memory.mebibytes().saturating_mul(factor.into()))
}

impl Sizing<'_> {
    pub fn size(&self) -> Result<SizedRequest, Rejection> {
        let Self { shape, partition, node, .. } = *self;
        let (nodes, ranks, ranks_per_node) = self.ranks();
        let (gpus_per_node, gpus_per_rank) = self.gpus(ranks_per_node)?;
        let wants_whole = shape.exclusive.unwrap_or(self.gives_only_nodes());
        let mut request = Request {
            partition: Some(partition.name.clone()).filter(|name| !name.is_empty()),
            nodes,
            ranks,
            ranks_per_node,
            gpus_per_node,
            gpus_per_rank,
            threads_per_core: number(shape.threads_per_core).unwrap_or(1),
            whole_nodes: wants_whole || partition.gives_whole_nodes(nodes),
            ..Request::default()
        };
        request.cores_per_rank = number(shape.cores_per_rank).unwrap_or(self.core_share(&request));
        let has_all_gpus = self.uses_gpus && gpus_per_node == node.gpus;
        let has_all_cores = Some(request.cores_per_node()) == node.usable_cores();
        if shape.exclusive.is_none() && has_all_cores && (has_all_gpus || node.gpus == 0) {
            request.whole_nodes = true;
        }
        request.gpus_per_node = gpus_per_node.max(self.gpus_demanded(&request));
        request.memory = shape.memory.or_else(|| self.memory_share(&request));
        let limits = self.limits.iter().chain([&partition]).filter_map(|it| it.time_limit(nodes));
        let limit = limits.min().unwrap_or(DEFAULT_TIME);
        request.time = Some(shape.time.unwrap_or(DEFAULT_TIME.min(limit)));

        if let Some(reason) = shortfall(partition, node, &request) {
            return Err(Rejection { reason, is_limit: false });
        }
        if let Some(reason) = self.limits.iter().find_map(|it| Self::broken_limit(it, &request)) {
            return Err(Rejection { reason, is_limit: true });
        }
        // Only the cores that the job asked for count here, and not those of its default share.
        let needed = ranks_per_node.saturating_mul(number(shape.cores_per_rank).unwrap_or(1));
        let has_all_cores = Some(needed) == node.usable_cores();
        let fills_nodes = shape.exclusive.unwrap_or(wants_whole || has_all_gpus || has_all_cores);
        Ok(SizedRequest { request, fills_nodes })
    }

    fn gives_only_nodes(&self) -> bool {
        let Shape { nodes, ranks, ranks_per_node, gpus_per_node, .. } = self.shape;
        nodes.is_some() && ranks.or(*ranks_per_node).is_none() && gpus_per_node.unwrap_or(0) == 0
    }

    /// Returns the nodes, the ranks, and the ranks on the fullest node.
    fn ranks(&self) -> (u32, u32, u32) {
        let shape = self.shape;
        let (nodes, each) = (number(shape.nodes), number(shape.ranks_per_node));
        let Some(ranks) = number(shape.ranks) else {
            let is_sized = nodes.is_some() || shape.gpus_per_node.is_some_and(|gpus| gpus > 0);
            let each = each.or(self.capacity().filter(|_| is_sized)).unwrap_or(1);
            let nodes = nodes.unwrap_or(1);
            return (nodes, nodes.saturating_mul(each), each);
        };
        // If the job asks for some of a node's GPUs and gives no number for each rank, all ranks share
        // them.
        let shares_gpus = shape.gpus_per_rank.is_none()
            && shape.gpus_per_node.is_some_and(|gpus| gpus > 0 && gpus != self.node.gpus);
        let capacity = if shares_gpus { self.capacity_by_cores() } else { self.capacity() };
        let nodes = nodes.unwrap_or(ranks.div_ceil(each.or(capacity).unwrap_or(ranks)));
        (nodes, ranks, each.unwrap_or(ranks.div_ceil(nodes)).min(ranks))
    }

    /// The ranks that fill a node, where that is known.
    fn capacity(&self) -> Option<u32> {
        let gpus = self.shape.gpus_per_node.or(self.node.is_described().then_some(self.node.gpus));
        let each = self.shape.gpus_per_rank.unwrap_or(1);
        let by_gpus = gpus.filter(|_| self.uses_gpus).map(|gpus| (gpus / each.max(1)).max(1));
        // Each requested GPU gets a rank. If the cores are too few for that, the shape is rejected
        // later.
        if self.shape.gpus_per_node.is_some() && by_gpus.is_some() {
            return by_gpus;
        }
        [by_gpus, self.capacity_by_cores()].into_iter().flatten().min()
    }

    fn capacity_by_cores(&self) -> Option<u32> {
        let each = number(self.shape.cores_per_rank).unwrap_or(1);
        Some((self.partition.usable_cores(self.node)? / each).max(1))
    }

    /// Returns the GPUs on each node and the GPUs for each rank.
    fn gpus(&self, ranks: u32) -> Result<(u32, u32), Rejection> {
        if !self.uses_gpus {
            return Ok((self.shape.gpus_per_node.unwrap_or(0), 0));
        }
        let on_node = match (self.shape.gpus_per_node, self.shape.gpus_per_rank.unwrap_or(1)) {
            (Some(gpus), _) => gpus,
            (None, 1) if self.node.is_described() => ranks.min(self.node.gpus),
            (None, each) => ranks.saturating_mul(each),
        };
        let each = self.shape.gpus_per_rank.unwrap_or((on_node / ranks).max(1));
        if each > 1 && ranks.saturating_mul(each) > on_node {
            let ranks = count(ranks, "rank");
            let reason = format!("{ranks} of {each} GPUs need more than {on_node} on each node");
            return Err(Rejection { reason, is_limit: true });
        }
        Ok((on_node, each))
    }

    /// The cores of each rank: an equal share of those that go with the job's GPUs, or of what a job
    /// without GPUs pays for anyway.
    fn core_share(&self, request: &Request) -> u32 {
        let (partition, ranks) = (self.partition, request.ranks_per_node);
        let on_node = if self.uses_gpus {
            let gpus = u64::from(request.gpus_per_node);
            // With the smallest share, the job can run on every candidate node type.
            let shares = self.candidates.iter().filter(|node| node.gpus >= request.gpus_per_node);
            let shares = shares.filter_map(|node| {
                (u64::from(partition.usable_cores(node)?) * gpus).checked_div(node.gpus.into())
            });
            let allowed = partition.max_cores_per_gpu.map(|most| u64::from(most) * gpus);
            shares.chain(allowed).min().map(|cores| cores.try_into().unwrap_or(u32::MAX))
        } else if request.whole_nodes {
            partition.usable_cores(self.node)
        } else {
            partition.min_cores.and_then(|share| ranks.checked_next_multiple_of(share))
        };
        (on_node.unwrap_or(0) / ranks).max(1)
    }

    /// GPUs that the site makes a job hold, whether or not it uses them.
    fn gpus_demanded(&self, request: &Request) -> u32 {
        let partition = self.partition;
        if request.whole_nodes && self.whole_by_count {
            return self.node.gpus;
        }
        if self.uses_gpus {
            return partition.min_gpus;
        }
        let for_cores =
            partition.max_cores_per_gpu.map(|most| request.cores_per_node().div_ceil(most.max(1)));
        let for_memory =
            self.shape.memory.zip(partition.max_memory_per_gpu).map(|(asked, most)| {
                asked.mebibytes().div_ceil(most.mebibytes().max(1)).try_into().unwrap_or(u32::MAX)
            });
        partition.min_gpus.max(for_cores.max(for_memory).unwrap_or(0).min(self.node.gpus))
    }

    fn memory_share(&self, request: &Request) -> Option<Memory> {
        let (partition, node) = (self.partition, self.node);
        let (mut gpus, mut cores) = (request.gpus_per_node, request.cores_per_node());
        if request.whole_nodes {
            if partition.whole_node_memory.is_some() {
                return partition.whole_node_memory;
            }
            (gpus, cores) = (gpus.max(node.gpus), node.usable_cores().unwrap_or(cores));
        }
        let by_gpus = partition.memory_per_gpu.filter(|_| gpus > 0).map(|each| times(each, gpus));
        let share = by_gpus.or(partition.memory_per_core.map(|each| times(each, cores)))?;
        Some(share.min(partition.usable_memory(node).unwrap_or(share)))
    }

    fn broken_limit(partition: &Partition, request: &Request) -> Option<String> {
        let (nodes, gpus) = (request.nodes, request.gpus_per_node);
        if let Some(most) = partition.max_nodes.filter(|most| nodes > *most) {
            return Some(format!("a job has at most {}, not {nodes}", count(most, "node")));
        }
        if let Some(least) = partition.min_nodes.filter(|least| nodes < *least) {
            return Some(format!("a job has at least {least} nodes, not {nodes}"));
        }
        let all_gpus = nodes.saturating_mul(gpus);
        if let Some(most) = partition.max_gpus.filter(|most| all_gpus > *most) {
            return Some(format!("a job has at most {}, not {all_gpus}", count(most, "GPU")));
        }
        if let Some((asked, most)) = request.time.zip(partition.time_limit(nodes))
            && asked > most
        {
            let size = match partition.max_time_by_nodes.is_empty() {
                true => String::new(),
                false => format!(" of {}", count(nodes, "node")),
            };
            return Some(format!("a job{size} runs for at most {most}, not {asked}"));
        }
        let held = count(gpus, "GPU");
        if let Some(most) = partition.max_cores_per_gpu
            && request.cores_per_node() > most.saturating_mul(gpus)
        {
            let cores = request.cores_per_node();
            return Some(format!(
                "a GPU brings at most {most} cores, so {held} cannot have {cores}"
            ));
        }
        let (asked, most) = request.memory.zip(partition.max_memory_per_gpu)?;
        (asked > times(most, gpus)).then(|| {
            format!("a GPU brings at most {most} of memory, so {held} cannot have {asked}")
        })
    }
}
