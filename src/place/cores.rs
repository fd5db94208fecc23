//! Assigns a node's cores to ranks: first those near each rank's GPUs, then the nearest that are left.

use std::collections::VecDeque;

use indexmap::IndexMap;

use crate::host::Sorting;
use crate::node::{CpuSet, Gpu, GpuIndex, Topology};

/// The granted cores, sorted so that those of each socket, NUMA domain and cache group are adjacent.
pub(super) struct CorePool<'a> {
    topology: &'a Topology,
    cores: Vec<Core>,
}

struct Core {
    /// The core's granted threads.
    threads: CpuSet,
    /// The indexes of the core's socket, NUMA domain and cache group.
    groups: [Option<usize>; 3],
}

/// The rank that holds each core of the pool.
type Owners = Vec<Option<usize>>;

impl<'a> CorePool<'a> {
    pub fn new(topology: &'a Topology, granted: &CpuSet) -> Self {
        let granted = granted.difference(&topology.reserved);
        let core = |core: &CpuSet| Core {
            threads: core.intersection(&granted),
            groups: [
                topology.sockets.iter().position(|socket| socket.intersects(core)),
                topology.numa.iter().position(|domain| domain.cpus.intersects(core)),
                topology.caches.iter().position(|cache| cache.intersects(core)),
            ],
        };
        let mut cores: Vec<Core> = topology.cores_of(&granted).map(core).collect();
        cores.order_by_key(|core| core.groups);
        Self { topology, cores }
    }

    pub fn len(&self) -> usize {
        self.cores.len()
    }

    /// The granted threads of each core.
    pub fn in_order(&self) -> impl Iterator<Item = &CpuSet> {
        self.cores.iter().map(|core| &core.threads)
    }

    /// Returns an equal share of the cores, reduced to what every rank can have near its GPUs, if any.
    pub fn near_share(&self, gpus: &[Vec<GpuIndex>]) -> usize {
        let near: Vec<_> = gpus.iter().map(|gpus| near_cpus(self.topology, gpus)).collect();
        let share = |(cpus, _): (&CpuSet, _)| {
            let competitors = near.iter().filter(|other| other.is_subset(cpus)).count();
            self.within(cpus).count() / competitors
        };
        let shares = grouped(&near, 0..near.len()).into_iter().map(share);
        shares.filter(|share| *share > 0).fold(self.len() / gpus.len(), usize::min)
    }

    /// Returns the CPUs of each rank, given its GPUs. The pool must hold `each` cores for every rank.
    pub fn assign(&self, gpus: &[Vec<GpuIndex>], each: usize, threads: usize) -> Vec<CpuSet> {
        let near: Vec<_> = gpus.iter().map(|gpus| near_cpus(self.topology, gpus)).collect();
        let closest: Vec<CpuSet> = gpus.iter().map(|gpus| self.closest(gpus)).collect();
        let mut owners: Owners = vec![None; self.len()];
        let mut by_near_cpus = grouped(&near, 0..gpus.len());
        by_near_cpus.sort_by_cached_key(|cpus, _| cpus.len());
        for (region, mut ranks) in by_near_cpus {
            ranks.order_by_key(|&rank| (closest[rank].first(), gpus[rank].first()));
            let mut by_closest = owners.clone();
            let all_served = grouped(&closest, ranks.iter().copied())
                .into_iter()
                .all(|(cpus, ranks)| self.distribute(cpus, &ranks, each, &mut by_closest));
            if all_served {
                owners = by_closest;
            } else {
                self.distribute(region, &ranks, each, &mut owners);
            }
        }
        let lacking =
            |rank, owners: &Owners| each - owners.iter().filter(|o| **o == Some(rank)).count();
        for rank in 0..gpus.len() {
            while lacking(rank, &owners) > 0 && self.swap_for_near_core(rank, &near, &mut owners) {}
        }
        let sockets = near.iter().map(|cpus| self.topology.widened_to_sockets(cpus));
        let anywhere = std::iter::repeat_n(self.topology.cpus(), gpus.len());
        for (rank, region) in sockets.enumerate().chain(anywhere.enumerate()) {
            let free = self.within(&region).filter(|&core| owners[core].is_none());
            for core in free.take(lacking(rank, &owners)).collect::<Vec<_>>() {
                owners[core] = Some(rank);
            }
        }
        let mut cpus = vec![CpuSet::default(); gpus.len()];
        for (core, owner) in self.cores.iter().zip(owners) {
            if let Some(rank) = owner {
                core.threads.iter().take(threads).for_each(|cpu| cpus[rank].insert(cpu));
            }
        }
        cpus
    }

    fn within(&self, cpus: &CpuSet) -> impl Iterator<Item = usize> {
        (0..self.len()).filter(move |&core| self.cores[core].threads.intersects(cpus))
    }

    /// The CPUs closest to `gpus`. GPUs that are known only to share a domain divide its cache
    /// groups in order.
    fn closest(&self, gpus: &[GpuIndex]) -> CpuSet {
        let Topology { caches, gpus: all, .. } = self.topology;
        let of = |gpu: &Gpu| {
            let peers: Vec<_> = all.iter().filter(|peer| peer.near == gpu.near).collect();
            let position = peers.iter().position(|peer| peer.index == gpu.index).unwrap_or(0);
            let caches: Vec<_> = caches.iter().filter(|cache| cache.is_subset(&gpu.near)).collect();
            match caches.len() / peers.len() {
                each if each > 0 && caches.len().is_multiple_of(peers.len()) => {
                    caches[position * each..][..each].iter().copied().collect()
                }
                _ => gpu.near.clone(),
            }
        };
        let sets: Vec<CpuSet> =
            gpus.iter().filter_map(|gpu| self.topology.gpu(*gpu)).map(of).collect();
        sets.iter().collect()
    }

