//! Where the ranks of a node should run, and what is wrong with where they do.

mod cores;
mod judge;
mod observed;
mod plan;
mod seating;
mod survey;
#[cfg(test)]
mod tests;

pub use judge::{RankPlacement, judge};
pub use observed::{NodeView, Observation, RankResources, VisibleGpu};
pub use plan::{Demand, Grant, PlannedRank, plan};
pub use seating::{Core, Part, Room, Seating, Size, cores_by_gpu, longest};
pub use survey::{PlacementVerdict, Survey, SurveyBuilder, SurveyedNodes};
