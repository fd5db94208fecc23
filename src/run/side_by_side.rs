//! `pack = "side-by-side"`: the size of each run, and the jobs that hold several of them at a time.

use std::cmp::Reverse;
use std::num::NonZeroU32;
use std::path::Path;

use super::{Draft, PlannedPoint, Workspace};
use crate::diagnostic::text::count;
use crate::diagnostic::{Error, Result};
use crate::host::Sorting;
use crate::node::Sysfs;
use crate::place::{Size, longest};
use crate::shape::{Memory, Request, Shape, TimeLimit};
use crate::site::Partition;
use crate::slurm::Allocation;
use crate::slurm::sampling::FREE_OVERLAP;

/// The seconds between two runs in one seat: a run that is stopped has ten to end, and steps must start.
const CHANGEOVER: u64 = 15;
/// The most runs of one job. Each takes up to five steps, and Slurm allows a job 40,000 by default.
const MOST_IN_A_JOB: usize = 5000;

/// The job that some runs share.
struct Layout {
    request: Request,
    /// How many of the largest run and of the smallest it has room for.
    at_once: (u32, u32),
}

/// What decides the job of some runs.
struct Sizer<'a> {
    workspace: &'a Workspace<'a>,
    /// The point of the largest run.
    largest: &'a PlannedPoint,
    /// Each run's size and seconds, in the order in which they start.
    runs: Vec<(Size, u64)>,
    threads_per_core: u32,
    at_once: Option<u32>,
}

impl Workspace<'_> {
    /// `shape`, with no more than its share of the nodes. `alone` is the request of a run that has them to itself.
    pub(super) fn shape_beside_others(
        &self,
        shape: &Shape,
        alone: &Request,
        held: Option<&Allocation>,
    ) -> Shape {
        let mut shape = shape.clone();
        let has_ranks = shape.ranks.or(shape.ranks_per_node).is_some();
        if shape.nodes.is_some() && !has_ranks && shape.gpus_per_node.unwrap_or(0) == 0 {
            return shape;
        }
        let node =
            held.and_then(|held| held.nodes.iter().map(|it| it.held).max_by_key(|it| it.gpus));
        let processes = alone.ranks_per_node.saturating_mul(alone.workers.max(1)).max(1);
        let (cores, gpus) = match node {
            Some(node) => (node.cores, node.gpus),
            None if self.site.has_slurm() => (alone.cores_per_node(), alone.gpus_per_node),
            None => {
                let gpus = Sysfs::of(self.environment).gpus_with_driver().len();
                (alone.cores_per_node(), gpus as u32)
            }
        };
        let of_gpus = (cores.saturating_mul(alone.gpus_per_node)).checked_div(gpus);
        let share = of_gpus.filter(|_| alone.gpus_per_rank > 0).unwrap_or(0);
        let each = (share.min(alone.cores_per_node()) / processes).max(1);
        shape.cores_per_rank = shape.cores_per_rank.or(NonZeroU32::new(each));
        // Alone in an allocation, a run spreads its ranks over all the nodes.
        if node.is_some() && shape.nodes.or(shape.ranks_per_node).is_none() {
            let by_cores = cores / shape.cores_per_rank.map_or(1, u32::from);
            let room = gpus.checked_div(alone.gpus_per_rank).unwrap_or(by_cores).min(by_cores);
            let nodes = shape.ranks.map(|ranks| ranks.get().div_ceil(room.max(1)).min(alone.nodes));
            shape.nodes = nodes.and_then(NonZeroU32::new);
        }
        shape
    }

    /// Makes the runs of `drafts`, which are those of `points` in turn, go side by side.
    pub(super) fn seat(
        &self,
        points: &[PlannedPoint],
        drafts: &mut [Draft],
        sortie: &Path,
    ) -> Result<()> {
        let place = points[0].job.document.locate(&["pack"]);
        if let Some(version) = self.site.running_slurm_version().filter(|it| *it < FREE_OVERLAP) {
            return Err(error!("runs cannot go side by side under Slurm {version}, whose steps do not share GPUs or memory")
                .at(place)
                .hint("leave `pack` out, or let them take turns with `pack = true`"));
        }
        for (point, Draft { record, plan, .. }) in points.iter().cycle().zip(&mut *drafts) {
            let request = as_part_of_a_node(point);
            if self
                .allocation
                .as_ref()
                .filter(|_| record.scheduler.is_allocation())
                .is_some_and(|held| !has_seat(held, &request))
            {
                continue;
            }
            (record.request, record.side_by_side, record.ranks_by_node) =
                (request, true, Vec::new());
            (plan.share, plan.is_seated) = (None, true);
        }
        if !drafts[0].record.scheduler.is_batch() {
            let most = drafts[0].record.at_once.map(|most| format!(", and at most {most}"));
            drafts[0].layout = Some(format!(
                "{} side by side, as many at a time as there are cores and GPUs for{}",
                count(drafts.len(), "run"),
                most.unwrap_or_default()
            ));
            return Ok(());
        }
        super::pack::require_one_place(points).map_err(|error| error.at(place.clone()))?;
        let size = |point: &&PlannedPoint| Size::of(&as_part_of_a_node(point));
        let largest = points.iter().max_by_key(size).expect("a job has a point");
        let (each, layouts) = self.divide(largest, drafts).map_err(|error| error.at(place))?;
        let jobs = layouts.len();
        for (some, Layout { mut request, at_once }) in drafts.chunks_mut(each).zip(layouts) {
            let sizer = Sizer::new(self, largest, some);
            let mut smaller = sizer.smaller_than(&request);
            // The jobs of one sweep have one name.
            if jobs > 1 && sizer.at_once.is_some() && request.option("dependency").is_none() {
                for request in smaller.iter_mut().map(|(_, it)| it).chain([&mut request]) {
                    request.options.push("--dependency=singleton".into());
                }
            }
            let weight = |draft: &Draft| {
                let (size, time) = (Size::of(&draft.record.request), draft.record.request.time);
                let part = |own: u32, held: u32| f64::from(own) / f64::from(held.max(1));
                let of_gpus = part(size.gpus, request.gpus_per_node);
                let of_node = of_gpus.max(part(size.cores, request.cores_per_node()));
                of_node * f64::from(size.nodes) * time.map_or(1, TimeLimit::seconds) as f64
            };
            let weights = Vec::from_iter(some.iter().map(weight));
            self.share_job(some, (&request, &smaller), &weights, sortie)?;
            let is_a_guess = sizer.node().is_none() && sizer.at_once.is_none();
            let remark = if is_a_guess { "; `at_once` can say how many fit on a node" } else { "" };
            some[0].layout = Some(describe(some.len(), &request, at_once) + remark);
        }
        Ok(())
    }

    /// How many runs go in each job, and those jobs. There are several only if one would be over a limit.
    fn divide(&self, largest: &PlannedPoint, drafts: &[Draft]) -> Result<(usize, Vec<Layout>)> {
        let lay_out = |some: &[Draft]| Sizer::new(self, largest, some).layout();
        let mut jobs = drafts.len().div_ceil(MOST_IN_A_JOB);
        loop {
            let each = drafts.len().div_ceil(jobs);
            match drafts.chunks(each).map(lay_out).collect() {
                Ok(layouts) => return Ok((each, layouts)),
                Err(_) if each > 1 => jobs += jobs.div_ceil(4),
                Err(error) => {
                    return Err(error.within(format!("the pack of {}", count(drafts.len(), "run"))));
                }
            }
        }
    }
}

