//! Notices a disk or quota that is full while the job writes files, which are then cut short.

use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use super::folder::Listing;

const USUAL_PAUSE: Duration = Duration::from_millis(50);
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
/// In bytes a second. A nearly full disk is looked at again before a writer this fast can fill it.
const FASTEST_WRITER: f64 = 20e9;
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// A user's quota does not show in the free space, so a trial file is written this often.
const TRIAL_PAUSE: Duration = Duration::from_secs(60);
const TRIAL_BYTES: usize = 64 << 10;
/// With less free space than this, each look writes a trial file.
const LITTLE_ROOM: u64 = 1 << 20;

pub struct Disk {
    dir: PathBuf,
    began: Instant,
    looked: Instant,
    tried: Instant,
    /// From the last look to the next.
    pause: Duration,
    /// The last look that found room, while the disk is full.
    full_since: Option<Instant>,
    /// A file that the job wrote while there was no room.
    victim: Option<PathBuf>,
}

pub fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

/// Returns the file system's own time, which need not be this node's. The file lies beside the run's
/// folder `dir`, where it cannot disturb the job.
fn write_trial_file(dir: &Path) -> io::Result<SystemTime> {
    let mut file = tempfile::tempfile_in(dir.parent().unwrap_or(dir))?;
    file.write_all(&[1; TRIAL_BYTES])?;
    file.sync_data()?;
    file.metadata()?.modified()
}

impl Disk {
    pub fn new(dir: &Path) -> Self {
        let now = Instant::now();
        Self {
            dir: dir.into(),
            began: now,
            looked: now,
            tried: now,
            pause: Duration::ZERO,
            full_since: None,
            victim: None,
        }
    }

    /// The time until the next look.
    pub fn pause(&self) -> Duration {
        self.pause.saturating_sub(self.looked.elapsed())
    }

    pub fn look_if_due(&mut self) {
        if !self.pause().is_zero() {
            return;
        }
        let start = Instant::now();
        let disk = rustix::fs::statvfs(&self.dir).ok().filter(|disk| disk.f_blocks > 0);
        let cost = start.elapsed();
        let room = disk.map_or(u64::MAX, |disk| match disk.f_files > 0 && disk.f_favail == 0 {
            true => 0,
            false => disk.f_bavail.saturating_mul(disk.f_frsize),
        });
        if room < LITTLE_ROOM || self.full_since.is_some() || self.tried.elapsed() > TRIAL_PAUSE {
            self.try_writing();
        }
        // The pause grows with the job, and with the time that a look takes, to spare a shared file system.
        let usual = (self.began.elapsed() / 100).clamp(USUAL_PAUSE, LONGEST_PAUSE);
        let until_full = Duration::from_secs_f64(room as f64 / FASTEST_WRITER);
        let urgent = until_full.max(cost * 200).max(start.elapsed() * 20).max(SHORTEST_PAUSE);
        self.pause = if self.full_since.is_some() { usual } else { usual.min(urgent) };
        self.looked = Instant::now();
    }

    fn try_writing(&mut self) {
        self.tried = Instant::now();
        match write_trial_file(&self.dir) {
            Err(error) if is_full(&error) => {
                self.full_since = self.full_since.or(Some(self.looked))
            }
            Err(_) => {}
            Ok(now) => {
                // A write that fails still sets the file's time.
                let since = self.full_since.take().and_then(|it| now.checked_sub(it.elapsed()));
                let written = since.and_then(|since| Listing::of(&self.dir).written_since(since));
                self.victim = self.victim.take().or(written);
            }
        }
    }

    /// Why the job's files may be cut short, if they may.
    pub fn doubt(&mut self) -> Option<String> {
        self.try_writing();
        if self.full_since.is_some() {
            return Some(crate::record::FULL_AT_END.into());
        }
        let name = self.victim.as_ref()?.display();
        Some(format!("the disk or quota was full while it wrote `{name}`, which may be cut short"))
    }
}
