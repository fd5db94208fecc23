//! The blanks of a template, which a person or a program fills in before submitting.

use std::ops::Range;

use super::bash::{SOMETHING, is_known};

/// Finds the blanks that bash would not read as one word: `<project id>`, `{{ nodes }}` and `{% if gpu
/// %}`.
pub fn in_brackets(script: &str) -> Vec<Range<usize>> {
    let blank = |(start, _)| {
        let inside = script[start + 1..].split(['>', '<', '\n']).next()?;
        let is_name = inside.starts_with(char::is_alphabetic)
            && !inside.ends_with(' ')
            && inside.len() <= 80
            && inside.chars().all(|c| c.is_alphanumeric() || " _-.,:@/'".contains(c));
        let end = start + inside.len() + 2;
        let after = script.get(end - 1..)?.strip_prefix('>')?;
        // `app <in.txt>out.txt` and `app <in 2>&1` really are redirections.
        let redirects = after.starts_with(['&', '>'])
            || (after.starts_with(char::is_alphanumeric) && script[..start].ends_with(' '));
        let is_descriptor = inside.ends_with(" 1") || inside.ends_with(" 2");
        (is_name && !redirects && !is_descriptor && !script[..start].ends_with('<'))
            .then_some(start..end)
    };
    let braced = |(start, _): (usize, &str)| {
        let near = &script[start..script.floor_char_boundary(start + 200)];
        let close =
            if near.starts_with("{{") { "}}" } else { near.starts_with("{%").then_some("%}")? };
        let length =
            near.lines().next()?[2..].find(close).filter(|_| !script[..start].ends_with('$'))?;
        Some(start..start + length + 4)
    };
    let mut blanks: Vec<_> = script.match_indices('<').filter_map(blank).collect();
    blanks.extend(script.match_indices('{').filter_map(braced));
    blanks.sort_by_key(|blank| blank.start);
    blanks.dedup_by(|later, earlier| later.start < earlier.end);
    blanks
}

/// Returns `script` with each blank replaced by an unknown word of the same length in bytes.
pub fn hide(script: &str, blanks: &[Range<usize>]) -> String {
    let mut hidden = script.to_owned();
    for blank in blanks {
        let mut word =
            if blank.len() >= SOMETHING.len_utf8() { SOMETHING.into() } else { String::new() };
        if script[blank.start..].starts_with("{%")
            && script[..blank.start].trim_end_matches(' ').ends_with('\n')
        {
            word = "#".into();
        }
        word += &"X".repeat(blank.len() - word.len());
        hidden.replace_range(blank.clone(), &word);
    }
    hidden
}

/// Whether a directive's value is a blank, such as `project_46XXXXXXX`, `{{nodes}}` or `YOUR_ACCOUNT`.
pub fn is_blank(option: &str, value: &str) -> bool {
    let lower = value.to_lowercase();
    let is_enclosed = |open: &str, close: &str| {
        let parts = value.split_once(open);
        parts.is_some_and(|(before, rest)| !before.ends_with('$') && rest.contains(close))
    };
    let free_text = [
        "job-name",
        "output",
        "error",
        "comment",
        "mail-user",
        "nodelist",
        "exclude",
        "constraint",
    ];
    let words = ["xxx", "your", "???", "...", "%s", "%d", "%(", "todo", "changeme", "placeholder"];
    let delimiters = [("@", "@"), ("__", "__"), ("%", "%"), ("[", "]")];
    let looks_unfilled = words.iter().any(|word| lower.contains(word))
        || delimiters
            .iter()
            .any(|(open, close)| value.starts_with(open) && is_enclosed(open, close))
        || is_in_capitals(option, value);
    !is_known(value)
        || is_enclosed("{", "}")
        || is_enclosed("<", ">")
        || (looks_unfilled && !free_text.contains(&option))
}

/// Whether `value` is a word in capitals where a number or a partition belongs, for `sed` to replace.
fn is_in_capitals(option: &str, value: &str) -> bool {
    if value.is_empty() || !value.chars().all(|c| c.is_ascii_uppercase() || "_:".contains(c)) {
        return false;
    }
    let words = ["PARTITION", "QUEUE", "QOS", "ACCOUNT", "PROJECT"];
    match option {
        "partition" | "qos" | "account" => words.iter().any(|word| value.contains(word)),
        _ => crate::slurm::options::wanted_instead(option, value).is_some(),
    }
}
