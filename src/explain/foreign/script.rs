//! Finds a foreign job's script: Slurm's own copy, or else the file that was submitted.

use std::collections::HashMap;
use std::path::PathBuf;

use jiff::Timestamp;

use crate::diagnostic::OkOrLog;
use crate::host::files;
use crate::slurm::{Inquiry, JobFacts};

/// Each stored script takes a call to Slurm. The tasks of an array share theirs.
const MOST_ASKED: usize = 20;
/// This is the most that Slurm takes by default.
const LARGEST_SCRIPT: u64 = 4 << 20;

/// The script of a foreign job.
#[derive(Debug, Clone)]
pub struct JobScript {
    pub text: String,
    pub source: ScriptSource,
    /// The file that was submitted, if it is still there.
    pub file: Option<PathBuf>,
    /// Whether that file differs from Slurm's copy or, without one, is newer than the job.
    pub is_edited: bool,
}

/// Where the text of a script was found.
#[derive(Debug, Clone, PartialEq)]
pub enum ScriptSource {
    /// Slurm's copy, which this command prints.
    Stored(String),
    /// The file as it is now, which may not be what the job ran.
    File,
}

impl JobScript {
    /// Whether the text is what the job ran, as far as anything tells.
    pub fn is_as_submitted(&self) -> bool {
        self.source != ScriptSource::File || !self.is_edited
    }
}

/// The scripts that have been looked for, by the number of their job or array.
#[derive(Default)]
pub struct Scripts(HashMap<u32, Option<JobScript>>);

impl Scripts {
    /// The error says why there is none, unless the job has no script.
    pub fn of(&mut self, job: &JobFacts, inquiry: &Inquiry) -> Result<JobScript, Option<String>> {
        if !job.is_batch {
            return Err(None);
        }
        let may_ask = self.0.len() < MOST_ASKED;
        let script = self
            .0
            .entry(job.id.number)
            .or_insert_with(|| find(job, may_ask.then(|| inquiry.stored_script(job)).flatten()));
        let in_slurm = match may_ask {
            false => "Slurm is asked for it when fewer jobs are named",
            true if inquiry.queue_error.is_some() => "the controller does not answer",
            true if job.uid != Some(rustix::process::getuid().as_raw()) => {
                "Slurm has not kept it, or shows it only to its owner"
            }
            true => "Slurm has not kept it",
        };
        let why =
            || format!("its script is not known: {in_slurm}, and no file of it can be read here");
        script.clone().ok_or_else(|| Some(why()))
    }
}

/// The script as its file has it now, without a call to Slurm.
pub fn in_file(job: &JobFacts) -> Option<JobScript> {
    find(job, None)
}

fn find(job: &JobFacts, stored: Option<(String, String)>) -> Option<JobScript> {
    let read = |path: PathBuf| {
        let bytes =
            path.is_file().then(|| files::read_bytes(&path, LARGEST_SCRIPT).ok_or_log())??;
        bytes.starts_with(b"#!").then(|| (String::from_utf8_lossy(&bytes).into_owned(), path))
    };
    let (in_file, file) = job.script_candidates().into_iter().find_map(read).unzip();
    Some(match stored {
        Some((text, command)) => JobScript {
            is_edited: in_file.is_some_and(|now| now.trim_end() != text.trim_end()),
            text,
            source: ScriptSource::Stored(command),
            file,
        },
        None => {
            let written = file.as_ref()?.metadata().and_then(|file| file.modified()).ok_or_log();
            let written = written.and_then(|time| Timestamp::try_from(time).ok());
            let is_edited = written
                .zip(job.submitted)
                .is_some_and(|(file, job)| file.as_second() > job.as_second());
            JobScript { text: in_file?, source: ScriptSource::File, file, is_edited }
        }
    })
}
