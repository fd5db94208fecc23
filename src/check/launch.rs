//! One start of a program: its launcher, its size, and the ranks of its first node.

use super::bash::{Call, Place, SOMETHING, ScriptReader, State, Text, UNKNOWN, is_known};
use super::commands::COMMANDS;
use super::job::{SlurmRequest, times};
use super::options::{Options, may_be_options};
use super::rank::Rank;
use crate::job::names::PER_RANK;
use crate::slurm::options::Tool;
use crate::slurm::{SRUN, variable};

/// More ranks on a node than this are not followed one by one.
const MOST_RANKS: u32 = 512;

pub const VISIBILITY: [&str; 3] =
    ["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"];
/// Options of srun that variables also set.
const SRUN_VARIABLES: [(&str, &str); 7] = [
    (variable::SRUN_CPUS_PER_TASK, "cpus-per-task"),
    (variable::CPU_BIND, "cpu-bind"),
    (variable::GPU_BIND, "gpu-bind"),
    (variable::GRES_FLAGS, "gres-flags"),
    (variable::HINT, "hint"),
    (variable::MPI_TYPE, "mpi"),
    (variable::OVERCOMMIT, "overcommit"),
];

/// The kind of program that starts a launch's ranks.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Launcher {
    Srun,
    /// `mpirun`, `mpiexec` or the like.
    Mpi,
    /// The batch shell starts the program itself.
    None,
}

/// One start of a program in a job, with or without a launcher. A count is `None` if it is unknown.
pub struct Launch {
    pub launcher: Launcher,
    /// The call, from the launcher's name on.
    pub call: Call,
    /// The index among the script's calls.
    pub position: usize,
    /// The launcher's options. Those of an MPI launcher are given srun's names.
    pub options: Options,
    /// The words after the launcher's own.
    pub command: Vec<Text>,
    pub nodes: Option<u32>,
    pub tasks: Option<u32>,
    /// The tasks on the fullest node.
    pub tasks_per_node: Option<u32>,
    /// The first node's ranks, at least one. If their number is unknown, a list of masks gives it.
    pub ranks: Vec<Rank>,
    /// The first rank of the second node, where wrappers could set it apart.
    pub on_second_node: Option<Rank>,
}

impl Launch {
    /// `start` is the call once its prefixes are off. `job` is `None` in a heterogeneous job.
    pub fn read(
        start: Rank,
        call: &Call,
        position: usize,
        job: Option<&SlurmRequest>,
        reader: &ScriptReader,
    ) -> Self {
        let launcher = match start.name() {
            SRUN => Launcher::Srun,
            name if COMMANDS.is_launcher(name) => Launcher::Mpi,
            _ => Launcher::None,
        };
        let call = Call { words: start.words.clone(), state: start.state.clone(), ..call.clone() };
        let mut state = call.state.clone();
        let (mut options, command) = match launcher {
            Launcher::Srun => srun_options(&call.words[1..], &mut state),
            Launcher::Mpi => mpi_options(&call.words[1..], &mut state),
            Launcher::None => (Options::default(), call.words.as_slice()),
        };
        let command = command.to_vec();
        options.open |= launcher != Launcher::None && command.iter().any(|word| word.value == ":");
        let job = job.filter(|_| !options.has("het-group") && !options.has("jobid"));
        let (nodes, tasks, tasks_per_node) = match launcher {
            Launcher::None => (Some(1), Some(1), Some(1)),
            _ => size(&options, job),
        };
        let mut launch = Self {
            launcher,
            call,
            position,
            options,
            command,
            nodes,
            tasks,
            tasks_per_node,
            ranks: Vec::new(),
            on_second_node: None,
        };
        if launcher == Launcher::None {
            launch.ranks.push(start);
            return launch;
        }
        let listed = launch.cpu_list().map(|(_, items)| items.len() as u32);
        let together = job.and_then(SlurmRequest::gpus_on_one_node).and(tasks);
        for index in 0..tasks_per_node.or(listed).or(together).unwrap_or(1).min(MOST_RANKS) {
            let rank = match launch.ranks.first().filter(|first| !first.is_scripted) {
                Some(first) => first.clone(),
                None => Rank::new(&launch.command, launch.rank_state(&state, index, index, job))
                    .follow(reader),
            };
            reader.spend(1);
            launch.ranks.push(rank);
        }
        if let Some(each) = tasks_per_node.filter(|_| nodes > Some(1) && launch.first().is_scripted)
        {
            let state = launch.rank_state(&state, 0, each, job);
            launch.on_second_node = Some(Rank::new(&launch.command, state).follow(reader));
        }
        launch
    }

