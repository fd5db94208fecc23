//! The rule `idle-gpu`.

use super::change::Change;
use super::{Judge, LEAST_SECONDS, UsageContext, warning};
use crate::check::Rule;
use crate::diagnostic::Finding;
use crate::diagnostic::text::count;
use crate::usage::{GpuContact, GpuUse, NodeUse};

/// A GPU that has never worked is named sooner than any other waste.
const LEAST_GPU_SECONDS: f64 = 60.0;
/// A driver that has been silent for longer may hide the GPU's work.
const LONGEST_UNSEEN: f64 = 90.0;
pub const IDLE_GPU_PERCENT: f64 = 1.0;
/// A driver keeps less than this on a GPU that no process uses.
const DRIVERS_MEMORY: u64 = 1 << 30;

impl Judge<'_> {
    /// Whether `gpu` was idle, or `None` if that is unknown.
    pub(super) fn is_idle(&self, gpu: &GpuUse) -> Option<bool> {
        let is_seen_to_end =
            self.seconds - gpu.seen_until <= LONGEST_UNSEEN.min(self.seconds / 4.0);
        let busy = gpu.busy.over(self.seconds).filter(|_| is_seen_to_end)?;
        Some(!gpu.has_worked || (busy < IDLE_GPU_PERCENT && self.seconds >= LEAST_SECONDS))
    }

    /// The positions of the idle GPUs of `node`. Where it shares them, the idle ones may be another run's.
    fn idle_gpus_of(&self, node: &NodeUse) -> Vec<usize> {
        let idle = (0..node.gpus.len()).filter(|at| self.is_idle(&node.gpus[*at]) == Some(true));
        let idle = Vec::from_iter(idle);
        if node.shares_gpus && idle.len() < node.gpus.len() { Vec::new() } else { idle }
    }

    pub(super) fn idle_gpus(&self) -> Option<Finding> {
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
                let name =
                    |at: usize| first.gpus[at].pci.clone().unwrap_or(format!("its GPU {at}"));
                let names =
                    Vec::from_iter(self.idle_gpus_of(first).into_iter().map(name)).join(", ");
                let others = match affected.len() {
                    1 => String::new(),
                    more => format!(", and some on {}", count(more - 1, "other node")),
                };
                let verb = if idle == 1 { "was" } else { "were" };
                format!("{idle} of its {all} GPUs ({names} on {}{others}) {verb}", first.host)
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
            _ => {
                let share = most_used as f64 / first.gpus.len() as f64;
                // With fewer GPUs on a node and nothing else, a recipe's ranks would spread over more nodes.
                let nodes = (working < nodes.len() || !is_script).then_some(Change::Nodes(working));
                let ranks = (!is_script).then_some(Change::RanksPerNode(request.ranks_per_node));
                let changes =
                    [nodes, ranks, Some(Change::GpusPerNode(most_used)), self.memory_beside(share)];
                self.ask_for(&Vec::from_iter(changes.into_iter().flatten()))
            }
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
        const OWN_GPU: &str = "give each rank the GPU of its local rank, as `sortie bind` does";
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
                            ": only its GPU {only} worked, so the ranks have most likely all chosen it"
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
}
