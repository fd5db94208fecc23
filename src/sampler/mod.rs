//! Measures what a job uses on each of its nodes, and ends a job that `stop_if_idle` finds hung.
//!
//! An attempt's monitor starts the collector. That starts a sampler on its own node and, in a step that
//! overlaps all others, on the job's other nodes. It adds up their lines and is the only writer of
//! `job.usage`. Each is a process of its own, so that no failure of theirs reaches the job.

mod cgroup;
mod collector;
mod gpus;
mod handle;
mod holdings;
mod known;
mod members;
mod memory;
mod node;
mod processes;
mod source;
mod stacks;
mod step;

use serde::{Deserialize, Serialize};

pub use collector::collect;
pub use handle::Sampling;
pub use node::sample;
pub use step::StepStatus;

use crate::usage::Pace;

/// What the collector tells the sampler of a node.
#[derive(Debug, Clone, Serialize, Deserialize)]
struct Assignment {
    /// The Slurm job that the run's processes belong to.
    job: Option<String>,
    /// The run is not all of a job, so its processes must also have its monitor's variable.
    is_part_of_job: bool,
    /// On the first node: the run's topmost process, and the collector, which is no part of the run.
    script_and_collector: Option<(i32, i32)>,
    gpus: gpus::GpuChoice,
    pace: Pace,
}

/// The lines that a node's sampler reads on its stdin. At their end, it takes a last sample.
mod order {
    pub const DESCRIBE: &str = "describe";
    pub const STOP: &str = "stop";
}
