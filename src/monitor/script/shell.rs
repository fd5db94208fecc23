//! A shell that runs a script, and the launches that it starts.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use crate::check::running::{
    Origin, OwnFolders, RunningScript, ScriptStart, is_launch, launcher_of, program_words,
};
use crate::check::{COMMANDS, interpreter};
use crate::diagnostic::text::shortened;
use crate::host::{Digest, files, secrets};
use crate::recipe::Scalar;
use crate::record::Abort;

const TAIL_BYTES: u64 = 8192;

/// One shell with all its subshells.
pub struct Shell {
    /// The script's text is empty where it cannot be had, as when it comes through a pipe.
    pub start: ScriptStart,
    /// Whether the script is the user's. In another's, only a launcher's failure counts.
    pub is_own: bool,
    pub started_by: Option<Rc<Launch>>,
    /// The script is read at its first failure, which most never have.
    read: OnceCell<RunningScript>,
    /// How often each command has been started, by a digest of its words.
    started: RefCell<HashMap<String, usize>>,
}

/// A command of a script that does the job's work.
pub struct Launch {
    pub words: Vec<String>,
    pub role: Role,
    pub shell: Rc<Shell>,
    /// The length of the run's `job.out` as it started.
    pub output_start: u64,
    /// How often its shell had started the same command before.
    earlier: usize,
    /// The file of its errors, if the script has redirected them.
    pub log: Option<Log>,
    pub signalled: Cell<Signalled>,
    /// It has failed, and the script has dealt with that.
    pub is_excused: Rc<Cell<bool>>,
}

/// What a command is to the verdict.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// Its failure fails the run.
    Work,
    /// It starts other commands, whose failures do.
    Starter,
    /// Its failure is only mentioned.
    Notable,
}

impl Role {
    /// Returns `None` for plain housekeeping.
    pub fn of(words: &[String]) -> Option<Self> {
        let (name, known) = (file_name(words.first()?), &COMMANDS.launches);
        match name {
            _ if known.starters.has(name) => Some(Self::Starter),
            _ if known.notable.has(name) => Some(Self::Notable),
            _ => is_launch(words).then_some(Self::Work),
        }
    }
}

/// A file that a launch writes to, and its length before that.
pub struct Log(PathBuf, u64);

impl Log {
    pub fn from_now(path: PathBuf) -> Self {
        let length = path.metadata().map_or(0, |file| file.len());
        Self(path, length)
    }

    /// The call of `MPI_Abort` at the end of what the file has gained.
    pub fn abort(&self) -> Option<Abort> {
        let (mut file, mut tail) = (files::open(&self.0).ok()?, Vec::new());
        let start = file.metadata().ok()?.len().saturating_sub(TAIL_BYTES).max(self.1);
        file.seek(SeekFrom::Start(start)).ok()?;
        file.take(TAIL_BYTES).read_to_end(&mut tail).ok()?;
        Abort::in_text(&tail)
    }
}

/// Whether the script has sent a signal to a launch.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Signalled {
    #[default]
    No,
    /// It has used a command such as `pkill` meanwhile, or a signal that need not stop a program.
    Perhaps,
    Yes,
}

