//! The plots of use, as SVG whose size does not grow with the nodes or the time.

use super::html::{Html, text};
use super::plot::{PlotAxis, tick_label};
use crate::diagnostic::text::{count, shortened};
use crate::usage::{Series, text as words};

const LEFT: f64 = 46.0;
const RIGHT: f64 = 324.0;
const TOP: f64 = 36.0;
const BOTTOM: f64 = 136.0;
/// More nodes, GPUs or runs than this share their columns.
const MOST_COLUMNS: usize = 64;
/// So many columns have room for their figures.
const MOST_LABELLED: usize = 8;
/// Under a higher limit, the use would be a flat line at the bottom.
const HIGHEST_LIMIT: f64 = 8.0;

/// What the height in a plot measures.
#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    Percent,
    Cores,
    Bytes,
    Watts,
}

/// One node, GPU or run.
pub struct Column {
    pub name: String,
    /// The position of a GPU on the node `name`.
    pub part: Option<usize>,
    pub address: Option<String>,
    pub value: Option<f64>,
    pub is_idle: bool,
}

impl Column {
    pub fn full_name(&self) -> String {
        self.part.map_or(self.name.clone(), |at| format!("{} GPU {at}", self.name))
    }

    /// A GPU's position counts only the job's GPUs, so its address tells which of the node's it is.
    pub fn name_with_address(&self) -> String {
        self.full_name() + &self.address.as_ref().map(|pci| format!(" ({pci})")).unwrap_or_default()
    }
}

impl Scale {
    fn label(self, value: f64) -> String {
        match self {
            Self::Percent => words::percent(value),
            Self::Bytes => words::bytes(value as u64),
            Self::Cores | Self::Watts => words::brief(value),
        }
    }
}

/// A plot in the making, with its title and its axis of heights, which starts at 0.
struct Frame {
    svg: String,
    up: PlotAxis,
    unit: f64,
}

impl Frame {
    fn new(title: &str, scale: Scale, most: f64) -> Self {
        const GIBIBYTE: f64 = (1 << 30) as f64;
        let (unit, sign, least) = match scale {
            Scale::Percent => (25.0, "%", 100.0),
            Scale::Cores => (1.0, "", 1.0),
            Scale::Bytes if most >= GIBIBYTE => (GIBIBYTE, "G", 0.0),
            Scale::Bytes => (GIBIBYTE / 1024.0, "M", GIBIBYTE / 1024.0),
            Scale::Watts => (1.0, " W", 1.0),
        };
        let up = PlotAxis::linear([0.0, most.max(least) / unit].into_iter());
        let title = text(title);
        let mut svg = format!(
            "<svg class=plot viewBox=\"0 0 340 178\" role=img><title>{title}</title>\
             <text class=name x={LEFT} y=14>{title}</text>"
        );
        for tick in &up.ticks {
            let at = BOTTOM - (BOTTOM - TOP) * up.share(*tick);
            let label = tick_label(if scale == Scale::Percent { tick * unit } else { *tick });
            svg += &format!(
                "<path class=grid d=\"M{LEFT} {at:.0}H{RIGHT}\"/><text class=side x={} y={:.0}>{label}{sign}</text>",
                LEFT - 5.0,
                at + 4.0,
            );
        }
        Self { svg, up, unit }
    }

    fn y(&self, value: f64) -> f64 {
        (BOTTOM - (BOTTOM - TOP) * self.up.share(value / self.unit).clamp(0.0, 1.0)).round()
    }

    fn label(&mut self, class: &str, x: f64, y: f64, label: &str) {
        self.svg += &format!("<text class={class} x={x:.0} y={y:.0}>{}</text>", text(label));
    }

    fn path(&mut self, class: &str, outline: &str) {
        if !outline.is_empty() {
            self.svg += &format!("<path class={class} d=\"{outline}\"/>");
        }
    }

    fn finish(self) -> Html {
        Html(self.svg + "</svg>")
    }
}

/// Goes along `steps`, each with the x at which it ends and its y. Equal neighbours are one stretch.
fn stairs(steps: impl Iterator<Item = (f64, f64)>) -> String {
    let steps = Vec::from_iter(steps);
    let stretches = steps.chunk_by(|a, b| a.1 == b.1).map(|same| same[same.len() - 1]);
    stretches.map(|(x, y)| format!("V{y}H{x}")).collect()
}

