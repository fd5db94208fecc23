//! What a foreign job has used, beside what it asked for.

use crate::shape::Memory;
use crate::slurm::{JobFacts, StepFacts};

/// The measurements of one job. What Slurm did not measure is `None`.
pub struct JobUsage {
    pub cpu_seconds: Option<f64>,
    /// The CPU time, as a share of what its CPUs could have done.
    pub cpu_percent: Option<f64>,
    /// The most memory that Slurm saw in one step, summed over the step's tasks and nodes.
    pub memory: Option<Memory>,
    pub largest_task: Option<Memory>,
    pub queue_seconds: Option<u64>,
}

impl JobUsage {
    pub fn of(job: &JobFacts) -> Self {
        let most = |figure: fn(&StepFacts) -> Option<Memory>| {
            job.steps.iter().filter(|step| step.id != "extern").filter_map(figure).max()
        };
        let held =
            job.seconds.zip(job.resources.cpus()).map(|(time, cpus)| time as f64 * f64::from(cpus));
        let share = job.cpu_seconds.zip(held.filter(|held| *held > 0.0));
        let waited =
            job.started.zip(job.submitted).map(|(start, since)| start.duration_since(since));
        Self {
            cpu_seconds: job.cpu_seconds,
            // The time that it held them is known only in whole seconds.
            cpu_percent: share
                .map(|(used, held)| (1000.0 * used / held).round().min(1000.0) / 10.0),
            memory: most(|step| step.all_tasks.max(step.largest_task)),
            largest_task: most(|step| step.largest_task),
            queue_seconds: waited.and_then(|time| time.as_secs().try_into().ok()),
        }
    }
}
