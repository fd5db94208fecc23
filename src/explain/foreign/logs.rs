//! Finds a foreign job's output files, and says how far each can be trusted to be that job's.

use std::collections::{BTreeMap, HashMap};
use std::io::ErrorKind;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use jiff::{SignedDuration, Timestamp};

use super::{ForeignJob, JobScript};
use crate::slurm::{
    Ending, Inquiry, JobFacts, JobId, JobStream, OutputCandidate, job_of_default_name, local_time,
};

/// A file's time counts as outside a job's only beyond this, since a file server has its own clock and a
/// job that is being killed still writes.
const SURELY_OUTSIDE: SignedDuration = SignedDuration::from_mins(5);
/// How long after a job's end its last line may arrive, if the job ended by itself.
const LAST_LINE: SignedDuration = SignedDuration::from_secs(3);

/// One output file of a foreign job.
#[derive(Debug, Clone)]
pub struct JobLog {
    pub stream: JobStream,
    pub path: PathBuf,
    /// What the path was guessed from, where Slurm has not kept it.
    pub guessed_from: Option<&'static str>,
    /// Why it cannot be read, such as "does not exist".
    pub fault: Option<String>,
    /// Why it may hold another job's output.
    pub doubt: Option<String>,
    /// Whether that doubt is so strong that nothing may be concluded from the file.
    pub is_another_job_s: bool,
    pub length: u64,
    written: Option<Timestamp>,
    is_unique: bool,
}

impl JobLog {
    /// Looks at the file. Only a plain file is ever opened, since a pipe or a device could block.
    fn at(stream: JobStream, candidate: OutputCandidate) -> Self {
        let OutputCandidate { path, guessed_from, is_unique } = candidate;
        let unreadable = |error: std::io::Error| match error.kind() {
            ErrorKind::NotFound if path.parent().is_some_and(|folder| !folder.exists()) => {
                "does not exist here, and neither does its folder".to_owned()
            }
            ErrorKind::NotFound => "does not exist".to_owned(),
            ErrorKind::PermissionDenied => "cannot be read: you lack the permission".to_owned(),
            _ => format!("cannot be read: {error}"),
        };
        let file = path.metadata().map_err(unreadable).and_then(|file| match file.file_type() {
            _ if file.is_file() => std::fs::File::open(&path).map(|_| file).map_err(unreadable),
            _ if file.is_dir() => Err("is a folder".into()),
            kind if kind.is_fifo() => Err("is a pipe, which keeps nothing".into()),
            _ => Err("is a device, which keeps nothing".into()),
        });
        let written = file.as_ref().ok().and_then(|file| file.modified().ok()?.try_into().ok());
        let length = file.as_ref().map_or(0, |file| file.len());
        let (fault, doubt, is_another_job_s) = (file.err(), None, false);
        Self {
            stream,
            path,
            guessed_from,
            fault,
            doubt,
            is_another_job_s,
            length,
            written,
            is_unique,
        }
    }

    pub fn look_again(&mut self) {
        let (path, guessed_from, is_unique) =
            (self.path.clone(), self.guessed_from, self.is_unique);
        *self = Self::at(self.stream, OutputCandidate { path, guessed_from, is_unique });
    }

    pub fn is_readable(&self) -> bool {
        self.fault.is_none()
    }

    fn kind(&self) -> &'static str {
        if self.stream == JobStream::Output { "log" } else { "error log" }
    }

    /// Says that the path is a guess, if it is.
    pub fn guess(&self) -> Option<String> {
        let (kind, path, basis) = (self.kind(), self.path.display(), self.guessed_from?);
        Some(format!(
            "Slurm has not kept the name of its {kind}, so {path} is a guess from {basis}"
        ))
    }

    /// Says why the file cannot be read or trusted.
    pub fn troubles(&self) -> impl Iterator<Item = String> {
        let troubles = self.fault.iter().chain(&self.doubt);
        troubles.map(|trouble| format!("its {} {} {trouble}", self.kind(), self.path.display()))
    }

    pub fn remarks(&self) -> impl Iterator<Item = String> {
        self.guess().into_iter().chain(self.troubles())
    }

    fn is_older_than(&self, job: &JobFacts) -> bool {
        let since = job.started.filter(|_| job.restarts == 0);
        self.written.zip(since).is_some_and(|(file, job)| job.duration_since(file) > SURELY_OUTSIDE)
    }

    fn written_after(&self, job: &JobFacts) -> SignedDuration {
        self.written.zip(job.ended).map(|(file, end)| file.duration_since(end)).unwrap_or_default()
    }
}

/// The logs of `job`. The error says why there are none, unless the job has simply not started.
pub fn find(job: &JobFacts, script: Option<&JobScript>) -> Result<Vec<JobLog>, Option<String>> {
    if !job.is_batch {
        return Err(Some(
            "it has no log or script: it was interactive, and wrote to its terminal".into(),
        ));
    }
    if job.started.is_none() && job.restarts == 0 {
        return Err(None);
    }
    let best = |stream| {
        let candidates = job.output_candidates(stream, script.map(|script| &*script.text));
        let logs = candidates.into_iter().map(|candidate| JobLog::at(stream, candidate));
        // A file with the job's number in its name, and of the job's time, is proof of itself.
        logs.min_by_key(|log| match log.path.symlink_metadata().is_ok() {
            true => (false, log.is_older_than(job), !log.is_unique),
            false => (true, false, false),
        })
    };
    let output = best(JobStream::Output);
    let output =
        output.ok_or(Some("the name of its log needs a value that Slurm does not give".into()))?;
    // In a command line without quotes, another program's `-e` looks like that of sbatch.
    let is_apart = |log: &JobLog| {
        log.path != output.path
            && (log.guessed_from != Some(OutputCandidate::COMMAND_LINE) || log.path.exists())
    };
    let error = best(JobStream::Error).filter(is_apart);
    Ok([output].into_iter().chain(error).collect())
}

