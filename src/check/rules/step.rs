//! Whether a launch suits its job, its Slurm and its site.

use super::{Findings, Rule, RuleInput, severity_for};
use crate::check::bash::Certainty;
use crate::check::commands::COMMANDS;
use crate::check::facts::Found;
use crate::check::job::times;
use crate::check::launch::{Launch, Launcher};
use crate::check::mistakes::MISTAKES;
use crate::check::options::GPU_OPTIONS;
use crate::check::prediction::StepOnNode;
use crate::diagnostic::OkOrLog;
use crate::diagnostic::Severity::{self, Error, Note, Warning};
use crate::diagnostic::text::count;
use crate::site::{MpiKind, MpiSettings};
use crate::slurm::{SRUN, variable};

/// A step that asks for more than its job has: the severity, the options to blame, and the message.
type StepExcess = (Severity, &'static [&'static str], String);

pub(super) fn check(input: &RuleInput, found: &mut Findings) {
    let job_fits = input.view.has_directives()
        && !found.has_error(&[Rule::DoesNotFit, Rule::ConflictingOptions]);
    for (launch, located) in input.view.launches.iter().zip(&input.facts.launchers) {
        if launch.launcher == Launcher::None {
            continue;
        }
        launcher(input, launch, located, found);
        pmi(input, launch, found);
        cpus_not_inherited(input, launch, found);
        let steps = input.steps(launch);
        for exceeds in [nodes, cpus, tasks, gpus, memory].into_iter().filter(|_| job_fits) {
            let excesses: Option<Vec<StepExcess>> = steps.iter().map(exceeds).collect();
            if let Some((severity, options, message)) = excesses.and_then(|mut all| all.pop()) {
                let fix = "ask for less in the step, or for more in the directives";
                let is_short_of_slots = severity == Note
                    && options[0] == "ntasks"
                    && launch.launcher == Launcher::Mpi
                    && !launch.options.has_any(&["overcommit", "nodes"])
                    && !MISTAKES.signs.counts_no_slots.is_match(input.outline());
                let severity = if is_short_of_slots { Warning } else { severity };
                let place = launch.place_of(options);
                found.add(Rule::DoesNotFit, severity_for(launch, severity), place, message, fix);
            }
        }
    }
}

fn nodes(StepOnNode { launch, job, .. }: &StepOnNode) -> Option<StepExcess> {
    let held = job.options.node_range().map(|(_, most)| most).or(job.nodes)?;
    let asked = launch.options.node_range()?.0;
    let message = format!("the step asks for {asked} nodes, and the job has {held}");
    (asked > held).then_some((Error, &["nodes"], message))
}

/// Returns the most CPUs that the job can hold, with `true` if that is for each node. The count is for
/// the whole job where it leaves the number of nodes open.
pub(super) fn held_cpus(step: &StepOnNode) -> Option<(u32, bool)> {
    let StepOnNode { job, node, .. } = step;
    let whole = step.cpus_of_node();
    if job.is_exclusive() == Some(true) || (job.is_exclusive().is_none() && whole.is_some()) {
        return Some((whole?, true));
    }
    // Sites give a GPU its own share of cores, and memory can draw more CPUs along.
    let by_gpus = job.options.may_want_gpus()
        && !job.options.has_any(&["cpus-per-task", "cpus-per-gpu"])
        && job.gpus_per_node > job.tasks_per_node;
    let by_layout = ["mincpus", "cores-per-socket", "sockets-per-node", "extra-node-info"];
    if by_gpus || job.options.has_any(&by_layout) {
        return whole.map(|whole| (whole, true));
    }
    let threads = node.map_or(1, |node| step.threads(node).max(job.threads(node)));
    let least = job.partitions.iter().filter_map(|it| it.min_cores).max().unwrap_or(1).max(1);
    let rounded = |cpus: u32, unit: u32| cpus.checked_next_multiple_of(unit).unwrap_or(cpus);
    let each = job.cpus_per_task().map(|cpus| rounded(cpus, threads));
    if job.options.has("cpus-per-gpu") {
        return Some((rounded(job.cpus_per_node()?, least * threads), true));
    }
    match job.nodes.is_some() || !job.options.has("ntasks") {
        true => Some((rounded(times(job.tasks_per_node, each)?, least * threads), true)),
        false => times(job.tasks, each).filter(|_| least == 1).map(|cpus| (cpus, false)),
    }
}

