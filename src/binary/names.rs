//! `data/binaries.toml`: the names by which MPI libraries and GPU targets are known.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;

use super::Pmi;

pub static KNOWN_NAMES: LazyLock<KnownNames> = LazyLock::new(|| {
    toml::from_str(include_str!("../../data/binaries.toml")).expect("the tests read this file")
});

/// Whether the file `name` is a library through which programs reach a GPU.
pub fn is_gpu_runtime(name: &str) -> bool {
    KNOWN_NAMES.gpu_runtimes.values().flatten().any(|start| name.starts_with(start))
}

/// The contents of `data/binaries.toml`, which explains each key.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KnownNames {
    pub driver_libraries: Vec<String>,
    pub runtimes: Vec<String>,
    pub interpreters: Vec<String>,
    pub mpi: Vec<KnownMpi>,
    pub pmi_libraries: PmiLibraries,
    /// The launchers of each ABI.
    pub launchers: BTreeMap<String, KnownLauncher>,
    pub gpu_transport: Vec<GpuTransport>,
    /// The beginnings of the names of each backend's run-time libraries.
    pub gpu_runtimes: BTreeMap<String, Vec<String>>,
    pub generic_targets: BTreeMap<String, Vec<String>>,
}

/// How to recognise one implementation of MPI by its libraries.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KnownMpi {
    pub name: String,
    pub abi: String,
    pub libraries: Vec<String>,
    #[serde(default)]
    pub folders: Vec<String>,
    pub links: Option<String>,
    pub symbol: Option<String>,
    pub kind: Option<String>,
    pub pmi: Option<Pmi>,
    #[serde(default)]
    pub only_pmi: bool,
    #[serde(default)]
    pub finds_pmix: bool,
    pub pmi_variable: Option<String>,
    pub gpu_switch: Option<String>,
    pub gpu_query: Option<String>,
}

/// The libraries through which an MPI reaches a PMIx server, or srun under any plugin.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PmiLibraries {
    pub pmix: Vec<String>,
    pub any: Vec<String>,
}

/// How to recognise the launchers of one ABI.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KnownLauncher {
    pub names: Vec<String>,
    pub beside: String,
}

/// A separate library that lets an MPI take GPU buffers.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GpuTransport {
    pub library: String,
    pub backend: String,
    pub switch: String,
}
