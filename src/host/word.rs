//! Shell words that hold variables, and how to write them so that bash expands only those.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::{Environment, shell};

/// The most bytes of a `${NAME:-default}`, as many as a path can have. It bounds the search for the `}`.
const LONGEST_VARIABLE: usize = 4096;

/// One shell word in which variables are still to be expanded. Its copies share their parts, since each run
/// of a sweep has much the same words.
#[derive(Debug, Clone, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Word(Arc<Vec<WordPart>>);

/// A piece of a `Word`: literal text, or a variable.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum WordPart {
    Text(String),
    Variable { name: String, default: Option<String> },
}

impl Word {
    /// Makes a word of text in which nothing is special.
    pub fn literal(text: impl AsRef<str>) -> Self {
        match text.as_ref() {
            "" => Self::default(),
            text => Self(vec![WordPart::Text(text.to_owned())].into()),
        }
    }

    pub fn parts(&self) -> &[WordPart] {
        &self.0
    }

    pub fn path(path: &Path) -> Self {
        Self::literal(path.to_string_lossy())
    }

    /// Reads text in which `$NAME`, `${NAME}` and `${NAME:-default}` are variables and `$$` is a dollar
    /// sign.
    pub fn parse(text: &str) -> Self {
        let mut word = Self::default();
        let mut rest = text;
        while let Some(dollar) = rest.find('$') {
            word.push_text(&rest[..dollar]);
            rest = word.take_dollar(&rest[dollar..]);
        }
        word.push_text(rest);
        word
    }

    /// Escapes `text` so that `parse` finds no variable in it.
    pub fn escape(text: &str) -> String {
        text.replace('$', "$$")
    }

    /// Adds what the `$` at the start of `text` stands for, and returns the rest of `text`.
    pub fn take_dollar<'a>(&mut self, text: &'a str) -> &'a str {
        let after = &text[1..];
        let near = after[..after.floor_char_boundary(LONGEST_VARIABLE)].strip_prefix('{');
        let (inner, rest) = match near.and_then(|open| open.split_once('}')) {
            Some((inner, _)) => (inner, &after[inner.len() + 2..]),
            None => {
                let ends_name = |c: char| !c.is_ascii_alphanumeric() && c != '_';
                after.split_at(after.find(ends_name).unwrap_or(after.len()))
            }
        };
        let (name, default) = inner.split_once(":-").map_or((inner, None), |(n, d)| (n, Some(d)));
        if !shell::is_variable_name(name) {
            self.push_text("$");
            return after.strip_prefix('$').unwrap_or(after);
        }
        let default = default.map(str::to_owned);
        Arc::make_mut(&mut self.0).push(WordPart::Variable { name: name.to_owned(), default });
        rest
    }

    pub fn push_text(&mut self, text: &str) {
        if text.is_empty() {
            return;
        }
        let parts = Arc::make_mut(&mut self.0);
        match parts.last_mut() {
            Some(WordPart::Text(last)) => last.push_str(text),
            Some(_) => parts.push(WordPart::Text(text.to_owned())),
            None => *parts = vec![WordPart::Text(text.to_owned())],
        }
    }

    pub fn push(&mut self, other: &Self) {
        for part in other.parts() {
            match part {
                WordPart::Text(text) => self.push_text(text),
                variable => Arc::make_mut(&mut self.0).push(variable.clone()),
            }
        }
    }

    pub fn prefixed(&self, text: &str) -> Self {
        let mut word = Self::literal(text);
        word.push(self);
        word
    }

    /// Joins the words into one, with `separator` between them.
    pub fn join<'a>(words: impl IntoIterator<Item = &'a Self>, separator: &str) -> Self {
        let mut joined = Self::default();
        for (index, word) in words.into_iter().enumerate() {
            joined.push_text(if index == 0 { "" } else { separator });
            joined.push(word);
        }
        joined
    }

    /// The text, unless it holds a variable.
    pub fn as_literal(&self) -> Option<&str> {
        match self.0.as_slice() {
            [] => Some(""),
            [WordPart::Text(text)] => Some(text),
            _ => None,
        }
    }

    pub fn expand(&self, environment: &Environment) -> String {
        let value = |part: &WordPart| match part {
            WordPart::Text(text) => text.clone(),
            WordPart::Variable { name, default } => {
                environment.get(name).or(default.as_deref()).unwrap_or_default().to_owned()
            }
        };
        self.0.iter().map(value).collect()
    }

    pub fn variables(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|part| match part {
            WordPart::Variable { name, .. } => Some(name.as_str()),
            WordPart::Text(_) => None,
        })
    }

    /// The first variable that has neither a value nor a default.
    pub fn unset_variable(&self, environment: &Environment) -> Option<&str> {
        self.0.iter().find_map(|part| match part {
            WordPart::Variable { name, default: None } if environment.get(name).is_none() => {
                Some(name.as_str())
            }
            _ => None,
        })
    }

    /// Quotes the word so that bash reads it as one word, whatever the variables hold.
    pub fn quoted(&self) -> String {
        match self.as_literal() {
            Some(text) => shell::quote(text).into_owned(),
            None => format!("\"{}\"", self.inside_double_quotes()),
        }
    }

    pub fn inside_double_quotes(&self) -> String {
        let text =
            |text: &str| match text.contains(|c: char| "\"$`\\!".contains(c) || c.is_control()) {
                true => format!("\"{}\"", shell::quote(text)),
                false => text.to_owned(),
            };
        let part = |part: &WordPart| match part {
            WordPart::Text(plain) => text(plain),
            WordPart::Variable { name, default: None } => format!("${{{name}}}"),
            WordPart::Variable { name, default: Some(default) } => {
                format!("${{{name}:-{}}}", default.chars().map(inside_default).collect::<String>())
            }
        };
        self.0.iter().map(part).collect()
    }

    /// Escapes the word for the body of a here-document whose delimiter is not quoted.
    pub fn inside_here_document(&self) -> String {
        let part = |part: &WordPart| match part {
            WordPart::Text(text) => shell::escape_expansions(text),
            WordPart::Variable { default: Some(default), .. }
                if shell::quote(default) != *default =>
            {
                // Quotes in a default have no effect in a here-document, but they do inside `$( )`.
                format!("$(printf %s {})", Self(vec![part.clone()].into()).quoted())
            }
            variable => Self(vec![variable.clone()].into()).to_string(),
        };
        self.0.iter().map(part).collect()
    }

    /// Quotes the words and joins them into one command line.
    pub fn command_line<'a>(words: impl IntoIterator<Item = &'a Self>) -> String {
        let mut line = String::with_capacity(256);
        for word in words {
            line += if line.is_empty() { "" } else { " " };
            line += &word.as_literal().map_or_else(|| word.quoted().into(), shell::quote);
        }
        line
    }
}

