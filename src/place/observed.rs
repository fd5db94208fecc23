//! The CPUs and GPUs that one rank observes for itself: a line of `sortie where --raw`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, Serializer};

use crate::diagnostic::Result;
use crate::node::{CpuSet, Gpu, GpuIndex, NumaDomain, Topology};

/// One rank's report. It is self-contained, so that any lines can be judged together. It is short,
/// because srun breaks a line of more than 1024 bytes and may put other output between the parts.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Observation {
    pub format: u32,
    pub host: String,
    pub rank: u32,
    /// The number of ranks in the whole launch.
    pub ranks: u32,
    pub has: RankResources,
    pub node: NodeView,
}

/// The CPUs, GPUs and threads that one rank has.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct RankResources {
    pub local_rank: u32,
    pub cpus: CpuSet,
    pub numa: Vec<u32>,
    /// The GPUs that the rank's runtime will show it.
    pub gpus: Vec<VisibleGpu>,
    /// The closest NIC, which MPI is not bound to use.
    pub nic: Option<String>,
    /// How many OpenMP threads it is set to start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub threads: Option<u32>,
    /// Where the OpenMP runtime put each thread, if it was asked.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub thread_cpus: Vec<CpuSet>,
}

/// A GPU that a rank can see.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct VisibleGpu {
    pub index: GpuIndex,
    pub pci: Option<String>,
    /// The NUMA domains near the GPU; empty where they are unknown.
    pub numa: Vec<u32>,
    /// The visibility token, if it names a slice of the GPU or nothing else identifies the GPU.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub part: Option<String>,
}

/// As much of the node and the grant as the judge needs.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeView {
    #[serde(serialize_with = "briefly")]
    pub cpus: CpuSet,
    #[serde(serialize_with = "each_briefly")]
    pub numa: BTreeMap<u32, CpuSet>,
    /// Each core's threads after the first, keyed by how far their numbers lie above the first thread's.
    #[serde(serialize_with = "each_briefly")]
    pub siblings: BTreeMap<u32, CpuSet>,
    #[serde(serialize_with = "briefly")]
    pub granted_cpus: CpuSet,
    pub granted_gpus: Vec<GpuIndex>,
    /// Why the placement cannot be judged.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub doubt: Option<String>,
    /// What `sortie bind` could not do.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remark: Option<String>,
}

impl Observation {
    /// Reads a line, which may start with a launcher's label.
    pub fn in_line(line: &[u8]) -> Option<Self> {
        serde_json::from_slice(&line[memchr::memchr(b'{', line)?..]).ok()
    }

    /// Returns the JSON line, with its line break.
    pub fn line(&self) -> Result<String> {
        Ok(serde_json::to_string(self).map_err(std::io::Error::from)? + "\n")
    }
}

impl NodeView {
    /// Describes the node, and leaves the grant empty.
    pub fn of(topology: &Topology) -> Self {
        let mut view = Self { cpus: topology.cpus(), ..Self::default() };
        let with_cpus = topology.numa.iter().filter(|domain| !domain.cpus.is_empty());
        view.numa = with_cpus.map(|domain| (domain.id, domain.cpus.clone())).collect();
        for core in &topology.cores {
            for (thread, first) in core.iter().skip(1).zip(core.first().into_iter().cycle()) {
                view.siblings.entry(thread.0 - first.0).or_default().insert(thread);
            }
        }
        view
    }

    /// Describes a GPU that a rank has seen as a part of this node.
    pub fn gpu(&self, seen: &VisibleGpu) -> Gpu {
        let near = seen.numa.iter().filter_map(|id| self.numa.get(id)).collect();
        Gpu { index: seen.index, pci: seen.pci.clone(), near, ..Gpu::default() }
    }

    /// Rebuilds the node's cores and NUMA domains.
    pub fn topology(&self) -> Topology {
        let mut cores: BTreeMap<u32, CpuSet> = BTreeMap::new();
        for cpu in self.cpus.iter() {
            let distance = self.siblings.iter().find(|(_, threads)| threads.contains(cpu));
            let first = cpu.0.saturating_sub(distance.map_or(0, |(distance, _)| *distance));
            cores.entry(first).or_default().insert(cpu);
        }
        let numa = self.numa.iter().map(|(&id, cpus)| NumaDomain { id, cpus: cpus.clone() });
        let cores = cores.into_values().collect();
        Topology { cores, numa: numa.collect(), ..Topology::default() }
    }
}

/// Formats a list, or a mask where the list is long, as it is when sockets take turns in the numbering.
fn brief(cpus: &CpuSet) -> String {
    let list = cpus.to_string();
    if list.len() > 40 { std::cmp::min_by_key(list, cpus.to_mask(), String::len) } else { list }
}

fn briefly<S: Serializer>(cpus: &CpuSet, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_str(&brief(cpus))
}

fn each_briefly<S: Serializer>(sets: &BTreeMap<u32, CpuSet>, to: S) -> Result<S::Ok, S::Error> {
    to.collect_map(sets.iter().map(|(key, cpus)| (key, brief(cpus))))
}
