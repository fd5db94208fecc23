//! What a build has read and written, and from that, what an edit makes it do again.
//!
//! A makefile's own dependencies are often incomplete, so none of them is trusted. Before an
//! incremental build, all that was made from an edited file is removed. Afterwards, its trace must
//! show that it came to what a fresh build would. Where it does not, the build starts afresh.

mod outputs;
mod plan;
mod recorder;
mod variables;
mod verify;
mod wildcards;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use indexmap::{IndexMap, IndexSet};
use serde::{Deserialize, Serialize};

pub use plan::{Changes, Rebuild, Redo};
pub use recorder::{BuildFolders, Recorder, Recording};
pub use variables::{is_volatile, named_in};
pub use wildcards::{Wildcards, matcher};

/// `data/builds.toml`, which explains each key.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct BuildTools {
    makes: Vec<String>,
    ninjas: Vec<String>,
    makefiles: Vec<String>,
    version_control: String,
    bookkeeping: Bookkeeping,
    variables: variables::VariablePatterns,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Bookkeeping {
    program: String,
    arguments: Vec<String>,
    lines: String,
}

static BUILD_TOOLS: LazyLock<BuildTools> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../data/builds.toml")).expect("the tests read this file")
});

/// An index into `Trace::paths`.
type PathId = usize;
type Paths = BTreeSet<PathId>;

/// What one part of a build did to the files of its tree.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
struct Accesses {
    reads: Paths,
    writes: Paths,
    /// The folders whose names it read.
    listed: Paths,
}

/// One command that make or ninja started, with all its children.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
struct Task {
    did: Accesses,
    /// Its outputs are whole, and made from today's inputs.
    is_done: bool,
    /// The task has succeeded at some time, so `did` is complete.
    was_done: bool,
    /// Its command names the prefix or writes there, and each build has a new prefix.
    uses_prefix: bool,
    /// The folders that it made, or tried to. They stay, so it may skip work when it runs again.
    folders: Paths,
}

/// A file that the build wrote.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Artifact {
    /// A digest of the contents without the name of the prefix.
    digest: String,
    names_prefix: bool,
    /// The file only lists dependencies, as a compiler writes them for make.
    lists_dependencies: bool,
}

/// All that is known of the builds in one tree since it was last cleared.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Trace {
    /// Paths start from the tree's folder. An outside file is here only if a task wrote it for another.
    paths: IndexSet<String>,
    /// The key of a task is a digest of its command and its folder.
    tasks: IndexMap<String, Task>,
    /// What make and ninja did themselves.
    tool: Accesses,
    /// What else was done before the last task: `before`, configuring, and make's `$(shell ...)`.
    script: Accesses,
    /// What was done after the last task: installing, and `after`.
    closing: Accesses,
    /// The paths that were checked without being read, and those that were looked for and not found.
    probed: Paths,
    absent: Paths,
    /// The build tool's notes for itself.
    bookkeeping: Paths,
    outputs: BTreeMap<PathId, Artifact>,
    /// The outputs that were removed for an incremental build, and are still to be made again.
    missing: Paths,
    pub wildcards: Wildcards,
    /// Why no build in this tree can be incremental.
    #[serde(rename = "doubt")]
    obstacle: Option<String>,
    has_succeeded: bool,
}

impl Accesses {
    fn add(&mut self, other: &Self) {
        self.reads.extend(&other.reads);
        self.writes.extend(&other.writes);
        self.listed.extend(&other.listed);
    }

    fn is_empty(&self) -> bool {
        self.reads.is_empty() && self.writes.is_empty() && self.listed.is_empty()
    }
}

impl Trace {
    fn all_accesses(&self) -> impl Iterator<Item = &Accesses> {
        let tasks = self.tasks.values().map(|task| &task.did);
        tasks.chain([&self.tool, &self.script, &self.closing])
    }

    fn all(&self, kind: impl Fn(&Accesses) -> &Paths) -> Paths {
        self.all_accesses().flat_map(|did| kind(did).iter().copied()).collect()
    }

    /// The paths, from the tree's folder, that the build read.
    pub fn read_paths(&self) -> impl Iterator<Item = &str> {
        self.all(|did| &did.reads).into_iter().map(|id| self.paths[id].as_str())
    }

    /// The paths that the build wrote.
    pub fn written_paths(&self) -> impl Iterator<Item = &str> {
        self.all(|did| &did.writes).into_iter().map(|id| self.paths[id].as_str())
    }

    pub fn is_bookkeeping(&self, path: &str) -> bool {
        self.paths.get_index_of(path).is_some_and(|id| self.bookkeeping.contains(&id))
    }

    /// The path as a person knows it, without the tree's own folder in front.
    fn name(&self, id: PathId) -> &str {
        shown(&self.paths[id])
    }
}

fn shown(path: &str) -> &str {
    path.split_once('/').filter(|(top, _)| !top.is_empty()).map_or(path, |(_, rest)| rest)
}
