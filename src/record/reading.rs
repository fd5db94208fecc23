//! The metrics of a run, read from what its last attempt wrote, and from nothing older unless it went on.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use indexmap::{IndexMap, IndexSet};

use super::earlier::lineage;
use super::metrics::MetricReader;
use super::output::{Interruptions, scan};
use super::{Attempt, Events, FilePart, Measured, Run, fingerprint};
use crate::diagnostic::{Error, OkOrLog};
use crate::host::files;
use crate::job::names;
use crate::recipe::{Metric, Scalar, Take};

const NOT_WRITTEN: &str = "this attempt did not write it";

/// All that was read from a run's output and from its metrics' files.
#[derive(Default)]
pub(super) struct FileEvidence {
    pub values: IndexMap<String, Scalar>,
    /// The reasons for which the metrics fail the run.
    pub failures: Vec<String>,
    /// Says which of the job's files this machine sees only in part, or not at all.
    pub missing: Option<String>,
    pub interruptions: Interruptions,
    pub has_matched: bool,
    /// How the metric of `until` falls short.
    pub shortfall: Option<String>,
    /// For a run with `until`, the first failure that no further attempt could mend.
    pub lasting: Option<String>,
}

/// The attempts whose output is read: the last, or also the one before it.
#[derive(Clone, Copy)]
struct AttemptRange<'a> {
    first: &'a Attempt,
    last: &'a Attempt,
    events: &'a Events,
}

/// The pattern of the files that `metric` reads, or `None` if it reads the job's output.
pub(super) fn file_of(metric: &Metric) -> Option<&str> {
    let is_output = |file: &str| file.trim_start_matches("./") == names::OUTPUT;
    metric.file.as_deref().filter(|file| metric.key.is_some() || !is_output(file))
}

impl Run {
    pub(super) fn read_metrics(&self, events: &Events) -> FileEvidence {
        let Some(last) = events.attempts.last() else { return FileEvidence::default() };
        if self.record.script.is_some() {
            return self.script_evidence(last);
        }
        let mut found = self.read_attempts(AttemptRange { first: last, last, events });
        // A program that finishes although it got the recipe's `signal` leaves the next attempt nothing
        // to do, so the attempt before is read too.
        let previous = events.all_attempts().rev().nth(1).filter(|it| it.succeeded_after_warning());
        // The same holds once the command has reached the goal of `until`, whatever came of `after`.
        let has_reached = |it: &&Attempt| {
            let is_met = it.stage == "after" || (it.finished && !it.is_short);
            is_met && it.reached.is_some() && last.went_on() && is_sound(it)
        };
        let previous =
            lineage(events).into_iter().rev().skip(1).take_while(has_reached).last().or(previous);
        let expects = self.record.expectations.values().any(Metric::has_expectation);
        if let Some(first) = previous.filter(|it| expects && !found.has_matched && is_sound(it)) {
            let both = self.read_attempts(AttemptRange { first, last, events });
            found.interruptions.abort = both.interruptions.abort;
            found = FileEvidence { interruptions: found.interruptions, ..both };
        }
        if let Some(why) = self.inherited_failure(events) {
            // Under `take = "all"`, the list of all the attempts has failed for the same value.
            found.failures.retain(|failure| *failure != why);
            let failure = format!("in an attempt that it went on from, {why}");
            found.lasting = Some(failure.clone());
            found.failures.push(failure);
        }
        found
    }

    /// The values in the whole lines that the running attempt has written so far.
    pub(super) fn metrics_so_far(&self, events: &Events) -> IndexMap<String, Scalar> {
        let Some(attempt) = events.attempts.last() else { return IndexMap::new() };
        let is_new = |file: &PathBuf| {
            file.metadata().is_ok_and(|it| it.mtime() as u64 >= attempt.time.start)
        };
        let value = |(name, metric, mut reader): (&String, &Metric, MetricReader)| {
            match file_of(metric) {
                Some(pattern) => {
                    let files =
                        self.files_named(pattern).into_iter().map(|it| self.work_folder().join(it));
                    files
                        .filter(is_new)
                        .for_each(|file| read_undisturbed(&file, 0..u64::MAX, &mut reader));
                }
                None => {
                    read_undisturbed(&self.output(), attempt.output.start..u64::MAX, &mut reader)
                }
            }
            Some((name.clone(), reader.finish("").0?))
        };
        self.readers(&mut Vec::new()).into_iter().filter_map(value).collect()
    }

