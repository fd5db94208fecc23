//! Connects the stdout and stderr of a rank of `mpiexec` to the monitor, before the program starts.
//!
//! Programs write their output in blocks that end inside a line, and `mpiexec` passes on each
//! rank's blocks as they come. Only a reader with one stream for each writer can keep lines whole.

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions};

use super::socket::{MonitorRequest, ask};
use super::streams::Streams;
use crate::diagnostic::{OkOrLog, Result};
use crate::host::{Command, Environment, own_program};
use crate::record::{Abort, Note};

/// Open MPI's daemons read this many bytes at a time, and Hydra's read more.
const LAUNCHER_READ: usize = 4096;

/// Returns the reading and writing ends of a new stream. C's stdio holds lines back unless it writes to a
/// terminal, so a terminal is replaced by another.
fn stream_like(old: BorrowedFd) -> io::Result<(OwnedFd, OwnedFd)> {
    let Ok(mut settings) = termios::tcgetattr(old) else {
        return io::pipe().map(|(reader, writer)| (reader.into(), writer.into()));
    };
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let reader = pty::openpt(flags)?;
    pty::unlockpt(&reader)?;
    let writer =
        rustix::fs::open(pty::ptsname(&reader, [])?, flags.into(), rustix::fs::Mode::empty())?;
    settings.make_raw();
    termios::tcsetattr(&writer, OptionalActions::Now, &settings)?;
    Ok((reader, writer))
}

/// Replaces this process's stdout and stderr. `dir` is the run's folder.
pub fn attach(dir: &Path, environment: &Environment) -> Result<()> {
    let (out_reader, out) = stream_like(io::stdout().as_fd())?;
    let (error_reader, error) = stream_like(io::stderr().as_fd())?;
    let readers = [out_reader.as_fd(), error_reader.as_fd()];
    if ask(MonitorRequest::Rank, &readers, environment).ok_or_log().is_none() {
        // The helper has its own session, so that it outlives a rank that the launcher kills.
        let helper = Command::new(own_program()?, environment).args(["supervise", "pace"]).arg(dir);
        let helper = helper.stdin(out_reader).stdout(error_reader).stderr(io::stderr());
        helper.in_own_session().spawn()?;
    }
    rustix::stdio::dup2_stdout(out).map_err(io::Error::from)?;
    Ok(rustix::stdio::dup2_stderr(error).map_err(io::Error::from)?)
}

/// Stands in for the monitor on other nodes. It reads a rank's streams, which are its own stdin and
/// stdout, and writes whole lines to stderr, no more at once than the launcher reads.
pub fn pace(dir: &Path) -> Result<()> {
    crate::host::ignore_signals();
    let mut streams = Streams::new()?;
    streams.add(io::stdin().as_fd().try_clone_to_owned()?, false)?;
    streams.add(io::stdout().as_fd().try_clone_to_owned()?, false)?;
    while streams.count() > 0 {
        streams.wait(Duration::from_secs(3600), &mut |_, text| {
            // Hydra may end before it has passed this message on.
            if let Some(abort) = Abort::in_text(text) {
                Note::Aborted(&abort).append(dir).ok_or_log();
            }
            let _ = write_paced(text);
        })?;
    }
    Ok(())
}

fn write_paced(mut text: &[u8]) -> io::Result<()> {
    let mut launcher = io::stderr().lock();
    while !text.is_empty() {
        let most = &text[..text.len().min(LAUNCHER_READ)];
        let length = memchr::memrchr2(b'\n', b'\r', most).map_or(most.len(), |last| last + 1);
        let mut pause = Duration::from_micros(20);
        while rustix::io::ioctl_fionread(&launcher).is_ok_and(|unread| unread > 0) {
            // With no events asked for, poll reports only a pipe whose reader has left.
            let mut pipe = [PollFd::new(&launcher, PollFlags::empty())];
            if poll(&mut pipe, Timespec::try_from(pause).ok().as_ref())? > 0 {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            pause = (pause * 2).min(Duration::from_millis(20));
        }
        let is_unfinished = length == text.len() && !b"\r\n".contains(&text[length - 1]);
        launcher.write_all(&[&text[..length], &b"\n"[..usize::from(is_unfinished)]].concat())?;
        text = &text[length..];
    }
    Ok(())
}