/// Escapes one character of the default in `"${NAME:-default}"`, where even a single quote is special.
fn inside_default(c: char) -> String {
    match c {
        '"' | '$' | '`' | '\\' => format!("\\{c}"),
        '\'' | '!' => format!("\"{c}\""),
        c if c.is_ascii_control() => shell::quote(&c.to_string()).into_owned(),
        c => c.to_string(),
    }
}

/// This form is for people to read. The shell must get `quoted`.
impl fmt::Display for Word {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|part| match part {
            WordPart::Text(text) => f.write_str(text),
            WordPart::Variable { name, default: None } => write!(f, "${{{name}}}"),
            WordPart::Variable { name, default: Some(default) } => {
                write!(f, "${{{name}:-{default}}}")
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::host::Command;

    #[test]
    fn only_names_are_variables() {
        let environment = Environment::from_iter([("A", "1")]);
        let word = Word::parse("$A/${A}x $$A $1 $(id) ${B:-none} ${} $");
        assert_eq!(word.expand(&environment), "1/1x $A $1 $(id) none ${} $");
    }

    #[test]
    fn a_default_stays_text() {
        let default = "it's \"a\" `id` $(id)\\ {\nEND\n! é";
        let word = Word::parse(&format!("<${{UNSET:-{default}}}>"));
        let script = format!(
            "printf '%s\\n' {}\ncat <<END\n{}\nEND",
            word.quoted(),
            word.inside_here_document()
        );
        let bash = Command::new("bash", &Environment::of_this_process()).args(["-c", &script]);
        assert_eq!(bash.read(Duration::from_secs(60)).unwrap(), format!("<{default}>\n").repeat(2));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 40, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn bash_expands_as_we_do(texts in prop::collection::vec("(\\$A|\\$\\{B:-x y\\}|[ -/\\n\\\\`é]){0,8}", 1..20)) {
            let mut environment = Environment::of_this_process();
            environment.set("A", "two  words *");
            let words: Vec<Word> = texts.iter().map(|text| Word::parse(text)).collect();
            let printed = Command::new("bash", &environment)
                .args(["-c", &format!("printf '%s\\0' {}", Word::command_line(&words))])
                .read(Duration::from_secs(60))
                .unwrap();
            let expected: Vec<String> = words.iter().map(|word| word.expand(&environment)).collect();
            prop_assert_eq!(printed.split_terminator('\0').collect::<Vec<_>>(), expected);
        }
    }
}
