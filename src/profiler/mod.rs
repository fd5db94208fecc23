//! Profilers: what their data files say, which one suits a job, and the bash that it adds to the job.

mod choice;
mod steps;
mod tool;

pub use choice::Candidates;
pub use steps::{InContainer, ProfilerCall, Profiling, RankRange, STEPS_LOG};
pub use tool::{Profiler, ProfilerUsed, TableLayout};
