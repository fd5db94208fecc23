//! Says what runs will take and cost, and hands them to their scheduler.

use super::{Draft, Workspace};
use crate::diagnostic::text::count;
use crate::diagnostic::{Error, Result, talk};
use crate::execute::{self, Refusal};
use crate::explain;
use crate::host::files;
use crate::record::{Run, SchedulerChoice};
use crate::shape::{Cost, Memory, Request};

/// More shapes than this are not listed one by one.
const MOST_LISTED: usize = 8;

/// `would` marks a dry run.
pub fn announce(workspace: &Workspace, drafts: &[Draft], would: &str) {
    if let Some(silence) = workspace.site.silence() {
        talk::warn(
            &silence
                .clone()
                .within("the request is made without knowing the cluster's nodes and limits"),
        );
    }
    let mut shapes: indexmap::IndexMap<(&str, String), usize> = Default::default();
    for same in
        drafts.chunk_by(|a, b| a.record.job == b.record.job && a.record.request == b.record.request)
    {
        *shapes
            .entry((&same[0].record.job, describe(&same[0].record.request, &workspace.site.name)))
            .or_default() += same.len();
    }
    for ((job, shape), runs) in shapes.iter().take(MOST_LISTED) {
        let times = if *runs > 1 { format!(", {}", count(*runs, "run")) } else { String::new() };
        match would {
            "" => talk::step("Job", format!("{job}{times}: {shape}")),
            would => talk::step(would, format!("run {job}{times}: {shape}")),
        }
    }
    if shapes.len() > MOST_LISTED {
        talk::step("", format!("and {} more", count(shapes.len() - MOST_LISTED, "shape")));
    }
    if let Some(allocation) = &workspace.allocation {
        talk::note(format!("using allocation {}, which you already hold", allocation.id));
    }
    let batch_jobs = drafts.iter().filter(|draft| draft.record.scheduler == SchedulerChoice::Slurm);
    let mut totals: indexmap::IndexMap<String, f64> = Default::default();
    for Draft { record, .. } in batch_jobs.clone() {
        let attempts = record.continuation.as_ref().map_or(1, |continuation| continuation.attempts);
        if let Some(Cost { amount, unit }) = most_cost(&record.request) {
            *totals.entry(unit).or_default() += amount * f64::from(attempts);
        }
    }
    if batch_jobs.clone().any(|draft| draft.record.request.is_overruled) {
        talk::step("Cost", "unknown, since an option for sbatch changes what the job holds");
    } else if !totals.is_empty() {
        let totals: Vec<String> =
            totals.into_iter().map(|(unit, amount)| Cost { amount, unit }.to_string()).collect();
        let runs = if drafts.len() > 1 {
            format!(" for {}", count(drafts.len(), "run"))
        } else {
            String::new()
        };
        let continues = drafts
            .iter()
            .any(|draft| draft.record.continuation.as_ref().is_some_and(|it| it.attempts > 1));
        let attempts = if continues { ", if every attempt is used" } else { "" };
        talk::step("Cost", format!("at most {}{runs}{attempts}", totals.join(" and ")));
    }
}

/// Where the site's billing is unknown, what the job can hold.
pub(super) fn most_cost(request: &Request) -> Option<Cost> {
    if request.is_overruled {
        return None;
    }
    request.cost.clone().or_else(|| {
        let node_hours = f64::from(request.nodes) * request.time?.minutes() as f64 / 60.0;
        let (each, unit) = match (request.gpus_per_node, request.whole_nodes) {
            (0, true) => (1, "node-hours"),
            (0, false) => {
                (request.ranks_per_node.saturating_mul(request.cores_per_rank), "core-hours")
            }
            (gpus, _) => (gpus, "GPU-hours"),
        };
        Some(Cost { amount: node_hours * f64::from(each), unit: unit.to_owned() })
    })
}

fn describe(request: &Request, site: &str) -> String {
    let mut text =
        format!("{} of {}", count(request.ranks, "rank"), count(request.cores_per_rank, "core"));
    if request.gpus_per_node > 0 {
        text += &format!(", {}", count(request.gpus_per_node.saturating_mul(request.nodes), "GPU"));
    }
    text += &match &request.partition {
        Some(partition) => format!(", on {} of {partition} ({site})", count(request.nodes, "node")),
        None => format!(", on {site}"),
    };
    text.extend(
        request
            .memory
            .filter(|memory| *memory != Memory::ALL && !request.is_overruled)
            .map(|memory| format!(", {memory} a node")),
    );
    text.extend(request.time.map(|time| format!(", for up to {time}")));
    text
}

/// Runs that are refused are removed. When some went before them, those come with the error.
pub fn submit(workspace: &Workspace, mut runs: Vec<Run>) -> Result<(Vec<Run>, Option<Error>)> {
    let Some(choice) = runs.first().map(|run| run.record.scheduler) else {
        return Ok((runs, None));
    };
    let ignored: Vec<&str> = workspace
        .environment
        .names()
        .filter(|name| name.starts_with("SBATCH_") && *name != "SBATCH_ACCOUNT")
        .collect();
    if choice == SchedulerChoice::Slurm && !ignored.is_empty() {
        talk::note(format!(
            "ignoring {}, which would overrule the script; use `--sbatch` instead",
            ignored.join(", ")
        ));
    }
    let refusal = execute::scheduler(choice, workspace.environment)
        .submit(&mut Vec::from_iter(&mut runs))
        .err();
    let error = refusal.map(|Refusal { first_refused, error }| {
        runs.drain(first_refused..).for_each(|run| drop(files::discard(&run.dir)));
        let causes = explain::text(error.quoted().unwrap_or_default(), Some(&workspace.site));
        let error = causes.iter().fold(error, |error, cause| {
            error.hint(format!("{}: {}", cause.cause.trim_end_matches('.'), cause.fix))
        });
        error.hint("`--dry-run` shows the script that was refused")
    });
    let deferred = runs.iter().filter(|run| execute::is_deferred(run)).count();
    match &runs[..runs.len() - deferred] {
        [] if deferred > 0 => {}
        [] => return error.map_or(Ok((runs, None)), Err),
        [run] => match (choice, &run.record.outcome.scheduler_id) {
            (SchedulerChoice::Slurm, Some(id)) => talk::step(
                "Submitted",
                format!("{} as job {id}, in {}", run.id(), run.dir.display()),
            ),
            (SchedulerChoice::Slurm, None) => {}
            _ => talk::step("Started", format!("{}, in {}", run.id(), run.dir.display())),
        },
        [first, .., last] => {
            let verb = if choice == SchedulerChoice::Slurm { "Submitted" } else { "Started" };
            talk::step(
                verb,
                format!(
                    "{} to {}, in {}",
                    first.id(),
                    last.id(),
                    first.dir.parent().unwrap_or(&first.dir).display()
                ),
            );
        }
    }
    if deferred > 0 {
        execute::refresh(&mut runs, workspace.environment);
        talk::note(format!(
            "the site's limit on queued jobs holds back {}, for sortie to submit while it follows, or for `sortie resume`",
            count(deferred, "run")
        ));
    }
    Ok((runs, error))
}
