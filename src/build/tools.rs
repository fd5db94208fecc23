//! The programs that a build runs, and whether the site's will do.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use indexmap::IndexMap;
use regex::Regex;

use crate::diagnostic::OkOrLog;
use crate::host::{Command, Document, Environment, files};
use crate::recipe::{Package, System};

pub const PYTHON: &str = "python";
pub const SPACK: &str = "spack";
/// The first version that has `cmake --install`.
const OLDEST_CMAKE: &str = "3.15";
const OLDEST_PYTHON: &str = "3.8";
const TIMEOUT: Duration = Duration::from_secs(60);

/// Each tool with the oldest version that will do, which is empty if any will.
pub fn needed_by(package: &Package, source: Option<&Path>) -> IndexMap<String, Vec<u32>> {
    let mut tools: IndexMap<String, Vec<u32>> = IndexMap::new();
    let mut need = |name: &str, oldest: &str| {
        let known = tools.entry(name.to_owned()).or_default();
        *known = version_in(oldest).max(std::mem::take(known));
    };
    let lists = source.map(|source| source.join("CMakeLists.txt"));
    let lists = lists.and_then(|file| files::read_text(&file, Document::SIZE_LIMIT).ok());
    let is_wheel = package.system == Some(System::Pip);
    if package.system == Some(System::CMake) || (is_wheel && lists.is_some()) {
        need(System::CMake.as_str(), OLDEST_CMAKE);
        need(System::CMake.as_str(), declared_minimum(lists.as_deref().unwrap_or_default()));
    }
    let has_meson = is_wheel && source.is_some_and(|source| source.join("meson.build").exists());
    if has_meson || package.generator.as_deref().is_some_and(|name| name.starts_with("Ninja")) {
        need("ninja", "");
    }
    if is_wheel || package.spack.is_some() {
        need(PYTHON, OLDEST_PYTHON);
    }
    if package.spack.is_some() {
        need(SPACK, "");
    }
    package.tools.iter().for_each(|(name, oldest)| need(name, oldest));
    tools
}

fn declared_minimum(lists: &str) -> &str {
    let mut calls = lists.lines().map(str::trim_start);
    let is_call = |line: &&str| line.to_ascii_lowercase().starts_with("cmake_minimum_required");
    calls.find(is_call).unwrap_or_default()
}

/// The first version number in `text`.
pub fn version_in(text: &str) -> Vec<u32> {
    static NUMBER: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"[0-9]+(\.[0-9]+)+|^[0-9]+$").expect("the pattern is valid"));
    let found = NUMBER.find(text).map_or("", |found| found.as_str());
    found.split('.').filter_map(|part| part.parse().ok()).collect()
}

pub fn dotted(version: &[u32]) -> String {
    version.iter().map(u32::to_string).collect::<Vec<_>>().join(".")
}

/// Why the site's `program` will not do.
pub fn shortfall(program: &str, oldest: &[u32], environment: &Environment) -> Option<String> {
    let Some(path) = environment.which(program) else {
        return Some(format!("there is no `{program}` here"));
    };
    if oldest.is_empty() {
        return None;
    }
    let mut found = version_of(&path, environment);
    let told =
        if found.is_empty() { "does not run".into() } else { format!("is {}", dotted(&found)) };
    found.resize(found.len().max(oldest.len()), 0);
    (found.as_slice() < oldest).then(|| format!("{} {told}", path.display()))
}

/// The version of the program at `path`. Each program is asked only once.
pub fn version_of(path: &Path, environment: &Environment) -> Vec<u32> {
    static KNOWN: Mutex<BTreeMap<PathBuf, Vec<u32>>> = Mutex::new(BTreeMap::new());
    let ask = || {
        let output = Command::new(path, environment).arg("--version").output(TIMEOUT).ok_or_log();
        let printed = output.filter(|it| it.succeeded()).map(|it| it.stdout + &it.stderr);
        version_in(&printed.unwrap_or_default())
    };
    let Ok(mut known) = KNOWN.lock() else { return ask() };
    known.entry(path.to_owned()).or_insert_with(ask).clone()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_oldest_cmake_that_a_project_takes() {
        let lists = "# cmake_minimum_required(VERSION 9.9)\r\n CMAKE_MINIMUM_REQUIRED (VERSION 3.26...3.31)";
        assert_eq!(version_in(declared_minimum(lists)), [3, 26]);
        assert!(version_in(declared_minimum("project(x)")).is_empty());
    }
}
