//! Follows a run's processes on one node, and adds up their time and their reads and writes.

use std::collections::HashMap;
use std::os::fd::OwnedFd;

use indexmap::IndexMap;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::known::KNOWN;
use super::members::Members;
use super::memory::Resident;
use crate::binary::is_gpu_runtime;
use crate::check::COMMANDS;
use crate::host::procfs::{self, Stat};
use crate::usage::GpuContact;

/// A shell with more CPU time than this does the work itself.
const SHELLS_SECONDS: f64 = 0.5;
/// A launcher with more memory than this is a cause of the job's use, as after a flood of output.
const LAUNCHERS_MEMORY: u64 = 64 << 20;
/// Listing a process's mappings is slow, so only so many are listed in each sample.
const MOST_LISTED: usize = 2;

/// What a process is to the run.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Role {
    #[default]
    Program,
    /// A shell that only starts programs and waits.
    Shell,
    Launcher,
    /// sortie's monitor, or a wrapper of sortie's that has yet to become the program.
    Own,
    /// Slurm's daemon, which is followed only for the time of the tasks that have ended.
    Daemon,
}

/// A process as it was at the last sample.
#[derive(Default)]
pub struct Process {
    pub stat: Stat,
    pub role: Role,
    pub resident: Resident,
    /// The bytes that it has read and written.
    io: [u64; 2],
    /// The ticks of its children that have ended, which are counted already but not yet in its `stat`.
    counted_ahead: u64,
    /// It can be polled for the process's end.
    end: Option<OwnedFd>,
}

/// The run's processes, and the totals of all that there have been.
pub struct Processes {
    members: Members,
    own_name: String,
    /// Each parent comes before its children.
    pub all: IndexMap<i32, Process>,
    pub ticks: u64,
    pub io: [u64; 2],
    /// Since the sample before: the most ticks of one process, and the kernel's ticks for processes that
    /// have ended, after their last sample or without any.
    pub most_ticks: u64,
    pub unseen_system_ticks: u64,
    /// The program with the most CPU time, and that time.
    pub busiest: Option<(String, u64)>,
    pub gpu_contact: GpuContact,
    listed: usize,
}

impl Processes {
    pub fn new(members: Members) -> Self {
        Self {
            members,
            own_name: Stat::of(std::process::id() as i32).unwrap_or_default().name,
            all: IndexMap::new(),
            ticks: 0,
            io: [0; 2],
            most_ticks: 0,
            unseen_system_ticks: 0,
            busiest: None,
            gpu_contact: GpuContact::Unknown,
            listed: 0,
        }
    }

    /// The descriptors that become readable when a task ends. Its daemon keeps its time only for a moment.
    pub fn ends(&self) -> impl Iterator<Item = &OwnedFd> {
        self.all.values().filter_map(|process| process.end.as_ref())
    }

    pub fn programs(&self) -> impl Iterator<Item = (i32, &Process)> {
        self.all.iter().map(|(pid, it)| (*pid, it)).filter(|(_, it)| it.role == Role::Program)
    }

    /// Takes a sample, and returns whether a task has ended since the last.
    pub fn update(&mut self) -> bool {
        // A parent is read before its children. Otherwise a child that ends in between would count twice.
        let known = std::mem::take(&mut self.all);
        let mut now = IndexMap::new();
        for (pid, before) in &known {
            now.extend(
                Stat::of(*pid).filter(|it| it.started == before.stat.started).map(|it| (*pid, it)),
            );
        }
        let mut new = self.members.search();
        new.retain(|pid| !now.contains_key(pid));
        new.sort_unstable();
        for pid in new {
            let Some(stat) = Stat::of(pid) else { continue };
            if self.members.is_step_daemon(stat.parent) && !now.contains_key(&stat.parent) {
                now.extend(Stat::of(stat.parent).map(|daemon| (stat.parent, daemon)));
            }
            now.insert(pid, stat);
        }
        let is_alive = |pid: &i32| {
            now.get(pid)
                .zip(known.get(pid))
                .is_some_and(|(now, before)| now.started == before.stat.started)
        };
        let mut ended_below: HashMap<i32, u64> = HashMap::new();
        let mut has_task_ended = false;
        for (_, gone) in known.iter().filter(|(pid, it)| !is_alive(pid) && it.role != Role::Daemon)
        {
            let parent = |pid: &i32| Some(known.get(pid)?.stat.parent);
            let ancestors = std::iter::successors(Some(gone.stat.parent), parent);
            if let Some(heir) = ancestors.take(known.len()).find(is_alive) {
                let Stat { own_time, childrens_time, .. } = gone.stat;
                *ended_below.entry(heir).or_default() +=
                    own_time + childrens_time + gone.counted_ahead;
            }
            has_task_ended |= gone.end.is_some();
        }
        let of_children = |stat: &Stat| stat.system_times[1];
        let seen = known.iter().map(|(pid, it)| {
            of_children(&it.stat) + if is_alive(pid) { 0 } else { it.stat.system_times[0] }
        });
        let reaped = now.values().map(of_children);
        // What a task's daemon has taken with it is lost on both sides.
        let lost = known.iter().filter(|(pid, it)| !is_alive(pid) && it.role == Role::Daemon);
        let lost: u64 = lost.map(|(_, it)| of_children(&it.stat)).sum();
        self.unseen_system_ticks = (reaped.sum::<u64>() + lost).saturating_sub(seen.sum());
        self.most_ticks = 0;
        let mut known = known;
        for (pid, stat) in now {
            let before = known.swap_remove(&pid).filter(|it| it.stat.started == stat.started);
            has_task_ended |=
                stat.state == 'Z' && before.as_ref().is_some_and(|it| it.end.is_some());
            let process =
                self.advance(pid, before, stat, ended_below.get(&pid).copied().unwrap_or(0));
            self.all.insert(pid, process);
        }
        self.look_for_gpus();
        has_task_ended
    }

