//! What the sampler of a node reports, and how often.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::diagnostic::keywords;

/// One line from the node that it names. srun breaks a line of over 1,024 bytes, so each stays shorter.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Message {
    Node(String, NodeSample),
    /// The age of the node's sampler, and the job's GPUs on that node from a position on.
    Gpus(String, f64, usize, Vec<GpuReading>),
    /// A line that tells what a process of the job is doing.
    State(String, String),
    /// The last such line has been sent.
    Described(String),
}

/// The job's processes on one node. The counters run from the start of the job.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeSample {
    /// The age of the node's sampler.
    pub seconds: f64,
    pub cpu_seconds: f64,
    /// The most CPU time of one process since the sample before.
    pub busiest_seconds: f64,
    /// The bytes that cannot be dropped as a file's pages can, or `None` while no program runs.
    pub memory: Option<u64>,
    /// The memory that a single process is known to have had between two samples.
    pub memory_spike: u64,
    /// The most that the job may have needed since the sample before.
    pub memory_bound: u64,
    /// The limit of the job's cgroup.
    pub memory_limit: Option<u64>,
    pub bytes_written: u64,
    pub bytes_read: u64,
    /// The processes, without launchers and waiting shells.
    pub processes: u32,
    /// Whether a launcher is running, and so the job has started a step.
    pub has_launcher: bool,
    /// The name of the process that has used most CPU time.
    pub program: Option<String>,
    pub gpu_contact: GpuContact,
    /// The energy counter of the whole node, from an arbitrary start.
    pub joules: Option<f64>,
}

keywords! {
    /// How near any process of the job has been seen to come to a GPU.
    #[derive(Default)]
    pub enum GpuContact as "contact" {
        /// No process could be examined.
        #[default]
        Unknown = "unknown",
        None = "none",
        /// It has loaded a GPU's runtime.
        Library = "library",
        /// It has mapped a GPU's device file.
        Device = "device",
    }
}

/// One look at one GPU. What its driver does not tell is `None`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GpuReading {
    pub pci: Option<String>,
    /// The percentage of the last moment in which any kernel ran.
    pub busy: Option<u32>,
    pub memory: Option<u64>,
    pub capacity: Option<u64>,
    pub watts: Option<f64>,
    /// Its energy counter, from an arbitrary start.
    pub joules: Option<f64>,
    /// The processes that compute on it.
    pub processes: Option<u32>,
}

/// The pauses between samples, which grow with the sampler's age.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Pace {
    longest: f64,
}

impl Pace {
    const SHORTEST: f64 = 0.2;

    /// The first node reads the samples of all, so a larger job is sampled less often.
    pub fn new(nodes: usize, stop_if_idle: Option<u64>) -> Self {
        let by_size = (nodes as f64 / 100.0).clamp(10.0, 60.0);
        let by_limit = stop_if_idle.map_or(by_size, |seconds| seconds as f64 / 5.0);
        Self { longest: by_size.min(by_limit).max(Self::SHORTEST) }
    }

    /// The pause varies by a tenth, so that the samples do not fall into step with a program's phases.
    pub fn pause(self, age: f64) -> Duration {
        let variation = 1.0 - (age * 997.0).fract() / 10.0;
        Duration::from_secs_f64((age / 5.0).clamp(Self::SHORTEST, self.longest) * variation)
    }

    /// Whether a sampler that was silent for so long must have been held up, as in a suspended job.
    pub fn is_gap(self, seconds: f64) -> bool {
        seconds > 3.0 * self.longest + 5.0
    }
}
