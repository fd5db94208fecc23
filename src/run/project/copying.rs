//! In the job: copies the project into the run's folder, and at the end removes what was not changed,
//! since a file quota counts every run's copy.

use std::collections::HashSet;
use std::fs::Metadata;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use walkdir::WalkDir;

use crate::diagnostic::text::one_line;
use crate::diagnostic::{Context, OkOrLog, Result, console};
use crate::host::{Digest, Environment, Readers, files, glob, look};
use crate::job::names;
use crate::record::{Note, ProjectCopy, Run};
use crate::snapshot::{Repository, SourceListing};

/// A copy has its original's time, but is at least so much older than the run. Any write then shows.
const LEAST_AGE: Duration = Duration::from_secs(2);
/// A larger copy counts as unchanged by its size and time alone.
const LARGEST_COMPARED: u64 = 16 << 20;
/// So many entries of the run's folder are searched for links that the job has made.
const MOST_SEARCHED: usize = 10_000;
const CACHE: &str = "__pycache__";

struct Copier<'a> {
    dir: &'a Path,
    project: &'a ProjectCopy,
    /// No copy has a later time of modification.
    latest: SystemTime,
    /// The files that links of the job lead to, which must stay.
    linked: HashSet<PathBuf>,
    inputs: HashSet<&'a Path>,
    /// The patterns of the job's checkpoint and of its metrics' files, which only it may write.
    results: Vec<&'a str>,
    /// Whether the attempt goes on from a checkpoint, and so keeps what the one before it changed.
    goes_on: bool,
}

/// Returns false if a large file is no longer as it was submitted. The run's events then say which.
pub fn copy_project(dir: &Path, environment: &Environment) -> Result<bool> {
    let run = Run::open(dir)?;
    let Some(copier) = Copier::of(&run) else { return Ok(true) };
    let ProjectCopy { frozen, original, large, linked, emptied, start, .. } = copier.project;
    // `verify` names a frozen copy that has been removed.
    if frozen.is_dir() {
        copier.copy_tree(frozen, Path::new(""), false)?;
    }
    for folder in
        emptied.iter().chain([start]).filter(|it| copier.is_free(it) && !dir.join(it).exists())
    {
        copier.make_folder(folder)?;
    }
    for name in linked.iter().filter(|it| copier.is_free(it) && !dir.join(it).exists()) {
        fs_err::os::unix::fs::symlink(original.join(name), dir.join(name))?;
    }
    if let Some(repository) = repository_in(dir) {
        repository.recreate_in(dir, &SourceListing::default(), environment)?;
        let own = dir.join(Repository::FOLDER);
        fs_err::create_dir_all(own.join("info"))?;
        fs_err::write(own.join("info/exclude"), format!("/job.*\n/{}\n", names::RECORD))?;
        Readers::Owner.restrict(&own)?;
    }
    for file in large.iter().filter(|it| copier.is_free(&it.name)) {
        let from = original.join(&file.name);
        let is_as_submitted = || look::at(&from) == file.state;
        let is_copied = is_as_submitted();
        if is_copied {
            copier.copy_tree(&from, &file.name, true)?;
        }
        if is_copied && is_as_submitted() {
            continue;
        }
        let change = format!("its file {} has changed since it was submitted", from.display());
        if file.is_named || is_copied {
            console::rendered(&format!("sortie: {}", one_line(&change)));
            return Note::Changed(&change).append(dir).map(|()| false);
        }
        console::rendered(&format!("sortie: {}, so the run starts without it", one_line(&change)));
    }
    Ok(true)
}

/// What cannot be removed stays, and harms nothing.
pub fn remove_project(dir: &Path) -> Result<()> {
    let run = Run::open(dir)?;
    let Some(mut copier) = Copier::of(&run) else { return Ok(()) };
    let (real, frozen) = (fs_err::canonicalize(dir)?, &copier.project.frozen);
    let entries = WalkDir::new(dir).min_depth(1).into_iter().flatten().take(MOST_SEARCHED);
    let is_new = |it: &walkdir::DirEntry| {
        it.path_is_symlink() && !frozen.join(under(Path::new(""), dir, it.path())).is_symlink()
    };
    let targets = entries.filter(is_new).filter_map(|link| link.path().canonicalize().ok());
    let inside = targets.filter_map(|it| Some(it.strip_prefix(&real).ok()?.to_owned()));
    copier.linked = inside.filter(|name| name.file_name().is_some()).collect();
    let ProjectCopy { frozen, original, large, .. } = copier.project;
    let copied = large.iter().filter(|it| copier.is_free(&it.name));
    copied.for_each(|it| copier.remove_tree(&original.join(&it.name), &it.name));
    copier.remove_tree(frozen, Path::new(""));
    repository_in(dir).map_or(Ok(()), |_| files::remove(&dir.join(Repository::FOLDER)))
}

