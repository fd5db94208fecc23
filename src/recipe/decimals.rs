//! The parts of a metric's pattern that ask for a decimal number, such as `-?[\d.]+`.

use std::ops::Range;

use regex_syntax::ast::Ast;
use regex_syntax::ast::parse::Parser;

const NOT_FINITE: &str = r"\s*[-+]?\b(?i:nan|inf|infinity)\b";

/// Returns `pattern` with NaN and infinity allowed in each such part, or `None` if it has no such part.
pub fn with_nan(pattern: &str) -> Option<String> {
    let mut parts = Vec::new();
    find_decimals(&Parser::new().parse(pattern).ok()?, pattern, &mut parts);
    let mut widened = pattern.to_owned();
    for part in parts.iter().rev() {
        widened
            .replace_range(part.clone(), &format!("(?:{NOT_FINITE}|{})", &pattern[part.clone()]));
    }
    (!parts.is_empty()).then_some(widened)
}

fn span(tree: &Ast) -> Range<usize> {
    tree.span().start.offset..tree.span().end.offset
}

/// Adds the ranges of the decimal numbers in `tree` to `parts`, from left to right.
fn find_decimals(tree: &Ast, pattern: &str, parts: &mut Vec<Range<usize>>) {
    let items = match tree {
        Ast::Concat(items) => items.asts.as_slice(),
        single => std::slice::from_ref(single),
    };
    let text = |item: &Ast| &pattern[span(item)];
    // A group belongs to a number only if it holds no decimal number itself. An exponent's group does
    // not.
    let is_numeric = |item: &Ast| {
        let has_only_signs =
            text(item).chars().all(|c| c.is_ascii_digit() || r"\.+-eEdD[]{},?*()|:".contains(c));
        has_only_signs && !(text(item).contains('(') && is_decimal(text(item)))
    };
    for run in items.chunk_by(|a, b| is_numeric(a) && is_numeric(b)) {
        // The last letters of a word, a colon, or `.*` may stand in front of the number.
        let starts_number =
            |item: &&Ast| !text(item).starts_with(|c: char| c.is_alphabetic() || ".:,".contains(c));
        let start =
            run.iter().find(starts_number).filter(|it| is_numeric(it)).map(|it| span(it).start);
        let number = start.map(|start| start..span(&run[run.len() - 1]).end);
        match (number.filter(|it| is_decimal(&pattern[it.clone()])), &run[0]) {
            (Some(number), _) => parts.push(number),
            (None, Ast::Group(group)) => find_decimals(&group.ast, pattern, parts),
            (None, Ast::Repetition(repeated)) => find_decimals(&repeated.ast, pattern, parts),
            (None, Ast::Alternation(choices)) => {
                choices.asts.iter().for_each(|choice| find_decimals(choice, pattern, parts))
            }
            (None, _) => {}
        }
    }
}

fn is_decimal(text: &str) -> bool {
    (text.contains(r"\d") || text.contains("0-9")) && text.contains('.')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_decimal_number_of_a_pattern_may_be_nan() {
        for (pattern, line, value) in [
            (r"^\d+\s+[\d.]+\s+(-[\d.]+)", "100 -nan  -nan", Some("-nan")),
            (r"time:(\d+\.\d{3}(e[-+]\d+)?) s", "time:inf s", Some("inf")),
            (r"(?:\s+[-+.0-9eE]+){2}\s+([-+.0-9eE]+)$", " NaN 1.0 NaN", Some("NaN")),
            (r"e = (?<e>-?\d*\.\d+)|f = (\d+)", "e = nan", Some("nan")),
            (r"e = ([\d.]+)", "e = nano", None),
            (r"steps = (\d+)", "steps = inf", None),
        ] {
            let found = with_nan(pattern).and_then(|it| {
                Some(regex::Regex::new(&it).unwrap().captures(line)?[1].trim().to_owned())
            });
            assert_eq!(found.as_deref(), value, "{pattern}");
        }
    }
}
