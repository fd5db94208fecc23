//! `at_once` across the jobs of a sweep, where Slurm's own limit holds within one array only.
//!
//! The sweep has `at_once` lanes. Each call of `sbatch` takes the next ones in turn, as many as it may
//! run at a time, and its job waits for all the earlier jobs in those.

use std::path::Path;

use super::lookup::{IN_FLIGHT, NEW, age_of};
use crate::diagnostic::Result;
use crate::execute::submission::answer_of_claim;
use crate::host::files;
use crate::slurm::{QueuedJob, SbatchAnswer, job_of_task};

/// Each line has the name of a call, its first lane and its number of lanes.
const FILE: &str = "lanes";

/// The lanes of one call.
pub struct Lanes {
    first: u32,
    pub count: u32,
    /// The jobs that must end first.
    pub earlier: Vec<String>,
}

impl Lanes {
    /// The lanes for the next `runs` runs of the sweep with `folder`. Returns `None` while the id of a
    /// job in them is unknown. `queue` has the jobs that have not ended, if Slurm has answered.
    pub fn next(
        folder: &Path,
        at_once: u32,
        runs: usize,
        queue: Option<&[QueuedJob]>,
    ) -> Result<Option<Self>> {
        let file = folder.join(FILE);
        let text = if file.try_exists()? { files::read_text(&file, 64 << 20)? } else { "".into() };
        let calls = text.lines().filter_map(|line| {
            let [name, first, count] = Vec::from_iter(line.split(' '))[..] else { return None };
            let answer = answer_of_claim(folder, name);
            // `resume --rebuild` may have lowered the limit since.
            let (first, count) = (first.parse::<u32>().ok()? % at_once, count.parse::<u32>().ok()?);
            Some((name, first, count.min(at_once), age_of(&answer)?))
        });
        let calls = Vec::from_iter(calls);
        let first = calls.last().map_or(0, |(_, first, count, _)| (first + count) % at_once);
        let mut lanes = Self { first, count: at_once.min(runs as u32), earlier: Vec::new() };
        let holds = |first: u32, count: u32, lane: u32| (lane + at_once - first) % at_once < count;
        for (name, first, count, age) in calls {
            if !holds(first, count, lanes.first) && !holds(lanes.first, lanes.count, first) {
                continue;
            }
            let mut jobs = queue.into_iter().flatten();
            let answer = files::read_bytes(&answer_of_claim(folder, name), 1 << 20)?;
            let id = match SbatchAnswer::parse(&String::from_utf8_lossy(&answer)) {
                SbatchAnswer::Accepted { id, .. } => {
                    let is_over = queue.is_some() && !jobs.any(|job| job_of_task(&job.id) == id);
                    (!is_over || age < NEW).then_some(id)
                }
                answer => match jobs.find(|job| job.labels.contains(name)) {
                    None if answer == SbatchAnswer::Unclear && age < IN_FLIGHT => return Ok(None),
                    found => found.map(|job| job_of_task(&job.id).to_owned()),
                },
            };
            lanes.earlier.extend(id);
        }
        Ok(Some(lanes))
    }

    /// Notes that the call `name` takes these lanes. That counts once the call has an answer.
    pub fn take(&self, folder: &Path, name: &str) -> Result<()> {
        files::append_line(&folder.join(FILE), &format!("{name} {} {}", self.first, self.count))
    }
}
