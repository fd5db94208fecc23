//! Where the ranks will run: predicted here, and judged as an observed placement is.

use super::step::held_cpus;
use super::{Case, Findings, Rule, if_meant, unless};
use crate::check::bash::Place;
use crate::check::job::times;
use crate::check::launch::{Launch, Launcher, VISIBILITY};
use crate::check::rank::{Pin, Rank};
use crate::check::seats::{Step, threads_of};
use crate::diagnostic::Finding;
use crate::diagnostic::Severity::{Error, Note, Warning};
use crate::diagnostic::text::count;
use crate::node::CpuSet;
use crate::place::judge;

pub(super) fn check(case: &Case, found: &mut Findings) {
    for launch in case
        .view
        .launches
        .iter()
        .filter(|launch| !launch.first().is_utility() || launch.launcher != Launcher::None)
    {
        let steps = case.steps(launch);
        let Some(step) = steps.first() else { continue };
        shared_node(&steps, found);
        ipc(case, step, found);
        no_gpus_asked(step, found);
        global_rank_as_gpu(&steps, found);
        let mut verdicts: Vec<Vec<Finding>> = steps.iter().map(verdict).collect();
        let first = verdicts.remove(0);
        if !first.iter().any(|finding| finding.rule == Rule::SharedCore.as_str()) {
            crowded(&steps, found);
        }
        for finding in first {
            // Where the script leaves the type of node open, only what holds on them all counts.
            let everywhere =
                verdicts.iter().all(|others| others.iter().any(|it| it.rule == finding.rule));
            let Ok(rule) = finding.rule.parse::<Rule>() else { continue };
            let by_batch_shell = launch.launcher == Launcher::Srun
                && visibility(launch).is_some_and(|place| {
                    VISIBILITY
                        .iter()
                        .filter_map(|name| launch.call.state.exported(name)?.place.as_ref())
                        .any(|it| it.span == place.span)
                });
            let is_reported = launch.first().early.is_some()
                || VISIBILITY.iter().any(|name| {
                    launch.first().state.exported(name).is_some_and(|it| it.early.is_some())
                });
            let is_gpu = [Rule::NoVisibleGpu, Rule::SharedGpu, Rule::FarGpu].contains(&rule);
            if is_gpu && is_reported {
                continue;
            }
            let severity = match rule {
                _ if !everywhere => Note,
                // Slurm may set the variable again for each step.
                Rule::NoVisibleGpu if by_batch_shell => Warning,
                _ => finding.severity,
            };
            let place = match rule {
                Rule::NoVisibleGpu | Rule::SharedGpu => {
                    visibility(launch).or(launch.options.place(&["gpu-bind"]))
                }
                Rule::SharedCore if finding.fix.contains("OMP_") => threads_place(launch),
                _ => binding(launch),
            };
            found.add(
                rule,
                if_meant(launch, severity),
                place.or(Some(launch.place())),
                finding.message,
                finding.fix,
            );
        }
    }
}

/// The judge sees the first node, where a rank's global number still names a GPU.
fn global_rank_as_gpu(steps: &[Step], found: &mut Findings) {
    let launch = steps[0].launch;
    let Some(later) = launch.on_second_node.as_ref().filter(|rank| !rank.is_lost) else { return };
    let most: Option<Vec<u32>> = steps.iter().map(|step| step.node.map(|node| node.gpus)).collect();
    let Some(gpus) = most.and_then(|most| most.into_iter().max()).filter(|gpus| *gpus > 0) else {
        return;
    };
    for name in VISIBILITY {
        let index = |rank: &Rank| rank.state.exported(name)?.known()?.parse::<u32>().ok();
        if let (Some(first), Some(second)) = (index(launch.first()), index(later))
            && first < gpus
            && second >= gpus
        {
            let message = format!(
                "on the second node `{name}` starts from {second}, and a node has {}",
                count(gpus, "GPU")
            );
            let place = visibility(launch).or(Some(launch.place()));
            let fix = "choose the GPU by the rank's number on its node, such as `SLURM_LOCALID`";
            found.add(Rule::NoVisibleGpu, if_meant(launch, Error), place, message, fix);
        }
    }
}

