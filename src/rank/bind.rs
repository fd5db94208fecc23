//! Decides this rank's placement from the node's hardware and what the job was granted, and applies it.

use std::num::NonZeroU32;

use super::cpus::CpuGrant;
use super::gpus::{self, GpuAccess};
use super::observe::RankContext;
use super::{RankIdentity, caches, framework, kernel};
use crate::diagnostic::text::count;
use crate::diagnostic::{Error, OkOrLog, Result, console};
use crate::host::Environment;
use crate::job::names::WORKER_CPUS;
use crate::node::{CpuSet, Gpu, GpuIndex, GpuToken, Topology};
use crate::place::{Demand, Grant, plan};
use crate::shape::Framework;
use crate::site::{BindingPolicy, NicPolicy};
use crate::slurm::variable;

/// The options of `sortie bind`.
#[derive(Debug, Clone, Default, clap::Args)]
#[command(about = None, long_about = None)]
pub struct BindOptions {
    /// GPUs for each rank; 0 leaves them alone [default: 1]
    #[arg(long, value_name = "N")]
    pub gpus_per_rank: Option<u32>,
    /// Cores for each rank [default: Slurm's --cpus-per-task, else an equal share]
    #[arg(long, value_name = "N")]
    pub cores_per_rank: Option<NonZeroU32>,
    /// Hardware threads to use on each core
    #[arg(long, value_name = "N")]
    pub threads_per_core: Option<NonZeroU32>,
    /// The CPUs of each local rank in turn, such as "48-55 56-63", in place of computed ones
    #[arg(long, value_name = "LISTS", value_delimiter = ' ', conflicts_with = "cores_per_rank")]
    pub cores: Vec<CpuSet>,
    /// Under torch or jax, a rank sees all the node's GPUs, and gets RANK, MASTER_ADDR and the like [default: mpi]
    #[arg(long, value_name = "NAME")]
    pub framework: Option<Framework>,
    /// The processes that this rank's launcher will start, among which its cores are divided
    #[arg(long, hide = true)]
    pub workers: Option<NonZeroU32>,
    /// Set only the framework's variables
    #[arg(long, hide = true)]
    pub variables_only: bool,
    /// Print no warning about what could not be bound; `sortie where` still shows it
    #[arg(long)]
    pub quiet: bool,
}

/// What one rank is to change. Without `cpus`, it keeps the inherited affinity.
#[derive(Debug, Default)]
struct Decision {
    cpus: Option<CpuSet>,
    variables: Vec<(String, String)>,
    remarks: Vec<Error>,
}

/// This variable passes the warning of `bind --quiet` to `where`, and so into a run's record.
pub(super) const REMARK: &str = "SORTIE_BIND_REMARK";

/// Sets this process's affinity and memory policy, and returns the environment for its program. The
/// program must run whatever goes wrong, so the first rank only warns of what could not be done.
pub fn bind(options: &BindOptions, site: &BindingPolicy, inherited: &Environment) -> Environment {
    let mut environment = inherited.without(|name| name == REMARK);
    let introduction = introduce(options, &mut environment).err();
    caches::place(options, site, &mut environment);
    if options.variables_only {
        introduction.iter().for_each(console::warn);
        return environment;
    }
    let (mut remarks, is_in_one_domain) = apply(options, site, &mut environment)
        .unwrap_or_else(|reason| (vec![reason.within("sortie bind changes nothing")], false));
    if let Some(policy) = site.nic_policy.as_ref().filter(|_| !is_in_one_domain)
        && let Some(anywhere) = &policy.anywhere
        && environment.get(&policy.variable).is_none_or(|value| value == policy.near_cores)
    {
        // MPI would abort on the inherited value, which a site's modules can set.
        environment.set(&policy.variable, anywhere);
    }
    remarks.splice(..0, introduction);
    match remarks.first() {
        Some(remark) if options.quiet => environment.set(REMARK, remark.to_string()),
        Some(_) if RankIdentity::rank_in(inherited) == 0 => remarks.iter().for_each(console::warn),
        _ => {}
    }
    environment
}

