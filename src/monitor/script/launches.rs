//! Follows a script's processes, and finds the launches whose failure the script has not dealt with.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::programs::Programs;
use super::shell::{Launch, Log, Operand, Shell, Signalled, file_name, runs_in_shell};
use crate::check::running::{Origin, OwnFolders, ScriptStart, is_launch, launcher_of};
use crate::check::{COMMANDS, LARGEST_WRAPPER};
use crate::host::{files, secrets, shell_status};
use crate::job::names;
use crate::record::{AttemptNotes, Run, ScriptSeen, describe_status};
use crate::slurm::{SBATCH, SRUN, SbatchAnswer};
use crate::trace::{Invocation, ShellEvent, ShellTracer, Thread};

/// The time for a subshell that the script's last line has started to show what it runs.
const LAST_LOOK: Duration = Duration::from_millis(300);
const MOST_FAILURES: usize = 1000;
const MOST_HANDLED: usize = 5;
const LONGEST_MESSAGE: usize = 4096;
/// The statuses of a program that has crashed, whatever signal the script has sent it.
const CRASHES: [i32; 5] = [libc::SIGILL, libc::SIGABRT, libc::SIGBUS, libc::SIGFPE, libc::SIGSEGV];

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

/// A failure that its own script has not dealt with. The script that started that one still may.
struct Failure {
    text: String,
    shell: Rc<Shell>,
    log: Option<PathBuf>,
    /// Its line, if a later success from there makes up for it.
    retried_line: Option<usize>,
}

/// What is known of a running script.
pub struct Launches<'a> {
    run: &'a Run,
    text: &'a str,
    own: OwnFolders,
    outputs: Vec<PathBuf>,
    programs: Programs,
    notes: &'a AttemptNotes,
    processes: HashMap<Thread, Process>,
    forks: u64,
    /// The forks of the latest launch that has ended.
    latest_ended: Vec<u64>,
    failures: Vec<Failure>,
    seen: ScriptSeen,
    /// An MPI's own launcher starts its daemons as steps, whose statuses mean nothing.
    has_other_steps: bool,
}

impl<'a> Launches<'a> {
    pub fn new(
        run: &'a Run,
        text: &'a str,
        own: OwnFolders,
        outputs: Vec<PathBuf>,
        programs: Programs,
        notes: &'a AttemptNotes,
    ) -> Self {
        let (processes, forks, latest_ended, failures, seen, has_other_steps) = Default::default();
        Self {
            run,
            text,
            own,
            outputs,
            programs,
            notes,
            processes,
            forks,
            latest_ended,
            failures,
            seen,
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
                ShellEvent::Writes { is_error, bytes } => self.writes(process, is_error, &bytes),
                ShellEvent::Signals { target, signal } => self.signals(Thread(target), signal),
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
        let does_work = self.start(id, call, tracer);
        let name = file_name(path);
        // A program that is traced does not get its owner's rights.
        let is_privileged = file.mode() & (libc::S_ISUID | libc::S_ISGID) != 0;
        if is_privileged || !(does_work && (["env", SBATCH].contains(&name) || runs_in_shell(path)))
        {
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
        if !is_launch(&words) {
            return false;
        }
        let launcher = launcher_of(&words);
        self.has_other_steps |= launcher.as_ref().is_some_and(|name| name != SRUN);
        let folder = id.working_folder().unwrap_or_default();
        let is_named = || {
            shell.start.text.contains(file_name(&words[0]))
                || shell.is_own && shell.script(&self.own).origin_of(&words, 0).is_some()
        };
        let is_sbatch = file_name(&words[0]) == SBATCH;
        if launcher.is_some() || (shell.is_own && !is_sbatch && is_named()) {
            self.programs.note(&words, &folder, &call.environment());
        }
        let redirected = [2, 1].into_iter().filter_map(|descriptor| id.open_file(descriptor).ok());
        let log =
            redirected.into_iter().find(|file| !self.outputs.contains(file) && file.is_file());
        let launch = Rc::new(shell.launch(words, log.map(Log::from_now)));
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
        } else if !["env", SBATCH].contains(&name) {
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
            Operand::File(file) if Path::new(file) == self.run.dir.join(names::OWN_SCRIPT) => {
                (self.run.record.job.clone(), self.text.to_owned(), true)
            }
            Operand::File(file) => {
                let path = folder.join(file);
                let text = path.is_file().then(|| files::read_text(&path, LARGEST_WRAPPER).ok());
                (file.to_owned(), text.flatten().unwrap_or_default(), self.own.hold(&path))
            }
            Operand::Text(text) => ("a `-c` command".into(), text.to_owned(), is_from_own),
            Operand::Stdin => ("a shell's input".into(), String::new(), false),
        };
        let (arguments, environment) = (arguments.to_vec(), call.environment());
        Shell::new(ScriptStart { name, text, arguments, environment, folder }, is_own, started_by)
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
            self.read_complaint(&shell, line.trim_end());
        } else if let SbatchAnswer::Accepted { id, .. } = SbatchAnswer::parse(&line)
            && process.is_sbatch
        {
            self.notes.report(ScriptSeen { submitted: vec![id], ..ScriptSeen::default() });
        }
    }

