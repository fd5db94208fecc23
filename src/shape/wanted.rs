//! The job shape as a person gives it: the same names as flags and as recipe keys.

use std::num::NonZeroU32;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Framework, Memory, TimeLimit};
use crate::host::Words;

/// The size and resources that a person asks for. The site decides whatever is left open.
#[derive(
    Debug, Clone, Default, PartialEq, Eq, Hash, clap::Args, Serialize, Deserialize, JsonSchema,
)]
#[serde(default)]
#[command(next_help_heading = "Job shape", about = None, long_about = None)]
pub struct Shape {
    /// Nodes; given alone, whole nodes with one rank per GPU
    #[arg(long, short_alias = 'N', value_name = "N")]
    pub nodes: Option<NonZeroU32>,
    /// Ranks in all
    #[arg(long, short_alias = 'n', alias = "ntasks", value_name = "N")]
    pub ranks: Option<NonZeroU32>,
    /// Ranks on each node
    #[arg(long, alias = "ntasks-per-node", value_name = "N")]
    pub ranks_per_node: Option<NonZeroU32>,
    /// GPUs for each rank; 0 for a job without GPUs
    #[arg(long, value_name = "N")]
    pub gpus_per_rank: Option<u32>,
    /// GPUs on each node; ranks share them when they outnumber them
    #[arg(long, value_name = "N")]
    pub gpus_per_node: Option<u32>,
    /// Cores for each rank
    #[arg(long, value_name = "N")]
    pub cores_per_rank: Option<NonZeroU32>,
    /// Hardware threads to use on each core
    #[arg(long, value_name = "N")]
    pub threads_per_core: Option<NonZeroU32>,
    /// Time limit, such as 10m, 1h30m or 1-12:00:00
    #[arg(long, short_alias = 't')]
    pub time: Option<TimeLimit>,
    /// Memory on each node, such as 24G
    #[arg(long, alias = "mem")]
    pub memory: Option<Memory>,
    /// Partition, as `sortie site show` lists them
    #[arg(long, short_alias = 'p', value_name = "NAME")]
    pub partition: Option<String>,
    /// Slurm's quality of service
    #[arg(long, short_alias = 'q', value_name = "NAME")]
    pub qos: Option<String>,
    /// Account to charge
    #[arg(long, short_alias = 'A', value_name = "NAME")]
    pub account: Option<String>,
    /// Reservation to run in
    #[arg(long, value_name = "NAME")]
    pub reservation: Option<String>,
    /// Take whole nodes
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    pub exclusive: Option<bool>,
    /// GPU models that the job may run on
    #[arg(long, value_name = "MODEL,...", value_delimiter = ',')]
    #[serde(deserialize_with = "comma_separated")]
    #[schemars(with = "Words")]
    pub gpu: Vec<String>,
    /// How ranks find each other and their GPU: mpi, torch, jax or none [default: from the program]
    #[arg(long, value_name = "NAME")]
    pub framework: Option<Framework>,
    /// Toolchain to build and run with
    #[arg(long, value_name = "NAME")]
    pub toolchain: Option<String>,
    /// One more module, to build and run with
    #[arg(long = "module", value_name = "NAME", value_delimiter = ',')]
    #[serde(skip)]
    pub added_modules: Vec<String>,
    /// Any other option for sbatch, such as --sbatch=--mail-type=END
    #[arg(long, value_name = "OPTION", allow_hyphen_values = true)]
    #[serde(deserialize_with = "Words::into_list")]
    #[schemars(with = "Words")]
    pub sbatch: Vec<String>,
}

fn comma_separated<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    let words = Words::into_list(from)?;
    Ok(words.iter().flat_map(|word| word.split(',')).map(|word| word.trim().to_owned()).collect())
}

