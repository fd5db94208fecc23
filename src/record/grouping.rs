//! What a run's record and events say of the job arrays that it is submitted in.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Run, RunState};
use crate::diagnostic::OkOrLog;
use crate::host::{files, is_token};
use crate::job::names;

/// A run with this is submitted together with the others of its sweep that ask Slurm for the same.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Grouping {
    /// The sweep's own folder, with the script of each array and the answer of each `sbatch`.
    pub folder: PathBuf,
    /// Runs share an array only if they have the same number here. A run with none gets a plain job.
    pub round: Option<u32>,
}

/// The call of `sbatch` that has taken a run on. It is noted before the call, and no other may then.
#[derive(Debug, Clone, PartialEq)]
pub struct Claim {
    /// The token that names the call's files in the sweep's folder.
    pub name: String,
    /// The run's number in the array, unless the call is for a plain job.
    pub task: Option<u32>,
    /// How many runs the call is for.
    pub runs: usize,
}

impl Claim {
    pub(super) fn parse(note: &str) -> Option<Self> {
        let [name, task, runs] = Vec::from_iter(note.split(' '))[..] else { return None };
        let name = is_token(name).then(|| name.to_owned())?;
        Some(Self { name, task: task.parse().ok(), runs: runs.parse().ok()? })
    }
}

impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let task = self.task.map_or("-".into(), |task| task.to_string());
        write!(f, "{} {task} {}", self.name, self.runs)
    }
}

impl Run {
    /// The file `name` of its call, which is the recipe or the patch. Until a run of an array first
    /// leaves the queue, that lies in the sweep's folder, so that a waiting run is few files.
    pub fn file_of_call(&self, name: &str) -> PathBuf {
        let outcome = &self.record.outcome;
        let is_new = outcome.state == RunState::Pending && outcome.resumes == 0;
        let (own, grouping) = (self.dir.join(name), self.record.grouping.as_ref());
        grouping.filter(|_| is_new && !own.exists()).map_or(own, |it| it.folder.join(name))
    }

    /// Puts the files of its call in its own folder.
    pub fn take_files_of_call(&self) {
        for name in [names::RECIPE, names::CHANGES] {
            let (shared, own) = (self.file_of_call(name), self.dir.join(name));
            if shared != own && shared.exists() && self.is_where_it_was_made() {
                files::link_or_copy(&shared, &own).ok_or_log();
            }
        }
    }
}
