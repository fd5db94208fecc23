//! One pass over a log, which keeps a few lines and a count for each entry of the catalogue.

use std::borrow::Cow;
use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Read};
use std::ops::Range;
use std::rc::Rc;

use memchr::memchr_iter;

use super::catalogue::{CATALOGUE, FailurePattern, KnownFailure, LineRole, MultiLine};
use super::lines::{self, WIDTH, differ_in_numbers_only, line_around, window};
use super::spread::Spread;
use crate::diagnostic::text::shortened;
use crate::host::{lines::Blocks, secrets};

/// A job that prints so many lines without an error has outlived the errors before them.
pub const LINES_TO_OUTLIVE: usize = 100;
/// After so many lines with a match, one that differs from a recent one only in numbers counts as that.
const EXACT_LINES: u64 = 10_000;
const RECENT_LINES: usize = 32;
/// What is kept of a message for its parts, in bytes.
const LONGEST_MESSAGE: usize = 4000;
/// The lines kept before and after a hit. What led to a consequence stands above it.
const CONTEXT: (usize, usize) = (3, 6);
const CONTEXT_OF_CONSEQUENCE: (usize, usize) = (8, 1);

/// A match of one catalogue entry in a log, and its repeats.
pub struct Hit {
    pub entry: &'static KnownFailure,
    /// The entry's role, or that of a doubt for a line in the form of a warning.
    pub role: LineRole,
    /// The line's number, counted from 1.
    pub line: usize,
    pub text: String,
    /// The bytes of `text` that the pattern matches.
    pub columns: Range<usize>,
    /// The line with those that continue it.
    pub message: String,
    /// The pattern's named groups.
    pub captured: Vec<(String, String)>,
    /// The lines around it, with their numbers.
    pub context: Vec<(usize, String)>,
    /// The entries of the traceback above it.
    pub frames: Vec<String>,
    pub spread: Spread,
    /// The line of the last repeat.
    pub last_line: usize,
    /// How many long stretches without an error lie before it.
    pub stretch: usize,
    seen_in_a_row: bool,
}

/// What a pass has found.
#[derive(Default)]
pub struct Scanned {
    /// In the order of their lines. An entry has one for the first stretch and one for the last that shows it.
    pub hits: Vec<Hit>,
    /// The number of the last line.
    pub last_line: usize,
    /// The number of the last stretch, which has no hits if the log goes on for long after them.
    pub last_stretch: usize,
}

impl Hit {
    /// What the pattern matched, fit to be quoted as evidence.
    pub fn quoted(&self) -> String {
        shortened(secrets::mask(&self.text[self.columns.clone()]).trim(), 60)
    }

    /// A hit without a log, for what Slurm or a verdict says in `text`.
    pub fn told(entry: &'static KnownFailure, text: &str) -> Self {
        let mut spread = Spread::default();
        spread.lines = 1;
        Self {
            entry,
            role: entry.role,
            line: 1,
            text: text.into(),
            columns: 0..text.len(),
            message: String::new(),
            captured: Vec::new(),
            context: Vec::new(),
            frames: Vec::new(),
            spread,
            last_line: 1,
            stretch: 0,
            seen_in_a_row: false,
        }
    }
}

/// Reads `log`, whose first line has the number `line`.
pub fn scan(log: impl Read, line: usize) -> io::Result<Scanned> {
    let mut scan = Scan { line, last_error: line, ..Scan::default() };
    let (mut blocks, mut ends_in_break) = (Blocks::new(log), true);
    while let Some(block) = blocks.next_block()? {
        scan.block(&lines::without_colour(&lines::with_plain_spaces(block)));
        ends_in_break = block.ends_with(b"\n");
    }
    let last_line = scan.line.saturating_sub(ends_in_break.into());
    let last_stretch = scan.stretch + usize::from(last_line > scan.last_error + LINES_TO_OUTLIVE);
    let counts = |hit: &Hit| hit.seen_in_a_row || !hit.entry.repeated;
    let mut hits = Vec::from_iter(scan.hits.into_values().flatten().filter(counts));
    hits.sort_by_key(|hit| hit.line);
    Ok(Scanned { hits, last_line, last_stretch })
}

#[derive(Default)]
struct Scan {
    /// The hits by their entry and their role.
    hits: BTreeMap<(usize, LineRole), Vec<Hit>>,
    /// The number of the line that is being read.
    line: usize,
    last_error: usize,
    stretch: usize,
    examined: u64,
    recent: VecDeque<(Vec<u8>, Rc<LineMatch>)>,
}

/// What the catalogue makes of one line.
#[derive(Default)]
struct LineMatch {
    best: Option<&'static FailurePattern>,
    continues: Option<MultiLine>,
    is_warning: bool,
    clues: Vec<&'static FailurePattern>,
    /// The indices of the entries that this line cancels.
    undone: Vec<usize>,
}

/// A line, or several joined into one.
struct LogMessage<'a> {
    text: Cow<'a, [u8]>,
    /// For each line, where it starts in `text` and where it lies in the block.
    lines: &'a [(usize, Range<usize>)],
}

impl Scan {
    fn block(&mut self, block: &[u8]) {
        let (mut from, mut counted) = (0, 0);
        while let Some(at) = CATALOGUE.search.next_candidate(block, from) {
            let line = line_around(block, at);
            self.line += memchr_iter(b'\n', &block[counted..line.start]).count();
            counted = line.start;
            from = self.examine(block, line).max(at + 1);
        }
        self.line += memchr_iter(b'\n', &block[counted..]).count();
    }

