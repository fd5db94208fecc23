//! What can be known of a Python program without running it.

mod activation;
mod builds;
mod code;
mod installation;
mod inventory;
mod known;
mod launchers;
mod used;
mod variables;

pub use activation::{Activation, installs_packages};
pub use builds::UnsuitedBuild;
pub use code::{Code, Entry, Sharing};
pub use installation::{Installation, InstallationKind};
pub use known::KNOWN;
pub use launchers::{LauncherCall, LauncherRole, Workers};
pub use used::PythonUsed;
pub use variables::{KeptVariables, has_active_environment};
