//! Whether the ranks of PyTorch or JAX will find each other.

use std::rc::Rc;

use super::{Findings, Rule, RuleInput, severity_for};
use crate::check::bash::{Place, Text, is_known};
use crate::check::commands::COMMANDS;
use crate::check::launch::{Launch, Launcher};
use crate::check::mistakes::MISTAKES;
use crate::check::rank::Rank;
use crate::check::workers::WorkerStart;
use crate::diagnostic::Severity::{self, Error, Warning};
use crate::diagnostic::text::count;
use crate::host::Patterns;
use crate::python::LauncherRole::{self, Address, Alone, Backend, Config, Id, Nodes, Port};
use crate::slurm::SCONTROL;
use crate::slurm::variable::{JOB_ID, JOB_NODELIST, NODEID};

const ADDRESSES: [&str; 2] = ["MASTER_ADDR", "JAX_COORDINATOR_ADDRESS"];

/// A fault: its severity, its place, the message and the fix.
type Fault = (Severity, Option<Place>, String, String);

pub(super) fn check(input: &RuleInput, found: &mut Findings) {
    for launch in input.view.steps().filter(|it| !it.first().is_utility()) {
        // The first node may rightly take itself for the meeting place.
        let rank = launch.on_second_node.as_ref().unwrap_or(launch.first());
        let fault = match WorkerStart::of(rank) {
            Some(start) if start.spreads() => None,
            Some(start) => of_workers(input, launch, &start),
            None => of_ranks(input, launch, rank),
        };
        if let Some((severity, place, message, fix)) = fault {
            let severity = if rank.is_lost { severity.min(Warning) } else { severity };
            let place = place.as_ref().unwrap_or(launch.place());
            found.add(Rule::WrongRendezvous, severity_for(launch, severity), place, message, fix);
        }
    }
}

/// Slurm uses no more nodes than there are tasks.
fn nodes_of(launch: &Launch) -> u32 {
    launch.nodes.unwrap_or(1).min(launch.tasks.unwrap_or(u32::MAX))
}

fn of_ranks(input: &RuleInput, launch: &Launch, rank: &Rank) -> Option<Fault> {
    let own = |name| rank.state.exported(name).filter(|it| it.place.is_some());
    // Another program may have no use for these variables.
    let is_python = COMMANDS.is_python(rank.name()) || rank.name().ends_with(".py");
    let fault = ADDRESSES.into_iter().find_map(|name| address(launch, rank, own(name)?));
    let fault = fault.or_else(|| differing(launch, rank, own("MASTER_PORT")?, "port"));
    let size = || {
        let (size, job) = (own("WORLD_SIZE")?, input.view.job()?);
        let (tasks, nodes) = (launch.tasks?, launch.nodes?);
        // The program may start a worker for each GPU, and count either those or the nodes.
        let gpus = job.gpus_per_node?.saturating_mul(nodes);
        let world = size.value.parse().ok().filter(|it| ![tasks, nodes, gpus].contains(it))?;
        let message =
            format!("WORLD_SIZE is {world}, and the launch starts {}", count(tasks, "rank"));
        Some((Warning, size.place.clone(), message, format!("set it to {tasks}")))
    };
    let (severity, place, message, fix) = fault.or_else(|| size().filter(|_| is_python))?;
    Some((if is_python { severity } else { Warning }, place, message, fix))
}