    /// Divides the free cores among `cpus` between `ranks`. Returns false if there are too few.
    fn distribute(&self, cpus: &CpuSet, ranks: &[usize], each: usize, owners: &mut Owners) -> bool {
        let free: Vec<usize> = self.within(cpus).filter(|&core| owners[core].is_none()).collect();
        for (&rank, share) in ranks.iter().zip(self.divide(&free, ranks.len(), each, 0)) {
            share.iter().take(each).for_each(|&core| owners[core] = Some(rank));
        }
        free.len() >= ranks.len() * each
    }

    /// Returns a slice of `cores` for each rank. The cuts follow the borders of the groups from `level`
    /// down, wherever that leaves every rank its `each` cores.
    fn divide<'c>(
        &self,
        cores: &'c [usize],
        ranks: usize,
        each: usize,
        level: usize,
    ) -> Vec<&'c [usize]> {
        if level == 3 || ranks <= 1 && cores.len() <= each {
            let border = |rank: usize| rank * cores.len() / ranks;
            return (0..ranks).map(|rank| &cores[border(rank)..border(rank + 1)]).collect();
        }
        let group = |core: &usize| self.cores[*core].groups[level];
        let parts: Vec<&[usize]> = cores.chunk_by(|a, b| group(a) == group(b)).collect();
        let sizes: Vec<usize> = parts.iter().map(|part| part.len()).collect();
        if let Some(counts) = spread(&sizes, ranks, each) {
            let shares = parts.iter().zip(counts).filter(|(_, ranks)| *ranks > 0);
            return shares
                .flat_map(|(part, ranks)| self.divide(part, ranks, each, level + 1))
                .collect();
        }
        let border = |rank: usize| sizes[..rank * sizes.len() / ranks].iter().sum::<usize>();
        let shares: Vec<_> =
            (0..ranks).map(|rank| &cores[border(rank)..border(rank + 1)]).collect();
        if shares.iter().all(|share| share.len() >= each) {
            return shares;
        }
        self.divide(cores, ranks, each, level + 1)
    }

    /// Gets `rank` one more near core by moving other ranks to near cores of their own that are
    /// free. That is possible only where ranks with several GPUs overlap in part.
    fn swap_for_near_core(&self, rank: usize, near: &[CpuSet], owners: &mut Owners) -> bool {
        // For each rank reached: the rank that wants one of its cores, and that core.
        let mut wanted_by: Vec<Option<(usize, usize)>> = vec![None; near.len()];
        let mut queue = VecDeque::from([rank]);
        while let Some(mover) = queue.pop_front() {
            for core in self.within(&near[mover]) {
                match owners[core] {
                    None => {
                        let mut step = Some((mover, core));
                        while let Some((taker, core)) = step {
                            owners[core] = Some(taker);
                            step = wanted_by[taker];
                        }
                        return true;
                    }
                    Some(owner)
                        if near[owner] != near[mover]
                            && owner != rank
                            && wanted_by[owner].is_none() =>
                    {
                        wanted_by[owner] = Some((mover, core));
                        queue.push_back(owner);
                    }
                    Some(_) => {}
                }
            }
        }
        false
    }
}

/// The CPUs that count as near `gpus`: their NUMA domains, or every CPU where none is known.
pub(super) fn near_cpus(topology: &Topology, gpus: &[GpuIndex]) -> CpuSet {
    let near =
        |gpu: &GpuIndex| topology.gpu(*gpu).map(|gpu| &gpu.near).filter(|near| !near.is_empty());
    match gpus.iter().map(near).collect::<Option<CpuSet>>() {
        Some(near) if !near.is_empty() => topology.widened_to_numa(&near),
        _ => topology.cpus(),
    }
}

fn grouped(sets: &[CpuSet], ranks: impl Iterator<Item = usize>) -> IndexMap<&CpuSet, Vec<usize>> {
    let mut groups: IndexMap<_, Vec<_>> = IndexMap::new();
    ranks.for_each(|rank| groups.entry(&sets[rank]).or_default().push(rank));
    groups
}

/// How many ranks each part takes, evenly, if they all fit without straddling two parts.
fn spread(sizes: &[usize], ranks: usize, each: usize) -> Option<Vec<usize>> {
    let total: usize = sizes.iter().sum();
    let mut passed = 0;
    let even_share = |&size: &usize| {
        let before = (passed * ranks).div_ceil(total);
        passed += size;
        ((passed * ranks).div_ceil(total) - before).min(size / each)
    };
    let mut counts: Vec<usize> = sizes.iter().map(even_share).collect();
    for _ in counts.iter().sum()..ranks {
        let room = |part: &usize| sizes[*part] / (counts[*part] + 1);
        let roomiest = (0..sizes.len()).rev().max_by_key(room).filter(|part| room(part) >= each)?;
        counts[roomiest] += 1;
    }
    Some(counts)
}
