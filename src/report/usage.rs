//! A run's use, for a terminal: a small bar for each share, and its course over time.

use crate::record::Run;
use crate::usage::text::{bytes, percent};
use crate::usage::{Measurements, Series, Usage};

const BAR: usize = 10;
const COURSE: usize = 20;
const HEIGHTS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
/// With more GPUs, only their mean is shown.
const MOST_GPUS: usize = 16;

/// Such as `███████░░░`.
fn bar(share: f64) -> String {
    let filled = (share.clamp(0.0, 1.0) * BAR as f64).round() as usize;
    "█".repeat(filled) + &"░".repeat(BAR - filled)
}

/// The series from start to end, where the greatest height is `full`.
fn course(series: &Series, full: f64) -> String {
    let height = |mean: f64| HEIGHTS[((mean / full).clamp(0.0, 1.0) * 7.0).round() as usize];
    series.means(COURSE).into_iter().map(|mean| mean.map_or(' ', height)).collect()
}

fn row(share: Option<f64>, label: String, course: Option<String>) -> String {
    let blank = || " ".repeat(if course.is_some() { BAR + 1 } else { 0 });
    let bar = share.map_or_else(blank, |share| bar(share) + " ");
    let course = course.filter(|it| !it.trim().is_empty()).map(|it| format!("over time {it}"));
    format!("{bar}{label:<27} {}", course.unwrap_or_default()).trim_end().to_owned()
}

/// The names and values of the lines that `status RUN` shows.
pub(super) fn facts(run: &Run, usage: &Usage) -> Vec<(&'static str, Option<String>)> {
    let Measurements { timeline, nodes, .. } = run.measurements().unwrap_or_default();
    let cores = nodes.iter().map(|node| node.cores).max().map(f64::from);
    let cpu = usage.cpu_label().map(|label| {
        row(
            usage.cpu_percent.map(|it| it / 100.0),
            label,
            cores.map(|it| course(&timeline.cores, it)),
        )
    });
    let [peak, limit] =
        [usage.peak_memory, usage.memory_limit].map(|it| it.map(|bytes| bytes as f64));
    let memory = usage.memory_label().map(|label| {
        let course = limit.or(peak).map(|full| course(&timeline.memory, full));
        row(peak.zip(limit).map(|(peak, limit)| peak / limit), label + " at its peak", course)
    });
    let of_slurm = run.record.outcome.peak_memory.map(|peak| format!("{peak} in the largest rank"));
    let gpus = usage.gpu_label().map(|label| {
        let share = usage.gpu_percent().map(|(busy, _)| busy / 100.0);
        row(share, label, share.map(|_| course(&timeline.gpu_busy, 100.0)))
    });
    let mut facts = vec![("CPU", cpu), ("memory", memory.or(of_slurm)), ("GPU", gpus)];
    for gpu in
        usage.gpus.iter().filter(|it| usage.gpus.len() <= MOST_GPUS && it.busy_percent.is_some())
    {
        let figures = [
            gpu.busy_percent.map(percent),
            gpu.peak_memory.map(bytes),
            gpu.mean_watts.map(|watts| format!("{watts:.0} W")),
        ];
        let label = super::joined(figures.into_iter().flatten(), ", ");
        let place = format!("{} {}", gpu.host, gpu.pci.as_deref().unwrap_or_default());
        facts.push((
            "",
            Some(row(gpu.busy_percent.map(|it| it / 100.0), format!("{label:<27} {place}"), None)),
        ));
    }
    facts.extend([("energy", usage.energy_label()), ("caveat", usage.gap_label())]);
    facts
}
