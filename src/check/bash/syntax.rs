//! The tree of a parsed script.

use std::cell::OnceCell;
use std::ops::Range;
use std::rc::Rc;

use super::Source;

pub type Span = Range<usize>;

#[derive(Debug)]
pub struct Script {
    pub source: Rc<Source>,
    pub(super) commands: Vec<Command>,
    pub marks: Marks,
    /// Where the first command starts that could not be parsed. Those before it still count.
    pub unparsed: Option<usize>,
    /// That command is the first beyond the limit, and may well be sound.
    pub is_too_long: bool,
}

/// What the parser saw on its way that is no part of the tree.
#[derive(Debug, Default)]
pub struct Marks {
    pub comments: Vec<Span>,
    pub simple_commands: Vec<Span>,
    pub pipes: Vec<Pipe>,
    /// Each `! command` that is a whole statement.
    pub negations: Vec<Span>,
    /// Backslashes outside quotes that stand before a space or a tab.
    pub escaped_blanks: Vec<usize>,
    /// Characters in words that are not ASCII, and whether each is in quotes.
    pub foreign: Vec<(usize, bool)>,
}

/// A pipeline of several parts.
#[derive(Debug)]
pub struct Pipe {
    pub parts: Vec<Span>,
    /// It follows `!`, or decides an `if` or a loop.
    pub is_condition: bool,
    pub is_in_background: bool,
}

#[derive(Debug)]
pub struct Command {
    pub kind: Kind,
    pub redirects: Vec<Redirect>,
}

#[derive(Debug)]
pub enum Kind {
    Simple(Vec<Item>),
    Pipeline(Vec<Command>),
    Not(Box<Command>),
    /// The first command, then each with whether `&&` (true) or `||` joins it.
    Chain(Box<Command>, Vec<(bool, Command)>),
    Background(Box<Command>),
    Group(Vec<Command>),
    Subshell(Vec<Command>),
    /// Conditions with their bodies, then the `else` body.
    If(Vec<(Vec<Command>, Vec<Command>)>, Vec<Command>),
    For {
        name: String,
        words: Option<Vec<Word>>,
        body: Vec<Command>,
    },
    /// `while`, `until` and `for ((;;))`, whose third part is `step`.
    Loop {
        condition: Vec<Command>,
        until: bool,
        body: Vec<Command>,
        step: Vec<Part>,
    },
    Case(Word, Vec<(Vec<Word>, Vec<Command>)>),
    Function(String, Rc<Command>),
    /// `[[ ... ]]`, with its operators as words.
    Test(Vec<Word>),
    Arithmetic(Vec<Part>),
}

impl From<Kind> for Command {
    fn from(kind: Kind) -> Self {
        Self { kind, redirects: Vec::new() }
    }
}

#[derive(Debug)]
pub enum Item {
    Word(Word),
    Assignment(Assignment),
}

#[derive(Debug)]
pub struct Assignment {
    pub name: String,
    pub index: Option<Vec<Part>>,
    pub appends: bool,
    pub value: Assigned,
    pub span: Span,
}

#[derive(Debug)]
pub enum Assigned {
    Word(Word),
    List(Vec<Word>),
}

#[derive(Debug)]
pub enum Redirect {
    Output {
        target: Word,
        appends: bool,
    },
    Input(Word),
    /// A here-document or a here-string. The body is parsed once its line has ended.
    Text(Rc<OnceCell<Word>>),
    Other,
}

#[derive(Debug)]
pub struct Word {
    pub parts: Vec<Part>,
    pub span: Span,
}

impl Word {
    /// The word's text, if it has no quotes and no expansions.
    pub fn bare(&self) -> Option<&str> {
        match self.parts.as_slice() {
            [Part::Bare(text)] => Some(text),
            _ => None,
        }
    }
}

#[derive(Debug)]
pub enum Part {
    Bare(String),
    Quoted(String),
    DoubleQuoted(Vec<Part>),
    Parameter(Box<Parameter>),
    Command(Vec<Command>),
    Arithmetic(Vec<Part>),
    Unknown,
}

#[derive(Debug, Default)]
pub struct Parameter {
    pub name: String,
    /// `#` for the length, `!` for indirection or keys.
    pub prefix: Option<char>,
    pub index: Option<Vec<Part>>,
    /// Such as `:-` or `##`; empty for none.
    pub operator: &'static str,
    pub operands: [Vec<Part>; 2],
    pub span: Span,
}
