//! A request on the machine that sortie runs on, which has one node and no queue.

use std::num::NonZeroU32;

use crate::diagnostic::OkOrLog;
use crate::host::Environment;
use crate::node::{Backend, GpuModel, Sysfs};
use crate::shape::{Request, Shape};

/// Never fails, whatever the shape asks of a cluster: the ranks of all its nodes run on this machine.
pub fn resolve(shape: &Shape, backend: Option<Backend>, environment: &Environment) -> Request {
    let mut gpus = Sysfs::of(environment).gpus_with_driver();
    let is_asked = shape.gpus_per_rank.or(shape.gpus_per_node).is_some() || !shape.gpu.is_empty();
    // A desktop's graphics card is not a reason to build for it, unless its compiler is here too.
    gpus.retain(|(own, _)| match backend {
        Some(backend) => backend == *own || backend == Backend::Sycl,
        None => is_asked || environment.which(compiler(*own)).is_some(),
    });
    fill(shape, cores(environment), &gpus)
}

fn fill(shape: &Shape, cores: u32, gpus: &[(Backend, Option<&GpuModel>)]) -> Request {
    let number = |count: Option<NonZeroU32>| count.map(NonZeroU32::get);
    let declines_gpus = shape.gpus_per_rank == Some(0) || shape.gpus_per_node == Some(0);
    let present = if declines_gpus { 0 } else { gpus.len() as u32 };
    let gpus_per_rank = shape.gpus_per_rank.unwrap_or(1).min(present);
    let by_gpus = shape.gpus_per_node.filter(|_| !declines_gpus);
    let by_gpus = by_gpus.map(|gpus| gpus / shape.gpus_per_rank.unwrap_or(1));
    let per_node = number(shape.ranks_per_node).or(by_gpus);
    let filling = || {
        present
            .checked_div(gpus_per_rank)
            .unwrap_or(cores / number(shape.cores_per_rank).unwrap_or(1))
    };
    let ranks = number(shape.ranks)
        .or(per_node.map(|each| each.saturating_mul(number(shape.nodes).unwrap_or(1))))
        .or(shape.nodes.map(|_| filling()))
        .map_or(1, |ranks| ranks.max(1));
    // With no GPU here, the named models still say what to build for.
    let models: indexmap::IndexSet<&String> = match present {
        0 => shape.gpu.iter().filter_map(|name| GpuModel::find(name)).map(|m| &m.name).collect(),
        _ => gpus.iter().filter_map(|(_, model)| *model).map(|m| &m.name).collect(),
    };
    Request {
        nodes: 1,
        ranks,
        ranks_per_node: ranks,
        gpus_per_node: ranks.saturating_mul(gpus_per_rank).min(present),
        gpus_per_rank,
        gpu_models: models.into_iter().cloned().collect(),
        cores_per_rank: number(shape.cores_per_rank).unwrap_or((cores / ranks).max(1)),
        threads_per_core: number(shape.threads_per_core).unwrap_or(1),
        time: shape.time,
        ..Request::default()
    }
}

fn compiler(backend: Backend) -> &'static str {
    if backend == Backend::Cuda { "nvcc" } else { "hipcc" }
}

fn cores(environment: &Environment) -> u32 {
    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    let threads =
        Sysfs::of(environment).topology().ok_or_log().map_or(1, |node| node.threads_per_core());
    (cpus / threads.max(1)).max(1) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counts(shape: &str, gpus: usize) -> (u32, u32, u32) {
        let gpus = vec![(Backend::Cuda, GpuModel::find("a100")); gpus];
        let request = fill(&toml::from_str(shape).unwrap(), 2, &gpus);
        assert_eq!((request.nodes, request.options.len(), &request.account), (1, 0, &None));
        (request.ranks, request.cores_per_rank, request.gpus_per_node)
    }

    #[test]
    fn a_cluster_job_runs_on_what_there_is() {
        assert_eq!(counts("", 0), (1, 2, 0));
        let job = "nodes = 2\nranks = 4\ngpus_per_rank = 1\npartition = 'p'\naccount = 'a'";
        assert_eq!(counts(job, 0), (4, 1, 0));
        assert_eq!(counts(job, 1), (4, 1, 1));
        assert_eq!(counts("nodes = 2\nranks_per_node = 3", 0), (6, 1, 0));
        assert_eq!(counts("nodes = 4", 0), (2, 1, 0));
        assert_eq!(counts("nodes = 4", 1), (1, 2, 1));
        assert_eq!(counts("gpus_per_rank = 0", 1), (1, 2, 0));
    }
}
