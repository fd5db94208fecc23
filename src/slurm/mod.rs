//! Slurm's options, its output and its commands.

mod client;

pub mod directives;
pub mod hostlist;
pub mod options;

pub use client::Client;
