//! Follows a dotted path through JSON and JSON Lines, as a stream.
//!
//! A JSON library would refuse Python's `NaN` and `Infinity`, and would not tell where each value stands,
//! which decides whose it is.

use std::fs::File;
use std::io::{BufRead, BufReader, Take};

use super::{BYTE_ORDER_MARK, Entry, KeySearch, LONGEST_PIECE, Part};
use crate::diagnostic::Result;

const DEEPEST: usize = 128;
/// A record's entries wait for its end, so that a torn line gives none. More than these do not wait.
const MOST_WAITING: usize = 100_000;
const INVALID: &str = "is not valid JSON";

/// Why a record could not be read to its end.
enum Fault {
    Syntax,
    Limit(String),
    Io(std::io::Error),
}

impl From<std::io::Error> for Fault {
    fn from(error: std::io::Error) -> Self {
        Self::Io(error)
    }
}

struct Parser<'a, 'k> {
    search: &'a mut KeySearch<'k>,
    visit: &'a mut dyn FnMut(Entry),
    input: BufReader<Take<&'a File>>,
    offset: u64,
    /// A value that starts before this is an older attempt's.
    first_own: u64,
    /// The names that lead to the present value, each with a dot before it.
    path: String,
    /// The text or word that was read last.
    token: Vec<u8>,
    record: Record,
}

/// What is known of the outermost value that is being read.
#[derive(Default)]
struct Record {
    /// Each entry with the number of names that lead to it.
    waiting: Vec<(usize, Entry)>,
    waiting_bytes: usize,
    /// Some of its entries have been handed out already.
    is_committed: bool,
    /// How many of the open lists are asked for their last item.
    lists_held: usize,
    has_names: bool,
    spans_lines: bool,
}

pub(super) fn read(
    search: &mut KeySearch,
    part: &Part,
    visit: &mut dyn FnMut(Entry),
) -> Result<()> {
    let (first_own, end) = (part.bytes.start, part.bytes.end);
    let mut parser = Parser {
        search,
        visit,
        input: BufReader::new(part.reader(0..end)?),
        offset: 0,
        first_own,
        path: String::new(),
        token: Vec::new(),
        record: Record::default(),
    };
    let mut has_record = false;
    while let Some(first) = parser.next_record()? {
        let start = parser.offset;
        let outcome = parser.value(&[parser.search.key], 0, 0);
        let Record { has_names, spans_lines, is_committed, .. } = parser.record;
        match outcome {
            Ok(()) => {
                has_record |= parser.offset > first_own;
                parser.hand_out();
            }
            Err(Fault::Io(error)) => return Err(error.into()),
            // An attempt that was killed leaves half a line, and the next one writes on from there.
            Err(_) if start < first_own => {
                parser.input = BufReader::new(part.reader(first_own..end)?);
                parser.offset = first_own;
            }
            Err(Fault::Limit(what)) => return Err(part.error_at(parser.offset, &what)),
            // This is a line of a log, such as `[INFO] ready`.
            Err(_) if first == b'[' && !has_names && !spans_lines && !is_committed => {
                parser.skip_line()?
            }
            Err(_) => {
                let place = parser.offset;
                return match parser.skip_space()? {
                    None if has_record && !spans_lines && !is_committed => Ok(()),
                    None => Err(part.error_at(start, "starts JSON that is cut off")),
                    Some(_) => Err(part.error_at(place, INVALID)),
                };
            }
        }
    }
    Ok(())
}

/// What is left of the key `rest` after the name or index `step`, if it starts with that.
fn after<'k>(rest: &'k str, step: &str) -> Option<&'k str> {
    let bracketed = || rest.strip_prefix('[')?.strip_prefix(step)?.strip_prefix(']');
    let left = rest.strip_prefix(step).or_else(bracketed).filter(|_| !rest.is_empty())?;
    let is_whole = left.is_empty() || left.starts_with('[');
    if is_whole { Some(left) } else { left.strip_prefix('.').filter(|it| !it.is_empty()) }
}

