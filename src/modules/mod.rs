//! Lmod and Environment Modules: the lines that load modules, and what those lines really load.

mod command;
mod fallback;
mod load;
mod plan;
mod purged;
mod versions;

pub use command::try_command;
pub use load::{LoadedModules, loaded_in, names_in};
pub use plan::{ModuleList, family, is_versioned};
pub use purged::purged_from;
pub use versions::{ModuleGuard, RESTORE_VERSIONS};
