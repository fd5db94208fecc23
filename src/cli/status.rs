use super::{Context, Status};
use crate::diagnostic::text::count;
use crate::diagnostic::{Result, console};
use crate::record::Run;
use crate::report;

/// How many of the latest runs the table shows by default. Older ones appear only while they are active.
const RECENT: usize = 20;

/// Show the runs of this project
#[derive(clap::Args)]
pub struct Args {
    /// Ids such as smoke-3, names of jobs, or `last`; a single run is shown in full
    #[arg(value_name = "RUN")]
    runs: Vec<String>,
    /// List the older runs too
    #[arg(long, short)]
    all: bool,
}

pub fn run(args: Args, context: &Context) -> Result<Status> {
    let runs = context.runs(&args.runs)?;
    let first_recent =
        if args.all || !args.runs.is_empty() { 0 } else { runs.len().saturating_sub(RECENT) };
    let is_shown = |(index, run): &(usize, &Run)| *index >= first_recent || run.state().is_active();
    let shown: Vec<&Run> = runs.iter().enumerate().filter(is_shown).map(|(_, run)| run).collect();
    context.show_runs(&runs, || match shown[..] {
        [] => String::new(),
        [run] if !args.runs.is_empty() => report::run_details(run),
        _ => report::run_table(&shown).to_string(),
    })?;
    if runs.is_empty() {
        console::note("this project has no runs yet; `sortie run` makes one");
    } else if shown.len() < runs.len() && !context.json {
        console::note(format!(
            "`--all` lists {} more",
            count(runs.len() - shown.len(), "older run")
        ));
    }
    if args.runs.is_empty() {
        crate::run::mention_strays(&context.config()?, &context.environment);
    }
    Ok(Status::Fine)
}
