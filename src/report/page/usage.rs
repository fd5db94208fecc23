//! What the runs of one job have used: side by side, and for a few of them over time and across nodes.

use super::html::{Html, details, note, text};
use super::usage_plots::{Column, Scale, across, over_time};
use super::{findings, left_out};
use crate::diagnostic::text::{count, shortened};
use crate::record::Run;
use crate::report::compare::some_of;
use crate::report::use_table::UseRow;
use crate::usage::text::bytes;
use crate::usage::{IDLE_GPU_PERCENT, IDLE_NODE_CORES, Measurements, NodeUse};

const MOST_PLOTTED: usize = 6;

/// `runs` has the oldest first. Those with findings are plotted first, and then the newest.
pub fn section(runs: &[&Run], most: usize) -> Html {
    let is_sampled = |run: &&Run| run.usage().0.sampled_nodes > Some(0);
    let rows = UseRow::all(runs.iter().rev().copied().filter(is_sampled));
    if rows.is_empty() {
        return Html::default();
    }
    let most = most.min(MOST_PLOTTED);
    let plotted = rows.iter().take(most).enumerate().map(|(at, row)| {
        let queued = (!row.queued.is_empty()).then(|| format!("; queued for {}", row.queued));
        let rules: Html = row.findings.iter().map(findings::rule).collect();
        let line = rules + text(format!("{}{}", row.used, queued.unwrap_or_default()));
        let plots = row.run.measurements().map(|measured| plots(&measured));
        let plots = plots.unwrap_or_else(|| note("The run's folder does not hold its samples."));
        details(&row.run.record.label(), at == 0, line.within("p") + plots)
    });
    (if runs.len() > 1 { across_runs(runs) } else { Html::default() })
        + plotted.collect()
        + left_out(rows.len(), most, "run", "name one to `sortie report` for its plots")
}

fn figure(plots: Html, caption: Html) -> Html {
    if plots.0.is_empty() {
        return plots;
    }
    (plots.within("div class=plots") + caption.within("figcaption")).within("figure")
}

fn across_runs(runs: &[&Run]) -> Html {
    let (mut cpu, mut memory, mut gpus) = (Vec::new(), Vec::new(), Vec::new());
    for run in runs {
        let usage = run.usage().0;
        let column = |value, is_idle| Column {
            name: run.id().into(),
            part: None,
            address: None,
            value,
            is_idle,
        };
        cpu.push(column(usage.cpu_percent, false));
        memory.push(column(usage.peak_memory.map(|it| it as f64), false));
        if !usage.gpus.is_empty() || run.record.request.gpus_per_node > 0 {
            let mut busy = usage.gpus.iter().filter_map(|gpu| gpu.busy_percent);
            let has_idle = busy.any(|percent| percent < IDLE_GPU_PERCENT);
            gpus.push(column(usage.gpu_percent().map(|(mean, _)| mean), has_idle));
        }
    }
    let plots = across("CPU share of each run", "run", &cpu, Scale::Percent)
        + across("Peak memory of each run", "run", &memory, Scale::Bytes)
        + across("Busy share of each run's GPUs", "run", &gpus, Scale::Percent);
    let caption = marked("idle", "with an idle GPU", &gpus, |it| it.is_idle)
        + marked("unknown", "CPU unknown", &cpu, |it| it.value.is_none())
        + marked("unknown", "GPUs unknown", &gpus, |it| it.value.is_none());
    figure(plots, caption)
}

/// The key of a mark, with the names of the first columns that have it.
fn marked(class: &str, label: &str, columns: &[Column], has: fn(&Column) -> bool) -> Html {
    let names = some_of(columns.iter().filter(|it| has(it)).map(Column::name_with_address));
    let key = |names: String| {
        let names = text(shortened(&names, 200));
        Html(format!("<span class=\"mark {class}\">{}: {names}</span>", text(label)))
    };
    names.map(key).unwrap_or_default()
}

fn plots(measured: &Measurements) -> Html {
    course(measured) + across_nodes(measured)
}

