//! Comments that allow a rule: `# sortie: allow far-gpu, shared-core`.

use super::Rule;
use super::bash::Source;
use crate::diagnostic::{Finding, Severity};

/// Removes the findings that comments allow. A comment alone on its line holds for the whole script, and
/// one after other text for that line.
pub fn by_comments(source: &std::rc::Rc<Source>, findings: &mut Vec<Finding>) {
    for (offset, _) in source.text.match_indices("sortie").take(1000) {
        let line = source.line_around(offset);
        let Some(before) = source.text[line.start..offset].trim_end().strip_suffix('#') else {
            continue;
        };
        let after = source.text[offset + "sortie".len()..line.end].trim_start_matches([':', ' ']);
        let Some(names) = after.strip_prefix("allow") else { continue };
        let here = source.place(offset..line.end).location();
        let everywhere = before.trim_start_matches([' ', '\t', '#']).is_empty();
        let names =
            names.split([' ', ',', '=', ':', '(', ')', '\t']).filter(|name| !name.is_empty());
        for (position, name) in names.enumerate() {
            match name.parse::<Rule>() {
                Ok(rule) => findings.retain(|finding| {
                    let is_here = finding.line == Some(here.line)
                        && finding.file.as_ref() == Some(&here.file);
                    finding.rule != rule.as_str() || !(everywhere || is_here)
                }),
                // Words after the names of the rules are free text that gives the reason.
                Err(_) if position > 0 => break,
                Err(error) => {
                    let (rule, fix) = (Rule::NotChecked.as_str(), error.hints().concat());
                    let finding = Finding::new(rule, Severity::Note, error.message(), fix);
                    findings.push(finding.at(here.clone()));
                }
            }
        }
    }
}

/// Whether a comment on a line of its own allows `rule` in the script `text`.
pub fn is_allowed_throughout(text: &str, rule: Rule) -> bool {
    let mut findings = vec![Finding::new(rule.as_str(), Severity::Note, "", "")];
    by_comments(&Source::file("", text.to_owned()), &mut findings);
    findings.iter().all(|finding| finding.rule != rule.as_str())
}
