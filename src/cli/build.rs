use std::rc::Rc;

use serde_json::json;

use super::{Context, Status};
use crate::diagnostic::{Result, talk};
use crate::recipe::Sweep;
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
    #[command(flatten)]
    shape: Shape,
}

pub fn run(args: Args, context: &Context) -> Result<Status> {
    let workspace = context.workspace(true)?;
    let mut planned = workspace.plan_every_job(&Sweep { shape: args.shape, ..Sweep::default() })?;
    planned.dedup_by(|a, b| Rc::ptr_eq(&a.target, &b.target) && a.job.needs == b.job.needs);
    let mut builder = workspace.builder(args.dry_run)?;
    for point in &planned {
        match &args.package {
            Some(name)
                if *name != workspace.recipe.name || point.target.view.packages()?.has(name) =>
            {
                builder.build_package(&point.target, name)?
            }
            _ => {
                drop(builder.provide(&point.target, &point.job.needs, &[], &point.job.document)?)
            }
        }
    }
    let describe = |package: &crate::build::Installed| json!({ "name": package.node.name, "prefix": package.prefix, "built": package.built });
    let packages: Vec<_> = builder.packages().map(describe).collect();
    if packages.is_empty() {
        talk::note(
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
    Ok(Status::Fine)
}
