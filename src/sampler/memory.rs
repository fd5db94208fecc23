//! The memory of a run's processes, where no cgroup counts it.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use super::processes::Processes;
use crate::host::procfs::{self, value};

/// Below this, counting shared memory in each of its processes does no harm.
const LEAST_SHARED: u64 = 1 << 20;
/// The kernel walks every page to divide shared ones. That may take so long, and this share of the time.
const FIRST_ALLOWANCE: Duration = Duration::from_millis(150);
const ALLOWANCE: f64 = 0.0002;

/// A process's pages in memory, in bytes.
#[derive(Debug, Clone, Copy, Default)]
pub struct Resident {
    /// The pages that belong to no file. After a fork, the child has its parent's too.
    pub private: u64,
    shared: u64,
    /// The most that it has had of all pages, and the most that were seen to be a file's.
    peak: u64,
    most_of_files: u64,
}

impl Resident {
    pub fn updated(self, pid: i32) -> Self {
        let status = procfs::read(pid, "status").unwrap_or_default();
        let [private, shared, peak, of_files] = ["RssAnon", "RssShmem", "VmHWM", "RssFile"]
            .map(|key| value(&status, key).unwrap_or(0) << 10);
        Self { private, shared, peak, most_of_files: of_files.max(self.most_of_files) }
    }

    fn all(self) -> u64 {
        self.private + self.shared
    }

    /// The most that it has had, if the pages of files cannot account for that.
    pub fn spike(self) -> u64 {
        if self.most_of_files < self.peak / 4 { self.peak - self.most_of_files } else { 0 }
    }

    pub fn bound(self) -> u64 {
        self.peak.saturating_sub(self.most_of_files)
    }
}

/// Adds up the processes' memory, and counts once what several of them share.
#[derive(Default)]
pub struct MemorySum {
    /// Each sharing process's bytes at the last division, and its own part of them.
    parts: HashMap<i32, (u64, u64)>,
    spent: Duration,
}

impl MemorySum {
    /// `age` is that of the sampler.
    pub fn of(&mut self, processes: &Processes, age: Duration) -> u64 {
        let programs = Vec::from_iter(processes.programs());
        let forked = programs.iter().filter(|(_, it)| it.stat.is_forked_only());
        let related: HashSet<i32> = forked.flat_map(|(pid, it)| [*pid, it.stat.parent]).collect();
        let (sharing, apart): (Vec<_>, Vec<_>) = programs
            .into_iter()
            .partition(|(pid, it)| related.contains(pid) || it.resident.shared > LEAST_SHARED);
        // A child that writes to its parent's pages gets copies, with no change in its own count.
        if !sharing.is_empty() && self.spent <= FIRST_ALLOWANCE + age.mul_f64(ALLOWANCE) {
            let began = Instant::now();
            let parts = sharing
                .iter()
                .filter_map(|(pid, it)| Some((*pid, (it.resident.all(), own_part(*pid)?))));
            self.parts = parts.collect();
            self.spent += began.elapsed();
        }
        let of_sharing = sharing.iter().map(|(pid, process)| match self.parts.get(pid) {
            Some((then, part)) => (part + process.resident.all()).saturating_sub(*then),
            None if process.stat.is_forked_only() => 0,
            None => process.resident.private,
        });
        apart.iter().map(|(_, process)| process.resident.all()).chain(of_sharing).sum()
    }
}

/// The process's pages, each divided by the number of processes that have it.
fn own_part(pid: i32) -> Option<u64> {
    let sums = procfs::read(pid, "smaps_rollup")?;
    // Before Linux 5.3, the pages of files cannot be left out.
    let without_files = value(&sums, "Pss_Anon").zip(value(&sums, "Pss_Shmem")).map(|(a, b)| a + b);
    Some(without_files.or(value(&sums, "Pss"))? << 10)
}
