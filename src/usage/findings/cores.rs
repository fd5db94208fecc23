//! The rules `idle-node` and `idle-cores`.

use super::change::Change;
use super::{Judge, warning};
use crate::check::Rule;
use crate::diagnostic::Finding;
use crate::diagnostic::text::shortened;
use crate::slurm::hostlist;
use crate::usage::text::percent;
use crate::usage::{GpuContact, NodeUse};

/// Less than this share of one core is the polling of a launcher or a shell.
pub const IDLE_NODE_CORES: f64 = 0.02;
const IDLE_CORES_SHARE: f64 = 0.65;

fn hosts<'a>(nodes: impl IntoIterator<Item = &'a &'a NodeUse>) -> String {
    shortened(&hostlist::fold(nodes.into_iter().map(|node| &node.host)), 80)
}

impl Judge<'_> {
    fn is_idle_node(&self, node: &NodeUse) -> bool {
        let has_idle_gpus = node
            .gpus
            .iter()
            .all(|gpu| self.is_idle(gpu).unwrap_or(node.gpu_contact != GpuContact::Device));
        node.busy_cores(self.seconds).is_some_and(|cores| cores < IDLE_NODE_CORES)
            && node.io_seconds < self.seconds / 10.0
            && has_idle_gpus
    }

    pub(super) fn idle_nodes(&self) -> Option<Finding> {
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
            format!("{remedy}, or {}; {saving}", self.ask_for(&[Change::Nodes(needed)])),
        )
    }

    /// A job with GPUs needs its cores only to feed them. Otherwise cores count as idle if no phase used them.
    pub(super) fn idle_cores(&self) -> Option<Finding> {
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
            "it never used more than {needed} of its {held} cores{place} {}, and on average {} of them",
            self.period(),
            percent(busiest.cpu_percent(self.seconds)?)
        );
        let each = needed.div_ceil(request.ranks_per_node.max(1));
        let (remedy, mut changes, kept) = if each < request.cores_per_rank {
            (
                "have the program start more threads",
                vec![Change::CoresPerRank(each)],
                each * request.ranks_per_node,
            )
        } else if needed < request.ranks_per_node {
            let fewer = vec![Change::Nodes(nodes.len()), Change::RanksPerNode(needed)];
            ("start every rank, with `srun`, and give each work", fewer, needed)
        } else {
            ("start more ranks", Vec::new(), request.cores_per_node())
        };
        let less = match changes.is_empty() {
            true => "do not take whole nodes".into(),
            false => {
                changes.extend(self.memory_beside(f64::from(kept) / f64::from(held)));
                self.ask_for(&changes)
            }
        };
        let saving = self.saving(held.saturating_sub(kept) as usize * nodes.len(), "core");
        warning(Rule::IdleCores, message, format!("{remedy}, or {less}; {saving}"))
    }
}
