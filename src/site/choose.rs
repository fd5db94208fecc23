//! Chooses the first partition that suits a shape, or says why none does.

use std::borrow::Cow;

use indexmap::{IndexMap, IndexSet};

use super::sizing::{self, Rejection, SizedRequest, Sizing};
use super::{Config, NodeType, Partition, Site};
use crate::diagnostic::text::quoted_list;
use crate::diagnostic::{Error, Result};
use crate::node::{Backend, GpuModel};
use crate::shape::Shape;

/// One search for a partition.
pub struct PartitionSearch<'a> {
    pub site: &'a Site,
    pub shape: &'a Shape,
    /// The toolchain's backend, if the toolchain fixes one.
    pub backend: Option<Backend>,
    pub config: &'a Config,
    /// Whether the profile's limits count, beside those that Slurm shows.
    pub trusts_profile: bool,
}

/// The partition that was chosen, and the request that the job makes there.
pub struct PartitionChoice<'a> {
    pub partition: &'a Partition,
    /// The node types that the job may land on, the main one first.
    pub nodes: Vec<&'a NodeType>,
    pub sized: SizedRequest,
}

type Rejections<'a> = Vec<(&'a str, Rejection)>;

impl<'a> PartitionSearch<'a> {
    fn all_node_types(&self) -> impl Iterator<Item = &NodeType> {
        self.site.partitions().iter().flat_map(|partition| &partition.node_types)
    }

    /// Whether the job itself says that it uses GPUs, or that it does not.
    fn asks_for_gpus(&self) -> Option<bool> {
        let Shape { gpus_per_rank, gpus_per_node, gpu, .. } = self.shape;
        let counts = [gpus_per_rank, gpus_per_node].into_iter().flatten().min();
        counts.map(|gpus| *gpus > 0).or((!gpu.is_empty()).then_some(true))
    }

    /// Chooses among the `named` partitions, or among all that are open if the job names none.
    pub fn run<'p>(&self, named: &'p [Cow<'a, Partition>]) -> Result<PartitionChoice<'p>>
    where
        'a: 'p,
    {
        let all = self.site.partitions();
        let mut partitions: Vec<&Partition> = match named {
            [] => all.iter().filter(|partition| !partition.by_request).collect(),
            _ => named.iter().map(Cow::as_ref).collect(),
        };
        let has_some = |partitions: &[&Partition], gpus| {
            partitions.iter().any(|p| !self.nodes(p, gpus).is_empty())
        };
        // A GPU toolchain also serves a job that names a CPU partition, such as a build.
        let by_toolchain = self.backend.map(|backend| backend != Backend::Cpu);
        let has_gpus = partitions.iter().any(|partition| partition.has_gpus());
        let wants_gpus = self.asks_for_gpus().or(by_toolchain.filter(|gpus| !gpus || has_gpus));
        let uses_gpus =
            wants_gpus.unwrap_or(partitions.first().is_some_and(|p| p.node_types[0].gpus > 0));
        if named.is_empty() && !has_some(&partitions, uses_gpus) && !self.shape.gpu.is_empty() {
            // Asking for a GPU model that only `by_request` partitions have counts as naming them.
            partitions =
                all.iter().filter(|partition| partition.node_types[0].is_described()).collect();
        }
        if named.is_empty()
            && !uses_gpus
            && partitions.iter().any(|partition| has_cpu_nodes(partition))
        {
            partitions.retain(|partition| has_cpu_nodes(partition));
        }
        self.check_models(&partitions)?;

        let mut rejections = Rejections::new();
        let mut found = self.first_fit(&partitions, uses_gpus, &mut rejections);
        // A job too large for a GPU node may be meant for CPUs. One that is over a limit is not.
        if found.is_none()
            && wants_gpus.is_none()
            && uses_gpus
            && rejections.iter().all(|(_, m)| !m.is_limit)
        {
            partitions.retain(|partition| has_cpu_nodes(partition));
            found = self.first_fit(&partitions, false, &mut rejections);
        }
        found.ok_or_else(|| self.refusal(rejections, named, uses_gpus))
    }

    fn check_models(&self, partitions: &[&Partition]) -> Result<()> {
        self.shape.gpu.iter().try_for_each(|gpu| check_is_one_model(gpu))?;
        let nodes = || self.all_node_types().chain(partitions.iter().flat_map(|p| &p.node_types));
        let is_unknown =
            |gpu: &&String| GpuModel::find(gpu).is_none() && !nodes().any(|node| node.has_gpu(gpu));
        match self.shape.gpu.iter().find(is_unknown) {
            Some(gpu)
                if partitions.iter().all(|partition| partition.node_types[0].is_described()) =>
            {
                let known: IndexSet<_> = nodes().filter_map(NodeType::gpu_name).collect();
                Err(Error::unknown("GPU model", gpu, known))
            }
            _ => Ok(()),
        }
    }

    /// Returns the first partition that can take the job. One that hands out whole nodes is the last
    /// resort for a job that needs less.
    fn first_fit<'p>(
        &self,
        partitions: &[&'p Partition],
        uses_gpus: bool,
        rejections: &mut Rejections<'p>,
    ) -> Option<PartitionChoice<'p>> {
        let mut wasteful: Option<PartitionChoice> = None;
        for partition in partitions {
            match self.try_partition(partition, uses_gpus) {
                Some(Ok(found)) => {
                    let is_oversized = partition.gives_whole_nodes(1) && !found.sized.fills_nodes;
                    let is_substitute =
                        |first: &PartitionChoice| first.nodes[0].gpu == found.nodes[0].gpu;
                    if !wasteful.as_ref().is_none_or(is_substitute) {
                        continue;
                    }
                    if !is_oversized || partition.slurm_default {
                        return Some(found);
                    }
                    wasteful.get_or_insert(found);
                }
                Some(Err(rejection)) => rejections.push((&partition.name, rejection)),
                None => {}
            }
        }
        wasteful
    }

