//! A profile's node type as a topology.

use super::NodeType;
use crate::node::{CpuId, CpuSet, Gpu, GpuIndex, Nic, NumaDomain, Topology};

impl NodeType {
    /// `None` where the profile does not give the number of cores. Of the rest, what it leaves out
    /// is empty.
    pub fn topology(&self) -> Option<Topology> {
        let (cores, threads) = (self.cores?, self.threads_per_core.unwrap_or(1));
        let with_threads = |numbers: &mut dyn Iterator<Item = u32>| -> CpuSet {
            numbers.flat_map(|core| (0..threads).map(move |at| CpuId(core + at * cores))).collect()
        };
        let of_set = |set: &CpuSet| with_threads(&mut set.iter().map(|core| core.0));
        let runs = |count: Option<u32>| -> Vec<CpuSet> {
            let (count, border) = (count.unwrap_or(0), |run: u32| run * cores / count.unwrap_or(1));
            (0..count).map(|run| with_threads(&mut (border(run)..border(run + 1)))).collect()
        };
        let domains = runs(self.numa_domains);
        let gpu = |index: u32| {
            let place = self.gpu_places.get(index as usize);
            Gpu {
                index: GpuIndex(index),
                vendor: self.gpu_model().map(|model| model.vendor),
                pci: place.and_then(|place| place.pci.clone()),
                near: place.map(|place| of_set(&place.cores)).unwrap_or_default(),
                nic: place.and_then(|place| place.nic).map(|nic| nic.to_string()),
                ..Gpu::default()
            }
        };
        let nic = |(index, domain): (usize, &u32)| Nic {
            name: index.to_string(),
            near: domains.get(*domain as usize).cloned().unwrap_or_default(),
        };
        Some(Topology {
            cores: runs(Some(cores)),
            sockets: runs(self.sockets),
            caches: runs(self.cores_per_cache.and_then(|size| cores.checked_div(size))),
            reserved: of_set(&self.reserved_cores),
            gpus: (0..self.gpus.min(CpuSet::LIMIT)).map(gpu).collect(),
            nics: self.nic_domains.iter().enumerate().map(nic).collect(),
            numa: domains.into_iter().zip(0..).map(|(cpus, id)| NumaDomain { id, cpus }).collect(),
        })
    }
}
