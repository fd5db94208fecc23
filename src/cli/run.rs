use std::num::NonZeroU32;

use serde_json::json;

use super::context::print_verbatim;
use super::sbatch_habits::mistaken_job;
use super::{Context, Status};
use crate::check::Rule;
use crate::diagnostic::{Error, Result, console};
use crate::execute::{Interrupt, Sink};
use crate::host::Environment;
use crate::profiler::RankRange;
use crate::recipe::Sweep;
use crate::record::{Run, RunState};
use crate::run::{Draft, RunOptions, Stdin, Workspace, watch};
use crate::shape::Shape;
use crate::site::Site;

/// Build what is stale, then check, submit, follow and judge a job
#[derive(clap::Args)]
#[command(after_help = "\
Ctrl-C detaches from a Slurm job, which goes on; it cancels a local one.

Examples:
  sortie run smoke
  sortie run smoke --site lumi --nodes 2 --dry-run
  sortie run smoke --vary ranks=1,2,4 --repeat 5
  sortie run --ranks 4 --time 10m -- ./solver input")]
pub struct Args {
    /// Jobs of the recipe, sortie.toml; with none, its only job
    #[arg(value_name = "JOB")]
    jobs: Vec<String>,
    /// Added to the job's command; with no job named, the command itself
    #[arg(last = true, value_name = "ARGS")]
    arguments: Vec<String>,
    /// Print the builds, the cost and each job script, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Return once the jobs are submitted
    #[arg(long)]
    detach: bool,
    /// Run with each value of a shape key, `bind`, `container`, `env.NAME` or `vars.NAME`
    #[arg(long, value_name = "KEY=A,B")]
    vary: Vec<String>,
    /// Run in this Apptainer or Singularity image; `none` runs natively
    #[arg(long, value_name = "IMAGE")]
    container: Option<String>,
    /// Run it, or each point of its sweep, N times
    #[arg(long, value_name = "N")]
    repeat: Option<NonZeroU32>,
    /// Profile each rank with this tool; `auto` picks one for the backend
    #[arg(long, value_name = "TOOL")]
    profiler: Option<String>,
    /// Profile only these ranks, such as 0,4-7
    #[arg(long, value_name = "RANKS", value_delimiter = ',', requires = "profiler")]
    profiler_ranks: Vec<RankRange>,
    /// Run in spite of the findings of these rules of `sortie check`
    #[arg(long, value_name = "RULE", value_delimiter = ',')]
    allow: Vec<Rule>,
    #[command(flatten)]
    shape: Shape,
}

pub fn run(args: Args, context: &Context) -> Result<Status> {
    match start(args, context) {
        Err(error) if !error.findings().is_empty() => {
            console::error(&error);
            context.show(json!({ "runs": [], "findings": error.findings() }), String::new)?;
            Ok(Status::Failed)
        }
        other => other,
    }
}

fn start(mut args: Args, context: &Context) -> Result<Status> {
    if let Some(image) = &args.container {
        if args.vary.iter().any(|flag| flag.starts_with("container=")) {
            return Err(Error::new("`container` is both varied and fixed by a flag")
                .hint("leave one of the two out"));
        }
        // The image becomes a point of a sweep, so that its runs are never taken for native ones.
        args.vary.push(format!("container={image}"));
    }
    let mistaken = mistaken_job(&args.jobs, context);
    let names_jobs = args.arguments.is_empty() || !args.jobs.is_empty();
    let mut workspace = context.workspace(names_jobs && mistaken.is_none())?;
    if let Some((name, error)) = mistaken
        && !workspace.job_names()?.contains(name)
    {
        return Err(error);
    }
    workspace.recipe.wants_debug_info = args.profiler.is_some();
    let sweep = Sweep { shape: args.shape, vary: args.vary, repeat: args.repeat.map(u32::from) };
    let options = RunOptions {
        jobs: args.jobs,
        arguments: args.arguments,
        stdin: Stdin::of_this_process()?,
        sweep,
        allow: args.allow,
        strict: context.strict,
        profiler: args.profiler,
        profiled_ranks: args.profiler_ranks,
    };
    if args.dry_run {
        show_scripts(&workspace.dry_run(&options)?, context)?;
        return Ok(Status::Fine);
    }
    let (runs, status) =
        start_and_follow(&workspace, &options, (!args.detach).then(|| sink(context)))?;
    context.show_runs(&runs, String::new)?;
    Ok(status)
}

/// Where the output of jobs goes.
pub(super) fn sink(context: &Context) -> Sink {
    if context.json { Sink::Stderr } else { Sink::Stdout }
}

/// Starts the runs and, given a `sink` for their output, follows them.
pub(super) fn start_and_follow(
    workspace: &Workspace,
    options: &RunOptions,
    sink: Option<Sink>,
) -> Result<(Vec<Run>, Status)> {
    let (mut runs, refusal) = workspace.start(options)?;
    if let Some(error) = refusal {
        console::error(&error);
        let note =
            "the runs before it were submitted; see `sortie status`, or `sortie cancel last`";
        console::note(note);
        return Ok((runs, Status::Unable));
    }
    if sink.is_none() && runs.iter().any(|run| run.record.scheduler.is_allocation()) {
        console::note(
            "runs in an allocation end with it, and with the step that started them; `sortie logs -f` waits for them",
        );
    }
    let follow = |sink| follow(&mut runs, Some(&workspace.site), workspace.environment, sink);
    let status = sink.map_or(Ok(Status::Fine), follow)?;
    Ok((runs, status))
}

pub(super) fn follow(
    runs: &mut [Run],
    site: Option<&Site>,
    environment: &Environment,
    sink: Sink,
) -> Result<Status> {
    Ok(match watch(runs, site, environment, sink, Interrupt::catch()?)? {
        false => Status::Unable,
        true => Status::failed_if(runs.iter().any(|run| run.state() != RunState::Passed)),
    })
}

pub(super) fn show_scripts(drafts: &[Draft], context: &Context) -> Result<()> {
    if !context.json {
        let of_draft =
            |draft: &Draft| draft.pack_script.clone().into_iter().chain([draft.script()]);
        let scripts = Vec::from_iter(drafts.iter().flat_map(of_draft));
        return print_verbatim(scripts.join("\n").as_bytes());
    }
    let describe = |draft @ Draft { record, dir, .. }: &Draft| {
        json!({
            "id": record.id, "job": record.job, "point": record.point, "state": RunState::Pending,
            "reason": "this is a dry run", "attempt": 1, "scheduler_id": null, "dir": dir, "metrics": {}, "checked": record.checked(),
            "request": record.request, "script": draft.script(),
        })
    };
    let runs = Vec::from_iter(drafts.iter().map(describe));
    context.show(json!({ "dry_run": true, "runs": runs }), String::new)
}
