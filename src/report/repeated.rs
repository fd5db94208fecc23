//! The values of repeated runs beside those of their originals.

use serde::Serialize;

use super::Table;
use crate::diagnostic::console::{BAD, GOOD};
use crate::diagnostic::text::count;
use crate::recipe::Scalar;
use crate::record::{Likeness, RepeatedValue, Run};

/// Above this many rows, those whose values have come back are left out.
const MOST_ROWS: usize = 40;

/// A new run that has ended, beside the one that it repeats.
#[derive(Serialize)]
pub struct Repeated<'a> {
    run: &'a str,
    original: &'a str,
    /// Whether every value has come back. It is `None` if there was none to compare.
    pub agrees: Option<bool>,
    values: Vec<RepeatedValue<'a>>,
}

impl<'a> Repeated<'a> {
    pub fn of(run: &'a Run, original: &'a Run) -> Self {
        let values = run.record.beside(&original.record);
        let mut compared = values
            .iter()
            .filter(|it| !matches!(it.likeness, Likeness::New | Likeness::Varies))
            .peekable();
        let agrees =
            compared.peek().is_some().then(|| compared.all(|it| !it.likeness.is_failure()));
        Self { run: run.id(), original: original.id(), agrees, values }
    }
}

fn in_words(likeness: Likeness) -> &'static str {
    match likeness {
        Likeness::WithinTolerance => "within tolerance",
        Likeness::Varies => "not expected to be the same",
        other => other.as_str(),
    }
}

/// Such as "2 values identical, 1 value different".
pub fn summary(all: &[Repeated]) -> String {
    let counted = Likeness::ALL.iter().filter_map(|kind| {
        let number = all.iter().flat_map(|it| &it.values).filter(|it| it.likeness == *kind).count();
        (number > 0).then(|| format!("{} {}", count(number, "value"), in_words(*kind)))
    });
    match Vec::from_iter(counted).join(", ") {
        none if none.is_empty() => "nothing, since the job has no metric".into(),
        some => some,
    }
}

pub fn table(all: &[Repeated]) -> String {
    let mut rows =
        Vec::from_iter(all.iter().flat_map(|run| run.values.iter().map(move |it| (run, it))));
    if rows.len() > MOST_ROWS {
        rows.retain(|(_, value)| value.likeness.is_failure());
    }
    let mut table = Table::new(["Run", "Repeats", "Metric", "Then", "Now", ""]);
    for (run, RepeatedValue { name, original, value, likeness }) in &rows {
        let [then, now] = [original, value].map(|it| it.map_or("none".into(), Scalar::brief));
        table.row([run.run, run.original, name, &then, &now, in_words(*likeness)]);
        table.highlight(5, if likeness.is_failure() { BAD } else { GOOD });
    }
    if rows.is_empty() { String::new() } else { table.to_string() }
}
