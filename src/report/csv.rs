//! Comparisons and runs as CSV.

use indexmap::IndexSet;

use super::{compare::Comparison, joined, or_empty};
use crate::diagnostic::{Result, text::one_line};
use crate::record::Run;

const COMPARISON_HEADINGS: &str = "configuration,job,point,site,commit,runs,passed,metric,unit,value,\
     lowest,highest,repeats,against,change,verdict,scaling,size,speedup,efficiency";
const RUN_HEADINGS: &str =
    "run,job,state,reason,site,commit,created,scheduler_id,seconds,cost,cost_unit";
const USAGE_HEADINGS: &str = "queue_seconds,cpu_percent,cpu_seconds,cores,peak_memory,memory_limit,gpus,\
     gpu_busy_percent,least_gpu_busy_percent,gpu_peak_memory,energy_joules,energy_of,findings";

/// Whether `text` has the headings of one of these tables.
pub fn is_table(text: &str) -> bool {
    text.starts_with(RUN_HEADINGS) || text.lines().next() == Some(COMPARISON_HEADINGS)
}

/// A row for each metric of each configuration, and one for a configuration that has none.
pub fn comparison(comparison: &Comparison) -> Result<String> {
    let mut results: Vec<Vec<Vec<String>>> = vec![Vec::new(); comparison.configurations.len()];
    for values in &comparison.values {
        for found in &values.found {
            let numbers = || found.values.iter().filter_map(|value| value.as_f64());
            results[found.at].push(vec![
                values.name.into(),
                or_empty(values.unit),
                found.values[0].to_string(),
                or_empty(numbers().min_by(f64::total_cmp).map(|number| format!("{number:?}"))),
                or_empty(numbers().max_by(f64::total_cmp).map(|number| format!("{number:?}"))),
                found.values.len().to_string(),
                or_empty(found.against.as_ref()),
                or_empty(found.deviation.map(|number| format!("{number:?}"))),
                or_empty(found.verdict),
            ]);
        }
    }
    for timing in comparison.timings.iter().chain(&comparison.energy) {
        for own in &timing.measured {
            let scaled = own.scaling.as_ref();
            results[own.at].push(vec![
                timing.name.into(),
                or_empty(timing.unit),
                own.median.to_string(),
                own.lowest.to_string(),
                own.highest.to_string(),
                own.samples.len().to_string(),
                or_empty(own.against.as_ref()),
                or_empty(own.change),
                or_empty(own.verdict),
                or_empty(scaled.map(|scaled| scaled.title())),
                or_empty(scaled.map(|scaled| scaled.size)),
                or_empty(scaled.map(|scaled| scaled.speedup)),
                or_empty(scaled.map(|scaled| scaled.efficiency)),
            ]);
        }
    }
    let rows = comparison.configurations.iter().zip(results).flat_map(|(own, mut results)| {
        let record = own.record();
        let start = [
            own.label.clone(),
            record.job.clone(),
            record.point_label(),
            record.site.clone(),
            or_empty(record.source.commit.as_ref()),
            own.runs.len().to_string(),
            own.passed().count().to_string(),
        ];
        results.resize(results.len().max(1), Vec::new());
        results.into_iter().map(move |result| [&start[..], &result].concat())
    });
    write(COMPARISON_HEADINGS.split(',').map(String::from).collect(), rows)
}

/// A row for each run, with a column for each key of a sweep, each metric and each figure of use.
pub fn runs(runs: &[&Run]) -> Result<String> {
    let keys: IndexSet<&String> = runs.iter().flat_map(|run| run.record.point.keys()).collect();
    let metrics: IndexSet<&String> =
        runs.iter().flat_map(|run| run.record.outcome.metrics.keys()).collect();
    let headings = RUN_HEADINGS.split(',').map(String::from);
    let headings = headings
        .chain(keys.iter().map(|key| key.to_string()))
        .chain(metrics.iter().map(|name| format!("metric.{name}")))
        .chain(USAGE_HEADINGS.split(',').map(|name| format!("usage.{name}")));
    let rows = runs.iter().map(|run| {
        let (record, outcome) = (&run.record, &run.record.outcome);
        let mut row = vec![
            record.id.clone(),
            record.job.clone(),
            outcome.state.to_string(),
            or_empty(outcome.reason.as_ref()),
            record.site.clone(),
            or_empty(record.source.commit.as_ref()),
            format!("{:.0}", record.created),
            or_empty(outcome.scheduler_id.as_ref()),
            or_empty(outcome.seconds),
            or_empty(outcome.cost.as_ref().map(|cost| cost.amount)),
            or_empty(outcome.cost.as_ref().map(|cost| &cost.unit)),
        ];
        row.extend(keys.iter().map(|key| or_empty(record.point.get(*key))));
        row.extend(metrics.iter().map(|name| or_empty(outcome.metrics.get(*name))));
        row.extend(usage_cells(run));
        row
    });
    write(headings.collect(), rows)
}

/// The cells under `USAGE_HEADINGS`. One that is not known is empty.
fn usage_cells(run: &Run) -> [String; 13] {
    let (usage, findings) = run.usage();
    // A figure for some of the GPUs would pass for that of all.
    let busy = usage.gpu_percent().filter(|(_, known)| *known == usage.gpus.len());
    let least = usage.gpus.iter().filter_map(|gpu| gpu.busy_percent).min_by(f64::total_cmp);
    [
        or_empty(usage.queue_seconds),
        or_empty(usage.cpu_percent),
        or_empty(usage.cpu_seconds),
        or_empty(usage.cores),
        or_empty(usage.peak_memory),
        or_empty(usage.memory_limit),
        or_empty(Some(usage.gpus.len()).filter(|gpus| *gpus > 0)),
        or_empty(busy.map(|(mean, _)| (mean * 10.0).round() / 10.0)),
        or_empty(busy.and(least)),
        or_empty(usage.gpus.iter().filter_map(|gpu| gpu.peak_memory).max()),
        or_empty(usage.energy_joules),
        or_empty(usage.energy_of),
        joined(findings.iter().map(|finding| &finding.rule), " "),
    ]
}

fn write(headings: Vec<String>, rows: impl Iterator<Item = Vec<String>>) -> Result<String> {
    let (width, mut bytes) = (headings.len(), Vec::new());
    let mut writer = csv::Writer::from_writer(&mut bytes);
    for mut row in [headings].into_iter().chain(rows) {
        row.resize(width, String::new());
        writer.write_record(row.iter().map(|text| cell(text))).map_err(std::io::Error::from)?;
    }
    writer.flush()?;
    drop(writer);
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// An apostrophe keeps a spreadsheet from running text as a formula. Negative numbers need none.
fn cell(text: &str) -> String {
    let text = one_line(text);
    let is_number = text.parse::<f64>().is_ok_and(f64::is_finite);
    match text.trim_start().starts_with(['=', '+', '-', '@']) && !is_number {
        true => format!("'{text}"),
        false => text.into_owned(),
    }
}
