//! Whether a job suits an allocation, and the part of it that the job gets. Nothing here does I/O.

use std::cmp::Reverse;
use std::num::NonZeroU32;

use indexmap::IndexSet;

use crate::diagnostic::text::count;
use crate::diagnostic::{Error, Result};
use crate::host::Sorting;
use crate::job::AllocationShare;
use crate::node::GpuModel;
use crate::recipe::{Job, Point};
use crate::shape::{Memory, Request, Shape};
use crate::site::{Partition, Site};
use crate::slurm::script::STEP_NAME;
use crate::slurm::{Allocation, HeldNode};

/// The part of a job's shape that does not give way to an allocation: the flags, and what sets the point
/// apart from the others, since its results carry that label.
pub fn insisted_on(flags: &Shape, point: &Point, job: &Job) -> Shape {
    fn only_if<T: Clone + Default>(is_set: bool, value: &T) -> T {
        if is_set { value.clone() } else { T::default() }
    }
    let (own, varies) = (&job.shape, |key| point.contains_key(key));
    let varied = Shape {
        gpu: only_if(varies("gpu") || job.case.contains_key("gpu"), &own.gpu),
        partition: only_if(
            varies("partition") || job.case.contains_key("partition"),
            &own.partition,
        ),
        gpus_per_rank: only_if(varies("gpus_per_rank"), &own.gpus_per_rank),
        time: only_if(varies("time"), &own.time),
        memory: only_if(varies("memory"), &own.memory),
        qos: only_if(varies("qos"), &own.qos),
        account: only_if(varies("account"), &own.account),
        reservation: only_if(varies("reservation"), &own.reservation),
        exclusive: only_if(varies("exclusive"), &own.exclusive),
        sbatch: only_if(varies("sbatch"), &own.sbatch),
        ..Shape::default()
    };
    varied.under(flags)
}

/// Each key of `shape`, counts aside, that the allocation does not meet, and what it has instead.
pub fn unmet(held: &Allocation, site: &Site, shape: &Shape) -> Vec<(&'static str, String)> {
    let other = |what: &str, asked: &Option<String>, own: &Option<String>| {
        let asked = asked.as_ref()?;
        match own {
            Some(own) if own.eq_ignore_ascii_case(asked) => None,
            Some(own) => Some(format!("its {what} is `{own}`, not `{asked}`")),
            None => Some(format!("it has no {what}, and `{asked}` is asked for")),
        }
    };
    let partition =
        shape.partition.clone().filter(|names| !names.split(',').any(|it| is_in(held, site, it)));
    let time = shape.time.zip(held.time_left).filter(|(asked, left)| asked > left);
    let lacks_memory = |asked: Memory, node: &HeldNode| match asked {
        Memory::ALL => node.rest.memory.is_some_and(|rest| rest.mebibytes() > 0),
        _ => node.held.memory.is_some_and(|own| own < asked),
    };
    let memory = shape.memory.and_then(|asked| {
        let own = held.nodes.iter().find(|node| lacks_memory(asked, node))?.held.memory?;
        let asked = if asked == Memory::ALL { "all of it".into() } else { asked.to_string() };
        Some(format!("it has {own} of a node's memory, not {asked}"))
    });
    let is_shared = shape.exclusive == Some(true) && !held.nodes.iter().all(HeldNode::is_whole);
    let has_model = |node| shape.gpu.iter().any(|model| has_model(held, site, node, model));
    let lacks_model = !shape.gpu.is_empty()
        && shape.gpus_per_rank != Some(0)
        && !held.nodes.iter().all(has_model);
    let all = [
        ("partition", other("partition", &partition, &held.partition)),
        ("account", other("account", &shape.account, &held.account)),
        ("qos", other("QOS", &shape.qos, &held.qos)),
        ("reservation", other("reservation", &shape.reservation, &held.reservation)),
        (
            "gpu",
            lacks_model
                .then(|| format!("it does not hold {} GPUs on each node", shape.gpu.join(" or "))),
        ),
        ("exclusive", is_shared.then(|| "it does not hold whole nodes".into())),
        ("memory", memory),
        ("time", time.map(|(asked, left)| format!("it has {left} left, not {asked}"))),
        (
            "sbatch",
            shape.sbatch.first().map(|option| format!("`{option}` is an option for a new job")),
        ),
    ];
    all.into_iter().filter_map(|(key, why)| Some((key, why?))).collect()
}

/// Whether the allocation is in what the site, or else Slurm, calls the partition `name`.
fn is_in(held: &Allocation, site: &Site, name: &str) -> bool {
    let Some(Partition { partition, qos, constraint, .. }) = site.partition(name) else {
        return held.partition.as_deref() == Some(name);
    };
    let has_feature = |feature| held.nodes.iter().all(|node| node.features.contains(feature));
    (partition.is_none() || *partition == held.partition)
        && (qos.is_none() || *qos == held.qos)
        && constraint.as_ref().is_none_or(has_feature)
}

