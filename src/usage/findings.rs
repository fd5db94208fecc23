//! What a job held and did not use, with the flags for the next run. Each rule is a pure function.
//!
//! The thresholds for memory, time and cores follow Princeton's Jobstats. No rule praises high use,
//! since a kernel or a rank that only waits is busy too.

use super::text::{brief, bytes, percent};
use super::{GpuContact, GpuUse, Measurements, NodeUse};
use crate::check::Rule;
use crate::diagnostic::text::{count, shortened};
use crate::diagnostic::{Finding, Severity};
use crate::shape::{JobHost, Memory, Request, TimeLimit};
use crate::slurm::hostlist;

/// The rules that judge a run by its use.
const RULES: [Rule; 6] = [
    Rule::IdleGpu,
    Rule::IdleNode,
    Rule::IdleCores,
    Rule::MemoryNearLimit,
    Rule::OversizedRequest,
    Rule::Stalled,
];

/// A shorter run is a test, or has only begun. A GPU that never worked is named sooner.
const LEAST_SECONDS: f64 = 300.0;
const LEAST_GPU_SECONDS: f64 = 60.0;
const IDLE_GPU_PERCENT: f64 = 1.0;
/// Less than this share of one core is the polling of a launcher or a shell.
const IDLE_NODE_CORES: f64 = 0.02;
const IDLE_CORES_SHARE: f64 = 0.65;
const NEAR_LIMIT_SHARE: f64 = 0.9;
const OVERSIZED_MEMORY_SHARE: f64 = 0.7;
/// From so many seconds on, a run is oversized if it used less than that share of its time limit.
const OVERSIZED_TIME: [(f64, f64); 2] = [(LEAST_SECONDS, 0.1), (900.0, 0.6)];
/// The next run may need somewhat more than this one.
const MARGIN: f64 = 1.25;
/// A driver keeps less than this on a GPU that no process uses.
const DRIVERS_MEMORY: u64 = 1 << 30;

/// What the rules know beside the measurements.
pub struct UsageContext<'a> {
    pub request: &'a Request,
    pub host: JobHost,
    pub is_script: bool,
    pub is_running: bool,
    /// It did all its work in one attempt, so what it needed is known.
    pub is_complete: bool,
    /// Its ranks were seen to get the same GPU.
    pub ranks_share_gpu: bool,
    pub stop_if_idle: Option<TimeLimit>,
    /// `stop_if_idle` has ended it.
    pub was_stopped: bool,
}

struct Judge<'a> {
    measured: &'a Measurements,
    context: &'a UsageContext<'a>,
    seconds: f64,
}

impl Measurements {
    pub fn findings(&self, context: &UsageContext) -> Vec<Finding> {
        let judge = Judge { measured: self, context, seconds: self.seconds };
        let mut findings = Vec::from_iter(judge.stalled().into_iter().chain(judge.idle_gpus()));
        if self.seconds >= LEAST_SECONDS {
            let later = [
                judge.idle_nodes(),
                judge.idle_cores(),
                judge.memory_near_limit(),
                judge.oversized(),
            ];
            findings.extend(later.into_iter().flatten());
        }
        findings
    }
}

/// The names of the rules on use that `is_allowed`, for a run's record.
pub fn allowed(is_allowed: impl Fn(Rule) -> bool) -> Vec<String> {
    RULES.into_iter().filter(|rule| is_allowed(*rule)).map(|rule| rule.to_string()).collect()
}

fn warning(rule: Rule, message: String, fix: String) -> Option<Finding> {
    Some(Finding::new(rule.as_str(), Severity::Warning, message, fix))
}

fn duration(seconds: f64) -> TimeLimit {
    TimeLimit::from_seconds(seconds as u64)
}

fn hosts<'a>(nodes: impl IntoIterator<Item = &'a &'a NodeUse>) -> String {
    shortened(&hostlist::fold(nodes.into_iter().map(|node| &node.host)), 80)
}

