//! The source folders of one call. Each is frozen once, before anything is built from it.

use std::cell::OnceCell;
use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use indexmap::IndexMap;

use super::fetch::Origin;
use super::graph::Needs;
use super::store::FROZEN;
use super::{BuildContext, BuildTarget, PackageNode};
use crate::diagnostic::Result;
use crate::host::{Document, stand_in};
use crate::record::{GitState, Provenance};
use crate::snapshot::{FirstScans, JobSource, Purpose, ScanRules, Snapshot, SourceListing};

/// How often a folder is frozen, at most, while its tracked files keep changing.
const MOST_TRIES: usize = 3;

/// A source folder as it was when the call began.
#[derive(Debug)]
pub struct FrozenSource {
    pub source: JobSource,
    /// What git says of exactly the files in the snapshot. It is empty unless they are `Recorded`.
    pub git: GitState,
    /// Jobs are given the folder itself, and not its copy.
    pub is_live: bool,
    purpose: Purpose,
    provenance: OnceCell<Provenance>,
}

/// How the frozen folders are used, beyond building from them.
#[derive(Clone, Copy, PartialEq)]
pub enum SourceUse {
    Plain,
    /// Runs record what git says of each folder.
    Recorded,
    /// Jobs are given the folders themselves, for a script that is only checked or printed.
    Live,
}

/// Freezes source folders, and keeps those that it has frozen.
pub struct SourceFolders<'a> {
    context: Rc<BuildContext<'a>>,
    pub usage: SourceUse,
    /// What jobs list under `data`, of which a snapshot needs no copy.
    pub data: BTreeSet<PathBuf>,
    /// The recipe's folder, without links in its path.
    pub(super) real_root: PathBuf,
    /// What `{source}` means in the jobs of a project that has no build.
    pub(super) for_jobs: PathBuf,
    /// The frozen folders, by their real paths.
    pub(super) frozen: IndexMap<PathBuf, Rc<FrozenSource>>,
    /// The names of the packages whose source is used after their build.
    pub(super) used: HashSet<String>,
}

impl FrozenSource {
    /// What `{source}` means outside the package's own build.
    pub fn path(&self) -> PathBuf {
        if self.is_live { self.source.snapshot.root.clone() } else { self.source.path() }
    }

    pub fn provenance(&self) -> &Provenance {
        let listing = &self.source.snapshot.listing;
        let version_of = |name: &str| {
            let versions: String = listing.under(name).map(|(_, entry)| entry.version()).collect();
            (!versions.is_empty()).then_some(versions)
        };
        self.provenance.get_or_init(|| Provenance {
            digest: Some(listing.fingerprint()),
            ..self.git.provenance(version_of)
        })
    }
}

impl<'a> SourceFolders<'a> {
    pub(super) fn new(context: &Rc<BuildContext<'a>>) -> Self {
        let root = &context.recipe.root;
        Self {
            context: Rc::clone(context),
            usage: SourceUse::Plain,
            data: BTreeSet::new(),
            real_root: root.canonicalize().unwrap_or(root.clone()),
            for_jobs: root.clone(),
            frozen: IndexMap::new(),
            used: HashSet::new(),
        }
    }

    /// `root` must have no link in its path.
    pub fn freeze_for_build(&mut self, root: &Path) -> Result<Rc<FrozenSource>> {
        self.freeze(root, Purpose::Build)
    }

    /// Freezes the recipe's folder for jobs that use it without a build of it.
    pub fn freeze_for_jobs(&mut self, allows_large: bool) -> Result<()> {
        self.for_jobs =
            self.freeze(&self.real_root.clone(), Purpose::Jobs { allows_large })?.path();
        Ok(())
    }

    /// Freezes a folder of which jobs make their own copies.
    pub fn freeze_for_copies(&mut self, root: &Path, allows_large: bool) -> Result<()> {
        self.freeze(root, Purpose::Jobs { allows_large }).map(drop)
    }

    /// Freezes `folder` for jobs, unless a folder around it is frozen. It must have no link in its path.
    pub(super) fn freeze_around(&mut self, folder: &Path) -> Result<()> {
        match self.frozen.keys().find(|root| folder.starts_with(root)) {
            Some(_) => Ok(()),
            None if folder.starts_with(&self.real_root) => self.freeze_for_jobs(false),
            None => self.freeze_for_copies(folder, false),
        }
    }

    /// What a snapshot of `root` would hold now.
    pub(super) fn list(&self, root: &Path, purpose: Purpose) -> Result<SourceListing> {
        let BuildContext { environment, own_folders, store, .. } = &*self.context;
        let rules = ScanRules { purpose, own_folders, data: &self.data };
        Ok(Snapshot::preview(root, &store.snapshots_of(root), &rules, environment)?.listing.clone())
    }

