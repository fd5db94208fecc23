//! The process that runs beside each attempt of a job, and the calls by which the job talks to it.
//!
//! All output passes through the monitor on its way to `job.out`. Programs seldom check their writes, so
//! only a writer of sortie's own knows that the output is complete. In the files that metrics read, the
//! monitor also tells what the attempt wrote from what was there before.

mod attach;
mod disk;
mod folder;
mod lines;
mod log;
mod metric_files;
mod old_file;
mod record_file;
pub mod script;
mod server;
mod socket;
mod streams;

pub use attach::{attach, pace};
pub use server::serve;
pub use socket::{MonitorRequest, ask};
