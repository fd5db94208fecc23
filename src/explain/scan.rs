//! One pass over a log, which keeps the first line and a count for each entry of the catalogue.

use std::borrow::Cow;
use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Read};
use std::ops::Range;
use std::sync::LazyLock;

use memchr::{memchr, memchr_iter, memchr2, memrchr, memrchr2};
use regex::bytes::Regex;

use super::catalogue::{CATALOGUE, FailurePattern, KnownFailure, LineRole, MultiLine, compile};
use crate::host::lines::Blocks;

/// A limit on the further lines of a message that goes on over several.
const MOST_LINES: usize = 40;
const RECENT_LINES: usize = 32;
/// What is kept of a line, in bytes.
const WIDTH: usize = 400;
/// The lines kept before and after a hit. What led to a consequence stands above it.
const CONTEXT: (usize, usize) = (2, 6);
const CONTEXT_OF_CONSEQUENCE: (usize, usize) = (8, 1);

/// The first match of one catalogue entry in a log, and how often the entry matched.
pub struct Hit {
    pub entry: &'static KnownFailure,
    /// The line's number, counted from 1.
    pub line: usize,
    pub text: String,
    /// The bytes of `text` that the pattern matches.
    pub columns: Range<usize>,
    /// The pattern's named groups.
    pub captured: Vec<(String, String)>,
    /// The lines around it, with their numbers.
    pub context: Vec<(usize, String)>,
    pub count: u64,
    last_line: usize,
    seen_in_a_row: bool,
}

/// Returns the hits in the order of their first lines. `line` is the number of the log's first line.
pub fn scan(log: impl Read, line: usize) -> io::Result<Vec<Hit>> {
    let mut scan = Scan { hits: BTreeMap::new(), line, recent: VecDeque::new() };
    let mut blocks = Blocks::new(log);
    while let Some(block) = blocks.next_block()? {
        scan.block(&without_colour(block));
    }
    let counts = |hit: &Hit| hit.seen_in_a_row || !hit.entry.repeated;
    let mut hits: Vec<Hit> = scan.hits.into_values().filter(counts).collect();
    hits.sort_by_key(|hit| hit.line);
    Ok(hits)
}

/// Compilers colour single words, and wrap others in links, in the middle of a message.
fn without_colour(block: &[u8]) -> Cow<'_, [u8]> {
    static ESCAPE: LazyLock<Regex> = LazyLock::new(|| {
        compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\(B|\]8;[^\x07\x1b\n]*(?:\x07|\x1b\\))")
    });
    match memchr(0x1b, block) {
        Some(_) => ESCAPE.replace_all(block, regex::bytes::NoExpand(b"")),
        None => Cow::Borrowed(block),
    }
}

struct Scan {
    hits: BTreeMap<usize, Hit>,
    /// The number of the line that is being read.
    line: usize,
    recent: VecDeque<(Vec<u8>, LineMatch)>,
}

/// What the catalogue makes of one line.
#[derive(Clone, Copy, Default)]
struct LineMatch {
    best: Option<&'static FailurePattern>,
    continues: Option<MultiLine>,
    /// The index of the entry that this line cancels.
    undone: Option<usize>,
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
        while let Some(end) = CATALOGUE.prefilter.shortest_match_at(block, from) {
            let line = line_around(block, end - 1);
            self.line += memchr_iter(b'\n', &block[counted..line.start]).count();
            counted = line.start;
            from = self.examine(block, line).max(end);
        }
        self.line += memchr_iter(b'\n', &block[counted..]).count();
    }

    /// Records any hit in `line`, and returns the offset at which to go on reading.
    fn examine(&mut self, block: &[u8], line: Range<usize>) -> usize {
        let LineMatch { best, continues, undone } = self.classify(&block[line.clone()]);
        if let Some(entry) = undone {
            self.hits.remove(&entry);
        }
        let Some(mut best) = best else { return line.end };
        let is_harmless = best.entry().role == LineRole::Harmless;
        let Some(continuation) = continues else {
            if !is_harmless {
                let text = Cow::Borrowed(&block[line.clone()]);
                self.record(best, block, &LogMessage { text, lines: &[(0, line.clone())] });
            }
            return line.end;
        };
        let (text, lines) = join(block, line, continuation);
        if !is_harmless {
            let names_failure =
                |pattern: &&FailurePattern| pattern.entry().role != LineRole::Harmless;
            best = CATALOGUE.matching(&text).find(names_failure).unwrap_or(best);
            self.record(best, block, &LogMessage { text: text.into(), lines: &lines });
        }
        // A paragraph may run on into another program's output.
        let last = if continuation == MultiLine::Indented { lines.len() - 1 } else { 0 };
        lines[last].1.end
    }

    /// Thousands of ranks repeat a few lines, which then need no second search.
    fn classify(&mut self, line: &[u8]) -> LineMatch {
        let recent = self.recent.iter().find(|(seen, _)| differ_in_numbers_only(seen, line));
        if let Some((_, matched)) = recent {
            return *matched;
        }
        let mut matched = LineMatch::default();
        for pattern in CATALOGUE.matching(line) {
            if pattern.undoes {
                matched.undone = Some(pattern.entry);
            } else {
                matched.best = matched.best.or(Some(pattern));
                matched.continues = matched.continues.or(pattern.entry().continues);
            }
        }
        if line.len() <= WIDTH {
            self.recent.truncate(RECENT_LINES - 1);
            self.recent.push_front((line.to_vec(), matched));
        }
        matched
    }

    fn record(&mut self, pattern: &FailurePattern, block: &[u8], message: &LogMessage) {
        if let Some(hit) = self.hits.get_mut(&pattern.entry) {
            if self.line >= hit.last_line {
                hit.count += 1;
                hit.seen_in_a_row |= self.line <= hit.last_line + 1;
                hit.last_line = self.line;
            }
            return;
        }
        let entry = pattern.entry();
        let regex = compile(&pattern.text);
        let Some(groups) = regex.captures(&message.text) else { return };
        let found = groups.get_match().range();
        let own = message.lines.iter().rfind(|(start, _)| *start <= found.start);
        let Some((start, place)) = own else { return };
        let first = message.lines[0].1.start;
        let line = self.line + memchr_iter(b'\n', &block[first..place.start]).count();
        let (text, columns) = window(&block[place.clone()], found.start - start..found.end - start);
        let captured = regex.capture_names().flatten().filter_map(|name| {
            Some((name.into(), window(groups.name(name)?.as_bytes(), 0..0).0.trim().into()))
        });
        let room =
            if entry.role == LineRole::Consequence { CONTEXT_OF_CONSEQUENCE } else { CONTEXT };
        let mut context = context(block, place.start, line, room);
        context.iter_mut().filter(|own| own.0 == line).for_each(|own| own.1 = text.clone());
        let hit = Hit {
            entry,
            line,
            text,
            columns,
            captured: captured.collect(),
            context,
            count: 1,
            last_line: self.line + message.lines.len(),
            seen_in_a_row: false,
        };
        self.hits.insert(pattern.entry, hit);
    }
}

