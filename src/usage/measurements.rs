//! `job.usage`: the sums of an attempt's samples. Its size depends on the nodes, and not on the time.

use std::io::Write;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{GpuContact, Timeline};
use crate::diagnostic::{OkOrLog, Result};
use crate::host::files::{self, Versioned};
use crate::job::names;

/// All that was measured of one attempt.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Measurements {
    /// The attempt's number among those of its run.
    pub attempt: u32,
    /// The time from the start of the job's work to the last sample.
    pub seconds: f64,
    /// Each node that the job holds, whether or not it was sampled.
    pub nodes: Vec<NodeUse>,
    /// The nodes of the other parts of a heterogeneous job, which are not sampled.
    pub other_nodes: usize,
    /// The CPU time on the login node, of a run that was started there after `salloc`.
    pub outside_cpu_seconds: f64,
    pub timeline: Timeline,
    /// For how long nothing has computed or written, up to the last sample.
    pub quiet_seconds: f64,
    pub longest_quiet_seconds: f64,
    /// The energy of the attempts before this one, or `None` if that of any is unknown.
    pub earlier_joules: Option<f64>,
}

/// What the job holds of one node, and what it has used there.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeUse {
    pub host: String,
    pub cores: u32,
    pub memory_limit: Option<u64>,
    /// Nothing else runs on the node, so its energy is the job's.
    pub is_whole: bool,
    /// Other runs of an allocation may use some of `gpus`.
    pub shares_gpus: bool,
    /// The time up to its last sample, or `None` if it has sent none.
    pub seconds: Option<f64>,
    pub cpu_seconds: f64,
    /// The most cores that were busy at once, over some seconds.
    pub most_cores: f64,
    /// The time in which it read or wrote and hardly computed.
    pub io_seconds: f64,
    pub peak_memory: Option<u64>,
    /// What it may have needed at most, with the peaks between samples.
    pub memory_bound: u64,
    pub most_processes: u32,
    pub program: Option<String>,
    pub gpu_contact: GpuContact,
    pub watts: Mean,
    pub gpus: Vec<GpuUse>,
}

/// What one GPU has done while the job held it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GpuUse {
    pub pci: Option<String>,
    pub busy: Mean,
    /// The time of the last sample that tells whether it was busy.
    pub seen_until: f64,
    /// Whether any sample found it busy.
    pub has_worked: bool,
    pub peak_memory: Option<u64>,
    pub capacity: Option<u64>,
    pub watts: Mean,
    pub most_processes: Option<u32>,
}

/// A quantity's integral over time, and the seconds for which it is known.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Mean(f64, f64);

impl Mean {
    /// A sampler may start late, but a mean over less of the run than this is a guess.
    const LEAST_COVERED: f64 = 0.6;

    pub(super) fn add(&mut self, value: f64, seconds: f64) {
        *self = Self(self.0 + value * seconds, self.1 + seconds);
    }

    /// The mean, if it is known for most of a run of `seconds`.
    pub fn over(self, seconds: f64) -> Option<f64> {
        (self.1 > 0.0 && self.1 >= Self::LEAST_COVERED * seconds).then(|| self.0 / self.1)
    }
}

impl NodeUse {
    /// The cores that it has kept busy on average, if it was sampled nearly to the end of `seconds`.
    pub fn busy_cores(&self, seconds: f64) -> Option<f64> {
        /// The kernel counts CPU time in hundredths of a second.
        const SHORTEST: f64 = 0.2;
        let sampled = self.seconds.filter(|own| *own >= SHORTEST.max(0.7 * seconds))?;
        Some(self.cpu_seconds / sampled)
    }

    /// Its peak of memory, unless the samples have most likely missed the program and seen only its helpers.
    pub fn known_peak(&self) -> Option<u64> {
        const OF_HELPERS: u64 = 32 << 20;
        let is_missed =
            |seen: u64| seen == 0 || (seen < OF_HELPERS && self.memory_bound > 10 * OF_HELPERS);
        self.peak_memory.filter(|seen| !is_missed(*seen))
    }

    /// A core whose two threads are both busy still counts once.
    pub fn cpu_percent(&self, seconds: f64) -> Option<f64> {
        let share = self.busy_cores(seconds).filter(|_| self.cores > 0)? / f64::from(self.cores);
        Some(100.0 * share.min(1.0))
    }
}

impl Measurements {
    /// Returns `None` if the folder has no samples of `attempt`.
    pub fn read(dir: &Path, attempt: u32) -> Option<Self> {
        let file = Some(dir.join(names::USAGE)).filter(|file| file.exists())?;
        // The first try may meet the sampler as it writes.
        let stored: Self =
            files::read_json(&file).or_else(|_| files::read_json(&file)).ok_or_log()?;
        (stored.attempt == attempt).then_some(stored)
    }

    /// Overwrites the file in place. A temporary file could vanish under a job that copies its folder,
    /// and would cost a parallel file system two more operations.
    pub fn write(&self, dir: &Path) -> Result<()> {
        let mut bytes = Versioned::compact_json(self)?;
        let mut file =
            fs_err::OpenOptions::new().write(true).create(true).open(dir.join(names::USAGE))?;
        bytes.resize(bytes.len().max(file.metadata()?.len() as usize), b' ');
        file.write_all(&bytes)?;
        Ok(files::flush(file.file())?)
    }

    pub fn gpus(&self) -> impl Iterator<Item = (&NodeUse, &GpuUse)> {
        self.nodes.iter().flat_map(|node| node.gpus.iter().map(move |gpu| (node, gpu)))
    }
}
