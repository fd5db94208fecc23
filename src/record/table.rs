//! One table that a profiler wrote, read as a stream and by the names of its columns.

use std::collections::HashMap;
use std::io::Read;
use std::path::Path;

use csv::ByteRecord;

use crate::diagnostic::{Error, Result};
use crate::host::Words;
use crate::job::TableLayout;

const LONGEST_ROW: u64 = 4 << 20;
const MOST_NAMES: usize = 200_000;

/// By kernel or function.
pub type Amounts = HashMap<String, f64>;

struct Columns<'a> {
    name: usize,
    /// The amount, or the end of an interval.
    value: usize,
    start: Option<usize>,
    only: Vec<(usize, &'a Words)>,
}

impl<'a> Columns<'a> {
    /// `None` if `row` is not the heading.
    fn of(row: &ByteRecord, layout: &'a TableLayout) -> Option<Self> {
        let find = |names: &[String]| {
            row.iter().position(|cell| {
                let cell = cell.strip_prefix(b"#").unwrap_or(cell).trim_ascii();
                names.iter().any(|name| cell.eq_ignore_ascii_case(name.as_bytes()))
            })
        };
        let only = layout.only.iter();
        let only = only.map(|(name, kept)| Some((find(std::slice::from_ref(name))?, kept)));
        Some(Self {
            name: find(&layout.name)?,
            value: find(&layout.nanoseconds).or(find(&layout.amount)).or(find(&layout.end))?,
            start: if layout.end.is_empty() { None } else { Some(find(&layout.start)?) },
            only: only.collect::<Option<_>>()?,
        })
    }

    fn keeps(&self, row: &ByteRecord) -> bool {
        (self.only.iter())
            .all(|(at, kept)| kept.iter().any(|value| row.get(*at) == Some(value.as_bytes())))
    }

    fn amount(&self, row: &ByteRecord) -> Option<f64> {
        let cell = |at| str::from_utf8(row.get(at)?.trim_ascii()).ok();
        // Timestamps have more digits than a float holds.
        let timestamp = |at| cell(at)?.parse::<u64>().ok();
        match self.start {
            Some(start) => Some(timestamp(self.value)?.saturating_sub(timestamp(start)?) as f64),
            None => (cell(self.value)?.replace(',', "").parse().ok())
                .filter(|amount: &f64| amount.is_finite() && *amount >= 0.0),
        }
    }
}

/// Adds the rows of `file`, which has tabs and no quotes if its name ends in `.tsv`.
pub fn add(file: &Path, layout: &TableLayout, amounts: &mut Amounts) -> Result<()> {
    let unreadable = |why: String| Error::new(format!("{}: {why}", file.display()));
    let strip = layout.strip.as_deref().map(regex::Regex::new).transpose();
    let strip = strip.map_err(|error| unreadable(format!("`strip` is no pattern: {error}")))?;
    let has_tabs = file.extension().is_some_and(|end| end == "tsv");
    let mut reader = csv::ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(if has_tabs { b'\t' } else { b',' })
        .quoting(!has_tabs)
        .from_reader(fs_err::File::open(file)?.take(LONGEST_ROW));
    let (mut row, mut columns, mut sums) = (ByteRecord::new(), None, Amounts::new());
    while reader.read_byte_record(&mut row).map_err(|error| unreadable(error.to_string()))? {
        let line = row.position().map_or(0, csv::Position::line);
        if reader.get_ref().limit() == 0 {
            return Err(unreadable(format!("line {line} starts a row of more than 4 MB")));
        }
        reader.get_mut().set_limit(LONGEST_ROW);
        let Some(own) = &columns else {
            columns = Columns::of(&row, layout);
            continue;
        };
        if row[0].starts_with(b"#") && Columns::of(&row, layout).is_some() {
            break; // The table of another event, in another unit.
        }
        if row[0].starts_with(b"#") || row.as_slice().trim_ascii().is_empty() || !own.keeps(&row) {
            continue;
        }
        let (name, amount) = (row.get(own.name).zip(own.amount(&row)))
            .ok_or_else(|| unreadable(format!("line {line} lacks a name or a number")))?;
        let name = String::from_utf8_lossy(name.trim_ascii());
        if let Some(sum) = sums.get_mut(&*name) {
            *sum += amount;
        } else if sums.len() < MOST_NAMES {
            sums.insert(name.into_owned(), amount);
        } else {
            return Err(unreadable(format!("it has more than {MOST_NAMES} names")));
        }
    }
    if columns.is_none() {
        return Err(unreadable("it has no heading with the expected columns".into()));
    }
    for (name, sum) in sums {
        let name = strip.as_ref().map_or(name.clone(), |it| it.replace_all(&name, "").into_owned());
        *amounts.entry(name).or_default() += sum;
    }
    Ok(())
}