/// Whether two lines are equal but for ranks, nodes and addresses, and the padding of those.
fn differ_in_numbers_only(mut one: &[u8], mut other: &[u8]) -> bool {
    let number = |text: &[u8]| {
        text.iter().take_while(|byte| byte.is_ascii_hexdigit() || **byte == b' ').count()
    };
    loop {
        let same = one.iter().zip(other).take_while(|(own, its)| own == its).count();
        (one, other) = (&one[same..], &other[same..]);
        match (number(one), number(other)) {
            (0, 0) => return one.is_empty() && other.is_empty(),
            (own, its) => (one, other) = (&one[own..], &other[its..]),
        }
    }
}

/// A progress bar's carriage returns also end a line, though they are not counted as one.
fn line_around(block: &[u8], at: usize) -> Range<usize> {
    let start = memrchr2(b'\n', b'\r', &block[..at]).map_or(0, |before| before + 1);
    start..memchr2(b'\n', b'\r', &block[at..]).map_or(block.len(), |length| at + length)
}

/// CMake and Lmod wrap their messages at any space, so those are joined again.
fn join(
    block: &[u8],
    first: Range<usize>,
    continuation: MultiLine,
) -> (Vec<u8>, Vec<(usize, Range<usize>)>) {
    let indent = |line: &[u8]| line.len() - line.trim_ascii_start().len();
    let depth = indent(&block[first.clone()]);
    let mut text = block[first.clone()].trim_ascii_end().to_vec();
    let mut at = first.end;
    let mut lines = vec![(0, first)];
    for _ in 0..MOST_LINES {
        let Some(length) = memchr(b'\n', &block[at..]) else { break };
        let place = line_around(block, at + length + 1);
        let line = &block[place.clone()];
        at = place.end;
        match (continuation, line.trim_ascii()) {
            (MultiLine::Indented, []) => {}
            (MultiLine::Paragraph, []) => break,
            (MultiLine::Indented, _) if indent(line) <= depth => break,
            (_, words) => {
                text.push(b' ');
                lines.push((text.len(), place.start + indent(line)..place.end));
                text.extend(words);
            }
        }
    }
    (text, lines)
}

/// Cuts `line` to a width around the bytes `found`, and returns where those lie in the result.
fn window(line: &[u8], found: Range<usize>) -> (String, Range<usize>) {
    let start = found.start.min(line.len());
    let from = if line.len() <= WIDTH { 0 } else { start.saturating_sub(WIDTH / 4) };
    let to = line.len().min(from + WIDTH);
    let end = found.end.clamp(start, to);
    let [before, within, after] =
        [from..start, start..end, end..to].map(|part| String::from_utf8_lossy(&line[part]));
    let dots = |is_cut| if is_cut { "..." } else { "" };
    let before = format!("{}{before}", dots(from > 0));
    let columns = before.len()..before.len() + within.len();
    (format!("{before}{within}{after}{}", dots(to < line.len())), columns)
}

fn context(block: &[u8], at: usize, line: usize, room: (usize, usize)) -> Vec<(usize, String)> {
    let (before, after) = room;
    let start_of = |at: usize| memrchr(b'\n', &block[..at]).map_or(0, |end| end + 1);
    let starts = std::iter::successors(Some(start_of(at)), |at| at.checked_sub(1).map(start_of));
    let (above, start) = starts.take(before + 1).enumerate().last().unwrap_or_default();
    let lines = block[start..].split_inclusive(|byte| *byte == b'\n').take(above + 1 + after);
    (line - above..).zip(lines.map(|line| window(line.trim_ascii_end(), 0..0).0)).collect()
}
