//! Follows a script's processes, and tells its launches from its other commands.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::failures::Failures;
use super::log_copy::LogCopy;
use super::programs::Programs;
use super::shell::{Launch, Log, Operand, Role, Shell, Signalled, file_name, runs_in_shell};
use crate::check::running::{OwnFolders, ScriptStart, launcher_of};
use crate::check::{COMMANDS, LARGEST_WRAPPER};
use crate::host::{Sorting, files, shell_status};
use crate::job::names;
use crate::record::{AttemptNotes, Run, ScriptSeen};
use crate::slurm::{SBATCH, SRUN, SbatchAnswer};
use crate::trace::{Invocation, ShellEvent, ShellTracer, Thread};

/// The time for a subshell that the script's last line has started to show what it runs.
const LAST_LOOK: Duration = Duration::from_millis(300);
const LONGEST_MESSAGE: usize = 4096;
/// After another signal, such as one for a checkpoint, a program is expected to go on.
const STOPPING: [i32; 5] =
    [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGKILL, libc::SIGTERM];

/// One process of the script.
#[derive(Default)]
struct Process {
    /// The shell that it is a part of, until it runs a program.
    shell: Option<Rc<Shell>>,
    /// What it has been asked to run. There are several where a script ends with `exec`.
    launches: Vec<Rc<Launch>>,
    /// The numbers of the forks that led to it. A later command has the greater list.
    forks: Vec<u64>,
    is_sbatch: bool,
    /// The line that it is writing.
    line: Vec<u8>,
}

/// What is known of a running script.
pub struct Launches<'a> {
    run: &'a Run,
    text: &'a str,
    log: &'a LogCopy,
    outputs: Vec<PathBuf>,
    programs: Programs,
    notes: &'a AttemptNotes,
    processes: HashMap<Thread, Process>,
    forks: u64,
    /// The forks of the latest launch that has ended.
    latest_ended: Vec<u64>,
    /// The forks of the latest process of any kind that has ended.
    latest_exit: Vec<u64>,
    failures: Failures,
    /// An MPI's own launcher starts its daemons as steps, whose statuses mean nothing.
    has_other_steps: bool,
    /// Whether a command has copied files, and so may have written an old result anew.
    pub has_copied: bool,
}

impl<'a> Launches<'a> {
    pub fn new(
        run: &'a Run,
        text: &'a str,
        own: OwnFolders,
        log: &'a LogCopy,
        programs: Programs,
        notes: &'a AttemptNotes,
    ) -> Self {
        let (processes, forks, latest_ended, has_other_steps) = Default::default();
        let failures = Failures::new(own);
        Self {
            run,
            text,
            log,
            outputs: log.files(),
            latest_exit: Vec::new(),
            programs,
            has_copied: false,
            notes,
            processes,
            forks,
            latest_ended,
            failures,
            has_other_steps,
        }
    }

    /// Returns the script's status once it has ended.
    pub fn follow(&mut self, tracer: &mut ShellTracer) -> Option<ExitStatus> {
        let mut end: Option<(ExitStatus, Instant)> = None;
        while let Some((process, event)) = tracer.next_event(end.map(|(_, at)| at + LAST_LOOK)) {
            match event {
                ShellEvent::Forked { parent } => self.forked(process, parent),
                ShellEvent::Executes(path, call) => self.executes(process, &path, &call, tracer),
                ShellEvent::Became(call) => self.became(process, &call, tracer),
                ShellEvent::Reads(path) => self.reads(process, &path),
                ShellEvent::Writes { is_error, bytes } => self.writes(process, is_error, &bytes),
                ShellEvent::Signals { target, signal } => {
                    if signal == libc::SIGTERM
                        && [0, -rustix::process::getpgrp().as_raw_pid()].contains(&target)
                    {
                        super::signals::expect_own_term();
                    }
                    self.signals(Thread(target), signal);
                }
                ShellEvent::Ended(status) => {
                    self.ended(process, shell_status(status));
                    end = end.or((process == tracer.root).then(|| (status, Instant::now())));
                }
            }
        }
        end.map(|(status, _)| status)
    }

    fn forked(&mut self, child: Thread, parent: Thread) {
        self.forks += 1;
        let (shell, mut forks) = self
            .processes
            .get(&parent)
            .map(|it| (it.shell.clone(), it.forks.clone()))
            .unwrap_or_default();
        forks.push(self.forks);
        self.processes.insert(child, Process { shell, forks, ..Process::default() });
    }