fn has_model(held: &Allocation, site: &Site, node: &HeldNode, asked: &str) -> bool {
    let names = if node.gpu_types.is_empty() { &node.features } else { &node.gpu_types };
    let mut models = names.iter().filter_map(|name| GpuModel::find(name)).peekable();
    // A whole card does not stand for a type such as a MIG slice.
    let is_only_a_type =
        GpuModel::named(asked).is_none() && site.node_type_with_gres(asked).is_some();
    if node.held.gpus == 0 || names.iter().any(|name| name.eq_ignore_ascii_case(asked)) {
        node.held.gpus > 0
    } else if models.peek().is_some() {
        !is_only_a_type
            && GpuModel::find(asked).is_some_and(|asked| models.any(|it| it.name == asked.name))
    } else {
        // Slurm does not name the model, so the site's description of the partition decides.
        let types = own_partition(held, site).into_iter().flat_map(|it| &it.node_types);
        types.filter(|it| it.gpu_name().is_some()).all(|it| it.has_gpu(asked))
    }
}

fn own_partition<'s>(held: &Allocation, site: &'s Site) -> Option<&'s Partition> {
    let is_own = |it: &&Partition| it.selectors().next().is_some() && is_in(held, site, &it.name);
    let by_name = held.partition.as_deref().and_then(|name| site.partition(name));
    by_name.or_else(|| site.partitions().iter().find(is_own))
}

/// The request that `resolve` makes of `shape` inside the allocation, and its part of that. The error
/// says why the job cannot run there. `asked` is from `insisted_on`.
pub fn fit(
    held: &Allocation,
    site: &Site,
    shape: &Shape,
    asked: &Shape,
    resolve: impl Fn(&Shape) -> Result<Request>,
) -> Result<(Request, AllocationShare)> {
    if let Some((_, why)) = unmet(held, site, asked).into_iter().next() {
        return Err(Error::new(why));
    }
    let nodes = choose_nodes(held, shape)?;
    let mut shape = as_held(held, site, shape, &nodes);
    let partition = shape.partition.clone();
    // A partition's smallest size binds its jobs, and not their steps.
    if own_partition(held, site).and_then(|it| it.min_nodes) > Some(nodes.len() as u32) {
        shape.partition = None;
    }
    let least = |of: fn(&HeldNode) -> u32| nodes.iter().map(|node| of(node)).min().unwrap_or(0);
    let (cores, gpus) = (least(|node| node.held.cores), least(|node| node.held.gpus));
    let may_be_uneven = shape.ranks.is_some() && shape.ranks_per_node.is_none();
    let whole = resolve(&shape)?;
    let mut ranks_per_node = whole.ranks_per_node;
    if shape.nodes.is_some() && shape.ranks.or(shape.ranks_per_node).is_none() {
        let by_cores = cores / shape.cores_per_rank.map_or(1, u32::from);
        let by_gpus = gpus.checked_div(whole.gpus_per_rank).unwrap_or(by_cores);
        ranks_per_node = ranks_per_node.min(by_cores).min(by_gpus).max(1);
        shape.ranks_per_node = NonZeroU32::new(ranks_per_node);
    }
    let cores_per_rank = whole.cores_per_rank.min(cores / ranks_per_node).max(1);
    shape.cores_per_rank = shape.cores_per_rank.or(NonZeroU32::new(cores_per_rank));
    // Ranks share the GPUs that are held, unless a flag gives each its own.
    if whole.gpus_per_node > gpus
        && whole.gpus_per_rank <= gpus
        && shape.gpus_per_node.or(asked.gpus_per_rank).is_none()
    {
        shape.gpus_per_node = Some(gpus);
    }
    let mut request = resolve(&shape)?;
    if let Some(most) = held.threads_per_core.filter(|most| request.threads_per_core > *most) {
        return Err(error!(
            "it has {} of each core, not {}",
            count(most, "thread"),
            request.threads_per_core
        ));
    }
    let even = spread(&request, &nodes, request.ranks_per_node);
    let ranks = even.or_else(|| spread(&request, &nodes, u32::MAX).filter(|_| may_be_uneven));
    let Some(ranks) = ranks else {
        let all: u32 = nodes.iter().map(|node| node.held.cores).sum();
        let needed = request.ranks.saturating_mul(request.cores_per_rank);
        return Err(match all < needed && all > cores {
            true => error!(
                "it has {} on {}, not {needed}",
                count(all, "core"),
                count(nodes.len(), "node")
            ),
            false => error!(
                "it has {} on a node, not {}",
                count(cores, "core"),
                request.cores_per_node()
            ),
        });
    };
    let fullest = ranks.iter().copied().max().unwrap_or(1);
    if fullest > request.ranks_per_node && shape.gpus_per_node.is_none_or(|wanted| wanted <= gpus) {
        // Slurm spreads such a step as the cores allow, and gives it all the GPUs of each node.
        let lacks_gpus = |(node, ranks): (&&HeldNode, &u32)| {
            node.held.gpus
                < request.gpus_per_rank.saturating_mul(if asked.gpus_per_rank.is_some() {
                    *ranks
                } else {
                    1
                })
        };
        if nodes.iter().zip(&ranks).any(lacks_gpus) {
            return Err(Error::new("it has too few GPUs where it has the cores"));
        }
        request.ranks_per_node = fullest;
        request.step_options.retain(|option| !option.contains("-per-node="));
    } else if request.gpus_per_node > gpus {
        return Err(error!(
            "it has {} on a node, not {}",
            count(gpus, "GPU"),
            request.gpus_per_node
        ));
    }
    request.step_options.push(format!("--job-name={STEP_NAME}"));
    let share = AllocationShare {
        id: held.id.clone(),
        ranks: nodes.iter().map(|node| node.name.clone()).zip(ranks).collect(),
        cpus_per_rank: request.cpus_per_rank(),
        gpus_per_node: request.gpus_per_node,
    };
    let (partition, account) = (partition.or(request.partition), held.account.clone());
    let (options, cost, time, memory) = (Vec::new(), None, asked.time, None);
    Ok((Request { partition, account, options, cost, time, memory, ..request }, share))
}

