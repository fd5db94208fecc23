//! The few figures that a run's record keeps of its measurements, and that JSON shows as `usage`.

use serde::{Deserialize, Serialize};

use super::{Measurements, NodeUse};
use crate::diagnostic::keywords;

/// A figure for the whole job needs this share of its nodes. One node of thousands may well be silent.
const LEAST_SAMPLED: f64 = 0.9;
/// The bound on what no sample has seen is loose, so only a wide gap is worth a word.
const DOUBTFUL_MEMORY: u64 = 2 << 30;

/// What a run has used. What was not measured is `None`, and never 0.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    /// The CPU time, as a share of what the cores held could have done.
    pub cpu_percent: Option<f64>,
    /// The bytes of all the job's processes on the fullest node.
    pub peak_memory: Option<u64>,
    /// The energy of all attempts. The other figures are those of the last.
    pub energy_joules: Option<f64>,
    pub queue_seconds: Option<u64>,
    pub gpus: Vec<GpuUsage>,
    pub energy_of: Option<EnergySource>,
    pub cpu_seconds: Option<f64>,
    /// The cores held on all nodes.
    pub cores: Option<u64>,
    /// The bytes that the job may use on its fullest node.
    pub memory_limit: Option<u64>,
    pub sampled_seconds: Option<f64>,
    pub nodes: Option<usize>,
    pub sampled_nodes: Option<usize>,
    /// Why the figures may be too low.
    pub caveats: Vec<String>,
}

/// What one GPU has done.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GpuUsage {
    pub host: String,
    pub pci: Option<String>,
    pub busy_percent: Option<f64>,
    pub peak_memory: Option<u64>,
    pub mean_watts: Option<f64>,
}

keywords! {
    /// What a figure of energy covers.
    pub enum EnergySource as "source of energy" {
        Nodes = "nodes",
        Gpus = "gpus",
    }
}

fn rounded(value: f64) -> f64 {
    (value * 10.0).round() / 10.0
}

impl Measurements {
    pub fn usage(&self) -> Usage {
        let (seconds, held) = (self.seconds, self.nodes.len() + self.other_nodes);
        let has_cpu = |node: &&NodeUse| node.cpu_percent(seconds).is_some();
        let sampled = Vec::from_iter(self.nodes.iter().filter(has_cpu));
        let is_enough = |nodes: usize| nodes > 0 && nodes as f64 >= LEAST_SAMPLED * held as f64;
        let sum = |of: &dyn Fn(&NodeUse) -> f64| sampled.iter().map(|node| of(node)).sum::<f64>();
        let cores = sum(&|node| node.cores.into());
        let percent = sum(&|node| node.cpu_percent(seconds).unwrap_or(0.0) * f64::from(node.cores));
        let heard = self.nodes.iter().filter(|node| node.seconds.is_some()).count();
        let fullest = self.nodes.iter().max_by_key(|node| node.peak_memory);
        let energy = self.energy().zip(self.earlier_joules);
        let gpus = self.gpus().map(|(node, gpu)| GpuUsage {
            host: node.host.clone(),
            pci: gpu.pci.clone(),
            busy_percent: gpu.busy.over(seconds).map(rounded),
            peak_memory: gpu.peak_memory,
            mean_watts: gpu.watts.over(seconds).filter(|watts| *watts > 0.0).map(rounded),
        });
        Usage {
            cpu_percent: is_enough(sampled.len()).then(|| rounded(percent / cores)),
            peak_memory: fullest.filter(|_| is_enough(heard)).and_then(NodeUse::known_peak),
            energy_joules: energy.map(|((_, own), earlier)| rounded(own + earlier)),
            queue_seconds: None,
            gpus: gpus.collect(),
            energy_of: energy.map(|((source, _), _)| source),
            cpu_seconds: is_enough(sampled.len()).then(|| rounded(sum(&|node| node.cpu_seconds))),
            cores: Some(self.nodes.iter().map(|node| u64::from(node.cores)).sum())
                .filter(|it| *it > 0),
            memory_limit: fullest.and_then(|node| node.memory_limit),
            sampled_seconds: Some(rounded(seconds)),
            nodes: Some(held),
            sampled_nodes: Some(heard),
            caveats: self.caveats(),
        }
    }

    fn caveats(&self) -> Vec<String> {
        let most = |of: fn(&NodeUse) -> u64| self.nodes.iter().map(of).max().unwrap_or(0);
        let (seen, bound) =
            (most(|node| node.peak_memory.unwrap_or(0)), most(|node| node.memory_bound));
        let unseen = (bound > 2 * seen + DOUBTFUL_MEMORY)
            .then(|| "its memory may have peaked between samples".into());
        let outside = (self.outside_cpu_seconds >= 1.0).then(|| {
            format!(
                "{:.0}s of CPU time outside its allocation are not counted",
                self.outside_cpu_seconds
            )
        });
        [unseen, outside].into_iter().flatten().collect()
    }

    /// The joules of this attempt. Part of a sum would pass for all of it, so each node or GPU must be known.
    fn energy(&self) -> Option<(EnergySource, f64)> {
        let seconds = self.seconds;
        let of_node =
            |node: &NodeUse| node.watts.over(seconds).filter(|watts| node.is_whole && *watts > 0.0);
        let of_gpus =
            self.gpus().map(|(node, gpu)| gpu.watts.over(seconds).filter(|_| !node.shares_gpus));
        let sums: [(_, Option<f64>); 2] = [
            (EnergySource::Nodes, self.nodes.iter().map(of_node).sum()),
            (EnergySource::Gpus, of_gpus.sum()),
        ];
        sums.into_iter().find_map(|(source, watts)| {
            Some((source, watts.filter(|it| *it > 0.0 && self.other_nodes == 0)? * seconds))
        })
    }
}

impl Usage {
    /// The mean over the GPUs that are known, and their number.
    pub fn gpu_percent(&self) -> Option<(f64, usize)> {
        let known = Vec::from_iter(self.gpus.iter().filter_map(|gpu| gpu.busy_percent));
        (!known.is_empty()).then(|| (known.iter().sum::<f64>() / known.len() as f64, known.len()))
    }
}
