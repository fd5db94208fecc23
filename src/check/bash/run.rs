//! Follows a script's control flow. Where a condition is unknown, it follows every way.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use super::builtins::Frame;
use super::syntax::{Command, Kind, Part, Redirect, Word};
use super::{Place, Script, Source, State, Text, UNKNOWN, is_known, pattern};
use crate::host::Environment;

/// For a script together with all its wrappers and ranks. Real ones take a few thousand.
const MOST_STEPS: usize = 400_000;
const DEEPEST: usize = 100;
/// After so many rounds a loop is left, and what it changes is unknown.
const MOST_ROUNDS: usize = 300;

/// What lies outside the script.
pub trait Host {
    /// The script at `path`, which `State::resolve` gave, if it can be read.
    fn script(&self, path: &str) -> Option<Rc<Source>>;
    /// The environment after a `module` command, where that can be tried.
    fn after_module(&self, call: &Call) -> Option<Environment>;
}

/// A command that the shell would hand to something else.
#[derive(Debug, Clone)]
pub struct Call {
    /// Never empty.
    pub words: Vec<Text>,
    pub place: Place,
    pub state: State,
    pub certainty: Certainty,
    pub background: bool,
    /// A later stage of a pipeline decides its status.
    pub piped: bool,
    /// It runs in a loop that goes on for an unknown time.
    pub polls: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Certainty {
    #[default]
    Sure,
    /// It runs unless an unknown condition stops it.
    Guarded,
    /// An unknown condition chooses between it and something else.
    Alternative,
}

#[derive(Default)]
pub struct Trace {
    pub calls: Vec<Call>,
    /// Sourced files that could not be read.
    pub unread: Vec<Text>,
    /// It ends with `exit` or `exec`, before any text that could not be parsed.
    pub exits: bool,
    /// The shell's state after the last command.
    pub state: State,
}

/// Reads a script and those that it starts, within one budget.
pub struct Reader<'a> {
    host: &'a dyn Host,
    steps: Cell<usize>,
    depth: Cell<usize>,
    too_deep: Cell<bool>,
    parsed: RefCell<HashMap<String, Rc<Script>>>,
}

impl<'a> Reader<'a> {
    pub fn new(host: &'a dyn Host) -> Self {
        let (steps, depth, too_deep, parsed) = Default::default();
        Self { host, steps, depth, too_deep, parsed }
    }

    pub fn parse(&self, source: Rc<Source>) -> Rc<Script> {
        self.steps.set(self.steps.get() + source.text.len() / 64);
        let mut parsed = self.parsed.borrow_mut();
        parsed.entry(source.text.clone()).or_insert_with(|| Rc::new(Script::parse(source))).clone()
    }

    pub fn run(&self, script: &Script, state: State, certainty: Certainty) -> Trace {
        let mut shell = Shell::new(self, script.source.clone(), state);
        shell.setting.certainty = certainty;
        shell.list(&script.commands);
        let exits = shell.flow == Flow::Exit && !self.is_exhausted();
        shell.run_exit_trap();
        Trace { exits, state: shell.state, ..shell.trace }
    }

    /// The script that the job has written to `path`, or else the one that is there now.
    pub fn file(&self, state: &State, path: &str) -> Option<Rc<Source>> {
        match state.written(path) {
            Some(text) if text.value.starts_with(UNKNOWN) => None,
            Some(text) => Some(Source::made_at(text.place.clone()?, text.value.clone())),
            None => self.host.script(&state.resolve(path)),
        }
    }

    /// Every script that has been parsed.
    pub fn scripts(&self) -> Vec<Rc<Script>> {
        self.parsed.borrow().values().cloned().collect()
    }

    pub fn spend(&self, steps: usize) {
        self.steps.set(self.steps.get().saturating_add(steps));
    }

    pub fn is_exhausted(&self) -> bool {
        self.steps.get() > MOST_STEPS || self.too_deep.get()
    }

    pub(super) fn after_module(&self, call: &Call) -> Option<Environment> {
        self.host.after_module(call)
    }
}

/// Whether a command succeeded, if that is known.
pub(super) type Status = Option<bool>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Flow {
    Next,
    Continue,
    Break,
    Return,
    Exit,
}

