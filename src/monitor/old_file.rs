//! Works out how much of a file is still what it held when the attempt began.
//!
//! A program that appends a line to an old log, and one that writes the same log anew with that line,
//! leave the same bytes. So does `touch`, and a program that writes the same log over the old one.
//! The kernel can tell them apart, for the processes of this node.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fs::{File, Metadata};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::mm::{MapFlags, ProtFlags, mmap};

use super::folder::FileVersion;
use crate::diagnostic::OkOrLog;
use crate::record::fingerprint;

/// The most bytes kept of an old file. If a program cuts off more, the start of its new text is lost.
const LONGEST_TAIL: u64 = 8 << 20;

/// A private copy of one page of a file, with one byte changed. The file itself is not touched.
/// Linux drops such a copy when a process on this node cuts that page off the file.
struct PageMarker {
    address: u64,
    byte: u8,
}

impl PageMarker {
    /// Marks the page that starts at the byte `start`.
    fn on(file: &File, start: u64) -> Option<Self> {
        let page = rustix::param::page_size();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is new, and is reached only through /proc/self/mem, which reports an
        // error where a plain access to a shortened file would be killed.
        let address =
            unsafe { mmap(std::ptr::null_mut(), page, access, MapFlags::PRIVATE, file, start) };
        let mut mark = Self { address: address.ok_or_log()? as u64, byte: 0 };
        mark.byte = !mark.read()?;
        let memory = File::options().write(true).open("/proc/self/mem").ok_or_log()?;
        memory.write_all_at(&[mark.byte], mark.address).ok_or_log().map(|()| mark)
    }

    fn read(&self) -> Option<u8> {
        let mut byte = [0];
        File::open("/proc/self/mem").ok()?.read_exact_at(&mut byte, self.address).ok()?;
        Some(byte[0])
    }

    fn is_gone(&self) -> bool {
        self.read() != Some(self.byte)
    }
}

/// Watches for files whose times are set without a write, as by `touch`.
pub struct TouchWatcher {
    inotify: Option<OwnedFd>,
    touched: RefCell<HashSet<i32>>,
}

impl TouchWatcher {
    pub fn new() -> Self {
        let inotify = inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC).ok_or_log();
        Self { inotify, touched: RefCell::default() }
    }

    fn watch(&self, file: &File) -> Option<i32> {
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let flags = WatchFlags::ATTRIB | WatchFlags::ONESHOT;
        inotify::add_watch(self.inotify.as_ref()?, path, flags).ok_or_log()
    }

    fn has_seen(&self, watch: i32) -> bool {
        let (mut touched, mut buffer) = (self.touched.borrow_mut(), [MaybeUninit::uninit(); 4096]);
        if let Some(inotify) = &self.inotify {
            let mut events = inotify::Reader::new(inotify, &mut buffer);
            touched.extend(std::iter::from_fn(|| events.next().ok().map(|event| event.wd())));
        }
        touched.contains(&watch)
    }
}

/// The page markers and the bytes of memory that are left for all the old files together.
pub struct Budget {
    marks: usize,
    bytes: u64,
}

impl Default for Budget {
    /// Linux allows a process about 65,000 mappings, and each mark is one.
    fn default() -> Self {
        Self { marks: 8_000, bytes: 32 << 20 }
    }
}

/// A metric's file as it was before the command started.
pub struct OldFile {
    metadata: Metadata,
    fingerprint: String,
    /// The last bytes of the file, which show where a program has cut it.
    tail: Vec<u8>,
    /// Fortran cuts a file after its first line as it starts to write it anew. A program that goes
    /// back to a checkpoint keeps more, and so leaves the second page.
    second_page: Option<PageMarker>,
    last_page: Option<PageMarker>,
    watch: Option<i32>,
}

fn start_of_last_page(length: u64) -> u64 {
    let page = rustix::param::page_size() as u64;
    length.saturating_sub(1) / page * page
}

impl OldFile {
    /// Once markers or watches run out, a file that is rewritten with the same bytes counts as old.
    pub fn new(
        file: &File,
        metadata: Metadata,
        budget: &mut Budget,
        touches: &TouchWatcher,
    ) -> std::io::Result<Self> {
        let (length, page) = (metadata.len(), rustix::param::page_size() as u64);
        let mut tail = vec![0; length.min(LONGEST_TAIL).min(budget.bytes) as usize];
        budget.bytes -= tail.len() as u64;
        let tail_start = length - tail.len() as u64;
        file.read_exact_at(&mut tail, tail_start)?;
        let mut mark = |start: u64| {
            budget.marks = budget.marks.checked_sub(1).filter(|_| start < length)?;
            PageMarker::on(file, start)
        };
        Ok(Self {
            fingerprint: fingerprint(file, length)?,
            tail,
            last_page: mark(start_of_last_page(length)),
            second_page: mark(page),
            watch: touches.watch(file),
            metadata,
        })
    }

    /// Counts the bytes at the start of `file` that are still the old ones. `now` is its present
    /// metadata.
    pub fn bytes_left(&self, file: &File, now: &Metadata, touches: &TouchWatcher) -> u64 {
        let length = self.metadata.len();
        let was_cut = self.last_page.as_ref().is_some_and(PageMarker::is_gone);
        if !was_cut && fingerprint(file, length).is_ok_and(|start| start == self.fingerprint) {
            let was_overwritten = now.len() == length
                && FileVersion::of(now) != FileVersion::of(&self.metadata)
                && self.watch.is_some_and(|watch| !touches.has_seen(watch));
            return if was_overwritten { 0 } else { length };
        }
        if self.second_page.as_ref().is_none_or(PageMarker::is_gone) {
            return 0;
        }
        let last_page = start_of_last_page(length);
        match self.first_change(file, now.len()) {
            (change, line) if was_cut || change >= last_page => {
                line.min(if was_cut { last_page } else { length })
            }
            // The file was written over in place, or from another node.
            _ => 0,
        }
    }

    /// Returns the offset at which the file first differs from the old tail, and the start of that line.
    fn first_change(&self, file: &File, length_now: u64) -> (u64, u64) {
        let start = self.metadata.len() - self.tail.len() as u64;
        let mut now = vec![0; self.tail.len().min(length_now.saturating_sub(start) as usize)];
        file.read_exact_at(&mut now, start).ok_or_log();
        let same = now.iter().zip(&self.tail).take_while(|(now, old)| now == old).count();
        let line = memchr::memrchr(b'\n', &now[..same]).map_or(0, |end| end + 1);
        (start + same as u64, (start + line as u64).min(length_now))
    }
}
