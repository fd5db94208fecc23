//! Whether a launch suits its job, its Slurm and its site.

use super::{Case, Findings, Rule, if_meant, unless};
use crate::check::bash::Certainty;
use crate::check::commands::COMMANDS;
use crate::check::facts::Found;
use crate::check::job::times;
use crate::check::launch::{Launch, Launcher};
use crate::check::options::GPU_OPTIONS;
use crate::check::seats::Step;
use crate::diagnostic::Severity::{self, Error, Note, Warning};
use crate::diagnostic::text::count;
use crate::site::MpiKind;
use crate::slurm::SRUN;

type Excess = (Severity, &'static [&'static str], String);

pub(super) fn check(case: &Case, found: &mut Findings) {
    let job_fits = !found.has_error(&[Rule::DoesNotFit, Rule::ConflictingOptions]);
    for (launch, located) in case.view.launches.iter().zip(&case.facts.launchers) {
        if launch.launcher == Launcher::None {
            continue;
        }
        launcher(case, launch, located, found);
        pmi(case, launch, found);
        cpus_not_inherited(case, launch, found);
        let steps = case.steps(launch);
        for exceeds in [nodes, cpus, tasks, gpus, memory]
            .into_iter()
            .filter(|_| job_fits && case.view.has_directives())
        {
            let excesses: Option<Vec<Excess>> = steps.iter().map(exceeds).collect();
            if let Some((severity, options, message)) = excesses.and_then(|mut all| all.pop()) {
                let fix = "ask for less in the step, or for more in the directives";
                found.add(
                    Rule::DoesNotFit,
                    if_meant(launch, severity),
                    launch.place_of(options),
                    message,
                    fix,
                );
            }
        }
    }
}

fn nodes(Step { launch, job, .. }: &Step) -> Option<Excess> {
    let held = job.options.node_range().map(|(_, most)| most).or(job.nodes)?;
    let asked = launch.options.node_range()?.0;
    (asked > held).then(|| {
        (Error, &["nodes"][..], format!("the step asks for {asked} nodes, and the job has {held}"))
    })
}

