//! Removes the folders of a store that sortie provably made, and that no project or run needs.

use std::collections::{BTreeSet, HashSet};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::Store;
use super::history::History;
use super::manifest::Manifest;
use super::store::{
    FROZEN, JOBS, PROJECTS, SNAPSHOTS, SOURCES, TREES, ends_in_hash, is_hash, is_name_of,
    names_in_paths,
};
use super::tree::Tree;
use crate::diagnostic::{Context, OkOrLog, Result, console};
use crate::host::{Environment, files, mark};
use crate::record::Run;
use crate::snapshot;

/// What one `sortie clean` is to remove.
pub struct Cleaning<'a> {
    /// The folder of a project whose builds count as unused.
    pub abandoned_project: Option<&'a Path>,
    /// The runs that are gone, or in a dry run would be.
    pub removed_runs: &'a HashSet<PathBuf>,
    pub dry_run: bool,
}

/// Returns what was removed, or in a dry run what would be.
pub fn clean(
    store: &Store,
    cleaning: &Cleaning,
    environment: &Environment,
) -> Result<Vec<(PathBuf, u64)>> {
    let leave = |why: String| {
        console::note(format!("leaving {} as it is, since {why}", store.root.display()))
    };
    // What a queued build job will use is known only once it runs.
    let has_build_job = || {
        let job = super::job::active_in(store, environment);
        job.inspect(|job| leave(format!("{job} has not ended"))).is_some()
    };
    if !store.root.is_dir() || has_build_job() {
        return Ok(Vec::new());
    }
    let _lock = (!cleaning.dry_run).then(|| store.lock_for_cleaning()).transpose()?;
    if has_build_job() {
        return Ok(Vec::new());
    }
    let used = match names_in_use(store, cleaning) {
        Ok(used) => used,
        Err(error) => {
            console::warn(&error.within(format!(
                "leaving {} as it is, since what is in use cannot be told",
                store.root.display()
            )));
            return Ok(Vec::new());
        }
    };
    let (mut removed, mut snapshots) = (Vec::new(), Vec::new());
    for parent in ["", TREES, SOURCES, JOBS, SNAPSHOTS, FROZEN] {
        for folder in
            entries(&store.root.join(parent)).filter(|it| is_mine(it) && is_ours(it, parent))
        {
            if !used.contains(&*folder.file_name().unwrap_or_default().to_string_lossy()) {
                removed.push((folder.clone(), size_of(&folder)));
            } else if parent == SNAPSHOTS {
                snapshots.push(folder);
            }
        }
    }
    if !cleaning.dry_run {
        files::discard_all(removed.iter().map(|(folder, _)| folder.as_path()))?;
        removed.iter().try_for_each(|(folder, _)| files::remove(&mark::beside(folder)))?;
        snapshots.iter().try_for_each(|folder| snapshot::release_all(folder))?;
    }
    Ok(removed)
}

/// The names of the folders that some project or run needs. Fails where that cannot be told.
fn names_in_use(store: &Store, cleaning: &Cleaning) -> Result<BTreeSet<String>> {
    let mut used = BTreeSet::new();
    for file in history_files(store)? {
        let mut history: History = files::read_json(&file)?;
        // A colleague's project may lie where this user cannot see it.
        let is_gone = history.project.try_exists().is_ok_and(|exists| !exists);
        if !is_mine(&file)
            || (Some(history.project.as_path()) != cleaning.abandoned_project && !is_gone)
        {
            let built = history.builds.values().flat_map(|build| &build.folders);
            used.extend(names_in_paths(built.chain(history.sources.values())));
        }
        match (held_by_runs(&history, cleaning), &history.held) {
            (found, Some(held)) if !is_mine(&file) => {
                used.extend(found.ok_or_log().unwrap_or_default().union(held).cloned())
            }
            (Err(error), _) => return Err(error),
            (Ok(held), noted) => {
                used.extend(held.iter().cloned());
                if is_mine(&file) && !cleaning.dry_run && noted.as_ref() != Some(&held) {
                    history.held = Some(held);
                    // The old note holds more than is needed, which does no harm on a full disk.
                    files::write_json(&file, &history).ok_or_log();
                }
            }
        }
    }
    Ok(used)
}

