//! The one renderer of errors and findings.

use annotate_snippets::{AnnotationKind, Group, Level, Patch, Renderer, Snippet};

use super::text::printable;
use super::{Location, Severity};

/// The parts of an error or a finding that are shown.
pub(super) struct Diagnostic<'a> {
    pub severity: Severity,
    pub id: Option<&'a str>,
    pub title: &'a str,
    pub location: Option<&'a Location>,
    pub quoted: Option<&'a str>,
    pub hints: &'a [String],
    pub corrected: Option<&'a str>,
}

impl Diagnostic<'_> {
    pub fn render(&self) -> String {
        let level = match self.severity {
            Severity::Error => Level::ERROR,
            Severity::Warning => Level::WARNING,
            Severity::Note => Level::NOTE,
        };
        let mut title = level.primary_title(printable(self.title));
        if let Some(id) = self.id {
            title = title.id(id);
        }
        let mut group = Group::with_title(title);
        if let Some(place) = self.location {
            let span = AnnotationKind::Primary.span(place.columns.clone());
            group = group.element(line_of(place).path(printable(&place.file)).annotation(span));
        }
        if let Some(quoted) = self.quoted {
            group = group.element(Level::NOTE.with_name("output").message(printable(quoted)));
        }
        let hints = self.hints.iter().filter(|hint| !hint.is_empty());
        let mut groups =
            vec![group.elements(hints.map(|hint| Level::HELP.message(printable(hint))))];
        if let (Some(place), Some(corrected)) = (self.location, self.corrected) {
            let patched = line_of(place).patch(Patch::new(0..place.text.len(), corrected));
            groups.push(Level::HELP.secondary_title("write it as").element(patched));
        }
        Renderer::styled().render(&groups)
    }
}

fn line_of<T: Clone>(place: &Location) -> Snippet<'_, T> {
    Snippet::source(&place.text).line_start(place.line)
}
