//! Compares the nodes and tasks that a person's script reserves with what it starts on them.

use super::{Findings, Rule, RuleInput, severity_for};
use crate::check::bash::{Certainty, is_known};
use crate::check::commands::COMMANDS;
use crate::check::job::SlurmRequest;
use crate::check::launch::{Launch, Launcher};
use crate::check::mistakes::MISTAKES;
use crate::check::outline::program_line;
use crate::check::prediction::threads_of;
use crate::check::workers::WorkerStart;
use crate::diagnostic::Severity::{Note, Warning};
use crate::diagnostic::text::count;
use crate::python::LauncherRole;
use crate::slurm::SRUN;

pub(super) fn check(input: &RuleInput, found: &mut Findings) {
    let view = input.view;
    let is_whole =
        view.script.as_ref().is_some_and(|it| it.unparsed.is_none()) && !view.is_cut_short;
    let is_judged = input.facts.is_hand_written && view.has_directives() && is_whole;
    let Some(job) = view.job().filter(|_| is_judged) else { return };
    let does_work = |it: &&Launch| !COMMANDS.is_housekeeping(it.first().name());
    let work = Vec::from_iter(view.launches.iter().filter(does_work));
    let steps = Vec::from_iter(work.iter().copied().filter(|it| it.launcher != Launcher::None));
    if steps.is_empty() {
        no_launcher(input, job, &work, found);
    } else {
        too_small(input, job, &steps, found);
        steps.iter().for_each(|step| miscounted(input, job, step, found));
        if let Some(step) = steps.iter().find(|step| is_repeated(input, job, step, &steps)) {
            let (copies, name) = (step.tasks.unwrap_or_default(), step.first().name());
            let message = format!(
                "the launch starts {copies} copies of `{name}`, and nothing tells them to share the work"
            );
            let fix = match step.call.background {
                true => "give each of these steps `--ntasks=1`",
                false => "ask for one task, with `--cpus-per-task` for its threads",
            };
            found.add(Rule::RepeatedWork, severity_for(step, Warning), step.place(), message, fix);
        }
    }
}

fn no_launcher(input: &RuleInput, job: &SlurmRequest, work: &[&Launch], found: &mut Findings) {
    let signs = &MISTAKES.signs;
    let (nodes, tasks) =
        (job.fewest_nodes().unwrap_or(1), job.tasks.max(job.tasks_per_node).unwrap_or(1));
    let workers = work.iter().find_map(|it| Some((*it, WorkerStart::of(it.first())?)));
    if let Some((launch, start)) = &workers {
        let (name, wanted) = (start.call.name(), start.range(LauncherRole::Nodes).map(|it| it.0));
        let is_alone =
            !launch.call.background && !start.spreads() && !input.starts_other_commands();
        let (message, is_wrong) = match wanted.filter(|wanted| *wanted > 1) {
            Some(wanted) => (
                format!("{name} waits for {wanted} nodes, and is started only on the first"),
                // On one node, it may be meant to meet another job.
                nodes > 1
                    || (job.nodes.is_some()
                        && start.get(LauncherRole::Address).is_none_or(|it| it.known().is_none())),
            ),
            None => (
                format!("the job reserves {nodes} nodes, and {name} is started only on the first"),
                nodes > 1,
            ),
        };
        if is_alone && is_wrong {
            let fix =
                format!("start it once on each node, with `{SRUN}` and `--ntasks-per-node=1`");
            found.add(
                Rule::NotLaunched,
                severity_for(launch, Warning),
                launch.place(),
                message,
                fix,
            );
        }
        return;
    }
    // A script or a command that was not read may hold the launch.
    let may_launch = |it: &&Launch| {
        let name = it.first().name();
        !is_known(name)
            || COMMANDS.is_any_shell(name)
            || signs.launches_itself.is_match(&program_line(it))
    };
    let is_reserved = nodes.max(tasks) > 1;
    let Some(last) = work.last().filter(|_| is_reserved && !work.iter().any(may_launch)) else {
        return;
    };
    let mut lines = input.outline().lines();
    if lines.any(|it| signs.reaches_nodes.is_match(it) && !signs.only_asks.is_match(it)) {
        return;
    }
    let parallel =
        work.iter().find(|it| signs.needs_launcher.is_match(&program_line(it))).or_else(|| {
            let has_ranks = job.tasks_per_node > Some(1)
                && signs.takes_tasks_for_ranks.is_match(input.outline());
            work.iter().rfind(|it| has_ranks && COMMANDS.is_python(it.first().name()))
        });
    let launch = parallel.unwrap_or(last);
    let name = launch.first().name();
    let (severity, what) = match parallel {
        _ if nodes > 1 => (Warning, count(nodes, "node")),
        Some(_) => (Warning, count(tasks, "task")),
        // Many jobs count a program's threads as tasks, which works on one node.
        None if job.nodes.is_none() && !work.iter().any(|it| it.call.background) => {
            (Note, count(tasks, "task"))
        }
        None => return,
    };
    let message =
        format!("the job reserves {what}, and `{name}` is started once, on the first node");
    let fix = format!(
        "start it with `{SRUN}` if it works as several ranks; if not, ask for one node and one task, with `--cpus-per-task` for its threads"
    );
    found.add(Rule::NotLaunched, severity, launch.place(), message, fix);
}

