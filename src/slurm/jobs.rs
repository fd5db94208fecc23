//! What Slurm knows of this user's jobs: one `squeue` call, and one `sacct` call for those that ended.

use std::collections::HashMap;

use super::{Array, Client, JobState, task_id};
use crate::diagnostic::Result;
use crate::shape::Memory;

/// One argument may hold 128 KiB. Above this many ids, `sacct` is asked by date.
const MOST_IDS: usize = 8000;
/// A longer list of tasks is no array of sortie's.
const MOST_TASKS: usize = 10_000;

/// A job as `squeue` lists it.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct QueuedJob {
    pub id: String,
    pub state: JobState,
    pub reason: String,
    /// Slurm's estimate for a pending job.
    pub start: Option<String>,
    pub partition: String,
    pub qos: String,
    /// `NAME|COMMENT|SCRIPT|FOLDER`, which may hold any character and so are not split.
    pub labels: String,
}

/// A job as `sacct` lists it.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct AccountedJob {
    pub state: JobState,
    /// `NAME|FOLDER`.
    pub labels: String,
    pub seconds: Option<u64>,
    pub memory: Option<SampledMemory>,
    /// The first step that was killed for its memory, such as `7.1`. The job's own state need not tell.
    pub step_out_of_memory: Option<String>,
}

/// The most memory that Slurm has seen in one task. It looks as a step starts, and then at intervals.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct SampledMemory {
    /// In the steps that the job has launched.
    pub launched: Option<Memory>,
    /// In the job's script, with all that it started by other means.
    pub script: Option<Memory>,
}

impl Client {
    /// The user's jobs, with those that ended in the last minutes and those on hidden partitions.
    pub fn queued_jobs(&self) -> Result<Vec<QueuedJob>> {
        let format = "%i|%T|%r|%S|%P|%q|%j|%k|%o|%Z";
        let listing = self.ask("squeue", &["--me", "-a", "-r", "-h", "-t", "all", "-o", format])?;
        Ok(listing.lines().filter_map(parse_queued).collect())
    }

    /// The accounts of `ids`, none of which began before `since`. It fails where Slurm keeps none.
    pub fn accounted_jobs(
        &self,
        ids: &[&str],
        since: &str,
    ) -> Result<HashMap<String, AccountedJob>> {
        let selection = match ids.len() <= MOST_IDS {
            true => format!("--jobs={}", ids.join(",")),
            false => format!("--starttime={since}"),
        };
        let fields = "JobID,State,ElapsedRaw,MaxRSS,JobName,WorkDir";
        // Without this variable, the list of an array's tasks that never started is cut short.
        let sacct = self.command("sacct").env("SLURM_BITSTR_LEN", "0").args(self.cluster_option());
        Ok(parse_accounted(
            &sacct.args(["-n", "-P", &selection, "-o", fields]).read(self.timeout())?,
        ))
    }

    /// The controller's own word on one job, with only its id, state and labels.
    pub fn shown_job(&self, id: &str) -> Result<Option<QueuedJob>> {
        let scontrol = self.command("scontrol").args(self.cluster_option());
        let shown = scontrol.args(["-a", "show", "job", id]).output(self.timeout())?;
        // The second answer is for a task that its array no longer has.
        let is_unknown = shown.stderr.contains("Invalid job id")
            || shown.stdout.trim_end().ends_with(" not found");
        match shown.succeeded() {
            true => Ok(parse_shown(id, &shown.stdout)),
            false if is_unknown => Ok(None),
            false => {
                Err(error!("`scontrol` failed with status {}", shown.status).quoting(shown.stderr))
            }
        }
    }

    pub fn requeue(&self, id: &str) -> Result<()> {
        self.ask("scontrol", &["requeue", id]).map(drop)
    }

    pub fn forbid_requeue(&self, id: &str) -> Result<()> {
        self.ask("scontrol", &["update", &format!("JobId={id}"), "Requeue=0"]).map(drop)
    }

    pub fn cancel_jobs(&self, ids: &[String]) -> Result<()> {
        let ids = super::array::folded(ids);
        let ids: Vec<&str> = ids.iter().map(String::as_str).collect();
        if ids.is_empty() { Ok(()) } else { self.ask("scancel", &ids).map(drop) }
    }
}

