//! Which of a cluster's GPUs are free, from one call of `sinfo`.

use std::io::{self, BufRead, BufReader, Read};

use indexmap::IndexMap;
use serde::Serialize;

use super::{Client, Gres};
use crate::diagnostic::{Context, Error, Result};
use crate::host::check_reply_size;
use crate::host::lines::LONGEST_LINE;
use crate::node::number_range;

/// What a GPU whose gres has no type is listed as.
pub const UNTYPED: &str = "gpu";

/// `sinfo` cuts each value at its width, and silently drops a field that it does not know.
/// The fields that old versions lack therefore come last.
const FIELDS: [(&str, usize); 11] = [
    ("NodeList", 100),
    ("Partition", 100),
    ("Available", 10),
    ("Gres", 1024),
    ("GresUsed", 1024),
    ("CPUsState", 32),
    ("Memory", 16),
    ("AllocMem", 16),
    ("StateLong", 32),
    ("OverSubscribe", 16),
    ("StateComplete", 128),
];

const REQUIRED_FIELDS: usize = 9;

/// States and flags in which Slurm still gives a node work. It wakes nodes that save power.
const OPEN_STATES: &str =
    "idle mixed allocated completing planned cloud dynamic dynamic_norm powered_down powering_up";

const CLOSED_STATES: &str = "down drain drained draining fail failing future inval invalid_reg \
    maint maintenance reserved reboot reboot_requested reboot_issued not_responding power_down \
    powering_down perfctrs npc blocked unknown error external";

/// After a state: not responding, in maintenance, rebooting, or powering down.
const CLOSING_MARKS: [char; 6] = ['*', '$', '@', '^', '!', '%'];

/// Gres that are parts of a GPU. A GPU with one of them taken cannot be had whole.
const SHARES: [&str; 2] = ["shard", "mps"];

/// Whether Slurm gives a node work.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Availability {
    Open,
    Closed,
    /// The node is in a state that sortie does not know.
    Unknown,
}

/// A node that has GPUs.
#[derive(Debug)]
pub struct GpuNode<'a> {
    pub name: &'a str,
    pub state: &'a str,
    pub availability: Availability,
    pub partitions: Vec<Membership<'a>>,
    pub gpus: Vec<Stock<'a>>,
    /// Whether jobs hold all of the node's cores or all of its memory.
    pub is_full: bool,
}

/// A partition that a node belongs to.
#[derive(Debug, Clone, Copy)]
pub struct Membership<'a> {
    pub name: &'a str,
    pub is_default: bool,
    /// Whether the partition starts jobs.
    pub is_up: bool,
    /// Whether it gives whole nodes, even to a job that asks for one GPU.
    pub is_exclusive: bool,
}

/// A node's GPUs of one type.
#[derive(Debug, PartialEq)]
pub struct Stock<'a> {
    pub kind: &'a str,
    pub total: u64,
    pub used: u64,
}

/// A count of GPUs, each of which is free, used or unavailable.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct GpuCount {
    pub free: u64,
    pub used: u64,
    pub unavailable: u64,
    pub total: u64,
    /// The free GPUs that have no free core or memory beside them.
    pub stranded: u64,
    pub nodes: u64,
    /// The nodes on which all these GPUs are free.
    pub empty_nodes: u64,
}

impl GpuCount {
    /// Counts `stock` of `node`, which is reached through a partition that is up or not.
    pub fn add(&mut self, node: &GpuNode, stock: &Stock, partition_is_up: bool) {
        let unused = stock.total - stock.used;
        let is_open = partition_is_up && node.availability == Availability::Open;
        let free = if is_open { unused } else { 0 };
        self.free += free;
        self.used += stock.used;
        self.unavailable += unused - free;
        self.total += stock.total;
        self.stranded += if node.is_full { free } else { 0 };
        self.nodes += 1;
        self.empty_nodes += u64::from(free == stock.total);
    }
}

/// What `sinfo` printed.
pub struct GpuListing(pub(super) String);

/// The nodes that have GPUs, and the size of every partition.
#[derive(Debug, Default)]
pub struct GpuCensus<'a> {
    pub nodes: Vec<GpuNode<'a>>,
    pub partition_sizes: IndexMap<&'a str, usize>,
}

impl Client {
    pub fn gpu_listing(&self) -> Result<GpuListing> {
        let format = FIELDS.map(|(field, width)| format!("{field}:{width}|")).join(",");
        let (reader, writer) = io::pipe()?;
        let rows = std::thread::spawn(|| without_padding(reader));
        let sinfo = self.command("sinfo").args(["-h", "-N", "-O", &format]).stdout(writer);
        let ended = sinfo.read(self.timeout());
        // A reader that gives up breaks the pipe, so its reason comes first.
        let rows = rows.join().expect("the reader does not panic");
        let rows = rows.context(|| "cannot read from `sinfo`".into())?;
        ended?;
        Ok(GpuListing(String::from_utf8_lossy(&rows).into_owned()))
    }
}

