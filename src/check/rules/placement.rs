//! Predicts where the ranks will run, and judges that placement as an observed one is judged.

use super::step::held_cpus;
use super::{Findings, Rule, RuleInput, severity_for};
use crate::check::bash::Place;
use crate::check::facts::Program;
use crate::check::job::times;
use crate::check::launch::{Launch, Launcher, VISIBILITY};
use crate::check::prediction::{StepOnNode, threads_of};
use crate::check::rank::{Pin, Rank};
use crate::diagnostic::Finding;
use crate::diagnostic::Severity::{Error, Note, Warning};
use crate::diagnostic::text::count;
use crate::node::CpuSet;
use crate::place::judge;
use crate::slurm::directives::MARKER;
use crate::slurm::variable::LOCALID;

pub(super) fn check(input: &RuleInput, found: &mut Findings) {
    let is_work = |it: &&Launch| !it.first().is_utility() || it.launcher != Launcher::None;
    for (launch, program) in
        input.view.launches.iter().zip(&input.facts.programs).filter(|(it, _)| is_work(it))
    {
        let steps = input.steps(launch);
        let Some(step) = steps.first() else { continue };
        shared_node(&steps, found);
        ipc(input, step, found);
        no_gpus_asked(step, found);
        nic_policy(input, &steps, program, found);
        global_rank_as_gpu(&steps, found);
        let mut by_node_type: Vec<Vec<Finding>> = steps.iter().map(judge_predicted).collect();
        let first = by_node_type.remove(0);
        if !first.iter().any(|finding| finding.rule == Rule::SharedCore.as_str()) {
            too_many_threads(&steps, found);
        }
        for finding in first {
            // Where the script leaves the type of node open, only what holds on them all counts.
            let everywhere =
                by_node_type.iter().all(|others| others.iter().any(|it| it.rule == finding.rule));
            let Ok(rule) = finding.rule.parse::<Rule>() else { continue };
            let is_gpu = [Rule::NoVisibleGpu, Rule::SharedGpu, Rule::FarGpu].contains(&rule);
            if is_gpu && expands_gpu_choice_early(launch) {
                continue;
            }
            let severity = match rule {
                _ if !everywhere => Note,
                // Slurm may set the variable again for each step.
                Rule::NoVisibleGpu if batch_shell_sets_visibility(launch) => Warning,
                _ => finding.severity,
            };
            let place = match rule {
                Rule::NoVisibleGpu | Rule::SharedGpu => {
                    visibility_place(launch).or(launch.options.place(&["gpu-bind"]))
                }
                Rule::SharedCore if finding.fix.contains("OMP_") => threads_place(launch),
                _ => binding_place(launch),
            };
            let place = place.unwrap_or(launch.place());
            found.add(rule, severity_for(launch, severity), place, finding.message, finding.fix);
        }
    }
}

/// Reports ranks that span NUMA domains, where MPI chooses each rank's network card by its domain.
fn nic_policy(input: &RuleInput, steps: &[StepOnNode], program: &Program, found: &mut Findings) {
    let (launch, rank) = (steps[0].launch, steps[0].launch.first());
    let Some(policy) = &input.site.binding.nic_policy else { return };
    let is_in_force = match rank.state.exported(&policy.variable) {
        Some(value) => value.known() == Some(&policy.near_cores),
        None => policy.is_default && !rank.state.open,
    };
    // MPI opens no network card for a job on one node, and `sortie bind` sets the policy itself.
    let is_at_risk = input.facts.is_hand_written
        && launch.launcher != Launcher::None
        && launch.nodes > Some(1)
        && !rank.is_utility()
        && !matches!(rank.pin, Some(Pin::Automatic | Pin::Listed { .. }));
    let spans = |step: &StepOnNode| {
        let (topology, _, ranks) = step.predict();
        let domains = topology.numa.len();
        let is_too_wide = || {
            let cpus = step.cpus_per_task().zip(step.cpus_of_node());
            cpus.is_some_and(|(own, all)| own as usize > all as usize / domains)
                || launch.cpu_bind() == Some("none") && step.holds_all_cores() == Some(true)
        };
        domains > 1
            && ranks.iter().any(|seat| match &seat.cpus {
                Some(cpus) => topology.numa_of(cpus).count() > 1,
                None => rank.pin.is_none() && !rank.is_lost && is_too_wide(),
            })
    };
    let Some(anywhere) = policy.anywhere.as_ref().filter(|_| is_in_force && is_at_risk) else {
        return;
    };
    let severity = match program {
        _ if !steps.iter().all(spans) => return,
        Program::Read(report, _) => match report.as_ref() {
            Ok(report) if !report.mpi.is_empty() => Error,
            _ => Note,
        },
        // An interpreter may never start MPI.
        _ if !rank.words.first().is_some_and(|word| word.value.contains('/')) => Note,
        _ => Warning,
    };
    let (name, near) = (&policy.variable, &policy.near_cores);
    let message = format!(
        "a rank spans NUMA domains, so under `{name}={near}` an MPI program aborts as it starts"
    );
    let fix = format!("add `export {name}={anywhere}`, or give each rank cores of one domain only");
    let place = binding_place(launch).or(launch.options.place(&["cpus-per-task"]));
    found.add(
        Rule::SiteRule,
        severity_for(launch, severity),
        place.unwrap_or(launch.place()),
        message,
        fix,
    );
}

