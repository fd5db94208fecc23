//! Proposes a first recipe for a project in Python that has nothing to compile.

use std::path::{Path, PathBuf};

use super::System;
use super::init::{LARGEST_FILE, MOST_FILES, ProposedRecipe, matches};
use crate::diagnostic::OkOrLog;
use crate::host::{files, shell};

/// The files that describe an environment, the most exact first.
const ENVIRONMENT_FILES: [&str; 4] =
    ["uv.lock", "environment.yml", "environment.yaml", "requirements.txt"];
/// How the names of the scripts that people submit begin, the likeliest first.
const ENTRY_NAMES: [&str; 6] = ["train", "main", "__main__", "run", "pretrain", "finetune"];
const NEVER_ENTRIES: &str =
    r"(^|/)(tests?/|docs?/|test_[^/]*$|[^/]*_test\.py$|(setup|conftest|noxfile|__init__)\.py$)";
/// The scripts beside the likeliest that get a job in a comment.
const MOST_OTHERS: usize = 3;
const COMPILED: &str = r"(?i)\.(c|cc|cpp|cxx|cu|hip|f|for|f77|f90|f95|f03|f08|pyx|rs)$";
/// A job could overwrite what is linked, so only what has a dataset's name is taken to be only read.
const DATASET: &str = r"(?i)^([\w.-]*[_-])?(data|datasets?|corpus|corpora)([_-][\w.-]*)?$";
/// A file or a folder with more than this is better linked than copied.
const LARGE_BYTES: u64 = 32 << 20;
const LARGE_FILES: usize = 1000;
/// The search for scripts goes so deep, and reads so many folders of each level.
const MOST_LEVELS: usize = 4;
const MOST_FOLDERS: usize = 200;

/// The files of a project that tell what it is, by their paths from its top.
pub(super) struct PythonProject<'a> {
    folder: &'a Path,
    scripts: Vec<String>,
    has_compiled_sources: bool,
}

impl<'a> PythonProject<'a> {
    /// Returns `None` if `folder` has no Python, or something for `system` to compile.
    pub fn find(folder: &'a Path, system: Option<System>) -> Option<Self> {
        let paths = listing(folder);
        let compiled = super::init::regex(COMPILED);
        let project = Self {
            folder,
            has_compiled_sources: paths.iter().any(|path| compiled.is_match(path)),
            scripts: paths.into_iter().filter(|path| path.ends_with(".py")).collect(),
        };
        let has_python = !project.scripts.is_empty() || project.environment_file().is_some();
        let suits = match system {
            None => has_python,
            // A Makefile beside scripts alone only abbreviates commands.
            Some(System::Make) => !project.scripts.is_empty() && !project.has_compiled_sources,
            Some(System::Pip) => !project.is_compiled_package(),
            Some(_) => false,
        };
        suits.then_some(project)
    }

    pub fn draft(&self) -> ProposedRecipe {
        let quoted = |text: &str| toml::Value::from(text).to_string();
        let name = self.folder.file_name().unwrap_or_default().to_string_lossy();
        let mut text = format!("name = {}\n\n[defaults]\n", quoted(&name));
        text += &match self.environment_file() {
            Some(file) => format!("python = \"{file}\"\n"),
            None => "# Jobs use the environment that is active, unless one is named:\n\
                     # python = \"requirements.txt\"\n"
                .into(),
        };
        if let Some(root) = self.import_root() {
            text += &format!("env.PYTHONPATH = \"{{run}}{root}:${{PYTHONPATH:-}}\"\n");
        }
        let data = Vec::from_iter(self.large_in("").iter().map(|path| quoted(path)));
        if !data.is_empty() {
            text += "# These are linked and not copied, so jobs must only read them.\n";
            text += &format!("data = [{}]\n", data.join(", "));
        }
        text += "time = \"30m\"\n";
        let job = |off: &str, script: &str| {
            let (name, command) = (job_name(script), quoted(&self.command(script)));
            format!("\n{off}[job.{name}]\n{off}command = {command}\n")
        };
        let mut entries = self.entries().into_iter();
        let first = entries.next();
        text += &first.map_or_else(|| job("# ", "train.py"), |script| job("", script));
        text += "# A run passes only if each metric appears in its output and is as expected:\n\
                 # metric.loss = { pattern = 'loss (\\S+)', max = 0.5, better = \"lower\" }\n\
                 # If the script goes on from a file that it saves, a run survives preemption and its time limit:\n\
                 # checkpoint = \"checkpoints/last.pt\"\n";
        let mut names = Vec::from_iter(first.map(job_name));
        for script in entries.take(MOST_OTHERS) {
            if !names.contains(&job_name(script)) {
                names.push(job_name(script));
                text += &job("# ", script);
            }
        }
        ProposedRecipe { text, system: None, program: first.map(str::to_owned) }
    }

