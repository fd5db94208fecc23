//! Judges each launch of a script as it ends, and keeps the failures that the script has not dealt with.

use std::path::PathBuf;
use std::rc::Rc;

use super::shell::{Launch, Log, Shell, Signalled, file_name};
use crate::check::COMMANDS;
use crate::check::running::{Origin, OwnFolders, is_launch, launcher_of};
use crate::host::secrets;
use crate::job::names;
use crate::record::{ScriptSeen, describe_status};

const MOST_FAILURES: usize = 1000;
const MOST_HANDLED: usize = 5;
/// The statuses of a program that has crashed, whatever signal the script has sent it.
const CRASHES: [i32; 5] = [libc::SIGILL, libc::SIGABRT, libc::SIGBUS, libc::SIGFPE, libc::SIGSEGV];

/// A failure that its own script has not dealt with. The script that started that one still may.
struct Failure {
    text: String,
    shell: Rc<Shell>,
    log: Option<PathBuf>,
    /// Its line, if a later success from there makes up for it.
    retried_line: Option<usize>,
}

/// The failures of one attempt.
pub struct Failures {
    pub own: OwnFolders,
    open: Vec<Failure>,
    seen: ScriptSeen,
}

impl Failures {
    pub fn new(own: OwnFolders) -> Self {
        Self { own, open: Vec::new(), seen: ScriptSeen::default() }
    }

    pub fn judge_success(&mut self, launch: &Launch) {
        let has_launcher = launcher_of(&launch.words).is_some();
        self.seen.expects_failures |= has_launcher && launch.signalled.get() != Signalled::No;
        // After `MPI_Abort` with the code 0, its message is the only sign.
        if let Some(abort) = launch.log.as_ref().filter(|_| has_launcher).and_then(Log::abort) {
            let origin = launch.origin(&self.own).filter(|it| it.is_ignored || !it.is_handled);
            let text =
                format!("{abort}, under {}", launch.describe(launch.origin(&self.own).as_ref()));
            self.fail(text, &launch.shell, origin.as_ref(), launch.log_file());
        } else if self.open.iter().any(|it| it.retried_line.is_some()) {
            let line = launch.origin(&self.own).map(|origin| origin.line);
            let is_made_up_for = |it: &mut Failure| {
                it.retried_line.is_some()
                    && it.retried_line == line
                    && Rc::ptr_eq(&it.shell, &launch.shell)
            };
            for failure in Vec::from_iter(self.open.extract_if(.., is_made_up_for)) {
                self.seen.expects_failures = true;
                self.note_handled(failure.text);
            }
        }
    }

    /// Judges a launch that has failed. It `has_served` if a later launch has ended beside it.
    pub fn judge_failure(&mut self, launch: &Launch, status: i32, has_served: bool) {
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
        self.open.retain(|it| !it.is_excused());
        if is_handled {
            self.note_handled(text);
        } else if self.open.len() < MOST_FAILURES {
            let retried_line = origin.filter(|it| it.is_retried).map(|it| it.line);
            self.open.push(Failure { text, shell: Rc::clone(shell), log, retried_line });
        }
        self.seen.expects_failures |= is_handled;
        is_handled
    }

    /// A launch that the shell cannot start leaves no process, and only the shell's message tells of it.
    pub fn read_complaint(&mut self, shell: &Rc<Shell>, message: &str) {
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

    /// Judges a launch that is still running as the script ends, and that Slurm is about to kill.
    pub fn judge_unfinished(&mut self, launch: &Launch) {
        let origin = launch.origin(&self.own);
        let is_abandoned = launch.signalled.get() == Signalled::No
            && origin.as_ref().is_some_and(|it| it.is_in_background && !it.is_ignored);
        if is_abandoned && launch.counts(origin.as_ref(), &self.own) {
            let text = format!(
                "{} was still running when the script ended",
                launch.describe(origin.as_ref())
            );
            self.fail(text, &launch.shell, None, None);
        }
    }

    pub fn finish(mut self) -> ScriptSeen {
        if let Some(first) = self.open.into_iter().find(|it| !it.is_excused()) {
            (self.seen.failure, self.seen.failure_log) = (Some(first.text), first.log);
        }
        self.seen
    }
}

impl Failure {
    fn is_excused(&self) -> bool {
        self.shell.outer_launches().any(|launch| launch.is_excused.get())
    }
}
