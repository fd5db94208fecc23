use std::path::PathBuf;

use serde_json::json;

use super::{Context, Status};
use crate::build::{BuildMode, Fresh};
use crate::diagnostic::{Result, console};
use crate::report::Table;
use crate::shape::Shape;

/// Build, for the GPUs of all the recipe's jobs, and run nothing
#[derive(clap::Args)]
pub struct Args {
    /// Only this package and what it needs
    package: Option<String>,
    /// Show the commands, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Build from nothing, although it is up to date: every package, or only the one named
    #[arg(long)]
    fresh: bool,
    /// Build in a Slurm job, also where the site and the recipe ask for none
    #[arg(long)]
    as_job: bool,
    /// The folder of the build job that this process is
    #[arg(long, hide = true)]
    order: Option<PathBuf>,
    #[command(flatten)]
    shape: Shape,
}

pub fn run(args: Args, context: &Context) -> Result<Status> {
    let mut workspace = context.workspace(args.order.is_none())?;
    if let Some(folder) = &args.order {
        let order = crate::build::BuildOrder::read(folder)?;
        workspace.recipe.builtin_job = order.builtin_job()?;
        workspace.recipe.wants_debug_info = order.wants_debug_info;
        let went_well = workspace.builder(BuildMode::Build)?.carry_out(order, folder)?;
        return Ok(if went_well { Status::Fine } else { Status::Unable });
    }
    let planned = workspace.plan_builds(args.shape)?;
    let wishes = workspace.wishes(&planned, args.package.as_slice())?;
    let mode = if args.dry_run { BuildMode::DryRun } else { BuildMode::Build };
    let mut builder = workspace.builder(mode)?;
    builder.venue.insists_on_job = args.as_job;
    if args.fresh {
        builder.fresh = args.package.clone().map_or(Fresh::All, Fresh::Only);
    }
    builder.prepare(&wishes)?;
    wishes.into_iter().try_for_each(|wish| builder.grant(wish).map(drop))?;
    let describe = |package: &crate::build::Installed| json!({ "name": package.node.name, "prefix": package.prefix, "built": package.built });
    let packages: Vec<_> = builder.packages().map(describe).collect();
    if packages.is_empty() {
        console::note(
            "there is nothing to build: the recipe has no `[build]`, and its jobs need no package",
        );
    }
    context.show(json!({ "packages": packages }), || {
        let mut table = Table::new(["PACKAGE", "STATE", "PREFIX"]);
        for package in builder.packages() {
            let state = match (package.built, args.dry_run) {
                (false, _) => "up to date",
                (true, false) => "built",
                (true, true) => "to be built",
            };
            table.row([&package.node.name, state, &package.prefix.to_string_lossy()]);
        }
        if packages.is_empty() { String::new() } else { table.to_string() }
    })?;
    Ok(Status::failed_if(context.strict && builder.has_warned()))
}
