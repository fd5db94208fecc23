//! A job's `profiler_args`.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;

use super::CommandLine;

/// A profiler's options, or a table of them by profiler or by step.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected options, or a table of them by profiler or by step")]
pub enum ProfilerArgs {
    Options(CommandLine),
    ByName(IndexMap<String, ProfilerArgs>),
}
