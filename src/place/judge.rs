//! The one judge of a node's placement, predicted or observed.

use std::collections::HashMap;

use super::Grant;
use super::cores::{Pool, home};
use crate::diagnostic::text::count;
use crate::diagnostic::{Finding, Severity};
use crate::node::{CpuSet, GpuIndex, Topology, ranges};

/// What one rank has. `None` is unknown, and draws no finding.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Seat {
    /// The number by which findings name it.
    pub rank: u32,
    pub cpus: Option<CpuSet>,
    /// The physical GPUs that it sees; empty when its variables select none.
    pub gpus: Option<Vec<GpuIndex>>,
    /// The OpenMP threads that it will start.
    pub threads: Option<u32>,
}

const USE_BIND: &str = "turn the launcher's binding off (srun --cpu-bind=none, mpirun --bind-to none) and start the program with `sortie bind --`";

/// The ranks spelt out in one finding; the rest are named only.
const EXAMPLES: usize = 3;

/// What is wrong with the ranks of one node. The findings have no place in a file.
pub fn judge(topology: &Topology, grant: &Grant, seats: &[Seat]) -> Vec<Finding> {
    let node = Node { topology, grant, seats };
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

struct Node<'a> {
    topology: &'a Topology,
    grant: &'a Grant,
    seats: &'a [Seat],
}

/// A rank whose CPUs and GPUs are both known.
struct Located<'a> {
    seat: &'a Seat,
    cpus: &'a CpuSet,
    gpus: &'a [GpuIndex],
    /// The CPUs that are near its GPUs.
    home: CpuSet,
}

impl<'a> Located<'a> {
    fn of(seat: &'a Seat, topology: &Topology) -> Option<Self> {
        let (cpus, gpus) = (seat.cpus.as_ref()?, seat.gpus.as_deref()?);
        Some(Self { seat, cpus, gpus, home: home(topology, gpus) })
    }

    fn has_near_cpus(&self) -> bool {
        self.cpus.intersects(&self.home)
    }
}

