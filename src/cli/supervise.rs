use super::{Context, Status};
use crate::diagnostic::Result;

/// Run local jobs in turn; `run` starts this
#[derive(clap::Args)]
#[command(hide = true)]
pub struct Args {}

pub fn run(_: Args, context: &Context) -> Result<Status> {
    crate::execute::supervise(std::io::stdin(), &context.environment)?;
    Ok(Status::Fine)
}
