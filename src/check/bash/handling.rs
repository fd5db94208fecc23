//! Works out whether a script looks at the status of a command, and so deals with its failure itself.

use regex::Regex;

use super::run::Shell;
use super::syntax::{Assigned, Assignment, CommandItem, CommandKind, Part, RawWord, ShellCommand};

const PIPE_STATUSES: &str = "PIPESTATUS";
/// The search for a test of a saved status ends after so many bytes.
const LONGEST_SEARCH: usize = 64 << 10;

/// The head of a loop, or the test of a probe's answer, is looked for within so many bytes.
const NEAR: usize = 2048;
/// The test of a saved status is looked for among so many commands, to see what it leads to.
const NEAREST_TESTS: usize = 4;

/// What becomes of a command's status.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Handling {
    /// The script goes on as if the command had succeeded, or stops with it.
    #[default]
    None,
    /// It is the status of the background job of this number, which a `wait` may test.
    IfAwaited(usize),
    /// It writes to a command such as `head`, and may fail because that one has left.
    IfReaderLeaves,
    /// The command is tried again in a loop, which deals with a failure only if a later try succeeds.
    Retried,
    /// The script chooses by it what to do next.
    Tested,
    /// The script tests the status of each part of this pipe.
    PartsTested,
    /// `|| true` follows, which holds for every command inside this one too.
    Ignored,
}

impl Handling {
    /// The handling of a command inside this one, whose status does not become this one's.
    pub(super) fn inside(self) -> Self {
        if self == Self::Ignored { self } else { Self::None }
    }

    /// The handling of a command inside this one that decides a condition.
    pub(super) fn of_condition(self) -> Self {
        if self == Self::Ignored { self } else { Self::Tested }
    }

    /// The handling of an earlier part of a pipe that ends in `last`.
    pub(super) fn before_pipe(self, last: &ShellCommand, has_pipefail: bool) -> Self {
        let is_question = self == Self::Tested && name_of(last) == Some("grep");
        let is_seen = has_pipefail || is_question || self == Self::PartsTested;
        match if is_seen { self } else { self.inside() } {
            Self::None if name_of(last) == Some("head") => Self::IfReaderLeaves,
            handling => handling,
        }
    }
}

/// What becomes of the status with which the enclosing function or subshell ends, if there is one.
#[derive(Debug, Clone, Copy, Default)]
pub struct Exits {
    pub of_function: Option<Handling>,
    pub of_subshell: Option<Handling>,
    pub is_in_loop: bool,
}

fn name_of(command: &ShellCommand) -> Option<&str> {
    let CommandKind::Simple(items) = &command.kind else { return None };
    words_of(items).next()?.bare()
}

fn words_of(items: &[CommandItem]) -> impl Iterator<Item = &RawWord> {
    items.iter().filter_map(|item| match item {
        CommandItem::Word(word) => Some(word),
        CommandItem::Assignment(_) => None,
    })
}

fn has_substitution(parts: &[Part]) -> bool {
    parts.iter().any(|part| match part {
        Part::DoubleQuoted(inner) => has_substitution(inner),
        part => matches!(part, Part::Command(_)),
    })
}

/// The command that runs last in `command`.
fn last_in(command: &ShellCommand) -> &ShellCommand {
    match &command.kind {
        CommandKind::Group(commands) => commands.last().map_or(command, last_in),
        _ => command,
    }
}

/// The commands among which the first test in `command` chooses, where it has just two ways.
fn branches_of(command: &ShellCommand) -> Vec<&ShellCommand> {
    match &command.kind {
        CommandKind::If(arms, otherwise) if arms.len() == 1 => {
            arms[0].1.last().into_iter().chain(otherwise.last()).collect()
        }
        CommandKind::Chain(_, rest) => rest.iter().map(|(_, command)| command).collect(),
        CommandKind::Group(commands) => commands.first().map(branches_of).unwrap_or_default(),
        _ => Vec::new(),
    }
}

