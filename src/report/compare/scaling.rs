//! Speed-up and efficiency, among configurations that differ in their size.

use indexmap::IndexMap;
use serde::Serialize;

use super::{Configuration, ConfigurationTiming};
use crate::recipe::{Better, ScalingKind};
use crate::record::Record;

/// A configuration's place in its series. The smallest has speed-up 1 and efficiency 1.
#[derive(Serialize, Clone)]
pub struct ScalingPoint {
    /// The label of the smallest configuration.
    pub from: String,
    pub kind: ScalingKind,
    pub size: u64,
    /// What `size` counts, such as "node".
    pub unit: &'static str,
    pub speedup: f64,
    pub efficiency: f64,
    /// The speed-ups of the worst and the best repeat.
    pub speedup_range: [f64; 2],
}

impl ScalingPoint {
    pub fn title(&self) -> String {
        format!("{} scaling over {}s", self.kind, self.unit)
    }

    /// Formats the speed-up and the efficiency.
    pub fn figures(&self) -> [String; 2] {
        [format!("{:.2}", self.speedup), format!("{:.0}%", self.efficiency * 100.0)]
    }
}

/// Configurations that differ only in their size.
pub(super) struct Series {
    /// The kind is never guessed: a command or a variable that changes with the size may name the grid
    /// of ranks as well as a larger problem.
    pub kind: Option<ScalingKind>,
    unit: &'static str,
    /// Each size with the index of its configuration, the smallest first.
    members: Vec<(u64, usize)>,
}

pub(super) fn sets_size(key: &str) -> bool {
    const KEYS: [&str; 8] = [
        "case",
        "nodes",
        "ranks",
        "ranks_per_node",
        "gpus_per_node",
        "gpus_per_rank",
        "cores_per_rank",
        "env.OMP_NUM_THREADS",
    ];
    KEYS.contains(&key)
}

pub(super) fn series(configurations: &[Configuration], kind: Option<ScalingKind>) -> Vec<Series> {
    let mut groups: IndexMap<_, Vec<usize>> = IndexMap::new();
    for (at, configuration) in configurations.iter().enumerate() {
        let Record { job, site, sweep, point, source, .. } = configuration.record();
        // Sizes that were run by separate commands belong together while the code stays the same.
        let sweep = point.keys().any(|key| sets_size(key)).then_some(sweep);
        let code = (&source.commit, &source.diff_digest);
        let rest = configuration.point_with(|key| !sets_size(key));
        groups.entry((job, site, sweep, code, rest)).or_default().push(at);
    }
    let series = groups.into_values().filter(|places| places.len() > 1).filter_map(|places| {
        let records: Vec<&Record> = places.iter().map(|at| configurations[*at].record()).collect();
        let (unit, sizes) = sizes(&records)?;
        let mut members: Vec<(u64, usize)> = sizes.into_iter().zip(places).collect();
        members.sort_unstable();
        let mut stated = records.iter().filter_map(|record| record.scaling);
        let stated = stated.next().filter(|first| stated.all(|other| other == *first));
        Some(Series { kind: kind.or(stated), unit, members })
    });
    series.collect()
}

/// Picks the first measure of size in which all records differ, or nodes where those are proportional.
fn sizes(records: &[&Record]) -> Option<(&'static str, Vec<u64>)> {
    let each = |size: fn(&Record) -> u64| Vec::from_iter(records.iter().copied().map(size));
    let nodes = each(|record| record.request.nodes.into());
    let measures = [
        ("GPU", each(used_gpus)),
        ("rank", each(|record| record.request.ranks.into())),
        ("core", each(|record| of_all_ranks(record, record.request.cores_per_rank))),
        ("thread", each(openmp_threads)),
        ("node", nodes.clone()),
    ];
    let (unit, sizes) = measures.into_iter().find(|(_, sizes)| {
        let distinct: std::collections::HashSet<&u64> = sizes.iter().collect();
        distinct.len() == sizes.len() && !distinct.contains(&0)
    })?;
    let in_step = |(size, count): (&u64, &u64)| {
        *count > 0 && size.checked_mul(nodes[0]) == sizes[0].checked_mul(*count)
    };
    let fills_nodes = sizes.iter().zip(&nodes).all(in_step) && sizes != nodes;
    Some(if fills_nodes { ("node", nodes) } else { (unit, sizes) })
}

fn of_all_ranks(record: &Record, each: u32) -> u64 {
    u64::from(record.request.ranks) * u64::from(each)
}

fn used_gpus(record: &Record) -> u64 {
    let granted = u64::from(record.request.nodes) * u64::from(record.request.gpus_per_node);
    granted.min(of_all_ranks(record, record.request.gpus_per_rank))
}

fn openmp_threads(record: &Record) -> u64 {
    let threads = record.variables.get("OMP_NUM_THREADS").and_then(|text| text.parse().ok());
    of_all_ranks(record, threads.unwrap_or(0))
}

impl Series {
    /// Whether its ranks have fewer cores each as they grow in number, as on `local` by default.
    pub fn divides_cores(&self, configurations: &[Configuration]) -> bool {
        let cores = |(_, at): &(u64, usize)| configurations[*at].record().request.cores_per_rank;
        self.unit == "rank"
            && self.kind.is_some()
            && self.members.windows(2).any(|two| cores(&two[0]) != cores(&two[1]))
    }

    /// A rate is taken to be that of the whole job, so it should grow with the size in both kinds.
    pub fn apply(&self, measured: &mut [Option<ConfigurationTiming>], better: Better) {
        let Some(kind) = self.kind else { return };
        let timed = self.members.iter().filter_map(|(size, at)| {
            let own = measured[*at].as_ref().filter(|own| own.lowest > 0.0 && !own.is_partial)?;
            Some((*size, *at, own.median, own.configuration.clone()))
        });
        let timed: Vec<_> = timed.collect();
        let [(least, _, base, from), _, ..] = &timed[..] else { return };
        for (size, at, ..) in &timed {
            let Some(own) = &mut measured[*at] else { continue };
            let growth = *size as f64 / *least as f64;
            let speedup = |value: f64| match (better, kind) {
                (Better::Higher, _) => value / base,
                (Better::Lower, ScalingKind::Strong) => base / value,
                (Better::Lower, ScalingKind::Weak) => base / value * growth,
            };
            let (one, other) = (speedup(own.lowest), speedup(own.highest));
            own.scaling = Some(ScalingPoint {
                from: from.clone(),
                kind,
                size: *size,
                unit: self.unit,
                speedup: speedup(own.median),
                efficiency: speedup(own.median) / growth,
                speedup_range: [one.min(other), one.max(other)],
            });
        }
    }
}
