//! Slurm's options, its output and its commands.

mod client;
pub mod gpus;
mod gres;

pub mod directives;
pub mod hostlist;
pub mod options;

mod jobs;
mod reasons;
mod submission;

pub use client::Client;
pub use gres::Gres;
pub use jobs::{AccountedJob, QueuedJob, submitted_id};
pub use reasons::in_plain_words;
pub use submission::{directive, overrides_a_script};
