//! What is stored of a run of a person's own batch script, and what its job reports.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Provenance, Run};
use crate::diagnostic::Result;
use crate::host::files;
use crate::job::names;
use crate::recipe::Scalar;

/// The script that a run ran in place of a recipe's job.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct OwnScript {
    /// Where the user has it.
    pub path: PathBuf,
    /// The SHA-256 of the copy in the run's folder.
    pub digest: String,
    /// The folder in which the job starts.
    pub folder: PathBuf,
    /// The folder of the run that holds the files of the submission: this one, or its array's first.
    pub leader: PathBuf,
    /// Its number in its array.
    pub task: Option<u32>,
    /// The options for `sbatch` that `resume` has added to those of the call.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub options: Vec<String>,
}

/// The contents of `job.call`: how `sbatch` is called. It may hold secrets, so only its owner reads it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ScriptCall {
    /// The folder that the job is submitted from.
    pub folder: PathBuf,
    pub options: Vec<String>,
    /// The link to `job.sh` that `sbatch` is given. It has the script's name, which becomes the job's.
    pub link: PathBuf,
    pub arguments: Vec<String>,
    /// The variables that set options.
    pub variables: IndexMap<String, String>,
    /// The value of `--array`.
    pub array: Option<String>,
    /// The top of the git repository whose commit is recorded.
    pub repository: Option<PathBuf>,
    /// The script's own failures fail the run only through its exit status.
    pub allows_hidden_failure: bool,
}

impl ScriptCall {
    pub fn read(leader: &Path) -> Result<Self> {
        files::read_json(&leader.join(names::CALL))
    }
}

/// A program that a script has started, or the code or the image that it was given.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ProgramUsed {
    pub path: PathBuf,
    /// Its SHA-256, or for a very large file a digest of its size and time.
    pub digest: Option<String>,
}

/// The metrics of an attempt. Its job reads them, since a later job may replace the user's files.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Measured {
    pub values: IndexMap<String, Scalar>,
    pub failures: Vec<String>,
}

/// What the monitor has seen of one attempt. Each of its events holds a part.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ScriptSeen {
    /// The files that Slurm writes the output to.
    pub outputs: Vec<PathBuf>,
    pub programs: Vec<ProgramUsed>,
    /// The small files that the script has read or given to a launch, and that the job has left as they were.
    pub inputs: Vec<ProgramUsed>,
    /// The ids of the jobs that the script has submitted.
    pub submitted: Vec<String>,
    /// The first failure that the script has not dealt with.
    pub failure: Option<String>,
    /// The file that the failed launch wrote its errors to, if that is not among `outputs`.
    pub failure_log: Option<PathBuf>,
    /// Where in `job.out` the output of that launch starts.
    pub failure_start: Option<u64>,
    /// The last few things that went wrong and fail no run, such as a failed `cp`.
    pub overlooked: Vec<String>,
    /// The last few failures that the script has dealt with.
    pub handled: Vec<String>,
    /// Slurm's and MPI's messages of a failure may be about launches that the script has dealt with.
    pub expects_failures: bool,
    /// The user has allowed the rule `hidden-failure`.
    pub allows_failures: bool,
    /// Why the script's commands could not be seen one by one.
    pub unwatched: Option<String>,
}

/// The detail of the event `script`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ScriptReport {
    pub seen: ScriptSeen,
    /// The code as it was when the attempt started.
    pub source: Option<Provenance>,
    pub nodes: Option<u32>,
    pub measured: Option<Measured>,
    /// The script has ended, and this holds all its failures.
    pub is_complete: bool,
}

impl ScriptReport {
    pub(super) fn add(&mut self, later: Self) {
        let (own, Self { seen, source, nodes, measured, is_complete }) = (&mut self.seen, later);
        own.outputs.extend(seen.outputs);
        own.programs.extend(seen.programs);
        own.inputs.extend(seen.inputs);
        own.overlooked.extend(seen.overlooked);
        own.failure_start = own.failure_start.or(seen.failure_start);
        own.submitted.extend(seen.submitted);
        own.handled.extend(seen.handled);
        own.expects_failures |= seen.expects_failures;
        own.allows_failures |= seen.allows_failures;
        own.failure = own.failure.take().or(seen.failure);
        own.failure_log = own.failure_log.take().or(seen.failure_log);
        own.unwatched = own.unwatched.take().or(seen.unwatched);
        self.source = self.source.take().or(source);
        self.is_complete |= is_complete;
        self.nodes = self.nodes.or(nodes);
        self.measured = self.measured.take().or(measured);
    }

    /// The report as one word of an event. Compact JSON has white space only inside its strings.
    pub fn as_word(&self) -> String {
        let mut json = serde_json::to_value(self).unwrap_or_default();
        drop_empty(&mut json["seen"]);
        drop_empty(&mut json);
        let escaped = |c: char| match c.is_whitespace() {
            true => format!("\\u{:04x}", c as u32),
            false => c.to_string(),
        };
        json.to_string().chars().map(escaped).collect()
    }
}

/// Removes the keys of `object` that have their default value.
fn drop_empty(object: &mut Value) {
    let is_empty =
        |it: &Value| it.is_null() || *it == false || *it == json!([]) || *it == json!({});
    object.as_object_mut().into_iter().for_each(|keys| keys.retain(|_, value| !is_empty(value)));
}

impl Run {
    /// The folder that the job works in, and that the files of its metrics start from.
    pub fn work_folder(&self) -> &Path {
        self.record.script.as_ref().map_or(&self.dir, |script| &script.folder)
    }

    /// What a person should know of a script's run beside its verdict.
    pub fn remarks_on_script(&self) -> Vec<String> {
        let Some(seen) = &self.record.outcome.seen else { return Vec::new() };
        let reason = self.record.outcome.reason.as_deref().unwrap_or_default();
        let handled = seen
            .handled
            .iter()
            .filter(|it| !reason.contains(*it))
            .map(|it| format!("the script dealt with this itself: {it}"));
        let unwatched = seen.unwatched.iter().map(|why| {
            format!("only its exit status and its Slurm steps were judged, since {why}")
        });
        let submitted = (!seen.submitted.is_empty()).then(|| {
            let ids = crate::diagnostic::text::shortened(&seen.submitted.join(" "), Scalar::BRIEF);
            format!("it submitted further jobs; see `sortie status {ids}`")
        });
        let overlooked = seen.overlooked.iter().map(|it| format!("look at this too: {it}"));
        let way_out = seen
            .failure
            .as_ref()
            .filter(|it| reason == *it && it.contains(" failed with "))
            .map(|_| "if that failure is meant, put `|| true` after the command".to_owned());
        way_out
            .into_iter()
            .chain(handled)
            .chain(overlooked)
            .chain(unwatched)
            .chain(submitted)
            .collect()
    }
}

impl super::Record {
    /// The gist of `Run::remarks_on_script`, for a table.
    pub fn brief_remarks_on_script(&self) -> Vec<String> {
        let Some(seen) = &self.outcome.seen else { return Vec::new() };
        let submitted = seen.submitted.last().map(|id| format!("submitted job {id}"));
        let handled = (!seen.handled.is_empty()).then(|| "the script dealt with a failure".into());
        let overlooked =
            (!seen.overlooked.is_empty()).then(|| format!("see `sortie status {}`", self.id));
        [handled, submitted, overlooked].into_iter().flatten().collect()
    }
}
