//! The source folders of one call. Each is frozen once, before anything is built from it.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::Builder;
use super::store::FROZEN;
use crate::diagnostic::Result;
use crate::record::{GitState, Provenance};
use crate::snapshot::{self, JobSource, Purpose, Rules, Snapshot};

/// How often a folder is frozen, at most, while its tracked files keep changing.
const MOST_TRIES: usize = 3;

#[derive(Debug)]
pub struct Frozen {
    pub source: JobSource,
    /// What git says of exactly the files in the snapshot. Empty unless the builder `records_git`.
    pub git: GitState,
    /// Jobs are given the folder itself, as where a script is only checked or printed.
    pub is_live: bool,
    purpose: Purpose,
    provenance: OnceCell<Provenance>,
}

impl Frozen {
    /// What `{source}` means outside the package's own build.
    pub fn path(&self) -> PathBuf {
        if self.is_live { self.source.snapshot.root.clone() } else { self.source.path() }
    }

    pub fn provenance(&self) -> &Provenance {
        self.provenance.get_or_init(|| self.find_provenance())
    }

    fn find_provenance(&self) -> Provenance {
        let listing = &self.source.snapshot.listing;
        let version_of = |name: &str| {
            let versions: String = listing.under(name).map(|(_, entry)| entry.version()).collect();
            (!versions.is_empty()).then_some(versions)
        };
        Provenance { digest: Some(listing.fingerprint()), ..self.git.provenance(version_of) }
    }
}

impl Builder<'_> {
    /// `root` has no link in its path.
    pub fn freeze_for_build(&mut self, root: &Path) -> Result<Rc<Frozen>> {
        self.freeze(root, Purpose::Build)
    }

    /// Freezes the recipe's folder for jobs that use it without a build of it.
    pub fn freeze_for_jobs(&mut self, allows_large: bool) -> Result<Rc<Frozen>> {
        let frozen = self.freeze(&self.real_root(), Purpose::Jobs { allows_large })?;
        self.job_source = Some(frozen.path());
        Ok(frozen)
    }

    pub fn real_root(&self) -> PathBuf {
        let root = &self.recipe.root;
        self.real_root.get_or_init(|| root.canonicalize().unwrap_or(root.clone())).clone()
    }

    /// All that this call has frozen.
    pub fn frozen(&self) -> impl Iterator<Item = &Rc<Frozen>> {
        self.frozen.values()
    }

    fn freeze(&mut self, root: &Path, purpose: Purpose) -> Result<Rc<Frozen>> {
        // A snapshot for a build holds all that one for jobs does.
        let suits =
            |known: &&Rc<Frozen>| known.purpose == Purpose::Build || purpose != Purpose::Build;
        if let Some(known) = self.frozen.get(root).filter(suits) {
            return Ok(Rc::clone(known));
        }
        let rules = Rules { purpose, own_folders: &self.own_folders, data: &self.data };
        let folder = self.store.snapshots_of(root);
        if self.dry_run {
            let snapshot = Snapshot::preview(root, &folder, &rules, self.environment)?;
            return Ok(self.keep(snapshot, GitState::default(), purpose));
        }
        let key = format!("snapshots of {}", root.display());
        self.history.update(&self.store, |history| {
            history.sources.insert(key.clone(), folder.clone()).as_ref() != Some(&folder)
        })?;
        // git looks at the folder itself, so it describes the copy if it says the same before and after.
        let ask = || match self.records_git {
            true => GitState::of(root, self.environment),
            false => GitState::default(),
        };
        let mut before = ask();
        for tries in 1.. {
            let snapshot = Snapshot::take(root, &folder, &rules, self.environment)?;
            let after = ask();
            match (after.is_as(&before), tries) {
                (true, _) => return Ok(self.keep(snapshot, after, purpose)),
                (false, MOST_TRIES) => {
                    return Ok(self.keep(snapshot, after.into_unsteady(), purpose));
                }
                (false, _) => before = after,
            }
        }
        unreachable!("the last try returns")
    }

    fn keep(&mut self, snapshot: Snapshot, git: GitState, purpose: Purpose) -> Rc<Frozen> {
        let root = snapshot.root.clone();
        let source = JobSource::of(Rc::new(snapshot), &self.store.root.join(FROZEN), &self.data);
        let frozen = Rc::new(Frozen {
            source,
            git,
            is_live: self.gives_live_source,
            purpose,
            provenance: OnceCell::new(),
        });
        self.frozen.insert(root, Rc::clone(&frozen));
        frozen
    }

    /// Keeps the snapshots for a build job, and returns each folder with the file that lists it.
    pub(super) fn keep_for_job(&self, job: &Path) -> Result<Vec<(PathBuf, PathBuf)>> {
        let name = job.file_name().unwrap_or_default().to_string_lossy();
        let built = self.frozen.iter().filter(|(_, frozen)| frozen.purpose == Purpose::Build);
        built.map(|(root, it)| Ok((root.clone(), it.source.snapshot.keep_as(&name)?))).collect()
    }

    /// In a build job: takes the snapshots that `keep_for_job` kept.
    pub(super) fn take_kept(&mut self, kept: &[(PathBuf, PathBuf)]) -> Result<()> {
        for (root, file) in kept {
            self.keep(Snapshot::kept_in(root, file)?, GitState::default(), Purpose::Build);
        }
        Ok(())
    }

    /// Text that changes when a file in `folder` does, sortie's own aside.
    pub fn fingerprint(&self, folder: &Path) -> Result<String> {
        let rules = Rules {
            purpose: Purpose::Look,
            own_folders: &self.own_folders,
            data: &Default::default(),
        };
        Ok(snapshot::scan(&folder.canonicalize()?, &rules, self.environment)?
            .fingerprint_of_times())
    }
}
