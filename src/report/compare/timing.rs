//! Timings, rates and scores, as the median and spread of their repeats.

use anstyle::Style;
use indexmap::IndexSet;
use serde::Serialize;

use super::{Configuration, Quantity, ScalingPoint, figure, scaling::Series, statistics};
use crate::diagnostic::console::{BAD, GOOD};
use crate::diagnostic::keywords;
use crate::host::Sorting;
use crate::recipe::Better;
use crate::record::Run;

/// One metric with `better`, with its samples in each configuration.
#[derive(Serialize)]
pub struct Timing<'a> {
    pub name: &'a str,
    pub unit: Option<&'a str>,
    pub better: Better,
    pub quantity: Quantity,
    #[serde(rename = "configurations")]
    pub measured: Vec<ConfigurationTiming>,
}

/// One configuration's samples of a timing, and how they compare with another's.
#[derive(Default, Clone, Serialize)]
pub struct ConfigurationTiming {
    #[serde(skip)]
    pub at: usize,
    pub configuration: String,
    pub median: f64,
    pub lowest: f64,
    pub highest: f64,
    /// One sample from each run that passed, sorted.
    pub samples: Vec<f64>,
    /// Whether a run went on from a checkpoint, so that its time covers too little or too much of the
    /// work.
    pub is_partial: bool,
    pub against: Option<String>,
    /// The change of the median, as a share of the other configuration's.
    pub change: Option<f64>,
    /// The probability that noise alone would give so large a difference.
    pub p_value: Option<f64>,
    pub verdict: Option<Trend>,
    pub scaling: Option<ScalingPoint>,
}

keywords! {
    /// The verdict on a timing, against that of another configuration.
    pub enum Trend as "trend" {
        Faster = "faster",
        Slower = "slower",
        Better = "better",
        Worse = "worse",
        Partial = "cannot tell from a continued run",
        Unclear = "no clear difference",
        Unrepeated = "cannot tell from one run",
    }
}

impl Trend {
    pub fn style(self) -> Style {
        match self {
            Self::Faster | Self::Better => GOOD,
            Self::Slower | Self::Worse => BAD,
            Self::Partial | Self::Unclear | Self::Unrepeated => Style::new(),
        }
    }
}

impl Timing<'_> {
    /// Returns a text such as "cells/s, higher is better".
    pub fn legend(&self) -> String {
        let unit = self.unit.map(|unit| format!("{unit}, ")).unwrap_or_default();
        format!("{unit}{} is better", self.better)
    }

    /// Returns a title such as "strong scaling over nodes", or `None` where the sizes do not differ.
    pub fn scaling_title(&self) -> Option<String> {
        let scaled = self.measured.iter().filter_map(|own| own.scaling.as_ref());
        super::some_of(scaled.map(ScalingPoint::title).collect::<IndexSet<_>>())
    }

    /// The configuration that all are measured against, if it is the same one.
    pub fn common_baseline(&self) -> Option<&str> {
        let mut baselines = self.measured.iter().filter_map(|own| own.against.as_deref());
        let first = baselines.next()?;
        baselines.all(|other| other == first).then_some(first)
    }
}

impl ConfigurationTiming {
    pub fn spread(&self) -> String {
        match self.samples.len() {
            1 => "-".into(),
            _ => format!("{} to {}", figure(self.lowest), figure(self.highest)),
        }
    }

    pub fn change_in_percent(&self) -> String {
        self.change.map(|change| format!("{:+.1}%", change * 100.0)).unwrap_or_default()
    }
}

/// Whether the run went on from a checkpoint, so that no attempt did all the work exactly once.
pub(super) fn was_continued(run: &Run) -> bool {
    let has_checkpoint = run.record.continuation.as_ref().is_some_and(|it| it.checkpoint.is_some());
    let outcome = &run.record.outcome;
    run.state() == crate::record::RunState::Passed
        && outcome.attempt > 1
        && outcome.went_on.unwrap_or(has_checkpoint)
}

/// The profiler of the runs that count as timings: none if any run had none, else the first.
pub(super) fn timed_profiler<'a>(configurations: &[Configuration<'a>]) -> Option<&'a str> {
    let passed = configurations.iter().flat_map(Configuration::passed);
    passed.map(|run| run.record.profiler_name()).min_by_key(Option::is_some).flatten()
}

