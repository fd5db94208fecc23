//! The counters of the cgroup in which Slurm keeps a job. They miss no process, however short its life.

use std::path::{Path, PathBuf};

use crate::host::procfs::{read_file, read_number, value};
use crate::slurm::sampling::job_cgroup;

const MOUNT: &str = "/sys/fs/cgroup";
/// cgroup v1 writes a number near 2^63 for no limit.
const NO_LIMIT: u64 = 1 << 60;

/// The job's folders. Under cgroup v1 each controller has its own tree, and Slurm may use only some.
#[derive(Debug, Default)]
pub struct JobCgroup {
    unified: Option<PathBuf>,
    cpu: Option<PathBuf>,
    memory: Option<PathBuf>,
    /// The job's path in any tree, by which its processes are known.
    pub path: Option<String>,
}

impl JobCgroup {
    /// The cgroup of `job`, which this process is a part of.
    pub fn of(job: &str) -> Self {
        Self::parse(job, &read_file("/proc/self/cgroup").unwrap_or_default(), Path::new(MOUNT))
    }

    fn parse(job: &str, listing: &str, mount: &Path) -> Self {
        let mut found = Self::default();
        for line in listing.lines() {
            let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else {
                continue;
            };
            let Some(path) = job_cgroup(path, job) else { continue };
            let folder = |tree: &str| Some(mount.join(tree).join(path.trim_start_matches('/')));
            for controller in controllers.split(',') {
                match controller {
                    "" => found.unified = folder(""),
                    "cpuacct" => found.cpu = folder(controller),
                    "memory" => found.memory = folder(controller),
                    _ => {}
                }
            }
            found.path = Some(format!("{path}/"));
        }
        found
    }

    pub fn cpu_seconds(&self) -> Option<f64> {
        match &self.unified {
            Some(folder) => {
                Some(value(&read_file(folder.join("cpu.stat"))?, "usage_usec")? as f64 / 1e6)
            }
            None => Some(read_number(self.cpu.as_ref()?.join("cpuacct.usage"))? as f64 / 1e9),
        }
    }

    /// The bytes without the cache of files, which the kernel drops before it kills a job.
    pub fn memory(&self) -> Option<u64> {
        let (private, shared) = self.counter_and_shared("anon", "total_rss")?;
        let all = private + shared;
        Some(all.saturating_sub(self.memory_of_daemons()))
    }

    /// Under cgroup v2, the job also holds the daemon of each step, in a cgroup beside that of its tasks.
    fn memory_of_daemons(&self) -> u64 {
        let steps = self.unified.iter().flat_map(std::fs::read_dir).flatten().flatten();
        let steps = steps.filter(|entry| entry.file_type().is_ok_and(|it| it.is_dir()));
        let counters = steps.filter_map(|step| read_file(step.path().join("slurm/memory.stat")));
        counters.filter_map(|counters| value(&counters, "anon")).sum()
    }

    /// The bytes in the cache of files.
    pub fn cache(&self) -> Option<u64> {
        let (all, shared) = self.counter_and_shared("file", "total_cache")?;
        Some(all.saturating_sub(shared))
    }

    /// The most that the job has had, with the cache of files. cgroup v2 has this from Linux 5.19 on.
    pub fn memory_ceiling(&self) -> Option<u64> {
        let (folder, file) = self.of_memory("memory.peak", "memory.max_usage_in_bytes")?;
        read_number(folder.join(file))
    }

    pub fn memory_limit(&self) -> Option<u64> {
        let (folder, file) = self.of_memory("memory.max", "memory.limit_in_bytes")?;
        read_number(folder.join(file)).filter(|limit| *limit < NO_LIMIT)
    }

    /// A counter of `memory.stat` by its names in the two versions, and the bytes of shared memory.
    fn counter_and_shared(&self, in_v2: &str, in_v1: &str) -> Option<(u64, u64)> {
        let (folder, [key, shared]) = self.of_memory([in_v2, "shmem"], [in_v1, "total_shmem"])?;
        let counters = read_file(folder.join("memory.stat"))?;
        Some((value(&counters, key)?, value(&counters, shared).unwrap_or(0)))
    }

    /// The folder of the memory controller, and what its version calls something.
    fn of_memory<T>(&self, in_v2: T, in_v1: T) -> Option<(&Path, T)> {
        match &self.unified {
            Some(folder) => Some((folder, in_v2)),
            None => Some((self.memory.as_ref()?, in_v1)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_job_above_the_step_in_both_versions() {
        let parse = |listing| JobCgroup::parse("7", listing, Path::new("/m"));
        let second = parse("0::/system.slice/slurmstepd.scope/job_7/step_batch/user/task_0\n");
        assert_eq!(second.unified.unwrap(), Path::new("/m/system.slice/slurmstepd.scope/job_7"));
        let first =
            parse("4:memory:/slurm/uid_5/job_7/step_1/task_0\n3:cpu,cpuacct:/system.slice\n0::/\n");
        assert_eq!(first.memory.unwrap(), Path::new("/m/memory/slurm/uid_5/job_7"));
        assert_eq!((first.cpu, first.unified), (None, None));
        assert_eq!(parse("0::/slurm/job_71/step_0\n").path, None);
    }

    #[test]
    fn the_memory_leaves_out_files_and_slurms_daemons() {
        let mount = tempfile::tempdir().unwrap();
        for (folder, counters) in [
            ("", "anon 1000\nfile 5000\nshmem 200\n"),
            ("step_batch/slurm", "anon 30\n"),
            ("step_0/slurm", "anon 40\n"),
            ("step_0/user", "anon 900\n"),
        ] {
            let folder = mount.path().join("job_7").join(folder);
            std::fs::create_dir_all(&folder).unwrap();
            std::fs::write(folder.join("memory.stat"), counters).unwrap();
        }
        let job = JobCgroup::parse("7", "0::/job_7/step_0/user/task_0\n", mount.path());
        assert_eq!(job.memory(), Some(1130));
    }
}