    /// Records any hit in `line`, and returns the offset at which to go on reading.
    fn examine(&mut self, block: &[u8], line: Range<usize>) -> usize {
        let matched = self.classify(&block[line.clone()]);
        for undone in &matched.undone {
            self.hits.remove(&(*undone, CATALOGUE.entries[*undone].role));
            self.hits.remove(&(*undone, LineRole::Doubt));
        }
        let single = [(0, line.clone())];
        let single = LogMessage { text: Cow::Borrowed(&block[line.clone()]), lines: &single };
        matched.clues.iter().for_each(|clue| self.record(clue, false, block, &single));
        let Some(mut best) = matched.best else { return line.end };
        let is_harmless = best.entry().role == LineRole::Harmless;
        let Some(continuation) = matched.continues else {
            if !is_harmless {
                self.record(best, matched.is_warning, block, &single);
            }
            return line.end;
        };
        let (text, lines) = lines::join(block, line, continuation);
        if !is_harmless {
            let names_failure = |pattern: &&FailurePattern| {
                !pattern.undoes && pattern.entry().role != LineRole::Harmless
            };
            best = CATALOGUE.matching(&text).find(names_failure).unwrap_or(best);
            let message = LogMessage { text: text.into(), lines: &lines };
            self.record(best, matched.is_warning, block, &message);
        }
        // A paragraph may run on into another program's output.
        let last = if continuation == MultiLine::Indented { lines.len() - 1 } else { 0 };
        lines[last].1.end
    }

    /// Thousands of ranks repeat a few lines, which then need no second search.
    fn classify(&mut self, line: &[u8]) -> Rc<LineMatch> {
        self.examined += 1;
        let recent = self.recent.iter().find(|(seen, _)| differ_in_numbers_only(seen, line));
        if let Some((_, matched)) = recent {
            return matched.clone();
        }
        let mut matched = LineMatch::default();
        for pattern in CATALOGUE.matching(line) {
            match pattern.entry().role {
                _ if pattern.undoes => matched.undone.push(pattern.entry),
                LineRole::Clue => matched.clues.push(pattern),
                // A warning that a wrapper has appended to a line says nothing of what stands before it.
                LineRole::Warning => {
                    let start = |it: &FailurePattern| it.regex().find(line).map(|it| it.start());
                    let end = matched.best.and_then(|it| Some(it.regex().find(line)?.end()));
                    matched.is_warning |= start(pattern) < end;
                }
                _ => {
                    matched.best = matched.best.or(Some(pattern));
                    matched.continues = matched.continues.or(pattern.entry().continues);
                }
            }
        }
        let matched = Rc::new(matched);
        if self.examined > EXACT_LINES && line.len() <= WIDTH {
            self.recent.truncate(RECENT_LINES - 1);
            self.recent.push_front((line.to_vec(), matched.clone()));
        }
        matched
    }

    fn record(
        &mut self,
        pattern: &FailurePattern,
        is_warning: bool,
        block: &[u8],
        message: &LogMessage,
    ) {
        let role = match pattern.entry().role {
            LineRole::Cause | LineRole::Crash | LineRole::Symptom | LineRole::Suspect
                if is_warning && !pattern.entry().despite_warning =>
            {
                LineRole::Doubt
            }
            role => role,
        };
        if ![LineRole::Doubt, LineRole::Wait, LineRole::Clue].contains(&role) {
            self.stretch += usize::from(self.line > self.last_error + LINES_TO_OUTLIVE);
            self.last_error = self.line + message.lines.len() - 1;
        }
        let hits = self.hits.entry((pattern.entry, role)).or_default();
        let is_new = hits.last().is_none_or(|hit| hit.stretch < self.stretch);
        // The first hit counts every repeat, and a later one those from its own stretch on.
        let counting = if is_new { 1 } else { 2 };
        for hit in hits.iter_mut().take(counting).filter(|hit| self.line >= hit.last_line) {
            hit.spread.add(&message.text);
            hit.seen_in_a_row |= self.line <= hit.last_line + 1;
            hit.last_line = self.line;
        }
        if is_new && let Some(hit) = located(pattern, block, message, self.line) {
            hits.truncate(1);
            hits.push(Hit { role, stretch: self.stretch, ..hit });
        }
    }
}

/// The hit of `pattern` in `message`, whose first line has the number `first_line`.
fn located(
    pattern: &FailurePattern,
    block: &[u8],
    message: &LogMessage,
    first_line: usize,
) -> Option<Hit> {
    let (entry, regex) = (pattern.entry(), pattern.regex());
    let groups = regex.captures(&message.text)?;
    let found = groups.get_match().range();
    let (start, place) = message.lines.iter().rfind(|(start, _)| *start <= found.start)?;
    let first = message.lines[0].1.start;
    let line = first_line + memchr_iter(b'\n', &block[first..place.start]).count();
    let (text, columns) = window(&block[place.clone()], found.start - start..found.end - start);
    let captured = regex.capture_names().flatten().filter_map(|name| {
        Some((name.into(), window(groups.name(name)?.as_bytes(), 0..0).0.trim().into()))
    });
    let room = if entry.role == LineRole::Consequence { CONTEXT_OF_CONSEQUENCE } else { CONTEXT };
    let mut context = lines::context(block, place.start, line, room);
    context.iter_mut().filter(|own| own.0 == line).for_each(|own| own.1 = text.clone());
    let kept = &message.text[found.start.saturating_sub(LONGEST_MESSAGE / 2)..];
    let mut spread = Spread::default();
    spread.add(&message.text);
    Some(Hit {
        line,
        columns,
        message: String::from_utf8_lossy(&kept[..kept.len().min(LONGEST_MESSAGE)]).into_owned(),
        captured: captured.collect(),
        context,
        frames: lines::frames(block, first),
        spread,
        last_line: first_line + message.lines.len() - usize::from(message.lines.len() == 1),
        ..Hit::told(entry, &text)
    })
}
