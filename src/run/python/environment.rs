//! Which Python environment a job enters: the one that it names, the caller's, or that of a `uv.lock`.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::program::PythonProgram;
use crate::build::{BuiltPython, PythonAction, Software, split_extras};
use crate::check::COMMANDS;
use crate::diagnostic::{Error, OkOrLog, Result, console};
use crate::host::{Environment, Word};
use crate::job::{EnvironmentKind, PythonEnvironment};
use crate::run::{PlannedPoint, ProjectBuilder, Workspace};

const UV_LOCK: &str = "uv.lock";

/// What a job says about its Python, before any file is looked at.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::run) enum PythonWish<'a> {
    Nothing,
    Named(&'a str),
    /// The active environment. The command names its interpreter by a path, so no lock would count.
    Active,
    /// The active environment, or else the project's lock.
    Usual,
    /// What `uv run` would take, with these extras and groups.
    OfUv(&'a [String]),
}

/// The environment that a job enters.
pub enum ChosenPython {
    InPlace(PythonEnvironment),
    Built(Rc<BuiltPython>),
}

/// Where a job's environment comes from.
enum Choice {
    Folder(PythonEnvironment),
    /// A file, with the name by which the user knows it.
    File(String, PathBuf),
}

impl PlannedPoint {
    pub(in crate::run) fn python_wish(&self) -> PythonWish<'_> {
        let job = &self.job;
        let enters_one = || {
            let before = job.document.strings().into_iter().filter(|(key, _)| *key == "before");
            let lines = before
                .flat_map(|(_, text)| text.lines())
                .filter(|it| !it.trim_start().starts_with('#'));
            let mut words =
                lines.flat_map(|line| line.split([' ', '\t', '/', ';', '"', '\'', '&', ')']));
            words.any(|word| ["activate", "workon"].contains(&word))
        };
        let names_interpreter = |it: &PythonProgram| {
            it.starter.contains('/') && (it.launcher.is_some() || COMMANDS.is_python(&it.starter))
        };
        match (job.python.as_deref(), self.python.as_deref()) {
            _ if job.image().is_some() => PythonWish::Nothing,
            (Some("" | "none"), _) | (None, None) => PythonWish::Nothing,
            (Some(named), _) => PythonWish::Named(named),
            (None, Some(PythonProgram { of_uv: Some(uv), .. })) => PythonWish::OfUv(&uv.extras),
            _ if enters_one() => PythonWish::Nothing,
            (None, Some(program)) if names_interpreter(program) => PythonWish::Active,
            (None, Some(_)) => PythonWish::Usual,
        }
    }

    /// As `python_wish`, where a job without a command stands for any that is typed later.
    pub(in crate::run) fn python_wish_ahead(&self) -> PythonWish<'_> {
        let job = &self.job;
        let is_open = job.command.is_none() && job.python.is_none() && job.image().is_none();
        if is_open && !self.target.view.document.has("build") {
            PythonWish::Usual
        } else {
            self.python_wish()
        }
    }
}

fn in_place(prefix: &Path) -> Result<PythonEnvironment> {
    let Some(kind) = EnvironmentKind::of(prefix) else {
        return Err(error!("{} is neither a venv nor a conda environment", prefix.display())
            .hint("name the folder that holds `bin/python`, and `pyvenv.cfg` or `conda-meta`"));
    };
    if prefix.to_str().is_none_or(|it| it.contains(':')) {
        return Err(error!("{} cannot go on a search path", prefix.display())
            .hint("move it to a folder whose name is UTF-8 and has no colon"));
    }
    // The link may lead to a Python that only compute nodes have.
    if prefix.join("bin/python").symlink_metadata().is_err() {
        return Err(error!("{} has no `bin/python`", prefix.display()).hint("install Python in it"));
    }
    Ok(PythonEnvironment::new(prefix, kind))
}

/// The environment that the caller has activated. Of two, it is the one that `PATH` leads to first.
fn active(environment: &Environment) -> Option<PythonEnvironment> {
    // conda enters `base` in every shell by itself.
    let is_base = environment.get("CONDA_DEFAULT_ENV") == Some("base");
    let names = ["VIRTUAL_ENV"].into_iter().chain((!is_base).then_some("CONDA_PREFIX"));
    let prefixes =
        names.filter_map(|name| environment.get(name)).map(Path::new).filter(|it| it.is_absolute());
    let path = Vec::from_iter(std::env::split_paths(environment.get("PATH").unwrap_or_default()));
    let usable = prefixes.filter_map(|prefix| in_place(prefix).ok_or_log());
    usable.min_by_key(|it| {
        path.iter().position(|folder| folder == it.programs()).unwrap_or(usize::MAX)
    })
}

/// The `uv.lock` of the project at `root`. One above that folder must lie in the same repository.
pub fn uv_lock_of(root: &Path) -> Option<PathBuf> {
    let height = root.ancestors().position(|it| it.join(".git").exists()).unwrap_or(0);
    root.ancestors().take(height + 1).map(|it| it.join(UV_LOCK)).find(|it| it.is_file())
}

