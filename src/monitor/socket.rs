//! How a job's processes reach the monitor on their node.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::{Duration, Instant};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg, sockopt,
};

use crate::diagnostic::{Context, Result, keywords};
use crate::host::{Digest, Environment, hostname};
use crate::job::names;

/// The monitor's program may have to be read from a busy file system first.
const LONGEST_START: Duration = Duration::from_secs(120);
/// A client sends its request as soon as it has connected.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

keywords! {
    /// What the job script or a rank can ask of the monitor.
    pub enum MonitorRequest as "request" {
        /// Waits until the monitor listens.
        Start = "start",
        /// The inputs are in place, and none of the recipe's commands has run.
        Inputs = "inputs",
        /// The recipe's `before` has run.
        Before = "before",
        /// The command has ended, and the files of its metrics are about to be read.
        Results = "results",
        /// Waits until all that has been printed is in `job.out`.
        Flush = "flush",
        /// Asks why the attempt's output cannot be trusted. The answer is empty if it can.
        End = "end",
        /// Asks for the paths of two new pipes, for the command's stdout and stderr.
        Streams = "streams",
        /// As `Streams`, for an srun that puts the rank in front of each line.
        Labelled = "labelled",
        /// Hands over the reading ends of a rank's stdout and stderr.
        Rank = "rank",
    }
}

/// An abstract socket leaves no file behind. Its name holds the host's, since only that host has it.
fn address(environment: &Environment) -> io::Result<SocketAddr> {
    let attempt = environment.get(names::MONITOR).unwrap_or_default();
    let name = Digest::default().add(hostname()).add(attempt).hex();
    SocketAddr::from_abstract_name(format!("sortie-{name}"))
}

/// Any user of the node can connect to an abstract socket, or take its name.
fn require_same_user(stream: &UnixStream) -> io::Result<()> {
    match sockopt::socket_peercred(stream)?.uid == rustix::process::geteuid() {
        true => Ok(()),
        false => Err(io::ErrorKind::PermissionDenied.into()),
    }
}

pub fn process_of(client: &UnixStream) -> io::Result<i32> {
    Ok(sockopt::socket_peercred(client)?.pid.as_raw_pid())
}

pub fn listen(environment: &Environment) -> io::Result<UnixListener> {
    UnixListener::bind_addr(&address(environment)?)
}

/// Returns the next request, its files, and the stream on which to answer with one line.
pub fn accept(listener: &UnixListener) -> io::Result<(MonitorRequest, Vec<OwnedFd>, UnixStream)> {
    let (stream, _) = listener.accept()?;
    require_same_user(&stream)?;
    stream.set_read_timeout(Some(REQUEST_TIMEOUT))?;
    let (mut word, mut space) =
        ([0; 16], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))]);
    let mut extra = RecvAncillaryBuffer::new(&mut space);
    let length =
        recvmsg(&stream, &mut [IoSliceMut::new(&mut word)], &mut extra, RecvFlags::empty())?.bytes;
    let files = extra.drain().filter_map(|message| match message {
        RecvAncillaryMessage::ScmRights(files) => Some(files),
        _ => None,
    });
    let files = files.flatten().collect();
    let request = String::from_utf8_lossy(&word[..length]).parse();
    Ok((request.map_err(|_| io::ErrorKind::InvalidData)?, files, stream))
}

/// Waits for the monitor's answer to `request`.
pub fn ask(
    request: MonitorRequest,
    files: &[BorrowedFd],
    environment: &Environment,
) -> Result<String> {
    let answer = address(environment).and_then(|address| exchange(request, files, address));
    answer.context(|| "the job's monitor does not answer".to_owned())
}

fn exchange(request: MonitorRequest, files: &[BorrowedFd], to: SocketAddr) -> io::Result<String> {
    let began = Instant::now();
    let mut stream = loop {
        match UnixStream::connect_addr(&to) {
            Err(_) if request == MonitorRequest::Start && began.elapsed() < LONGEST_START => {
                std::thread::sleep(Duration::from_millis(1) + began.elapsed() / 10)
            }
            other => break other?,
        }
    };
    require_same_user(&stream)?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut extra = SendAncillaryBuffer::new(&mut space);
    extra.push(SendAncillaryMessage::ScmRights(files));
    let word = [IoSlice::new(request.as_str().as_bytes())];
    sendmsg(&stream, &word, &mut extra, SendFlags::NOSIGNAL)?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer)?;
    Ok(answer.strip_suffix('\n').ok_or(io::ErrorKind::UnexpectedEof)?.to_owned())
}