fn repository_in(dir: &Path) -> Option<Repository> {
    let file = dir.join(names::REPOSITORY);
    file.exists().then(|| files::read_json(&file).ok_or_log())?
}

/// `inner`, which lies under `top`, as a path under `name`.
fn under(name: &Path, top: &Path, inner: &Path) -> PathBuf {
    name.join(inner.strip_prefix(top).unwrap_or(inner)).components().collect()
}

impl<'a> Copier<'a> {
    fn of(Run { dir, record }: &'a Run) -> Option<Self> {
        let checkpoint = record.continuation.as_ref().and_then(|it| it.checkpoint.as_deref());
        let of_metrics = record.expectations.values().filter_map(|it| it.file.as_deref());
        Some(Self {
            dir,
            project: record.project_copy.as_ref()?,
            latest: SystemTime::UNIX_EPOCH
                + Duration::from_secs(record.created.as_second().unsigned_abs())
                - LEAST_AGE,
            linked: HashSet::new(),
            inputs: record.inputs.iter().map(|input| input.name.as_path()).collect(),
            results: of_metrics.chain(checkpoint).collect(),
            goes_on: checkpoint.is_some_and(|it| !glob::matching_in(dir, Path::new(it)).is_empty()),
        })
    }

    /// Whether `name` is the project's to fill. A link on the way to it could lead into the user's files.
    fn is_free(&self, name: &Path) -> bool {
        let mut way = name.ancestors().filter(|it| it.file_name().is_some());
        !names::is_own(name)
            && way.all(|it| !self.inputs.contains(it) && !self.dir.join(it).is_symlink())
    }

    fn time_for(&self, original: &Metadata) -> SystemTime {
        original.modified().map_or(self.latest, |time| time.min(self.latest))
    }

    /// Whether `to` is a copy of `from` that nothing has written since.
    fn is_unchanged(&self, from: &Path, to: &Path, there: &Metadata) -> bool {
        // Lustre keeps whole seconds.
        let second = |time: SystemTime| {
            time.duration_since(SystemTime::UNIX_EPOCH).ok().map(|it| it.as_secs())
        };
        let has_its_time = from.metadata().is_ok_and(|original| {
            original.len() == there.len()
                && there.modified().ok().map(second) == Some(second(self.time_for(&original)))
        });
        let digest = |file| Digest::of_file(file).ok_or_log();
        there.is_file()
            && has_its_time
            && (there.len() > LARGEST_COMPARED || digest(from) == digest(to))
    }

    /// Makes the folder `name`, for those who may read its original.
    fn make_folder(&self, name: &Path) -> Result<()> {
        let to = self.dir.join(name);
        fs_err::create_dir_all(&to)?;
        Readers::of(&self.project.original.join(name)).restrict(&to)
    }