    fn executes(&mut self, id: Thread, path: &Path, call: &Invocation, tracer: &mut ShellTracer) {
        // `env` tries each folder of `PATH` in turn.
        let Some(file) = path.metadata().ok().filter(|it| it.is_file() && it.mode() & 0o111 != 0)
        else {
            return;
        };
        let may_matter = self.start(id, call, tracer);
        let name = file_name(path);
        // A program that is traced does not get its owner's rights.
        let is_privileged = file.mode() & (libc::S_ISUID | libc::S_ISGID) != 0;
        let is_followed =
            || is_followed(name) || COMMANDS.launches.starters.has(name) || runs_in_shell(path);
        if is_privileged || !may_matter || !is_followed() {
            tracer.release();
        }
    }

    /// Notes a command that a shell starts. Returns false if it is only housekeeping.
    fn start(&mut self, id: Thread, call: &Invocation, tracer: &mut ShellTracer) -> bool {
        let Some(shell) = self.processes.get_mut(&id).and_then(|it| it.shell.take()) else {
            return true;
        };
        let words = texts(call.as_asked());
        if words.first().is_some_and(|name| COMMANDS.launches.stoppers.has(file_name(name))) {
            self.signals(Thread(0), libc::SIGTERM);
        }
        let Some(role) = Role::of(&words) else { return false };
        self.has_copied |=
            shell.is_own && words.iter().any(|it| COMMANDS.launches.copiers.has(file_name(it)));
        let launcher = launcher_of(&words);
        self.has_other_steps |= launcher.as_ref().is_some_and(|name| name != SRUN);
        let folder = id.working_folder().unwrap_or_default();
        let is_named = || {
            shell.is_starter()
                || shell.start.text.contains(file_name(&words[0]))
                || shell.script(&self.failures.own).origin_of(&words, 0).is_some()
        };
        let is_sbatch = file_name(&words[0]) == SBATCH;
        if launcher.is_some() || (shell.is_own && role == Role::Work && !is_sbatch && is_named()) {
            self.programs.note(&words, &folder, &call.environment());
        }
        let redirected = [2, 1].into_iter().filter_map(|descriptor| id.open_file(descriptor).ok());
        let log =
            redirected.into_iter().find(|file| !self.outputs.contains(file) && file.is_file());
        let launch = Rc::new(shell.launch(words, role, log.map(Log::from_now), self.log.length()));
        self.processes.entry(id).or_default().launches.push(launch);
        tracer.await_end(id);
        true
    }

    fn became(&mut self, id: Thread, call: &Invocation, tracer: &mut ShellTracer) {
        // The start was not seen if the shell ran at full speed.
        self.start(id, call, tracer);
        let words = texts(&call.arguments);
        let name = words.first().map_or("", |name| file_name(name).trim_start_matches('-'));
        let process = self.processes.entry(id).or_default();
        process.is_sbatch = name == SBATCH;
        if COMMANDS.is_any_shell(name) {
            let started_by = process.launches.last().cloned();
            let shell = self.shell(id, &words[1..], call, started_by);
            self.processes.entry(id).or_default().shell = Some(Rc::new(shell));
        } else if let Some(starter) = process
            .launches
            .last()
            .filter(|it| it.role == Role::Starter && file_name(&it.words[0]) == name)
        {
            let origin = starter.origin(&self.failures.own);
            let name = starter.describe(origin.as_ref());
            let start = ScriptStart { name, ..ScriptStart::default() };
            process.shell =
                Some(Rc::new(Shell::new(start, starter.shell.is_own, Some(Rc::clone(starter)))));
        } else if !is_followed(name) {
            tracer.release();
        }
    }