/// Reports steps that all leave most of the job unused.
fn too_small(input: &RuleInput, job: &SlurmRequest, steps: &[&Launch], found: &mut Findings) {
    let nodes = job.fewest_nodes().unwrap_or(1);
    let is_small = |step: &&Launch| {
        let (options, threads) = (&step.options, threads_of(step.first()).unwrap_or(1));
        let fills_first = step.launcher == Launcher::Mpi
            && step.call.words.len() - step.command.len() <= 3
            && step.tasks.map(|own| own.saturating_mul(threads)) == job.tasks_per_node
            && step.tasks.is_some();
        let is_in_turn =
            steps.len() > 1 && options.has_any(&["exclusive", "exact"]) && job.tasks > Some(1);
        let is_part = (nodes > 1 && (fills_first || step.nodes.is_some_and(|own| own < nodes)))
            || (is_in_turn && step.tasks == Some(1) && !options.has("cpus-per-task"));
        is_part
            && !step.call.background
            && !options.open
            && step.call.certainty != Certainty::Alternative
    };
    let launches_itself = |it: &Launch| {
        signs_of_own_launch(it)
            || WorkerStart::of(it.first()).is_some_and(|start| {
                start.spreads() || start.range(LauncherRole::Nodes) > Some((1, u32::MAX))
            })
    };
    if steps.iter().all(is_small) && !input.view.launches.iter().any(launches_itself) {
        let held =
            if nodes > 1 { count(nodes, "node") } else { count(job.tasks.unwrap_or(1), "task") };
        let message = format!(
            "the job reserves {held}, and each launch uses only a part of them, while the rest idle"
        );
        let fix = "leave the counts off the launch; to run several side by side, end each with `&` and put `wait` after them";
        found.add(Rule::NotLaunched, Warning, steps[0].place(), message, fix);
    }
}

fn signs_of_own_launch(launch: &Launch) -> bool {
    let name = launch.first().name();
    !is_known(name)
        || COMMANDS.is_launcher(name)
        || MISTAKES.signs.launches_itself.is_match(&program_line(launch))
}

/// Whether the tasks of `step` would all do the same.
fn is_repeated(input: &RuleInput, job: &SlurmRequest, step: &Launch, steps: &[&Launch]) -> bool {
    let (rank, signs) = (step.first(), &MISTAKES.signs);
    let is_side_by_side = |it: &&&Launch| {
        it.call.background && it.options.given.iter().all(|it| !it.name.starts_with('n'))
    };
    let is_one_of_many = is_side_by_side(&&step)
        && Some(steps.iter().filter(is_side_by_side).count() as u32) == step.tasks;
    let has_one_gpu =
        job.gpus_per_node == Some(1) && job.nodes == Some(1) || job.options.gpus("gpus") == Some(1);
    let is_serial =
        signs.never_mpi.has(rank.name()) || (has_one_gpu && COMMANDS.is_python(rank.name()));
    step.tasks > Some(1)
        && !step.options.open
        && WorkerStart::of(rank).is_none()
        && match step.launcher {
            Launcher::Srun => {
                is_one_of_many || (is_serial && !signs.shares_work.is_match(input.outline()))
            }
            _ => signs.never_mpi.has(rank.name()) && !rank.is_scripted,
        }
}

/// Reports a count of tasks that stands where one of threads or of GPUs was meant, or the reverse.
fn miscounted(input: &RuleInput, job: &SlurmRequest, step: &Launch, found: &mut Findings) {
    let (rank, signs) = (step.first(), &MISTAKES.signs);
    let (threads, cpus) = (threads_of(rank), job.options.count("cpus-per-task"));
    let has_gpus = job.options.may_want_gpus();
    let is_shared = job.is_exclusive() != Some(true) && !step.options.has("cpus-per-task");
    let (rule, message, fix) = if let Some((tasks, gpus)) = step.tasks_per_node.zip(job.held_gpus())
        && tasks > gpus
        && COMMANDS.is_python(rank.name())
        && !rank.is_scripted
        && WorkerStart::of(rank).is_none()
        && signs.takes_a_gpu_each.is_match(input.outline())
    {
        let message = format!(
            "{tasks} ranks start on a node with {}, and each needs one of its own",
            count(gpus, "GPU")
        );
        (Rule::NoVisibleGpu, message, "ask for as many tasks on a node as GPUs")
    } else if let Some(tasks) = step.tasks.filter(|tasks| *tasks > 3 && threads == Some(*tasks))
        && is_shared
        && cpus.is_none()
        && job.nodes <= Some(1)
        && job.tasks == Some(tasks)
        && job.node_types().is_empty()
    {
        let message = format!("each of the {tasks} tasks starts {tasks} threads, and has one CPU");
        (
            Rule::SharedCore,
            message,
            "count the threads with `--cpus-per-task`, and the ranks with `--ntasks`",
        )
    } else if let Some(cpus) = cpus.filter(|cpus| *cpus > 1 && threads.is_none_or(|it| it == 1))
        && (step.tasks, job.tasks) == (Some(1), Some(1))
        && !has_gpus
        && signs.needs_launcher.is_match(&program_line(step))
        && !input.view.mentions("omp")
    {
        let message = format!(
            "`{}` starts as one rank, and the job's {cpus} CPUs are for threads",
            rank.name()
        );
        (Rule::NotLaunched, message, "count the ranks with `--ntasks`, not with `--cpus-per-task`")
    } else {
        return;
    };
    found.add(rule, severity_for(step, Warning), step.place(), message, fix);
}