/// Sets the variables of the framework. They do not depend on the hardware, which may be unreadable.
fn introduce(options: &BindOptions, environment: &mut Environment) -> Result<()> {
    let Some(framework) = options.framework.filter(|it| it.picks_gpu()) else { return Ok(()) };
    let launch = RankIdentity::of(environment)
        .map_err(|error| error.within("sortie bind cannot tell this rank its number"))?;
    let granted = gpus::slurm_count(&launch, environment);
    let each = options.gpus_per_rank.unwrap_or(1);
    let (ranks, cores_per_rank) = (launch.local_ranks, None);
    let demand = Demand { ranks, gpus_per_rank: each, cores_per_rank, threads_per_core: 1 };
    let own = match granted {
        0 if ranks == 1 && each > 1 => 0..each as usize,
        _ => demand.gpu_positions(launch.local_rank, granted),
    };
    let mut variables = framework::variables(framework, &launch, own, environment);
    // deepspeed does not replace this one.
    variables.extend(options.workers.map(|each| ("LOCAL_WORLD_SIZE".into(), each.to_string())));
    variables.into_iter().for_each(|(name, value)| environment.set(name, value));
    Ok(())
}

/// Returns what could not be done, and whether the rank's CPUs now lie in one NUMA domain.
fn apply(
    options: &BindOptions,
    site: &BindingPolicy,
    environment: &mut Environment,
) -> Result<(Vec<Error>, bool)> {
    let RankContext { launch, topology, cpus, access, shortfall, .. } =
        RankContext::of(environment)?;
    if let Some(reason) = shortfall {
        return Err(Error::new(reason));
    }
    let rank = Binder { topology: &topology, launch, access, options, environment };
    let of_workers = options.workers.and_then(|workers| rank.of_workers(workers.get(), &cpus));
    let Decision { mut cpus, mut variables, remarks } = rank.decide(cpus);
    if let Some(lists) = of_workers {
        let listed = Vec::from_iter(lists.iter().map(CpuSet::to_string)).join(" ");
        variables.push((WORKER_CPUS.into(), listed));
        cpus = Some(lists.iter().collect());
    }
    let mut own = kernel::affinity(None).ok_or_log();
    if let Some(cpus) = cpus {
        match kernel::set_affinity(&cpus) {
            Ok(()) => {
                own = Some(cpus.clone());
                // OMP_PROC_BIND stays unset: it holds the first thread to one core, which each later
                // thread and child process then inherits.
                if rank.environment.get("OMP_NUM_THREADS").is_none() {
                    variables.push(("OMP_NUM_THREADS".into(), cpus.len().to_string()));
                }
                variables.extend(site.nic_policy.iter().filter_map(|it| rank.nic(it, &cpus)));
                if site.local_memory {
                    kernel::allocate_locally();
                }
            }
            Err(error) => console::warn(
                &error.within(format!("rank {} cannot have CPUs {cpus}", launch.rank)),
            ),
        }
    }
    variables.into_iter().for_each(|(name, value)| environment.set(name, value));
    Ok((remarks, own.is_some_and(|cpus| topology.numa_of(&cpus).count() == 1)))
}

struct Binder<'a> {
    topology: &'a Topology,
    launch: RankIdentity,
    access: GpuAccess,
    options: &'a BindOptions,
    environment: &'a Environment,
}

