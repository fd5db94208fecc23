//! Proposes a first recipe from what a checkout holds.

use std::path::Path;

use regex::Regex;

use super::System;
use super::init_python::PythonProject;
use crate::diagnostic::{OkOrLog, Result};
use crate::host::{files, shell};

/// So many files show what a project is made of, without reading all of a large one.
pub(super) const MOST_FILES: usize = 2000;
pub(super) const LARGEST_FILE: u64 = 1 << 20;
const SOURCE_ENDINGS: &[&str] =
    &["c", "cc", "cpp", "cxx", "cu", "hip", "h", "hpp", "f", "f90", "f03"];

/// The text of a first recipe, and what was guessed to write it.
pub struct ProposedRecipe {
    pub text: String,
    /// This is `None` for Python that needs no build.
    pub system: Option<System>,
    /// This is `None` when no program was found, and the job is then commented out.
    pub program: Option<String>,
}

pub fn draft(folder: &Path) -> Result<ProposedRecipe> {
    let found = ["", "src"]
        .into_iter()
        .find_map(|subdir| Some((subdir, System::detect(&folder.join(subdir))?)));
    if let Some(project) = PythonProject::find(folder, found.map(|(_, system)| system)) {
        return Ok(project.draft());
    }
    let (subdir, system) = found.ok_or_else(|| {
        error!(
            "{} has no CMakeLists.txt, configure, Makefile, pyproject.toml or Python script",
            folder.display()
        )
        .hint("for another build system, write `[build]` with a `script` in sortie.toml")
        .hint("a program that needs no build runs without a recipe: `sortie run -- COMMAND`")
    })?;
    let (build_files, sources) = read_project(&folder.join(subdir), system);
    let folder_name = folder.file_name().unwrap_or_default().to_string_lossy();
    let names =
        first_groups(r#"(?im)^\s*(?:project\s*\(\s*"?|AC_INIT\(\[?)([\w.+-]+)"#, &build_files);
    let name = names.into_iter().next().unwrap_or(folder_name.into_owned());
    let programs = programs(system, &build_files, &name);
    let is_test = |program: &&String| program.to_lowercase().contains("test");
    let program = (programs.iter().find(|program| program.eq_ignore_ascii_case(&name)))
        .or(programs.iter().find(|program| !is_test(program)))
        .or(programs.first())
        .cloned();
    let uses_mpi =
        matches(r"(?i)find_package\s*\(\s*MPI\b|\bmpi(cc|cxx|c\+\+|f90|fort)\b", &build_files)
            || matches(
                r#"(?im)^\s*(#\s*include\s*[<"]mpi\.h|use\s+mpi|include\s*['"]mpif\.h)"#,
                &sources,
            );

    let quoted = |text: &str| toml::Value::from(text).to_string();
    let mut text = format!("name = {}\n\n[build]\nsystem = \"{system}\"\n", quoted(&name));
    if !subdir.is_empty() {
        text += &format!("subdir = \"{subdir}\"\n");
    }
    if uses_mpi {
        text += "needs = [\"mpi\"]\n";
    }
    let off = if program.is_some() { "" } else { "# " };
    let command = quoted(&shell::quote(program.as_deref().unwrap_or("PROGRAM")));
    text += &format!("\n{off}[job.smoke]\n{off}command = {command}\n{off}time = \"10m\"\n");
    text += "# inputs = [\"case.inp\"]\n\
             # A run passes only if each metric appears in its output and is as expected:\n\
             # metric.energy = { pattern = 'energy = (\\S+)', expect = 41.7, rtol = 1e-6 }\n";
    Ok(ProposedRecipe { text, system: Some(system), program })
}

/// Returns the text of the build files, without comments and the topmost first, and the text of the
/// sources.
fn read_project(folder: &Path, system: System) -> (String, String) {
    let top_file = system.build_file_in(folder).unwrap_or_default();
    let is_own = |entry: &walkdir::DirEntry| {
        entry.depth() == 0
            || !(entry.file_name().as_encoded_bytes().starts_with(b".")
                || entry.path().join("CMakeCache.txt").exists())
    };
    let walk = walkdir::WalkDir::new(folder)
        .max_depth(4)
        .sort_by_key(|entry| (entry.file_type().is_dir(), entry.file_name().to_owned()));
    let (mut build_files, mut sources) = (String::new(), String::new());
    for entry in walk.into_iter().filter_entry(is_own).flatten().take(MOST_FILES) {
        let name = entry.file_name().to_string_lossy();
        let ending = name.rsplit('.').next().unwrap_or_default().to_lowercase();
        let is_build_file = match system {
            System::Autotools => ["configure.ac", "Makefile.am", "Makefile.in"].contains(&&*name),
            _ => name == top_file,
        };
        if entry.file_type().is_file()
            && (is_build_file || SOURCE_ENDINGS.contains(&ending.as_str()))
            && let Some(bytes) = files::read_bytes(entry.path(), LARGEST_FILE).ok_or_log()
        {
            let text = String::from_utf8_lossy(&bytes);
            for line in text.trim_start_matches('\u{feff}').lines() {
                match is_build_file {
                    true => build_files.extend([line.split('#').next().unwrap_or_default(), "\n"]),
                    false => sources.extend([line, "\n"]),
                }
            }
        }
    }
    (build_files, sources)
}

fn programs(system: System, build_files: &str, project: &str) -> Vec<String> {
    let (assignment, targets) = match system {
        System::CMake => (
            r#"(?im)^\s*set\s*\(\s*(\w+)\s+"?([^\s")]+)"#,
            &[r#"(?i)add_executable\s*\(\s*"?([^\s")]+)"#][..],
        ),
        _ => (
            r"(?m)^\s*(\w+)\s*[:?]?=[ \t]*(\S+)",
            &[
                r"(?m)^bin_PROGRAMS\s*=\s*(\S+)",
                r"(?m)^([^\s:%.][^\s:%]*)\s*:[^=\n]*\n(?:\t.*\n)*?\t.*-o\s*\$[@(]",
                r"(?m)^\t.*\s-o\s+([^\s$]+|\$[({]\w+[)}])",
                r"(?m)^(?:all|default)\s*:[ \t]*(\S+)",
                r"(?m)^([\w+-]+)\s*:.*\.(?:o|c|cpp|f90)\b",
            ][..],
        ),
    };
    let assignments: Vec<(String, String)> = (regex(assignment).captures_iter(build_files))
        .map(|found| (found[1].to_owned(), found[2].to_owned()))
        .chain(["PROJECT_NAME", "CMAKE_PROJECT_NAME"].map(|name| (name.into(), project.into())))
        .collect();
    let reference = regex(r"\$[({](\w+)[)}]");
    let expand = |text: String, _| {
        let value = |found: &regex::Captures| {
            let assigned = assignments.iter().find(|(name, _)| *name == found[1]);
            assigned.map_or("$".to_owned(), |(_, value)| value.clone())
        };
        reference.replace_all(&text, value).into_owned()
    };
    (targets.iter().flat_map(|pattern| first_groups(pattern, build_files)))
        .map(|target| (0..3).fold(target, expand))
        .filter_map(|target| target.rsplit('/').next().map(str::to_owned))
        .filter(|target| !target.contains(['$', '%']) && !target.is_empty())
        .filter(|target| {
            ![".o", ".a", ".so", ".mod", ".h"].iter().any(|ending| target.ends_with(ending))
        })
        .collect()
}

pub(super) fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the patterns in this file are valid")
}

pub(super) fn matches(pattern: &str, text: &str) -> bool {
    regex(pattern).is_match(text)
}

fn first_groups(pattern: &str, text: &str) -> Vec<String> {
    regex(pattern).captures_iter(text).map(|found| found[1].to_owned()).collect()
}
