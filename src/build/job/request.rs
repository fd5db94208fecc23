//! What one job must ask for to build several packages.

use std::num::NonZeroU32;
use std::rc::Rc;

use indexmap::IndexSet;

use crate::build::context::MEBIBYTES_PER_JOB;
use crate::build::{BuildContext, BuildTarget, PackageNode};
use crate::diagnostic::{OkOrLog, Result};
use crate::recipe::BuildRequest;
use crate::shape::{Memory, Request, Shape, TimeLimit};

/// The cores and the minutes to try where no package gives any, until the partition allows them.
const USUAL_SIZES: [(u32, u64); 5] = [(8, 120), (8, 30), (4, 120), (2, 30), (1, 10)];

/// Asks for the most cores and memory that any of `pending` needs, and for the sum of their times.
pub fn request_for(
    context: &BuildContext,
    target: &BuildTarget,
    pending: &[Rc<PackageNode>],
) -> Result<Request> {
    let asked: Vec<&BuildRequest> =
        pending.iter().filter_map(|node| node.package.request.as_ref()).collect();
    let first = |value: fn(&BuildRequest) -> &Option<String>| {
        asked.iter().find_map(|request| value(request).clone())
    };
    let times = asked.iter().filter_map(|request| Some(request.time?.seconds()));
    let options: IndexSet<_> = asked.iter().map(|request| &request.sbatch.0).collect();
    let gpus = asked.iter().filter_map(|request| request.gpus).max().unwrap_or(0);
    let shape = Shape {
        ranks: Some(NonZeroU32::MIN),
        gpus_per_rank: Some(gpus),
        gpu: if gpus > 0 { target.request.gpu_models.clone() } else { Vec::new() },
        cores_per_rank: asked.iter().filter_map(|request| request.cores).max(),
        memory: asked.iter().filter_map(|request| request.memory).max(),
        time: times.reduce(u64::saturating_add).map(TimeLimit::from_seconds),
        partition: first(|request| &request.partition).or(context.site.build.partition.clone()),
        qos: first(|request| &request.qos),
        account: first(|request| &request.account),
        reservation: first(|request| &request.reservation),
        sbatch: options.into_iter().flatten().cloned().collect(),
        ..Shape::default()
    };
    // The user has access to the job's partition, so it is taken unless it bills whole nodes.
    let beside = Shape {
        partition: target.request.partition.clone(),
        account: target.request.account.clone(),
        ..Shape::default()
    };
    let beside =
        shape.partition.is_none().then(|| sized(context, &beside.under(&shape)).ok_or_log());
    if let Some(request) = beside.flatten().filter(|request| !request.whole_nodes) {
        return Ok(request);
    }
    let request = match sized(context, &shape) {
        Ok(own) if own.account.is_none() && target.request.account.is_some() => {
            sized(context, &Shape { account: target.request.account.clone(), ..shape })
        }
        other => other,
    };
    let asking = pending.iter().find(|node| node.package.request.is_some());
    let place = asking.and_then(|node| node.document.locate(&["request"]));
    request.map_err(|error| error.within("cannot make a build job").at(place))
}

/// Resolves `shape`, with the usual size and memory for each compiler where it leaves them open.
fn sized(context: &BuildContext, shape: &Shape) -> Result<Request> {
    let resolve = |(cores, minutes): (u32, u64), with_memory: bool| {
        let cores = shape.cores_per_rank.map_or(cores, u32::from);
        let memory = Memory::from_mebibytes(u64::from(cores) * MEBIBYTES_PER_JOB);
        let usual = Shape {
            cores_per_rank: NonZeroU32::new(cores),
            time: Some(TimeLimit::from_seconds(minutes * 60)),
            memory: with_memory.then_some(memory),
            ..Shape::default()
        };
        context.site.resolve(&usual.under(shape), context.config)
    };
    let mut sizes = USUAL_SIZES.into_iter().flat_map(|size| [(size, true), (size, false)]);
    let fitting = sizes.find_map(|(size, with_memory)| resolve(size, with_memory).ok());
    fitting.map_or_else(|| resolve(USUAL_SIZES[USUAL_SIZES.len() - 1], false), Ok)
}
