//! Joins the notes on what was not checked, of which a script draws several away from its cluster.

use indexmap::IndexMap;

use super::Rule;
use crate::diagnostic::{Finding, Severity};

/// The most subjects that the line names, and the most lines of each.
const MOST_NAMED: usize = 8;

/// Puts one note, without a place or a fix, at the end of `findings` in place of them all.
pub fn fold_unchecked(findings: &mut Vec<Finding>, script: &str) {
    let rule = Rule::NotChecked.as_str();
    let mut subjects: IndexMap<String, Vec<String>> = IndexMap::new();
    for note in findings.extract_if(.., |it| it.rule == rule) {
        let line = note.line.filter(|_| note.file.as_deref() == Some(script));
        subjects.entry(note.message).or_default().extend(line.map(|it| it.to_string()));
    }
    let describe = |(subject, lines): (&String, &Vec<String>)| match lines.len() {
        0 => subject.clone(),
        1 => format!("{subject} (line {})", lines[0]),
        _ => format!("{subject} (lines {})", shortened(lines, ", ")),
    };
    if !subjects.is_empty() {
        let subjects = shortened(&Vec::from_iter(subjects.iter().map(describe)), "; ");
        findings.push(Finding::new(rule, Severity::Note, subjects, ""));
    }
}

fn shortened(items: &[String], separator: &str) -> String {
    let more = if items.len() > MOST_NAMED { " and more" } else { "" };
    items[..items.len().min(MOST_NAMED)].join(separator) + more
}
