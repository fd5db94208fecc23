//! The steps of runs that share a job side by side.
//!
//! Slurm would choose a step's cores with no regard to its GPUs, choose afresh for each step of a run, and
//! do so differently in each release. So every step overlaps all others and holds whole nodes, and sortie
//! narrows each task to its run's seat. Only the memory is left to Slurm, which can enforce it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use super::inherited::{VISIBLE_GPUS, for_steps};
use super::options::{OptionMeaning, Tool, node_range};
use super::sampling::SAMPLER_STEP;
use super::script::STEP_NAME;
use super::{Client, SRUN, hostlist, variable};
use crate::diagnostic::OkOrLog;
use crate::host::{Command, Environment};
use crate::shape::Request;

/// The options by which a launch would choose its own CPUs or GPUs.
const CHOOSING: &str = "accel-bind cpu-bind cpus-per-gpu cpus-per-task exact exclusive gpu-bind gpus \
    gpus-per-node gpus-per-socket gpus-per-task gres gres-flags hint ntasks-per-gpu overlap tres-bind \
    tres-per-task whole";
/// The variables that stand for some of those.
const CHOOSING_VARIABLES: [&str; 7] = [
    variable::CPUS_PER_TASK,
    variable::SRUN_CPUS_PER_TASK,
    variable::TRES_PER_TASK,
    variable::GPUS_PER_NODE,
    variable::GPUS_PER_TASK,
    variable::CPU_BIND,
    variable::HINT,
];
/// On Slingshot, each step takes some of a network card's few resources unless it does without a VNI.
const NO_NETWORK: &str = "--network=no_vni";

/// What every step on some nodes of the job asks for.
#[derive(Debug, Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct SharedStep {
    pub hosts: Vec<String>,
    /// All the GPUs that the job holds on each of them.
    pub gpus: u32,
    /// The limit on each node, in mebibytes.
    pub memory: Option<u64>,
    /// Whether the centre lets a step do without the fast network.
    pub may_lack_network: bool,
}

impl SharedStep {
    pub fn options(&self, has_own_memory: bool) -> Vec<String> {
        let mut options = ["--overlap", "--whole", "--cpu-bind=none"].map(String::from).to_vec();
        options.extend((self.gpus > 0).then(|| format!("--gpus-per-node={}", self.gpus)));
        options.extend(self.memory.filter(|_| !has_own_memory).map(|it| format!("--mem={it}M")));
        options
    }

    /// A step with one task of sortie's own on each of the first `nodes` hosts. It lacks only the program.
    pub fn of_sortie(&self, nodes: usize, environment: &Environment) -> Command {
        own_step(&self.hosts[..nodes], environment)
            .args(self.options(false))
            .args(self.may_lack_network.then_some(NO_NETWORK))
    }

