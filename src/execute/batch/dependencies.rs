//! The conditions on which Slurm starts a job whose run depends on others.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;

use super::lookup::JobLookup;
use crate::diagnostic::Result;
use crate::execute::{Submission, pack};
use crate::record::{Run, RunState};
use crate::slurm::job_of_task;

/// How the runs stand that a job depends on.
pub enum Dependencies {
    /// The conditions as Slurm writes them, such as `afterok:7`.
    After(Vec<String>),
    NotSubmitted,
    Failed,
}

#[derive(Clone)]
enum Standing {
    Passed,
    Failed,
    NotSubmitted,
    /// It is one of `runs` runs in a pack's job, or in the array of the task `id`.
    Queued {
        id: String,
        runs: usize,
    },
}

/// The runs that the jobs of one sweep depend on. Each is read once.
#[derive(Default)]
pub struct EarlierRuns(HashMap<PathBuf, Standing>);

impl EarlierRuns {
    /// A pack whose runs depend on different ones waits until all of those have ended, however they do.
    pub fn of(&mut self, job: &Submission) -> Result<Dependencies> {
        let own = self.dependencies(&job.dependencies)?;
        let (Dependencies::After(_), Some(all)) = (&own, pack::waits_for(job)) else {
            return Ok(own);
        };
        let mut conditions = Vec::new();
        for folder in all.chunks(1).filter(|folder| folder[0].exists()) {
            match self.dependencies(folder)? {
                Dependencies::After(some) => conditions.extend(some),
                Dependencies::NotSubmitted => return Ok(Dependencies::NotSubmitted),
                Dependencies::Failed => {}
            }
        }
        Ok(Dependencies::After(Vec::from_iter(after_all(conditions.iter()))))
    }

    /// Those of the runs in `folders` that have passed are left out, since Slurm refuses to wait for a
    /// job that it has forgotten.
    pub fn dependencies(&mut self, folders: &[PathBuf]) -> Result<Dependencies> {
        let mut jobs: IndexMap<String, (usize, Vec<String>)> = IndexMap::new();
        for folder in folders {
            if !self.0.contains_key(folder) {
                self.0.insert(folder.clone(), standing(folder)?);
            }
            match self.0[folder].clone() {
                Standing::Passed => {}
                Standing::Failed => return Ok(Dependencies::Failed),
                Standing::NotSubmitted => return Ok(Dependencies::NotSubmitted),
                Standing::Queued { id, runs } => {
                    jobs.entry(job_of_task(&id).to_owned()).or_insert((runs, Vec::new())).1.push(id)
                }
            }
        }
        let condition = |(job, (runs, ids)): (String, (usize, Vec<String>))| match ids {
            _ if ids.len() >= runs => format!("afterok:{job}"),
            // A pack fails with any of its runs, so a job that needs only some checks them as it starts.
            _ if ids[0] == job => format!("afterany:{job}"),
            tasks => format!("afterok:{}", tasks.join(":")),
        };
        Ok(Dependencies::After(jobs.into_iter().map(condition).collect()))
    }
}

fn standing(folder: &Path) -> Result<Standing> {
    let earlier = Run::open(folder)?;
    let (record, job) = (&earlier.record, Submission::of_run(&earlier));
    let JobLookup { events, id, .. } = JobLookup::of(&job);
    let is_current = record.outcome.resumes == events.earlier.jobs.len();
    Ok(match (record.outcome.alone.as_ref().filter(|_| is_current), id) {
        (Some(alone), _)
            if alone.state == RunState::Passed && earlier.state() != RunState::Failed =>
        {
            Standing::Passed
        }
        (Some(_), _) => Standing::Failed,
        (None, Some(id)) if record.pack.is_some() => {
            Standing::Queued { id, runs: record.sweep_size }
        }
        (None, Some(id)) => Standing::Queued { id, runs: events.claim.map_or(1, |it| it.runs) },
        (None, None) => Standing::NotSubmitted,
    })
}

/// The condition that all the jobs have ended which any of `conditions` names.
pub fn after_all<'a>(conditions: impl Iterator<Item = &'a String>) -> Option<String> {
    let jobs = conditions.flat_map(|condition| condition.split(':').skip(1)).map(job_of_task);
    let jobs = Vec::from_iter(indexmap::IndexSet::<_>::from_iter(jobs));
    (!jobs.is_empty()).then(|| format!("afterany:{}", jobs.join(":")))
}

/// `conditions`, and those that the user has given `job`, as one value.
pub fn joined(job: &Submission, conditions: &[String]) -> String {
    let all = conditions.iter().map(String::as_str).chain(job.request.option("dependency"));
    Vec::from_iter(all).join(",")
}

/// The options for `sbatch` that make `job` wait for `conditions`.
pub fn options(job: &Submission, conditions: &[String]) -> Vec<String> {
    match conditions {
        [] => Vec::new(),
        _ => vec![
            format!("--dependency={}", joined(job, conditions)),
            "--kill-on-invalid-dep=yes".into(),
        ],
    }
}
