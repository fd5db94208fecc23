//! An observed placement: one table, with identical nodes folded together, and its verdict.

use super::{Table, joined, node::gpu_cell, or_dash};
use crate::diagnostic::Severity;
use crate::diagnostic::console::{BAD, DOUBTFUL, GOOD};
use crate::diagnostic::text::{count, one_line};
use crate::host::Sorting;
use crate::node::ranges;
use crate::place::{PlacementVerdict, Survey, SurveyedNodes};

/// A table of up to `LONG` rows is shown whole. A longer one is cut to `SHORT`, faulty nodes first.
const LONG: usize = 64;
const SHORT: usize = 16;
const LONGEST_HOST_LIST: usize = 50;

/// With `in_full`, every kind of node is listed however many there are.
pub fn survey_text(survey: &Survey, in_full: bool) -> String {
    let shown = if in_full { survey.nodes.iter().collect() } else { groups_to_show(&survey.nodes) };
    let has_threads =
        shown.iter().flat_map(|group| &group.ranks).any(|row| !row.has.thread_cpus.is_empty());
    let headings = ["HOST", "RANK", "CPUS", "NUMA", "GPU", "NIC"];
    let mut table =
        Table::new(headings.into_iter().chain(has_threads.then_some("CPUS OF THREAD 0, 1, ...")));
    for group in &shown {
        for row in &group.ranks {
            let gpus = row.has.gpus.iter().map(|gpu| {
                let is_unplaced = gpu.pci.is_none() && gpu.part.is_some();
                (gpu.index.0, if is_unplaced { &gpu.part } else { &gpu.pci }.as_deref())
            });
            table.row([
                group.host.clone(),
                row.rank.to_string(),
                row.has.cpus.to_string(),
                or_dash(Some(ranges(row.has.numa.iter().copied()))),
                gpu_cell(gpus.collect()),
                or_dash(row.has.nic.as_ref()),
                joined(&row.has.thread_cpus, " "),
            ]);
        }
    }
    let mut text = table.to_string();
    for group in shown.iter().filter(|group| group.count > 1) {
        let hosts = match in_full || group.hosts.len() <= LONGEST_HOST_LIST {
            true => format!(": {}", group.hosts),
            false => String::new(),
        };
        let line = format!("{} stands for {} identical nodes{hosts}", group.host, group.count);
        text += &format!("{}\n", one_line(&line));
    }
    let nodes: usize = survey.nodes.iter().map(|group| group.count).sum();
    let hidden = nodes - shown.iter().map(|group| group.count).sum::<usize>();
    if hidden > 0 {
        text += &format!("and {}, which `sortie where --all` lists\n", count(hidden, "more node"));
    }
    text.push('\n');
    text.extend(survey.findings.iter().map(|finding| finding.render() + "\n"));
    let unknown = |gap: &String| format!("{DOUBTFUL}unknown{DOUBTFUL:#}: {}\n", one_line(gap));
    text.extend(survey.unknown.iter().map(unknown));
    text.extend(survey.remark.iter().map(|remark| format!("{}\n", one_line(remark))));
    let style = verdict_style(survey.verdict);
    let (ranks, nodes) = (count(survey.ranks_reported, "rank"), count(nodes, "node"));
    text + &format!("Placement of {ranks} on {nodes}: {style}{}{style:#}\n", survey.verdict)
}

pub(super) fn verdict_style(verdict: PlacementVerdict) -> anstyle::Style {
    match verdict {
        PlacementVerdict::Fine => GOOD,
        PlacementVerdict::Unknown => DOUBTFUL,
        PlacementVerdict::Faulty => BAD,
    }
}

fn groups_to_show(groups: &[SurveyedNodes]) -> Vec<&SurveyedNodes> {
    let mut chosen: Vec<&SurveyedNodes> = groups.iter().collect();
    if groups.iter().map(|group| group.ranks.len()).sum::<usize>() > LONG {
        chosen.order_by_key(|group| {
            let severities = group.findings.iter().map(|finding| finding.severity);
            std::cmp::Reverse(severities.max().filter(|worst| *worst > Severity::Note))
        });
        let mut rows = 0;
        let fitting = chosen.iter().take_while(|group| {
            rows += group.ranks.len();
            rows <= SHORT
        });
        chosen.truncate(fitting.count().max(1));
        chosen.order_by_key(|group| group.ranks.first().map(|row| row.rank));
    }
    chosen
}