    /// Counts what a process has done since `before`. Of its children's time, `ended` is counted already.
    fn advance(&mut self, pid: i32, before: Option<Process>, stat: Stat, ended: u64) -> Process {
        let is_task = self.members.is_step_daemon(stat.parent);
        let before = before.unwrap_or_else(|| {
            let end = Pid::from_raw(pid)
                .filter(|_| is_task)
                .and_then(|it| pidfd_open(it, PidfdFlags::empty()).ok());
            Process { end, ..Process::default() }
        });
        let of_children = stat.childrens_time.saturating_sub(before.stat.childrens_time);
        self.ticks += of_children.saturating_sub(before.counted_ahead + ended);
        // What has not turned up in one more sample never will, as when the parent ignores its children.
        let counted_ahead = (before.counted_ahead + ended).saturating_sub(of_children).min(ended);
        if self.members.is_step_daemon(pid) {
            return Process { stat, role: Role::Daemon, counted_ahead, ..Process::default() };
        }
        let own = stat.own_time.saturating_sub(before.stat.own_time);
        (self.ticks, self.most_ticks) = (self.ticks + own, self.most_ticks.max(own));
        let resident = before.resident.updated(pid);
        let role = self.role_of(&stat, &resident);
        let mut io = before.io;
        if matches!(role, Role::Program | Role::Shell)
            && let Some(counters) = procfs::read(pid, "io")
        {
            // Only the second of each pair counts what goes through a file's mapping.
            for (at, keys) in
                [["rchar", "read_bytes"], ["wchar", "write_bytes"]].into_iter().enumerate()
            {
                io[at] = keys.into_iter().filter_map(|key| procfs::value(&counters, key)).sum();
                self.io[at] += io[at].saturating_sub(before.io[at]);
            }
        }
        // No counter has what comes from a socket, but a program that keeps it grows.
        if role == Role::Program && before.stat.name == stat.name {
            self.io[0] += resident.private.saturating_sub(before.resident.private);
        }
        if role == Role::Program
            && self.busiest.as_ref().is_none_or(|(_, most)| stat.own_time >= *most)
        {
            self.busiest = Some((stat.name.clone(), stat.own_time));
        }
        let end = before.end.filter(|_| stat.state != 'Z');
        Process { stat, role, resident, io, counted_ahead, end }
    }

    fn role_of(&self, stat: &Stat, resident: &Resident) -> Role {
        let name = stat.name.as_str();
        let is_launcher =
            || COMMANDS.is_launcher(name) || KNOWN.daemons.iter().any(|it| name.starts_with(it));
        match name {
            _ if name == self.own_name => Role::Own,
            _ if resident.private > LAUNCHERS_MEMORY => Role::Program,
            _ if is_launcher() => Role::Launcher,
            _ if COMMANDS.is_any_shell(name) && procfs::seconds(stat.own_time) < SHELLS_SECONDS => {
                Role::Shell
            }
            _ => Role::Program,
        }
    }

    /// Looks at the programs in turn, until one has opened a GPU.
    fn look_for_gpus(&mut self) {
        let programs = Vec::from_iter(self.programs().map(|(pid, _)| pid));
        let wanted = if self.gpu_contact == GpuContact::Device {
            0
        } else {
            MOST_LISTED.min(programs.len())
        };
        for _ in 0..wanted {
            self.listed += 1;
            let maps =
                procfs::read(programs[self.listed % programs.len()], "maps").unwrap_or_default();
            let files = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
            let contacts = files.map(|file| match file.rsplit('/').next() {
                _ if KNOWN.gpu_devices.iter().any(|it| file.starts_with(it)) => GpuContact::Device,
                Some(name) if is_gpu_runtime(name) => GpuContact::Library,
                _ => GpuContact::None,
            });
            self.gpu_contact = contacts.fold(self.gpu_contact, Ord::max);
        }
    }
}