impl Workspace<'_> {
    /// The lock `file`, by its way from the recipe's folder.
    fn lock_choice(&self, file: PathBuf, extras: &[String]) -> Choice {
        let height = self.recipe.root.ancestors().position(|it| Some(it) == file.parent());
        let extras = extras.first().map(|_| format!("[{}]", extras.join(","))).unwrap_or_default();
        Choice::File("../".repeat(height.unwrap_or(0)) + UV_LOCK + &extras, file)
    }

    fn choose_python(&self, wish: PythonWish) -> Result<Option<Choice>> {
        let Self { recipe, environment, .. } = self;
        Ok(match wish {
            PythonWish::Nothing => None,
            PythonWish::Named(written) => Some(self.named_python(written)?),
            PythonWish::Active => active(environment).map(Choice::Folder),
            PythonWish::Usual => active(environment).map(Choice::Folder).or_else(|| {
                let choice = self.lock_choice(uv_lock_of(&recipe.root)?, &[]);
                if let Choice::File(name, _) = &choice {
                    console::note_once(format!(
                        "Python comes from {name}, since no environment is active; `python = \"none\"` declines that"
                    ));
                }
                Some(choice)
            }),
            PythonWish::OfUv(extras) => {
                let above = |name| recipe.root.ancestors().map(|it| it.join(name)).find(|it| it.is_file());
                match (above(UV_LOCK), above("pyproject.toml")) {
                    (Some(lock), _) => Some(self.lock_choice(lock, extras)),
                    (None, Some(project)) => {
                        return Err(error!("{} has no {UV_LOCK} for `uv run`", project.display())
                            .hint("run `uv lock` beside it"));
                    }
                    (None, None) => {
                        let beside = || in_place(&recipe.root.join(".venv")).ok();
                        active(environment).or_else(beside).map(Choice::Folder)
                    }
                }
            }
        })
    }

    fn named_python(&self, written: &str) -> Result<Choice> {
        let word = Word::parse(&split_extras(written).0.replace("{source}", "."));
        if let Some(name) = word.unset_variable(self.environment) {
            return Err(error!("`python` uses ${name}, which is not set")
                .hint("export it, or write the path out"));
        }
        let path = self.recipe.resolve_path(&word, self.environment);
        match (path.is_dir(), path.exists()) {
            (true, _) => in_place(&path).map(Choice::Folder),
            (false, true) if path.parent().is_some_and(|it| it.ends_with("bin")) => {
                Err(error!("{} is a program", path.display()).hint("name its environment's folder, above `bin`"))
            }
            (false, true) => Ok(Choice::File(written.to_owned(), path)),
            (false, false) => Err(error!("{} does not exist", path.display()).hint(
                "`python` takes a uv.lock, a requirements file, a conda environment file, or the folder of a venv or conda environment",
            )),
        }
    }
}

impl ProjectBuilder<'_> {
    /// The environment that `point` wishes for, which is built if need be.
    pub(in crate::run) fn python_for(
        &mut self,
        point: &PlannedPoint,
        wish: PythonWish,
        action: PythonAction,
    ) -> Result<Option<ChosenPython>> {
        let (required, workspace) = (point.requirements(), self.workspace);
        let placed = |error: Error| match error.location() {
            _ if wish == PythonWish::Usual => error
                .hint("to do without the lock, activate an environment or set `python = \"none\"`"),
            Some(_) => error,
            None => error.at(point
                .job
                .document
                .locate(&["python"])
                .filter(|_| point.job.python.is_some())),
        };
        if wish != PythonWish::Nothing && self.builds_pip_packages(&required)? {
            let PythonWish::Named(_) = wish else { return Ok(None) };
            return Err(placed(
                Error::new("the job has pip packages, which get an environment of their own")
                    .hint("list what they need in their `requirements`, and leave `python` out"),
            ));
        }
        Ok(match workspace.choose_python(wish) {
            // Another cluster has other folders.
            Err(error) if self.is_dry_run() && !workspace.site.is_here() => {
                console::warn(&placed(error));
                None
            }
            choice => match choice.map_err(placed)? {
                Some(Choice::Folder(entered)) => Some(ChosenPython::InPlace(entered)),
                Some(Choice::File(name, file)) => Some(ChosenPython::Built(
                    self.python_environment(&required, &name, &file, action).map_err(placed)?,
                )),
                None => None,
            },
        })
    }

    /// Builds the Python environments of `planned`, for runs that come later.
    pub fn provide_pythons(
        &mut self,
        planned: &[PlannedPoint],
        action: PythonAction,
    ) -> Result<()> {
        for point in planned {
            self.python_for(point, point.python_wish_ahead(), action)?;
        }
        Ok(())
    }
}

impl ChosenPython {
    pub(in crate::run) fn add_to(self, software: &mut Software) {
        let entered = match self {
            Self::InPlace(entered) => entered,
            Self::Built(built) => {
                software.setup.python_path.clone_from(&built.imports);
                software.python.insert(built).environment.clone()
            }
        };
        // The packages' programs come first, and one of them may be a Python that a build needed.
        if software.packages.iter().any(|package| package.prefix.join("bin/python3").exists()) {
            software.setup.put_first("PATH", entered.programs().clone());
        }
        software.setup.python = Some(entered);
    }
}