/// What the enclosing commands mean for those inside.
#[derive(Clone, Default)]
pub(super) struct Setting {
    pub certainty: Certainty,
    pub background: bool,
    pub piped: bool,
    pub polls: bool,
    /// A condition leads here, known or not.
    pub is_conditional: bool,
    pub input: Option<Text>,
}

pub(super) struct Shell<'a> {
    pub reader: &'a Reader<'a>,
    pub source: Rc<Source>,
    pub state: State,
    pub trace: Trace,
    pub flow: Flow,
    pub setting: Setting,
    /// What has been printed, while something collects it.
    pub output: Option<Text>,
    /// Where the word being expanded met a per-rank variable.
    pub early: Option<Place>,
    /// The bytes of the simple command that is being expanded.
    pub statement: std::ops::Range<usize>,
    pub frames: Vec<Frame>,
    pub exit_trap: Option<Text>,
    /// An unknown condition may have left the loop.
    may_have_left: bool,
}

type Way<'w, 'a> = Box<dyn FnOnce(&mut Shell<'a>) -> Status + 'w>;

impl<'a> Shell<'a> {
    fn new(reader: &'a Reader<'a>, source: Rc<Source>, state: State) -> Self {
        let (trace, setting, output, early, statement, frames, exit_trap, may_have_left) =
            Default::default();
        let flow = Flow::Next;
        Self {
            reader,
            source,
            state,
            trace,
            flow,
            setting,
            output,
            early,
            statement,
            frames,
            exit_trap,
            may_have_left,
        }
    }

    /// Takes a step and a level of depth, if the budget has them. `leave` gives the level back.
    pub fn enter(&self) -> bool {
        let reader = self.reader;
        reader.spend(1);
        reader.too_deep.set(reader.too_deep.get() || reader.depth.get() >= DEEPEST);
        reader.depth.set(reader.depth.get() + usize::from(!reader.is_exhausted()));
        !reader.is_exhausted()
    }

    pub fn leave(&self) {
        self.reader.depth.set(self.reader.depth.get() - 1);
    }

    pub fn spend(&self, steps: usize) {
        self.reader.spend(steps);
    }

    pub fn list(&mut self, commands: &[Command]) -> Status {
        let mut status = Some(true);
        for command in commands {
            if self.flow != Flow::Next {
                break;
            }
            status = self.command(command);
        }
        status
    }

    pub fn command(&mut self, command: &Command) -> Status {
        if !self.enter() {
            self.flow = Flow::Exit;
            return None;
        }
        let outer = self.setting.clone();
        self.spend(outer.input.as_ref().map_or(0, |text| text.value.len() / 4096));
        let mut output = None;
        for redirect in &command.redirects {
            match redirect {
                Redirect::Text(body) => self.setting.input = body.get().map(|body| self.text(body)),
                Redirect::Input(path) => {
                    let path = self.text(path);
                    self.setting.input = self.state.written(&path.value).cloned();
                }
                Redirect::Output { target, appends } => {
                    output = Some((self.text(target), *appends))
                }
                Redirect::Other => {}
            }
        }
        let mut status = None;
        match output {
            Some((path, appends)) => {
                let printed = self.printed_by(|shell| {
                    status = shell.kind(&command.kind);
                    status
                });
                self.save(&path.value, printed, appends);
            }
            None => status = self.kind(&command.kind),
        }
        self.setting = outer;
        self.leave();
        status
    }

    pub fn printed_by(&mut self, run: impl FnOnce(&mut Self) -> Status) -> Text {
        let outer = self.output.replace(Text::new(""));
        run(self);
        std::mem::replace(&mut self.output, outer).unwrap_or(Text::new(UNKNOWN))
    }

    pub fn subshell(&mut self, commands: &[Command]) -> Status {
        let (outer, trap) = (self.state.clone(), self.exit_trap.take());
        let status = self.list(commands);
        self.state = State { files: self.state.files.clone(), ..outer };
        (self.flow, self.exit_trap) = (Flow::Next, trap);
        status
    }

    fn kind(&mut self, kind: &Kind) -> Status {
        self.setting.is_conditional |=
            matches!(kind, Kind::Chain(..) | Kind::If(..) | Kind::Case(..));
        match kind {
            Kind::Simple(items) => self.simple(items),
            Kind::Group(commands) => self.list(commands),
            Kind::Subshell(commands) => self.subshell(commands),
            Kind::Not(command) => self.command(command).map(|succeeded| !succeeded),
            Kind::Test(words) => self.double_brackets(words),
            Kind::Arithmetic(parts) => {
                self.early = None;
                self.number(parts).map(|value| value != 0)
            }
            Kind::Pipeline(stages) => self.pipeline(stages),
            Kind::Chain(first, rest) => self.chain(first, rest),
            Kind::If(arms, otherwise) => self.conditional(arms, otherwise),
            Kind::Case(subject, arms) => self.case(subject, arms),
            Kind::For { name, words, body } => self.for_loop(name, words.as_deref(), body),
            Kind::Loop { condition, until, body, step } => {
                self.repeat(condition, *until, body, step)
            }
            Kind::Background(command) => {
                self.setting.background = true;
                self.subshell(std::slice::from_ref(command));
                Some(true)
            }
            Kind::Function(name, body) => {
                let function = (self.source.clone(), body.clone());
                Rc::make_mut(&mut self.state.functions).insert(name.clone(), function);
                Some(true)
            }
        }
    }

    fn pipeline(&mut self, stages: &[Command]) -> Status {
        let (last, earlier) = stages.split_last()?;
        let was_piped = std::mem::replace(&mut self.setting.piped, true);
        for stage in earlier {
            let printed = self.printed_by(|shell| shell.subshell(std::slice::from_ref(stage)));
            self.setting.input = Some(printed);
        }
        self.setting.piped = was_piped;
        self.subshell(std::slice::from_ref(last)).filter(|_| !self.state.pipefail)
    }

    fn chain(&mut self, first: &Command, rest: &[(bool, Command)]) -> Status {
        let mut status = self.command(first);
        for (needs_success, command) in rest {
            if self.flow != Flow::Next {
                break;
            }
            match status {
                Some(succeeded) if succeeded == *needs_success => status = self.command(command),
                Some(_) => {}
                None if *needs_success => self.perhaps(|shell| shell.command(command)),
                None => {
                    let ways: Vec<Way> =
                        vec![Box::new(|it| it.command(command)), Box::new(|_| None)];
                    self.either(Certainty::Alternative, ways);
                }
            }
        }
        status
    }

    fn perhaps(&mut self, run: impl FnOnce(&mut Self) -> Status) {
        let ways: Vec<Way<'_, 'a>> = vec![Box::new(run), Box::new(|_| None)];
        self.either(Certainty::Guarded, ways);
    }

    /// Follows each way from the present state, and keeps what holds after all that go on.
    fn either(&mut self, certainty: Certainty, ways: Vec<Way<'_, 'a>>) {
        let before = self.state.clone();
        let printed = self.output.as_ref().map(|text| text.value.len());
        let outer = self.setting.certainty;
        self.setting.certainty = outer.max(certainty);
        let mut merged: Option<(State, Flow)> = None;
        for way in ways {
            (self.state, self.flow) = (before.clone(), Flow::Next);
            way(self);
            self.spend(self.state.variables.len() / 8);
            match &mut merged {
                _ if self.flow == Flow::Exit => {}
                None => merged = Some((self.state.clone(), self.flow)),
                Some((state, flow)) => {
                    state.merge(&self.state);
                    if *flow != self.flow {
                        self.may_have_left |= [*flow, self.flow]
                            .iter()
                            .any(|it| matches!(it, Flow::Break | Flow::Return));
                        *flow = Flow::Next;
                    }
                }
            }
        }
        (self.state, self.flow) = merged.unwrap_or((before, Flow::Exit));
        self.setting.certainty = outer;
        if self.output.as_ref().map(|text| text.value.len()) != printed {
            self.output = Some(Text::new(UNKNOWN));
        }
    }

    fn conditional(
        &mut self,
        arms: &[(Vec<Command>, Vec<Command>)],
        otherwise: &[Command],
    ) -> Status {
        let mut open = Vec::new();
        let mut last = otherwise;
        for (condition, body) in arms {
            match self.list(condition) {
                Some(false) => {}
                None => open.push(body.as_slice()),
                Some(true) => {
                    last = body;
                    break;
                }
            }
        }
        self.one_of(open, last)
    }

    /// Runs one of the bodies in `open`, or else `last`.
    fn one_of<'c>(&mut self, mut open: Vec<&'c [Command]>, last: &'c [Command]) -> Status {
        if open.is_empty() || self.flow != Flow::Next {
            return self.list(last);
        }
        let alone = open.len() == 1 && last.is_empty();
        open.push(last);
        let ways = open.into_iter().map(|body| Box::new(move |it: &mut Self| it.list(body)) as Way);
        self.either(
            if alone { Certainty::Guarded } else { Certainty::Alternative },
            ways.collect(),
        );
        None
    }

    fn case(&mut self, subject: &Word, arms: &[(Vec<Word>, Vec<Command>)]) -> Status {
        let subject = self.text(subject).value;
        let mut open = Vec::new();
        for (patterns, body) in arms {
            let mut doubtful = false;
            for word in patterns {
                let pattern = self.pattern(&word.parts);
                let clear =
                    is_known(&subject) && subject.len() < 4096 && pattern::is_plain(&pattern);
                if pattern == "*" || (clear && pattern::matches(&pattern, &subject)) {
                    return self.one_of(open, body);
                }
                doubtful |= !clear;
            }
            open.extend(doubtful.then_some(body.as_slice()));
        }
        self.one_of(open, &[])
    }

    fn for_loop(&mut self, name: &str, words: Option<&[Word]>, body: &[Command]) -> Status {
        let items = match (words, &self.state.arguments) {
            (Some(words), _) => self.fields(words),
            (None, Some(arguments)) => arguments.to_vec(),
            (None, None) => vec![Text::new(UNKNOWN)],
        };
        let mut items = items.into_iter();
        self.rounds(body, &[], |shell| {
            let Some(item) = items.next() else { return Some(false) };
            let counted = !item.value.contains(UNKNOWN);
            shell.state.set(name, item);
            counted.then_some(true)
        })
    }

    fn repeat(
        &mut self,
        condition: &[Command],
        until: bool,
        body: &[Command],
        step: &[Part],
    ) -> Status {
        self.rounds(body, step, |shell| {
            let goes_on = shell.list(condition).map(|holds| holds != until);
            shell.setting.polls |= goes_on.is_none() || shell.may_have_left;
            goes_on
        })
    }

    fn rounds(
        &mut self,
        body: &[Command],
        step: &[Part],
        mut goes_on: impl FnMut(&mut Self) -> Status,
    ) -> Status {
        let outer = std::mem::take(&mut self.may_have_left);
        let round = |shell: &mut Self| {
            shell.list(body);
            if shell.flow == Flow::Continue {
                shell.flow = Flow::Next;
            }
            shell.number(step).map(|_| true)
        };
        for count in 0.. {
            let answer = goes_on(self);
            if answer == Some(false) || self.flow != Flow::Next {
                break;
            }
            if answer.is_none() || count == MOST_ROUNDS || self.may_have_left {
                self.perhaps(round);
                break;
            }
            round(self);
            if self.flow != Flow::Next {
                break;
            }
        }
        if self.flow == Flow::Break {
            self.flow = Flow::Next;
        }
        self.may_have_left = outer;
        None
    }

    /// Runs another script in this shell, as `source` and `eval` do.
    pub fn include(&mut self, source: Rc<Source>) -> Status {
        let script = self.reader.parse(source);
        let outer = std::mem::replace(&mut self.source, script.source.clone());
        let status = self.list(&script.commands);
        self.source = outer;
        self.state.open |= script.unparsed.is_some();
        status
    }

    fn run_exit_trap(&mut self) {
        if let Some(Text { value, place: Some(place), .. }) = self.exit_trap.take() {
            self.flow = Flow::Next;
            self.include(Source::made_at(place, value));
        }
    }
}
