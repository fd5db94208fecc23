//! Options that Slurm refuses, alone or together.

use super::text::has_typographic;
use super::{Findings, Rule, RuleInput, severity_for};
use crate::check::bash::{Text, is_known};
use crate::check::job::{SlurmRequest, times};
use crate::check::launch::{Launch, Launcher};
use crate::check::options::Options;
use crate::diagnostic::Severity::{self, Error, Note, Warning};
use crate::diagnostic::nearest;
use crate::diagnostic::text::count;
use crate::shape::{Memory, TimeLimit};
use crate::slurm::options::{OptionMeaning, Tool, wanted_instead};
use crate::slurm::variable::{self, CPUS_PER_TASK, TRES_PER_TASK};

/// Options of which Slurm takes only one.
const CONFLICTS: [[&str; 2]; 10] = [
    ["mem", "mem-per-cpu"],
    ["mem", "mem-per-gpu"],
    ["mem-per-cpu", "mem-per-gpu"],
    ["cpus-per-task", "cpus-per-gpu"],
    ["ntasks-per-gpu", "gpus-per-task"],
    ["ntasks-per-gpu", "ntasks-per-node"],
    ["ntasks-per-gpu", "gpus-per-socket"],
    ["core-spec", "thread-spec"],
    ["exact", "whole"],
    ["exclusive", "overlap"],
];
/// An option of the job, the variable through which srun inherits it, and what srun then refuses.
const INHERITED_CONFLICTS: [[&str; 3]; 5] = [
    ["ntasks-per-gpu", variable::NTASKS_PER_GPU, "ntasks-per-node"],
    ["ntasks-per-gpu", variable::NTASKS_PER_GPU, "gpus-per-task"],
    ["ntasks-per-node", variable::NTASKS_PER_NODE, "ntasks-per-gpu"],
    ["gpus-per-task", variable::GPUS_PER_TASK, "ntasks-per-gpu"],
    ["gpus-per-node", variable::GPUS_PER_NODE, "gres"],
];
/// Names that people and other schedulers use for an option, each with Slurm's name for it.
const OTHER_NAMES: [(&str, &str); 7] = [
    ("memory", "mem"),
    ("mem-per-node", "mem"),
    ("walltime", "time"),
    ("queue", "partition"),
    ("name", "job-name"),
    ("email", "mail-user"),
    ("workdir", "chdir"),
];
const MOST_FAULTS: usize = 100;

pub(super) fn check(input: &RuleInput, found: &mut Findings) {
    for job in &input.view.jobs {
        one_command_line(input, Tool::Sbatch, &job.options, Error, found);
        counts(job, input.view.steps().any(|it| !it.options.has("ntasks")), found);
    }
    for step in input.view.steps().filter(|step| step.launcher == Launcher::Srun) {
        one_command_line(input, Tool::Srun, &step.options, severity_for(step, Error), found);
        inherited_conflicts(input, step, found);
        let ends_in_variable =
            step.call.place.text().rsplit(' ').next().is_some_and(|it| it.contains('$'));
        if step.command.is_empty()
            && !ends_in_variable
            && !step.options.open
            && !step.options.has_any(&["help", "usage", "version", "test-only"])
            && step.options.known("mpi") != Some("list")
            && !found.has_error(&[Rule::BrokenContinuation, Rule::TypographicCharacter])
        {
            let fix = "name the program; if it is on the next line, end this one with a backslash";
            let message = "srun is given no program to start";
            found.add(Rule::BrokenContinuation, Error, &step.call.place, message, fix);
        }
        edited_cpus_per_task(input, step, found);
    }
}

fn edited_cpus_per_task(input: &RuleInput, step: &Launch, found: &mut Findings) {
    let job_cpus = input.view.job().and_then(|job| job.options.count("cpus-per-task"));
    let state = &step.call.state;
    if let Some((edited, cpus)) = state.exported(CPUS_PER_TASK).zip(job_cpus)
        && edited.known().is_some_and(|value| value != cpus.to_string())
        && !step.options.has("cpus-per-task")
        && state.exported(TRES_PER_TASK).is_some_and(|it| it.place.is_none())
        && input.slurm_is_at_least(23, 11) == Some(true)
    {
        let message =
            format!("{CPUS_PER_TASK} now disagrees with {TRES_PER_TASK}, which stops srun");
        let fix = "leave the variable alone, and give srun its own `--cpus-per-task`";
        found.add(Rule::ConflictingOptions, Error, edited.place.as_ref(), message, fix);
    }
}

