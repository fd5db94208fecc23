//! JUnit XML: a suite for each job at each site, and a case for each run.

use super::{markup::escape, standing::standings};
use crate::diagnostic::OkOrLog;
use crate::explain;
use crate::record::{Run, RunState};

/// Reading a log takes time, and the failures of a sweep tend to be alike.
const MOST_EXPLAINED: usize = 100;

const SIGNATURE: &str = "<!-- Written by sortie. -->\n";

pub fn document(runs: &[&Run]) -> String {
    let project = runs.first().map_or("", |run| &run.record.project);
    let mut xml = format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites name=\"{}\" {}>\n",
        escape(project),
        totals(runs)
    );
    let mut explained = 0;
    for standing in standings(runs) {
        let record = standing.latest().record();
        let runs: Vec<&Run> = standing.sweeps.iter().flat_map(|sweep| sweep.0.clone()).collect();
        xml += &format!(
            "  <testsuite name=\"{} on {}\" {} timestamp=\"{}\">\n",
            escape(&record.job),
            escape(&record.site),
            totals(&runs),
            record.created.strftime("%Y-%m-%dT%H:%M:%S")
        );
        for run in runs {
            explained += usize::from(run.state() == RunState::Failed);
            xml += &case(run, explained <= MOST_EXPLAINED);
        }
        xml += "  </testsuite>\n";
    }
    xml + "</testsuites>\n" + SIGNATURE
}

/// Whether sortie wrote `text`. Other programs write the same elements, so only the signature tells.
pub fn is_document(text: &str) -> bool {
    text.ends_with(SIGNATURE)
}

/// The element that marks a run which has not passed.
fn mark(state: RunState) -> Option<&'static str> {
    match state {
        RunState::Passed => None,
        RunState::Failed => Some("failure"),
        RunState::Lost | RunState::Cancelled => Some("error"),
        RunState::Pending | RunState::Running => Some("skipped"),
    }
}

fn totals(runs: &[&Run]) -> String {
    let [failures, errors, skipped] = ["failure", "error", "skipped"]
        .map(|element| runs.iter().filter(|run| mark(run.state()) == Some(element)).count());
    let seconds = runs.iter().filter_map(|run| run.record.outcome.seconds);
    format!(
        r#"tests="{}" failures="{failures}" errors="{errors}" skipped="{skipped}" time="{}""#,
        runs.len(),
        seconds.fold(0, u64::saturating_add)
    )
}

fn case(run: &Run, may_explain: bool) -> String {
    let (record, state) = (&run.record, run.state());
    let mut xml = format!(
        "    <testcase classname=\"{}\" name=\"{}\" time=\"{}\">\n",
        escape(&format!("{}.{}", record.project, record.job)),
        escape(format!("{} {}", record.id, record.point_label()).trim_end()),
        record.outcome.seconds.unwrap_or(0)
    );
    if let Some(element) = mark(state) {
        let reason = record.outcome.reason.as_ref().map(|reason| format!(": {reason}"));
        let message = escape(&format!("{state}{}", reason.unwrap_or_default()));
        let explanation = (may_explain && state == RunState::Failed)
            .then(|| explain::run(run, None).ok_or_log()?.render())
            .flatten()
            .map(|text| anstream::adapter::strip_str(&text).to_string())
            .map(|text| format!("\n{}", escape(&crate::host::secrets::mask(&text))));
        let details = explanation.unwrap_or_default();
        xml += &format!("      <{element} message=\"{message}\">{message}{details}</{element}>\n");
    }
    let metrics = Vec::from_iter(record.metric_labels()).join("\n");
    if !metrics.is_empty() {
        xml += &format!("      <system-out>{}</system-out>\n", escape(&metrics));
    }
    xml + "    </testcase>\n"
}