/// The logs in `folder` that have Slurm's default names for jobs under `id`.
pub fn left_in(folder: &Path, id: &JobId) -> BTreeMap<JobId, Vec<JobLog>> {
    let mut found: BTreeMap<JobId, Vec<JobLog>> = BTreeMap::new();
    for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
        let named = job_of_default_name(&entry.file_name().to_string_lossy());
        if let Some((job, stream)) = named.filter(|(job, _)| id.covers(job)) {
            let candidate =
                OutputCandidate { path: entry.path(), guessed_from: None, is_unique: true };
            found.entry(job).or_default().push(JobLog::at(stream, candidate));
        }
    }
    found.values_mut().for_each(|logs| logs.sort_by_key(|log| log.stream != JobStream::Output));
    found
}

/// The jobs that may have written the same files as the examined ones.
#[derive(Default)]
pub struct OtherWriters {
    jobs: Vec<JobFacts>,
    /// The indices of those that wrote each path.
    by_path: HashMap<PathBuf, Vec<usize>>,
}

impl OtherWriters {
    /// Asks once for each user, and only if a log's name does not hold its job's number.
    pub fn ask(examined: &[ForeignJob], inquiry: &mut Inquiry) -> Self {
        let mut periods: BTreeMap<u32, [Timestamp; 2]> = BTreeMap::new();
        for job in examined {
            let shared = job.logs.iter().filter(|log| !log.is_unique);
            let near = shared.filter(|log| log.written_after(&job.facts) <= SURELY_OUTSIDE);
            for (uid, written) in near.filter_map(|log| job.facts.uid.zip(log.written)) {
                let period = periods.entry(uid).or_insert([written; 2]);
                let start = job.facts.started.unwrap_or(written);
                *period = [period[0].min(start), period[1].max(written + LAST_LINE)];
            }
        }
        let mut writers = Self::default();
        for (uid, period) in periods {
            writers.jobs.extend(inquiry.jobs_of_user(uid, Some(period)));
        }
        writers.jobs.retain(|job| job.started.is_some() && job.is_batch && job.id.has_a_script());
        let mut scripts = HashMap::new();
        for (index, job) in writers.jobs.iter().enumerate() {
            let call = job.submit_line.clone().map(|line| (job.folder.clone(), line));
            let script = call.clone().filter(|_| !job.has_kept_output_names()).and_then(|call| {
                scripts.entry(call).or_insert_with(|| super::script::in_file(job)).clone()
            });
            for log in find(job, script.as_ref()).into_iter().flatten().filter(|log| !log.is_unique)
            {
                writers.by_path.entry(log.path).or_default().push(index);
            }
        }
        writers
    }

    pub fn raise_doubts(&self, job: &mut ForeignJob) {
        let facts = job.facts.with_the_script();
        for log in job.logs.iter_mut().filter(|log| log.is_readable()) {
            let others =
                self.by_path.get(&log.path).into_iter().flatten().map(|at| &self.jobs[*at]);
            let others = Vec::from_iter(others.filter(|other| other.id != facts.id));
            (log.doubt, log.is_another_job_s) = match doubt(log, facts, &others) {
                Some((doubt, is_strong)) => (Some(doubt), is_strong),
                None => (None, false),
            };
        }
    }
}

/// Why `log` may not be that of `job`, and whether it most likely is not. `others` have the same file.
fn doubt(log: &JobLog, job: &JobFacts, others: &[&JobFacts]) -> Option<(String, bool)> {
    let written = local_time(log.written?);
    if log.is_older_than(job) {
        return Some((format!("was last written at {written}, before the job began"), true));
    }
    if log.is_unique {
        return None;
    }
    // Slurm's times are whole seconds, so the number decides between jobs that start in the same one.
    let order = |job: &JobFacts| (job.started, job.number);
    let is_later = |other: &&&JobFacts| {
        job.ended.is_some() && other.started >= job.ended && order(other) > order(job)
    };
    if let Some(later) = others.iter().filter(is_later).max_by_key(|other| order(other)) {
        return Some((format!("was overwritten or added to by the later job {}", later.id), true));
    }
    let late = log.written_after(job);
    let ended_by_itself = matches!(job.state.ending(), Some(Ending::Completed | Ending::Failed));
    if late > SURELY_OUTSIDE || (late > LAST_LINE && ended_by_itself) {
        let doubt = format!(
            "was written at {written}, after the job's end: a later job may have overwritten it"
        );
        return Some((doubt, late > SURELY_OUTSIDE));
    }
    let overlaps = |other: &&&JobFacts| {
        other.ended.is_none_or(|end| Some(end) > job.started) || other.started == job.started
    };
    let beside = others.iter().find(overlaps)?;
    Some((
        format!(
            "is shared with job {}, whose lines may stand among or in place of its own",
            beside.id
        ),
        false,
    ))
}
