//! A compute node: its CPUs, memory domains, GPUs and network cards.

mod cpuset;

mod ids;

pub use cpuset::{CpuSet, ranges};
pub use ids::{CpuId, GpuIndex, GpuToken};
