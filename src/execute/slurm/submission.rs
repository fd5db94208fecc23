//! Calls `sbatch` for a run, and reads later what came of it.
//!
//! Whenever sortie is killed, the job must still be found, and it is never submitted again. So
//! `sbatch` runs in its own session and writes straight to a file that only one caller can create,
//! the job notes its own id, and its comment holds the run's token.

use std::path::Path;
use std::time::Duration;

use crate::diagnostic::{Error, Result};
use crate::host::files;
use crate::job::names;
use crate::record::{Events, Run};
use crate::slurm::{Client, submitted_id};

const STATUS_LINE: &str = "sbatch ended with status ";
/// After these, the controller may have accepted the job although `sbatch` failed.
const DOUBTFUL: &[&str] = &[
    "timed out",
    "Zero Bytes were transmitted",
    "Unexpected message",
    "receive failure",
    "shutdown failure",
    "Connection reset",
    "Transport endpoint is not connected",
    "Insane message length",
    "missing socket",
];
/// For how long a submission without an answer may still turn up in the queue.
const IN_FLIGHT: Duration = Duration::from_secs(600);
/// `sbatch` is stopped well before that. Its own retries take two minutes.
const LONGEST_CALL: Duration = Duration::from_secs(280);

/// What `job.submit` says.
#[derive(Debug, Clone, PartialEq)]
pub enum Submission {
    NotTried,
    Accepted { id: String, cluster: Option<String> },
    Refused(String),
    Unanswered { recently: bool },
}

impl Submission {
    pub fn of(run: &Run, events: &Events) -> Self {
        let Ok(printed) = files::read_bytes(&run.submission_file(), 1 << 20) else {
            return Self::NotTried;
        };
        let printed = String::from_utf8_lossy(&printed);
        if let Some((id, cluster)) = submitted_id(&printed) {
            let is_outdated = events.earlier.jobs.iter().any(|earlier| earlier == id);
            let (id, cluster) = (id.to_owned(), cluster.map(str::to_owned));
            return if is_outdated { Self::NotTried } else { Self::Accepted { id, cluster } };
        }
        let ended = printed
            .rsplit_once(STATUS_LINE)
            .and_then(|(said, status)| Some((said, status.trim().parse().ok()?)));
        match ended {
            Some((said, 1..=127u8))
                if !said.trim().is_empty()
                    && !DOUBTFUL.iter().any(|words| said.contains(words)) =>
            {
                Self::Refused(said.to_owned())
            }
            _ => Self::Unanswered { recently: Self::age(run).is_none_or(|age| age <= IN_FLIGHT) },
        }
    }

    /// The time since `sbatch` was last heard from.
    pub fn age(run: &Run) -> Option<Duration> {
        let written = std::fs::metadata(run.submission_file()).ok()?.modified().ok()?;
        Some(written.elapsed().unwrap_or_default())
    }

    /// The job's id, from wherever it has been written down.
    pub fn id(&self, run: &Run, events: &Events) -> Option<String> {
        let recorded =
            run.record.outcome.scheduler_id.clone().filter(|id| !events.earlier.jobs.contains(id));
        match self {
            Self::Accepted { id, .. } => Some(id.clone()),
            Self::Unanswered { .. } | Self::Refused(_) => {
                recorded.or_else(|| events.attempts.first().map(|attempt| attempt.job.clone()))
            }
            Self::NotTried => recorded,
        }
    }

    /// Submits `run`, or its pack, with `options` beside those of its script.
    pub fn make(
        run: &Run,
        events: &Events,
        mut options: Vec<String>,
        client: &Client,
    ) -> Result<Self> {
        let (dir, script, output) = match &run.record.pack {
            Some(leader) => (leader.as_path(), names::PACK_SCRIPT, names::PACK_OUTPUT),
            None => (run.dir.as_path(), names::SCRIPT, names::OUTPUT),
        };
        options.extend(escaped(&dir.join(output)).map(|path| format!("--output={path}")));
        options.extend(client.cluster_option());
        // The shell makes the file, so that it exists only if sbatch is really started.
        let lines = format!(
            "set -C; exec >{} 2>&1 || exit; command -p timeout -s KILL {} sbatch --parsable \"$@\" {script}; \
             echo \"{STATUS_LINE}$?\"",
            names::SUBMISSION,
            LONGEST_CALL.as_secs()
        );
        let shell = client
            .command("bash")
            .args(["-c", &lines, "sortie"])
            .args(options)
            .stderr(std::process::Stdio::null());
        let has_ended =
            shell.dir(dir).in_own_session().status_within(client.timeout() * 2)?.is_some();
        match Self::of(run, events) {
            Self::NotTried if has_ended => {
                Err(Error::new(format!("cannot write in {}", dir.display()))
                    .hint("check the space and your quota there"))
            }
            Self::NotTried => Ok(Self::Unanswered { recently: true }),
            tried => Ok(tried),
        }
    }
}

/// Slurm reads `%` and `\` in the whole path of the output, also in the working folder's part.
/// One backslash switches `%` off.
fn escaped(output: &Path) -> Option<String> {
    let path = output.to_string_lossy();
    match (path.contains('\\'), path.contains('%')) {
        (true, _) => Some(path.replace('\\', r"\\")),
        (false, true) => Some(path.replace('%', "%%")),
        (false, false) => None,
    }
}
