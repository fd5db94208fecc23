//! pip: each package becomes a wheel in its prefix, and one environment gets them all.

use std::path::Path;

use super::Commands;
use crate::build::graph::Node;
use crate::diagnostic::Result;
use crate::host::shell::quote_path;
use crate::host::{Document, Word};

const WHEELHOUSE: &str = "wheelhouse";
/// pip would otherwise keep the site's copy of a wheel that has the same version.
const INSTALL_WHEELS: &str = "python -m pip install --no-deps --ignore-installed";

impl Commands<'_> {
    pub(super) fn wheel(&self) -> Result<String> {
        let mut lines = self.cmake_exports()?;
        lines.extend(self.libraries().map(|libraries| {
            format!("export LDFLAGS=\"${{LDFLAGS:-}} {}\"\n", libraries.inside_double_quotes())
        }));
        lines += &format!("export CMAKE_BUILD_PARALLEL_LEVEL={0} MAX_JOBS={0}\n", self.jobs);
        let (exports, settings) = self.wheel_settings()?;
        lines += &exports;

        // pip's own isolation would hide the site's modules and the wheels built before this one.
        lines += "(\ntools=$(mktemp -d)\ntrap 'rm -rf \"$tools\"' EXIT\n";
        lines += &new_environment("\"$tools\"");
        let earlier = self.wheels();
        if !earlier.is_empty() {
            lines += &format!("{INSTALL_WHEELS}{earlier}\n");
        }
        lines += INSTALL_BUILD_REQUIREMENTS;
        let requirements = self.requirements(self.node)?;
        if !requirements.is_empty() {
            lines += &format!("python -m pip install{requirements}\n");
        }
        lines += &format!(
            "python -m pip wheel . --verbose --no-deps --no-build-isolation --wheel-dir {}",
            quote_path(&self.prefix.join(WHEELHOUSE))
        );
        lines.extend(settings.iter().map(|setting| {
            format!(" \\\n    {}", setting.prefixed("--config-settings=").quoted())
        }));
        lines += "\n)\n";
        Ok(if self.node.is_project { lines + &self.python_environment()? } else { lines })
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
        let file = self.source.join("pyproject.toml");
        if !file.is_file() {
            return Ok(!self.source.is_dir());
        }
        let backend = Document::read(&file)?.table("build-system")?.value("build-backend")?;
        Ok(backend.is_some_and(|backend: String| backend == "scikit_build_core.build"))
    }

    /// The wheels are named as files, so that no index can supply its own build of one.
    pub(super) fn python_environment(&self) -> Result<String> {
        let mut lines = new_environment(&quote_path(self.prefix));
        let own = if self.node.is_wheel() { wheels_in(self.prefix) } else { String::new() };
        lines +=
            &format!("wheels=({}{own}\n)\n{INSTALL_WHEELS} \"${{wheels[@]}}\"\n", self.wheels());
        lines += "python -m pip install \"${wheels[@]}\"";
        for package in self.software.packages.iter().filter(|package| package.node.is_wheel()) {
            lines += &self.requirements(&package.node)?;
        }
        Ok(lines + &self.requirements(self.node)? + "\n")
    }

    /// Those of the packages that this one is built on, as further words of a command.
    fn wheels(&self) -> String {
        let packages = self.software.packages.iter().filter(|package| package.node.is_wheel());
        packages.map(|package| wheels_in(&package.prefix)).collect()
    }

    fn requirements(&self, node: &Node) -> Result<String> {
        let word = |text: &String| Ok(format!(" {}", self.filling.word(text)?.quoted()));
        node.package.requirements.iter().map(word).collect()
    }
}

fn wheels_in(prefix: &Path) -> String {
    format!(" \\\n    {}/*.whl", quote_path(&prefix.join(WHEELHOUSE)))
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
const INSTALL_BUILD_REQUIREMENTS: &str = r#"python -c 'import tomllib' 2>/dev/null || python -m pip install tomli
python - >"$tools/requirements.txt" <<'END'
import pathlib, sys
toml = __import__("tomllib" if sys.version_info >= (3, 11) else "tomli")
file = pathlib.Path("pyproject.toml")
system = toml.loads(file.read_text("utf-8") if file.exists() else "").get("build-system", {})
print(*system.get("requires", ["setuptools", "wheel"]), sep="\n")
END
python -m pip install 'pip>=22.1' --requirement "$tools/requirements.txt"
"#;
