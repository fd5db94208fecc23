//! The doctor's report, for a terminal and a support ticket.

use super::Table;
use crate::diagnostic::{console, text::printable};
use crate::doctor::{DoctorReport, ProbeResult, ProbeState};

pub fn doctor_text(report: &DoctorReport) -> String {
    let facts = report.facts.iter().filter(|(_, value)| !value.is_empty());
    let facts: String = facts.map(|(key, value)| labelled(key, value)).collect();
    let mut table = Table::new(["PROBE", "RESULT", "DETAIL"]);
    for ProbeResult { name, state, detail, .. } in &report.probes {
        let style = match state {
            ProbeState::Passed => console::GOOD,
            ProbeState::Failed => console::BAD,
            ProbeState::NotTried => console::DOUBTFUL,
        };
        table.row([name.as_str(), state.as_str(), detail]).highlight(1, style);
    }
    let failures = report.probes.iter().filter(|line| line.state == ProbeState::Failed);
    let corrections = Some(&report.corrections).filter(|lines| !lines.is_empty());
    let corrections =
        corrections.map(|lines| format!("\n{}", printable(lines))).unwrap_or_default();
    format!("{facts}\n{table}{}{corrections}", failures.map(failure).collect::<String>())
}

fn failure(line: &ProbeResult) -> String {
    let log = line.log.as_ref().map(|log| log.display().to_string());
    let parts =
        [("output", &line.output), ("cause", &line.cause), ("fix", &line.fix), ("log", &log)];
    let parts = parts.into_iter().filter_map(|(key, value)| Some(labelled(key, value.as_ref()?)));
    format!("\n{}{}", labelled(line.name.as_str(), &line.detail), parts.collect::<String>())
}

fn labelled(label: &str, text: &str) -> String {
    format!("{label:<10} {}\n", printable(text.trim_end()).replace('\n', &format!("\n{:11}", "")))
}
