//! `data/sampler.toml`: the names by which the sampler knows processes, devices and tools.

use std::sync::LazyLock;

use serde::Deserialize;

pub static KNOWN: LazyLock<Known> = LazyLock::new(|| {
    toml::from_str(include_str!("../../data/sampler.toml")).expect("the tests read this file")
});

/// The contents of `data/sampler.toml`, which explains each key.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Known {
    pub daemons: Vec<String>,
    pub gpu_devices: Vec<String>,
    pub stack_tool: Vec<StackTool>,
}

/// A program that prints another process's stack.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StackTool {
    pub command: Vec<String>,
    #[serde(default)]
    pub programs: Vec<String>,
}
