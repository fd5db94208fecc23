//! Deals out a node's cores: first those near each rank's GPUs, then the nearest that are left.

use std::collections::VecDeque;

use indexmap::IndexMap;

use crate::node::{CpuSet, Gpu, GpuIndex, Topology};

/// The granted cores, ordered so that each socket, NUMA domain and cache group is one run.
pub(super) struct Pool<'a> {
    topology: &'a Topology,
    cores: Vec<Core>,
}

struct Core {
    /// Its granted threads.
    threads: CpuSet,
    /// Its socket, NUMA domain and cache group.
    groups: [Option<usize>; 3],
}

/// The rank that holds each core of the pool.
type Owners = Vec<Option<usize>>;

impl<'a> Pool<'a> {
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
        cores.sort_by_key(|core| core.groups);
        Self { topology, cores }
    }

    pub fn len(&self) -> usize {
        self.cores.len()
    }

    /// The equal share of cores, cut to what every rank can have near its GPUs if that is any.
    pub fn near_share(&self, gpus: &[Vec<GpuIndex>]) -> usize {
        let homes: Vec<_> = gpus.iter().map(|gpus| home(self.topology, gpus)).collect();
        let share = |(home, _): (&CpuSet, _)| {
            let rivals = homes.iter().filter(|other| other.is_subset(home)).count();
            self.within(home).count() / rivals
        };
        let shares = grouped(&homes, 0..homes.len()).into_iter().map(share);
        shares.filter(|share| *share > 0).fold(self.len() / gpus.len(), usize::min)
    }

    /// The CPUs of each rank, given its GPUs. The pool must hold `each` cores for every rank.
    pub fn assign(&self, gpus: &[Vec<GpuIndex>], each: usize, threads: usize) -> Vec<CpuSet> {
        let homes: Vec<_> = gpus.iter().map(|gpus| home(self.topology, gpus)).collect();
        let closest: Vec<CpuSet> = gpus.iter().map(|gpus| self.closest(gpus)).collect();
        let mut owners: Owners = vec![None; self.len()];
        let mut by_home = grouped(&homes, 0..gpus.len());
        by_home.sort_by_cached_key(|home, _| home.len());
        for (home, mut ranks) in by_home {
            ranks.sort_by_key(|&rank| (closest[rank].first(), gpus[rank].first()));
            let mut by_closest = owners.clone();
            let all_served = grouped(&closest, ranks.iter().copied())
                .into_iter()
                .all(|(cpus, ranks)| self.deal(cpus, &ranks, each, &mut by_closest));
            if all_served {
                owners = by_closest;
            } else {
                self.deal(home, &ranks, each, &mut owners);
            }
        }
        let lacking =
            |rank, owners: &Owners| each - owners.iter().filter(|o| **o == Some(rank)).count();
        for rank in 0..gpus.len() {
            while lacking(rank, &owners) > 0 && self.trade(rank, &homes, &mut owners) {}
        }
        let sockets = homes.iter().map(|home| self.topology.widened_to_sockets(home));
        let anywhere = std::iter::repeat_n(self.topology.cpus(), gpus.len());
        for (rank, reach) in sockets.enumerate().chain(anywhere.enumerate()) {
            let free = self.within(&reach).filter(|&core| owners[core].is_none());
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
            let turn = peers.iter().position(|peer| peer.index == gpu.index).unwrap_or(0);
            let caches: Vec<_> = caches.iter().filter(|cache| cache.is_subset(&gpu.near)).collect();
            match caches.len() / peers.len() {
                each if each > 0 && caches.len().is_multiple_of(peers.len()) => {
                    caches[turn * each..][..each].iter().copied().collect()
                }
                _ => gpu.near.clone(),
            }
        };
        let sets: Vec<CpuSet> =
            gpus.iter().filter_map(|gpu| self.topology.gpu(*gpu)).map(of).collect();
        sets.iter().collect()
    }

    /// Divides the free cores among `cpus` between `ranks`. False if they fall short.
    fn deal(&self, cpus: &CpuSet, ranks: &[usize], each: usize, owners: &mut Owners) -> bool {
        let free: Vec<usize> = self.within(cpus).filter(|&core| owners[core].is_none()).collect();
        for (&rank, share) in ranks.iter().zip(self.divide(&free, ranks.len(), each, 0)) {
            share.iter().take(each).for_each(|&core| owners[core] = Some(rank));
        }
        free.len() >= ranks.len() * each
    }

    /// A run of `cores` for each rank, cut along the borders of the groups from `level` down
    /// wherever that leaves every rank its `each` cores.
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
    fn trade(&self, rank: usize, homes: &[CpuSet], owners: &mut Owners) -> bool {
        // For each rank reached: the rank that wants one of its cores, and that core.
        let mut wanted_by: Vec<Option<(usize, usize)>> = vec![None; homes.len()];
        let mut queue = VecDeque::from([rank]);
        while let Some(mover) = queue.pop_front() {
            for core in self.within(&homes[mover]) {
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
                        if homes[owner] != homes[mover]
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
pub(super) fn home(topology: &Topology, gpus: &[GpuIndex]) -> CpuSet {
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