fn held_by_runs(history: &History, cleaning: &Cleaning) -> Result<BTreeSet<String>> {
    let mut held = BTreeSet::new();
    for folder in &history.runs {
        for dir in listed(folder)?.into_iter().filter(|dir| !cleaning.removed_runs.contains(dir)) {
            if dir.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
                || !Run::may_be_at(&dir)
            {
                continue;
            }
            let run = Run::open(&dir).map_err(|it| {
                it.hint(format!("if that run has ended, remove {}", dir.display()))
            })?;
            if run.may_run_again() {
                held.extend(names_in_paths(run.record.holds.iter()));
            }
        }
    }
    Ok(held)
}

/// The entries of `folder`. A folder that is absent has none, and one that cannot be read is an error.
fn listed(folder: &Path) -> Result<Vec<PathBuf>> {
    match std::fs::read_dir(folder) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(Vec::new())
        }
        entries => (entries.and_then(|it| it.map(|entry| Ok(entry?.path())).collect()))
            .context(|| format!("cannot read {}", folder.display())),
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    listed(folder).ok_or_log().into_iter().flatten()
}

fn history_files(store: &Store) -> Result<Vec<PathBuf>> {
    let is_history = |file: &PathBuf| {
        file.file_name().and_then(|name| name.to_str()?.strip_suffix(".json")).is_some_and(is_hash)
    };
    Ok(listed(&store.root.join(PROJECTS))?.into_iter().filter(is_history).collect())
}

/// The folders in which the project at `root` has made runs that use `store`.
pub fn runs_folders_of(store: &Store, root: &Path) -> Vec<PathBuf> {
    History::read(store, root).ok_or_log().unwrap_or_default().runs
}

/// This user's folders of runs that use `store`, each with the folder of its project.
pub fn own_runs_folders(store: &Store) -> Vec<(PathBuf, PathBuf)> {
    let own = history_files(store).ok_or_log().into_iter().flatten().filter(|it| is_mine(it));
    let histories = own.filter_map(|file| files::read_json::<History>(&file).ok_or_log());
    histories
        .flat_map(|it| it.runs.into_iter().map(move |runs| (runs, it.project.clone())))
        .collect()
}

fn is_mine(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|it| it.uid() == rustix::process::geteuid().as_raw())
}

/// Whether this release, or an older one, made `path` in the store's folder `parent`.
fn is_ours(path: &Path, parent: &str) -> bool {
    let has_own_script = |name: &str| {
        let start = files::read_bytes(&path.join(name), 4 << 20).unwrap_or_default();
        memchr::memmem::find(&start, b". Written by sortie").is_some()
    };
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    // Format 1 had no marks at first. Its folders are known by the files that only sortie writes.
    let is_unmarked_own = || match parent {
        _ if mark::has_any(path) || !ends_in_hash(&name) => false,
        TREES => has_own_script("build.sh"),
        JOBS => has_own_script("job.sh"),
        "" => is_name_of(&name, "sortie-0.1.0") && crate::host::glob::names_in(path) == ["sortie"],
        _ => false,
    };
    let is_folder = path.symlink_metadata().is_ok_and(|it| it.is_dir());
    let is_newer = || {
        let index = files::refuse_newer(&path.join(snapshot::INDEX));
        let tree = Tree { folder: path.to_owned() };
        Manifest::refuse_newer(path).and(tree.refuse_newer()).and(index).is_err()
    };
    files::is_abandoned(path)
        || (is_folder
            && (mark::is_on(path) || Manifest::is_in(path) || is_unmarked_own())
            && !is_newer())
}

/// Whether `prefix` is one of a store's, and was removed or purged and not built again to its end.
pub fn is_unfinished(prefix: &Path) -> bool {
    let name = prefix.file_name().unwrap_or_default().to_string_lossy();
    ends_in_hash(&name)
        && prefix.with_file_name(PROJECTS).is_dir()
        && Manifest::of_whole(prefix).is_none()
}

/// The size of all the files in `folder`, in bytes.
pub fn size_of(folder: &Path) -> u64 {
    let entries = walkdir::WalkDir::new(folder).follow_root_links(false).into_iter().flatten();
    let files = entries.filter_map(|entry| entry.metadata().ok()).filter(|file| file.is_file());
    files.map(|file| file.len()).sum()
}
