//! Reads one column of a CSV file, as a stream.

use std::borrow::Cow;
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use csv::ByteRecord;

use super::{BYTE_ORDER_MARK, Entry, KeySearch, LONGEST_PIECE, Part};
use crate::diagnostic::{OkOrLog, Result};

/// Of two that fit as well, the later is taken.
const SEPARATORS: [u8; 4] = *b"|\t;,";
/// The rows that tell the separator.
const SAMPLE_ROWS: usize = 100;

struct ColumnReader<'a, 'k> {
    search: &'a mut KeySearch<'k>,
    part: &'a Part<'a>,
    separator: u8,
    /// The last header. It is empty until one names the key.
    header: Vec<String>,
    column: Option<usize>,
    has_seen_numbers: bool,
}

/// Tells a value that is missing, as pandas writes NaN, from a column that only some rows have.
#[derive(Default)]
struct Gaps {
    /// Which cells were filled in the last row that had a value.
    filled: Option<Vec<bool>>,
    has_gap: bool,
    is_sparse: bool,
}

impl Gaps {
    /// Whether `cells` lack the value that every earlier row of their kind has had.
    fn is_missing(&mut self, cells: &[Cow<str>], column: usize) -> bool {
        let filled = Vec::from_iter(cells.iter().map(|cell| !cell.is_empty()));
        if filled.get(column) == Some(&true) {
            (self.is_sparse, self.filled) = (self.is_sparse || self.has_gap, Some(filled));
            return false;
        }
        if !filled.contains(&true) {
            return false;
        }
        let has_no_other =
            |usual: &Vec<bool>| filled.iter().zip(usual).all(|(own, usual)| *usual || !own);
        self.is_sparse |= !self.filled.as_ref().is_some_and(has_no_other);
        self.has_gap = true;
        !self.is_sparse
    }
}

pub(super) fn read(
    search: &mut KeySearch,
    part: &Part,
    sample: &[u8],
    visit: &mut dyn FnMut(Entry),
) -> Result<()> {
    let (separator, header) = (separator_of(sample, search.key), Vec::new());
    let mut reader =
        ColumnReader { search, part, separator, header, column: None, has_seen_numbers: false };
    // The older rows are read apart, and only for their header, since the last of them may be torn.
    reader.rows(0..part.bytes.start, None).ok_or_log();
    reader.rows(part.bytes.clone(), Some(visit))
}

fn csv_reader<R: Read>(separator: u8, text: R) -> csv::Reader<R> {
    csv::ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(separator)
        .from_reader(text)
}

/// Picks the separator that makes `key` a cell of the widest row. Spaces are the last resort.
fn separator_of(sample: &[u8], key: &str) -> u8 {
    let fit = |separator: u8| {
        let rows = csv_reader(separator, sample).into_byte_records().flatten().take(SAMPLE_ROWS);
        let of_row =
            |row: ByteRecord| (cells(&row, separator).iter().any(|it| it == key), row.len());
        rows.map(of_row).max().unwrap_or_default()
    };
    match SEPARATORS.map(|separator| (fit(separator), separator)).iter().max_by_key(|it| it.0) {
        Some(((false, ..=1), _)) | None => b' ',
        Some((_, separator)) => *separator,
    }
}

/// The cells without the space around them, and without the `#` that may open a header.
fn cells(row: &ByteRecord, separator: u8) -> Vec<Cow<'_, str>> {
    let cells = row.iter().enumerate().map(|(at, mut cell)| {
        if at == 0 {
            cell = cell.strip_prefix(BYTE_ORDER_MARK).unwrap_or(cell);
            cell = cell.strip_prefix(b"#").unwrap_or(cell);
        }
        match cell.trim_ascii() {
            [b'"', inner @ .., b'"'] => inner,
            bare => bare,
        }
    });
    cells
        .filter(|cell| separator != b' ' || !cell.is_empty())
        .map(String::from_utf8_lossy)
        .collect()
}

