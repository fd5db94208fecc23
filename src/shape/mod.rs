//! The shape of a job: what a person asks for, and the request that a site makes of it.

mod framework;
mod host;
mod memory;
mod request;
mod time;
mod wanted;

pub use framework::Framework;
pub use host::JobHost;
pub use memory::Memory;
pub use request::{Cost, Request};
pub use time::TimeLimit;
pub use wanted::Shape;
