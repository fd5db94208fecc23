//! A run's folder: its record, the events that its job appends, and the verdict drawn from them.

mod agreement;
mod checkouts;
mod elsewhere;
mod events;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod masking;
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
pub use checkouts::Checkouts;
pub use elsewhere::runs_under;
pub use events::{Attempt, Events, Note};
pub use metrics::is_not_finite;
pub use model::{
    Continuation, ImageUsed, InputUsed, Outcome, PackageUsed, Record, SchedulerChoice, State,
    Verdict, WatchKind, Watched,
};
pub use project::Runs;
pub use provenance::{GitState, Provenance};
pub use run::{Run, Summary};
pub use verdict::{Ending, Sighting};
