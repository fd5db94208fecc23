//! Decides what to do about one package. This file does no I/O.

use std::path::PathBuf;

use super::incremental::{Changes, Rebuild, Redo, Trace};
use super::outside::OutsideInputs;

/// What the stores hold of one package, and where the package may be built.
pub struct PackageFacts {
    pub last_build: LastBuild,
    pub tree: TreeContents,
    /// Why the last build is out of date, as a person reads it.
    pub reason: String,
    /// The prefix that a new build would get.
    pub prefix: PathBuf,
    /// The package must be built on another kind of node than this one.
    pub belongs_elsewhere: bool,
}

/// The last finished build with the same configuration.
pub enum LastBuild {
    Current(FinishedBuild),
    /// Only the source has changed since.
    OfOtherSource(FinishedBuild),
    /// Something outside the source has changed, or a later build has failed or was stopped.
    Stale(FinishedBuild),
    Missing,
}

/// A prefix that was built to its end, and still has all its files.
pub struct FinishedBuild {
    pub prefix: PathBuf,
    /// The folders of the prefix that join search paths.
    pub searched: Vec<String>,
    /// What the tree's stamp holds, where the tree is kept.
    pub stamp: Option<String>,
}

/// What a new build could use of the work in the package's tree.
pub enum TreeContents {
    Unusable,
    /// The source is fixed, and nothing that an unfinished build read outside it has changed.
    Resumable(Box<OutsideInputs>),
    Traced(Box<Edits>),
}

/// The trace of the builds in a tree, and how the source has been edited since.
pub struct Edits {
    pub trace: Trace,
    pub changes: Changes,
    /// The build system can go on from what an earlier build left.
    pub can_be_incremental: bool,
    pub outside: OutsideInputs,
    /// A digest of the names of the copied files that the last build removed.
    pub removed: String,
    /// The fingerprint of the programs and libraries that the last successful build made.
    pub products: String,
}

/// What to do about one package.
pub enum PackagePlan {
    UpToDate(FinishedBuild),
    /// The build never read the edited files, so only the tree's copy of them is renewed.
    Reuse(FinishedBuild, Box<Edits>),
    Build(BuildPlan),
    /// Another process builds it: a build job or, where this is the build job, the login node.
    NeedsJob(BuildPlan),
}

/// One run of a package's build script.
pub struct BuildPlan {
    pub method: BuildMethod,
    pub reason: String,
    pub prefix: PathBuf,
    /// The last build, which stays in use if the new one gives the same files.
    pub previous: Option<FinishedBuild>,
}

/// What a build keeps of its tree.
pub enum BuildMethod {
    Afresh,
    /// Goes on with whatever an unfinished build has left.
    Resume(Box<OutsideInputs>),
    Incremental(Box<Edits>, Redo),
}

impl PackageFacts {
    pub fn plan(self) -> PackagePlan {
        let Self { last_build, tree, mut reason, prefix, belongs_elsewhere } = self;
        let (mut previous, must_run) = match last_build {
            LastBuild::Current(build) => return PackagePlan::UpToDate(build),
            LastBuild::OfOtherSource(build) => (Some(build), false),
            LastBuild::Stale(build) => (Some(build), true),
            LastBuild::Missing => (None, true),
        };
        let method = match tree {
            TreeContents::Unusable => BuildMethod::Afresh,
            TreeContents::Resumable(outside) => BuildMethod::Resume(outside),
            TreeContents::Traced(edits) => match edits.trace.plan(&edits.changes, must_run) {
                Rebuild::Nothing => match previous.take() {
                    Some(build) => return PackagePlan::Reuse(build, edits),
                    None => BuildMethod::Afresh,
                },
                _ if !edits.can_be_incremental => BuildMethod::Afresh,
                Rebuild::Incremental(redo) => BuildMethod::Incremental(edits, redo),
                Rebuild::Afresh(why) => {
                    reason = format!("afresh, as {why}");
                    BuildMethod::Afresh
                }
            },
        };
        let build = BuildPlan { method, reason, prefix, previous };
        if belongs_elsewhere { PackagePlan::NeedsJob(build) } else { PackagePlan::Build(build) }
    }
}

#[cfg(test)]
mod tests;
