//! Judges each launch of a script as it ends, and keeps the failures that the script has not dealt with.

use std::cell::Cell;
use std::path::PathBuf;
use std::rc::Rc;

use super::shell::{Launch, Log, Role, Shell, Signalled, file_name};
use crate::check::COMMANDS;
use crate::check::running::{Origin, OwnFolders, is_launch, launcher_of};
use crate::host::secrets;
use crate::job::names;
use crate::record::{ScriptSeen, describe_status};

const MOST_FAILURES: usize = 1000;
const MOST_REMARKS: usize = 5;
/// The statuses by which `xargs` and its like say that they could not start a command.
const CANNOT_START: [i32; 2] = [126, 127];
/// The statuses of a program that has crashed, whatever signal the script has sent it.
const CRASHES: [i32; 5] = [libc::SIGILL, libc::SIGABRT, libc::SIGBUS, libc::SIGFPE, libc::SIGSEGV];

/// A failure that its own script has not dealt with. The script that started that one still may.
struct Failure {
    text: String,
    shell: Rc<Shell>,
    log: Option<PathBuf>,
    output_start: Option<u64>,
    /// Its line, if a later success from there makes up for it.
    retried_line: Option<usize>,
    /// Its launch's `is_excused`, which the failures inside that launch depend on.
    excuse: Rc<Cell<bool>>,
}

/// The failures of one attempt.
pub struct Failures {
    pub own: OwnFolders,
    /// Whether `srun` or its like has failed or was stopped, and the script has dealt with that.
    pub has_excused_launcher: bool,
    open: Vec<Failure>,
    seen: ScriptSeen,
}

impl Failures {
    pub fn new(own: OwnFolders) -> Self {
        Self { own, has_excused_launcher: false, open: Vec::new(), seen: ScriptSeen::default() }
    }

    pub fn judge_success(&mut self, launch: &Launch) {
        let has_launcher = launcher_of(&launch.words).is_some();
        if has_launcher && launch.signalled.get() != Signalled::No {
            self.excuse(launch);
        }
        // After `MPI_Abort` with the code 0, its message is the only sign.
        if let Some(abort) = launch.log.as_ref().filter(|_| has_launcher).and_then(Log::abort) {
            let origin = launch.origin(&self.own);
            let text = format!("{abort}, under {}", launch.describe(origin.as_ref()));
            self.fail(
                text,
                &launch.shell,
                origin.filter(|it| it.is_ignored).as_ref(),
                Some(launch),
            );
        } else if self.open.iter().any(|it| it.retried_line.is_some()) {
            let line = launch.origin(&self.own).map(|origin| origin.line);
            let is_made_up_for = |it: &mut Failure| {
                it.retried_line.is_some()
                    && it.retried_line == line
                    && Rc::ptr_eq(&it.shell, &launch.shell)
            };
            for failure in Vec::from_iter(self.open.extract_if(.., is_made_up_for)) {
                failure.excuse.set(true);
                self.seen.expects_failures = true;
                self.has_excused_launcher |= has_launcher;
                keep_latest(&mut self.seen.handled, failure.text);
            }
            self.drop_excused();
        }
    }

    /// Judges a launch that has failed. It `has_served` if a later launch has ended beside it, and it
    /// `has_outlived` any later command that has.
    pub fn judge_failure(
        &mut self,
        launch: &Launch,
        status: i32,
        has_served: bool,
        has_outlived: bool,
    ) {
        let (origin, signal) = (launch.origin(&self.own), status - 128);
        let is_stopped = match launch.signalled.get() {
            _ if CRASHES.contains(&signal) => false,
            Signalled::Yes => true,
            Signalled::Perhaps => signal > 0,
            // Its reader has left, which Python reports as an error of its own.
            Signalled::No => origin.as_ref().is_some_and(|it| {
                (it.is_piped && signal == libc::SIGPIPE) || (it.is_read_in_part && has_outlived)
            }),
        };
        let described = launch.describe(origin.as_ref());
        let text = format!("{described} failed with {}", describe_status(status));
        let is_handled = origin.as_ref().is_some_and(|it| it.is_handled);
        match launch.role {
            _ if !launch.counts(origin.as_ref(), &self.own) => launch.is_excused.set(is_stopped),
            Role::Notable if is_handled || is_stopped => {}
            Role::Notable => keep_latest(&mut self.seen.overlooked, text),
            // Any other status is that of a command which it has started.
            Role::Starter if !CANNOT_START.contains(&status) => {
                launch.is_excused.set(is_handled || is_stopped)
            }
            _ if is_stopped => {
                self.excuse(launch);
                if !has_served {
                    keep_latest(
                        &mut self.seen.handled,
                        format!("{described} was stopped before its end"),
                    );
                }
            }
            _ => self.fail(text, &launch.shell, origin.as_ref(), Some(launch)),
        }
    }

