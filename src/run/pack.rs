//! `pack`: one Slurm job that is large enough for each point, and long enough for them all.

use std::num::NonZeroU32;
use std::path::Path;

use super::compose::Composer;
use super::inputs::{Input, InputKind};
use super::{Draft, PlannedPoint, Workspace};
use crate::diagnostic::text::count;
use crate::diagnostic::{Context, Error, Result, console};
use crate::job::{names, pack_script};
use crate::recipe::Pack;
use crate::shape::{Cost, Request, Shape, TimeLimit};

impl Composer<'_> {
    /// Has `drafts`, which are all the runs of `points`, share nodes as their job says.
    pub(super) fn share_nodes(&self, points: &[PlannedPoint], drafts: &mut [Draft]) -> Result<()> {
        let (workspace, pack) = (self.workspace, points[0].job.pack);
        if pack == Pack::SideBySide && drafts.len() > 1 {
            return workspace.seat(points, drafts, &self.frozen_sortie()?);
        }
        if !drafts[0].record.scheduler.is_batch() || drafts.len() == 1 {
            return Ok(());
        }
        drafts[0].waste = workspace.waste_of(points, drafts.len());
        match pack {
            Pack::InTurn => workspace.pack(points, drafts, &self.frozen_sortie()?),
            Pack::No | Pack::SideBySide => Ok(()),
        }
    }
}

/// Says how the runs of `drafts` share their nodes, or that they should.
pub(super) fn announce(drafts: &[Draft]) {
    let layouts = Vec::from_iter(drafts.iter().filter_map(|draft| draft.layout.as_ref()));
    for alike in layouts.chunk_by(|a, b| a == b) {
        let jobs = (alike.len() > 1).then(|| format!(", {} times over", alike.len()));
        console::step("Pack", format!("{}{}", alike[0], jobs.unwrap_or_default()));
    }
    drafts.iter().filter_map(|draft| draft.waste.as_ref()).for_each(console::note);
}

pub(super) fn require_one_place(points: &[PlannedPoint]) -> Result<()> {
    let place = |point: &PlannedPoint| {
        let shape = &point.job.shape;
        (shape.partition.clone(), shape.gpu.clone(), shape.qos.clone(), shape.account.clone())
    };
    if points.iter().any(|point| place(point) != place(&points[0])) {
        return Err(Error::new("the points of a pack share their nodes, so they cannot vary the partition, GPU, QOS or account")
            .hint("leave `pack` out"));
    }
    Ok(())
}

impl Workspace<'_> {
    /// Makes the runs of `drafts`, which are those of `points`, take turns in one job.
    fn pack(&self, points: &[PlannedPoint], drafts: &mut [Draft], sortie: &Path) -> Result<()> {
        let place = points[0].job.document.locate(&["pack"]);
        let request = self.request_for_pack(points, drafts).map_err(|error| error.at(place))?;
        let seconds =
            |draft: &Draft| draft.record.request.time.map_or(1, TimeLimit::seconds) as f64;
        let weights = Vec::from_iter(drafts.iter().map(seconds));
        self.share_job(drafts, (&request, &[]), &weights, sortie)
    }

    /// Makes `drafts` the runs of one job of `request`. They share its cost by their `weights`. Each
    /// of `smaller` is enough for so many of them, should those be resumed.
    pub(super) fn share_job(
        &self,
        drafts: &mut [Draft],
        (request, smaller): (&Request, &[(usize, Request)]),
        weights: &[f64],
        sortie: &Path,
    ) -> Result<()> {
        let (leader, token) = (drafts[0].dir.clone(), drafts[0].record.token.clone());
        let dependencies: indexmap::IndexSet<_> =
            drafts.iter().flat_map(|draft| draft.record.dependencies.clone()).collect();
        // Runs that go side by side are not compared, so one may start although another cannot.
        let start_apart = drafts[0].record.side_by_side
            && drafts.iter().any(|draft| draft.record.dependencies.len() < dependencies.len());
        let total: f64 = weights.iter().sum();
        for (Draft { record, .. }, weight) in drafts.iter_mut().zip(weights) {
            let share = weight / total;
            record.request.cost =
                request.most_cost().map(|cost| Cost { amount: cost.amount * share, ..cost });
            record.request.options.clone_from(&request.options);
            if !start_apart {
                record.dependencies = dependencies.iter().cloned().collect();
            }
            record.holds.extend(sortie.parent().map(Path::to_owned));
            (record.pack, record.token) = (Some(leader.clone()), token.clone());
        }
        let folders = Vec::from_iter(drafts.iter().map(|draft| &draft.dir));
        let list = serde_json::to_string(&folders).map_err(std::io::Error::other)?;
        let (first, last) = (&drafts[0].record.id, &drafts[drafts.len() - 1].record.id);
        let project = &self.recipe.name;
        let manner = if drafts[0].record.side_by_side { "side by side" } else { "in turn" };
        let title = format!("Runs {first} to {last} of {project}, {manner}. Written by sortie.");
        let script_of = |request: &Request| {
            let options = drafts[0].record.batch_options(request, Some(names::PACK_OUTPUT));
            pack_script(&title, &options, &leader, sortie)
        };
        let script = script_of(request);
        let smaller = Vec::from_iter(smaller.iter().map(|(runs, it)| (runs, script_of(it))));
        let file =
            |name: &str, text| Input::new(leader.join(name), name.into(), InputKind::Own(text));
        let files = [file(names::PACK_LIST, list), file(names::PACK_SCRIPT, script.clone())];
        drafts[0].inputs.extend(files);
        if start_apart {
            let list = serde_json::to_string(&dependencies).map_err(std::io::Error::other)?;
            drafts[0].inputs.push(file(names::PACK_AFTER, list));
        }
        if !smaller.is_empty() {
            let list = serde_json::to_string(&smaller).map_err(std::io::Error::other)?;
            drafts[0].inputs.push(file(names::PACK_SMALLER, list));
        }
        drafts[0].pack_script = Some(script);
        Ok(())
    }

    fn request_for_pack(&self, points: &[PlannedPoint], drafts: &[Draft]) -> Result<Request> {
        let first = &points[0].job.shape;
        require_one_place(points)?;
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
