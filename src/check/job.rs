//! What a job's options ask for, and where on the site it may land.

use indexmap::{IndexMap, IndexSet};

use super::bash::{SOMETHING, State, Text};
use super::options::Options;
use crate::shape::Request;
use crate::site::{NodeType, Partition, Site};
use crate::slurm::variable;

const SELECTORS: [&str; 3] = ["partition", "constraint", "qos"];

/// What a job's options ask of Slurm. A number is `None` where the options leave it open.
pub struct SlurmRequest<'a> {
    pub options: Options,
    /// The partitions that its options do not rule out.
    pub partitions: Vec<&'a Partition>,
    /// Whether the options choose among the partitions, so that none is left to the command line.
    pub is_placed: bool,
    pub nodes: Option<u32>,
    pub tasks: Option<u32>,
    /// The tasks on the fullest node, which may have more.
    pub tasks_per_node: Option<u32>,
    /// The GPUs that the job asks for on the fullest node.
    pub gpus_per_node: Option<u32>,
    site: &'a Site,
}

impl<'a> SlurmRequest<'a> {
    pub fn new(options: Options, site: &'a Site) -> Self {
        let (tasks, per_node) = (options.count("ntasks"), options.count("ntasks-per-node"));
        let nodes = match options.has("nodes") {
            true => options.node_range().filter(|(fewest, most)| fewest == most).map(|it| it.0),
            false if options.has_any(&["nodelist", "nodefile"]) => None,
            false if options.gpus("gpus") == Some(1) => Some(1),
            false => tasks
                .and_then(|tasks| Some(tasks.div_ceil(per_node.or((tasks == 1).then_some(1))?))),
        };
        let spread = |total: Option<u32>| Some(total?.div_ceil(nodes?));
        let gpus_given = options.gpus("gpus-per-node").or(spread(options.gpus("gpus")));
        let tasks_per_node = if options.has("ntasks") {
            spread(tasks).or(per_node)
        } else if options.has("ntasks-per-node") {
            per_node
        } else if options.has("ntasks-per-gpu") {
            times(options.count("ntasks-per-gpu"), gpus_given)
        } else if options.has("gpus-per-task") {
            gpus_given.zip(options.gpus("gpus-per-task")).map(|(all, each)| all.div_ceil(each))
        } else {
            let open = options.open || options.has_any(&["ntasks-per-socket", "ntasks-per-core"]);
            (!open && !options.given.is_empty()).then_some(1)
        };
        let (partitions, is_placed) = partitions(&options, site);
        Self {
            partitions,
            is_placed,
            nodes,
            tasks: if options.has("ntasks") { tasks } else { times(nodes, tasks_per_node) },
            tasks_per_node,
            gpus_per_node: gpus_given.or(times(options.gpus("gpus-per-task"), tasks_per_node)),
            options,
            site,
        }
    }

    /// The fewest nodes that the job gets. Slurm drops those that would have no task.
    pub fn fewest_nodes(&self) -> Option<u32> {
        let nodes = self.nodes.or(self.options.node_range().map(|(fewest, _)| fewest))?;
        Some(nodes.min(self.options.count("ntasks").unwrap_or(nodes)))
    }

    /// The node types of `partition` that the job's GPU type and features do not rule out.
    pub fn node_types_in(&self, partition: &'a Partition) -> Vec<&'a NodeType> {
        let mut types: Vec<&NodeType> = partition.node_types.iter().collect();
        let mut narrow = |suits: &dyn Fn(&NodeType) -> bool| {
            if types.iter().any(|node| suits(node)) {
                types.retain(|node| suits(node));
            }
        };
        let features = features(self.options.known("constraint").unwrap_or_default());
        narrow(&|node| node.feature.as_deref().is_some_and(|own| features.contains(&own)));
        narrow(&|node| self.options.gpu_type().is_some_and(|wanted| node.has_gpu(wanted)));
        narrow(&|node| self.options.may_want_gpus() && node.gpus > 0);
        types
    }

    /// The node types on which the job may land. Of partitions that it does not name, only those count
    /// that can hold its GPUs.
    pub fn node_types(&self) -> Vec<&'a NodeType> {
        let mut types: Vec<&NodeType> = Vec::new();
        for node in self.partitions.iter().flat_map(|partition| self.node_types_in(partition)) {
            if !types.contains(&node) {
                types.push(node);
            }
        }
        let holds = |node: &&NodeType| {
            !node.is_described() || Some(node.gpus) >= self.gpus_per_node.or(Some(0))
        };
        if !self.is_placed && types.iter().any(holds) {
            types.retain(holds);
        }
        types
    }

    /// The one answer that all its node types give.
    pub fn of_every_node<T: PartialEq>(&self, ask: impl Fn(&NodeType) -> Option<T>) -> Option<T> {
        let mut answers = self.node_types().into_iter().map(ask);
        let first = answers.next()??;
        answers.all(|answer| answer.as_ref() == Some(&first)).then_some(first)
    }

