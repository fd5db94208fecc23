//! `job.events`: lines of `TIME JOB RESTARTS OUTPUT-BYTES EVENT DETAIL`, appended by the job
//! script (see `job::script`) and, with `-` for the job, by sortie.

use std::ops::Range;
use std::path::Path;

use super::Ending;
use crate::diagnostic::Result;
use crate::host::files;
use crate::job::names;

const SIZE_LIMIT: u64 = 64 << 20;

#[derive(Debug, Default)]
pub struct Events {
    pub attempts: Vec<Attempt>,
    pub cancel_requested: bool,
    /// How it ended, for a job that sortie itself supervised.
    pub ending: Option<Ending>,
    pub length: u64,
}

/// One start of the job script.
#[derive(Debug, Default, Clone)]
pub struct Attempt {
    pub job: String,
    restarts: String,
    pub host: String,
    /// From its first event to its last, in seconds since 1970.
    pub time: Range<u64>,
    /// The same, in bytes of the job's output.
    pub output: Range<u64>,
    /// The output of the command alone.
    pub command_output: Range<u64>,
    /// The part of the script that it reached last.
    pub stage: String,
    /// The script ran to its last line.
    pub finished: bool,
    pub signalled: bool,
    pub status: Option<i32>,
    /// Slurm's state, reason and time of preemption as the script ended.
    pub slurm: Vec<String>,
}

impl Events {
    pub fn read(dir: &Path) -> Self {
        Self::parse(&files::read_bytes(&dir.join(names::EVENTS), SIZE_LIMIT).unwrap_or_default())
    }

    pub fn note_cancel_request(dir: &Path) -> Result<()> {
        Self::append(dir, "cancel")
    }

    pub fn note_ending(dir: &Path, ending: &Ending) -> Result<()> {
        Self::append(dir, &format!("ended {}", ending.as_slurm_state()))
    }

    fn append(dir: &Path, event: &str) -> Result<()> {
        files::append_line(
            &dir.join(names::EVENTS),
            &format!("{} - 0 0 {event}", jiff::Timestamp::now().as_second()),
        )
    }

    /// Drops the attempts of other jobs, such as one that a person submitted from this folder.
    pub fn of_job(mut self, id: Option<&str>) -> Self {
        self.attempts.retain(|attempt| id.is_none_or(|id| attempt.job == id));
        self
    }

    pub(super) fn parse(bytes: &[u8]) -> Self {
        let mut events = Self { length: bytes.len() as u64, ..Self::default() };
        // A line without its ending is still being written, or was cut by a full disk.
        for line in
            String::from_utf8_lossy(bytes).split_inclusive('\n').filter(|line| line.ends_with('\n'))
        {
            events.add(&line.split_whitespace().collect::<Vec<_>>());
        }
        events
    }

    fn add(&mut self, fields: &[&str]) -> Option<()> {
        let [time, job, restarts, bytes, event, detail @ ..] = fields else { return None };
        let (time, bytes): (u64, u64) = (time.parse().ok()?, bytes.parse().ok()?);
        let first = detail.first().copied().unwrap_or_default();
        match *event {
            "cancel" => self.cancel_requested = true,
            "ended" => self.ending = Ending::from_slurm_state(first),
            "started" => self.attempts.push(Attempt {
                job: job.to_string(),
                restarts: restarts.to_string(),
                host: first.to_owned(),
                time: time..time,
                output: bytes..bytes,
                ..Attempt::default()
            }),
            _ => {}
        }
        // A script that outlived its node can still write after the next attempt has begun.
        let attempt = self
            .attempts
            .iter_mut()
            .rfind(|attempt| attempt.job == *job && attempt.restarts == *restarts)?;
        attempt.time.end = time;
        attempt.output.end = bytes;
        if attempt.stage == "command" && !attempt.finished {
            attempt.command_output.end = bytes;
        }
        match *event {
            "stage" => {
                attempt.stage = first.to_owned();
                if first == "command" {
                    attempt.command_output = bytes..bytes;
                }
            }
            "finished" => attempt.finished = true,
            "signalled" => attempt.signalled = true,
            "exited" => attempt.status = first.parse().ok(),
            "slurm" => attempt.slurm = detail.iter().map(|word| word.to_string()).collect(),
            _ => {}
        }
        Some(())
    }
}
