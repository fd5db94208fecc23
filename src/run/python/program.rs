//! Finds the Python program that a job's command starts: directly, through a launcher or in a script.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::start::{Start, UvRun, commands_in, is_runner, name_of, without_uv};
use crate::check::COMMANDS;
use crate::diagnostic::{OkOrLog, Result};
use crate::host::{Document, Word, files, shell};
use crate::python::{Code, Entry, KNOWN, LauncherCall, Sharing};
use crate::recipe::{Job, Placeholders};
use crate::run::Workspace;
use crate::shape::Framework;

/// A larger file is no script that a person wrote.
const LARGEST_SCRIPT: u64 = 1 << 20;
/// Scripts that start scripts are followed this far.
const DEEPEST: usize = 3;

/// What a command runs in Python.
pub struct PythonProgram {
    /// The word that names the interpreter, the launcher, or the script whose first line names one.
    pub starter: String,
    /// The top-level names of the installed modules that its code imports.
    pub imports: BTreeSet<String>,
    /// The `uv run` of its script, or of its command, which the job leaves out.
    pub of_uv: Option<UvRun>,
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
pub(in crate::run) struct PythonPrograms {
    read: HashMap<String, Rc<PythonProgram>>,
    /// Where each name is on the caller's path, and whether that file is a script.
    on_path: BTreeMap<String, Option<(PathBuf, bool)>>,
    /// What `own_console_script` has found, by its arguments.
    own_scripts: BTreeMap<(String, Option<String>), Option<Entry>>,
}

/// What a command and its scripts start.
#[derive(Default)]
struct Starts {
    all: Vec<Start>,
    has_other_programs: bool,
    scripts: String,
    of_uv: Option<UvRun>,
    is_in_script: bool,
}

impl Workspace<'_> {
    /// The Python program of `job`, whose command gets `arguments`. An ad hoc job has no other words.
    pub(in crate::run) fn python_program(
        &self,
        job: &Job,
        (arguments, is_ad_hoc): (&[String], bool),
        known: &mut PythonPrograms,
    ) -> Result<Option<Rc<PythonProgram>>> {
        let base = if is_ad_hoc { self.folder } else { &self.recipe.root };
        let mut words = self.words_before_build(job, arguments, is_ad_hoc);
        let of_uv = without_uv(&mut words);
        of_uv.iter().filter(|_| job.image().is_none()).try_for_each(|it| require_lock(it, base))?;
        let words = Vec::from_iter(words.iter().map(|word| word.expand(self.environment)));
        let mut starts = Starts::default();
        self.find_starts(&words, base, 0, &mut starts, known);
        // A program of the lock's environment is not on the caller's path.
        if let Some(name) = words.first().filter(|_| of_uv.is_some() && starts.all.is_empty()) {
            let entry = Some(Entry::Module(name.clone()));
            starts.all.push(Start { at: 0, starter: name.clone(), entry, launcher: None });
        }
        if starts.all.is_empty() {
            return Ok(None);
        }
        let entries = Vec::from_iter(starts.all.iter().map(|it| (&it.starter, &it.entry)));
        let launchers = starts.all.iter().flat_map(|it| &it.launcher);
        let of_launcher = Vec::from_iter(launchers.map(|it| &it.given));
        let around = (&of_uv, &starts.of_uv, starts.has_other_programs, starts.is_in_script);
        let key = format!("{entries:?} {of_launcher:?} {around:?} {}", starts.scripts);
        if !known.read.contains_key(&key) {
            let of_uv = of_uv.or(starts.of_uv.take());
            let Some(program) = self.read(starts, base) else { return Ok(None) };
            known.read.insert(key.clone(), Rc::new(PythonProgram { of_uv, ..program }));
        }
        Ok(known.read.get(&key).cloned())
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

    fn find_starts(
        &self,
        words: &[String],
        base: &Path,
        depth: usize,
        starts: &mut Starts,
        known: &mut PythonPrograms,
    ) {
        let own = words.iter().skip_while(|word| shell::is_assignment(word));
        let mut own = Vec::from_iter(own.map(Word::literal));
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
        let examined = |file: PathBuf| {
            let is_script = is_shell || files::is_script(&file);
            (file, is_script)
        };
        let search = || self.environment.which(program).map(examined);
        let (file, is_script) = match rest.iter().find(|word| !word.starts_with('-')) {
            Some(script) if is_shell => Some(examined(base.join(script))),
            _ if program.contains('/') => Some(examined(base.join(program))),
            _ => known.on_path.entry(program.into()).or_insert_with(search).clone(),
        }
        .unzip();
        let inline = rest.windows(2).find(|it| it[0].starts_with('-') && it[0].ends_with('c'));
        let is_housekeeping = COMMANDS.is_housekeeping(name_of(program));
        let text = match inline.filter(|_| is_shell) {
            _ if is_housekeeping => return,
            Some(pair) => Some(pair[1].clone()),
            None => file.as_ref().filter(|_| is_script == Some(true)).and_then(|file| {
                let bytes = files::read_bytes(file, LARGEST_SCRIPT).ok_or_log()?;
                Some(String::from_utf8_lossy(&bytes).into_owned())
            }),
        };
        let first_line = text.as_ref().and_then(|it| it.lines().next()?.strip_prefix("#!"));
        let named = |is_it: &dyn Fn(&str) -> bool| {
            first_line.is_some_and(|line| line.split_whitespace().any(|it| is_it(name_of(it))))
        };
        let is_python = named(&|it| COMMANDS.is_python(it));
        let installed = text.clone().filter(|_| is_python);
        let find =
            |(_, text): &(_, Option<String>)| self.own_console_script(program, text.as_deref());
        let own =
            known.own_scripts.entry((program.into(), installed)).or_insert_with_key(find).clone();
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
                    .for_each(|it| self.find_starts(it, base, depth + 1, starts, known))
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

/// Refuses a `uv run` that would get its packages from elsewhere than the project's lock.
fn require_lock(call: &UvRun, base: &Path) -> Result<()> {
    let by_key = "name a lock, a requirements file or an environment with the job's key `python`, and run `python`";
    if let Some(option) = &call.other_option {
        return Err(error!(
            "sortie builds the environment of uv.lock itself, and cannot follow `uv run {option}`"
        )
        .hint(format!("leave that option out, or {by_key}")));
    }
    let Some(script) = &call.script else { return Ok(()) };
    let text = files::read_bytes(&base.join(script), LARGEST_SCRIPT).unwrap_or_default();
    if String::from_utf8_lossy(&text).lines().any(|line| line.trim_end() == "# /// script") {
        return Err(error!("{script} lists its own dependencies, which sortie does not build")
            .hint(format!(
                "`uv export --script {}` writes them as a requirements file",
                shell::quote(script)
            ))
            .hint(by_key));
    }
    Ok(())
}

/// Python runs a folder through its `__main__.py`.
fn script_at(path: &Path) -> PathBuf {
    if path.is_dir() { path.join("__main__.py") } else { path.components().collect() }
}