/// Nearly all of the listing is padding, tens of megabytes on a large cluster, so it is dropped as
/// it arrives. No value holds a space.
pub(super) fn without_padding(listing: impl Read) -> io::Result<Vec<u8>> {
    let mut listing = BufReader::with_capacity(64 << 10, listing);
    let (mut kept, mut line) = (Vec::new(), Vec::new());
    while listing.by_ref().take(LONGEST_LINE as u64).read_until(b'\n', &mut line)? > 0 {
        check_reply_size(kept.len())?;
        let mut start = 0;
        for end in memchr::memchr_iter(b'|', &line) {
            let padded = &line[start..end];
            kept.extend(&padded[..memchr::memchr(b' ', padded).unwrap_or(padded.len())]);
            kept.push(b'|');
            start = end + 1;
        }
        kept.extend(&line[start..]);
        line.clear();
    }
    Ok(kept)
}

impl GpuListing {
    pub fn census(&self) -> Result<GpuCensus<'_>> {
        let mut nodes: IndexMap<&str, GpuNode> = IndexMap::new();
        let mut partition_sizes = IndexMap::new();
        // Sites' wrappers print banners, and federations a heading for each cluster.
        for row in self.0.lines().filter(|line| line.contains('|')) {
            let [name, partition, available, gres, used, rest @ ..] = columns(row)?;
            let [cpus, memory, taken, state, sharing, flags] = rest;
            let membership = Membership {
                name: partition.trim_end_matches('*'),
                is_default: partition.ends_with('*'),
                is_up: !["down", "drain", "inact"].iter().any(|word| available.starts_with(word)),
                is_exclusive: sharing == "EXCLUSIVE",
            };
            *partition_sizes.entry(membership.name).or_default() += 1;
            let node = nodes.entry(name).or_insert_with(|| {
                let (state, availability) = judge(state, flags);
                let is_full = is_full(state, cpus, memory, taken);
                let gpus = stocks(gres, used);
                GpuNode { name, state, availability, partitions: Vec::new(), gpus, is_full }
            });
            node.partitions.push(membership);
        }
        if nodes.is_empty() && !self.0.trim().is_empty() {
            return Err(unreadable(&self.0));
        }
        let nodes = nodes.into_values().filter(|node| !node.gpus.is_empty()).collect();
        Ok(GpuCensus { nodes, partition_sizes })
    }
}

fn columns(row: &str) -> Result<[&str; FIELDS.len()]> {
    let mut columns = [""; FIELDS.len()];
    if row.matches('|').count() < REQUIRED_FIELDS {
        return Err(unreadable(row));
    }
    for ((column, value), (field, width)) in columns.iter_mut().zip(row.split('|')).zip(FIELDS) {
        if value.len() == width {
            return Err(error!("a node's `{field}` is {width} characters or longer")
                .hint("`scontrol show node` shows it whole"));
        }
        *column = value;
    }
    Ok(columns)
}

fn unreadable(text: &str) -> Error {
    let words: Vec<&str> = text.lines().take(3).flat_map(str::split_whitespace).collect();
    Error::new("`sinfo` did not print the columns that were asked for")
        .quoting(words.join(" "))
        .hint("if `sinfo` is a wrapper here, put Slurm's own first on PATH")
}

/// The state to show, and what it means. Only the `complete` state tells that a busy node is
/// also reserved.
fn judge<'a>(long: &'a str, complete: &'a str) -> (&'a str, Availability) {
    let is_in =
        |list: &str, word: &str| list.split(' ').any(|item| item.eq_ignore_ascii_case(word));
    let words = |state: &'a str| {
        let words =
            state.split('+').map(|word| word.trim_end_matches(|c: char| !c.is_alphabetic()));
        words.filter(|word| !word.is_empty() && !is_in(OPEN_STATES, word))
    };
    if long.contains(CLOSING_MARKS) {
        return (long, Availability::Closed);
    }
    match words(long).next() {
        Some(word) if is_in(CLOSED_STATES, word) => (long, Availability::Closed),
        Some(_) => (long, Availability::Unknown),
        // Most flags, and so most new ones, say nothing of whether jobs may start.
        None if words(complete).any(|flag| is_in(CLOSED_STATES, flag)) => {
            (complete, Availability::Closed)
        }
        None if long.is_empty() => (long, Availability::Unknown),
        None => (long, Availability::Open),
    }
}

/// `cpus` is allocated/idle/other/total. Reserved cores count as idle there, but not in the state.
fn is_full(state: &str, cpus: &str, memory: &str, taken: &str) -> bool {
    let [memory, taken] = [memory, taken].map(|text| text.parse::<u64>().ok().filter(|n| *n > 0));
    state.starts_with("alloc")
        || cpus.split('/').nth(1) == Some("0")
        || memory.zip(taken).is_some_and(|(memory, taken)| taken >= memory)
}

