//! Evaluates `test`, `[` and `[[`. `None` is an answer that cannot be worked out.

use super::run::{Shell, Success};
use super::syntax::RawWord;
use super::{UNKNOWN, is_known, pattern};

/// Longer conditions are not worked out.
const MOST_WORDS: usize = 128;

impl Shell<'_> {
    pub(super) fn double_brackets(&mut self, words: &[RawWord]) -> Success {
        let mut expanded: Vec<String> = Vec::new();
        for word in words {
            expanded.push(match expanded.last().map(String::as_str) {
                Some("=" | "==" | "!=") => self.pattern(&word.parts),
                Some("=~") => self.joined(&word.parts, regex::escape),
                _ => self.string(&word.parts),
            });
        }
        self.test(&expanded.iter().map(String::as_str).collect::<Vec<_>>(), true)
    }

    /// With `extended`, the right side of `==` is a pattern.
    pub(super) fn test(&mut self, words: &[&str], extended: bool) -> Success {
        if words.len() > MOST_WORDS {
            return None;
        }
        for (signs, decisive) in [(["||", "-o"], true), (["&&", "-a"], false)] {
            let mut open = 0;
            let joint = words.iter().position(|word| {
                open += i32::from(*word == "(") - i32::from(*word == ")");
                open == 0 && signs.contains(word)
            });
            if let Some(joint) = joint.filter(|joint| (1..words.len() - 1).contains(joint)) {
                let sides =
                    [&words[..joint], &words[joint + 1..]].map(|it| self.test(it, extended));
                return match sides.contains(&Some(decisive)) {
                    true => Some(decisive),
                    false => sides[0].and(sides[1]),
                };
            }
        }
        match *words {
            [] => Some(false),
            [text] | ["-n", text] => is_filled(text),
            ["-z", text] => is_filled(text).map(|filled| !filled),
            ["-v", name] => {
                self.state.get(name).and_then(|text| is_filled(&text.value).map(|_| true))
            }
            ["-e" | "-f" | "-r", path] => self.reader.file(&self.state, path).map(|_| true),
            ["!", ref rest @ ..] => self.test(rest, extended).map(|holds| !holds),
            ["(", ref inner @ .., ")"] => self.test(inner, extended),
            [left, sign, right] => self.compare(left, sign, right, extended),
            _ => None,
        }
    }

    fn compare(&mut self, left: &str, sign: &str, right: &str, extended: bool) -> Success {
        if sign == "=~" {
            self.state.forget("BASH_REMATCH");
        }
        if !is_known(left) || !is_known(right) {
            return None;
        }
        let equal = || match extended {
            true => pattern::is_plain(right).then(|| pattern::matches(right, left)),
            false => Some(left == right),
        };
        self.spend(left.len() * right.len() / 1024);
        match sign {
            _ if self.reader.is_exhausted() => None,
            "=" | "==" => equal(),
            "!=" => equal().map(|equal| !equal),
            "=~" => {
                self.spend(200);
                let regex = regex::RegexBuilder::new(right).size_limit(1 << 18).build();
                Some(regex.ok()?.is_match(left))
            }
            _ => {
                let order = self.calculate(left)?.cmp(&self.calculate(right)?);
                Some(match sign {
                    "-eq" => order.is_eq(),
                    "-ne" => order.is_ne(),
                    "-lt" => order.is_lt(),
                    "-le" => order.is_le(),
                    "-gt" => order.is_gt(),
                    "-ge" => order.is_ge(),
                    _ => return None,
                })
            }
        }
    }
}

fn is_filled(text: &str) -> Success {
    if text.chars().any(|c| c != UNKNOWN) { Some(true) } else { text.is_empty().then_some(false) }
}