    /// `index` counts the ranks of one node, and `global` those of all.
    fn rank_state(
        &self,
        batch: &State,
        index: u32,
        global: u32,
        job: Option<&SlurmRequest>,
    ) -> State {
        let mut state = batch.child(&[]);
        state.per_rank = &[];
        let number =
            |count: Option<u32>| Text::new(count.map_or(SOMETHING.into(), |it| it.to_string()));
        let in_order = self.nodes == Some(1) || !self.options.has("distribution");
        let is_told_apart = self.nodes.is_some() && self.tasks_per_node.is_some();
        let node = (self.nodes == Some(1) || is_told_apart).then_some(u32::from(global > index));
        for name in PER_RANK {
            let by_slurm = name.starts_with(variable::PREFIX);
            match name {
                variable::NODEID => state.export(name, number(node)),
                "PMI_RANK" | "PMIX_RANK" => state.export(name, Text::new(UNKNOWN)),
                // Under another launcher, Slurm's variables describe that launcher's daemons.
                _ if by_slurm && self.launcher == Launcher::Mpi => {
                    state.export(name, number(Some(0)))
                }
                _ if !by_slurm && self.launcher == Launcher::Srun => state.unset(name),
                variable::PROCID => state.export(name, number(in_order.then_some(global))),
                "OMPI_COMM_WORLD_RANK" => state.export(name, number(Some(global))),
                _ => state.export(name, number(Some(index))),
            }
        }
        if self.launcher == Launcher::Srun {
            state.export(variable::STEP_ID, number(None));
            state.export(variable::NTASKS, number(self.tasks));
            state.export(variable::NNODES, number(self.nodes));
            for (name, option) in [
                (variable::CPUS_PER_TASK, "cpus-per-task"),
                (variable::NTASKS_PER_NODE, "ntasks-per-node"),
            ] {
                self.options.get(option).inspect(|it| state.export(name, Text::new(&it.value)));
            }
        }
        // Under device cgroups, the GPUs of a step are numbered from 0.
        let divides = |options: &Options| {
            options.has_any(&["gpus-per-task", "ntasks-per-gpu", "gpu-bind", "tres-bind"])
        };
        let job = job.filter(|job| {
            !divides(&job.options) && !divides(&self.options) && !self.options.has("gpus")
        });
        let gpus = job.and_then(|job| {
            self.options.gpus("gpus-per-node").or(job.gpus_per_node).or(job.held_gpus())
        });
        let list = gpus
            .map(|gpus| (0..gpus.min(64)).map(|gpu| gpu.to_string()).collect::<Vec<_>>().join(","));
        for name in VISIBILITY {
            if state.exported(name).is_none() && name != "HIP_VISIBLE_DEVICES" {
                state.export(name, Text::new(list.clone().unwrap_or(SOMETHING.into())));
            }
        }
        state
    }

    pub fn first(&self) -> &Rank {
        &self.ranks[0]
    }

    /// The launcher's name, or the program's without one.
    pub fn place(&self) -> &Place {
        self.call.words[0].place.as_ref().unwrap_or(&self.call.place)
    }

    /// The place of the first of these options, or else of the launch.
    pub fn place_of(&self, names: &[&str]) -> &Place {
        self.options.place(names).unwrap_or(self.place())
    }

    /// The step's own option, or else the job's, for those that srun inherits.
    pub fn inherited<'s>(&'s self, job: &'s SlurmRequest, name: &str) -> Option<&'s Text> {
        self.options.get(name).or(job.options.get(name)).filter(|_| self.launcher == Launcher::Srun)
    }

    /// `--cpu-bind` without `verbose` or `quiet` in front.
    pub fn cpu_bind(&self) -> Option<&str> {
        Some(without_verbosity(&self.options.get("cpu-bind")?.value)).filter(|it| !it.is_empty())
    }

    /// The kind of a `--cpu-bind` list, such as `mask_cpu`, and an item for each rank.
    pub fn cpu_list(&self) -> Option<(&str, Vec<&str>)> {
        list(self.cpu_bind()?).filter(|(kind, _)| kind.starts_with("ma"))
    }
}

pub fn without_verbosity(mut value: &str) -> &str {
    const WORDS: [&str; 4] = ["verbose", "quiet", "v", "q"];
    let is_verbosity = |word: &&str| WORDS.iter().any(|known| word.eq_ignore_ascii_case(known));
    if let Some((_, rest)) = value.split_once(',').filter(|(first, _)| is_verbosity(first)) {
        value = rest;
    }
    if let Some((rest, _)) = value.rsplit_once(',').filter(|(_, last)| is_verbosity(last)) {
        value = rest;
    }
    if is_verbosity(&value) { "" } else { value }
}

/// `KIND:A,B*2` as its kind and its items, the repeated ones spelt out.
pub fn list(value: &str) -> Option<(&str, Vec<&str>)> {
    let (kind, items) = value.split_once([':', '='])?;
    let mut all = Vec::new();
    for item in items.split(',').filter(|item| !item.is_empty()).take(MOST_RANKS as usize) {
        // The reader marks a star as a pattern, which here matches no file.
        let (item, times) = item.split_once('*').unwrap_or((item, "1"));
        let times: u32 =
            times.trim_start_matches(UNKNOWN).parse().ok().filter(|_| is_known(item))?;
        all.extend(std::iter::repeat_n(item, times.min(MOST_RANKS) as usize));
    }
    (!all.is_empty()).then_some((kind, all))
}

