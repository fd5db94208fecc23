//! Keeps a job's modules as they were at its submission, also those that its script does not name.

use std::path::{Path, PathBuf};

use super::LoadedModules;
use super::load::files_in;
use super::plan::is_versioned;
use crate::host::shell::{join, quote};

/// Modules in these folders come with a node's operating system, which may differ from the login node's.
const OF_NODE_IMAGE: [&str; 3] = ["/etc", "/opt/cray", "/usr/share"];

/// Bash that gives each module of the array `sortie_modules` that version, or exits.
pub const RESTORE_VERSIONS: &str = r#"for wanted in "${sortie_modules[@]}"; do
    [[ :$LOADEDMODULES: != *":$wanted:"* && :$LOADEDMODULES == *":${wanted%/*}/"* ]] || continue
    module switch "${wanted%/*}" "$wanted" || true
    if [[ :$LOADEDMODULES: != *":$wanted:"* ]]; then
        echo "sortie: module $wanted is not among those loaded: $LOADEDMODULES" >&2
        exit 1
    fi
done
"#;

/// The bash around a job's own `module` lines.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ModuleGuard {
    /// Unloads what the submitting shell has gained since, as before a `resume`.
    pub before: String,
    /// Restores the versions of modules that others load, since a default can move while a job waits.
    pub after: String,
}

impl LoadedModules {
    /// The file of each module, where the module system tells it.
    pub fn files(&self) -> impl Iterator<Item = (&str, PathBuf)> {
        let files = files_in(&self.environment).map(|(name, file)| (name, PathBuf::from(file)));
        files.filter(|(name, _)| self.all.iter().any(|own| own == name))
    }

    pub fn guard(&self) -> ModuleGuard {
        let mut guard = ModuleGuard::default();
        let has_modules =
            ["LMOD_CMD", "MODULES_CMD"].iter().any(|it| self.environment.get(it).is_some());
        if self.pinned.reset.is_none() && has_modules {
            let all = quote(&format!(":{}:", self.all.join(":"))).into_owned();
            guard.before = format!(
                r#"sortie_known={all}
for other in $(tr : '\n' <<<"${{LOADEDMODULES:-}}" | tac); do
    [[ $sortie_known == *":$other:"* || ${{other%%/*}} == sortie ]] ||
        eval "$("${{LMOD_CMD:-$MODULES_CMD}}" bash unload "$other")" || true
done
"#
            );
        }
        let is_of_image = |file: &Path| OF_NODE_IMAGE.iter().any(|folder| file.starts_with(folder));
        let is_free =
            |name: &String| self.files().any(|(own, file)| own == name && is_of_image(&file));
        let implied = self.all.iter().filter(|name| self.pinned.wanted().all(|own| own != *name));
        let implied = Vec::from_iter(implied.filter(|name| is_versioned(name) && !is_free(name)));
        if !implied.is_empty() {
            guard.after = format!("sortie_modules=({})\n{RESTORE_VERSIONS}", join(implied));
        }
        guard
    }
}
