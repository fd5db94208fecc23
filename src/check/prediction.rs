//! Predicts the CPUs and GPUs of each rank on a launch's first node, for the placement judge.

use super::bash::{Text, UNKNOWN};
use super::job::{SlurmRequest, times};
use super::launch::{Launch, Launcher, VISIBILITY, list, without_verbosity};
use super::rank::{Pin, Rank};
use crate::node::{CpuId, CpuSet, GpuIndex, Topology, Vendor};
use crate::place::{Demand, Grant, RankPlacement};
use crate::site::NodeType;
use crate::slurm::variable;

/// One launch on one type of node, which is `None` where the profile does not describe the nodes.
pub struct StepOnNode<'a> {
    pub launch: &'a Launch,
    pub job: &'a SlurmRequest<'a>,
    pub node: Option<&'a NodeType>,
    /// Whether `srun` takes the job's `--cpus-per-task`.
    pub inherits_cpus: bool,
    /// Whether a task that Slurm binds to GPUs can reach only those.
    pub confines_tasks: bool,
}

impl StepOnNode<'_> {
    pub fn cpus_per_task(&self) -> Option<u32> {
        match self.launch.options.has("cpus-per-task") {
            true => self.launch.options.count("cpus-per-task"),
            false if self.inherits_cpus && !self.launch.options.open => {
                let inherited = self.launch.call.state.exported(variable::CPUS_PER_TASK)?;
                inherited.known()?.parse().ok().filter(|cpus| *cpus > 0)
            }
            false => None,
        }
    }

    /// How many threads of a core the step counts as CPUs, at most.
    pub fn threads(&self, node: &NodeType) -> u32 {
        match self.launch.options.threads_per_core() {
            Some(asked) => asked.min(node.threads_per_core.unwrap_or(2)),
            None => self.job.threads(node),
        }
    }

    /// The CPUs of a whole node, as the step counts them.
    pub fn cpus_of_node(&self) -> Option<u32> {
        times(self.job.usable_cores(self.node?), Some(self.threads(self.node?)))
    }

    /// Whether the job has every usable core of its nodes.
    pub fn holds_all_cores(&self) -> Option<bool> {
        let cpus = |node| times(self.job.usable_cores(node), Some(self.job.threads(node)));
        let all = self.node.and_then(cpus);
        match (self.job.is_exclusive(), self.job.cpus_per_node().zip(all)) {
            (Some(true), _) => Some(true),
            (_, Some((asked, all))) if asked >= all => Some(true),
            (Some(false), None) if self.job.options.has_any(&["ntasks", "cpus-per-gpu"]) => {
                let most = times(self.job.tasks, self.job.cpus_per_task());
                most.zip(all).filter(|(most, all)| most < all).map(|_| false)
            }
            (exclusive, _) => exclusive,
        }
    }

    /// The GPUs that the step has on the node.
    pub fn gpus(&self) -> Option<u32> {
        let (launch, job) = (self.launch, self.job);
        let own = &launch.options;
        if launch.launcher != Launcher::Srun {
            return job.held_gpus();
        }
        if own.known("gres") == Some("none") {
            return Some(0);
        }
        let spread = own.gpus("gpus").zip(launch.nodes).map(|(all, nodes)| all.div_ceil(nodes));
        let each = own.gpus("gpus-per-task").or(job.options.gpus("gpus-per-task"));
        match own.may_want_gpus() || own.has("gres") {
            true => own.gpus("gpus-per-node").or(spread).or(times(each, launch.tasks_per_node)),
            false if each.is_some() => times(each, launch.tasks_per_node),
            false if job.options.may_want_gpus() => job.gpus_per_node.or(job.gpus_on_one_node()),
            false => job.held_gpus(),
        }
    }

    /// The option through which Slurm gives each task its own GPUs.
    pub fn per_task_binding(&self) -> Option<&Text> {
        let inherited = |name| self.launch.inherited(self.job, name);
        match inherited("gpu-bind").or(inherited("tres-bind")) {
            Some(bind) if without_verbosity(&bind.value).ends_with("none") => None,
            Some(bind) if !without_verbosity(&bind.value).is_empty() => Some(bind),
            _ => inherited("gpus-per-task").or(inherited("ntasks-per-gpu")),
        }
    }

    pub fn shares_gpus_among_tasks(&self) -> bool {
        let flags = self.launch.inherited(self.job, "gres-flags");
        flags.is_some_and(|flags| {
            flags.value.contains("allow-task-sharing") || flags.known().is_none()
        })
    }

    /// Returns the node's topology as far as it is known, the step's part of it, and each rank's part.
    pub fn predict(&self) -> (Topology, Grant, Vec<RankPlacement>) {
        let mut topology = self.node.and_then(NodeType::topology).unwrap_or_default();
        if self.job.frees_reserved_cores() {
            topology.reserved = CpuSet::default();
        }
        let gpus = self.gpus().unwrap_or(0).min(64);
        // Which of a node's GPUs a job gets is up to Slurm, unless it gets them all.
        if gpus as usize != topology.gpus.len() {
            topology.gpus.clear();
        }
        let grant = Grant { cpus: topology.usable_cpus(), gpus: (0..gpus).map(GpuIndex).collect() };
        let seat = |(rank, index): (&Rank, u32)| RankPlacement {
            rank: index,
            cpus: self.cpus_of(rank, index as usize, &topology).filter(|_| !rank.is_lost),
            gpus: self.gpus_of(rank, index as usize, &grant).filter(|_| !rank.is_lost && gpus > 0),
            threads: threads_of(rank),
        };
        let seats = self.launch.ranks.iter().zip(0..).map(seat).collect();
        (topology, grant, seats)
    }

    fn cpus_of(&self, rank: &Rank, index: usize, topology: &Topology) -> Option<CpuSet> {
        let of_domains = |domains: CpuSet| {
            let chosen = topology.numa.iter().filter(|domain| domains.contains(CpuId(domain.id)));
            let cpus = chosen.map(|domain| &domain.cpus).collect::<CpuSet>();
            Some(cpus.difference(&topology.reserved)).filter(|cpus| !cpus.is_empty())
        };
        match (&rank.pin, self.launch.cpu_list()) {
            (Some(Pin::Automatic), _) => None,
            (Some(Pin::Listed { lists, .. }), _) => lists.value.split(' ').nth(index)?.parse().ok(),
            // A leading `+` counts from the CPUs that the rank already has.
            (Some(Pin::Cpus(cpus)), _) => {
                cpus.known().filter(|it| it.starts_with(char::is_numeric))?.parse().ok()
            }
            (Some(Pin::Mask(mask)), _) => CpuSet::from_mask(mask.known()?).ok(),
            (Some(Pin::Domains(domains)), _) => of_domains(domains.known()?.parse().ok()?),
            (None, Some((kind, items))) => {
                let item = items[index % items.len()];
                let set = match (kind.starts_with("mask"), item.strip_prefix("0x")) {
                    (true, _) => CpuSet::from_mask(item).ok()?,
                    (false, Some(hex)) => {
                        u32::from_str_radix(hex, 16).ok()?.to_string().parse().ok()?
                    }
                    (false, None) => item.parse().ok()?,
                };
                if kind.ends_with("ldom") { of_domains(set) } else { Some(set) }
            }
            (None, None) => self.block_of(index, topology),
        }
    }

    /// Where the ranks' CPUs add up to the node, Slurm deals the cores out in order.
    fn block_of(&self, index: usize, topology: &Topology) -> Option<CpuSet> {
        let (launch, node) = (self.launch, self.node?);
        let (ranks, threads) = (launch.tasks_per_node?, self.threads(node));
        let cpus = self.cpus_per_task().filter(|cpus| cpus % threads == 0)?;
        let in_order = launch.launcher == Launcher::Srun
            && !launch.options.open
            && matches!(launch.cpu_bind(), None | Some("cores" | "threads"))
            && launch.inherited(self.job, "distribution").is_none()
            && [1, ranks].contains(&node.sockets?);
        let cores: Vec<&CpuSet> =
            topology.cores.iter().filter(|core| !core.intersects(&topology.reserved)).collect();
        let each = (cpus / threads) as usize;
        let fills = in_order && cores.len() == each * ranks as usize;
        let own = cores.chunks(each).nth(index).filter(|_| fills)?;
        Some(own.iter().flat_map(|core| core.iter().take(threads as usize)).collect())
    }

    fn gpus_of(&self, rank: &Rank, index: usize, grant: &Grant) -> Option<Vec<GpuIndex>> {
        if let Some(Pin::Listed { gpus_per_rank, .. }) = rank.pin {
            let ranks = self.launch.tasks_per_node?;
            let demand = Demand { ranks, gpus_per_rank, cores_per_rank: None, threads_per_core: 1 };
            let own = grant.gpus.get(demand.gpu_positions(index as u32, grant.gpus.len()))?;
            return (!own.is_empty()).then(|| own.to_vec());
        }
        let vendor = self.node.and_then(NodeType::gpu_model).map(|model| model.vendor);
        // A value that Slurm itself sets has no place in the script, and selects all the GPUs.
        let chosen = |name| {
            rank.state.exported(name).filter(|it| it.place.is_some() || it.value.contains(UNKNOWN))
        };
        let [rocr, hip, cuda] = VISIBILITY.map(chosen);
        // On AMD, HIP chooses among what ROCr has left, and takes CUDA's variable for its own.
        let filters = match vendor {
            Some(Vendor::Nvidia) => [cuda, None],
            Some(Vendor::Amd) => [rocr, hip.or(cuda)],
            Some(Vendor::Intel) => return None,
            None if hip.is_some() => [rocr, hip],
            None => [rocr.or(cuda), None],
        };
        let select = |start: Vec<GpuIndex>, filters: &[Option<&Text>]| {
            filters.iter().flatten().try_fold(start, |among, filter| select(&among, filter))
        };
        let Some(binding) = self.per_task_binding() else {
            return select(grant.gpus.clone(), &filters);
        };
        let own = self.bound_gpus(binding, index, grant);
        if self.shares_gpus_among_tasks() || !self.confines_tasks {
            return match filters[0] {
                Some(_) => {
                    select(grant.gpus.clone(), &filters).filter(|_| self.shares_gpus_among_tasks())
                }
                None => select(own?, &filters),
            };
        }
        if let Some(own) = own {
            return select(own, &filters);
        }
        // Slurm chooses which GPUs the rank gets, so the only certain result is that the filters leave
        // none.
        let per_task = self.launch.inherited(self.job, "gpus-per-task");
        let each = per_task.and_then(|it| it.value.rsplit(':').next()?.parse().ok());
        let each = each.or(binding.value.contains("single:").then_some(1))?;
        select((0..u32::min(each, 64)).map(GpuIndex).collect(), &filters).filter(Vec::is_empty)
    }

    /// Returns the GPUs that a `--gpu-bind` list gives the rank.
    fn bound_gpus(&self, binding: &Text, index: usize, grant: &Grant) -> Option<Vec<GpuIndex>> {
        let (kind, items) =
            list(without_verbosity(&binding.value).trim_start_matches("gres/gpu:"))?;
        let item = items[index % items.len()];
        let positions: CpuSet = match kind.trim_end_matches("_gpu") {
            "map" => item.parse().ok()?,
            "mask" => CpuSet::from_mask(item).ok()?,
            _ => return None,
        };
        // Slurm falls back on the first GPU where the list names one that the step lacks.
        let named: Vec<GpuIndex> =
            positions.iter().filter_map(|at| grant.gpus.get(at.0 as usize).copied()).collect();
        Some(if named.is_empty() { grant.gpus.iter().copied().take(1).collect() } else { named })
    }
}

/// Returns the GPUs of `among` that a visibility variable selects. The GPU runtimes stop reading it at
/// the first invalid entry.
fn select(among: &[GpuIndex], filter: &Text) -> Option<Vec<GpuIndex>> {
    let value = filter.known()?;
    let is_spelt_out = filter.place.as_ref().is_none_or(|place| !place.text().contains('$'));
    if value.contains(char::is_alphabetic) || (is_spelt_out && ["", "-1"].contains(&value)) {
        // The value is a UUID, or hides the GPUs on purpose.
        return None;
    }
    let gpu = |token: &str| among.get(token.trim().parse::<usize>().ok()?).copied();
    Some(value.split(',').map_while(gpu).collect())
}

pub fn threads_of(rank: &Rank) -> Option<u32> {
    rank.state.exported("OMP_NUM_THREADS")?.known()?.split(',').next()?.parse().ok()
}
