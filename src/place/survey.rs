//! The observations of a whole launch, with identical nodes folded together and judged once.

use std::io::{BufRead, Read};

use indexmap::{IndexMap, IndexSet};
use serde::{Deserialize, Serialize};

use super::{Grant, NodeView, Observation, RankPlacement, RankResources, VisibleGpu, judge};
use crate::diagnostic::{Error, Finding, Result, Severity, keywords, text::count};
use crate::host::{Sorting, files};
use crate::node::{CpuSet, Gpu, GpuIndex};
use crate::slurm::hostlist;

/// This is over ten times the ranks of the largest machine, with one rank on each GPU.
const MOST_RANKS: usize = 1 << 21;
const MOST_RANKS_ON_A_NODE: usize = 8192;
const LONGEST_LINE: u64 = 1 << 16;

keywords! {
    /// The overall verdict on a placement, from the best to the worst.
    pub enum PlacementVerdict as "verdict" {
        Fine = "fine",
        Unknown = "unknown",
        Faulty = "faulty",
    }
}

/// The placement of all the ranks of a launch, with the findings about it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Survey {
    pub verdict: PlacementVerdict,
    pub ranks_reported: usize,
    pub ranks_expected: usize,
    /// Each kind of node, in the order of their first ranks.
    pub nodes: Vec<SurveyedNodes>,
    /// One finding for each rule that fired, from the first node where it did.
    pub findings: Vec<Finding>,
    /// What could not be judged.
    pub unknown: Vec<String>,
    /// What `sortie bind` could not do, on the first node where there was anything.
    pub remark: Option<String>,
}

/// Nodes whose ranks are placed alike.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SurveyedNodes {
    /// The nodes' names, as a Slurm host list.
    pub hosts: String,
    pub count: usize,
    /// The host whose ranks are listed and named.
    pub host: String,
    pub ranks: Vec<RankRow>,
    pub findings: Vec<Finding>,
}

/// A rank's number and what it has.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RankRow {
    pub rank: u32,
    #[serde(flatten)]
    pub has: RankResources,
}

/// Collects observations, keeping one copy of what ranks have in common.
#[derive(Default)]
pub struct SurveyBuilder {
    holdings: IndexSet<RankResources>,
    views: IndexSet<NodeView>,
    hosts: IndexMap<String, Vec<RankIndexes>>,
    reported: usize,
    expected: usize,
    damaged: usize,
}

#[derive(Clone, Copy)]
struct RankIndexes {
    rank: u32,
    holding: usize,
    view: usize,
}

impl Survey {
    /// Judges the lines of `sortie where --raw`, among any other output.
    pub fn read(mut input: impl BufRead) -> Result<Self> {
        let mut tally = SurveyBuilder::default();
        let mut line = Vec::new();
        while input.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line)? > 0 {
            tally.add_line(&line)?;
            line.clear();
        }
        tally.survey()
    }
}

impl SurveyBuilder {
    pub fn reported(&self) -> usize {
        self.reported
    }

    /// Adds a line, which may start with a launcher's label or be other output altogether.
    pub fn add_line(&mut self, line: &[u8]) -> Result<()> {
        if let Some(observation) = Observation::in_line(line) {
            return self.add(observation);
        }
        let is_damaged = line.contains(&b'{') && memchr::memmem::find(line, b"\"host\":").is_some();
        self.damaged += usize::from(is_damaged);
        Ok(())
    }

    pub fn add(&mut self, observation: Observation) -> Result<()> {
        let Observation { format, host, rank, ranks, has, node } = observation;
        files::check_format(format)?;
        let (holding, view) = (self.holdings.insert_full(has).0, self.views.insert_full(node).0);
        let entries = self.hosts.entry(host).or_default();
        entries.push(RankIndexes { rank, holding, view });
        self.reported += 1;
        self.expected = self.expected.max(ranks as usize);
        if self.reported > MOST_RANKS || entries.len() > MOST_RANKS_ON_A_NODE {
            let limits = format!("{MOST_RANKS} ranks, or {MOST_RANKS_ON_A_NODE} on one node");
            return Err(error!("the placement is above the limit of {limits}")
                .hint("judge the output of one launch at a time"));
        }
        Ok(())
    }

    pub fn survey(mut self) -> Result<Survey> {
        if self.reported == 0 {
            return Err(Error::new("the input holds no rank's placement")
                .hint("feed it with `srun sortie where --raw | sortie where -`"));
        }
        let mut numbers: Vec<u32> = self.hosts.values().flatten().map(|entry| entry.rank).collect();
        numbers.sort_unstable();
        if let Some(twice) = numbers.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(error!("rank {} reported more than once", twice[0])
                .hint("judge the output of one launch at a time, under srun, Open MPI or Hydra"));
        }
        self.hosts.values_mut().for_each(|entries| entries.order_by_key(|entry| entry.rank));
        self.hosts.sort_by_cached_key(|_, entries| entries[0].rank);
        let mut kinds: IndexMap<Vec<(usize, usize)>, Vec<&String>> = IndexMap::new();
        for (host, entries) in &self.hosts {
            let kind = entries.iter().map(|entry| (entry.holding, entry.view)).collect();
            kinds.entry(kind).or_default().push(host);
        }
        let mut unknown = IndexSet::new();
        if self.reported < self.expected {
            unknown.insert(format!("only {} of {} ranks reported", self.reported, self.expected));
        }
        if self.damaged > 0 {
            unknown.insert(format!("{} could not be read", count(self.damaged, "line")));
        }
        let nodes: Vec<_> = kinds.values().map(|hosts| self.group(hosts, &mut unknown)).collect();
        let findings = summary(&nodes, kinds.values());
        let remark = self.views.iter().find_map(|view| view.remark.clone());
        let verdict = match findings.iter().any(|finding| finding.severity > Severity::Note) {
            true => PlacementVerdict::Faulty,
            false if unknown.is_empty() && remark.is_none() => PlacementVerdict::Fine,
            false => PlacementVerdict::Unknown,
        };
        Ok(Survey {
            verdict,
            ranks_reported: self.reported,
            ranks_expected: self.expected,
            nodes,
            findings,
            unknown: unknown.into_iter().collect(),
            remark,
        })
    }

    fn group(&self, hosts: &[&String], unknown: &mut IndexSet<String>) -> SurveyedNodes {
        let entries = &self.hosts[hosts[0]];
        let row = |entry: &RankIndexes| RankRow {
            rank: entry.rank,
            has: self.holdings[entry.holding].clone(),
        };
        let ranks: Vec<RankRow> = entries.iter().map(row).collect();
        let views: Vec<&NodeView> = entries.iter().map(|entry| &self.views[entry.view]).collect();
        let findings = match views.iter().find_map(|view| view.doubt.clone()) {
            Some(doubt) => {
                unknown.insert(doubt);
                Vec::new()
            }
            None => judge_node(&ranks, &views, unknown),
        };
        let (count, host) = (hosts.len(), hosts[0].clone());
        SurveyedNodes { hosts: hostlist::fold(hosts), count, host, ranks, findings }
    }
}

