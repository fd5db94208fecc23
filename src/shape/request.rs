//! What is asked of the scheduler, and what that may cost.

use serde::{Deserialize, Serialize};

use super::{Memory, TimeLimit};

/// A job's shape after the site has decided everything that the user left open.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    /// The site's name for the partition, which need not be Slurm's.
    pub partition: Option<String>,
    pub account: Option<String>,
    pub nodes: u32,
    pub ranks: u32,
    /// The ranks on the fullest node.
    pub ranks_per_node: u32,
    /// The processes that a launcher such as torchrun starts in each rank. It is 0 without one.
    #[serde(skip_serializing_if = "is_zero")]
    pub workers: u32,
    pub gpus_per_node: u32,
    /// The further GPUs that a job with whole nodes holds on each node, and does not use.
    #[serde(skip)]
    pub spare_gpus_per_node: u32,
    /// This is also 1 where ranks share a GPU.
    pub gpus_per_rank: u32,
    /// The models that the job may land on, by their names in the table of GPUs.
    pub gpu_models: Vec<String>,
    pub cores_per_rank: u32,
    pub threads_per_core: u32,
    pub whole_nodes: bool,
    pub time: Option<TimeLimit>,
    /// The memory on each node.
    pub memory: Option<Memory>,
    /// The options for `sbatch` and `salloc`, each one unquoted word such as `--nodes=2`.
    pub options: Vec<String>,
    /// The options for `srun` inside the allocation, in the same form, without binding and `--mpi`.
    pub step_options: Vec<String>,
    /// The most that the job can cost. `None` where the site's billing is unknown.
    pub cost: Option<Cost>,
    /// Whether an option of `--sbatch` changes what the job holds, so that it may exceed the fields
    /// above.
    #[serde(skip)]
    pub is_overruled: bool,
    /// Whether Slurm may start the job again after a preemption, and charge for both starts.
    #[serde(skip)]
    pub is_preemptible: bool,
}

/// An amount of a site's billing unit.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Cost {
    pub amount: f64,
    /// The site's own unit, such as "GPU-hours".
    pub unit: String,
}

fn is_zero(number: &u32) -> bool {
    *number == 0
}

impl Request {
    /// The processes that run the program: the ranks, or those that their launchers start.
    pub fn processes(&self) -> u32 {
        self.ranks.saturating_mul(self.workers.max(1))
    }

    pub fn cpus_per_process(&self) -> u32 {
        (self.cores_per_rank / self.workers.max(1)).max(1).saturating_mul(self.threads_per_core)
    }

    /// The value of sbatch's long option `name`.
    pub fn option(&self, name: &str) -> Option<&str> {
        let prefix = format!("--{name}=");
        self.options.iter().find_map(|option| option.strip_prefix(&prefix))
    }

    /// Hardware threads for each rank, which Slurm calls CPUs.
    pub fn cpus_per_rank(&self) -> u32 {
        self.cores_per_rank.saturating_mul(self.threads_per_core)
    }

    /// The cores on the fullest node.
    pub fn cores_per_node(&self) -> u32 {
        self.ranks_per_node.saturating_mul(self.cores_per_rank)
    }

    /// Returns `cost` or, where the site's billing is unknown, the most hours that the job can hold.
    pub fn most_cost(&self) -> Option<Cost> {
        if self.is_overruled {
            return None;
        }
        self.cost.clone().or_else(|| {
            let node_hours = f64::from(self.nodes) * self.time?.minutes() as f64 / 60.0;
            let (each, unit) = match self.gpus_per_node + self.spare_gpus_per_node {
                0 if self.whole_nodes => (1, "node-hours"),
                0 => (self.cores_per_node(), "core-hours"),
                gpus => (gpus, "GPU-hours"),
            };
            Some(Cost { amount: node_hours * f64::from(each), unit: unit.to_owned() })
        })
    }
}

impl std::fmt::Display for Cost {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        // The amount is rounded up, because it is shown as an upper bound.
        write!(f, "{} {}", (self.amount * 100.0 - 1e-9).ceil().abs() / 100.0, self.unit)
    }
}
