//! The environment that some lines of bash enter before they start Python.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::Regex;

use super::installation::conda_prefix;
use crate::host::{Environment, Word};

/// What lines of bash do to the choice of Python. They are searched, and not followed.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Activation {
    /// The prefix of the last environment that they enter.
    pub prefix: Option<PathBuf>,
    /// They enter an environment that is not found, or set `PATH` themselves.
    pub is_lost: bool,
    /// After that they load a module, read a file or set `PYTHONPATH`, which may bring other packages.
    pub is_doubtful: bool,
}

fn code_of(bash: &str) -> impl Iterator<Item = &str> {
    bash.lines().filter(|line| !line.trim_start().starts_with('#'))
}

impl Activation {
    /// A relative path starts in `folder`.
    pub fn in_bash(bash: &str, environment: &Environment, folder: &Path) -> Self {
        static STEP: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(concat!(
                r#"(?:^|[ ;&(])(?:(?:source|\.) +(?<file>"[^"]*"|'[^']*'|[^ ;&|]+)(?<name> +[^ ;&|#>]+)?"#,
                r"|(?:conda|mamba|micromamba) +activate(?<named> +[^ ;&|#>]+)?",
                r"|(?<lost>PATH\+?=|deactivate|workon |(?:conda|mamba|micromamba|uv|pixi|poetry|pipenv|pdm) +run )",
                r"|module +|ml +|PYTHON[A-Z]+=|spack +)"
            ))
            .expect("the pattern is valid")
        });
        let text = |found: regex::Match| {
            let written = found.as_str().trim().replace(['"', '\''], "");
            let written =
                written.strip_prefix("~/").map_or(written.clone(), |it| format!("$HOME/{it}"));
            Word::parse(&written).expand(environment)
        };
        let entering = |prefix: Option<PathBuf>| Self {
            is_lost: prefix.is_none(),
            prefix,
            is_doubtful: false,
        };
        let mut activation = Self::default();
        for step in code_of(bash).flat_map(|line| STEP.captures_iter(line)) {
            let file = step.name("file").map(|it| folder.join(text(it)));
            let name = step.name("name").or(step.name("named")).map(text);
            activation = match (file, name) {
                (Some(file), _) if !file.ends_with("activate") => {
                    Self { is_doubtful: true, ..activation }
                }
                (_, Some(name)) => entering(conda_prefix(&name, environment)),
                (Some(file), None) => {
                    entering(file.ancestors().nth(2).filter(|_| file.is_file()).map(Path::to_owned))
                }
                _ if step.name("lost").is_some() || step[0].ends_with("activate") => entering(None),
                _ => Self { is_doubtful: true, ..activation },
            };
        }
        activation
    }

    /// `environment` with the programs of the prefix first on its path.
    pub fn applied_to(&self, mut environment: Environment) -> Environment {
        if let Some(prefix) = &self.prefix {
            let rest = environment.get("PATH").unwrap_or_default();
            environment.set("PATH", format!("{}/bin:{rest}", prefix.display()));
        }
        environment
    }
}

/// Whether `bash` changes the packages of an environment.
pub fn installs_packages(bash: &str) -> bool {
    static INSTALLS: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(pip[0-9.]*|conda|mamba|uv|poetry|setup\.py|env) +(install|uninstall|update|sync|develop|create)|-m +venv")
            .expect("the pattern is valid")
    });
    code_of(bash).any(|line| INSTALLS.is_match(line))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_step_decides() {
        let home = tempfile::tempdir().unwrap();
        for folder in ["v/bin", "root/envs/ml/conda-meta"] {
            fs_err::create_dir_all(home.path().join(folder)).unwrap();
        }
        fs_err::write(home.path().join("v/bin/activate"), "").unwrap();
        let roots = [("HOME", home.path().into()), ("MAMBA_ROOT_PREFIX", home.path().join("root"))];
        let environment = Environment::from_iter(roots);
        for (bash, expected) in [
            ("mkdir out # no step\n# conda activate ml\nexport LD_LIBRARY_PATH=/a", ""),
            ("module load python && source ~/v/bin/activate", "v"),
            (". \"$HOME/v/bin/activate\"; ml cuda", "v doubtful"),
            ("source v/bin/activate\nmicromamba activate ml", "ml"),
            ("source activate ml", "ml"),
            ("source ~/.bashrc", "doubtful"),
            ("conda activate absent", "lost"),
            ("conda activate", "lost"),
            ("source $UNSET/bin/activate", "lost"),
            ("source v/bin/activate; export PATH=/a:$PATH", "lost"),
        ] {
            let found = Activation::in_bash(bash, &environment, home.path());
            let name = found.prefix.as_ref().and_then(|it| it.file_name()?.to_str());
            let words =
                [name, found.is_lost.then_some("lost"), found.is_doubtful.then_some("doubtful")];
            assert_eq!(Vec::from_iter(words.into_iter().flatten()).join(" "), expected, "{bash}");
        }
    }
}
