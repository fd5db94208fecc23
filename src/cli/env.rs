use serde_json::json;

use super::{Context, Status};
use crate::diagnostic::Result;
use crate::shape::Shape;

/// Print the environment of the build, for `eval "$(sortie env)"`
#[derive(clap::Args)]
pub struct Args {
    /// Add this job's modules, packages and variables
    job: Option<String>,
    #[command(flatten)]
    shape: Shape,
}

pub fn run(args: Args, context: &Context) -> Result<Status> {
    let setup =
        context.workspace(args.job.is_some())?.shell_setup(args.job.as_deref(), args.shape)?;
    let script = setup.for_shell();
    let data = json!({
        "modules": Vec::from_iter(setup.modules.wanted()), "paths": setup.paths(),
        "variables": setup.variables(), "script": script,
        "python": setup.python.as_ref().map(|python| &python.prefix),
    });
    const NOTHING: &str = "# There are no modules to load and no variables to set.\n";
    context.show_verbatim(data, if script.is_empty() { NOTHING } else { &script })?;
    Ok(Status::Fine)
}
