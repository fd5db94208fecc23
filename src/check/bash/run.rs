//! Follows a script's control flow. Where a condition is unknown, it follows every branch.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use super::builtins::Frame;
use super::handling::Exits;
use super::syntax::{CommandItem, CommandKind, IfArm, Part, RawWord, Redirect, ShellCommand};
use super::{Handling, Place, Reached, Script, Source, State, Text, UNKNOWN, is_known, pattern};
use crate::host::Environment;

/// The budget of steps for a script with all its wrappers and ranks. Real scripts take a few thousand.
const MOST_STEPS: usize = 400_000;
const DEEPEST: usize = 100;
/// After so many rounds a loop is left, and what it changes is unknown.
const MOST_ROUNDS: usize = 300;

/// Answers the reader's questions about the machine outside the script.
pub trait ScriptEnvironment {
    /// The script at `path`, which `State::resolve` gave, if it can be read.
    fn script(&self, path: &str) -> Option<Rc<Source>>;
    /// The environment after a `module` command, where that can be tried.
    fn after_module(&self, call: &Call) -> Option<Environment>;
}

/// A command that the shell would hand to something else.
#[derive(Debug, Clone)]
pub struct Call {
    /// The expanded words, of which there is at least one.
    pub words: Vec<Text>,
    pub place: Place,
    pub state: State,
    pub certainty: Certainty,
    pub background: bool,
    /// A later stage of a pipeline decides its status.
    pub piped: bool,
    /// It runs in a loop that goes on for an unknown time.
    pub polls: bool,
    /// Its standard input is that from which a loop around it reads its lines.
    pub gets_loops_input: bool,
    pub handling: Handling,
}

/// How sure it is that a command runs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Certainty {
    #[default]
    Sure,
    /// It runs unless an unknown condition stops it.
    Guarded,
    /// An unknown condition chooses between it and something else.
    Alternative,
}

/// What following a script has found.
#[derive(Default)]
pub struct ScriptTrace {
    pub calls: Vec<Call>,
    /// Sourced files that could not be read.
    pub unread: Vec<Text>,
    /// The script ends with `exit` or `exec`, before any text that could not be parsed.
    pub exits: bool,
    /// The shell's state after the last command.
    pub state: State,
}

/// Reads a script and those that it starts, within one budget.
pub struct ScriptReader<'a> {
    host: &'a dyn ScriptEnvironment,
    steps: Cell<usize>,
    depth: Cell<usize>,
    too_deep: Cell<bool>,
    parsed: RefCell<HashMap<String, Rc<Script>>>,
    pub reached: RefCell<Reached>,
}

impl<'a> ScriptReader<'a> {
    pub fn new(host: &'a dyn ScriptEnvironment) -> Self {
        let (steps, depth, too_deep, parsed, reached) = Default::default();
        Self { host, steps, depth, too_deep, parsed, reached }
    }

    pub fn parse(&self, source: Rc<Source>) -> Rc<Script> {
        self.steps.set(self.steps.get() + source.text.len() / 64);
        let mut parsed = self.parsed.borrow_mut();
        parsed.entry(source.text.clone()).or_insert_with(|| Rc::new(Script::parse(source))).clone()
    }

