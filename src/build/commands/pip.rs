//! pip: each package becomes a wheel in its prefix, and one environment gets them all.

use std::path::Path;

use super::pyproject::{Pyproject, project_of};
use super::{Commands, flag_export};
use crate::build::PackageNode;
use crate::diagnostic::Result;
use crate::host::Word;
use crate::host::shell::{join, quote_path};

pub const WHEELHOUSE: &str = "wheelhouse";
/// pip would otherwise keep the site's copy of a wheel that has the same version.
const INSTALL_WHEELS: &str = "python -m pip install --no-deps --ignore-installed";

impl Commands<'_> {
    pub(super) fn wheel(&self) -> Result<String> {
        let mut lines = self.cmake_exports()?;
        lines.extend(self.libraries().map(|libraries| flag_export("LDFLAGS", "", &libraries)));
        lines += &format!("export CMAKE_BUILD_PARALLEL_LEVEL={0} MAX_JOBS={0}\n", self.jobs);
        let (exports, settings) = self.wheel_settings()?;
        lines += &exports;
        lines += &self.pip_setup();

        // pip's own isolation would hide the site's modules and the wheels built before this one.
        lines += &format!("(\n{}", temporary_environment());
        let earlier = self.wheels();
        if !earlier.is_empty() {
            lines += &format!("{INSTALL_WHEELS}{earlier}\n");
        }
        lines += INSTALL_BUILD_REQUIREMENTS;
        if self.source.is_dir() && Pyproject::of(&self.source)?.uses_setuptools() {
            lines += INSTALL_WHEEL_COMMAND;
        }
        let requirements = self.requirements(self.node)?;
        if !requirements.is_empty() {
            lines += &format!("pip_install{requirements}\n");
        }
        lines += &format!(
            "python -m pip wheel . --verbose --no-deps --no-build-isolation --wheel-dir {}",
            quote_path(&self.prefix.join(WHEELHOUSE))
        );
        lines.extend(settings.iter().map(|setting| {
            format!(" \\\n    {}", setting.prefixed("--config-settings=").quoted())
        }));
        lines += "\n)\n";
        Ok(if self.node.is_project { lines + &self.installation()? } else { lines })
    }

    /// Lines that set variables, and the settings for the build backend.
    fn wheel_settings(&self) -> Result<(String, Vec<Word>)> {
        let package = &self.node.package;
        let mut exports = String::new();
        let (mut own, mut defined) = (Vec::new(), Vec::new());
        for (name, value) in self.cmake_settings()? {
            let list = if name.contains(['.', '-']) { &mut own } else { &mut defined };
            list.push(value.prefixed(&format!("{name}=")));
        }
        if let Some(generator) = &package.generator {
            exports += &format!("export CMAKE_GENERATOR={}\n", Word::literal(generator).quoted());
        }
        if self.takes_cmake_settings()? {
            let kind = package.build_type.iter().map(Word::literal);
            own.extend(kind.map(|kind| kind.prefixed("cmake.build-type=")));
            own.extend(defined.iter().map(|setting| setting.prefixed("cmake.define.")));
        } else if !defined.is_empty() {
            // Readers of this variable split it at spaces, so a value that has one cannot go there.
            let whole = defined.iter().filter(|setting| !setting.to_string().contains(' '));
            let whole: Vec<Word> = whole.map(|setting| setting.prefixed("-D")).collect();
            let line = Word::join(&whole, " ").inside_double_quotes();
            exports += &format!("export CMAKE_ARGS=\"${{CMAKE_ARGS:+$CMAKE_ARGS }}{line}\"\n");
        }
        Ok((exports, own))
    }

    /// Whether the build backend is scikit-build-core, as a dry run without the source assumes.
    fn takes_cmake_settings(&self) -> Result<bool> {
        let backend = Pyproject::of(&self.source)?.backend;
        Ok(!self.source.is_dir() || backend.is_some_and(|it| it == "scikit_build_core.build"))
    }

    /// pip's usual cache would hand this toolchain an mpi4py that it compiled for another.
    fn pip_setup(&self) -> String {
        format!(
            r#"downloads={} # `sortie fetch` fills it
export PIP_CACHE_DIR=$downloads/cache
pip_install() {{
    [[ -d $downloads/{WHEELHOUSE} ]] && python -m pip install --no-index --find-links "$downloads/{WHEELHOUSE}" "$@" ||
        python -m pip install "$@"
}}
"#,
            quote_path(self.downloads)
        )
    }

    pub(super) fn python_environment(&self) -> Result<String> {
        Ok(self.pip_setup() + &self.installation()?)
    }

    /// Puts in `downloads` a wheel of all that the build would ask an index for.
    pub fn fetching_script(&self) -> Result<String> {
        let packages = self.software.packages.iter().filter(|package| package.node.is_wheel());
        let family = packages.map(|package| (&*package.node, package.source.as_path()));
        let family = family.chain(self.node.is_wheel().then_some((self.node, &*self.source)));
        let (mut to_build, mut to_run, mut own_names) = (Vec::new(), Vec::new(), Vec::new());
        for (node, source) in family {
            let project = Pyproject::of(source)?;
            own_names.push(project_of(project.name.as_ref().unwrap_or(&node.name)));
            to_run.extend(
                project.dependencies.iter().chain(node.package.requirements.iter()).cloned(),
            );
            if std::ptr::eq(node, self.node) {
                to_build.push("tomli; python_version < '3.11'".to_owned());
                to_build.extend(project.uses_setuptools().then(|| "wheel".into()));
                to_build.extend(project.build_requirements.unwrap_or(vec!["setuptools".into()]));
                to_build.extend(node.package.requirements.iter().cloned());
            }
        }
        if self.node.is_wheel() && !self.node.is_project {
            to_run.clear();
        }
        let mut lines = format!(
            "#!/bin/bash\nset -e\n{}{}{}wheels=$downloads/{WHEELHOUSE}\n{FETCH}",
            self.software.setup.for_script(),
            self.pip_setup(),
            temporary_environment()
        );
        for mut wanted in [to_build, to_run] {
            // Paths and addresses are not asked of an index.
            wanted.retain(|it| !it.contains(['/', '{']) && !own_names.contains(&project_of(it)));
            lines.extend((!wanted.is_empty()).then(|| format!("fetch {}\n", join(&wanted))));
        }
        Ok(lines)
    }

    /// The wheels are named as files, so that no index can supply its own build of one.
    fn installation(&self) -> Result<String> {
        let mut lines = new_environment(&quote_path(self.prefix));
        let own = if self.node.is_wheel() { wheels_in(self.prefix) } else { String::new() };
        lines +=
            &format!("wheels=({}{own}\n)\n{INSTALL_WHEELS} \"${{wheels[@]}}\"\n", self.wheels());
        lines += "pip_install \"${wheels[@]}\"";
        for package in self.software.packages.iter().filter(|package| package.node.is_wheel()) {
            lines += &self.requirements(&package.node)?;
        }
        Ok(lines + &self.requirements(self.node)? + "\n")
    }

    /// The wheels of the packages that this one is built on, as further words of a command.
    fn wheels(&self) -> String {
        let packages = self.software.packages.iter().filter(|package| package.node.is_wheel());
        packages.map(|package| wheels_in(&package.prefix)).collect()
    }

    fn requirements(&self, node: &PackageNode) -> Result<String> {
        let word = |text: &String| Ok(format!(" {}", self.filling().word(text)?.quoted()));
        node.package.requirements.iter().map(word).collect()
    }
}

