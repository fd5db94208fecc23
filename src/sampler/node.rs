//! The sampler of one node: `sortie supervise sample`. It prints a line for each sample.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, kill_process};

use super::cgroup::JobCgroup;
use super::gpus::GpuSampler;
use super::members::Members;
use super::memory::{MemorySum, Resident};
use super::processes::{Processes, Role};
use super::{Assignment, order, stacks};
use crate::check::COMMANDS;
use crate::diagnostic::{OkOrLog, Result};
use crate::host::procfs::{self, Stat};
use crate::host::{Environment, hostname, ignore_signals};
use crate::node::Sysfs;
use crate::slurm::variable;
use crate::usage::{Message, NodeSample};

/// Without a cgroup, a step between two samples would be missed. So after a task has ended, samples stay
/// this close for that long.
const BETWEEN_STEPS: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(10));
/// The time between TERM and KILL for a job that is stopped.
const GRACE: Duration = Duration::from_secs(10);
/// The kernel clears each page that it hands out, and no faster than this. So its time bounds the memory of
/// a process that no sample has seen.
const BYTES_PER_SYSTEM_SECOND: f64 = 1e10;

struct NodeSampler {
    host: String,
    began: Instant,
    cgroup: JobCgroup,
    processes: Processes,
    memory: MemorySum,
    /// The CPU time from before the job's work began.
    earlier_seconds: Option<f64>,
    earlier_shared_memory: u64,
    /// The largest cache of files in the job's cgroup, or `None` if no cgroup counts its memory.
    most_cache: Option<u64>,
    /// Cray's counter of the node's energy.
    energy_file: PathBuf,
    script: Option<i32>,
    /// The processes that have been told to end, each with its time of start, and when they are killed.
    stopping: Option<(Vec<(i32, u64)>, Instant)>,
}

/// The name by which Slurm knows this node.
pub fn node_name(environment: &Environment) -> String {
    environment.get(variable::NODE_NAME).map_or_else(hostname, str::to_owned)
}

/// The bytes in `/dev/shm` and its like. Without a cgroup, nothing tells whose they are.
fn shared_memory() -> u64 {
    procfs::read_file("/proc/meminfo").and_then(|it| procfs::value(&it, "Shmem")).unwrap_or(0) << 10
}

/// A line is written in one piece, since the GPUs' thread writes too.
pub fn send(message: &Message) {
    if let Some(mut line) = serde_json::to_vec(message).ok_or_log() {
        line.push(b'\n');
        io::stdout().lock().write_all(&line).ok_or_log();
    }
}

/// Samples until stdin ends. `assignment` is the collector's, as JSON.
pub fn sample(assignment: &str, environment: &Environment) -> Result<()> {
    ignore_signals();
    let assignment: Assignment = serde_json::from_str(assignment).map_err(io::Error::other)?;
    let is_task = assignment.script_and_collector.is_none();
    if is_task && environment.get(variable::LOCALID).is_some_and(|task| task != "0") {
        return Ok(());
    }
    let mut node = NodeSampler::new(&assignment, environment);
    let gpus = GpuSampler::start(&assignment, node.began, environment);
    let (mut hurries_until, mut orders) = (node.began, String::new());
    loop {
        if node.report() {
            hurries_until = Instant::now() + BETWEEN_STEPS.1;
        }
        gpus.note_processes(node.processes.programs().map(|(pid, _)| pid).collect());
        node.kill_stopped(false);
        let pause = assignment.pace.pause(node.began.elapsed().as_secs_f64());
        let hurries = Instant::now() < hurries_until || node.stopping.is_some();
        if !node.wait(if hurries { pause.min(BETWEEN_STEPS.0) } else { pause }) {
            continue;
        }
        let mut bytes = [0; 64];
        let Ok(length @ 1..) = rustix::io::read(io::stdin(), &mut bytes) else { break };
        orders += &String::from_utf8_lossy(&bytes[..length]);
        while let Some(end) = orders.find('\n') {
            match String::from_iter(orders.drain(..=end)).trim_end() {
                order::DESCRIBE => stacks::describe(&node.host, &node.processes, environment),
                order::STOP => node.stop(),
                _ => {}
            }
        }
    }
    node.report();
    node.kill_stopped(true);
    gpus.finish();
    // SAFETY: this ends the process at once. A plain exit would run the handlers of a driver that may hang.
    unsafe { libc::_exit(0) }
}

impl NodeSampler {
    fn new(assignment: &Assignment, environment: &Environment) -> Self {
        let whole_job = assignment.job.as_deref().filter(|_| !assignment.is_part_of_job);
        let cgroup = whole_job.map(JobCgroup::of).unwrap_or_default();
        let members = Members::new(assignment, cgroup.path.clone(), environment);
        let script = assignment.script_and_collector.map(|(script, _)| script);
        Self {
            host: node_name(environment),
            began: Instant::now(),
            processes: Processes::new(members),
            cgroup,
            memory: MemorySum::default(),
            // The other nodes have done nothing before the job's work, however late their samplers start.
            earlier_seconds: script.is_none().then_some(0.0),
            earlier_shared_memory: shared_memory(),
            most_cache: None,
            energy_file: Sysfs::of(environment).path("cray/pm_counters/energy"),
            script,
            stopping: None,
        }
    }

