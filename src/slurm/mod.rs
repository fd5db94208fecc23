//! Slurm's options, its output and its commands.

mod accounting;
mod allocation;
mod array;
mod candidates;
mod client;
mod cluster;
pub mod directives;
pub mod file_pattern;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod gpus;
mod gres;
pub mod hostlist;
pub mod inherited;
mod inquiry;
mod job_facts;
mod job_files;
mod job_id;
mod job_listings;
mod jobs;
pub mod options;
pub mod own_script;
mod reasons;
pub mod sampling;
mod sbatch;
pub mod script;
pub mod seats;
mod state;
pub mod tasks;
pub mod variable;
mod waiting;

pub use accounting::Accounting;
pub use allocation::{Allocation, HeldNode};
pub use array::{Array, ArrayFault, job_of_task, task_id};
pub use client::{Client, default_cluster};
pub use cluster::{Fields, NodeGroup, Version, configuration_file, name_on_record};
pub use gres::Gres;
pub use inquiry::{Accounts, Inquiry};
pub use job_facts::{Exit, JobFacts, Resources, StepFacts};
pub use job_files::{JobStream, OutputCandidate, job_of_default_name};
pub use job_id::{JobId, JobPart};
pub use jobs::{AccountedJob, QueuedJob, SampledMemory};
pub use reasons::in_plain_words;
pub use sbatch::{
    PASSING_COMPLAINTS, Refusal, SbatchAnswer, directives, escaped_output, option_words,
    overrides_a_script,
};
pub use state::{Ending, JobState, TIME_LIMIT_REASON};
pub use waiting::{Wait, WaitExaminer, local_time};

pub const SACCTMGR: &str = "sacctmgr";
pub const SALLOC: &str = "salloc";
pub const SBATCH: &str = "sbatch";
pub const SCANCEL: &str = "scancel";
pub const SCONTROL: &str = "scontrol";
pub const SRUN: &str = "srun";

/// Whether `name` is a command that a script needs Slurm for.
pub fn is_command(name: &str) -> bool {
    [SALLOC, SBATCH, SCANCEL, SCONTROL, SRUN, "sbcast"].contains(&name)
}
