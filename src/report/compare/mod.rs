//! Runs side by side: their values, their timings, and what changed between them.

mod configuration;
mod facts;
mod scaling;
mod statistics;
mod text;
mod timing;
mod values;

use serde::Serialize;

pub use configuration::Configuration;
use facts::Change;
pub use facts::facts;
pub use scaling::{Scaled, ScalingKind};
pub use timing::{Measured, Timing, Trend};
pub use values::{Agreement, Values};

use crate::diagnostic::text::count;
use crate::record::{Run, State};

#[derive(Serialize)]
pub struct Comparison<'a> {
    pub configurations: Vec<Configuration<'a>>,
    pub values: Vec<Values<'a>>,
    pub timings: Vec<Timing<'a>>,
    pub changes: Vec<Change>,
    pub warnings: Vec<String>,
}

/// What the user has said about the runs.
#[derive(Default, Clone, Copy)]
pub struct Premises {
    pub scaling: Option<ScalingKind>,
    /// How many names chose the runs. Configurations that were named one by one are meant to agree,
    /// whatever their points.
    pub names: usize,
}

impl<'a> Comparison<'a> {
    /// Later runs are measured against earlier ones.
    pub fn of(runs: &[&'a Run], premises: Premises) -> Self {
        let configurations = configuration::group(runs);
        let mut comparison = Self {
            values: values::compare(&configurations, premises.names == configurations.len()),
            timings: timing::compare(&configurations, premises.scaling),
            changes: facts::changes(&configurations),
            warnings: Vec::new(),
            configurations,
        };
        comparison.warnings = comparison.doubts(runs);
        comparison
    }

    /// Values that should agree do not, or a configuration has nothing but failures to show.
    pub fn has_failed(&self) -> bool {
        let is_failure = |run: &&Run| !run.state().is_active() && run.state() != State::Passed;
        self.values.iter().any(|values| values.verdict == Agreement::Differs)
            || self.configurations.iter().any(|own| own.runs.iter().all(is_failure))
    }

    fn doubts(&self, runs: &[&Run]) -> Vec<String> {
        let mut doubts = Vec::new();
        let left_out = runs.iter().filter(|run| run.state() != State::Passed);
        let left_out = left_out.map(|run| format!("{} ({})", run.id(), run.state()));
        doubts.extend(
            some_of(left_out).map(|runs| format!("only passed runs count as timings, not {runs}")),
        );
        let continued = runs.iter().filter(|run| timing::was_continued(run));
        doubts.extend(some_of(continued.map(|run| run.id().to_owned())).map(|runs| {
            format!("a run that took several attempts does not count as a timing: {runs}")
        }));
        let timed = timing::timed_profiler(&self.configurations);
        let profiled = runs
            .iter()
            .filter(|run| run.state() == State::Passed && run.record.profiler_name() != timed);
        doubts.extend(some_of(profiled.map(|run| run.id().to_owned())).map(|runs| {
            format!("a profiler slows a run, so these are left out of the timings: {runs}")
        }));
        let single = self.timings.iter().flat_map(|timing| &timing.measured);
        let single: indexmap::IndexSet<&String> =
            single.filter(|own| own.samples.len() == 1).map(|own| &own.configuration).collect();
        doubts.extend(some_of(single.into_iter().cloned()).map(|labels| {
            format!(
                "only one run was timed of {labels}, so a difference cannot be told from noise; \
                 run with `--repeat 5`"
            )
        }));
        let varying = self.values.iter().filter(|values| values.verdict == Agreement::Varies);
        doubts.extend(varying.map(|values| {
            format!(
                "{} varies between repeats, so it is not judged; give it `rtol`, or `better` if it \
                 is a timing",
                values.name
            )
        }));
        doubts
    }
}

/// The first few, and how many more there are. `None` when there are none.
pub fn some_of(mut items: impl Iterator<Item = String>) -> Option<String> {
    let first: Vec<String> = items.by_ref().take(4).collect();
    match items.count() {
        _ if first.is_empty() => None,
        0 => Some(first.join(", ")),
        more => Some(format!("{} and {}", first.join(", "), count(more, "other"))),
    }
}

/// Four significant digits.
pub fn figure(number: f64) -> String {
    match number.abs() {
        size if size < 1e6 && number.fract() == 0.0 => format!("{number}"),
        size if (1e-3..1e6).contains(&size) => {
            format!("{number:.*}", (3 - size.log10().floor() as i32).max(0) as usize)
        }
        _ => format!("{number:.3e}"),
    }
}
