//! Reads a `uv.lock`, for the packages in it that are the project's own.

use std::path::{Path, PathBuf};

use indexmap::{IndexMap, IndexSet};
use serde::Deserialize;

use super::definition::{Definition, DefinitionKind, Surroundings};
use super::local::PYPROJECT;
use crate::build::commands::{Pyproject, project_of};
use crate::diagnostic::{Error, Result};

#[derive(Deserialize)]
struct UvLock {
    #[serde(rename = "version")]
    _version: u32,
    #[serde(default)]
    package: Vec<Locked>,
    #[serde(default)]
    manifest: Manifest,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Manifest {
    members: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Locked {
    name: String,
    source: Source,
    dependencies: Vec<Named>,
    optional_dependencies: IndexMap<String, Vec<Named>>,
    dev_dependencies: IndexMap<String, Vec<Named>>,
    metadata: Metadata,
}

#[derive(Default, Deserialize)]
struct Source {
    editable: Option<PathBuf>,
    directory: Option<PathBuf>,
    /// A project that has dependencies, and is not installed itself.
    r#virtual: Option<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Metadata {
    requires_dist: Vec<Named>,
}

#[derive(Deserialize)]
struct Named {
    name: String,
}

impl Locked {
    fn folder(&self, top: &Path) -> Option<PathBuf> {
        let Source { editable, directory, r#virtual } = &self.source;
        let folder = top.join([editable, directory, r#virtual].into_iter().flatten().next()?);
        Some(folder.canonicalize().unwrap_or(folder))
    }

    fn needs(&self) -> impl Iterator<Item = &str> {
        let others = self.optional_dependencies.values().chain(self.dev_dependencies.values());
        self.dependencies.iter().chain(others.flatten()).map(|it| it.name.as_str())
    }
}

/// The file of a value such as `uv.lock[cuda,docs]`, and the extras and groups that it adds.
pub fn split_extras(written: &str) -> (&str, Vec<&str>) {
    match written.strip_suffix(']').and_then(|it| it.rsplit_once('[')) {
        Some((file, extras)) if file.ends_with("uv.lock") => {
            (file, extras.split(',').map(str::trim).filter(|it| !it.is_empty()).collect())
        }
        _ => (written, Vec::new()),
    }
}

pub(super) fn out_of_date(lock: &Path) -> Error {
    let folder = lock.parent().unwrap_or(lock).display();
    error!("{} is out of date with {PYPROJECT}", lock.display())
        .hint(format!("run `uv lock` in {folder}; sortie never changes that file"))
}

impl Definition {
    pub(super) fn read_uv_lock(
        &mut self,
        text: &str,
        extras: &[&str],
        around: Surroundings,
    ) -> Result<()> {
        let lock: UvLock = toml::from_str(text).map_err(|error| {
            error!("cannot read {}: {}", self.file.display(), error.message())
                .hint("mend it, or remove it and run `uv lock`")
        })?;
        let top = fs_err::canonicalize(self.folder())?;
        if !top.join(PYPROJECT).is_file() {
            return Err(error!("there is no {PYPROJECT} beside {}", self.file.display())
                .hint("uv needs both files; name the lock in the project that it was made for"));
        }
        text.split_whitespace().for_each(|word| _ = self.digest.add(word));
        let mut can_check = self.note_project(&top)?;
        let local =
            Vec::from_iter(lock.package.iter().filter_map(|it| Some((it, it.folder(&top)?))));
        for (package, folder) in local.iter().filter(|(_, folder)| folder.is_dir()) {
            can_check &= self.note_project(folder)?;
            // uv checks all the rest, but only where it has an index.
            let mut listed =
                Pyproject::of(folder)?.dependencies.into_iter().map(|it| project_of(&it));
            let locked = &package.metadata.requires_dist;
            let is_new =
                |name: &String| *name != package.name && locked.iter().all(|it| it.name != *name);
            if let Some(name) = listed
                .find(is_new)
                .filter(|_| text.contains("[package.metadata]") || package.dependencies.is_empty())
            {
                return Err(out_of_date(&self.file).quoting(format!("it lacks `{name}`")));
            }
        }
        // As `uv run` does, take the member of the workspace that the recipe lies in.
        let members = local.iter().filter(|(it, _)| lock.manifest.members.contains(&it.name));
        let around_recipe = members.clone().filter(|(_, folder)| around.root.starts_with(folder));
        let own = around_recipe.max_by_key(|(_, folder)| folder.components().count());
        let own = own.or(local.iter().find(|(_, folder)| *folder == top));
        let starts = own.into_iter().chain(members.filter(|_| own.is_none()));
        let mut reached: IndexSet<&str> = starts.map(|(it, _)| it.name.as_str()).collect();
        let mut next = 0;
        while let Some(name) = reached.get_index(next).copied() {
            reached
                .extend(lock.package.iter().filter(|it| it.name == name).flat_map(Locked::needs));
            next += 1;
        }
        self.note(own.map_or("", |(package, _)| &package.name));
        for (package, folder) in local.iter().filter(|(it, _)| it.source.r#virtual.is_none()) {
            if reached.contains(package.name.as_str()) && folder.is_dir() {
                let is_editable = package.source.editable.is_some();
                self.add_local(folder, "", is_editable, Some(&package.name), around)?;
            }
        }
        let option_for = |name: &&str| {
            if crate::python::KNOWN.uv.choices.has(name) {
                return name.to_string();
            }
            let name = project_of(name);
            let is_group = own.is_none_or(|(it, _)| it.dev_dependencies.contains_key(&name));
            format!("--{}={name}", if is_group { "group" } else { "extra" })
        };
        let additions = Vec::from_iter(extras.iter().map(option_for));
        self.digest.add_all(&additions);
        let project = own.map_or(top, |(_, folder)| folder.clone());
        self.kind = DefinitionKind::UvLock { project, can_check, additions };
        Ok(())
    }
}
