//! This folder's part of a target of `dev/fuzz`.

use std::path::Path;

use super::output::Interruptions;
use super::{Events, metrics, table};
use crate::host::Document;
use crate::profiler::TableLayout;
use crate::recipe::Metric;

const READERS: &str = r#"
table = [
    { name = "Name", nanoseconds = "TotalDurationNs", strip = '\.kd$' },
    { name = "KernelName", start = "BeginNs", end = "EndNs", only = { Kind = "kernel" } },
    { name = "LABEL", seconds = "SUM", percent = "SELF", boxed = true, rank = '^(\d+)>' },
]
metric.last = { pattern = 'energy = (\S+)', expect = 41.7, rtol = 1e-6 }
metric.all = { pattern = 'step (\S*)', take = "all", expect = [1, "two"] }
metric.nested = { key = "log.-1.a.b", file = "f" }
metric.column = { key = "Name", file = "f", take = "max" }
"#;

thread_local! {
    static LAYOUTS_AND_METRICS: (Vec<TableLayout>, indexmap::IndexMap<String, Metric>) = {
        let readers = Document::parse("", READERS).unwrap();
        (readers.value("table").unwrap().unwrap(), readers.value("metric").unwrap().unwrap())
    };
}

/// Reads `input`, which `file` holds too, as events, as output and as a profiler's table.
pub fn leftovers(file: &Path, input: &[u8]) -> bool {
    let events = Events::parse(input);
    for attempt in events.attempts.iter().take(2) {
        Interruptions::default().read(input, 0, attempt);
    }
    let mut amounts = Vec::new();
    let mut has_metric = false;
    LAYOUTS_AND_METRICS.with(|(layouts, metrics)| {
        for layout in layouts {
            let ranks = table::read(file, 0, layout).ok().flatten().unwrap_or_default();
            amounts.extend(ranks.into_values().flat_map(table::Amounts::into_values));
        }
        for (name, metric) in metrics {
            let mut reader = metrics::MetricReader::new(name, metric).unwrap();
            reader.read(input);
            reader.read_key(file, input.len() as u64 / 3..u64::MAX, false);
            let (value, failure) = reader.finish("");
            assert!(value.is_some() || failure.is_some(), "a run without its metric would pass");
            has_metric |= value.is_some();
        }
    });
    assert!(!amounts.iter().any(|amount| *amount < 0.0));
    events.started() > 0 || has_metric || !amounts.is_empty()
}