fn cpus(step: &StepOnNode) -> Option<StepExcess> {
    let StepOnNode { launch, job, .. } = step;
    let by_srun = launch.launcher == Launcher::Srun;
    if launch.options.has("overcommit") || job.options.has("overcommit") || launch.options.open {
        return None;
    }
    let each = step.cpus_per_task().filter(|_| by_srun).unwrap_or(1);
    let (held, per_node) = held_cpus(step)?;
    let (tasks, scope) =
        if per_node { (launch.tasks_per_node?, " on a node") } else { (launch.tasks?, "") };
    // Without `--ntasks-per-node`, Slurm may spread the tasks unevenly.
    let is_uneven = job.options.has("ntasks")
        && job.nodes > Some(1)
        && !job.options.has("ntasks-per-node")
        && launch.nodes != job.nodes;
    let asked = tasks.saturating_mul(each);
    let severity = match job.is_exclusive() {
        _ if asked <= held || is_uneven => return None,
        // On an unknown partition, a job that counts only nodes may get them whole.
        None if step.node.is_none()
            && !job.options.has_any(&["ntasks", "ntasks-per-node"])
            && (by_srun || job.options.memory("mem").is_none_or(|it| it.mebibytes() == 0)) =>
        {
            Note
        }
        _ if !by_srun => Warning,
        None if step.node.is_none() => Warning,
        _ => Error,
    };
    let message = format!(
        "the step asks for {asked} CPUs{scope} ({} with {each} each), and the job has {held}",
        count(tasks, "task")
    );
    Some((severity, &["cpus-per-task", "ntasks", "ntasks-per-node"], message))
}

/// Slurm lets a step have more tasks than its job asked for, as long as there are CPUs.
fn tasks(step: &StepOnNode) -> Option<StepExcess> {
    let StepOnNode { launch, job, .. } = step;
    let is_given = (job.options.has_any(&["ntasks", "ntasks-per-node"])
        || (launch.launcher == Launcher::Mpi && job.options.has("cpus-per-task")))
        && cpus(step).is_none();
    let (asked, held) = launch
        .tasks
        .zip(job.tasks.or(Some(1).filter(|_| {
            !job.options.open && !job.options.has_any(&["nodes", "ntasks", "ntasks-per-node"])
        })))
        .filter(|(asked, held)| is_given && asked > held)?;
    let message = format!("the step starts {asked} tasks, and the job asks for {held}");
    Some((Note, &["ntasks", "ntasks-per-node"], message))
}

fn gpus(step: &StepOnNode) -> Option<StepExcess> {
    let StepOnNode { launch, job, .. } = step;
    let is_own = launch.options.may_want_gpus() || job.options.has("gpus-per-task");
    let asked = step.gpus().filter(|_| is_own && launch.launcher == Launcher::Srun)?;
    let none = (job.is_exclusive() == Some(false) && !job.options.may_want_gpus()).then_some(0);
    let is_uneven = job.is_exclusive() != Some(true) && launch.nodes != job.nodes;
    let uneven = job.options.gpus("gpus").filter(|_| is_uneven);
    let held = uneven.or(job.held_gpus()).or(none).filter(|held| asked > *held)?;
    let message =
        format!("the step asks for {} on a node, and the job has {held}", count(asked, "GPU"));
    let may_fit = job.is_exclusive().is_none()
        && launch.options.has("gpus-per-task")
        && !job.options.has("gpus-per-task");
    Some((if may_fit { Warning } else { Error }, &GPU_OPTIONS, message))
}

fn memory(StepOnNode { launch, job, .. }: &StepOnNode) -> Option<StepExcess> {
    let (asked, held) = launch.options.memory("mem").zip(job.options.memory("mem"))?;
    let message = format!("the step asks for {asked} of memory, and the job has {held}");
    (held.mebibytes() > 0 && asked > held).then_some((Error, &["mem"], message))
}

/// Whether the script brings an MPI other than the site's own.
fn has_own_mpi(input: &RuleInput, launch: &Launch) -> bool {
    let modules = &COMMANDS.mpi_modules;
    let is_mpi = |name: &str| modules.any.occur_in(name) && !modules.but.occur_in(name);
    let path = launch.call.state.exported("PATH").and_then(|path| path.place.as_ref());
    launch.first().in_container
        || input.view.modules_before(launch).any(is_mpi)
        || path.is_some_and(|it| is_mpi(it.text()))
}

fn launcher(input: &RuleInput, launch: &Launch, located: &Found, found: &mut Findings) {
    let name = launch.call.words[0].value.as_str();
    let inner = launch.first().name();
    // A wrapper may leave the launch to one of its ranks.
    if COMMANDS.is_launcher(inner)
        && !launch.first().is_lost
        && launch.tasks.max(launch.tasks_per_node).max(launch.nodes) > Some(1)
        && launch.ranks.iter().chain(&launch.on_second_node).all(|rank| rank.name() == inner)
    {
        let message = format!(
            "{name} starts a copy of `{inner}` in each task, and each copy starts all the ranks"
        );
        let fix = "use one launcher or the other";
        found.add(Rule::WrongLauncher, Warning, launch.place(), message, fix);
    }
    let is_listed = input.site.rules.absent_launchers.iter().any(|absent| absent == name);
    let is_sure = launch.call.certainty == Certainty::Sure;
    let (severity, message) = match located {
        Found::At(_) => return,
        Found::Absent if input.facts.knows_environment(launch) => {
            (if is_sure { Error } else { Note }, format!("there is no `{name}` on the job's PATH"))
        }
        _ if !is_listed => return,
        _ if has_own_mpi(input, launch) => {
            (Note, format!("{} has no `{name}` of its own", input.site.name))
        }
        _ => (
            severity_for(launch, if is_sure && !launch.call.state.open { Error } else { Warning }),
            format!("{} has no `{name}`", input.site.name),
        ),
    };
    let fix = if is_listed {
        "start the ranks with `srun`"
    } else {
        "load the module of the program's MPI, or start the ranks with `srun`"
    };
    let is_simple = launch.options.given.iter().all(|given| given.name == "ntasks")
        && launch.call.words.len() - launch.command.len() <= 3;
    let corrected = launch.place().rewritten(name, SRUN).filter(|_| is_simple);
    let corrected =
        corrected.map(|line| line.replacen(&format!("{SRUN} -np "), &format!("{SRUN} -n "), 1));
    found.add(Rule::WrongLauncher, severity, launch.place(), message, fix).corrected = corrected;
}

