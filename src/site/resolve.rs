//! Turns a shape into the request that the site makes of its scheduler.

use indexmap::IndexSet;

use super::choose::{PartitionChoice, PartitionSearch};
use super::extras::ExtraOptions;
use super::options::{GpuSelector, OptionWriter};
use super::{Config, Site, local};
use crate::diagnostic::text::count;
use crate::diagnostic::{Error, OkOrLog, Result, console};
use crate::host::Document;
use crate::node::GpuModel;
use crate::shape::{Request, Shape};
use crate::slurm::Allocation;

/// This limit is far above the largest machine, and far below an overflow.
const MOST_RANKS: u64 = 1 << 26;

impl Site {
    /// Returns what to ask of the scheduler for `shape`. `require_account` checks the account later.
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
        if !self.has_slurm() {
            return Ok(local::resolve(shape, backend, &self.environment));
        }
        let (shape, extras) = ExtraOptions::separate(shape, self)?;
        check_counts(&shape)?;
        let search =
            PartitionSearch { site: self, shape: &shape, backend, config, trusts_profile: true };
        let named = search.named_partitions()?;
        let refusal = match search.run(&named) {
            Ok(choice) => return self.request(choice, &shape, &extras, config),
            Err(refusal) if self.is_live() => refusal,
            Err(refusal) => return Err(refusal),
        };
        // The profile's own limits guide the choice of a partition, but only Slurm can refuse a job.
        let choice = PartitionSearch { trusts_profile: false, ..search }.run(&named)?;
        let request = self.request(choice, &shape, &extras, config)?;
        if let Some(complaint) = self.complaint_about(&request) {
            return Err(refusal.quoting(complaint));
        }
        console::note_once(format!(
            "by the profile, {}; the cluster's own limits allow the job",
            refusal.message()
        ));
        Ok(request)
    }

    /// What the centre's plugins say against `request`. Their rules show in no other way.
    fn complaint_about(&self, request: &Request) -> Option<String> {
        self.own_cluster().filter(|cluster| cluster.settings.filters_submissions())?;
        let answer = Allocation::test(&request.options, &self.environment).ok_or_log()?;
        (!answer.succeeded()).then_some(answer.stderr)
    }

    fn request(
        &self,
        PartitionChoice { partition, nodes, sized }: PartitionChoice,
        shape: &Shape,
        extras: &ExtraOptions,
        config: &Config,
    ) -> Result<Request> {
        let mut request = sized.request;
        let (selector, nodes) = GpuSelector::pick(partition, nodes, shape, &request);
        if request.gpus_per_node > 0 {
            let mut models: IndexSet<_> =
                nodes.iter().filter_map(|node| node.gpu.as_ref()).collect();
            if models.is_empty() {
                models.extend(shape.gpu.iter().filter_map(|gpu| Some(&GpuModel::find(gpu)?.name)));
            }
            request.gpu_models = models.into_iter().cloned().collect();
        }
        request.account = shape.account.clone().or_else(|| {
            let on_gpu_nodes = nodes[0].gpus > 0 || request.gpus_per_node > 0;
            config.account(&self.name, &partition.name, on_gpu_nodes)
        });
        let on_node = nodes.iter().map(|node| node.gpus).max().filter(|_| request.whole_nodes);
        request.spare_gpus_per_node = on_node.unwrap_or(0).saturating_sub(request.gpus_per_node);
        request.is_preemptible = partition.preemptible;
        let costs = nodes.iter().filter_map(|node| partition.cost(&request, node));
        request.cost = costs.max_by(|a, b| a.amount.total_cmp(&b.amount));
        let writer = OptionWriter { rules: &self.rules, shape, partition, nodes: &nodes };
        writer.write(&mut request, &selector, extras)?;
        Ok(request)
    }
}

fn check_counts(shape: &Shape) -> Result<()> {
    let number = |count: Option<std::num::NonZeroU32>| count.map(|count| u64::from(count.get()));
    let (nodes, each) = (number(shape.nodes), number(shape.ranks_per_node));
    let room = nodes.zip(each).map(|(nodes, each)| nodes * each);
    let by_gpus = shape.gpus_per_node.map(|gpus| u64::from(gpus) * nodes.unwrap_or(1));
    let counts = [nodes, each, room, number(shape.ranks), by_gpus];
    if counts.into_iter().flatten().any(|count| count > MOST_RANKS) {
        return Err(error!("a job can have at most {MOST_RANKS} ranks or GPUs"));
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
