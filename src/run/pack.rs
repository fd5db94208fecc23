//! `pack`: one Slurm job that is large enough for each point, and long enough for them all.

use std::num::NonZeroU32;
use std::path::Path;

use super::inputs::{Input, InputKind};
use super::{Draft, PlannedPoint, Workspace};
use crate::diagnostic::text::count;
use crate::diagnostic::{Context, Error, Result};
use crate::job::{names, pack_script};
use crate::shape::{Cost, Request, Shape, TimeLimit};

impl Workspace<'_> {
    /// Makes the runs of `drafts`, which are those of `points`, share one job.
    pub(super) fn pack(
        &self,
        points: &[PlannedPoint],
        drafts: &mut [Draft],
        sortie: &Path,
    ) -> Result<()> {
        let place = points[0].job.document.locate(&["pack"]);
        let request = self.request_for_pack(points, drafts).map_err(|error| error.at(place))?;
        let (leader, token) = (drafts[0].dir.clone(), drafts[0].record.token.clone());
        let dependencies: indexmap::IndexSet<_> =
            drafts.iter().flat_map(|draft| draft.record.dependencies.clone()).collect();
        let total = request.time.map_or(1, TimeLimit::seconds) as f64;
        for Draft { record, .. } in drafts.iter_mut() {
            let share = record.request.time.map_or(0, TimeLimit::seconds) as f64 / total;
            record.request.cost =
                request.most_cost().map(|cost| Cost { amount: cost.amount * share, ..cost });
            record.request.options.clone_from(&request.options);
            record.dependencies = dependencies.iter().cloned().collect();
            record.holds.extend(sortie.parent().map(Path::to_owned));
            (record.pack, record.token) = (Some(leader.clone()), token.clone());
        }
        let folders = Vec::from_iter(drafts.iter().map(|draft| &draft.dir));
        let list = serde_json::to_string(&folders).map_err(std::io::Error::other)?;
        let (first, last) = (&drafts[0].record.id, &drafts[drafts.len() - 1].record.id);
        let project = &self.recipe.name;
        let title = format!("Runs {first} to {last} of {project}, in turn. Written by sortie.");
        let options = drafts[0].record.batch_options(&request, Some(names::PACK_OUTPUT));
        let script = pack_script(&title, &options, &leader, sortie);
        let file =
            |name: &str, text| Input::new(leader.join(name), name.into(), InputKind::Own(text));
        let files = [file(names::PACK_LIST, list), file(names::PACK_SCRIPT, script.clone())];
        drafts[0].inputs.extend(files);
        drafts[0].pack_script = Some(script);
        Ok(())
    }

    fn request_for_pack(&self, points: &[PlannedPoint], drafts: &[Draft]) -> Result<Request> {
        let first = &points[0].job.shape;
        let place = |shape: &Shape| {
            (shape.partition.clone(), shape.gpu.clone(), shape.qos.clone(), shape.account.clone())
        };
        if points.iter().any(|point| place(&point.job.shape) != place(first)) {
            return Err(Error::new("the points of a pack share their nodes, so they cannot vary the partition, GPU, QOS or account")
                .hint("leave `pack` out"));
        }
        let requests = || points.iter().map(|point| &point.target.request);
        let most = |of: &dyn Fn(&Request) -> u32| requests().map(of).max().unwrap_or(1);
        let cores = most(&Request::cores_per_node);
        let gpus = most(&|request| request.gpus_per_node);
        let times = drafts.iter().filter_map(|draft| draft.record.request.time);
        let seconds = times.map(TimeLimit::seconds).sum();
        let asks_memory = points.iter().any(|point| point.job.shape.memory.is_some());
        let with_ranks = |each: u32| Shape {
            nodes: NonZeroU32::new(most(&|request| request.nodes)),
            ranks: None,
            ranks_per_node: NonZeroU32::new(each),
            cores_per_rank: NonZeroU32::new(cores.div_ceil(each)),
            threads_per_core: NonZeroU32::new(most(&|request| request.threads_per_core)),
            gpus_per_node: Some(gpus),
            gpus_per_rank: (gpus == 0).then_some(0),
            time: Some(TimeLimit::from_seconds(seconds)),
            memory: requests().filter_map(|request| request.memory).max().filter(|_| asks_memory),
            exclusive: requests().any(|request| request.whole_nodes).then_some(true),
            ..first.clone()
        };
        let toolchains = points[0].target.view.toolchains()?;
        let resolve = |each| self.site.resolve_with(&with_ranks(each), &self.config, &toolchains);
        // Rounding the cores up for the most ranks can overflow the node.
        let request = resolve(most(&|request| request.ranks_per_node))
            .or_else(|error| resolve(1).map_err(|_| error));
        request.context(|| format!("the pack of {}", count(drafts.len(), "run")))
    }
}