    fn environment_file(&self) -> Option<&'static str> {
        ENVIRONMENT_FILES.into_iter().find(|name| self.folder.join(name).is_file())
    }

    fn read(&self, name: &str) -> String {
        let path = Some(self.folder.join(name)).filter(|path| path.is_file());
        let bytes = path.and_then(|path| files::read_bytes(&path, LARGEST_FILE).ok_or_log());
        String::from_utf8_lossy(&bytes.unwrap_or_default()).trim_start_matches('\u{feff}').into()
    }

    /// Whether the project is meant to be installed. A `pyproject.toml` may only list what it uses.
    fn is_package(&self) -> bool {
        self.folder.join("setup.py").is_file()
            || matches(r"(?m)^\s*\[?\s*build-system\b", &self.read("pyproject.toml"))
    }

    fn is_compiled_package(&self) -> bool {
        let compiles = r"(?m)^[^#\n]*(ext[_-]modules|scikit[_-]build|skbuild|mesonpy|maturin)";
        let build_files = self.read("setup.py") + "\n" + &self.read("pyproject.toml");
        // The package itself may lie in `src`, where `is_package` does not look.
        let is_below = System::Pip.build_file_in(self.folder).is_none();
        (self.has_compiled_sources && (self.is_package() || is_below))
            || matches(compiles, &build_files)
    }

    /// The folder that an installation would put on Python's path, unless the command does so.
    fn import_root(&self) -> Option<&'static str> {
        let is_in_src =
            |script: &String| self.module(script).is_some_and(|(root, _)| root == "src");
        let is_script_below = |script: &&str| script.contains('/') && self.module(script).is_none();
        match self.scripts.iter().any(is_in_src) && !self.folder.join("src/__init__.py").exists() {
            true => Some("/src"),
            false => self.entries().first().is_some_and(is_script_below).then_some(""),
        }
    }

    /// For a script in a package at the top or in `src`, that folder and the script's name as a module.
    fn module(&self, script: &str) -> Option<(&'static str, String)> {
        let within = |root: &'static str| {
            let rest = if root.is_empty() { script } else { script.strip_prefix("src/")? };
            let (package, _) = rest.split_once('/')?;
            let name = rest.strip_suffix(".py")?.trim_end_matches("/__main__").replace('/', ".");
            let is_package = self.folder.join(root).join(package).join("__init__.py").is_file();
            (is_package && name.split('.').all(shell::is_variable_name)).then_some((root, name))
        };
        within("").or_else(|| within("src"))
    }

    /// `python3` is in every environment, and also on systems that have no `python`.
    fn command(&self, script: &str) -> String {
        match self.module(script) {
            Some((_, name)) => format!("python3 -m {name}"),
            None => format!("python3 {}", shell::quote(script)),
        }
    }

    /// The scripts that may be meant to be run, the likeliest first.
    fn entries(&self) -> Vec<&str> {
        let never = super::init::regex(NEVER_ENTRIES);
        let guard = super::init::regex(r#"(?m)^if\s+__name__\s*==\s*["']__main__"#);
        let import = super::init::regex(r"(?m)^\s*(?:from|import)\s+([\w.]+)");
        let scripts = self.scripts.iter().filter(|it| is_plain(it) && !never.is_match(it));
        let texts = Vec::from_iter(scripts.map(|script| (script.as_str(), self.read(script))));
        let imports = texts.iter().flat_map(|(_, text)| import.captures_iter(text));
        let imported: std::collections::HashSet<&str> =
            imports.filter_map(|found| found.get(1)?.as_str().rsplit('.').next()).collect();
        let mut ranked = Vec::from_iter(texts.iter().filter_map(|(script, text)| {
            let (stem, depth) = (stem(script), script.matches('/').count());
            let is_named =
                |name: &&str| stem.split(['_', '-']).next() == Some(name) || stem == *name;
            let by_name = ENTRY_NAMES.iter().position(is_named).unwrap_or(ENTRY_NAMES.len());
            let (has_guard, is_imported) = (guard.is_match(text), imported.contains(stem));
            let is_likely = by_name < ENTRY_NAMES.len() || depth == 0;
            let rank = (is_imported && stem != "train", by_name, !has_guard, depth, stem.len());
            (has_guard || (is_likely && !is_imported)).then_some((rank, *script))
        }));
        ranked.sort();
        ranked.into_iter().map(|(_, script)| script).collect()
    }

    /// The large datasets in the folder `inside`, which is empty or ends in a slash.
    fn large_in(&self, inside: &str) -> Vec<String> {
        let dataset = super::init::regex(DATASET);
        let mut large = Vec::new();
        for (name, path) in children(&self.folder.join(inside)) {
            let (own, folder) = (format!("{inside}{name}"), format!("{inside}{name}/"));
            if !is_plain(&name) {
                continue;
            }
            match self.scripts.iter().any(|script| script.starts_with(&folder)) {
                true => large.extend(self.large_in(&folder)),
                false if own.split('/').any(|part| dataset.is_match(part)) => {
                    large.extend(is_large(&path).then_some(own))
                }
                false => {}
            }
        }
        large
    }
}

