//! The monitor's own process: `sortie supervise monitor`.

use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::process::{Pid, Resource, Rlimit, getrlimit, setrlimit};

use super::disk::DiskWatcher;
use super::folder::FileList;
use super::log::JobLog;
use super::metric_files::MetricFiles;
use super::record_file::RecordFile;
use super::socket::{self, MonitorRequest};
use super::streams::Streams;
use crate::diagnostic::text::one_line;
use crate::diagnostic::{OkOrLog, Result};
use crate::host::Environment;
use crate::record::{Abort, Note, Run};
use crate::sampler::Sampling;

/// This many of the files that the job wrote last are searched for the message of `MPI_Abort`.
const MOST_SEARCHED: usize = 64;

struct Monitor<'a> {
    run: &'a Run,
    streams: Streams,
    record: RecordFile,
    log: JobLog,
    disk: DiskWatcher,
    files: MetricFiles<'a>,
    /// The folder as the command will find it, or `None` until the inputs are there.
    listing: Option<FileList>,
    /// The pipes offered to the script. They stay open until the next request, by when it has opened
    /// them.
    offered: Vec<io::PipeWriter>,
    environment: &'a Environment,
    /// The job script, whose child this process is.
    script: i32,
    sampling: Option<Sampling>,
}

/// Serves the attempt in `dir` until every stream has ended. The script's own output arrives on stdin.
pub fn serve(dir: &Path, environment: &Environment) -> Result<()> {
    crate::host::ignore_signals();
    // Each rank on this node may bring two streams.
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).ok_or_log();
    // Listening comes first, so that the script learns of any failure below at once.
    let listener = socket::listen(environment)?;
    // The script has noted its start, which may be that of a job that was requeued after its verdict.
    crate::record::mark_changed(dir);
    let run = Run::open(dir)?;
    run.take_files_of_call();
    let (log, disk, files) = (JobLog::new(dir)?, DiskWatcher::new(dir), MetricFiles::new(&run));
    let (streams, offered) = (Streams::new()?, Vec::new());
    let script = Pid::as_raw(rustix::process::getppid());
    let (listing, sampling) = (None, None);
    let mut monitor = Monitor {
        run: &run,
        record: RecordFile::of(dir)?,
        streams,
        log,
        disk,
        files,
        listing,
        offered,
        environment,
        script,
        sampling,
    };
    monitor.streams.add(io::stdin().as_fd().try_clone_to_owned()?, false)?;
    monitor.streams.wake_for(&listener)?;
    while monitor.streams.count() > monitor.offered.len() {
        let Monitor { streams, log, disk, .. } = &mut monitor;
        let is_asked = streams.wait(disk.pause(), &mut |stream, text| log.write(stream, text))?;
        disk.check_if_due();
        // A client that gets no answer fails, and says so.
        if is_asked
            && let Some((request, files, mut client)) = socket::accept(&listener).ok_or_log()
        {
            match monitor.answer(request, files, &client) {
                Ok(answer) => _ = writeln!(client, "{}", one_line(&answer)).ok_or_log(),
                Err(error) => monitor.log.write(u64::MAX, format!("sortie: {error}\n").as_bytes()),
            }
        }
    }
    Ok(())
}

impl Monitor<'_> {
    fn answer(
        &mut self,
        request: MonitorRequest,
        files: Vec<OwnedFd>,
        client: &UnixStream,
    ) -> Result<String> {
        if request == MonitorRequest::Rank {
            let both: [OwnedFd; 2] =
                files.try_into().map_err(|_| io::Error::from(rustix::io::Errno::MFILE))?;
            both.into_iter().try_for_each(|file| self.streams.add(file, false))?;
            return Ok(String::new());
        }
        self.offered.clear();
        self.streams.flush(&mut |stream, text| self.log.write(stream, text));
        let list = || FileList::of(&self.run.dir);
        match request {
            MonitorRequest::Inputs => {
                self.files.note_inputs(self.listing.insert(list()))?;
                let asker = socket::process_of(client).ok_or_log();
                let environment = Sampling::environment(self.environment, asker);
                self.sampling = Sampling::start(&self.run.dir, self.script, &environment);
            }
            MonitorRequest::Before => self.files.note_before(self.listing.insert(list()))?,
            MonitorRequest::Results => self.files.note(false)?,
            MonitorRequest::Streams | MonitorRequest::Labelled => {
                let mut pipe = || self.offer_pipe(request == MonitorRequest::Labelled);
                return Ok(format!("{} {}", pipe()?, pipe()?));
            }
            MonitorRequest::End => return Ok(self.end().unwrap_or_default()),
            MonitorRequest::Flush => self.restore_record(),
            MonitorRequest::Start | MonitorRequest::Rank => {}
        }
        Ok(String::new())
    }

    fn restore_record(&mut self) {
        if let Some(kept) = self.record.restore(&self.run.dir).ok_or_log().flatten() {
            let line = format!(
                "sortie: the job wrote over the run's record; its file is now {}\n",
                kept.display()
            );
            self.log.write(u64::MAX, line.as_bytes());
        }
    }

    /// Adds a stream, and returns the path by which the script can open it.
    fn offer_pipe(&mut self, is_labelled: bool) -> io::Result<String> {
        let (reader, writer) = io::pipe()?;
        self.streams.add(reader.into(), is_labelled)?;
        let pid = std::fs::read_link("/proc/self")?;
        let path = format!("/proc/{}/fd/{}", pid.display(), writer.as_raw_fd());
        self.offered.push(writer);
        Ok(path)
    }

    /// Appends the attempt's last events. Returns why its output cannot be trusted, or `None` if it can.
    fn end(&mut self) -> Option<String> {
        self.restore_record();
        self.sampling.take().map(Sampling::finish);
        let note = |listing| self.note_abort(listing).and(self.files.note(true));
        let error = self.listing.as_ref().map(note).and_then(Result::err);
        self.log
            .problem()
            .or_else(|| self.disk.problem())
            .or(error.map(|it| it.message().to_owned()))
    }

    /// After `MPI_Abort` with code 0, MPICH's message is the only sign, and a program may send its stderr
    /// to a file. A job with `launch = false` is skipped: it may be a test suite, whose tests abort.
    fn note_abort(&self, earlier: &FileList) -> Result<()> {
        let dir = &self.run.dir;
        if self.run.record.launches_itself {
            return Ok(());
        }
        let mut tails = FileList::of(dir).new_tails(dir, earlier).take(MOST_SEARCHED);
        let abort = tails.find_map(|tail| Abort::in_text(&tail));
        abort.map_or(Ok(()), |abort| Note::Aborted(&abort).append(dir))
    }
}
