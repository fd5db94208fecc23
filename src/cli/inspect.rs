use std::path::PathBuf;

use super::{Context, Status};
use crate::binary;
use crate::diagnostic::{Result, console};
use crate::report::binary::{Inspection, problems};

/// Show the GPU code, libraries and MPI of a binary, without running it
#[derive(clap::Args)]
pub struct Args {
    /// A program (by path, or by its name on PATH), a library or a Python extension module
    file: PathBuf,
}

pub fn run(args: Args, context: &Context) -> Result<Status> {
    let on_path = || context.environment.which(args.file.to_str()?);
    let file = if args.file.exists() { None } else { on_path() };
    let report = binary::inspect(file.as_ref().unwrap_or(&args.file), &context.environment)?;
    let site = context.site()?;
    let shown = Inspection::of(&report, &site);
    context.show(&shown, || shown.text(&site.name))?;
    shown.notes.iter().for_each(console::note);
    let problems = problems(&report);
    problems.iter().for_each(console::warn);
    Ok(Status::failed_if(context.strict && !problems.is_empty()))
}