/// The most CPUs that the job can hold on one node, or in all where its nodes are left open.
pub(super) fn held_cpus(step: &Step) -> Option<(u32, bool)> {
    let Step { job, node, .. } = step;
    let whole = node.and_then(|node| times(job.usable_cores(node), Some(step.threads(node))));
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

fn cpus(step: &Step) -> Option<Excess> {
    let Step { launch, job, .. } = step;
    let by_srun = launch.launcher == Launcher::Srun;
    if launch.options.has("overcommit") || job.options.has("overcommit") || launch.options.open {
        return None;
    }
    let each = step.cpus_per_task().filter(|_| by_srun).unwrap_or(1);
    let (held, per_node) = held_cpus(step)?;
    let (tasks, scope) =
        if per_node { (launch.tasks_per_node?, " on a node") } else { (launch.tasks?, "") };
    // Tasks that are not given for each node may lie unevenly.
    let is_uneven = job.options.has("ntasks")
        && job.nodes > Some(1)
        && !job.options.has("ntasks-per-node")
        && launch.nodes != job.nodes;
    let asked = tasks.saturating_mul(each);
    let severity = match job.is_exclusive() {
        _ if asked <= held || is_uneven => return None,
        // On an unknown partition, a job that counts only nodes may get them whole.
        None if step.node.is_none() && !job.options.has_any(&["ntasks", "ntasks-per-node"]) => Note,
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
fn tasks(step: &Step) -> Option<Excess> {
    let Step { launch, job, .. } = step;
    let is_given = job.options.has_any(&["ntasks", "ntasks-per-node"]) && cpus(step).is_none();
    let (asked, held) =
        launch.tasks.zip(job.tasks).filter(|(asked, held)| is_given && asked > held)?;
    Some((
        Note,
        &["ntasks", "ntasks-per-node"],
        format!("the step starts {asked} tasks, and the job asks for {held}"),
    ))
}

fn gpus(step: &Step) -> Option<Excess> {
    let Step { launch, job, .. } = step;
    let is_own = launch.options.may_want_gpus() || job.options.has("gpus-per-task");
    let asked = step.gpus().filter(|_| is_own && launch.launcher == Launcher::Srun)?;
    let none = (job.is_exclusive() == Some(false) && !job.options.may_want_gpus()).then_some(0);
    let uneven = job
        .options
        .gpus("gpus")
        .filter(|_| job.is_exclusive() != Some(true) && launch.nodes != job.nodes);
    let held = uneven.or(job.held_gpus()).or(none).filter(|held| asked > *held)?;
    let message =
        format!("the step asks for {} on a node, and the job has {held}", count(asked, "GPU"));
    Some((
        unless(
            job.is_exclusive().is_none()
                && launch.options.has("gpus-per-task")
                && !job.options.has("gpus-per-task"),
            Error,
            Warning,
        ),
        &GPU_OPTIONS,
        message,
    ))
}

fn memory(Step { launch, job, .. }: &Step) -> Option<Excess> {
    let (asked, held) = launch.options.memory("mem").zip(job.options.memory("mem"))?;
    (held.mebibytes() > 0 && asked > held).then(|| {
        (
            Error,
            &["mem"][..],
            format!("the step asks for {asked} of memory, and the job has {held}"),
        )
    })
}

/// Whether the script brings an MPI other than the site's own.
fn has_own_mpi(case: &Case, launch: &Launch) -> bool {
    let modules = &COMMANDS.mpi_modules;
    let is_mpi = |name: &str| modules.any.occur_in(name) && !modules.but.occur_in(name);
    let path = launch.call.state.exported("PATH").and_then(|path| path.place.as_ref());
    launch.first().in_container
        || case.view.modules_before(launch).any(is_mpi)
        || path.is_some_and(|it| is_mpi(it.text()))
}

fn launcher(case: &Case, launch: &Launch, located: &Found, found: &mut Findings) {
    let name = launch.call.words[0].value.as_str();
    let inner = launch.command.first().map_or("", |word| word.file_name());
    if launch.launcher == Launcher::Srun
        && COMMANDS.mpi_launchers.names.has(inner)
        && launch.tasks > Some(1)
    {
        let message = format!(
            "srun starts a copy of `{inner}` in each task, and each copy starts all the ranks"
        );
        found.add(
            Rule::WrongLauncher,
            Warning,
            launch.place(),
            message,
            "use one launcher or the other",
        );
    }
    let is_listed = case.site.rules.absent_launchers.iter().any(|absent| absent == name);
    let is_sure = launch.call.certainty == Certainty::Sure;
    let (severity, message) = match located {
        Found::At(_) => return,
        Found::Absent if case.facts.knows_environment(launch) => {
            (unless(!is_sure, Error, Note), format!("there is no `{name}` on the job's PATH"))
        }
        _ if !is_listed => return,
        _ if has_own_mpi(case, launch) => {
            (Note, format!("{} has no `{name}` of its own", case.site.name))
        }
        _ => (
            if_meant(launch, unless(launch.call.state.open || !is_sure, Error, Warning)),
            format!("{} has no `{name}`", case.site.name),
        ),
    };
    let fix = if is_listed {
        "start the ranks with `srun`"
    } else {
        "load the module of the program's MPI, or start the ranks with `srun`"
    };
    let is_simple = launch.options.given.iter().all(|given| given.name == "ntasks")
        && launch.call.words.len() - launch.command.len() <= 3;
    let corrected = launch
        .place()
        .rewritten(name, SRUN)
        .filter(|_| is_simple)
        .map(|line| line.replacen("srun -np ", "srun -n ", 1));
    found.add(Rule::WrongLauncher, severity, launch.place(), message, fix).corrected = corrected;
}

fn pmi(case: &Case, launch: &Launch, found: &mut Findings) {
    let Some(wanted) = launch.options.known("mpi").filter(|it| *it != "list") else { return };
    let place = launch.place_of(&["mpi"]);
    let offered =
        case.facts.pmi_list.as_ref().map(|list| {
            list.split(|c: char| !c.is_alphanumeric() && c != '_').any(|it| it == wanted)
        });
    let is_plugin = ["none", "pmi2", "cray_shasta"].contains(&wanted) || wanted.starts_with("pmix");
    // Slurm lists no `openmpi`, and takes it for `none`.
    if !offered.unwrap_or(is_plugin) && wanted != "openmpi" {
        found.add(
            Rule::WrongLauncher,
            if_meant(launch, Error),
            place,
            format!("Slurm has no `--mpi={wanted}`"),
            "choose from `srun --mpi=list`",
        );
        return;
    }
    let Ok(toolchains) = case.site.toolchains() else { return };
    let mut kinds = toolchains.iter().filter_map(|toolchain| toolchain.mpi.as_ref()).peekable();
    let suits = |mpi: &crate::site::MpiSettings| match (mpi.kind, mpi.pmi.as_deref()) {
        (_, Some(own)) if wanted.starts_with(own) => true,
        (MpiKind::CrayMpich, _) => !wanted.starts_with("pmix"),
        (MpiKind::OpenMpi, _) => {
            let is_mpich = |name| COMMANDS.mpi_modules.mpich.occur_in(name);
            wanted.starts_with("pmix") || case.view.modules_before(launch).any(is_mpich)
        }
        _ => true,
    };
    let is_own = launch.first().in_container
        || (has_own_mpi(case, launch)
            && kinds.peek().is_some_and(|it| it.kind == MpiKind::CrayMpich));
    if let Some(mpi) =
        kinds.peek().copied().filter(|_| wanted != "none" && !is_own && launch.tasks != Some(1))
        && !kinds.any(suits)
    {
        let fix =
            mpi.pmi.as_ref().map_or("leave `--mpi` out".into(), |own| format!("use `--mpi={own}`"));
        let message = format!(
            "`--mpi={wanted}` does not suit {}, the MPI of {}: its ranks may fail to start, or each run alone",
            mpi.kind, case.site.name
        );
        found.add(Rule::WrongLauncher, if_meant(launch, Warning), place, message, fix);
    }
}

fn cpus_not_inherited(case: &Case, launch: &Launch, found: &mut Findings) {
    let asked =
        case.view.job().and_then(|job| job.options.count("cpus-per-task")).filter(|cpus| *cpus > 1);
    let (Some(cpus), Some(version), rank) = (asked, case.facts.slurm_version, launch.first())
    else {
        return;
    };
    let is_bound = launch.cpu_list().is_some()
        || rank.pin.is_some()
        || launch.cpu_bind().is_some_and(|it| it.starts_with("ma"));
    let has_own = launch.options.has_any(&["cpus-per-task", "cpus-per-gpu", "whole"]);
    if case.srun_inherits_cpus()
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
    let corrected = launch.place().rewritten(SRUN, "srun --cpus-per-task=$SLURM_CPUS_PER_TASK");
    found
        .add(
            Rule::CpusNotInherited,
            unless(may_bind || launch.call.state.open, Warning, Note),
            launch.place(),
            message,
            "repeat it on the srun line",
        )
        .corrected = corrected;
}