fn of_workers(input: &RuleInput, launch: &Launch, start: &WorkerStart) -> Option<Fault> {
    let (name, rank) = (start.call.name(), start.rank);
    let fault = |severity, text: Option<Text>, message: String, fix: &str| {
        Some((severity, text.and_then(|it| it.place), message, fix.to_owned()))
    };
    let (wanted, nodes) = (start.range(Nodes), nodes_of(launch));
    let is_alone = launch.call.background || !input.facts.is_hand_written;
    if let Some(((least, _), tasks)) = wanted.zip(launch.tasks).filter(|_| !is_alone)
        && least > tasks
        && input.view.job().is_some_and(|job| job.nodes.is_some())
    {
        let message = format!("{name} waits for {least} nodes, and is started on {tasks}");
        return fault(Error, start.get(Nodes), message, "make the two counts agree");
    }
    if nodes < 2 {
        return None;
    }
    // Copies that get different arguments are meant to work apart.
    let arguments = |start: &WorkerStart| {
        Vec::from_iter(start.words[start.call.script_at..].iter().map(|it| it.value.clone()))
    };
    let first = WorkerStart::of(launch.first());
    let is_same_work = first.as_ref().is_some_and(|first| arguments(first) == arguments(start));
    let to_join = format!(
        "give it the number of nodes, the first node's address, and `${NODEID}` of each task as the node's rank"
    );
    if start.get(Alone).is_some() {
        let message = format!(
            "`--standalone` keeps {name} to one node, so each of the {nodes} nodes works alone"
        );
        let may_differ = rank.is_scripted && !arguments(start).iter().all(|it| is_known(it));
        return fault(
            if may_differ { Warning } else { Error },
            start.get(Alone),
            message,
            &to_join,
        )
        .filter(|_| is_same_work);
    }
    // In a recipe's job, sortie supplies what the command leaves out.
    let is_complete = input.facts.is_hand_written && !start.is_open;
    let lacks = |role| is_complete && start.get(role).is_none() && start.get(Config).is_none();
    if let Some((_, most)) = wanted.filter(|(_, most)| *most < nodes)
        && (is_complete || start.get(Nodes).is_some())
    {
        let message = format!(
            "{name} is started on {nodes} nodes, and expects {most}, so they do not work together"
        );
        return fault(Warning, start.get(Nodes), message, &to_join).filter(|_| is_same_work);
    }
    if start.call.launcher.needs_hosts && lacks(LauncherRole::Hosts) {
        let message =
            format!("{name} has no list of hosts, so each of the {nodes} nodes works alone");
        return fault(
            Warning,
            None,
            message,
            "give it `--hostfile` and start it once, or use torchrun",
        );
    }
    let is_static = start.get(Backend).is_none_or(|it| it.value == "static");
    let differs = |role, what| differing(launch, rank, &start.get(role)?, what);
    let by_value = start.get(Address).and_then(|it| address(launch, rank, &it));
    let by_value = by_value.or_else(|| differs(Port, "port")).or_else(|| differs(Address, "port"));
    if let Some(fault) = by_value.or_else(|| differs(Id, "id").filter(|_| !is_static)) {
        return Some(fault);
    }
    // Only torchrun has no default configuration, which could hold what the command lacks.
    let is_plain = start.call.launcher.counts_one;
    let severity = if is_plain { Error } else { Warning };
    if lacks(Address) && is_plain {
        let message =
            format!("{name} is given no address, so each node looks for the others on itself");
        return fault(
            severity,
            None,
            message,
            &format!("give it `--rdzv_endpoint=$MASTER_ADDR:29500`, and {}", first_node()),
        );
    }
    let place = start.get(LauncherRole::Place);
    let is_constant = match (&place, first.and_then(|it| it.get(LauncherRole::Place))) {
        (Some(own), Some(first)) => {
            // `rank-variable-expanded-early` has the better message for that cause.
            own.known() == Some(&first.value) && !is_expanded_early(launch)
        }
        _ => lacks(LauncherRole::Place) && is_same_work,
    };
    let message =
        format!("{name} gets the same rank on every node, so the nodes never work together");
    let fix = format!(
        "let each task expand `${NODEID}` as that rank, inside `bash -c '...'`; or use `--rdzv_backend=c10d`"
    );
    fault(severity, place, message, &fix).filter(|_| is_constant && is_static)
}

fn is_expanded_early(launch: &Launch) -> bool {
    let mut words = launch.call.words.iter();
    launch.first().early.is_some() || words.any(|it| it.early.is_some())
}

fn first_node() -> String {
    format!(
        "set the address in the batch script, to `$({SCONTROL} show hostnames ${JOB_NODELIST} | head -n 1)`"
    )
}

fn address(launch: &Launch, rank: &Rank, address: &Text) -> Option<Fault> {
    let nodes = Some(nodes_of(launch)).filter(|nodes| *nodes > 1)?;
    let message = if MISTAKES.signs.local_address.is_match(&address.value) {
        format!(
            "the ranks on {nodes} nodes each look for the others on their own node, at `{}`",
            address.value
        )
    } else if is_made_in_rank(launch, rank, address, &MISTAKES.signs.own_address, 0) {
        format!(
            "each task takes its own node for the meeting place, so the {nodes} nodes never meet"
        )
    } else {
        return None;
    };
    Some((Error, address.place.clone(), message, first_node()))
}

fn differing(launch: &Launch, rank: &Rank, value: &Text, what: &str) -> Option<Fault> {
    let is_own = launch.tasks.max(launch.nodes) > Some(1)
        && is_made_in_rank(launch, rank, value, &MISTAKES.signs.own_number, 0);
    let message =
        format!("each task chooses its own {what} for the rendezvous, so the ranks never meet");
    let fix = format!("choose it once, in the batch script, or derive it from `${JOB_ID}`");
    // The tasks of one node may be meant to work apart.
    let severity = if launch.nodes > Some(1) { Error } else { Warning };
    is_own.then(|| (severity, value.place.clone(), message, fix))
}

/// Whether each rank's own shell makes `value` from one of `signs`, also through its variables.
fn is_made_in_rank(
    launch: &Launch,
    rank: &Rank,
    value: &Text,
    signs: &Patterns,
    depth: u8,
) -> bool {
    let Some(place) = value.place.as_ref().filter(|_| depth < 3 && value.known().is_none()) else {
        return false;
    };
    let is_here = |text: &Text| {
        text.place
            .as_ref()
            .is_some_and(|it| Rc::ptr_eq(&it.source, &place.source) && it.span == place.span)
    };
    let (batch, written) = (&launch.call, place.text());
    if launch.launcher == Launcher::None
        || batch.words.iter().chain(batch.state.own().map(|it| it.1)).any(is_here)
    {
        return false;
    }
    let mut names = written.split(|c: char| !c.is_alphanumeric() && c != '_').take(16);
    // A default gives way to the batch script's value.
    if written.contains(":-") && names.clone().any(|name| batch.state.exported(name).is_some()) {
        return false;
    }
    signs.is_match(written)
        || names.any(|name| {
            let inner = rank.state.get(name).filter(|it| !is_here(it));
            inner.is_some_and(|it| is_made_in_rank(launch, rank, it, signs, depth + 1))
        })
}
