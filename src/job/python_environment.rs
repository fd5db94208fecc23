//! Enters a venv or a conda environment in plain bash, so that a node needs no conda.

use std::path::{Path, PathBuf};

use crate::host::shell::quote_path;
use crate::host::{Environment, Word, glob};

/// conda keeps the variables of `conda env config vars` in this file.
pub const CONDA_STATE: &str = "conda-meta/state";
const CONDA_SCRIPTS: &str = "etc/conda/activate.d";
const CONDA_VARIABLES: &str = "etc/conda/env_vars.d";

/// The values may be secret, so the job reads them where they lie.
const SET_VARIABLES: &str = r#"# The environment's own variables: those of its packages, and then the user's.
eval "$("$CONDA_PREFIX/bin/python" -E -s - "$CONDA_PREFIX" <<'END'
import glob, json, shlex, sys
prefix = glob.escape(sys.argv[1])
tables = [json.load(open(name)) for name in sorted(glob.glob(prefix + "/etc/conda/env_vars.d/*"))]
tables += [json.load(open(name)).get("env_vars", {}) for name in glob.glob(prefix + "/conda-meta/state")]
for name, value in (entry for table in tables for entry in table.items()):
    if value != "***unset***":
        print("export " + shlex.quote(name + "=" + str(value)))
END
)"
"#;

/// conda does not run these under `set -e` either.
const RUN_SCRIPTS: &str = r#"for sortie_script in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do
    # shellcheck disable=SC1090 # the environment's packages bring these
    . "$sortie_script" || true
done
"#;

/// The two kinds of Python environment.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum EnvironmentKind {
    Venv,
    Conda { has_variables: bool, has_scripts: bool },
}

/// A Python environment that a job enters.
#[derive(Debug, Clone, PartialEq)]
pub struct PythonEnvironment {
    pub prefix: PathBuf,
    pub kind: EnvironmentKind,
    /// Whether sortie built it, and so keeps the packages in `~/.local` out of it.
    pub is_built: bool,
    /// Whether it stands for a `uv.lock`, so that a `uv run` in the job must use it as it is.
    pub is_of_uv: bool,
    programs: PathBuf,
}

impl EnvironmentKind {
    /// Returns `None` for a folder that is no environment.
    pub fn of(prefix: &Path) -> Option<Self> {
        if !prefix.join("conda-meta").is_dir() {
            return prefix.join("pyvenv.cfg").is_file().then_some(Self::Venv);
        }
        let names = |folder| glob::names_in(&prefix.join(folder));
        Some(Self::Conda {
            has_variables: prefix.join(CONDA_STATE).exists() || !names(CONDA_VARIABLES).is_empty(),
            has_scripts: names(CONDA_SCRIPTS).iter().any(|name| name.ends_with(".sh")),
        })
    }
}

impl PythonEnvironment {
    /// An environment of the user's, which is used where it lies.
    pub fn new(prefix: &Path, kind: EnvironmentKind) -> Self {
        let (prefix, programs) = (prefix.to_owned(), prefix.join("bin"));
        Self { prefix, kind, is_built: false, is_of_uv: false, programs }
    }

    /// The folder that goes in front of `PATH`.
    pub fn programs(&self) -> &PathBuf {
        &self.programs
    }

    fn unwanted(&self) -> &'static [&'static str] {
        match self.kind {
            EnvironmentKind::Venv => &["PYTHONHOME"],
            EnvironmentKind::Conda { .. } => &["PYTHONHOME", "VIRTUAL_ENV"],
        }
    }

    fn variables(&self) -> Vec<(&'static str, &Path)> {
        let (prefix, on) = (self.prefix.as_path(), Path::new("1"));
        let mut variables = match self.kind {
            EnvironmentKind::Venv => vec![("VIRTUAL_ENV", prefix)],
            EnvironmentKind::Conda { .. } => {
                let is_named = prefix.parent().is_some_and(|it| it.ends_with("envs"));
                let name = prefix.file_name().filter(|_| is_named).map_or(prefix, Path::new);
                vec![("CONDA_PREFIX", prefix), ("CONDA_DEFAULT_ENV", name)]
            }
        };
        variables.extend(self.is_built.then_some(("PYTHONNOUSERSITE", on)));
        if self.is_of_uv {
            variables.extend([("UV_PROJECT_ENVIRONMENT", prefix), ("UV_NO_SYNC", on)]);
        }
        variables
    }

    pub(super) fn lines(&self) -> String {
        let mut lines = format!(
            "# Enter the Python environment, now that no module can put another Python in front.\n\
             unset {}\n",
            self.unwanted().join(" ")
        );
        for (name, value) in self.variables() {
            lines += &format!("export {name}={}\n", quote_path(value));
        }
        let programs = Word::path(&self.programs).inside_double_quotes();
        lines += &format!("export PATH=\"{programs}${{PATH:+:$PATH}}\"\n");
        if let EnvironmentKind::Conda { has_variables, has_scripts } = self.kind {
            lines.extend(has_variables.then_some(SET_VARIABLES));
            lines.extend(has_scripts.then_some(RUN_SCRIPTS));
        }
        lines
    }

    /// What `lines` make of `outside`, apart from a conda environment's own variables and scripts.
    pub(super) fn applied_to(&self, outside: &Environment) -> Environment {
        let mut inside = outside.without(|name| self.unwanted().contains(&name));
        self.variables().into_iter().for_each(|(name, value)| inside.set(name, value));
        let rest = outside.get("PATH").map(|path| format!(":{path}")).unwrap_or_default();
        inside.set("PATH", format!("{}{rest}", self.programs.display()));
        inside
    }
}