/// The request of `point`, without what the site adds for a job of its own.
pub(super) fn as_part_of_a_node(point: &PlannedPoint) -> Request {
    let (request, shape) = (&point.target.request, &point.job.shape);
    let of_ranks = request.ranks_per_node.saturating_mul(request.gpus_per_rank);
    Request {
        gpus_per_node: request.gpus_per_node.min(shape.gpus_per_node.unwrap_or(of_ranks)),
        spare_gpus_per_node: 0,
        whole_nodes: false,
        memory: shape.memory,
        ..request.clone()
    }
}

/// Whether `held` has enough nodes that are alike for `request`. A run that has none takes its turn alone.
fn has_seat(held: &Allocation, request: &Request) -> bool {
    let size = Size::of(request);
    let suited =
        || held.nodes.iter().filter(|it| it.held.cores >= size.cores && it.held.gpus >= size.gpus);
    suited().any(|one| {
        suited().filter(|other| other.held.gpus == one.held.gpus).count() >= size.nodes as usize
    })
}

fn describe(runs: usize, request: &Request, (fewest, most): (u32, u32)) -> String {
    let at_once = if fewest == most { most.to_string() } else { format!("{fewest} to {most}") };
    let mut held = count(request.nodes, if request.whole_nodes { "whole node" } else { "node" });
    if !request.whole_nodes {
        let all = |each: u32| each.saturating_mul(request.nodes);
        let gpus =
            (request.gpus_per_node > 0).then(|| count(all(request.gpus_per_node), "GPU") + " and ");
        let cores = count(all(request.cores_per_node()), "core");
        held = format!("{}{cores} of {held}", gpus.unwrap_or_default());
    }
    let place = request.partition.as_ref().map(|name| format!(" of {name}")).unwrap_or_default();
    let time = request.time.map(|time| format!(", for up to {time}")).unwrap_or_default();
    format!(
        "{} side by side, {at_once} at a time, in one job on {held}{place}{time}",
        count(runs, "run")
    )
}