    /// Returns `None` when the partition has no node of the right kind.
    fn try_partition<'p>(
        &self,
        partition: &'p Partition,
        uses_gpus: bool,
    ) -> Option<Result<PartitionChoice<'p>, Rejection>> {
        let candidates = self.nodes(partition, uses_gpus);
        let (shape, whole_by_count) = (self.shape, self.site.rules.whole_nodes_by_count);
        let mut worst = None;
        let on_gpu_nodes = candidates.first()?.gpus > 0;
        let configured = || self.config.account(&self.site.name, &partition.name, on_gpu_nodes);
        let (qos, account) = (shape.qos.as_deref(), shape.account.clone().or_else(configured));
        let asks = !self.trusts_profile || self.site.shows_all_limits();
        let live =
            asks.then(|| self.site.with_live_limits(partition, qos, account.as_deref())).flatten();
        let written = Some(partition).filter(|_| self.trusts_profile || live.is_none());
        let limits = Vec::from_iter(live.iter().chain(written));
        for (index, node) in candidates.iter().enumerate() {
            let sizing = Sizing {
                shape,
                partition,
                limits: &limits,
                node,
                candidates: &candidates,
                uses_gpus,
                whole_by_count,
            };
            match sizing.size() {
                Ok(sized) => {
                    let mut nodes = candidates.clone();
                    nodes[..=index].rotate_right(1);
                    // One program cannot run on the GPUs of two vendors.
                    nodes.retain(|other| {
                        sizing::can_run_on(partition, other, &sized.request)
                            && other.backend().zip(node.backend()).is_none_or(|(a, b)| a == b)
                    });
                    return Some(Ok(PartitionChoice { partition, nodes, sized }));
                }
                // Later node types are mostly the larger ones, so the last rejection is the one to
                // report.
                Err(rejection) if worst.as_ref().is_none_or(|last: &Rejection| !last.is_limit) => {
                    worst = Some(rejection);
                }
                Err(_) => {}
            }
        }
        worst.map(Err)
    }

    /// The node types of `partition` that are of the kind that the job wants.
    fn nodes<'p>(&self, partition: &'p Partition, uses_gpus: bool) -> Vec<&'p NodeType> {
        let Shape { gpu: models, toolchain, partition: named, .. } = self.shape;
        let mut nodes: Vec<&NodeType> = partition.node_types.iter().collect();
        if !uses_gpus {
            if has_cpu_nodes(partition) && self.shape.gpus_per_node.unwrap_or(0) == 0 {
                nodes.retain(|node| node.gpus == 0);
            }
            return nodes;
        }
        let suits_toolchain = |node: &NodeType| {
            let is_for = |node: &NodeType| toolchain.is_some() && node.toolchain == *toolchain;
            let mut all = self.all_node_types();
            let vendor_bound = self.backend.filter(|b| [Backend::Cuda, Backend::Hip].contains(b));
            vendor_bound.zip(node.backend()).is_none_or(|(wanted, own)| wanted == own)
                && (named.is_some() || !models.is_empty() || is_for(node) || !all.any(is_for))
        };
        let site_has = |model: &String| self.all_node_types().any(|node| node.has_gpu(model));
        // A gres type, as written, is narrower than the model that it names.
        let is_meant = |node: &NodeType, model: &String| {
            let has_type = |node: &NodeType| node.gres.as_ref() == Some(model);
            // A whole card of another partition does not stand for a type such as a MIG slice.
            let is_only_a_type =
                GpuModel::named(model).is_none() && self.all_node_types().any(has_type);
            if is_only_a_type || partition.node_types.iter().any(has_type) {
                has_type(node)
            } else {
                // Where a cluster does not say what its GPUs are, the job's model is taken on trust.
                node.has_gpu(model) || (node.gpu_name().is_none() && !site_has(model))
            }
        };
        nodes.retain(|node| {
            !node.is_described()
                || (node.gpus > 0
                    && suits_toolchain(node)
                    && (models.is_empty() || models.iter().any(|model| is_meant(node, model))))
        });
        nodes
    }

    fn refusal(&self, rejections: Rejections, named: &[Cow<Partition>], uses_gpus: bool) -> Error {
        let site = self.site;
        let place = match named {
            [only] if !only.name.is_empty() => {
                format!("partition `{}` of {}", only.name, site.name)
            }
            _ => site.name.clone(),
        };
        let mut by_reason: IndexMap<&str, Vec<&str>> = IndexMap::new();
        for (name, rejection) in &rejections {
            by_reason.entry(&rejection.reason).or_default().push(name);
        }
        let mut error = match Vec::from_iter(by_reason.keys().copied())[..] {
            [] => error!("{place} has no {}", self.wanted_kind(uses_gpus)),
            [reason] => error!("the job does not fit {place}: {reason}"),
            _ => by_reason.iter().fold(
                error!("the job fits no partition of {}", site.name),
                |error, (reason, names)| error.hint(format!("in {}, {reason}", quoted_list(names))),
            ),
        };
        if let [only] = named {
            error = error.about(&only.name);
        }
        let fits = |partition: &&Partition| {
            partition.node_types[0].is_described()
                && (uses_gpus || has_cpu_nodes(partition))
                && matches!(self.try_partition(partition, uses_gpus), Some(Ok(_)))
        };
        let others: Vec<_> = site.partitions().iter().filter(fits).map(|p| &p.name).collect();
        if !others.is_empty() {
            error =
                error.hint(format!("it fits {}: name one with `--partition`", quoted_list(others)));
        } else if rejections.is_empty() {
            error = error.hint("`--gpus-per-rank 0` runs the job without GPUs");
        }
        let is_limit = rejections.iter().any(|(_, rejection)| rejection.is_limit);
        error
            .hint(format!("`sortie site show {}` lists the nodes and limits", site.name))
            .breaking(if is_limit { "over-limit" } else { "does-not-fit" })
    }

    fn wanted_kind(&self, uses_gpus: bool) -> String {
        let for_toolchain = self.backend.map(|backend| format!(" for a {backend} toolchain"));
        match &self.shape.gpu[..] {
            _ if !uses_gpus => "partition that is open to a job that names none".into(),
            [] => format!("GPUs{}", for_toolchain.unwrap_or_default()),
            models => format!("{} GPUs{}", quoted_list(models), for_toolchain.unwrap_or_default()),
        }
    }
}

/// Refuses a constraint or a gres given as a model. `GpuModel::find` would find one model inside it, and
/// the rest would be dropped in silence.
fn check_is_one_model(gpu: &str) -> Result<()> {
    let parts = gpu.split(['|', '&', ' ', ';']);
    let models: IndexMap<&str, &str> =
        parts.filter_map(|part| Some((GpuModel::find(part)?.name.as_str(), part))).collect();
    if models.len() > 1 {
        let list = Vec::from_iter(models.into_values()).join(",");
        return Err(error!("`{gpu}` is more than one GPU model")
            .about(gpu)
            .hint(format!("separate them with commas: `{list}`")));
    }
    match gpu.rsplit_once(':') {
        Some((model, count)) if count.parse::<u32>().is_ok_and(|count| count != 1) => {
            Err(error!("`{gpu}` is a GPU model and a count")
                .about(gpu)
                .hint(format!("give them apart: `--gpu {model} --gpus-per-node {count}`")))
        }
        _ => Ok(()),
    }
}

fn has_cpu_nodes(partition: &Partition) -> bool {
    partition.node_types.iter().any(|node| node.gpus == 0)
}
