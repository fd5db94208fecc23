//! Python's part in a run: the program that a command starts, its framework, and its environment.

pub(super) mod environment;
pub(super) mod framework;
pub(super) mod import_path;
mod network;
pub(super) mod program;
pub(super) mod start;
pub(super) mod used;
mod workers;
