//! A job as a value (`JobPlan`), and the script that is rendered from it.

mod amend;
mod binding;
mod fixed;
mod inputs;
mod launcher;
mod linkage;
mod mpi;
pub mod names;
mod own_script;
mod plan;
mod python_environment;
mod render;
mod rendezvous;
mod setup;
#[cfg(test)]
pub mod tests;
mod wrapper;

pub use amend::{Hook, StoredScript};
pub use binding::{Binding, BindingChoice};
pub use inputs::{InputCopy, InputPlan};
pub use launcher::{Launcher, LauncherChoice, LauncherKind};
pub use linkage::ProgramLinkage;
pub use mpi::MpiInUse;
pub use own_script::{ENVIRONMENT_DESCRIPTOR, own_script};
pub use plan::{AllocationShare, ContainerStart, JobPlan, LaunchPlan, Supervision};
pub use python_environment::{CONDA_STATE, EnvironmentKind, PythonEnvironment};
pub use render::pack_script;
pub use rendezvous::Rendezvous;
pub use setup::{Setup, SharedSetup};
