//! What a job uses in place, and so must find as it was when the job was submitted.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;

use super::compose::Composer;
use super::inputs::{Input, templates};
use super::subject::Subject;
use crate::build::clean::is_unfinished;
use crate::build::is_volatile;
use crate::diagnostic::text::one_line;
use crate::diagnostic::{OkOrLog, Result, console};
use crate::host::{Digest, Environment, Word, files, look, secrets};
use crate::job::{ProgramLinkage, SharedSetup};
use crate::python::PythonUsed;
use crate::record::{Events, Note, Record, Run, WatchKind, Watched};
use crate::slurm::tasks::NARROWED;

/// These end a word in a line of bash.
const SEPARATORS: [char; 9] = [' ', ';', '(', ')', '&', '|', '\n', '\'', '"'];
/// The endings of files that an interpreter runs although they are not executable.
const SCRIPTS: [&str; 7] = ["py", "sh", "bash", "jl", "R", "pl", "lua"];
/// A larger input from an earlier job gets no digest, since the job would pay for the reading.
const LARGEST_DIGESTED: u64 = 1 << 30;

/// The state of each path, taken once for all the runs of a call.
#[derive(Default)]
pub struct States {
    known: HashMap<(PathBuf, WatchKind), Option<String>>,
    /// By the folder of a frozen source: the links in it that its own files name.
    named_links: HashMap<PathBuf, Vec<PathBuf>>,
}

/// The parts of a run through which it may reach a file or a variable.
pub(super) struct Uses<'a> {
    pub commands: &'a [&'a [Word]],
    /// The texts of `before` and `after`.
    pub bash: &'a [&'a str],
    pub setup: &'a SharedSetup,
    /// The programs that the command's scripts name.
    pub programs: &'a [PathBuf],
}

pub(super) fn state_of(path: &Path, kind: WatchKind) -> Option<String> {
    match kind {
        // A program's contents count, so that neither `touch` nor another node's copy raises an alarm.
        WatchKind::Program | WatchKind::Module => {
            Digest::of_file(path).ok_or_log().filter(|_| path.is_file())
        }
        WatchKind::Frozen => look::inside(path),
        _ => look::at(path),
    }
}