/// The paths of the first files of each folder, level by level, so that a dataset hides no script.
fn listing(top: &Path) -> Vec<String> {
    let (mut paths, mut level) = (Vec::new(), vec![String::new()]);
    for _ in 0..MOST_LEVELS {
        for folder in std::mem::take(&mut level).into_iter().take(MOST_FOLDERS) {
            for (name, path) in children(&top.join(&folder)) {
                if path.is_dir() {
                    level.extend((!path.is_symlink()).then(|| format!("{folder}{name}/")));
                } else {
                    paths.push(format!("{folder}{name}"));
                }
            }
        }
    }
    paths
}

/// The names and paths of what a folder holds, without what is hidden or was made by a tool.
fn children(folder: &Path) -> Vec<(String, PathBuf)> {
    let entries = fs_err::read_dir(folder).ok_or_log().into_iter().flatten().flatten();
    let is_made = |entry: &fs_err::DirEntry| {
        let marks = ["pyvenv.cfg", "conda-meta", "CMakeCache.txt", "CACHEDIR.TAG"];
        entry.file_type().is_ok_and(|kind| !kind.is_file())
            && marks.iter().any(|mark| entry.path().join(mark).exists())
    };
    let own = entries.take(MOST_FILES).filter(|entry| !is_made(entry));
    let mut own =
        Vec::from_iter(own.filter_map(|it| Some((it.file_name().into_string().ok()?, it.path()))));
    own.retain(|(name, _)| !name.starts_with('.') && name != "__pycache__");
    own.sort();
    own
}

fn is_large(path: &Path) -> bool {
    let entries = Vec::from_iter(walkdir::WalkDir::new(path).into_iter().take(LARGE_FILES + 1));
    let sizes = entries.iter().flatten().filter_map(|entry| entry.path().metadata().ok());
    entries.len() > LARGE_FILES
        || sizes.filter(|it| it.is_file()).map(|it| it.len()).sum::<u64>() > LARGE_BYTES
}

/// Whether a recipe would take `name` as it is written.
fn is_plain(name: &str) -> bool {
    !name.contains(|c: char| c.is_control() || "${}*?[".contains(c))
        && !name.starts_with(['-', '~'])
}

fn stem(script: &str) -> &str {
    script.rsplit('/').next().unwrap_or(script).trim_end_matches(".py")
}

fn job_name(script: &str) -> &str {
    let is_fit = |name: &&str| matches(r"^[A-Za-z][A-Za-z0-9_-]*$", name);
    Some(stem(script)).filter(is_fit).unwrap_or("main")
}
