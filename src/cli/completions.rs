use clap::CommandFactory;
use serde_json::json;

use super::{CommandLine, Context, Status};
use crate::diagnostic::Result;

/// Print the completion script for a shell
#[derive(clap::Args)]
#[command(after_help = "\
Example:
  source <(sortie completions bash)")]
pub struct Args {
    /// The shell
    #[arg(ignore_case = true, value_name = "SHELL")]
    shell: clap_complete::Shell,
}

pub fn run(args: Args, context: &Context) -> Result<Status> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut CommandLine::command(), "sortie", &mut script);
    let script = String::from_utf8_lossy(&script);
    context.show(json!({ "script": script }), || script.to_string())?;
    Ok(Status::Fine)
}
