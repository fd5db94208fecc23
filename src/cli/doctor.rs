use super::{Context, Status};
use crate::diagnostic::Result;

#[derive(clap::Args)]
#[command(hide = true)]
pub struct Args {}

pub fn run(_: Args, _: &Context) -> Result<Status> {
    Ok(Status::Unable)
}
