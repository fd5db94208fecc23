//! Directives that sbatch does not read, or does not read as they were meant.

use super::{Findings, Rule, RuleInput};
use crate::check::bash::Place;
use crate::diagnostic::Severity::{Error, Warning};
use crate::slurm::directives::MARKER;
use crate::slurm::{SBATCH, variable};

const MOST_COMMENTS: usize = 10_000;

pub(super) fn check(input: &RuleInput, found: &mut Findings) {
    let (view, source) = (input.view, &input.view.source);
    let mut end = 0;
    let header = source.text[..view.directives.end].split_inclusive('\n').filter_map(|line| {
        end += line.len();
        Some(end - line.len() + line.find('#')?..end - usize::from(line.ends_with('\n')))
    });
    // The parser knows which later lines are comments, and which the text of a here-document.
    let later = view.script.iter().flat_map(|script| script.marks.comments.iter().cloned());
    let later = later.filter(|span| span.start >= view.directives.end);
    for span in header.chain(later).take(MOST_COMMENTS) {
        ignored_directive(input, &source.place(span), found);
    }
    for (span, reason) in &view.directives.refused {
        let fix = format!(
            "put the value in double quotes; `{MARKER} hetjob` separates the parts of a job"
        );
        let message = format!("sbatch refuses this directive: {reason}");
        found.add(Rule::InvalidOption, Error, &source.place(span.clone()), message, fix);
    }
    for (name, value) in &view.unexpanded {
        let is_label = ["job-name", "comment", "mail-user"].contains(name);
        let what = if value.value.starts_with('~') { "`~`" } else { "variables" };
        let message = format!(
            "Slurm does not expand {what} in a directive, and takes `{}` as it stands",
            value.value
        );
        let fix = match *name {
            "" => "write the option out, or pass it when you submit".into(),
            "output" | "error" | "input" => {
                "write the path out, with %j for the job's id, %x for its name and %u for the user"
                    .into()
            }
            _ => format!(
                "write the value out, or pass it when you submit: `{SBATCH} --{name}=\"{}\" ...`",
                value.value
            ),
        };
        let (place, severity) = (value.place.as_ref(), if is_label { Warning } else { Error });
        let finding = found.add(Rule::DirectiveVariable, severity, place, message, fix);
        if ["output", "error"].contains(name) {
            let rewritten =
                |place: &Place| place.rewritten(&value.value, &with_patterns(&value.value)?);
            finding.corrected = place.and_then(rewritten);
        }
    }
}

/// Returns `path` with Slurm's patterns, such as `%j`, in place of its variables, if each has a pattern.
fn with_patterns(path: &str) -> Option<String> {
    let patterns = [
        (variable::JOB_ID, "%j"),
        (variable::JOBID, "%j"),
        (variable::JOB_NAME, "%x"),
        (variable::ARRAY_JOB_ID, "%A"),
        (variable::ARRAY_TASK_ID, "%a"),
        ("USER", "%u"),
    ];
    let replace = |path: String, (name, pattern)| {
        path.replace(&format!("${{{name}}}"), pattern).replace(&format!("${name}"), pattern)
    };
    Some(patterns.into_iter().fold(path.to_owned(), replace))
        .filter(|path| !path.contains(['$', '~', '`']))
}

fn ignored_directive(input: &RuleInput, comment: &Place, found: &mut Findings) {
    let text = comment.text();
    let (marker, rest) = text.split_at(text.find([' ', '\t']).unwrap_or(text.len()));
    let looks_like_marker = marker.len() <= 9
        && marker[1..].chars().all(|c| c.is_ascii_alphabetic())
        && strsim::osa_distance(&marker.to_ascii_uppercase(), MARKER) <= 2;
    if !looks_like_marker || !rest.trim_start().starts_with('-') {
        return;
    }
    let line = comment.source.line_around(comment.span.start);
    let before = &comment.source.text[line.start..comment.span.start];
    let is_late = comment.span.start >= input.view.directives.end;
    let (reason, fix) = match marker {
        _ if !before.trim().is_empty() => return,
        // A letter in front, as in `#xSBATCH`, switches a directive off.
        _ if marker != MARKER && marker.ends_with(&MARKER[1..]) && !marker.starts_with("#SS") => {
            return;
        }
        _ if marker != MARKER => {
            (format!("`{marker}` is not `{MARKER}`"), format!("write `{MARKER}`"))
        }
        _ if is_late => {
            let first =
                input.view.source.text[..input.view.directives.end].matches('\n').count() + 1;
            let reason = format!("it follows the first command, on line {first}");
            (reason, format!("move it above line {first}"))
        }
        _ if !before.is_empty() => ("it is indented".into(), "start it in the first column".into()),
        _ => return,
    };
    let message = format!("sbatch ignores this directive: {reason}");
    let finding = found.add(Rule::DirectiveIgnored, Warning, comment, message, fix);
    finding.corrected = (!is_late).then(|| format!("{MARKER}{rest}"));
}
