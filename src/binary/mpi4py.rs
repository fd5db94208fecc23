//! Which MPI a Python interpreter loads for mpi4py, found without running it.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::{BinaryReport, Loader};
use crate::diagnostic::OkOrLog;
use crate::host::{files, glob};

const LARGEST_SCRIPT: u64 = 1 << 20;
/// The most files of a program that are searched for an import.
const MOST_MODULES: usize = 64;
/// mpi4py's wheels have an extension for each ABI, and take the first of these libraries that loads.
const LIBRARIES: [&str; 3] = ["libmpi.so", "libmpi.so.12", "libmpi.so.40"];

impl Loader<'_> {
    /// Reports on the MPI that `import mpi4py.MPI` brings into `python`, if that has mpi4py.
    pub fn inspect_mpi4py(&self, python: &Path) -> Option<BinaryReport> {
        self.ways_to_mpi(python)?.into_iter().find_map(|library| {
            let report = self.inspect_named(&[library.to_str()?.to_owned()]).ok_or_log()?;
            let is_found = report.libraries.first()?.path.is_some();
            (is_found && !report.mpi.is_empty()).then_some(report)
        })
    }

    /// Whether the mpi4py of `python` is a wheel's, and none of the libraries that it tries is there.
    pub fn mpi4py_finds_no_mpi(&self, python: &Path) -> bool {
        let is_absent = |it: &PathBuf| it.to_str().is_some_and(|name| self.find(name).is_none());
        self.ways_to_mpi(python).is_some_and(|libraries| libraries.iter().all(is_absent))
    }

    /// mpi4py's one extension, or else the libraries that it tries in turn.
    fn ways_to_mpi(&self, python: &Path) -> Option<Vec<PathBuf>> {
        let real = python.canonicalize().ok()?;
        let prefixes = self.prefixes_of(python, &real);
        let name = real.file_name()?.to_str().filter(|name| name.starts_with("python3."));
        let version = name.unwrap_or("python3*");
        let installed = prefixes.iter().flat_map(|prefix| {
            let folders =
                [format!("lib*/{version}/*-packages"), "lib/python3/dist-packages".into()];
            folders.into_iter().flat_map(|folder| glob::matching_in(prefix, folder.as_ref()))
        });
        let searched =
            self.environment.get("PYTHONPATH").into_iter().flat_map(std::env::split_paths);
        let extensions = (searched.chain(installed))
            .map(|folder| glob::matching_in(&folder, "mpi4py/MPI.*so".as_ref()))
            .find(|found| !found.is_empty())?;
        Some(if extensions.len() == 1 { extensions } else { self.libraries_for_wheel(&prefixes) })
    }

    /// The prefixes in which `python`, whose links lead to `real`, looks for packages, in its order.
    fn prefixes_of(&self, python: &Path, real: &Path) -> Vec<PathBuf> {
        let prefix_of = |program: &Path| Some(program.parent()?.parent()?.to_owned());
        let settings = |it: &PathBuf| files::read_text(&it.join("pyvenv.cfg"), LARGEST_SCRIPT).ok();
        let mut prefixes = Vec::new();
        if let Some((settings, own)) = prefix_of(python).and_then(|it| Some((settings(&it)?, it))) {
            prefixes.push(own);
            if !settings.contains("include-system-site-packages = true") {
                return prefixes;
            }
        }
        let home = self.environment.get("HOME").map(|home| Path::new(home).join(".local"));
        let user = self.environment.get("PYTHONUSERBASE").map(PathBuf::from).or(home);
        prefixes.extend(user.filter(|_| self.environment.get("PYTHONNOUSERSITE").is_none()));
        let base = prefix_of(real);
        prefixes
            .extend(base.iter().filter(|it| *it == Path::new("/usr")).map(|it| it.join("local")));
        prefixes.extend(base);
        prefixes
    }

    /// The libraries that a wheel tries, as mpi4py's `_mpiabi.py` lists them.
    fn libraries_for_wheel(&self, prefixes: &[PathBuf]) -> Vec<PathBuf> {
        let own = prefixes.iter().filter(|it| !it.starts_with("/usr")).map(|it| it.join("lib"));
        let entries: Vec<PathBuf> = match self.environment.get("MPI4PY_LIBMPI") {
            Some(named) => std::env::split_paths(named).collect(),
            None => own.chain([PathBuf::new()]).collect(),
        };
        let in_entry = |entry: PathBuf| match entry.as_os_str().is_empty() || entry.is_dir() {
            true => LIBRARIES.map(|name| entry.join(name)).to_vec(),
            false => vec![entry],
        };
        entries.into_iter().flat_map(in_entry).collect()
    }
}

/// Whether the Python file `script` imports mpi4py, itself or through modules that lie beside it.
pub fn mentions_mpi4py(script: &Path) -> bool {
    let folder = script.parent().unwrap_or(script);
    let (mut waiting, mut seen) = (vec![script.to_owned()], HashSet::new());
    while let Some(file) = waiting.pop() {
        let text = files::read_text(&file, LARGEST_SCRIPT).unwrap_or_default();
        for module in text.lines().flat_map(imported_by) {
            if module.split('.').next() == Some("mpi4py") {
                return true;
            }
            let base =
                if module.starts_with('.') { file.parent().unwrap_or(folder) } else { folder };
            let path = base.join(module.trim_start_matches('.').replace('.', "/"));
            if seen.len() < MOST_MODULES && seen.insert(path.clone()) {
                waiting.extend([path.with_extension("py"), path.join("__init__.py")]);
            }
        }
    }
    false
}

/// The modules that one line of Python may import.
fn imported_by(line: &str) -> Vec<String> {
    let mut modules = Vec::new();
    for statement in line.split('#').next().unwrap_or_default().split([';', ':']) {
        let words = statement.split([' ', '\t', ',', '(', ')']).filter(|word| !word.is_empty());
        match Vec::from_iter(words).as_slice() {
            ["import", names @ ..] => modules.extend(names.iter().map(|name| name.to_string())),
            ["from", package, "import", names @ ..] => {
                modules.push(package.to_string());
                modules.extend(names.iter().map(|name| format!("{package}.{name}")));
            }
            _ => {}
        }
    }
    modules
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_import_is_followed_through_the_program_s_own_modules() {
        let folder = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| {
            let path = folder.path().join(name);
            fs_err::create_dir_all(path.parent().unwrap()).unwrap();
            fs_err::write(&path, text).unwrap();
            path
        };
        write("solver/__init__.py", "from . import halo\n");
        write("solver/halo.py", "import main\ntry: from mpi4py import MPI\nexcept: pass\n");
        assert!(mentions_mpi4py(&write("main.py", "import os, solver\n")));
        assert!(!mentions_mpi4py(&write(
            "other.py",
            "import other\n# import mpi4py\nprint('mpi4py')\n"
        )));
    }
}
