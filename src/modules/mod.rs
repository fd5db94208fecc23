//! Lmod and Environment Modules: the lines that load modules, and what those lines really load.

mod command;
mod fallback;
mod load;
mod plan;
mod purged;

pub use command::try_command;
pub use load::{LoadedModules, loaded_in};
pub use plan::{ModuleList, family};
pub use purged::purged_from;
