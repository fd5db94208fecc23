//! Slurm's options, its output and its commands.

mod client;

pub use client::Client;
