//! One regular expression that finds every line which a pattern may match, in one pass over a block.
//!
//! Joining the patterns themselves gives more states than memory may hold, and varied text then runs a
//! hundred times slower. So each pattern is replaced by literal words that its matches must contain.

use regex::bytes::Regex;
use regex_syntax::ParserBuilder;
use regex_syntax::hir::{Hir, HirKind};

use super::catalogue::{TESTED, compile};

/// Shorter words occur in too many healthy lines, so their patterns stay as they are.
const SHORTEST: usize = 7;

pub fn build<'a>(patterns: impl Iterator<Item = &'a str>) -> Regex {
    let mut parser = ParserBuilder::new();
    parser.unicode(false).utf8(false).multi_line(true).crlf(true);
    let (mut words, mut whole) = (Vec::new(), Vec::new());
    for pattern in patterns {
        let parsed = parser.build().parse(&without_names(pattern)).expect(TESTED);
        let branches = match parsed.kind() {
            HirKind::Alternation(branches) => branches,
            _ => std::slice::from_ref(&parsed),
        };
        for branch in branches {
            match Some(required(branch)).filter(|own| shortest(own) >= SHORTEST) {
                Some(own) => words.extend(own.into_iter().map(Hir::literal)),
                None => whole.push(branch.clone()),
            }
        }
    }
    // In a group of their own, the words are compiled as a trie. Unicode mode can be on, because a
    // printed `Hir` marks its own classes of bytes.
    compile(&format!("(?u)({})|{}", Hir::alternation(words), Hir::alternation(whole)))
}

/// Returns words of which every match contains one, or nothing when there are no such words.
fn required(pattern: &Hir) -> Vec<&[u8]> {
    match pattern.kind() {
        HirKind::Literal(word) => vec![&word.0],
        HirKind::Capture(group) => required(&group.sub),
        HirKind::Repetition(repeated) if repeated.min > 0 => required(&repeated.sub),
        HirKind::Concat(parts) => {
            parts.iter().map(required).max_by_key(|words| shortest(words)).unwrap_or_default()
        }
        HirKind::Alternation(branches) => {
            let each: Vec<_> = branches.iter().map(required).collect();
            if each.iter().any(Vec::is_empty) { Vec::new() } else { each.concat() }
        }
        _ => Vec::new(),
    }
}

fn shortest(words: &[&[u8]]) -> usize {
    words.iter().map(|word| word.len()).min().unwrap_or(0)
}

/// Removes the names of groups, since one expression may not use a name twice.
fn without_names(pattern: &str) -> String {
    let mut pieces = pattern.split("(?<");
    let first = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(first, |plain, piece| plain + "(?:" + piece.split_once('>').expect(TESTED).1)
}
