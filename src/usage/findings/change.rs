//! What to ask for in the next run, as flags or as a script's directives.

use super::Judge;
use crate::shape::{Memory, TimeLimit};
use crate::slurm::directives::MARKER;

/// The next run may need somewhat more than this one.
pub const MARGIN: f64 = 1.25;

/// One part of the next request.
#[derive(Clone, Copy)]
pub enum Change {
    Nodes(usize),
    RanksPerNode(u32),
    CoresPerRank(u32),
    GpusPerNode(usize),
    Memory(Memory),
    Time(TimeLimit),
}

/// At least `bytes` with the margin, in round numbers.
pub fn memory_for(bytes: u64) -> Memory {
    let mebibytes = (bytes as f64 * MARGIN / f64::from(1 << 20)).ceil() as u64;
    let step = if mebibytes > 2048 { 1024 } else { 128 };
    Memory::from_mebibytes(mebibytes.max(1).next_multiple_of(step))
}

impl Change {
    fn as_flag(self) -> String {
        match self {
            Self::Nodes(nodes) => format!("--nodes {nodes}"),
            Self::RanksPerNode(ranks) => format!("--ranks-per-node {ranks}"),
            Self::CoresPerRank(cores) => format!("--cores-per-rank {cores}"),
            Self::GpusPerNode(gpus) => format!("--gpus-per-node {gpus}"),
            Self::Memory(memory) => format!("--memory {memory}"),
            Self::Time(time) => format!("--time {time}"),
        }
    }

    /// The directive, and the others that say the same in another way.
    fn as_directive(self, threads_per_core: u32) -> (String, &'static [&'static str]) {
        match self {
            Self::Nodes(nodes) => (format!("--nodes={nodes}"), &[]),
            Self::RanksPerNode(ranks) => (format!("--ntasks-per-node={ranks}"), &["--ntasks"]),
            Self::CoresPerRank(cores) => {
                (format!("--cpus-per-task={}", cores * threads_per_core.max(1)), &[])
            }
            Self::GpusPerNode(gpus) => {
                (format!("--gpus-per-node={gpus}"), &["--gres", "--gpus", "--gpus-per-task"])
            }
            Self::Memory(memory) => {
                (format!("--mem={memory}"), &["--mem-per-cpu", "--mem-per-gpu"])
            }
            Self::Time(time) => (format!("--time={}", time.to_slurm()), &[]),
        }
    }
}

impl Judge<'_> {
    /// A flag cannot take a script's directive away, and Slurm refuses two that conflict.
    pub(super) fn ask_for(&self, changes: &[Change]) -> String {
        let unless = if self.context.is_task { ", unless another task needs more" } else { "" };
        if !self.context.is_script {
            return format!(
                "ask for `{}`",
                Vec::from_iter(changes.iter().map(|it| it.as_flag())).join(" ")
            );
        }
        let threads = self.context.request.threads_per_core;
        let (directives, others): (Vec<_>, Vec<_>) =
            changes.iter().map(|it| it.as_directive(threads)).unzip();
        let others = match others.concat().join(" or ") {
            none if none.is_empty() => none,
            others => format!(" in place of any {others}"),
        };
        format!("write `{MARKER} {}`{others}{unless}", directives.join(" "))
    }

    /// Memory often comes with cores or GPUs. This keeps what the job needs once it has only a `share` of them.
    pub(super) fn memory_beside(&self, share: f64) -> Option<Change> {
        let nodes = self.measured.nodes.iter().filter(|_| self.context.host.is_batch());
        let needs = nodes.filter_map(|node| {
            Some((node.memory_bound.min(node.memory_limit?), node.memory_limit?))
        });
        let (most, limit) = needs.max()?;
        (most as f64 * MARGIN > limit as f64 * share).then(|| Change::Memory(memory_for(most)))
    }
}