impl<'a> Sizer<'a> {
    fn new(workspace: &'a Workspace<'a>, largest: &'a PlannedPoint, drafts: &[Draft]) -> Self {
        let requests = || drafts.iter().map(|draft| &draft.record.request);
        let seconds = |request: &Request| request.time.map_or(0, TimeLimit::seconds) + CHANGEOVER;
        let mut runs = Vec::from_iter(requests().map(|it| (Size::of(it), seconds(it))));
        runs.order_by_key(|(size, _)| Reverse(*size));
        let threads_per_core = requests().map(|it| it.threads_per_core).max().unwrap_or(1);
        Self { workspace, largest, runs, threads_per_core, at_once: drafts[0].record.at_once }
    }

    /// The job with the fewest nodes that ends within the limits. With `at_once`, it starts from as many
    /// nodes as those runs fill.
    fn layout(&self) -> Result<Layout> {
        let (size, runs) = (self.runs[0].0, self.runs.len() as u32);
        let most_on_node = self.most_on_a_node()?;
        let lanes = self.at_once.unwrap_or(runs).min(runs);
        let on_node = size.on_each_node(self.holding(most_on_node, 1)).max(1);
        let most = lanes.div_ceil(on_node);
        let wished = match self.at_once {
            Some(_) if self.pays_for_whole(most) && lanes < runs => (lanes / on_node).max(1),
            Some(_) => most,
            None => 1,
        };
        let more = std::iter::successors(Some(wished), |it| {
            (*it < most).then(|| (it + it.div_ceil(8)).min(most))
        });
        let fewer =
            std::iter::successors(Some(wished), |it| (*it > 1).then(|| it - it.div_ceil(8)));
        let mut refusal = None;
        for groups in more.chain(fewer.skip(1)) {
            let nodes = groups.saturating_mul(size.nodes).max(self.fewest_nodes());
            match self.on(nodes, most_on_node) {
                Ok(layout) => return Ok(layout),
                Err(error) => refusal = refusal.or(Some(error)),
            }
        }
        Err(refusal.expect("one size was tried"))
    }

    /// The jobs for any 1, 2, 4 and so on of the runs, where they cost less than that of `all`.
    fn smaller_than(&self, all: &Request) -> Vec<(usize, Request)> {
        let most = |(a, a_seconds): (Size, u64), &(b, b_seconds): &(Size, u64)| {
            (a.covering(b), a_seconds.max(b_seconds))
        };
        let worst = self.runs.iter().fold(self.runs[0], most);
        let cost = |request: &Request| request.most_cost().map(|cost| cost.amount);
        let job = |runs: usize| {
            let request = Self { runs: vec![worst; runs], ..*self }.layout().ok()?.request;
            let held = |it: &Request| (cost(it), it.nodes, it.cores_per_node(), it.time);
            (held(&request) < held(all)).then_some((runs, request))
        };
        (0..)
            .map(|power| 1 << power)
            .take_while(|runs| *runs < self.runs.len())
            .filter_map(job)
            .collect()
    }

    fn partition(&self) -> Option<&Partition> {
        self.workspace.site.partition(self.largest.target.request.partition.as_deref()?)
    }

    fn fewest_nodes(&self) -> u32 {
        self.partition().and_then(|partition| partition.min_nodes).unwrap_or(1)
    }

    /// Whether a job of so many nodes has all of each, however little it asks for.
    fn pays_for_whole(&self, nodes: u32) -> bool {
        self.largest.target.request.whole_nodes
            || self.partition().is_some_and(|partition| partition.gives_whole_nodes(nodes))
    }

    /// The most runs whose cores, GPUs and memory the site lets a job have on one node.
    fn most_on_a_node(&self) -> Result<usize> {
        let (smallest, node) = (self.runs[self.runs.len() - 1].0, self.node());
        // Of a node that nothing describes, only the user knows how many it holds.
        let most = node.map_or(self.at_once.unwrap_or(1), |node| smallest.on_each_node(node));
        let most = (most.min(self.at_once.unwrap_or(most)).max(1) as usize).min(self.runs.len());
        let nodes = self.runs[0].0.nodes.max(self.fewest_nodes());
        let resolve = |runs| self.resolve(self.holding(runs, nodes), 60).map(|_| runs);
        (2..=most).rev().find_map(|runs| resolve(runs).ok()).map_or_else(|| resolve(1), Ok)
    }

