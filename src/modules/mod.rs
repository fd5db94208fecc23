//! Lmod and Environment Modules: the lines that load modules, and what those lines really load.

mod command;
mod load;
mod plan;

pub use command::try_command;
pub use load::{LoadedModules, loaded_in};
pub use plan::{ModuleList, family};
