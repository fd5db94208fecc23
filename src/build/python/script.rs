//! The two scripts of an environment: one finds its exact packages, and one installs them.

use std::path::{Path, PathBuf};

use super::conda::CondaPackages;
use super::definition::{Definition, DefinitionKind};
use super::indexes::PipSettings;
use super::pins::Pins;
use super::requirements::address_of;
use crate::diagnostic::Result;
use crate::host::Environment;
use crate::host::shell::{comment, join, quote, quote_path};

/// The resolver's answer, in the folder of work.
pub(super) const RESOLVED: &str = "resolved.txt";
/// All in the folder of work that goes once the environment is built.
pub(super) const SCRATCH: &str = "scratch";

/// pip's report names the file that it would take of each package, and that file's hash.
const FROM_REPORT: &str = r#""$python" - "$lists/report.json" >"$resolved" <<'END'
import json, sys
for item in json.load(open(sys.argv[1], encoding="utf-8"))["install"]:
    name, source = item["metadata"]["name"], item["download_info"]
    line = name + (" @ " + source["url"] if item["is_direct"] else "==" + item["metadata"]["version"])
    if "vcs_info" in source:
        line = "{} @ {vcs}+{}@{commit_id}".format(name, source["url"], **source["vcs_info"])
    if "subdirectory" in source:
        line += '#subdirectory=' + source["subdirectory"]
    digest = source.get("archive_info", {}).get("hash")
    print(line + (" --hash=" + digest.replace("=", ":") if digest else ""))
END
"#;

/// The programs that build an environment.
pub struct Tools {
    uv: Option<PathBuf>,
    conda: Option<PathBuf>,
}

impl Tools {
    /// Looks in each of `environments` for what `definition` needs.
    pub fn find(definition: &Definition, environments: [&Environment; 2]) -> Result<Self> {
        let find = |name: &str| environments.iter().find_map(|it| it.which(name));
        // The shell functions of these tools note where the programs are.
        let noted =
            |name: &str| Some(PathBuf::from(environments[1].get(name)?)).filter(|it| it.is_file());
        let conda = find("micromamba").or_else(|| noted("MAMBA_EXE")).or_else(|| find("mamba"));
        let conda = conda.or_else(|| find("conda")).or_else(|| noted("CONDA_EXE"));
        let tools = Self { uv: find("uv").or_else(|| noted("UV")), conda };
        let lacking = match &definition.kind {
            DefinitionKind::UvLock { .. } if tools.uv.is_none() => Some((
                "uv",
                "`pip install --user uv` brings it; see https://docs.astral.sh/uv/getting-started/installation/",
            )),
            DefinitionKind::Conda(_) if tools.conda.is_none() => Some((
                "micromamba, mamba or conda",
                "load the site's conda module, or get micromamba, a single file: https://mamba.readthedocs.io",
            )),
            DefinitionKind::Requirements if tools.uv.is_none() && find("python3").is_none() => {
                Some((
                    "uv or python3",
                    "list the site's Python in the job's `modules`, or install uv",
                ))
            }
            _ => None,
        };
        match lacking {
            Some((tool, hint)) => {
                Err(error!("{} needs {tool} on the PATH", definition.file.display()).hint(hint))
            }
            None => Ok(tools),
        }
    }
}

/// Writes the scripts for one definition.
pub struct Scripts<'a> {
    pub definition: &'a Definition,
    pub tools: Tools,
    /// The lines that load the modules.
    pub modules: String,
    pub pip_settings: PipSettings,
    /// The private folder for all that is not the environment.
    pub work: &'a Path,
}

/// Bash that writes `lines` to the file `name` among the lists.
fn list<S: AsRef<str>>(name: &str, lines: impl IntoIterator<Item = S>) -> String {
    let words = lines.into_iter().map(|line| format!(" \\\n    {}", quote(line.as_ref())));
    format!("printf '%s\\n'{} >\"$lists/{name}\"\n", String::from_iter(words))
}

