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
mod graph;
mod history;
mod manifest;
mod progress;
mod software;
mod source;
mod step;
mod store;
mod tree;

pub use builder::{Builder, Target};
pub use freeze::{is_executable, programs_in};
pub use software::{Installed, Software};
pub use store::Store;
