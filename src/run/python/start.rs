//! Reads a command line for the start of Python in it.

use std::path::Path;

use crate::check::COMMANDS;
use crate::host::{Word, shell};
use crate::python::{Entry, KNOWN, LauncherCall};

/// What a command says to `uv run`.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct UvRun {
    /// Its extras and groups, and the switches that choose such.
    pub extras: Vec<String>,
    /// An option under which uv would use another environment than the lock's.
    pub other_option: Option<String>,
    /// The script, if uv is to find the interpreter for it.
    pub script: Option<String>,
}

/// One start of Python.
pub(in crate::run) struct Start {
    /// The place of `starter` among the command's words.
    pub at: usize,
    pub starter: String,
    pub entry: Option<Entry>,
    pub launcher: Option<LauncherCall>,
}

/// Replaces `uv run`, which may follow a prefix such as `env`, by what uv would start.
pub(in crate::run) fn without_uv(command: &mut Vec<Word>) -> Option<UvRun> {
    let words = Vec::from_iter(command.iter().map(Word::to_string));
    let is_setting = |word: &&String| shell::is_assignment(word);
    let uv = COMMANDS.program_of(&words[words.iter().take_while(is_setting).count()..])?;
    let first = words.iter().position(|word| word == uv).filter(|_| name_of(uv) == "uv")?;
    let (mut at, mut found, mut is_running) = (first + 1, UvRun::default(), false);
    let next = loop {
        let word = words.get(at)?;
        match word.split_once('=').map_or((&**word, None), |(name, value)| (name, Some(value))) {
            ("run", None) if !is_running => is_running = true,
            (option, _) if KNOWN.uv.ignored.has(option) => {}
            _ if !is_running => return None,
            ("--extra" | "--group", Some(name)) => found.extras.push(name.to_owned()),
            ("--extra" | "--group", None) => {
                at += 1;
                found.extras.push(words.get(at)?.clone());
            }
            (option, _) if KNOWN.uv.choices.has(option) => found.extras.push(option.to_owned()),
            (option, _) if option.starts_with('-') && option != "-m" => {
                return Some(UvRun { other_option: Some(option.to_owned()), ..found });
            }
            _ => break word,
        }
        at += 1;
    };
    found.script = next.ends_with(".py").then(|| next.clone());
    let python = (next == "-m" || found.script.is_some()).then(|| Word::literal("python"));
    command.splice(first..at, python);
    Some(found)
}

pub(super) fn name_of(program: &str) -> &str {
    program.rsplit('/').next().unwrap_or(program)
}

impl Start {
    /// The first interpreter or launcher among `words`. Wrappers such as a profiler may stand before it.
    pub(in crate::run) fn among(words: &[String]) -> Option<Self> {
        let program = COMMANDS.program_of(words).map(name_of);
        if program.is_some_and(|it| COMMANDS.utilities.has(it) && !is_runner(words)) {
            return None;
        }
        (0..words.len()).find_map(|at| {
            let (starter, rest) = (words[at].clone(), &words[at..]);
            let (entry, launcher) = match LauncherCall::of_command(rest) {
                Some(call) => (call.entry.clone(), Some(call)),
                None if COMMANDS.is_python(&starter) => match entry_of(rest) {
                    Some((Entry::Module(name), length))
                        if KNOWN.project.script_runners.has(&name) =>
                    {
                        let script = rest[length..].iter().find(|it| it.ends_with(".py"));
                        (
                            Some(script.map_or(Entry::Module(name), |it| Entry::Script(it.into()))),
                            None,
                        )
                    }
                    Some((Entry::Module(name), length)) => {
                        match LauncherCall::of_module(&name, length, rest) {
                            Some(call) => (call.entry.clone(), Some(call)),
                            None => (Some(Entry::Module(name)), None),
                        }
                    }
                    other => (other.map(|(entry, _)| entry), None),
                },
                None => return None,
            };
            // As an argument of another program, the word alone may mean anything.
            let is_file = |it: &Path| it.extension().is_some_and(|ending| ending == "py");
            let is_call = match &entry {
                _ if Some(name_of(&starter)) == program => true,
                Some(Entry::Script(path)) => is_file(path),
                other => other.is_some(),
            };
            is_call.then_some(Self { at, starter, entry, launcher })
        })
    }
}

