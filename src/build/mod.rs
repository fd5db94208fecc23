//! Builds the project and what it needs into the store.
//!
//! `builder` walks the packages in order. For each, `package` calls `gather` to read the stores,
//! `plan` to decide, and `execute` to build. `job` moves the rest of the walk to a compute node.

mod builder;
pub mod clean;
mod commands;
mod compilers;
mod context;
mod copy;
mod encoding;
mod execute;
mod external;
mod failure;
mod fetch;
mod freeze;
mod frozen;
mod gather;
mod gpus;
mod graph;
mod history;
mod incremental;
mod inputs;
mod job;
mod kept;
mod manifest;
mod node;
mod outside;
mod package;
mod package_test;
mod plan;
mod probe;
pub mod progress;
mod python;
mod shipped;
mod software;
mod spack;
mod spack_externals;
mod step;
mod store;
mod toolchain;
mod toolkit;
mod tools;
mod tree;
mod unsupported;
mod unused_options;

pub use builder::{BuildTarget, Builder, Requirements};
pub use context::{BuildContext, BuildMode, RunningIn};
pub use fetch::unpack;
pub use freeze::programs_in;
pub use frozen::{FrozenSource, SourceFolders, SourceUse};
pub use gather::Fresh;
pub use gpus::without_dated_gpus;
pub use incremental::is_volatile;
pub use inputs::is_for_compilers;
pub use job::{BuildOrder, BuildOutcome};
pub use node::PackageNode;
pub use package_test::{PackageTest, test_definition};
pub use python::{BuiltPython, NAME as PYTHON_ENVIRONMENT, PythonAction, split_extras};
pub use software::{Installed, Software};
pub use spack::SpackSettings;
pub use store::Store;

/// Reads a stored file that may be absent. A damaged file counts as absent, and `-v` shows why.
fn read_stored<T: serde::de::DeserializeOwned>(file: &std::path::Path) -> Option<T> {
    match crate::host::files::read_json(file) {
        Err(error) if log::log_enabled!(log::Level::Debug) && file.exists() => {
            log::debug!("ignored: {error}");
            None
        }
        read => read.ok(),
    }
}
