//! A partition: one way to ask for nodes, with its limits and its price.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::NodeType;
use crate::diagnostic::{Error, Result, keywords};
use crate::host::Document;
use crate::shape::{Cost, Memory, Request, TimeLimit};

keywords! {
    /// Whether jobs share a partition's nodes.
    #[derive(Default)]
    pub enum Sharing as "sharing" {
        #[default]
        Shared = "shared",
        /// Shared by jobs of one node; larger jobs get whole nodes.
        SingleNode = "single-node",
        WholeNodes = "whole-nodes",
    }
}

/// A set of nodes that a job can ask for, with its limits and its price.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Partition {
    /// The site's name for it, which need not be Slurm's.
    #[serde(skip_deserializing)]
    #[schemars(skip)]
    pub name: String,
    /// Slurm's partition. It is the table's name unless this, `constraint` or `qos` is given.
    pub partition: Option<String>,
    /// The `--constraint` that selects it.
    pub constraint: Option<String>,
    /// The `--qos` that selects it.
    pub qos: Option<String>,
    /// Where Slurm sends a job that selects nothing.
    pub slurm_default: bool,
    /// Never chosen for a job that does not name it.
    pub by_request: bool,
    /// The cluster no longer has it. This removes a partition that an earlier file describes.
    #[serde(skip_serializing)]
    pub absent: bool,
    /// The names of its node types, the main one first.
    pub nodes: Vec<String>,
    /// The node types that `nodes` names. There is always at least one, which may be undescribed.
    #[serde(skip)]
    pub node_types: Vec<NodeType>,
    /// Whether jobs share its nodes; under `single-node`, only jobs of one node do.
    pub sharing: Sharing,
    /// Other jobs can displace its jobs.
    pub preemptible: bool,
    /// The fewest nodes of a job.
    pub min_nodes: Option<u32>,
    /// The most nodes of a job.
    pub max_nodes: Option<u32>,
    /// The longest time limit.
    pub max_time: Option<TimeLimit>,
    /// Shorter limits for smaller jobs.
    pub max_time_by_nodes: Vec<TimeStep>,
    /// The most GPUs of a job.
    pub max_gpus: Option<u32>,
    /// The fewest GPUs on each node, even for a job that uses none.
    pub min_gpus: u32,
    /// The cores of the smallest share of a node.
    pub min_cores: Option<u32>,
    /// The most cores that a job gets on each node.
    pub max_cores_per_node: Option<u32>,
    /// The most cores for each of its GPUs.
    pub max_cores_per_gpu: Option<u32>,
    /// The most memory that a job gets on each node.
    pub max_memory_per_node: Option<Memory>,
    /// The most memory for each of its GPUs.
    pub max_memory_per_gpu: Option<Memory>,
    /// The most jobs of one user, queued or running.
    pub max_jobs: Option<u32>,
    /// The most running jobs of one user.
    pub max_running_jobs: Option<u32>,
    /// What a job that names no memory asks for, for each GPU.
    pub memory_per_gpu: Option<Memory>,
    /// What a job that names no memory asks for, for each core. Without this or `memory_per_gpu`,
    /// Slurm's default stands.
    pub memory_per_core: Option<Memory>,
    /// What a job that names no memory asks for on a whole node, if not the sum of its shares.
    pub whole_node_memory: Option<Memory>,
    /// A job pays for shares of each node: as many as its GPUs, cores or memory take, whichever is
    /// most.
    pub billing: Option<Billing>,
    /// The default toolchain here, where it is not that of the node type or the site.
    pub toolchain: Option<String>,
    /// Shown by `sortie site show`.
    pub note: Option<String>,
}

/// A time limit for jobs up to some size.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TimeStep {
    /// The largest job that the limit holds for.
    pub up_to_nodes: u32,
    /// The limit.
    pub time: TimeLimit,
}

/// What a centre charges for a partition's nodes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Billing {
    /// What the centre counts, such as `GPU-hours`.
    pub unit: String,
    /// The price of one share for one hour.
    pub rate: f64,
    /// The GPUs in one share.
    pub gpus: Option<u32>,
    /// The cores in one share.
    pub cores: Option<u32>,
    /// The memory in one share.
    pub memory: Option<Memory>,
    /// The shares of a whole node, which is the most that it can cost.
    pub shares_per_node: Option<u32>,
    /// Whether a part of a share counts as a whole one.
    #[serde(default)]
    pub round_up: bool,
}