impl<'k> Parser<'_, 'k> {
    fn peek(&mut self) -> std::io::Result<Option<u8>> {
        Ok(self.input.fill_buf()?.first().copied())
    }

    fn advance(&mut self, bytes: usize) {
        self.input.consume(bytes);
        self.offset += bytes as u64;
    }

    /// Passes the bytes that `belong`, adds them to the token, and returns the byte after them.
    fn pass(&mut self, belongs: impl Fn(u8) -> bool) -> std::io::Result<Option<u8>> {
        loop {
            let bytes = self.input.fill_buf()?;
            let length = bytes.iter().position(|byte| !belongs(*byte)).unwrap_or(bytes.len());
            let next = bytes.get(length).copied();
            if self.token.len() <= LONGEST_PIECE {
                self.token.extend_from_slice(&bytes[..length]);
            }
            self.advance(length);
            if next.is_some() || length == 0 {
                return Ok(next);
            }
        }
    }

    fn skip_space(&mut self) -> std::io::Result<Option<u8>> {
        self.token.clear();
        let next = self.pass(|byte| byte.is_ascii_whitespace())?;
        self.record.spans_lines |= next.is_some() && self.token.contains(&b'\n');
        self.token.clear();
        Ok(next)
    }

    /// A line of text that an older attempt left open ends where this attempt's bytes start.
    fn skip_line(&mut self) -> std::io::Result<()> {
        let was_old = self.offset < self.first_own;
        while !(was_old && self.offset == self.first_own)
            && self.peek()?.is_some_and(|byte| byte != b'\n' && byte != b'\r')
        {
            self.advance(1);
        }
        Ok(())
    }

    /// Moves to the next object or list that opens a line or follows another, and returns its first byte.
    fn next_record(&mut self) -> std::io::Result<Option<u8>> {
        loop {
            match self.skip_space()? {
                next @ (None | Some(b'{' | b'[')) => {
                    self.record = Record::default();
                    self.path.clear();
                    return Ok(next);
                }
                Some(byte) if b",\0".contains(&byte) || BYTE_ORDER_MARK.contains(&byte) => {
                    self.advance(1)
                }
                Some(_) => self.skip_line()?,
            }
        }
    }

    fn takes(&mut self, wanted: u8) -> std::io::Result<bool> {
        let is_next = self.skip_space()? == Some(wanted);
        self.advance(is_next.into());
        Ok(is_next)
    }

    fn expect(&mut self, wanted: u8) -> Result<(), Fault> {
        if self.takes(wanted)? { Ok(()) } else { Err(Fault::Syntax) }
    }

    /// Reads one value. Each of `rests` is what may be left of the key here: a name can hold dots, so
    /// there can be several. `names` counts the objects around the value, and `depth` the lists too.
    fn value(&mut self, rests: &[&'k str], names: usize, depth: usize) -> Result<(), Fault> {
        if depth > DEEPEST {
            return Err(Fault::Limit(format!("is nested deeper than the limit of {DEEPEST}")));
        }
        let (first, start) = (self.skip_space()?, self.offset);
        match first {
            Some(b'{') => return self.object(rests, names, depth),
            Some(b'[') => return self.list(rests, names, depth),
            Some(b'"') => self.quoted()?,
            _ => self.word()?,
        }
        if !rests.contains(&"") {
            self.search.note_other(self.path.get(1..).unwrap_or_default());
            return Ok(());
        }
        self.search.has_found = true;
        if start >= self.first_own {
            let is_null = first != Some(b'"') && self.token == b"null";
            let entry = if is_null { Entry::Null } else { Entry::Value(self.text()?) };
            self.record.waiting_bytes += self.token.len();
            self.record.waiting.push((names, entry));
        }
        if self.record.waiting.len() > MOST_WAITING || self.record.waiting_bytes > LONGEST_PIECE {
            if self.record.lists_held > 0 {
                return Err(Fault::Limit("has too much in an item that `-1` asks for".into()));
            }
            self.hand_out();
        }
        Ok(())
    }

    fn object(&mut self, rests: &[&'k str], names: usize, depth: usize) -> Result<(), Fault> {
        self.advance(1);
        if self.takes(b'}')? {
            return Ok(());
        }
        let outer = self.path.len();
        loop {
            self.quoted()?;
            self.record.has_names = true;
            let name = self.text()?;
            let inner = Vec::from_iter(rests.iter().filter_map(|rest| after(rest, &name)));
            self.path.push('.');
            self.path.push_str(&name[..name.floor_char_boundary(super::LONGEST_KEY + 1)]);
            self.expect(b':')?;
            self.value(&inner, names + 1, depth + 1)?;
            self.path.truncate(outer);
            if !self.takes(b',')? {
                return self.expect(b'}');
            }
        }
    }

    /// A key without an index here goes on into every item.
    fn list(&mut self, rests: &[&'k str], names: usize, depth: usize) -> Result<(), Fault> {
        self.advance(1);
        if self.takes(b']')? {
            return Ok(());
        }
        let steps = Vec::from_iter(rests.iter().map(|rest| {
            let step = rest.trim_start_matches('[').split(['.', '[', ']']).next().unwrap_or(rest);
            let index = step.parse::<i64>().ok().zip(after(rest, step));
            index.map_or((None, *rest), |(index, left)| (Some(index), left))
        }));
        let wants_last = steps.iter().any(|(index, _)| *index == Some(-1));
        let before = (self.record.waiting.len(), self.record.waiting_bytes);
        self.record.lists_held += usize::from(wants_last);
        for at in 0.. {
            if wants_last {
                self.record.waiting.truncate(before.0);
                self.record.waiting_bytes = before.1;
            }
            let fitting =
                steps.iter().filter(|(index, _)| index.is_none_or(|it| [at, -1].contains(&it)));
            self.value(&Vec::from_iter(fitting.map(|step| step.1)), names, depth + 1)?;
            if !self.takes(b',')? {
                break;
            }
        }
        self.record.lists_held -= usize::from(wants_last);
        self.expect(b']')
    }

    /// Reads text in quotes into the token, with its escapes as they are written.
    fn quoted(&mut self) -> Result<(), Fault> {
        self.expect(b'"')?;
        loop {
            match self.pass(|byte| !matches!(byte, b'"' | b'\\' | b'\n'))? {
                Some(b'"') => {
                    self.advance(1);
                    return Ok(());
                }
                Some(b'\\') => {
                    self.advance(1);
                    let escaped = self.peek()?.ok_or(Fault::Syntax)?;
                    if self.token.len() <= LONGEST_PIECE {
                        self.token.extend([b'\\', escaped]);
                    }
                    self.advance(1);
                }
                _ => return Err(Fault::Syntax),
            }
        }
    }

    /// Reads a number, which may be NaN or an infinity, or else `true`, `false` or `null`.
    fn word(&mut self) -> Result<(), Fault> {
        self.pass(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'-' | b'.'))?;
        let word = str::from_utf8(&self.token).unwrap_or_default();
        let is_valid = ["true", "false", "null"].contains(&word) || word.parse::<f64>().is_ok();
        if is_valid { Ok(()) } else { Err(Fault::Syntax) }
    }

    fn text(&self) -> Result<String, Fault> {
        if self.token.len() > LONGEST_PIECE {
            let most = LONGEST_PIECE >> 20;
            return Err(Fault::Limit(format!("has a name or value above the limit of {most} MiB")));
        }
        let written = String::from_utf8_lossy(&self.token);
        let unescaped =
            written.contains('\\').then(|| serde_json::from_str(&format!("\"{written}\"")));
        Ok(unescaped.and_then(Result::ok).unwrap_or_else(|| written.into_owned()))
    }

    /// Where a record has both `"a.b"` and a `b` inside `a`, the name that holds the dot is meant.
    fn hand_out(&mut self) {
        let fewest = self.record.waiting.iter().map(|(names, _)| *names).min();
        let meant = self.record.waiting.drain(..).filter(|(names, _)| Some(*names) == fewest);
        meant.for_each(|(_, entry)| (self.visit)(entry));
        (self.record.waiting_bytes, self.record.is_committed) = (0, true);
    }
}
