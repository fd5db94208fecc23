//! A cluster's GPUs, counted by type, partition or node.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{Table, or_unknown};
use crate::diagnostic::text::{count, printable};
use crate::host::shell;
use crate::node::{Fp64, GpuModel};
use crate::shape::Memory;
use crate::site::{NodeType, Site};
use crate::slurm::gpus::{GpuCensus, GpuCount, GpuNode, Membership, UNTYPED};

/// What GPUs are counted by, beside their type.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Grouping {
    Partition,
    Node,
}

/// The tables of `sortie gpus`.
#[derive(Serialize)]
pub struct GpuTables<'a> {
    types: Vec<TypeRow<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    partitions: Option<Vec<PartitionRow<'a>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    nodes: Option<Vec<NodeRow<'a>>>,
}

#[derive(Serialize)]
struct TypeRow<'a> {
    #[serde(rename = "type")]
    kind: &'a str,
    #[serde(flatten)]
    tally: GpuCount,
    memory: Option<Memory>,
    arch: Option<&'static str>,
    fp64: Option<Fp64>,
    /// Slurm's options that ask for one such GPU, if one can be had now or later.
    flags: Option<[String; 2]>,
}

#[derive(Serialize)]
struct PartitionRow<'a> {
    partition: &'a str,
    #[serde(rename = "type")]
    kind: &'a str,
    #[serde(flatten)]
    tally: GpuCount,
    #[serde(skip)]
    membership: Membership<'a>,
}

#[derive(Serialize)]
struct NodeRow<'a> {
    node: &'a str,
    state: &'a str,
    partitions: Vec<&'a str>,
    #[serde(rename = "type")]
    kind: &'a str,
    #[serde(flatten)]
    tally: GpuCount,
}

fn is_reachable(node: &GpuNode) -> bool {
    node.partitions.iter().any(|partition| partition.is_up)
}

fn type_rows<'a>(
    census: &GpuCensus<'a>,
    partitions: &[PartitionRow],
    site: &Site,
) -> Vec<TypeRow<'a>> {
    let mut tallies: BTreeMap<&str, GpuCount> = BTreeMap::new();
    for node in &census.nodes {
        for stock in &node.gpus {
            tallies.entry(stock.kind).or_default().add(node, stock, is_reachable(node));
        }
    }
    // Of partitions with as many free GPUs, the widest is the likeliest to be open to all users.
    let preference = |row: &&PartitionRow| {
        let GpuCount { free, stranded, used, .. } = row.tally;
        let size = census.partition_sizes[row.partition];
        // The sinfo of Slurm 26.05 no longer says that a partition is exclusive, so the profile is asked
        // too.
        let is_exclusive = row.membership.is_exclusive
            || (site.is_here() && site.is_written_as_exclusive(row.partition));
        (!is_exclusive, free - stranded, free + used, row.membership.is_default, size)
    };
    let row = |(kind, tally)| {
        let described = site.node_type_with_gres(kind).filter(|_| site.is_here());
        let model = described.and_then(NodeType::gpu_model).or_else(|| GpuModel::find(kind));
        let memory = described.and_then(|node| node.gpu_memory).or_else(|| memory_in_name(kind));
        let offers = partitions.iter().filter(|row| row.kind == kind && row.membership.is_up);
        let best =
            offers.filter(|row| row.tally.unavailable < row.tally.total).max_by_key(preference);
        let one = if kind == UNTYPED { "1".into() } else { format!("{kind}:1") };
        TypeRow {
            kind,
            tally,
            memory: memory.or(model.and_then(|model| model.memory)),
            arch: model.map(|model| model.arch.as_str()),
            fp64: model.and_then(|model| model.fp64),
            flags: best.map(|row| {
                [format!("--partition={}", row.partition), format!("--gpus-per-node={one}")]
            }),
        }
    };
    tallies.into_iter().map(row).collect()
}

/// The last size in a type such as `a100_80gb`, or `a100_80gb_1g.10gb` for a slice of that.
fn memory_in_name(kind: &str) -> Option<Memory> {
    let mut words = kind.rsplit(|c: char| !c.is_ascii_alphanumeric());
    words.find(|word| word.to_ascii_lowercase().ends_with("gb"))?.parse().ok()
}