    /// Copies `top` to `name`. The links in a large folder are followed, as they are for an input.
    fn copy_tree(&self, top: &Path, name: &Path, is_large: bool) -> Result<()> {
        let results = Vec::from_iter(self.results.iter().flat_map(|pattern| {
            let folder = if is_large { &self.project.original } else { &self.project.frozen };
            glob::matching_in(folder, Path::new(pattern))
        }));
        let left_out: HashSet<&PathBuf> = self.project.left_out.iter().collect();
        let is_wanted = |entry: &walkdir::DirEntry| {
            let own = under(name, top, entry.path());
            let is_old = results.iter().any(|it| it == entry.path())
                || left_out.contains(&own)
                || (entry.depth() > 0 && self.project.emptied.contains(&own));
            let is_taken = names::is_own(&own) || self.inputs.contains(&*own);
            !is_old && !is_taken && entry.file_name() != CACHE
        };
        let mut entries =
            WalkDir::new(top).follow_links(is_large).into_iter().filter_entry(is_wanted);
        while let Some(entry) = entries.next() {
            let entry = match entry {
                // A link that leads nowhere, or in a circle, has nothing to copy.
                Err(error) if error.path().is_some_and(Path::is_symlink) => continue,
                other => other.map_err(std::io::Error::from)?,
            };
            let own = under(name, top, entry.path());
            let (from, to, kind) = (entry.path(), self.dir.join(&own), entry.file_type());
            match to.symlink_metadata().ok() {
                Some(there) if kind.is_dir() && !there.is_dir() && own != Path::new("") => {
                    entries.skip_current_dir()
                }
                None if kind.is_dir() => self.make_folder(&own)?,
                None if kind.is_symlink() => self.copy_link(from, &to)?,
                None if kind.is_file() => self.copy_file(from, &to)?,
                Some(there) if kind.is_file() && there.is_file() => {
                    self.restore(from, &own, &there)?
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// The frozen copy's links to the original are left to `large` and `linked`.
    fn copy_link(&self, from: &Path, to: &Path) -> Result<()> {
        let target = fs_err::read_link(from)?;
        if target.is_absolute() {
            return Ok(());
        }
        let frozen = fs_err::canonicalize(&self.project.frozen)?;
        match from.canonicalize() {
            // The run's folder stands for a subfolder, and the link leads out of that.
            Ok(real)
                if real.is_file() && target.starts_with("..") && !real.starts_with(&frozen) =>
            {
                self.copy_file(&real, to)
            }
            Ok(real) if !real.starts_with(&frozen) && target.starts_with("..") => {
                self.copy_tree(&real, to.strip_prefix(self.dir).unwrap_or(to), false)
            }
            _ => Ok(fs_err::os::unix::fs::symlink(target, to)?),
        }
    }

    /// The copy is its owner's alone, since the folders above the original may have kept others out.
    fn copy_file(&self, from: &Path, to: &Path) -> Result<()> {
        let attempt = || {
            let mut original = fs_err::File::open(from)?.into_file();
            let metadata = original.metadata()?;
            let mode = metadata.mode() & 0o700 | 0o600;
            let mut copy =
                std::fs::File::options().write(true).create_new(true).mode(mode).open(to)?;
            files::copy_contents(&mut original, &mut copy)?;
            Ok(copy.set_modified(self.time_for(&metadata))?)
        };
        let copied: Result<()> = attempt();
        copied.context(|| format!("cannot copy {} to {}", from.display(), to.display()))
    }

    /// Puts back a file that an earlier attempt changed, and keeps what that made of it.
    fn restore(&self, from: &Path, name: &Path, there: &Metadata) -> Result<()> {
        let (to, size) = (self.dir.join(name), fs_err::metadata(from)?.len());
        let is_code = name.extension().is_some_and(|ending| ending == "py");
        let is_same = there.len() == size
            && (self.is_unchanged(from, &to, there)
                || Digest::of_file(from)? == Digest::of_file(&to)?);
        if is_same || (self.goes_on && !is_code) {
            return Ok(());
        }
        let kept = self.dir.join(names::EARLIER).join(name);
        let numbered = (1..).map(|number| kept.with_added_extension(format!("~{number}~")));
        let free = [kept.clone()].into_iter().chain(numbered).find(|it| !it.exists());
        fs_err::create_dir_all(kept.parent().unwrap_or(self.dir))?;
        fs_err::rename(&to, free.unwrap_or_default())?;
        self.copy_file(from, &to)
    }

    /// Removes from `name` the unchanged copies of the files in `top`, and the folders that this empties.
    fn remove_tree(&self, top: &Path, name: &Path) {
        let to = self.dir.join(name);
        let Ok(there) = to.symlink_metadata() else { return };
        if self.inputs.contains(name) || self.linked.contains(name) || names::is_own(name) {
            return;
        }
        if there.is_dir() || name == Path::new("") {
            for entry in std::fs::read_dir(top).into_iter().flatten().flatten() {
                self.remove_tree(&entry.path(), &name.join(entry.file_name()));
            }
            files::remove(&to.join(CACHE)).ok_or_log();
            // A folder that still holds something stays.
            let _ = std::fs::remove_dir(&to);
        } else if self.is_unchanged(top, &to, &there)
            || there.is_symlink()
                && to.read_link().ok() == top.read_link().ok().filter(|it| it.is_relative())
        {
            fs_err::remove_file(&to).ok_or_log();
        }
    }
}
