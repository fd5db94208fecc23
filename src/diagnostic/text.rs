//! Small pieces of wording.

use std::borrow::Cow;

/// Escapes control characters except line breaks and tabs, so that `text` cannot drive a terminal.
pub fn printable(text: &str) -> Cow<'_, str> {
    escape(text, |c| controls_display(c) && c != '\n' && c != '\t')
}

/// As `printable`, for a place that has room for one line only.
pub fn one_line(text: &str) -> Cow<'_, str> {
    escape(text, controls_display)
}

/// The marks that reverse the direction of text count too, since they make a line read as another.
fn controls_display(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escape(text: &str, must_escape: impl Fn(char) -> bool) -> Cow<'_, str> {
    // Most texts are plain ASCII, which is quicker to tell by bytes.
    if text.bytes().all(|byte| matches!(byte, b' '..=b'~')) || !text.contains(&must_escape) {
        return Cow::Borrowed(text);
    }
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        match must_escape(c) {
            true => escaped.extend(c.escape_default()),
            false => escaped.push(c),
        }
    }
    Cow::Owned(escaped)
}

/// Cuts `text` after `most` characters, and marks the cut with three dots.
pub fn shortened(text: &str, most: usize) -> String {
    match text.char_indices().nth(most) {
        Some((cut, _)) => format!("{}...", &text[..cut]),
        None => text.to_owned(),
    }
}

/// Puts a number before its noun, as in "1 rank" and "8 ranks".
pub fn count(number: impl TryInto<u64>, noun: &str) -> String {
    let number = number.try_into().unwrap_or(u64::MAX);
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Joins the items as in "`a`, `b`, `c`".
pub fn quoted_list<S: AsRef<str>>(items: impl IntoIterator<Item = S>) -> String {
    items.into_iter().map(|item| format!("`{}`", item.as_ref())).collect::<Vec<_>>().join(", ")
}

/// A short form of `name` that is safe as a file's name, and to type.
pub fn slug(name: &str) -> String {
    let safe = |c: char| if c.is_ascii_alphanumeric() || "_.-".contains(c) { c } else { '_' };
    let slug: String = name.trim_start_matches(['.', '-']).chars().take(40).map(safe).collect();
    if slug.is_empty() { "_".into() } else { slug }
}
