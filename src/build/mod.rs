//! Builds the project and what it needs into the store.

mod builder;
pub mod clean;
mod commands;
mod compilers;
mod edited;
mod external;
mod failure;
mod fetch;
mod fixed;
mod freeze;
mod gpus;
mod graph;
mod history;
mod job;
mod manifest;
mod progress;
mod shipped;
mod software;
mod source;
mod spack;
mod step;
mod store;
mod toolchain;
mod tools;
mod tree;
mod trial;

pub use builder::{Builder, Target, Wish};
pub use freeze::programs_in;
pub use gpus::without_dated_gpus;
pub use job::Order;
pub use software::{Installed, Software};
pub use spack::SpackSettings;
pub use store::Store;
pub use trial::Trial;
