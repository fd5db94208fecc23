//! The part of a record that says how a Python job gets its project.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// What the job puts in its folder as it starts. Each name is a path from that folder.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProjectCopy {
    /// The frozen folder that is copied.
    pub frozen: PathBuf,
    /// The folder that it is a copy of.
    pub original: PathBuf,
    /// The subfolder in which the command is started.
    pub start: PathBuf,
    /// What is too large to be frozen, and is copied from the original.
    pub large: Vec<LargeFile>,
    /// What the job gets a link to.
    pub linked: Vec<PathBuf>,
    /// The folders of earlier results, which start empty.
    pub emptied: Vec<PathBuf>,
    /// The checkpoints of earlier trainings that lie elsewhere, which it does not get.
    pub left_out: Vec<PathBuf>,
}

/// A large file or folder of the project.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct LargeFile {
    pub name: PathBuf,
    /// A digest of its sizes and times at submission.
    pub state: Option<String>,
    /// Whether the code or the command names it, so that the run fails if it has changed.
    pub is_named: bool,
}
