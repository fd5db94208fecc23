use std::io::BufReader;
use std::path::PathBuf;
use std::time::Duration;

use super::context::print_verbatim;
use super::{Context, Status};
use crate::diagnostic::{Error, Result, console};
use crate::host::files;
use crate::place::Survey;
use crate::rank;
use crate::report::survey_text;

/// Inside srun, mpirun or mpiexec: show and judge the cores and GPUs that each rank really has
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  srun sortie where\n  srun sortie bind -- sortie where\n  \
                        srun sortie where --raw | sortie where -")]
pub struct Args {
    /// Judge the lines that --raw printed, from this file or from stdin (-)
    #[arg(value_name = "FILE or -", conflicts_with_all = ["raw", "threads", "no_gpus"])]
    lines: Option<PathBuf>,
    /// Print one line for this rank, and use no network
    #[arg(long)]
    raw: bool,
    /// Show where the OpenMP runtime, or that library, puts each thread
    #[arg(long, value_name = "LIBRARY", require_equals = true)]
    threads: Option<Option<String>>,
    /// The program uses no GPU, so judge only the cores
    #[arg(long)]
    no_gpus: bool,
    /// List every kind of node, even if that takes more than a screen
    #[arg(long)]
    all: bool,
    /// How long to wait for a silent rank
    #[arg(long, value_name = "SECONDS", default_value_t = 10)]
    wait: u16,
}

pub fn run(args: Args, context: &Context) -> Result<Status> {
    let survey = match &args.lines {
        Some(file) if file.as_os_str() == "-" => Some(Survey::read(std::io::stdin().lock())?),
        Some(file) => Some(Survey::read(BufReader::new(files::open(file)?))?),
        None => in_a_rank(&args, context)?,
    };
    let Some(survey) = survey else { return Ok(Status::Fine) };
    context.show(&survey, || survey_text(&survey, args.all))?;
    if survey.ranks_reported < survey.ranks_expected {
        let missing = Error::new("some ranks are missing, so there is no verdict on the whole");
        console::warn(&match args.lines {
            Some(_) => missing,
            None => missing.hint("without a network: `srun sortie where --raw | sortie where -`"),
        });
        return Ok(Status::Unable);
    }
    Ok(context.status_of(&survey.findings))
}

/// Observes this rank. Returns the survey of all ranks in the one that is to show it, and else `None`.
fn in_a_rank(args: &Args, context: &Context) -> Result<Option<Survey>> {
    let mut own = rank::observe(&context.environment, !args.no_gpus)?;
    if let Some(runtime) = &args.threads {
        own.has.thread_cpus = rank::thread_cpus(runtime.as_deref())?;
        own.has.threads = Some(own.has.thread_cpus.len() as u32);
    }
    let print = |line: &str| print_verbatim(line.as_bytes());
    if args.raw {
        return print(&own.line()?).map(|()| None);
    }
    rank::gather(own, &context.environment, Duration::from_secs(args.wait.into()), print)
}
