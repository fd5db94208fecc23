//! Slurm's options, its output and its commands.

mod accounting;
mod allocation;
mod candidates;
mod client;
mod cluster;
pub mod directives;
#[allow(dead_code)]
pub mod file_pattern;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod gpus;
mod gres;
pub mod hostlist;
pub mod inherited;
mod jobs;
pub mod options;
mod reasons;
mod sbatch;
pub mod script;
mod state;
pub mod variable;

pub use accounting::Accounting;
pub use allocation::{Allocation, HeldNode};
pub use client::{Client, default_cluster};
pub use cluster::{Fields, NodeGroup, Version, configuration_file, name_on_record};
pub use gres::Gres;
pub use jobs::{AccountedJob, QueuedJob, SampledMemory};
pub use reasons::in_plain_words;
pub use sbatch::{SbatchAnswer, directives, escaped_output, overrides_a_script};
pub use state::{Ending, JobState, TIME_LIMIT_REASON};

pub const SACCTMGR: &str = "sacctmgr";
pub const SALLOC: &str = "salloc";
pub const SBATCH: &str = "sbatch";
pub const SCANCEL: &str = "scancel";
pub const SCONTROL: &str = "scontrol";
pub const SRUN: &str = "srun";
