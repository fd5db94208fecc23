//! `{source}`, `{ranks}` and the other placeholders: finding them, and filling them in.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Scalar;
use crate::diagnostic::{Error, Result, nearest};
use crate::host::{Document, Word};

const REPEAT: &str = "repeat";
const PLAIN: &[&str] = &[
    "source",
    "build",
    "prefix",
    "run",
    "jobs",
    "nodes",
    "ranks",
    REPEAT,
    "gpu_arch",
    "gpu_cc",
    "gpu_family",
    "mpi_cflags",
    "mpi_libs",
    "launcher",
];
/// These placeholders are followed by a dot and a name, as in `{vars.size}`.
const FAMILIES: &[&str] = &["vars", "package", "run"];
const MOST_WARNINGS: usize = 20;

/// The name in the braces at the start of `text`, and the text after them.
fn braced(text: &str) -> Option<(&str, &str)> {
    let inner = text.strip_prefix('{')?;
    let end = inner.find(|c: char| !c.is_alphanumeric() && !"_.-+".contains(c))?;
    Some((&inner[..end], inner[end..].strip_prefix('}')?))
}

fn is_placeholder(name: &str) -> bool {
    match name.split_once('.') {
        Some((family, member)) => FAMILIES.contains(&family) && !member.is_empty(),
        None => PLAIN.contains(&name),
    }
}

/// The placeholder at the start of `text`, and the text after it.
pub(super) fn leading(text: &str) -> Option<(&str, &str)> {
    braced(text).filter(|(name, _)| is_placeholder(name))
}

/// The names in braces in `text`, apart from the shell's `${NAME}`.
fn braced_names(text: &str) -> impl Iterator<Item = &str> {
    text.match_indices('{')
        .filter(|(at, _)| !text[..*at].ends_with('$') || text[..*at].ends_with("$$"))
        .filter_map(|(at, _)| Some(braced(&text[at..])?.0))
}

/// The placeholders that `document` uses.
pub(super) fn used_in(document: &Document) -> impl Iterator<Item = &str> {
    let texts = document.strings().into_iter().filter(|(key, _)| *key != "pattern");
    texts.flat_map(|(_, text)| braced_names(text)).filter(|name| is_placeholder(name))
}

/// Returns a warning for each name in braces that is nearly a placeholder.
pub(super) fn near_misses(document: &Document) -> Vec<Error> {
    let texts = document.strings().into_iter().filter(|(key, _)| *key != "pattern");
    let warning = |(written, meant): (String, String)| {
        error!("`{written}` is not a placeholder, so it stays as it is")
            .at(document.locate_text(&written))
            .hint(format!("did you mean `{meant}`?"))
    };
    texts.flat_map(|(_, text)| near_misses_in(text)).map(warning).take(MOST_WARNINGS).collect()
}

/// Each name in braces that is nearly a placeholder, and that placeholder.
pub fn near_misses_in(text: &str) -> impl Iterator<Item = (String, String)> {
    braced_names(text).filter(|name| !is_placeholder(name)).filter_map(|name| {
        let meant = match name.split_once('.') {
            Some((family, member)) => format!("{}.{member}", nearest(family, FAMILIES)?),
            None => (*nearest(name, PLAIN)?).to_owned(),
        };
        Some((format!("{{{name}}}"), format!("{{{meant}}}")))
    })
}

/// The value of each placeholder in one build or job: a list of words, or why it has none.
#[derive(Debug, Clone, Default)]
pub struct Placeholders {
    values: BTreeMap<Arc<str>, Result<Arc<Vec<Word>>, &'static str>>,
    /// Whether `{repeat}` has been filled in anywhere, which may be in a template. Copies share it.
    has_given_repeat: Arc<AtomicBool>,
}

impl Placeholders {
    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.set_words(name, vec![Word::literal(value.to_string())]);
    }

    pub fn set_path(&mut self, name: &str, path: &Path) {
        self.set_words(name, vec![Word::path(path)]);
    }

    pub fn set_words(&mut self, name: &str, words: Vec<Word>) {
        self.values.insert(name.into(), Ok(words.into()));
    }

    /// The words of each placeholder that `is_wanted`, as `Word::parse` reads them.
    pub fn texts(&self, is_wanted: impl Fn(&str) -> bool) -> BTreeMap<String, Vec<String>> {
        let text = |word: &Word| word.as_literal().map_or(word.to_string(), Word::escape);
        let wanted = self.values.iter().filter(|(name, _)| is_wanted(name));
        let texts = wanted.filter_map(|(name, words)| {
            Some((name.to_string(), words.as_ref().ok()?.iter().map(text).collect()))
        });
        texts.collect()
    }

    pub fn set_repeat(&mut self, repeat: u32) {
        self.set(REPEAT, repeat);
        self.has_given_repeat = Arc::default();
    }

    pub fn has_repeat(&self) -> bool {
        self.values.contains_key(REPEAT)
    }

    pub fn has_given_repeat(&self) -> bool {
        self.has_given_repeat.load(Ordering::Relaxed)
    }

    pub fn set_absent(&mut self, name: &str, why: &'static str) {
        self.values.insert(name.into(), Err(why));
    }

    /// Returns a filler for the values of `document`, whose errors point into that document.
    pub fn filling<'a>(&'a self, document: &'a Document) -> Filling<'a> {
        Filling { placeholders: self, document }
    }
}

