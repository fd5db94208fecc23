//! What this process has been given, as the kernel and its variables show it.

use super::RankIdentity;
use super::bind::REMARK;
use super::cpus::{self, Affinities, CpuGrant};
use super::gpus::GpuAccess;
use crate::diagnostic::Result;
use crate::host::{self, Environment, files};
use crate::node::{Gpu, Sysfs, Topology};
use crate::place::{NodeView, Observation, RankResources, VisibleGpu};
use crate::slurm::variable;

/// The facts that binding and observing start from.
pub(super) struct RankContext {
    pub launch: RankIdentity,
    pub topology: Topology,
    pub affinities: Affinities,
    pub cpus: CpuGrant,
    pub access: GpuAccess,
    /// A message if the node has fewer CPUs or GPUs than Slurm granted.
    pub shortfall: Option<String>,
}

impl RankContext {
    pub fn of(environment: &Environment) -> Result<Self> {
        let launch = RankIdentity::of(environment)?;
        let sysfs = Sysfs::of(environment);
        let topology = sysfs.topology()?;
        let affinities = Affinities::gather(&launch, environment)?;
        let cpus = cpus::grant(&topology, &launch, &affinities, environment);
        let access =
            GpuAccess::of(&topology, &sysfs, &launch, cpus.is_whole(&topology), environment);
        let shortfall = cpus::shortfall(&topology, environment)
            .or_else(|| access.shortfall(&topology, &launch, environment));
        Ok(Self { launch, topology, affinities, cpus, access, shortfall })
    }
}

/// Observes this rank's placement. `uses_gpus` is false for a program that leaves the node's GPUs alone.
pub fn observe(environment: &Environment, uses_gpus: bool) -> Result<Observation> {
    let RankContext { launch, topology, affinities, cpus, mut access, shortfall } =
        RankContext::of(environment)?;
    if !(uses_gpus && access.is_granted) {
        access = GpuAccess::default();
    }
    let visible = access.visible(environment);
    let seen = |gpu: &Gpu| VisibleGpu {
        index: gpu.index,
        pci: gpu.pci.clone(),
        numa: topology.numa_ids(&gpu.near),
        part: gpu.uuid.clone().filter(|_| !topology.gpus.contains(gpu)),
    };
    let Affinities { affinity, daemon, cpuset } = affinities;
    let granted_cpus = match cpus {
        CpuGrant::Common(cpus, _) => cpus,
        CpuGrant::Unknown(_) => daemon.or(cpuset).unwrap_or(affinity.clone()),
    };
    let node = NodeView {
        granted_cpus,
        granted_gpus: access.held(&launch, environment),
        remark: environment.get(REMARK).filter(|_| shortfall.is_none()).map(str::to_owned),
        doubt: shortfall,
        ..NodeView::of(&topology)
    };
    let has = RankResources {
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
    let RankIdentity { rank, ranks, .. } = launch;
    Ok(Observation { format: files::FORMAT, host, rank, ranks, has, node })
}
