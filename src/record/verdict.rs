//! The verdict on one run, as a pure function of the scheduler's answer, the events and the output.
//!
//! Exit status 0 proves little: `srun` returns it when the program catches Slurm's signal, often
//! before the script itself gets one. A run passes only on positive evidence from every side.

use super::reading::FileEvidence;
use super::{Attempt, Ending, Events, Record, RunState, Verdict};
use crate::shape::TimeLimit;
use crate::slurm::SRUN;

impl Ending {
    /// The verdict on a job that ended in this way, or `None` if it ended by itself.
    pub(super) fn as_interruption(&self, limit: Option<TimeLimit>) -> Option<Verdict> {
        let failed = |reason: &str| Some(Verdict::new(RunState::Failed, reason));
        match self {
            Self::Completed | Self::Failed => None,
            Self::Cancelled => Some(Verdict::new(RunState::Cancelled, "it was cancelled")),
            Self::TimeLimit => match limit {
                Some(limit) => {
                    failed(&format!("it reached its time limit of {limit}; raise --time"))
                }
                None => failed("it reached its time limit; raise --time"),
            },
            Self::Preempted => failed("it was preempted by a job of higher priority"),
            Self::OutOfMemory => failed("it ran out of memory; raise --memory"),
            Self::StepOutOfMemory(step) => {
                failed(&format!("its step {step} ran out of memory and was killed; raise --memory"))
            }
            Self::NodeFailure => failed("one of its nodes failed; run it again"),
            Self::Other(state) => failed(&format!("Slurm ended it as {state}")),
        }
    }
}

/// Everything that bears on a job that is no longer in the queue.
pub(super) struct Evidence<'a> {
    pub record: &'a Record,
    /// This is `None` when the scheduler has forgotten the job.
    pub ending: Option<&'a Ending>,
    /// The reason to give if nothing tells how the job ended.
    pub reason_if_lost: &'a str,
    pub events: &'a Events,
    pub files: FileEvidence,
    pub has_folder: bool,
}

