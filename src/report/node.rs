//! A node with its ranks on their cores, drawn for a terminal and as SVG.

use anstyle::AnsiColor::{self, Blue, Cyan, Green, Magenta, Red, Yellow};
use anstyle::Style;

use super::{Table, joined, or_dash};
use crate::diagnostic::text::{count, one_line};
use crate::host::Sorting;
use crate::node::{CpuSet, NumaDomain, Topology, ranges};
use crate::place::PlannedRank;

const CORES_IN_A_ROW: usize = 16;
const SVG_STYLE: &str = r##"role="img" font-family="monospace" font-size="13" fill="#111">"##;

/// The node as rows of cores, with each device beside the cores that are closest to it.
pub struct NodePicture {
    summary: String,
    knows_caches: bool,
    rows: Vec<CoreRow>,
    /// The digits of the highest rank.
    width: usize,
}

#[derive(Default)]
struct CoreRow {
    /// The NUMA domain's name, which only its first row has.
    domain: Option<String>,
    cpus: CpuSet,
    /// The number of each core's first thread.
    label: String,
    /// The cores, by cache group.
    groups: Vec<Vec<CoreUse>>,
    devices: Vec<DeviceLabel>,
}

#[derive(Clone, Copy)]
enum CoreUse {
    Rank(usize),
    Idle,
    Reserved,
    NotGranted,
}

struct DeviceLabel {
    label: String,
    /// The first rank that uses the device.
    rank: Option<usize>,
}

impl NodePicture {
    pub fn new(topology: &Topology, granted: &CpuSet, ranks: &[PlannedRank]) -> Self {
        let use_of = |core: &CpuSet| match ranks.iter().position(|rank| rank.cpus.intersects(core))
        {
            Some(rank) => CoreUse::Rank(rank),
            None if core.is_subset(&topology.reserved) => CoreUse::Reserved,
            None if core.intersects(granted) => CoreUse::Idle,
            None => CoreUse::NotGranted,
        };
        let mut rows = Vec::new();
        for (name, cpus) in domains(topology) {
            let first = rows.len();
            let cache =
                |core: &CpuSet| topology.caches.iter().position(|cache| cache.intersects(core));
            let mut cores: Vec<&CpuSet> = topology.cores_of(&cpus).collect();
            cores.order_by_cached_key(|core| cache(core));
            let groups: Vec<_> = cores.chunk_by(|a, b| cache(a) == cache(b)).collect();
            // Small cache groups share a row, and a large one takes several.
            let size = groups.first().map_or(1, |group| group.len());
            let pieces: Vec<_> =
                groups.iter().flat_map(|group| group.chunks(even_width(group.len()))).collect();
            for pieces in pieces.chunks((CORES_IN_A_ROW / 2 / size).max(1)) {
                let cores = || pieces.iter().flat_map(|piece| piece.iter().copied());
                let uses = |piece: &&[&CpuSet]| piece.iter().copied().map(use_of).collect();
                rows.push(CoreRow {
                    cpus: cores().collect(),
                    label: cores().filter_map(CpuSet::first).collect::<CpuSet>().to_string(),
                    groups: pieces.iter().map(uses).collect(),
                    ..CoreRow::default()
                });
            }
            if let Some(row) = rows.get_mut(first) {
                row.domain = Some(name);
            }
        }
        let mut picture = Self {
            summary: summary(topology),
            knows_caches: !topology.caches.is_empty(),
            rows,
            width: ranks.len().saturating_sub(1).to_string().len(),
        };
        for gpu in &topology.gpus {
            let rank = ranks.iter().position(|rank| rank.gpus.contains(&gpu.index));
            let cpus = rank.map(|rank| &ranks[rank].cpus);
            let label = format!("GPU {}", gpu_cell(vec![(gpu.index.0, gpu.pci.as_deref())]));
            picture.attach(DeviceLabel { label, rank }, &gpu.near, cpus);
        }
        let mut nics = topology.nics.iter().collect::<Vec<_>>();
        nics.order_by_key(|nic| nic.near.first());
        for alike in nics.chunk_by(|a, b| a.near == b.near) {
            let label = match alike {
                [first, _, _, _, ..] => format!("{} NICs ({}, ...)", alike.len(), first.name),
                _ => format!("NIC {}", joined(alike.iter().map(|nic| &nic.name), ", ")),
            };
            picture.attach(DeviceLabel { label, rank: None }, &alike[0].near, None);
        }
        picture
    }

    /// Puts a device on the emptiest row near it, if possible beside the rank that uses it.
    fn attach(&mut self, device: DeviceLabel, near: &CpuSet, rank_cpus: Option<&CpuSet>) {
        let is_elsewhere =
            |row: &CoreRow| rank_cpus.is_some_and(|cpus| !cpus.intersects(&row.cpus));
        let is_near = |row: &&mut CoreRow| row.cpus.intersects(near);
        let rows = self.rows.iter_mut().filter(is_near);
        if let Some(row) = rows.min_by_key(|row| (is_elsewhere(row), row.devices.len())) {
            row.devices.push(device);
        } else if let Some(row) = self.rows.last_mut().filter(|row| row.groups.is_empty()) {
            row.devices.push(device);
        } else {
            let domain = Some("Unknown".into());
            self.rows.push(CoreRow { domain, devices: vec![device], ..CoreRow::default() });
        }
    }