    /// Returns whether an order has come. The end of a task ends the wait too.
    fn wait(&self, pause: Duration) -> bool {
        let stdin = io::stdin();
        let watched = [stdin.as_fd()].into_iter().chain(self.processes.ends().map(AsFd::as_fd));
        let mut watched =
            Vec::from_iter(watched.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)));
        poll(&mut watched, Timespec::try_from(pause).ok().as_ref()).ok_or_log();
        !watched[0].revents().is_empty()
    }

    /// Sends a sample, and returns whether more steps may follow that only a sample would count.
    fn report(&mut self) -> bool {
        let has_task_ended = self.processes.update();
        self.most_cache = self.most_cache.max(self.cgroup.cache());
        let (age, processes) = (self.began.elapsed(), &self.processes);
        let of_cgroup = self.cgroup.cpu_seconds();
        let cpu_seconds = of_cgroup.unwrap_or(procfs::seconds(processes.ticks));
        let resident = || processes.programs().map(|(_, process)| process.resident);
        let memory = processes.programs().next().map(|_| match self.cgroup.memory() {
            Some(of_job) => {
                let others = processes.all.values().filter(|it| it.role != Role::Program);
                let own = Resident::default().updated(std::process::id() as i32);
                of_job
                    .saturating_sub(others.map(|it| it.resident.private).sum::<u64>() + own.private)
            }
            None => self.memory.of(processes, age),
        });
        let memory_bound = self.memory_bound(memory);
        let sample = NodeSample {
            busiest_seconds: procfs::seconds(processes.most_ticks),
            seconds: age.as_secs_f64(),
            cpu_seconds: cpu_seconds - *self.earlier_seconds.get_or_insert(cpu_seconds),
            memory,
            memory_spike: resident().map(|it| it.spike()).max().unwrap_or(0),
            memory_bound,
            memory_limit: self.cgroup.memory_limit(),
            bytes_read: processes.io[0],
            bytes_written: processes.io[1],
            processes: resident().count() as u32,
            has_launcher: processes.all.values().any(|it| COMMANDS.is_launcher(&it.stat.name)),
            program: processes.busiest.clone().map(|(name, _)| name),
            gpu_contact: processes.gpu_contact,
            joules: procfs::read_number(&self.energy_file).map(|joules| joules as f64),
        };
        send(&Message::Node(self.host.clone(), sample));
        has_task_ended && of_cgroup.is_none()
    }

    /// The most that the job may have needed since the last sample, given that it has `memory` now.
    fn memory_bound(&self, memory: Option<u64>) -> u64 {
        let seen: u64 = self.processes.programs().map(|(_, it)| it.resident.bound()).sum();
        let unseen = procfs::seconds(self.processes.unseen_system_ticks) * BYTES_PER_SYSTEM_SECOND;
        let bound = seen.max(memory.unwrap_or(0)) + unseen as u64;
        match (self.most_cache, self.cgroup.memory_ceiling()) {
            (Some(cache), Some(ceiling)) => bound.clamp(ceiling.saturating_sub(cache), ceiling),
            (Some(_), None) => bound,
            (None, _) => bound + shared_memory().saturating_sub(self.earlier_shared_memory),
        }
    }

    /// Ends the job's work. Its topmost process and its monitor stay, to record that.
    fn stop(&mut self) {
        self.processes.update();
        let is_spared =
            |pid: i32, role| Some(pid) == self.script || matches!(role, Role::Own | Role::Daemon);
        let chosen = self.processes.all.iter().filter(|(pid, it)| !is_spared(**pid, it.role));
        let chosen = Vec::from_iter(chosen.map(|(pid, process)| (*pid, process.stat.started)));
        signal(&chosen, Signal::TERM);
        signal(&chosen, Signal::CONT);
        self.stopping = Some((chosen, Instant::now() + GRACE));
    }

    /// Kills what has outlived its grace.
    fn kill_stopped(&mut self, is_last_chance: bool) {
        let is_due = |(_, due): &mut (_, Instant)| is_last_chance || *due <= Instant::now();
        if let Some((chosen, _)) = self.stopping.take_if(is_due) {
            signal(&chosen, Signal::KILL);
        }
    }
}

/// Signals each process that is still the one that had its id.
fn signal(processes: &[(i32, u64)], signal: Signal) {
    let is_same =
        |(pid, started): &&(i32, u64)| Stat::of(*pid).is_some_and(|it| it.started == *started);
    for pid in processes.iter().filter(is_same).filter_map(|(pid, _)| Pid::from_raw(*pid)) {
        kill_process(pid, signal).ok_or_log();
    }
}
