use clap::CommandFactory;
use clap::builder::PossibleValuesParser;
use serde_json::json;

use super::{Cli, Context, Status};
use crate::check::Rule;
use crate::diagnostic::Result;
use crate::host::shipped;
use crate::profiler::Profiler;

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
    clap_complete::generate(args.shell, &mut with_known_values()?, "sortie", &mut script);
    let script = String::from_utf8_lossy(&script);
    context.show(json!({ "script": script }), || script.to_string())?;
    Ok(Status::Fine)
}

/// Returns the command line with the values to offer. The real parser also takes others, such as a
/// user's own site.
fn with_known_values() -> Result<clap::Command> {
    let offer = |words: Vec<&'static str>| {
        move |option: clap::Arg| option.value_parser(PossibleValuesParser::new(words))
    };
    let sites = shipped::files("sites").map(shipped::ShippedFile::name).chain(["local", "slurm"]);
    let profilers = Profiler::all(&[])?.into_iter().flat_map(|profiler| profiler.names);
    // clap keeps only text that lives as long as the program.
    let profilers = profilers.map(|name| &*name.leak()).chain(["auto"]).collect();
    let allow = |command: clap::Command| command.mut_arg("allow", offer(Rule::WORDS.to_vec()));
    Ok(Cli::command()
        .mut_arg("site", offer(sites.collect()))
        .mut_subcommand("check", allow)
        .mut_subcommand("run", |run| allow(run).mut_arg("profiler", offer(profilers))))
}
