//! Runs, for a terminal.

use super::Table;
use crate::diagnostic::text::{one_line, shortened};
use crate::recipe::Scalar;
use crate::record::{Run, RunState};
use crate::shape::TimeLimit;

pub fn run_table(runs: &[&Run]) -> Table {
    let has_points = runs.iter().any(|run| !run.record.point.is_empty());
    let point = |text: String| has_points.then_some(text);
    let headings =
        [Some("RUN".into()), Some("STATE".into()), point("POINT".into())].into_iter().flatten();
    let mut table =
        Table::new(headings.chain(["SITE", "JOB ID", "MADE", "TIME", "RESULT"].map(String::from)));
    let zone = jiff::tz::TimeZone::system();
    for run in runs {
        let (record, outcome) = (&run.record, &run.record.outcome);
        let first =
            [Some(record.id.clone()), Some(outcome.state.to_string()), point(record.point_label())];
        table.row(
            first.into_iter().flatten().chain([
                record.site.clone(),
                outcome.scheduler_id.clone().unwrap_or("-".into()),
                record.created.to_zoned_datetime(zone.clone()).strftime("%m-%d %H:%M").to_string(),
                outcome
                    .seconds
                    .map_or("-".into(), |seconds| TimeLimit::from_seconds(seconds).to_string()),
                outcome.reason.clone().unwrap_or_else(|| {
                    let checked =
                        (outcome.state == RunState::Passed).then(|| record.checked_label());
                    let values = Vec::from_iter(record.metric_labels()).join(", ");
                    let values =
                        Some(shortened(&values, Scalar::BRIEF)).filter(|it| !it.is_empty());
                    Vec::from_iter(values.into_iter().chain(checked)).join("; ")
                }),
            ]),
        );
        table.highlight(1, record.style());
    }
    table
}

pub fn run_details(run: &Run) -> String {
    let (record, outcome) = (&run.record, &run.record.outcome);
    let style = record.style();
    let mut text = format!("{} {style}{}{style:#}\n", record.id, outcome.state);
    let commit = record.source.commit.as_ref().map(|commit| match record.source.changed.len() {
        0 => commit.clone(),
        _ => format!("{commit}, with changes to {}", record.source.changed.join(", ")),
    });
    let facts = [
        ("reason", outcome.reason.clone()),
        ("point", Some(record.point_label())),
        ("metrics", Some(record.metric_labels().collect::<Vec<_>>().join(", "))),
        ("checked", (outcome.state == RunState::Passed).then(|| record.checked_label())),
        ("command", Some(crate::host::shell::join(&record.command))),
        (
            "restart",
            (outcome.went_on == Some(true)).then(|| crate::host::shell::join(&record.restart)),
        ),
        (
            "site",
            Some(
                [Some(&record.site), record.request.partition.as_ref()]
                    .into_iter()
                    .flatten()
                    .cloned()
                    .collect::<Vec<_>>()
                    .join(", "),
            ),
        ),
        ("job id", outcome.scheduler_id.clone()),
        ("attempt", (outcome.attempt > 1).then(|| outcome.attempt.to_string())),
        ("time", record.time_label()),
        ("memory", outcome.peak_memory.map(|peak| format!("{peak} in the largest rank"))),
        ("cost", outcome.cost.as_ref().map(|cost| format!("about {cost}"))),
        ("modules", Some(record.modules.join(" "))),
        ("commit", commit),
        ("folder", Some(run.dir.to_string_lossy().into_owned())),
    ];
    for (name, value) in facts {
        text.extend(
            value
                .filter(|value| !value.is_empty())
                .map(|value| format!("  {name:<10}{}\n", one_line(&value))),
        );
    }
    text.extend(run.profile().map(|profile| format!("\nProfiled {}\n", profile.text())));
    if let Some(placement) = &outcome.placement {
        text += &format!("\nAt launch:\n{}", super::survey_text(placement, false));
    }
    text
}