impl Node<'_> {
    fn with_cpus(&self) -> impl Iterator<Item = (&Seat, &CpuSet)> {
        self.seats.iter().filter_map(|seat| Some((seat, seat.cpus.as_ref()?)))
    }

    fn reserved_core(&self) -> Option<Finding> {
        let reserved = &self.topology.reserved;
        let (seats, cpus): (Vec<_>, Vec<_>) =
            self.with_cpus().filter(|(_, cpus)| cpus.intersects(reserved)).unzip();
        let named = cpus.into_iter().collect::<CpuSet>().intersection(reserved);
        let message = format!(
            "{} bound to CPUs that jobs cannot have: {named}",
            subject(&seats, "is", "are")?
        );
        let fix = format!("leave those CPUs out; or {USE_BIND}");
        Some(Finding::new("reserved-core", Severity::Error, message, fix))
    }

    fn no_visible_gpu(&self) -> Option<Finding> {
        let granted = self.grant.gpus.len();
        let is_blind = |seat: &&Seat| granted > 0 && seat.gpus.as_ref().is_some_and(Vec::is_empty);
        let seats: Vec<_> = self.seats.iter().filter(is_blind).collect();
        let message = format!(
            "{} no GPU: the visibility variables select none of the {} granted on the node",
            subject(&seats, "sees", "see")?,
            count(granted, "GPU")
        );
        let fix = "set only one of ROCR_, HIP_ and CUDA_VISIBLE_DEVICES, to an entry of the list that \
                   Slurm gave the rank; or set none and start the program with `sortie bind --`";
        Some(Finding::new("no-visible-gpu", Severity::Error, message, fix))
    }

    fn far_gpu(&self) -> Option<Finding> {
        let known: Vec<Located> =
            self.seats.iter().filter_map(|seat| Located::of(seat, self.topology)).collect();
        let shared = twice_used(known.iter().map(|own| own.cpus));
        // A rank that roams over the node with the others is a matter for `shared-core`.
        let roams = |own: &Located| own.has_near_cpus() && own.cpus.is_subset(&shared);
        let all = self.topology.cpus();
        let is_far =
            |own: &Located| !roams(own) && !own.cpus.intersection(&all).is_subset(&own.home);
        let far: Vec<usize> = (0..known.len()).filter(|&at| is_far(&known[at])).collect();
        let is_partly = far.iter().all(|&at| known[at].has_near_cpus());
        let examples = first_few(&far, |&at| {
            let Located { seat, cpus, gpus, home } = &known[at];
            let domains = |cpus| ranges(self.topology.numa_ids(cpus));
            let (own, its) = (domains(cpus), domains(home));
            format!(
                "rank {} has CPUs {cpus} in NUMA {own} and {} in NUMA {its}",
                seat.rank,
                gpu_names(gpus)
            )
        });
        let seats: Vec<_> = far.iter().map(|&at| known[at].seat).collect();
        let message = format!(
            "{} {}in another NUMA domain than {} GPU: {examples}",
            subject(&seats, "runs", "run")?,
            if is_partly { "partly " } else { "" },
            if seats.len() == 1 { "its" } else { "their" },
        );
        let (can_move, fix) = self.advice_for_far(&known, &far);
        let severity = if is_partly && !can_move { Severity::Note } else { Severity::Warning };
        Some(Finding::new("far-gpu", severity, message, fix))
    }

    /// Whether the planner would do better by the `far` ones among `known`, and what to do.
    fn advice_for_far(&self, known: &[Located], far: &[usize]) -> (bool, String) {
        let cores = |cpus: &CpuSet| self.topology.cores_of(cpus).count();
        let pool = Pool::new(self.topology, &self.grant.cpus);
        let sample = known[far[0]].cpus;
        let each = cores(sample).min(pool.len() / known.len());
        let gpus: Vec<_> = known.iter().map(|own| own.gpus.to_vec()).collect();
        let distant =
            |(cpus, own): (&CpuSet, &Located)| cores(&cpus.difference(&own.home)).min(each);
        let now: usize = known.iter().map(|own| distant((own.cpus, own))).sum();
        let best =
            (each > 0).then(|| pool.assign(&gpus, each, sample.len().div_ceil(cores(sample))));
        if let Some(best) =
            best.filter(|best| best.iter().zip(known).map(distant).sum::<usize>() < now)
        {
            let moves =
                first_few(far, |&at| format!("rank {} on CPUs {}", known[at].seat.rank, best[at]));
            return (true, format!("a better placement exists ({moves}): {USE_BIND}"));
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
            self.seats.iter().map(|seat| seat.gpus.as_ref()).collect::<Option<_>>()?;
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
        let shares = |seat: &&Seat| seat.gpus.iter().flatten().any(|gpu| shared.contains(gpu));
        let message = format!(
            "{} {} while {} {}",
            subject(&self.seats.iter().filter(shares).collect::<Vec<_>>(), "shares", "share")?,
            gpu_names(&shared),
            gpu_names(&idle),
            if idle.len() == 1 { "idles" } else { "idle" },
        );
        let fix =
            "give each rank its own GPU by its local rank: start the program with `sortie bind --`";
        Some(Finding::new("shared-gpu", Severity::Warning, message, fix))
    }

    fn overlap(&self) -> Option<Finding> {
        let mut shared = twice_used(self.with_cpus().map(|(_, cpus)| cpus));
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
            if cores.len() == self.seats.len()
                && self.topology.cores_of(&used).count() < granted_cores
            {
                (shared, what) = (twice_used(cores.iter()), "cores while others idle, as CPUs");
            }
        }
        let seats: Vec<_> = self
            .with_cpus()
            .filter(|(_, cpus)| cpus.intersects(&shared))
            .map(|(seat, _)| seat)
            .collect();
        let message = format!("{} {what} {shared}", subject(&seats, "shares", "share")?);
        let fix = match self.seats.len() > self.grant.cpus.len() && !self.grant.cpus.is_empty() {
            true => "start fewer ranks on each node, or ask for more cores",
            false => USE_BIND,
        };
        Some(Finding::new("shared-core", Severity::Warning, message, fix))
    }

    fn too_many_threads(&self) -> Option<Finding> {
        let is_crowded =
            |(seat, cpus): &(&Seat, &CpuSet)| seat.threads.unwrap_or(0) as usize > cpus.len();
        let (seats, cpus): (Vec<_>, Vec<_>) = self.with_cpus().filter(is_crowded).unzip();
        let (threads, cpus) = (seats.first()?.threads?, cpus[0].len());
        let message = format!(
            "{} {} on {}",
            subject(&seats, "starts", "start")?,
            count(threads, "thread"),
            count(cpus, "CPU")
        );
        let fix =
            format!("set OMP_NUM_THREADS={cpus}, or give each rank {}", count(threads, "CPU"));
        Some(Finding::new("shared-core", Severity::Warning, message, fix))
    }
}

/// The CPUs that are in more than one of the sets.
fn twice_used<'a>(sets: impl Iterator<Item = &'a CpuSet>) -> CpuSet {
    let add = |(once, twice): (CpuSet, CpuSet), set| {
        (once.union(set), twice.union(&once.intersection(set)))
    };
    sets.fold(Default::default(), add).1
}

/// "rank 3 runs", "ranks 0, 7 run", "ranks 0-63 run"; `None` for no rank.
fn subject(seats: &[&Seat], singular: &str, plural: &str) -> Option<String> {
    let mut ranks: Vec<u32> = seats.iter().map(|seat| seat.rank).collect();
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

impl Seat {
    /// The seats of a plan, to be judged like any other.
    pub fn of_plan(plan: &[super::Placed]) -> Vec<Self> {
        let seat = |(placed, rank): (&super::Placed, u32)| Self {
            rank,
            cpus: Some(placed.cpus.clone()),
            gpus: (!placed.gpus.is_empty()).then(|| placed.gpus.clone()),
            threads: None,
        };
        plan.iter().zip(0..).map(seat).collect()
    }
}
