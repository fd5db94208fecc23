//! Finds the values of a metric's `key` in a JSON, JSON Lines or CSV file of any size.

mod json;
mod rows;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Take};
use std::ops::Range;
use std::path::Path;

use indexmap::IndexSet;

use crate::diagnostic::text::{quoted_list, shortened};
use crate::diagnostic::{Error, Result, nearest};
use crate::host::files;

/// The longest row of a CSV file, and the longest name or value that is taken from a JSON file.
const LONGEST_PIECE: usize = 4 << 20;
/// The start of a file that tells its format and its separator.
const SAMPLE_BYTES: u64 = 256 << 10;
/// The most names that are kept for a message, and the most that it lists.
const MOST_KEYS: usize = 2_000;
const MOST_LISTED: usize = 12;
const LONGEST_KEY: usize = 200;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// What a file holds under a key, in one place.
#[derive(Debug, Clone, PartialEq)]
pub(super) enum Entry {
    Value(String),
    /// JSON's `null` or R's `NA`. Either stands for a value that is absent, or for NaN.
    Null,
}

/// The search for one key, through any number of files.
pub(super) struct KeySearch<'a> {
    key: &'a str,
    /// The other keys that were met, for the message that this one is absent.
    others: IndexSet<String>,
    has_found: bool,
}

/// The part of a file whose values count. What comes before it may still hold their header.
struct Part<'a> {
    file: &'a File,
    bytes: Range<u64>,
    /// The writer may have been stopped, or may still be at work, in the middle of a line.
    may_be_unfinished: bool,
}

impl<'a> KeySearch<'a> {
    pub fn new(key: &'a str) -> Self {
        Self { key, others: IndexSet::new(), has_found: false }
    }

    /// Calls `visit` with each entry that starts among the `bytes` of the file.
    pub fn read(
        &mut self,
        path: &Path,
        bytes: Range<u64>,
        may_be_unfinished: bool,
        visit: &mut dyn FnMut(Entry),
    ) -> Result<()> {
        let file = files::open(path)?.into_file();
        // A program that is still writing must not keep the reader going for ever.
        let bytes = bytes.start..bytes.end.min(file.metadata()?.len());
        if bytes.is_empty() {
            return Ok(());
        }
        let part = Part { file: &file, bytes, may_be_unfinished };
        let mut sample = Vec::new();
        part.reader(0..part.bytes.end.min(SAMPLE_BYTES))?.read_to_end(&mut sample)?;
        if let [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, _, 0, ..] | [_, 0, _, 0, ..] = sample[..] {
            return Err(Error::new("it is not UTF-8 text"));
        }
        let sample = sample.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&sample);
        match is_json(path, sample) {
            true => json::read(self, &part, visit),
            false => rows::read(self, &part, sample, visit),
        }
    }

    fn note_other(&mut self, name: &str) {
        let is_wanted = !self.has_found && self.others.len() < MOST_KEYS;
        if is_wanted && (1..=LONGEST_KEY).contains(&name.len()) && !self.others.contains(name) {
            self.others.insert(name.to_owned());
        }
    }

    /// Says that `source` has no value under the key, and which key may have been meant.
    pub fn absence(&self, source: &str) -> String {
        let key = self.key;
        let absence = format!("nothing in {source} has a value under `{key}`");
        if self.has_found || self.others.is_empty() {
            return absence;
        }
        let last_name = |path: &'_ str| path.rsplit(['.', '/']).next().unwrap_or(path).to_owned();
        let (outer, inner) = (format!(".{key}"), format!("{key}."));
        let near = (self.others.iter())
            .find(|other| other.ends_with(&outer) || other.starts_with(&inner))
            .or_else(|| nearest(key, &self.others))
            .or_else(|| self.others.iter().find(|other| last_name(other) == last_name(key)))
            .or_else(|| self.others.iter().find(|other| other.contains(key)));
        let listed = self.others.iter().take(MOST_LISTED).map(|other| shortened(other, 40));
        let more = if self.others.len() > MOST_LISTED { " and more" } else { "" };
        match near {
            Some(near) => format!("{absence}; did you mean `{near}`?"),
            None => format!("{absence}; it has {}{more}", quoted_list(listed)),
        }
    }
}

impl Part<'_> {
    fn reader(&self, bytes: Range<u64>) -> std::io::Result<Take<&File>> {
        let mut file = self.file;
        file.seek(SeekFrom::Start(bytes.start))?;
        Ok(file.take(bytes.end.saturating_sub(bytes.start)))
    }

    /// An error that names the line which holds the byte `offset`.
    fn error_at(&self, offset: u64, what: &str) -> Error {
        let line = self.reader(0..offset).and_then(|before| {
            let (mut blocks, mut line) = (crate::host::lines::Blocks::new(before), 1);
            while let Some(block) = blocks.next_block()? {
                line += memchr::memchr_iter(b'\n', block).count();
            }
            Ok(line)
        });
        line.map_or_else(Error::from, |line| error!("line {line} {what}"))
    }
}

/// The contents decide, since JSON Lines often go to a file such as `log.txt`.
fn is_json(path: &Path, sample: &[u8]) -> bool {
    let ending = path.extension().unwrap_or_default().to_ascii_lowercase();
    let is_named = |endings: &[&str]| endings.iter().any(|it| ending == *it);
    let opens = |line: &[u8]| matches!(line.trim_ascii(), [b'{', ..] | [b'['] | [b'[', b'{', ..]);
    is_named(&["json", "jsonl", "ndjson"])
        || (!is_named(&["csv", "tsv"]) && sample.split(|byte| *byte == b'\n').any(opens))
}
