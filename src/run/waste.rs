//! Notices a sweep that would pay for whole nodes and use a small part of each.

use super::side_by_side::as_part_of_a_node;
use super::{PlannedPoint, Workspace};
use crate::diagnostic::text::count;
use crate::place::Size;
use crate::recipe::Pack;
use crate::shape::Memory;

impl Workspace<'_> {
    /// What to tell the user, if two or more of the `runs` of `points` would fit on each node that one pays for.
    pub(super) fn waste_of(&self, points: &[PlannedPoint], runs: usize) -> Option<String> {
        let (job, request) = (&points[0].job, &points[0].target.request);
        let size_of =
            |point: &PlannedPoint| Size { memory: 0, ..Size::of(&as_part_of_a_node(point)) };
        let is_alike = |point: &PlannedPoint| {
            let own = &point.target.request;
            (size_of(point), own.ranks, &own.partition, own.whole_nodes)
                == (size_of(&points[0]), request.ranks, &request.partition, true)
        };
        // Timings need nodes of their own, and a run that continues cannot be packed.
        let is_meant = job.scaling.is_some()
            || job.shape.exclusive == Some(true)
            || job.checkpoint.is_some()
            || job.pack == Pack::SideBySide
            || job.at_once.is_some_and(|most| most.get() == 1);
        if is_meant
            || runs < 2
            || request.nodes > 1
            || request.is_overruled
            || !points.iter().all(is_alike)
        {
            return None;
        }
        let node = *self.site.node_types(request).first()?;
        let memory = node.memory.map_or(0, Memory::mebibytes);
        let whole = Size { nodes: 1, gpus: node.gpus, cores: node.usable_cores()?, memory };
        let mut size = points.iter().map(|it| Size::of(&as_part_of_a_node(it))).max()?;
        let shape = self.shape_beside_others(&job.shape, request, None);
        let processes = request.ranks_per_node.saturating_mul(request.workers.max(1));
        size.cores =
            shape.cores_per_rank.map_or(size.cores, |each| each.get().saturating_mul(processes));
        let fitting = size.on_each_node(whole);
        let used = match size.gpus {
            0 if job.shape.cores_per_rank.is_none() => {
                format!(
                    "has {} for a node's {}",
                    count(processes, "rank"),
                    count(whole.cores, "core")
                )
            }
            0 => format!("uses {} of a node's {}", size.cores, count(whole.cores, "core")),
            gpus => format!("uses {gpus} of a node's {}", count(whole.gpus, "GPU")),
        };
        let place =
            request.partition.as_ref().map(|name| format!(" in {name}")).unwrap_or_default();
        (fitting > 1).then(|| format!(
            "each of the {runs} runs of {} {used}, and pays for the whole node{place}; with `pack = \"side-by-side\"`, {fitting} runs share one",
            job.name
        ))
    }
}