fn wheels_in(prefix: &Path) -> String {
    format!(" \\\n    {}/*.whl", quote_path(&prefix.join(WHEELHOUSE)))
}

/// Makes a Python environment in `$tools`, which is removed when the shell ends.
fn temporary_environment() -> String {
    "tools=$(mktemp -d)\ntrap 'rm -rf \"$tools\"' EXIT\n".to_owned()
        + &new_environment("\"$tools\"")
}

/// Makes and enters an environment that sees all that `python3` has, even if that is one itself.
fn new_environment(folder: &str) -> String {
    format!(
        r#"inherited=$(python3 -c 'import site; print(f"import site; [*map(site.addsitedir, {{site.getsitepackages()}})]")')
python3 -m venv --without-pip {folder}
export PATH={folder}/bin:$PATH PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_USER=0
echo "$inherited" >"$(python -c 'import site; print(site.getsitepackages()[0])')/inherited.pth"
python -c 'import pip' 2>/dev/null || python -m ensurepip
"#
    )
}

/// The script reads the file itself, since `before` may have put another in place.
const INSTALL_BUILD_REQUIREMENTS: &str = r#"python -c 'import tomllib' 2>/dev/null || pip_install tomli
python - >"$tools/requirements.txt" <<'END'
import pathlib, sys
toml = __import__("tomllib" if sys.version_info >= (3, 11) else "tomli")
file = pathlib.Path("pyproject.toml")
system = toml.loads(file.read_text("utf-8") if file.exists() else "").get("build-system", {})
print(*system.get("requires", ["setuptools", "wheel"]), sep="\n")
END
pip_install 'pip>=22.1' --requirement "$tools/requirements.txt"
"#;

/// Before version 70.1 setuptools needs `wheel`, which projects leave to pip's isolation to install.
const INSTALL_WHEEL_COMMAND: &str =
    "python -c 'import setuptools.command.bdist_wheel' 2>/dev/null || pip_install wheel\n";

/// pip's report leaves out what the site's Python has. What comes as source is compiled now, since
/// that needs further downloads.
const FETCH: &str = r#"# Isolated, since the user's own PIP_FIND_LINKS may be out of a job's reach.
from_wheels() { python -m pip install --isolated --quiet --no-index --find-links "$wheels" "$@" 2>/dev/null; }
fetch() {
    from_wheels --dry-run "$@" && return
    python -m pip install --dry-run --report "$tools/report.json" "$@"
    python - "$tools/report.json" >"$tools/missing.txt" <<'END'
import json, sys
for item in json.load(open(sys.argv[1], encoding="utf-8"))["install"]:
    print(item["metadata"]["name"] + "==" + item["metadata"]["version"])
END
    [[ -s $tools/missing.txt ]] || return 0
    python -m pip wheel --no-deps --wheel-dir "$downloads/new" --requirement "$tools/missing.txt"
    mv "$downloads"/new/*.whl "$wheels"
}
rm -rf "$downloads/new"
mkdir -p "$wheels"
# The first with reports.
if ! from_wheels 'pip>=22.2'; then
    python -m pip download --dest "$wheels" 'pip>=22.2'
    pip_install 'pip>=22.2'
fi
"#;
