//! What a node is made of, whichever source described it.

use std::path::PathBuf;

use super::{CpuSet, GpuIndex, Vendor};

/// Every set holds hardware threads. A source that knows no sockets, domains or caches leaves
/// that list empty.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Topology {
    pub cores: Vec<CpuSet>,
    pub sockets: Vec<CpuSet>,
    pub numa: Vec<NumaDomain>,
    /// The CPUs behind each last-level cache.
    pub caches: Vec<CpuSet>,
    /// Kept from jobs.
    pub reserved: CpuSet,
    /// In the order of their runtime.
    pub gpus: Vec<Gpu>,
    pub nics: Vec<Nic>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct NumaDomain {
    pub id: u32,
    /// Empty where the domain is memory only.
    pub cpus: CpuSet,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Gpu {
    pub index: GpuIndex,
    pub vendor: Option<Vendor>,
    /// Such as `0000:c1:00.0`. The partitions of one device share it.
    pub pci: Option<String>,
    pub uuid: Option<String>,
    /// The closest CPUs; empty where that is unknown.
    pub near: CpuSet,
    /// The file through which a process drives it.
    pub device: Option<PathBuf>,
    /// The name of its NIC, where the source pairs them.
    pub nic: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Nic {
    pub name: String,
    /// The closest CPUs; empty where that is unknown.
    pub near: CpuSet,
}

impl Topology {
    /// Puts the parts in order, and gives each CPU to one NUMA domain: a second kind of memory
    /// beside the same CPUs becomes a domain with memory only.
    pub fn tidied(mut self) -> Self {
        for sets in [&mut self.cores, &mut self.sockets, &mut self.caches] {
            let mut taken = CpuSet::default();
            sets.sort_by_key(CpuSet::first);
            sets.iter_mut().for_each(|set| claim(set, &mut taken));
            sets.retain(|set| !set.is_empty());
        }
        let mut taken = CpuSet::default();
        self.numa.sort_by_key(|domain| (domain.cpus.len(), domain.id));
        self.numa.iter_mut().for_each(|domain| claim(&mut domain.cpus, &mut taken));
        self.numa.sort_by_key(|domain| domain.id);
        self
    }

    pub fn cpus(&self) -> CpuSet {
        self.cores.iter().collect()
    }

    /// The CPUs that a job with the whole node gets.
    pub fn usable_cpus(&self) -> CpuSet {
        self.cpus().difference(&self.reserved)
    }

    pub fn threads_per_core(&self) -> usize {
        self.cores.iter().map(CpuSet::len).max().unwrap_or(1)
    }

    /// The cores that hold any of `cpus`.
    pub fn cores_of<'a>(&'a self, cpus: &'a CpuSet) -> impl Iterator<Item = &'a CpuSet> {
        self.cores.iter().filter(|core| core.intersects(cpus))
    }

    /// The domains that hold any of `cpus`.
    pub fn numa_of<'a>(&'a self, cpus: &'a CpuSet) -> impl Iterator<Item = &'a NumaDomain> {
        self.numa.iter().filter(|domain| domain.cpus.intersects(cpus))
    }

    pub fn numa_ids(&self, cpus: &CpuSet) -> Vec<u32> {
        self.numa_of(cpus).map(|domain| domain.id).collect()
    }

    /// `cpus` with the rest of their NUMA domains.
    pub fn widened_to_numa(&self, cpus: &CpuSet) -> CpuSet {
        self.numa_of(cpus).map(|domain| &domain.cpus).chain([cpus]).collect()
    }

    /// `cpus` with the rest of their sockets.
    pub fn widened_to_sockets(&self, cpus: &CpuSet) -> CpuSet {
        self.sockets.iter().filter(|socket| socket.intersects(cpus)).chain([cpus]).collect()
    }

    pub fn gpu(&self, index: GpuIndex) -> Option<&Gpu> {
        self.gpus.iter().find(|gpu| gpu.index == index)
    }

    /// The NIC closest to a rank's first GPU, or else to its CPUs. GPUs that are equally close to
    /// several divide them in order.
    pub fn nic_for(&self, gpu: Option<&Gpu>, cpus: &CpuSet) -> Option<String> {
        if let Some(paired) = gpu.and_then(|gpu| gpu.nic.clone()) {
            return Some(paired);
        }
        let gpu = gpu.filter(|gpu| !gpu.near.is_empty());
        let from = gpu.map_or(cpus, |gpu| &gpu.near);
        let reaches = [from.clone(), self.widened_to_numa(from), self.widened_to_sockets(from)];
        let nearest = reaches.iter().find_map(|reach| {
            let nics: Vec<_> = self.nics.iter().filter(|nic| nic.near.intersects(reach)).collect();
            let rivals: Vec<_> =
                self.gpus.iter().filter(|gpu| gpu.near.intersects(reach)).collect();
            let turn = rivals.iter().position(|rival| Some(*rival) == gpu).unwrap_or(0);
            nics.get(turn * nics.len() / rivals.len().max(1)).copied()
        });
        nearest.or(self.nics.first()).map(|nic| nic.name.clone())
    }
}

fn claim(set: &mut CpuSet, taken: &mut CpuSet) {
    *set = set.difference(taken);
    *taken = taken.union(set);
}
