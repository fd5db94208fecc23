//! Plots as SVG, coloured by the page's style sheet.

use indexmap::IndexMap;

use super::html::{Html, text};
use super::left_out;
use crate::host::Sorting;
use crate::report::compare::{ConfigurationTiming, ScalingPoint, Timing, figure};

/// The style sheet has this many colours.
const MOST_SERIES: usize = 8;
const MOST_POINTS: usize = 64;
const MOST_DOTS: usize = 20;

/// The range and the ticks of one axis of a plot.
pub struct PlotAxis {
    low: f64,
    high: f64,
    is_logarithmic: bool,
    pub ticks: Vec<f64>,
}

fn extremes(values: impl Iterator<Item = f64>) -> (f64, f64) {
    values.fold((f64::MAX, f64::MIN), |(low, high), value| (low.min(value), high.max(value)))
}

impl PlotAxis {
    /// Makes an axis that covers `values`, from one round number to another.
    pub fn linear(values: impl Iterator<Item = f64>) -> Self {
        let (low, high) = extremes(values);
        // A hundredth of a per cent must not fill the width.
        let span = (high - low).max(high.abs() / 25.0).max(1e-300);
        let power = 10f64.powf((span / 4.0).log10().floor());
        let step =
            [1.0, 2.0, 5.0].map(|digit| digit * power).into_iter().find(|step| span / step <= 4.0);
        let step = step.unwrap_or(10.0 * power);
        let middle = low.midpoint(high);
        let round = |edge: f64| (edge / step * 1e6).round() / 1e6;
        let (first, last) = (round(middle - span / 2.0).floor(), round(middle + span / 2.0).ceil());
        let ticks = (0..=(last - first).min(8.0) as u32).map(|at| (first + f64::from(at)) * step);
        Self { low: first * step, high: last * step, is_logarithmic: false, ticks: ticks.collect() }
    }

    /// `marks` must ascend. A mark that would crowd the one before it is dropped.
    fn logarithmic((low, high): (f64, f64), marks: impl Iterator<Item = f64>) -> Self {
        let mut axis = Self { low, high, is_logarithmic: true, ticks: Vec::new() };
        for mark in marks {
            if axis.ticks.last().is_none_or(|last| axis.share(mark) - axis.share(*last) > 0.09) {
                axis.ticks.push(mark);
            }
        }
        axis
    }

    /// The position of `value` along the axis, from 0 to 1.
    pub fn share(&self, value: f64) -> f64 {
        let warp = |value: f64| if self.is_logarithmic { value.ln() } else { value };
        let share = (warp(value) - warp(self.low)) / (warp(self.high) - warp(self.low));
        if share.is_finite() { share } else { 0.5 }
    }

    fn percent(&self, value: f64) -> String {
        format!("{:.1}%", 6.0 + 88.0 * self.share(value))
    }
}

/// Formats a tick without the trailing zeros that a round number does not need.
pub fn tick_label(value: f64) -> String {
    let shown = figure(value);
    let (digits, exponent) = shown.split_at(shown.find('e').unwrap_or(shown.len()));
    match digits.contains('.') {
        true => format!("{}{exponent}", digits.trim_end_matches('0').trim_end_matches('.')),
        false => shown,
    }
}

/// The figures that stand above a column of strips.
pub fn scale(axis: &PlotAxis) -> Html {
    let label = |tick: &f64| {
        Html(format!("<text x=\"{}\" y=12>{}</text>", axis.percent(*tick), tick_label(*tick)))
    };
    axis.ticks.iter().map(label).collect::<Html>().within("svg class=scale")
}

/// One configuration's repeats as dots on their range, with a bar at the `centre`, which is a `kind` of
/// average.
pub fn strip(axis: &PlotAxis, own: &ConfigurationTiming, (kind, centre): (&str, f64)) -> Html {
    let upright = |class: &str, value: f64, from: u32| {
        let x = axis.percent(value);
        format!("<line class={class} x1=\"{x}\" x2=\"{x}\" y1=\"{from}%\" y2=\"{}%\"/>", 100 - from)
    };
    let grid: String = axis.ticks.iter().map(|tick| upright("grid", *tick, 0)).collect();
    let dots = own.samples.iter().step_by(own.samples.len().div_ceil(MOST_DOTS));
    let dot =
        |value: &f64| format!("<circle cx=\"{}\" cy=\"50%\" r=\"3.5\"/>", axis.percent(*value));
    let dots: String = dots.map(dot).collect();
    Html(format!(
        "<svg class=strip role=img><title>{kind} {}, spread {}</title>{grid}\
         <line class=range x1=\"{}\" x2=\"{}\" y1=\"50%\" y2=\"50%\"/>{dots}{}</svg>",
        figure(centre),
        own.spread(),
        axis.percent(own.lowest),
        axis.percent(own.highest),
        upright("median", centre, 28),
    ))
}

