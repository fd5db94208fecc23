//! The verdict on a person's own script that nothing has interrupted.

use super::verdict::{Evidence, describe_status};
use super::{Attempt, Ending, RunState, ScriptSeen, Verdict};

impl Evidence<'_> {
    fn seen(&self) -> Option<&ScriptSeen> {
        Some(&self.events.attempts.last()?.script.as_ref()?.seen)
    }

    /// Whether the messages of failed launches can only be about those that the script has dealt with.
    pub(super) fn is_excused(&self) -> bool {
        self.seen().is_some_and(|seen| seen.expects_failures && seen.failure.is_none())
    }

    /// Returns `None` when nothing tells how the script ended.
    pub(super) fn own_script_verdict(&self, attempt: &Attempt) -> Option<Verdict> {
        let (seen, is_excused) = (self.seen(), self.is_excused());
        let failed = |reason: &str| Some(Verdict::new(RunState::Failed, reason));
        let signs = &self.files.interruptions;
        let Some(status) = attempt.status else {
            return failed("its script was killed")
                .filter(|_| self.ending == Some(&Ending::Failed));
        };
        let failure = seen.and_then(|it| it.failure.as_deref());
        let is_cancelled = match failure {
            Some(_) => signs.step_was_cancelled(),
            None => signs.step_signalled && status == 0,
        };
        if !is_excused && let Some(verdict) = self.out_of_memory() {
            return Some(verdict);
        }
        let is_allowed = seen.is_some_and(|it| it.allows_failures);
        let abort = if is_excused { signs.silent_abort } else { signs.abort };
        match (failure, abort.filter(|_| !is_allowed)) {
            _ if is_cancelled && !seen?.expects_failures => Ending::Cancelled.as_interruption(None),
            (Some(failure), _) => failed(failure),
            (None, Some(abort)) => failed(&abort.to_string()),
            _ if status != 0 => {
                let cause = seen.and_then(|it| it.handled.last()).map(|it| format!(", after {it}"));
                let (status, cause) = (describe_status(status), cause.unwrap_or_default());
                failed(&format!("the script ended with {status}{cause}"))
            }
            _ if signs.launch_failed && !is_excused => failed("Slurm could not start its ranks"),
            _ if self.ending == Some(&Ending::Failed) => {
                failed("the scheduler counts it as failed")
            }
            _ if self.ending.is_none()
                && self.record.scheduler.is_batch()
                && attempt.slurm.is_none() =>
            {
                None
            }
            // The last report says whether the launches were watched, so without it nothing is proven.
            _ => attempt.script.as_ref()?.is_complete.then_some(Verdict::PASSED),
        }
    }
}
