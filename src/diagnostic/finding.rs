//! The findings of the rules of `check`.

use serde::{Deserialize, Serialize};

use super::{Location, keywords, render};

keywords! {
    /// How serious a finding is, ordered from the mildest.
    pub enum Severity as "severity" {
        Note = "note",
        Warning = "warning",
        Error = "error",
    }
}

/// One problem that a rule found in a script or a recipe, and how to fix it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub rule: String,
    pub severity: Severity,
    pub file: Option<String>,
    pub line: Option<usize>,
    pub message: String,
    pub fix: String,
    /// The line as it should read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub corrected: Option<String>,
    #[serde(skip)]
    location: Option<Location>,
}

impl Finding {
    pub fn new(
        rule: &str,
        severity: Severity,
        message: impl Into<String>,
        fix: impl Into<String>,
    ) -> Self {
        Self {
            rule: rule.to_owned(),
            severity,
            file: None,
            line: None,
            message: message.into(),
            fix: fix.into(),
            corrected: None,
            location: None,
        }
    }

    pub fn at(mut self, location: impl Into<Option<Location>>) -> Self {
        self.location = location.into();
        self.file = self.location.as_ref().map(|place| place.file.clone());
        self.line = self.location.as_ref().map(|place| place.line);
        self
    }

    pub fn location(&self) -> Option<&Location> {
        self.location.as_ref()
    }

    /// Renders the finding as a compiler would show it, with colour codes.
    pub fn render(&self) -> String {
        self.render_with(std::slice::from_ref(&self.fix))
    }

    /// Renders the finding with `hints` in place of its fix.
    pub fn render_with(&self, hints: &[String]) -> String {
        render::Diagnostic {
            severity: self.severity,
            id: Some(&self.rule),
            title: &self.message,
            location: self.location.as_ref(),
            quoted: None,
            hints,
            corrected: self.corrected.as_deref(),
        }
        .render()
    }
}