pub(super) fn compare<'a>(
    configurations: &[Configuration<'a>],
    series: &[Series],
) -> Vec<Timing<'a>> {
    let metrics = configurations.iter().flat_map(|own| &own.record().expectations);
    // The unit is a part of the key, so that seconds are never compared with milliseconds.
    let metrics: IndexSet<(&str, Option<&str>, Better)> = metrics
        .filter_map(|(name, metric)| Some((name.as_str(), metric.unit.as_deref(), metric.better?)))
        .collect();
    let timing = |name, unit, better, resolution, sample: &dyn Fn(&Run) -> Option<f64>| {
        let quantity = Quantity::of(name, unit, better);
        let mut measured = measure(configurations, quantity, sample);
        set_against_baselines(&mut measured, configurations, (quantity, better), resolution);
        let series = series.iter().filter(|_| quantity != Quantity::Score);
        series.for_each(|series| series.apply(&mut measured, better));
        Timing { name, unit, better, quantity, measured: measured.into_iter().flatten().collect() }
    };
    let of_metric = |(name, unit, better): (&'a str, Option<&'a str>, Better)| {
        timing(name, unit, better, 0.0, &|run| {
            run.record.expectations.get(name).filter(|own| own.unit.as_deref() == unit)?;
            // The steps of one run share its noise, so together they are one sample.
            let items = run.record.outcome.metrics.get(name)?.items().iter();
            let items = sorted(items.filter_map(|item| item.as_f64()));
            (!items.is_empty()).then(|| statistics::median(&items))
        })
    };
    let mut timings: Vec<Timing> = metrics.into_iter().map(of_metric).collect();
    if timings.iter().all(|timing| timing.measured.is_empty()) {
        // Copying inputs and loading modules take as long on any number of ranks.
        let seconds = |run: &Run| {
            let outcome = &run.record.outcome;
            let of_command = outcome.command_seconds.filter(|_| !was_continued(run));
            of_command.or(outcome.seconds).map(|it| it as f64)
        };
        timings.push(timing("elapsed", Some("s"), Better::Lower, 1.0, &seconds));
    }
    timings.retain(|timing| !timing.measured.is_empty());
    timings
}

/// The medians of a cost such as energy, of which less is better. A profiler adds to it as to a time.
pub(super) fn of_cost<'a>(
    configurations: &[Configuration],
    (name, unit): (&'a str, &'a str),
    sample: &dyn Fn(&Run) -> Option<f64>,
) -> Timing<'a> {
    let (quantity, better) = (Quantity::Score, Better::Lower);
    let profiler = timed_profiler(configurations);
    let sample = |run: &Run| sample(run).filter(|_| run.record.profiler_name() == profiler);
    let mut measured = measure(configurations, quantity, &sample);
    set_against_baselines(&mut measured, configurations, (quantity, better), 0.0);
    let measured = measured.into_iter().flatten().collect();
    Timing { name, unit: Some(unit), better, quantity, measured }
}

fn sorted(numbers: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut numbers: Vec<f64> = numbers.collect();
    numbers.order_by(f64::total_cmp);
    numbers
}

/// Returns an item for each of `configurations`, which is `None` for one without samples.
fn measure(
    configurations: &[Configuration],
    quantity: Quantity,
    sample: &dyn Fn(&Run) -> Option<f64>,
) -> Vec<Option<ConfigurationTiming>> {
    let profiler = timed_profiler(configurations);
    let counts = |run: &&Run| quantity == Quantity::Score || run.record.profiler_name() == profiler;
    let measured = configurations.iter().enumerate().map(|(at, configuration)| {
        let samples = sorted(configuration.passed().filter(counts).filter_map(sample));
        Some(ConfigurationTiming {
            at,
            configuration: configuration.label.clone(),
            lowest: *samples.first()?,
            highest: *samples.last()?,
            median: statistics::median(&samples),
            samples,
            is_partial: quantity == Quantity::Time && configuration.passed().any(was_continued),
            ..ConfigurationTiming::default()
        })
    });
    measured.collect()
}

fn set_against_baselines(
    measured: &mut [Option<ConfigurationTiming>],
    configurations: &[Configuration],
    (quantity, better): (Quantity, Better),
    resolution: f64,
) {
    let first = measured.iter().position(Option::is_some).unwrap_or(0);
    for (at, configuration) in configurations.iter().enumerate().skip(first + 1) {
        let (earlier, rest) = measured.split_at_mut(at);
        let baseline = configuration.baseline.and_then(|baseline| earlier[baseline].as_ref());
        let (Some(own), Some(other)) = (&mut rest[0], baseline.or(earlier[first].as_ref())) else {
            continue;
        };
        own.against = Some(other.configuration.clone());
        own.change = Some((own.median - other.median) / other.median.abs())
            .filter(|change| change.is_finite());
        let is_partial = own.is_partial || other.is_partial;
        own.p_value =
            statistics::p_value(&other.samples, &own.samples, resolution).filter(|_| !is_partial);
        let is_better = (own.median > other.median) == (better == Better::Higher);
        own.verdict = Some(match (own.p_value, quantity, is_better) {
            _ if is_partial => Trend::Partial,
            (None, ..) => Trend::Unrepeated,
            (_, Quantity::Score, true) => Trend::Better,
            (_, Quantity::Score, false) => Trend::Worse,
            (.., true) => Trend::Faster,
            (.., false) => Trend::Slower,
        });
    }
    let threshold = statistics::threshold(measured.iter().flatten().filter_map(|own| own.p_value));
    for own in measured.iter_mut().flatten() {
        if own.p_value.is_some_and(|p_value| p_value > threshold) {
            own.verdict = Some(Trend::Unclear);
        }
    }
}