/// Speed-up and efficiency side by side, for each kind of scaling that `timing` holds.
pub fn scaling(timing: &Timing) -> Html {
    let mut studies: IndexMap<String, IndexMap<&str, Vec<&ScalingPoint>>> = IndexMap::new();
    for scaled in timing.measured.iter().filter_map(|own| own.scaling.as_ref()) {
        studies.entry(scaled.title()).or_default().entry(&scaled.from).or_default().push(scaled);
    }
    let figures = studies.into_iter().map(|(title, mut series)| {
        let more =
            left_out(series.len(), MOST_SERIES, "curve", "`sortie compare` has their figures");
        series.truncate(MOST_SERIES);
        for points in series.values_mut() {
            points.order_by_key(|point| point.size);
            *points = points.iter().copied().step_by(points.len().div_ceil(MOST_POINTS)).collect();
        }
        let curves: Vec<&[&ScalingPoint]> = series.values().map(Vec::as_slice).collect();
        let keys = series.keys().enumerate().map(|(at, from)| {
            Html(format!("<span class=\"key s{at}\">from {}</span>", text(from)))
        });
        let caption =
            text(format!("{title}: medians, with bars from the worst repeat to the best."))
                + keys.collect()
                + Html("<span class=\"key ideal\">ideal</span>".into());
        let charts = chart(&curves, false) + chart(&curves, true);
        (charts.within("div class=charts") + caption.within("figcaption")).within("figure") + more
    });
    figures.collect()
}

fn chart(curves: &[&[&ScalingPoint]], of_efficiency: bool) -> Html {
    const LEFT: f64 = 52.0;
    const RIGHT: f64 = 460.0;
    const TOP: f64 = 30.0;
    const BOTTOM: f64 = 200.0;
    let points = || curves.iter().flat_map(|curve| curve.iter().copied());
    let height = |point: &ScalingPoint, speedup: f64| match of_efficiency {
        true => 100.0 * speedup * point.efficiency / point.speedup,
        false => speedup,
    };
    let ideal = |point: &ScalingPoint| height(point, point.speedup / point.efficiency);
    let heights = points().flat_map(|point| {
        let [worst, best] = point.speedup_range.map(|speedup| height(point, speedup));
        [worst, best, ideal(point)]
    });
    let mut sizes: Vec<f64> = points().map(|point| point.size as f64).collect();
    sizes.order_by(f64::total_cmp);
    let across = PlotAxis::logarithmic(extremes(sizes.iter().copied()), sizes.iter().copied());
    let up = if of_efficiency {
        PlotAxis::linear(heights.chain([0.0]))
    } else {
        let (low, high) = extremes(heights);
        let powers = (-64..64).map(|power| 2f64.powi(power));
        let marks = powers.filter(|mark| (low * 0.999..high * 1.001).contains(mark));
        PlotAxis::logarithmic((low, high), marks)
    };
    let x = |size: f64| LEFT + 10.0 + (RIGHT - LEFT - 20.0) * across.share(size);
    let y = |value: f64| BOTTOM - (BOTTOM - TOP) * up.share(value);

    let name = if of_efficiency { "Efficiency" } else { "Speed-up" };
    let mut svg = format!(
        "<svg class=chart viewBox=\"0 0 470 240\" role=img><title>{name}</title>\
         <text class=name x={LEFT} y=14>{name}</text><text x={} y=236>{}s</text>",
        LEFT.midpoint(RIGHT),
        curves[0][0].unit
    );
    for tick in &up.ticks {
        let (at, sign) = (y(*tick), if of_efficiency { "%" } else { "×" });
        svg += &format!(
            "<path class=grid d=\"M{LEFT} {at:.1}H{RIGHT}\"/><text class=side x={} y={:.1}>{}{sign}</text>",
            LEFT - 6.0,
            at + 4.0,
            tick_label(*tick)
        );
    }
    for tick in &across.ticks {
        let at = x(*tick);
        svg += &format!(
            "<path class=grid d=\"M{at:.1} {TOP}V{BOTTOM}\"/><text x={at:.1} y=218>{tick}</text>"
        );
    }
    for (at, curve) in curves.iter().enumerate() {
        let line = |value: &dyn Fn(&ScalingPoint) -> f64| {
            let corner = |point: &&ScalingPoint| {
                format!("{:.1},{:.1} ", x(point.size as f64), y(value(point)))
            };
            curve.iter().map(corner).collect::<String>()
        };
        svg += &format!(
            "<polyline class=ideal points=\"{}\"/><g class=s{at}><polyline points=\"{}\"/>",
            line(&ideal),
            line(&|point| height(point, point.speedup))
        );
        for point in *curve {
            let [worst, best] = point.speedup_range.map(|speedup| y(height(point, speedup)));
            let (across, [speedup, efficiency]) = (x(point.size as f64), point.figures());
            svg += &format!(
                "<path d=\"M{:.1} {worst:.1}h8m-4 0V{best:.1}m-4 0h8\"/>\
                 <circle cx={across:.1} cy={:.1} r=3.5><title>{}: speed-up {speedup}, efficiency {efficiency}</title></circle>",
                across - 4.0,
                y(height(point, point.speedup)),
                point.size,
            );
        }
        svg += "</g>";
    }
    Html(svg + "</svg>")
}