pub(super) fn is_id(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// The id of a job or of an array's task. A heterogeneous job goes by its first component.
fn listed_id(text: &str) -> Option<&str> {
    let id = text.trim().trim_end_matches("+0");
    id.splitn(2, '_').all(is_id).then_some(id)
}

/// As `listed_id`, for `sacct`, which lists the tasks that never started on one line: `7_[3-9%2]`.
fn accounted_ids(text: &str) -> Vec<String> {
    match text.split_once("_[").filter(|(job, _)| is_id(job)) {
        Some((job, tasks)) => {
            let tasks = Array::parse(tasks, MOST_TASKS).map(|it| it.tasks).unwrap_or_default();
            tasks.into_iter().map(|task| task_id(job, task)).collect()
        }
        None => listed_id(text).map(str::to_owned).into_iter().collect(),
    }
}

pub(super) fn parse_queued(line: &str) -> Option<QueuedJob> {
    let columns = Vec::from_iter(line.splitn(7, '|'));
    let [id, state, reason, start, partition, qos, labels] = columns[..] else { return None };
    listed_id(id).map(|id| QueuedJob {
        id: id.to_owned(),
        state: JobState::parse(state),
        reason: reason.to_owned(),
        start: start.starts_with(|c: char| c.is_ascii_digit()).then(|| start.replace('T', " ")),
        partition: partition.to_owned(),
        qos: qos.to_owned(),
        labels: labels.to_owned(),
    })
}

pub(super) fn parse_accounted(listing: &str) -> HashMap<String, AccountedJob> {
    let mut jobs: HashMap<String, AccountedJob> = HashMap::new();
    for line in listing.lines() {
        let columns = Vec::from_iter(line.splitn(5, '|'));
        let [id, state, seconds, memory, labels] = columns[..] else { continue };
        let (id, step) = id.split_once('.').map_or((id, None), |(id, step)| (id, Some(step)));
        let mut ids = accounted_ids(id);
        let Some(id) = ids.pop() else { continue };
        let job = jobs.entry(id.clone()).or_default();
        if step.is_none() {
            // As in `CANCELLED by 1000`.
            job.state = JobState::parse(state.split([' ', '+']).next().unwrap_or_default());
            job.labels = labels.to_owned();
            job.seconds = seconds.parse().ok();
            let job = job.clone();
            jobs.extend(ids.into_iter().map(|id| (id, job.clone())));
            continue;
        }
        if let Some(step) = step.filter(|_| state.starts_with("OUT_OF_ME")) {
            // Slurm marks `batch` and `extern` too, when the job as a whole is over its limit.
            let is_launch = is_id(step);
            job.step_out_of_memory.take_if(|known| is_launch && !known.ends_with(char::is_numeric));
            job.step_out_of_memory.get_or_insert(format!("{id}.{step}"));
        }
        // Without a unit, the figure is in bytes: the step ended before it was sampled.
        if memory.ends_with(|c: char| c.is_ascii_alphabetic()) {
            let sampled = job.memory.get_or_insert_default();
            let peak = match step {
                Some("batch") => &mut sampled.script,
                Some(step) if is_id(step) => &mut sampled.launched,
                _ => continue,
            };
            *peak = (*peak).max(memory.parse().ok().filter(|memory| *memory != Memory::ALL));
        }
    }
    jobs
}

/// Reads the output of `scontrol show job`, in which each of the labels ends its line.
pub(super) fn parse_shown(id: &str, shown: &str) -> Option<QueuedJob> {
    let value = |key: &str| Some(shown.split_once(key)?.1.lines().next()?.trim_end());
    let labels = [" JobName=", " Comment=", " Command=", " WorkDir="]
        .map(|key| value(key).unwrap_or_default());
    Some(QueuedJob {
        id: id.to_owned(),
        state: JobState::parse(value(" JobState=")?.split(' ').next()?),
        labels: labels.join("|"),
        ..QueuedJob::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// This is what Slurm 22.05 says under cgroup v2, in `dev/guest memory`.
    #[test]
    fn a_step_that_is_killed_for_its_memory_leaves_the_job_s_state_alone() {
        let jobs = parse_accounted(
            "3|FAILED|18||project-rank|/runs/rank-2\n3.batch|FAILED|18|1984K|batch|\n\
             3.0|COMPLETED|4|1656K|sortie|\n3.1|OUT_OF_MEMORY|5|96K|sortie|\n\
             6|OUT_OF_MEMORY|5||project-before|/runs/before-5\n6.batch|OUT_OF_MEMORY|5|0|batch|\n\
             9|COMPLETED|9||project-silent|/runs/silent-7\n9.batch|COMPLETED|9|0|batch|\n\
             9.0|OUT_OF_MEMORY|4|0|sortie|\n",
        );
        for (id, state, step) in
            [("3", "FAILED", "3.1"), ("6", "OUT_OF_MEMORY", "6.batch"), ("9", "COMPLETED", "9.0")]
        {
            assert_eq!(jobs[id].state, JobState::parse(state));
            assert_eq!(jobs[id].step_out_of_memory.as_deref(), Some(step));
        }
    }

    #[test]
    fn steps_give_the_memory_and_the_job_gives_the_state() {
        let jobs = parse_accounted(
            "7|CANCELLED by 0|12||a|b\n7.batch|OUT_OF_MEMORY|12|4096K|batch\n7.0|OUT_OF_MEMORY|9|1.50G|app\nnoise\n",
        );
        let [launched, script] = [1536, 4].map(|it| Some(Memory::from_mebibytes(it)));
        let memory = Some(SampledMemory { launched, script });
        assert_eq!(
            jobs["7"],
            AccountedJob {
                state: JobState::parse("CANCELLED"),
                labels: "a|b".into(),
                seconds: Some(12),
                memory,
                step_out_of_memory: Some("7.0".into()),
            }
        );
    }
}
