use serde_json::json;

use super::context::print_verbatim;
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
    if context.json {
        let modules: Vec<&String> = setup.modules.wanted().collect();
        context.show(json!({ "modules": modules, "paths": setup.paths(), "variables": setup.variables(), "script": script }), String::new)?;
    } else if script.is_empty() {
        print_verbatim(b"# There are no modules to load and no variables to set.\n")?;
    } else {
        print_verbatim(script.as_bytes())?;
    }
    Ok(Status::Fine)
}
