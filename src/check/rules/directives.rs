//! Directives that sbatch does not read, or does not read as they were meant.

use super::{Case, Findings, Rule, unless};
use crate::check::bash::Place;
use crate::diagnostic::Severity::{Error, Warning};
use crate::slurm::directives::MARKER;
use crate::slurm::variable;

const MOST_COMMENTS: usize = 10_000;

pub(super) fn check(case: &Case, found: &mut Findings) {
    let (view, source) = (case.view, &case.view.source);
    let mut end = 0;
    let header = source.text[..view.directives.end].split_inclusive('\n').filter_map(|line| {
        end += line.len();
        Some(end - line.len() + line.find('#')?..end - usize::from(line.ends_with('\n')))
    });
    // The parser knows which later lines are comments, and which the text of a here-document.
    let later = view.script.iter().flat_map(|script| script.marks.comments.iter().cloned());
    for span in
        header.chain(later.filter(|span| span.start >= view.directives.end)).take(MOST_COMMENTS)
    {
        ignored(case, &source.place(span), found);
    }
    for (span, reason) in &view.directives.refused {
        let fix = "put the value in double quotes; `#SBATCH hetjob` separates the parts of a job";
        found.add(
            Rule::InvalidOption,
            Error,
            &source.place(span.clone()),
            format!("sbatch refuses this directive: {reason}"),
            fix,
        );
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
                "write the value out, or pass it when you submit: `sbatch --{name}=\"{}\" ...`",
                value.value
            ),
        };
        let corrected = value
            .place
            .as_ref()
            .filter(|_| ["output", "error"].contains(name))
            .and_then(|place| place.rewritten(&value.value, &with_patterns(&value.value)?));
        found
            .add(
                Rule::DirectiveVariable,
                unless(is_label, Error, Warning),
                value.place.as_ref(),
                message,
                fix,
            )
            .corrected = corrected;
    }
}

/// A file name with Slurm's patterns for its variables, if they all have one.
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

fn ignored(case: &Case, comment: &Place, found: &mut Findings) {
    let text = comment.text();
    let (marker, rest) = text.split_at(text.find([' ', '\t']).unwrap_or(text.len()));
    let is_near = marker.len() <= 9
        && marker[1..].chars().all(|c| c.is_ascii_alphabetic())
        && strsim::osa_distance(&marker.to_ascii_uppercase(), MARKER) <= 2;
    if !is_near || !rest.trim_start().starts_with('-') {
        return;
    }
    let line = comment.source.line_around(comment.span.start);
    let before = &comment.source.text[line.start..comment.span.start];
    let is_late = comment.span.start >= case.view.directives.end;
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
            let first = case.view.source.text[..case.view.directives.end].matches('\n').count() + 1;
            (
                format!("it follows the first command, on line {first}"),
                format!("move it above line {first}"),
            )
        }
        _ if !before.is_empty() => ("it is indented".into(), "start it in the first column".into()),
        _ => return,
    };
    let finding = found.add(
        Rule::DirectiveIgnored,
        Warning,
        comment,
        format!("sbatch ignores this directive: {reason}"),
        fix,
    );
    finding.corrected = (!is_late).then(|| format!("{MARKER}{rest}"));
}
