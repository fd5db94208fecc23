//! A job's framework, and the shape that follows for a program which is started once on each node.

use std::num::NonZeroU32;

use super::program::PythonProgram;
use crate::diagnostic::text::count;
use crate::diagnostic::{Error, Result, console};
use crate::python::Sharing;
use crate::recipe::Job;
use crate::run::PlannedPoint;
use crate::shape::{Framework, Request, Shape};

/// How a job's processes are started.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::run) enum Starting {
    /// As many ranks as the shape says.
    Ranks,
    /// As `Ranks` on GPUs. Without them, one rank has all the cores of a node.
    RanksOnGpus,
    /// Once on each node, with all that its ranks would have had.
    Once { is_distributed: bool },
    /// As `Once`, for a launcher. The counts are those that its command gives.
    Launcher { nodes: Option<u32>, each: Option<u32>, all: Option<u32> },
}

/// The framework of `job`, unless that depends on what its program is linked to.
pub(in crate::run) fn framework_of(job: &Job, python: Option<&PythonProgram>) -> Option<Framework> {
    let found = python.map(|program| program.framework);
    job.shape.framework.or(found.filter(|it| *it != Framework::None))
}

impl Starting {
    /// `may_link_mpi` says that the job has software of its own, whose MPI no import would show.
    pub fn of(job: &Job, python: Option<&PythonProgram>, may_link_mpi: bool) -> Self {
        let has_ranks = job.shape.ranks.or(job.shape.ranks_per_node).is_some();
        let sharing = python.and_then(|program| program.sharing);
        let launcher = python.and_then(|program| program.launcher.as_ref());
        let picks_gpu = framework_of(job, python).is_some_and(Framework::picks_gpu);
        match (job.shape.framework, launcher, sharing) {
            _ if !job.launches() => Self::Ranks,
            (Some(Framework::Mpi), ..) => Self::Ranks,
            (_, Some(call), _) => {
                Self::Launcher { nodes: call.nodes(), each: call.each(), all: call.all() }
            }
            _ if has_ranks => Self::Ranks,
            (Some(Framework::None), ..) | (_, _, Some(Sharing::Spawns)) => {
                Self::Once { is_distributed: true }
            }
            (None, _, Some(Sharing::Alone)) if picks_gpu || !may_link_mpi => {
                Self::Once { is_distributed: false }
            }
            _ if picks_gpu => Self::RanksOnGpus,
            _ => Self::Ranks,
        }
    }

    /// `shape`, with the counts that it leaves open and the launcher's command gives.
    pub fn completed(self, shape: &Shape) -> Shape {
        let Self::Launcher { nodes, each, all } = self else { return shape.clone() };
        let mut shape = shape.clone();
        let number = |count: Option<u32>| count.and_then(NonZeroU32::new);
        let is_sized = shape.ranks.or(shape.ranks_per_node).or(shape.nodes).is_some()
            || shape.gpus_per_node.is_some();
        if !is_sized {
            (shape.ranks, shape.ranks_per_node) = (number(all), number(each));
        }
        if shape.nodes.is_none() && (!is_sized || shape.ranks.is_none()) {
            shape.nodes = number(nodes).filter(|nodes| nodes.get() > 1 || shape.ranks.is_some());
        }
        shape
    }