/// Whether `rank-variable-expanded-early` already explains why the ranks get the wrong GPUs.
fn expands_gpu_choice_early(launch: &Launch) -> bool {
    let rank = launch.first();
    let is_early = |name: &&str| rank.state.exported(name).is_some_and(|it| it.early.is_some());
    rank.early.is_some() || VISIBILITY.iter().any(is_early)
}

fn batch_shell_sets_visibility(launch: &Launch) -> bool {
    let mut places =
        VISIBILITY.iter().filter_map(|name| launch.call.state.exported(name)?.place.as_ref());
    launch.launcher == Launcher::Srun
        && visibility_place(launch).is_some_and(|place| places.any(|it| it.span == place.span))
}

/// Reports a GPU that is chosen by the global rank. The placement judge misses that, because it sees
/// only the first node, where the global rank is still a valid index.
fn global_rank_as_gpu(steps: &[StepOnNode], found: &mut Findings) {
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
            let place = visibility_place(launch).or(Some(launch.place()));
            let fix =
                format!("choose the GPU by the rank's number on its node, such as `{LOCALID}`");
            found.add(Rule::NoVisibleGpu, severity_for(launch, Error), place, message, fix);
        }
    }
}

fn judge_predicted(step: &StepOnNode) -> Vec<Finding> {
    let launch = step.launch;
    let (topology, grant, ranks) = step.predict();
    let by_domain = launch.ranks.iter().any(|rank| matches!(rank.pin, Some(Pin::Domains(_))))
        || launch.cpu_list().is_some_and(|(kind, _)| kind.ends_with("ldom"));
    let mut findings = judge(&topology, &grant, &ranks);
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
    let named: CpuSet = ranks.iter().filter_map(|rank| rank.cpus.as_ref()).collect();
    let beyond = named.difference(&topology.cpus());
    let is_outside = |cpus: &CpuSet| !cpus.is_empty() && cpus.is_subset(&beyond);
    if !topology.cores.is_empty()
        && ranks.iter().filter_map(|rank| rank.cpus.as_ref()).any(is_outside)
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

fn binding_place(launch: &Launch) -> Option<&Place> {
    pin_place(launch).or(launch.options.place(&["cpu-bind"])).or(visibility_place(launch))
}

fn visibility_place(launch: &Launch) -> Option<&Place> {
    let state = &launch.ranks.last()?.state;
    VISIBILITY.iter().rev().find_map(|name| state.exported(name)?.place.as_ref())
}

fn threads_place(launch: &Launch) -> Option<&Place> {
    launch.first().state.exported("OMP_NUM_THREADS")?.place.as_ref()
}

fn shared_node(steps: &[StepOnNode], found: &mut Findings) {
    let StepOnNode { launch, job, .. } = &steps[0];
    let by_launcher =
        launch.cpu_bind().is_some_and(|bind| bind.starts_with("ma") && bind.contains([':', '=']));
    let has_fixed_cpus = match &launch.first().pin {
        Some(Pin::Cpus(cpus) | Pin::Mask(cpus) | Pin::Domains(cpus)) => cpus
            .known()
            .is_some_and(|it| it.starts_with(|c: char| c.is_ascii_hexdigit()) && it != "all"),
        Some(Pin::Listed { .. }) => true,
        // A list that the script computes may well fit what the job got.
        _ => launch.cpu_list().is_some(),
    };
    let holds: Vec<Option<bool>> = steps.iter().map(StepOnNode::holds_all_cores).collect();
    let place = pin_place(launch).unwrap_or(launch.place_of(&["cpu-bind"]));
    if !has_fixed_cpus {
        return;
    }
    if holds.contains(&Some(true)) && job.is_placed || holds.iter().all(|it| *it == Some(true)) {
        let all = steps[0].cpus_of_node();
        if let Some((taken, all)) = times(steps[0].cpus_per_task(), launch.tasks_per_node).zip(all)
            && taken < all
            && by_launcher
        {
            let message = format!(
                "`--cpus-per-task` leaves the step {taken} of the node's {all} CPUs, and srun fails if a mask lies outside them"
            );
            let fix = "leave `--cpus-per-task` out where masks choose the CPUs";
            found.add(Rule::MaskOnSharedNode, Note, place, message, fix);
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
    let fix = format!(
        "add `{MARKER} --exclusive`, or drop the fixed CPUs and start the program with `sortie bind --`"
    );
    let severity = match launch.launcher {
        _ if !is_sure => Note,
        Launcher::None => Warning,
        _ => Error,
    };
    found.add(Rule::MaskOnSharedNode, severity_for(launch, severity), place, message, fix);
}

/// Reports more threads than CPUs, where it is known how many CPUs the ranks get but not which.
fn too_many_threads(steps: &[StepOnNode], found: &mut Findings) {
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
    let cpus_each = |step: &StepOnNode| match (launch.launcher, step.cpus_per_task()) {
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
    let all: Option<Vec<u32>> = steps.iter().map(cpus_each).collect();
    let most = all.and_then(|all| all.into_iter().max());
    if let Some(cpus) = most.filter(|cpus| (1..threads).contains(cpus)) {
        let message =
            format!("each rank starts {} on {}", count(threads, "thread"), count(cpus, "CPU"));
        let fix = format!(
            "set OMP_NUM_THREADS={cpus}, or give each rank {threads} CPUs with `--cpus-per-task`"
        );
        found.add(Rule::SharedCore, severity_for(launch, Warning), place, message, fix).corrected =
            place.rewritten(&format!("={threads}"), &format!("={cpus}"));
    }
}

fn no_gpus_asked(StepOnNode { launch, job, node, .. }: &StepOnNode, found: &mut Findings) {
    let lacks = job.is_placed
        && job.is_exclusive() == Some(false)
        && !job.options.may_want_gpus()
        && node.is_some_and(|it| it.gpus > 0);
    let is_chosen = |name: &&str| {
        let value = launch.first().state.exported(name);
        value.is_some_and(|it| it.place.is_some() && it.value.starts_with(char::is_numeric))
    };
    if lacks && VISIBILITY.iter().any(is_chosen) {
        let message = "the script chooses a GPU, and the job asks for none";
        let place = visibility_place(launch);
        let fix = format!("add `{MARKER} --gpus-per-node=N`");
        found.add(Rule::NoVisibleGpu, severity_for(launch, Error), place, message, fix);
    }
}

fn ipc(input: &RuleInput, step: &StepOnNode, found: &mut Findings) {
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
    if input.facts.slurm_version.is_none_or(|it| (it.year, it.month, it.patch) >= (23, 11, 4)) {
        fix += "; from Slurm 23.11.4, `--gres-flags=allow-task-sharing` on srun also works";
    }
    let may_work = input.site.binding.gpus_per_task || step.launch.options.open;
    let severity = if may_work { Note } else { Warning };
    let place = binding.place.as_ref().unwrap_or(step.launch.place());
    found.add(Rule::GpuIpcBroken, severity_for(step.launch, severity), place, message, fix);
}
