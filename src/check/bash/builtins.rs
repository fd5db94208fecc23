//! Simple commands: assignments, functions, and the builtins that change the shell.

use std::rc::Rc;

use super::run::{Call, Enclosing, Flow, Shell, Success};
use super::state::{ArrayKey, Variable};
use super::syntax::{Assigned, Assignment, CommandItem};
use super::{Certainty, Place, SPOOL, Source, Text, UNKNOWN, is_known};
use crate::host::shell::is_variable_name;

pub(super) const DECLARING: [&str; 5] = ["export", "local", "declare", "typeset", "readonly"];
/// Builtins that do nothing that matters here.
const IGNORED: [&str; 10] =
    [":", "true", "ulimit", "umask", "shopt", "alias", "unalias", "hash", "times", "disown"];

/// The variables that a function's `local` hides.
pub(super) type Frame = Vec<(String, Option<Rc<Variable>>)>;

impl Shell<'_> {
    pub(super) fn simple(&mut self, items: &[CommandItem]) -> Success {
        self.early = None;
        let span = |item: &CommandItem| match item {
            CommandItem::Word(word) => word.span.clone(),
            CommandItem::Assignment(assignment) => assignment.span.clone(),
        };
        if let Some((first, last)) = items.first().zip(items.last()) {
            self.statement = span(first).start..span(last).end;
            self.note(self.statement.clone(), None);
        }
        let leading =
            items.iter().take_while(|item| matches!(item, CommandItem::Assignment(_))).count();
        let assignments = |items| {
            <[CommandItem]>::iter(items).filter_map(|item| match item {
                CommandItem::Assignment(assignment) => Some(assignment),
                CommandItem::Word(_) => None,
            })
        };
        let inner = self.handling_of_substitutions(items);
        let own = std::mem::replace(&mut self.enclosing.handling, inner);
        let words = self.fields(items.iter().filter_map(|item| match item {
            CommandItem::Word(word) => Some(word),
            CommandItem::Assignment(_) => None,
        }));
        self.spend(self.state.variables.len() / 32);
        let Some(first) = words.first() else {
            let calls = self.trace.calls.len();
            assignments(items).for_each(|assignment| self.assign(assignment));
            return (self.trace.calls.len() == calls).then_some(true);
        };
        if DECLARING.contains(&first.value.as_str()) {
            return self.declare(&words, assignments(items).collect());
        }
        let mut hidden = Frame::new();
        for assignment in assignments(&items[..leading]) {
            hidden.push(self.binding(&assignment.name));
            self.assign(assignment);
            self.state.variable(&assignment.name).exported = true;
        }
        self.enclosing.handling = own;
        let place = self.source.place(span(&items[leading]).start..span(items.last()?).end);
        let function = self.state.functions.get(&first.value).filter(|_| first.value != "module");
        let status = match function.cloned() {
            Some((source, body)) => {
                let source = std::mem::replace(&mut self.source, source);
                self.frames.push(Frame::new());
                let Enclosing { handling, exits, .. } = &mut self.enclosing;
                (exits.of_function, exits.is_in_loop) = (Some(*handling), false);
                self.with_arguments(&words[1..], |shell| shell.command(&body));
                let locals = self.frames.pop().unwrap_or_default();
                self.restore(locals);
                self.source = source;
                None
            }
            None => self.builtin(&words, place),
        };
        self.restore(hidden);
        status
    }

    fn binding(&self, name: &str) -> (String, Option<Rc<Variable>>) {
        (name.to_owned(), self.state.variables.get(name).cloned())
    }

    fn restore(&mut self, frame: Frame) {
        for (name, variable) in frame.into_iter().rev() {
            let variables = Rc::make_mut(&mut self.state.variables);
            match variable {
                Some(variable) => variables.insert(name.into(), variable),
                None => variables.remove(name.as_str()),
            };
        }
    }

    fn with_arguments(&mut self, arguments: &[Text], run: impl FnOnce(&mut Self) -> Success) {
        let outer = self.state.arguments.replace(arguments.into());
        run(self);
        self.state.arguments = outer;
        self.take_return();
    }

    fn take_return(&mut self) {
        if self.flow == Flow::Return {
            self.flow = Flow::Next;
        }
    }

    /// Sets one item. With an unknown key, any of them may have changed.
    pub(super) fn store(&mut self, name: &str, key: Option<ArrayKey>, text: Text) {
        self.spend(self.state.variables.get(name).map_or(0, |array| array.items.len() / 64));
        match key {
            Some(ArrayKey::Index(0)) => self.state.set(name, text),
            Some(key) => drop(self.state.variable(name).items.insert(key, text)),
            None => self.state.forget(name),
        }
    }

    fn assign(&mut self, assignment: &Assignment) {
        let Assignment { name, index, appends, value, span } = assignment;
        let place = Some(self.source.place(span.clone()));
        let word = match value {
            Assigned::Word(word) => word,
            Assigned::List(words) => {
                let items = self.fields(words);
                return self.assign_list(name, items, *appends);
            }
        };
        let mut text = Text { place, ..self.text(word) };
        let index = index.as_ref().map(|parts| self.string(parts));
        let key = index.map_or(Some(ArrayKey::Index(0)), |index| self.key(name, &index));
        let integer = self.state.variables.get(name.as_str()).is_some_and(|it| it.integer);
        if let Some(old) = key.as_ref().and_then(|key| self.item(name, key)).filter(|_| *appends) {
            self.spend(old.value.len() / 64);
            text.value = format!("{}{}{}", old.value, if integer { "+" } else { "" }, text.value);
            text.early = text.early.or(old.early);
        }
        if integer {
            text.value = self.calculate(&text.value).map_or(UNKNOWN.into(), |it| it.to_string());
        }
        self.store(name, key, text);
    }

    pub(super) fn assign_list(&mut self, name: &str, items: Vec<Text>, appends: bool) {
        let variable = self.state.variable(name);
        if !appends {
            (variable.items, variable.is_uncertain) = Default::default();
        }
        let next = |shell: &mut Self| match shell.state.variable(name).items.last_key_value() {
            Some((ArrayKey::Index(last), _)) => ArrayKey::Index(last.saturating_add(1)),
            _ => ArrayKey::Index(0),
        };
        // Text that is wholly unknown may be any number of items, which shifts the later ones.
        let is_unknown = |text: &str| !text.is_empty() && text.chars().all(|c| c == UNKNOWN);
        let is_uncounted = items.iter().any(|item| is_unknown(&item.value));
        for item in items {
            let (key, item) = match item.value.strip_prefix('[').and_then(|it| it.split_once("]="))
            {
                Some((index, value)) => (self.key(name, index), item.with(value)),
                None => (Some(next(self)), item),
            };
            self.store(name, key, item);
        }
        if is_uncounted {
            self.state.forget(name);
        }
    }

    fn declare(&mut self, words: &[Text], assignments: Vec<&Assignment>) -> Success {
        let command = words[0].value.as_str();
        let (flags, named): (Vec<&Text>, Vec<&Text>) =
            words[1..].iter().partition(|word| word.value.starts_with('-'));
        let has = |flag: char| flags.iter().any(|word| word.value.contains(flag));
        if has('f') || has('p') {
            return None;
        }
        let local = !["export", "readonly"].contains(&command) && !has('g');
        let hide = |shell: &mut Self, name: &str| {
            let binding = shell.binding(name);
            if let Some(frame) = shell.frames.last_mut().filter(|_| local) {
                frame.push(binding);
            }
        };
        let mark = |shell: &mut Self, name: &str| {
            let exports = command == "export" || has('x');
            if exports && !shell.state.variables.contains_key(name) {
                shell.state.forget(name);
            }
            let variable = shell.state.variable(name);
            variable.exported = (variable.exported || exports) && !has('n');
            variable.associative |= has('A');
            variable.integer |= has('i');
        };
        for assignment in assignments {
            hide(self, &assignment.name);
            // `export N=${N:-8}` must find N as it was.
            if has('A') || has('i') {
                mark(self, &assignment.name);
            }
            self.assign(assignment);
            mark(self, &assignment.name);
            if has('n') && command != "export" {
                self.state.forget(&assignment.name);
            }
        }
        for word in named {
            let (name, value) = word.value.split_once('=').unzip();
            let name = name.unwrap_or(&word.value);
            self.state.open |= !is_known(name);
            if is_variable_name(name) {
                hide(self, name);
                mark(self, name);
                value.into_iter().for_each(|value| self.state.set(name, word.with(value)));
            }
        }
        Some(true)
    }

    fn builtin(&mut self, words: &[Text], place: Place) -> Success {
        let (first, rest) = words.split_first()?;
        let values: Vec<&str> = rest.iter().map(|word| word.value.as_str()).collect();
        match (first.value.as_str(), values.as_slice()) {
            (name, _) if IGNORED.contains(&name) => {}
            ("false", _) => return Some(false),
            ("[", [inside @ .., "]"]) | ("test", inside) => return self.test(inside, false),
            // A check that would surely exit lacks a value from outside, which the real job will get.
            ("exit", [status])
                if *status != "0"
                    && self.enclosing.is_conditional
                    && self.enclosing.certainty == Certainty::Sure =>
            {
                self.state.forget_empty();
            }
            ("exit", _) => self.flow = Flow::Exit,
            ("return", _) => self.flow = Flow::Return,
            ("break", _) => self.flow = Flow::Break,
            ("continue", _) => self.flow = Flow::Continue,
            ("exec", []) => {}
            ("exec", _) => {
                self.call(&rest[usize::from(values[0] == "--" && values.len() > 1)..], place);
                self.flow = Flow::Exit;
            }
            ("command" | "builtin", [name, ..]) if !name.starts_with('-') && words.len() < 256 => {
                return self.builtin(rest, place);
            }
            ("getopts", [_, name, ..]) => return self.read("getopts", &[name]),
            ("command" | "type", _) => {
                self.print(Text::new(UNKNOWN));
                return None;
            }
            ("unset", names) => names.iter().for_each(|name| match name.split_once('[') {
                Some((array, _)) => self.state.forget(array),
                None => self.state.unset(name),
            }),
            ("let", expressions) => {
                let values: Vec<_> = expressions.iter().map(|it| self.calculate(it)).collect();
                return values.last()?.map(|value| value != 0);
            }
            ("shift", count) => {
                let count = count.first().map_or(Some(1), |count| count.parse::<usize>().ok());
                let old = self.state.arguments.take();
                self.state.arguments =
                    old.zip(count).map(|(all, n)| all.get(n..).unwrap_or(&all).into());
            }
            ("set", _) => self.set(rest),
            ("cd" | "pushd" | "popd", _) => {
                let target = values.iter().find(|word| !word.starts_with('-'));
                self.state.folder = target.map_or(UNKNOWN.into(), |it| self.state.resolve(it));
                if self.state.folder.len() > 4096 {
                    self.state.folder = UNKNOWN.into();
                }
            }
            ("trap", [_, signals @ ..]) => {
                if signals.iter().any(|signal| ["EXIT", "exit", "0"].contains(signal)) {
                    self.exit_trap = Some(rest[0].clone()).filter(|action| action.value != "-");
                }
            }
            ("eval", _) => return self.eval(rest, place),
            ("source" | ".", [_, ..]) => return self.source_file(&rest[0], &rest[1..]),
            ("read" | "mapfile" | "readarray", _) => return self.read(&first.value, &values),
            ("module" | "ml", _) => return self.module(words, place),
            _ => {
                if let Some(status) = self.utility(words) {
                    return status;
                }
                // These are shell functions, which change the environment.
                self.state.open |= ["conda", "mamba", "micromamba", "spack", "uenv"]
                    .contains(&first.value.as_str());
                self.call(words, place);
                return None;
            }
        }
        Some(true)
    }

    fn call(&mut self, words: &[Text], place: Place) {
        self.spend(self.trace.calls.last().map_or(0, |last| self.state.steps_beside(&last.state)));
        let Enclosing { certainty, background, piped, polls, gets_loops_input, handling, .. } =
            self.enclosing;
        let (words, state) = (words.to_vec(), self.state.clone());
        self.trace.calls.push(Call {
            words,
            place,
            state,
            certainty,
            background,
            piped,
            polls,
            gets_loops_input,
            handling,
        });
        self.spend(4);
        self.print(Text::new(UNKNOWN));
    }

    fn module(&mut self, words: &[Text], place: Place) -> Success {
        self.call(words, place);
        let call = self.trace.calls.last()?;
        let after = self.reader.after_module(call)?;
        let before = self.state.environment();
        for name in before.names().filter(|name| after.raw(name).is_none()) {
            self.state.unset(name);
        }
        for name in after.names().filter(|name| after.raw(name) != before.raw(name)) {
            self.state.export(name, Text::new(after.raw(name).unwrap_or_default()));
        }
        None
    }

    fn set(&mut self, words: &[Text]) {
        let mut rest = words;
        while let [flag, after @ ..] = rest
            && flag.value.starts_with(['-', '+'])
        {
            rest = after;
            let on = flag.value.starts_with('-');
            if flag.value == "--" {
                self.state.arguments = Some([].into());
                break;
            }
            let named = flag.value.ends_with('o').then(|| rest.split_off_first()).flatten();
            let named = named.map(|name| name.value.as_str());
            if named == Some("pipefail") {
                self.state.pipefail = on;
            }
            if flag.value.contains('a') || named == Some("allexport") {
                self.state.exports_all = on;
            }
        }
        if !rest.is_empty() {
            let counted = rest.iter().all(|word| !word.value.contains(UNKNOWN));
            self.state.arguments = counted.then(|| rest.into());
        }
    }

    fn eval(&mut self, words: &[Text], place: Place) -> Success {
        let text = words.iter().map(|word| word.value.as_str()).collect::<Vec<_>>().join(" ");
        self.state.open |= text.starts_with(UNKNOWN);
        let known = self.trace.calls.len();
        let status =
            self.include(Source::made_at(words.first()?.place.clone()?.through(&place), text));
        // The text was expanded once already, perhaps too early.
        let early = words.iter().find_map(|word| word.early.clone());
        for word in self.trace.calls[known..].iter_mut().filter_map(|call| call.words.last_mut()) {
            word.early = word.early.take().or(early.clone());
        }
        status
    }

    fn source_file(&mut self, path: &Text, arguments: &[Text]) -> Success {
        let is_in_spool = self.state.resolve(&path.value).starts_with(SPOOL);
        let Some(source) = self.reader.file(&self.state, &path.value).filter(|_| !is_in_spool)
        else {
            self.state.open = true;
            self.trace.unread.push(path.clone());
            return None;
        };
        let own_path = vec![self.binding("BASH_SOURCE")];
        self.state.forget("BASH_SOURCE");
        if arguments.is_empty() {
            self.include(gist_of_activation(path, &source.text).unwrap_or(source));
            self.take_return();
        } else {
            self.with_arguments(arguments, |shell| shell.include(source));
        }
        self.restore(own_path);
        None
    }

    fn read(&mut self, command: &str, words: &[&str]) -> Success {
        let names: Vec<&str> =
            words.iter().copied().filter(|word| is_variable_name(word)).collect();
        let input = self.enclosing.input.clone().filter(|text| is_known(&text.value));
        let plain =
            words.iter().all(|it| names.contains(it) || it.chars().all(|c| "-ra".contains(c)));
        let line =
            input.filter(|text| command == "read" && plain && text.value.lines().count() == 1);
        let Some(line) = line else {
            names.iter().for_each(|name| self.state.forget(name));
            return None;
        };
        let separators = self.state.get("IFS").map_or(" \t\n".into(), |text| text.value.clone());
        let fields = line.value.trim_end_matches('\n').split(|c| separators.contains(c));
        let fields: Vec<Text> =
            fields.filter(|it| !it.is_empty()).map(|it| line.with(it)).collect();
        if words.iter().any(|word| word.starts_with('-') && word.contains('a')) {
            self.assign_list(names.first()?, fields, false);
        } else if fields.len() == names.len() {
            names.iter().zip(fields).for_each(|(name, field)| self.state.set(name, field));
        } else {
            names.iter().for_each(|name| self.state.forget(name));
        }
        None
    }
}

/// What a virtual environment's `activate` does on Linux. Its branches for other systems would
/// leave `PATH` unknown.
fn gist_of_activation(path: &Text, text: &str) -> Option<Rc<Source>> {
    let is_activation = path.file_name() == "activate" && text.contains("_OLD_VIRTUAL_PATH");
    let mut lines = text.lines().filter(|_| is_activation);
    let prefix = lines.find_map(|line| {
        let value = line.trim().trim_start_matches("export ").strip_prefix("VIRTUAL_ENV=")?;
        value.trim_start_matches(['"', '\'']).starts_with('/').then_some(value)
    })?;
    let gist = format!(
        "deactivate() {{ PATH=$_OLD_VIRTUAL_PATH; unset VIRTUAL_ENV; }}\n\
         _OLD_VIRTUAL_PATH=$PATH\nexport VIRTUAL_ENV={prefix}\nexport PATH=\"$VIRTUAL_ENV/bin:$PATH\"\n"
    );
    Some(Source::made_at(path.place.clone()?, gist))
}
