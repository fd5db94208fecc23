//! Finds the faults in a node's placement, whether that is predicted or observed.

use std::collections::HashMap;

use super::Grant;
use super::cores::{CorePool, near_cpus};
use crate::diagnostic::{Finding, Severity, text::count};
use crate::node::{CpuSet, GpuIndex, Topology, ranges};
use crate::slurm::SRUN;

/// One rank's CPUs, GPUs and threads. A field that is `None` is unknown, and causes no finding.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct RankPlacement {
    /// The number by which findings name it.
    pub rank: u32,
    pub cpus: Option<CpuSet>,
    /// The physical GPUs that it sees; empty when its variables select none.
    pub gpus: Option<Vec<GpuIndex>>,
    /// The OpenMP threads that it will start.
    pub threads: Option<u32>,
}

/// A finding describes this many ranks in full, and only lists the rest.
const EXAMPLES: usize = 3;

/// Returns what is wrong with the ranks of one node. The findings have no location in a file.
pub fn judge(topology: &Topology, grant: &Grant, ranks: &[RankPlacement]) -> Vec<Finding> {
    let node = NodePlacement { topology, grant, ranks };
    let findings = [
        node.reserved_core(),
        node.no_visible_gpu(),
        node.far_gpu(),
        node.shared_gpu(),
        node.overlap(),
        node.too_many_threads(),
    ];
    findings.into_iter().flatten().collect()
}

struct NodePlacement<'a> {
    topology: &'a Topology,
    grant: &'a Grant,
    ranks: &'a [RankPlacement],
}

/// A rank whose CPUs and GPUs are both known.
struct KnownRank<'a> {
    rank: u32,
    cpus: &'a CpuSet,
    gpus: &'a [GpuIndex],
    /// The CPUs that are near its GPUs.
    near: CpuSet,
}

impl<'a> KnownRank<'a> {
    fn of(own: &'a RankPlacement, topology: &Topology) -> Option<Self> {
        let (cpus, gpus) = (own.cpus.as_ref()?, own.gpus.as_deref()?);
        Some(Self { rank: own.rank, cpus, gpus, near: near_cpus(topology, gpus) })
    }

    fn has_near_cpus(&self) -> bool {
        self.cpus.intersects(&self.near)
    }
}

