//! The files that a job wants in its run's folder.

use std::path::{Component, Path, PathBuf};

use walkdir::WalkDir;

use crate::diagnostic::{Error, Result, nearest};
use crate::host::files;
use crate::host::glob::{matching, names_in};
use crate::job::names;

/// A larger file is linked, and so is a folder with more files or a hundred times the bytes.
const LARGEST_COPY: u64 = 16 << 20;
const MOST_COPIES: usize = 10_000;

#[derive(Debug, Clone)]
pub struct Input {
    pub from: PathBuf,
    /// From the run's folder.
    pub to: PathBuf,
    pub kind: Kind,
}

#[derive(Debug, Clone)]
pub enum Kind {
    Copy,
    /// A template, filled in, or a file that sortie writes.
    Text(String),
    Link,
}

/// The paths that `pattern` names. `*` and `?` match within one name.
pub fn find(pattern: &Path) -> Result<Vec<PathBuf>> {
    let found = matching(pattern);
    if !found.is_empty() {
        return Ok(found);
    }
    let error = Error::new(format!("the input {} does not exist", pattern.display()));
    let beside = pattern.parent().map(names_in).unwrap_or_default();
    Err(match nearest(&pattern.file_name().unwrap_or_default().to_string_lossy(), &beside) {
        Some(near) => error.hint(format!("did you mean `{near}`?")),
        None => error.hint("a path starts from the recipe's folder"),
    })
}

/// Gives each input its place: under its own name, and for one from a subfolder of `root` under
/// that path as well, so that the command may use either. Inputs that share a name get the path alone.
pub fn arrange(sources: Vec<(PathBuf, Kind)>, root: &Path) -> Result<Vec<Input>> {
    // A later mention wins, so a file among both `inputs` and `templates` is a template.
    let sources: indexmap::IndexMap<PathBuf, Kind> = sources.into_iter().collect();
    let mut bearers = std::collections::HashMap::new();
    sources
        .keys()
        .for_each(|from| *bearers.entry(from.file_name().map(ToOwned::to_owned)).or_insert(0) += 1);
    let (mut inputs, mut links) = (Vec::new(), Vec::new());
    for (from, kind) in sources {
        let is_plain =
            |path: &&Path| path.components().all(|part| matches!(part, Component::Normal(_)));
        let nested = from
            .strip_prefix(root)
            .ok()
            .filter(is_plain)
            .filter(|path| path.components().count() > 1);
        let name = from.file_name().map(ToOwned::to_owned);
        let is_free =
            |name: &&std::ffi::OsString| bearers[&Some((*name).clone())] == 1 && !is_reserved(name);
        let to = match (name.as_ref().filter(is_free), nested) {
            (Some(name), Some(nested)) => {
                let up: PathBuf = nested.iter().skip(1).map(|_| "..").collect();
                links.push(Input { from: up.join(name), to: nested.to_owned(), kind: Kind::Link });
                PathBuf::from(name)
            }
            (Some(name), None) => name.into(),
            (None, Some(nested)) => nested.to_owned(),
            (None, None)
                if from.parent() == Some(root)
                    && name.as_ref().is_some_and(|name| !is_reserved(name)) =>
            {
                name.unwrap_or_default().into()
            }
            (None, None) => {
                return Err(Error::new(format!(
                    "the input {} has a name that is taken in the run's folder",
                    from.display()
                ))
                .hint("rename it, or link it under another name in `before`"));
            }
        };
        inputs.push(Input { from, to, kind });
    }
    // A link's folder must not be another input, which could itself be a link into the project.
    links.retain(|link| !inputs.iter().any(|input| link.to.starts_with(&input.to)));
    inputs.extend(links);
    Ok(inputs)
}

/// Whether sortie has a file of that name in a run's folder.
fn is_reserved(name: &std::ffi::OsStr) -> bool {
    names::ALL.iter().any(|own| name == *own)
}

impl Input {
    /// Whether it is a link to what an earlier job has yet to write.
    pub fn is_awaited(&self) -> bool {
        matches!(self.kind, Kind::Link) && self.from.is_absolute()
    }

    /// Whether the run's folder may have a link to it, or into it, in place of a copy.
    pub fn may_be_linked(&self) -> bool {
        let is_large = |file: std::fs::Metadata| file.is_dir() || file.len() > LARGEST_COPY;
        matches!(self.kind, Kind::Copy) && self.from.metadata().is_ok_and(is_large)
    }

    pub fn put_in(&self, dir: &Path) -> Result<()> {
        let to = dir.join(&self.to);
        if to.ancestors().take_while(|folder| *folder != dir).any(Path::is_symlink) {
            return Ok(());
        }
        fs_err::create_dir_all(to.parent().unwrap_or(dir))?;
        match &self.kind {
            Kind::Link => Ok(fs_err::os::unix::fs::symlink(&self.from, to)?),
            Kind::Text(text) if files::is_executable(&self.from) => files::write_script(&to, text),
            Kind::Text(text) => files::write_atomic(&to, text),
            Kind::Copy => copy(&self.from, &to),
        }
    }
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    let walk = WalkDir::new(from).follow_links(true).into_iter().flatten();
    let entries: Vec<_> = walk
        .take(MOST_COPIES + 1)
        .filter_map(|entry| Some((entry.metadata().ok()?, entry.into_path())))
        .collect();
    let copied_bytes: u64 =
        entries.iter().map(|(file, _)| file.len()).filter(|size| *size <= LARGEST_COPY).sum();
    if entries.len() > MOST_COPIES || copied_bytes > 100 * LARGEST_COPY {
        return Ok(fs_err::os::unix::fs::symlink(from, to)?);
    }
    for (file, path) in entries {
        let target: PathBuf =
            to.join(path.strip_prefix(from).unwrap_or(&path)).components().collect();
        if file.is_dir() {
            fs_err::create_dir_all(target)?;
        } else if file.is_file() && file.len() <= LARGEST_COPY {
            fs_err::copy(path, target)?;
        } else {
            fs_err::os::unix::fs::symlink(path, target)?;
        }
    }
    Ok(())
}
