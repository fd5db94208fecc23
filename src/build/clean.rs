//! Removes from the store what no project uses and no unfinished run needs.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::Store;
use super::history::History;
use super::manifest::Manifest;
use super::store::{JOBS, PROJECTS, SOURCES, TREES};
use crate::diagnostic::{Context, Result, talk};
use crate::host::{Environment, files};
use crate::record::{Run, Runs};

/// Returns what was removed, or with `dry_run` what would be. The builds of `forsaken`, a project's
/// folder, count as unused.
pub fn clean(
    store: &Store,
    forsaken: Option<&Path>,
    dry_run: bool,
    environment: &Environment,
) -> Result<Vec<(PathBuf, u64)>> {
    // What such a job will use is known only once it runs.
    let has_build_job = || {
        let note = |job: &String| {
            talk::note(format!(
                "leaving {} as it is, since {job} has not ended",
                store.root.display()
            ))
        };
        super::job::active_in(store, environment).inspect(note).is_some()
    };
    if !store.root.is_dir() || has_build_job() {
        return Ok(Vec::new());
    }
    let _lock = (!dry_run).then(|| store.lock_for_cleaning()).transpose()?;
    if has_build_job() {
        return Ok(Vec::new());
    }
    let mut used: HashSet<PathBuf> = HashSet::new();
    for file in entries(&store.root.join(PROJECTS))
        .filter(|file| file.extension().is_some_and(|ending| ending == "json"))
    {
        let history: History =
            files::read_json(&file).context(|| "cannot tell what is in use".into())?;
        if Some(history.project.as_path()) != forsaken && history.project.exists() {
            used.extend(history.builds.into_values().flat_map(|build| build.folders));
            used.extend(history.sources.into_values());
        }
        for dir in history
            .runs
            .iter()
            .flat_map(|folder| Runs::dirs_in(folder))
            .filter(|dir| Run::is_at(dir))
        {
            let run = Run::open(&dir).map_err(|error| {
                error
                    .within("cannot tell what a run needs")
                    .hint(format!("if it has ended, remove {}", dir.display()))
            })?;
            if run.state().is_active() || run.may_have_changed() {
                used.extend(run.record.holds);
            }
        }
    }
    // By name, since one store may be reached by several paths.
    let used: HashSet<_> = used.iter().flat_map(|folder| folder.iter()).collect();
    let candidates = ["", TREES, SOURCES, JOBS]
        .into_iter()
        .flat_map(|folder| entries(&store.root.join(folder)))
        .filter(|path| is_ours(path));
    let mut removed = Vec::new();
    for folder in
        candidates.filter(|path| path.file_name().is_some_and(|name| !used.contains(name)))
    {
        removed.push((folder.clone(), size_of(&folder)));
        if !dry_run {
            files::discard(&folder)?;
        }
    }
    Ok(removed)
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Only what sortie named is removed, in case the store is a folder that holds other things too.
fn is_ours(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_hash =
        |hash: &str| hash.len() == 12 && hash.bytes().all(|byte| byte.is_ascii_hexdigit());
    files::is_abandoned(path)
        || (path.is_dir() && name.rsplit_once('-').is_some_and(|(_, hash)| is_hash(hash)))
}

/// Whether `prefix` is one of a store's, and was removed or purged and not built again to its end.
pub fn is_unfinished(prefix: &Path) -> bool {
    is_ours(prefix)
        && prefix.with_file_name(PROJECTS).is_dir()
        && Manifest::of_whole(prefix).is_none()
}

/// In bytes.
pub fn size_of(folder: &Path) -> u64 {
    let entries = walkdir::WalkDir::new(folder).into_iter().flatten();
    entries
        .filter_map(|entry| entry.metadata().ok())
        .filter(|file| file.is_file())
        .map(|file| file.len())
        .sum()
}