    /// Freezes the source folders of `nodes` now, since the builds before theirs may take hours.
    pub(super) fn freeze_all(&mut self, nodes: &[Rc<PackageNode>]) -> Result<()> {
        for node in nodes {
            if matches!(node.origin(&self.context)?, Origin::Folder)
                && let Ok(root) = node.folder(&self.context)?.canonicalize()
            {
                self.freeze_for_build(&root)?;
            }
        }
        Ok(())
    }

    fn freeze(&mut self, root: &Path, purpose: Purpose) -> Result<Rc<FrozenSource>> {
        // A snapshot for a build holds all that a snapshot for jobs does.
        let suits =
            |it: &&Rc<FrozenSource>| it.purpose == Purpose::Build || purpose != Purpose::Build;
        if let Some(known) = self.frozen.get(root).filter(suits) {
            return Ok(Rc::clone(known));
        }
        let BuildContext { environment, own_folders, store, .. } = &*self.context;
        let rules = ScanRules { purpose, own_folders, data: &self.data };
        let folder = store.snapshots_of(root);
        if stand_in::around(&self.real_root).is_some() && FirstScans::of(root).is_none() {
            let root = stand_in::original(root);
            return Err(error!("the earlier run has no copy of {}", root.display())
                .hint("it did not use that folder; `sortie run` takes it as it is today"));
        }
        if self.context.is_dry_run() {
            let snapshot = Snapshot::preview(root, &folder, &rules, environment)?;
            return Ok(self.keep(snapshot, GitState::default(), purpose));
        }
        self.context.note_source(&format!("snapshots of {}", root.display()), &folder)?;
        // git reads the live folder, so its answer fits the copy only if it is the same before and after.
        let is_recorded = self.usage == SourceUse::Recorded;
        let ask =
            || if is_recorded { GitState::of(root, environment) } else { GitState::default() };
        let (mut before, mut tries) = (ask(), 1);
        loop {
            let (snapshot, after) = (Snapshot::take(root, &folder, &rules, environment)?, ask());
            match (after.has_same_changes(&before), tries) {
                (true, _) => return Ok(self.keep(snapshot, after, purpose)),
                (_, MOST_TRIES) => return Ok(self.keep(snapshot, after.without_diff(), purpose)),
                _ => (before, tries) = (after, tries + 1),
            }
        }
    }

    fn keep(&mut self, snapshot: Snapshot, git: GitState, purpose: Purpose) -> Rc<FrozenSource> {
        let (root, parent) = (snapshot.root.clone(), self.context.store.root.join(FROZEN));
        let source = JobSource::of(snapshot, &parent, &self.data);
        let is_live = self.usage == SourceUse::Live;
        let frozen =
            Rc::new(FrozenSource { source, git, is_live, purpose, provenance: OnceCell::new() });
        self.frozen.insert(root, Rc::clone(&frozen));
        frozen
    }

    /// Keeps the snapshots for a build job, and returns each folder with the file that lists it.
    pub(super) fn keep_for_job(&self, job: &Path) -> Result<Vec<(PathBuf, PathBuf)>> {
        let name = job.file_name().unwrap_or_default().to_string_lossy();
        let built = self.frozen.iter().filter(|(_, frozen)| frozen.purpose == Purpose::Build);
        built.map(|(root, it)| Ok((root.clone(), it.source.snapshot.keep_as(&name)?))).collect()
    }

    /// In a build job, takes the snapshots that `keep_for_job` kept.
    pub(super) fn take_kept(&mut self, kept: &[(PathBuf, PathBuf)]) -> Result<()> {
        for (root, file) in kept {
            self.keep(Snapshot::kept_in(root, file)?, GitState::default(), Purpose::Build);
        }
        Ok(())
    }

    /// Notes the packages whose source the recipe names, or that export it in a variable.
    pub(super) fn note_uses(&mut self, target: &BuildTarget, needs: &Needs) {
        let documents = needs.packages.iter().map(|node| &node.document);
        for (_, text) in documents.chain([&target.view.document]).flat_map(Document::strings) {
            let named = text.split("{package.").skip(1).filter_map(|it| it.split_once(".source}"));
            self.used.extend(named.map(|(name, _)| name.to_owned()));
        }
        for node in &needs.packages {
            let tables =
                ["env", "dependents"].map(|key| node.document.table(key).unwrap_or_default());
            if tables.iter().flat_map(Document::strings).any(|(_, text)| text.contains("{source}"))
            {
                self.used.insert(node.name.clone());
            }
        }
    }
}
