//! `data/mistakes.toml`: the mistakes that a pattern shows, and what a script's words are signs of.

use std::sync::LazyLock;

use serde::Deserialize;

use super::Rule;
use crate::diagnostic::Severity;
use crate::host::{Names, Patterns};

pub static MISTAKES: LazyLock<KnownMistakes> = LazyLock::new(|| {
    toml::from_str(include_str!("../../data/mistakes.toml")).expect("the tests read this file")
});

/// The contents of `data/mistakes.toml`, whose comments explain each key.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KnownMistakes {
    pub signs: ScriptSigns,
    pub mistake: Vec<Mistake>,
}

/// Patterns that the rules in Rust ask about.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ScriptSigns {
    pub starts_commands: Patterns,
    pub reaches_nodes: Patterns,
    pub only_asks: Patterns,
    pub launches_itself: Patterns,
    pub needs_launcher: Patterns,
    pub takes_tasks_for_ranks: Patterns,
    pub never_mpi: Names,
    pub shares_work: Patterns,
    pub takes_a_gpu_each: Patterns,
    pub counts_no_slots: Patterns,
    pub own_address: Patterns,
    pub own_number: Patterns,
    pub local_address: Patterns,
    pub leaves_stdin: Patterns,
    pub sets_variables: Patterns,
    pub indexes_by_task: Patterns,
}

/// One mistake, with the patterns that show it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Mistake {
    pub rule: Rule,
    pub severity: Option<Severity>,
    pub words: Names,
    #[serde(rename = "in")]
    pub subject: Subject,
    pub is: Patterns,
    pub but: Option<Patterns>,
    #[serde(default)]
    pub with: Vec<Patterns>,
    pub unless: Option<Patterns>,
    pub unless_after: Option<Patterns>,
    pub above: Option<Amount>,
    pub below: Option<Amount>,
    pub message: String,
    pub fix: String,
}

/// The kind of text that a mistake's patterns are tried on.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Subject {
    Line,
    Option,
    Command,
    Program,
}

/// What a job holds, as the bound of a number in a command.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Amount {
    Cpus,
    Gpus,
    LastGpu,
    Nodes,
    Tasks,
    TasksPerNode,
    Gibibytes,
}
