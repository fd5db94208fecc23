//! Finds the Python program that a job's command starts: directly, through a launcher or in a script.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::Workspace;
use crate::check::COMMANDS;
use crate::diagnostic::OkOrLog;
use crate::host::{Document, Word, files, shell};
use crate::python::{Code, Entry, KNOWN, LauncherCall, Sharing};
use crate::recipe::{Job, Placeholders};
use crate::shape::Framework;

/// A larger file is no script that a person wrote.
const LARGEST_SCRIPT: u64 = 1 << 20;
/// Scripts that start scripts are followed this far.
const DEEPEST: usize = 3;
/// The options of `uv run` that only say how to treat the lock, which sortie never changes.
const OF_UV: [&str; 5] = ["--frozen", "--locked", "--no-sync", "--offline", "--"];

/// What a command runs in Python.
pub struct PythonProgram {
    /// The word that names the interpreter, the launcher, or the script whose first line names one.
    pub starter: String,
    /// The top-level names of the installed modules that its code imports.
    pub imports: BTreeSet<String>,
    /// If the command begins with `uv run`, which the job leaves out, the extras and groups that it names.
    pub of_uv: Option<Vec<String>>,
    pub code: Code,
    pub entry: Option<Entry>,
    pub framework: Framework,
    /// This is `None` where the command may start more than the code that was read.
    pub sharing: Option<Sharing>,
    pub launcher: Option<LauncherCall>,
    /// Whether a script starts it, so that the command has no place for the launcher's options.
    pub is_in_script: bool,
    /// The text of the shell scripts that start it.
    pub scripts: String,
    /// Whether it looks for tests in the folder where it is started.
    pub runs_tests: bool,
}

/// The programs that have been read in one call. The points of a sweep mostly share one.
#[derive(Default)]
pub(super) struct PythonPrograms(HashMap<String, Rc<PythonProgram>>);

/// One start of Python.
pub(super) struct Start {
    /// The place of `starter` among the command's words.
    pub at: usize,
    starter: String,
    entry: Option<Entry>,
    pub launcher: Option<LauncherCall>,
}

/// What a command and its scripts start.
#[derive(Default)]
struct Starts {
    all: Vec<Start>,
    has_other_programs: bool,
    scripts: String,
    /// The extras and groups of a script's `uv run`.
    of_uv: Option<Vec<String>>,
    is_in_script: bool,
}

/// Replaces a leading `uv run` by what uv would start. If there was one, returns its extras and groups.
pub(super) fn without_uv(command: &mut Vec<Word>) -> Option<Vec<String>> {
    let words = Vec::from_iter(command.iter().map(Word::to_string));
    words.get(..2).filter(|start| name_of(&start[0]) == "uv" && start[1] == "run")?;
    let (mut at, mut extras) = (2, Vec::new());
    let next = loop {
        let word = words.get(at)?;
        match word.split_once('=').map_or((&**word, None), |(name, value)| (name, Some(value))) {
            ("--extra" | "--group", Some(name)) => extras.push(name.to_owned()),
            ("--extra" | "--group", None) => {
                at += 1;
                extras.push(words.get(at)?.clone());
            }
            (option, _) if OF_UV.contains(&option) => {}
            (option, _) if option.starts_with('-') && option != "-m" => return None,
            _ => break word,
        }
        at += 1;
    };
    let python = (next == "-m" || next.ends_with(".py")).then(|| Word::literal("python"));
    command.splice(..at, python);
    Some(extras)
}

fn name_of(program: &str) -> &str {
    program.rsplit('/').next().unwrap_or(program)
}

