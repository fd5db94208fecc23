//! What a job has used of what it held: the samples, their sums, and the findings drawn from them.

mod findings;
mod measurements;
mod sample;
mod summary;
mod tally;
#[cfg(test)]
mod tests;
pub mod text;
mod timeline;

pub use findings::{IDLE_GPU_PERCENT, IDLE_NODE_CORES, UsageContext, allowed};
pub use measurements::{GpuUse, Measurements, NodeUse};
pub use sample::{GpuContact, GpuReading, Message, NodeSample, Pace};
pub use summary::{EnergySource, Usage};
pub use tally::Tally;
pub use timeline::{Series, Timeline};