fn stocks<'a>(gres: &'a str, in_use: &str) -> Vec<Stock<'a>> {
    let mut stocks: Vec<Stock> = Vec::new();
    for gpu in Gres::gpus(gres).filter(|gpu| gpu.count > 0) {
        // The limit is far above any node's count, and low enough that no sum overflows.
        let (kind, count) = (gpu.kind.unwrap_or(UNTYPED), gpu.count.min(u32::MAX.into()));
        match stocks.iter_mut().find(|stock| stock.kind == kind) {
            Some(stock) => stock.total += count,
            None => stocks.push(Stock { kind, total: count, used: 0 }),
        }
    }
    if stocks.is_empty() {
        return stocks;
    }
    let mut of_no_listed_type = 0_u64;
    for used in Gres::list(in_use) {
        let count = match used.name {
            "gpu" => used.count,
            name if SHARES.contains(&name) => gpus_shared(used, gres, &stocks),
            _ => continue,
        };
        match stocks.iter_mut().find(|stock| Some(stock.kind) == used.kind) {
            Some(stock) => stock.used += count.min(stock.total - stock.used),
            None => of_no_listed_type = of_no_listed_type.saturating_add(count),
        }
    }
    for stock in &mut stocks {
        let count = of_no_listed_type.min(stock.total - stock.used);
        stock.used += count;
        of_no_listed_type -= count;
    }
    stocks
}

/// How many GPUs the shares in `used` lie on.
fn gpus_shared(used: Gres, gres: &str, stocks: &[Stock]) -> u64 {
    let items = |list| str::split(list, ',');
    match used.detail.map(|detail| (detail, detail.strip_prefix("IDX:"))) {
        // Slurm 22.05 lists the GPUs: `IDX:0,2-3`.
        Some((_, Some(indices))) => {
            items(indices).filter_map(number_range::<u16>).map(|it| it.len() as u64).sum()
        }
        // Later versions give each GPU's share, with `-` for one that is taken whole: `1/4,-/4,0/4`.
        Some((shares, None)) => items(shares).filter(|s| !s.starts_with(['0', '-'])).count() as u64,
        // With a bare count, this takes the fewest GPUs that can hold it.
        None => {
            let offered = Gres::list(gres).filter(|offer| offer.name == used.name);
            let offered = offered.map(|offer| offer.count).fold(0, u64::saturating_add);
            let gpus: u64 = stocks.iter().map(|stock| stock.total).sum();
            used.count.div_ceil((offered / gpus).max(1))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(gres: &str, in_use: &str, expected: &[(&str, u64, u64)]) {
        let found: Vec<_> =
            stocks(gres, in_use).iter().map(|s| (s.kind, s.used, s.total)).collect();
        assert_eq!(found, expected);
    }

    #[test]
    fn counts_several_untyped_and_sliced_gpus() {
        check("(null)", "gpu:0", &[]);
        check("gpu:4", "gpu:(null):3(IDX:0-1,3)", &[(UNTYPED, 3, 4)]);
        check("gpu:4", "gpu:v100:1(IDX:0)", &[(UNTYPED, 1, 4)]);
        check("gpu:a40:2(S:0),gpu:a40:2(S:1)", "gpu:3", &[("a40", 3, 4)]);
        check(
            "gpu:a100:1(S:0),gpu:1g.5gb:7(S:1),gpu_memory:no_consume:40G",
            "gpu:a100:0(IDX:N/A),gpu:1g.5gb:2(IDX:1,4),gpu_memory:0",
            &[("a100", 0, 1), ("1g.5gb", 2, 7)],
        );
        check("gpu:t4:2", "gpu:t4:9", &[("t4", 2, 2)]);
    }

    #[test]
    fn a_gpu_with_a_share_taken_is_used() {
        for shards in ["2(IDX:0,2)", "5(1/4,0/4,4/4,0/4)", "5(1/4,-/4,4/4,0/4)", "5"] {
            let in_use = format!("gpu:a40:1(IDX:1),shard:a40:{shards},mps:a40:0(IDX:N/A)");
            check("gpu:a40:4,shard:a40:16", &in_use, &[("a40", 3, 4)]);
        }
        check("gpu:2,mps:200", "gpu:0,shard:0,mps:(null):30(30/100,0/100)", &[(UNTYPED, 1, 2)]);
    }

    #[test]
    fn tells_open_nodes_from_closed_and_unknown_ones() {
        for (states, expected) in [
            ("idle mixed- allocated+ idle~ IDLE# completing planned", Availability::Open),
            ("idle* mixed$ draining@ idle% drained reserved maint inval", Availability::Closed),
            ("hibernating", Availability::Unknown),
        ] {
            for state in states.split(' ') {
                assert_eq!(judge(state, "").1, expected, "{state}");
            }
        }
        assert_eq!(judge("mixed", "mixed+reserved"), ("mixed+reserved", Availability::Closed));
        assert_eq!(judge("idle~", "idle+cloud+powered_down").1, Availability::Open);
    }

    #[test]
    fn refuses_cut_or_missing_columns() {
        let cut = format!("n1|p|up|{}|gpu:0|0/1/0/1|1|0|idle|idle|", "x".repeat(1024));
        for text in [&cut, "n1|p|up", "PARTITION AVAIL"] {
            assert!(GpuListing(text.into()).census().is_err(), "{text}");
        }
    }
}
