//! Which CPUs the ranks of this node hold between them.
//!
//! The cpuset does not tell, nor does asking the kernel for all CPUs: without Slurm's cgroup plugin both
//! include other jobs' cores.

use super::kernel;
use super::launch::{ParentLauncher, RankIdentity};
use crate::diagnostic::{Error, OkOrLog, Result};
use crate::host::Environment;
use crate::node::{CpuSet, Topology};
use crate::slurm::variable;

/// The sets of CPUs that the kernel reports for this rank.
#[derive(Debug, Clone, Default)]
pub struct Affinities {
    pub affinity: CpuSet,
    /// The affinity of the daemon of Open MPI or Hydra.
    pub daemon: Option<CpuSet>,
    /// The cpuset, if this process is in the cgroup of its Slurm step.
    pub cpuset: Option<CpuSet>,
}

impl Affinities {
    pub fn gather(launch: &RankIdentity, environment: &Environment) -> Result<Self> {
        let daemon = launch.launcher.and_then(ParentLauncher::daemon);
        let step = environment.get(variable::STEP_ID).filter(|_| launch.is_srun());
        Ok(Self {
            affinity: kernel::affinity(None)?,
            daemon: daemon.and_then(|daemon| kernel::affinity(Some(daemon)).ok_or_log()),
            cpuset: step.and_then(kernel::step_cpuset),
        })
    }
}

/// The CPUs that the ranks of this node may divide, if they are known.
#[derive(Debug, Clone)]
pub enum CpuGrant {
    /// Every local rank finds this same set. The warning is there if Slurm granted more.
    Common(CpuSet, Option<Error>),
    /// The rank must keep its affinity, for this reason.
    Unknown(Error),
}

impl CpuGrant {
    pub fn is_whole(&self, topology: &Topology) -> bool {
        matches!(self, Self::Common(cpus, _) if topology.cores_of(cpus).count() == topology.cores.len())
    }
}

/// Returns a message if Slurm granted more CPUs than the node has, as a simulated cluster does.
pub fn shortfall(topology: &Topology, environment: &Environment) -> Option<String> {
    let (granted, present) = (slurm_count(environment)?, topology.cpus().len());
    (granted > present)
        .then(|| format!("Slurm granted {granted} CPUs on a node that has {present}"))
}

fn slurm_count(environment: &Environment) -> Option<usize> {
    environment.get(variable::CPUS_ON_NODE)?.parse().ok()
}

pub fn grant(
    topology: &Topology,
    launch: &RankIdentity,
    affinities: &Affinities,
    environment: &Environment,
) -> CpuGrant {
    let Affinities { affinity, daemon, cpuset } = affinities;
    let unbind = || match launch.launcher {
        Some(launcher) => format!("launch with `{}`", launcher.no_binding_option()),
        None => "start the program with srun".into(),
    };
    let bound = || CpuGrant::Unknown(Error::new("the launcher has bound the ranks").hint(unbind()));
    let says_bound = launch.launcher == Some(ParentLauncher::OpenMpi)
        && environment.get("OMPI_MCA_orte_bound_at_launch").is_some();
    if daemon.as_ref().map_or(says_bound, |daemon| daemon != affinity) {
        return bound();
    }
    let masks = slurm_masks(launch, environment);
    let common = masks.clone().filter(|masks| affinity.is_subset(masks));
    let cpus = common.as_ref().unwrap_or(affinity);
    let Some(granted) = slurm_count(environment) else {
        return CpuGrant::Common(cpus.clone(), None);
    };
    // Slurm counts cores or threads, as the site and the job choose.
    let span = |cpus: &CpuSet| {
        let cores: Vec<&CpuSet> = topology.cores_of(cpus).collect();
        cores.len()..=cores.iter().map(|core| core.len()).sum()
    };
    if span(cpus).contains(&granted) {
        return CpuGrant::Common(cpus.clone(), None);
    }
    if let Some(cpuset) = cpuset.as_ref().filter(|set| span(set).contains(&granted)) {
        return CpuGrant::Common(cpuset.clone(), None);
    }
    if *span(cpus).start() > granted {
        let all = cpus.len();
        let reason = format!(
            "Slurm granted {granted} of the {all} CPUs within reach, and does not say which"
        );
        return CpuGrant::Unknown(Error::new(reason).hint("ask for whole nodes"));
    }
    if common.is_none() && launch.local_ranks > 1 {
        return bound();
    }
    let remark = format!("only {} of the {granted} CPUs that Slurm granted are known", cpus.len());
    CpuGrant::Common(cpus.clone(), Some(Error::new(remark).hint(unbind())))
}