    /// The `srun` that a run has asked for with `words`, on the run's own nodes and with `wrapper` in front
    /// of its program. `is_one_process` says that the run has no use for the network.
    pub fn in_place_of(
        &self,
        (srun, words): (&std::path::Path, &[OsString]),
        wrapper: &[OsString],
        is_one_process: bool,
        environment: &Environment,
    ) -> Command {
        let texts = Vec::from_iter(words.iter().map(|word| word.to_string_lossy()));
        let (mut kept, mut given, mut at) = (Vec::new(), Vec::new(), 0);
        while at < words.len() {
            let read = Tool::Srun.read(&texts, at);
            let Some(last) = read.last().filter(|it| it.meaning != OptionMeaning::Plain) else {
                at += usize::from(texts[at] == "--");
                break;
            };
            let (end, mut is_kept) = (last.words.end, true);
            for argument in read {
                if let OptionMeaning::Option { name, value } = argument.meaning {
                    is_kept &= !CHOOSING.split(' ').any(|choosing| choosing == name);
                    given.push((name, value));
                }
            }
            kept.extend(words[at..end].iter().filter(|_| is_kept));
            at = end;
        }
        if at == words.len() {
            return Command::new(srun, environment).args(words);
        }
        let value = |wanted| given.iter().rfind(|(name, _)| *name == wanted).map(|(_, it)| it);
        let has_any = |names: &[&'static str]| names.iter().any(|name| value(*name).is_some());
        let mut options = self.options(has_any(&["mem", "mem-per-cpu", "mem-per-gpu"]));
        if !has_any(&["nodelist", "nodefile"]) {
            let counts = ["nodes", "ntasks"].map(|name| Some(node_range(value(name)?)?.1 as usize));
            let nodes = counts.into_iter().flatten().fold(self.hosts.len(), usize::min).max(1);
            options.push(format!("--nodelist={}", hostlist::fold(&self.hosts[..nodes])));
            options.extend(value("nodes").is_none().then(|| format!("--nodes={nodes}")));
        }
        if self.may_lack_network && is_one_process && !has_any(&["network"]) {
            options.push(NO_NETWORK.into());
        }
        // What follows `--multi-prog` is a file, which no wrapper can run.
        let wrapper = if has_any(&["multi-prog"]) { &[] } else { wrapper };
        Command::new(srun, &environment.without(|name| CHOOSING_VARIABLES.contains(&name)))
            .args(options)
            .args(kept)
            .args(wrapper)
            .args(&words[at..])
    }
}

/// Takes all that the allocation `job` holds on `groups` of nodes, each with its number of GPUs, until the
/// processes' input is closed. This waits for the runs of other calls, and makes later ones wait.
///
/// Nothing is taken while the user has other steps, which may never end.
pub fn reserve(
    job: &str,
    groups: &BTreeMap<u32, Vec<String>>,
    environment: &Environment,
) -> Vec<Child> {
    let listed =
        Client::new(environment).ask("squeue", &["-a", "-h", "-s", "-j", job, "-o", "%i %j"]);
    let is_foreign = |line: &str| {
        let (step, name) = line.trim().split_once(' ').unwrap_or_default();
        let is_numbered = step.rsplit('.').next().is_some_and(|it| it.parse::<u32>().is_ok());
        is_numbered && ![STEP_NAME, SAMPLER_STEP].contains(&name)
    };
    if environment.get(variable::OVERLAP).is_some()
        || listed.map_or(true, |it| it.lines().any(is_foreign))
    {
        return Vec::new();
    }
    let reserve = |(gpus, hosts): (&u32, &Vec<String>)| {
        let mut holder = own_step(hosts, environment)
            .arg("--whole")
            .args((*gpus > 0).then(|| format!("--gpus-per-node={gpus}")))
            .args(["sh", "-c", "echo held; exec cat"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .ok_or_log()?;
        // A step that Slurm refuses says nothing, and the runs then go on without it.
        let mut lines = BufReader::new(holder.stdout.as_mut()?).lines().map_while(Result::ok);
        lines.find(|line| line == "held");
        drop(lines);
        Some(holder)
    };
    groups.iter().filter_map(reserve).collect()
}

fn own_step(hosts: &[String], environment: &Environment) -> Command {
    Command::new(SRUN, &for_steps(environment))
        .arg(format!("--nodelist={}", hostlist::fold(hosts)))
        .args([format!("--nodes={}", hosts.len()), format!("--ntasks={}", hosts.len())])
        .args(["--ntasks-per-node=1", "--mpi=none", "--export=ALL", "--chdir=/"])
        .arg(format!("--job-name={STEP_NAME}"))
}

/// The variables that a batch job of `request` on `hosts` would have, in place of those of the step that
/// this process is. `plugin` is the user's own choice of an MPI plugin, which that step has replaced.
pub fn as_own_job(
    request: &Request,
    hosts: &[String],
    plugin: Option<&str>,
    inherited: &Environment,
) -> Environment {
    // Slurm sets this for the batch script, and bash sets it afresh only if it is absent.
    let mut environment = for_steps(inherited).without(|name| name == "HOSTNAME");
    let (nodes, ranks) = (hosts.len().max(1) as u32, request.ranks);
    let layout = (0..nodes).map(|at| (ranks / nodes + u32::from(at < ranks % nodes)).to_string());
    let values = [
        (&["SLURM_JOB_NODELIST", "SLURM_NODELIST"][..], hostlist::fold(hosts)),
        (&[variable::JOB_NUM_NODES, variable::NNODES], nodes.to_string()),
        (&[variable::NTASKS, "SLURM_NPROCS"], ranks.to_string()),
        (&["SLURM_TASKS_PER_NODE"], Vec::from_iter(layout).join(",")),
        (&[variable::PROCID, variable::LOCALID, variable::NODEID], "0".into()),
    ];
    for (names, value) in values {
        names.iter().for_each(|name| environment.set(name, &value));
    }
    plugin.inspect(|plugin| environment.set(variable::MPI_TYPE, plugin));
    environment
}

/// Slurm's numbers for the GPUs of this step.
pub fn gpu_numbers(environment: &Environment) -> Vec<String> {
    let list = environment.get(variable::STEP_GPUS);
    list.into_iter().flat_map(|list| list.split(',')).map(str::to_owned).collect()
}

/// Makes Slurm's variables describe a seat, and not the whole node. `cpus` and `gpus` are `None` where the
/// seat has no choice of them.
pub fn describe_seat(
    (cpus, cpus_per_task): (Option<usize>, u32),
    gpus: Option<&[String]>,
    environment: &mut Environment,
) {
    environment.set(variable::CPUS_PER_TASK, cpus_per_task.to_string());
    if let Some(cpus) = cpus {
        *environment = environment.without(|name| name.starts_with(variable::CPU_BIND));
        environment.set(variable::CPUS_ON_NODE, cpus.to_string());
    }
    let Some(gpus) = gpus else { return };
    let lists = [variable::STEP_GPUS, variable::JOB_GPUS];
    let counts = [variable::GPUS_ON_NODE, variable::GPUS_PER_NODE];
    *environment = environment.without(|name| lists.contains(&name) || counts.contains(&name));
    if !gpus.is_empty() {
        lists.iter().for_each(|name| environment.set(name, gpus.join(",")));
        counts.iter().for_each(|name| environment.set(name, gpus.len().to_string()));
    }
}

/// The variables that Slurm has set to this step's GPUs, whatever their maker.
pub fn gpu_variables(environment: &Environment) -> Vec<&'static str> {
    VISIBLE_GPUS.into_iter().filter(|name| environment.raw(name).is_some()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rewritten(words: &str) -> String {
        let hosts = ["n1", "n2"].map(String::from).into();
        let step = SharedStep { hosts, gpus: 8, memory: Some(100), may_lack_network: false };
        let words = Vec::from_iter(words.split(' ').map(OsString::from));
        let echo = (std::path::Path::new("/bin/echo"), &words[..]);
        let command = step.in_place_of(echo, &["WRAP".into()], false, &Environment::default());
        let printed = command.read(std::time::Duration::from_secs(600)).unwrap();
        printed.trim().replace("--overlap --whole --cpu-bind=none --gpus-per-node=8", "ALL")
    }

    #[test]
    fn a_launch_keeps_its_ranks_and_loses_its_choice_of_cores_and_gpus() {
        assert_eq!(
            rewritten("-n 4 -c 7 --gres=gpu:1 --mpi pmix ./app -c 3"),
            "ALL --mem=100M --nodelist=n[1-2] --nodes=2 -n 4 --mpi pmix WRAP ./app -c 3"
        );
        assert_eq!(
            rewritten("-n1 --mem 5G -- app"),
            "ALL --nodelist=n1 --nodes=1 -n1 --mem 5G WRAP app"
        );
        assert_eq!(rewritten("-N1 -w n2 orted"), "ALL --mem=100M -N1 -w n2 WRAP orted");
        assert_eq!(rewritten("--mpi=list -c2"), "--mpi=list -c2");
    }
}
