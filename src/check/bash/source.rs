//! Text that is read as bash, and places in it.

use std::ops::Range;
use std::rc::Rc;

use crate::diagnostic::Location;

/// The text of a script, and where it came from.
#[derive(Debug)]
pub struct Source {
    pub text: String,
    origin: SourceOrigin,
}

#[derive(Debug)]
enum SourceOrigin {
    /// A file's name, and the text to show where that differs from the text to read.
    File(String, Option<String>),
    /// Text that another script made, as by a here-document, `eval` or `bash -c`.
    MadeAt(Place),
}

/// A range of bytes in a `Source`.
#[derive(Debug, Clone)]
pub struct Place {
    pub source: Rc<Source>,
    pub span: Range<usize>,
}

impl Source {
    pub fn file(name: &str, text: String) -> Rc<Self> {
        Rc::new(Self { text, origin: SourceOrigin::File(name.to_owned(), None) })
    }

    /// A file that is read as `text` but quoted as `shown`. The two must have the same offsets.
    pub fn with_blanks(name: &str, text: String, shown: String) -> Rc<Self> {
        Rc::new(Self { text, origin: SourceOrigin::File(name.to_owned(), Some(shown)) })
    }

    pub fn made_at(place: Place, text: String) -> Rc<Self> {
        Rc::new(Self { text, origin: SourceOrigin::MadeAt(place) })
    }

    pub fn place(self: &Rc<Self>, span: Range<usize>) -> Place {
        Place { source: self.clone(), span }
    }

    /// The bytes of the line that holds `offset`, without its ending.
    pub fn line_around(&self, offset: usize) -> Range<usize> {
        let start = self.text[..offset].rfind('\n').map_or(0, |newline| newline + 1);
        start..self.text[offset..].find('\n').map_or(self.text.len(), |length| offset + length)
    }
}

impl Place {
    pub fn text(&self) -> &str {
        &self.source.text[self.span.clone()]
    }

    /// From the start of this to the end of `last`, where both lie in one source.
    pub fn through(&self, last: &Self) -> Self {
        let follows = Rc::ptr_eq(&self.source, &last.source) && last.span.end >= self.span.end;
        self.source.place(self.span.start..if follows { last.span.end } else { self.span.end })
    }

    /// The place in a file that a person wrote.
    pub fn location(&self) -> Location {
        match &self.source.origin {
            SourceOrigin::File(name, shown) => {
                let text = shown.as_ref().unwrap_or(&self.source.text);
                Location::in_source(name, text, self.span.clone())
            }
            SourceOrigin::MadeAt(maker) => self.within(maker).location(),
        }
    }

    /// Guesses this place in the script that made the text, which mostly keeps the lines of that script.
    fn within(&self, maker: &Self) -> Self {
        let row = self.source.text[..self.span.start].matches('\n').count();
        let start = maker.text().split_inclusive('\n').take(row).map(str::len).sum::<usize>();
        let Some(line) = maker.text()[start..].lines().next() else { return maker.clone() };
        let found = line.find(self.text());
        let (offset, length) = found.map_or((0, line.len()), |at| (at, self.text().len()));
        let start = maker.span.start + start + offset;
        maker.source.place(start..start + length)
    }

    /// Returns the written line with `old` in this place replaced, or `None` if `old` is not spelt out
    /// there.
    pub fn rewritten(&self, old: &str, new: &str) -> Option<String> {
        let Location { mut text, columns, .. } = self.location();
        let start = columns.start + text[columns].rfind(old).filter(|_| !old.is_empty())?;
        // A word that is taken out takes the space before it along.
        let space = new.is_empty() && old.starts_with('-') && text[..start].ends_with(' ');
        text.replace_range(start - usize::from(space)..start + old.len(), new);
        Some(text)
    }
}