fn judge_node(
    ranks: &[RankRow],
    views: &[&NodeView],
    unknown: &mut IndexSet<String>,
) -> Vec<Finding> {
    let mut topology = views[0].topology();
    let seen: IndexSet<&VisibleGpu> = ranks.iter().flat_map(|row| &row.has.gpus).collect();
    // Slices share their device's index, so they are numbered afresh.
    let has_parts = seen.iter().any(|gpu| gpu.part.is_some());
    let index = |gpu: &VisibleGpu| match seen.get_index_of(gpu) {
        Some(position) if has_parts => GpuIndex(position as u32),
        _ => gpu.index,
    };
    for gpu in &seen {
        topology.gpus.push(Gpu { index: index(gpu), ..views[0].gpu(gpu) });
        if gpu.numa.is_empty() && topology.numa.len() > 1 {
            unknown.insert("the node does not tell which cores are near its GPUs".into());
        }
    }
    let mut granted: Vec<GpuIndex> =
        views.iter().flat_map(|view| view.granted_gpus.clone()).collect();
    granted.sort_unstable();
    granted.dedup();
    // Slurm's numbers need not be the runtime's, so only a surplus counts as idle.
    if seen.len() >= granted.len() || has_parts && !seen.is_empty() {
        granted = topology.gpus.iter().map(|gpu| gpu.index).collect();
    }
    let all_see_same_gpus = ranks.len() > 1
        && ranks.iter().all(|row| row.has.gpus.len() > 1 && row.has.gpus == ranks[0].has.gpus);
    if all_see_same_gpus {
        unknown.insert(format!(
            "every rank of a node sees the same {}, so the program decides which it drives; \
             `sortie bind --` gives each its own",
            count(seen.len(), "GPU")
        ));
    }
    let placement = |row: &RankRow| RankPlacement {
        rank: row.rank,
        cpus: Some(row.has.cpus.clone()),
        gpus: Some(row.has.gpus.iter().map(index).collect()),
        threads: row.has.threads,
    };
    let cpus = views.iter().map(|view| &view.granted_cpus).collect();
    let placements: Vec<RankPlacement> = ranks.iter().map(placement).collect();
    let mut findings = judge(&topology, &Grant { cpus, gpus: granted }, &placements);
    findings.extend(ranks.iter().find_map(crowded_threads));
    findings
}

/// Reports threads that the OpenMP runtime has put on fewer CPUs than the rank could give them.
fn crowded_threads(row: &RankRow) -> Option<Finding> {
    let threads = &row.has.thread_cpus;
    let used: CpuSet = threads.iter().collect();
    let (number, rank, cpus) = (threads.len(), row.rank, &row.has.cpus);
    (used.len() < number && used.len() < cpus.len()).then(|| {
        let message = format!(
            "OpenMP puts the {number} threads of rank {rank} on CPUs {used}, out of {cpus}"
        );
        let fix = "set OMP_PLACES=cores and OMP_PROC_BIND=close";
        Finding::new("shared-core", Severity::Warning, message, fix)
    })
}

/// Returns the first finding of each rule and severity, with the other hosts that have such a finding.
fn summary<'a>(
    groups: &[SurveyedNodes],
    hosts: impl Iterator<Item = &'a Vec<&'a String>>,
) -> Vec<Finding> {
    let mut by_rule: IndexMap<_, (&Finding, IndexSet<&String>)> = IndexMap::new();
    for (group, hosts) in groups.iter().zip(hosts) {
        for (at, finding) in group.findings.iter().enumerate() {
            let earlier = group.findings[..at].iter().filter(|other| other.rule == finding.rule);
            let key = (&finding.rule, finding.severity, earlier.count());
            by_rule.entry(key).or_insert((finding, IndexSet::new())).1.extend(hosts);
        }
    }
    let placed = |(finding, hosts): (&Finding, IndexSet<&String>)| {
        let mut finding = finding.clone();
        let others = match hostlist::fold(hosts.iter().skip(1)) {
            list if list.is_empty() => list,
            list if list.len() <= 40 => format!(" (and likewise on {list})"),
            _ => format!(" (and likewise on {})", count(hosts.len() - 1, "more node")),
        };
        finding.message = format!("on {}{others}, {}", hosts[0], finding.message);
        finding
    };
    by_rule.into_values().map(placed).collect()
}