fn inherited_conflicts(input: &RuleInput, step: &Launch, found: &mut Findings) {
    for [inherited, variable, own] in INHERITED_CONFLICTS {
        let is_refused = step.options.has(own)
            && !step.options.has(inherited)
            && step.call.state.exported(variable).is_some()
            && (own != "gres" || refuses_gres_beside_gpus(input, &step.options));
        if is_refused {
            let place = step.place_of(&[own]);
            let message = format!("srun refuses `--{own}` in a job that has `--{inherited}`");
            let fix =
                format!("give srun `--{inherited}` instead, or put `unset {variable}` above it");
            found.add(Rule::ConflictingOptions, severity_for(step, Error), place, message, fix);
        }
    }
}

fn refuses_gres_beside_gpus(input: &RuleInput, options: &Options) -> bool {
    input.slurm_is_at_least(26, 5) == Some(true) && options.gpus("gres").is_some()
}

fn one_command_line(
    input: &RuleInput,
    tool: Tool,
    options: &Options,
    severity: Severity,
    found: &mut Findings,
) {
    let mut last_line = None;
    for (word, fault) in options.faults.iter().take(MOST_FAULTS) {
        let line = word.place.as_ref().map(|place| place.location().text);
        // One bad word spoils the rest of its line, so only the first fault of a line is reported.
        let is_new = std::mem::replace(&mut last_line, line.clone()) != line || line.is_none();
        if is_new && is_known(&word.value) && !has_typographic(&word.value) {
            report_fault(tool, word, fault, severity, found);
        }
    }
    for given in &options.given {
        let Some(value) = given.value.known().filter(|it| !has_typographic(it)) else { continue };
        let Some(wanted) = wanted_instead(given.name, value) else { continue };
        let meant = match given.name {
            "time" => value.parse::<TimeLimit>().ok().map(TimeLimit::to_slurm),
            name if name.starts_with("mem") => {
                value.parse::<Memory>().ok().map(|it| it.to_string())
            }
            _ => None,
        };
        let place = given.value.place.as_ref();
        let message = format!("{} refuses `{value}` for `--{}`", tool.name(), given.name);
        let fix = format!("give {wanted}");
        let finding = found.add(Rule::InvalidOption, severity, place, message, fix);
        finding.corrected =
            place.zip(meant).and_then(|(place, meant)| place.rewritten(value, &meant));
    }
    let by_version = [
        refuses_gres_beside_gpus(input, options).then_some(["gpus-per-node", "gres"]),
        (input.slurm_is_at_least(24, 11) == Some(true)).then_some(["exclusive", "oversubscribe"]),
    ];
    for pair in CONFLICTS.into_iter().chain(by_version.into_iter().flatten()) {
        // An option from the environment gives way to one on the command line, without conflict.
        let [Some(first), Some(second)] = pair.map(|name| {
            options.place(&[name]).filter(|it| !it.text().contains(variable::SRUN_PREFIX))
        }) else {
            continue;
        };
        let later = if first.span.start > second.span.start { first } else { second };
        let message =
            format!("{} refuses `--{}` together with `--{}`", tool.name(), pair[0], pair[1]);
        found.add(Rule::ConflictingOptions, severity, later, message, "keep one of the two");
    }
}

fn report_fault(
    tool: Tool,
    word: &Text,
    fault: &OptionMeaning,
    severity: Severity,
    found: &mut Findings,
) {
    let place = word.place.as_ref();
    let rule = if tool == Tool::Sbatch { Rule::DirectiveIgnored } else { Rule::InvalidOption };
    let name = tool.name();
    match fault {
        OptionMeaning::Unknown(written) => {
            let other = if tool == Tool::Sbatch { Tool::Srun } else { Tool::Sbatch };
            let plain = written.to_lowercase().replace('_', "-");
            let slack = ((written.len() + 1) / 4).min(2);
            let meant = nearest(&plain, tool.long_names())
                .filter(|it| strsim::osa_distance(it, &plain) <= slack);
            let meant =
                OTHER_NAMES.into_iter().find(|(other, _)| *other == plain).map(|it| it.1).or(meant);
            // Some sites' plugins give sbatch an `--x11`.
            if other.long_names().any(|known| known == written) && written != "x11" {
                let other = other.name();
                let message =
                    format!("`--{written}` is an option of {other}, and {name} refuses it");
                let fix = format!("give it to {other} instead");
                found.add(Rule::InvalidOption, severity, place, message, fix);
            } else if let Some(meant) = meant {
                let message = format!("{name} has no option `--{written}`, and refuses it");
                let fix = format!("did you mean `--{meant}`?");
                let finding = found.add(rule, severity, place, message, fix);
                finding.corrected = place.and_then(|place| place.rewritten(written, meant));
            } else {
                let message = format!("`--{written}` is not one of {name}'s own options");
                let fix = "nothing to do if a plugin of the site adds it";
                found.add(Rule::NotChecked, Note, place, message, fix);
            }
        }
        OptionMeaning::Refused(reason) => {
            let message = format!("{name} refuses this: {reason}");
            let fix = format!("see `man {name}` for the option's full name");
            found.add(rule, severity, place, message, fix);
        }
        _ => {
            let message = format!("sbatch refuses the stray word `{}`", word.value);
            let fix = "start an option with `--`, put no space around its `=`, quote a value that has spaces, and start a comment with `#`";
            found.add(Rule::InvalidOption, severity, place, message, fix);
        }
    }
}

