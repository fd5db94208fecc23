//! Notices a disk or quota that is full while the job writes files, which are then cut short.

use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use super::folder::FileList;

const USUAL_PAUSE: Duration = Duration::from_millis(50);
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
/// A rate in bytes a second. A nearly full disk is checked again before a writer this fast can fill it.
const FASTEST_WRITER: f64 = 20e9;
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// A user's quota does not show in the free space, so a trial file is written at pauses between these.
const SHORTEST_TRIAL_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_TRIAL_PAUSE: Duration = Duration::from_secs(60);
const TRIAL_BYTES: usize = 64 << 10;
/// With less free space than this, each check writes a trial file.
const LITTLE_SPACE: u64 = 1 << 20;

/// Checks from time to time whether the file system of a run's folder is full.
pub struct DiskWatcher {
    dir: PathBuf,
    began: Instant,
    checked: Instant,
    tried: Instant,
    /// The time from the last trial file to the next.
    trial_pause: Duration,
    /// The time from the last check to the next.
    pause: Duration,
    /// While the disk is full, the time of the last check that found space.
    full_since: Option<Instant>,
    written_while_full: Option<PathBuf>,
}

pub fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

/// Writes a file beside the run's folder `dir`, where it cannot disturb the job. Returns the file
/// system's own time, which need not be this node's.
fn write_trial_file(dir: &Path) -> io::Result<SystemTime> {
    let mut file = tempfile::tempfile_in(dir.parent().unwrap_or(dir))?;
    file.write_all(&[1; TRIAL_BYTES])?;
    file.sync_data()?;
    file.metadata()?.modified()
}

impl DiskWatcher {
    pub fn new(dir: &Path) -> Self {
        let now = Instant::now();
        Self {
            dir: dir.into(),
            began: now,
            checked: now,
            tried: now,
            trial_pause: SHORTEST_TRIAL_PAUSE,
            pause: Duration::ZERO,
            full_since: None,
            written_while_full: None,
        }
    }

    /// The time until the next check.
    pub fn pause(&self) -> Duration {
        self.pause.saturating_sub(self.checked.elapsed())
    }

    pub fn check_if_due(&mut self) {
        if !self.pause().is_zero() {
            return;
        }
        let start = Instant::now();
        let disk = rustix::fs::statvfs(&self.dir).ok().filter(|disk| disk.f_blocks > 0);
        let cost = start.elapsed();
        let free = disk.map_or(u64::MAX, |disk| match disk.f_files > 0 && disk.f_favail == 0 {
            true => 0,
            false => disk.f_bavail.saturating_mul(disk.f_frsize),
        });
        if free < LITTLE_SPACE
            || self.full_since.is_some()
            || self.tried.elapsed() > self.trial_pause
        {
            self.try_writing();
        }
        // The pause grows with the age of the job and the cost of a check, to spare a shared file system.
        let usual = (self.began.elapsed() / 100).clamp(USUAL_PAUSE, LONGEST_PAUSE);
        let until_full = Duration::from_secs_f64(free as f64 / FASTEST_WRITER);
        let urgent = until_full.max(cost * 200).max(start.elapsed() * 20).max(SHORTEST_PAUSE);
        self.pause = if self.full_since.is_some() { usual } else { usual.min(urgent) };
        self.checked = Instant::now();
    }

    fn try_writing(&mut self) {
        let tried_before = std::mem::replace(&mut self.tried, Instant::now());
        let written = write_trial_file(&self.dir);
        self.trial_pause = (self.began.elapsed() / 10)
            .max(self.tried.elapsed() * 20)
            .clamp(SHORTEST_TRIAL_PAUSE, LONGEST_TRIAL_PAUSE);
        match written {
            // The checks since the trial before could not see a quota.
            Err(error) if error.kind() == ErrorKind::QuotaExceeded => {
                self.full_since.get_or_insert(tried_before);
            }
            Err(error) if is_full(&error) => _ = self.full_since.get_or_insert(self.checked),
            Err(error) => log::debug!("cannot write a trial file: {error}"),
            Ok(now) => {
                // A write that fails still sets the file's time.
                let since = self.full_since.take().and_then(|it| now.checked_sub(it.elapsed()));
                let written = since.and_then(|since| FileList::of(&self.dir).written_since(since));
                self.written_while_full = self.written_while_full.take().or(written);
            }
        }
    }

    /// Returns why the job's files may be cut short, or `None` if the disk always had space.
    pub fn problem(&mut self) -> Option<String> {
        self.try_writing();
        if self.full_since.is_some() {
            return Some(crate::record::FULL_AT_END.into());
        }
        let name = self.written_while_full.as_ref()?.display();
        Some(format!("the disk or quota was full while it wrote `{name}`, which may be cut short"))
    }
}