fn partition_rows<'a>(nodes: &[GpuNode<'a>]) -> Vec<PartitionRow<'a>> {
    let mut rows = BTreeMap::new();
    for node in nodes {
        for member in &node.partitions {
            for stock in &node.gpus {
                let row = rows.entry((member.name, stock.kind)).or_insert(PartitionRow {
                    partition: member.name,
                    kind: stock.kind,
                    tally: GpuCount::default(),
                    membership: *member,
                });
                row.tally.add(node, stock, member.is_up);
            }
        }
    }
    rows.into_values().collect()
}

fn node_rows<'a>(nodes: &[GpuNode<'a>]) -> Vec<NodeRow<'a>> {
    let mut rows = Vec::new();
    for node in nodes {
        for stock in &node.gpus {
            let mut tally = GpuCount::default();
            tally.add(node, stock, is_reachable(node));
            let mut partitions: Vec<_> = node.partitions.iter().map(|member| member.name).collect();
            partitions.sort_unstable();
            let kind = stock.kind;
            rows.push(NodeRow { node: node.name, state: node.state, partitions, kind, tally });
        }
    }
    rows
}

impl<'a> GpuTables<'a> {
    pub fn of(census: &GpuCensus<'a>, site: &Site, by: Option<Grouping>) -> Self {
        let partitions = partition_rows(&census.nodes);
        Self {
            types: type_rows(census, &partitions, site),
            partitions: (by == Some(Grouping::Partition)).then_some(partitions),
            nodes: (by == Some(Grouping::Node)).then(|| node_rows(&census.nodes)),
        }
    }

    pub fn text(&self) -> String {
        self.table().to_string() + &self.remarks()
    }

    fn table(&self) -> Table {
        const COUNTS: &str = "TYPE FREE USED UNAVAILABLE TOTAL";
        let table = |headings: String| Table::new(headings.split(' '));
        if let Some(rows) = &self.nodes {
            let mut table = table(format!("NODE {COUNTS} STATE PARTITIONS"));
            for row in rows {
                let first = [row.node.into()].into_iter().chain(cells(row.kind, row.tally));
                table.row(first.chain([row.state.into(), row.partitions.join(",")]));
            }
            return table;
        }
        let with_nodes = |kind, tally: GpuCount| {
            cells(kind, tally).chain([tally.nodes, tally.empty_nodes].map(|n| n.to_string()))
        };
        if let Some(rows) = &self.partitions {
            let mut table = table(format!("PARTITION {COUNTS} NODES EMPTY"));
            for row in rows {
                table
                    .row([row.partition.into()].into_iter().chain(with_nodes(row.kind, row.tally)));
            }
            return table;
        }
        let mut table = table(format!("{COUNTS} NODES EMPTY MEMORY ARCH FP64"));
        for row in &self.types {
            let facts = [or_unknown(row.memory), or_unknown(row.arch), or_unknown(row.fp64)];
            table.row(with_nodes(row.kind, row.tally).chain(facts));
        }
        if self.types.len() > 1 {
            let sum = |part: fn(&GpuCount) -> u64| -> u64 {
                self.types.iter().map(|row| part(&row.tally)).sum()
            };
            let sums = [sum(|t| t.free), sum(|t| t.used), sum(|t| t.unavailable), sum(|t| t.total)];
            table.row(["all".into()].into_iter().chain(sums.map(|n| n.to_string())));
        }
        table
    }

    fn remarks(&self) -> String {
        let mut text = String::new();
        for TypeRow { kind, tally, .. } in self.types.iter().filter(|row| row.tally.stranded > 0) {
            let (stranded, free) = (tally.stranded, count(tally.free, &format!("free {kind} GPU")));
            text += &format!("No core or no memory is free beside {stranded} of the {free}.\n");
        }
        if !text.is_empty() {
            text.insert(0, '\n');
        }
        let flags = self.types.iter().filter_map(|row| row.flags.as_ref());
        let lines: String = flags.map(|flags| format!("  {}\n", shell::join(flags))).collect();
        if !lines.is_empty() {
            text += "\nTo ask Slurm for one (sortie takes --partition NAME --gpu TYPE):\n";
            text += &lines;
        }
        printable(&text).into_owned()
    }
}

fn cells(kind: &str, tally: GpuCount) -> impl Iterator<Item = String> + use<> {
    let counts = [tally.free, tally.used, tally.unavailable, tally.total];
    [kind.to_owned()].into_iter().chain(counts.map(|count| count.to_string()))
}