/// Reports counts of nodes, tasks and GPUs that contradict each other.
fn counts(job: &SlurmRequest, has_steps: bool, found: &mut Findings) {
    let options = &job.options;
    let (fewest, most) = options.node_range().unzip();
    let (tasks, per_node) = (options.count("ntasks"), options.count("ntasks-per-node"));
    let [gpus, gpus_per_node, gpus_per_task] =
        ["gpus", "gpus-per-node", "gpus-per-task"].map(|name| options.gpus(name));
    let mut conflict = |severity, names: &[&str], message: String| {
        let fix = "make the counts agree, or leave out the one that follows from the others";
        found.add(Rule::ConflictingOptions, severity, options.place(names), message, fix);
    };
    if let (Some(tasks), Some(room)) = (tasks, times(most, per_node))
        && tasks > room
    {
        let message = format!(
            "`--ntasks` asks for {tasks} tasks, but `--nodes` and `--ntasks-per-node` allow {room}"
        );
        conflict(Error, &["ntasks"], message);
    }
    if let (Some(tasks), Some(nodes)) = (tasks, fewest)
        && tasks < nodes
    {
        let message = format!(
            "with only {tasks} of `--ntasks`, sbatch gives the job fewer than its {nodes} nodes"
        );
        conflict(Warning, &["ntasks"], message);
    } else if let (Some(tasks), Some(each), Some(nodes)) = (tasks, per_node, fewest)
        && tasks < each.saturating_mul(nodes - 1).max(each - 1).saturating_add(1)
    {
        let message = format!(
            "`--ntasks` asks for {}, and `--nodes` with `--ntasks-per-node` for {}; `--ntasks` counts",
            count(tasks, "task"),
            each.saturating_mul(nodes)
        );
        conflict(if has_steps { Warning } else { Note }, &["ntasks"], message);
    }
    let used = fewest.unwrap_or(1).min(tasks.unwrap_or(u32::MAX));
    if let (Some(gpus), Some(least)) = (gpus, times(Some(used), gpus_per_node.or(Some(1))))
        && gpus < least
    {
        let message =
            format!("`--gpus` asks for {gpus} in all, but the nodes need at least {least}");
        conflict(Error, &["gpus"], message);
    }
    if let (Some(gpus), Some(room)) = (gpus, times(most, gpus_per_node))
        && gpus > room
    {
        let message =
            format!("`--gpus` asks for {gpus} in all, but the GPUs per node add up to {room}");
        conflict(Error, &["gpus"], message);
    }
    let all_tasks = tasks.or(times(job.nodes, per_node));
    if let (Some(gpus), Some(sum)) = (gpus, times(all_tasks, gpus_per_task))
        && gpus != sum
    {
        let message =
            format!("`--gpus` asks for {gpus} in all, but `--gpus-per-task` adds up to {sum}");
        conflict(Error, &["gpus-per-task"], message);
    }
    let tasks_on_node = job.tasks_per_node.filter(|_| tasks.or(per_node).is_some());
    if let (Some(gpus), Some(sum)) = (gpus_per_node, times(tasks_on_node, gpus_per_task))
        && gpus != sum
    {
        // Versions of Slurm differ on GPUs that are left over.
        let severity = if gpus > sum { Warning } else { Error };
        let message = format!(
            "each node is to have {gpus} GPUs, but `--gpus-per-task` adds up to {sum} on it"
        );
        conflict(severity, &["gpus-per-task"], message);
    }
}