impl NodePlacement<'_> {
    fn with_cpus(&self) -> impl Iterator<Item = (u32, &CpuSet)> {
        self.ranks.iter().filter_map(|own| Some((own.rank, own.cpus.as_ref()?)))
    }

    fn reserved_core(&self) -> Option<Finding> {
        let reserved = &self.topology.reserved;
        let (ranks, cpus): (Vec<_>, Vec<_>) =
            self.with_cpus().filter(|(_, cpus)| cpus.intersects(reserved)).unzip();
        let named = cpus.into_iter().collect::<CpuSet>().intersection(reserved);
        let ranks = name_ranks(ranks, "is", "are")?;
        let message = format!("{ranks} bound to CPUs that jobs cannot have: {named}");
        let fix = format!("leave those CPUs out; or {}", use_bind());
        Some(Finding::new("reserved-core", Severity::Error, message, fix))
    }

    fn no_visible_gpu(&self) -> Option<Finding> {
        let granted = self.grant.gpus.len();
        let sees_none =
            |own: &&RankPlacement| granted > 0 && own.gpus.as_ref().is_some_and(Vec::is_empty);
        let ranks = self.ranks.iter().filter(sees_none).map(|own| own.rank);
        let message = format!(
            "{} no GPU: the visibility variables select none of the {} granted on the node",
            name_ranks(ranks, "sees", "see")?,
            count(granted, "GPU")
        );
        let fix = "set only one of ROCR_, HIP_ and CUDA_VISIBLE_DEVICES, to an entry of the list that \
                   Slurm gave the rank; or set none and start the program with `sortie bind --`";
        Some(Finding::new("no-visible-gpu", Severity::Error, message, fix))
    }

    fn far_gpu(&self) -> Option<Finding> {
        let known: Vec<KnownRank> =
            self.ranks.iter().filter_map(|own| KnownRank::of(own, self.topology)).collect();
        let shared = used_twice(known.iter().map(|own| own.cpus));
        // The rule `shared-core` reports a rank that shares all its CPUs with other ranks.
        let is_unbound = |own: &KnownRank| own.has_near_cpus() && own.cpus.is_subset(&shared);
        let all = self.topology.cpus();
        let is_far =
            |own: &KnownRank| !is_unbound(own) && !own.cpus.intersection(&all).is_subset(&own.near);
        let far: Vec<usize> = (0..known.len()).filter(|&at| is_far(&known[at])).collect();
        let is_partly = far.iter().all(|&at| known[at].has_near_cpus());
        let examples = first_few(&far, |&at| {
            let KnownRank { rank, cpus, gpus, near } = &known[at];
            let domains = |cpus| ranges(self.topology.numa_ids(cpus));
            let (own, its, gpus) = (domains(cpus), domains(near), gpu_names(gpus));
            format!("rank {rank} has CPUs {cpus} in NUMA {own} and {gpus} in NUMA {its}")
        });
        let message = format!(
            "{} {}in another NUMA domain than {} GPU: {examples}",
            name_ranks(far.iter().map(|&at| known[at].rank), "runs", "run")?,
            if is_partly { "partly " } else { "" },
            if far.len() == 1 { "its" } else { "their" },
        );
        let (can_move, fix) = self.advice_for_far(&known, &far);
        let severity = if is_partly && !can_move { Severity::Note } else { Severity::Warning };
        Some(Finding::new("far-gpu", severity, message, fix))
    }

    /// Returns whether the planner would place the `far` ranks among `known` better, and the advice.
    fn advice_for_far(&self, known: &[KnownRank], far: &[usize]) -> (bool, String) {
        let cores = |cpus: &CpuSet| self.topology.cores_of(cpus).count();
        let pool = CorePool::new(self.topology, &self.grant.cpus);
        let sample = known[far[0]].cpus;
        let each = cores(sample).min(pool.len() / known.len());
        let gpus: Vec<_> = known.iter().map(|own| own.gpus.to_vec()).collect();
        let distant =
            |(cpus, own): (&CpuSet, &KnownRank)| cores(&cpus.difference(&own.near)).min(each);
        let now: usize = known.iter().map(|own| distant((own.cpus, own))).sum();
        let best =
            (each > 0).then(|| pool.assign(&gpus, each, sample.len().div_ceil(cores(sample))));
        if let Some(best) =
            best.filter(|best| best.iter().zip(known).map(distant).sum::<usize>() < now)
        {
            let moves =
                first_few(far, |&at| format!("rank {} on CPUs {}", known[at].rank, best[at]));
            return (true, format!("a better placement exists ({moves}): {}", use_bind()));
        }
        let advice = if pool.len() < cores(&self.topology.usable_cpus()) {
            "on the cores that the job was granted: request --gres-flags=enforce-binding, or whole nodes".into()
        } else {
            match pool.near_share(&gpus) {
                near if near < each => format!(
                    "for this shape; with --cores-per-rank {near} every rank is near its GPU"
                ),
                _ => "for this shape; start fewer ranks on each node".into(),
            }
        };
        (false, format!("no better placement exists {advice}"))
    }

    fn shared_gpu(&self) -> Option<Finding> {
        let seen: Vec<&Vec<GpuIndex>> =
            self.ranks.iter().map(|own| own.gpus.as_ref()).collect::<Option<_>>()?;
        let users = |gpu: &GpuIndex| seen.iter().filter(|gpus| gpus.contains(gpu)).count();
        let having = |wanted: fn(usize) -> bool| -> Vec<GpuIndex> {
            self.grant.gpus.iter().copied().filter(|gpu| wanted(users(gpu))).collect()
        };
        let (idle, shared) = (having(|users| users == 0), having(|users| users > 1));
        // Ranks that all see the same several GPUs can still pick one each.
        let used = self.grant.gpus.len() - idle.len();
        if idle.is_empty() || seen.iter().filter(|gpus| !gpus.is_empty()).count() <= used {
            return None;
        }
        let shares =
            |own: &&RankPlacement| own.gpus.iter().flatten().any(|gpu| shared.contains(gpu));
        let message = format!(
            "{} {} while {} {}",
            name_ranks(self.ranks.iter().filter(shares).map(|own| own.rank), "shares", "share")?,
            gpu_names(&shared),
            gpu_names(&idle),
            if idle.len() == 1 { "idles" } else { "idle" },
        );
        let fix =
            "give each rank its own GPU by its local rank: start the program with `sortie bind --`";
        Some(Finding::new("shared-gpu", Severity::Warning, message, fix))
    }

    fn overlap(&self) -> Option<Finding> {
        let mut shared = used_twice(self.with_cpus().map(|(_, cpus)| cpus));
        let mut what = "CPUs";
        let granted_cores = self.topology.cores_of(&self.grant.cpus).count();
        if shared.is_empty() {
            // Two ranks on one core's threads are deliberate only when no core is left idle.
            let cores = self.topology.cores.iter();
            let core_of: HashMap<_, _> =
                cores.flat_map(|core| core.iter().map(move |cpu| (cpu, core))).collect();
            let whole =
                |cpus: &CpuSet| cpus.iter().filter_map(|cpu| core_of.get(&cpu).copied()).collect();
            let cores: Vec<CpuSet> = self.with_cpus().map(|(_, cpus)| whole(cpus)).collect();
            let used: CpuSet = cores.iter().collect();
            if cores.len() == self.ranks.len()
                && self.topology.cores_of(&used).count() < granted_cores
            {
                (shared, what) = (used_twice(cores.iter()), "cores while others idle, as CPUs");
            }
        }
        let sharing = self.with_cpus().filter(|(_, cpus)| cpus.intersects(&shared));
        let ranks = name_ranks(sharing.map(|(rank, _)| rank), "shares", "share")?;
        let message = format!("{ranks} {what} {shared}");
        let fix = match self.ranks.len() > self.grant.cpus.len() && !self.grant.cpus.is_empty() {
            true => "start fewer ranks on each node, or ask for more cores",
            false => &use_bind(),
        };
        Some(Finding::new("shared-core", Severity::Warning, message, fix))
    }

    fn too_many_threads(&self) -> Option<Finding> {
        let crowded = self.ranks.iter().filter_map(|own| {
            let (threads, cpus) = (own.threads?, own.cpus.as_ref()?.len());
            (threads as usize > cpus).then_some((own.rank, threads, cpus))
        });
        let (_, threads, cpus) = crowded.clone().next()?;
        let ranks = name_ranks(crowded.map(|(rank, ..)| rank), "starts", "start")?;
        let message = format!("{ranks} {} on {}", count(threads, "thread"), count(cpus, "CPU"));
        let fix =
            format!("set OMP_NUM_THREADS={cpus}, or give each rank {}", count(threads, "CPU"));
        Some(Finding::new("shared-core", Severity::Warning, message, fix))
    }
}