impl Start {
    /// The first interpreter or launcher among `words`. Wrappers such as a profiler may stand before it.
    pub(super) fn among(words: &[String]) -> Option<Self> {
        let program = COMMANDS.program_of(words).map(name_of);
        if program.is_some_and(|it| COMMANDS.utilities.has(it) && !is_runner(words)) {
            return None;
        }
        (0..words.len()).find_map(|at| {
            let (starter, rest) = (words[at].clone(), &words[at..]);
            let (entry, launcher) = match LauncherCall::of_command(rest) {
                Some(call) => (call.entry.clone(), Some(call)),
                None if COMMANDS.is_python(&starter) => match entry_of(rest) {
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

fn is_runner(words: &[String]) -> bool {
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
fn commands_in(script: &str) -> Vec<Vec<String>> {
    const KEYWORDS: &str = "exec then do else if ! { while until";
    let joined = script.replace("\r\n", "\n").replace("\\\n", " ");
    let is_end = |word: &String| ["&&", "||", "|", "&", ";"].contains(&word.as_str());
    let is_before = |word: &&String| {
        KEYWORDS.split(' ').any(|it| it == *word)
            || word.split_once('=').is_some_and(|(name, _)| shell::is_variable_name(name))
    };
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

impl Workspace<'_> {
    /// The Python program of `job`, whose command gets `arguments`. An ad hoc job has no other words.
    pub(super) fn python_program(
        &self,
        job: &Job,
        (arguments, is_ad_hoc): (&[String], bool),
        known: &mut PythonPrograms,
    ) -> Option<Rc<PythonProgram>> {
        let base = if is_ad_hoc { self.folder } else { &self.recipe.root };
        let mut words = self.words_before_build(job, arguments, is_ad_hoc);
        let of_uv = without_uv(&mut words);
        let words = Vec::from_iter(words.iter().map(|word| word.expand(self.environment)));
        let mut starts = Starts::default();
        self.find_starts(&words, base, 0, &mut starts);
        // A program of the lock's environment is not on the caller's path.
        if let Some(name) = words.first().filter(|_| of_uv.is_some() && starts.all.is_empty()) {
            let entry = Some(Entry::Module(name.clone()));
            starts.all.push(Start { at: 0, starter: name.clone(), entry, launcher: None });
        }
        let entries = Vec::from_iter(starts.all.iter().map(|it| (&it.starter, &it.entry)));
        let launchers = starts.all.iter().flat_map(|it| &it.launcher);
        let of_launcher = Vec::from_iter(launchers.map(|it| &it.given));
        let key = format!("{entries:?} {of_launcher:?} {of_uv:?} {}", starts.scripts);
        if !known.0.contains_key(&key) {
            let program =
                PythonProgram { of_uv: of_uv.or(starts.of_uv.take()), ..self.read(starts, base)? };
            known.0.insert(key.clone(), Rc::new(program));
        }
        known.0.get(&key).cloned()
    }

    /// The command, in which a placeholder that needs the build or the request stands for itself.
    fn words_before_build(&self, job: &Job, arguments: &[String], is_ad_hoc: bool) -> Vec<Word> {
        let mut placeholders = Placeholders::default();
        job.placeholders().for_each(|name| placeholders.set(name, format!("{{{name}}}")));
        placeholders.set_path("source", &self.recipe.root);
        placeholders.set_words("launcher", Vec::new());
        for (name, value) in &job.vars {
            let words = value.items().iter().map(|it| Word::literal(it.to_string())).collect();
            placeholders.set_words(&format!("vars.{name}"), words);
        }
        let filling = placeholders.filling(&job.document);
        let own = job.command.as_ref().filter(|_| !is_ad_hoc).and_then(|it| it.words(filling).ok());
        let typed = arguments.iter().map(|it| filling.verbatim(it).unwrap_or(Word::literal(it)));
        own.into_iter().flatten().chain(typed).collect()
    }

    fn find_starts(&self, words: &[String], base: &Path, depth: usize, starts: &mut Starts) {
        let is_assignment = |word: &&String| {
            word.split_once('=').is_some_and(|(name, _)| shell::is_variable_name(name))
        };
        let mut own = Vec::from_iter(words.iter().skip_while(is_assignment).map(Word::literal));
        starts.of_uv = without_uv(&mut own).or(starts.of_uv.take());
        let mut words = Vec::from_iter(own.iter().map(Word::to_string));
        // Scripts often keep the interpreter in a variable.
        if words.first().is_some_and(|it| it.starts_with('$') && !it.contains('/'))
            && words.iter().any(|it| it == "-m" || it.ends_with(".py"))
            && Start::among(&words).is_none()
        {
            starts.has_other_programs |= !words[0].to_lowercase().contains("py");
            words[0] = "python".into();
        }
        let words = &words;
        let program = COMMANDS.program_of(words).unwrap_or_default();
        let rest = Vec::from_iter(words.iter().skip_while(|it| *it != program).skip(1));
        if let Some(start) = Start::among(words) {
            starts.has_other_programs |= start.starter != program && !is_runner(words);
            starts.is_in_script |= depth > 0;
            return starts.all.push(start);
        }
        let is_shell = COMMANDS.shells.has(name_of(program));
        let file = match rest.iter().find(|word| !word.starts_with('-')) {
            Some(script) if is_shell => Some(base.join(script)),
            _ if program.contains('/') => Some(base.join(program)),
            _ => self.environment.which(program),
        };
        let inline = rest.windows(2).find(|it| it[0].starts_with('-') && it[0].ends_with('c'));
        let is_housekeeping = COMMANDS.is_housekeeping(name_of(program));
        let text = match inline.filter(|_| is_shell) {
            _ if is_housekeeping => return,
            Some(pair) => Some(pair[1].clone()),
            None => file.as_ref().filter(|it| is_shell || files::is_script(it)).and_then(|file| {
                let bytes = files::read_bytes(file, LARGEST_SCRIPT).ok_or_log()?;
                Some(String::from_utf8_lossy(&bytes).into_owned())
            }),
        };
        let first_line = text.as_ref().and_then(|it| it.lines().next()?.strip_prefix("#!"));
        let named = |is_it: &dyn Fn(&str) -> bool| {
            first_line.is_some_and(|line| line.split_whitespace().any(|it| is_it(name_of(it))))
        };
        let is_python = named(&|it| COMMANDS.is_python(it));
        let own = self.own_console_script(program, text.as_deref().filter(|_| is_python));
        if is_python || own.is_some() || KNOWN.project.test_runners.has(program) {
            // An environment's `bin` holds installed programs, whose work lies in their packages.
            let is_installed = |file: &PathBuf| file.with_file_name("python").exists();
            let script = file.filter(|it| program.contains('/') && !is_installed(it));
            let entry = script.map(Entry::Script).or(own);
            let entry = entry.or(Some(Entry::Module(name_of(program).to_owned())));
            starts.is_in_script |= depth > 0;
            return starts.all.push(Start {
                at: 0,
                starter: program.into(),
                entry,
                launcher: None,
            });
        }
        let is_installed = !is_shell && !program.contains('/');
        match text.as_ref().filter(|_| is_shell || named(&|it| COMMANDS.shells.has(it))) {
            Some(text) if depth < DEEPEST && !is_installed => {
                starts.scripts += &format!("{text}\n");
                commands_in(text)
                    .iter()
                    .for_each(|it| self.find_starts(it, base, depth + 1, starts))
            }
            // A word such as `set` or `fi` names no program.
            _ => starts.has_other_programs |= file.is_some() || program.contains('$'),
        }
    }

    /// The code of the command `name`, if the project provides that. `installed` is the text of the
    /// script that an installer has made of it.
    fn own_console_script(&self, name: &str, installed: Option<&str>) -> Option<Entry> {
        let root = &self.recipe.root;
        let declared = || {
            let file = Some(root.join("pyproject.toml")).filter(|it| it.is_file())?;
            let scripts =
                Document::read(&file).and_then(|it| it.table("project")?.table("scripts"));
            let target: String = scripts.and_then(|it| it.value(name)).ok_or_log()??;
            let (module, function) = target.split_once(':')?;
            Some(format!("import {module}\n{function}()"))
        };
        let entry = Entry::Inline(declared().or(installed.map(str::to_owned))?);
        let is_own = !Code::read(&entry, &[root.clone(), root.join("src")]).files.is_empty();
        is_own.then_some(entry)
    }

    fn read(&self, starts: Starts, base: &Path) -> Option<PythonProgram> {
        let root = &self.recipe.root;
        let searched =
            self.environment.get("PYTHONPATH").into_iter().flat_map(std::env::split_paths);
        let mut folders = vec![base.to_owned(), root.clone(), root.join("src")];
        folders.extend(searched.map(|folder| base.join(folder)).filter(|it| it.starts_with(root)));
        let located = |entry: &Entry| match entry {
            Entry::Script(path) => Entry::Script(script_at(&base.join(path))),
            other => other.clone(),
        };
        let main = starts.all.iter().find(|it| it.launcher.is_some()).or(starts.all.last())?;
        let read = |it: &Start| {
            it.entry.as_ref().map(|it| Code::read(&located(it), &folders)).unwrap_or_default()
        };
        let mut code = read(main);
        starts
            .all
            .iter()
            .filter(|it| !std::ptr::eq(*it, main))
            .for_each(|it| code.absorb(read(it)));
        let (framework, sharing) = match main.launcher {
            Some(_) => (Framework::Torch, Sharing::Spawns),
            None => code.framework(),
        };
        let is_whole = code.is_read && !starts.has_other_programs;
        let is_runner = |entry: &Entry| match entry {
            Entry::Module(name) => KNOWN.project.test_runners.has(name),
            _ => false,
        };
        Some(PythonProgram {
            starter: main.starter.clone(),
            imports: code.imports.clone(),
            of_uv: None,
            code,
            entry: main.entry.as_ref().map(located),
            framework,
            sharing: (is_whole || sharing != Sharing::Alone).then_some(sharing),
            launcher: main.launcher.clone(),
            is_in_script: starts.is_in_script,
            scripts: starts.scripts.clone(),
            runs_tests: starts.all.iter().flat_map(|it| &it.entry).any(is_runner),
        })
    }
}

/// Python runs a folder through its `__main__.py`.
fn script_at(path: &Path) -> PathBuf {
    if path.is_dir() { path.join("__main__.py") } else { path.components().collect() }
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
        assert_eq!(without("uv run torchrun a.py"), "torchrun a.py");
        assert_eq!(without("uv run --with six a.py"), "uv run --with six a.py");
    }
}
