//! Seats runs side by side: which of a job's nodes, cores and GPUs each gets, and how long they all take.
//!
//! The runs start in a fixed order, the largest first, and none passes another. So a large run never starves,
//! and `longest` holds however long each run turns out to be.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use super::cores::CorePool;
use super::{Demand, Grant, plan};
use crate::host::Sorting;
use crate::node::{CpuSet, Topology};
use crate::shape::{Memory, Request};

/// What a run takes of each of its nodes, or what a job holds there. The larger one sorts later.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size {
    pub nodes: u32,
    pub gpus: u32,
    pub cores: u32,
    /// In mebibytes. It is 0 for a run that names none, and for a job whose memory is not counted.
    pub memory: u64,
}

/// One core of a node's part of a job.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Core {
    /// Its granted threads. This is empty where the job's CPUs are unknown.
    pub threads: CpuSet,
    /// The position, among the granted GPUs, of the one that the planner gives it to.
    pub gpu: Option<usize>,
    pub numa: Option<u32>,
}

/// One node's part of a job.
#[derive(Debug, Clone, Default)]
pub struct Room {
    pub cores: Vec<Core>,
    pub gpus: usize,
    /// As in `Size`.
    pub memory: u64,
}

/// A run's part of one room, as positions in that room's lists.
#[derive(Debug, Clone, PartialEq)]
pub struct Part {
    pub room: usize,
    pub cores: Vec<usize>,
    pub gpus: Vec<usize>,
    memory: u64,
}

/// The rooms of a job, and the parts of them that are taken.
pub struct Seating {
    rooms: Vec<Room>,
    taken: Vec<Vec<Part>>,
}

impl Size {
    pub fn of(request: &Request) -> Self {
        let memory = request.memory.map_or(0, |memory| match memory {
            Memory::ALL => u64::MAX,
            some => some.mebibytes(),
        });
        let (gpus, cores) = (request.gpus_per_node, request.cores_per_node().max(1));
        Self { nodes: request.nodes.max(1), gpus, cores, memory }
    }

    /// The smallest size that has room for either.
    pub fn covering(self, other: Self) -> Self {
        Self {
            nodes: self.nodes.max(other.nodes),
            gpus: self.gpus.max(other.gpus),
            cores: self.cores.max(other.cores),
            memory: self.memory.max(other.memory),
        }
    }

    /// How many runs of this size one node of `held` has room for.
    pub fn on_each_node(self, held: Self) -> u32 {
        let by_memory = held.memory.checked_div(self.memory.min(held.memory));
        let by_memory = by_memory.map(|runs| runs.try_into().unwrap_or(u32::MAX));
        let limits = [held.gpus.checked_div(self.gpus), by_memory];
        limits.into_iter().flatten().fold(held.cores / self.cores.max(1), u32::min)
    }

    /// How many runs of this size `held` has room for.
    pub fn at_once_in(self, held: Self) -> u32 {
        self.on_each_node(held).saturating_mul(held.nodes / self.nodes.max(1))
    }
}

/// The granted cores of a node, those of one socket, domain and cache together, each with its GPU.
pub fn cores_by_gpu(topology: &Topology, grant: &Grant) -> Vec<Core> {
    let ranks = grant.gpus.len() as u32;
    let demand = Demand { ranks, gpus_per_rank: 1, cores_per_rank: None, threads_per_core: 1 };
    // There is no such plan without GPUs, or with more of them than cores.
    let planned = plan(topology, grant, demand).unwrap_or_default();
    let core = |threads: &CpuSet| Core {
        gpu: planned.iter().position(|rank| rank.cpus.intersects(threads)),
        numa: topology.numa_ids(threads).first().copied(),
        threads: threads.clone(),
    };
    CorePool::new(topology, &grant.cpus).in_order().map(core).collect()
}

/// The most seconds that `runs`, each with its size and its limit, can take in a job that holds `held`.
/// They come in the order in which they start.
pub fn longest(runs: &[(Size, u64)], held: Size, at_once: u32) -> u64 {
    let of_alike = |alike: &[(Size, u64)]| {
        let lanes = u64::from(alike[0].0.at_once_in(held).min(at_once).max(1));
        let limits = || alike.iter().map(|(_, seconds)| *seconds);
        let (all, most) = (limits().fold(0, u64::saturating_add), limits().max().unwrap_or(0));
        // Until the last run starts, every lane is busy with the others.
        let by_work = (all - most).div_ceil(lanes).saturating_add(most);
        by_work.min((alike.len() as u64).div_ceil(lanes).saturating_mul(most))
    };
    let by_size = runs.chunk_by(|a, b| a.0 == b.0).map(of_alike).fold(0, u64::saturating_add);
    if held.nodes > 1 {
        return by_size;
    }
    // On one node, runs that fit together have all started once those before them have ended.
    let (mut before, mut slowest, mut left, mut lanes) = (0u64, 0, held, at_once);
    for (size, seconds) in runs {
        let memory = size.memory.min(held.memory);
        if size.cores > left.cores || size.gpus > left.gpus || memory > left.memory || lanes == 0 {
            (before, slowest, left, lanes) = (before.saturating_add(slowest), 0, held, at_once);
        }
        left.cores = left.cores.saturating_sub(size.cores);
        left.gpus = left.gpus.saturating_sub(size.gpus);
        (left.memory, lanes) = (left.memory - memory, lanes.saturating_sub(1));
        slowest = slowest.max(*seconds);
    }
    by_size.min(before.saturating_add(slowest))
}