impl Binder<'_> {
    fn decide(&self, cpus: CpuGrant) -> Decision {
        let mut decision = Decision::default();
        let granted = self.access.granted(&self.launch, self.environment);
        let is_per_rank = gpus::is_per_rank(granted.len(), &self.launch, self.environment);
        let gpus_per_rank =
            if is_per_rank { 0 } else { self.gpus_per_rank(granted.len(), &mut decision) };
        let ranks = self.launch.local_ranks;
        let demand = Demand { ranks, gpus_per_rank, cores_per_rank: None, threads_per_core: 1 };
        let own = &granted[demand.gpu_positions(self.launch.local_rank, granted.len())];
        if !own.is_empty() {
            let seen = if self.options.framework.is_some_and(Framework::picks_gpu) {
                &granted
            } else {
                own
            };
            let tokens: Vec<&GpuToken> = seen.iter().map(|(token, _)| token).collect();
            let visibility = self.access.visibility(&tokens, self.environment).into_iter();
            decision.variables.extend(visibility.map(|(name, value)| (name.to_owned(), value)));
        }
        let chosen = match cpus {
            CpuGrant::Unknown(reason) => Err(reason),
            CpuGrant::Common(cpus, remark) => {
                decision.remarks.extend(remark);
                match self.options.cores.is_empty() {
                    false => self.listed(&cpus),
                    true if is_per_rank && self.is_bound_by_slurm() => {
                        Err(Error::new(PER_RANK).hint(PER_NODE))
                    }
                    true => self.planned(cpus, granted, demand),
                }
            }
        };
        let far = || error!("{PER_RANK}, so their cores may be far from them");
        match &chosen {
            Ok(_) if is_per_rank => decision.remarks.push(far().hint(PER_NODE)),
            Ok(_) => {}
            Err(why) => {
                decision.remarks.push(why.clone().within("sortie bind keeps the inherited CPUs"))
            }
        }
        Decision { cpus: chosen.ok(), ..decision }
    }

    /// The CPUs that each of this rank's `workers` would get as a rank of its own, if all get some.
    fn of_workers(&self, workers: u32, cpus: &CpuGrant) -> Option<Vec<CpuSet>> {
        let share = |cores: NonZeroU32| NonZeroU32::new(cores.get() / workers);
        let options = BindOptions {
            gpus_per_rank: self.options.gpus_per_rank.map(|gpus| gpus.min(1)),
            cores_per_rank: self
                .options
                .cores_per_rank
                .map_or(Some(None), |it| share(it).map(Some))?,
            ..self.options.clone()
        };
        let of_worker = |local_rank| {
            let launch = RankIdentity { local_rank, local_ranks: workers, ..self.launch };
            let access = self.access.clone();
            Binder { launch, access, options: &options, ..*self }.decide(cpus.clone()).cpus
        };
        (0..workers).map(of_worker).collect()
    }

    fn is_bound_by_slurm(&self) -> bool {
        self.environment.get(variable::CPU_BIND_LIST).is_some_and(|list| list.contains(','))
    }

    fn gpus_per_rank(&self, granted: usize, decision: &mut Decision) -> u32 {
        let per_task =
            || self.environment.get(variable::GPUS_PER_TASK)?.rsplit(':').next()?.parse().ok();
        let wanted: u32 = self.options.gpus_per_rank.or_else(per_task).unwrap_or(1);
        let fitting = (granted as u32 / self.launch.local_ranks).max(1).min(granted as u32);
        if wanted > fitting && self.options.gpus_per_rank.is_some() {
            let (ranks, granted) = (count(self.launch.local_ranks, "rank"), count(granted, "GPU"));
            let problem =
                format!("{ranks} with {} each cannot fit on {granted}", count(wanted, "GPU"));
            decision.remarks.push(Error::new(problem).hint(format!("each rank gets {fitting}")));
        }
        wanted.min(fitting)
    }

    fn listed(&self, granted: &CpuSet) -> Result<CpuSet> {
        let (lists, ranks) = (&self.options.cores, self.launch.local_ranks as usize);
        let lists: Vec<_> = lists.iter().filter(|list| !list.is_empty()).take(ranks).collect();
        if lists.len() < ranks {
            let (lists, ranks) = (count(lists.len(), "core list"), count(ranks, "rank"));
            let problem = format!("there are {lists} for {ranks}");
            return Err(Error::new(problem).hint("give one list for each rank of a node"));
        }
        let outside = lists.iter().copied().collect::<CpuSet>().difference(granted);
        if !outside.is_empty() {
            let problem = format!("the core lists name CPUs that were not granted: {outside}");
            let hint = format!("the ranks hold CPUs {granted}; fixed lists need whole nodes");
            return Err(Error::new(problem).hint(hint));
        }
        let own = lists[self.launch.local_rank as usize];
        let threads = self.options.threads_per_core.map_or(1, |threads| threads.get() as usize);
        let siblings = self.topology.cores_of(own).flat_map(|core| core.iter().take(threads));
        let with_siblings = own.union(&siblings.collect()).intersection(granted);
        Ok(if threads > 1 { with_siblings } else { own.clone() })
    }

    fn planned(&self, cpus: CpuSet, gpus: Vec<(GpuToken, Gpu)>, demand: Demand) -> Result<CpuSet> {
        let mut topology = self.topology.clone();
        // A slice of a GPU is planned for as one more GPU in the same place.
        let mut index_of = |gpu: Gpu| {
            if self.topology.gpus.contains(&gpu) {
                return gpu.index;
            }
            let index = GpuIndex(topology.gpus.len() as u32);
            topology.gpus.push(Gpu { index, ..gpu });
            index
        };
        let grant = Grant { cpus, gpus: gpus.into_iter().map(|(_, gpu)| index_of(gpu)).collect() };
        let own = |topology: &Topology, cores_per_rank, threads_per_core| -> Result<CpuSet> {
            let demand = Demand { cores_per_rank, threads_per_core, ..demand };
            Ok(plan(topology, &grant, demand)?.swap_remove(self.launch.local_rank as usize).cpus)
        };
        let most_threads = topology.threads_per_core() as u32;
        let threads = self.options.threads_per_core.map(|threads| threads.get().min(most_threads));
        if let Some(cores) = self.options.cores_per_rank {
            return own(&topology, Some(cores.get()), threads.unwrap_or(1));
        }
        // Slurm and OpenMP count threads, which are spread over as many cores as are available.
        let with_cpus = |cpus: u32| {
            let mut choices = threads.unwrap_or(1)..=threads.unwrap_or(most_threads);
            choices.find_map(|threads| own(&topology, Some(cpus.div_ceil(threads)), threads).ok())
        };
        let per_task =
            self.environment.get(variable::CPUS_PER_TASK).and_then(|cpus| cpus.parse().ok());
        let share = || {
            // Every rank's share has the same size, so all decide alike.
            let share = own(&topology, None, threads.unwrap_or(1))?;
            let wanted = super::openmp::threads(self.environment);
            let cores = topology.cores_of(&share).count() as u32 * threads.unwrap_or(1);
            Ok(wanted.filter(|wanted| *wanted > cores).and_then(with_cpus).unwrap_or(share))
        };
        per_task.and_then(with_cpus).map_or_else(share, Ok).or_else(|error: Error| {
            // With more ranks than cores, each rank takes hardware threads instead.
            let cores =
                topology.cores.iter().flat_map(CpuSet::iter).map(|cpu| CpuSet::from_iter([cpu]));
            let by_thread = Topology { cores: cores.collect(), ..topology.clone() };
            own(&by_thread, None, 1).map_err(|_| error)
        })
    }

    /// The setting that chooses the rank's NIC. MPI aborts on a policy that it cannot meet, so none is
    /// set then.
    fn nic(&self, policy: &NicPolicy, cpus: &CpuSet) -> Option<(String, String)> {
        if self.environment.get(&policy.variable).is_some() {
            return None;
        }
        let is_switched_on = |switch: &String| self.environment.get(switch) == Some("1");
        let by_gpu = policy.gpu_switch.as_ref().is_none_or(is_switched_on)
            && self.options.gpus_per_rank != Some(0)
            && !self.access.granted(&self.launch, self.environment).is_empty();
        let by_cores = || (self.topology.numa_of(cpus).count() == 1).then_some(&policy.near_cores);
        let value = policy.near_gpu.as_ref().filter(|_| by_gpu).or_else(by_cores)?;
        Some((policy.variable.clone(), value.clone()))
    }
}

const PER_RANK: &str = "the ranks already have their own GPUs";
const PER_NODE: &str =
    "ask for GPUs with --gpus-per-node, and neither --gpus-per-task, --gpu-bind nor a wrapper";
