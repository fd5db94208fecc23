//! Slurm's options, its output and its commands.

mod client;

pub mod hostlist;

pub use client::Client;
