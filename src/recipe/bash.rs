//! Bash in a recipe (`script`, `before`, `after`), with placeholders quoted for where they land.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use super::Filling;
use super::placeholder::leading;
use crate::diagnostic::{Error, Result};
use crate::host::{Command, Environment, Word, Words};

/// Written as one string or as a list of lines.
#[derive(Debug, Clone, PartialEq, Serialize, JsonSchema)]
pub struct Bash(#[schemars(with = "Words")] String);

impl<'de> Deserialize<'de> for Bash {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(Words::deserialize(deserializer)?.join("\n").replace("\r\n", "\n")))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Quoting {
    /// Also inside `$( )`, where quoting starts afresh.
    None,
    Single,
    Double,
    /// As `None`, but bash takes a layer of backslashes off first.
    Backquotes,
    /// The body of a here-document.
    Here {
        expands: bool,
    },
}

struct HereDocument {
    delimiter: String,
    nesting: Vec<Quoting>,
}

impl Bash {
    /// Asks bash whether the text is complete and valid, without running it.
    pub fn check_syntax(&self, environment: &Environment) -> Result<()> {
        let verdict = Command::new("bash", environment)
            .args(["-O", "extglob", "-n", "-c", &self.0])
            .output(Duration::from_secs(30))?;
        // An unfinished here-document is only a warning to bash, but it would swallow the script.
        if verdict.succeeded() && !verdict.stderr.contains("here-document") {
            return Ok(());
        }
        Err(Error::new("bash cannot read this").quoting(verdict.stderr))
    }

    /// Whether each line only sets a variable or a limit, loads a module or makes a folder.
    pub fn only_sets_up(&self) -> bool {
        let firsts =
            self.0.split(['\n', ';', '&']).filter_map(|line| line.split_whitespace().next());
        { firsts }.all(|word| {
            ["export", "unset", "ulimit", "module", "ml", "mkdir", "set", "#"].contains(&word)
        })
    }

    pub fn fill(&self, filling: Filling) -> Result<String> {
        let mut filled = String::new();
        let mut nesting = vec![Quoting::None];
        let mut awaited: Vec<HereDocument> = Vec::new();
        for line in self.0.trim_end().lines() {
            match awaited.first_mut() {
                Some(here) if line.trim_start_matches('\t') == here.delimiter => {
                    awaited.remove(0);
                    filled.push_str(line);
                }
                Some(here) => here.fill_line(line, filling, &mut filled)?,
                None => fill_line(line, &mut nesting, &mut awaited, filling, &mut filled)?,
            }
            filled.push('\n');
        }
        Ok(filled)
    }
}

impl HereDocument {
    fn fill_line(&mut self, line: &str, filling: Filling, filled: &mut String) -> Result<()> {
        let start = filled.len();
        fill_line(line, &mut self.nesting, &mut Vec::new(), filling, filled)?;
        if filled[start..].lines().any(|line| line.trim_start_matches('\t') == self.delimiter) {
            return Err(Error::new(format!(
                "a value has the line `{}`, which would end its here-document",
                self.delimiter
            ))
            .hint("end the here-document with another word"));
        }
        Ok(())
    }
}

fn fill_line(
    line: &str,
    nesting: &mut Vec<Quoting>,
    awaited: &mut Vec<HereDocument>,
    filling: Filling,
    filled: &mut String,
) -> Result<()> {
    let mut rest = line;
    while let Some(c) = rest.chars().next() {
        let quoting = nesting.last().copied().unwrap_or(Quoting::None);
        if let Some((name, after)) = leading(rest) {
            filled.push_str(&quoted_for(nesting, filling.value(name)?));
            rest = after;
            continue;
        }
        let mut length = c.len_utf8();
        let starts_word = filled.is_empty() || filled.ends_with([' ', '\t', '\n', ';']);
        match (c, quoting) {
            ('$', _) if rest.starts_with("${") => length = 2,
            ('\'', Quoting::Single) | ('"', Quoting::Double) | (')', Quoting::None) => {
                nesting.pop();
            }
            (_, Quoting::Single | Quoting::Here { expands: false }) => {}
            ('\\', Quoting::Here { .. })
                if rest[1..].starts_with('{') || rest[1..].starts_with("${") => {}
            ('\\', _) => length = rest.ceil_char_boundary(2),
            ('$', _) if rest.starts_with("$(") => {
                nesting.push(Quoting::None);
                length = 2;
            }
            ('`', _) => match nesting.iter().position(|open| *open == Quoting::Backquotes) {
                Some(opening) => nesting.truncate(opening),
                None => nesting.push(Quoting::Backquotes),
            },
            (_, Quoting::Double | Quoting::Here { .. }) => {}
            ('(', _) => nesting.push(Quoting::None),
            ('\'', _) => nesting.push(Quoting::Single),
            ('"', _) => nesting.push(Quoting::Double),
            ('#', _) if starts_word => length = rest.len(),
            ('<', _) if rest.starts_with("<<<") => length = 3,
            ('<', _) => awaited.extend(rest.strip_prefix("<<").and_then(here_document)),
            _ => {}
        }
        filled.push_str(&rest[..length]);
        rest = &rest[length..];
    }
    Ok(())
}

/// `words` as bash must read them inside all of `nesting`.
fn quoted_for(nesting: &[Quoting], words: &[Word]) -> String {
    let joined = Word::join(words, " ");
    let quoted = match nesting.last().copied().unwrap_or(Quoting::None) {
        Quoting::None | Quoting::Backquotes => Word::command_line(words),
        Quoting::Double => joined.inside_double_quotes(),
        Quoting::Single => format!("'{}'", joined.quoted()),
        Quoting::Here { expands: true } => joined.inside_here_document(),
        Quoting::Here { expands: false } => joined.to_string(),
    };
    match nesting.contains(&Quoting::Backquotes) {
        true => quoted.replace('\\', r"\\").replace('`', r"\`"),
        false => quoted,
    }
}

/// The here-document that `text`, which follows a `<<`, opens. A number there is a shift.
fn here_document(text: &str) -> Option<HereDocument> {
    let word =
        text.trim_start_matches('-').trim_start().split([' ', ';', '>', '|', '&', ')']).next()?;
    let delimiter = word.replace(['\'', '"', '\\'], "");
    let nesting = vec![Quoting::Here { expands: delimiter == word }];
    delimiter
        .starts_with(|c: char| !c.is_ascii_digit() && !"${=".contains(c))
        .then_some(HereDocument { delimiter, nesting })
}

#[cfg(test)]
mod tests {
    use super::super::placeholder::tests::{AWKWARD, sample};
    use super::*;
    use crate::host::Document;

    #[test]
    fn a_value_arrives_intact_wherever_it_lands() {
        let script = "printf '%s\\n' {source} \"{source}\" '{source}' # it's {run}\n\
                      ranks=9; echo \"$(printf %s {source})\"\n\
                      echo \"`printf %s {source}`\"; x=`printf %s \"{source}\"`; echo \"$x\"\n\
                      cat <<A\n{source}\n$(printf %s {source})\n`printf %s {source}`\nA\n\
                      cat <<'B'\n{source}\nB\n\
                      echo ${ranks} $((1 << 2)) {ranks} {1..2}; printf '<%s>' {launcher}";
        let filled = Bash(script.into()).fill(sample().filling(&Document::default())).unwrap();
        let printed = Command::new("bash", &Environment::of_this_process())
            .args(["-c", &filled])
            .read(Duration::from_secs(60))
            .unwrap();
        assert_eq!(printed, format!("{AWKWARD}\n").repeat(10) + "9 4 4 1 2\n<srun><-n 1>");
    }

    #[test]
    fn a_value_cannot_end_a_here_document() {
        let last_line = AWKWARD.lines().last().unwrap();
        let script = Bash(format!("cat <<{last_line}\n{{source}}\n{last_line}"));
        let error = script.fill(sample().filling(&Document::default())).unwrap_err();
        assert!(error.message().contains("would end its here-document"));
    }
}