fn verdict(step: &Step) -> Vec<Finding> {
    let launch = step.launch;
    let (topology, grant, seats) = step.predict();
    let by_domain = launch.ranks.iter().any(|rank| matches!(rank.pin, Some(Pin::Domains(_))))
        || launch.cpu_list().is_some_and(|(kind, _)| kind.ends_with("ldom"));
    let mut findings = judge(&topology, &grant, &seats);
    findings.retain(|finding| match finding.rule.parse() {
        // Ranks that are bound to NUMA domains are meant to share them.
        Ok(Rule::SharedCore) => {
            !by_domain && (launch.tasks_per_node.is_some() || finding.fix.contains("OMP_"))
        }
        Ok(Rule::SharedGpu) => launch.tasks_per_node.is_some(),
        // One rank cannot be near all of its GPUs.
        Ok(Rule::FarGpu) => launch.launcher != Launcher::None,
        _ => true,
    });
    let named: CpuSet = seats.iter().filter_map(|seat| seat.cpus.as_ref()).collect();
    let beyond = named.difference(&topology.cpus());
    let is_outside = |cpus: &CpuSet| !cpus.is_empty() && cpus.is_subset(&beyond);
    if !topology.cores.is_empty()
        && seats.iter().filter_map(|seat| seat.cpus.as_ref()).any(is_outside)
    {
        let message =
            format!("the binding names CPUs {beyond}, and the node has only {}", topology.cpus());
        let fix = format!("keep to CPUs {}", topology.usable_cpus());
        findings.push(Finding::new(Rule::DoesNotFit.as_str(), Error, message, fix));
    }
    findings
}

fn pin_place(launch: &Launch) -> Option<&Place> {
    match launch.first().pin.as_ref()? {
        Pin::Cpus(text)
        | Pin::Mask(text)
        | Pin::Domains(text)
        | Pin::Listed { lists: text, .. } => text.place.as_ref(),
        Pin::Automatic => None,
    }
}

fn binding(launch: &Launch) -> Option<&Place> {
    pin_place(launch).or(launch.options.place(&["cpu-bind"])).or(visibility(launch))
}

fn visibility(launch: &Launch) -> Option<&Place> {
    let state = &launch.ranks.last()?.state;
    VISIBILITY.iter().rev().find_map(|name| state.exported(name)?.place.as_ref())
}

fn threads_place(launch: &Launch) -> Option<&Place> {
    launch.first().state.exported("OMP_NUM_THREADS")?.place.as_ref()
}

fn shared_node(steps: &[Step], found: &mut Findings) {
    let Step { launch, job, node, .. } = &steps[0];
    let by_launcher =
        launch.cpu_bind().is_some_and(|bind| bind.starts_with("ma") && bind.contains([':', '=']));
    let is_fixed = match &launch.first().pin {
        Some(Pin::Cpus(cpus) | Pin::Mask(cpus) | Pin::Domains(cpus)) => cpus
            .known()
            .is_some_and(|it| it.starts_with(|c: char| c.is_ascii_hexdigit()) && it != "all"),
        Some(Pin::Listed { .. }) => true,
        // A list that the script computes may well fit what the job got.
        _ => launch.cpu_list().is_some(),
    };
    let holds: Vec<Option<bool>> = steps.iter().map(Step::holds_all_cores).collect();
    let place = pin_place(launch).unwrap_or(launch.place_of(&["cpu-bind"]));
    if !is_fixed {
        return;
    }
    if holds.contains(&Some(true)) && job.is_placed || holds.iter().all(|it| *it == Some(true)) {
        let all = node.and_then(|node| times(job.usable_cores(node), Some(steps[0].threads(node))));
        if let Some((taken, all)) = times(steps[0].cpus_per_task(), launch.tasks_per_node).zip(all)
            && taken < all
            && by_launcher
        {
            let message = format!(
                "`--cpus-per-task` leaves the step {taken} of the node's {all} CPUs, and srun fails if a mask lies outside them"
            );
            found.add(
                Rule::MaskOnSharedNode,
                Note,
                place,
                message,
                "leave `--cpus-per-task` out where masks choose the CPUs",
            );
        }
        return;
    }
    let is_sure = holds.iter().all(|it| *it == Some(false));
    let message = match (is_sure, job.partitions.first()) {
        (true, Some(partition)) => format!(
            "fixed CPUs need the whole node, and `{}` gives this job a part of one that Slurm chooses",
            partition.name
        ),
        _ => "fixed CPUs need the whole node, and nothing here says that the job gets it".into(),
    };
    let fix = "add `#SBATCH --exclusive`, or drop the fixed CPUs and start the program with `sortie bind --`";
    found.add(
        Rule::MaskOnSharedNode,
        if_meant(
            launch,
            unless(!is_sure, unless(launch.launcher == Launcher::None, Error, Warning), Note),
        ),
        place,
        message,
        fix,
    );
}

