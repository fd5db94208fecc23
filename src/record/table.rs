//! One table that a profiler wrote, read as a stream and by the names of its columns.

use std::collections::{BTreeMap, HashMap};
use std::io::Read;
use std::path::Path;

use csv::ByteRecord;
use regex::Regex;

use crate::diagnostic::Result;
use crate::host::{Words, files};
use crate::profiler::TableLayout;

const LONGEST_ROW: u64 = 4 << 20;
const MOST_NAMES: usize = 200_000;

/// The time or count of each kernel or function, by its name.
pub type Amounts = HashMap<String, f64>;

struct Columns<'a> {
    name: usize,
    /// The amount, or the end of an interval.
    value: usize,
    start: Option<usize>,
    /// The nanoseconds in one unit of `value`.
    scale: f64,
    percent: Option<usize>,
    width: usize,
    only: Vec<(usize, &'a Words)>,
}

impl<'a> Columns<'a> {
    /// Finds the columns in `row`, or returns `None` if it is not the heading.
    fn of(row: &ByteRecord, layout: &'a TableLayout) -> Option<Self> {
        let find = |names: &[String]| {
            row.iter().position(|cell| {
                let cell = cell.strip_prefix(b"#").unwrap_or(cell).trim_ascii();
                names.iter().any(|name| cell.eq_ignore_ascii_case(name.as_bytes()))
            })
        };
        let only = layout.only.iter();
        let only = only.map(|(name, kept)| Some((find(std::slice::from_ref(name))?, kept)));
        let values = [&layout.nanoseconds, &layout.seconds, &layout.amount, &layout.end];
        let is_in_seconds = find(&layout.nanoseconds).is_none() && !layout.seconds.is_empty();
        Some(Self {
            name: find(&layout.name)?,
            value: values.into_iter().find_map(|names| find(names))?,
            scale: if is_in_seconds { 1e9 } else { 1.0 },
            percent: if layout.percent.is_empty() { None } else { Some(find(&layout.percent)?) },
            width: row.len(),
            start: if layout.end.is_empty() { None } else { Some(find(&layout.start)?) },
            only: only.collect::<Option<_>>()?,
        })
    }

    fn keeps(&self, row: &ByteRecord) -> bool {
        let cell = |at: usize| row.get(at).map(<[u8]>::trim_ascii);
        self.only.iter().all(|(at, kept)| kept.iter().any(|it| cell(*at) == Some(it.as_bytes())))
    }

    /// Mends a row of a table drawn with bars, whose name may hold bars too. Returns `None` for a rule or
    /// a title.
    fn unboxed(&self, row: &ByteRecord) -> Option<ByteRecord> {
        let cells = Vec::from_iter(row);
        let end = self.name + cells.len().checked_sub(self.width)? + 1;
        let name = cells[self.name..end].join(&b'|');
        let is_rule = name.iter().all(|byte| b"-|".contains(byte));
        (!is_rule).then(|| [&cells[..self.name], &[&name[..]], &cells[end..]].concat().into())
    }

    fn amount(&self, row: &ByteRecord) -> Option<f64> {
        let cell = |at| str::from_utf8(row.get(at)?.trim_ascii()).ok();
        // Timestamps have more digits than a float holds.
        let timestamp = |at| cell(at)?.parse::<u64>().ok();
        let number = |at| {
            let number: f64 = cell(at)?.replace(',', "").parse().ok()?;
            (number.is_finite() && number >= 0.0).then_some(number)
        };
        let amount = match self.start {
            Some(start) => match timestamp(self.value).zip(timestamp(start)) {
                Some((end, start)) => end.saturating_sub(start) as f64,
                // The mean of several passes is no whole number.
                None => (number(self.value)? - number(start)?).max(0.0),
            },
            None => number(self.value)? * self.scale,
        };
        // A share that is left of a sum may be printed as `-0.0` or `nan`.
        Some(self.percent.map_or(amount, |at| amount * number(at).unwrap_or(0.0) / 100.0))
    }
}

/// Reads the amounts in `file` by rank, which is `rank` unless a name gives another. Returns `None` if
/// the file holds some other table. A `.tsv` file has tabs and no quotes.
pub fn read(
    file: &Path,
    rank: u32,
    layout: &TableLayout,
) -> Result<Option<BTreeMap<u32, Amounts>>> {
    let pattern = |key: &str, text: &Option<String>| {
        (text.as_deref().map(Regex::new).transpose())
            .map_err(|error| error!("`{key}` is no pattern: {error}"))
    };
    let (strip, own_rank) = (pattern("strip", &layout.strip)?, pattern("rank", &layout.rank)?);
    let Some(sums) = sums(file, layout)? else { return Ok(None) };
    let mut ranks: BTreeMap<u32, Amounts> = BTreeMap::new();
    for (name, sum) in sums {
        let named =
            own_rank.as_ref().and_then(|it| it.captures(&name)?.get(1)?.as_str().parse().ok());
        let name = strip.as_ref().map_or(name.clone(), |it| it.replace_all(&name, "").into_owned());
        *ranks.entry(named.unwrap_or(rank)).or_default().entry(name).or_default() += sum;
    }
    if ranks.is_empty() {
        ranks.insert(rank, Amounts::new());
    }
    Ok(Some(ranks))
}

fn sums(file: &Path, layout: &TableLayout) -> Result<Option<Amounts>> {
    let unreadable = |why: String| error!("{}: {why}", file.display());
    let delimiter = match file.extension() {
        _ if layout.boxed => b'|',
        Some(end) if end == "tsv" => b'\t',
        _ => b',',
    };
    let mut reader = csv::ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(delimiter)
        .quoting(delimiter == b',')
        .from_reader(files::open(file)?.take(LONGEST_ROW));
    let (mut row, mut columns, mut sums) = (ByteRecord::new(), None, Amounts::new());
    let mut is_blank = true;
    while reader.read_byte_record(&mut row).map_err(|error| unreadable(error.to_string()))? {
        let line = row.position().map_or(0, csv::Position::line);
        if reader.get_ref().limit() == 0 {
            return Err(unreadable(format!("line {line} starts a row of more than 4 MB")));
        }
        reader.get_mut().set_limit(LONGEST_ROW);
        let is_comment = row[0].starts_with(b"#");
        let has_data = !is_comment && !row.as_slice().trim_ascii().is_empty();
        is_blank &= !has_data;
        let Some(own) = &columns else {
            columns = Columns::of(&row, layout);
            continue;
        };
        if is_comment && Columns::of(&row, layout).is_some() {
            break; // The table of another event, in another unit.
        }
        if layout.boxed {
            let Some(unboxed) = own.unboxed(&row) else { continue };
            row = unboxed;
        }
        if !has_data || !own.keeps(&row) {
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
    // A tool that has measured nothing leaves out the heading too.
    Ok((columns.is_some() || is_blank).then_some(sums))
}
