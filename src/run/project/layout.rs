//! Whether a job's project comes along, and which folder that is.

use std::cell::OnceCell;
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;

use crate::diagnostic::OkOrLog;
use crate::host::files::Versioned;
use crate::host::{glob, stand_in};
use crate::job::names;
use crate::python::{Entry, KNOWN};
use crate::run::PlannedPoint;
use crate::run::compose::Composer;
use crate::run::inputs::{Input, InputKind, is_downward};
use crate::run::python::program::PythonProgram;
use crate::snapshot::{Repository, SourceListing};

/// Where a project lies. No path has a link in it.
pub struct Layout {
    /// The folder that is frozen.
    pub frozen: PathBuf,
    /// The folder in it that the run's own folder stands for.
    pub top: PathBuf,
    /// The path from there to the folder in which the command was written.
    pub start: PathBuf,
    /// The folders of earlier results, which the run does not get.
    pub results: Vec<PathBuf>,
    /// Whether the code writes any file.
    pub saves: bool,
    /// The text of `names::REPOSITORY`, once it has been asked for.
    repository: OnceCell<Option<String>>,
}

impl Layout {
    /// What stands for `path` as a place to write to, if that lies outside the run's folder and is
    /// relative, or lies in the project. The result starts from the command's folder.
    pub fn for_output(&self, path: &Path) -> Option<PathBuf> {
        let ups = path.components().filter(|part| *part == Component::ParentDir).count();
        // A rerun's command still has the path of the checkout.
        let of_checkout = |_| path.strip_prefix(stand_in::original(&self.top));
        let inner = match path.strip_prefix(&self.top).or_else(of_checkout) {
            Ok(inner) => PathBuf::from_iter(self.start.iter().map(|_| "..")).join(inner),
            Err(_) if path.is_relative() && ups > self.start.iter().count() => {
                path.file_name().unwrap_or_default().into()
            }
            Err(_) => return None,
        };
        Some(Path::new(".").join(inner).components().collect())
    }

    /// The path in the run's folder of the project's `path`.
    pub fn inner(&self, path: &Path) -> Option<PathBuf> {
        Some(path.canonicalize().ok()?.strip_prefix(&self.top).ok()?.to_owned())
    }
}