/// Fills placeholders into the values of one document.
#[derive(Clone, Copy)]
pub struct Filling<'a> {
    placeholders: &'a Placeholders,
    document: &'a Document,
}

impl Filling<'_> {
    pub(super) fn value(&self, name: &str) -> Result<&[Word]> {
        self.placeholders.has_given_repeat.fetch_or(name == REPEAT, Ordering::Relaxed);
        let error = |why: &str| error!("`{{{name}}}` has no value here{why}");
        let error = match (self.placeholders.values.get(name), name.split_once('.')) {
            (Some(Ok(words)), _) => return Ok(words),
            (Some(Err(why)), _) => error(&format!(": {why}")),
            (None, Some((family, member))) => {
                let members = self.placeholders.values.keys();
                let members = members.filter_map(|key| key.strip_prefix(family)?.strip_prefix('.'));
                error("").hint(match (nearest(member, members), family) {
                    (Some(near), _) => format!("did you mean `{{{family}.{near}}}`?"),
                    (None, "vars") => format!("set `vars.{member}` in the job"),
                    (None, "run") => format!("add `{member}` to the job's `depends_on`"),
                    (None, _) => "add that package to `needs`".to_owned(),
                })
            }
            (None, None) => error("").hint("it belongs to a job or to a build, not to both"),
        };
        Err(error.at(self.document.locate_text(&format!("{{{name}}}"))))
    }

    /// Returns `text` with its placeholders filled in and `$VAR` left for the shell. Spaces join a list.
    pub fn word(&self, text: &str) -> Result<Word> {
        self.fill(text, true)
    }

    /// As `word`, where a `$` is only a dollar sign.
    pub fn verbatim(&self, text: &str) -> Result<Word> {
        self.fill(text, false)
    }

    /// As `word`, but a list that stands alone gives a word for each item.
    pub fn words(&self, text: &str) -> Result<Vec<Word>> {
        match leading(text) {
            Some((name, "")) => Ok(self.value(name)?.to_vec()),
            _ => Ok(vec![self.word(text)?]),
        }
    }

    pub fn scalar(&self, value: &Scalar) -> Result<Word> {
        self.word(&value.to_string())
    }

    fn fill(&self, text: &str, has_variables: bool) -> Result<Word> {
        let mut word = Word::default();
        let mut rest = text;
        while let Some(special) = rest.find(['{', '$']) {
            word.push_text(&rest[..special]);
            rest = &rest[special..];
            if let Some((name, after)) = leading(rest) {
                word.push(&Word::join(self.value(name)?, " "));
                rest = after;
            } else if has_variables && rest.starts_with('$') {
                rest = word.take_dollar(rest);
            } else {
                let literal = if rest.starts_with("${") { 2 } else { 1 };
                word.push_text(&rest[..literal]);
                rest = &rest[literal..];
            }
        }
        word.push_text(rest);
        Ok(word)
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub const AWKWARD: &str = "a b'c\"d$e\\f`g\né";

    pub fn sample() -> Placeholders {
        let mut placeholders = Placeholders::default();
        placeholders.set("source", AWKWARD);
        placeholders.set("ranks", 4);
        placeholders.set_words("launcher", vec![Word::literal("srun"), Word::literal("-n 1")]);
        placeholders
    }

    #[test]
    fn other_braces_are_literal() {
        let (placeholders, document) = (sample(), Document::default());
        let word =
            placeholders.filling(&document).word("{ranks} {x} {a,b} {{ranks}} ${ranks} {").unwrap();
        assert_eq!(word.to_string(), "4 {x} {a,b} {4} ${ranks} {");
    }

    #[test]
    fn a_near_miss_is_shown_at_its_place() {
        let text = "pattern = '{rank}'\ncommand = 'a {print} ${rank} {rank} {var.n}'";
        let warnings = near_misses(&Document::parse("f", text).unwrap());
        let hints: Vec<&str> = warnings.iter().map(|warning| warning.hints()[0].as_str()).collect();
        assert_eq!(hints, ["did you mean `{ranks}`?", "did you mean `{vars.n}`?"]);
        assert_eq!(warnings[1].location().unwrap().line, 2);
    }
}
