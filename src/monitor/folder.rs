//! Lists the files that a job has in its run's folder.

use std::collections::{HashMap, HashSet, VecDeque};
use std::fs::{File, Metadata};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::diagnostic::OkOrLog;
use crate::host::Sorting;
use crate::job::names;

/// Listing uses the job's time, so only this many entries nearest the top are listed.
const MOST_ENTRIES: usize = 10_000;
const TAIL_BYTES: u64 = 8192;

/// Identifies the contents of a file. It changes when the file is written, but not when it is renamed.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct FileVersion {
    inode: u64,
    length: u64,
    modified: (i64, i64),
}

impl FileVersion {
    pub fn of(file: &Metadata) -> Self {
        Self { inode: file.ino(), length: file.len(), modified: (file.mtime(), file.mtime_nsec()) }
    }
}

/// The files of a run's folder at one moment, by their paths from there. Links are not followed.
#[derive(Default, Clone)]
pub struct FileList(pub Vec<(PathBuf, Metadata)>);

/// Whether the content of `file` is from before `time`: its time is earlier by more than the file
/// system's clock can be off, or was set by hand, as `tar` sets it.
pub fn is_older(file: &Metadata, time: SystemTime) -> bool {
    // Lustre keeps whole seconds.
    let keeps_fractions = file.ctime_nsec() != 0;
    let tick = Duration::from_millis(if keeps_fractions { 20 } else { 2000 });
    // A write gives a file the same time of modification and of change.
    let was_set = file.mtime() > file.ctime() + 2 || (keeps_fractions && file.mtime_nsec() == 0);
    let age = file.modified().ok().and_then(|modified| time.duration_since(modified).ok());
    was_set || age.is_some_and(|age| age > tick)
}

impl FileList {
    pub fn of(dir: &Path) -> Self {
        let (mut files, mut folders) = (Vec::new(), VecDeque::from([PathBuf::new()]));
        let mut left = MOST_ENTRIES;
        while let Some(folder) = folders.pop_front().filter(|_| left > 0) {
            let entries = fs_err::read_dir(dir.join(&folder)).ok_or_log();
            for entry in entries.into_iter().flatten().flatten().take(left) {
                left -= 1;
                let name = folder.join(entry.file_name());
                match entry.metadata() {
                    _ if names::is_own(&name) => {}
                    Ok(file) if file.is_dir() => folders.push_back(name),
                    Ok(file) if file.is_file() => files.push((name, file)),
                    _ => {}
                }
            }
        }
        Self(files)
    }

    pub fn versions(&self) -> HashSet<FileVersion> {
        self.0.iter().map(|(_, file)| FileVersion::of(file)).collect()
    }

    pub fn written_since(self, time: SystemTime) -> Option<PathBuf> {
        self.0.into_iter().find(|(_, file)| !is_older(file, time)).map(|(name, _)| name)
    }

    /// Reads the end of what each file in `dir` has gained since `earlier`, the newest file first.
    pub fn new_tails(mut self, dir: &Path, earlier: &Self) -> impl Iterator<Item = Vec<u8>> {
        let versions = earlier.versions();
        let lengths: HashMap<u64, u64> =
            earlier.0.iter().map(|(_, it)| (it.ino(), it.len())).collect();
        self.0.retain(|(_, file)| !versions.contains(&FileVersion::of(file)));
        self.0.order_by_key(|(_, file)| std::cmp::Reverse(FileVersion::of(file).modified));
        self.0.into_iter().filter_map(move |(name, file)| {
            let old = lengths.get(&file.ino()).copied().filter(|old| *old < file.len());
            let start = file.len().saturating_sub(TAIL_BYTES).max(old.unwrap_or(0));
            let mut tail = vec![0; (file.len() - start) as usize];
            File::open(dir.join(name)).ok()?.read_exact_at(&mut tail, start).ok().map(|()| tail)
        })
    }
}
