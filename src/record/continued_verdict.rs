//! The reasons of a run with a checkpoint: how far it has come, why it stops, and how it can go on.

use super::verdict::Evidence;
use super::{Ending, Goal, RunState, Verdict};
use crate::recipe::Metric;

impl Evidence<'_> {
    /// The verdict on an attempt that nothing disturbed, and that ended short of its goal.
    pub(super) fn short_of_goal(&self) -> Verdict {
        let why_last = self.events.attempts.last().and_then(|it| it.last_because.as_ref());
        let failed = |reason: String| Verdict::new(RunState::Failed, reason);
        match (&self.files.lasting, &self.files.shortfall, why_last) {
            (Some(failure), ..) => failed(failure.clone()),
            (None, Some(shortfall), Some(why)) => failed(format!("{shortfall}, and {why}")),
            _ if self.events.cancel_requested => {
                Verdict::new(RunState::Cancelled, "it was cancelled")
            }
            (None, None, _) => failed(
                "its goal was met only after its command had ended; `until` needs a value that the command gives"
                    .into(),
            ),
            _ if self.ending.is_none() => Verdict::new(RunState::Lost, self.reason_if_lost),
            (None, Some(shortfall), None) => {
                failed(format!("{shortfall}, and no attempt followed; `sortie resume` continues it"))
            }
        }
    }

    /// Rewords the failure of a run that could have had another attempt, to say why it gets none.
    pub(super) fn with_way_on(&self, verdict: Verdict) -> Verdict {
        let last = self.events.attempts.last();
        let (Some(last), Some(reason)) = (last, &verdict.reason) else { return verdict };
        let is_like = |ending: Ending| ending.as_interruption(None).is_some_and(|it| it == verdict);
        // The last thing that Slurm said may be that it has requeued the job for its next attempt.
        if last.expects_another() && self.ending.is_none() && is_like(Ending::requeued()) {
            return self.short_of_goal();
        }
        if verdict.state != RunState::Failed || self.record.continuation.is_none() {
            return verdict;
        }
        let is_preempted =
            is_like(Ending::Preempted) || last.slurm.as_ref().is_some_and(|it| it.was_preempted);
        let reason = match &last.last_because {
            Some(why) if last.stage.is_empty() => why.clone(),
            Some(why) if is_preempted => format!("{reason}, and {why}"),
            Some(_) if last.is_short && last.ended_by_itself() => return self.short_of_goal(),
            Some(why) => format!("it reached its time limit, and {why}"),
            None if self.record.checkpoint().is_none() => return verdict,
            None if is_preempted => format!("{reason}; `sortie resume` continues it"),
            None if last.changed.is_some() || ["build", "image"].contains(&&*last.stage) => {
                format!("{reason}; `sortie resume --rebuild` goes on with what is there now")
            }
            None => {
                let Some((cause, flag)) = reason.split_once("; raise --") else { return verdict };
                format!("{cause}; `sortie resume --{flag}` goes on with more")
            }
        };
        let standing = self.record.goal().map(|goal| {
            let noted = self.events.all_attempts().rev().find_map(|it| it.reached.clone());
            let read = self.files.values.get(goal.name).map(|value| value.brief());
            let value = read.or(noted).unwrap_or("no value".into());
            format!("its goal is {goal}, and it has reached {value}; ")
        });
        Verdict::new(RunState::Failed, standing.unwrap_or_default() + &reason)
    }

    /// Words for a run whose only fault is that it stopped at too early a step.
    pub(super) fn hint_of_until(&self) -> String {
        let may_go_on = self.record.checkpoint().is_some() && self.record.goal().is_none();
        let is_short = |(name, metric): &(&String, &Metric)| {
            let value = self.files.values.get(*name);
            value.is_some_and(|value| Goal { name, metric }.is_counter_below(value))
        };
        match self.record.expectations.iter().find(is_short) {
            Some((name, _)) if may_go_on && self.files.failures.len() == 1 => format!(
                "; if the program stops itself early, `until = \"{name}\"` goes on from its checkpoint"
            ),
            _ => String::new(),
        }
    }
}