    /// The shape with one task on each node, and the processes that a launcher is to start in each.
    /// `usual` is the request that `shape` would make for a rank on each GPU.
    pub fn once_on_each_node(self, shape: &Shape, usual: &Request) -> Option<(Shape, u32)> {
        let has_ranks = shape.ranks.or(shape.ranks_per_node).is_some();
        let ranks = usual.ranks_per_node;
        let all_gpus = usual.gpus_per_node.min(ranks.saturating_mul(usual.gpus_per_rank));
        let (gpus, workers) = match self {
            Self::Ranks => return None,
            Self::RanksOnGpus if all_gpus > 0 => return None,
            Self::Launcher { each, all, .. } => {
                let gpus = shape.gpus_per_node.filter(|_| all_gpus > 0).unwrap_or(all_gpus);
                let gpus = gpus.min(usual.gpus_per_node);
                let own = each.or(all.map(|all| all.div_ceil(usual.nodes)));
                (gpus, own.unwrap_or(gpus.max(if has_ranks { ranks } else { 1 })))
            }
            _ if ranks == 1 => return None,
            _ if shape.gpus_per_node.is_none() && shape.gpus_per_rank.is_some() => {
                (usual.gpus_per_rank, 0)
            }
            _ => (all_gpus, 0),
        };
        let cores = match shape.cores_per_rank {
            Some(own) if workers == 0 => own.get(),
            _ => usual.cores_per_node(),
        };
        let on_gpus = |own: Option<u32>| if gpus > 0 { Some(gpus) } else { own };
        let shape = Shape {
            nodes: NonZeroU32::new(usual.nodes),
            ranks: None,
            ranks_per_node: Some(NonZeroU32::MIN),
            gpus_per_rank: on_gpus(shape.gpus_per_rank),
            gpus_per_node: on_gpus(shape.gpus_per_node),
            cores_per_rank: NonZeroU32::new(cores),
            exclusive: shape.exclusive.or(usual.whole_nodes.then_some(true)),
            ..shape.clone()
        };
        Some((shape, workers))
    }
}

/// Refuses a call of a launcher whose processes would not form one world on the nodes of `request`.
pub(in crate::run) fn require_one_world(
    program: &PythonProgram,
    request: &Request,
    has_slurm: bool,
) -> Result<()> {
    let Some(call) = &program.launcher else { return Ok(()) };
    let (name, nodes) = (call.name(), request.nodes);
    let all = count(nodes, "node");
    let leave_out = "leave that option out: sortie tells the launcher of the nodes";
    if let Some(own) = call.nodes().filter(|own| *own != nodes) {
        let own = count(own, "node");
        let holder = if has_slurm { "the job has" } else { "this machine is" };
        return Err(error!("`{name}` is told to use {own}, and {holder} {all}").hint(leave_out));
    }
    if let Some(processes) = call.all().filter(|it| !it.is_multiple_of(nodes)) {
        let problem = format!("`{name}` cannot divide {processes} processes evenly among {all}");
        return Err(Error::new(problem).hint(leave_out));
    }
    if nodes == 1 {
        return Ok(());
    }
    if let Some(option) = call.option_for_one_node() {
        let problem = format!("with `{option}`, the {all} of `{name}` cannot find each other");
        return Err(Error::new(problem).hint(leave_out));
    }
    match call.option_for_scripts().filter(|_| program.is_in_script) {
        None => Ok(()),
        Some(option) => Err(error!("the script's `{name}` would start a world on each of {all}")
            .hint(format!("make `{name}` the job's command, so that sortie can add its options"))
            .hint(format!(
                "or give it `--{option} $GROUP_RANK`, `$MASTER_ADDR` and `$MASTER_PORT`"
            ))),
    }
}

/// Says that a program is not started for each GPU. On several nodes that is a warning, which is returned.
pub(in crate::run) fn remark_on_single_start(planned: &PlannedPoint) -> Option<Error> {
    let (shape, request) = (&planned.job.shape, &planned.target.request);
    let is_single = planned.starting == Starting::Once { is_distributed: false };
    let entry = planned.python.as_ref().filter(|_| is_single)?.code.files.first();
    let name = entry.and_then(|it| it.file_name()).map(|it| format!("`{}`", it.display()));
    let finding =
        format!("{} shows no sign of being distributed", name.unwrap_or("the code".into()));
    let other_way =
        "if it is, give `--framework torch`, `jax` or `mpi`; `--ranks` starts copies of it";
    if request.nodes > 1 {
        let nodes = count(request.nodes, "node");
        let warning = error!("{finding}, so each of the {nodes} runs all of it, in one folder");
        return Some(warning.hint("ask for one node").hint(other_way));
    }
    if shape.nodes.is_some() || shape.gpus_per_node > Some(1) {
        console::note_once(format!("{finding}, so it is started once; {other_way}"));
    }
    None
}
