//! The Slurm job that sortie is already inside, as after `salloc`.

use std::num::NonZeroU32;

use crate::diagnostic::text::count;
use crate::diagnostic::{Error, Result, console};
use crate::host::Environment;
use crate::shape::{Request, Shape};
use crate::site::Site;
use crate::slurm::variable;
use crate::slurm::{Client, Fields, JobState};

#[derive(Debug)]
pub struct Allocation {
    pub id: String,
    partition: Option<String>,
    nodes: u32,
    /// Hardware threads, and GPUs, on each node.
    cpus: u32,
    gpus: u32,
    gpu_type: Option<String>,
}

impl Allocation {
    /// Slurm is asked, because the variables outlive the job in a terminal that was started in it.
    pub fn around(site: &Site, environment: &Environment) -> Option<Self> {
        let id =
            environment.get(variable::JOB_ID).filter(|_| site.has_slurm() && site.is_here())?;
        let described = Client::new(environment)
            .ask("scontrol", &["-o", "-d", "show", "job", id])
            .unwrap_or_default();
        let job = Fields::of_line(&described);
        if !JobState::parse(job.get("JobState").unwrap_or_default()).is_running() {
            console::note(format!(
                "SLURM_JOB_ID names job {id}, which is not running, so it is ignored"
            ));
            return None;
        }
        let nodes = job.read::<u32>("NumNodes").unwrap_or(1).max(1);
        // As in `JOB_GRES=gpu:a40:2`.
        let gpus = job
            .get("JOB_GRES")
            .and_then(|list| list.split(',').find_map(|entry| entry.strip_prefix("gpu:")));
        let (gpu_type, gpus) = gpus.map_or((None, "0"), |gpus| {
            gpus.rsplit_once(':').map_or((None, gpus), |(kind, n)| (Some(kind), n))
        });
        // As in `56(x2),8`.
        let each = environment.get(variable::JOB_CPUS_PER_NODE).unwrap_or_default().split(',');
        let cpus = each.filter_map(|entry| entry.split('(').next()?.parse().ok()).min();
        Some(Self {
            id: id.to_owned(),
            partition: job
                .get("Partition")
                .filter(|name| site.partitions().iter().any(|known| known.name == *name))
                .map(str::to_owned),
            nodes,
            cpus: cpus.unwrap_or(job.read::<u32>("NumCPUs").unwrap_or(1) / nodes).max(1),
            gpus: gpus.parse::<u32>().unwrap_or(0) / nodes,
            gpu_type: gpu_type.map(str::to_owned),
        })
    }

    /// The request that `resolve` makes of `shape`, cut to what the allocation holds.
    pub fn fit(
        &self,
        shape: &Shape,
        resolve: impl Fn(&Shape) -> Result<Request>,
    ) -> Result<Request> {
        let mut shape = Shape {
            partition: self.partition.clone(),
            time: None,
            memory: None,
            qos: None,
            sbatch: Vec::new(),
            ..shape.clone()
        };
        if let Some(model) = self.gpu_type.as_deref().and_then(crate::node::GpuModel::find) {
            shape.gpu = vec![model.name.clone()];
        }
        if self.gpus == 0 && shape.gpus_per_rank.or(shape.gpus_per_node).is_none() {
            (shape.gpus_per_rank, shape.gpu) = (Some(0), Vec::new());
        }
        if shape.nodes.is_none() && shape.ranks_per_node.is_none() {
            shape.nodes =
                shape.ranks.and_then(|ranks| NonZeroU32::new(ranks.get().min(self.nodes)));
        }
        let whole = resolve(&shape)?;
        let fills_nodes = shape.nodes.is_some() && shape.ranks.or(shape.ranks_per_node).is_none();
        let mut ranks_per_node = whole.ranks_per_node;
        if fills_nodes {
            let room = self
                .gpus
                .checked_div(whole.gpus_per_rank)
                .unwrap_or(self.cpus / whole.cpus_per_rank().max(1));
            ranks_per_node = ranks_per_node.min(room).max(1);
            shape.ranks_per_node = NonZeroU32::new(ranks_per_node);
        }
        let share = self.cpus / ranks_per_node / whole.threads_per_core;
        shape.cores_per_rank =
            shape.cores_per_rank.or(NonZeroU32::new(whole.cores_per_rank.min(share).max(1)));
        if whole.gpus_per_node > self.gpus
            && whole.gpus_per_rank <= self.gpus
            && shape.gpus_per_node.is_none()
        {
            shape.gpus_per_node = Some(self.gpus);
        }
        let request = resolve(&shape)?;
        for (wanted, held, what) in [
            (request.nodes, self.nodes, "node"),
            (request.ranks_per_node.saturating_mul(request.cpus_per_rank()), self.cpus, "CPU"),
            (request.gpus_per_node, self.gpus, "GPU"),
        ] {
            if wanted > held {
                let each = if what == "node" { "" } else { " on each node" };
                return Err(Error::new(format!(
                    "the job needs {}{each}, and allocation {} has {held}",
                    count(wanted, what),
                    self.id
                ))
                .hint("ask for less, or leave the allocation to submit it as a job of its own"));
            }
        }
        Ok(Request { options: Vec::new(), cost: None, time: None, memory: None, ..request })
    }
}
