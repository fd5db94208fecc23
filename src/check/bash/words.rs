//! Parses words: quotes and the expansions inside them.

use super::parser::{Parser, ends_word};
use super::syntax::{Parameter, Part, RawWord};

/// Longer operators come first.
const OPERATORS: [&str; 22] = [
    ":-", ":=", ":+", ":?", "##", "%%", "//", "/#", "/%", "^^", ",,", "-", "=", "+", "?", "#", "%",
    "/", "^", ",", ":", "@",
];

/// Where a word stands, which decides the characters that are special in it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum WordMode {
    None,
    Double,
    HereDocument,
    /// Brackets nest, and nothing ends the text inside them.
    Arithmetic,
    /// After `=~`, where parentheses nest.
    Regex,
}

impl<'a> Parser<'a> {
    pub fn word(&mut self) -> Option<RawWord> {
        let start = self.at;
        let parts = if self.sees_process_substitution() {
            self.at += 2;
            let commands = self.nested(Self::list).filter(|_| self.eat(")"))?;
            vec![Part::DoubleQuoted(vec![Part::Command(commands), Part::Unknown])]
        } else {
            self.parts(WordMode::None, ends_word)?
        };
        (self.at > start).then_some(RawWord { parts, span: start..self.at })
    }

    pub fn name(&mut self) -> &'a str {
        self.take_while(|c| c.is_ascii_alphanumeric() || c == '_')
    }

    /// Parses a subscript. Returns `Some(None)` if none comes next.
    pub fn index(&mut self) -> Option<Option<Vec<Part>>> {
        if !self.eat("[") {
            return Some(None);
        }
        self.parts(WordMode::Arithmetic, |c| c == ']').filter(|_| self.eat("]")).map(Some)
    }

    /// The parts up to the first character outside quotes that `ends` accepts.
    pub fn parts(&mut self, quoting: WordMode, ends: fn(char) -> bool) -> Option<Vec<Part>> {
        let in_quotes = matches!(quoting, WordMode::Double | WordMode::HereDocument);
        let mut parts = Vec::new();
        let mut open = 0usize;
        while let Some(c) = self.peek() {
            let opens = match quoting {
                WordMode::Arithmetic => c == '(' || c == '[',
                WordMode::Regex => c == '(',
                // An extended pattern, such as `!(*.log)`.
                WordMode::None => {
                    c == '('
                        && matches!(parts.last(), Some(Part::Bare(text)) if text.ends_with(['?', '*', '+', '@', '!']))
                }
                _ => false,
            };
            if open == 0 && !opens && ends(c) {
                break;
            }
            let start = self.at;
            let known = parts.len();
            self.at += c.len_utf8();
            let part = match c {
                '\\' => self.escape(quoting),
                '$' => self.nested(|parser| parser.dollar(start, in_quotes))?,
                '`' => Some(self.backquotes()?),
                '\'' if !in_quotes => Some(Part::Quoted(self.single_quoted()?.to_owned())),
                '"' if quoting != WordMode::HereDocument => Some(self.nested(Self::double_quoted)?),
                _ => {
                    let closes = c == ')' || (c == ']' && quoting == WordMode::Arithmetic);
                    open = (open + usize::from(opens)).saturating_sub(usize::from(closes));
                    if !c.is_ascii() && quoting != WordMode::HereDocument {
                        self.marks.foreign.push((start, in_quotes));
                    }
                    match parts.last_mut() {
                        Some(Part::Bare(text)) => text.push(c),
                        _ => parts.push(Part::Bare(c.into())),
                    }
                    None
                }
            };
            parts.extend(part);
            if parts.len() > known {
                self.count_part()?;
            }
        }
        Some(parts)
    }

    fn escape(&mut self, quoting: WordMode) -> Option<Part> {
        let escaped = self.peek().filter(|&c| match quoting {
            WordMode::Double => "$`\\\n\"".contains(c),
            WordMode::HereDocument => "$`\\\n".contains(c),
            _ => true,
        });
        let Some(c) = escaped else { return Some(Part::Quoted("\\".into())) };
        if c == ' ' || c == '\t' {
            self.marks.escaped_blanks.push(self.at - 1);
        }
        self.at += c.len_utf8();
        (c != '\n').then(|| Part::Quoted(c.into()))
    }

    fn single_quoted(&mut self) -> Option<&'a str> {
        let start = self.at;
        let text = self.take_while(|c| c != '\'');
        let foreign = text.char_indices().filter(|(_, c)| !c.is_ascii());
        self.marks.foreign.extend(foreign.map(|(offset, _)| (start + offset, true)));
        self.eat("'").then_some(text)
    }

    fn double_quoted(&mut self) -> Option<Part> {
        self.parts(WordMode::Double, |c| c == '"')
            .filter(|_| self.eat("\""))
            .map(Part::DoubleQuoted)
    }

    /// Where the first `quote` without a backslash before it stands.
    fn closing(&self, quote: char) -> Option<usize> {
        let mut escaped = false;
        let length = self.rest().find(|c| {
            let closes = c == quote && !escaped;
            escaped = c == '\\' && !escaped;
            closes
        })?;
        Some(self.at + length)
    }

    fn backquotes(&mut self) -> Option<Part> {
        let end = self.closing('`')?;
        // Backslashes mean something else in here, so their presence makes the text unknown.
        let plain = !self.text[self.at..end].replace("\\\n", "").replace("\\*", "").contains('\\');
        let commands = self.up_to(end, |parser| parser.nested(Self::list));
        self.at += 1;
        Some(commands.filter(|_| plain).map_or(Part::Unknown, Part::Command))
    }

    /// Parses the inside of `(( ))`. Two subshells that open together are left unread.
    pub fn double_parentheses(&mut self) -> Option<Vec<Part>> {
        let inside = self.rest().strip_prefix("((")?;
        let mut open = 1;
        let close = inside.find(|c| {
            open += i32::from(c == '(') - i32::from(c == ')');
            open == 0
        })?;
        inside[close..].starts_with("))").then_some(())?;
        self.at += 2;
        let end = self.at + close;
        let parts = self.up_to(end, |parser| parser.parts(WordMode::Arithmetic, |_| false));
        self.at += 2;
        Some(parts.unwrap_or_else(|| vec![Part::Unknown]))
    }

    /// Parses what follows the `$` at `start`. Returns `Some(None)` if the sign only opens a `$"..."`.
    fn dollar(&mut self, start: usize, in_quotes: bool) -> Option<Option<Part>> {
        let part = if let Some(parts) = self.double_parentheses() {
            Part::Arithmetic(parts)
        } else if self.eat("(") {
            Part::Command(self.list().filter(|_| self.eat(")"))?)
        } else if let Some(parts) = self.index()? {
            Part::Arithmetic(parts)
        } else if self.eat("{") {
            self.braced(start, in_quotes)?
        } else if !in_quotes && self.eat("'") {
            let end = self.closing('\'')?;
            let text = unescape(&self.text[self.at..end]);
            self.at = end + 1;
            Part::Quoted(text)
        } else if !in_quotes && self.peek() == Some('"') {
            return Some(None);
        } else {
            let digit = self.peek().is_some_and(|c| c.is_ascii_digit());
            match if digit { self.one_character() } else { self.parameter_name() } {
                "" => Part::Bare("$".into()),
                name => Part::Parameter(Box::new(Parameter {
                    name: name.to_owned(),
                    span: start..self.at,
                    ..Parameter::default()
                })),
            }
        };
        Some(Some(part))
    }

    fn one_character(&mut self) -> &'a str {
        self.at += 1;
        &self.text[self.at - 1..self.at]
    }

    fn parameter_name(&mut self) -> &'a str {
        match self.peek() {
            Some('@' | '*' | '#' | '?' | '$' | '!' | '-') => self.one_character(),
            _ => self.name(),
        }
    }

    fn braced(&mut self, start: usize, in_quotes: bool) -> Option<Part> {
        let prefix =
            self.peek().filter(|c| "#!".contains(*c) && !self.rest()[1..].starts_with('}'));
        self.at += usize::from(prefix.is_some());
        let name = self.parameter_name().to_owned();
        let index = self.index()?;
        let operator = OPERATORS.into_iter().find(|operator| self.eat(operator)).unwrap_or("");
        let (quoting, ends): (_, fn(char) -> bool) = match operator {
            ":" => (WordMode::Arithmetic, |c| c == ':' || c == '}'),
            "/" | "//" | "/#" | "/%" => (WordMode::None, |c| c == '/' || c == '}'),
            _ if in_quotes && operator.ends_with(['-', '=', '+', '?']) => {
                (WordMode::Double, |c| c == '}')
            }
            _ => (WordMode::None, |c| c == '}'),
        };
        let first = self.parts(quoting, ends)?;
        let _ = self.eat("/") || self.eat(":");
        let operands = [first, self.parts(quoting, |c| c == '}')?];
        self.eat("}").then_some(())?;
        if name.is_empty() || (operator.is_empty() && !operands[0].is_empty()) {
            return Some(Part::Unknown);
        }
        let span = start..self.at;
        Some(Part::Parameter(Box::new(Parameter { name, prefix, index, operator, operands, span })))
    }
}

/// Replaces the backslash escapes of `$'...'`, `printf` and `echo -e`.
pub(super) fn unescape(text: &str) -> String {
    let mut plain = String::new();
    let mut characters = text.chars();
    while let Some(c) = characters.next() {
        match (c == '\\').then(|| characters.next()).flatten() {
            None => plain.push(c),
            Some('n') => plain.push('\n'),
            Some('t') => plain.push('\t'),
            Some(c @ ('\\' | '\'' | '"')) => plain.push(c),
            Some(c) if c.is_ascii_alphanumeric() => plain.push(super::UNKNOWN),
            Some(c) => plain.extend(['\\', c]),
        }
    }
    plain
}
