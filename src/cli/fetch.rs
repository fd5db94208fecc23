use serde_json::json;

use super::{Context, Status};
use crate::build::{BuildMode, PYTHON_ENVIRONMENT, PythonAction};
use crate::diagnostic::{Result, console};
use crate::recipe::Sweep;
use crate::report::Table;
use crate::shape::Shape;

/// Download the sources, pip's wheels, the Python environments and the images of all the recipe's jobs, for compute nodes without internet
#[derive(clap::Args)]
pub struct Args {
    /// Only this package and what it needs
    package: Option<String>,
    /// Update sortie.lock to what each `ref` and `url` gives now and to the newest Python packages, or only the entry of PACKAGE
    #[arg(long)]
    update: bool,
    #[command(flatten)]
    shape: Shape,
}

pub fn run(args: Args, context: &Context) -> Result<Status> {
    let workspace = context.workspace_to_build()?;
    let planned = workspace.plan_builds(args.shape.clone())?;
    let wanted = workspace.requirements(&planned, args.package.as_slice())?;
    let is_renewed = |name: &str| {
        args.update && args.package.as_ref().is_none_or(|named| named.eq_ignore_ascii_case(name))
    };
    let mut builder = workspace.builder(BuildMode::Build)?;
    if args.package.is_none() || args.package.as_deref() == Some(PYTHON_ENVIRONMENT) {
        let action = if args.update { PythonAction::Renew } else { PythonAction::Build };
        builder.provide_pythons(&planned, action)?;
    }
    let is_done = args.package.is_some() && !builder.completed.pythons.is_empty();
    let wanted = if is_done { Vec::new() } else { wanted };
    let sources = builder.fetch_all(&wanted, is_renewed)?;
    let wheels = builder.fetch_wheels(&wanted, args.update && args.package.is_none())?;
    let state = |fetched| if fetched { "fetched" } else { "at hand" };
    let mut table = Table::new(["PACKAGE", "STATE", "PIN", "SOURCE"]);
    for source in &sources {
        let path = source.path.to_string_lossy();
        table.row([&source.name, state(source.fetched), &source.pin[..12], &path]);
    }
    for own in &wheels {
        let name = format!("wheels for {}", own.name);
        table.row([&name, state(own.fetched), "", &own.path.to_string_lossy()]);
    }
    let mut pythons = Vec::new();
    for python in builder.completed.pythons.values() {
        let (name, path) = (format!("environment of {}", python.file), &python.environment.prefix);
        table.row([&name, state(python.built), &python.pin, &path.to_string_lossy()]);
        pythons.push(json!({ "file": python.file, "path": path, "fetched": python.built }));
    }
    let jobs = match args.package {
        Some(_) => Vec::new(),
        None => workspace.plan_every_job(&Sweep::of(args.shape))?,
    };
    let mut images = Vec::new();
    for (origin, path, fetched) in workspace.fetch_images(&jobs)? {
        table.row([&origin, state(fetched), "", &path.to_string_lossy()]);
        images.push(json!({ "origin": origin, "path": path, "fetched": fetched }));
    }
    let is_empty =
        sources.is_empty() && wheels.is_empty() && images.is_empty() && pythons.is_empty();
    if is_empty {
        console::note("there is nothing to fetch: no package comes from `git` or `url`");
    }
    let text = || if is_empty { String::new() } else { table.to_string() };
    let all =
        json!({ "sources": sources, "wheels": wheels, "images": images, "environments": pythons });
    context.show(all, text)?;
    Ok(Status::Fine)
}
