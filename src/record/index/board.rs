//! The file that tells which runs have changed: a mark for each run, which a change replaces at random.
//!
//! It has a fixed size and is written in place, so a change needs neither a lock nor room on the disk.
//! It starts with the format, the era, and the stamp that the project's folder had when the era began.
//! A new era voids all marks.

use std::io::{ErrorKind, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{FOLDER, number_of};
use crate::diagnostic::{OkOrLog, Result};
use crate::host::{Digest, Readers, files, unique_token};

pub const FILE: &str = "marks";
const FORMAT: &[u8] = b"{\"format\":1}\n";
const ERA: std::ops::Range<usize> = FORMAT.len()..FORMAT.len() + 16;
const STAMP: std::ops::Range<usize> = ERA.end..ERA.end + 12;
const MARK_SIZE: usize = 8;
/// Runs whose numbers differ by this share a mark, which only makes one be read with the other.
const MARKS: u64 = 1 << 14;
const SIZE: usize = STAMP.end + MARK_SIZE * MARKS as usize;
/// The steps of a file's times: on Lustre, and on a file system that keeps fractions of a second.
const COARSE_TICK: Duration = Duration::from_millis(1020);
const FINE_TICK: Duration = Duration::from_millis(20);

/// The marks of the runs in a project's folder, as they were at one moment.
#[derive(PartialEq)]
pub struct Board {
    pub folder: PathBuf,
    bytes: Vec<u8>,
}

fn file_in(folder: &Path) -> PathBuf {
    folder.join(FOLDER).join(FILE)
}

fn place_of(dir: &Path) -> usize {
    STAMP.end + MARK_SIZE * (number_of(dir).unwrap_or(0) % MARKS) as usize
}

fn short_stamp(folder: &std::fs::Metadata) -> String {
    Digest::default().add(files::stamp_of(folder)).short()
}

/// In a folder that a group shares, another user could put a link or a pipe in the file's place.
fn open_file(folder: &Path, writes: bool) -> std::io::Result<std::fs::File> {
    let mut options = std::fs::File::options();
    options.read(!writes).write(writes).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    options.open(file_in(folder))
}

fn write_at(folder: &Path, place: usize, bytes: &[u8]) -> std::io::Result<()> {
    let file = open_file(folder, true)?;
    file.write_all_at(bytes, place as u64).and_then(|()| files::flush(&file))
}

fn read_start(folder: &Path, size: usize) -> Option<Vec<u8>> {
    let mut bytes = vec![0; size];
    open_file(folder, false).and_then(|mut file| file.read_exact(&mut bytes)).ok_or_log()?;
    bytes.starts_with(FORMAT).then_some(bytes)
}

impl Board {
    /// Reads the board, and makes it if need be. Returns `None` for another user's folder, and where there
    /// is no index and none can be made.
    pub fn open(folder: &Path) -> Option<Self> {
        let is_mine = |it: &std::fs::Metadata| it.uid() == rustix::process::geteuid().as_raw();
        let (index, mut facts) = (folder.join(FOLDER), folder.metadata().ok().filter(is_mine)?);
        match index.symlink_metadata() {
            Ok(it) if it.is_dir() && is_mine(&it) => {}
            _ => {
                std::fs::DirBuilder::new().mode(0o700).create(&index).ok_or_log()?;
                facts = folder.metadata().ok_or_log()?;
            }
        }
        let (stamp, stored) = (short_stamp(&facts), read_start(folder, SIZE));
        let is_new = stored.is_none();
        let mut bytes = stored.unwrap_or_else(|| [FORMAT, &[b'0'; SIZE][FORMAT.len()..]].concat());
        if bytes[STAMP] != *stamp.as_bytes() {
            wait_for_next_tick(&facts);
            bytes[ERA.start..STAMP.end].copy_from_slice((unique_token() + &stamp).as_bytes());
            // An era that is not stored is this call's alone, and no later one believes its entries.
            let stored: Result<()> = match is_new {
                true => files::write_for(Readers::Owner, &file_in(folder), &bytes),
                false => {
                    write_at(folder, ERA.start, &bytes[ERA.start..STAMP.end]).map_err(Into::into)
                }
            };
            stored.ok_or_log();
        }
        Some(Self { folder: folder.to_owned(), bytes })
    }

    /// The mark of the run in `dir`, with its era.
    pub fn mark(&self, dir: &Path) -> String {
        let own = &self.bytes[place_of(dir)..][..MARK_SIZE];
        String::from_utf8_lossy(&[&self.bytes[ERA], own].concat()).into_owned()
    }
}

/// A second change within one tick of the clock would leave the folder's stamp as it is.
fn wait_for_next_tick(folder: &std::fs::Metadata) {
    let tick = if folder.mtime_nsec() == 0 { COARSE_TICK } else { FINE_TICK };
    let age = folder.modified().ok().and_then(|time| time.elapsed().ok()).unwrap_or_default();
    std::thread::sleep(tick.saturating_sub(age));
}

/// Tells the index that the record or the events of the run in `dir` have just changed.
pub fn mark_changed(dir: &Path) {
    let Some(folder) = dir.parent() else { return };
    match write_at(folder, place_of(dir), &unique_token().as_bytes()[..MARK_SIZE]) {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            log::debug!("cannot mark {} as changed: {error}", dir.display());
            // Either step voids all marks and needs no room. Another user of the folder can take the second.
            if fs_err::remove_file(file_in(folder)).ok_or_log().is_none() {
                let now = rustix::fs::Timespec { tv_sec: 0, tv_nsec: rustix::fs::UTIME_NOW };
                let times = rustix::fs::Timestamps { last_access: now, last_modification: now };
                let flags = rustix::fs::AtFlags::empty();
                rustix::fs::utimensat(rustix::fs::CWD, folder, &times, flags).ok_or_log();
            }
        }
        _ => {}
    }
}

/// While this lives, its holder adds runs to a project's folder and leaves the others alone. The era then
/// goes on, although the folder has changed.
pub struct Addition(Option<PathBuf>);

impl Addition {
    pub fn to(folder: &Path) -> Self {
        let is_current = read_start(folder, STAMP.end).is_some_and(|start| {
            folder.metadata().is_ok_and(|it| start[STAMP] == *short_stamp(&it).as_bytes())
        });
        Self(is_current.then(|| folder.to_owned()))
    }

    /// Someone else is at work in the folder, and may change any run.
    pub fn give_up(&mut self) {
        self.0 = None;
    }
}

impl Drop for Addition {
    fn drop(&mut self) {
        if let Some(folder) = &self.0 {
            let stamp = folder.metadata().map(|it| short_stamp(&it));
            stamp.and_then(|it| write_at(folder, STAMP.start, it.as_bytes())).ok_or_log();
        }
    }
}
