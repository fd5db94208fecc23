//! The monitor's own process: `sortie supervise monitor`.

use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::disk::Disk;
use super::folder::Listing;
use super::log::Log;
use super::metric_files::MetricFiles;
use super::socket::{self, MonitorRequest};
use super::streams::Streams;
use crate::diagnostic::Result;
use crate::diagnostic::text::one_line;
use crate::host::Environment;
use crate::record::{Abort, Note, Run};

/// So many of the files that the job wrote last are searched for the message of `MPI_Abort`.
const MOST_SEARCHED: usize = 64;

struct Monitor<'a> {
    run: &'a Run,
    streams: Streams,
    log: Log,
    disk: Disk,
    files: MetricFiles<'a>,
    /// The folder as the command will find it. `None` until the inputs are there.
    listing: Option<Listing>,
    /// Kept open until the next request, by when the script has opened them.
    offered: Vec<io::PipeWriter>,
}

/// Serves the attempt in `dir` until all that print to it have ended. The script's pipe is stdin.
pub fn serve(dir: &Path, environment: &Environment) -> Result<()> {
    super::ignore_signals();
    // Each rank on this node may bring two streams.
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
    // It listens first, so that the script hears of any failure below at once.
    let listener = socket::listen(environment)?;
    let run = Run::open(dir)?;
    let (log, disk, files) = (Log::new(dir)?, Disk::new(dir), MetricFiles::new(&run));
    let mut monitor = Monitor {
        run: &run,
        streams: Streams::new()?,
        log,
        disk,
        files,
        listing: None,
        offered: Vec::new(),
    };
    monitor.streams.add(io::stdin().as_fd().try_clone_to_owned()?, false)?;
    monitor.streams.wake_for(&listener)?;
    while monitor.streams.count() > monitor.offered.len() {
        let Monitor { streams, log, disk, .. } = &mut monitor;
        let is_asked = streams.wait(disk.pause(), &mut |stream, text| log.write(stream, text))?;
        disk.look_if_due();
        // A client that gets no answer fails, and says so.
        if is_asked && let Ok((request, files, mut client)) = socket::accept(&listener) {
            match monitor.answer(request, files) {
                Ok(answer) => drop(writeln!(client, "{}", one_line(&answer))),
                Err(error) => monitor.log.write(u64::MAX, format!("sortie: {error}\n").as_bytes()),
            }
        }
    }
    Ok(())
}

impl Monitor<'_> {
    fn answer(&mut self, request: MonitorRequest, files: Vec<OwnedFd>) -> Result<String> {
        if request == MonitorRequest::Rank {
            let both: [OwnedFd; 2] =
                files.try_into().map_err(|_| io::Error::from(rustix::io::Errno::MFILE))?;
            both.into_iter().try_for_each(|file| self.streams.add(file, false))?;
            return Ok(String::new());
        }
        self.offered.clear();
        self.streams.flush(&mut |stream, text| self.log.write(stream, text));
        let dir = &self.run.dir;
        match request {
            MonitorRequest::Inputs => {
                self.files.note_inputs(self.listing.insert(Listing::of(dir)))?
            }
            MonitorRequest::Before => {
                self.files.note_before(self.listing.insert(Listing::of(dir)))?
            }
            MonitorRequest::Streams | MonitorRequest::Labelled => {
                let is_labelled = request == MonitorRequest::Labelled;
                return Ok(format!(
                    "{} {}",
                    self.offer_pipe(is_labelled)?,
                    self.offer_pipe(is_labelled)?
                ));
            }
            MonitorRequest::End => return Ok(self.end().unwrap_or_default()),
            MonitorRequest::Start | MonitorRequest::Flush | MonitorRequest::Rank => {}
        }
        Ok(String::new())
    }

    /// A new stream, and the path by which the script can open it.
    fn offer_pipe(&mut self, is_labelled: bool) -> io::Result<String> {
        let (reader, writer) = io::pipe()?;
        self.streams.add(reader.into(), is_labelled)?;
        let path = format!(
            "/proc/{}/fd/{}",
            std::fs::read_link("/proc/self")?.display(),
            writer.as_raw_fd()
        );
        self.offered.push(writer);
        Ok(path)
    }

    /// Notes what the attempt leaves, and returns why its output cannot be trusted, if it cannot.
    fn end(&mut self) -> Option<String> {
        let noted = self
            .listing
            .as_ref()
            .map(|listing| self.note_abort(listing).and(self.files.note(true)));
        let unnoted = noted.and_then(Result::err).map(|error| error.message().to_owned());
        self.log.doubt().or_else(|| self.disk.doubt()).or(unnoted)
    }

    /// After `MPI_Abort` with code 0, MPICH's message is the only sign, and a program may keep its
    /// stderr in a file. A command that launches by itself may be a test suite, whose tests abort.
    fn note_abort(&self, earlier: &Listing) -> Result<()> {
        let dir = &self.run.dir;
        if self.run.record.launches_itself {
            return Ok(());
        }
        let mut tails = Listing::of(dir).new_tails(dir, earlier).take(MOST_SEARCHED);
        let abort = tails.find_map(|tail| Abort::in_text(&tail));
        abort.map_or(Ok(()), |abort| Note::Aborted(&abort).append(dir))
    }
}