    /// The largest of the nodes that the runs can land on.
    fn node(&self) -> Option<Size> {
        let (site, request) = (&self.workspace.site, &self.largest.target.request);
        let partition = self.partition();
        let sizes = site.node_types(request).into_iter().filter_map(|node| {
            let cores = partition.map_or(node.usable_cores(), |it| it.usable_cores(node))?;
            let memory = partition.map_or(node.memory, |it| it.usable_memory(node));
            Some(Size {
                nodes: 1,
                gpus: node.gpus,
                cores,
                memory: memory.map_or(0, Memory::mebibytes),
            })
        });
        sizes.max_by_key(|node| self.runs[0].0.on_each_node(*node))
    }

    /// What a job holds that has room on each of `nodes` for as many as it can of the first `runs`, and for
    /// any one of the others.
    fn holding(&self, runs: usize, nodes: u32) -> Size {
        let no_limit = Size { nodes, gpus: u32::MAX, cores: u32::MAX, memory: 0 };
        let (node, mut held) = (self.node().unwrap_or(no_limit), Size { nodes, ..Size::default() });
        for (size, _) in &self.runs[..runs] {
            let more = Size {
                nodes,
                gpus: held.gpus.saturating_add(size.gpus),
                cores: held.cores.saturating_add(size.cores),
                memory: held.memory.saturating_add(size.memory),
            };
            let has_memory = node.memory == 0 || more.memory <= node.memory;
            if more.gpus <= node.gpus && more.cores <= node.cores && has_memory {
                held = more;
            }
        }
        self.runs.iter().fold(held, |held, (size, _)| held.covering(*size))
    }

    /// The job on so many nodes. Where they are shared, it holds no more than makes it shorter.
    fn on(&self, nodes: u32, most_on_node: usize) -> Result<Layout> {
        let (runs, at_once) = (&self.runs, self.at_once.unwrap_or(u32::MAX));
        let lanes = runs.len().min(at_once as usize);
        let on_node = most_on_node.min(lanes.div_ceil((nodes / runs[0].0.nodes).max(1) as usize));
        let seconds = |held| longest(runs, held, at_once).saturating_sub(CHANGEOVER);
        let mut held = self.holding(on_node, nodes);
        let mut request = self.resolve(held, seconds(held))?;
        if !self.pays_for_whole(nodes) && self.at_once.is_none() {
            let smaller = (1..on_node).rev().map(|runs| self.holding(runs, nodes));
            let shortest = seconds(held);
            held = smaller.take_while(|it| seconds(*it) <= shortest).last().unwrap_or(held);
            request = self.resolve(held, shortest)?;
        }
        let lanes_of = |(size, _): &(Size, u64)| size.at_once_in(held).clamp(1, lanes as u32);
        let (fewest, most) = (runs.iter().map(lanes_of).min(), runs.iter().map(lanes_of).max());
        Ok(Layout { request, at_once: (fewest.unwrap_or(1), most.unwrap_or(1)) })
    }

    fn resolve(&self, held: Size, seconds: u64) -> Result<Request, Error> {
        let PlannedPoint { job, target, .. } = self.largest;
        // A task for each GPU, or for each core, has Slurm look for cores beside each GPU.
        let tasks = if held.gpus > 0 && held.cores.is_multiple_of(held.gpus) {
            held.gpus
        } else {
            held.cores
        };
        let shape = Shape {
            nodes: NonZeroU32::new(held.nodes),
            ranks: None,
            ranks_per_node: NonZeroU32::new(tasks),
            cores_per_rank: NonZeroU32::new(held.cores / tasks.max(1)),
            threads_per_core: NonZeroU32::new(self.threads_per_core),
            gpus_per_node: Some(held.gpus),
            gpus_per_rank: (held.gpus == 0).then_some(0),
            time: Some(TimeLimit::from_seconds(seconds.next_multiple_of(60))),
            memory: match held.memory {
                0 => None,
                u64::MAX => Some(Memory::ALL),
                some => Some(Memory::from_mebibytes(some)),
            },
            // The toolchain was chosen for this partition and these GPUs.
            partition: target.request.partition.clone(),
            gpu: match job.shape.gpu.is_empty() && target.request.gpu_models.len() > 1 {
                true => target.request.gpu_models.clone(),
                false => job.shape.gpu.clone(),
            },
            ..job.shape.clone()
        };
        let Workspace { site, config, .. } = self.workspace;
        site.resolve_with(&shape, config, &target.view.toolchains()?)
    }
}
