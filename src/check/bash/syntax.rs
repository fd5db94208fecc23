//! The tree of a parsed script.

use std::cell::OnceCell;
use std::ops::Range;
use std::rc::Rc;

use super::Source;

/// A range of bytes in a script's text.
pub type Span = Range<usize>;

/// A parsed script.
#[derive(Debug)]
pub struct Script {
    pub source: Rc<Source>,
    pub(super) commands: Vec<ShellCommand>,
    pub marks: Marks,
    /// Where the first command starts that could not be parsed. Those before it still count.
    pub unparsed: Option<usize>,
    /// The parser stopped at its limit of size, so the unparsed command may well be valid.
    pub is_too_long: bool,
}

/// The positions of things that the rules ask about, and that the tree does not keep.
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

/// A simple or compound command, with its redirections.
#[derive(Debug)]
pub struct ShellCommand {
    pub kind: CommandKind,
    pub redirects: Vec<Redirect>,
}

/// The forms of command in bash's grammar.
#[derive(Debug)]
pub enum CommandKind {
    Simple(Vec<CommandItem>),
    Pipeline(Vec<ShellCommand>),
    Not(Box<ShellCommand>),
    /// The first command, then each with whether `&&` (true) or `||` joins it.
    Chain(Box<ShellCommand>, Vec<(bool, ShellCommand)>),
    Background(Box<ShellCommand>),
    Group(Vec<ShellCommand>),
    Subshell(Vec<ShellCommand>),
    /// The arms of `if` and `elif`, then the `else` body.
    If(Vec<IfArm>, Vec<ShellCommand>),
    For {
        name: String,
        words: Option<Vec<RawWord>>,
        body: Vec<ShellCommand>,
    },
    /// `while`, `until` and `for ((;;))`, whose third part is `step`.
    Loop {
        condition: Vec<ShellCommand>,
        until: bool,
        body: Vec<ShellCommand>,
        step: Vec<Part>,
    },
    Case(RawWord, Vec<(Vec<RawWord>, Vec<ShellCommand>)>),
    Function(String, Rc<ShellCommand>),
    /// `[[ ... ]]`, with its operators as words.
    Test(Vec<RawWord>),
    Arithmetic(Vec<Part>),
}

/// A condition and its body.
pub type IfArm = (Vec<ShellCommand>, Vec<ShellCommand>);

impl From<CommandKind> for ShellCommand {
    fn from(kind: CommandKind) -> Self {
        Self { kind, redirects: Vec::new() }
    }
}

/// One item of a simple command.
#[derive(Debug)]
pub enum CommandItem {
    Word(RawWord),
    Assignment(Assignment),
}

/// An assignment such as `NAME=value`, `NAME[index]+=value` or `NAME=(a b)`.
#[derive(Debug)]
pub struct Assignment {
    pub name: String,
    pub index: Option<Vec<Part>>,
    pub appends: bool,
    pub value: Assigned,
    pub span: Span,
}

/// The right side of an assignment.
#[derive(Debug)]
pub enum Assigned {
    Word(RawWord),
    List(Vec<RawWord>),
}

/// A redirection. Only those of stdin and stdout are told apart.
#[derive(Debug)]
pub enum Redirect {
    /// The target, and whether the output is appended to it.
    Output(RawWord, bool),
    Input(RawWord),
    /// A here-document or a here-string. The body is parsed once its line has ended.
    Text(Rc<OnceCell<RawWord>>),
    Other,
}

/// One word as it was written, before any expansion.
#[derive(Debug)]
pub struct RawWord {
    pub parts: Vec<Part>,
    pub span: Span,
}

impl RawWord {
    /// The word's text, if it has no quotes and no expansions.
    pub fn bare(&self) -> Option<&str> {
        match self.parts.as_slice() {
            [Part::Bare(text)] => Some(text),
            _ => None,
        }
    }
}

/// A piece of a word: text, or one expansion.
#[derive(Debug)]
pub enum Part {
    Bare(String),
    Quoted(String),
    DoubleQuoted(Vec<Part>),
    Parameter(Box<Parameter>),
    Command(Vec<ShellCommand>),
    Arithmetic(Vec<Part>),
    Unknown,
}

/// A parameter expansion, such as `$NAME` or `${NAME[index]:-default}`.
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
