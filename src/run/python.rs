//! The folders from which a Python command imports the project's modules. A job gets those of the
//! frozen source, ahead of any way to the checkout itself.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::Regex;

use super::Planned;
use super::compose::Composer;
use crate::check::COMMANDS;
use crate::host::{Environment, Word, files, glob};

const SITE_PACKAGES: &str = "lib/python3*/site-packages";
const LARGEST_PATH_FILE: u64 = 1 << 20;

#[derive(PartialEq)]
pub(super) enum PythonFolder {
    /// From the recipe's folder.
    InSource(PathBuf),
    Elsewhere(PathBuf),
}

impl Composer<'_> {
    /// In the order in which Python would search them, were `command` typed where its author was.
    pub(super) fn python_folders(&self, point: &Planned, command: &[Word]) -> Vec<PythonFolder> {
        let program = command.first().and_then(Word::as_literal);
        let Some(program) = program.filter(|it| COMMANDS.is_python(it)) else { return Vec::new() };
        let (environment, root) = (self.workspace.environment, self.builder.real_root());
        // The source of a package that is built would hide the one that was installed.
        let is_built = point.target.view.document.has("build") || !point.job.needs.is_empty();
        if is_built || point.job.image().is_some() {
            return Vec::new();
        }
        let is_home = environment.get("HOME").is_some_and(|it| Path::new(it).starts_with(&root));
        let in_source = |folder: &Path| {
            let inner = folder.canonicalize().ok()?.strip_prefix(&root).ok()?.to_owned();
            (!is_home).then_some(PythonFolder::InSource(inner))
        };
        let first = self.folder_of_script(&command[1..]).and_then(|folder| {
            let is_elsewhere = self.order.is_ad_hoc() && !folder.starts_with(&root);
            in_source(&folder).or(is_elsewhere.then_some(PythonFolder::Elsewhere(folder)))
        });
        let searched = environment.get("PYTHONPATH").into_iter().flat_map(std::env::split_paths);
        let searched = searched.map(|folder| self.workspace.folder.join(folder));
        let mut installs = self.editable_installs.borrow_mut();
        let installed = (installs.entry(program.to_owned()))
            .or_insert_with(|| editable_installs(program, environment));
        let mut folders = Vec::from_iter(first);
        for folder in searched.chain(installed.iter().cloned()).filter_map(|it| in_source(&it)) {
            folders.extend((!folders.contains(&folder)).then_some(folder));
        }
        folders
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
            script if Path::new(script).starts_with(root) && !self.order.is_ad_hoc() => None,
            script => Some(base.join(script).canonicalize().ok()?.parent()?.to_owned()),
        }
    }

    pub(super) fn path_of(&self, folder: PythonFolder) -> Option<PathBuf> {
        match folder {
            PythonFolder::InSource(inner) => {
                Some(self.project_source()?.path().join(inner).components().collect())
            }
            PythonFolder::Elsewhere(path) => Some(path),
        }
    }
}

/// The folders that `pip install -e` has put on the path of the Python `program`.
fn editable_installs(program: &str, environment: &Environment) -> Vec<PathBuf> {
    // setuptools maps each package's name to its folder, unless one folder holds them all.
    static MAPPED: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"': '(/[^']+)/[^/']+'").expect("the pattern is valid"));
    let prefix = environment.which(program).and_then(|it| Some(it.parent()?.parent()?.to_owned()));
    let is_virtual = prefix.as_ref().is_some_and(|it| it.join("pyvenv.cfg").exists());
    let of_user = environment.get("HOME").filter(|_| !is_virtual);
    let mut folders = Vec::new();
    for top in prefix.into_iter().chain(of_user.map(|home| Path::new(home).join(".local"))) {
        let texts = |pattern: &str| {
            let found = glob::matching(&top.join(SITE_PACKAGES).join(pattern)).into_iter();
            found.filter_map(|file| files::read_text(&file, LARGEST_PATH_FILE).ok())
        };
        for text in texts("*.pth") {
            folders.extend(text.lines().filter(|line| line.starts_with('/')).map(PathBuf::from));
        }
        for text in texts("__editable__*finder.py") {
            folders.extend(MAPPED.captures_iter(&text).map(|found| PathBuf::from(&found[1])));
        }
    }
    folders
}
