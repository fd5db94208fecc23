//! An answer that came with the inputs, such as the log of an earlier run by hand, is no evidence.
//!
//! The job gives such a copy a time that no write can give it.

use std::path::Path;
use std::time::{Duration, SystemTime};

use super::Record;
use crate::job::TIME_OF_OLD_ANSWER;
use crate::recipe::Metric;

fn mark() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(TIME_OF_OLD_ANSWER)
}

/// The file of a metric whose value is judged. Another may well be noted from an input.
fn file_with_answer(metric: &Metric) -> Option<&str> {
    metric.file.as_deref().filter(|_| metric.expect.is_some() || !metric.same_across.is_empty())
}

impl Record {
    pub fn files_with_answers(&self) -> impl Iterator<Item = &str> {
        self.expectations.values().filter_map(file_with_answer)
    }

    /// Notes the times of the files of answers that lie outside the new run's folder `dir`.
    pub fn note_linked_answers(&mut self, dir: &Path) {
        let times = self
            .files_with_answers()
            .filter_map(|file| Some((file.to_owned(), modified(&dir.join(file))?)));
        self.linked_answers = times.collect();
    }

    /// Whether `metric` would read its answer from a file in `dir` that is as it came.
    pub(super) fn has_old_answer(&self, metric: &Metric, dir: &Path) -> bool {
        file_with_answer(metric).is_some_and(|file| {
            let old = self.linked_answers.get(file).copied().unwrap_or_else(mark);
            modified(&dir.join(file)) == Some(old)
        })
    }
}

fn modified(file: &Path) -> Option<SystemTime> {
    file.metadata().ok()?.modified().ok().filter(|time| *time >= SystemTime::UNIX_EPOCH)
}
