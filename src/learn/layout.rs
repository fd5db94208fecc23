//! What a node sees of itself, in a profile's terms.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::diagnostic::text::count;
use crate::diagnostic::{OkOrLog, Result};
use crate::host::{self, Command, Environment};
use crate::node::{CpuSet, Gpu, GpuModel, Sysfs, Topology};
use crate::site::{GpuPlace, NodeType};
use crate::slurm::variable;

const TIMEOUT: Duration = Duration::from_secs(20);

/// What a job on a node reports about its cores, GPUs and network cards.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Layout {
    pub host: String,
    cores: u32,
    gpus: u32,
    cpu: Option<String>,
    gpu: Option<String>,
    /// This is `None` where the CPUs are not numbered as a profile assumes.
    regular: Option<RegularLayout>,
}

/// The layout of a node whose CPUs are numbered domain by domain.
#[derive(Debug, Clone, Serialize, Deserialize)]
struct RegularLayout {
    numa_domains: Option<u32>,
    cores_per_cache: Option<u32>,
    gpu_places: Vec<GpuPlace>,
    nic_domains: Vec<u32>,
}

impl Layout {
    pub fn of_this_node(environment: &Environment) -> Result<Self> {
        let ask = |program, arguments: &[&str]| {
            let output = Command::new(program, environment).args(arguments).read(TIMEOUT);
            output.ok_or_log().unwrap_or_default()
        };
        let target = ask("gcc", &["-march=native", "-Q", "--help=target"]);
        let cpu = target.lines().find_map(|line| line.trim().strip_prefix("-march="));
        let cards = ask("nvidia-smi", &["--query-gpu=name", "--format=csv,noheader"]);
        Ok(Self {
            host: environment.get(variable::NODE_NAME).map_or_else(host::hostname, str::to_owned),
            cpu: cpu.map(|name| name.trim().to_owned()).filter(|name| !name.is_empty()),
            gpu: cards.lines().find_map(GpuModel::find).map(|model| model.name.clone()),
            ..Self::of(&Sysfs::of(environment).topology()?)
        })
    }

    fn of(node: &Topology) -> Self {
        Self {
            host: String::new(),
            cores: node.cores.len() as u32,
            gpus: node.gpus.len() as u32,
            cpu: None,
            gpu: None,
            regular: RegularLayout::of(node),
        }
    }

    /// Returns Slurm's node type with this layout added, and a sentence on each thing that was left out.
    pub fn added_to(&self, slurm: &NodeType) -> (NodeType, Vec<String>) {
        let (mut node, mut remarks) = (slurm.clone(), Vec::new());
        node.cpu.clone_from(&self.cpu);
        node.gpu = node.gpu.or(self.gpu.clone().filter(|_| node.gpus > 0));
        let counts = [(self.cores, node.cores.unwrap_or(0), "core"), (self.gpus, node.gpus, "GPU")];
        for (seen, declared, what) in counts.into_iter().filter(|counts| counts.0 != counts.1) {
            remarks.push(format!(
                "{} has {} where Slurm counts {declared}. Slurm's count stands.",
                self.host,
                count(seen, what)
            ));
        }
        match self.regular.clone() {
            _ if node.cores != Some(self.cores) => {}
            None => remarks.push(
                "Its CPUs are not numbered domain by domain, so ranks are placed as they start."
                    .into(),
            ),
            Some(RegularLayout { numa_domains, cores_per_cache, gpu_places, nic_domains }) => {
                let gpu_places = if self.gpus == node.gpus { gpu_places } else { Vec::new() };
                node = NodeType {
                    numa_domains,
                    cores_per_cache,
                    gpu_places,
                    nic_domains,
                    numbered_by_slurm: false,
                    ..node
                };
            }
        }
        (node, remarks)
    }
}

impl RegularLayout {
    fn of(node: &Topology) -> Option<Self> {
        let cores = node.cores.len() as u32;
        let domains = |node: &Topology| -> Vec<CpuSet> {
            let all = node.numa.iter().map(|domain| domain.cpus.clone());
            all.filter(|cpus| !cpus.is_empty()).collect()
        };
        let numa = domains(node);
        let parts = |sets: &[CpuSet]| {
            Some(sets.len() as u32).filter(|parts| *parts > 0 && cores.is_multiple_of(*parts))
        };
        let described = NodeType {
            cores: Some(cores),
            threads_per_core: Some(node.threads_per_core() as u32),
            numa_domains: parts(&numa),
            cores_per_cache: parts(&node.caches).map(|caches| cores / caches),
            ..NodeType::default()
        };
        let rebuilt = described.topology()?;
        if rebuilt.cores != node.cores || domains(&rebuilt) != numa {
            return None;
        }
        let domain_of = |near: &CpuSet| {
            let domain = numa.iter().position(|cpus| !near.is_empty() && near.is_subset(cpus));
            domain.map(|index| index as u32)
        };
        let nic_domains: Option<Vec<u32>> =
            node.nics.iter().map(|nic| domain_of(&nic.near)).collect();
        let place = |gpu: &Gpu| {
            let nic = node.nic_for(Some(gpu), &gpu.near).filter(|_| nic_domains.is_some());
            let nic = node.nics.iter().position(|own| Some(&own.name) == nic.as_ref());
            (!gpu.near.is_empty()).then(|| GpuPlace {
                cores: gpu.near.iter().filter(|cpu| cpu.0 < cores).collect(),
                pci: gpu.pci.clone(),
                nic: nic.map(|index| index as u32),
            })
        };
        Some(Self {
            numa_domains: described.numa_domains,
            cores_per_cache: described.cores_per_cache.filter(|_| rebuilt.caches == node.caches),
            gpu_places: node.gpus.iter().map(place).collect::<Option<_>>().unwrap_or_default(),
            nic_domains: nic_domains.unwrap_or_default(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn real() -> NodeType {
        let text = "cores = 16\nthreads_per_core = 2\nnuma_domains = 2\ncores_per_cache = 4\ngpus = 2\n\
                    nic_domains = [1, 0]\n\
                    gpu_places = [{ cores = '8-15', pci = '0000:c1:00.0', nic = 0 }, { cores = '0-7', nic = 1 }]";
        toml::from_str(text).unwrap()
    }

    fn from_slurm(cores: u32) -> NodeType {
        let (cores, threads_per_core) = (Some(cores), Some(2));
        NodeType { cores, threads_per_core, gpus: 2, numbered_by_slurm: true, ..Default::default() }
    }

    #[test]
    fn a_node_gives_what_slurm_does_not_know() {
        let layout = Layout::of(&real().topology().unwrap());
        assert_eq!(layout.added_to(&from_slurm(16)), (real(), Vec::new()));
    }

    #[test]
    fn slurm_s_counts_stand() {
        let (node, remarks) = Layout::of(&real().topology().unwrap()).added_to(&from_slurm(64));
        assert_eq!(node, from_slurm(64));
        assert!(remarks[0].contains("16 cores where Slurm counts 64"), "{remarks:?}");
    }

    #[test]
    fn sockets_that_take_turns_give_no_layout() {
        let mut node = real().topology().unwrap();
        for (domain, first) in node.numa.iter_mut().zip(0..) {
            domain.cpus = (first..32).step_by(2).map(crate::node::CpuId).collect();
        }
        assert_eq!(Layout::of(&node).added_to(&from_slurm(16)).0, from_slurm(16));
    }
}
