//! A request on the machine that sortie runs on, which has one node and no queue.

use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use crate::host::Environment;
use crate::node::{Backend, GpuModel, Sysfs};
use crate::shape::{Request, Shape};

/// A cluster's keys never stop a local run: the ranks of all its nodes run here, on what there is.
pub fn resolve(shape: &Shape, backend: Option<Backend>, environment: &Environment) -> Request {
    let sysfs = PathBuf::from(environment.get("SORTIE_SYSFS").unwrap_or("/sys"));
    let mut gpus = gpus_with_driver(&sysfs);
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
    let threads = Sysfs::of(environment).topology().map_or(1, |node| node.threads_per_core());
    (cpus / threads.max(1)).max(1) as u32
}

/// The GPUs that NVIDIA's driver and AMD's compute driver list.
fn gpus_with_driver(sysfs: &Path) -> Vec<(Backend, Option<&'static GpuModel>)> {
    let values = |folder: PathBuf, file: &'static str, key: &'static str| {
        std::fs::read_dir(folder).into_iter().flatten().flatten().filter_map(move |entry| {
            let text = std::fs::read_to_string(entry.path().join(file)).ok()?;
            text.lines().find_map(|line| Some(line.strip_prefix(key)?.trim().to_owned()))
        })
    };
    let nvidia = values("/proc/driver/nvidia/gpus".into(), "information", "Model:")
        .map(|name| (Backend::Cuda, GpuModel::find(&name)));
    // 90010 is gfx90a, and 0 is a CPU.
    let amd =
        values(sysfs.join("class/kfd/kfd/topology/nodes"), "properties", "gfx_target_version")
            .filter_map(|version| version.parse::<u32>().ok().filter(|version| *version > 0))
            .map(|v| format!("gfx{}{:x}{:x}", v / 10_000, v / 100 % 100, v % 100))
            .map(|arch| (Backend::Hip, GpuModel::all().iter().rfind(|model| model.arch == arch)));
    nvidia.chain(amd).collect()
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

    #[test]
    fn reads_the_target_from_the_amd_driver() {
        let sysfs = tempfile::tempdir().unwrap();
        for (node, version) in [(0, 0), (1, 90010)] {
            let folder = sysfs.path().join(format!("class/kfd/kfd/topology/nodes/{node}"));
            std::fs::create_dir_all(&folder).unwrap();
            let properties = format!("simd_count 4\ngfx_target_version {version}\n");
            std::fs::write(folder.join("properties"), properties).unwrap();
        }
        let mut gpus = gpus_with_driver(sysfs.path());
        gpus.retain(|(backend, _)| *backend == Backend::Hip);
        assert_eq!(Vec::from_iter(gpus.iter().map(|(_, m)| &m.unwrap().arch)), ["gfx90a"]);
    }
}