/// A value for `--memory` of at least `bytes`, in round numbers.
fn memory_flag(bytes: f64) -> Memory {
    let mebibytes = (bytes / f64::from(1 << 20)).ceil() as u64;
    Memory::from_mebibytes(mebibytes.max(1).next_multiple_of(if mebibytes > 2048 {
        1024
    } else {
        128
    }))
}

impl Judge<'_> {
    /// Such as "in its 12m", or "in its first 12m" while it runs.
    fn period(&self) -> String {
        let first = if self.context.is_running { "first " } else { "" };
        format!("in its {first}{}", duration(self.seconds))
    }

    /// What giving up `number` of `what` would save.
    fn saving(&self, number: usize, what: &str) -> String {
        let hours = brief(number as f64 * self.seconds / 3600.0);
        let so_far = if self.context.is_running { " so far" } else { "" };
        let is_charged_whole =
            what != "node" && self.measured.nodes.iter().all(|node| node.is_whole);
        let condition = if is_charged_whole { " in a partition that shares its nodes" } else { "" };
        format!("that would have saved {hours} {what}-hours{so_far}{condition}")
    }

    /// Whether `gpu` was idle, or `None` if that is unknown.
    fn is_idle(&self, gpu: &GpuUse) -> Option<bool> {
        let busy = gpu.busy.over(self.seconds)?;
        Some(!gpu.has_worked || (busy < IDLE_GPU_PERCENT && self.seconds >= LEAST_SECONDS))
    }

    /// The positions of the idle GPUs of `node`. Where it shares them, the idle ones may be another run's.
    fn idle_gpus_of(&self, node: &NodeUse) -> Vec<usize> {
        let idle = (0..node.gpus.len()).filter(|at| self.is_idle(&node.gpus[*at]) == Some(true));
        let idle = Vec::from_iter(idle);
        if node.shares_gpus && idle.len() < node.gpus.len() { Vec::new() } else { idle }
    }

    fn idle_gpus(&self) -> Option<Finding> {
        let UsageContext { request, host, is_script, .. } = self.context;
        if self.seconds < LEAST_GPU_SECONDS || (!host.is_batch() && request.gpus_per_node == 0) {
            return None;
        }
        let nodes = &self.measured.nodes;
        let affected = Vec::from_iter(nodes.iter().filter(|it| !self.idle_gpus_of(it).is_empty()));
        let (first, all) = (*affected.first()?, self.measured.gpus().count());
        let idle: usize = affected.iter().map(|node| self.idle_gpus_of(node).len()).sum();
        let which = match (idle, all) {
            (1, 1) => "its GPU was".into(),
            _ if idle == all => format!("all its {all} GPUs were"),
            _ => {
                let positions = self.idle_gpus_of(first).into_iter().map(|at| at.to_string());
                let positions = Vec::from_iter(positions).join(", ");
                let others = match affected.len() {
                    1 => String::new(),
                    more => format!(", and some on {}", count(more - 1, "other node")),
                };
                let verb = if idle == 1 { "was" } else { "were" };
                format!(
                    "{idle} of its {all} GPUs (GPU {positions} on {}{others}) {verb}",
                    first.host
                )
            }
        };
        let in_use = |node: &NodeUse| node.gpus.len() - self.idle_gpus_of(node).len();
        let (most_used, working) = (
            nodes.iter().map(in_use).max().unwrap_or(0),
            nodes.iter().filter(|node| in_use(node) > 0).count(),
        );
        let less = match most_used {
            0 if *is_script => "take the GPUs out of the script's directives".into(),
            0 => "ask for no GPU, with `--gpus-per-rank 0`".into(),
            _ if working < nodes.len() => {
                format!("ask for `--nodes {working} --gpus-per-node {most_used}`")
            }
            _ => format!("ask for `--gpus-per-node {most_used}`"),
        };
        let (cause, remedy) = self.cause_of_idle_gpus(first);
        let fix = match all.saturating_sub(most_used * working) {
            0 => remedy,
            saved => format!("{remedy}, or {less}; {}", self.saving(saved, "GPU")),
        };
        warning(Rule::IdleGpu, format!("{which} idle {}{cause}", self.period()), fix)
    }

    /// Joins the idle GPUs of `node` with what its processes did. Returns the cause and its remedy.
    fn cause_of_idle_gpus(&self, node: &NodeUse) -> (String, String) {
        const OWN_GPU: &str =
            "give each rank the GPU of its local rank, as `srun sortie bind -- PROGRAM` does";
        let idle = self.idle_gpus_of(node);
        let busy = Vec::from_iter((0..node.gpus.len()).filter(|at| !idle.contains(at)));
        let program = node.program.as_ref().map_or("the program".into(), |it| format!("`{it}`"));
        let holds_memory = idle.iter().any(|at| node.gpus[*at].peak_memory > Some(DRIVERS_MEMORY));
        let (cause, remedy) = match (&busy[..], node.gpu_contact) {
            ([], _) if node.most_processes == 0 && self.measured.nodes.len() > 1 => (
                format!(": nothing was started on {}", node.host),
                "start the program on every node, with `srun`",
            ),
            ([], _) if holds_memory => (
                format!(": {program} held memory there and hardly computed"),
                "see what it waits for, such as its input or another rank",
            ),
            ([], GpuContact::None) => (
                format!(": {program} ran no GPU code, and loaded no GPU's library"),
                "use a build for GPUs (`sortie inspect PROGRAM` tells)",
            ),
            ([], GpuContact::Library) => (
                format!(": {program} loaded a GPU's library, but opened no GPU"),
                "switch the GPU on in the program's options, and see whether its output says that it found none",
            ),
            ([only], _) if self.is_known(&node.gpus[*only]) => {
                match node.gpus[*only].most_processes {
                    Some(processes @ 2..) => {
                        (format!(": {processes} processes all chose GPU {only}"), OWN_GPU)
                    }
                    _ if self.context.ranks_share_gpu => {
                        (format!(": the ranks all chose GPU {only}"), OWN_GPU)
                    }
                    None if self.context.request.ranks_per_node > 1 && node.most_processes > 1 => (
                        format!(
                            ": only GPU {only} worked, so the ranks have most likely all chosen it"
                        ),
                        OWN_GPU,
                    ),
                    _ => {
                        (format!(": {program} used GPU {only} alone"), "start a rank for each GPU")
                    }
                }
            }
            _ => (String::new(), "give each GPU work"),
        };
        (cause, remedy.into())
    }

    fn is_known(&self, gpu: &GpuUse) -> bool {
        self.is_idle(gpu).is_some()
    }

    fn is_idle_node(&self, node: &NodeUse) -> bool {
        let has_idle_gpus = node
            .gpus
            .iter()
            .all(|gpu| self.is_idle(gpu).unwrap_or(node.gpu_contact != GpuContact::Device));
        node.busy_cores(self.seconds).is_some_and(|cores| cores < IDLE_NODE_CORES)
            && node.io_seconds < self.seconds / 10.0
            && has_idle_gpus
    }

    fn idle_nodes(&self) -> Option<Finding> {
        let nodes = &self.measured.nodes;
        let mut idle = Vec::from_iter(nodes.iter().filter(|node| self.is_idle_node(node)));
        // A job that does nothing anywhere has stalled, and only its empty nodes were never needed.
        if idle.len() == nodes.len() {
            idle.retain(|node| node.most_processes == 0);
            idle.drain(..usize::from(idle.len() == nodes.len()).min(idle.len()));
        }
        idle.first()?;
        let (cause, remedy) = match idle.iter().all(|node| node.most_processes == 0) {
            true => (": nothing was started there", "start the program on every node, with `srun`"),
            false => (", although it had processes there", "give the ranks on every node work"),
        };
        let message = format!(
            "it left {} of its {} nodes ({}) idle {}{cause}",
            idle.len(),
            nodes.len(),
            hosts(&idle),
            self.period()
        );
        let (needed, saving) = (nodes.len() - idle.len(), self.saving(idle.len(), "node"));
        warning(
            Rule::IdleNode,
            message,
            format!("{remedy}, or ask for `--nodes {needed}`; {saving}"),
        )
    }

    /// A job with GPUs needs its cores only to feed them. Otherwise cores count as idle if no phase used them.
    fn idle_cores(&self) -> Option<Finding> {
        let (nodes, request) = (&self.measured.nodes, self.context.request);
        let is_sampled = |node: &NodeUse| node.busy_cores(self.seconds).is_some();
        if request.gpus_per_node > 0
            || self.measured.gpus().next().is_some()
            || !nodes.iter().all(is_sampled)
        {
            return None;
        }
        let busiest = nodes.iter().max_by(|a, b| a.most_cores.total_cmp(&b.most_cores))?;
        let held = nodes.iter().map(|node| node.cores).min()?;
        // A rank that waits for a disk still needs its core.
        let waits_for_io = busiest.io_seconds > self.seconds / 2.0;
        let least =
            if waits_for_io { request.ranks_per_node.min(busiest.most_processes) } else { 1 };
        let needed = ((busiest.most_cores - 0.1).ceil() as u32).max(least).max(1);
        if f64::from(needed) > IDLE_CORES_SHARE * f64::from(held) {
            return None;
        }
        let place = if nodes.len() > 1 { " on any node" } else { "" };
        let message = format!(
            "it never used more than {needed} of its {held} cores{place} {}, and {} on average",
            self.period(),
            percent(busiest.cpu_percent(self.seconds)?)
        );
        let each = needed.div_ceil(request.ranks_per_node.max(1));
        let (remedy, flags, kept) = if each < request.cores_per_rank {
            let kept = each * request.ranks_per_node;
            ("have the program start more threads", format!("--cores-per-rank {each}"), kept)
        } else if needed < request.ranks_per_node {
            let ranks = needed as usize * nodes.len();
            (
                "start every rank, with `srun`, and give each work",
                format!("--ranks {ranks}"),
                needed,
            )
        } else {
            ("start more ranks", "--exclusive=false".into(), request.cores_per_node())
        };
        let saving = self.saving(held.saturating_sub(kept) as usize * nodes.len(), "core");
        warning(Rule::IdleCores, message, format!("{remedy}, or ask for `{flags}`; {saving}"))
    }

    fn memory_near_limit(&self) -> Option<Finding> {
        let known = self
            .measured
            .nodes
            .iter()
            .filter_map(|it| Some((it, it.peak_memory?, it.memory_limit?)));
        let share = |(_, peak, limit): &(_, u64, u64)| *peak as f64 / *limit as f64;
        let fullest = known.max_by(|a, b| share(a).total_cmp(&share(b)));
        let (node, peak, limit) = fullest.filter(|it| share(it) >= NEAR_LIMIT_SHARE)?;
        let message = format!(
            "it used {} of the {} of memory that it holds on {}",
            bytes(peak),
            bytes(limit),
            node.host
        );
        let more = memory_flag(peak.max(limit) as f64 * MARGIN);
        let spread =
            if node.is_whole { " if a node has that much, or else more nodes" } else { "" };
        let fix = format!(
            "ask for `--memory {more}`{spread}; a job that needs more than it holds is killed, and its time is lost"
        );
        warning(Rule::MemoryNearLimit, message, fix)
    }

    fn oversized(&self) -> Option<Finding> {
        if !self.context.is_complete || !self.context.host.is_batch() {
            return None;
        }
        let parts = [self.oversized_memory(), self.oversized_time()].into_iter().flatten();
        let (mut used, mut flags, mut gains) = (Vec::new(), Vec::new(), Vec::new());
        for [of_part, flag, gain] in parts {
            used.push(of_part);
            flags.push(flag);
            gains.push(gain);
        }
        used.first()?;
        let message = format!("it needed only {}", used.join(", and "));
        let fix = format!("ask for `{}`; {}", flags.join(" "), gains.join(", and "));
        Some(Finding::new(Rule::OversizedRequest.as_str(), Severity::Note, message, fix))
    }

    /// What was used, the flag and the gain. A default, and the memory of a whole node, are left alone.
    fn oversized_memory(&self) -> Option<[String; 3]> {
        let nodes = &self.measured.nodes;
        let asked = self.context.request.memory.filter(|asked| *asked != Memory::ALL)?;
        let is_sampled = |node: &NodeUse| node.busy_cores(self.seconds).is_some() && !node.is_whole;
        let peak = nodes.iter().filter_map(|node| node.peak_memory).max()?;
        let most = nodes.iter().map(|node| node.memory_bound).max()? as f64;
        let enough = memory_flag(most * MARGIN);
        let freed = asked.mebibytes().saturating_sub(enough.mebibytes()) << 20;
        let is_oversized = most < OVERSIZED_MEMORY_SHARE * (asked.mebibytes() << 20) as f64;
        (is_oversized && freed >= 1 << 30 && nodes.iter().all(is_sampled)).then(|| {
            [
                format!("{} of its {asked} of memory", bytes(peak)),
                format!("--memory {enough}"),
                format!("that frees {} on each node, which some centres charge for", bytes(freed)),
            ]
        })
    }

    fn oversized_time(&self) -> Option<[String; 3]> {
        let limit = self.context.request.time?;
        let is_oversized = |(from, share): &(f64, f64)| {
            self.seconds >= *from && self.seconds < share * limit.seconds() as f64
        };
        let enough = ((self.seconds * MARGIN + 120.0) as u64).next_multiple_of(300);
        (OVERSIZED_TIME.iter().any(is_oversized) && enough < limit.seconds()).then(|| {
            [
                format!("{} of its time limit of {limit}", duration(self.seconds)),
                format!("--time {}", TimeLimit::from_seconds(enough)),
                "a shorter job often starts sooner".into(),
            ]
        })
    }

    /// A pause that has ended counts only if it took a good part of the run.
    fn stalled(&self) -> Option<Finding> {
        let Measurements { quiet_seconds, longest_quiet_seconds, nodes, .. } = self.measured;
        let UsageContext { is_running, is_script, was_stopped, stop_if_idle, .. } = *self.context;
        let (seconds, period) = match duration(*quiet_seconds) {
            last if was_stopped || *quiet_seconds >= LEAST_SECONDS => (
                *quiet_seconds,
                format!("in {} last {last}", if is_running { "the" } else { "its" }),
            ),
            _ if *longest_quiet_seconds >= LEAST_SECONDS.max(self.seconds / 4.0) => {
                (*longest_quiet_seconds, format!("for {} on end", duration(*longest_quiet_seconds)))
            }
            _ => return None,
        };
        let message = format!("it used no CPU or GPU and wrote nothing {period}");
        let hours = brief(nodes.len() as f64 * seconds / 3600.0);
        let fix = match stop_if_idle {
            _ if was_stopped => format!(
                "`{}` in the run's folder has what each process was doing; if it was right to wait, raise `stop_if_idle`",
                crate::job::names::STACKS
            ),
            Some(limit) => {
                format!("see what it waits for; `stop_if_idle` ends it after {limit} of that")
            }
            None => format!(
                "see what it waits for; `{}stop_if_idle = \"5m\"` in the {} ends such a job and keeps its stacks, and this pause has taken {hours} node-hours",
                if is_script { "# sortie: " } else { "" },
                if is_script { "script" } else { "job" },
            ),
        };
        warning(Rule::Stalled, message, fix)
    }
}