    /// A launch that the shell cannot start leaves no process, and only the shell's message tells of it.
    fn read_complaint(&mut self, shell: &Rc<Shell>, message: &str) {
        let Some(found) = COMMANDS.launches.shell_errors.captures(message) else { return };
        let words = vec![found["subject"].to_owned()];
        let line = found.name("line").and_then(|line| line.as_str().parse().ok());
        let is_about_script = [file_name(&shell.start.name), names::OWN_SCRIPT, "sh: "]
            .iter()
            .any(|it| message.contains(it));
        let script = shell.script(&self.own);
        let origin =
            line.filter(|_| is_about_script).and_then(|line| script.unstarted_on(line, &words[0]));
        // The message may be about a sourced file, or name no line.
        let is_launcher = COMMANDS.is_launcher(file_name(&words[0]));
        let is_called = || (line.is_none() || !is_about_script) && is_launch(&words);
        let origin = origin.or_else(|| script.origin_of_program(&words[0]).filter(|_| is_called()));
        if is_launcher || (shell.is_own && origin.is_some()) {
            let (place, start) = (
                shell.describe_place(origin.as_ref()),
                found.name("line").map_or(0, |it| it.end()),
            );
            let why = secrets::mask(message[start..].trim_start_matches([']', ':', ' ']));
            self.fail(
                format!("the command {place} could not start: {why}"),
                shell,
                origin.as_ref(),
                None,
            );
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
        let has_served = forks < self.latest_ended;
        if !launches.is_empty() && !has_served {
            self.latest_ended = forks;
        }
        for launch in launches.iter().rev() {
            match status {
                0 => self.judge_success(launch),
                _ => self.judge(launch, status, has_served),
            }
        }
    }

    fn judge_success(&mut self, launch: &Launch) {
        let has_launcher = launcher_of(&launch.words).is_some();
        self.seen.expects_failures |= has_launcher && launch.signalled.get() != Signalled::No;
        // After `MPI_Abort` with the code 0, its message is the only sign.
        if let Some(abort) = launch.log.as_ref().filter(|_| has_launcher).and_then(Log::abort) {
            let origin = launch.origin(&self.own).filter(|it| it.is_ignored || !it.is_handled);
            let text =
                format!("{abort}, under {}", launch.describe(launch.origin(&self.own).as_ref()));
            self.fail(text, &launch.shell, origin.as_ref(), launch.log_file());
        } else if self.failures.iter().any(|it| it.retried_line.is_some()) {
            let line = launch.origin(&self.own).map(|origin| origin.line);
            let is_made_up_for = |it: &mut Failure| {
                it.retried_line.is_some()
                    && it.retried_line == line
                    && Rc::ptr_eq(&it.shell, &launch.shell)
            };
            for failure in Vec::from_iter(self.failures.extract_if(.., is_made_up_for)) {
                self.seen.expects_failures = true;
                self.note_handled(failure.text);
            }
        }
    }

    /// Judges a launch that has failed. It `has_served` if a later launch has ended beside it.
    fn judge(&mut self, launch: &Launch, status: i32, has_served: bool) {
        let (origin, signal) = (launch.origin(&self.own), status - 128);
        let is_stopped = match launch.signalled.get() {
            Signalled::Yes => !CRASHES.contains(&signal),
            Signalled::Perhaps => signal > 0 && !CRASHES.contains(&signal),
            // Its reader has left, as `head` does.
            Signalled::No => {
                signal == libc::SIGPIPE && origin.as_ref().is_some_and(|it| it.is_piped)
            }
        };
        let counts = launch.counts(origin.as_ref(), &self.own);
        let described = launch.describe(origin.as_ref());
        if is_stopped {
            launch.is_excused.set(true);
            self.seen.expects_failures |= counts;
            if counts && !has_served {
                self.note_handled(format!("{described} was stopped before its end"));
            }
        } else if counts {
            let text = format!("{described} failed with {}", describe_status(status));
            launch.is_excused.set(self.fail(
                text,
                &launch.shell,
                origin.as_ref(),
                launch.log_file(),
            ));
        }
    }

    fn note_handled(&mut self, text: String) {
        let handled = &mut self.seen.handled;
        handled.retain(|earlier| *earlier != text);
        handled.drain(..handled.len().saturating_sub(MOST_HANDLED - 1));
        handled.push(text);
    }

    /// Notes a failure, and returns whether the script deals with it.
    fn fail(
        &mut self,
        text: String,
        shell: &Rc<Shell>,
        origin: Option<&Origin>,
        log: Option<PathBuf>,
    ) -> bool {
        let is_ignored = |outer: &Launch| outer.origin(&self.own).is_some_and(|it| it.is_ignored);
        let is_handled =
            origin.is_some_and(|it| it.is_handled) || shell.outer_launches().any(is_ignored);
        self.failures.retain(|it| !it.is_excused());
        if is_handled {
            self.note_handled(text);
        } else if self.failures.len() < MOST_FAILURES {
            let retried_line = origin.filter(|it| it.is_retried).map(|it| it.line);
            self.failures.push(Failure { text, shell: Rc::clone(shell), log, retried_line });
        }
        self.seen.expects_failures |= is_handled;
        is_handled
    }

    /// Returns what was seen, and whether the job has steps that an MPI's launcher has started.
    pub fn finish(mut self) -> (ScriptSeen, bool) {
        let mut left = Vec::from_iter(std::mem::take(&mut self.processes));
        left.sort_by(|a, b| a.1.forks.cmp(&b.1.forks));
        for (id, Process { launches, forks, .. }) in left {
            let Some(launch) = launches.first().filter(|_| id.working_folder().is_ok()) else {
                continue;
            };
            let origin = launch.origin(&self.own);
            // What runs beside later launches serves them, as a monitor or a server does.
            let is_abandoned = forks > self.latest_ended
                && launch.signalled.get() == Signalled::No
                && origin.as_ref().is_some_and(|it| it.is_in_background && !it.is_ignored);
            if is_abandoned && launch.counts(origin.as_ref(), &self.own) {
                let text = format!(
                    "{} was still running when the script ended",
                    launch.describe(origin.as_ref())
                );
                self.failures.push(Failure {
                    text,
                    shell: Rc::clone(&launch.shell),
                    log: None,
                    retried_line: None,
                });
            }
        }
        self.programs.finish();
        if let Some(first) = self.failures.into_iter().find(|it| !it.is_excused()) {
            (self.seen.failure, self.seen.failure_log) = (Some(first.text), first.log);
        }
        (self.seen, self.has_other_steps)
    }
}

impl Failure {
    fn is_excused(&self) -> bool {
        self.shell.outer_launches().any(|launch| launch.is_excused.get())
    }
}

fn texts(words: &[OsString]) -> Vec<String> {
    words.iter().map(|word| word.to_string_lossy().into_owned()).collect()
}
