//! The Python environment of a run as its record has it, and what has become of that since.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::installation::{Installation, InstallationKind, SearchedFolder};
use super::inventory::{Difference, Inventory, is_of_the_system};
use crate::diagnostic::text::count;
use crate::host::{Digest, Environment, Sorting};

/// A message names no more differences than these.
const MOST_NAMED: usize = 12;

/// The interpreter and the packages that a run was submitted with.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PythonUsed {
    pub interpreter: PathBuf,
    pub version: Option<String>,
    pub kind: InstallationKind,
    pub prefix: PathBuf,
    #[serde(flatten)]
    pub inventory: Inventory,
    /// The folders that were looked in, and the modules whose files were looked at.
    pub folders: Vec<SearchedFolder>,
    pub imports: Vec<String>,
    /// A digest of the interpreter's real path and its size, unless it is the system's.
    pub interpreter_state: Option<String>,
    /// The name by which the job finds its Python on `PATH`, and where that led.
    pub found_as: Option<(String, PathBuf)>,
    /// The job installs packages itself, so a change says nothing.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_changed_by_job: bool,
}

/// How an environment differs from the one that a run was submitted with.
pub struct EnvironmentChange {
    /// A clause such as "its Python environment /a has changed: numpy 2.1 is now 2.2".
    pub text: String,
    pub is_only_additions: bool,
}

impl PythonUsed {
    /// The folders under `left_out` hold the user's own code, and not the environment.
    pub fn of(installation: &Installation, imports: Vec<String>, left_out: &[&Path]) -> Self {
        let Installation { interpreter, version, kind, prefix, mut folders, .. } =
            installation.clone();
        let left_out =
            Vec::from_iter(left_out.iter().map(|it| it.canonicalize().unwrap_or(it.into())));
        folders.retain(|it| it.is_site || !left_out.iter().any(|own| it.path.starts_with(own)));
        let mut used = Self {
            interpreter_state: state_of(&interpreter),
            interpreter,
            version,
            kind,
            prefix,
            inventory: Inventory::default(),
            folders,
            imports,
            found_as: None,
            is_changed_by_job: false,
        };
        used.inventory = used.present_inventory();
        used
    }

    fn present_inventory(&self) -> Inventory {
        let conda = (self.kind == InstallationKind::Conda).then_some(self.prefix.as_path());
        Inventory::take(&self.folders, conda, &self.imports)
    }

    /// Such as "3.12.4, venv /a, 31 packages".
    pub fn label(&self) -> String {
        let version = self.version.as_deref().unwrap_or("unknown version");
        let packages = match self.kind {
            InstallationKind::Wrapper => "unknown packages".into(),
            _ => count(self.inventory.packages.len(), "package"),
        };
        format!("{version}, {} {}, {packages}", self.kind, self.prefix.display())
    }

    /// Looks at the environment again.
    pub fn change(&self) -> Option<EnvironmentChange> {
        let about = |what: &str, is_only_additions| {
            let text = format!("its Python environment {} {what}", self.prefix.display());
            Some(EnvironmentChange { text, is_only_additions })
        };
        if self.is_changed_by_job {
            return None;
        }
        if self.kind != InstallationKind::System && !self.interpreter.exists() {
            return about("is gone", false);
        }
        let mut all = self.inventory.differences(&self.present_inventory());
        all.order_by_key(|it| it.is_addition);
        if state_of(&self.interpreter) != self.interpreter_state {
            let text = "the interpreter was replaced".into();
            all.insert(0, Difference { text, is_addition: false });
        }
        let is_only_additions = all.first()?.is_addition;
        let mut named = Vec::from_iter(all.iter().take(MOST_NAMED).map(|it| it.text.clone()));
        named.extend(
            (all.len() > MOST_NAMED).then(|| format!("and {} more", all.len() - MOST_NAMED)),
        );
        about(
            &format!("has changed since it was submitted: {}", named.join(", ")),
            is_only_additions,
        )
    }

    /// Says so if a job with the variables `of_job` would start another Python.
    pub fn other_python(&self, of_job: &Environment) -> Option<String> {
        let (name, then) = self.found_as.as_ref()?;
        let now = of_job.which(name)?;
        // The interpreters of all virtual environments may be links to one file.
        let [old, new] = [then, &now].map(|it| it.parent()?.canonicalize().ok());
        let is_systems = [&old, &new].iter().all(|it| it.as_deref().is_some_and(is_of_the_system));
        (old != new && !is_systems)
            .then(|| format!("`{name}` is now {}, and no longer {}", now.display(), then.display()))
    }
}

fn state_of(interpreter: &Path) -> Option<String> {
    let real = interpreter.canonicalize().ok().filter(|real| !is_of_the_system(real))?;
    let size = real.metadata().ok()?.len().to_string();
    Some(Digest::default().add(real.as_os_str().as_encoded_bytes()).add(size).short())
}
