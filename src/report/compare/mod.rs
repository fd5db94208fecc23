//! Runs side by side: their values, their timings, and what changed between them.

mod configuration;
mod facts;
mod quantity;
mod scaling;
mod statistics;
mod text;
mod timing;
mod values;

use serde::Serialize;

pub use configuration::Configuration;
use facts::Change;
pub use facts::facts;
pub use quantity::Quantity;
pub use scaling::Scaled;
pub use timing::{Measured, Timing, Trend};
pub use values::{Agreement, Values};

use crate::diagnostic::text::count;
use crate::place::PlacementVerdict;
use crate::recipe::ScalingKind;
use crate::record::{Run, RunState};

#[derive(Serialize)]
pub struct Comparison<'a> {
    pub configurations: Vec<Configuration<'a>>,
    pub values: Vec<Values<'a>>,
    pub timings: Vec<Timing<'a>>,
    pub changes: Vec<Change>,
    pub warnings: Vec<String>,
    /// How to get more out of these runs.
    pub notes: Vec<String>,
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
        let series = scaling::series(&configurations, premises.scaling);
        let mut comparison = Self {
            values: values::compare(&configurations, premises.names == configurations.len()),
            timings: timing::compare(&configurations, &series),
            changes: facts::changes(&configurations),
            warnings: Vec::new(),
            notes: Vec::new(),
            configurations,
        };
        comparison.warnings = comparison.doubts(runs);
        if series.iter().any(|series| series.divides_cores(&comparison.configurations)) {
            let doubt = "the points differ in their cores for each rank too, so the speed-up is not that of the \
                         ranks alone; set `cores_per_rank`";
            comparison.warnings.push(doubt.into());
        }
        let has_speed = comparison.timings.iter().any(|timing| timing.quantity != Quantity::Score);
        let note = match has_speed {
            true if series.iter().any(|series| series.kind.is_none()) => Some(
                "For the speed-up, pass `--scaling strong` if the problem is the same at each size, or \
                 `--scaling weak` if it grows with the job, or give the job the key `scaling`.",
            ),
            false if series.iter().any(|series| series.kind.is_some()) => Some(
                "Only a time or a rate has a speed-up: give the metric a `unit` such as `s` or `cells/s`.",
            ),
            _ => None,
        };
        comparison.notes.extend(note.map(String::from));
        comparison
    }

    /// Values that should agree do not, or a configuration has nothing but failures to show.
    pub fn has_failed(&self) -> bool {
        let is_failure = |run: &&Run| !run.state().is_active() && run.state() != RunState::Passed;
        self.values.iter().any(|values| values.verdict == Agreement::Differs)
            || self.configurations.iter().any(|own| own.runs.iter().all(is_failure))
    }

    fn doubts(&self, runs: &[&Run]) -> Vec<String> {
        let mut doubts = Vec::new();
        let left_out = runs.iter().filter(|run| run.state() != RunState::Passed);
        let left_out = left_out.map(|run| format!("{} ({})", run.id(), run.state()));
        doubts.extend(
            some_of(left_out).map(|runs| format!("only passed runs count as timings, not {runs}")),
        );
        let mut name_runs = |fits: &dyn Fn(&Run) -> bool, doubt: &str| {
            let named = runs.iter().filter(|run| run.state() == RunState::Passed && fits(run));
            doubts.extend(
                some_of(named.map(|run| run.id().to_owned()))
                    .map(|runs| format!("{doubt}: {runs}")),
            );
        };
        if self.timings.iter().any(|timing| timing.measured.iter().any(|own| own.is_partial)) {
            name_runs(
                &timing::was_continued,
                "these went on from a checkpoint, so their times are shown but not judged",
            );
        }
        name_runs(
            &|run| {
                run.record
                    .outcome
                    .placement
                    .as_ref()
                    .is_some_and(|it| it.verdict == PlacementVerdict::Faulty)
            },
            "these ran with a faulty placement, which `sortie status RUN` shows",
        );
        name_runs(
            &|run| {
                run.record.request.gpu_models.len() > 1
                    && run.record.request.gpus_per_node > 0
                    && run.record.pack.is_none()
            },
            "each of these may have had another GPU model, unless `--gpu` names one",
        );
        name_runs(
            &|Run { record, .. }| {
                let mut rated =
                    record.expectations.iter().filter(|(_, metric)| metric.better.is_some());
                rated.any(|(name, _)| {
                    record
                        .outcome
                        .metrics
                        .get(name)
                        .is_some_and(|it| it.items().iter().any(|it| it.as_f64().is_none()))
                })
            },
            "a metric with `better` is text in these, so leave its unit out of the pattern's group",
        );
        let timed = timing::timed_profiler(&self.configurations);
        let profiled = runs
            .iter()
            .filter(|run| run.state() == RunState::Passed && run.record.profiler_name() != timed);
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
