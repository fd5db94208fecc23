//! What this process has been given, as the kernel and its variables show it.

use super::RankIdentity;
use super::bind::REMARK;
use super::cpus::{self, CpuGrant, Evidence};
use super::gpus::Reach;
use crate::diagnostic::Result;
use crate::host::{self, Environment, files};
use crate::node::{Gpu, Sysfs, Topology};
use crate::place::{Holding, NodeView, Observation, SeenGpu};
use crate::slurm::variable;

/// The facts that binding and observing start from.
pub(super) struct RankContext {
    pub launch: RankIdentity,
    pub topology: Topology,
    pub evidence: Evidence,
    pub cpus: CpuGrant,
    pub reach: Reach,
    /// How the node has less than Slurm granted.
    pub shortfall: Option<String>,
}

impl RankContext {
    pub fn of(environment: &Environment) -> Result<Self> {
        let launch = RankIdentity::of(environment)?;
        let sysfs = Sysfs::of(environment);
        let topology = sysfs.topology()?;
        let evidence = Evidence::gather(&launch, environment)?;
        let cpus = cpus::grant(&topology, &launch, &evidence, environment);
        let reach = Reach::of(&topology, &sysfs, &launch, cpus.is_whole(&topology), environment);
        let shortfall = cpus::shortfall(&topology, environment)
            .or_else(|| reach.shortfall(&topology, &launch, environment));
        Ok(Self { launch, topology, evidence, cpus, reach, shortfall })
    }
}

/// `uses_gpus` is false for a program that leaves its node's GPUs alone.
pub fn observe(environment: &Environment, uses_gpus: bool) -> Result<Observation> {
    let RankContext { launch, topology, evidence, cpus, mut reach, shortfall } =
        RankContext::of(environment)?;
    if !(uses_gpus && reach.is_granted) {
        reach = Reach::default();
    }
    let visible = reach.visible(environment);
    let seen = |gpu: &Gpu| SeenGpu {
        index: gpu.index,
        pci: gpu.pci.clone(),
        numa: topology.numa_ids(&gpu.near),
        part: gpu.uuid.clone().filter(|_| !topology.gpus.contains(gpu)),
    };
    let Evidence { affinity, daemon, cpuset } = evidence;
    let granted_cpus = match cpus {
        CpuGrant::Common(cpus, _) => cpus,
        CpuGrant::Untold(_) => daemon.or(cpuset).unwrap_or(affinity.clone()),
    };
    let node = NodeView {
        granted_cpus,
        granted_gpus: reach.held(&launch, environment),
        remark: environment.get(REMARK).filter(|_| shortfall.is_none()).map(str::to_owned),
        doubt: shortfall,
        ..NodeView::of(&topology)
    };
    let has = Holding {
        local_rank: launch.local_rank,
        numa: topology.numa_ids(&affinity),
        gpus: visible.iter().map(seen).collect(),
        nic: topology.nic_for(visible.first().filter(|_| visible.len() == 1), &affinity),
        threads: super::openmp::threads(environment),
        thread_cpus: Vec::new(),
        cpus: affinity,
    };
    // The other launchers hand the first node's variables to all.
    let slurm_name = environment.get(variable::NODE_NAME).filter(|_| launch.is_srun());
    let host = slurm_name.map_or_else(host::hostname, str::to_owned);
    Ok(Observation {
        format: files::FORMAT,
        host,
        rank: launch.rank,
        ranks: launch.ranks,
        has,
        node,
    })
}
