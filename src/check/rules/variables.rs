//! Variables that are misspelt, that nothing sets, or that the program never gets.

use std::collections::HashSet;
use std::rc::Rc;

use super::{Findings, Rule, RuleInput};
use crate::check::bash::{Place, Spot, Text};
use crate::check::launch::VISIBILITY;
use crate::check::mistakes::MISTAKES;
use crate::check::variables::{VARIABLES, meant_among};
use crate::check::view::is_message;
use crate::check::workers::WorkerStart;
use crate::diagnostic::Severity::{Note, Warning};
use crate::python::LauncherRole::{Address, Place as NodeRank};
use crate::slurm::variable::{ARRAY_TASK_ID, PREFIX};

/// More names than these are not compared, of those that a script sets and of those that it lacks.
const MOST_NAMES: usize = 200;

/// A variable that the script sets: its name, its value, and whether a program gets it.
type Set<'a> = (&'a str, &'a Text, bool);

pub(super) fn check(input: &RuleInput, found: &mut Findings) {
    let (view, mut seen) = (input.view, HashSet::new());
    // The last launch has the most, and has a variable exported if any launch has.
    let states = view.launches.iter().rev().flat_map(|it| [&it.first().state, &it.call.state]);
    let all = states.flat_map(|state| {
        state.own().map(|(name, text)| (name, text, state.exported(name).is_some()))
    });
    let set: Vec<Set> = all.filter(|it| seen.insert(it.0)).take(MOST_NAMES).collect();
    set.iter().for_each(|variable| of_library(input, variable, found));
    if input.facts.is_hand_written {
        for (name, spot) in view.reached.unset.iter().take(MOST_NAMES) {
            unset(input, name, spot, &set, found);
        }
        array_index(input, found);
    }
}

/// Whether the job's own text makes any use of `name`, other than to set it.
fn is_read(input: &RuleInput, name: &str) -> bool {
    let is_part = |c: char| c.is_alphanumeric() || c == '_';
    let scripts = input.view.scripts.iter().map(|it| it.source.text.as_str());
    let mut lines = scripts.chain([input.facts.python_code.as_str()]).flat_map(str::lines);
    lines.any(|line| {
        line.match_indices(name).any(|(at, _)| {
            let (before, after) = (&line[..at], &line[at + name.len()..]);
            !before.ends_with(is_part)
                && !after.starts_with(|c| is_part(c) || c == '=')
                && !before.trim_start().starts_with('#')
                && !before.ends_with("export ")
        })
    })
}

fn of_library(input: &RuleInput, &(name, text, is_exported): &Set, found: &mut Findings) {
    let place = text.place.as_ref();
    // A container's runtime passes on what follows its own prefix.
    let inner = name.split_once("ENV_").map_or(name, |it| it.1);
    // Slurm has exported the first kind already, and torchrun sets the second itself.
    let is_provided = || {
        let mut starts = input.view.launches.iter().filter_map(|it| WorkerStart::of(it.first()));
        VISIBILITY.contains(&name) || (name.starts_with("MASTER_") && starts.next().is_some())
    };
    let (rule, message, fix) = match (VARIABLES.meant_by(inner), VARIABLES.library_of(name)) {
        (Some(meant), _) if is_exported => {
            let library = VARIABLES.library_of(meant).unwrap_or_default();
            (
                Rule::MisspeltVariable,
                format!("{library} reads `{meant}`, and ignores `{inner}`"),
                format!("write `{meant}`"),
            )
        }
        (_, Some(library)) if !is_exported && !is_provided() => (
            Rule::UnsetVariable,
            format!("`{name}` is set and not exported, so {library} does not get it"),
            "put `export` in front".into(),
        ),
        _ => return,
    };
    if !is_read(input, name) {
        let corrected = VARIABLES.meant_by(inner).and_then(|meant| place?.rewritten(inner, meant));
        found.add(rule, Warning, place, message, fix).corrected = corrected;
    }
}

