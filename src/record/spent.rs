//! What a run has used up to this moment, also while it runs.

use jiff::Timestamp;

use super::outcome::spent;
use super::{Events, Run, RunState};
use crate::shape::Cost;

impl Run {
    /// The seconds of all its attempts until `now`, and what they cost where the billing is known.
    pub fn spent_so_far(&self, now: Timestamp) -> (Option<u64>, Option<Cost>) {
        let (outcome, request) = (&self.record.outcome, &self.record.request);
        if self.has_ended() && outcome.seconds.is_some() {
            return (outcome.seconds, outcome.cost.clone());
        }
        if outcome.host.is_none() && outcome.resumes == 0 {
            return (None, None);
        }
        let events = Events::read(&self.dir).of_job(outcome.scheduler_id.as_deref());
        let is_running = self.state() == RunState::Running && !self.has_ended();
        let current = events.attempts.last().filter(|last| is_running && last.status.is_none());
        let lasted = current.map(|last| {
            let since_start = now.as_second().unsigned_abs().saturating_sub(last.time.start);
            // A run still counts as running while its cluster does not answer.
            since_start.min(request.time.map_or(u64::MAX, |limit| limit.minutes() * 60))
        });
        spent(&self.record, lasted, &events)
    }
}