    pub fn run(&self, script: &Script, state: State, certainty: Certainty) -> ScriptTrace {
        let mut shell = Shell::new(self, script.source.clone(), state);
        shell.enclosing.certainty = certainty;
        shell.list(&script.commands);
        let exits = shell.flow == Flow::Exit && !self.is_exhausted();
        shell.run_exit_trap();
        ScriptTrace { exits, state: shell.state, ..shell.trace }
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
pub(super) type Success = Option<bool>;

/// Where the shell goes after a command.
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
pub(super) struct Enclosing {
    pub certainty: Certainty,
    pub background: bool,
    pub piped: bool,
    pub polls: bool,
    pub gets_loops_input: bool,
    pub handling: Handling,
    pub exits: Exits,
    /// A condition leads here, known or not.
    pub is_conditional: bool,
    pub input: Option<Text>,
}

/// One imitated shell, as it follows a script.
pub(super) struct Shell<'a> {
    pub reader: &'a ScriptReader<'a>,
    pub source: Rc<Source>,
    pub state: State,
    pub trace: ScriptTrace,
    pub flow: Flow,
    pub enclosing: Enclosing,
    /// What has been printed, while something collects it.
    pub output: Option<Text>,
    /// Where the word being expanded met a per-rank variable.
    pub early: Option<Place>,
    /// The bytes of the simple command that is being expanded.
    pub statement: std::ops::Range<usize>,
    pub frames: Vec<Frame>,
    pub exit_trap: Option<Text>,
    /// How many commands have been put in the background. `$!` holds this number.
    pub background_jobs: usize,
    /// An unknown condition may have left the loop.
    may_have_left: bool,
}

/// Whether `command` is a `read` from the standard input, alone or as the start of a chain.
fn reads_stdin(command: &ShellCommand) -> bool {
    match &command.kind {
        CommandKind::Chain(first, _) => reads_stdin(first),
        CommandKind::Simple(items) if command.redirects.is_empty() => {
            let mut words = items.iter().filter_map(|item| match item {
                CommandItem::Word(word) => word.bare(),
                CommandItem::Assignment(_) => None,
            });
            words.next() == Some("read") && !words.any(|it| it.starts_with('-') && it.contains('u'))
        }
        _ => false,
    }
}

type Branch<'w, 'a> = Box<dyn FnOnce(&mut Shell<'a>) -> Success + 'w>;

impl<'a> Shell<'a> {
    fn new(reader: &'a ScriptReader<'a>, source: Rc<Source>, state: State) -> Self {
        Self {
            reader,
            source,
            state,
            trace: ScriptTrace::default(),
            flow: Flow::Next,
            enclosing: Enclosing::default(),
            output: None,
            early: None,
            statement: 0..0,
            frames: Vec::new(),
            exit_trap: None,
            background_jobs: 0,
            may_have_left: false,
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

    pub fn list(&mut self, commands: &[ShellCommand]) -> Success {
        let mut status = Some(true);
        for (at, command) in commands.iter().enumerate() {
            if self.flow != Flow::Next {
                break;
            }
            let handling = self.handling_before(&commands[at + 1..], self.enclosing.handling);
            status = self.handled(handling, |shell| shell.command(command));
        }
        status
    }

    fn handled(&mut self, handling: Handling, run: impl FnOnce(&mut Self) -> Success) -> Success {
        let outer = std::mem::replace(&mut self.enclosing.handling, handling);
        let status = run(self);
        self.enclosing.handling = outer;
        status
    }

    fn condition(&mut self, commands: &[ShellCommand]) -> Success {
        self.handled(self.enclosing.handling.of_condition(), |shell| shell.list(commands))
    }

    pub fn command(&mut self, command: &ShellCommand) -> Success {
        if !self.enter() {
            self.flow = Flow::Exit;
            return None;
        }
        let outer = self.enclosing.clone();
        self.spend(outer.input.as_ref().map_or(0, |text| text.value.len() / 4096));
        let mut output = None;
        for redirect in &command.redirects {
            self.enclosing.gets_loops_input &=
                !matches!(redirect, Redirect::Text(_) | Redirect::Input(_));
            match redirect {
                Redirect::Text(body) => {
                    self.enclosing.input = body.get().map(|body| self.text(body))
                }
                Redirect::Input(path) => {
                    let path = self.text(path);
                    self.enclosing.input = self.state.written(&path.value).cloned();
                }
                Redirect::Output(target, appends) => output = Some((self.text(target), *appends)),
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
        self.enclosing = outer;
        self.leave();
        status
    }

    pub fn printed_by(&mut self, run: impl FnOnce(&mut Self) -> Success) -> Text {
        let outer = self.output.replace(Text::new(""));
        run(self);
        std::mem::replace(&mut self.output, outer).unwrap_or(Text::new(UNKNOWN))
    }

    pub fn subshell(&mut self, commands: &[ShellCommand]) -> Success {
        let (outer, trap) = (self.state.clone(), self.exit_trap.take());
        let exits = self.enclosing.exits;
        let own = Some(self.enclosing.handling);
        self.enclosing.exits = Exits { of_function: own, of_subshell: own, is_in_loop: false };
        let status = self.list(commands);
        self.enclosing.exits = exits;
        self.state = State { files: self.state.files.clone(), ..outer };
        (self.flow, self.exit_trap) = (Flow::Next, trap);
        status
    }

    fn kind(&mut self, kind: &CommandKind) -> Success {
        self.enclosing.is_conditional |=
            matches!(kind, CommandKind::Chain(..) | CommandKind::If(..) | CommandKind::Case(..));
        match kind {
            CommandKind::Simple(items) => self.simple(items),
            CommandKind::Group(commands) => self.list(commands),
            CommandKind::Subshell(commands) => self.subshell(commands),
            CommandKind::Not(command) => {
                self.condition(std::slice::from_ref(command)).map(|succeeded| !succeeded)
            }
            CommandKind::Test(words) => self.double_brackets(words),
            CommandKind::Arithmetic(parts) => {
                self.early = None;
                self.number(parts).map(|value| value != 0)
            }
            CommandKind::Pipeline(stages) => self.pipeline(stages),
            CommandKind::Chain(first, rest) => self.chain(first, rest),
            CommandKind::If(arms, otherwise) => self.conditional(arms, otherwise),
            CommandKind::Case(subject, arms) => self.case(subject, arms),
            CommandKind::For { name, words, body } => self.for_loop(name, words.as_deref(), body),
            CommandKind::Loop { condition, until, body, step } => {
                let (condition, until) = match condition.as_slice() {
                    [ShellCommand { kind: CommandKind::Not(inner), .. }] => {
                        (std::slice::from_ref(&**inner), !*until)
                    }
                    all => (all, *until),
                };
                let handling = match self.enclosing.handling.of_condition() {
                    Handling::Tested if until => Handling::Retried,
                    handling => handling,
                };
                self.enclosing.gets_loops_input |= condition.first().is_some_and(reads_stdin);
                self.run_loop(body, step, |shell| {
                    let continues = shell
                        .handled(handling, |it| it.list(condition))
                        .map(|holds| holds != until);
                    shell.enclosing.polls |= continues.is_none() || shell.may_have_left;
                    continues
                })
            }
            CommandKind::Background(command) => {
                self.enclosing.background = true;
                self.background_jobs += 1;
                if self.enclosing.handling != Handling::Ignored {
                    self.enclosing.handling = Handling::IfAwaited(self.background_jobs);
                }
                self.subshell(std::slice::from_ref(command));
                Some(true)
            }
            CommandKind::Function(name, body) => {
                let function = (self.source.clone(), body.clone());
                Rc::make_mut(&mut self.state.functions).insert(name.clone(), function);
                Some(true)
            }
        }
    }

    fn pipeline(&mut self, stages: &[ShellCommand]) -> Success {
        let (last, earlier) = stages.split_last()?;
        let was_piped = std::mem::replace(&mut self.enclosing.piped, true);
        let handling = self.enclosing.handling.before_pipe(last, self.state.pipefail);
        for stage in earlier.chunks(1) {
            let printed = self.printed_by(|shell| shell.handled(handling, |it| it.subshell(stage)));
            (self.enclosing.input, self.enclosing.gets_loops_input) = (Some(printed), false);
        }
        self.enclosing.piped = was_piped;
        self.subshell(std::slice::from_ref(last)).filter(|_| !self.state.pipefail)
    }

    fn chain(&mut self, first: &ShellCommand, rest: &[(bool, ShellCommand)]) -> Success {
        let outer = self.enclosing.handling;
        self.enclosing.handling = self.handling_in_chain(rest, outer);
        let mut status = self.command(first);
        for (at, (needs_success, command)) in rest.iter().enumerate() {
            if self.flow != Flow::Next || self.reader.is_exhausted() {
                break;
            }
            self.spend((rest.len() - at) / 64);
            self.enclosing.handling = self.handling_in_chain(&rest[at + 1..], outer);
            match status {
                Some(succeeded) if succeeded == *needs_success => status = self.command(command),
                Some(_) => {}
                None if *needs_success => {
                    self.run_or_skip(Certainty::Guarded, |it| it.command(command))
                }
                None => self.run_or_skip(Certainty::Alternative, |it| it.command(command)),
            }
        }
        status
    }

    fn run_or_skip(&mut self, certainty: Certainty, run: impl FnOnce(&mut Self) -> Success) {
        self.run_branches(certainty, vec![Box::new(run), Box::new(|_| None)]);
    }

    /// Follows each branch from the present state, and merges the states of those that do not exit.
    fn run_branches(&mut self, certainty: Certainty, branches: Vec<Branch<'_, 'a>>) {
        let before = self.state.clone();
        let printed = self.output.as_ref().map(|text| text.value.len());
        let outer = self.enclosing.certainty;
        self.enclosing.certainty = outer.max(certainty);
        let mut merged: Option<(State, Flow)> = None;
        for branch in branches {
            (self.state, self.flow) = (before.clone(), Flow::Next);
            branch(self);
            self.spend(self.state.variables.len() / 8);
            match &mut merged {
                _ if self.flow == Flow::Exit => {}
                None => merged = Some((self.state.clone(), self.flow)),
                Some((state, flow)) => {
                    state.merge(&self.state);
                    if *flow != self.flow {
                        let leaves = |flow| matches!(flow, Flow::Break | Flow::Return);
                        self.may_have_left |= leaves(*flow) || leaves(self.flow);
                        *flow = Flow::Next;
                    }
                }
            }
        }
        (self.state, self.flow) = merged.unwrap_or((before, Flow::Exit));
        self.enclosing.certainty = outer;
        if self.output.as_ref().map(|text| text.value.len()) != printed {
            self.output = Some(Text::new(UNKNOWN));
        }
    }

    fn conditional(&mut self, arms: &[IfArm], otherwise: &[ShellCommand]) -> Success {
        let mut open = Vec::new();
        let mut last = otherwise;
        for (condition, body) in arms {
            let is_negated =
                matches!(condition.last().map(|it| &it.kind), Some(CommandKind::Not(_)));
            let on_failure = if is_negated { body } else { otherwise }
                .last()
                .filter(|_| is_negated || arms.len() == 1);
            let handling = self.handling_by(on_failure.as_slice(), self.enclosing.handling);
            let handling =
                self.handling_of_try(body.last().filter(|_| !is_negated)).unwrap_or(handling);
            let asked = match condition.as_slice() {
                [ShellCommand { kind: CommandKind::Not(inner), .. }] => {
                    self.handled(handling, |shell| shell.command(inner)).map(|succeeded| !succeeded)
                }
                _ => self.handled(handling, |shell| shell.list(condition)),
            };
            match asked {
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
    fn one_of<'c>(
        &mut self,
        mut open: Vec<&'c [ShellCommand]>,
        last: &'c [ShellCommand],
    ) -> Success {
        if open.is_empty() || self.flow != Flow::Next {
            return self.list(last);
        }
        let alone = open.len() == 1 && last.is_empty();
        open.push(last);
        let branches =
            open.into_iter().map(|body| Box::new(move |it: &mut Self| it.list(body)) as Branch);
        let certainty = if alone { Certainty::Guarded } else { Certainty::Alternative };
        self.run_branches(certainty, branches.collect());
        None
    }

    fn case(&mut self, subject: &RawWord, arms: &[(Vec<RawWord>, Vec<ShellCommand>)]) -> Success {
        let subject = self.text(subject).value;
        let mut open = Vec::new();
        for (patterns, body) in arms {
            let mut is_unknown = false;
            for word in patterns {
                let pattern = self.pattern(&word.parts);
                let clear =
                    is_known(&subject) && subject.len() < 4096 && pattern::is_plain(&pattern);
                if pattern == "*" || (clear && pattern::matches(&pattern, &subject)) {
                    return self.one_of(open, body);
                }
                is_unknown |= !clear;
            }
            open.extend(is_unknown.then_some(body.as_slice()));
        }
        self.one_of(open, &[])
    }

    fn for_loop(
        &mut self,
        name: &str,
        words: Option<&[RawWord]>,
        body: &[ShellCommand],
    ) -> Success {
        let items = match (words, &self.state.arguments) {
            (Some(words), _) => self.fields(words),
            (None, Some(arguments)) => arguments.to_vec(),
            (None, None) => vec![Text::new(UNKNOWN)],
        };
        let mut items = items.into_iter();
        self.run_loop(body, &[], |shell| {
            let Some(item) = items.next() else { return Some(false) };
            let counted = !item.value.contains(UNKNOWN);
            shell.state.set(name, item);
            counted.then_some(true)
        })
    }

    fn run_loop(
        &mut self,
        body: &[ShellCommand],
        step: &[Part],
        mut continues: impl FnMut(&mut Self) -> Success,
    ) -> Success {
        let outer = std::mem::take(&mut self.may_have_left);
        self.enclosing.exits.is_in_loop = true;
        let round = |shell: &mut Self| {
            shell.handled(shell.enclosing.handling.inside(), |shell| shell.list(body));
            if shell.flow == Flow::Continue {
                shell.flow = Flow::Next;
            }
            shell.number(step).map(|_| true)
        };
        for count in 0.. {
            let answer = continues(self);
            if answer == Some(false) || self.flow != Flow::Next {
                break;
            }
            if answer.is_none() || count == MOST_ROUNDS || self.may_have_left {
                self.run_or_skip(Certainty::Guarded, round);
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
    pub fn include(&mut self, source: Rc<Source>) -> Success {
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
