//! All that Slurm tells of one job, whoever submitted it.

use std::path::PathBuf;

use jiff::Timestamp;

use super::{JobId, JobState};
use crate::shape::{Memory, TimeLimit};

/// One job, as the controller and the accounts describe it.
#[derive(Debug, Clone, Default)]
pub struct JobFacts {
    pub id: JobId,
    /// The job's own number, which for a task or a component is not the one in `id`.
    pub number: u32,
    pub name: String,
    pub user: String,
    pub uid: Option<u32>,
    pub cluster: String,
    pub account: String,
    pub partition: String,
    pub qos: String,
    pub comment: String,
    pub folder: PathBuf,
    /// Whether the controller still has the job. Otherwise only the accounts tell of it.
    pub is_in_queue: bool,
    pub is_in_accounts: bool,
    pub is_accounted_to_its_end: bool,
    pub state: JobState,
    /// Slurm's code for why the job waits.
    pub reason: String,
    pub cancelled_by: Option<u32>,
    pub exit: Exit,
    /// The worst end of any of its steps.
    pub worst_step: Exit,
    pub submitted: Option<Timestamp>,
    pub eligible: Option<Timestamp>,
    pub started: Option<Timestamp>,
    pub expected_start: Option<Timestamp>,
    pub ended: Option<Timestamp>,
    pub seconds: Option<u64>,
    pub time_limit: Option<TimeLimit>,
    /// What the job holds or held, or else what it asks for.
    pub resources: Resources,
    pub nodes: String,
    /// The node that runs its script.
    pub first_node: Option<String>,
    pub restarts: u32,
    /// How its earlier attempts ended, as far as the accounts tell.
    pub earlier: Vec<JobState>,
    pub unique_id: Option<String>,
    pub priority: Option<u64>,
    pub dependency: String,
    pub reservation: String,
    pub licences: String,
    pub features: String,
    /// Whether it has a script. A job of `srun` or `salloc` has none, and writes to a terminal.
    pub is_batch: bool,
    /// The patterns of its output and its error files, where Slurm has kept them.
    pub output: Option<String>,
    pub error: Option<String>,
    /// The script's path. Some versions add its arguments.
    pub command: Option<String>,
    /// The words of the `sbatch` call, joined by spaces and without their quotes.
    pub submit_line: Option<String>,
    pub cpu_seconds: Option<f64>,
    /// What Slurm has measured on its nodes in all attempts, whichever job drew the power.
    pub joules: Option<f64>,
    /// The step of sortie's samplers is left out, here and in `cpu_seconds`.
    pub steps: Vec<StepFacts>,
    /// For a later component of a heterogeneous job, the one that has the script and the output.
    pub first_component: Option<Box<JobFacts>>,
}

/// One step of a job: its script, or one launch.
#[derive(Debug, Clone, Default)]
pub struct StepFacts {
    /// A number, or a word such as `batch`.
    pub id: String,
    pub name: String,
    pub state: JobState,
    pub exit: Exit,
    pub ended: Option<Timestamp>,
    /// The most that was seen in one task, and in all the tasks together.
    pub largest_task: Option<Memory>,
    pub all_tasks: Option<Memory>,
    pub nodes: Option<u32>,
    pub tasks: Option<u32>,
    /// The most that was seen in one task at one moment, on all its GPUs together.
    pub gpu_percent: Option<u32>,
    pub gpu_memory: Option<Memory>,
}

/// How a script or a step ended. Both numbers are 0 after success.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Exit {
    pub status: u32,
    pub signal: u32,
}

/// Slurm's list of trackable resources, such as `cpu=8,mem=16G,node=1,gres/gpu=1`.
#[derive(Debug, Clone, Default)]
pub struct Resources(pub String);

impl StepFacts {
    /// Whether the job launched it. The other steps are the script and Slurm's own.
    pub fn is_launch(&self) -> bool {
        self.id.starts_with(|c: char| c.is_ascii_digit())
    }
}

impl Exit {
    /// Slurm's error number for output files that cannot be opened, as it shows in place of a signal.
    const OUTPUT_NOT_OPENED: u32 = 53;

    /// Reads `STATUS:SIGNAL`, or the number from `wait` that the `squeue` of 22.05 prints.
    pub(super) fn parse(text: &str) -> Self {
        let number = |text: &str| text.parse::<u32>().unwrap_or(0);
        match (text.split_once(':'), number(text)) {
            (Some((status, signal)), _) => Self { status: number(status), signal: number(signal) },
            (None, raw) if raw & 0x7f == 0 => Self { status: (raw >> 8) & 0xff, signal: 0 },
            (None, raw) => Self { status: 0, signal: raw & 0x7f },
        }
    }

    pub fn is_failure(self) -> bool {
        self != Self::default()
    }

    /// Whether the status may be that of a crash or a kill, from which `sacct` has taken 128.
    pub fn may_stand_for_signal(self) -> bool {
        use libc::{SIGABRT, SIGBUS, SIGFPE, SIGKILL, SIGSEGV, SIGTERM};
        [SIGABRT, SIGBUS, SIGFPE, SIGKILL, SIGSEGV, SIGTERM].contains(&(self.status as i32))
    }

    pub fn could_not_open_output(self) -> bool {
        self.signal == Self::OUTPUT_NOT_OPENED
    }
}

impl Resources {
    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.0.split(',').find_map(|item| item.strip_prefix(name)?.strip_prefix('='))
    }

    pub fn cpus(&self) -> Option<u32> {
        self.get("cpu")?.parse().ok()
    }

    pub fn nodes(&self) -> Option<u32> {
        self.get("node")?.parse().ok()
    }

    pub fn gpus(&self) -> Option<u32> {
        self.get("gres/gpu")?.parse().ok()
    }

    /// The memory of all its nodes together.
    pub fn memory(&self) -> Option<Memory> {
        self.get("mem")?.parse().ok().filter(|memory| *memory != Memory::ALL)
    }
}

impl JobFacts {
    /// The jobs that it still waits for, each with the condition in plain words.
    pub fn dependencies(&self) -> Vec<(JobId, &'static str)> {
        let read = |item: &str| {
            let (kind, id) = item.split('(').next()?.split_once(':')?;
            let condition = match kind {
                "after" => "start",
                "afterok" => "succeed",
                "afternotok" => "fail",
                "aftercorr" => "succeed in the task of the same index",
                _ => "end",
            };
            // What follows a `+` is a delay in minutes.
            Some((JobId::parse(id.split('+').next()?)?, condition))
        };
        self.dependency.split([',', '?']).filter_map(read).collect()
    }

    /// Whether it waits for the user's other jobs of the same name.
    pub fn is_singleton(&self) -> bool {
        self.dependency.contains("singleton")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exit_is_read_in_the_forms_of_all_versions() {
        let read = |text| (Exit::parse(text).status, Exit::parse(text).signal);
        assert_eq!(["768", "3:0", "35584"].map(read), [(3, 0), (3, 0), (139, 0)]);
        assert_eq!(["15", "4021", "0:53", ""].map(read), [(0, 15), (0, 53), (0, 53), (0, 0)]);
    }

    #[test]
    fn dependencies_lose_their_delays_and_remarks() {
        let dependency =
            "afterok:28_*(failed),after:9+10(unfulfilled)?singleton(unfulfilled)".into();
        let job = JobFacts { dependency, ..JobFacts::default() };
        assert_eq!(job.dependencies(), [(JobId::whole(28), "succeed"), (JobId::whole(9), "start")]);
        assert!(job.is_singleton());
    }
}