impl Shape {
    /// The key that does the work of an option of `sbatch`, where it has another name.
    pub fn key_for_sbatch_option(option: &str) -> Option<&'static str> {
        Some(match option {
            "ntasks" => "ranks",
            "ntasks-per-node" => "ranks_per_node",
            "cpus-per-task" => "cores_per_rank",
            "gpus-per-task" => "gpus_per_rank",
            "gpus" | "gres" => "gpus_per_node",
            "mem" => "memory",
            _ => return None,
        })
    }

    /// Merges two shapes, with `over` winning. A count from `self` is dropped if it contradicts `over`.
    pub fn under(&self, over: &Self) -> Self {
        let text = |over: &Option<String>, base: &Option<String>| over.clone().or(base.clone());
        let mut shape = Self {
            nodes: over.nodes.or(self.nodes),
            ranks: over.ranks.or(self.ranks),
            ranks_per_node: over.ranks_per_node.or(self.ranks_per_node),
            gpus_per_rank: over.gpus_per_rank.or(self.gpus_per_rank),
            gpus_per_node: over.gpus_per_node.or(self.gpus_per_node),
            cores_per_rank: over.cores_per_rank.or(self.cores_per_rank),
            threads_per_core: over.threads_per_core.or(self.threads_per_core),
            time: over.time.or(self.time),
            memory: over.memory.or(self.memory),
            partition: text(&over.partition, &self.partition),
            qos: text(&over.qos, &self.qos),
            account: text(&over.account, &self.account),
            reservation: text(&over.reservation, &self.reservation),
            exclusive: over.exclusive.or(self.exclusive),
            gpu: if over.gpu.is_empty() { &self.gpu } else { &over.gpu }.clone(),
            framework: over.framework.or(self.framework),
            toolchain: text(&over.toolchain, &self.toolchain),
            added_modules: [self.added_modules.as_slice(), &over.added_modules].concat(),
            sbatch: [self.sbatch.as_slice(), &over.sbatch].concat(),
        };
        if !self.counts_contradict() {
            if shape.counts_contradict() && over.ranks.is_none() {
                shape.ranks = None;
            }
            if shape.counts_contradict() && over.nodes.is_none() {
                shape.nodes = None;
            }
            if shape.counts_contradict() && over.ranks_per_node.is_none() {
                shape.ranks_per_node = None;
            }
        }
        shape
    }

    /// Returns the `sbatch` options that ask for this shape, without any site's rules.
    pub fn as_sbatch_options(&self) -> Vec<String> {
        fn option(name: &str, value: Option<impl std::fmt::Display>) -> Option<String> {
            Some(format!("--{name}={}", value?))
        }
        let named = [
            option("nodes", self.nodes),
            option("ntasks", self.ranks),
            option("ntasks-per-node", self.ranks_per_node),
            option("gpus-per-task", self.gpus_per_rank),
            option("gpus-per-node", self.gpus_per_node),
            option("cpus-per-task", self.cores_per_rank),
            option("threads-per-core", self.threads_per_core),
            option("time", self.time.map(TimeLimit::to_slurm)),
            option("mem", self.memory),
            option("partition", self.partition.as_ref()),
            option("qos", self.qos.as_ref()),
            option("account", self.account.as_ref()),
            option("reservation", self.reservation.as_ref()),
            (self.exclusive == Some(true)).then(|| "--exclusive".to_owned()),
        ];
        named.into_iter().flatten().chain(self.sbatch.iter().cloned()).collect()
    }

    fn counts_contradict(&self) -> bool {
        match (self.nodes, self.ranks, self.ranks_per_node) {
            (Some(nodes), Some(ranks), Some(each)) => ranks.div_ceil(each) != nodes,
            (Some(nodes), Some(ranks), None) => ranks < nodes,
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shape(text: &str) -> Shape {
        toml::from_str(text).unwrap()
    }

    #[test]
    fn an_inherited_count_gives_way() {
        let recipe = shape("nodes = 2\nranks_per_node = 4\ntime = '5m'");
        assert_eq!(
            recipe.under(&shape("ranks = 16")),
            shape("ranks = 16\nranks_per_node = 4\ntime = '5m'")
        );
        assert_eq!(shape("ranks = 4").under(&shape("nodes = 2")), shape("nodes = 2\nranks = 4"));
    }
}
