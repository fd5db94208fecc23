//! Copies what an attempt adds to Slurm's output files into the run's `job.out`.
//!
//! Those files are the user's: a later job may replace them, and the script may move or remove them.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::diagnostic::{OkOrLog, Result};
use crate::host::{Readers, files};
use crate::record::Run;

/// The copy must not double a large log. Beyond this, it gets only the log's end.
const MOST_COPIED: u64 = 64 << 20;
const LAST_BYTES: u64 = 1 << 20;
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// One of the files that the job's stdout and stderr go to.
struct Output {
    path: PathBuf,
    /// This path opens the file whatever has become of its name.
    link: PathBuf,
    file: File,
    /// The bytes before this are from an earlier job or attempt.
    start: u64,
    copied: u64,
}

struct Copier {
    outputs: Vec<Output>,
    /// This is `None` if the job writes to `job.out` itself, and once the copy is complete.
    copy: Option<File>,
    room: u64,
}

/// A copy that a thread keeps up to date.
pub struct LogCopy {
    copier: Arc<Mutex<Copier>>,
    is_urgent: Arc<AtomicBool>,
}

fn lock(copier: &Mutex<Copier>) -> MutexGuard<'_, Copier> {
    copier.lock().unwrap_or_else(PoisonError::into_inner)
}

impl LogCopy {
    pub fn start(run: &Run) -> Result<Self> {
        let copy = fs_err::OpenOptions::new().append(true).create(true).open(run.output())?;
        let identity = |file: &File| file.metadata().map(|it| (it.dev(), it.ino())).ok();
        let mut outputs = Vec::from_iter([1, 2].into_iter().filter_map(Output::of));
        outputs.dedup_by_key(|output| identity(&output.file));
        let is_needed =
            outputs.iter().all(|output| identity(&output.file) != identity(copy.file()));
        for output in outputs.iter().filter(|_| is_needed) {
            Readers::of(&output.path).restrict(&run.output())?;
        }
        let copy = is_needed.then(|| copy.into_file());
        let copier = Arc::new(Mutex::new(Copier { outputs, copy, room: MOST_COPIED }));
        let is_urgent = Arc::new(AtomicBool::new(false));
        let (shared, urgency, began) =
            (Arc::clone(&copier), Arc::clone(&is_urgent), Instant::now());
        std::thread::spawn(move || {
            let mut last = began;
            loop {
                std::thread::sleep(SHORTEST_PAUSE);
                let pause = (began.elapsed() / 20).min(LONGEST_PAUSE);
                if last.elapsed() >= pause || urgency.load(Ordering::Relaxed) {
                    lock(&shared).copy_new(false).ok_or_log();
                    last = Instant::now();
                }
            }
        });
        Ok(Self { copier, is_urgent })
    }

    pub fn files(&self) -> Vec<PathBuf> {
        lock(&self.copier).outputs.iter().map(|output| output.path.clone()).collect()
    }

    /// A path that opens each file, and the offset from which that holds this attempt's output.
    pub fn parts(&self) -> Vec<(PathBuf, u64)> {
        lock(&self.copier).outputs.iter().map(|it| (it.link.clone(), it.start)).collect()
    }

    /// Brings the copy up to date, and returns its length.
    pub fn length(&self) -> u64 {
        let mut copier = lock(&self.copier);
        copier.copy_new(false).ok_or_log();
        let own = copier.copy.as_ref().or(copier.outputs.first().map(|output| &output.file));
        own.and_then(|file| file.metadata().ok()).map_or(0, |file| file.len())
    }

    /// Copies without pause from now on, since the job is about to be killed.
    pub fn hurry(&self) {
        self.is_urgent.store(true, Ordering::Relaxed);
        lock(&self.copier).copy_end().ok_or_log();
    }

    pub fn finish(&self) {
        let mut copier = lock(&self.copier);
        copier.copy_new(true).and_then(|()| copier.copy_end()).ok_or_log();
        copier.copy.take().iter().for_each(|copy| _ = files::flush(copy).ok_or_log());
    }
}

impl Output {
    /// Returns `None` for what is no file, such as `/dev/null`.
    fn of(descriptor: i32) -> Option<Self> {
        let link = PathBuf::from(format!("/proc/self/fd/{descriptor}"));
        let start = link.metadata().ok().filter(|it| it.is_file())?.len();
        let (path, file) = (link.read_link().ok_or_log()?, File::open(&link).ok_or_log()?);
        Some(Self { path, link, file, start, copied: start })
    }

    /// The next piece of what is new. Unless `is_last`, it ends with a line.
    fn next_piece(&mut self, is_last: bool) -> std::io::Result<Vec<u8>> {
        let length = self.file.metadata()?.len();
        if length < self.copied {
            // A script that writes to /dev/stdout with `>` empties the file.
            (self.start, self.copied) = (0, 0);
        }
        let mut piece = vec![0; (length - self.copied).min(LAST_BYTES) as usize];
        let read = self.file.read_at(&mut piece, self.copied)?;
        let lines = memchr::memrchr2(b'\n', b'\r', &piece[..read]).map_or(0, |end| end + 1);
        piece.truncate(if lines == 0 && (is_last || read as u64 == LAST_BYTES) {
            read
        } else {
            lines
        });
        self.copied += piece.len() as u64;
        Ok(piece)
    }
}

impl Copier {
    fn copy_new(&mut self, is_last: bool) -> std::io::Result<()> {
        for output in &mut self.outputs {
            while self.room > 0
                && let piece = output.next_piece(is_last)?
                && !piece.is_empty()
                && let Some(copy) = &mut self.copy
            {
                copy.write_all(&piece)?;
                self.room = self.room.saturating_sub(piece.len() as u64);
            }
        }
        Ok(())
    }

    /// Once the copy has no more room, skips to the end of each file and copies that.
    fn copy_end(&mut self) -> std::io::Result<()> {
        let Some(copy) = self.copy.as_mut().filter(|_| self.room == 0) else { return Ok(()) };
        for output in &mut self.outputs {
            let from = output.file.metadata()?.len().saturating_sub(LAST_BYTES);
            if from > output.copied {
                let (skipped, file) = (from - output.copied, output.path.display());
                writeln!(
                    copy,
                    "\nsortie: {skipped} bytes are left out of this copy; {file} has them"
                )?;
                output.copied = from;
            }
            copy.write_all(&output.next_piece(true)?)?;
            copy.write_all(&output.next_piece(true)?)?;
        }
        Ok(())
    }
}
