//! Three kinds of number that look alike and must never be mixed up.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A hardware thread, as the kernel numbers it. Slurm's own CPU ids can differ.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CpuId(pub u32);

/// A physical GPU: its place among all the GPUs of its node, whichever of them a job holds.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct GpuIndex(pub u32);

/// One entry of a visibility variable: a UUID, or a position among the GPUs within reach.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct GpuToken(pub String);

impl fmt::Display for CpuId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for GpuIndex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