/// More threads than CPUs, where it is known how many CPUs the ranks get but not which.
fn crowded(steps: &[Step], found: &mut Findings) {
    let launch = steps[0].launch;
    let rank = launch.first();
    let is_free = launch.cpu_bind().is_some_and(|bind| bind.starts_with("ma"))
        || launch.options.open
        || rank.is_lost;
    let (Some(threads), Some(place), false) =
        (threads_of(rank), threads_place(launch), is_free || rank.is_utility())
    else {
        return;
    };
    let cpus_each = |step: &Step| match (launch.launcher, step.cpus_per_task()) {
        _ if !matches!(rank.pin, None | Some(Pin::Automatic)) => None,
        (Launcher::Srun, Some(cpus))
            if launch.cpu_bind() != Some("none") || step.job.is_exclusive() != Some(true) =>
        {
            cpus.checked_next_multiple_of(step.node.map_or(1, |node| step.threads(node)))
        }
        (Launcher::None, _) if !step.job.options.has("cpus-per-task") => None,
        _ if step.job.is_exclusive().is_none() && !step.job.options.has("cpus-per-task") => None,
        _ => {
            held_cpus(step).filter(|(_, per_node)| *per_node)?.0.checked_div(launch.tasks_per_node?)
        }
    };
    let most = steps
        .iter()
        .map(cpus_each)
        .collect::<Option<Vec<u32>>>()
        .and_then(|all| all.into_iter().max());
    if let Some(cpus) = most.filter(|cpus| (1..threads).contains(cpus)) {
        let message =
            format!("each rank starts {} on {}", count(threads, "thread"), count(cpus, "CPU"));
        let fix = format!(
            "set OMP_NUM_THREADS={cpus}, or give each rank {threads} CPUs with `--cpus-per-task`"
        );
        found.add(Rule::SharedCore, if_meant(launch, Warning), place, message, fix).corrected =
            place.rewritten(&format!("={threads}"), &format!("={cpus}"));
    }
}

fn no_gpus_asked(Step { launch, job, node, .. }: &Step, found: &mut Findings) {
    let lacks = job.is_placed
        && job.is_exclusive() == Some(false)
        && !job.options.may_want_gpus()
        && node.is_some_and(|it| it.gpus > 0);
    let is_chosen = |name: &&str| {
        launch
            .first()
            .state
            .exported(name)
            .is_some_and(|it| it.place.is_some() && it.value.starts_with(char::is_numeric))
    };
    if lacks && VISIBILITY.iter().any(is_chosen) {
        let message = "the script chooses a GPU, and the job asks for none";
        found.add(
            Rule::NoVisibleGpu,
            if_meant(launch, Error),
            visibility(launch),
            message,
            "add `#SBATCH --gpus-per-node=N`",
        );
    }
}

fn ipc(case: &Case, step: &Step, found: &mut Findings) {
    let state = &step.launch.first().state;
    let is = |name, value| state.exported(name).is_some_and(|it| it.value == value);
    let is_avoided = is("MPICH_GPU_IPC_ENABLED", "0")
        || is("MPICH_SMP_SINGLE_COPY_MODE", "NONE")
        || step.shares_gpus_among_tasks();
    let has_peers = step.launch.tasks_per_node != Some(1) && step.gpus() != Some(1);
    let binding = step.per_task_binding().filter(|it| {
        it.known().is_some() && is(super::program::SWITCH, "1") && has_peers && !is_avoided
    });
    let Some(binding) = binding else { return };
    let message = "GPU-aware MPI is on, and binding GPUs to tasks can hide each rank's GPU from the others on its node: transfers between them then fail or crawl";
    let mut fix = "ask for `--gpus-per-node`, give srun `--gpu-bind=none`, and start the program with `sortie bind --`".to_owned();
    if case.facts.slurm_version.is_none_or(|it| (it.year, it.month, it.patch) >= (23, 11, 4)) {
        fix += "; from Slurm 23.11.4, `--gres-flags=allow-task-sharing` on srun also works";
    }
    let severity =
        unless(case.site.binding.gpus_per_task || step.launch.options.open, Warning, Note);
    found.add(
        Rule::GpuIpcBroken,
        if_meant(step.launch, severity),
        binding.place.as_ref().or(Some(step.launch.place())),
        message,
        fix,
    );
}
