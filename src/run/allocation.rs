//! Runs inside a Slurm job that the user already holds, as after `salloc`.

use std::num::NonZeroU32;

use crate::diagnostic::text::count;
use crate::diagnostic::{Error, Result, console};
use crate::host::Environment;
use crate::shape::{Request, Shape};
use crate::site::Site;
use crate::slurm::{Allocation, variable};

/// The allocation on `site` that this process is inside.
pub fn around(site: &Site, environment: &Environment) -> Option<Allocation> {
    let id = environment.get(variable::JOB_ID).filter(|_| site.has_slurm() && site.is_here())?;
    let Some(mut held) = Allocation::of(id, environment) else {
        let name = variable::JOB_ID;
        console::note(format!("{name} names job {id}, which is not running, so it is ignored"));
        return None;
    };
    held.partition.take_if(|name| site.partitions().iter().all(|known| known.name != *name));
    Some(held)
}

/// The request that `resolve` makes of `shape`, cut to what the allocation holds.
pub fn fit(
    held: &Allocation,
    shape: &Shape,
    resolve: impl Fn(&Shape) -> Result<Request>,
) -> Result<Request> {
    let mut shape = Shape {
        partition: held.partition.clone(),
        time: None,
        memory: None,
        qos: None,
        sbatch: Vec::new(),
        ..shape.clone()
    };
    if let Some(model) = held.gpu_type.as_deref().and_then(crate::node::GpuModel::find) {
        shape.gpu = vec![model.name.clone()];
    }
    if held.gpus == 0 && shape.gpus_per_rank.or(shape.gpus_per_node).is_none() {
        (shape.gpus_per_rank, shape.gpu) = (Some(0), Vec::new());
    }
    if shape.nodes.is_none() && shape.ranks_per_node.is_none() {
        shape.nodes = shape.ranks.and_then(|ranks| NonZeroU32::new(ranks.get().min(held.nodes)));
    }
    let whole = resolve(&shape)?;
    let fills_nodes = shape.nodes.is_some() && shape.ranks.or(shape.ranks_per_node).is_none();
    let mut ranks_per_node = whole.ranks_per_node;
    if fills_nodes {
        let by_cores = held.cpus / whole.cpus_per_rank().max(1);
        let room = held.gpus.checked_div(whole.gpus_per_rank).unwrap_or(by_cores);
        ranks_per_node = ranks_per_node.min(room).max(1);
        shape.ranks_per_node = NonZeroU32::new(ranks_per_node);
    }
    let share = held.cpus / ranks_per_node / whole.threads_per_core;
    shape.cores_per_rank =
        shape.cores_per_rank.or(NonZeroU32::new(whole.cores_per_rank.min(share).max(1)));
    if whole.gpus_per_node > held.gpus
        && whole.gpus_per_rank <= held.gpus
        && shape.gpus_per_node.is_none()
    {
        shape.gpus_per_node = Some(held.gpus);
    }
    let request = resolve(&shape)?;
    for (wanted, has, what) in [
        (request.nodes, held.nodes, "node"),
        (request.ranks_per_node.saturating_mul(request.cpus_per_rank()), held.cpus, "CPU"),
        (request.gpus_per_node, held.gpus, "GPU"),
    ] {
        if wanted > has {
            let each = if what == "node" { "" } else { " on each node" };
            let (needed, id) = (count(wanted, what), &held.id);
            let message = format!("the job needs {needed}{each}, and allocation {id} has {has}");
            let hint = "ask for less, or leave the allocation to submit it as a job of its own";
            return Err(Error::new(message).hint(hint));
        }
    }
    Ok(Request { options: Vec::new(), cost: None, time: None, memory: None, ..request })
}