/// The mean as a line, in the band from the least to the most. It is empty without a sample.
pub fn over_time(
    title: &str,
    series: &Series,
    seconds: f64,
    scale: Scale,
    held: Option<f64>,
) -> Html {
    let peaks = series.steps.iter().flatten().map(|step| f64::from(step.most));
    let Some(most) = peaks.max_by(f64::total_cmp) else { return Html::default() };
    let held = held.filter(|held| *held <= HIGHEST_LIMIT * most.max(1.0));
    // The ticks of the kernel's clock put a busy core a little above 1.
    let top = held.map_or(most, |held| if most < 1.1 * held { held } else { most });
    let mut frame = Frame::new(title, scale, top);
    let seconds = seconds.max(series.step * (series.steps.len() - 1) as f64).max(series.step);
    let x = |time: f64| (LEFT + (RIGHT - LEFT) * (time / seconds).min(1.0)).round();
    let (unit, sign) = match seconds {
        ..180.0 => (1.0, "s"),
        ..10_800.0 => (60.0, "m"),
        _ => (3600.0, "h"),
    };
    let ticks = PlotAxis::linear([0.0, seconds / unit].into_iter()).ticks;
    for tick in ticks.into_iter().filter(|tick| tick * unit <= seconds) {
        frame.path("grid", &format!("M{} {TOP}V{}", x(tick * unit), BOTTOM + 4.0));
        frame.label("under", x(tick * unit), BOTTOM + 17.0, &(tick_label(tick) + sign));
    }
    let known = series.steps.iter().enumerate().filter_map(|(at, step)| Some((at, (*step)?)));
    let known = Vec::from_iter(known);
    let edge = |at: usize| x(at as f64 * series.step);
    let y = |value: f32| frame.y(value.into());
    let (mut band, mut line) = (String::new(), String::new());
    for part in known.chunk_by(|a, b| a.0 + 1 == b.0) {
        let start = format!("M{} {}", edge(part[0].0), y(part[0].1.mean));
        line += &(start.clone() + &stairs(part.iter().map(|(at, it)| (edge(at + 1), y(it.mean)))));
        let there = stairs(part.iter().map(|(at, it)| (edge(at + 1), y(it.most))));
        let back = stairs(part.iter().rev().map(|(at, it)| (edge(*at), y(it.least))));
        band += &format!("{start}{there}{back}Z");
    }
    let limit = held.map(|held| format!("M{LEFT} {}H{RIGHT}", frame.y(held)));
    frame.path("band", &band);
    frame.path("held", &limit.unwrap_or_default());
    frame.path("mean", &line);
    frame.finish()
}

/// A bar for each of `columns`, or for each group of neighbours. A group is marked as idle or unknown
/// if any one in it is, so that one among thousands still shows.
pub fn across(title: &str, noun: &str, columns: &[Column], scale: Scale) -> Html {
    let (Some(first), Some(last)) = (columns.first(), columns.last()) else {
        return Html::default();
    };
    let most = columns.iter().filter_map(|column| column.value).fold(0.0, f64::max);
    let mut frame = Frame::new(title, scale, most);
    let size = columns.len().div_ceil(MOST_COLUMNS);
    let pitch = (RIGHT - LEFT) / columns.len().div_ceil(size) as f64;
    let width = (0.8 * pitch).min(44.0);
    let is_labelled = columns.len() <= MOST_LABELLED;
    let [mut bars, mut bands, mut means, mut idle, mut pointers, mut unknown] =
        [const { String::new() }; 6];
    let mut figures = Vec::new();
    for (at, group) in columns.chunks(size).enumerate() {
        let middle = LEFT + (at as f64 + 0.5) * pitch;
        let left = middle - width / 2.0;
        let block = |from: f64, to: f64| format!("M{left:.1} {from}V{to}h{width:.1}V{from}Z");
        let values = Vec::from_iter(group.iter().filter_map(|column| column.value));
        let [least, most] = [f64::min, f64::max]
            .map(|pick| values.iter().copied().reduce(pick).map(|it| frame.y(it)));
        let is_idle = group.iter().any(|column| column.is_idle);
        if let Some((least, most)) = least.zip(most) {
            // A measured 0 keeps a sliver, which an unknown value has not.
            bars += &block(BOTTOM, least.min(BOTTOM - 1.0));
            if least != most {
                bands += &block(least, most);
                let mean = frame.y(values.iter().sum::<f64>() / values.len() as f64);
                means += &format!("M{left:.1} {mean}h{width:.1}");
            }
        }
        if values.len() < group.len() {
            unknown += &block(BOTTOM, TOP);
        }
        if is_idle {
            idle += &block(BOTTOM, TOP);
            pointers += &format!("M{middle:.1} {}l4 6h-8Z", BOTTOM + 1.0);
        }
        if is_labelled {
            let figure = values.first().map_or("?".into(), |value| scale.label(*value));
            let class = if is_idle { "alarm" } else { "figure" };
            figures.push((class, middle, most.unwrap_or(TOP.midpoint(BOTTOM)) - 4.0, figure));
        }
    }
    let outlines = [unknown, idle, bands, bars, means, pointers];
    for (class, outline) in
        ["unknown", "idle", "band", "bar", "mean", "alarm"].into_iter().zip(outlines)
    {
        frame.path(class, &outline);
    }
    figures.iter().for_each(|(class, x, y, figure)| frame.label(class, *x, *y, figure));
    let (under, room) = (BOTTOM + 19.0, (pitch / 6.5) as usize);
    let name = |column: &Column| match column.part.filter(|_| first.name == last.name) {
        Some(at) if room < 5 => at.to_string(),
        Some(at) => format!("GPU {at}"),
        None => column.full_name(),
    };
    if columns.iter().all(|column| name(column).chars().count() <= room) {
        for (at, column) in columns.iter().enumerate() {
            frame.label("under", LEFT + (at as f64 + 0.5) * pitch, under, &name(column));
        }
    } else {
        frame.label("first", LEFT, under, &shortened(&name(first), 21));
        frame.label("side", RIGHT, under, &shortened(&name(last), 21));
    }
    if size > 1 {
        let grouped = format!("{} to a bar: least, mean and most", count(size, noun));
        frame.label("under", LEFT.midpoint(RIGHT), under + 15.0, &grouped);
    }
    frame.finish()
}