fn course(measured: &Measurements) -> Html {
    let Measurements { timeline, nodes, seconds, .. } = measured;
    let cores = nodes.iter().map(|node| node.cores).max().filter(|cores| *cores > 0);
    let memory = nodes.iter().filter_map(|node| node.memory_limit).max();
    let capacity = measured.gpus().filter_map(|(_, gpu)| gpu.capacity).max();
    let of = |limit: Option<u64>| limit.map(|it| (it as f64, bytes(it)));
    let all = [
        (
            "Busy cores of a node",
            &timeline.cores,
            Scale::Cores,
            cores.map(|it| (it.into(), it.to_string())),
        ),
        ("Memory of a node", &timeline.memory, Scale::Bytes, of(memory)),
        ("Busy share of a GPU", &timeline.gpu_busy, Scale::Percent, None),
        ("Memory of a GPU", &timeline.gpu_memory, Scale::Bytes, of(capacity)),
        ("Power of a GPU", &timeline.gpu_watts, Scale::Watts, None),
    ];
    let plots = all.into_iter().map(|(title, series, scale, held)| {
        let title = held.as_ref().map_or(title.into(), |(_, it)| format!("{title} ({it} held)"));
        over_time(&title, series, *seconds, scale, held.map(|(limit, _)| limit))
    });
    let gpus = measured.gpus().count();
    let of_gpus = (gpus > 0).then(|| format!(" or {}", count(gpus, "GPU")));
    let mut caption = format!(
        "The line is the mean over {}{}, the band goes from the least to the most, and a gap is unknown.",
        count(nodes.len(), "node"),
        of_gpus.unwrap_or_default()
    );
    let watts = || measured.gpus().filter_map(|(_, gpu)| gpu.watts.over(*seconds));
    if watts().any(|it| it == 0.0) {
        caption += " Where two GPUs are one package, the first reports the power of both.";
    }
    if timeline.gpu_busy.steps.iter().any(Option::is_some) {
        caption += " A GPU also counts as busy while its kernel only waits.";
    }
    figure(plots.collect(), text(caption))
}

fn across_nodes(measured: &Measurements) -> Html {
    let Measurements { nodes, seconds, .. } = measured;
    let of_nodes = |figure: &dyn Fn(&NodeUse) -> (Option<f64>, bool)| {
        // The line of use has the figures of a single node.
        Vec::from_iter(nodes.iter().filter(|_| nodes.len() > 1).map(|node| {
            let (value, is_idle) = figure(node);
            Column { name: node.host.clone(), part: None, address: None, value, is_idle }
        }))
    };
    let cpu = of_nodes(&|node| {
        let is_idle = node.busy_cores(*seconds).is_some_and(|cores| cores < IDLE_NODE_CORES);
        (node.cpu_percent(*seconds), is_idle)
    });
    let memory = of_nodes(&|node| (node.known_peak().map(|it| it as f64), false));
    // A node that has sent nothing has as many GPUs as the others, for all that is known.
    let usual = nodes.iter().map(|node| node.gpus.len()).max().unwrap_or(0);
    let gpus = Vec::from_iter(nodes.iter().flat_map(|node| {
        let is_silent = node.seconds.is_none() && node.gpus.is_empty();
        (0..if is_silent { usual } else { node.gpus.len() }).map(move |at| {
            let value = node.gpus.get(at).and_then(|gpu| gpu.busy.over(*seconds));
            let is_idle = value.is_some_and(|percent| percent < IDLE_GPU_PERCENT);
            Column {
                name: node.host.clone(),
                part: Some(at),
                address: node.gpus.get(at).and_then(|gpu| gpu.pci.clone()),
                value,
                is_idle,
            }
        })
    }));
    let plots = across("CPU share of each node", "node", &cpu, Scale::Percent)
        + across("Peak memory of each node", "node", &memory, Scale::Bytes)
        + across("Busy share of each GPU", "GPU", &gpus, Scale::Percent);
    let shared = "Other runs of the allocation may use some of these GPUs.";
    let caption = marked("idle", "idle nodes", &cpu, |it| it.is_idle)
        + marked("idle", "idle GPUs", &gpus, |it| it.is_idle)
        + marked("unknown", "unknown nodes", &cpu, |it| it.value.is_none())
        + marked("unknown", "unknown GPUs", &gpus, |it| it.value.is_none())
        + text(if nodes.iter().any(|node| node.shares_gpus) { shared } else { "" });
    figure(plots, caption)
}