/// The nodes that have most for `shape`, in Slurm's order.
fn choose_nodes<'a>(held: &'a Allocation, shape: &Shape) -> Result<Vec<&'a HeldNode>> {
    let takes_a_rank = |node: &HeldNode| {
        node.held.cores >= shape.cores_per_rank.map_or(1, u32::from)
            && node.held.gpus >= shape.gpus_per_node.or(shape.gpus_per_rank).unwrap_or(0)
    };
    let able = held.nodes.iter().filter(|node| takes_a_rank(node)).count().max(1);
    let wanted = match (shape.nodes, shape.ranks, shape.ranks_per_node) {
        (Some(nodes), ..) => nodes.get() as usize,
        (None, Some(ranks), Some(each)) => ranks.div_ceil(each).get() as usize,
        (None, Some(ranks), None) => able.min(ranks.get() as usize),
        (None, None, _) => 1,
    };
    if wanted > held.nodes.len() {
        return Err(error!("it has {}, not {wanted}", count(held.nodes.len(), "node")));
    }
    let mut nodes = Vec::from_iter(held.nodes.iter().enumerate());
    nodes.order_by_key(|(_, node)| Reverse((takes_a_rank(node), node.held.gpus, node.held.cores)));
    nodes.truncate(wanted);
    nodes.order_by_key(|(index, _)| *index);
    Ok(nodes.into_iter().map(|(_, node)| node).collect())
}

/// `shape`, with what the allocation has in place of all that gives way to it.
fn as_held(held: &Allocation, site: &Site, own: &Shape, nodes: &[&HeldNode]) -> Shape {
    let mut shape = Shape {
        partition: own_partition(held, site).map(|it| it.name.clone()),
        account: held.account.clone(),
        qos: held.qos.clone(),
        reservation: None,
        time: None,
        memory: None,
        exclusive: own.exclusive.filter(|wanted| !wanted || nodes.iter().all(|it| it.is_whole())),
        sbatch: Vec::new(),
        ..own.clone()
    };
    if shape.ranks.is_some() && shape.ranks_per_node.is_none() {
        shape.nodes = NonZeroU32::new(nodes.len() as u32);
    }
    let gives_count = shape.gpus_per_rank.or(shape.gpus_per_node).is_some();
    let types = held.nodes.iter().flat_map(|node| &node.gpu_types);
    let models =
        IndexSet::<_>::from_iter(types.filter_map(|it| Some(GpuModel::find(it)?.name.clone())));
    if nodes.iter().any(|node| node.held.gpus == 0) && !gives_count {
        (shape.gpus_per_rank, shape.gpu) = (Some(0), Vec::new());
    } else if !models.is_empty() {
        shape.gpu = models.into_iter().collect();
    } else if unmet(held, site, own).iter().any(|(key, _)| *key == "gpu") {
        shape.gpu = Vec::new();
        shape.gpus_per_rank = shape.gpus_per_rank.or((!gives_count).then_some(1));
    }
    shape
}

/// The ranks on each of `nodes`, as even as their cores allow and at most `most`, if they all find room.
fn spread(request: &Request, nodes: &[&HeldNode], most: u32) -> Option<Vec<u32>> {
    let room = |node: &&HeldNode| (node.held.cores / request.cores_per_rank.max(1)).min(most);
    let room = Vec::from_iter(nodes.iter().map(room));
    let (mut ranks, mut left) = (vec![0; nodes.len()], request.ranks);
    for round in 0..room.iter().copied().max()? {
        for (ranks, _) in ranks.iter_mut().zip(&room).filter(|(_, room)| **room > round) {
            *ranks += left.min(1);
            left = left.saturating_sub(1);
        }
    }
    (left == 0 && !ranks.contains(&0)).then_some(ranks)
}
