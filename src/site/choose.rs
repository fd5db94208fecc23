//! From a shape to a request: the first partition that suits it, or why none does.

use std::borrow::Cow;

use indexmap::{IndexMap, IndexSet};

use super::extras::Extras;
use super::fit::{self, Fit, Misfit, Trial};
use super::options::{self, GpuSelector};
use super::{Config, NodeType, Partition, SchedulerKind, Site, local};
use crate::diagnostic::text::{count, quoted_list};
use crate::diagnostic::{Error, Result};
use crate::host::Document;
use crate::node::{Backend, GpuModel};
use crate::shape::{Request, Shape};

/// Far above the largest machine, and far from overflow.
const MOST_RANKS: u64 = 1 << 26;

/// One search for a partition.
struct Search<'a> {
    site: &'a Site,
    shape: &'a Shape,
    /// That of the toolchain, where it has one of its own.
    backend: Option<Backend>,
}

struct Found<'a> {
    partition: &'a Partition,
    /// The node types that the job may land on, the main one first.
    nodes: Vec<&'a NodeType>,
    fit: Fit,
}

type Rejections<'a> = Vec<(&'a str, Misfit)>;

impl Site {
    /// What to ask of the scheduler for `shape`. A missing account is for `require_account`.
    pub fn resolve(&self, shape: &Shape, config: &Config) -> Result<Request> {
        self.resolve_with(shape, config, &Document::default())
    }

    /// As `resolve`, for a recipe: the backends in its `toolchain` table steer the partition too.
    pub fn resolve_with(
        &self,
        shape: &Shape,
        config: &Config,
        recipe_toolchains: &Document,
    ) -> Result<Request> {
        let backend = self.backend_of(shape.toolchain.as_deref(), recipe_toolchains);
        check_counts(shape)?;
        if self.scheduler == SchedulerKind::Local {
            return Ok(local::resolve(shape, backend, &self.environment));
        }
        let (shape, extras) = Extras::separate(shape, self)?;
        check_counts(&shape)?;
        let search = Search { site: self, shape: &shape, backend };
        let named = search.named_partitions()?;
        let Found { partition, nodes, fit: Fit { mut request, .. } } = search.run(&named)?;

        let (selector, nodes) = GpuSelector::pick(partition, nodes, &shape, &request);
        if request.gpus_per_node > 0 {
            let models: IndexSet<&String> = match nodes[0].is_described() {
                true => nodes.iter().filter_map(|node| node.gpu.as_ref()).collect(),
                false => {
                    shape.gpu.iter().filter_map(|gpu| Some(&GpuModel::find(gpu)?.name)).collect()
                }
            };
            request.gpu_models = models.into_iter().cloned().collect();
        }
        request.account = shape.account.clone().or_else(|| {
            let on_gpu_nodes = nodes[0].gpus > 0 || request.gpus_per_node > 0;
            config.account(&self.name, &partition.name, on_gpu_nodes)
        });
        let costs = nodes.iter().filter_map(|node| partition.cost(&request, node));
        request.cost = costs.max_by(|a, b| a.amount.total_cmp(&b.amount));
        let job = options::Job { rules: &self.rules, shape: &shape, partition, nodes: &nodes };
        job.write(&mut request, &selector, &extras)?;
        Ok(request)
    }
}

fn check_counts(shape: &Shape) -> Result<()> {
    let number = |count: Option<std::num::NonZeroU32>| count.map(|count| u64::from(count.get()));
    let (nodes, each) = (number(shape.nodes), number(shape.ranks_per_node));
    let room = nodes.zip(each).map(|(nodes, each)| nodes * each);
    if [nodes, each, room, number(shape.ranks)].into_iter().flatten().any(|n| n > MOST_RANKS) {
        return Err(Error::new(format!("a job can have at most {MOST_RANKS} ranks")));
    }
    if let (Some(nodes), Some(ranks)) = (nodes, number(shape.ranks)) {
        let (all, on) = (count(ranks, "rank"), count(nodes, "node"));
        let fault = match each {
            _ if ranks < nodes => Some(format!("{all} cannot fill {on}")),
            Some(each) if ranks.div_ceil(each) != nodes => {
                Some(format!("{all} at {each} a node do not make {on}"))
            }
            _ => None,
        };
        if let Some(fault) = fault {
            return Err(
                Error::new(fault).hint("leave one of the counts out: it follows from the others")
            );
        }
    }
    if shape.gpus_per_node == Some(0) && shape.gpus_per_rank.is_some_and(|gpus| gpus > 0) {
        return Err(Error::new("a rank cannot have GPUs where its node has none")
            .hint("leave out `gpus_per_node = 0`, or make `gpus_per_rank` 0 too"));
    }
    Ok(())
}

