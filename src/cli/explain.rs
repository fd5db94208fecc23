use std::path::PathBuf;

use super::{Context, Status};
use crate::diagnostic::Result;
use crate::explain;

/// Name the cause of a failed build or job, and its fix
#[derive(clap::Args)]
pub struct Args {
    /// A log file, or `-` for standard input
    #[arg(value_name = "LOG")]
    subject: PathBuf,
}

pub fn run(args: Args, context: &Context) -> Result<Status> {
    let site = context.site()?;
    let explanation = match args.subject.to_str() {
        Some("-") => explain::stream("standard input", std::io::stdin().lock(), Some(&site))?,
        _ => explain::file(&args.subject, Some(&site))?,
    };
    let nothing = "No known cause, and no line that looks like an error.";
    context.show(&explanation, || explanation.render().unwrap_or(nothing.into()) + "\n")?;
    Ok(Status::Fine)
}