    fn excuse(&mut self, launch: &Launch) {
        launch.is_excused.set(true);
        self.seen.expects_failures = true;
        self.has_excused_launcher |= launcher_of(&launch.words).is_some();
    }

    /// Notes the failure of `launch`, or of a command of `shell` that could not start.
    fn fail(
        &mut self,
        text: String,
        shell: &Rc<Shell>,
        origin: Option<&Origin>,
        launch: Option<&Launch>,
    ) {
        let is_ignored = |outer: &Launch| outer.origin(&self.own).is_some_and(|it| it.is_ignored);
        let is_handled =
            origin.is_some_and(|it| it.is_handled) || shell.outer_launches().any(is_ignored);
        if is_handled {
            launch.into_iter().for_each(|launch| self.excuse(launch));
            keep_latest(&mut self.seen.handled, text);
        } else if self.open.len() < MOST_FAILURES {
            self.open.push(Failure {
                text,
                shell: Rc::clone(shell),
                log: launch.and_then(Launch::log_file),
                output_start: launch.map(|launch| launch.output_start),
                excuse: launch.map(|launch| Rc::clone(&launch.is_excused)).unwrap_or_default(),
                retried_line: origin.filter(|it| it.is_retried).map(|it| it.line),
            });
        }
        self.drop_excused();
    }

    /// Drops the failures inside a script whose own failure its caller has dealt with.
    pub fn drop_excused(&mut self) {
        if self.open.extract_if(.., |failure| failure.is_excused()).count() > 0 {
            (self.seen.expects_failures, self.has_excused_launcher) = (true, true);
        }
    }

    /// A launch that the shell cannot start leaves no process, and only the shell's message tells of it.
    pub fn read_complaint(&mut self, shell: &Rc<Shell>, message: &str) {
        if !self.read_start_failure(shell, message).unwrap_or(false)
            && shell.started_by.is_none()
            && message.contains(names::OWN_SCRIPT)
            && let Some(found) = COMMANDS.launches.builtin_errors.captures(message)
        {
            let (line, name, what) =
                (&found["line"], &shell.start.name, secrets::mask(&found["what"]));
            keep_latest(&mut self.seen.overlooked, format!("line {line} of {name}: {what}"));
        }
    }

    /// Returns whether `message` is about a launch.
    fn read_start_failure(&mut self, shell: &Rc<Shell>, message: &str) -> Option<bool> {
        let found = COMMANDS.launches.shell_errors.captures(message)?;
        let words = vec![found["subject"].to_owned()];
        let line = found.name("line").and_then(|line| line.as_str().parse().ok());
        let is_about_script = [file_name(&shell.start.name), names::OWN_SCRIPT, "sh: "]
            .iter()
            .any(|it| message.contains(it));
        let script = shell.script(&self.own);
        let origin =
            line.filter(|_| is_about_script).and_then(|line| script.unstarted_on(line, &words[0]));
        let is_launcher = COMMANDS.is_launcher(file_name(&words[0]));
        let called = || script.origin_of_program(&words[0], line).filter(|_| is_launch(&words));
        let origin = origin.or_else(called);
        let counts = is_launcher || (shell.is_own && origin.is_some());
        if counts {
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
        Some(counts)
    }

    /// Judges a launch that is still running as the script ends, and that Slurm is about to kill. One
    /// that `has_served` later launches may be a monitor or a server.
    pub fn judge_unfinished(&mut self, launch: &Launch, has_served: bool) {
        let origin = launch.origin(&self.own);
        let is_abandoned = launch.signalled.get() == Signalled::No
            && origin.as_ref().is_some_and(|it| it.is_in_background && !it.is_ignored);
        if is_abandoned && launch.counts(origin.as_ref(), &self.own) {
            let text = format!(
                "{} was still running when the script ended",
                launch.describe(origin.as_ref())
            );
            match has_served || launch.role != Role::Work {
                true => keep_latest(&mut self.seen.overlooked, text),
                false => self.fail(text, &launch.shell, None, Some(launch)),
            }
        }
    }

    pub fn finish(self) -> ScriptSeen {
        let Some(first) = self.open.into_iter().next() else { return self.seen };
        let (failure, failure_log, failure_start) =
            (Some(first.text), first.log, first.output_start);
        ScriptSeen { failure, failure_log, failure_start, ..self.seen }
    }
}

fn keep_latest(remarks: &mut Vec<String>, text: String) {
    remarks.retain(|earlier| *earlier != text);
    remarks.drain(..remarks.len().saturating_sub(MOST_REMARKS - 1));
    remarks.push(text);
}

impl Failure {
    fn is_excused(&self) -> bool {
        self.shell.outer_launches().any(|launch| launch.is_excused.get())
    }
}
