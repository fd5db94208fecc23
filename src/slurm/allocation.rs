//! The job that a process is inside, and how to get one with a shell in it.

use super::{Client, Fields, JobState, SALLOC, SRUN, overrides_a_script, variable};
use crate::diagnostic::{OkOrLog, Result};
use crate::host::shell::quote;
use crate::host::{Environment, Output};

/// A running job, as after `salloc`.
#[derive(Debug)]
pub struct Allocation {
    pub id: String,
    pub partition: Option<String>,
    pub nodes: u32,
    /// The hardware threads on each node.
    pub cpus: u32,
    /// The GPUs on each node.
    pub gpus: u32,
    pub gpu_type: Option<String>,
}

impl Allocation {
    /// The job `id`, if it is running. Slurm is asked, because a job's variables outlive it in a
    /// terminal that was started inside it.
    pub fn of(id: &str, environment: &Environment) -> Option<Self> {
        let shown = Client::new(environment).ask("scontrol", &["-o", "-d", "show", "job", id]);
        let job = Fields::of_line(&shown.ok_or_log()?);
        if !JobState::parse(job.get("JobState")?).is_running() {
            return None;
        }
        let nodes = job.read::<u32>("NumNodes").unwrap_or(1).max(1);
        // The value is such as `gpu:a40:2`, or `gpu:2`.
        let mut resources = job.get("JOB_GRES").unwrap_or_default().split(',');
        let gpus = resources.find_map(|it| it.strip_prefix("gpu:")).unwrap_or("0");
        let (gpu_type, gpus) =
            gpus.rsplit_once(':').map_or((None, gpus), |(kind, n)| (Some(kind), n));
        // The value is such as `56(x2),8`.
        let each = environment.get(variable::JOB_CPUS_PER_NODE).unwrap_or_default().split(',');
        let cpus = each.filter_map(|entry| entry.split('(').next()?.parse().ok()).min();
        Some(Self {
            id: id.to_owned(),
            partition: job.get("Partition").map(str::to_owned),
            nodes,
            cpus: cpus.unwrap_or(job.read::<u32>("NumCPUs").unwrap_or(1) / nodes).max(1),
            gpus: gpus.parse::<u32>().unwrap_or(0) / nodes,
            gpu_type: gpu_type.map(str::to_owned),
        })
    }

    /// The words that get an allocation with `options` and start a command on its first node, and
    /// the bash that the command must run first.
    pub fn interactive(
        options: Vec<String>,
        has_terminal: bool,
        environment: &Environment,
    ) -> (Vec<String>, String) {
        // An interactive step is the kind that Slurm makes for a shell. It takes nothing from later steps.
        let step = [SRUN, "--interactive", "--preserve-env"].into_iter();
        let step = step.chain(has_terminal.then_some("--pty")).map(String::from);
        // That step sets the MPI plugin to `none`, which a later srun would follow.
        let restore = match environment.get(variable::MPI_TYPE) {
            Some(own) => format!("export SLURM_MPI_TYPE={}\n", quote(own)),
            None => "unset SLURM_MPI_TYPE\n".into(),
        };
        ([SALLOC.into()].into_iter().chain(options).chain(step).collect(), restore)
    }

    /// Asks Slurm whether it would grant an allocation with `options`.
    pub fn test(options: &[String], environment: &Environment) -> Result<Output> {
        let client = Client::new(&environment.without(overrides_a_script));
        client.command(SRUN).arg("--test-only").args(options).arg("true").output(client.timeout())
    }
}