impl Scripts<'_> {
    /// Where the local package `number` is copied to.
    pub fn copy_of(&self, number: usize) -> PathBuf {
        self.work.join(SCRATCH).join(format!("copy-of-package-{number}-"))
    }

    /// The environment that is made only to see what the file resolves to.
    pub fn trial(&self) -> PathBuf {
        self.work.join(SCRATCH).join("trial")
    }

    /// Leaves the conda packages in the trial environment, and pip's in `RESOLVED`.
    pub fn resolving(&self, preferred: &[String]) -> String {
        let Definition { pip, local, .. } = self.definition;
        let mut script =
            self.opening("Finds the exact packages for", &self.trial()) + &self.creation(None);
        script += &format!("resolved={}\n", quote_path(&self.work.join(SCRATCH).join(RESOLVED)));
        if pip.wanted.is_empty() && pip.files.is_empty() && local.is_empty() {
            return script + ": >\"$resolved\"\n";
        }
        let copies = local.iter().enumerate().map(|(number, package)| {
            let editable = if package.is_edited { "-e " } else { "" };
            format!("{editable}{}{}", address_of(&self.copy_of(number)), package.extras)
        });
        let wanted = [self.options(), pip.wanted.clone(), pip.files.clone(), copies.collect()];
        script +=
            &(list("wanted.txt", wanted.concat()) + &list("constraints.txt", &pip.constraints));
        let (wanted, constraints) = ("\"$lists/wanted.txt\"", "-c \"$lists/constraints.txt\"");
        let compile = "\"$uv\" pip compile --quiet --python \"$python\" --generate-hashes --no-header --no-annotate";
        script
            + &match (&self.tools.uv, &self.definition.kind) {
                (None, _) => format!(
                    "\"$python\" -m pip install --dry-run --report \"$lists/report.json\" -r {wanted} {constraints}\n{FROM_REPORT}"
                ),
                (Some(_), DefinitionKind::Conda(_)) => format!(
                    "# What conda has installed counts, so only what uv adds to it is pinned.\n\
                 frozen() {{ \"$uv\" pip freeze --quiet --python \"$python\" | sort; }}\n\
                 frozen >\"$lists/before.txt\"\n\
                 \"$uv\" pip install --python \"$python\" -r {wanted} {constraints}\n\
                 {}frozen | comm -13 \"$lists/before.txt\" - | sed '/file:/d' >\"$lists/added.txt\"\n\
                 sed '/ @ /d' \"$lists/added.txt\" >>\"$lists/exact.txt\"\n\
                 pin() {{ {compile} \"$@\" \"$lists/exact.txt\" -o \"$resolved\"; }}\n\
                 # With --no-deps, uv gives only the hashes that the index lists.\n\
                 frozen | sed 's/[ =].*//' | grep -vxFf <(sed 's/==.*//' \"$lists/exact.txt\") >\"$lists/others.txt\" || true\n\
                 pin --excludes \"$lists/others.txt\" 2>/dev/null || pin --no-deps\n\
                 sed -n '/ @ /p' \"$lists/added.txt\" >>\"$resolved\"\n",
                    list("exact.txt", self.options())
                ),
                (Some(_), _) => format!(
                    "# uv keeps the versions in its output file, where they still do.\n\
                 {}cp \"$lists/preferred.txt\" \"$resolved\"\n{compile} {wanted} {constraints} -o \"$resolved\"\n",
                    list("preferred.txt", preferred)
                ),
            }
    }

    pub fn installing(&self, prefix: &Path, pins: &Pins) -> String {
        let Definition { pip, local, kind, .. } = self.definition;
        let mut script =
            self.opening("Builds the Python environment of", prefix) + &self.creation(Some(pins));
        script += match self.tools.uv {
            Some(_) => {
                "add() { \"$uv\" pip install --python \"$python\" --no-deps --no-sources \"$@\"; }\n"
            }
            None => "add() { \"$python\" -m pip install --no-deps \"$@\"; }\n",
        };
        if let DefinitionKind::UvLock { project, can_check, additions } = kind {
            let mut words = vec![if *can_check { "--locked" } else { "--frozen" }];
            words.extend(additions.iter().map(String::as_str));
            let own = local.iter().filter_map(|package| package.name.as_deref());
            words.extend(own.flat_map(|name| ["--no-install-package", name]));
            script += &format!(
                "UV_PROJECT_ENVIRONMENT=$prefix \"$uv\" sync --python \"$python\" --project {} {}\n",
                quote_path(project),
                join(words)
            );
        }
        // pip takes hashes for all the lines of a file, or for none.
        let (hashed, mut others): (Vec<_>, Vec<_>) =
            pins.pip_lines(&pip.wanted).into_iter().partition(|line| line.contains(" --hash="));
        others.extend_from_slice(&pip.files);
        let lenient =
            Vec::from_iter(self.options().into_iter().filter(|it| it != "--require-hashes"));
        for (name, lines) in [("pinned.txt", hashed), ("others.txt", others)] {
            if !lines.is_empty() {
                script += &list(name, lenient.iter().chain(&lines));
                script += &format!("add -r \"$lists/{name}\"\n");
            }
        }
        for (number, package) in local.iter().enumerate() {
            let editable = if package.is_edited { "-e " } else { "" };
            let line = format!("{editable}{}", address_of(&self.copy_of(number)));
            script +=
                &format!("{}\n", comment(&format!("A copy of {}.", package.folder.display())));
            script += &list("own.txt", lenient.iter().chain([&line]));
            script += "add -r \"$lists/own.txt\"\n";
        }
        script
    }

    fn options(&self) -> Vec<String> {
        let own = &self.definition.pip.options;
        [own.clone(), self.pip_settings.options(own)].concat()
    }

    fn opening(&self, purpose: &str, prefix: &Path) -> String {
        let title =
            comment(&format!("{purpose} {}. Written by sortie.", self.definition.file.display()));
        let mut script = format!(
            r#"#!/bin/bash
{title}
set -e
{modules}set -o pipefail
unset PYTHONHOME PYTHONPATH VIRTUAL_ENV PIP_TARGET PIP_PREFIX UV_FROZEN UV_LOCKED UV_SYSTEM_PYTHON
export PYTHONNOUSERSITE=1 PIP_USER=0 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_NO_INPUT=1 NO_COLOR=1
prefix={prefix}
python=$prefix/bin/python
scratch={scratch}
lists=$(mktemp -d) # they may hold the password of an index
trap 'rm -rf "$lists"' EXIT
cd {folder}
# The caches lie beside the environment, which links to their files, and are removed afterwards.
[[ $UV_CACHE_DIR ]] || export UV_CACHE_DIR=$scratch/uv UV_LINK_MODE=hardlink
[[ $UV_LINK_MODE != symlink ]] || UV_LINK_MODE=hardlink
export PIP_CACHE_DIR=$scratch/pip CONDA_PKGS_DIRS=${{CONDA_PKGS_DIRS:-$scratch/conda}}
"#,
            modules = self.modules,
            prefix = quote_path(prefix),
            scratch = quote_path(&self.work.join(SCRATCH)),
            folder = quote_path(self.definition.folder()),
        );
        if let Some(uv) = &self.tools.uv {
            script += &format!("uv={}\n", quote_path(uv));
            let settings = &self.pip_settings;
            for (name, value) in [
                ("SSL_CERT_FILE", settings.certificates()),
                ("UV_INSECURE_HOST", settings.trusted_hosts()),
            ] {
                script
                    .extend(value.map(|it| {
                        format!("[[ ${name} ]] || export {name}={}\n", quote(it.trim()))
                    }));
            }
        }
        script
    }

    /// Makes the environment, with its conda packages if it has any.
    fn creation(&self, pins: Option<&Pins>) -> String {
        let project = match (&self.definition.kind, &self.tools.uv) {
            (DefinitionKind::Conda(packages), _) => return self.conda_creation(packages, pins),
            (_, None) => return "python3 -m venv \"$prefix\"\n".into(),
            (DefinitionKind::UvLock { project, .. }, _) => {
                format!("--project {}", quote_path(project))
            }
            (DefinitionKind::Requirements, _) => "--no-project".into(),
        };
        format!(
            "# The modules' Python comes first. One that uv has to download stays in the environment.\n\
             [[ $UV_MANAGED_PYTHON$UV_NO_MANAGED_PYTHON ]] || export UV_PYTHON_PREFERENCE=${{UV_PYTHON_PREFERENCE:-system}}\n\
             new_venv() {{ \"$uv\" venv --allow-existing {project} \"$@\" \"$prefix\"; }}\n\
             new_venv --no-python-downloads 2>/dev/null || UV_PYTHON_INSTALL_DIR=$prefix/interpreter new_venv\n"
        )
    }

    fn conda_creation(&self, packages: &CondaPackages, pins: Option<&Pins>) -> String {
        let conda = self.tools.conda.as_deref().map(quote_path).unwrap_or_default();
        let mut script = String::from(
            "export CONDA_REGISTER_ENVS=false CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true\n",
        );
        if let Some((name, text)) = &packages.exact {
            script += &list(name, text.lines());
            script += &format!("{conda} create --prefix \"$prefix\" --file \"$lists/{name}\"\n");
        } else {
            let mut specs = Vec::from_iter(packages.specs.iter().map(String::as_str));
            match pins {
                // A pin names no channel, so that it holds behind another mirror too.
                Some(pins) => {
                    specs.retain(|spec| spec.contains("::") || spec.contains("://"));
                    specs.extend(pins.conda_specs());
                }
                None => specs.extend(
                    (self.tools.uv.is_none() && !self.definition.pip.wanted.is_empty())
                        .then_some("pip"),
                ),
            }
            let entry = |text: &&str| format!("  - {}", serde_json::Value::from(*text));
            let channels = Vec::from_iter(packages.channels.iter().map(String::as_str));
            let mut lines = Vec::new();
            for (key, entries) in [("channels:", channels), ("dependencies:", specs)] {
                lines.extend((!entries.is_empty()).then(|| key.to_owned()));
                lines.extend(entries.iter().map(entry));
            }
            script += &list("environment.yml", lines);
            script += &format!(
                "{conda} env create --prefix \"$prefix\" --file \"$lists/environment.yml\"\n"
            );
        }
        script
            + "[[ -x $python ]] || { echo 'error: the file lists no `python`' >&2; exit 1; }\n\
               export CONDA_PREFIX=$prefix PATH=$prefix/bin:$PATH\n"
    }
}
