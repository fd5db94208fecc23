//! Builds a topology from a profile's node type.

use super::NodeType;
use crate::node::{CpuId, CpuSet, Gpu, GpuIndex, Nic, NumaDomain, Topology};

impl NodeType {
    /// Returns `None` if the profile does not give the number of cores. Any other part that the profile
    /// leaves out is empty.
    pub fn topology(&self) -> Option<Topology> {
        let (cores, threads) = (self.cores?, self.threads_per_core.unwrap_or(1));
        let with_threads = |numbers: &mut dyn Iterator<Item = u32>| -> CpuSet {
            numbers.flat_map(|core| (0..threads).map(move |at| CpuId(core + at * cores))).collect()
        };
        let of_set = |set: &CpuSet| with_threads(&mut set.iter().map(|core| core.0));
        let split_evenly = |count: Option<u32>| -> Vec<CpuSet> {
            let (count, border) =
                (count.unwrap_or(0), |part: u32| part * cores / count.unwrap_or(1));
            (0..count).map(|part| with_threads(&mut (border(part)..border(part + 1)))).collect()
        };
        let domains = split_evenly(self.numa_domains);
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
            cores: split_evenly(Some(cores)),
            sockets: split_evenly(self.sockets),
            caches: split_evenly(self.cores_per_cache.and_then(|size| cores.checked_div(size))),
            reserved: of_set(&self.reserved_cores),
            gpus: (0..self.gpus.min(CpuSet::LIMIT)).map(gpu).collect(),
            nics: self.nic_domains.iter().enumerate().map(nic).collect(),
            numa: domains.into_iter().zip(0..).map(|(cpus, id)| NumaDomain { id, cpus }).collect(),
        })
    }
}