impl Composer<'_> {
    /// This is `None` for a job that gets only its inputs.
    pub(in crate::run) fn layout(&self, point: &PlannedPoint) -> Option<Rc<Layout>> {
        let program = point.python.as_ref()?;
        let mut known = self.cache.projects.borrow_mut();
        let find = || self.find_layout(point, program).map(Rc::new);
        known.layouts.entry(super::key_of(point)).or_insert_with(find).clone()
    }

    fn holds_home(&self, folder: &Path) -> bool {
        let home = self.workspace.environment.get("HOME").map(Path::new);
        folder.parent().is_none()
            || home.is_some_and(|it| it.canonicalize().unwrap_or(it.into()).starts_with(folder))
    }

    fn find_layout(&self, point: &PlannedPoint, program: &PythonProgram) -> Option<Layout> {
        let (recipe, root) = (&self.workspace.recipe, self.builder.real_root());
        let base = self.base_of_command().canonicalize().ok()?;
        if self.is_standalone || recipe.builtin_job.is_some() || self.holds_home(&root) {
            return None;
        }
        // A link in the project to a script elsewhere is the project's too.
        let is_inside = |file: &PathBuf| {
            let real = file.parent().and_then(|folder| folder.canonicalize().ok());
            real.is_some_and(|it| it.starts_with(&root))
        };
        let is_built = point.target.view.document.has("build");
        let is_own = match &program.entry {
            // A project that is built has its installed package, and lists what else its jobs need.
            Some(Entry::Script(script)) if is_built => {
                let names_source = point.job.placeholders().any(|name| name == "source");
                let is_listed = point.job.files().into_iter().any(|(key, list)| {
                    let mut found = list.iter().flat_map(|it| glob::matching(&root.join(&it.from)));
                    key != "data"
                        && found
                            .any(|it| script.canonicalize().is_ok_and(|own| own.starts_with(it)))
                });
                script.is_file() && is_inside(script) && !is_listed && !names_source
            }
            _ if is_built => false,
            Some(Entry::Inline(text)) if names_a_file(text, &base) => true,
            _ => program.runs_tests || program.code.files.iter().any(is_inside),
        };
        // Such a `before` takes what the job needs itself, and would find the names taken.
        let texts = point.job.document.strings();
        let takes_source =
            texts.iter().any(|(key, it)| *key == "before" && it.contains("{source}"));
        if !is_own || takes_source || !base.starts_with(&root) {
            return None;
        }
        let is_above = |file: &PathBuf| {
            is_inside(file) && file.canonicalize().is_ok_and(|it| !it.starts_with(&base))
        };
        let looks_up =
            program.code.shows(&KNOWN.signs.looks_up) || program.code.files.iter().any(is_above);
        let repository = || root.ancestors().find(|it| it.join(".git").exists());
        let frozen = match looks_up && recipe.text.is_empty() {
            true => repository().filter(|it| !self.holds_home(it)).unwrap_or(&root).to_owned(),
            false => root.clone(),
        };
        let top = if looks_up { frozen.clone() } else { base.clone() };
        let mut results = self.results_in(&base, program);
        if top != base {
            results.extend(self.results_in(&top, program));
        }
        Some(Layout {
            start: base.strip_prefix(&top).ok()?.to_owned(),
            frozen,
            top,
            results,
            saves: program.code.shows(&KNOWN.signs.saves),
            repository: OnceCell::new(),
        })
    }

    /// The file from which the job makes a repository of its own, if its code asks git for the commit.
    pub(in crate::run) fn repository_of(
        &self,
        point: &PlannedPoint,
        layout: &Layout,
    ) -> Option<Input> {
        let find = || {
            let program = point.python.as_ref()?;
            let in_script = program.scripts.lines().any(|it| KNOWN.scripts.asks_git.is_match(it));
            (in_script || program.code.shows(&KNOWN.signs.asks_git)).then_some(())?;
            if let Some(top) = stand_in::around(&layout.top) {
                return std::fs::read_to_string(top.join(stand_in::REPOSITORY)).ok();
            }
            let environment = self.workspace.environment;
            let found = Repository::around(&layout.top, &SourceListing::default(), environment)?;
            Versioned::json(found).ok_or_log()
        };
        let text = layout.repository.get_or_init(find).clone()?;
        Some(Input::new(PathBuf::new(), names::REPOSITORY.into(), InputKind::Own(text)))
    }

    /// A home folder is too large to copy, so a program there gets only the modules that it imports.
    pub(in crate::run) fn modules_in_home(
        &self,
        point: &PlannedPoint,
        inputs: &[Input],
    ) -> Vec<Input> {
        let is_home = |_: &_| !self.is_standalone && self.holds_home(&self.builder.real_root());
        let Some(program) = point.python.as_ref().filter(is_home) else { return Vec::new() };
        let base = self.base_of_command();
        let real_base = base.canonicalize().unwrap_or(base.to_owned());
        let input = |file: &PathBuf| {
            let to = file.strip_prefix(base).or(file.strip_prefix(&real_base)).ok()?;
            let is_new = inputs.iter().all(|it| !to.starts_with(&it.to));
            (is_new && is_downward(to))
                .then(|| Input::new(file.clone(), to.to_owned(), InputKind::Copy))
        };
        program.code.files.iter().filter_map(input).collect()
    }
}

/// Whether some text in quotes in `code` is the relative path of a file or a folder in `folder`.
fn names_a_file(code: &str, folder: &Path) -> bool {
    let mut quoted = code.split(['"', '\'']).map(|text| text.trim_start_matches("./"));
    quoted
        .any(|name| !name.is_empty() && is_downward(Path::new(name)) && folder.join(name).exists())
}
