//! What the sampler needs of Slurm: a step that takes nothing from the job, and where the job's parts are.

use std::collections::{BTreeMap, HashMap};

use super::{Allocation, Client, SRUN, Version, hostlist, inherited, variable};
use crate::diagnostic::OkOrLog;
use crate::host::{Command, Environment};

/// The process that starts a step's tasks on a node.
pub const STEP_DAEMON: &str = "slurmstepd";
/// The name of the samplers' step.
pub const SAMPLER_STEP: &str = "sortie-sampler";
/// From this release on, a step with `--overlap` takes no CPU, memory or GPU from any other.
pub const FREE_OVERLAP: Version = Version { year: 22, month: 5, patch: 0 };

/// A step with one task on each of some nodes of a run.
pub struct SamplerStep {
    hosts: String,
    count: usize,
    /// The GPUs that the job has on each of them, if it is known to have any.
    gpus: Option<u32>,
}

impl SamplerStep {
    pub fn is_possible(environment: &Environment) -> bool {
        let answer =
            Client::new(environment).ask(SRUN, &["--version"]).ok_or_log().unwrap_or_default();
        let version = answer.split_whitespace().find_map(|word| word.parse::<Version>().ok());
        version.is_some_and(|version| version >= FREE_OVERLAP)
    }

    /// The steps that reach `hosts`. A step can only ask for as many GPUs on each of its nodes, so there
    /// is one for each number of them.
    pub fn reaching(hosts: &[&str], granted: Option<&Allocation>) -> Vec<Self> {
        let held = granted.iter().flat_map(|it| &it.nodes);
        let held: HashMap<&str, u32> =
            held.map(|node| (node.name.as_str(), node.held.gpus)).collect();
        let mut groups: BTreeMap<Option<u32>, Vec<&str>> = BTreeMap::new();
        for host in hosts {
            groups.entry(held.get(host).copied().filter(|gpus| *gpus > 0)).or_default().push(host);
        }
        let step = |(gpus, hosts): (_, Vec<&str>)| Self {
            hosts: hostlist::fold(&hosts),
            count: hosts.len(),
            gpus,
        };
        groups.into_iter().map(step).collect()
    }

    /// The ways to start it, the best first. Each lacks only the program, of which only a node's first task
    /// is to go on.
    ///
    /// On Slingshot, each step takes some of a network card's few resources unless it does without a VNI.
    /// A centre may refuse that option.
    pub fn commands(&self, environment: &Environment) -> Vec<Command> {
        let per_task = environment
            .get(variable::GPUS_PER_TASK)
            .and_then(|it| it.rsplit(':').next()?.parse().ok());
        let choices = [
            self.gpus.map(|each| (1, Some(format!("--gpus-per-node={each}")))),
            // Under `--gpus-per-task`, a node that has more than others gives them only to as many tasks.
            self.gpus
                .zip(per_task)
                .and_then(|(all, each)| all.checked_div(each))
                .map(|tasks| (tasks.max(1), None)),
            Some((1, None)),
            Some((1, Some("--gres=none".into()))),
        ];
        let (count, environment) = (self.count, inherited::for_sampler(environment));
        let command = |tasks: u32, gpus: Option<String>, network: Option<&str>| {
            Command::new(SRUN, &environment)
                .args([format!("--nodes={count}"), format!("--nodelist={}", self.hosts)])
                .args([
                    format!("--ntasks={}", count * tasks as usize),
                    format!("--ntasks-per-node={tasks}"),
                ])
                .args(["--cpus-per-task=1", "--overlap", "--cpu-bind=none", "--mpi=none"])
                // The samplers of the other nodes go on when one ends.
                .args([
                    "--kill-on-bad-exit=0",
                    "--no-kill",
                    "--wait=0",
                    "--export=ALL",
                    "--chdir=/",
                ])
                .arg(format!("--job-name={SAMPLER_STEP}"))
                .args(gpus)
                .args(network)
        };
        let both = |(tasks, gpus): (u32, Option<String>)| {
            [Some("--network=no_vni"), None].map(|network| command(tasks, gpus.clone(), network))
        };
        choices.into_iter().flatten().flat_map(both).collect()
    }
}

/// The job and the step in a daemon's title, such as `slurmstepd: [7.batch]`.
pub fn step_of_daemon(title: &str) -> Option<(&str, &str)> {
    title.split_once(": [")?.1.split([']', ' ']).next()?.split_once('.')
}

pub fn is_heterogeneous(environment: &Environment) -> bool {
    environment.get("SLURM_HET_SIZE").is_some()
}

/// The number of the GPUs of this step or batch script on its node, and Slurm's indices of them.
pub fn granted_gpus(environment: &Environment) -> Option<(usize, Vec<usize>)> {
    let list = environment.get(variable::STEP_GPUS).or(environment.get(variable::JOB_GPUS));
    let indices = Vec::from_iter(list.unwrap_or_default().split(',').flat_map(str::parse));
    let count = environment.get(variable::GPUS_ON_NODE).and_then(|count| count.parse().ok());
    Some((count.unwrap_or(indices.len()), indices)).filter(|(count, _)| *count > 0)
}

/// The part of a process's cgroup `path` that is the cgroup of `job`, which holds one for each step.
/// Slurm names it after the job's id or, in later releases, after an id that it never reuses.
pub fn job_cgroup<'a>(path: &'a str, job: &str) -> Option<&'a str> {
    let (of_job, _) = path.rsplit_once("/step_")?;
    let name = of_job.rsplit('/').next()?;
    name.strip_prefix("job_").map_or(name.starts_with('s'), |id| id == job).then_some(of_job)
}
