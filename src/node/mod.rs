//! A compute node: its CPUs, memory domains, GPUs and network cards.

mod cpuset;
pub mod hwloc;
mod ids;
mod models;
mod pci;
mod sysfs;
#[cfg(test)]
pub mod tests;
mod topology;
mod visibility;

pub use cpuset::{CpuSet, number_range, ranges};
pub use ids::{CpuId, GpuIndex, GpuToken};
pub use models::{Backend, Fp64, GpuModel, Vendor};
pub use sysfs::{KfdGpu, Sysfs};
pub use topology::{Gpu, Nic, NumaDomain, Topology};
