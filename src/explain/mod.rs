//! Names the cause of a failure from its log, with the catalogue in `data/failures/`.

mod candidates;
mod catalogue;
mod cause;
mod choose;
mod condition;
mod evidence;
mod failure;
pub mod foreign;
mod lines;
mod parts;
mod run;
mod scan;
mod search;
mod spread;
#[cfg(test)]
mod tests;
mod wording;

use std::io::Read;
use std::path::Path;

use serde::Serialize;

use crate::diagnostic::console::STRONG;
use crate::diagnostic::text::one_line;
use crate::diagnostic::{Context, Error, Result, Severity};
use crate::site::Site;
use catalogue::LineRole;
pub use cause::{Cause, Confidence};
use evidence::{Evidence, JobResult};
pub use run::run;
use scan::{Hit, Scanned};

/// A longer list of causes would be no answer.
pub const MOST_CAUSES: usize = 3;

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
    /// An error of no known cause that stands after the causes, and may be what ended the job.
    pub last_error: Option<Excerpt>,
}

/// Reads a log of any size. With a `site`, the fixes name its partitions, GPUs and modules.
pub fn file(path: &Path, site: Option<&Site>) -> Result<Explanation> {
    of_file(path, &Evidence::default(), site)
}

/// Reads the log of a program that is known to have failed.
pub fn of_failure(path: &Path, site: Option<&Site>) -> Result<Explanation> {
    of_file(path, &Evidence::of_failure(), site)
}

fn of_file(path: &Path, evidence: &Evidence, site: Option<&Site>) -> Result<Explanation> {
    let name = path.to_string_lossy();
    Ok(explanation(&name, &scan_whole(&name, crate::host::files::open(path)?)?, evidence, site))
}

/// The causes in the output of a program that has failed, such as the refusal of `sbatch`.
pub fn text(text: &str, site: Option<&Site>) -> Vec<Cause> {
    of_text("", text, &Evidence::of_failure(), site)
}

fn of_text(name: &str, text: &str, evidence: &Evidence, site: Option<&Site>) -> Vec<Cause> {
    explanation(name, &scan::scan(text.as_bytes(), 1).unwrap_or_default(), evidence, site).causes
}

pub fn stream(name: &str, log: impl Read, site: Option<&Site>) -> Result<Explanation> {
    Ok(explanation(name, &scan_whole(name, log)?, &Evidence::default(), site))
}

fn scan_whole(name: &str, mut log: impl Read) -> Result<Scanned> {
    let mut read = || {
        let mut start = Vec::new();
        log.by_ref().take(8).read_to_end(&mut start)?;
        refuse_other_formats(&start)?;
        let start = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&start);
        Ok::<_, Error>(scan::scan(start.chain(&mut log), 1)?)
    };
    read().context(|| format!("cannot read {name}"))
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

fn explanation(
    file: &str,
    scanned: &Scanned,
    evidence: &Evidence,
    site: Option<&Site>,
) -> Explanation {
    let excerpt = |hit: &Hit| Excerpt {
        file: file.into(),
        line: hit.line,
        text: hit.text.clone(),
        lines: hit.context.clone(),
    };
    let choice = choose::choose(scanned, evidence);
    let causes = choice.failures.iter().flat_map(|failure| {
        failure.candidates.iter().map(move |candidate| Cause::new(file, failure, candidate, site))
    });
    Explanation {
        causes: causes.collect(),
        first_error: choice.first_error.map(excerpt),
        last_error: choice.last_error.map(excerpt),
    }
}

