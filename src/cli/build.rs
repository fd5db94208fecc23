use std::path::PathBuf;

use serde_json::json;

use super::{Context, Status};
use crate::build::{BuildMode, BuildOrder, Fresh, PYTHON_ENVIRONMENT, PythonAction, RunningIn};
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
    let mut workspace = match args.order {
        Some(_) => context.workspace(false),
        None => context.workspace_to_build(),
    }?;
    if let Some(folder) = &args.order {
        let order = BuildOrder::read(folder, &mut workspace.recipe)?;
        let running_in = RunningIn::BuildJob(folder.clone());
        let went_well =
            workspace.builder_in(BuildMode::Build, running_in)?.carry_out(order, folder)?;
        return Ok(if went_well { Status::Fine } else { Status::Unable });
    }
    let planned = workspace.plan_builds(args.shape)?;
    let wanted = workspace.requirements(&planned, args.package.as_slice())?;
    let mode = if args.dry_run { BuildMode::DryRun } else { BuildMode::Build };
    let mut builder = workspace.builder(mode)?;
    builder.job_policy.forces_job = args.as_job;
    if args.fresh {
        builder.completed.fresh = args.package.clone().map_or(Fresh::All, Fresh::Only);
    }
    if args.package.is_none() || args.package.as_deref() == Some(PYTHON_ENVIRONMENT) {
        builder.provide_pythons(&planned, PythonAction::Build)?;
    }
    let is_done = args.package.is_some() && !builder.completed.pythons.is_empty();
    let wanted = if is_done { Vec::new() } else { wanted };
    builder.share_job(&wanted)?;
    wanted.iter().try_for_each(|required| builder.provide_all(&[*required]).map(drop))?;
    let pythons = builder.completed.pythons.values();
    let pythons = pythons.map(|it| (PYTHON_ENVIRONMENT, &it.environment.prefix, it.built));
    let packages = builder.completed.packages.values();
    let all =
        Vec::from_iter(packages.map(|it| (&*it.node.name, &it.prefix, it.built)).chain(pythons));
    let describe = |(name, prefix, built): &(&str, &PathBuf, bool)| json!({ "name": name, "prefix": prefix, "built": built });
    let packages: Vec<_> = all.iter().map(describe).collect();
    if packages.is_empty() {
        console::note(
            "there is nothing to build: the recipe has no `[build]`, and its jobs need no package",
        );
    }
    context.show(json!({ "packages": packages }), || {
        let mut table = Table::new(["PACKAGE", "STATE", "PREFIX"]);
        for (name, prefix, built) in &all {
            let state = match (built, args.dry_run) {
                (false, _) => "up to date",
                (true, false) => "built",
                (true, true) => "to be built",
            };
            table.row([name, state, &prefix.to_string_lossy()]);
        }
        if packages.is_empty() { String::new() } else { table.to_string() }
    })?;
    Ok(Status::failed_if(context.strict && builder.has_warned()))
}