    /// The evidence on a person's own script, whose job has read the metrics itself.
    fn script_evidence(&self, attempt: &Attempt) -> FileEvidence {
        let measured = attempt.script.as_ref().and_then(|report| report.measured.clone());
        let is_unread = measured.is_none() && !self.record.expectations.is_empty();
        let Measured { values, failures } = measured.unwrap_or_default();
        let missing = is_unread.then(|| "its job could not record its metrics".into());
        let mut found = FileEvidence { values, failures, missing, ..FileEvidence::default() };
        let read = scan(&self.output(), attempt.output.start..u64::MAX, |block, offset| {
            found.interruptions.read(block, offset, attempt);
        });
        found.failures.extend(read.err().map(|error| error.message().to_owned()));
        if self.output().metadata().map_or(0, |it| it.len()) < attempt.output.end {
            found.missing = Some("part of its output is missing".into());
        }
        found
    }

    /// Reads the metrics of a person's own script as it ends. `outputs` holds the files of its stdout and
    /// stderr, each with the offset at which this attempt began.
    pub fn measure(&self, outputs: &[(PathBuf, u64)], events: &Events) -> Measured {
        let mut found = Measured::default();
        let Some(last) = events.attempts.last() else { return found };
        for (name, metric, mut reader) in self.readers(&mut found.failures) {
            let (range, mut missing) = (AttemptRange { first: last, last, events }, None);
            let place = match &metric.file {
                Some(pattern) => {
                    self.read_files(pattern, range, &mut reader, &mut IndexSet::new(), &mut missing)
                }
                None => (outputs.iter())
                    .try_for_each(|(file, start)| {
                        scan(file, *start..u64::MAX, |it, _| reader.read(it))
                    })
                    .map(|()| "the output".into())
                    .map_err(|error| error.message().to_owned()),
            };
            let (value, failure) = finish(name, reader, place);
            found.values.extend(value.map(|value| (name.clone(), value)));
            found.failures.extend(failure);
        }
        found
    }

    pub(super) fn readers(
        &self,
        failures: &mut Vec<String>,
    ) -> Vec<(&String, &Metric, MetricReader<'_>)> {
        let mut readers = Vec::new();
        for (name, metric) in &self.record.expectations {
            match MetricReader::new(name, metric) {
                Ok(reader) => readers.push((name, metric, reader)),
                Err(error) => failures.push(format!("{name}: {}", error.message())),
            }
        }
        readers
    }

    fn read_attempts(&self, range: AttemptRange) -> FileEvidence {
        let mut found = FileEvidence::default();
        let mut readers = self.readers(&mut found.failures);
        let read = scan(&self.output(), range.first.output.start..u64::MAX, |block, offset| {
            found.interruptions.read(block, offset, range.last);
            let of_output = readers.iter_mut().filter(|(_, metric, _)| file_of(metric).is_none());
            of_output.for_each(|(.., reader)| reader.read(block));
        });
        found.failures.extend(read.err().map(|error| error.message().to_owned()));
        // A shared file system can show the end of a job before all of its output.
        let length =
            File::open(self.output()).and_then(|file| file.metadata()).map_or(0, |it| it.len());
        found.missing =
            (length < range.last.output.end).then(|| "part of its output is missing".into());
        let mut seen = IndexSet::new();
        for (name, metric, mut reader) in readers {
            let mut place = match file_of(metric) {
                Some(pattern) => {
                    self.read_files(pattern, range, &mut reader, &mut seen, &mut found.missing)
                }
                None => Ok("the output".into()),
            };
            found.has_matched |= reader.has_matched();
            // The best epoch of a training may lie before its preemption.
            let is_extreme = matches!(metric.take, Take::Min | Take::Max) && metric.count.is_none();
            if is_extreme && reader.has_matched() {
                self.read_earlier(range.events, metric, &mut reader);
            }
            if metric.take == Take::All {
                let had_none = !reader.has_matched();
                self.put_earlier_values((range.events, range.first), (name, metric), &mut reader);
                // The last attempt may have had nothing to add to the file.
                let is_unwritten = |why: &String| why.ends_with(NOT_WRITTEN);
                if had_none && reader.has_matched() && place.as_ref().is_err_and(is_unwritten) {
                    place = Ok("its attempts".into());
                }
            }
            let goal = self.record.goal();
            found.lasting = found.lasting.or_else(|| goal.and_then(|_| reader.lasting_failure()));
            let (value, failure) = finish(name, reader, place);
            if let Some(goal) = goal.filter(|goal| goal.name == name) {
                found.shortfall.clone_from(&failure);
                let is_number = |it: &Scalar| it.as_f64().is_some() || goal.targets() == [None; 3];
                if !value.iter().all(is_number) {
                    found.lasting = found.lasting.or(failure.clone());
                }
            }
            found.values.extend(value.map(|value| (name.clone(), value)));
            found.failures.extend(failure);
        }
        if range.last.files.as_ref().is_some_and(|parts| seen.len() < parts.len()) {
            found.missing.get_or_insert("a file that it wrote is missing".into());
        }
        found
    }

