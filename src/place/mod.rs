//! Where the ranks of a node should run, and what is wrong with where they do.

mod cores;
mod judge;
mod observed;
mod plan;
mod survey;
#[cfg(test)]
mod tests;

pub use judge::{Seat, judge};
pub use observed::{Holding, NodeView, Observation, SeenGpu};
pub use plan::{Demand, Grant, Placed, plan};
pub use survey::{PlacementVerdict, RankCount, Survey, SurveyedNodes};