    /// Whether it has its nodes to itself.
    pub fn is_exclusive(&self) -> Option<bool> {
        if self.options.known("exclusive").is_some_and(|value| ["", "exclusive"].contains(&value)) {
            return Some(true);
        }
        let whole = |partition: &&Partition| {
            let [small, large] =
                [1, 2].map(|nodes| partition.gives_whole_nodes(self.nodes.unwrap_or(nodes)));
            (small == large).then_some(small)
        };
        let first = whole(self.partitions.first()?)?;
        let agreed = self.partitions.iter().all(|other| whole(other) == Some(first));
        (agreed && (first || !self.options.open)).then_some(first)
    }

    /// How many threads of a core of `node` Slurm counts as CPUs, at most.
    pub fn threads(&self, node: &NodeType) -> u32 {
        let asked = self.options.threads_per_core().or(self.site.rules.threads_per_core);
        node.threads_per_core.unwrap_or(2).min(asked.unwrap_or(u32::MAX))
    }

    /// The cores of `node` that the job can have.
    pub fn usable_cores(&self, node: &NodeType) -> Option<u32> {
        if self.frees_reserved_cores() { node.cores } else { node.usable_cores() }
    }

    pub fn frees_reserved_cores(&self) -> bool {
        self.options.has_any(&["core-spec", "thread-spec"])
    }

    /// The CPUs that it asks for on the fullest node.
    pub fn cpus_per_node(&self) -> Option<u32> {
        match self.options.has("cpus-per-gpu") {
            true => times(self.options.count("cpus-per-gpu"), self.gpus_per_node),
            false => times(self.tasks_per_node, self.cpus_per_task()),
        }
    }

    pub fn cpus_per_task(&self) -> Option<u32> {
        if self.options.has("cpus-per-task") {
            self.options.count("cpus-per-task")
        } else {
            Some(1)
        }
    }

    /// The GPUs that it holds on the fullest node.
    pub fn held_gpus(&self) -> Option<u32> {
        match self.is_exclusive() {
            Some(true) => self.of_every_node(|node| node.is_described().then_some(node.gpus)),
            _ => self.gpus_per_node,
        }
    }

    /// The GPUs of a job that gives only totals, where one node can hold them and its tasks.
    /// However Slurm spreads such a job, ranks that lack a GPU on that one node lack one somewhere.
    pub fn gpus_on_one_node(&self) -> Option<u32> {
        let room = self.of_every_node(|node| Some(node.gpus))?;
        let gpus = self.options.gpus("gpus").filter(|_| self.gpus_per_node.is_none())?;
        (gpus.max(self.tasks?) <= room).then_some(gpus)
    }

    /// What the job holds and may cost, as far as its options tell.
    pub fn as_request(&self) -> Request {
        let is_meant = |it: &&&Partition| self.is_placed || it.slurm_default;
        let partition = self.partitions.iter().find(is_meant);
        let nodes_there = partition.map_or(Vec::new(), |it| self.node_types_in(it));
        let fewest = self.options.node_range().map(|(fewest, _)| fewest);
        let nodes = self.nodes.or(fewest).unwrap_or(1);
        let ranks = self.tasks.or(times(Some(nodes), self.tasks_per_node)).unwrap_or(nodes);
        let in_all = || Some(self.options.gpus("gpus")?.div_ceil(nodes));
        let gpus_per_node = self.gpus_per_node.or_else(in_all).unwrap_or(0);
        let threads = nodes_there.first().map_or(1, |node| self.threads(node)).max(1);
        let cpus = self.cpus_per_task().unwrap_or(1);
        let options: IndexMap<&str, &Text> =
            self.options.given.iter().map(|given| (given.name, &given.value)).collect();
        let option = |(name, value): (&&str, &&Text)| match value.known()? {
            "" => Some(format!("--{name}")),
            value => Some(format!("--{name}={value}")),
        };
        let models =
            nodes_there.iter().filter(|_| gpus_per_node > 0).filter_map(|it| it.gpu.clone());
        let mut request = Request {
            partition: partition.map(|it| it.name.clone()),
            account: self.options.known("account").map(str::to_owned),
            nodes,
            ranks,
            ranks_per_node: self.tasks_per_node.unwrap_or(ranks.div_ceil(nodes)),
            gpus_per_node,
            spare_gpus_per_node: self.held_gpus().unwrap_or(0).saturating_sub(gpus_per_node),
            gpu_models: models.collect::<IndexSet<_>>().into_iter().collect(),
            cores_per_rank: cpus.div_ceil(threads),
            threads_per_core: threads.min(cpus),
            whole_nodes: self.is_exclusive() == Some(true),
            time: self.options.time(),
            memory: self.options.memory("mem"),
            options: options.iter().filter_map(option).collect(),
            is_preemptible: partition.is_some_and(|it| it.preemptible),
            ..Request::default()
        };
        let costs = nodes_there.iter().filter_map(|node| partition?.cost(&request, node));
        request.cost = costs.max_by(|a, b| a.amount.total_cmp(&b.amount));
        request
    }

