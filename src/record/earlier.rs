//! What the attempts wrote that a run's last attempt went on from.

use serde::{Deserialize, Serialize};

use super::metrics::MetricReader;
use super::reading::{file_of, read_undisturbed, read_whole_lines};
use super::{Attempt, Events, Run};
use crate::diagnostic::{OkOrLog, Result};
use crate::host::files;
use crate::job::names;
use crate::recipe::{Metric, Scalar, Take};

const LARGEST_SAVED: u64 = 256 << 20;

/// One line of `job.values`: what one attempt had written in the files of one metric.
#[derive(Serialize, Deserialize)]
struct SavedValues {
    attempt: String,
    metric: String,
    values: Vec<String>,
}

/// The attempts that ran the command, from the last one that found no checkpoint.
pub(super) fn lineage(events: &Events) -> Vec<&Attempt> {
    let mut all = Vec::from_iter(events.all_attempts().filter(|it| it.command_time.start > 0));
    all.split_off(all.iter().rposition(|it| !it.went_on()).unwrap_or(0))
}

fn name_of(attempt: &Attempt) -> String {
    let checkpoint = attempt.checkpoint.as_deref().unwrap_or_default();
    format!("{} {} {} {checkpoint}", attempt.time.start, attempt.job, attempt.output.start)
}

/// What decides the values that `metric` keeps.
fn source_of(Metric { file, pattern, key, take, .. }: &Metric) -> String {
    let parts = [file, pattern, key].map(|it| it.as_deref().unwrap_or_default());
    format!("{take} {}", parts.join(" "))
}

/// Slurm's signal may reach the ranks and the script's question, and miss the script itself.
fn was_stopped(attempt: &Attempt) -> bool {
    !attempt.ended_by_itself()
        || (attempt.slurm.is_none() && attempt.status == Some(128 + libc::SIGTERM))
}

/// Whether its checkpoint holds all that it has printed.
fn has_saved_all(attempt: &Attempt) -> bool {
    (attempt.finished && attempt.ended_by_itself()) || attempt.succeeded_after_warning()
}

impl Run {
    /// Keeps the values that the attempt before has written in files, which the next may overwrite.
    pub fn save_values(&self, events: &Events) -> Result<()> {
        let Some(attempt) = lineage(events).pop() else { return Ok(()) };
        let spans = |it: &Metric| matches!(it.take, Take::All | Take::Min | Take::Max);
        for (_, metric, mut reader) in self.readers(&mut Vec::new()) {
            if !spans(metric) || file_of(metric).is_none() || self.saved(attempt, metric).is_some()
            {
                continue;
            }
            self.read_attempt(attempt, None, metric, &mut reader);
            let (attempt, metric) = (name_of(attempt), source_of(metric));
            let saved = SavedValues { attempt, metric, values: reader.take_values() };
            let line = serde_json::to_string(&saved).map_err(std::io::Error::other)?;
            files::append_line(&self.dir.join(names::VALUES), &line)?;
        }
        Ok(())
    }

    fn saved(&self, attempt: &Attempt, metric: &Metric) -> Option<Vec<String>> {
        let file =
            file_of(metric).map(|_| self.dir.join(names::VALUES)).filter(|it| it.exists())?;
        let (text, wanted) =
            (files::read_text(&file, LARGEST_SAVED).ok_or_log()?, name_of(attempt));
        let lines = text.lines().filter(|line| line.contains(&wanted));
        let mut all = lines.filter_map(|line| serde_json::from_str::<SavedValues>(line).ok());
        all.find(|it| it.attempt == wanted && it.metric == source_of(metric)).map(|it| it.values)
    }

    /// Gives `reader` what `attempt` wrote before any signal, as far as the attempt `last` has left it.
    fn read_attempt(
        &self,
        attempt: &Attempt,
        last: Option<&Attempt>,
        metric: &Metric,
        reader: &mut MetricReader,
    ) {
        let Some(pattern) = file_of(metric) else {
            let end = attempt.output_at_signal.unwrap_or(attempt.output.end);
            return read_undisturbed(&self.output(), attempt.output.start..end, reader);
        };
        for name in self.files_named(pattern) {
            let part = |it: &Attempt| it.files.as_ref()?.get(&name).cloned();
            let own = part(attempt).unwrap_or_default();
            let kept = last.map_or(u64::MAX, |last| part(last).unwrap_or_default().start);
            let end = own.end.map_or(kept, |(length, _)| length.min(kept));
            read_undisturbed(&self.dir.join(&name), own.start..end, reader);
        }
    }

    /// Gives `reader` what the attempts wrote that the last one went on from. What one printed as it
    /// crashed or was stopped does not count.
    pub(super) fn read_earlier(&self, events: &Events, metric: &Metric, reader: &mut MetricReader) {
        let all = lineage(events);
        let Some((last, earlier)) = all.split_last() else { return };
        for attempt in earlier.iter().filter(|it| it.finished || was_stopped(it)) {
            self.read_attempt(attempt, Some(last), metric, reader);
            if has_saved_all(attempt) || metric.take != Take::All {
                reader.add_values(self.saved(attempt, metric).unwrap_or_default());
            }
        }
    }

