//! `job.events`: lines of `TIME JOB RESTARTS OUTPUT-BYTES EVENT DETAIL`, appended by the job
//! script (see `job::script`) and, with `-` for the job, by sortie.

use std::ops::Range;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;

use super::{Abort, Claim, Ending, FileParts, ScriptReport, ScriptSeen};
use crate::diagnostic::text::one_line;
use crate::diagnostic::{OkOrLog, Result};
use crate::host::{Digest, files};
use crate::job::names;
use crate::slurm::JobState;

const SIZE_LIMIT: u64 = 64 << 20;
pub const FULL_AT_END: &str =
    "the disk or quota was full as it ended, so its output may be cut short";

/// What a run's events say. All but `earlier` and `length` describe the time since it was last resumed.
#[derive(Debug, Default)]
pub struct Events {
    pub attempts: Vec<Attempt>,
    pub cancel_requested: bool,
    /// The run is to be submitted later.
    pub deferred: bool,
    /// A try to submit it has had to wait.
    pub held_back: bool,
    /// This outlasts a resume unless that releases it, since its `sbatch` may have come in between.
    pub claim: Option<Claim>,
    ending: Option<Ending>,
    pub earlier: BeforeResume,
    /// When the run was last resumed, in seconds since 1970.
    pub resumed_at: Option<u64>,
    pub length: u64,
    /// How often its record has been given other terms.
    pub revisions: usize,
    /// The file of `sbatch`'s answer, for a task that was resumed apart from the rest of its array.
    answer_file: Option<String>,
}

/// What happened before the run was last resumed.
#[derive(Debug, Default)]
pub struct BeforeResume {
    pub attempts: Vec<Attempt>,
    /// The scheduler's id, or `-`, for each time that the run was resumed.
    pub jobs: Vec<String>,
}

/// One start of the job script.
#[derive(Debug, Default, Clone)]
pub struct Attempt {
    pub job: String,
    /// The number that Slurm's messages give the job. It differs from `job` for an array's task.
    pub job_number: String,
    restarts: String,
    pub host: String,
    /// From its first event to its last, in seconds since 1970.
    pub time: Range<u64>,
    /// From its first event to its last, in bytes of the job's output.
    pub output: Range<u64>,
    /// The output of the command alone.
    pub command_output: Range<u64>,
    /// The part of the script that it reached last.
    pub stage: String,
    /// Where the output of that part starts.
    stage_start: u64,
    /// From the start of the command to its end, in seconds since 1970.
    pub command_time: Range<u64>,
    /// The script ran to its last line.
    pub finished: bool,
    pub signalled: bool,
    /// The script got the recipe's `signal`.
    pub warned: bool,
    pub status: Option<i32>,
    pub slurm: Option<JobAtExit>,
    /// A digest of the checkpoint that it started from.
    pub checkpoint: Option<String>,
    /// It ran the recipe's `restart` in place of its `command`.
    pub restarted: bool,
    /// How much output there was when it first got a signal.
    pub output_at_signal: Option<u64>,
    /// Why it did not run its command: a run that it depends on did not pass.
    pub unmet: Option<String>,
    /// Why no attempt follows it.
    pub last_because: Option<String>,
    /// The value of the metric of `until` as its command ended.
    pub reached: Option<String>,
    /// Its command ended short of the goal of `until`, so that `after` did not run.
    pub is_short: bool,
    /// The job failed itself on purpose, to stop those that depend on it.
    pub rejected: bool,
    /// An input that the job before it did not write.
    pub missing_input: Option<String>,
    /// What it found to be no longer as it was submitted.
    pub changed: Option<String>,
    /// A digest of the data that the jobs before it wrote, as it started.
    pub awaited_data: Option<String>,
    /// The digests of the inputs that the jobs before it wrote, by their names.
    pub awaited_inputs: IndexMap<String, String>,
    /// Why its output cannot be trusted.
    pub output_problem: Option<String>,
    /// The part of each metric's file that it wrote, or `None` if no monitor has examined them.
    pub files: Option<FileParts>,
    /// A call of `MPI_Abort` that the output may not show.
    pub abort: Option<Abort>,
    /// The status of what was running when a signal stopped the work.
    pub status_when_stopped: Option<i32>,
    /// The modules that it loaded on the compute node.
    pub modules: Option<Vec<String>>,
    /// An earlier attempt was still running after this one had begun.
    pub overlapped: bool,
    /// How much output there was when `stop_if_idle` ended it.
    pub output_when_idle: Option<u64>,
    /// What the monitor of a person's own script has reported.
    pub script: Option<Box<ScriptReport>>,
}

