//! Cuts the lines of a message, and those around it, out of a block of a log.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::LazyLock;

use memchr::{memchr, memchr2, memrchr, memrchr2};
use regex::bytes::Regex;

use super::catalogue::MultiLine;
use super::search::compile;

/// A limit on the further lines of a message that goes on over several.
const MOST_LINES: usize = 40;
/// A traceback is looked for in so many lines above its exception.
const LONGEST_TRACEBACK: usize = 120;
/// What is kept of a line, in bytes.
pub const WIDTH: usize = 400;

/// A log that was copied from a web page has no-break spaces.
pub fn with_plain_spaces(block: &[u8]) -> Cow<'_, [u8]> {
    static NO_BREAK: LazyLock<Regex> = LazyLock::new(|| compile(r"\xc2\xa0"));
    NO_BREAK.replace_all(block, regex::bytes::NoExpand(b" "))
}

/// Compilers colour single words, and wrap others in links, in the middle of a message.
pub fn without_colour(block: &[u8]) -> Cow<'_, [u8]> {
    static ESCAPE: LazyLock<Regex> = LazyLock::new(|| {
        compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\(B|\]8;[^\x07\x1b\n]*(?:\x07|\x1b\\))")
    });
    match memchr(0x1b, block) {
        Some(_) => ESCAPE.replace_all(block, regex::bytes::NoExpand(b"")),
        None => Cow::Borrowed(block),
    }
}

/// Whether two lines are equal but for ranks, nodes and addresses, and the padding of those.
pub fn differ_in_numbers_only(mut one: &[u8], mut other: &[u8]) -> bool {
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
pub fn line_around(block: &[u8], at: usize) -> Range<usize> {
    let start = memrchr2(b'\n', b'\r', &block[..at]).map_or(0, |before| before + 1);
    start..memchr2(b'\n', b'\r', &block[at..]).map_or(block.len(), |length| at + length)
}

/// CMake and Lmod wrap their messages at any space, so those are joined again.
pub fn join(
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
pub fn window(line: &[u8], found: Range<usize>) -> (String, Range<usize>) {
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

pub fn context(block: &[u8], at: usize, line: usize, room: (usize, usize)) -> Vec<(usize, String)> {
    let (before, after) = room;
    let start_of = |at: usize| memrchr(b'\n', &block[..at]).map_or(0, |end| end + 1);
    let starts = std::iter::successors(Some(start_of(at)), |at| at.checked_sub(1).map(start_of));
    let (above, start) = starts.take(before + 1).enumerate().last().unwrap_or_default();
    let lines = block[start..].split_inclusive(|byte| *byte == b'\n').take(above + 1 + after);
    (line - above..).zip(lines.map(|line| window(line.trim_ascii_end(), 0..0).0)).collect()
}

/// The entries of the Python traceback that leads to the line at `at`, the innermost first.
pub fn frames(block: &[u8], at: usize) -> Vec<String> {
    let has = |line: &[u8], text: &str| memchr::memmem::find(line, text.as_bytes()).is_some();
    let above = block[..at].rsplit(|byte| *byte == b'\n').skip(1).take(LONGEST_TRACEBACK);
    let (mut frames, mut since_frame) = (Vec::new(), 0);
    for line in above.take_while(|line| !has(line, "Traceback (most recent call last)")) {
        since_frame += 1;
        if has(line, "File \"") {
            frames.push(window(line.trim_ascii(), 0..0).0);
            since_frame = 0;
        } else if since_frame > MOST_LINES / 2 {
            break;
        }
    }
    frames
}
