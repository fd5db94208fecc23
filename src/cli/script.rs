use serde_json::json;

use super::{Context, Status};
use crate::diagnostic::Result;
use crate::recipe::Sweep;
use crate::run::{RunOptions, Stdin};
use crate::shape::Shape;

/// Print a job script that needs no sortie, with the CPU masks worked out
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  sortie script --site lumi --nodes 2 -- ./solver input > job.sh"
)]
pub struct Args {
    /// A job of the recipe; with none, its only job
    #[arg(value_name = "JOB")]
    job: Option<String>,
    /// Added to the job's command; with no job named, the command itself
    #[arg(last = true, value_name = "ARGS")]
    arguments: Vec<String>,
    /// Set a shape key, `bind`, `env.NAME` or `vars.NAME`, to pick one point of a sweep
    #[arg(long, value_name = "KEY=VALUE")]
    vary: Vec<String>,
    #[command(flatten)]
    shape: Shape,
}

pub fn run(args: Args, context: &Context) -> Result<Status> {
    let workspace = context.workspace(args.arguments.is_empty() || args.job.is_some())?;
    let sweep = Sweep { shape: args.shape, vary: args.vary, repeat: Some(1), only: Vec::new() };
    let options = RunOptions {
        jobs: args.job.into_iter().collect(),
        arguments: args.arguments,
        stdin: Stdin::of_this_process()?,
        sweep,
        ..RunOptions::default()
    };
    let script = workspace.script(&options)?;
    context.show_verbatim(json!({ "script": script }), &script)?;
    Ok(Status::Fine)
}
