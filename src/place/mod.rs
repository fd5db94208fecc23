//! Where the ranks of one node should run, and what is wrong with where they do.

mod cores;
mod judge;
mod plan;
#[cfg(test)]
mod tests;

pub use judge::{Seat, judge};
pub use plan::{Demand, Grant, Placed, plan};
