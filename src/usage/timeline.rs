//! The use of all of a job's nodes over time, in a size that does not grow with the job.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// A longer run gets wider steps.
const MOST_STEPS: usize = 240;
const FIRST_STEP: f64 = 0.25;

/// A series for each quantity.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Timeline {
    /// The cores that a node has kept busy.
    pub cores: Series,
    /// The bytes on a node.
    pub memory: Series,
    /// The percentage for which a GPU was busy.
    pub gpu_busy: Series,
    pub gpu_memory: Series,
    pub gpu_watts: Series,
}

/// One quantity in equal steps of time from the start, over all nodes or all GPUs.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Series {
    /// The seconds of one step.
    pub step: f64,
    /// A step without a sample is `None`.
    pub steps: Vec<Option<Spread>>,
}

/// The samples of one step.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Spread {
    pub least: f32,
    pub mean: f32,
    pub most: f32,
    /// The seconds that the samples cover, added up.
    weight: f32,
}

impl Spread {
    fn joined(first: Option<Self>, second: Option<Self>) -> Option<Self> {
        let (Some(a), Some(b)) = (first, second) else { return first.or(second) };
        let weight = a.weight + b.weight;
        let mean = a.mean + (b.mean - a.mean) * b.weight / weight;
        Some(Self { least: a.least.min(b.least), mean, most: a.most.max(b.most), weight })
    }
}

impl Series {
    /// Counts `value` for the seconds of `time`.
    pub(super) fn add(&mut self, time: &Range<f64>, value: f64) {
        self.step = self.step.max(FIRST_STEP);
        while time.end > self.step * MOST_STEPS as f64 {
            let join = |pair: &[_]| Spread::joined(pair[0], pair.get(1).copied().flatten());
            (self.step, self.steps) = (self.step * 2.0, self.steps.chunks(2).map(join).collect());
        }
        let end = (time.end / self.step).ceil() as usize;
        self.steps.resize(end.max(self.steps.len()), None);
        for at in (time.start / self.step) as usize..end {
            let (from, to) = (at as f64 * self.step, (at + 1) as f64 * self.step);
            let (value, weight) = (value as f32, (time.end.min(to) - time.start.max(from)) as f32);
            let sample = Spread { least: value, mean: value, most: value, weight };
            self.steps[at] = Spread::joined(self.steps[at], (weight > 0.0).then_some(sample));
        }
    }

    /// The means of at most `parts` equal parts of the time.
    pub fn means(&self, parts: usize) -> Vec<Option<f64>> {
        let (length, parts) = (self.steps.len(), parts.min(self.steps.len()));
        let mean = |part: usize| {
            let steps = &self.steps[part * length / parts..(part + 1) * length / parts];
            steps.iter().copied().fold(None, Spread::joined).map(|all| all.mean.into())
        };
        (0..parts).map(mean).collect()
    }
}
