//! The one error type: what failed, where, and what to do next.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Finding, Location, Severity, render, suggestion};

/// Makes an `Error` whose message is formatted as by `format!`.
macro_rules! error {
    ($($message:tt)+) => { $crate::diagnostic::Error::new(format!($($message)+)) };
}

/// The result of anything in sortie that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure as the user sees it. It can be stored, to pass it from one process to another.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Error(Box<Parts>);

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
struct Parts {
    message: String,
    location: Option<Location>,
    #[serde(rename = "output")]
    quoted: Option<String>,
    hints: Vec<String>,
    #[serde(skip)]
    rule: Option<&'static str>,
    #[serde(skip)]
    findings: Vec<Finding>,
    #[serde(skip)]
    value: Option<String>,
    #[serde(skip)]
    lacks_room: bool,
}

impl Error {
    pub fn new(message: impl Into<String>) -> Self {
        Self(Box::new(Parts { message: message.into(), ..Parts::default() }))
    }

    /// Makes the error "unknown KIND `name`", with the nearest valid name or the list of them.
    pub fn unknown<S: AsRef<str>>(
        kind: &str,
        name: &str,
        valid: impl IntoIterator<Item = S>,
    ) -> Self {
        let mut error = Self::new(format!("unknown {kind} `{name}`")).about(name);
        error.0.hints.extend(suggestion(name, valid));
        error
    }

    /// Adds advice on what to do next.
    pub fn hint(mut self, hint: impl Into<String>) -> Self {
        self.0.hints.push(hint.into());
        self
    }

    /// Sets the place, unless a more precise caller already has.
    pub fn at(mut self, location: impl Into<Option<Location>>) -> Self {
        self.0.location = self.0.location.take().or(location.into());
        self
    }

    /// Attaches the output of another program.
    pub fn quoting(mut self, output: impl AsRef<str>) -> Self {
        let output = output.as_ref().trim();
        self.0.quoted = (!output.is_empty()).then(|| output.to_owned());
        self
    }

    /// Puts what was being attempted in front of the message.
    pub fn within(mut self, attempt: impl fmt::Display) -> Self {
        self.0.message = format!("{attempt}: {}", self.0.message);
        self
    }

    /// Names the rule under which `check` reports this error as a finding.
    pub fn breaking(mut self, rule: &'static str) -> Self {
        self.0.rule = Some(rule);
        self
    }

    pub fn as_finding(&self) -> Option<Finding> {
        let finding =
            Finding::new(self.0.rule?, Severity::Error, self.message(), self.hints().join("; "));
        Some(finding.at(self.0.location.clone()))
    }

    /// Marks this as the outcome of a check, whose `findings` have been shown.
    pub fn for_findings(mut self, findings: Vec<Finding>) -> Self {
        self.0.findings = findings;
        self
    }

    pub fn findings(&self) -> &[Finding] {
        &self.0.findings
    }

    /// Names the value that is refused, so that a caller can find where the user wrote it.
    pub fn about(mut self, value: impl Into<String>) -> Self {
        self.0.value = Some(value.into());
        self
    }

    pub fn value(&self) -> Option<&str> {
        self.0.value.as_deref()
    }

    /// Whether a disk or a quota was full.
    pub fn lacks_room(&self) -> bool {
        self.0.lacks_room
    }

    pub fn message(&self) -> &str {
        &self.0.message
    }

    pub fn location(&self) -> Option<&Location> {
        self.0.location.as_ref()
    }

    pub fn quoted(&self) -> Option<&str> {
        self.0.quoted.as_deref()
    }

    pub fn hints(&self) -> &[String] {
        &self.0.hints
    }

    /// Renders the error as a compiler would show it, with colour codes.
    pub fn render(&self, severity: Severity) -> String {
        render::Diagnostic {
            severity,
            id: None,
            title: self.message(),
            location: self.location(),
            quoted: self.quoted(),
            hints: self.hints(),
            corrected: None,
        }
        .render()
    }
}

/// The error on one line. Serde's errors can hold only text, so `host::Document` splits the hints off
/// this line again.
impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message())?;
        self.hints().iter().try_for_each(|hint| write!(f, "; hint: {hint}"))
    }
}

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        use std::io::ErrorKind::*;
        let mut converted = Self::new(error.to_string());
        converted.0.lacks_room = matches!(error.kind(), StorageFull | QuotaExceeded);
        match error.kind() {
            _ if converted.lacks_room() => converted
                .hint("free some space (`sortie clean`), or move the store and the runs with `sortie config`"),
            ReadOnlyFilesystem => converted
                .hint("choose a folder that you can write to; SORTIE_HOME moves all of sortie's"),
            _ => converted,
        }
    }
}

/// Drops an error that the caller can do without.
pub trait OkOrLog<T> {
    /// As `Result::ok`, but `-v` shows the error and the place that ignored it.
    fn ok_or_log(self) -> Option<T>;
}

impl<T, E: fmt::Display> OkOrLog<T> for Result<T, E> {
    #[track_caller]
    fn ok_or_log(self) -> Option<T> {
        let place = std::panic::Location::caller();
        self.inspect_err(|error| log::debug!("ignored at {place}: {error}")).ok()
    }
}

/// Adds to an error what was being attempted.
pub trait Context<T> {
    fn context(self, attempt: impl FnOnce() -> String) -> Result<T>;
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    fn context(self, attempt: impl FnOnce() -> String) -> Result<T> {
        self.map_err(|error| error.into().within(attempt()))
    }
}
