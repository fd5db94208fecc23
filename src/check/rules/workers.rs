//! Whether torchrun or its kin starts as many workers as the job has room for.

use super::{Findings, Rule, RuleInput, severity_for};
use crate::check::job::SlurmRequest;
use crate::check::launch::{Launch, Launcher, VISIBILITY};
use crate::check::workers::WorkerStart;
use crate::diagnostic::Severity::{Error, Note, Warning};
use crate::diagnostic::nearest;
use crate::diagnostic::text::count;
use crate::python::LauncherRole::{All, Each, Nodes};

pub(super) fn check(input: &RuleInput, found: &mut Findings) {
    for launch in &input.view.launches {
        let Some(start) = WorkerStart::of(launch.first()) else { continue };
        misspelt_options(&start, found);
        let Some(job) = input.view.job() else { continue };
        if !multiplied(launch, &start, job, found) && input.facts.is_hand_written {
            against_gpus(input, launch, &start, job, found);
        }
    }
}

fn misspelt_options(start: &WorkerStart, found: &mut Findings) {
    let known = &start.call.launcher.all_options;
    for word in start.words[..start.call.script_at].iter().filter(|it| it.value.starts_with("--")) {
        let written = word.value[2..].split('=').next().unwrap_or_default();
        let name = written.replace('-', "_");
        let is_known = known.iter().any(|own| own.starts_with(&name));
        if let Some(meant) = nearest(&name, known.iter()).filter(|_| !is_known) {
            let message = format!("{} has no option `--{written}`", start.call.name());
            let (place, fix) = (word.place.as_ref(), format!("did you mean `--{meant}`?"));
            found.add(Rule::InvalidOption, Warning, place, message, fix).corrected =
                place.and_then(|it| it.rewritten(written, meant));
        }
    }
}

/// Returns whether the launcher is started too often.
fn multiplied(
    launch: &Launch,
    start: &WorkerStart,
    job: &SlurmRequest,
    found: &mut Findings,
) -> bool {
    let name = start.call.name();
    // A wrapper may start it in one task of each node, or give each copy GPUs of its own.
    let values = |start: &WorkerStart| {
        let visible = VISIBILITY.iter().filter_map(|name| start.rank.state.exported(name));
        Vec::from_iter(visible.map(|it| it.value.clone()))
    };
    let is_like = |rank| WorkerStart::of(rank).is_some_and(|other| values(&other) == values(start));
    if launch.launcher == Launcher::None || !launch.ranks.iter().take(2).all(is_like) {
        return false;
    }
    let nodes = start.range(Nodes).map(|it| it.1);
    let per_node = launch.tasks_per_node.or_else(|| Some(launch.tasks?.div_ceil(nodes?)));
    let Some(copies) = per_node.filter(|copies| *copies > 1) else {
        let is_spread = start.spreads() && launch.nodes > Some(1);
        if is_spread {
            let message = format!(
                "{name} is started on each node, and each copy starts the workers of all the nodes"
            );
            let fix =
                "start it once, without srun; or give it `--no_ssh` and each node's `--node_rank`";
            found.add(
                Rule::LauncherMultiplied,
                severity_for(launch, Error),
                launch.place(),
                message,
                fix,
            );
        }
        return is_spread;
    };
    let (each, gpus) = (start.each(), job.held_gpus());
    let is_divided =
        ["gpus-per-task", "gpu-bind"].iter().any(|it| launch.inherited(job, it).is_some());
    // Each task may stand for a node, with its own share of the GPUs.
    let is_one_world = nodes.is_none() || nodes == launch.tasks || launch.tasks.is_none();
    let exceeds = each.zip(gpus).map(|(each, gpus)| each.saturating_mul(copies) > gpus);
    if is_one_world && (is_divided || each == Some(1) || exceeds == Some(false)) {
        return false;
    }
    let is_sure =
        !is_divided && !launch.first().is_lost && each > Some(1) && exceeds != Some(false);
    let workers = each.map_or("its own workers".into(), |each| count(each, "worker"));
    let message = format!(
        "{name} is started {copies} times for one node, and each copy starts {workers}{}",
        gpus.map_or(String::new(), |gpus| format!(", for the node's {}", count(gpus, "GPU")))
    );
    let fix = format!(
        "start one task on each node, with `--ntasks-per-node=1`; or keep the tasks and start the program without {name}"
    );
    let severity = severity_for(launch, if is_sure { Error } else { Warning });
    found.add(Rule::LauncherMultiplied, severity, launch.place(), message, fix);
    true
}

fn against_gpus(
    input: &RuleInput,
    launch: &Launch,
    start: &WorkerStart,
    job: &SlurmRequest,
    found: &mut Findings,
) {
    let (name, given) = (start.call.name(), start.get(Each).or(start.get(All)));
    let on_one_node =
        start.get(All).filter(|_| job.nodes == Some(1)).and_then(|it| it.value.parse().ok());
    let asked = job.gpus_per_node.or(job.options.gpus("gpus").filter(|_| job.nodes.is_none()));
    let (Some(each), Some(gpus)) = (start.each().or(on_one_node), asked) else { return };
    let chosen = VISIBILITY.iter().filter_map(|name| start.rank.state.exported(name));
    let chosen = chosen.filter(|it| it.place.is_some()).filter_map(|it| it.known());
    let chosen = chosen.map(|list| list.split(',').count() as u32).min();
    let held = job.held_gpus().or(Some(gpus).filter(|_| !job.options.has("exclusive")));
    let place = given.as_ref().and_then(|it| it.place.as_ref()).unwrap_or(launch.place());
    let workers = count(each, "worker");
    if let Some(seen) = held.into_iter().chain(chosen).min().filter(|seen| each > *seen) {
        let message =
            format!("{name} starts {workers} on a node, and sees {} there", count(seen, "GPU"));
        let fix = "start one worker for each GPU, or ask for more GPUs on each node";
        found.add(Rule::DoesNotFit, severity_for(launch, Warning), place, message, fix);
    } else if each < gpus
        && launch.tasks_per_node == Some(1)
        && job.nodes.is_some()
        && !launch.call.background
        && !input.view.launches.iter().any(|other| {
            !std::ptr::eq(other, launch)
                && (other.call.background || WorkerStart::of(other.first()).is_some())
        })
    {
        // One process may well spread a model over several GPUs.
        let severity = if each == 1 && !start.call.launcher.counts_one { Note } else { Warning };
        let message =
            format!("{name} starts {workers} on a node, and the job holds {gpus} GPUs there");
        let fix = "start one worker for each GPU, or ask for fewer GPUs";
        found.add(Rule::NotLaunched, severity_for(launch, severity), place, message, fix);
    }
}