/// The command that runs first in `command`.
fn first_in(command: &ShellCommand) -> &ShellCommand {
    let inner = match &command.kind {
        CommandKind::Not(first) | CommandKind::Chain(first, _) => Some(&**first),
        CommandKind::Group(commands) => commands.first(),
        CommandKind::If(arms, _) => arms.first().and_then(|(condition, _)| condition.first()),
        CommandKind::Loop { condition, .. } => condition.first(),
        _ => None,
    };
    inner.map_or(command, first_in)
}

/// What a test of `parts` would be, if they hold the last command's status.
fn status_in(parts: &[Part]) -> Option<Handling> {
    parts.iter().find_map(|part| match part {
        Part::Parameter(it) if it.name == "?" => Some(Handling::Tested),
        Part::Parameter(it) if it.name == PIPE_STATUSES => Some(Handling::PartsTested),
        Part::Bare(text) if text.contains(PIPE_STATUSES) => Some(Handling::PartsTested),
        Part::DoubleQuoted(inner) | Part::Arithmetic(inner) => status_in(inner),
        _ => None,
    })
}

fn status_among<'w>(words: impl IntoIterator<Item = &'w RawWord>) -> Option<Handling> {
    words.into_iter().find_map(|word| status_in(&word.parts))
}

/// Whether `parts` hold one of the variables `names`. In arithmetic a name needs no `$`.
fn mentions(parts: &[Part], names: &[String], is_arithmetic: bool) -> bool {
    parts.iter().any(|part| match part {
        Part::Parameter(parameter) => names.contains(&parameter.name),
        Part::DoubleQuoted(inner) => mentions(inner, names, false),
        Part::Arithmetic(inner) => mentions(inner, names, true),
        Part::Bare(text) if is_arithmetic => {
            let mut words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
            words.any(|word| word.parse::<u32>().is_err() && names.iter().any(|it| it == word))
        }
        _ => false,
    })
}

/// Whether a function's `body` tests one of the variables `names`, or one that it copies them to.
fn tests(body: &ShellCommand, names: &mut Vec<String>) -> bool {
    let inner: Vec<&ShellCommand> = match &body.kind {
        CommandKind::Test(words) => return words.iter().any(|it| mentions(&it.parts, names, true)),
        CommandKind::Arithmetic(parts) => return mentions(parts, names, true),
        CommandKind::Case(subject, _) => return mentions(&subject.parts, names, false),
        CommandKind::Simple(items) => {
            for item in items {
                if let CommandItem::Assignment(Assignment {
                    name, value: Assigned::Word(word), ..
                }) = item
                    && mentions(&word.parts, names, false)
                {
                    names.push(name.clone());
                }
            }
            return matches!(name_of(body), Some("[" | "test"))
                && words_of(items).any(|word| mentions(&word.parts, names, false));
        }
        CommandKind::Group(commands) | CommandKind::Subshell(commands) => commands.iter().collect(),
        CommandKind::Not(first) | CommandKind::Chain(first, _) => vec![first],
        CommandKind::If(arms, otherwise) => arms
            .iter()
            .flat_map(|(condition, then)| condition.iter().chain(then))
            .chain(otherwise)
            .collect(),
        _ => Vec::new(),
    };
    inner.into_iter().any(|command| tests(command, names))
}

