//! Names the cause of a failure from its log, with the catalogue in `data/failures/`.

mod catalogue;
mod choose;
pub mod foreign;
mod prefilter;
mod run;
mod scan;
#[cfg(test)]
mod tests;
mod wording;

use std::io::Read;
use std::ops::Range;
use std::path::Path;

use serde::Serialize;

use crate::diagnostic::console::STRONG;
use crate::diagnostic::text::{self, one_line};
use crate::diagnostic::{Context, Error, Finding, Location, Result, Severity};
use crate::site::Site;
pub use run::run;
use scan::Hit;

/// A known failure that a log shows, with its fix.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Cause {
    /// The log, as it was named; empty for text that is in no file.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub file: String,
    /// The first line that shows it, counted from 1.
    pub line: usize,
    /// That line, without colour codes, and shortened if it is very long.
    pub text: String,
    #[serde(skip)]
    columns: Range<usize>,
    /// The name of its entry in the catalogue.
    pub name: String,
    pub cause: String,
    pub fix: String,
    /// How many lines show it, as when every rank prints the same.
    pub count: u64,
    /// The rule of `sortie check` that can find it before the queue.
    pub rule: Option<String>,
}

/// An error and the lines around it.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Excerpt {
    pub file: String,
    pub line: usize,
    pub text: String,
    /// The surrounding lines with their numbers, the error's own line among them.
    #[serde(skip)]
    pub lines: Vec<(usize, String)>,
}

/// What one pass over a log has found.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Explanation {
    /// The known causes, the likeliest first.
    pub causes: Vec<Cause>,
    /// The first real error, whether or not the catalogue knows it.
    pub first_error: Option<Excerpt>,
}

/// Reads a log of any size. With a `site`, the fixes name its partitions, GPUs and modules.
pub fn file(path: &Path, site: Option<&Site>) -> Result<Explanation> {
    stream(&path.to_string_lossy(), crate::host::files::open(path)?, site)
}

/// The causes in a program's output, such as the refusal of `sbatch`.
pub fn text(text: &str, site: Option<&Site>) -> Vec<Cause> {
    explanation("", &scan::scan(text.as_bytes(), 1).unwrap_or_default(), site).causes
}

pub fn stream(name: &str, mut log: impl Read, site: Option<&Site>) -> Result<Explanation> {
    let mut read = || {
        let mut start = Vec::new();
        log.by_ref().take(8).read_to_end(&mut start)?;
        refuse_other_formats(&start)?;
        let start = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&start);
        Ok::<_, Error>(scan::scan(start.chain(&mut log), 1)?)
    };
    Ok(explanation(name, &read().context(|| format!("cannot read {name}"))?, site))
}

/// Refuses formats in which no pattern could match, so that the log would look healthy.
fn refuse_other_formats(start: &[u8]) -> Result<()> {
    let (what, command) = match start {
        [0x1f, 0x8b, ..] => ("compressed", "zcat"),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => ("compressed", "xzcat"),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => ("compressed", "zstdcat"),
        [b'B', b'Z', b'h', _, b'1', b'A', ..] => ("compressed", "bzcat"),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => ("UTF-16 text", "iconv -f UTF-16 -t UTF-8"),
        [0x7f, b'E', b'L', b'F', ..] => {
            let error = Error::new("it is a binary, not a log");
            return Err(error.hint("name the job's output; `sortie inspect` reads binaries"));
        }
        _ => return Ok(()),
    };
    Err(error!("it is {what}").hint(format!("run `{command} FILE | sortie explain -`")))
}

fn explanation(file: &str, hits: &[Hit], site: Option<&Site>) -> Explanation {
    let excerpt = |hit: &Hit| Excerpt {
        file: file.into(),
        line: hit.line,
        text: hit.text.clone(),
        lines: hit.context.clone(),
    };
    Explanation {
        causes: choose::causes(hits).into_iter().map(|hit| Cause::new(file, hit, site)).collect(),
        first_error: choose::first_error(hits).map(excerpt),
    }
}

/// Adds to `error` a hint for each known cause in the output that it quotes.
pub fn with_causes(error: Error, site: &Site) -> Error {
    let causes = text(error.quoted().unwrap_or_default(), Some(site));
    causes.iter().map(Cause::as_hint).fold(error, Error::hint)
}

impl Cause {
    /// Joins the cause and its fix into a hint for an error.
    pub fn as_hint(&self) -> String {
        format!("{}: {}", self.cause.trim_end_matches('.'), self.fix)
    }

    fn new(file: &str, hit: &Hit, site: Option<&Site>) -> Self {
        let entry = hit.entry;
        let captured = |name: &str| {
            let found = hit.captured.iter().find(|(own, _)| own == name);
            Some(found.map(|(_, value)| value.clone()).unwrap_or_default())
        };
        let filled = |template| wording::fill(template, captured).unwrap_or_default();
        let for_site = site
            .and_then(|site| wording::fill(&entry.site_fix, |name| wording::site_fact(site, name)));
        Self {
            file: file.into(),
            line: hit.line,
            text: hit.text.clone(),
            columns: hit.columns.clone(),
            name: entry.name.clone(),
            cause: filled(&entry.cause),
            fix: format!("{} {}", filled(&entry.fix), for_site.unwrap_or_default()).trim().into(),
            count: hit.count,
            rule: entry.rule.clone(),
        }
    }

    /// Renders the cause as a compiler shows an error, in colour and without a last line break.
    pub fn render(&self) -> String {
        self.render_as(Severity::Error, &self.cause)
    }

    fn render_as(&self, severity: Severity, title: &str) -> String {
        let title = match self.count {
            1 => title.into(),
            count => format!("{title} ({} like this)", text::count(count, "line")),
        };
        let place = Location {
            file: if self.file.is_empty() { "output".into() } else { self.file.clone() },
            line: self.line,
            text: self.text.clone(),
            columns: self.columns.clone(),
        };
        Finding::new(&self.name, severity, title, &self.fix).at(place).render()
    }
}

impl Excerpt {
    /// Renders the lines in colour, without a last line break.
    pub fn render(&self) -> String {
        let width = self.lines.last().map_or(0, |(number, _)| number.to_string().len());
        let lines = self.lines.iter().map(|(number, line)| {
            let line = one_line(&line.replace('\t', "    ")).into_owned();
            match *number == self.line {
                true => format!("\n{STRONG}> {number:width$} | {line}{STRONG:#}"),
                false => format!("\n  {number:width$} | {line}"),
            }
        });
        format!("{}:{}", one_line(&self.file), self.line) + &lines.collect::<String>()
    }
}

impl Explanation {
    /// Renders the causes or else the first error, in colour and without a last line break. Returns
    /// `None` when the log shows neither.
    pub fn render(&self) -> Option<String> {
        let Some((first, others)) = self.causes.split_first() else {
            let excerpt = self.first_error.as_ref()?.render();
            return Some(format!("No known cause. The first sign of an error is at {excerpt}"));
        };
        let others = others
            .iter()
            .map(|cause| cause.render_as(Severity::Note, &format!("Also: {}", cause.cause)));
        let mut parts: Vec<String> = [first.render()].into_iter().chain(others).collect();
        if let Some(unknown) = &self.first_error
            && (unknown.line < first.line || unknown.file != first.file)
        {
            parts.push(format!("An error that is not known stands at {}", unknown.render()));
        }
        Some(parts.join("\n\n"))
    }
}
