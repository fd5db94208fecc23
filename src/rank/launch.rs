//! Which launcher started this process, and as which rank.

use rustix::process::Pid;

use super::kernel;
use crate::diagnostic::Result;
use crate::host::Environment;
use crate::job::names::{
    OPEN_MPI_RANK, OTHER_RANKS, OWN_RANK, OWN_RANKS, PMI_ID, PMI_RANK, SRUN_RANK,
};
use crate::slurm::variable;

/// The launcher that started this process.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ParentLauncher {
    OpenMpi,
    Hydra,
    /// Intel MPI's Hydra, which has other options.
    IntelHydra,
    Srun,
    /// `sortie run` has started the ranks on this machine.
    Own,
}

/// This process's rank and the number of ranks, in the whole launch and on its node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RankIdentity {
    /// This is `None` for a process that no launcher started.
    pub launcher: Option<ParentLauncher>,
    pub rank: u32,
    pub ranks: u32,
    pub local_rank: u32,
    pub local_ranks: u32,
}

impl ParentLauncher {
    /// Slurm is tried last, because under the other launchers its variables describe their daemons. A
    /// batch script has a local id too, but no step layout.
    fn of(environment: &Environment) -> Option<Self> {
        let markers = [
            (Self::Own, OWN_RANKS),
            (Self::OpenMpi, "OMPI_COMM_WORLD_LOCAL_RANK"),
            (Self::Hydra, "MPI_LOCALRANKID"),
            (Self::Srun, variable::STEP_TASKS_PER_NODE),
        ];
        let found = markers.into_iter().find(|(_, name)| environment.get(name).is_some());
        let has_peers = environment.get(variable::GTIDS).is_some_and(|ranks| ranks != "0");
        match found.map(|(launcher, _)| launcher) {
            Some(Self::Hydra) if environment.get("I_MPI_HYDRA_UUID").is_some() => {
                Some(Self::IntelHydra)
            }
            found => found.or(has_peers.then_some(Self::Srun)),
        }
    }

    /// The option that stops the launcher from binding the ranks itself.
    pub fn no_binding_option(self) -> &'static str {
        match self {
            Self::OpenMpi => "--bind-to none",
            Self::Hydra => "-bind-to none",
            Self::IntelHydra => "-genv I_MPI_PIN off",
            Self::Srun | Self::Own => "--cpu-bind=none",
        }
    }

    /// The process that forked this node's ranks. Slurm's daemon is of no use: its CPUs are not the
    /// ranks'.
    pub fn daemon(self) -> Option<Pid> {
        match self {
            Self::OpenMpi => kernel::ancestor(&["mpirun", "mpiexec", "orte", "prte"]),
            Self::Hydra | Self::IntelHydra => kernel::ancestor(&["hydra_pmi_proxy"]),
            Self::Srun | Self::Own => None,
        }
    }
}

impl RankIdentity {
    pub fn of(environment: &Environment) -> Result<Self> {
        let Some(launcher) = ParentLauncher::of(environment) else {
            if let Some(name) = OTHER_RANKS.iter().find(|name| environment.get(name).is_some()) {
                return Err(error!("{name} is set, by a launcher that is unknown")
                    .hint("sortie works under srun, Open MPI and Hydra"));
            }
            return Ok(Self { launcher: None, rank: 0, ranks: 1, local_rank: 0, local_ranks: 1 });
        };
        let number = |name: &str| environment.get(name)?.trim().parse::<u32>().ok();
        let needed = |name: &str| {
            number(name).ok_or_else(|| error!("the launcher's {name} is not a number"))
        };
        let (local_rank, local_ranks, ranks) = match launcher {
            ParentLauncher::OpenMpi => (
                needed("OMPI_COMM_WORLD_LOCAL_RANK")?,
                needed("OMPI_COMM_WORLD_LOCAL_SIZE")?,
                number("OMPI_COMM_WORLD_SIZE"),
            ),
            ParentLauncher::Hydra | ParentLauncher::IntelHydra => {
                (needed("MPI_LOCALRANKID")?, needed("MPI_LOCALNRANKS")?, number("PMI_SIZE"))
            }
            ParentLauncher::Own => (needed(OWN_RANK)?, needed(OWN_RANKS)?, None),
            ParentLauncher::Srun => {
                let layout = environment.get(variable::STEP_TASKS_PER_NODE);
                let counts =
                    layout.and_then(|layout| tasks(layout, number(variable::NODEID).unwrap_or(0)));
                let listed =
                    environment.get(variable::GTIDS).map(|ranks| ranks.split(',').count() as u32);
                let here = counts.map(|(here, _)| here).or(listed).ok_or_else(|| {
                    error!("{} does not give this node's tasks", variable::STEP_TASKS_PER_NODE)
                })?;
                let all = counts.map(|(_, all)| all).or(number(variable::STEP_NUM_TASKS));
                (needed(variable::LOCALID)?, here, all)
            }
        };
        if local_rank >= local_ranks {
            let numbers = format!("local rank {local_rank} of {local_ranks}");
            return Err(error!("the launcher calls this {numbers}"));
        }
        let (rank, ranks) = (Self::rank_in(environment), ranks.unwrap_or(local_ranks));
        Ok(Self { launcher: Some(launcher), rank, ranks, local_rank, local_ranks })
    }