    /// An attempt that continues from a checkpoint inherits the state of those before it, so it fails if
    /// one of them broke a rule that holds for every match.
    pub(super) fn inherited_failure(&self, events: &Events) -> Option<String> {
        self.readers(&mut Vec::new()).into_iter().find_map(|(_, metric, mut reader)| {
            self.read_earlier(events, metric, &mut reader);
            reader.lasting_failure()
        })
    }

    /// The value of the metric `name` that `attempt` had reached when it was stopped, and its first
    /// breach of a rule for every match.
    pub(super) fn read_stopped(
        &self,
        attempt: &Attempt,
        name: &str,
    ) -> (Option<Scalar>, Option<String>) {
        let (mut value, mut failure) = (None, None);
        for (own, metric, mut reader) in self.readers(&mut Vec::new()) {
            if attempt.command_time.start > 0 {
                self.read_attempt(attempt, None, metric, &mut reader);
            }
            failure = failure.or(reader.lasting_failure());
            if own == name && reader.has_matched() {
                value = reader.finish("").0;
            }
        }
        (value, failure)
    }

    /// For `take = "all"`: puts the values of the attempts before `first` in front of those of `reader`.
    pub(super) fn put_earlier_values(
        &self,
        (events, first): (&Events, &Attempt),
        (name, metric): (&str, &Metric),
        reader: &mut MetricReader,
    ) {
        let all = lineage(events);
        let Some(end) = all.iter().position(|it| std::ptr::eq(*it, first)).filter(|at| *at > 0)
        else {
            return;
        };
        let has_rewritten = |attempt: &Attempt| {
            let names = file_of(metric).map(|it| self.files_named(it)).unwrap_or_default();
            let start = |name| Some(attempt.files.as_ref()?.get(name)?.start);
            !names.is_empty() && names.iter().all(|name| start(name).unwrap_or(0) == 0)
        };
        let mut series = Series::default();
        for (attempt, next) in all[..end].iter().zip(&all[1..]) {
            let Ok(mut own) = MetricReader::new(name, metric) else { return };
            match (self.saved(attempt, metric), file_of(metric)) {
                (Some(values), _) => own.add_values(values),
                (None, Some(_)) => {
                    self.read_attempt(attempt, all.last().copied(), metric, &mut own)
                }
                // A program that saves on a signal goes on printing until it has done so.
                (None, None) => read_whole_lines(
                    &self.output(),
                    attempt.output.start..next.output.start,
                    &mut own,
                ),
            }
            let mut values = own.take_values();
            if !attempt.finished || !attempt.ended_by_itself() {
                values.truncate(values.iter().take_while(|it| own.allows(it)).count());
            }
            series.add(values, has_rewritten(attempt), has_saved_all(attempt));
        }
        series.add(reader.take_values(), has_rewritten(first), true);
        reader.add_values(series.values);
    }
}

/// The values of several attempts, with those that were computed twice once.
#[derive(Default)]
struct Series {
    values: Vec<String>,
    /// So many of them are certainly covered by a checkpoint.
    saved: usize,
}

impl Series {
    /// A value goes only if `new` has it again, at a place that leaves no doubt. `is_rewritten` says that
    /// `new` is all that its file holds, and `is_saved` that no attempt will compute it again.
    fn add(&mut self, new: Vec<String>, is_rewritten: bool, is_saved: bool) {
        let agree =
            |old: &[String], most: usize| old.iter().zip(&new).take(most).all(|(a, b)| a == b);
        let mut places =
            (self.saved..self.values.len()).filter(|at| new.first() == Some(&self.values[*at]));
        let start = match (places.next(), places.next()) {
            _ if is_rewritten && !new.is_empty() && agree(&self.values, 2) => 0,
            (Some(at), None) if agree(&self.values[at..], usize::MAX) => at,
            _ => self.values.len(),
        };
        self.values.truncate(start);
        self.values.extend(new);
        self.saved = if is_saved { self.values.len() } else { self.saved.min(start) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Joins attempts such as `1 2 3!`, where `!` marks one that was stopped and `>` a rewritten file.
    fn joined(attempts: &[&str]) -> String {
        let mut series = Series::default();
        for attempt in attempts {
            let values = attempt.trim_matches(['!', '>']).split_whitespace().map(String::from);
            series.add(values.collect(), attempt.starts_with('>'), !attempt.ends_with('!'));
        }
        series.values.join(" ")
    }

    #[test]
    fn only_what_a_stopped_attempt_had_not_saved_is_dropped() {
        assert_eq!(joined(&["1 2 3 4!", "3 4 5"]), "1 2 3 4 5");
        assert_eq!(joined(&["1 2 3 4!", "3!", "!", "3 4 5"]), "1 2 3 4 5");
        assert_eq!(joined(&["1 2", "2 3"]), "1 2 2 3");
        assert_eq!(joined(&["7 7!", "7 7"]), "7 7 7 7");
        assert_eq!(joined(&["5 7 9!", "7 4"]), "5 7 9 7 4");
        assert_eq!(joined(&[">1 2", ">3 4"]), "1 2 3 4");
        assert_eq!(joined(&[">1 2 3!", ">1 2 4 5"]), "1 2 4 5");
    }
}
