//! Options that Slurm refuses, alone or together.

use super::text::has_typographic;
use super::{Case, Findings, Rule, unless};
use crate::check::bash::{Text, is_known};
use crate::check::job::{SlurmRequest, times};
use crate::check::launch::{Launch, Launcher};
use crate::check::options::Options;
use crate::diagnostic::Severity::{self, Error, Note, Warning};
use crate::diagnostic::nearest;
use crate::shape::{Memory, TimeLimit};
use crate::slurm::options::{OptionMeaning, Tool, wanted_instead};
use crate::slurm::variable;

/// Options of which Slurm takes only one.
const RIVALS: [[&str; 2]; 10] = [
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
const INHERITED_RIVALS: [[&str; 3]; 5] = [
    ["ntasks-per-gpu", variable::NTASKS_PER_GPU, "ntasks-per-node"],
    ["ntasks-per-gpu", variable::NTASKS_PER_GPU, "gpus-per-task"],
    ["ntasks-per-node", variable::NTASKS_PER_NODE, "ntasks-per-gpu"],
    ["gpus-per-task", variable::GPUS_PER_TASK, "ntasks-per-gpu"],
    ["gpus-per-node", variable::GPUS_PER_NODE, "gres"],
];
/// What people and other schedulers call an option, and what Slurm does.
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

pub(super) fn check(case: &Case, found: &mut Findings) {
    for job in &case.view.jobs {
        one_command_line(case, Tool::Sbatch, &job.options, Error, found);
        counts(job, found);
    }
    for step in case.view.steps().filter(|step| step.launcher == Launcher::Srun) {
        one_command_line(case, Tool::Srun, &step.options, super::if_meant(step, Error), found);
        inherited_rivals(case, step, found);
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
            found.add(
                Rule::BrokenContinuation,
                Error,
                &step.call.place,
                "srun is given no program to start",
                fix,
            );
        }
        let job_cpus = case.view.job().and_then(|job| job.options.count("cpus-per-task"));
        if let Some((edited, cpus)) =
            step.call.state.exported(variable::CPUS_PER_TASK).zip(job_cpus)
            && edited.known().is_some_and(|value| value != cpus.to_string())
            && !step.options.has("cpus-per-task")
            && step
                .call
                .state
                .exported(variable::TRES_PER_TASK)
                .is_some_and(|it| it.place.is_none())
            && case.slurm_is_from(23, 11) == Some(true)
        {
            let message =
                "SLURM_CPUS_PER_TASK now disagrees with SLURM_TRES_PER_TASK, which stops srun";
            found.add(
                Rule::ConflictingOptions,
                Error,
                edited.place.as_ref(),
                message,
                "leave the variable alone, and give srun its own `--cpus-per-task`",
            );
        }
    }
}

fn inherited_rivals(case: &Case, step: &Launch, found: &mut Findings) {
    for [inherited, variable, own] in INHERITED_RIVALS {
        let is_refused = step.options.has(own)
            && !step.options.has(inherited)
            && step.call.state.exported(variable).is_some()
            && (own != "gres" || refuses_gres_beside_gpus(case, &step.options));
        if is_refused {
            found.add(
                Rule::ConflictingOptions,
                super::if_meant(step, Error),
                step.place_of(&[own]),
                format!("srun refuses `--{own}` in a job that has `--{inherited}`"),
                format!("give srun `--{inherited}` instead, or put `unset {variable}` above it"),
            );
        }
    }
}

fn refuses_gres_beside_gpus(case: &Case, options: &Options) -> bool {
    case.slurm_is_from(26, 5) == Some(true) && options.gpus("gres").is_some()
}