    /// The variables that Slurm gives the batch script.
    pub fn export_to(&self, state: &mut State) {
        let number = |count: Option<u32>| count.map_or(SOMETHING.into(), |count| count.to_string());
        let mut export = |names: &str, value: &str| {
            names.split(' ').for_each(|name| {
                state.export(&format!("{}{name}", variable::PREFIX), Text::new(value))
            });
        };
        export("JOB_ID JOBID JOB_NODELIST NODELIST JOB_NAME CPUS_ON_NODE", &SOMETHING.to_string());
        export("PROCID LOCALID NODEID", "0");
        export("SUBMIT_DIR", ".");
        export("JOB_NUM_NODES NNODES", &number(self.nodes));
        if self.options.has_any(&["ntasks", "ntasks-per-node", "ntasks-per-gpu"]) {
            export("NTASKS NPROCS", &number(self.tasks));
        }
        if self.options.has("cpus-per-task") {
            export("TRES_PER_TASK", &SOMETHING.to_string());
        }
        if self.options.may_want_gpus() {
            let is_per_node = !self.options.has("gpus") || self.nodes == Some(1);
            export("GPUS_ON_NODE", &number(self.held_gpus().filter(|_| is_per_node)));
        }
        for (name, option) in [
            ("NTASKS_PER_NODE", "ntasks-per-node"),
            ("CPUS_PER_TASK", "cpus-per-task"),
            ("NTASKS_PER_GPU", "ntasks-per-gpu"),
            ("GPUS", "gpus"),
            ("GPUS_PER_NODE", "gpus-per-node"),
            ("GPUS_PER_TASK", "gpus-per-task"),
            ("JOB_PARTITION", "partition"),
            ("JOB_ACCOUNT", "account"),
            ("JOB_NAME", "job-name"),
        ] {
            if let Some(given) = self.options.get(option) {
                export(name, &given.value);
            }
        }
    }
}

pub fn times(a: Option<u32>, b: Option<u32>) -> Option<u32> {
    Some(a?.saturating_mul(b?))
}

/// The names in a `--constraint` expression, or in a list of partitions.
pub fn features(expression: &str) -> Vec<&str> {
    let names = expression.split(['&', '|', ',', '[', ']', '(', ')']);
    names.filter_map(|name| name.split('*').next()).filter(|name| !name.is_empty()).collect()
}

pub fn selector<'p>(partition: &'p Partition, option: &str) -> Option<&'p str> {
    partition.selectors().find(|(name, _)| *name == option).map(|(_, value)| value)
}

/// Whether `written`, the value of a selecting option, picks what a partition calls `own`.
pub fn selects(option: &str, written: &str, own: &str) -> bool {
    let names = features(written);
    let is_same = |a: &str, b: &str| a == b || (option != "partition" && a.eq_ignore_ascii_case(b));
    features(own).iter().all(|part| names.iter().any(|name| is_same(name, part)))
}

fn partitions<'a>(options: &Options, site: &'a Site) -> (Vec<&'a Partition>, bool) {
    // A request is never for this machine itself.
    if !site.has_slurm() {
        return (Vec::new(), false);
    }
    let mut left: Vec<&Partition> = site.partitions().iter().collect();
    for name in features(options.known("partition").unwrap_or_default()) {
        if !left.iter().any(|known| selector(known, "partition") == Some(name)) {
            left.extend(site.partition(name).filter(|it| it.partition.as_deref() == Some(name)));
        }
    }
    let mut is_placed = false;
    for option in SELECTORS {
        let has_own = |partition: &&Partition| selector(partition, option).is_some();
        if !left.iter().any(has_own) {
            continue;
        }
        match options.get(option).map(Text::known) {
            Some(None) => return (left, false),
            Some(Some(written)) => {
                let is_picked = |it: &&Partition| {
                    selector(it, option).is_some_and(|own| selects(option, written, own))
                };
                if left.iter().any(is_picked) {
                    left.retain(is_picked);
                    is_placed = true;
                } else if option != "partition" && !left.iter().all(has_own) {
                    left.retain(|partition| !has_own(partition));
                } else {
                    return (Vec::new(), false);
                }
            }
            // A partition is often left to the command line, and a QOS to its default.
            None if option == "qos" && (is_placed || left.iter().all(has_own)) => {
                let is_default =
                    |it: &&Partition| !has_own(it) || it.slurm_default || !it.by_request;
                if left.iter().any(is_default) {
                    left.retain(is_default);
                    is_placed = true;
                }
            }
            None => {}
        }
    }
    // A QOS that several partitions share leads to the usual one, unless the job names another.
    let usual = site.partitions().iter().find(|it| !it.by_request && it.qos.is_some());
    let is_in_usual = |it: &&Partition| usual.is_some_and(|usual| usual.partition == it.partition);
    if is_placed && !options.has("partition") && left.iter().any(is_in_usual) {
        left.retain(is_in_usual);
    }
    (left, is_placed)
}
