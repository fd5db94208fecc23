//! Which CUDA, ROCm or LLVM a toolchain has.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use serde::Deserialize;

use super::tools;
use crate::host::{Document, Environment, files};

/// An entry of `data/toolkits.toml`, which explains each key.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Toolkit {
    pub title: String,
    modules: Vec<String>,
    program: String,
    pub folder_variable: Option<String>,
    version_file: Option<String>,
}

static TOOLKITS: LazyLock<BTreeMap<String, Toolkit>> = LazyLock::new(|| {
    toml::from_str(include_str!("../../data/toolkits.toml")).expect("the tests read this file")
});

impl Toolkit {
    pub fn named(name: &str) -> Option<&'static Self> {
        TOOLKITS.get(name)
    }

    pub fn module<'a>(&self, modules: &'a [String]) -> Option<&'a String> {
        module_among(&self.modules, modules)
    }

    pub fn folder(&self, environment: &Environment) -> Option<PathBuf> {
        let named = self.folder_variable.as_deref().and_then(|name| environment.get(name));
        let above = || Some(environment.which(&self.program)?.parent()?.parent()?.to_owned());
        named.map(PathBuf::from).or_else(above)
    }

    /// The version that the toolkit's own files give, which is empty if there are none.
    pub fn installed_version(&self, environment: &Environment) -> Vec<u32> {
        let in_file = |name: &Path| {
            let file = self.folder(environment)?.join(name);
            Some(tools::version_in(&files::read_text(&file, Document::SIZE_LIMIT).ok()?))
        };
        // hipcc's third number is that of its build, and not of the release.
        let of_program = || {
            let whole = tools::version_of(&environment.which(&self.program)?, environment);
            Some(whole.into_iter().take(2).collect())
        };
        let written = self.version_file.as_deref().map(Path::new).and_then(in_file);
        written.filter(|version| !version.is_empty()).or_else(of_program).unwrap_or_default()
    }

    /// `installed`, or the version in the module's name if that agrees with it and is as exact.
    pub fn version(&self, modules: &[String], installed: Vec<u32>) -> Vec<u32> {
        let named = self.module(modules).map(|module| version_of_module(module));
        named.filter(|named| named.starts_with(&installed)).unwrap_or(installed)
    }
}

/// The one of `modules` that has the earliest of `names`.
pub fn module_among<'a>(names: &[String], modules: &'a [String]) -> Option<&'a String> {
    let named = |name: &String| modules.iter().rfind(|it| it.split('/').next() == Some(name));
    names.iter().find_map(named)
}

/// Cray names CUDA 13.2 of the HPC SDK 26.5 `cudatoolkit/26.5_13.2`, so the last part with a version counts.
fn version_of_module(module: &str) -> Vec<u32> {
    let last = module.rsplit('/').next().unwrap_or(module);
    let dotted = last.rsplit('_').map(tools::version_in).find(|version| version.len() > 1);
    dotted.unwrap_or_else(|| tools::version_in(last))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_files_overrule_a_module_s_name_unless_it_agrees() {
        let cuda = Toolkit::named("cuda").unwrap();
        let version = |module: &str, installed: &[u32]| {
            tools::dotted(&cuda.version(&[module.into()], installed.into()))
        };
        assert_eq!(version("cudatoolkit/26.5_12.9-unsupported", &[]), "12.9");
        assert_eq!(version("cuda/12.4.1_550", &[]), "12.4.1");
        assert_eq!(version("CUDA/12.6.2", &[12, 6]), "12.6.2");
        assert_eq!(version("cuda/12", &[12, 6]), "12.6");
        assert_eq!(version("cuda/12.9.1", &[13, 0]), "13.0");
        assert_eq!(version("cuda", &[]), "");
    }
}
