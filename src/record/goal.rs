//! `until`: how far a run is from its goal, and whether another attempt could bring it nearer.

use std::cmp::Ordering;

use super::earlier::lineage;
use super::number::read_value;
use super::{Attempt, Events, Note, Record, Run};
use crate::diagnostic::Result;
use crate::recipe::{Count, Metric, Scalar};

/// The metric that a run goes on for.
#[derive(Clone, Copy, PartialEq)]
pub struct Goal<'a> {
    pub name: &'a str,
    pub metric: &'a Metric,
}

impl Record {
    pub fn goal(&self) -> Option<Goal<'_>> {
        let (name, metric) =
            self.expectations.get_key_value(self.continuation.as_ref()?.until.as_ref()?)?;
        Some(Goal { name, metric })
    }

    /// The pattern of its checkpoint's files.
    pub fn checkpoint(&self) -> Option<&str> {
        self.continuation.as_ref()?.checkpoint.as_deref()
    }
}

impl Goal<'_> {
    /// The numbers that the value is measured against.
    pub fn targets(self) -> [Option<f64>; 3] {
        let Metric { expect, min, max, .. } = self.metric;
        [expect, min, max].map(|it| it.as_ref()?.as_f64())
    }

    pub fn asks_the_same_as(self, other: Self) -> bool {
        let text = |it: Self| it.metric.expect.clone().filter(|it| it.as_f64().is_none());
        self.targets() == other.targets()
            && text(self) == text(other)
            && self.metric.count == other.metric.count
    }

    /// Whether `value` lies below the goal, above it or within it. `None` if either is no number.
    pub fn side_of(self, value: &Scalar) -> Option<Ordering> {
        let (number, [expected, least, most]) = (value.as_f64()?, self.targets());
        let is_expected = self.metric.expect.iter().all(|it| self.metric.accepts(value, it));
        match () {
            () if least.is_some_and(|least| number < least) => Some(Ordering::Less),
            () if most.is_some_and(|most| number > most) => Some(Ordering::Greater),
            () if !is_expected => number.partial_cmp(&expected?),
            () => expected.or(least).or(most).map(|_| Ordering::Equal),
        }
    }

    /// Whether `value` counts up to the goal, as a step does. A 0 that is to become 1 is a flag.
    pub(super) fn is_counter_below(self, value: &Scalar) -> bool {
        matches!(value, Scalar::Integer(_))
            && self.side_of(value) == Some(Ordering::Less)
            && !self.is_flag()
    }

    fn is_flag(self) -> bool {
        let [expected, least, _] = self.targets();
        expected.or(least) == Some(1.0)
    }

    /// Whether `value` has left the goal behind. `before` is the value of an earlier attempt.
    pub fn is_overshot(self, before: Option<&Scalar>, value: &Scalar) -> bool {
        let (side, [expected, least, _]) = (self.side_of(value), self.targets());
        match before.and_then(|it| self.side_of(it)).filter(|it| it.is_ne()) {
            Some(earlier) => side == Some(earlier.reverse()),
            // A whole number that is to become 0 or 1 may be counting down.
            None => {
                matches!(value, Scalar::Integer(_))
                    && side == Some(Ordering::Greater)
                    && expected.or(least).is_some_and(|target| target > 1.0)
            }
        }
    }

    /// Text, such as a state, stays the same until the end, and a loss may rise for a while.
    fn stands_still(self, before: &Scalar, value: &Scalar, must_rise: bool) -> bool {
        let is_flag = self.is_flag() && matches!(value, Scalar::Integer(_));
        let has_fallen = must_rise
            && self.is_counter_below(value)
            && self.is_counter_below(before)
            && value.as_f64() < before.as_f64();
        self.side_of(value).is_some_and(Ordering::is_ne)
            && !is_flag
            && (value == before || has_fallen)
    }
}

impl std::fmt::Display for Goal<'_> {
    /// Such as "step at least 2000".
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Metric { expect, min, max, count, .. } = self.metric;
        let values = [("=", expect), ("at least", min), ("at most", max)].into_iter();
        // A bound from a placeholder is stored with a fraction.
        let shown = |value: &Scalar| value.brief().trim_end_matches(".0").to_owned();
        let values = values.filter_map(|(how, it)| Some(format!("{how} {}", shown(it.as_ref()?))));
        let times = match count {
            Some(Count::Exactly(times)) => {
                Some(format!("appears {}", crate::diagnostic::text::count(*times, "time")))
            }
            _ => None,
        };
        write!(f, "{} {}", self.name, Vec::from_iter(values.chain(times)).join(" and "))
    }
}

