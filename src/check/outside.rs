//! What the reader may see of this machine: scripts on disk, and the module system.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::CheckContext;
use super::bash::{Call, ScriptEnvironment, Source, is_known};
use crate::diagnostic::{Error, OkOrLog};
use crate::host::{Environment, files};
use crate::modules;
use crate::slurm::variable;

/// A wrapper is a few lines; anything this large is a program.
pub const LARGEST_WRAPPER: u64 = 256 << 10;
/// Each `module` command takes a process, and on a busy cluster a second.
const MOST_MODULE_COMMANDS: usize = 64;
/// The scripts here are the system's own, and say nothing about the job.
const SYSTEM_FOLDERS: [&str; 6] = ["/etc/", "/usr/", "/opt/", "/bin/", "/lib/", "/proc/"];
/// The subcommands of `module` that change the environment and nothing else.
const CHANGING: &str =
    "load add try-load unload rm del purge reset restore swap switch sw use unuse";
/// The subcommands that only print, or that change files.
const OTHER: &str = "list li avail av spider show display help whatis keyword save s savelist \
    describe disable is-loaded is-avail overview update refresh config saverm";

/// Reads the scripts and tries the `module` commands that a job names, and remembers the results.
pub struct Outside<'a> {
    context: &'a CheckContext<'a>,
    scripts: RefCell<HashMap<String, Option<Rc<Source>>>>,
    pub modules: RefCell<Vec<(Call, Loading)>>,
}

/// What came of a `module` command.
pub enum Loading {
    Done,
    Failed(Error),
    NotTried,
}

impl<'a> Outside<'a> {
    pub fn new(context: &'a CheckContext<'a>) -> Self {
        Self { context, scripts: RefCell::default(), modules: RefCell::default() }
    }

    /// The file at `path`, which is relative to where the job is submitted.
    pub fn find(&self, path: &str) -> Option<PathBuf> {
        let is_foreign =
            !self.context.is_here && SYSTEM_FOLDERS.iter().any(|it| path.starts_with(it));
        // A run's folder does not exist yet, and will hold copies of the project's files.
        let in_run =
            self.context.run_folder.and_then(|folder| Path::new(path).strip_prefix(folder).ok());
        let path = in_run.and_then(Path::to_str).unwrap_or(path);
        let mut candidates = self.context.folders.iter().map(|folder| folder.join(path));
        candidates.find(|found| !is_foreign && is_known(path) && found.is_file())
    }

    fn read(&self, path: &str) -> Option<Rc<Source>> {
        let lower = path.to_lowercase();
        let starts_modules =
            lower.contains("mod") && (lower.contains("/init/") || lower.contains("/profile.d/"));
        if starts_modules || path == "/etc/profile" {
            return Some(Source::file(path, String::new()));
        }
        if SYSTEM_FOLDERS.iter().any(|folder| path.starts_with(folder)) {
            return None;
        }
        // Where the job moves to a folder that is not here, a script of that name beside it will do.
        let (folder, name) = path.rsplit_once('/').unwrap_or(("", path));
        let is_elsewhere = || !self.context.folders.iter().any(|base| base.join(folder).is_dir());
        let found = self.find(path).or_else(|| self.find(name).filter(|_| is_elsewhere()))?;
        let text = files::read_text(&found, LARGEST_WRAPPER)
            .ok_or_log()
            .filter(|it| !it.contains('\0'))?;
        let shown = self.context.folders.first().and_then(|base| found.strip_prefix(base).ok());
        Some(Source::file(&shown.unwrap_or(Path::new(&found)).to_string_lossy(), text))
    }

    fn try_module(&self, call: &Call) -> (Loading, Option<Environment>) {
        if !self.context.is_hand_written() {
            return (Loading::Done, None);
        }
        let environment = self.context.environment;
        // Where builds need a job, modules work only inside one.
        let works_here =
            !self.context.site.builds_need_job() || environment.get(variable::JOB_ID).is_some();
        let words: Option<Vec<&str>> = call.words.iter().map(|word| word.known()).collect();
        let has_room = self.modules.borrow().len() < MOST_MODULE_COMMANDS;
        let can_try = self.context.is_on_cluster() && works_here && has_room;
        let Some(words) = words.filter(|_| can_try) else { return (Loading::NotTried, None) };
        match modules::try_command(&words, &call.state.environment()) {
            Ok(Some(after)) => (Loading::Done, Some(after)),
            Ok(None) => (Loading::NotTried, None),
            Err(error) => (Loading::Failed(error), None),
        }
    }
}

impl ScriptEnvironment for Outside<'_> {
    fn script(&self, path: &str) -> Option<Rc<Source>> {
        self.scripts.borrow_mut().entry(path.to_owned()).or_insert_with(|| self.read(path)).clone()
    }

    fn after_module(&self, call: &Call) -> Option<Environment> {
        let mut plain = call.words[1..].iter().map(|word| word.value.as_str());
        let is_ml = call.words[0].value == "ml";
        let subcommand = plain.find(|word| {
            !word.starts_with('-') || (is_ml && word.len() > 2 && !word.starts_with("--"))
        })?;
        let is_among = |list: &str| list.split(' ').any(|known| known == subcommand);
        if !(is_among(CHANGING) || (is_ml && !is_among(OTHER))) {
            return None;
        }
        let (loading, after) = self.try_module(call);
        self.modules.borrow_mut().push((call.clone(), loading));
        after
    }
}
