//! A cause as it is shown, with its fix and with how sure it is.

use std::ops::Range;

use serde::Serialize;

use super::candidates::Candidate;
use super::catalogue::LineRole;
use super::failure::Failure;
use super::wording;
use crate::diagnostic::text::count;
use crate::diagnostic::{Finding, Location, Severity, keywords};
use crate::site::Site;

keywords! {
    /// How sure a cause is.
    #[derive(Default)]
    pub enum Confidence as "confidence" {
        /// It is one of several that fit.
        Possible = "possible",
        /// It is the usual cause of the message, or evidence speaks for it.
        #[default]
        Likely = "likely",
        /// The line, or Slurm, proves it.
        Certain = "certain",
    }
}

impl Confidence {
    pub(super) fn lower(self) -> Self {
        if self == Self::Certain { Self::Likely } else { Self::Possible }
    }
}

/// A cause of a failure that a log shows, with its fix.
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
    pub(super) columns: Range<usize>,
    #[serde(skip)]
    pub(super) role: LineRole,
    /// Whether scripts often go on after its line.
    #[serde(skip)]
    pub(super) is_slip: bool,
    /// The name of its entry in the catalogue.
    pub name: String,
    pub cause: String,
    pub confidence: Confidence,
    /// What speaks for it beyond the words of the line.
    pub evidence: Vec<String>,
    /// What the line shows, where that has several causes.
    pub symptom: Option<String>,
    /// How to tell the causes of that symptom apart.
    pub test: Option<String>,
    pub fix: String,
    /// How many lines show it, as when every rank prints the same.
    pub count: u64,
    /// The rule of `sortie check` that can find it before the queue.
    pub rule: Option<String>,
}

impl Cause {
    pub(super) fn new(
        file: &str,
        failure: &Failure,
        candidate: &Candidate,
        site: Option<&Site>,
    ) -> Self {
        let (hit, entry) = (failure.hit, candidate.entry);
        let captured = |name: &str| {
            let found = hit.captured.iter().find(|(own, _)| own == name);
            Some(found.map(|(_, value)| value.clone()).unwrap_or_default())
        };
        let filled = |template: &String| wording::fill(template, captured).unwrap_or_default();
        let for_site = site
            .and_then(|site| wording::fill(&entry.site_fix, |name| wording::site_fact(site, name)));
        let head = if hit.entry.cause.is_empty() { failure.candidates[0].entry } else { hit.entry };
        Self {
            file: file.into(),
            line: hit.line,
            text: hit.text.clone(),
            columns: hit.columns.clone(),
            role: failure.role,
            is_slip: failure.is_slip(),
            name: entry.name.clone(),
            cause: filled(&entry.cause),
            confidence: candidate.confidence,
            evidence: candidate.evidence.clone(),
            symptom: head.symptom.as_ref().map(filled),
            test: head.test.as_ref().map(filled),
            fix: format!("{} {}", filled(&entry.fix), for_site.unwrap_or_default()).trim().into(),
            count: hit.spread.lines,
            rule: entry.rule.clone(),
        }
    }

    /// A cause that no entry of the catalogue gives, and that `text` of `file` proves.
    pub(super) fn told(file: String, text: String, name: &str, cause: String, fix: String) -> Self {
        Self {
            file,
            line: 1,
            columns: 0..text.len(),
            text,
            role: LineRole::Ending,
            is_slip: false,
            name: name.into(),
            cause,
            confidence: Confidence::Certain,
            evidence: Vec::new(),
            symptom: None,
            test: None,
            fix,
            count: 1,
            rule: None,
        }
    }

    /// The cause, after a word of doubt unless it is certain.
    pub fn qualified(&self) -> String {
        match self.confidence {
            Confidence::Certain => self.cause.clone(),
            Confidence::Likely => format!("Likely: {}", self.cause),
            Confidence::Possible => format!("Possible: {}", self.cause),
        }
    }

    /// Joins the cause and its fix into a hint for an error.
    pub fn as_hint(&self) -> String {
        format!("{}: {}", self.qualified().trim_end_matches('.'), self.fix)
    }

    fn reasons(&self) -> Option<String> {
        (!self.evidence.is_empty()).then(|| format!("Evidence: {}.", self.evidence.join("; ")))
    }

    /// Whether the two are causes of one line.
    pub(super) fn shares_line(&self, other: &Self) -> bool {
        (&self.file, self.line, &self.text) == (&other.file, other.line, &other.text)
    }
}

/// Renders the causes of one line as a compiler shows an error, in colour and without a last line break.
pub fn render(causes: &[Cause], severity: Severity, prefix: &str) -> String {
    let first = &causes[0];
    let in_full = |cause: &Cause| {
        let parts = [Some(cause.qualified()), cause.reasons(), Some(cause.fix.clone())];
        Vec::from_iter(parts.into_iter().flatten()).join(" ")
    };
    let (mut title, mut hints) = match &first.symptom {
        Some(symptom) if first.confidence == Confidence::Possible => {
            (format!("{prefix}Symptom: {symptom}"), Vec::from_iter(causes.iter().map(in_full)))
        }
        _ => {
            let own = first.reasons().into_iter().chain([first.fix.clone()]);
            (
                format!("{prefix}{}", first.qualified()),
                own.chain(causes[1..].iter().map(in_full)).collect(),
            )
        }
    };
    hints.extend(first.test.iter().map(|test| format!("To tell the causes apart: {test}")));
    if first.count > 1 {
        title += &format!(" ({} like this)", count(first.count, "line"));
    }
    let place = Location {
        file: if first.file.is_empty() { "output".into() } else { first.file.clone() },
        line: first.line,
        text: first.text.clone(),
        columns: first.columns.clone(),
    };
    Finding::new(&first.name, severity, title, "").at(place).render_with(&hints)
}
