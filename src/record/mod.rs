//! A run's folder: its record, the events that its job appends, and the verdict drawn from them.

mod agreement;
mod elsewhere;
mod events;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod metrics;
mod model;
mod output;
mod profile;
mod project;
mod provenance;
mod run;
mod table;
mod untouched;
mod verdict;

pub use agreement::{compares_points, settle_siblings};
pub use elsewhere::runs_under;
pub use events::{Attempt, Events, Note};
pub use metrics::is_not_finite;
pub use model::{
    Continuation, ImageUsed, Outcome, PackageUsed, Record, SchedulerChoice, State, Verdict,
};
pub use project::Runs;
pub use provenance::Provenance;
pub use run::{Run, Summary};
pub use verdict::{Ending, Sighting};
