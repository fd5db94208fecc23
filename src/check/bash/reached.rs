//! The commands that the reader has come to, as they are written, and the variables that it found unset.

use std::collections::HashSet;
use std::rc::Rc;

use super::run::Shell;
use super::syntax::Span;
use super::{Certainty, Place, Source};

/// Later commands and variables are not noted.
const MOST_REACHED: usize = 4000;

/// A simple command, builtins and assignments included, or the expansion of a variable.
#[derive(Clone)]
pub struct Spot {
    pub place: Place,
    /// Whether no unknown condition leads here.
    pub is_sure: bool,
    /// Whether a rank's shell gets here, and not the batch shell.
    pub in_rank: bool,
}

/// Each is noted once, in the order in which it was first reached.
#[derive(Default)]
pub struct Reached {
    pub commands: Vec<Spot>,
    /// The variables that were expanded without a value or a default.
    pub unset: Vec<(String, Spot)>,
    seen: HashSet<(*const Source, Span, bool)>,
}

impl Shell<'_> {
    /// Notes the command at `span`, or with `unset` the expansion of that variable.
    pub(super) fn note(&self, span: Span, unset: Option<&str>) {
        let mut reached = self.reader.reached.borrow_mut();
        let key = (Rc::as_ptr(&self.source), span.clone(), unset.is_some());
        if reached.seen.len() < MOST_REACHED && reached.seen.insert(key) {
            let spot = Spot {
                place: self.source.place(span),
                is_sure: self.enclosing.certainty == Certainty::Sure,
                in_rank: self.state.per_rank.is_empty(),
            };
            match unset {
                Some(name) => reached.unset.push((name.to_owned(), spot)),
                None => reached.commands.push(spot),
            }
        }
    }
}
