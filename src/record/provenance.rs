//! Asks git which code a run ran.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::diagnostic::{OkOrLog, Result};
use crate::host::git::Git;
use crate::host::{Digest, Environment, Readers, files, secrets};
use crate::job::names;

/// A larger difference is data rather than code; its files are still named.
const LARGEST_DIFF: usize = 1 << 20;
const MOST_NAMES: usize = 100;
/// These two stand in for the names of changed files, so that the checkout does not pass for a clean one.
const UNKNOWN: &str = "(unknown, as `git diff` failed)";
const UNSTEADY: &str = "(files that were being edited)";

/// The version of a source folder: its commit, and the changes that were not committed.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Provenance {
    /// The commit, or `None` outside a git repository.
    pub commit: Option<String>,
    /// The files that differ from the commit, the untracked ones last.
    pub changed: Vec<String>,
    /// The files that the run got and that git neither tracks nor ignores.
    #[serde(default)]
    pub untracked: Vec<String>,
    /// A digest that tells one set of uncommitted changes from another.
    pub diff_digest: Option<String>,
    /// The digest of the frozen source, where the run has one.
    pub digest: Option<String>,
}

/// What git says of one folder at one moment.
#[derive(Debug, Default, PartialEq)]
pub struct GitState {
    commit: Option<String>,
    changed: Vec<String>,
    untracked: Vec<String>,
    diff: Option<String>,
    /// Who may read all the files that the difference quotes.
    pub readers: Readers,
}

impl GitState {
    /// Asks git about `root` only, which may be one folder of a larger repository.
    pub fn of(root: &Path, environment: &Environment) -> Self {
        let with_untracked = |git: Git| {
            let untracked = git.names(&["ls-files", "-z", "--others", "--exclude-standard"])?;
            Some(Self { untracked, ..Self::ask(git, root)? })
        };
        Git::around(root, environment).and_then(with_untracked).unwrap_or_default()
    }

    /// As `of`, without the walk through every folder that finds the untracked files.
    pub fn of_tracked(root: &Path, environment: &Environment) -> Self {
        Git::around(root, environment).and_then(|git| Self::ask(git, root)).unwrap_or_default()
    }

    fn ask(mut git: Git, root: &Path) -> Option<Self> {
        let commit = git.ask(&["rev-parse", "HEAD"])?.trim().to_owned();
        let tracked = git.names(&["ls-files", "-z", "-v"]);
        // A repository that tracks nothing in the project, such as a home folder's, says nothing about
        // it.
        if tracked.as_ref().is_some_and(Vec::is_empty) && !root.join(".git").exists() {
            return None;
        }
        let _index = reveal_hidden_edits(&mut git, root, &tracked.unwrap_or_default());
        let diff = |options: &[&str]| {
            let common = ["diff", "--relative", "--no-renames", "--ignore-submodules=none"];
            git.ask(&[&common[..], options, &[&commit, "--", "."]].concat())
        };
        let names = diff(&["--name-only", "-z"]).unwrap_or_else(|| UNKNOWN.into());
        let changed: Vec<String> = names.split_terminator('\0').map(str::to_owned).collect();
        let options = ["--no-ext-diff", "--no-textconv", "--no-color", "--submodule=diff"];
        let readers = |name: &String| match root.join(name) {
            // The difference also quotes a file that was removed, and the files of a submodule.
            path if path.is_file() => Readers::of(&path),
            _ => Readers::Owner,
        };
        Some(Self {
            diff: (!changed.is_empty()).then(|| diff(&options)).flatten(),
            readers: changed.iter().map(readers).fold(Readers::All, Readers::and),
            untracked: Vec::new(),
            commit: Some(commit),
            changed,
        })
    }

    /// Whether the tracked files are as they were in `earlier`.
    pub fn has_same_changes(&self, earlier: &Self) -> bool {
        (&self.commit, &self.changed, &self.diff)
            == (&earlier.commit, &earlier.changed, &earlier.diff)
    }

    /// Drops the diff of a folder that kept changing as it was copied, since no diff describes the copy.
    pub fn without_diff(mut self) -> Self {
        self.changed.insert(0, UNSTEADY.into());
        Self { diff: None, ..self }
    }

    /// The changes to tracked files, unless there are none or too many.
    pub fn patch(&self) -> Option<String> {
        let diff = self.diff.as_ref().filter(|diff| diff.len() <= LARGEST_DIFF)?;
        Some(secrets::mask_addresses(diff).into_owned())
    }

    /// Makes the patch the `job.diff` of the folder `dir`, and returns whether there is one.
    pub fn write_patch(&self, dir: &Path) -> Result<bool> {
        let file = dir.join(names::CHANGES);
        let Some(patch) = self.patch() else { return files::remove(&file).map(|()| false) };
        let readers = if secrets::mask(&patch) == patch { self.readers } else { Readers::Owner };
        files::write_for(readers, &file, patch.as_bytes()).map(|()| true)
    }

    /// `version_of` returns a digest of each untracked path that the run got, and `None` for other paths.
    pub fn provenance(&self, version_of: impl Fn(&str) -> Option<String>) -> Provenance {
        let untracked = self.untracked.iter().map(|name| name.trim_end_matches('/'));
        let untracked: Vec<_> =
            untracked.filter_map(|name| Some((name, version_of(name)?))).collect();
        let mut digest = Digest::default();
        digest.add(self.diff.as_deref().unwrap_or_default());
        digest.add_all(untracked.iter().flat_map(|(name, version)| [*name, version]));
        let names = || untracked.iter().map(|(name, _)| name.to_string());
        let changed: Vec<String> =
            self.changed.iter().cloned().chain(names()).take(MOST_NAMES).collect();
        Provenance {
            commit: self.commit.clone(),
            diff_digest: (!changed.is_empty()).then(|| digest.short()),
            changed,
            untracked: names().take(MOST_NAMES).collect(),
            digest: None,
        }
    }
}

/// `git diff` passes over files marked `assume-unchanged` or `skip-worktree`. If `tagged`, from
/// `git ls-files -v`, has such files, `git` goes on with a copy of the index without those marks.
fn reveal_hidden_edits(git: &mut Git, root: &Path, tagged: &[String]) -> Option<tempfile::TempDir> {
    let is_marked = |tag: &str| tag == "S" || tag.chars().all(char::is_lowercase);
    let marked =
        tagged.iter().filter_map(|line| line.split_once(' ').filter(|(tag, _)| is_marked(tag)));
    let marked: Vec<&str> =
        marked.map(|(_, name)| name).filter(|name| root.join(name).exists()).collect();
    marked.first()?;
    let scratch = tempfile::tempdir().ok_or_log()?;
    let index = scratch.path().join("index");
    let original = git.ask(&["rev-parse", "--git-path", "index"])?;
    fs_err::copy(root.join(original.trim_end()), &index).ok_or_log()?;
    git.use_index(&index);
    for option in ["--no-assume-unchanged", "--no-skip-worktree"] {
        for names in marked.chunks(500) {
            git.ask(&[&["update-index", option, "--"], names].concat());
        }
    }
    Some(scratch)
}