/// What Slurm said of the job as the script ended.
#[derive(Debug, Clone)]
pub struct JobAtExit {
    state: JobState,
    hit_time_limit: bool,
    pub was_preempted: bool,
}

impl JobAtExit {
    /// Reads the job's state, its reason, and the time of preemption, which is a word if there was none.
    fn parse(words: &[&str]) -> Option<Self> {
        Some(Self {
            state: JobState::parse(words.first()?),
            hit_time_limit: words.get(1) == Some(&crate::slurm::TIME_LIMIT_REASON),
            was_preempted: words
                .get(2)
                .is_some_and(|time| time.starts_with(|c: char| c.is_ascii_digit())),
        })
    }
}

/// An event that sortie itself appends, as opposed to those of the job script.
pub enum Note<'a> {
    Cancel,
    Deferred,
    Claimed(&'a Claim),
    /// The claim of this name is over.
    Released(&'a str),
    /// The run is resumed. This holds the scheduler's id for the job that has ended and, for an array's
    /// task, the name of the file for `sbatch`'s next answer.
    Resumed(Option<&'a str>, Option<&'a str>),
    /// How a job that sortie supervised has ended.
    Ended(&'a Ending),
    Checkpoint(&'a str),
    Unmet(&'a str),
    Last(&'a str),
    /// The record has been given other terms, for the time with this number, and perhaps other code.
    Revised(usize, bool),
    Reached(&'a str),
    Short,
    Changed(&'a str),
    AwaitedData(&'a str),
    /// A digest, and the name of its input.
    Input(&'a str),
    Rejected,
    /// `stop_if_idle` is ending the attempt, which has so many bytes of output.
    Idle(u64),
    Files(&'a FileParts),
    Aborted(&'a Abort),
}

impl Note<'_> {
    pub fn append(&self, dir: &Path) -> Result<()> {
        let (event, detail): (_, &str) = match *self {
            Self::Cancel => ("cancel", ""),
            Self::Deferred => ("deferred", ""),
            Self::Claimed(claim) => ("claimed", &claim.to_string()),
            Self::Released(name) => ("released", name),
            Self::Resumed(job, answer) => {
                ("resumed", &format!("{} {}", job.unwrap_or("-"), answer.unwrap_or_default()))
            }
            Self::Ended(ending) => ("ended", ending.as_slurm_state()),
            Self::Checkpoint(digest) => ("checkpoint", digest),
            Self::Unmet(why) => ("unmet", why),
            Self::Last(why) => ("last", why),
            Self::Reached(value) => ("reached", value),
            Self::Revised(number, is_rebuilt) => {
                ("revised", &format!("{number} {}", if is_rebuilt { "rebuilt" } else { "" }))
            }
            Self::Short => ("short", ""),
            Self::Changed(what) => ("changed", what),
            Self::AwaitedData(digest) => ("data", digest),
            Self::Input(digest) => ("input", digest),
            Self::Rejected => ("rejected", ""),
            Self::Idle(output) => ("idle", &output.to_string()),
            Self::Files(parts) => ("files", &parts.to_string()),
            Self::Aborted(abort) => ("aborted", &abort.as_note()),
        };
        let now = jiff::Timestamp::now().as_second();
        let line = format!("{now} - 0 0 {event} {}", one_line(detail));
        let appended = files::append_line(&dir.join(names::EVENTS), line.trim_end());
        super::mark_changed(dir);
        appended
    }
}

/// Appends the events of an attempt of a person's own script, as a recipe's `job.sh` does for its own.
#[derive(Clone)]
pub struct AttemptNotes {
    dir: PathBuf,
    /// The job's id and the number of its restarts.
    attempt: String,
}

impl AttemptNotes {
    pub fn new(dir: &Path, job: &str, restarts: &str) -> Self {
        Self { dir: dir.to_owned(), attempt: format!("{job} {restarts}") }
    }

    /// An event that cannot be written must not stop the script. The run then cannot pass.
    pub fn append(&self, event: &str, detail: &str) {
        let written = self.dir.join(names::OUTPUT).metadata().map_or(0, |file| file.len());
        let now = jiff::Timestamp::now().as_second();
        let line =
            format!("{now} {} {written} {event} {}", self.attempt, detail.replace('\n', " "));
        files::append_line(&self.dir.join(names::EVENTS), line.trim_end()).ok_or_log();
        if event == "started" {
            super::mark_changed(&self.dir);
        }
    }

    pub fn report(&self, seen: ScriptSeen) {
        self.append("script", &ScriptReport { seen, ..ScriptReport::default() }.as_word());
    }
}

impl Attempt {
    /// Whether Slurm was already ending the job as the script ended.
    pub fn was_being_ended(&self) -> bool {
        self.slurm.as_ref().is_some_and(|job| !job.state.is_undisturbed())
    }

    /// Whether it began since the Slurm job of `environment` last started.
    pub fn is_of_this_start(&self, environment: &crate::host::Environment) -> bool {
        self.restarts == environment.get(crate::slurm::variable::RESTART_COUNT).unwrap_or("0")
    }

    /// Whether it found a checkpoint as it started.
    pub fn went_on(&self) -> bool {
        self.restarted
            || self.checkpoint.as_ref().is_some_and(|it| *it != Digest::default().short())
    }

    pub fn last_stage_output(&self) -> Range<u64> {
        self.stage_start..self.output.end
    }

    pub fn ended_by_itself(&self) -> bool {
        self.status.is_some() && !self.signalled && !self.was_being_ended() && !self.warned
    }

    /// Whether it stopped itself short of its goal, and nothing says that no attempt follows.
    pub fn expects_another(&self) -> bool {
        self.is_short && self.last_because.is_none() && self.status == Some(0) && !self.rejected
    }

    /// Whether it got the recipe's `signal`, and its command succeeded all the same.
    pub fn succeeded_after_warning(&self) -> bool {
        let has_succeeded = match self.stage.as_str() {
            "command" => self.finished || self.status_when_stopped == Some(0),
            stage => stage == "after" || (stage == "check" && self.command_time.start > 0),
        };
        self.warned
            && has_succeeded
            && self.status.is_some()
            && !self.signalled
            && !self.was_being_ended()
    }

    pub fn ran_out_of_time(&self) -> bool {
        self.slurm.as_ref().is_some_and(|job| job.hit_time_limit)
            || (self.warned && !self.was_being_ended())
    }
}

impl Events {
    /// A file that cannot be read counts as empty. That is safe, since a run with no attempt never passes.
    pub fn read(dir: &Path) -> Self {
        let file = dir.join(names::EVENTS);
        match files::read_growing(&file, SIZE_LIMIT) {
            Err(_) if matches!(file.try_exists(), Ok(false)) => Self::default(),
            read => Self::parse(&read.ok_or_log().unwrap_or_default()),
        }
    }

    /// How the supervisor saw the run end, unless the Slurm job around it was ending, which then decides.
    pub fn ending(&self) -> Option<&Ending> {
        self.ending.as_ref().filter(|_| !self.attempts.last().is_some_and(Attempt::was_being_ended))
    }

    /// The name of the file that holds `sbatch`'s answer for the run's present job.
    pub fn answer_file(&self) -> &str {
        self.answer_file.as_deref().unwrap_or(names::SUBMISSION)
    }

    /// Every attempt in order, also those from before the run was resumed.
    pub fn all_attempts(&self) -> impl DoubleEndedIterator<Item = &Attempt> {
        self.earlier.attempts.iter().chain(&self.attempts)
    }

    pub fn started(&self) -> u32 {
        (self.earlier.attempts.len() + self.attempts.len()) as u32
    }

    /// Drops the attempts of other jobs, such as one that a person submitted from this folder.
    pub fn of_job(mut self, id: Option<&str>) -> Self {
        self.attempts.retain(|attempt| id.is_none_or(|id| attempt.job == id));
        self
    }

    pub fn parse(bytes: &[u8]) -> Self {
        let mut events = Self::default();
        // A line without its ending is still being written, or was cut by a full disk.
        let text = String::from_utf8_lossy(bytes);
        for line in text.split_inclusive('\n').filter(|line| line.ends_with('\n')) {
            events.add(&line.split_whitespace().collect::<Vec<_>>());
        }
        Self { length: bytes.len() as u64, ..events }
    }

    fn add(&mut self, fields: &[&str]) -> Option<()> {
        let [time, job, restarts, bytes, event, detail @ ..] = fields else { return None };
        if *job == "-" {
            return self.add_note(time.parse().ok(), event, detail.join(" "));
        }
        let (time, bytes): (u64, u64) = (time.parse().ok()?, bytes.parse().ok()?);
        let first = detail.first().copied().unwrap_or_default();
        if *event == "started" {
            self.ending = None;
            self.attempts.push(Attempt {
                job: job.to_string(),
                job_number: detail.get(1).unwrap_or(job).to_string(),
                restarts: restarts.to_string(),
                host: first.to_owned(),
                time: time..time,
                output: bytes..bytes,
                ..Attempt::default()
            });
        }
        // A script that outlived its node can still write after the next attempt has begun.
        if let Some(last) = self.attempts.last_mut() {
            last.overlapped |= last.job == *job && last.restarts != *restarts;
        }
        let attempt =
            self.attempts.iter_mut().rfind(|it| it.job == *job && it.restarts == *restarts)?;
        attempt.time.end = time;
        attempt.output.end = bytes;
        if attempt.stage == "command" && !attempt.finished {
            (attempt.command_output.end, attempt.command_time.end) = (bytes, time);
        }
        if ["signalled", "warned"].contains(event) {
            attempt.output_at_signal.get_or_insert(bytes);
        }
        match *event {
            "restart" => attempt.restarted = true,
            "stage" => {
                (attempt.stage, attempt.stage_start) = (first.to_owned(), bytes);
                if first == "command" {
                    (attempt.command_output, attempt.command_time) = (bytes..bytes, time..time);
                }
            }
            "modules" => attempt.modules = Some(crate::modules::names_in(first)),
            "script" => {
                attempt.script.get_or_insert_default().add(serde_json::from_str(first).ok()?)
            }
            "finished" => attempt.finished = true,
            "signalled" => attempt.signalled = true,
            "missing" => attempt.missing_input = Some(detail.join(" ")),
            "full" => attempt.output_problem = Some(FULL_AT_END.into()),
            "stopped" => attempt.status_when_stopped = first.parse().ok(),
            "warned" => attempt.warned = true,
            "exited" => {
                attempt.status = first.parse().ok();
                let words =
                    detail.get(1..).map(|words| words.join(" ")).filter(|it| !it.is_empty());
                attempt.output_problem = words.or(attempt.output_problem.take());
            }
            "slurm" => attempt.slurm = JobAtExit::parse(detail),
            _ => {}
        }
        Some(())
    }

    fn add_note(&mut self, time: Option<u64>, event: &str, detail: String) -> Option<()> {
        match event {
            "cancel" => self.cancel_requested = true,
            "deferred" => (self.deferred, self.held_back) = (true, true),
            "claimed" => self.claim = Claim::parse(&detail),
            "released" => self.claim = self.claim.take().filter(|claim| claim.name != detail),
            "ended" => self.ending = JobState::parse(&detail).ending(),
            "resumed" => {
                let Self { mut earlier, attempts, claim, revisions, .. } = std::mem::take(self);
                earlier.attempts.extend(attempts);
                let (job, answer_file) = detail.split_once(' ').unzip();
                let answer_file = answer_file.filter(|it| !it.contains('/')).map(str::to_owned);
                earlier.jobs.push(job.unwrap_or(&detail).to_owned());
                *self = Self {
                    earlier,
                    answer_file,
                    claim,
                    revisions,
                    resumed_at: time,
                    deferred: true,
                    ..Self::default()
                };
            }
            "checkpoint" => self.attempts.last_mut()?.checkpoint = Some(detail),
            "unmet" => self.attempts.last_mut()?.unmet = Some(detail),
            "last" => self.attempts.last_mut()?.last_because = Some(detail),
            "reached" => self.attempts.last_mut()?.reached = Some(detail),
            "revised" => self.revisions = detail.split(' ').next()?.parse().ok()?,
            "short" => self.attempts.last_mut()?.is_short = true,
            "changed" => self.attempts.last_mut()?.changed = Some(detail),
            "data" => self.attempts.last_mut()?.awaited_data = Some(detail),
            "input" => {
                let (digest, name) = detail.split_once(' ')?;
                self.attempts.last_mut()?.awaited_inputs.insert(name.into(), digest.into());
            }
            "files" => self.attempts.last_mut()?.files = Some(FileParts::parse(&detail)),
            "aborted" => self.attempts.last_mut()?.abort = Some(Abort::from_note(&detail)),
            "rejected" => self.attempts.last_mut()?.rejected = true,
            "idle" => self.attempts.last_mut()?.output_when_idle = detail.parse().ok(),
            _ => {}
        }
        Some(())
    }
}
