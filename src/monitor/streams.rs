//! Reads many pipes and terminals at once, and hands out their text in whole lines.

use std::collections::BTreeMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::event::{Timespec, epoll};
use rustix::io::Errno;

use super::lines::LineBuffer;

/// This is more than a pipe holds, so that one turn reads all that was written before it began.
const MOST_IN_ONE_TURN: usize = 2 << 20;
/// Stands for the file that `wake_for` names. No stream has this number.
const OTHER_FILE: u64 = u64::MAX;

/// A function that receives the number of a stream and some of its text.
pub type LineSink<'a> = &'a mut dyn FnMut(u64, &[u8]);

/// A set of open streams, each with a number.
pub struct Streams {
    /// epoll lists files in the order in which they became ready, which is about that of the writes.
    epoll: OwnedFd,
    open: BTreeMap<u64, (OwnedFd, LineBuffer)>,
    added: u64,
    buffer: Vec<u8>,
}

impl Streams {
    pub fn new() -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        Ok(Self { epoll, open: BTreeMap::new(), added: 0, buffer: vec![0; 64 << 10] })
    }

    pub fn add(&mut self, file: OwnedFd, is_labelled: bool) -> io::Result<()> {
        rustix::io::ioctl_fionbio(&file, true)?;
        self.watch(&file, self.added)?;
        self.open.insert(self.added, (file, LineBuffer::new(is_labelled)));
        self.added += 1;
        Ok(())
    }

    /// Makes `wait` return when `file` can be read.
    pub fn wake_for(&self, file: impl AsFd) -> io::Result<()> {
        self.watch(file, OTHER_FILE)
    }

    fn watch(&self, file: impl AsFd, number: u64) -> io::Result<()> {
        let number = epoll::EventData::new_u64(number);
        Ok(epoll::add(&self.epoll, file, number, epoll::EventFlags::IN)?)
    }

    /// Counts the streams that have not ended.
    pub fn count(&self) -> usize {
        self.open.len()
    }

    /// Passes on the text that comes within `timeout`. Returns whether the file of `wake_for` is ready.
    pub fn wait(&mut self, timeout: Duration, sink: LineSink) -> io::Result<bool> {
        let mut events = [MaybeUninit::uninit(); 256];
        let timeout = Timespec::try_from(timeout).ok();
        let ready = match epoll::wait(&self.epoll, &mut events, timeout.as_ref()) {
            Err(Errno::INTR) => return Ok(false),
            other => other?.0,
        };
        let numbers: Vec<u64> = ready.iter().map(|event| event.data.u64()).collect();
        numbers.iter().for_each(|number| self.read(*number, sink));
        Ok(numbers.contains(&OTHER_FILE))
    }

    /// Passes on all that has been written, unfinished lines included.
    pub fn flush(&mut self, sink: LineSink) {
        for number in Vec::from_iter(self.open.keys().copied()) {
            self.read(number, sink);
            if let Some((_, lines)) = self.open.get_mut(&number) {
                sink(number, &lines.rest());
            }
        }
    }

    fn read(&mut self, number: u64, sink: LineSink) {
        let Some((file, lines)) = self.open.get_mut(&number) else { return };
        let mut taken = 0;
        while taken < MOST_IN_ONE_TURN {
            match rustix::io::read(&*file, &mut self.buffer[..]) {
                Ok(length @ 1..) => {
                    sink(number, &lines.push(&self.buffer[..length]));
                    taken += length;
                }
                Err(Errno::AGAIN) => return,
                Err(Errno::INTR) => {}
                // A terminal reports its end as an error.
                Ok(0) | Err(_) => {
                    sink(number, &lines.rest());
                    let _ = epoll::delete(&self.epoll, &*file);
                    self.open.remove(&number);
                    return;
                }
            }
        }
    }
}