impl ColumnReader<'_, '_> {
    fn rows(&mut self, bytes: Range<u64>, mut visit: Option<&mut dyn FnMut(Entry)>) -> Result<()> {
        let (part, longest) = (self.part, LONGEST_PIECE as u64);
        let mut reader = csv_reader(self.separator, part.reader(bytes.clone())?.take(longest));
        let (mut row, mut follows_header, mut unit) = (ByteRecord::new(), false, None);
        let mut gaps = Gaps::default();
        while reader.read_byte_record(&mut row).map_err(std::io::Error::from)? {
            // A row's position may be that of the line break before it.
            let start = bytes.start + row.position().map_or(0, csv::Position::byte) + 1;
            let refuse = |what: &str| Err(part.error_at(start, what));
            if reader.get_ref().limit() == 0 {
                return refuse(&format!("starts a row above the limit of {} MiB", longest >> 20));
            }
            reader.get_mut().set_limit(longest);
            let is_last = bytes.start + reader.position().byte() == bytes.end;
            let tail = if is_last { self.tail(bytes.end)? } else { b"\n".into() };
            let is_open = !matches!(tail.last(), Some(b'\n' | b'\r'));
            if is_open && (visit.is_none() || part.may_be_unfinished) && !self.header.is_empty() {
                break;
            }
            let cells = cells(&row, self.separator);
            if self.takes_header(&cells) {
                if self.header.iter().filter(|name| *name == self.search.key).count() > 1 {
                    self.column = None;
                    return refuse(&format!("names two columns `{}`", self.search.key));
                }
                follows_header = true;
                continue;
            }
            let is_first = std::mem::take(&mut follows_header);
            let (Some(visit), Some(column)) = (&mut visit, self.column) else { continue };
            let has_break = row.iter().next_back().is_some_and(|cell| cell.contains(&b'\n'));
            if is_last && has_break && !tail.trim_ascii_end().ends_with(b"\"") {
                return refuse("opens a quote that is never closed");
            }
            let width = self.header.len();
            let is_torn = is_open && cells.len() < width;
            let is_remark = row[0].starts_with(b"#") || (cells.len() == 1 && width > 1);
            if is_torn || is_remark {
                continue;
            }
            if cells.iter().skip(width).any(|cell| !cell.is_empty()) {
                return refuse(&format!("has {} cells, and its header has {width}", cells.len()));
            }
            let is_missing = gaps.is_missing(&cells, column);
            match cells.get(column).map(|cell| self.with_point(cell)).as_deref() {
                Some("") if is_missing => visit(Entry::Null),
                None | Some("") => {}
                Some("NA") => visit(Entry::Null),
                // Words under the header are units if numbers follow them.
                Some(value)
                    if is_first
                        && width > 1
                        && unit.is_none()
                        && !cells.iter().any(|it| self.is_number(it)) =>
                {
                    unit = Some(Entry::Value(value.to_owned()))
                }
                Some(value) => {
                    unit.take()
                        .filter(|_| !self.is_number(value))
                        .into_iter()
                        .for_each(&mut *visit);
                    visit(Entry::Value(value.to_owned()))
                }
            }
        }
        visit.zip(unit).into_iter().for_each(|(visit, text)| visit(text));
        Ok(())
    }

    /// The few bytes before `end`.
    fn tail(&self, end: u64) -> Result<Vec<u8>> {
        let mut tail = vec![0; end.min(4) as usize];
        self.part.file.read_exact_at(&mut tail, end.saturating_sub(4))?;
        Ok(tail)
    }

    /// Where semicolons separate the cells, a comma in a number is its decimal mark.
    fn with_point<'c>(&self, cell: &'c str) -> Cow<'c, str> {
        let pointed =
            (self.separator == b';' && cell.contains(',')).then(|| cell.replace(',', "."));
        pointed.filter(|it| it.parse::<f64>().is_ok()).map_or(cell.into(), Cow::Owned)
    }

    fn is_number(&self, cell: &str) -> bool {
        self.with_point(cell).parse::<f64>().is_ok()
    }

    /// Whether `cells` are a header, which then holds for the rows below it. A restart may write
    /// another, with the columns in another order or without the key.
    fn takes_header(&mut self, cells: &[Cow<str>]) -> bool {
        let column = cells.iter().position(|cell| cell == self.search.key);
        let filled = || cells.iter().filter(|cell| !cell.is_empty());
        let is_number = |cell: &&Cow<str>| self.is_number(cell);
        let is_known = |cell: &Cow<str>| self.header.iter().any(|name| name == cell);
        let is_header = match self.header.is_empty() {
            true => column.is_some() && 2 * filled().filter(is_number).count() < filled().count(),
            false if filled().any(|cell| is_number(&cell)) => cells == self.header,
            false => column.is_some() || (cells.len() > 1 && filled().any(is_known)),
        };
        if is_header {
            self.header = cells.iter().map(|cell| cell.to_string()).collect();
            (self.column, self.search.has_found) = (column, true);
        } else if !self.has_seen_numbers {
            self.has_seen_numbers = filled().any(|cell| is_number(&cell));
            let names = filled().filter(|_| !self.has_seen_numbers);
            names.for_each(|name| self.search.note_other(name));
        }
        is_header
    }
}