/// Adds to `error` a hint for each known cause in the output that it quotes.
pub fn with_causes(error: Error, site: &Site) -> Error {
    let causes = text(error.quoted().unwrap_or_default(), Some(site));
    causes.iter().map(Cause::as_hint).fold(error, Error::hint)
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
    fn of(causes: Vec<Cause>) -> Self {
        Self { causes, ..Self::default() }
    }

    /// Renders the first error and the causes, in colour and without a last line break. Returns
    /// `None` when the log shows neither.
    pub fn render(&self) -> Option<String> {
        self.render_failures(usize::MAX).or_else(|| {
            let excerpt = self.first_error.as_ref()?.render();
            Some(format!("No known cause. The first sign of an error is at {excerpt}"))
        })
    }

    /// Renders the failures up to the first that is no slip, if any has a cause.
    pub fn render_first(&self) -> Option<String> {
        let slips = self.causes.chunk_by(Cause::shares_line).take_while(|own| own[0].is_slip);
        self.render_failures(slips.count() + 1)
    }

    fn render_failures(&self, most: usize) -> Option<String> {
        let mut failures = self.causes.chunk_by(Cause::shares_line).take(most);
        let first = cause::render(failures.next()?, Severity::Error, "");
        let others = failures.map(|causes| cause::render(causes, Severity::Note, "Also: "));
        let unknown = |which: &str, error: Option<&Excerpt>| {
            Some(format!("{which} has no known cause. It is at {}", error?.render()))
        };
        let before = unknown("The first error", self.unknown_first_error());
        let after = unknown("The job went on, and its last error", self.last_error.as_ref());
        Some(
            Vec::from_iter(before.into_iter().chain([first]).chain(others).chain(after))
                .join("\n\n"),
        )
    }

    /// The cause of the first failure that has one, or the candidates for it.
    pub fn first_causes(&self) -> &[Cause] {
        self.causes.chunk_by(Cause::shares_line).next().unwrap_or_default()
    }

    /// The first error, if none of the causes is for it and none stands before it.
    pub fn unknown_first_error(&self) -> Option<&Excerpt> {
        self.first_error.as_ref().filter(|error| {
            !self.causes.iter().any(|it| it.file == error.file && it.line <= error.line)
        })
    }

    /// Adds the causes from another source, without naming one twice.
    fn absorb(&mut self, mut other: Self) {
        other.causes.retain(|new| self.causes.iter().all(|old| old.name != new.name));
        self.causes.append(&mut other.causes);
        self.first_error = self.first_error.take().or(other.first_error);
        self.last_error = self.last_error.take().or(other.last_error);
    }

    /// Adds what another stream of the job shows. Nothing tells which of the two wrote first, so the
    /// one with the more telling failure leads, and leaves a place to the other.
    fn join(&mut self, mut other: Self) {
        let rank = |it: &Self| {
            let rank =
                |it: &Cause| (it.is_slip, it.role != LineRole::Cause, it.role != LineRole::Wait);
            it.causes.iter().map(rank).min().unwrap_or((true, true, true))
        };
        if rank(&other) < rank(self) || self.causes.is_empty() && !other.causes.is_empty() {
            std::mem::swap(self, &mut other);
        }
        if other.causes.is_empty()
            && self.causes.iter().all(|it| it.is_slip)
            && !self.causes.is_empty()
        {
            other.last_error = other.first_error.clone();
        }
        for cause in other.causes.iter_mut().filter(|_| !self.causes.iter().all(|it| it.is_slip)) {
            cause.confidence = cause.confidence.lower();
        }
        if other.causes.first().is_some_and(|it| it.role != LineRole::Doubt) {
            self.causes.truncate(MOST_CAUSES - 1);
        }
        self.absorb(other);
    }

    /// Completes the explanation of a job: cuts the list of causes, or fills an empty one from its script.
    fn finish(mut self, evidence: &Evidence) -> Self {
        let is_unexplained = self.causes.is_empty() && evidence.result == JobResult::Failed;
        for error in evidence.errors.iter().filter(|_| is_unexplained) {
            let Some(place) = error.location() else { continue };
            let [text, cause, fix] = [&place.text, &error.message, &error.fix]
                .map(|text| crate::host::secrets::mask(text).into_owned());
            let told = Cause::told(place.file.clone(), text, &error.rule, cause, fix);
            let (line, rule) = (place.line, Some(error.rule.clone()));
            self.causes.push(Cause { line, rule, confidence: Confidence::Possible, ..told });
        }
        self.causes.truncate(MOST_CAUSES);
        self
    }
}