impl Shell<'_> {
    /// The handling of a command that has `later` after it, in a list whose own handling is `outer`.
    pub(super) fn handling_before(&self, later: &[ShellCommand], outer: Handling) -> Handling {
        let Some(next) = later.first().filter(|_| outer != Handling::Ignored) else { return outer };
        match self.use_of_status(first_in(next), outer, true).unwrap_or_default() {
            Handling::Tested => {
                let mut choices = later.iter().take(NEAREST_TESTS).map(branches_of);
                self.handling_by(&choices.find(|it| !it.is_empty()).unwrap_or_default(), outer)
            }
            other => other,
        }
    }

    /// The handling of a command whose failure leads to one of `handlers`. One that ends its function or
    /// its subshell as failed only hands the failure on.
    pub(super) fn handling_by(&self, handlers: &[&ShellCommand], outer: Handling) -> Handling {
        let handed_on = handlers.iter().find_map(|handler| self.handing_on(last_in(handler), true));
        handed_on.filter(|_| outer != Handling::Ignored).unwrap_or(outer.of_condition())
    }

    fn handing_on(&self, command: &ShellCommand, follows_functions: bool) -> Option<Handling> {
        let CommandKind::Simple(items) = &command.kind else { return None };
        let (name, exits) = (name_of(command)?, self.enclosing.exits);
        match (name, self.state.functions.get(name)) {
            _ if words_of(items).nth(1).and_then(RawWord::bare) == Some("0") => None,
            ("return", _) if follows_functions => exits.of_function,
            ("exit", _) => exits.of_subshell,
            (_, Some((_, body))) if follows_functions => self.handing_on(last_in(body), false),
            _ => None,
        }
    }

    /// The handling of the substitutions among `items`. Only a plain assignment has their status.
    pub(super) fn handling_of_substitutions(&self, items: &[CommandItem]) -> Handling {
        let outer = self.enclosing.handling;
        match (words_of(items).next().map(RawWord::bare), items) {
            (Some(Some("[" | "test")), _) => outer.of_condition(),
            (Some(_), _) => outer.inside(),
            (
                None,
                [
                    CommandItem::Assignment(Assignment {
                        name,
                        value: Assigned::Word(word),
                        span,
                        ..
                    }),
                ],
            ) if outer == Handling::None && has_substitution(&word.parts) => {
                let tests = ["-z", "-n"].map(|test| {
                    [
                        format!("{test} \"${name}\""),
                        format!("{test} \"${{{name}}}\""),
                        format!("{test} ${name} "),
                    ]
                });
                let later = self.source.text.get(span.end..).unwrap_or_default();
                let later = &later[..later.floor_char_boundary(NEAR)];
                if tests.iter().flatten().any(|it| later.contains(it)) {
                    Handling::Tested
                } else {
                    outer
                }
            }
            _ => outer,
        }
    }

    /// The handling of a condition whose success ends a loop of tries, if `on_success` does that.
    pub(super) fn handling_of_try(&self, on_success: Option<&ShellCommand>) -> Option<Handling> {
        let exits = self.enclosing.exits;
        let leaves = matches!(name_of(last_in(on_success?)), Some("break" | "return" | "exit"));
        let is_tested = exits.of_function == Some(Handling::Tested)
            || self.enclosing.handling == Handling::Ignored;
        (leaves && exits.is_in_loop && !is_tested).then_some(Handling::Retried)
    }

    /// The handling of a command of an `&&` and `||` list, which has `later` after it.
    pub(super) fn handling_in_chain(
        &self,
        later: &[(bool, ShellCommand)],
        outer: Handling,
    ) -> Handling {
        let on_failure = later.iter().find(|(needs_success, _)| !needs_success);
        let on_success = later.last().map(|(_, it)| last_in(it));
        match (on_failure, on_success.map(|it| (name_of(it), &it.kind))) {
            (Some((_, next)), _) if matches!(name_of(next), Some("true" | ":")) => {
                Handling::Ignored
            }
            (Some((_, next)), _) => self.handling_by(&[next], outer),
            _ if outer == Handling::Ignored => outer,
            (None, Some((Some("break" | "continue" | "return" | "exit"), _))) => {
                self.handling_of_try(on_success).unwrap_or(Handling::Tested)
            }
            // A flag is set for a later test, as in `solve && solved=1`.
            (None, Some((_, CommandKind::Simple(items)))) if words_of(items).next().is_none() => {
                Handling::Tested
            }
            (None, _) => outer,
        }
    }

    fn use_of_status(
        &self,
        command: &ShellCommand,
        outer: Handling,
        follows_functions: bool,
    ) -> Option<Handling> {
        let items = match &command.kind {
            CommandKind::Test(words) => return status_among(words),
            CommandKind::Arithmetic(parts) => return status_in(parts),
            CommandKind::Case(subject, _) => return status_in(&subject.parts),
            CommandKind::Simple(items) => items,
            _ => return None,
        };
        let in_words = status_among(words_of(items));
        let name = name_of(command).unwrap_or_default();
        match (name, self.state.functions.get(name)) {
            ("[" | "test", _) => in_words,
            ("return" | "exit", _) if in_words.is_some() || items.len() == 1 => Some(outer),
            (_, Some((_, body))) if follows_functions => {
                let position = words_of(items).position(|word| status_in(&word.parts).is_some());
                let is_tested = position.is_some_and(|it| tests(body, &mut vec![it.to_string()]));
                let at_start = || self.use_of_status(first_in(body), Handling::None, false);
                in_words.filter(|_| is_tested).or_else(at_start)
            }
            _ => items.iter().find_map(|item| {
                let CommandItem::Assignment(saved) = item else { return None };
                let status = match &saved.value {
                    Assigned::Word(word) => status_in(&word.parts),
                    Assigned::List(words) => status_among(words),
                }?;
                self.use_of_variable(&saved.name, saved.span.end, status, outer)
            }),
        }
    }

    /// What the text after `start` does with the status that the variable `name` holds.
    fn use_of_variable(
        &self,
        name: &str,
        start: usize,
        if_tested: Handling,
        outer: Handling,
    ) -> Option<Handling> {
        let (earlier, text) = self.source.text.split_at_checked(start)?;
        let mut earlier =
            earlier[earlier.ceil_char_boundary(start.saturating_sub(NEAR))..].lines().rev();
        let head = earlier.find(|line| ["while ", "until "].iter().any(|it| line.contains(it)));
        let is_apart = |c: char| !c.is_ascii_alphanumeric() && c != '_';
        let condition = head
            .and_then(|line| line.split(" do ").next())
            .filter(|_| self.enclosing.exits.is_in_loop);
        if condition.is_some_and(|it| it.split(is_apart).any(|word| word == name)) {
            return Some(Handling::Retried);
        }
        let text = &text[..text.floor_char_boundary(LONGEST_SEARCH)];
        // Compiling the pattern takes as long as many steps.
        self.spend(200 + text.len() / 64);
        let value = format!(r#""?\$\{{?{name}\b"#);
        let uses = format!(
            r"(?<tested>(?:\[|\btest|\bcase)\s[^\n\];]*{value}|(?:\(\(|\[\[)[^\n)\]]*\b{name}\b)|(?<passed>\b(?:return|exit)\s+{value})|(?:(?m:^)|[;&|]|\b(?:local|then|do|else))\s*{name}=|(?m:^)\s*(?<callee>[\w-]+)[ \t][^\n;&|]*?{value}"
        );
        for found in Regex::new(&uses).ok()?.captures_iter(text) {
            let callee = found.name("callee").map(|it| it.as_str());
            match callee {
                _ if found.name("tested").is_some() => return Some(if_tested),
                _ if found.name("passed").is_some() => return Some(outer),
                Some("return" | "exit") => return Some(outer),
                Some("if" | "elif" | "while" | "until" | "test" | "case") => {
                    return Some(if_tested);
                }
                Some(callee) => {
                    let mut position = vec![(found[0].split_whitespace().count() - 1).to_string()];
                    let function = self.state.functions.get(callee);
                    if function.is_some_and(|(_, body)| tests(body, &mut position)) {
                        return Some(if_tested);
                    }
                }
                None => return None,
            }
        }
        None
    }
}
