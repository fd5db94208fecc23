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
}

struct HereDocument {
    delimiter: String,
    expands: bool,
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

    pub fn fill(&self, filling: Filling) -> Result<String> {
        let mut filled = String::new();
        let mut nesting = vec![Quoting::None];
        let mut awaited: Vec<HereDocument> = Vec::new();
        for line in self.0.trim_end().lines() {
            match awaited.first() {
                Some(here) if line.trim_start_matches('\t') == here.delimiter => {
                    awaited.remove(0);
                    filled.push_str(line);
                }
                Some(here) => fill_here_line(line, here.expands, filling, &mut filled)?,
                None => fill_code_line(line, &mut nesting, &mut awaited, filling, &mut filled)?,
            }
            filled.push('\n');
        }
        Ok(filled)
    }
}

fn fill_here_line(line: &str, expands: bool, filling: Filling, filled: &mut String) -> Result<()> {
    let mut rest = line;
    while !rest.is_empty() {
        if let Some((name, after)) = leading(rest) {
            let value = Word::join(filling.value(name)?, " ");
            filled.push_str(&if expands {
                value.inside_here_document()
            } else {
                value.to_string()
            });
            rest = after;
        } else {
            let length = if rest.starts_with("${") { 2 } else { rest.ceil_char_boundary(1) };
            filled.push_str(&rest[..length]);
            rest = &rest[length..];
        }
    }
    Ok(())
}

fn fill_code_line(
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
            let words = filling.value(name)?;
            filled.push_str(&match quoting {
                Quoting::None => Word::command_line(words),
                Quoting::Double => Word::join(words, " ").inside_double_quotes(),
                Quoting::Single => format!("'{}'", Word::join(words, " ").quoted()),
            });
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
            (_, Quoting::Single) => {}
            ('\\', _) => length = rest.ceil_char_boundary(2),
            ('$', _) if rest.starts_with("$(") => {
                nesting.push(Quoting::None);
                length = 2;
            }
            (_, Quoting::Double) => {}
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

/// The here-document that `text`, which follows a `<<`, opens. A number there is a shift.
fn here_document(text: &str) -> Option<HereDocument> {
    let word =
        text.trim_start_matches('-').trim_start().split([' ', ';', '>', '|', '&', ')']).next()?;
    let delimiter = word.replace(['\'', '"', '\\'], "");
    delimiter
        .starts_with(|c: char| !c.is_ascii_digit() && !"${=".contains(c))
        .then(|| HereDocument { expands: delimiter == word, delimiter })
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
                      cat <<A\n{source}\nA\n\
                      cat <<'B'\n{source}\nB\n\
                      echo ${ranks} $((1 << 2)) {ranks} {1..2}; printf '<%s>' {launcher}";
        let filled = Bash(script.into()).fill(sample().filling(&Document::default())).unwrap();
        let printed = Command::new("bash", &Environment::of_this_process())
            .args(["-c", &filled])
            .read(Duration::from_secs(60))
            .unwrap();
        assert_eq!(printed, format!("{AWKWARD}\n").repeat(6) + "9 4 4 1 2\n<srun><-n 1>");
    }
}