impl Evidence<'_> {
    pub fn verdict(&self) -> Verdict {
        let FileEvidence { missing, failures, .. } = &self.files;
        match (self.script_verdict(), missing) {
            (None, _) if !self.has_folder => {
                Verdict::new(RunState::Lost, "its folder has been removed")
            }
            (None, _) => Verdict::new(RunState::Lost, self.reason_if_lost),
            (Some(verdict), _) if verdict.state != RunState::Passed => self.with_way_on(verdict),
            (Some(_), Some(missing)) => Verdict::new(RunState::Lost, missing),
            (Some(_), None) if self.events.attempts.last().is_some_and(|it| it.is_short) => {
                self.short_of_goal()
            }
            (Some(_), None) if !failures.is_empty() => {
                Verdict::new(RunState::Failed, failures.join("; ") + &self.hint_of_until())
            }
            (Some(passed), None) => passed,
        }
    }

    /// Slurm can report a job's end a minute before a shared file system shows the job's files.
    pub fn may_lack_files(&self, verdict: &Verdict) -> bool {
        let lacks_events = self.events.attempts.last().is_none_or(|it| it.status.is_none())
            && self.ending == Some(&Ending::Failed);
        // A task is taken as cancelled only because nothing shows that it has started.
        let is_task = self.record.script.as_ref().is_some_and(|script| script.task.is_some())
            || self.record.grouping.is_some();
        let lacks_events = lacks_events
            || (is_task && self.events.attempts.is_empty() && verdict.state == RunState::Cancelled);
        self.record.scheduler.is_batch()
            && (lacks_events || (verdict.state == RunState::Lost && self.has_folder))
    }

    /// Judges whether the script ran undisturbed to a good end, or returns `None` when nothing tells.
    /// The order of the tests matters: a cause comes before its effects, and a pass after them all.
    pub(super) fn script_verdict(&self) -> Option<Verdict> {
        let interruptions = &self.files.interruptions;
        let under_slurm = self.record.scheduler.is_under_slurm();
        let interrupted = |ending: &Ending| ending.as_interruption(self.record.request.time);
        let cancelled = || interrupted(&Ending::Cancelled).filter(|_| self.events.cancel_requested);
        let failed = |reason: String| Some(Verdict::new(RunState::Failed, reason));
        if self.events.attempts.last().is_some_and(|attempt| attempt.output_when_idle.is_some()) {
            let limit = self.record.stop_if_idle.map(|it| format!(" for {it}")).unwrap_or_default();
            return failed(format!("it was idle{limit}, so `stop_if_idle` stopped it"));
        }
        if let Some(verdict) = self.end_of_allocation() {
            return Some(verdict);
        }
        // A script may try again with less, after a launch was killed for its memory.
        let ending = match self.ending {
            Some(ending) if self.is_excused() && ending.is_out_of_memory() => {
                Some(&Ending::Completed)
            }
            ending => ending,
        };
        if ending.is_some_and(Ending::is_out_of_memory)
            && let Some(verdict) = self.out_of_memory()
        {
            return Some(verdict);
        }
        if let Some(verdict) = ending.and_then(interrupted) {
            return Some(verdict);
        }
        let Some(attempt) = self.events.attempts.last() else {
            return match self.ending {
                Some(Ending::Failed) if self.record.script.is_some() => failed("its script never started, or could write nothing; Slurm may have been unable to open its output file, or the node may not see the run's folder".into()),
                Some(Ending::Failed) => failed("its script never started, or could write nothing; the disk or quota may be full, or the node may not see the run's folder".into()),
                _ => cancelled(),
            };
        };
        // With a grace time, Slurm signals only the steps, and the job goes on running.
        if attempt.slurm.as_ref().is_some_and(|job| job.was_preempted)
            && (interruptions.step_signalled || attempt.signalled)
        {
            return interrupted(&Ending::Preempted);
        }
        if attempt.ran_out_of_time() && interruptions.job.is_none() {
            return interrupted(&Ending::TimeLimit);
        }
        if attempt.overlapped {
            return failed(
                "an earlier attempt outlived its node and ran beside it; run it again".into(),
            );
        }
        if let Some(ending) = &interruptions.job {
            return cancelled().or(interrupted(ending));
        }
        if attempt.signalled || attempt.was_being_ended() {
            return cancelled().or(failed("it was interrupted by a signal".into()));
        }
        if self.record.script.is_some() {
            return self.own_script_verdict(attempt).or_else(cancelled);
        }
        if let Some(why) = &attempt.unmet {
            return Some(Verdict::new(RunState::Cancelled, why));
        }
        if let Some(input) = &attempt.missing_input {
            return failed(format!("its input `{input}` was not written by the job before it"));
        }
        if let Some(change) = &attempt.changed {
            return failed(change.clone());
        }
        if let Some(verdict) = self.out_of_memory() {
            return Some(verdict);
        }
        if let Some(abort) = interruptions.abort.or(attempt.abort) {
            return failed(abort.to_string());
        }
        if let Some(output_problem) = &attempt.output_problem {
            return failed(output_problem.clone());
        }
        match (attempt.status, self.ending) {
            (None, Some(Ending::Failed)) => cancelled().or(failed("its script was killed".into())),
            (None, _) => cancelled(),
            (Some(0), _) if interruptions.launch_failed => {
                failed("Slurm could not start its ranks".into())
            }
            (Some(0), _) if interruptions.step_signalled => interrupted(&Ending::Cancelled),
            (Some(0), _) if !attempt.finished => {
                failed(format!("{} ended the script early", stage(attempt)))
            }
            (Some(0), Some(Ending::Failed)) if !attempt.rejected && !attempt.is_short => {
                failed("the scheduler counts it as failed".into())
            }
            (Some(0), None) if under_slurm && attempt.slurm.is_none() => None,
            (Some(0), _) => Some(Verdict::PASSED),
            (Some(_), _) if interruptions.step_was_cancelled() => interrupted(&Ending::Cancelled),
            (Some(_), _) if attempt.stage == "build" => {
                failed("the build folder has changed since it was submitted".into())
            }
            (Some(_), _) if attempt.stage == "image" => {
                failed("the image has changed since it was submitted".into())
            }
            (Some(status), _) => failed(self.describe_failure(attempt, status)),
        }
    }

    /// The verdict on a run that the user's allocation did not outlast. A higher `--time` is no cure.
    fn end_of_allocation(&self) -> Option<Verdict> {
        if !self.record.scheduler.is_allocation() || self.events.cancel_requested {
            return None;
        }
        let (state, reason) = match self.events.attempts.last() {
            None if self.ending == Some(&Ending::Cancelled)
                && self.record.dependencies.is_empty() =>
            {
                (RunState::Cancelled, "its allocation ended before its turn")
            }
            Some(attempt) if attempt.was_being_ended() && attempt.ran_out_of_time() => (
                RunState::Failed,
                "its allocation ran out of time; a `--time` above what is left gets it a job of its own",
            ),
            Some(attempt) if attempt.was_being_ended() => {
                (RunState::Failed, "its allocation ended while it ran")
            }
            _ => return None,
        };
        Some(Verdict::new(state, reason))
    }

    /// Names what was killed for its memory, if Slurm's accounts or its messages tell.
    pub(super) fn out_of_memory(&self) -> Option<Verdict> {
        let accounted = self.ending.filter(|it| matches!(it, Ending::StepOutOfMemory(_))).cloned();
        let printed = self.files.interruptions.out_of_memory.clone().map(Ending::StepOutOfMemory);
        let ending = accounted.or(printed)?;
        if !ending.is_script_out_of_memory() {
            return ending.as_interruption(None);
        }
        // A script that went on no longer shows which of its parts it was.
        let stopped =
            self.events.attempts.last().filter(|it| matches!(it.status, None | Some(137)));
        let part = stopped.map_or("its script".into(), stage);
        let reason = format!("{part} ran out of memory and was killed; raise --memory");
        Some(Verdict::new(RunState::Failed, reason))
    }

    /// srun ends with the highest status of its ranks, which is often that of the ones that it killed.
    fn describe_failure(&self, attempt: &Attempt, status: i32) -> String {
        let launcher = self.record.launcher.first().filter(|_| attempt.stage == "command");
        let is_from_srun = match launcher {
            // Under mpiexec, the tasks that srun reports are mpiexec's daemons and not the ranks.
            Some(launcher) => launcher.ends_with(SRUN),
            None => matches!(status, 137 | 143),
        };
        let first_failure = self.files.interruptions.first_failure.as_ref();
        let listed =
            self.files.interruptions.listed_failure.as_ref().filter(|_| launcher.is_some());
        // After `MPI_Finalize`, Intel MPI lists a plain status as it would a signal, and ends with it.
        let listed = listed.filter(|(ranks, own)| ranks.is_empty() || *own != 128 + status);
        let (ranks, status) = match first_failure.filter(|_| is_from_srun).or(listed) {
            Some((ranks, own)) if ranks.is_empty() => (String::new(), *own),
            Some((ranks, own)) if *own != status => {
                let noun = if ranks.contains([',', '-']) { "ranks" } else { "rank" };
                (format!(" in {noun} {ranks}"), *own)
            }
            _ => (String::new(), status),
        };
        format!("{} failed with {}{ranks}", stage(attempt), describe_status(status))
    }
}