pub(super) fn srun_options<'w>(words: &'w [Text], state: &mut State) -> (Options, &'w [Text]) {
    let (mut options, command) = Options::read(Tool::Srun, words);
    for (variable, name) in SRUN_VARIABLES {
        if let Some(value) = state.exported(variable).filter(|_| !options.has(name)) {
            options.add(name, value.clone());
        }
    }
    // Slurm's own value has no place, and is the job's count.
    let edited = state.exported(variable::NTASKS).filter(|tasks| tasks.place.is_some());
    let is_sized = options.has_any(&["ntasks", "nodes", "ntasks-per-node"]);
    if let Some(tasks) = edited.filter(|_| !is_sized) {
        options.add("ntasks", tasks.clone());
    }
    if let Some(exports) = options.get("export") {
        for (name, value) in exports.value.split(',').filter_map(|it| it.split_once('=')) {
            state.export(name, exports.with(value));
        }
    }
    if let Some(folder) = options.get("chdir") {
        state.folder = state.resolve(&folder.value);
    }
    options.open |= options.has_any(&["multi-prog", "task-prolog"]);
    (options, command)
}

pub(super) fn mpi_options<'w>(mut words: &'w [Text], state: &mut State) -> (Options, &'w [Text]) {
    let known = &COMMANDS.mpi_launchers;
    let mut options = Options::default();
    while let [word, rest @ ..] = words
        && word.value.starts_with('-')
    {
        let written = word.value.trim_start_matches('-');
        let (name, attached) =
            written.split_once('=').map_or((written, None), |(a, b)| (a, Some(word.with(b))));
        let takes_one =
            [&known.ranks, &known.ranks_per_node, &known.one_value].iter().any(|it| it.has(name));
        let has_next = takes_one && attached.is_none();
        let taken = if known.two_values.has(name) { 2 } else { usize::from(has_next) };
        words = rest.get(taken..).unwrap_or_default();
        let Some(value) = attached.as_ref().or(rest.first()) else { break };
        let per_node = value.value.strip_prefix("ppr:").and_then(|rest| rest.split_once(":node"));
        let per_node = per_node.map_or(UNKNOWN.into(), |(count, _)| count.to_owned());
        match (name, rest) {
            _ if known.ranks.has(name) => options.add("ntasks", value.clone()),
            _ if known.ranks_per_node.has(name) => options.add("ntasks-per-node", value.clone()),
            ("map-by", _) => options.add("ntasks-per-node", value.with(per_node)),
            ("H" | "host" | "hosts" | "hostfile" | "machinefile" | "f" | "npersocket", _) => {
                options.add("nodes", value.with(UNKNOWN))
            }
            ("oversubscribe" | "use-hwthread-cpus", _) => options.add("overcommit", word.clone()),
            ("x", _) => {
                value
                    .value
                    .split_once('=')
                    .inspect(|(name, text)| state.export(name, value.with(*text)));
            }
            ("env" | "genv", [name, value, ..]) => state.export(&name.value, value.clone()),
            _ => {}
        }
    }
    options.open = words.first().is_some_and(may_be_options);
    (options, words)
}

/// A step's nodes, tasks and tasks on the fullest node.
fn size(step: &Options, job: Option<&SlurmRequest>) -> (Option<u32>, Option<u32>, Option<u32>) {
    let (tasks, per_node) = (step.count("ntasks"), step.count("ntasks-per-node"));
    let nodes = match step.has("nodes") {
        true => step.node_range().map(|(fewest, _)| fewest),
        false => job.and_then(|job| job.nodes),
    };
    let job_per_node = job.and_then(|job| job.tasks_per_node);
    if step.has("ntasks") {
        let spread = tasks.zip(nodes).map(|(tasks, nodes)| tasks.div_ceil(nodes));
        let limit =
            job.and_then(|job| job.options.count("ntasks-per-node")).filter(|_| !step.has("nodes"));
        let fullest = per_node.or(spread).or(limit).zip(tasks).map(|(each, all)| each.min(all));
        let used = nodes.zip(tasks).map(|(nodes, tasks)| nodes.min(tasks));
        return (used, tasks, fullest.or(tasks.filter(|tasks| *tasks == 1)).or(per_node));
    }
    let fixed = job.filter(|job| job.options.has("ntasks")).map(|job| job.tasks);
    let per_node = if step.has("ntasks-per-node") {
        per_node
    } else if step.has("ntasks-per-gpu") {
        let gpus = step.gpus("gpus-per-node").or(job.and_then(SlurmRequest::held_gpus));
        times(step.count("ntasks-per-gpu"), gpus)
    } else if step.open
        || step.has_any(&["ntasks-per-socket", "ntasks-per-core"])
        || (step.has("gpus-per-task") && step.has("gpus"))
    {
        None
    } else {
        job_per_node
    };
    match fixed {
        Some(tasks) if !step.has_any(&["nodes", "ntasks-per-node"]) && !step.open => {
            (nodes, tasks, per_node)
        }
        // Which of the two counts gives way differs between versions of Slurm.
        Some(tasks) if tasks != times(nodes, per_node) => (nodes, None, None),
        _ => (nodes, times(nodes, per_node), per_node),
    }
}
