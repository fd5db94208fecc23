//! Tells stale metric files in a run that 0.1.0 made. Such a run has no monitor, so only file times tell.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use super::{Attempt, Events, Run};

/// The job script of 0.1.0 gives this modification time to an input that a metric reads.
const TIME_OF_OLD_ANSWER: Duration = Duration::from_secs(1_000_000_007);

impl Run {
    /// Whether the file `name` is as it came with the inputs, or as an attempt before `attempt` left it.
    pub(super) fn is_untouched(&self, name: &Path, attempt: &Attempt, events: &Events) -> bool {
        let Ok(file) = self.dir.join(name).metadata() else { return false };
        let mut linked = self.record.linked_answers.iter();
        let linked = linked.find(|(own, _)| self.dir.join(own) == self.dir.join(name));
        let as_input =
            linked.map_or(SystemTime::UNIX_EPOCH + TIME_OF_OLD_ANSWER, |(_, time)| *time);
        let earlier =
            events.all_attempts().next().unwrap_or(attempt).time.start..attempt.time.start;
        file.modified().ok() == Some(as_input)
            || (attempt.checkpoint.is_none() && earlier.contains(&(file.ctime() as u64)))
    }
}