fn pmi(input: &RuleInput, launch: &Launch, found: &mut Findings) {
    let Some(wanted) = launch.options.known("mpi").filter(|it| *it != "list") else { return };
    let place = launch.place_of(&["mpi"]);
    let lists_it =
        |list: &str| list.split(|c: char| !c.is_alphanumeric() && c != '_').any(|it| it == wanted);
    let offered = input.facts.pmi_list.as_deref().map(lists_it);
    let is_plugin = ["none", "pmi2", "cray_shasta"].contains(&wanted) || wanted.starts_with("pmix");
    // Slurm lists no `openmpi`, and takes it for `none`.
    if !offered.unwrap_or(is_plugin) && wanted != "openmpi" {
        let message = format!("Slurm has no `--mpi={wanted}`");
        let fix = format!("choose from `{SRUN} --mpi=list`");
        found.add(Rule::WrongLauncher, severity_for(launch, Error), place, message, fix);
        return;
    }
    let Some(toolchains) = input.site.toolchains().ok_or_log() else { return };
    let mut kinds = toolchains.iter().filter_map(|toolchain| toolchain.mpi.as_ref()).peekable();
    let suits = |mpi: &MpiSettings| match (mpi.kind, mpi.pmi.as_deref()) {
        (_, Some(own)) if wanted.starts_with(own) => true,
        (MpiKind::CrayMpich, _) => !wanted.starts_with("pmix"),
        (MpiKind::OpenMpi, _) => {
            let is_mpich = |name| COMMANDS.mpi_modules.mpich.occur_in(name);
            wanted.starts_with("pmix") || input.view.modules_before(launch).any(is_mpich)
        }
        _ => true,
    };
    // In a recipe's job, sortie has chosen the plugin for the MPI that the program really loads.
    let is_own = launch.first().in_container
        || !input.facts.is_hand_written
        || (has_own_mpi(input, launch)
            && kinds.peek().is_some_and(|it| it.kind == MpiKind::CrayMpich));
    if let Some(mpi) =
        kinds.peek().copied().filter(|_| wanted != "none" && !is_own && launch.tasks != Some(1))
        && !kinds.any(suits)
    {
        let fix =
            mpi.pmi.as_ref().map_or("leave `--mpi` out".into(), |own| format!("use `--mpi={own}`"));
        let message = format!(
            "`--mpi={wanted}` does not suit {}, the MPI of {}: its ranks may fail to start, or each run alone",
            mpi.kind, input.site.name
        );
        found.add(Rule::WrongLauncher, severity_for(launch, Warning), place, message, fix);
    }
}

fn cpus_not_inherited(input: &RuleInput, launch: &Launch, found: &mut Findings) {
    let asked = input
        .view
        .job()
        .and_then(|job| job.options.count("cpus-per-task"))
        .filter(|cpus| *cpus > 1);
    let (Some(cpus), Some(version), rank) = (asked, input.facts.slurm_version, launch.first())
    else {
        return;
    };
    let is_bound = launch.cpu_list().is_some()
        || rank.pin.is_some()
        || launch.cpu_bind().is_some_and(|it| it.starts_with("ma"));
    let has_own = launch.options.has_any(&["cpus-per-task", "cpus-per-gpu", "whole"]);
    if input.srun_inherits_cpus()
        || launch.launcher != Launcher::Srun
        || has_own
        || is_bound
        || (rank.is_utility() && rank.name() != "true" && rank.name() != "hostname")
    {
        return;
    }
    let may_bind = launch.options.open
        || rank.is_lost
        || rank.name().ends_with(".sh")
        || launch.cpu_bind() == Some("none");
    let message = format!(
        "on Slurm {version}, srun does not take `--cpus-per-task={cpus}` from the job, so the ranks do not get {cpus} CPUs each"
    );
    let severity = if may_bind || launch.call.state.open { Note } else { Warning };
    let fix = "repeat it on the srun line";
    let with_option = format!("{SRUN} --cpus-per-task=${}", variable::CPUS_PER_TASK);
    let finding = found.add(Rule::CpusNotInherited, severity, launch.place(), message, fix);
    finding.corrected = launch.place().rewritten(SRUN, &with_option);
}
