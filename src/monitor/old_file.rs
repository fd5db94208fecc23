//! How much of a file is still what it held when the attempt found it.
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

use super::folder::Version;
use crate::record::fingerprint;

/// A private copy of the last page of a file, with one byte changed. The file itself is not touched.
/// Linux drops such a copy when a process on this node cuts that page off the file.
struct Mark {
    address: u64,
    byte: u8,
}

impl Mark {
    fn on(file: &File, length: u64) -> Option<Self> {
        let page = rustix::param::page_size();
        let start = length.checked_sub(1)? / page as u64 * page as u64;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is new, and is reached only through /proc/self/mem, which reports an
        // error where a plain access to a shortened file would be killed.
        let address =
            unsafe { mmap(std::ptr::null_mut(), page, access, MapFlags::PRIVATE, file, start) };
        let mut mark = Self { address: address.ok()? as u64, byte: 0 };
        mark.byte = !mark.read()?;
        let memory = File::options().write(true).open("/proc/self/mem").ok()?;
        memory.write_all_at(&[mark.byte], mark.address).ok().map(|()| mark)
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

/// Learns which files get their times set by hand, as by `touch`.
pub struct Touches {
    inotify: Option<OwnedFd>,
    touched: RefCell<HashSet<i32>>,
}

impl Touches {
    pub fn new() -> Self {
        let inotify = inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC).ok();
        Self { inotify, touched: RefCell::default() }
    }

    fn watch(&self, file: &File) -> Option<i32> {
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        inotify::add_watch(self.inotify.as_ref()?, path, WatchFlags::ATTRIB | WatchFlags::ONESHOT)
            .ok()
    }

    fn has_seen(&self, watch: i32) -> bool {
        let (mut touched, mut room) = (self.touched.borrow_mut(), [MaybeUninit::uninit(); 4096]);
        if let Some(inotify) = &self.inotify {
            let mut events = inotify::Reader::new(inotify, &mut room);
            touched.extend(std::iter::from_fn(|| events.next().ok().map(|event| event.wd())));
        }
        touched.contains(&watch)
    }
}

pub struct OldFile {
    metadata: Metadata,
    fingerprint: String,
    mark: Option<Mark>,
    watch: Option<i32>,
}

impl OldFile {
    /// Where the kernel has no more marks or watches to give, the same bytes count as the old ones.
    pub fn new(
        file: &File,
        metadata: Metadata,
        is_marked: bool,
        touches: &Touches,
    ) -> std::io::Result<Self> {
        Ok(Self {
            fingerprint: fingerprint(file, metadata.len())?,
            mark: is_marked.then(|| Mark::on(file, metadata.len())).flatten(),
            watch: touches.watch(file),
            metadata,
        })
    }

    /// How many bytes at the start of the same file, which is now as `now` says, are still the old ones.
    pub fn bytes_left(&self, file: &File, now: &Metadata, touches: &Touches) -> u64 {
        let length = self.metadata.len();
        let was_overwritten = now.len() == length
            && Version::of(now) != Version::of(&self.metadata)
            && self.watch.is_some_and(|watch| !touches.has_seen(watch));
        let is_new = now.len() < length
            || was_overwritten
            || self.mark.as_ref().is_some_and(Mark::is_gone)
            || fingerprint(file, length).is_ok_and(|start| start != self.fingerprint);
        if is_new { 0 } else { length }
    }
}
