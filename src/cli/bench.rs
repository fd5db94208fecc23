use std::num::NonZeroU32;

use super::context::print;
use super::run::{show_scripts, start_and_follow};
use super::{Context, Status};
use crate::bench::worker::{self, WorkerTask};
use crate::bench::{self, Options};
use crate::diagnostic::{Error, Result, console};
use crate::execute::Sink;
use crate::record::Run;
use crate::report::bench_table;
use crate::shape::Shape;

/// Measure what a GPU can do: arithmetic, memory and transfers
#[derive(clap::Args)]
#[command(
    after_help = "`--gpu a40,l40` runs one job for each model, and prints them side by side."
)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// Measure each device N times, for `sortie compare`
    #[arg(long, value_name = "N")]
    repeat: Option<NonZeroU32>,
    /// Print each job script, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Return once the jobs are submitted
    #[arg(long)]
    detach: bool,
    /// Measure nothing, and print the table of these runs, or of the latest benchmark
    #[arg(long, value_name = "RUN", num_args = 0.., conflicts_with_all = ["dry_run", "detach"])]
    show: Option<Vec<String>>,
    /// Be the process that loads OpenCL; the job runs this
    #[arg(long, hide = true)]
    worker: Option<WorkerTask>,
    #[command(flatten)]
    shape: Shape,
}

pub fn run(args: Args, context: &Context) -> Result<Status> {
    let Args { options, repeat, dry_run, detach, show, worker, shape } = args;
    if let Some(task) = worker {
        let is_whole = worker::work(task, &options, &context.environment, print)?;
        return Ok(Status::failed_if(!is_whole));
    }
    if let Some(names) = show {
        return show_table(&earlier(&names, context)?, context).map(|()| Status::Fine);
    }
    let place = (context.site()?, context.config()?);
    let (workspace, mut run_options) =
        bench::prepare(&options, shape, place, &context.environment, &context.folder, dry_run)?;
    (run_options.sweep.repeat, run_options.strict) = (repeat.map(u32::from), context.strict);
    if dry_run {
        return show_scripts(&workspace.dry_run(&run_options)?, context).map(|()| Status::Fine);
    }
    // The job's own lines are only progress here.
    let sink = (!detach).then_some(Sink::Stderr);
    let (runs, status) = start_and_follow(&workspace, &run_options, sink)?;
    show_table(&runs, context).map(|()| status)
}

fn earlier(names: &[String], context: &Context) -> Result<Vec<Run>> {
    let mut runs = context.runs(names)?;
    runs.retain(|run| bench::is_benchmark(&run.record));
    let latest = runs.last().map(|run| run.record.sweep.clone()).ok_or_else(|| {
        Error::new("there is no such benchmark to show")
            .hint("`sortie bench` makes one; its runs belong to the project or folder that it is called in")
    })?;
    runs.retain(|run| !names.is_empty() || run.record.sweep == latest);
    Ok(runs)
}

fn show_table(runs: &[Run], context: &Context) -> Result<()> {
    let has_figures = runs.iter().any(|run| !run.record.outcome.metrics.is_empty());
    context.show_runs(runs, || {
        if has_figures { bench_table(runs).to_string() } else { String::new() }
    })?;
    if runs.iter().any(|run| run.state().is_active()) {
        console::note("`sortie bench --show` prints the table once the jobs have ended");
    } else if !has_figures {
        console::note("nothing was measured; `sortie logs` shows why");
    } else if runs.iter().any(|run| run.record.command.iter().any(|word| word == "--quick")) {
        console::note("`--quick` gives rough figures, and its buffers fit in a cache");
    }
    Ok(())
}
