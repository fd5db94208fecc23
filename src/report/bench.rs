//! Benchmarks side by side, a column for each run.

use super::Table;
use crate::bench::{self, ROWS, Row};
use crate::recipe::Scalar;
use crate::record::{Run, RunState};

pub fn bench_table(runs: &[Run]) -> Table {
    let line = |title: &str, cell: &dyn Fn(&Run) -> String| -> Vec<String> {
        [title.to_owned()].into_iter().chain(runs.iter().map(cell)).collect()
    };
    let mut table = Table::new(line("", &|run| match run.record.point.values().next() {
        Some(model) => format!("{model} ({})", run.id()),
        None => run.id().to_owned(),
    }));
    if runs.iter().any(|run| run.state() != RunState::Passed) {
        table.row(line("State", &|run| run.state().to_string()));
        (1..).zip(runs).for_each(|(column, run)| table.highlight(column, run.state().style()));
    }
    for row in ROWS {
        let unit = row.unit.map(|unit| format!(" ({unit})")).unwrap_or_default();
        table.row(line(&format!("{}{unit}", row.title), &|run| cell(row, run)));
    }
    table
}

fn cell(row: &Row, run: &Run) -> String {
    let metrics = &run.record.outcome.metrics;
    let number = |key: &str| metrics.get(key).and_then(Scalar::as_f64);
    match (number(row.key), row.spread_key().as_deref().and_then(number)) {
        (Some(rate), Some(spread)) => bench::with_spread(rate, "", spread),
        (Some(ratio), None) if row.key == bench::RATIO => {
            format!("1/{}", bench::significant(1.0 / ratio, 2))
        }
        _ => metrics.get(row.key).map_or("-".to_owned(), Scalar::to_string),
    }
}
