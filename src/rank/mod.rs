//! What runs inside each rank of a launch: applying a placement, and observing it.
//!
//! Nothing here asks Slurm's controller, which a large job would flood.

mod bind;
mod caches;
mod cpus;
mod framework;
mod gather;
mod gpus;
mod kernel;
mod launch;
mod local;
mod observe;
mod openmp;
mod seat;

pub use bind::{BindOptions, bind};
pub use framework::free_port;
pub use gather::gather;
pub use launch::RankIdentity;
pub use local::start_ranks;
pub use observe::observe;
pub use openmp::thread_cpus;
pub use seat::{NodeSeat, Offer, take_seat};

/// An environment from `NAME=value` words.
#[cfg(test)]
fn variables(text: &str) -> crate::host::Environment {
    text.split_whitespace().filter_map(|word| word.split_once('=')).collect()
}
