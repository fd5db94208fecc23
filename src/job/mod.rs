//! A job as a script: its environment, its launcher, and the notes that it leaves.

mod binding;
mod fixed;
mod inputs;
mod launch;
mod mpi;
pub mod names;
mod profiler;
mod script;
mod setup;

pub use binding::Binding;
pub use inputs::{InputCopy, Inputs};
pub use launch::Launch;
pub use mpi::MpiInUse;
pub use profiler::{
    Profiler, ProfilerUsed, Profiling, RUN_STEP, RankRange, STEPS_LOG, TableLayout,
};
pub use script::{Script, Supervision, pack_script};
pub use setup::Setup;