impl<'a> Search<'a> {
    /// The partitions that the shape's partition and QOS leave, if they say anything.
    fn named_partitions(&self) -> Result<Vec<Cow<'a, Partition>>> {
        let all = self.site.partitions();
        let mut named = match &self.shape.partition {
            Some(list) if list.contains(',') => return Ok(vec![Cow::Owned(self.joined(list)?)]),
            Some(name) => self.called(name)?,
            None if all.is_empty() => vec![Cow::Owned(unknown_partition(None))],
            None => Vec::new(),
        };
        let Some(qos) = &self.shape.qos else { return Ok(named) };
        let is_within = |partition: &&Partition| {
            named.is_empty() || named.iter().any(|own| own.partition == partition.partition)
        };
        let has_qos = |partition: &&Partition| partition.qos.as_ref() == Some(qos);
        let with_qos: Vec<_> = all.iter().filter(is_within).filter(has_qos).collect();
        if !with_qos.is_empty() {
            named = with_qos.into_iter().map(Cow::Borrowed).collect();
        } else if !all.is_empty() && all.iter().all(|p| p.qos.is_some()) && !self.site.is_here() {
            return Err(Error::unknown("QOS", qos, all.iter().filter_map(|p| p.qos.as_ref())));
        }
        Ok(named)
    }

    /// By the site's name, else by Slurm's, which several may share.
    fn called(&self, name: &str) -> Result<Vec<Cow<'a, Partition>>> {
        let all = self.site.partitions();
        let exact = all.iter().find(|partition| partition.name == name);
        let is_alias = |partition: &&Partition| {
            partition.name.eq_ignore_ascii_case(name)
                || partition.partition.as_deref() == Some(name)
        };
        let mut found =
            exact.map_or_else(|| all.iter().filter(is_alias).collect(), |one| vec![one]);
        if found.iter().any(|partition| !partition.by_request) {
            found.retain(|partition| !partition.by_request);
        }
        if found.is_empty() {
            found.extend(self.site.partition(name));
        }
        match (found.is_empty(), all.is_empty()) {
            (false, _) => Ok(found.into_iter().map(Cow::Borrowed).collect()),
            (true, true) => Ok(vec![Cow::Owned(unknown_partition(Some(name)))]),
            (true, false) => Err(Error::unknown("partition", name, all.iter().map(|p| &p.name))
                .hint(format!("`sortie site show {}` describes them", self.site.name))),
        }
    }

    /// Slurm takes a list, and starts the job in whichever partition has room first.
    fn joined(&self, list: &str) -> Result<Partition> {
        let mut parts = Vec::new();
        for name in list.split(',') {
            parts.push(self.called(name.trim())?.swap_remove(0).into_owned());
        }
        let selects_alike = |p: &Partition| p.partition.is_some() && p.qos == parts[0].qos;
        if self.site.rules.one_partition || !parts.iter().all(selects_alike) {
            return Err(Error::new(format!("a job on {} names one partition", self.site.name))
                .hint(format!("choose one of `{list}`")));
        }
        let join = |name: fn(&Partition) -> &str| Vec::from_iter(parts.iter().map(name)).join(",");
        let rate =
            |p: &&Partition| p.billing.as_ref().map_or(f64::INFINITY, |billing| billing.rate);
        let dearest = parts.iter().max_by(|a, b| rate(a).total_cmp(&rate(b))).unwrap_or(&parts[0]);
        let joined = Partition {
            name: join(|p| &p.name),
            partition: Some(join(|p| p.partition.as_deref().unwrap_or_default())),
            slurm_default: false,
            sharing: parts.iter().map(|p| p.sharing).min().unwrap_or_default(),
            max_nodes: parts.iter().filter_map(|p| p.max_nodes).min(),
            max_time: parts.iter().filter_map(|p| p.max_time).min(),
            // A bound for the dearest would not hold where another has its nodes to itself.
            billing: dearest
                .billing
                .clone()
                .filter(|_| parts.iter().all(|p| p.sharing == dearest.sharing)),
            ..dearest.clone()
        };
        Ok(joined.with_node_types(parts.iter().flat_map(|p| p.node_types.clone()).collect()))
    }

    /// Whether the job itself says that it uses GPUs, or that it does not.
    fn asks_for_gpus(&self) -> Option<bool> {
        let Shape { gpus_per_rank, gpus_per_node, gpu, .. } = self.shape;
        let counts = [gpus_per_rank, gpus_per_node].into_iter().flatten().min();
        counts.map(|gpus| *gpus > 0).or((!gpu.is_empty()).then_some(true))
    }

    fn run<'p>(&self, named: &'p [Cow<'a, Partition>]) -> Result<Found<'p>>
    where
        'a: 'p,
    {
        let all = self.site.partitions();
        let mut pool: Vec<&Partition> = match named {
            [] => all.iter().filter(|partition| !partition.by_request).collect(),
            _ => named.iter().map(Cow::as_ref).collect(),
        };
        let has_some =
            |pool: &[&Partition], gpus| pool.iter().any(|p| !self.nodes(p, gpus).is_empty());
        // A toolchain for GPUs also runs on a CPU partition that the job names, or on a site of such.
        let by_toolchain = self.backend.map(|backend| backend != Backend::Cpu);
        let has_gpus = pool.iter().flat_map(|p| &p.node_types).any(|node| node.gpus > 0);
        let wish = self.asks_for_gpus().or(by_toolchain.filter(|gpus| !gpus || has_gpus));
        let uses_gpus = wish.unwrap_or(pool.first().is_some_and(|p| p.node_types[0].gpus > 0));
        if named.is_empty() && !has_some(&pool, uses_gpus) && !self.shape.gpu.is_empty() {
            pool = all.iter().filter(|partition| partition.node_types[0].is_described()).collect();
        }
        if named.is_empty() && !uses_gpus && pool.iter().any(|partition| has_cpu_nodes(partition)) {
            pool.retain(|partition| has_cpu_nodes(partition));
        }
        self.check_models(&pool)?;

        let mut rejections = Rejections::new();
        let mut found = self.first_fit(&pool, uses_gpus, &mut rejections);
        // A job too large for a GPU node may be meant for CPUs. One that is over a limit is not.
        if found.is_none()
            && wish.is_none()
            && uses_gpus
            && rejections.iter().all(|(_, m)| !m.is_limit)
        {
            pool.retain(|partition| has_cpu_nodes(partition));
            found = self.first_fit(&pool, false, &mut rejections);
        }
        found.ok_or_else(|| self.refusal(rejections, named, uses_gpus))
    }

    fn check_models(&self, pool: &[&Partition]) -> Result<()> {
        let nodes = || {
            self.site.partitions().iter().chain(pool.iter().copied()).flat_map(|p| &p.node_types)
        };
        let is_unknown =
            |gpu: &&String| GpuModel::find(gpu).is_none() && !nodes().any(|node| node.has_gpu(gpu));
        match self.shape.gpu.iter().find(is_unknown) {
            Some(gpu) if pool.iter().all(|partition| partition.node_types[0].is_described()) => {
                let known: IndexSet<_> = nodes().filter_map(NodeType::gpu_name).collect();
                Err(Error::unknown("GPU model", gpu, known))
            }
            _ => Ok(()),
        }
    }

    /// A partition that hands out whole nodes is the last resort of a job that needs less.
    fn first_fit<'p>(
        &self,
        pool: &[&'p Partition],
        uses_gpus: bool,
        rejections: &mut Rejections<'p>,
    ) -> Option<Found<'p>> {
        let mut wasteful: Option<Found> = None;
        for partition in pool {
            match self.try_partition(partition, uses_gpus) {
                Some(Ok(found)) => {
                    let is_oversized = partition.gives_whole_nodes(1) && !found.fit.fills_nodes;
                    let is_substitute = |first: &Found| first.nodes[0].gpu == found.nodes[0].gpu;
                    if !wasteful.as_ref().is_none_or(is_substitute) {
                        continue;
                    }
                    if !is_oversized || partition.slurm_default {
                        return Some(found);
                    }
                    wasteful.get_or_insert(found);
                }
                Some(Err(misfit)) => rejections.push((&partition.name, misfit)),
                None => {}
            }
        }
        wasteful
    }

    /// `None` when the partition has no node of the right kind.
    fn try_partition<'p>(
        &self,
        partition: &'p Partition,
        uses_gpus: bool,
    ) -> Option<Result<Found<'p>, Misfit>> {
        let peers = self.nodes(partition, uses_gpus);
        let whole_by_count = self.site.rules.whole_nodes_by_count;
        let mut worst = None;
        for (index, node) in peers.iter().enumerate() {
            let shape = self.shape;
            match (Trial { shape, partition, node, peers: &peers, uses_gpus, whole_by_count }).fit()
            {
                Ok(fit) => {
                    let mut nodes = peers.clone();
                    nodes[..=index].rotate_right(1);
                    // One program cannot run on the GPUs of two vendors.
                    nodes.retain(|other| {
                        fit::holds(partition, other, &fit.request)
                            && other.backend().zip(node.backend()).is_none_or(|(a, b)| a == b)
                    });
                    return Some(Ok(Found { partition, nodes, fit }));
                }
                // The later types are mostly the larger ones, and their limit is the one to tell.
                Err(misfit) if worst.as_ref().is_none_or(|last: &Misfit| !last.is_limit) => {
                    worst = Some(misfit);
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
            let mut all = self.site.partitions().iter().flat_map(|p| &p.node_types);
            let vendor_bound = self.backend.filter(|b| [Backend::Cuda, Backend::Hip].contains(b));
            vendor_bound.zip(node.backend()).is_none_or(|(wanted, own)| wanted == own)
                && (named.is_some() || !models.is_empty() || is_for(node) || !all.any(is_for))
        };
        // A gres type, as written, is narrower than the model that it names.
        let is_meant = |node: &NodeType, model: &String| {
            let has_type = |node: &NodeType| node.gres.as_ref() == Some(model);
            if partition.node_types.iter().any(has_type) {
                has_type(node)
            } else {
                node.has_gpu(model)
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
        for (name, misfit) in &rejections {
            by_reason.entry(&misfit.reason).or_default().push(name);
        }
        let mut error = match Vec::from_iter(by_reason.keys().copied())[..] {
            [] => Error::new(format!("{place} has no {}", self.wanted_kind(uses_gpus))),
            [reason] => Error::new(format!("the job does not fit {place}: {reason}")),
            _ => by_reason.iter().fold(
                Error::new(format!("the job fits no partition of {}", site.name)),
                |error, (reason, names)| error.hint(format!("in {}, {reason}", quoted_list(names))),
            ),
        };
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
        error.hint(format!("`sortie site show {}` lists the nodes and limits", site.name))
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

fn has_cpu_nodes(partition: &Partition) -> bool {
    partition.node_types.iter().any(|node| node.gpus == 0)
}

/// For a cluster that could not be asked.
fn unknown_partition(name: Option<&str>) -> Partition {
    let partition = name.map(str::to_owned);
    Partition { name: name.unwrap_or_default().to_owned(), partition, ..Partition::default() }
        .with_node_types(Vec::new())
}
