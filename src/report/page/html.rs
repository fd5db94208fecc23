//! Small pieces of HTML. Whatever takes `&str` escapes it; only `Html` is taken as markup.

use std::fmt;

use anstyle::Style;

use crate::diagnostic::console::{BAD, DOUBTFUL, GOOD};
use crate::diagnostic::text::shortened;
use crate::record::RunState;
use crate::report::markup::escape;

/// A program can print anything, and one cell must not take over the page.
const LONGEST_TEXT: usize = 1200;

/// Markup that is safe to put in the page as it is.
#[derive(Default, Clone)]
pub struct Html(pub String);

pub fn text(text: impl AsRef<str>) -> Html {
    Html(escape(&shortened(text.as_ref(), LONGEST_TEXT)))
}

/// A figure, which the style sheet sets as a number.
pub fn number(figure: impl ToString) -> Html {
    text(figure.to_string()).within("span class=number")
}

/// Text in which backquotes mark code, as in sortie's messages.
pub fn prose(message: &str) -> Html {
    let is_paired = message.matches('`').count().is_multiple_of(2);
    let part = |(at, part)| if at % 2 == 1 { text(part).within("code") } else { text(part) };
    if is_paired { message.split('`').enumerate().map(part).collect() } else { text(message) }
}

pub fn note(message: impl AsRef<str>) -> Html {
    prose(message.as_ref()).within("p class=note")
}

/// A label in the colour that `style` gives it on a terminal.
pub fn badge(style: Style, label: impl AsRef<str>) -> Html {
    Html(format!("<span class=\"badge {}\">{}</span>", class(style), text(label)))
}

/// The CSS class with the meaning of a terminal's style.
pub fn class(style: Style) -> &'static str {
    let classes = [(GOOD, "good"), (BAD, "bad"), (DOUBTFUL, "doubtful")];
    classes.into_iter().find(|(own, _)| *own == style).map_or("plain", |(_, class)| class)
}

pub fn state(state: RunState) -> Html {
    badge(state.style(), state.as_str())
}

pub fn details(summary: &str, is_open: bool, body: Html) -> Html {
    let opening = if is_open { "details open" } else { "details" };
    (text(summary).within("summary") + body).within(opening)
}

pub fn table(headings: Vec<Html>, rows: impl IntoIterator<Item = Vec<Html>>) -> Html {
    let mut rows: Vec<Vec<Html>> = rows.into_iter().collect();
    // A column that says nothing is left out.
    let is_used =
        |at| rows.iter().any(|row| row.get(at).is_some_and(|cell: &Html| !cell.0.is_empty()));
    let used: Vec<bool> = (0..headings.len()).map(is_used).collect();
    let line = |cells: Vec<Html>, tag| {
        let cells = cells.into_iter().zip(&used).filter(|(_, is_used)| **is_used);
        cells.map(|(cell, _)| cell.within(tag)).collect::<Html>().within("tr")
    };
    rows.iter_mut().for_each(|row| row.resize(used.len(), Html::default()));
    let body: Html = rows.into_iter().map(|row| line(row, "td")).collect();
    let head = line(headings, "th").within("thead");
    (head + body.within("tbody")).within("table").within("div class=wide")
}

pub fn headings<const N: usize>(names: [&str; N]) -> Vec<Html> {
    names.map(text).into()
}

pub fn definitions<N: AsRef<str>>(facts: impl IntoIterator<Item = (N, String)>) -> Html {
    let pair = |(name, value)| text(name).within("dt") + text(value).within("dd");
    facts.into_iter().map(pair).collect::<Html>().within("dl")
}

impl Html {
    /// Wraps this in `opening`, a tag with its attributes. Empty markup stays empty, except in a table
    /// cell.
    pub fn within(self, opening: &'static str) -> Self {
        let tag = opening.split(' ').next().unwrap_or(opening);
        match tag {
            "td" | "th" => Self(format!("<{opening}>{self}</{tag}>")),
            _ if self.0.is_empty() => self,
            "tr" | "section" | "div" => Self(format!("<{opening}>{self}</{tag}>\n")),
            _ => Self(format!("<{opening}>{self}</{tag}>")),
        }
    }

    /// Puts a heading before this, unless it is empty.
    pub fn titled(self, tag: &'static str, title: Self) -> Self {
        if self.0.is_empty() { self } else { title.within(tag) + self }
    }
}

impl fmt::Display for Html {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::ops::Add for Html {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0 + &other.0)
    }
}

impl FromIterator<Html> for Html {
    fn from_iter<I: IntoIterator<Item = Html>>(parts: I) -> Self {
        Self(parts.into_iter().map(|part| part.0).collect())
    }
}
