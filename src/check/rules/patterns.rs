//! Looks for the mistakes of `data/mistakes.toml` in a person's script.

use std::rc::Rc;

use super::{Findings, RuleInput};
use crate::check::bash::{Certainty, Place, is_known};
use crate::check::job::{SlurmRequest, times};
use crate::check::mistakes::{Amount, MISTAKES, Mistake, Subject};
use crate::check::outline::{on_one_line, program_line};
use crate::diagnostic::Severity::Warning;
use crate::host::Patterns;

/// Later lines of a script are not tried, and neither is a longer text.
const MOST_LINES: usize = 2000;
const LONGEST_TEXT: usize = 8 << 10;

/// A piece of the job that patterns are tried on.
struct Piece {
    subject: Subject,
    text: String,
    lower: String,
    place: Option<Place>,
    is_sure: bool,
}

pub(super) fn check(input: &RuleInput, found: &mut Findings) {
    if !input.facts.is_hand_written {
        return;
    }
    let pieces = pieces(input);
    for mistake in &MISTAKES.mistake {
        let has = |patterns: &Option<Patterns>, text| {
            patterns.as_ref().is_some_and(|it| it.is_match(text))
        };
        // Compiling a pattern takes longer than all the rest, so plain words are tried first.
        let may_be = |it: &Piece| {
            it.subject == mistake.subject
                && it.is_sure
                && mistake.words.iter().any(|word| it.lower.contains(word))
        };
        let mut candidates = pieces.iter().enumerate().filter(|(_, it)| may_be(it));
        let Some((at, piece, message)) = candidates.find_map(|(at, piece)| {
            let message = describe(mistake, &piece.text, input.view.job())?;
            (!has(&mistake.but, &piece.text)).then_some((at, piece, message))
        }) else {
            continue;
        };
        let mut earlier = pieces[..at].iter().filter(|it| it.subject == mistake.subject);
        if mistake.with.iter().all(|it| it.is_match(input.outline()))
            && !has(&mistake.unless, input.outline())
            && !earlier.any(|it| has(&mistake.unless_after, &it.text))
        {
            let severity = mistake.severity.unwrap_or(Warning);
            found.add(mistake.rule, severity, piece.place.as_ref(), message, &mistake.fix);
        }
    }
}

/// Returns the message, if `text` shows the mistake.
fn describe(mistake: &Mistake, text: &str, job: Option<&SlurmRequest>) -> Option<String> {
    let groups = mistake.is.captures(text)?;
    let first = groups.get(1).map_or("", |it| it.as_str());
    let message = mistake.message.replace("{1}", first);
    let Some(amount) = mistake.above.or(mistake.below) else { return Some(message) };
    let (job, options) = (job?, &job?.options);
    let gpus = || job.gpus_per_node.or(options.gpus("gpus"));
    let held = match amount {
        _ if options.has("exclusive") || options.open => None,
        // Where a job names neither, it may well get a whole node.
        Amount::Cpus if !options.has_any(&["cpus-per-task", "mem", "mem-per-cpu"]) => None,
        Amount::Cpus if options.may_want_gpus() && !options.has("cpus-per-task") => None,
        Amount::Cpus if job.is_exclusive() == Some(true) => None,
        Amount::Cpus => {
            times(job.tasks.or(job.tasks_per_node), job.cpus_per_task()).max(job.cpus_per_node())
        }
        Amount::Gpus => options.gpus("gpus").or(times(gpus(), job.nodes)),
        Amount::LastGpu => gpus(),
        Amount::Nodes => job.nodes,
        Amount::Tasks => job.tasks,
        Amount::TasksPerNode => options.count("ntasks-per-node"),
        Amount::Gibibytes => {
            options.memory("mem").and_then(|it| it.mebibytes().div_ceil(1024).try_into().ok())
        }
    }
    .filter(|held| *held > 0)?;
    let number = first.parse::<u32>().ok()?;
    let is_beyond = match amount {
        _ if mistake.below.is_some() => number < held,
        Amount::LastGpu => number >= held,
        // A CPU of Slurm's may be a core with two threads.
        Amount::Cpus => number > held.saturating_mul(2),
        _ => number > held,
    };
    is_beyond.then(|| message.replace("{held}", &held.to_string()))
}

fn pieces(input: &RuleInput) -> Vec<Piece> {
    let (view, mut pieces) = (input.view, Vec::new());
    let mut add = |subject, text: String, place, is_sure| {
        if text.len() <= LONGEST_TEXT {
            pieces.push(Piece { subject, lower: text.to_lowercase(), text, place, is_sure });
        }
    };
    let (mut start, mut end) = (0, 0);
    for line in view.source.text.split('\n').take(MOST_LINES) {
        end += line.len() + 1;
        // A continued line is tried together with its rest.
        if !line.ends_with('\\') || line.starts_with('#') {
            let place = view.source.place(start..end - 1);
            add(Subject::Line, on_one_line(&place), Some(place.clone()), is_known(place.text()));
            start = end;
        }
    }
    for job in &view.jobs {
        for given in &job.options.given {
            let is_last =
                job.options.get(given.name).is_some_and(|it| std::ptr::eq(it, &given.value));
            let text = format!("--{}={}", given.name, given.value.value);
            add(
                Subject::Option,
                text,
                given.value.place.clone(),
                is_last && given.value.known().is_some(),
            );
        }
    }
    for command in &view.reached.commands {
        // A sourced file, such as a profile, is seldom the job's own.
        let is_own = command.in_rank || Rc::ptr_eq(&command.place.source, &view.source);
        add(
            Subject::Command,
            on_one_line(&command.place),
            Some(command.place.clone()),
            command.is_sure && is_own,
        );
    }
    for launch in &view.launches {
        let is_sure = launch.call.certainty != Certainty::Alternative;
        add(Subject::Program, program_line(launch), Some(launch.place().clone()), is_sure);
    }
    pieces
}