fn unset(input: &RuleInput, name: &str, spot: &Spot, set: &[Set], found: &mut Findings) {
    let (view, place) = (input.view, &spot.place);
    let holds =
        |it: &&Place| Rc::ptr_eq(&it.source, &place.source) && it.span.contains(&place.span.start);
    // What lies in no simple command is a test, a list or a here-document.
    let Some(command) = view.reached.commands.iter().map(|it| &it.place).find(holds) else {
        return;
    };
    let (command, job) = (command.text(), view.job().filter(|_| view.has_directives()));
    let matters = spot.is_sure
        && !is_message(command)
        && !command.starts_with("[ ")
        && !command.starts_with("test ");
    let mut report = |rule, is_serious: bool, message: String, fix: String| {
        found.add(rule, if matters && is_serious { Warning } else { Note }, place, message, fix);
    };
    let own = name.strip_prefix(PREFIX).unwrap_or_default();
    let unread = || {
        set.iter().map(|it| it.0).filter(|it| !it.eq_ignore_ascii_case(name) || name.contains('_'))
    };
    if let Some(meant) = slurms_meant_by(name) {
        let message = format!("Slurm sets no `{name}`, so it is empty");
        report(Rule::MisspeltVariable, true, message, format!("write `${{{meant}}}`"));
    } else if !matters {
    } else if let Some(options) = VARIABLES.set_by.get(own).filter(|_| !spot.in_rank) {
        let Some(job) =
            job.filter(|job| !job.options.open && !options.iter().any(|it| job.options.has(it)))
        else {
            return;
        };
        let option = options.iter().next().unwrap_or_default();
        // An array or the GPUs are often given on the command line, and OpenMP takes an empty count for none.
        let is_serious = name != ARRAY_TASK_ID
            && !command.contains("_NUM_THREADS=")
            && job.options.given.len() > 1
            && (job.options.may_want_gpus() || !own.starts_with("GPUS"));
        let message =
            format!("Slurm sets `{name}` only for a job with `--{option}`, so here it is empty");
        report(
            Rule::UnsetVariable,
            is_serious,
            message,
            format!("add `--{option}` to the directives, unless you give it when you submit"),
        );
    } else if VARIABLES.in_steps.has(own) && !spot.in_rank && job.is_some() {
        let message =
            format!("Slurm sets `{name}` only inside a step, so in the batch script it is empty");
        report(
            Rule::UnsetVariable,
            true,
            message,
            "let each task expand it, or use the job's own variable".into(),
        );
    } else if let Some(instead) = VARIABLES.other_schedulers.get(name).filter(|_| job.is_some()) {
        let message =
            format!("`{name}` is another scheduler's variable, and under Slurm it is empty");
        report(Rule::UnsetVariable, true, message, format!("use `{instead}`"));
    } else if spot.in_rank && set.iter().any(|it| it.0 == name && !it.2) && !name.ends_with("PATH")
    {
        let message =
            format!("the batch script does not export `{name}`, so in the tasks it is empty");
        report(
            Rule::UnsetVariable,
            true,
            message,
            "put `export` in front of its assignment".into(),
        );
    } else if let Some(meant) =
        meant_among(name, unread().filter(|it| it.len().abs_diff(name.len()) <= 1))
        && set.iter().any(|it| it.0 == meant && !it.2)
        && !is_read(input, meant)
    {
        let message = format!("nothing sets `{name}`, and nothing reads `{meant}`");
        report(Rule::MisspeltVariable, true, message, format!("did you mean `{meant}`?"));
    } else if job.is_some() && own.is_empty() && names_a_node(input, place) {
        let is_closed = !MISTAKES.signs.sets_variables.is_match(input.outline());
        let message =
            format!("nothing sets `{name}` before this, so the launcher's option is empty");
        report(Rule::UnsetVariable, is_closed, message, "set it above this line".into());
    }
}

/// The variable of Slurm's that `name` is a misspelling of.
fn slurms_meant_by(name: &str) -> Option<String> {
    let own = name.strip_prefix(PREFIX).unwrap_or(name);
    let is_like =
        name.get(..5).is_some_and(|it| strsim::osa_distance(&it.to_uppercase(), &PREFIX[..5]) <= 1);
    let is_real = name.starts_with(PREFIX)
        && [&VARIABLES.slurm, &VARIABLES.slurm_others, &VARIABLES.in_steps]
            .iter()
            .any(|it| it.has(own));
    if is_real || !is_like {
        return None;
    }
    let known = Vec::from_iter(VARIABLES.slurm.iter().map(|it| format!("{PREFIX}{it}")));
    // In a file's name, the text after the variable is read as a part of it.
    let runs_on = |it: &&str| {
        name.strip_prefix(*it)
            .is_some_and(|rest| rest.starts_with('_') && !rest.contains(char::is_uppercase))
    };
    let known = known.iter().map(String::as_str);
    known.clone().find(runs_on).or(meant_among(name, known)).map(str::to_owned)
}

/// Whether `place` names a node to a launcher. Unlike a count, that seldom comes from outside the job.
fn names_a_node(input: &RuleInput, place: &Place) -> bool {
    let holds = |word: &Text| {
        word.place.as_ref().is_some_and(|it| {
            Rc::ptr_eq(&it.source, &place.source) && it.span.contains(&place.span.start)
        })
    };
    let mut starts = input.view.launches.iter().filter_map(|it| WorkerStart::of(it.first()));
    let mut nodes = input.view.steps().filter_map(|step| step.options.get("nodelist"));
    starts.any(|start| {
        [Address, NodeRank].into_iter().any(|role| start.get(role).as_ref().is_some_and(holds))
    }) || nodes.any(holds)
}

/// Reports a job array whose indices go beyond the list that they pick from.
fn array_index(input: &RuleInput, found: &mut Findings) {
    let view = input.view;
    let Some(indices) = view.job().and_then(|job| job.options.known("array")) else { return };
    let last = indices
        .split('%')
        .next()
        .and_then(|it| it.rsplit([',', '-']).next()?.parse::<usize>().ok());
    for command in &view.reached.commands {
        let Some(name) = MISTAKES.signs.indexes_by_task.captures(command.place.text()) else {
            continue;
        };
        if let Some((last, length)) =
            last.zip(view.last_state.length(&name[1])).filter(|(last, length)| last >= length)
        {
            let message = format!(
                "`{}` has the indices 0 to {}, and the array's tasks go up to {last}",
                &name[1],
                length - 1
            );
            found.add(
                Rule::UnsetVariable,
                Warning,
                &command.place,
                message,
                format!("ask for `--array=0-{}`", length - 1),
            );
        }
    }
}