    fn widest(&self, width: impl Fn(&CoreRow) -> usize) -> usize {
        self.rows.iter().map(width).max().unwrap_or(0)
    }

    /// The widths of the column of domains and of the column of CPU numbers, in characters.
    fn label_widths(&self) -> (usize, usize) {
        let domains = self.widest(|row| row.domain.as_ref().map_or(0, String::len));
        (domains, self.widest(|row| row.label.len()))
    }

    pub fn text(&self) -> String {
        const COLOURS: [AnsiColor; 6] = [Blue, Green, Magenta, Cyan, Yellow, Red];
        let style = |rank: Option<usize>| {
            rank.map_or(Style::new(), |rank| COLOURS[rank % COLOURS.len()].on_default().bold())
        };
        let width = self.width;
        let drawn = |row: &CoreRow, styled: bool| {
            let cell = |core: &CoreUse| {
                let style = style(core.rank().filter(|_| styled));
                format!("{style}{:>width$}{style:#}", core.symbol())
            };
            let group = |cores: &Vec<CoreUse>| format!("[{}]", joined(cores.iter().map(cell), " "));
            row.groups.iter().map(group).collect::<String>()
        };
        let (domains, labels) = self.label_widths();
        let cores = self.widest(|row| drawn(row, false).len());
        let mut text = format!("{}\n\n", self.summary);
        for row in &self.rows {
            let (domain, label) = (row.domain.as_deref().unwrap_or(""), &row.label);
            let gap = " ".repeat(cores - drawn(row, false).len());
            let mut line =
                format!("{domain:domains$}  {label:>labels$}  {}{gap}", drawn(row, true));
            for (at, device) in row.devices.iter().enumerate() {
                if at > 0 && at % 2 == 0 {
                    line += &format!("\n{:1$}", "", domains + labels + cores + 4);
                }
                let style = style(device.rank);
                line += &format!("  {style}{}{style:#}", one_line(&device.label));
            }
            text += line.trim_end();
            text.push('\n');
        }
        format!("{text}\n{}\n", self.legend())
    }

    /// Draws a complete SVG image, which can also be embedded in a page.
    pub fn svg(&self, title: &str) -> String {
        const CELL: usize = 26;
        const LETTER: usize = 8;
        const MARGIN: usize = 12;
        const COLOURS: [&str; 8] = [
            "#9ecae9", "#ffbf79", "#88d27a", "#ff9d98", "#d6a5c9", "#83d0c9", "#f2cf5b", "#d8b5a5",
        ];
        let fill = |rank: Option<usize>| rank.map_or("#fff", |rank| COLOURS[rank % COLOURS.len()]);
        let text = |x: usize, y: usize, anchor: &str, text: &str| {
            let text = super::markup::escape(&one_line(text));
            format!("<text x=\"{x}\" y=\"{}\" text-anchor=\"{anchor}\">{text}</text>\n", y + 17)
        };
        let frame = |x: usize, y: usize, width: usize, height: usize, fill: &str| {
            format!(
                "<rect x=\"{x}\" y=\"{y}\" width=\"{width}\" height=\"{height}\" rx=\"3\" fill=\"{fill}\" stroke=\"#777\"/>\n"
            )
        };
        let tile = |x, y, width, fill, label: &str| {
            frame(x, y, width, CELL - 2, fill) + &text(x + width / 2, y, "middle", label)
        };
        let cell = CELL.max(self.width * LETTER + 6);
        let (domains, labels) = self.label_widths();
        let cores_at = 4 * MARGIN + LETTER * (domains + labels);
        let group_width = |cores: &Vec<CoreUse>| cores.len() * cell + MARGIN;
        let devices_at =
            cores_at + self.widest(|row| row.groups.iter().map(group_width).sum()) + MARGIN;
        let device_width = |device: &DeviceLabel| device.label.chars().count() * LETTER + MARGIN;
        let devices =
            self.widest(|row| row.devices.iter().map(|device| device_width(device) + 6).sum());
        let lines = [title, &self.summary, &self.legend()].map(str::to_owned);
        let longest = lines.iter().map(|line| line.chars().count()).max().unwrap_or(0);
        let width = (devices_at + devices).max(longest * LETTER) + 2 * MARGIN;

        let mut body = text(MARGIN, 4, "start", title) + &text(MARGIN, 24, "start", &self.summary);
        let (mut y, row_height) = (56, CELL + 10);
        for domain in self.rows.chunk_by(|_, next| next.domain.is_none()) {
            body += &frame(MARGIN, y, width - 2 * MARGIN, domain.len() * row_height + 8, "#f3f3f3");
            y += 10;
            for row in domain {
                body += &text(2 * MARGIN, y, "start", row.domain.as_deref().unwrap_or(""));
                body += &text(cores_at - MARGIN, y, "end", &row.label);
                let mut x = cores_at;
                for cores in &row.groups {
                    body += &frame(x - 3, y - 3, cores.len() * cell + 4, CELL + 4, "#ddd");
                    for (at, core) in cores.iter().enumerate() {
                        body +=
                            &tile(x + at * cell, y, cell - 2, fill(core.rank()), &core.symbol());
                    }
                    x += group_width(cores);
                }
                x = devices_at;
                for device in &row.devices {
                    body += &tile(x, y, device_width(device), fill(device.rank), &device.label);
                    x += device_width(device) + 6;
                }
                y += row_height;
            }
            y += 6;
        }
        body += &text(MARGIN, y, "start", &lines[2]);
        let height = y + CELL + 6;
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" \
             viewBox=\"0 0 {width} {height}\" {SVG_STYLE}\n\
             <rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n{body}</svg>\n"
        )
    }

    /// Whether `text` starts like a picture that `svg` has drawn.
    pub fn is_svg(text: &str) -> bool {
        let first = text.lines().next().unwrap_or_default();
        first.starts_with("<svg ") && first.ends_with(SVG_STYLE)
    }

    fn legend(&self) -> String {
        let cores = || self.rows.iter().flat_map(|row| row.groups.iter().flatten());
        let has = |symbol: &str| cores().any(|core| core.symbol() == symbol);
        let others = [(".", "idle"), ("x", "reserved"), ("-", "not granted")];
        let others = others.iter().filter(|(symbol, _)| has(symbol));
        let others: String =
            others.map(|(symbol, meaning)| format!("; {symbol} {meaning}")).collect();
        let groups = if self.knows_caches { ", in groups that share a cache" } else { "" };
        format!("Each core shows its rank{groups}{others}")
    }
}

