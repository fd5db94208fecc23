//! Aligned columns for a terminal.

use std::fmt;

use anstyle::Style;
use unicode_width::UnicodeWidthStr;

use crate::diagnostic::{console::STRONG, text::one_line};

/// Rows of text under a row of headings, which display as aligned columns.
pub struct Table {
    rows: Vec<Vec<Cell>>,
}

struct Cell {
    text: String,
    style: Style,
}

impl Table {
    pub fn new<S: AsRef<str>>(headings: impl IntoIterator<Item = S>) -> Self {
        let mut table = Self { rows: Vec::new() };
        table.headings(headings);
        table
    }

    /// Adds a further line of headings.
    pub fn headings<S: AsRef<str>>(&mut self, headings: impl IntoIterator<Item = S>) {
        let row = self.row(headings).rows.last_mut();
        row.into_iter().flatten().for_each(|cell| cell.style = STRONG);
    }

    /// Cells may hold any text: control characters are spelt out.
    pub fn row<S: AsRef<str>>(&mut self, cells: impl IntoIterator<Item = S>) -> &mut Self {
        let cell =
            |text: S| Cell { text: one_line(text.as_ref()).into_owned(), style: Style::new() };
        self.rows.push(cells.into_iter().map(cell).collect());
        self
    }

    /// Colours one cell of the row added last.
    pub fn highlight(&mut self, column: usize, style: Style) {
        if let Some(cell) = self.rows.last_mut().and_then(|row| row.get_mut(column)) {
            cell.style = style;
        }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut widths = vec![0; self.rows.iter().map(Vec::len).max().unwrap_or(0)];
        for row in &self.rows {
            for (width, cell) in widths.iter_mut().zip(row) {
                *width = cell.text.width().max(*width);
            }
        }
        for row in &self.rows {
            let mut gap = 0;
            for (Cell { text, style }, width) in row.iter().zip(&widths) {
                if !text.is_empty() {
                    write!(f, "{}{style}{text}{style:#}", " ".repeat(std::mem::take(&mut gap)))?;
                }
                gap += width - text.width() + 2;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}
