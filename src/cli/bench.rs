use super::{Context, Status};
use crate::diagnostic::{Error, Result};

/// Measure what a GPU can do
#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args, _: &Context) -> Result<Status> {
    Err(Error::new("this build has no benchmarks"))
}
