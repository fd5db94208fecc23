//! What a node is made of, whichever source described it.

use std::path::PathBuf;

use super::{CpuSet, GpuIndex, Vendor};
use crate::host::Sorting;

/// The parts of a node, as sets of hardware threads. A list is empty if the source does not know it.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Topology {
    pub cores: Vec<CpuSet>,
    pub sockets: Vec<CpuSet>,
    pub numa: Vec<NumaDomain>,
    /// The CPUs behind each last-level cache.
    pub caches: Vec<CpuSet>,
    /// The CPUs that jobs may not use.
    pub reserved: CpuSet,
    /// The GPUs, in the order in which their runtime numbers them.
    pub gpus: Vec<Gpu>,
    pub nics: Vec<Nic>,
}

/// A NUMA domain. A domain with memory only has no CPUs.
#[derive(Debug, Clone, PartialEq)]
pub struct NumaDomain {
    pub id: u32,
    pub cpus: CpuSet,
}

/// One GPU of a node, or one partition of a GPU that its runtime shows as a device.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Gpu {
    pub index: GpuIndex,
    pub vendor: Option<Vendor>,
    /// The PCI address, such as `0000:c1:00.0`. The partitions of one device share it.
    pub pci: Option<String>,
    pub uuid: Option<String>,
    /// The closest CPUs; empty where that is unknown.
    pub near: CpuSet,
    /// The file through which a process drives it.
    pub device: Option<PathBuf>,
    /// The name of its NIC, where the source pairs them.
    pub nic: Option<String>,
}

/// A network card that MPI may use.
#[derive(Debug, Clone, PartialEq)]
pub struct Nic {
    pub name: String,
    /// The closest CPUs; empty where that is unknown.
    pub near: CpuSet,
}

impl Topology {
    /// Puts the parts in order, and gives each CPU to one NUMA domain: a second kind of memory
    /// beside the same CPUs becomes a domain with memory only.
    pub fn normalized(mut self) -> Self {
        for sets in [&mut self.cores, &mut self.sockets, &mut self.caches] {
            let mut taken = CpuSet::default();
            sets.order_by_key(CpuSet::first);
            sets.iter_mut().for_each(|set| remove_taken(set, &mut taken));
            sets.retain(|set| !set.is_empty());
        }
        let mut taken = CpuSet::default();
        self.numa.order_by_key(|domain| (domain.cpus.len(), domain.id));
        self.numa.iter_mut().for_each(|domain| remove_taken(&mut domain.cpus, &mut taken));
        self.numa.order_by_key(|domain| domain.id);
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

    /// Returns `cpus` with the rest of their NUMA domains.
    pub fn widened_to_numa(&self, cpus: &CpuSet) -> CpuSet {
        self.numa_of(cpus).map(|domain| &domain.cpus).chain([cpus]).collect()
    }

    /// Returns `cpus` with the rest of their sockets.
    pub fn widened_to_sockets(&self, cpus: &CpuSet) -> CpuSet {
        self.sockets.iter().filter(|socket| socket.intersects(cpus)).chain([cpus]).collect()
    }

    pub fn gpu(&self, index: GpuIndex) -> Option<&Gpu> {
        self.gpus.iter().find(|gpu| gpu.index == index)
    }

    /// Names the NIC closest to a rank's first GPU, or else to its CPUs. GPUs that are equally close to
    /// several NICs share those out in order.
    pub fn nic_for(&self, gpu: Option<&Gpu>, cpus: &CpuSet) -> Option<String> {
        if let Some(paired) = gpu.and_then(|gpu| gpu.nic.clone()) {
            return Some(paired);
        }
        let gpu = gpu.filter(|gpu| !gpu.near.is_empty());
        let from = gpu.map_or(cpus, |gpu| &gpu.near);
        let regions = [from.clone(), self.widened_to_numa(from), self.widened_to_sockets(from)];
        let nearest = regions.iter().find_map(|region| {
            let nics: Vec<_> = self.nics.iter().filter(|nic| nic.near.intersects(region)).collect();
            let nearby_gpus: Vec<_> =
                self.gpus.iter().filter(|gpu| gpu.near.intersects(region)).collect();
            let position = nearby_gpus.iter().position(|other| Some(*other) == gpu).unwrap_or(0);
            nics.get(position * nics.len() / nearby_gpus.len().max(1)).copied()
        });
        nearest.or(self.nics.first()).map(|nic| nic.name.clone())
    }
}

fn remove_taken(set: &mut CpuSet, taken: &mut CpuSet) {
    *set = set.difference(taken);
    *taken = taken.union(set);
}