    /// Reads only the rank, which decides who prints a warning even when the other variables are invalid.
    pub fn rank_in(environment: &Environment) -> u32 {
        let names: &[&str] = match ParentLauncher::of(environment) {
            Some(ParentLauncher::OpenMpi) => &[OPEN_MPI_RANK, "OMPI_COMM_WORLD_LOCAL_RANK"],
            Some(ParentLauncher::Hydra | ParentLauncher::IntelHydra) => {
                &[PMI_RANK, PMI_ID, "MPI_LOCALRANKID"]
            }
            Some(ParentLauncher::Srun) => &[SRUN_RANK, variable::LOCALID],
            Some(ParentLauncher::Own) => &[OWN_RANK],
            None => &OTHER_RANKS,
        };
        names.iter().find_map(|name| environment.get(name)?.trim().parse().ok()).unwrap_or(0)
    }

    pub fn is_srun(&self) -> bool {
        self.launcher == Some(ParentLauncher::Srun)
    }
}

/// Counts the tasks on `node` and on all nodes, from a layout such as `5,2(x3)`.
fn tasks(layout: &str, node: u32) -> Option<(u32, u32)> {
    let (mut here, mut nodes, mut all) = (None, 0u32, 0u32);
    for run in layout.split(',') {
        let (each, repeats) = run.trim_end_matches(')').split_once("(x").unwrap_or((run, "1"));
        let (each, repeats) = (each.trim().parse::<u32>().ok()?, repeats.parse::<u32>().ok()?);
        nodes = nodes.checked_add(repeats)?;
        all = all.checked_add(each.checked_mul(repeats)?)?;
        here = here.or((node < nodes).then_some(each));
    }
    Some((here?, all))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rank::variables;

    #[test]
    fn slurm_speaks_only_when_srun_started_the_rank() {
        let numbers = |text: &str| {
            let launch = RankIdentity::of(&variables(text)).ok()?;
            Some([launch.rank, launch.ranks, launch.local_rank, launch.local_ranks])
        };
        let step =
            "SLURM_STEP_TASKS_PER_NODE=5,2(x2) SLURM_NODEID=2 SLURM_LOCALID=1 SLURM_PROCID=8";
        assert_eq!(numbers(step), Some([8, 9, 1, 2]));
        let hydra = "MPI_LOCALRANKID=3 MPI_LOCALNRANKS=4 PMI_RANK=7 PMI_SIZE=8";
        assert_eq!(numbers(&format!("{step} {hydra}")), Some([7, 8, 3, 4]));
        assert_eq!(numbers("SLURM_LOCALID=0 SLURM_PROCID=0 SLURM_NTASKS=8"), Some([0, 1, 0, 1]));
        assert_eq!(numbers(&format!("{step} SLURM_NODEID=3")), None);
        assert_eq!(numbers(&format!("{step} SLURM_LOCALID=2")), None);
    }
}
