//! Lmod and Environment Modules: the lines that load modules, and what those lines really load.

mod load;
mod plan;

pub use load::{Loaded, loaded_in};
pub use plan::Plan;
