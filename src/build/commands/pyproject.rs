//! What `pyproject.toml` states outright.

use std::path::Path;

use crate::diagnostic::Result;
use crate::host::Document;

/// The keys of a `pyproject.toml` that decide what pip needs.
#[derive(Default)]
pub struct Pyproject {
    pub name: Option<String>,
    pub backend: Option<String>,
    pub build_requirements: Option<Vec<String>>,
    pub dependencies: Vec<String>,
}

impl Pyproject {
    /// Returns an empty value where `folder` has no such file.
    pub fn of(folder: &Path) -> Result<Self> {
        let file = folder.join("pyproject.toml");
        if !file.is_file() {
            return Ok(Self::default());
        }
        let document = Document::read(&file)?;
        let (system, project) = (document.table("build-system")?, document.table("project")?);
        Ok(Self {
            name: project.value("name")?,
            backend: system.value("build-backend")?,
            build_requirements: system.value("requires")?,
            dependencies: project.value("dependencies")?.unwrap_or_default(),
        })
    }

    pub fn uses_setuptools(&self) -> bool {
        self.backend.as_ref().is_none_or(|backend| backend.starts_with("setuptools"))
    }
}

/// The project that a requirement names, in the form in which pip compares names.
pub fn project_of(requirement: &str) -> String {
    let is_separator = |c: char| "-_.".contains(c);
    let mut parts = requirement.trim().split(|c: char| !c.is_alphanumeric() && !is_separator(c));
    parts.next().unwrap_or_default().replace(is_separator, "-").to_lowercase()
}