impl Composer<'_> {
    pub(super) fn watch(&mut self, path: &Path, kind: WatchKind, name: Option<&str>) -> Watched {
        let is_wanted = !self.builder.is_dry_run() && kind != WatchKind::Awaited;
        let known = self.cache.states.known.entry((path.to_owned(), kind));
        let state = known.or_insert_with(|| is_wanted.then(|| state_of(path, kind)).flatten());
        Watched { kind, path: path.to_owned(), state: state.clone(), name: name.map(str::to_owned) }
    }

    /// Notes in `record` all that its run uses in place.
    pub(super) fn watch_all(
        &mut self,
        subject: &Subject,
        uses: &Uses,
        inputs: &[Input],
        linkage: &ProgramLinkage,
        record: &mut Record,
    ) -> Result<()> {
        let Uses { commands, bash, setup, .. } = *uses;
        let lines = Vec::from_iter(commands.iter().map(|words| Word::command_line(*words)));
        let mut text = Vec::from_iter(lines.iter().map(String::as_str).chain([setup.for_script()]));
        text.extend(bash.iter().copied().chain(templates(inputs)));
        let (sources, folders) = self.watch_sources(&text.join("\n"))?;
        record.holds.extend(folders);
        record.watched.extend(sources.into_iter().chain(self.watch_data(inputs)));
        if self.workspace.recipe.builtin_job.is_none() {
            record.watched.extend(self.watch_programs(subject, uses, linkage));
        }
        let values = setup.assignments().iter().map(|(_, value)| value);
        let words = commands.iter().copied().flatten().chain(values);
        record.shell_variables =
            shell_variables(words.flat_map(Word::variables), self.workspace.environment);
        Ok(())
    }

    /// Takes the state of `data` now, before a build that may take hours.
    pub(super) fn watch_data(&mut self, inputs: &[Input]) -> Vec<Watched> {
        let kind = |it: &Input| if it.is_awaited { WatchKind::Awaited } else { WatchKind::Data };
        inputs
            .iter()
            .filter(|it| it.is_data())
            .map(|it| self.watch(&it.from, kind(it), None))
            .collect()
    }

    /// The programs and scripts that `commands` start or name, those that `bash` names by their
    /// paths, and those of the libraries that are the user's.
    fn watch_programs(
        &mut self,
        subject: &Subject,
        uses: &Uses,
        linkage: &ProgramLinkage,
    ) -> Vec<Watched> {
        let Uses { commands, bash, setup, .. } = *uses;
        let job = &subject.planned.job;
        let loaded = subject.software.loaded.as_ref().filter(|_| job.image().is_none());
        let environment = loaded.map(|loaded| setup.applied_to(&loaded.environment));
        let (store, runs) = (self.builder.store().clone(), subject.dir.with_file_name(""));
        let stamp = subject.software.project().and_then(|it| it.stamp.0.parent());
        let is_in_build_folder = |path: &Path| stamp.is_some_and(|tree| path.starts_with(tree));
        let is_own = |it: &Path| is_mine(it) && !store.keeps(it) && !look::is_of_the_system(it);
        let mut watched = Vec::new();
        for (at, word) in commands.iter().flat_map(|command| command.iter().enumerate()) {
            let text = environment.as_ref().map_or(word.to_string(), |it| word.expand(it));
            // A wrapper such as `env` or `bash -c` names the program among its arguments.
            let names = if at == 0 { vec![&*text] } else { text.split(SEPARATORS).collect() };
            for name in names.into_iter().filter(|it| it.starts_with('/') || !it.contains('/')) {
                let found = match &environment {
                    Some(environment) => environment.which(name).filter(|path| path.is_absolute()),
                    // An image is given the programs of the project by their paths.
                    None => Some(PathBuf::from(name))
                        .filter(|it| at == 0 && it.starts_with(&self.workspace.recipe.root)),
                };
                let real = found.as_ref().and_then(|path| path.canonicalize().ok());
                let Some((path, real)) = found.zip(real) else { continue };
                // `before` may choose another, as by entering a virtual environment, and so may an array.
                let is_searched =
                    !name.contains('/') && job.before.is_none() && !NARROWED.contains(&name);
                let is_in_store = store.root.canonicalize().is_ok_and(|it| real.starts_with(it));
                let kind = match is_in_store {
                    _ if look::is_of_the_system(&real) || path.starts_with(&runs) => continue,
                    // The script has its own check of `{build}`.
                    true if is_in_build_folder(&path) => continue,
                    true => WatchKind::Built,
                    false if at > 0 && !is_mine(&real) => continue,
                    false => WatchKind::Program,
                };
                watched.push(self.watch(&path, kind, is_searched.then_some(name)));
            }
        }
        let arguments =
            commands.iter().flat_map(|command| &command[1..]).filter_map(Word::as_literal);
        for name in arguments.chain(bash.iter().copied()).flat_map(|text| text.split(SEPARATORS)) {
            let path = Path::new(name);
            let is_script = path.extension().is_some_and(|it| SCRIPTS.iter().any(|own| it == *own));
            if path.is_absolute()
                && (is_script || files::is_executable(path))
                && path.is_file()
                && is_own(path)
                && !path.starts_with(&runs)
                && watched.iter().all(|it| it.path != path)
            {
                watched.push(self.watch(path, WatchKind::Program, None));
            }
        }
        for path in uses.programs.iter().filter(|it| is_own(it) && !it.starts_with(&runs)) {
            if watched.iter().all(|it| it.path != *path) && !is_in_build_folder(path) {
                watched.push(self.watch(path, WatchKind::Program, None));
            }
        }
        let libraries = linkage.libraries.values().flatten().filter(|_| job.image().is_none());
        watched.extend(
            libraries.filter(|it| is_own(it)).map(|it| self.watch(it, WatchKind::Library, None)),
        );
        let module_files = loaded.into_iter().flat_map(|loaded| loaded.files());
        for (_, file) in module_files.filter(|(_, file)| is_own(file)) {
            watched.push(self.watch(&file, WatchKind::Module, None));
        }
        watched.dedup();
        watched
    }

    /// The frozen sources that `text`, the job's script and templates, names, and what they link to.
    fn watch_sources(&mut self, text: &str) -> Result<(Vec<Watched>, Vec<PathBuf>)> {
        let (mut watched, mut folders) = (Vec::new(), Vec::new());
        let all: Vec<_> = self.builder.frozen().filter(|it| !it.is_live).cloned().collect();
        for source in all.iter().map(|frozen| &frozen.source) {
            let name = source.folder.file_name().unwrap_or_default().to_string_lossy();
            if !text.contains(&*name) {
                continue;
            }
            if !self.builder.is_dry_run()
                && !self.cache.states.named_links.contains_key(&source.folder)
            {
                source.make()?;
                self.cache
                    .states
                    .named_links
                    .insert(source.folder.clone(), source.links_named_inside()?);
            }
            let inside =
                self.cache.states.named_links.get(&source.folder).cloned().unwrap_or_default();
            let linked: indexmap::IndexSet<PathBuf> =
                source.links_named_in(text).chain(inside).collect();
            watched.extend(linked.iter().map(|path| self.watch(path, WatchKind::Data, None)));
            watched.push(self.watch(&source.path(), WatchKind::Frozen, None));
            folders.push(source.path());
        }
        Ok((watched, folders))
    }
}

/// This stands in place of a digest for a variable that had no value.
pub const UNSET: &str = "unset";

/// A digest of each variable among `names` that the job takes from the caller's shell.
pub fn shell_variables<'a>(
    names: impl Iterator<Item = &'a str>,
    environment: &Environment,
) -> IndexMap<String, String> {
    let digest = |name: &str| {
        // A token may be renewed, and search paths differ from one login to the next.
        let is_secret = |value: &&str| secrets::mask_value(name, value) != **value;
        let value = environment.get(name).filter(|value| !is_secret(value))?;
        (!is_volatile(name) && !name.ends_with("PATH"))
            .then(|| (name.to_owned(), Digest::default().add(value).short()))
    };
    names.filter_map(digest).collect()
}