impl CoreUse {
    fn rank(self) -> Option<usize> {
        if let Self::Rank(rank) = self { Some(rank) } else { None }
    }

    fn symbol(self) -> String {
        match self {
            Self::Rank(rank) => rank.to_string(),
            Self::Idle => ".".into(),
            Self::Reserved => "x".into(),
            Self::NotGranted => "-".into(),
        }
    }
}

/// Tabulates each rank's part of the node.
pub fn plan_table(topology: &Topology, ranks: &[PlannedRank]) -> Table {
    let mut table = Table::new(["RANK", "CPUS", "NUMA", "GPU", "NIC"]);
    for (rank, placed) in ranks.iter().enumerate() {
        let gpus = placed.gpus.iter().filter_map(|gpu| topology.gpu(*gpu));
        table.row([
            rank.to_string(),
            placed.cpus.to_string(),
            or_dash(Some(ranges(placed.numa.iter().copied()))),
            gpu_cell(gpus.map(|gpu| (gpu.index.0, gpu.pci.as_deref())).collect()),
            or_dash(placed.nic.as_ref()),
        ]);
    }
    table
}

/// Names GPUs by index and address, or by index alone where they are many.
pub(super) fn gpu_cell(gpus: Vec<(u32, Option<&str>)>) -> String {
    if gpus.len() > 2 {
        return ranges(gpus.iter().map(|(index, _)| *index));
    }
    let named = gpus.iter().map(|(index, address)| format!("{index} {}", address.unwrap_or("")));
    or_dash(Some(joined(named.map(|name| name.trim_end().to_owned()), ", ")))
}

/// Lists the NUMA domains, and then by socket the CPUs that are in no domain.
fn domains(topology: &Topology) -> Vec<(String, CpuSet)> {
    let named = |domain: &NumaDomain| (format!("NUMA {}", domain.id), domain.cpus.clone());
    let mut domains: Vec<_> = topology.numa.iter().map(named).collect();
    let rest = topology.cpus().difference(&domains.iter().map(|(_, cpus)| cpus).collect());
    let sockets = topology.sockets.iter().enumerate();
    domains
        .extend(sockets.map(|(at, socket)| (format!("Socket {at}"), socket.intersection(&rest))));
    domains.push(("Cores".into(), rest.difference(&topology.sockets.iter().collect())));
    domains
}

/// The length of the rows that hold so many cores evenly.
fn even_width(cores: usize) -> usize {
    cores.div_ceil(cores.div_ceil(CORES_IN_A_ROW))
}

fn summary(topology: &Topology) -> String {
    let with_cpus = topology.numa.iter().filter(|domain| !domain.cpus.is_empty()).count();
    let counts = [
        (topology.sockets.len(), "socket"),
        (with_cpus, "NUMA domain"),
        (topology.numa.len() - with_cpus, "memory-only domain"),
        (topology.cores.len(), "core"),
        (topology.cpus().len(), "thread"),
        (topology.gpus.len(), "GPU"),
        (topology.nics.len(), "NIC"),
    ];
    let known = counts.into_iter().filter(|(number, _)| *number > 0);
    joined(known.map(|(number, noun)| count(number, noun)), ", ")
}
