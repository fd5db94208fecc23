//! Finds which of thousands of regular expressions match a line, without compiling most of them.
//!
//! One automaton for all the patterns has more states than memory may hold. So the search looks for words
//! that their matches must contain, and compiles a pattern only when one of its words has occurred.

use std::sync::OnceLock;

use aho_corasick::{AhoCorasick, AhoCorasickKind, Input};
use regex::bytes::{Regex, RegexBuilder};
use regex_syntax::ParserBuilder;
use regex_syntax::hir::{Class, Hir, HirKind};

pub const TESTED: &str = "the tests read the whole catalogue";
/// The memory for the automaton of one pattern.
const DFA_BYTES: usize = 128 << 10;
/// A piece of a pattern that has more spellings than this gives no words.
const MOST_SPELLINGS: usize = 8;
/// More of a word would take memory and hardly make it rarer.
const LONGEST_WORD: usize = 20;

/// A list of patterns, and the means to search for all of them at once.
pub struct PatternSet {
    patterns: Vec<(String, OnceLock<Box<Regex>>)>,
    /// The words of those patterns for which a line is worth a look.
    sought: Words,
    others: Words,
}

struct Words {
    automaton: AhoCorasick,
    /// For each word, the index of its pattern.
    owners: Vec<usize>,
}

impl Words {
    fn of<'a>(patterns: impl Iterator<Item = (usize, &'a str)>) -> Self {
        let (mut words, mut owners) = (Vec::new(), Vec::new());
        for (index, pattern) in patterns {
            let mut own = required_words(pattern);
            own.iter_mut().for_each(|word| word.truncate(LONGEST_WORD));
            own.dedup();
            owners.extend(own.iter().map(|_| index));
            words.append(&mut own);
        }
        let mut builder = AhoCorasick::builder();
        builder.ascii_case_insensitive(true).kind(Some(AhoCorasickKind::ContiguousNFA));
        Self { automaton: builder.prefilter(false).build(words).expect(TESTED), owners }
    }

    fn owners_in<'a>(&'a self, line: &'a [u8]) -> impl Iterator<Item = usize> {
        self.automaton.find_overlapping_iter(line).map(|word| self.owners[word.pattern()])
    }
}

impl PatternSet {
    /// Each pattern comes with whether `next_candidate` looks for it.
    pub fn new(patterns: Vec<(String, bool)>) -> Self {
        let [sought, others] = [true, false].map(|is_sought| {
            let own = patterns.iter().enumerate().filter(|(_, pattern)| pattern.1 == is_sought);
            Words::of(own.map(|(index, pattern)| (index, &*pattern.0)))
        });
        let patterns = patterns.into_iter().map(|(text, _)| (text, OnceLock::new())).collect();
        Self { patterns, sought, others }
    }

    /// An offset inside the next line of `block` that a sought pattern may match.
    pub fn next_candidate(&self, block: &[u8], from: usize) -> Option<usize> {
        Some(self.sought.automaton.find(Input::new(block).range(from..))?.end() - 1)
    }

    /// The indices of the patterns that match `line`, in their order.
    pub fn matching(&self, line: &[u8]) -> Vec<usize> {
        let found = self.sought.owners_in(line).chain(self.others.owners_in(line));
        let mut found = Vec::from_iter(std::collections::BTreeSet::from_iter(found));
        found.retain(|index| self.regex(*index).is_match(line));
        found
    }

    pub fn regex(&self, index: usize) -> &Regex {
        let (text, regex) = &self.patterns[index];
        regex.get_or_init(|| compile(text).into())
    }
}

/// Patterns work on bytes, so that noise and other encodings do not stop them.
pub fn compile(pattern: &str) -> Regex {
    let mut builder = RegexBuilder::new(pattern);
    builder.unicode(false).multi_line(true).crlf(true).dfa_size_limit(DFA_BYTES);
    builder.build().expect(TESTED)
}

/// Returns words of which every match contains one, in either case, or nothing if there are none.
pub fn required_words(pattern: &str) -> Vec<Vec<u8>> {
    let mut parser = ParserBuilder::new();
    parser.unicode(false).utf8(false).multi_line(true).crlf(true);
    required(&parser.build().parse(pattern).expect(TESTED))
}

fn required(pattern: &Hir) -> Vec<Vec<u8>> {
    match pattern.kind() {
        HirKind::Capture(group) => required(&group.sub),
        HirKind::Repetition(repeated) if repeated.min > 0 => required(&repeated.sub),
        HirKind::Alternation(branches) => {
            let each = Vec::from_iter(branches.iter().map(required));
            if each.iter().any(Vec::is_empty) { Vec::new() } else { each.concat() }
        }
        HirKind::Concat(parts) => {
            let (mut choices, mut run) = (Vec::new(), vec![Vec::new()]);
            for part in parts {
                let words = spellings(part);
                match words.as_ref().and_then(|words| joined(&run, words)) {
                    Some(longer) => choices.push(std::mem::replace(&mut run, longer)),
                    None => {
                        choices.extend([run, required(part)]);
                        run = words.unwrap_or(vec![Vec::new()]);
                    }
                }
            }
            // Beyond a dozen bytes any word is rare, and then few words make a smaller automaton.
            let worth = |words: &Vec<Vec<u8>>| {
                let shortest = words.iter().map(Vec::len).min().unwrap_or(0);
                (shortest.min(12), usize::MAX - words.len(), shortest)
            };
            let best = choices.into_iter().chain([run]).max_by_key(worth);
            best.filter(|words| worth(words).0 > 0).unwrap_or_default()
        }
        _ => spellings(pattern).filter(|words| !words.contains(&Vec::new())).unwrap_or_default(),
    }
}

/// All the texts that `pattern` matches, in lower case, if they are few.
fn spellings(pattern: &Hir) -> Option<Vec<Vec<u8>>> {
    let mut words = match pattern.kind() {
        HirKind::Empty | HirKind::Look(_) => vec![Vec::new()],
        HirKind::Literal(word) => vec![word.0.to_ascii_lowercase()],
        HirKind::Class(class) => {
            let bytes = match class {
                Class::Bytes(bytes) => bytes.clone(),
                Class::Unicode(letters) => letters.to_byte_class()?,
            };
            let bytes = bytes.iter().flat_map(|range| range.start()..=range.end());
            bytes.take(2 * MOST_SPELLINGS + 1).map(|byte| vec![byte.to_ascii_lowercase()]).collect()
        }
        HirKind::Capture(group) => spellings(&group.sub)?,
        HirKind::Repetition(repeated) if repeated.max == Some(1) => {
            spellings(&repeated.sub)?.into_iter().chain([Vec::new()]).collect()
        }
        HirKind::Repetition(_) => return None,
        HirKind::Concat(parts) => {
            parts.iter().try_fold(vec![Vec::new()], |run, part| joined(&run, &spellings(part)?))?
        }
        HirKind::Alternation(branches) => {
            branches.iter().map(spellings).collect::<Option<Vec<_>>>()?.concat()
        }
    };
    words.sort();
    words.dedup();
    (words.len() <= MOST_SPELLINGS).then_some(words)
}

fn joined(starts: &[Vec<u8>], ends: &[Vec<u8>]) -> Option<Vec<Vec<u8>>> {
    let each =
        starts.iter().flat_map(|start| ends.iter().map(move |end| [&start[..], end].concat()));
    (starts.len() * ends.len() <= MOST_SPELLINGS).then(|| each.collect())
}