fn stage(attempt: &Attempt) -> String {
    match attempt.stage.as_str() {
        "" | "environment" => "setting up the environment".to_owned(),
        "inputs" => "copying the inputs".to_owned(),
        "check" => "checking that nothing has changed".to_owned(),
        "command" if attempt.script.is_some() => "its script".to_owned(),
        "command" => "the command".to_owned(),
        hook => format!("`{hook}`"),
    }
}

/// Such as "exit status 139 (segmentation fault)".
pub fn describe_status(status: i32) -> String {
    let meaning = match status {
        126 => "the program cannot be executed",
        127 => "the program or a library was not found",
        132 => "illegal instruction",
        134 => "aborted",
        135 => "bus error",
        136 => "arithmetic exception",
        137 => "killed, perhaps for lack of memory",
        139 => "segmentation fault",
        _ => return format!("exit status {status}"),
    };
    format!("exit status {status} ({meaning})")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::output::Interruptions;
    use crate::shape::JobHost;

    const CLEAN: &str = "started n1,stage command,finished,exited 0,slurm RUNNING None N/A";

    fn state(events: &str, output: &str, ending: Option<Ending>) -> Option<RunState> {
        verdict(events, output, ending).map(|verdict| verdict.state)
    }

    /// The verdict on job 7, whose command printed `output`, after the comma-separated `events`.
    fn verdict(events: &str, output: &str, ending: Option<Ending>) -> Option<Verdict> {
        let line = |(index, event)| {
            format!("1 7 0 {} {event}\n", if index < 2 { 0 } else { output.len() })
        };
        let events =
            Events::parse(events.split(',').enumerate().map(line).collect::<String>().as_bytes());
        let mut interruptions = Interruptions::default();
        events
            .attempts
            .iter()
            .for_each(|attempt| interruptions.read(output.as_bytes(), 0, attempt));
        let evidence = Evidence {
            record: &Record { scheduler: JobHost::Batch, ..Record::default() },
            ending: ending.as_ref(),
            reason_if_lost: "",
            events: &events,
            files: FileEvidence { interruptions, ..FileEvidence::default() },
            has_folder: true,
        };
        evidence.script_verdict()
    }

    #[test]
    fn a_clean_attempt_passes_also_once_slurm_has_forgotten_it() {
        assert_eq!(state(CLEAN, "", Some(Ending::Completed)), Some(RunState::Passed));
        assert_eq!(
            state(CLEAN, "*** JOB 8 ON n1 CANCELLED AT noon ***", None),
            Some(RunState::Passed)
        );
        assert_eq!(state(&CLEAN.replace("RUNNING", "RESIZING"), "", None), Some(RunState::Passed));
    }

    #[test]
    fn any_one_sign_of_an_interruption_outweighs_status_0() {
        let with_slurm = |words| CLEAN.replace("RUNNING None N/A", words);
        let step = "error: *** STEP 7.0 ON n1 CANCELLED AT noon ***\n";
        for (events, output, ending, expected) in [
            (CLEAN.to_owned(), "", Some(Ending::TimeLimit), RunState::Failed),
            (CLEAN.to_owned(), "", Some(Ending::Cancelled), RunState::Cancelled),
            (CLEAN.to_owned(), step, Some(Ending::Completed), RunState::Cancelled),
            (CLEAN.to_owned(), "*** JOB 7 ON n1 CANCELLED AT noon ***", None, RunState::Cancelled),
            (
                CLEAN.to_owned(),
                "*** JOB 7 ON n1 CANCELLED AT noon DUE TO PREEMPTION ***",
                None,
                RunState::Failed,
            ),
            (with_slurm("COMPLETING None N/A"), "", None, RunState::Failed),
            (
                with_slurm("RUNNING None 2026-01-01T00:00:00"),
                step,
                Some(Ending::Completed),
                RunState::Failed,
            ),
            (CLEAN.replace("finished", "finished,signalled"), "", None, RunState::Failed),
            (CLEAN.replace("finished,", ""), "", Some(Ending::Completed), RunState::Failed),
        ] {
            assert_eq!(state(&events, output, ending), Some(expected), "{events} {output}");
        }
    }

    #[test]
    fn a_step_that_is_cancelled_is_told_from_one_that_a_rank_ends() {
        let killed = "started n1,stage command,slurm RUNNING None N/A,exited 137";
        let step = "error: *** STEP 7.0 ON n1 CANCELLED AT noon ***\n";
        let tasks = "srun: error: n1: tasks 0-1: Killed\nsrun: Terminating StepId=7.0\n";
        for (output, expected) in [
            (format!("{step}srun: Job step aborted\n{tasks}"), RunState::Cancelled),
            (format!("{tasks}{step}"), RunState::Failed),
            (format!("Abort(3) on node 1\n{step}{tasks}"), RunState::Failed),
            (format!("{step}MPI_ABORT was invoked on rank 1\n{tasks}"), RunState::Failed),
            (
                format!("{step}{tasks}srun: error: n1: task 2: Segmentation fault\n"),
                RunState::Failed,
            ),
            (step.replace("noon", "noon DUE TO TASK FAILURE") + tasks, RunState::Failed),
        ] {
            assert_eq!(state(killed, &output, Some(Ending::Failed)), Some(expected), "{output}");
        }
    }

    /// The messages, events and states are those of Slurm 22.05 under cgroup v2, in `dev/guest memory`.
    #[test]
    fn what_the_kernel_killed_for_its_memory_is_named() {
        let killed = |step: &str| {
            format!(
                "slurmstepd-nid1: error: Detected 1 oom-kill event(s) in StepId=7.{step}. Some of your \
                 processes may have been killed by the cgroup out-of-memory handler.\n"
            )
        };
        let of_rank = killed("1")
            + "srun: error: nid1: task 1: Out Of Memory\n\
               srun: launch/slurm: _step_signal: Terminating StepId=7.1\n\
               slurmstepd-nid1: error: *** STEP 7.1 ON nid1 CANCELLED AT 2026-12-31T10:52:07 ***\n";
        let in_command = "started nid1,stage command,slurm RUNNING None N/A,exited 1";
        let in_before = "started nid1,stage before,slurm RUNNING None N/A,exited 137";
        for (events, output, ending, what) in [
            (in_command, of_rank, Ending::Failed, "its step 7.1"),
            (in_before, killed("batch"), Ending::OutOfMemory, "`before`"),
            (CLEAN, killed("batch"), Ending::OutOfMemory, "its script"),
        ] {
            let reason = format!("{what} ran out of memory and was killed; raise --memory");
            for ending in [Some(ending), None] {
                assert_eq!(
                    verdict(events, &output, ending),
                    Some(Verdict::new(RunState::Failed, &reason))
                );
            }
        }
    }

    #[test]
    fn a_rank_s_own_status_is_read_from_what_its_mpi_prints() {
        let events =
            Events::parse(b"1 7 0 0 started n1\n1 7 0 0 stage command\n1 7 0 999 exited 255\n");
        for (output, ranks, status) in [
            ("[mpiexec@n1] Exit codes: [n1:0] 9,9,9\n[n2:0] 1280\n", "3", 5),
            ("[mpiexec@n1] Exit codes: [n1:0] 9,11\n", "1", 139),
            ("[n2:2789] Signal: Segmentation fault (11)\n", "", 139),
        ] {
            let mut interruptions = Interruptions::default();
            interruptions.read(output.as_bytes(), 0, &events.attempts[0]);
            assert_eq!(interruptions.listed_failure, Some((ranks.into(), status)), "{output}");
        }
    }

    #[test]
    fn an_attempt_that_shared_its_output_with_an_earlier_one_does_not_pass() {
        let events = "1 7 0 0 started n1\n2 7 1 0 started n2\n3 7 0 9 finished\n";
        assert!(Events::parse(events.as_bytes()).attempts[1].overlapped);
    }

    #[test]
    fn missing_evidence_is_no_verdict() {
        assert_eq!(state(&CLEAN.replace("RUNNING None N/A", ""), "", None), None);
        assert_eq!(state("started n1,stage command", "", Some(Ending::Completed)), None);
        assert_eq!(state("", "", None), None);
    }
}
