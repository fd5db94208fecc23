//! Which ranks and nodes printed a message, by the labels that launchers and libraries put on its lines.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use super::catalogue::entries_of;
use super::condition::Facts;
use super::search::compile;
use crate::diagnostic::text::count;

pub const LABELS: &str = "parts-labels";
/// The labels of further lines of one message are not read.
const MOST_LINES: u64 = 4096;
/// A failure is rare if at most one in so many ranks has it, in a job of at least twice as many.
const RARE: u64 = 16;
const MANY_NODES: usize = 4;

static LABEL_PATTERNS: LazyLock<Vec<regex::bytes::Regex>> = LazyLock::new(|| {
    entries_of(LABELS).flat_map(|label| label.patterns).map(|text| compile(&text)).collect()
});

/// The lines of one message, and where they came from.
#[derive(Debug, Clone, Default)]
pub struct Spread {
    pub lines: u64,
    /// The first and last rank of each label.
    ranks: BTreeSet<(u32, u32)>,
    nodes: BTreeSet<Vec<u8>>,
}

/// How many ranks and nodes a job had, at least.
#[derive(Debug, Clone, Copy, Default)]
pub struct JobSize {
    pub ranks: u64,
    pub nodes: usize,
}

impl Spread {
    pub fn add(&mut self, line: &[u8]) {
        self.lines += 1;
        if self.lines > MOST_LINES {
            return;
        }
        // Labels stand at the start, and a line may be a megabyte long.
        let start = &line[..line.len().min(400)];
        let (mut ranks, mut node) = (None, None);
        for label in LABEL_PATTERNS.iter().filter_map(|pattern| pattern.captures(start)) {
            (ranks, node) = (ranks.or(label.name("ranks")), node.or(label.name("node")));
        }
        self.nodes.extend(node.map(|name| name.as_bytes().to_vec()));
        let list = String::from_utf8_lossy(ranks.map_or(&[][..], |list| list.as_bytes()));
        self.ranks.extend(list.split(',').filter_map(|range| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            Some((first.parse().ok()?, last.parse().ok()?)).filter(|(first, last)| first <= last)
        }));
    }

    /// Adds what follows from this spread, in a job of that `size`.
    pub fn add_facts(&self, size: JobSize, facts: &mut Facts) {
        let labelled = self.ranks.iter().map(|(first, last)| u64::from(last - first) + 1).sum();
        let printers =
            if self.ranks.is_empty() || self.lines > MOST_LINES { self.lines } else { labelled };
        let share = format!("{} of at least {} printed it", count(printers, "rank"), size.ranks);
        let lowest = self.ranks.first().map(|(first, _)| *first);
        // Rank 0 often has work of its own, so its failure alone says nothing of its node.
        if size.ranks >= 2 * RARE && printers * RARE <= size.ranks && lowest != Some(0) {
            facts.add("ranks", "few", format!("only {share}"));
        } else if printers >= 2 && printers * 2 >= size.ranks && size.ranks > 0 {
            facts.add("ranks", "many", share);
        }
        if lowest.is_some_and(|rank| rank > 0) {
            facts.add("ranks", "not-first", "rank 0 did not print it");
        }
        if let [node] = &Vec::from_iter(&self.nodes)[..]
            && size.nodes >= MANY_NODES
        {
            let node = String::from_utf8_lossy(node);
            facts.add(
                "nodes",
                "one-of-many",
                format!("of {} nodes, only {node} printed it", size.nodes),
            );
        }
    }
}

impl JobSize {
    /// This size, raised to what the labels of `spreads` show.
    pub fn at_least<'a>(self, spreads: impl Iterator<Item = &'a Spread> + Clone) -> Self {
        let ranks = spreads.clone().flat_map(|it| &it.ranks).map(|(_, last)| u64::from(*last) + 1);
        let nodes = BTreeSet::from_iter(spreads.flat_map(|it| &it.nodes));
        Self { ranks: ranks.fold(self.ranks, u64::max), nodes: self.nodes.max(nodes.len()) }
    }
}