impl Run {
    /// Notes how far the command of the running attempt has come. Returns whether it is short of a goal.
    pub fn note_goal(&self) -> Result<bool> {
        let Some(goal) = self.record.goal() else { return Ok(false) };
        let found = self.read_metrics(&Events::read(&self.dir));
        if let Some(value) = found.values.get(goal.name) {
            Note::Reached(&value.brief()).append(&self.dir)?;
        }
        let is_short = found.shortfall.is_some() || found.lasting.is_some();
        if is_short { Note::Short.append(&self.dir).map(|()| true) } else { Ok(false) }
    }

    /// As `note_goal`, for an attempt that was stopped. Returns a failure that no attempt could mend.
    pub fn note_goal_when_stopped(&self, events: &Events) -> Result<Option<String>> {
        let (Some(goal), Some(last)) = (self.record.goal(), events.attempts.last()) else {
            return Ok(None);
        };
        let (value, failure) = self.read_stopped(last, goal.name);
        if let Some(value) = value.filter(|_| last.reached.is_none()) {
            Note::Reached(&value.brief()).append(&self.dir)?;
        }
        Ok(failure)
    }

    /// Why the values that the attempts have reached promise nothing of another.
    pub fn why_goal_is_out_of_reach(&self, events: &Events) -> Option<String> {
        let (goal, all) = (self.record.goal()?, lineage(events));
        let (last, earlier) = all.split_last()?;
        let value_of = |attempt: &&Attempt| attempt.reached.as_deref().map(read_value);
        let (value, has_stopped_itself) = (value_of(last)?, last.is_short);
        // An attempt that was stopped may have printed more than its checkpoint holds.
        let comparable = earlier.iter().rev().filter(|it| {
            !has_stopped_itself || it.ended_by_itself() || it.succeeded_after_warning()
        });
        let before = comparable.filter_map(value_of).next();
        if goal.is_overshot(before.as_ref(), &value) {
            return Some(
                "it has gone past that; with `min` or `max` in place of `expect`, a value beyond the goal counts"
                    .into(),
            );
        }
        let before = before.filter(|it| goal.stands_still(it, &value, has_stopped_itself))?;
        Some(format!(
            "it made no progress, since the attempt before had reached {before}; {MEND_RESTART}"
        ))
    }
}

/// What to do about an attempt that made no progress.
pub const MEND_RESTART: &str = "see that `restart` goes on from the checkpoint and as far as the goal, and then run `sortie resume --rebuild`";

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the value has overshot, and whether it stands still.
    fn judge(keys: &str, before: Option<&str>, value: &str) -> (bool, bool) {
        let metric: Metric = toml::from_str(&format!("pattern = 'x'\n{keys}")).unwrap();
        let goal = Goal { name: "x", metric: &metric };
        let (before, value) = (before.map(read_value), read_value(value));
        let is_still = before.as_ref().is_some_and(|it| goal.stands_still(it, &value, true));
        (goal.is_overshot(before.as_ref(), &value), is_still)
    }

    #[test]
    fn steps_losses_and_flags_each_show_progress_in_their_own_way() {
        for (keys, before, value, expected) in [
            ("expect = 100", Some("60"), "90", (false, false)),
            ("expect = 100", Some("90"), "120", (true, false)),
            ("expect = 100", None, "120", (true, false)),
            ("expect = 0", None, "120", (false, false)),
            ("expect = 10.0\natol = 0.1", Some("9.5"), "10.5", (true, false)),
            ("min = 100", Some("60"), "60", (false, true)),
            ("min = 100", Some("60"), "59", (false, true)),
            ("max = 1e-3", Some("0.1"), "0.2", (false, false)),
            ("max = 1e-3", Some("0.1"), "0.1", (false, true)),
            ("max = 5", None, "9", (false, false)),
            ("expect = 1", Some("0"), "0", (false, false)),
            ("expect = 'done'", Some("busy"), "busy", (false, false)),
        ] {
            assert_eq!(judge(keys, before, value), expected, "{keys}: {before:?} to {value}");
        }
    }
}
