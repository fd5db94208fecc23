//! The folders from which Python imports the project's modules. A job gets those of the
//! frozen source, ahead of any way to the checkout itself.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::Regex;

use crate::check::COMMANDS;
use crate::diagnostic::OkOrLog;
use crate::host::{Environment, Word, files, glob};
use crate::run::PlannedPoint;
use crate::run::compose::Composer;
use crate::run::project::Layout;

const SITE_PACKAGES: &str = "lib/python3*/site-packages";
/// A virtual environment has this file.
const OF_VIRTUAL: &str = "pyvenv.cfg";
const LARGEST_PATH_FILE: u64 = 1 << 20;

/// What has been found of Python's installations, for all the runs of a call.
#[derive(Default)]
pub(in crate::run) struct Installs {
    /// The editable installs under the usual prefixes, by `PATH` and by whether the job has a build.
    usual: BTreeMap<(String, bool), Vec<PathBuf>>,
    /// The editable installs under each prefix.
    folders: HashMap<PathBuf, Vec<PathBuf>>,
}

/// A folder that goes on a job's `PYTHONPATH`.
#[derive(PartialEq)]
pub(in crate::run) enum PythonFolder {
    /// A folder of the project, without links in its path.
    InSource(PathBuf),
    Elsewhere(PathBuf),
}

impl Composer<'_> {
    /// The folders that Python would search, in order, if `command` were typed in its author's folder.
    /// Any command may start Python, so those that `environment` leads to always count.
    pub(in crate::run) fn python_folders(
        &self,
        point: &PlannedPoint,
        command: &[Word],
        environment: &Environment,
    ) -> Vec<PythonFolder> {
        let (job, root) = (&point.job, self.builder.real_root());
        let is_builtin = self.workspace.recipe.builtin_job.is_some();
        if job.image().is_some() || is_builtin || command.is_empty() {
            return Vec::new();
        }
        // The source of a package that is built would hide the one that was installed.
        let is_built = point.target.view.document.has("build") || !job.needs.is_empty();
        let is_home = || environment.get("HOME").is_some_and(|it| Path::new(it).starts_with(&root));
        let in_source = |folder: &Path| {
            let real = folder.canonicalize().ok().filter(|real| real.starts_with(&root))?;
            (!is_home()).then_some(PythonFolder::InSource(real))
        };
        let python =
            command.iter().position(|it| it.as_literal().is_some_and(|it| COMMANDS.is_python(it)));
        let of_script =
            python.filter(|_| !is_built).and_then(|at| self.folder_of_script(&command[at + 1..]));
        // The job's copy of the project has the script's folder, unless `inputs` put the script elsewhere.
        let is_copied = job.inputs.is_empty() && self.layout(point).is_some();
        let first = of_script.filter(|_| !is_copied).and_then(|folder| {
            let is_elsewhere = self.options.is_ad_hoc() && !folder.starts_with(&root);
            in_source(&folder).or(is_elsewhere.then_some(PythonFolder::Elsewhere(folder)))
        });
        let searched = environment.get("PYTHONPATH").into_iter().flat_map(std::env::split_paths);
        let searched = searched.filter(|folder| folder.is_absolute());
        let has_bash = job.before.is_some() || job.after.is_some();
        let texts = has_bash.then(|| job.document.strings()).into_iter().flatten();
        let texts = texts.filter(|(key, _)| ["before", "after"].contains(key));
        let texts =
            texts.map(|(_, text)| text.to_owned()).chain(command.iter().map(Word::to_string));
        let named = texts.filter(|it| it.contains("/bin/")).flat_map(|it| prefixes_named_in(&it));
        let Installs { usual, folders: known } = &mut *self.cache.python_installs.borrow_mut();
        let mut under =
            |prefix| known.entry(prefix).or_insert_with_key(|it| editable_installs(it)).clone();
        let mut installed = Vec::from_iter(named.flat_map(&mut under));
        let key = (environment.get("PATH").unwrap_or_default().to_owned(), is_built);
        let prefixes = || usual_prefixes(environment, (!is_built).then_some(&root));
        let find = || prefixes().into_iter().flat_map(under).collect();
        installed.extend_from_slice(usual.entry(key).or_insert_with(find));
        let mut folders = Vec::from_iter(first);
        // For a rerun, the environment leads to today's checkout, and the root is a stand-in.
        let earlier = self.workspace.rerun.iter().flat_map(|it| it.import_folders(&point.point));
        let earlier = earlier.map(|inner| root.join(inner));
        for folder in earlier.chain(searched).chain(installed).filter_map(|it| in_source(&it)) {
            folders.extend((!folders.contains(&folder)).then_some(folder));
        }
        folders
    }

    /// Those of `folders` that lie in the project, by their paths from its top.
    pub(in crate::run) fn inside_project(&self, folders: &[PythonFolder]) -> Vec<PathBuf> {
        let inner = |folder: &PythonFolder| match folder {
            PythonFolder::InSource(real) => {
                Some(real.strip_prefix(self.builder.real_root()).ok()?.to_owned())
            }
            PythonFolder::Elsewhere(_) => None,
        };
        folders.iter().filter_map(inner).collect()
    }

    /// The folder of the script or the module that Python's `arguments` name.
    fn folder_of_script(&self, arguments: &[Word]) -> Option<PathBuf> {
        let (base, root) = (self.base_of_command(), &self.workspace.recipe.root);
        let mut words = arguments.iter().filter_map(Word::as_literal);
        match words.find(|word| *word == "-m" || *word == "-c" || word.ends_with(".py"))? {
            "-c" => None,
            "-m" => {
                let top = words.next()?.split('.').next()?;
                let names = [top.to_owned(), format!("{top}.py")];
                names.iter().any(|it| base.join(it).exists()).then(|| base.canonicalize().ok())?
            }
            // A script in the source itself is run where it lies.
            script if Path::new(script).starts_with(root) && !self.options.is_ad_hoc() => None,
            script => Some(base.join(script).canonicalize().ok()?.parent()?.to_owned()),
        }
    }

    /// `copy` is the job's own copy of the project and its run's folder, if it has one. That comes before
    /// the frozen source, so that what a module writes beside itself is the run's.
    pub(in crate::run) fn path_of(
        &self,
        folder: PythonFolder,
        copy: Option<(&Layout, &Path)>,
    ) -> Option<PathBuf> {
        let in_copy = |real: &Path| {
            let (layout, dir) = copy?;
            Some(dir.join(layout.inner(real)?).components().collect())
        };
        match folder {
            PythonFolder::InSource(real) if in_copy(&real).is_some() => in_copy(&real),
            PythonFolder::InSource(real) => self.builder.frozen().find_map(|frozen| {
                let inner = real.strip_prefix(&frozen.source.snapshot.root).ok()?;
                Some(frozen.path().join(inner).components().collect())
            }),
            PythonFolder::Elsewhere(path) => Some(path),
        }
    }
}