fn one_command_line(
    case: &Case,
    tool: Tool,
    options: &Options,
    severity: Severity,
    found: &mut Findings,
) {
    let mut last_line = None;
    for (word, fault) in options.faults.iter().take(MOST_FAULTS) {
        let line = word.place.as_ref().map(|place| place.location().text);
        // The words after a broken one are broken by it.
        let is_new = std::mem::replace(&mut last_line, line.clone()) != line || line.is_none();
        if is_new && is_known(&word.value) && !has_typographic(&word.value) {
            report_fault(tool, word, fault, severity, found);
        }
    }
    for given in &options.given {
        let value = given.value.known().filter(|value| !has_typographic(value));
        let Some((value, wanted)) =
            value.and_then(|value| Some((value, wanted_instead(given.name, value)?)))
        else {
            continue;
        };
        let meant = match given.name {
            "time" => value.parse::<TimeLimit>().ok().map(TimeLimit::to_slurm),
            name if name.starts_with("mem") => {
                value.parse::<Memory>().ok().map(|it| it.to_string())
            }
            _ => None,
        };
        let place = given.value.place.as_ref();
        let message = format!("{} refuses `{value}` for `--{}`", tool.name(), given.name);
        found
            .add(Rule::InvalidOption, severity, place, message, format!("give {wanted}"))
            .corrected = place.zip(meant).and_then(|(place, meant)| place.rewritten(value, &meant));
    }
    let by_version = [
        refuses_gres_beside_gpus(case, options).then_some(["gpus-per-node", "gres"]),
        (case.slurm_is_from(24, 11) == Some(true)).then_some(["exclusive", "oversubscribe"]),
    ];
    for pair in RIVALS.into_iter().chain(by_version.into_iter().flatten()) {
        // One that comes from the environment gives way to one on the command line.
        let [Some(first), Some(second)] =
            pair.map(|name| options.place(&[name]).filter(|it| !it.text().contains("SRUN_")))
        else {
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
                let message = format!(
                    "`--{written}` is an option of {}, and {name} refuses it",
                    other.name()
                );
                found.add(
                    Rule::InvalidOption,
                    severity,
                    place,
                    message,
                    format!("give it to {} instead", other.name()),
                );
            } else if let Some(meant) = meant {
                let message = format!("{name} has no option `--{written}`, and refuses it");
                found
                    .add(rule, severity, place, message, format!("did you mean `--{meant}`?"))
                    .corrected = place.and_then(|place| place.rewritten(written, meant));
            } else {
                let message = format!("`--{written}` is not one of {name}'s own options");
                found.add(
                    Rule::NotChecked,
                    Note,
                    place,
                    message,
                    "nothing to do if a plugin of the site adds it",
                );
            }
        }
        OptionMeaning::Refused(reason) => {
            found.add(
                rule,
                severity,
                place,
                format!("{name} refuses this: {reason}"),
                format!("see `man {name}` for the option's full name"),
            );
        }
        _ => {
            let message = format!("sbatch refuses the stray word `{}`", word.value);
            let fix = "start an option with `--`, put no space around its `=`, quote a value that has spaces, and start a comment with `#`";
            found.add(Rule::InvalidOption, severity, place, message, fix);
        }
    }
}

/// Counts of nodes, tasks and GPUs that contradict each other.
fn counts(job: &SlurmRequest, found: &mut Findings) {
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
        conflict(
            Error,
            &["ntasks"],
            format!(
                "`--ntasks` asks for {tasks} tasks, but `--nodes` and `--ntasks-per-node` allow {room}"
            ),
        );
    }
    if let (Some(tasks), Some(nodes)) = (tasks, fewest)
        && tasks < nodes
    {
        conflict(
            Note,
            &["ntasks"],
            format!(
                "with only {tasks} of `--ntasks`, sbatch gives the job fewer than its {nodes} nodes"
            ),
        );
    }
    let used = fewest.unwrap_or(1).min(tasks.unwrap_or(u32::MAX));
    if let (Some(gpus), Some(least)) = (gpus, times(Some(used), gpus_per_node.or(Some(1))))
        && gpus < least
    {
        conflict(
            Error,
            &["gpus"],
            format!("`--gpus` asks for {gpus} in all, but the nodes need at least {least}"),
        );
    }
    if let (Some(gpus), Some(room)) = (gpus, times(most, gpus_per_node))
        && gpus > room
    {
        conflict(
            Error,
            &["gpus"],
            format!("`--gpus` asks for {gpus} in all, but the GPUs per node add up to {room}"),
        );
    }
    if let (Some(gpus), Some(sum)) =
        (gpus, times(tasks.or(times(job.nodes, per_node)), gpus_per_task))
        && gpus != sum
    {
        conflict(
            Error,
            &["gpus-per-task"],
            format!("`--gpus` asks for {gpus} in all, but `--gpus-per-task` adds up to {sum}"),
        );
    }
    if let (Some(gpus), Some(sum)) = (
        gpus_per_node,
        times(job.tasks_per_node.filter(|_| tasks.or(per_node).is_some()), gpus_per_task),
    ) && gpus != sum
    {
        // Versions of Slurm differ on GPUs that are left over.
        conflict(
            unless(gpus > sum, Error, Warning),
            &["gpus-per-task"],
            format!(
                "each node is to have {gpus} GPUs, but `--gpus-per-task` adds up to {sum} on it"
            ),
        );
    }
}
