//! Escapes text for HTML, SVG, XML and Markdown.

use crate::diagnostic::text::{one_line, printable};

/// Escapes an element's content or a quoted attribute. XML cannot hold control characters at all.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in printable(text).chars() {
        match c {
            '&' => escaped += "&amp;",
            '<' => escaped += "&lt;",
            '>' => escaped += "&gt;",
            '"' => escaped += "&quot;",
            '\u{fffe}' | '\u{ffff}' => escaped.push(char::REPLACEMENT_CHARACTER),
            _ => escaped.push(c),
        }
    }
    escaped
}

/// Escapes a cell of a Markdown table.
pub fn markdown(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in escape(&one_line(text)).chars() {
        if "\\`*_[]|~$!@".contains(c) {
            escaped.push('\\');
        }
        escaped.push(c);
    }
    // GitHub makes links of bare addresses.
    escaped.replace("://", "\\://").replace("www.", "www\\.")
}