/// The environments that `text` names, as in `source /a/venv/bin/activate`.
fn prefixes_named_in(text: &str) -> Vec<PathBuf> {
    let words = text.split(|c: char| c.is_whitespace() || "'\";(&|".contains(c));
    let prefixes =
        words.filter(|word| word.starts_with('/')).filter_map(|it| it.rsplit_once("/bin/"));
    prefixes.map(|(prefix, _)| prefix.into()).collect()
}

/// The prefixes of the Python on `PATH`, and the virtual environments in `project`.
fn usual_prefixes(environment: &Environment, project: Option<&PathBuf>) -> Vec<PathBuf> {
    let found = ["python", "python3"].into_iter().filter_map(|name| environment.which(name));
    let mut prefixes: Vec<PathBuf> =
        found.filter_map(|it| Some(it.parent()?.parent()?.to_owned())).collect();
    if !prefixes.iter().any(|it| it.join(OF_VIRTUAL).exists()) {
        prefixes.extend(environment.get("HOME").map(|home| Path::new(home).join(".local")));
    }
    let inside =
        project.into_iter().flat_map(|root| [".venv", "venv", "env"].map(|it| root.join(it)));
    prefixes.extend(inside.filter(|it| it.join(OF_VIRTUAL).exists()));
    prefixes
}

/// The folders that `pip install -e` has put on the path of the Python under `prefix`.
fn editable_installs(prefix: &Path) -> Vec<PathBuf> {
    // setuptools maps each package's name to its folder, unless one folder holds them all.
    static MAPPED: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"': '(/[^']+)/[^/']+'").expect("the pattern is valid"));
    let texts = |pattern: &str| {
        let found = glob::matching(&prefix.join(SITE_PACKAGES).join(pattern)).into_iter();
        found.filter_map(|file| files::read_text(&file, LARGEST_PATH_FILE).ok_or_log())
    };
    let mut folders = Vec::new();
    for text in texts("*.pth") {
        folders.extend(text.lines().filter(|line| line.starts_with('/')).map(PathBuf::from));
    }
    for text in texts("__editable__*finder.py") {
        folders.extend(MAPPED.captures_iter(&text).map(|found| PathBuf::from(&found[1])));
    }
    folders
}