    fn shell(
        &self,
        id: Thread,
        words: &[String],
        call: &Invocation,
        started_by: Option<Rc<Launch>>,
    ) -> Shell {
        let (folder, (operand, arguments)) =
            (id.working_folder().unwrap_or_default(), Operand::among(words));
        let is_from_own = started_by.as_ref().is_some_and(|launch| launch.shell.is_own);
        let (name, text, is_own) = match operand {
            Operand::File(file)
                if Path::new(file).ends_with(Path::new(names::SPOOL).join(names::OWN_SCRIPT)) =>
            {
                (self.run.record.job.clone(), self.text.to_owned(), true)
            }
            Operand::File(file) => {
                let path = folder.join(file);
                let text = path.is_file().then(|| files::read_text(&path, LARGEST_WRAPPER).ok());
                (file.to_owned(), text.flatten().unwrap_or_default(), self.failures.own.hold(&path))
            }
            Operand::Text(text) => ("a `-c` command".into(), text.to_owned(), is_from_own),
            Operand::Stdin => ("a shell's input".into(), String::new(), false),
        };
        let (arguments, environment) = (arguments.to_vec(), call.environment());
        Shell::new(ScriptStart { name, text, arguments, environment, folder }, is_own, started_by)
    }

    fn reads(&mut self, id: Thread, path: &Path) {
        let shell = self.processes.get(&id).and_then(|process| process.shell.as_ref());
        if shell.is_some_and(|it| it.is_own)
            && self.failures.own.hold(path)
            && !path.starts_with(self.run.dir.with_file_name(""))
        {
            self.programs.note_input(path);
        }
    }

    fn writes(&mut self, id: Thread, is_error: bool, bytes: &[u8]) {
        let Some(process) = self.processes.get_mut(&id).filter(|it| is_error != it.is_sbatch)
        else {
            return;
        };
        if process.line.len() < LONGEST_MESSAGE {
            process.line.extend_from_slice(bytes);
        }
        if !bytes.ends_with(b"\n") {
            return;
        }
        let line = String::from_utf8_lossy(&std::mem::take(&mut process.line)).into_owned();
        if let Some(shell) = process.shell.clone() {
            self.failures.read_complaint(&shell, line.trim_end());
        } else if let SbatchAnswer::Accepted { id, .. } = SbatchAnswer::parse(&line)
            && process.is_sbatch
        {
            self.notes.report(ScriptSeen { submitted: vec![id], ..ScriptSeen::default() });
        }
    }

    fn signals(&mut self, target: Thread, signal: i32) {
        let forks =
            self.processes.get(&target).map(|it| it.forks.clone()).filter(|it| !it.is_empty());
        for process in self.processes.values() {
            let is_target = forks.as_ref().is_some_and(|forks| process.forks.starts_with(forks));
            let signalled = match is_target {
                true if STOPPING.contains(&signal) => Signalled::Yes,
                _ if is_target || target.0 <= 0 => Signalled::Perhaps,
                _ => Signalled::No,
            };
            process
                .launches
                .iter()
                .for_each(|it| it.signalled.set(signalled.max(it.signalled.get())));
        }
    }

    fn ended(&mut self, id: Thread, status: i32) {
        let Some(Process { launches, forks, .. }) = self.processes.remove(&id) else { return };
        let (has_served, has_outlived) = (forks < self.latest_ended, forks < self.latest_exit);
        if !has_outlived {
            self.latest_exit.clone_from(&forks);
        }
        if launches.iter().any(|launch| launch.role == Role::Work) && !has_served {
            self.latest_ended = forks;
        }
        for launch in launches.iter().rev() {
            match status {
                0 => self.failures.judge_success(launch),
                _ => self.failures.judge_failure(launch, status, has_served, has_outlived),
            }
        }
    }

    /// Returns what was seen, and whether a failed step of the job would mean nothing.
    pub fn finish(mut self) -> (ScriptSeen, bool) {
        let left = self.processes.iter().filter(|(id, _)| id.working_folder().is_ok());
        let mut left =
            Vec::from_iter(left.filter_map(|(_, it)| Some((&it.forks, it.launches.first()?))));
        left.order_by_key(|(forks, _)| *forks);
        for (forks, launch) in left {
            self.failures.judge_unfinished(launch, *forks < self.latest_ended);
        }
        let inputs = self.programs.finish();
        self.failures.drop_excused();
        let has_other_steps = self.has_other_steps || self.failures.has_excused_launcher;
        (ScriptSeen { inputs, ..self.failures.finish() }, has_other_steps)
    }
}

/// Whether the program `name` may become a script, or tells of a job that it has submitted.
fn is_followed(name: &str) -> bool {
    name == SBATCH || COMMANDS.launches.becomers.has(name)
}

fn texts(words: &[OsString]) -> Vec<String> {
    words.iter().map(|word| word.to_string_lossy().into_owned()).collect()
}