/// The union of the masks that srun gave the ranks of this node.
fn slurm_masks(launch: &RankIdentity, environment: &Environment) -> Option<CpuSet> {
    let list = environment.get(variable::CPU_BIND_LIST).filter(|_| launch.is_srun())?;
    let kind = environment.get(variable::CPU_BIND_TYPE).unwrap_or("mask_cpu");
    let read = |item: &str| match item.strip_prefix("0x") {
        _ if kind.starts_with("mask_cpu") => CpuSet::from_mask(item).ok(),
        _ if !kind.starts_with("map_cpu") => None,
        Some(digits) => u32::from_str_radix(digits, 16).ok()?.to_string().parse().ok(),
        None => item.parse().ok(),
    };
    let mut sets = Vec::new();
    for item in list.split(',') {
        let (item, repeats) = item.split_once('*').unwrap_or((item, "1"));
        sets.push((read(item)?, repeats.parse::<usize>().ok()?));
    }
    // Entries beyond the node's tasks were never applied, nor checked against the allocation.
    let applied = sets.iter().flat_map(|(set, repeats)| std::iter::repeat_n(set, *repeats));
    Some(applied.take(launch.local_ranks.min(CpuSet::LIMIT) as usize).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rank::variables;

    /// The grant of the first of two ranks, on 32 cores with 2 threads each.
    fn granted(
        environment: &str,
        affinity: &str,
        daemon: Option<&str>,
        cpuset: Option<&str>,
    ) -> String {
        let set = |list: &str| list.parse::<CpuSet>().unwrap();
        let cores = (0..32).map(|core| set(&format!("{core},{}", core + 32))).collect();
        let step = "SLURM_STEP_TASKS_PER_NODE=2 SLURM_LOCALID=0 SLURM_CPUS_ON_NODE=8";
        let environment = variables(&format!("{step} {environment}"));
        let affinities = Affinities {
            affinity: set(affinity),
            daemon: daemon.map(set),
            cpuset: cpuset.map(set),
        };
        let topology = Topology { cores, ..Topology::default() };
        match grant(&topology, &RankIdentity::of(&environment).unwrap(), &affinities, &environment)
        {
            CpuGrant::Common(cpus, remark) => {
                format!("{cpus}{}", if remark.is_some() { "?" } else { "" })
            }
            CpuGrant::Unknown(reason) => reason.to_string(),
        }
    }

    #[test]
    fn the_grant_is_never_guessed() {
        assert_eq!(granted("", "4-7,36-39", None, None), "4-7,36-39");
        assert_eq!(granted("SLURM_CPU_BIND_LIST=0xF0,0xF00", "4-7", None, None), "4-11");
        assert_eq!(granted("SLURM_CPU_BIND_LIST=0x10,0x100,0x1", "4", None, None), "4,8?");
        assert_eq!(granted("SLURM_CPU_BIND_LIST=0x10,0x100", "4", None, Some("4-11")), "4-11");
        assert_eq!(granted("SLURM_CPU_BIND_LIST=0x10,0x100", "4", None, Some("0-63")), "4,8?");
        assert_eq!(
            granted("SLURM_CPU_BIND_TYPE=map_cpu: SLURM_CPU_BIND_LIST=10,0x10", "10", None, None),
            "10,16?"
        );
        assert!(
            granted("SLURM_CPU_BIND_LIST=0xF0,0xF00", "0-1", None, None)
                .contains("--cpu-bind=none")
        );
        assert!(granted("", "0-63", None, None).contains("does not say which"));
        let open_mpi =
            "OMPI_COMM_WORLD_LOCAL_RANK=0 OMPI_COMM_WORLD_LOCAL_SIZE=2 SLURM_CPU_BIND_LIST=0xFFFF";
        assert_eq!(granted(open_mpi, "4-11", Some("4-11"), None), "4-11");
        assert!(granted(open_mpi, "0-7", Some("4-11"), None).contains("--bind-to none"));
    }
}
