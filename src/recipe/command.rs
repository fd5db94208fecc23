//! A job's `command`: a list of words, or a string split as a shell splits words.

use std::sync::LazyLock;

use regex::Regex;
use schemars::JsonSchema;
use serde::Deserialize;

use super::placeholder::leading;
use super::{Filling, Scalar};
use crate::diagnostic::{Error, Result};
use crate::host::Word;

/// A command: text that is split as a shell splits it, or a list of words.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a command, as text in quotes or as a list of words")]
pub enum CommandLine {
    Text(String),
    Words(Vec<Scalar>),
}

const OPERATORS: &[&str] = &["|", "||", "&&", "&", ";", "<", ">", ">>", "2>", "2>&1", "&>"];
/// Matches what a shell takes literally: an escaped character other than a space, or text in quotes.
static QUOTED: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"\\[^ ]|'[^']*'?|"(?:\\.|[^"\\])*"?"#).expect("the pattern is valid")
});

impl CommandLine {
    pub fn split(&self, filling: Filling) -> Result<Vec<Word>> {
        Ok(match self {
            Self::Text(text) => split(text, filling)?,
            Self::Words(items) => {
                let lists = items.iter().map(|item| filling.words(&item.to_string()));
                lists.collect::<Result<Vec<_>>>()?.concat()
            }
        })
    }

    /// As `split`, but the first word must name a program.
    pub fn words(&self, filling: Filling) -> Result<Vec<Word>> {
        let words = self.split(filling)?;
        match words.first() {
            Some(program) if program.as_literal() != Some("") => Ok(words),
            _ => Err(Error::new("the command is empty").hint("name the program to run")),
        }
    }

    /// Refuses text that cannot be split, whatever its placeholders hold.
    pub(super) fn validate(&self) -> Result<()> {
        match self {
            Self::Text(text) if shlex::split(text).is_none() => Err(open_quote()),
            _ => Ok(()),
        }
    }

    /// Refuses `|`, `>` and the like. The program would get them as arguments, and if it ignored those,
    /// the run would pass without the work that they ask for.
    pub fn refuse_shell_operators(&self) -> Result<()> {
        let Some(operator) = self.shell_operator() else { return Ok(()) };
        let hint = match operator {
            "<" => "name the file with the job's key `stdin`",
            _ => "move that part to `after`, or write `bash -c '...'`",
        };
        Err(error!(
            "no shell reads the command, so the program would get `{operator}` as an argument"
        )
        .hint(hint)
        .hint("if that is meant, put it in quotes"))
    }

    /// Returns the first unquoted word, such as `|` or `<`, that looks meant for a shell.
    fn shell_operator(&self) -> Option<&'static str> {
        let Self::Text(text) = self else { return None };
        let lines = text.lines().map(str::trim_start).filter(|line| !line.starts_with('#'));
        let joined = Vec::from_iter(lines).join(" \n");
        let bare = QUOTED.replace_all(&joined, "_");
        let uncommented =
            |line| str::split_whitespace(line).take_while(|word| !word.starts_with('#'));
        let mut words = bare.lines().flat_map(uncommented);
        let is_operator = |word: &str, sign: &str| {
            // `<in.melt` is a redirection, but `<3` is a condition and `<name>` a tag.
            let file = word.strip_prefix(sign).filter(|_| sign == "<");
            word == sign
                || file.is_some_and(|it| it.starts_with(char::is_alphabetic) && !it.contains('>'))
        };
        words.find_map(|word| OPERATORS.iter().copied().find(|sign| is_operator(word, sign)))
    }
}

fn open_quote() -> Error {
    Error::new("the command has a quote that is never closed")
        .hint("close it, or write the command as a list of words")
}

/// Splits as `shlex` does. That cannot be used here, since it would lose which parts were quoted, and
/// quotes decide what becomes of a `$VAR` and of a placeholder that holds several words.
fn split(text: &str, filling: Filling) -> Result<Vec<Word>> {
    let mut words = Vec::new();
    let mut current: Option<Word> = None;
    let mut quote = None;
    let mut rest = text;
    while let Some(c) = rest.chars().next() {
        if let Some((name, after)) = leading(rest) {
            for (index, item) in filling.value(name)?.iter().enumerate() {
                match (index, quote) {
                    (0, _) => {}
                    (_, None) => words.extend(current.take()),
                    (_, Some(_)) => current.get_or_insert_default().push_text(" "),
                }
                current.get_or_insert_default().push(item);
            }
            rest = after;
            continue;
        }
        let after = &rest[c.len_utf8()..];
        let whole = std::mem::replace(&mut rest, after);
        match (c, quote) {
            (' ' | '\t' | '\n' | '\r', None) => words.extend(current.take()),
            ('#', None) if current.is_none() => rest = after.trim_start_matches(|c| c != '\n'),
            ('\'' | '"', None) => {
                quote = Some(c);
                current.get_or_insert_default();
            }
            (_, Some(open)) if c == open => quote = None,
            ('$', Some('\'')) => {
                let literal = if after.starts_with('{') { "${" } else { "$" };
                current.get_or_insert_default().push_text(literal);
                rest = after.strip_prefix(['$', '{']).unwrap_or(after);
            }
            ('$', _) => rest = current.get_or_insert_default().take_dollar(whole),
            ('\\', None | Some('"')) if after.starts_with('\n') || after.starts_with("\r\n") => {
                rest = &after.trim_start_matches('\r')[1..];
            }
            ('\\', _)
                if quote.is_none()
                    || (quote == Some('"') && after.starts_with(['"', '\\', '$', '`'])) =>
            {
                let (escaped, after) = after.split_at(after.ceil_char_boundary(1));
                current.get_or_insert_default().push_text(escaped);
                rest = after;
            }
            _ => {
                // Letters and digits mean nothing special, so those that follow are taken at once.
                rest = after.trim_start_matches(|c: char| c.is_ascii_alphanumeric());
                current.get_or_insert_default().push_text(&whole[..whole.len() - rest.len()]);
            }
        }
    }
    words.extend(current);
    if quote.is_some() { Err(open_quote()) } else { Ok(words) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::placeholder::tests::{AWKWARD, sample};
    use super::*;
    use crate::host::{Document, Environment};

    fn words(text: &str) -> Option<Vec<String>> {
        let words = split(text, sample().filling(&Document::default())).ok()?;
        let environment = Environment::from_iter([("X", "x y")]);
        Some(words.iter().map(|word| word.expand(&environment)).collect())
    }

    #[test]
    fn values_stay_whole_and_lists_give_words() {
        let path = format!("{AWKWARD}/in");
        assert_eq!(
            words("{launcher} {source}/in '{launcher}' $X '$X' \"$X\" $$X \\$X ''").unwrap(),
            ["srun", "-n 1", &path, "srun -n 1", "x y", "$X", "x y", "$X", "$X", ""]
        );
    }

    #[test]
    fn only_an_unquoted_operator_is_meant_for_a_shell() {
        let operator = |text: &str| CommandLine::Text(text.into()).shell_operator();
        for (text, found) in [("a 'b' | c", "|"), ("a \\\n> b", ">"), ("# it's\na <in.melt", "<")] {
            assert_eq!(operator(text), Some(found), "{text}");
        }
        for text in ["a '|' \\> \"b \\\" ; c\"", "a <3 <tag>", "a # | b"] {
            assert_eq!(operator(text), None, "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn splits_as_a_shell_does(text in "[abé '\"\\\\;*#]{0,12}a") {
            prop_assert_eq!(words(&text), shlex::split(&text));
        }
    }
}