fn use_bind() -> String {
    format!(
        "turn the launcher's binding off ({SRUN} --cpu-bind=none, mpirun --bind-to none) \
         and start the program with `sortie bind --`"
    )
}

/// The CPUs that are in more than one of the sets.
fn used_twice<'a>(sets: impl Iterator<Item = &'a CpuSet>) -> CpuSet {
    let add = |(once, twice): (CpuSet, CpuSet), set| {
        (once.union(set), twice.union(&once.intersection(set)))
    };
    sets.fold(Default::default(), add).1
}

/// Words such as "rank 3 runs", "ranks 0, 7 run" or "ranks 0-63 run". Returns `None` for no rank.
fn name_ranks(
    ranks: impl IntoIterator<Item = u32>,
    singular: &str,
    plural: &str,
) -> Option<String> {
    let mut ranks = Vec::from_iter(ranks);
    ranks.sort_unstable();
    let named = match ranks.len() {
        0 => return None,
        1 => return Some(format!("rank {} {singular}", ranks[0])),
        2..=8 => ranks.iter().map(u32::to_string).collect::<Vec<_>>().join(", "),
        _ => ranges(ranks),
    };
    Some(format!("ranks {named} {plural}"))
}

fn gpu_names(gpus: &[GpuIndex]) -> String {
    let plural = if gpus.len() == 1 { "" } else { "s" };
    format!("GPU{plural} {}", ranges(gpus.iter().map(|gpu| gpu.0)))
}

fn first_few<T>(items: &[T], describe: impl Fn(&T) -> String) -> String {
    let mut parts: Vec<String> = items.iter().take(EXAMPLES).map(describe).collect();
    if items.len() > EXAMPLES {
        parts.push(format!("and {} more", items.len() - EXAMPLES));
    }
    parts.join("; ")
}

impl RankPlacement {
    /// Converts a plan, so that it can be judged like an observed placement.
    pub fn of_plan(plan: &[super::PlannedRank]) -> Vec<Self> {
        let ranks = plan.iter().zip(0..).map(|(placed, rank)| {
            let gpus = (!placed.gpus.is_empty()).then(|| placed.gpus.clone());
            Self { rank, cpus: Some(placed.cpus.clone()), gpus, threads: None }
        });
        ranks.collect()
    }
}