/// What a shell's command line asks it to run.
pub enum Operand<'a> {
    File(&'a str),
    Text(&'a str),
    Stdin,
}

impl<'a> Operand<'a> {
    /// Also returns the script's own arguments.
    pub fn among(mut words: &'a [String]) -> (Self, &'a [String]) {
        let (mut is_text, mut is_stdin) = (false, false);
        while let [flag, rest @ ..] = words
            && flag.starts_with(['-', '+'])
        {
            let has = |letter| !flag.starts_with("--") && flag.contains(letter);
            (is_text, is_stdin) = (is_text || has('c'), is_stdin || has('s'));
            let takes_value = has('o') || has('O') || flag.ends_with("file");
            words = rest.get(usize::from(takes_value)..).unwrap_or_default();
        }
        match words {
            [text, rest @ ..] if is_text => (Self::Text(text), rest.get(1..).unwrap_or_default()),
            [file, rest @ ..] if !is_stdin => (Self::File(file), rest),
            _ => (Self::Stdin, words),
        }
    }
}

pub fn file_name(path: &(impl AsRef<OsStr> + ?Sized)) -> &str {
    Path::new(path).file_name().and_then(OsStr::to_str).unwrap_or_default()
}

/// Whether the program at `path` is a shell or a shell's script.
pub fn runs_in_shell(path: &Path) -> bool {
    if COMMANDS.is_any_shell(file_name(path)) {
        return true;
    }
    let mut start = Vec::new();
    files::open(path).is_ok_and(|file| file.take(256).read_to_end(&mut start).is_ok())
        && interpreter(&String::from_utf8_lossy(&start)).is_some_and(|it| COMMANDS.is_any_shell(it))
}

impl Shell {
    pub fn new(start: ScriptStart, is_own: bool, started_by: Option<Rc<Launch>>) -> Self {
        Self { start, is_own, started_by, read: OnceCell::new(), started: RefCell::default() }
    }

    pub fn script(&self, own: &OwnFolders) -> &RunningScript {
        self.read.get_or_init(|| RunningScript::read(&self.start, own))
    }

    pub fn launch(
        self: &Rc<Self>,
        words: Vec<String>,
        role: Role,
        log: Option<Log>,
        output_start: u64,
    ) -> Launch {
        let mut started = self.started.borrow_mut();
        let times = started.entry(Digest::default().add_all(&words).short()).or_default();
        let earlier = std::mem::replace(times, *times + 1);
        let (signalled, is_excused) = Default::default();
        Launch {
            words,
            role,
            output_start,
            shell: Rc::clone(self),
            earlier,
            log,
            signalled,
            is_excused,
        }
    }

    pub fn describe_place(&self, origin: Option<&Origin>) -> String {
        match origin {
            Some(Origin { file, line, .. }) => format!("on line {line} of {file}"),
            None => format!("in {}", self.start.name),
        }
    }

    /// Whether it is no shell, but a command such as `xargs` that starts others.
    pub fn is_starter(&self) -> bool {
        self.started_by.as_ref().is_some_and(|launch| launch.role == Role::Starter)
            && self.start.text.is_empty()
    }

    /// The launches that this shell runs inside, the innermost first.
    pub fn outer_launches(&self) -> impl Iterator<Item = &Launch> {
        std::iter::successors(self.started_by.as_deref(), |it| it.shell.started_by.as_deref())
    }
}

impl Launch {
    pub fn log_file(&self) -> Option<PathBuf> {
        self.log.as_ref().map(|log| log.0.clone())
    }

    pub fn origin(&self, own: &OwnFolders) -> Option<Origin> {
        self.shell.script(own).origin_of(&self.words, self.earlier)
    }

    /// Whether the user asked for this launch, and not a function of `module` or a tool's wrapper.
    pub fn counts(&self, origin: Option<&Origin>, own: &OwnFolders) -> bool {
        let is_named = || self.shell.script(own).mentions(file_name(&self.words[0]));
        launcher_of(&self.words).is_some()
            || (self.shell.is_own && self.shell.is_starter())
            || (self.shell.is_own && (origin.is_some() || is_named()))
    }

    /// Such as "`srun ./solver $deck` on line 7 of job.sh". The arguments themselves may be secrets.
    pub fn describe(&self, origin: Option<&Origin>) -> String {
        let written =
            origin.and_then(|it| it.written.as_deref()).filter(|_| self.shell.started_by.is_none());
        let command = match written {
            Some(text) => {
                Vec::from_iter(text.split_whitespace().filter(|word| *word != "\\")).join(" ")
            }
            None => {
                let program = program_words(&self.words).0.into_iter().next();
                let program = program.filter(|it| !it.contains('=') && !it.starts_with('-'));
                Vec::from_iter(launcher_of(&self.words).into_iter().chain(program)).join(" ")
            }
        };
        let command = shortened(&secrets::mask(&command), Scalar::BRIEF);
        format!("`{command}` {}", self.shell.describe_place(origin))
    }
}
