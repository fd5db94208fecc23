//! The rules `memory-near-limit` and `oversized-request`.

use super::change::{Change, MARGIN, memory_for};
use super::{Judge, LEAST_SECONDS, duration, warning};
use crate::check::Rule;
use crate::diagnostic::{Finding, Severity};
use crate::shape::{Memory, TimeLimit};
use crate::usage::NodeUse;
use crate::usage::text::bytes;

const NEAR_LIMIT_SHARE: f64 = 0.9;
const OVERSIZED_MEMORY_SHARE: f64 = 0.7;
/// From so many seconds on, a run is oversized if it used less than that share of its time limit.
const OVERSIZED_TIME: [(f64, f64); 2] = [(LEAST_SECONDS, 0.1), (900.0, 0.6)];

/// A part of a request that was too large.
struct Excess {
    used: String,
    change: Change,
    gain: String,
}

impl Judge<'_> {
    pub(super) fn memory_near_limit(&self) -> Option<Finding> {
        let known = self
            .measured
            .nodes
            .iter()
            .filter_map(|it| Some((it, it.peak_memory?, it.memory_limit?)));
        let share = |(_, peak, limit): &(_, u64, u64)| *peak as f64 / *limit as f64;
        let fullest = known.max_by(|a, b| share(a).total_cmp(&share(b)));
        let (node, peak, limit) = fullest.filter(|it| share(it) >= NEAR_LIMIT_SHARE)?;
        let message = format!(
            "it used {} of the {} of memory that it holds on {}",
            bytes(peak),
            bytes(limit),
            node.host
        );
        let more = self.ask_for(&[Change::Memory(memory_for(peak.max(limit)))]);
        let spread =
            if node.is_whole { " if a node has that much, or else more nodes" } else { "" };
        let fix = format!(
            "{more}{spread}; a job that needs more than it holds is killed, and its time is lost"
        );
        warning(Rule::MemoryNearLimit, message, fix)
    }

    pub(super) fn oversized(&self) -> Option<Finding> {
        if !self.context.is_complete || !self.context.host.is_batch() {
            return None;
        }
        let parts =
            Vec::from_iter([self.oversized_memory(), self.oversized_time()].into_iter().flatten());
        parts.first()?;
        let joined =
            |text: fn(&Excess) -> &str| Vec::from_iter(parts.iter().map(text)).join(", and ");
        let message = format!("it needed only {}", joined(|part| &part.used));
        let changes = Vec::from_iter(parts.iter().map(|part| part.change));
        let fix = format!("{}; {}", self.ask_for(&changes), joined(|part| &part.gain));
        Some(Finding::new(Rule::OversizedRequest.as_str(), Severity::Note, message, fix))
    }

    /// A default, and the memory of a whole node, are left alone.
    fn oversized_memory(&self) -> Option<Excess> {
        let nodes = &self.measured.nodes;
        let asked = self.context.request.memory.filter(|asked| *asked != Memory::ALL)?;
        let is_sampled = |node: &NodeUse| node.busy_cores(self.seconds).is_some() && !node.is_whole;
        let peak = nodes.iter().filter_map(NodeUse::known_peak).max();
        let most = nodes.iter().map(|node| node.memory_bound).max().filter(|most| *most > 0)?;
        let enough = memory_for(most);
        let freed = asked.mebibytes().saturating_sub(enough.mebibytes()) << 20;
        let is_oversized =
            (most as f64) < OVERSIZED_MEMORY_SHARE * (asked.mebibytes() << 20) as f64;
        (is_oversized && freed >= 1 << 30 && nodes.iter().all(is_sampled)).then(|| Excess {
            used: match peak {
                Some(peak) => format!("about {} of its {asked} of memory", bytes(peak)),
                None => format!("{} of its {asked} of memory, at most", bytes(most)),
            },
            change: Change::Memory(enough),
            gain: format!(
                "that frees {} on each node, which some centres charge for",
                bytes(freed)
            ),
        })
    }

    fn oversized_time(&self) -> Option<Excess> {
        let limit = self.context.request.time?;
        let is_oversized = |(from, share): &(f64, f64)| {
            self.seconds >= *from && self.seconds < share * limit.seconds() as f64
        };
        let enough = ((self.seconds * MARGIN + 120.0) as u64).next_multiple_of(300);
        (OVERSIZED_TIME.iter().any(is_oversized) && enough < limit.seconds()).then(|| Excess {
            used: format!("{} of its time limit of {limit}", duration(self.seconds)),
            change: Change::Time(TimeLimit::from_seconds(enough)),
            gain: "a shorter job often starts sooner".into(),
        })
    }
}