    /// Gives `reader` the files of `pattern`, and returns how a message names that text. `seen` gains
    /// those of the files that the attempt's events list.
    fn read_files(
        &self,
        pattern: &str,
        range: AttemptRange,
        reader: &mut MetricReader,
        seen: &mut IndexSet<PathBuf>,
        missing: &mut Option<String>,
    ) -> Result<String, String> {
        let (mut has_old_text, mut has_new_file) = (false, false);
        let names = self.files_named(pattern);
        for name in &names {
            let path = self.work_folder().join(name);
            let noted = range.last.files.as_ref().and_then(|parts| parts.get(name));
            seen.extend(noted.map(|_| name.clone()));
            let bytes = self.own_bytes(name, range);
            if let Some(FilePart { end: Some((length, then)), .. }) = noted
                && files::open(&path)
                    .ok()
                    .and_then(|it| fingerprint(it.file(), *length).ok())
                    .as_ref()
                    != Some(then)
            {
                *missing = Some(format!("`{}` is not as the job left it", name.display()));
            }
            has_old_text |= bytes.start > 0;
            has_new_file |= bytes.start == 0 || !bytes.is_empty();
            if bytes.start < u64::MAX {
                let in_file = |it: Error| error!("`{}`: {}", name.display(), it.message());
                (reader.read_key(&path, bytes.clone(), false).map(|read| read.map_err(in_file)))
                    .unwrap_or_else(|| scan(&path, bytes, |block, _| reader.read(block)))
                    .map_err(|it| it.message().to_owned())?;
            }
        }
        match (names.is_empty(), has_new_file, has_old_text) {
            (true, ..) => Err(format!("no file matches `{pattern}`")),
            (_, false, _) if self.record.script.is_some() => {
                Err(format!("`{pattern}` was there before, and the job did not write it"))
            }
            (_, false, _) if range.events.started() > 1 => Err(format!(
                "`{pattern}` is from an earlier attempt or an input, and {NOT_WRITTEN}"
            )),
            (_, false, _) => Err(format!("`{pattern}` is an input that the job did not write")),
            (.., true) => Ok(format!("what this attempt added to `{pattern}`")),
            (.., false) => Ok(format!("`{pattern}`")),
        }
    }

    /// The bytes of the file `name` that the attempts of `range` wrote.
    fn own_bytes(
        &self,
        name: &Path,
        AttemptRange { first, last, events }: AttemptRange,
    ) -> Range<u64> {
        let part = |attempt: &Attempt| attempt.files.as_ref()?.get(name).cloned();
        let FilePart { start, end } = part(last).unwrap_or_default();
        let start = match &last.files {
            Some(_) => start.min(part(first).map_or(start, |part| part.start)),
            None if last.command_time.start == 0 || self.is_untouched(name, last, events) => {
                u64::MAX
            }
            None => 0,
        };
        start..end.map_or(u64::MAX, |(length, _)| length)
    }
}

/// The value of the metric `name`, and the reason to fail the run. `place` names the text that was read.
fn finish(
    name: &str,
    reader: MetricReader,
    place: Result<String, String>,
) -> (Option<Scalar>, Option<String>) {
    match place {
        Ok(place) => reader.finish(&place),
        Err(why) => (None, Some(format!("{name} cannot be read: {why}"))),
    }
}

/// Gives `reader` the whole lines among `bytes` of a file, up to Slurm's message that it stops the job.
pub(super) fn read_undisturbed(file: &Path, bytes: Range<u64>, reader: &mut MetricReader) {
    if let Some(read) = reader.read_key(file, bytes.clone(), true) {
        read.ok_or_log();
        return;
    }
    let mut is_stopped = false;
    let scanned = scan(file, bytes, |block, _| {
        let stop = memchr::memmem::find(block, b" CANCELLED AT ");
        let end = memchr::memrchr(b'\n', &block[..stop.unwrap_or(block.len())]);
        end.filter(|_| !is_stopped).into_iter().for_each(|end| reader.read(&block[..=end]));
        is_stopped |= stop.is_some();
    });
    // A file that cannot be read has failed the last attempt already.
    scanned.ok_or_log();
}

/// Gives `reader` the whole lines among `bytes` of the job's output.
pub(super) fn read_whole_lines(output: &Path, bytes: Range<u64>, reader: &mut MetricReader) {
    let read = |block: &[u8], _| {
        memchr::memrchr(b'\n', block).into_iter().for_each(|end| reader.read(&block[..=end]))
    };
    scan(output, bytes, read).ok_or_log();
}

fn is_sound(attempt: &Attempt) -> bool {
    attempt.output_problem.is_none()
        && attempt.changed.is_none()
        && attempt.abort.is_none()
        && !attempt.overlapped
}
