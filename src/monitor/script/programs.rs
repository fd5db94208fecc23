//! Records the programs, the small inputs and the modules that a script's launches use.

use std::collections::HashSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;

use indexmap::{IndexMap, IndexSet};

use crate::check::COMMANDS;
use crate::check::running::program_words;
use crate::diagnostic::OkOrLog;
use crate::host::{Digest, Environment, Readers, files, look};
use crate::modules;
use crate::record::{AttemptNotes, ProgramUsed, ScriptSeen};

const MOST_PROGRAMS: usize = 100;
/// A larger file, such as a container's image, is told by its size and time.
const LARGEST_READ: u64 = 256 << 20;
const LARGEST_INPUT: u64 = 1 << 20;
/// The later arguments of a long command are data, and are not looked at.
const MOST_WORDS: usize = 32;

/// Notes each program once. A thread reads the files, so that no launch waits for that.
pub struct Programs {
    notes: AttemptNotes,
    seen: HashSet<PathBuf>,
    modules: Option<IndexSet<String>>,
    /// The small files that the script has read or named, each with its size and time then.
    inputs: IndexMap<PathBuf, Option<String>>,
    files: Sender<(PathBuf, File)>,
    reader: JoinHandle<()>,
}

impl Programs {
    /// The modules of `environment` count until a launch shows its own.
    pub fn start(notes: AttemptNotes, environment: &Environment) -> Self {
        notes.append("modules", &modules::loaded_in(environment).join(":"));
        let ((files, opened), own_notes) = (channel::<(PathBuf, File)>(), notes.clone());
        let reader = std::thread::spawn(move || {
            for (path, mut file) in opened {
                let digest = match file.metadata().is_ok_and(|it| it.len() <= LARGEST_READ) {
                    true => Digest::of_reader(&mut file).ok_or_log(),
                    false => look::at(&path),
                };
                let programs = vec![ProgramUsed { path, digest }];
                own_notes.report(ScriptSeen { programs, ..ScriptSeen::default() });
            }
        });
        Self { notes, seen: HashSet::new(), modules: None, inputs: IndexMap::new(), files, reader }
    }

    pub fn note(&mut self, words: &[String], folder: &Path, environment: &Environment) {
        let known = self.modules.as_ref().map(IndexSet::len);
        let all = self.modules.get_or_insert_default();
        all.extend(modules::loaded_in(environment));
        if known != Some(all.len()) {
            self.notes.append("modules", &Vec::from_iter(all.iter().cloned()).join(":"));
        }
        words.iter().skip(1).take(MOST_WORDS).for_each(|word| self.note_input(&folder.join(word)));
        if self.seen.len() >= MOST_PROGRAMS {
            return;
        }
        for path in files_of(&words[..words.len().min(MOST_WORDS)], folder, environment) {
            let path = PathBuf::from_iter(path.components());
            if self.seen.insert(path.clone())
                && let Some(file) = files::open(&path).ok_or_log()
            {
                self.files.send((path, file.into_file())).ok_or_log();
            }
        }
    }

    pub fn note_input(&mut self, path: &Path) {
        if self.inputs.len() < MOST_PROGRAMS
            && path.metadata().is_ok_and(|it| it.is_file() && it.len() <= LARGEST_INPUT)
            && !look::is_of_the_system(path)
        {
            self.inputs.entry(path.components().collect()).or_insert_with(|| look::at(path));
        }
    }

    /// Waits until every program is noted, and returns the inputs. A file that has changed is an output.
    pub fn finish(self) -> Vec<ProgramUsed> {
        drop(self.files);
        self.reader.join().ok();
        // The digest of a short private file would let others guess what it holds.
        let is_private =
            |path: &Path| path.metadata().is_ok_and(|it| Readers::by_mode(&it) == Readers::Owner);
        let kept = self
            .inputs
            .into_iter()
            .filter(|(path, then)| !self.seen.contains(path) && look::at(path) == *then);
        let digest =
            |path: &Path| (!is_private(path)).then(|| Digest::of_file(path).ok_or_log()).flatten();
        kept.map(|(path, _)| ProgramUsed { digest: digest(&path), path }).collect()
    }
}

/// The command's program, and the programs, the code and the images among its words.
fn files_of(words: &[String], folder: &Path, environment: &Environment) -> Vec<PathBuf> {
    let (command, is_in_container) = program_words(words);
    let on_path = command.first().filter(|name| !name.contains('/') && !is_in_container);
    let on_path = on_path.filter(|name| !COMMANDS.is_any_shell(name));
    let is_code = |word: &&String| {
        let ending = Path::new(word).extension().unwrap_or_default().to_string_lossy();
        let path = folder.join(word);
        match COMMANDS.launches.code.has(&ending) {
            true => path.is_file(),
            false => {
                let is_program = command.first() == Some(word) && !is_in_container;
                files::is_executable(&path) && (is_program || crate::binary::is_elf(&path))
            }
        }
    };
    let named = words.iter().filter(is_code).map(|word| folder.join(word));
    on_path.and_then(|name| environment.which(name)).into_iter().chain(named).collect()
}
