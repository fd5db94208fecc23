//! A place in a file that a person wrote.

use std::ops::Range;

/// A span within one line of a file, with the line's text so that it can be shown.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Location {
    pub file: String,
    /// The number of the line, counted from 1.
    pub line: usize,
    /// That line, without its ending.
    pub text: String,
    /// The bytes of `text` to underline.
    pub columns: Range<usize>,
}

impl Location {
    /// Locates the bytes `span` of `source`. A span of several lines is cut to its first line.
    pub fn in_source(file: &str, source: &str, span: Range<usize>) -> Self {
        let start = source.floor_char_boundary(span.start);
        let line_start = source[..start].rfind('\n').map_or(0, |newline| newline + 1);
        let text = source[line_start..].lines().next().unwrap_or_default();
        let column = |offset: usize| text.floor_char_boundary(offset - line_start);
        Self {
            file: file.to_owned(),
            line: source[..line_start].matches('\n').count() + 1,
            text: text.to_owned(),
            columns: column(start)..column(span.end.max(start)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_line_under_crlf_and_accents() {
        let location = Location::in_source("f", "é = 1\r\nkey = é\r\n", 14..99);
        assert_eq!((location.line, location.text.as_str()), (2, "key = é"));
        assert_eq!(&location.text[location.columns], "é");
    }
}
