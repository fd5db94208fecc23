//! `data/python.toml`, whose comments explain each key.

use std::sync::LazyLock;

use serde::Deserialize;

use crate::host::{Names, Patterns};

pub static KNOWN: LazyLock<KnownPython> = LazyLock::new(|| {
    toml::from_str(include_str!("../../data/python.toml")).expect("the tests read this file")
});

/// The contents of the file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KnownPython {
    pub packages: FrameworkPackages,
    pub signs: Signs,
    pub scripts: ScriptSigns,
    pub node_count: NodeCount,
    pub project: ProjectNames,
    pub uv: UvOptions,
}

/// The packages that bring each framework.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FrameworkPackages {
    pub torch: Names,
    pub jax: Names,
    pub mpi: Names,
    pub torch_for_data: Names,
}

/// What a line of code shows of its program.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Signs {
    pub joins_torch: Patterns,
    pub trains: Patterns,
    pub trainers: Names,
    pub counts_devices: Patterns,
    pub one_device: Patterns,
    pub several_nodes: Patterns,
    pub joins_jax: Patterns,
    pub reads_rank: Patterns,
    pub reads_local_rank: Patterns,
    pub reads_task: Patterns,
    pub spawns: Patterns,
    pub looks_up: Patterns,
    pub leaves_folder: Patterns,
    pub asks_git: Patterns,
    pub saves: Patterns,
    pub loads: Patterns,
    pub learns: Patterns,
    pub tests: Patterns,
}

/// The names that have a meaning in a project's folder.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ProjectNames {
    pub test_runners: Names,
    pub script_runners: Names,
    pub logs: Names,
    pub checkpoints: Names,
    pub outputs: Names,
    pub checkpoint_folders: Patterns,
    pub checkpoint_files: Patterns,
    pub weights: Names,
    pub output_options: Patterns,
}

/// What a line of a shell script does to Python.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ScriptSigns {
    pub installs_project: Patterns,
    pub makes_environment: Patterns,
    pub sets_path: Patterns,
    pub keeps_path: Patterns,
    pub ignores_path: Patterns,
    pub goes_to: Patterns,
    pub asks_git: Patterns,
}

/// The packages that must be told the number of nodes, and how.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NodeCount {
    pub packages: Names,
    pub calls: Patterns,
    pub setting: Patterns,
    pub files: Names,
    pub fix: String,
}

/// The options of `uv run` that a job can do without uv.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UvOptions {
    pub ignored: Names,
    pub choices: Names,
}
