//! What a device can do. A benchmark is an ordinary run, whose command is sortie itself as a
//! worker: only that process loads OpenCL, and the lines that it prints are the run's metrics.

mod arithmetic;
mod device;
mod job;
mod link;
mod memory;
mod opencl;
mod rows;
mod timing;
mod transfer;
pub mod worker;

pub use job::{Options, is_benchmark, prepare};
pub use rows::{RATIO, ROWS, Row, significant, with_spread};

/// The text of `data/probes/NAME.*`.
fn shipped(name: &str) -> &'static str {
    crate::host::shipped::file("probes", name).expect("the tests read each of these files").text
}