impl Room {
    pub fn size(&self) -> Size {
        let (gpus, cores) = (self.gpus as u32, self.cores.len() as u32);
        Size { nodes: 1, gpus, cores, memory: self.memory }
    }
}

impl Seating {
    pub fn new(rooms: Vec<Room>) -> Self {
        Self { taken: vec![Vec::new(); rooms.len()], rooms }
    }

    pub fn rooms(&self) -> &[Room] {
        &self.rooms
    }

    /// Takes a part of as many rooms as `size` has nodes, if they are free now.
    ///
    /// A run gets one of some fixed groups of rooms, so that runs of one size leave no room useless. It has
    /// the same GPUs in each, since MPICH's launcher hands the first node's variables to all.
    pub fn take(&mut self, size: Size) -> Option<Vec<Part>> {
        let suits = |at: &usize| size.on_each_node(self.rooms[*at].size()) > 0;
        let mut suited = Vec::from_iter((0..self.rooms.len()).filter(suits));
        suited.order_by_key(|at| self.rooms[*at].gpus);
        let alike = suited.chunk_by(|a, b| self.rooms[*a].gpus == self.rooms[*b].gpus);
        let groups = alike.flat_map(|alike| alike.chunks_exact(size.nodes.max(1) as usize));
        let has_room = |group: &&[usize]| {
            group.iter().all(|at| self.has_room(*at, size))
                && self.free_gpus(group).len() >= size.gpus as usize
        };
        let group = groups.filter(has_room).min_by_key(|group| self.taken[group[0]].len())?;
        let gpus = self.choose_gpus(group, size.gpus as usize);
        let part = |&room: &usize| Part {
            room,
            cores: self.choose_cores(room, &gpus, size.cores as usize),
            gpus: gpus.clone(),
            memory: size.memory.min(self.rooms[room].memory),
        };
        let parts = Vec::from_iter(group.iter().map(part));
        parts.iter().for_each(|part| self.taken[part.room].push(part.clone()));
        Some(parts)
    }

    pub fn release(&mut self, parts: &[Part]) {
        parts.iter().for_each(|part| self.taken[part.room].retain(|taken| taken != part));
    }

    fn has_room(&self, at: usize, size: Size) -> bool {
        let (room, taken) = (&self.rooms[at], &self.taken[at]);
        let cores: usize = taken.iter().map(|part| part.cores.len()).sum();
        let memory: u64 = taken.iter().map(|part| part.memory).sum();
        cores + size.cores as usize <= room.cores.len()
            && memory + size.memory.min(room.memory) <= room.memory
    }

    fn free_gpus(&self, group: &[usize]) -> Vec<usize> {
        let parts = || group.iter().flat_map(|at| &self.taken[*at]);
        let is_free = |gpu: &usize| parts().all(|part| !part.gpus.contains(gpu));
        (0..self.rooms[group[0]].gpus).filter(is_free).collect()
    }

    fn free_cores(&self, at: usize) -> Vec<usize> {
        let mut is_free = vec![true; self.rooms[at].cores.len()];
        self.taken[at].iter().flat_map(|part| &part.cores).for_each(|core| is_free[*core] = false);
        (0..is_free.len()).filter(|core| is_free[*core]).collect()
    }

    /// Neighbours are mostly linked best. Of those that are free, it takes the ones with most cores left.
    fn choose_gpus(&self, group: &[usize], wanted: usize) -> Vec<usize> {
        let (free, room) = (self.free_gpus(group), &self.rooms[group[0]]);
        let (all, cores) = (Vec::from_iter(0..room.gpus), self.free_cores(group[0]));
        let own_cores = |gpus: &[usize]| {
            let is_own =
                |core: &&usize| room.cores[**core].gpu.is_some_and(|it| gpus.contains(&it));
            cores.iter().filter(is_own).count()
        };
        let blocks = all.chunks_exact(wanted.max(1));
        let blocks = blocks.filter(|block| block.iter().all(|gpu| free.contains(gpu)));
        blocks.min_by_key(|block| Reverse(own_cores(block))).unwrap_or(&free)[..wanted].to_vec()
    }

    /// First come the cores of `gpus`, evenly, and then those of their domains. A free GPU keeps its own
    /// cores as long as possible.
    fn choose_cores(&self, at: usize, gpus: &[usize], wanted: usize) -> Vec<usize> {
        let (cores, free_gpus) = (&self.rooms[at].cores, self.free_gpus(&[at]));
        let mut free = self.free_cores(at);
        let is_own = |core: &Core| core.gpu.is_some_and(|gpu| gpus.contains(&gpu));
        let mut domains = Vec::from_iter(cores.iter().filter(|it| is_own(it)).map(|it| it.numa));
        if domains.is_empty() {
            let mut by_domain = free.chunk_by(|a, b| cores[*a].numa == cores[*b].numa);
            domains.extend(by_domain.find(|it| it.len() >= wanted).map(|it| cores[it[0]].numa));
        }
        let mut given = vec![0; self.rooms[at].gpus];
        let mut rank = |core: &Core| match core.gpu.filter(|_| is_own(core)) {
            Some(gpu) => {
                given[gpu] += 1;
                (false, false, false, given[gpu])
            }
            None => {
                let is_spoken_for = core.gpu.is_some_and(|gpu| free_gpus.contains(&gpu));
                (true, !domains.contains(&core.numa), is_spoken_for, 0)
            }
        };
        let ranks = Vec::from_iter(
            cores
                .iter()
                .enumerate()
                .map(|(at, core)| free.binary_search(&at).ok().map(|_| rank(core))),
        );
        free.order_by_key(|core| ranks[*core]);
        free.truncate(wanted);
        free
    }
}