pub(super) fn is_runner(words: &[String]) -> bool {
    COMMANDS.launches.runners.is_match(&words.join(" "))
}

/// What the interpreter's command line `words` runs, and the number of words up to its end.
fn entry_of(words: &[String]) -> Option<(Entry, usize)> {
    let mut at = 1;
    loop {
        let word = words.get(at)?;
        at += 1;
        let Some(letters) = word.strip_prefix('-') else {
            return Some((Entry::Script(word.into()), at));
        };
        // Short options may be joined, as in `-um`, and may have their value attached.
        let Some(place) = letters.find(['c', 'm', 'W', 'X']).filter(|_| !letters.starts_with('-'))
        else {
            continue;
        };
        let mut value = letters[place + 1..].to_owned();
        if value.is_empty() {
            value.clone_from(words.get(at)?);
            at += 1;
        }
        match &letters[place..=place] {
            "c" => return Some((Entry::Inline(value), at)),
            "m" => return Some((Entry::Module(value), at)),
            _ => {}
        }
    }
}

/// The simple commands of a shell's `script`, without what stands before their programs.
pub(super) fn commands_in(script: &str) -> Vec<Vec<String>> {
    const KEYWORDS: &str = "exec then do else if ! { while until";
    let joined = script.replace("\r\n", "\n").replace("\\\n", " ");
    let is_end = |word: &String| ["&&", "||", "|", "&", ";"].contains(&word.as_str());
    let is_before =
        |word: &&String| KEYWORDS.split(' ').any(|it| it == *word) || shell::is_assignment(word);
    let mut commands = Vec::new();
    for line in joined.lines() {
        let plain = || line.split_whitespace().map(String::from).collect();
        let words = shlex::split(line).unwrap_or_else(plain).into_iter();
        let words = Vec::from_iter(words.flat_map(|word| match word.strip_suffix(';') {
            Some(inner) if !inner.is_empty() => vec![inner.to_owned(), ";".into()],
            _ => vec![word],
        }));
        let of_part = |part: &[String]| Vec::from_iter(part.iter().skip_while(is_before).cloned());
        commands.extend(words.split(is_end).map(of_part).filter(|it| !it.is_empty()));
    }
    commands
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(line: &str) -> Option<Entry> {
        Start::among(&shlex::split(line).unwrap())?.entry
    }

    #[test]
    fn the_entry_is_found_behind_options_and_wrappers() {
        let script = Some(Entry::Script("a.py".into()));
        assert_eq!(entry("env A=1 /v/bin/python3.12 -u -X dev -Wignore a.py -m b"), script);
        assert_eq!(entry("nsys profile python a.py"), script);
        assert_eq!(entry("python -m cProfile -o out a.py"), script);
        assert_eq!(entry("conda run -n x python a.py"), script);
        assert_eq!(entry("python -m torch.distributed.run --nnodes 2 a.py"), script);
        assert_eq!(entry("python -um a.b"), Some(Entry::Module("a.b".into())));
        assert_eq!(entry("echo python a.py"), None);
        assert_eq!(entry("./solver --language python input"), None);
    }

    #[test]
    fn uv_is_left_out_unless_it_has_work_to_do() {
        let without = |line: &str| {
            let mut words = Vec::from_iter(line.split(' ').map(Word::literal));
            without_uv(&mut words);
            Word::command_line(&words)
        };
        assert_eq!(without("uv run --frozen a.py -x"), "python a.py -x");
        assert_eq!(without("uv run --extra cuda --group=a -m b"), "python -m b");
        assert_eq!(without("timeout 9 uv -q run --no-dev a.py"), "timeout 9 python a.py");
        assert_eq!(without("uv run torchrun a.py"), "torchrun a.py");
        assert_eq!(without("uv run --with six a.py"), "uv run --with six a.py");
    }
}
