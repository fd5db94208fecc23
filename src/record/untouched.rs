//! An answer that came with the inputs, such as the log of an earlier run by hand, is no evidence.
//!
//! Such a copy is given a time that no write can give it, so no two clocks need to agree.

use std::path::Path;
use std::time::{Duration, SystemTime};

use super::Record;
use crate::diagnostic::{Context, Result};
use crate::recipe::Metric;

fn mark() -> SystemTime {
    // Not the first seconds of 1970, which package managers give to their files.
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_000_000_007)
}

/// The file of a metric whose value is judged. Another may well be noted from an input.
fn file_with_answer(metric: &Metric) -> Option<&str> {
    metric.file.as_deref().filter(|_| metric.expect.is_some() || !metric.same_across.is_empty())
}

impl Record {
    /// Marks the files of answers that the new run's folder `dir` holds already.
    pub fn mark_old_answers(&mut self, dir: &Path) -> Result<()> {
        for file in self.expectations.values().filter_map(file_with_answer) {
            let Ok(path) = dir.join(file).canonicalize() else { continue };
            if path.starts_with(dir.canonicalize()?) {
                let marked = std::fs::File::open(&path).and_then(|file| file.set_modified(mark()));
                marked.context(|| format!("cannot set the time of {}", path.display()))?;
            } else if let Some(time) = modified(&path) {
                // What a link leads to outside the folder is not ours to change.
                self.linked_answers.insert(file.to_owned(), time);
            }
        }
        Ok(())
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