impl Partition {
    pub(super) fn decode(name: &str, document: &Document, known: &[NodeType]) -> Result<Self> {
        let mut partition = Self { name: name.to_owned(), ..document.decode()? };
        if partition.constraint.is_none() && partition.qos.is_none() {
            partition.partition.get_or_insert_with(|| name.to_owned());
        }
        if partition.billing.as_ref().is_some_and(|own| !(0.0..f64::INFINITY).contains(&own.rate)) {
            let place = document.locate(&["billing", "rate"]);
            return Err(Error::new("`rate` must be a number, 0 or more").at(place));
        }
        let node_type = |name: &String| {
            known.iter().find(|node| node.name == *name).cloned().ok_or_else(|| {
                Error::unknown("node type", name, known.iter().map(|node| &node.name))
                    .at(document.locate(&["nodes", name]))
            })
        };
        let node_types = partition.nodes.iter().map(node_type).collect::<Result<_>>()?;
        Ok(partition.with_node_types(node_types))
    }

    pub(super) fn with_node_types(mut self, node_types: Vec<NodeType>) -> Self {
        self.nodes = node_types.iter().map(|node| node.name.clone()).collect();
        self.node_types = node_types;
        if self.node_types.is_empty() {
            self.node_types.push(NodeType::default());
        }
        self
    }

    pub(super) fn has_gpus(&self) -> bool {
        self.node_types.iter().any(|node| node.gpus > 0)
    }

    /// The longest that a job of so many nodes may run.
    pub fn time_limit(&self, nodes: u32) -> Option<TimeLimit> {
        let steps = self.max_time_by_nodes.iter().filter(|step| nodes <= step.up_to_nodes);
        steps.min_by_key(|step| step.up_to_nodes).map(|step| step.time).or(self.max_time)
    }

    /// Whether a job of so many nodes has them to itself without asking.
    pub fn gives_whole_nodes(&self, nodes: u32) -> bool {
        self.sharing == Sharing::WholeNodes || (self.sharing == Sharing::SingleNode && nodes > 1)
    }

    /// The cores of `node` that one job can have here.
    pub fn usable_cores(&self, node: &NodeType) -> Option<u32> {
        [node.usable_cores(), self.max_cores_per_node].into_iter().flatten().min()
    }

    /// The memory of `node` that one job can have here.
    pub fn usable_memory(&self, node: &NodeType) -> Option<Memory> {
        [node.memory, self.max_memory_per_node].into_iter().flatten().min()
    }

    /// The options that select it.
    pub fn selectors(&self) -> impl Iterator<Item = (&'static str, &str)> {
        [("partition", &self.partition), ("constraint", &self.constraint), ("qos", &self.qos)]
            .into_iter()
            .filter_map(|(option, value)| Some((option, value.as_deref()?)))
    }

    /// The most that `request` can cost on `node`.
    pub fn cost(&self, request: &Request, node: &NodeType) -> Option<Cost> {
        let billing = self.billing.as_ref()?;
        let (gpus, cores) = match request.whole_nodes {
            true => (node.gpus.max(request.gpus_per_node), node.usable_cores()),
            false => (request.gpus_per_node, None),
        };
        let cores = cores.unwrap_or(request.cores_per_node());
        let memory = match request.memory {
            Some(Memory::ALL) => node.memory,
            asked => asked,
        };
        let taken = [
            (Some(gpus.into()), billing.gpus.map(u64::from)),
            (Some(cores.into()), billing.cores.map(u64::from)),
            (memory.map(Memory::mebibytes), billing.memory.map(Memory::mebibytes)),
        ]
        .into_iter()
        .filter_map(|(held, share)| Some(held? as f64 / share.filter(|size| *size > 0)? as f64))
        .fold(0.0, f64::max);
        let taken = if billing.round_up { taken.ceil() } else { taken };
        let shares = match billing.shares_per_node.map(f64::from) {
            Some(all) if request.whole_nodes => all,
            all => taken.min(all.unwrap_or(taken)),
        };
        let hours = request.time?.minutes() as f64 / 60.0;
        let amount = billing.rate * shares * f64::from(request.nodes) * hours;
        Some(Cost { amount, unit: billing.unit.clone() })
    }
}