/// The first variable that would give `record`'s job another value than it was submitted with.
pub fn changed_variable<'a>(record: &'a Record, environment: &Environment) -> Option<&'a String> {
    let has_changed = |(name, then): &(&String, &String)| match environment.get(name) {
        Some(value) => Digest::default().add(value).short() != **then,
        None if record.script.is_some() => *then != UNSET,
        // One of the job's modules may set it.
        None => record.modules.is_empty(),
    };
    record.shell_variables.iter().find(has_changed).map(|(name, _)| name)
}

/// What the first of `runs` that would fail as it starts would find changed of its data.
pub(super) fn changed_data<'r>(runs: &[&'r Run], shell: &Environment) -> Option<(&'r Run, String)> {
    let mut seen = std::collections::HashSet::new();
    runs.iter().find_map(|run| {
        let data = run.record.watched.iter().filter(|it| it.kind == WatchKind::Data);
        let mut new = data.filter(|it| seen.insert((&it.path, &it.state)));
        Some((*run, new.find_map(|it| change_of(it, false, shell))?))
    })
}

/// The site's own files may differ between its login nodes and its compute nodes.
fn is_mine(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.uid() == rustix::process::geteuid().as_raw())
}

/// Whether the run in `dir` finds its files as they were submitted. If not, its events and output say why.
/// `environment` is the job's own. With `at_end`, only the run's data is compared.
pub fn verify(dir: &Path, at_end: bool, environment: &Environment) -> Result<bool> {
    let run = Run::open(dir)?;
    let (awaited, others): (Vec<&Watched>, Vec<&Watched>) =
        run.record.watched.iter().partition(|it| it.kind == WatchKind::Awaited);
    let mut of_awaited = Digest::default();
    of_awaited.add_all(awaited.iter().map(|it| state_of(&it.path, it.kind).unwrap_or_default()));
    let mut others = others.into_iter().filter(|it| !at_end || it.kind == WatchKind::Data);
    let mut change = others.find_map(|watched| change_of(watched, at_end, environment));
    if at_end {
        let at_start = Events::read(dir).attempts.pop().and_then(|attempt| attempt.awaited_data);
        let changed = awaited.first().filter(|_| at_start != Some(of_awaited.short()));
        change = change
            .or(changed.map(|it| format!("its data {} changed while it ran", it.path.display())));
    } else {
        let mut prefixes = run.record.packages.iter().map(|package| &package.prefix);
        let damaged = prefixes.find(|prefix| is_unfinished(prefix));
        change = change.or(damaged
            .map(|it| format!("its build {} has lost files since it was submitted", it.display())));
        change = change.or_else(|| change_of_python(run.record.python.as_ref()?, environment));
        awaited.first().map_or(Ok(()), |_| Note::AwaitedData(&of_awaited.short()).append(dir))?;
        for input in run.record.inputs.iter().filter(|input| input.digest.is_none()) {
            let is_small =
                input.from.metadata().is_ok_and(|it| it.is_file() && it.len() <= LARGEST_DIGESTED);
            if let Some(Ok(digest)) = is_small.then(|| Digest::of_file(&input.from)) {
                Note::Input(&format!("{digest} {}", input.name.display())).append(dir)?;
            }
        }
        crate::execute::steps::note_checkpoint(&run)?;
    }
    let Some(change) = change else { return Ok(true) };
    console::rendered(&format!("sortie: {}", one_line(&change)));
    Note::Changed(&change).append(dir).map(|()| false)
}

/// A package that was only added is named, and stops nothing.
fn change_of_python(python: &PythonUsed, environment: &Environment) -> Option<String> {
    match python.change() {
        Some(change) if !change.is_only_additions => return Some(change.text),
        Some(change) => console::rendered(&format!("sortie: {}", one_line(&change.text))),
        None => {}
    }
    python.other_python(environment)
}

fn change_of(watched: &Watched, at_end: bool, environment: &Environment) -> Option<String> {
    let Watched { kind, path, state, name } = watched;
    let what = match kind {
        WatchKind::Data | WatchKind::Awaited => "data",
        WatchKind::Program | WatchKind::Built => "program",
        WatchKind::Library => "library",
        WatchKind::Module => "module file",
        WatchKind::Frozen => "frozen copy",
    };
    let when = if at_end { "while it ran" } else { "since it was submitted" };
    match state_of(path, *kind) {
        now if now == *state => {}
        None => return Some(format!("its {what} {} has been removed {when}", path.display())),
        Some(_) => return Some(format!("its {what} {} has changed {when}", path.display())),
    }
    let name = name.as_ref()?;
    let found = environment.which(name)?;
    (found.canonicalize().ok() != path.canonicalize().ok())
        .then(|| format!("`{name}` is now {}, and no longer {}", found.display(), path.display()))
}
