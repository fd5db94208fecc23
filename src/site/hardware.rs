//! A type of node. What a centre does not publish is left out, and stays unknown.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::diagnostic::text::count;
use crate::diagnostic::{Error, Result};
use crate::host::Document;
use crate::node::hwloc::MOST_DEVICES;
use crate::node::{Backend, CpuSet, GpuModel};
use crate::shape::Memory;

/// The hardware of one type of node.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NodeType {
    /// Empty for the nodes of a partition that nothing describes.
    #[serde(skip_deserializing)]
    #[schemars(skip)]
    pub name: String,
    /// The compiler's name for the CPU, as for `-march`.
    pub cpu: Option<String>,
    /// Processor sockets.
    pub sockets: Option<u32>,
    /// Cores in all, the reserved ones included. They are numbered from 0, and the second thread of
    /// core n is CPU n + `cores`.
    pub cores: Option<u32>,
    /// Hardware threads of each core.
    pub threads_per_core: Option<u32>,
    /// NUMA domains, which divide the cores evenly and in order.
    pub numa_domains: Option<u32>,
    /// Cores that share a last-level cache.
    pub cores_per_cache: Option<u32>,
    /// Cores that jobs cannot have.
    pub reserved_cores: CpuSet,
    /// The cores are known only from Slurm, whose numbers need not be the kernel's: no mask can be
    /// made from them.
    pub numbered_by_slurm: bool,
    /// The most that a job can ask for.
    pub memory: Option<Memory>,
    /// The model's name in `data/gpus.toml`.
    pub gpu: Option<String>,
    /// GPUs, as Slurm counts them.
    pub gpus: u32,
    /// The memory of each GPU, where it differs from the model's.
    pub gpu_memory: Option<Memory>,
    /// The type that selects these GPUs in `--gpus-per-node=TYPE:N`.
    pub gres: Option<String>,
    /// The feature that selects these nodes in `--constraint`.
    pub feature: Option<String>,
    /// Where each GPU sits, in the order of their indices.
    pub gpu_places: Vec<GpuPlace>,
    /// The NUMA domain of each network card, in the order of their indices.
    pub nic_domains: Vec<u32>,
    /// The default toolchain for these nodes, where it is not the site's for their backend.
    pub toolchain: Option<String>,
}

/// Where one GPU sits in its node.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GpuPlace {
    /// The cores closest to it.
    pub cores: CpuSet,
    /// Its PCI address, such as `0000:c1:00.0`.
    pub pci: Option<String>,
    /// The index of the network card beside it.
    pub nic: Option<u32>,
}

impl NodeType {
    pub(super) fn decode(name: &str, document: &Document) -> Result<Self> {
        let mut node = Self { name: name.to_owned(), ..document.decode()? };
        if let Some(written) = &node.gpu {
            let model = GpuModel::find(written).ok_or_else(|| {
                Error::unknown("GPU model", written, GpuModel::all().iter().map(|m| &m.name))
                    .hint("for a model that sortie does not know, give `gres` and leave `gpu` out")
                    .at(document.locate(&["gpu"]))
            })?;
            node.gpu = Some(model.name.clone());
        }
        match node.contradiction() {
            Some((key, fault)) => {
                Err(error!("`{key}` of node type `{name}` {fault}").at(document.locate(&[key])))
            }
            None => Ok(node),
        }
    }

    /// Returns a key that disagrees with the others, and how.
    fn contradiction(&self) -> Option<(&'static str, String)> {
        let cores = self.cores.unwrap_or(0);
        let threads = self.threads_per_core.unwrap_or(1);
        if self.cores == Some(0) || threads == 0 || cores.saturating_mul(threads) > CpuSet::LIMIT {
            let key = if threads == 0 { "threads_per_core" } else { "cores" };
            return Some((key, format!("must make from 1 to {} CPUs", CpuSet::LIMIT)));
        }
        if self.gpus > MOST_DEVICES as u32 {
            return Some(("gpus", format!("is above the limit of {MOST_DEVICES}")));
        }
        for (key, parts) in [
            ("sockets", self.sockets),
            ("numa_domains", self.numa_domains),
            ("cores_per_cache", self.cores_per_cache),
        ] {
            if parts.is_some_and(|parts| parts == 0 || !cores.is_multiple_of(parts)) {
                return Some((key, format!("must divide its {}", count(cores, "core"))));
            }
        }
        let is_outside = |set: &CpuSet| set.iter().any(|core| core.0 >= cores);
        if is_outside(&self.reserved_cores) || self.usable_cores() == Some(0) {
            return Some(("reserved_cores", format!("must be a part of its {cores} cores")));
        }
        if self.gpu_places.iter().any(|place| is_outside(&place.cores)) {
            return Some(("gpu_places", format!("names a core beyond its {cores} cores")));
        }
        if !self.gpu_places.is_empty() && self.gpu_places.len() != self.gpus as usize {
            return Some(("gpu_places", format!("must list all its {}", count(self.gpus, "GPU"))));
        }
        (self.gpu.is_some() && self.gpus == 0)
            .then(|| ("gpu", "needs `gpus`, the number on each node".into()))
    }

    /// Takes what Slurm does not report from `known`, the profile's node type with the same counts.
    pub(super) fn take_layout_of(&mut self, known: &Self) {
        // A centre can reserve cores for each job at submission, which its nodes do not show.
        let has_same_reserve = [0, known.reserved_cores.len()].contains(&self.reserved_cores.len());
        *self = Self {
            sockets: known.sockets.or(self.sockets),
            threads_per_core: self.threads_per_core,
            reserved_cores: if has_same_reserve { known } else { &*self }.reserved_cores.clone(),
            numbered_by_slurm: !has_same_reserve || known.numa_domains.is_none(),
            memory: self.memory,
            gres: self.gres.take(),
            feature: self.feature.take(),
            ..known.clone()
        };
    }

    /// Returns false for the placeholder in a partition whose nodes are unknown, which accepts any job.
    pub fn is_described(&self) -> bool {
        !self.name.is_empty()
    }

    pub fn usable_cores(&self) -> Option<u32> {
        Some(self.cores?.saturating_sub(self.reserved_cores.len() as u32))
    }

    pub fn gpu_model(&self) -> Option<&'static GpuModel> {
        GpuModel::named(self.gpu.as_deref()?)
    }

    pub fn backend(&self) -> Option<Backend> {
        self.gpu_model().map(GpuModel::backend)
    }

    /// Whether `wanted`, as `--gpu` takes it, means the GPUs of this node.
    pub fn has_gpu(&self, wanted: &str) -> bool {
        let own_names = [&self.gres, &self.feature].into_iter().flatten();
        let mut names = own_names.chain(self.gpu_model().map(|model| &model.arch));
        self.gpus > 0
            && (names.any(|name| name.eq_ignore_ascii_case(wanted))
                || self.gpu_model().is_some_and(|own| GpuModel::find(wanted) == Some(own)))
    }

    /// The name of its GPUs in messages.
    pub fn gpu_name(&self) -> Option<&str> {
        self.gpu.as_deref().or(self.gres.as_deref())
    }
}
