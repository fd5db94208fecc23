//! Tries a toolchain on the cluster, with the probes in `data/probes/`.
//!
//! Each probe is built as a package, and one run starts them in turn. The report goes into that
//! run's folder, where the job fills in what only it can tell.

mod inside;
mod judge;
mod prepare;
mod pytorch;
mod report;

pub use inside::try_probes;
pub use prepare::{Depth, Doctor};
pub use report::{DoctorReport, Probe, ProbeResult, ProbeState};
