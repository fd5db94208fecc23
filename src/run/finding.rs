//! Finds a project's runs wherever they were made, and those that no checkout shows any more.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;

use crate::build::{Store, clean};
use crate::diagnostic::text::count;
use crate::diagnostic::{OkOrLog, console};
use crate::execute;
use crate::host::Environment;
use crate::record::{Checkouts, Resting, Run, Runs};
use crate::site::Config;

fn stores(config: &Config) -> impl Iterator<Item = Store> {
    config.store_dirs().into_iter().filter_map(|root| Store::new(root).ok_or_log())
}

/// The runs of the checkout at `root`. `new` is the folder in which more are about to be made.
pub fn runs_of(root: &Path, config: &Config, new: Option<&Path>) -> Runs {
    let configured = config.runs_dirs().into_iter().map(|dir| Runs::folder(root, &dir));
    let noted = stores(config).flat_map(|store| clean::runs_folders_of(&store, root));
    let mut folders: Vec<PathBuf> = configured.chain(noted).filter(|it| it.is_dir()).collect();
    folders.extend(new.map(Path::to_owned));
    Runs::of(root, &Checkouts::read_and_register(&config.state_dir(), root, &folders))
}

/// Every folder of runs that is known, with the last path of its checkout.
pub fn all_folders(config: &Config) -> Vec<(PathBuf, PathBuf)> {
    let checkouts = Checkouts::read(&config.state_dir());
    let pairs =
        checkouts.all().flat_map(|(root, all)| all.iter().map(|it| (it.clone(), root.into())));
    let in_stores = stores(config).flat_map(|store| clean::own_runs_folders(&store));
    let mut known: IndexMap<PathBuf, PathBuf> = IndexMap::new();
    for (folder, root) in pairs.chain(in_stores) {
        // A folder stays with a checkout that is still there.
        let owner = known.entry(folder).or_insert(root.clone());
        if !owner.exists() && root.exists() {
            *owner = root;
        }
    }
    known.into_iter().collect()
}

/// One checkout, and its runs.
pub struct Project {
    /// Where it was last seen. This is `None` for runs of which no list tells that.
    pub root: Option<PathBuf>,
    pub runs: Vec<Run>,
    pub resting: Resting,
}

impl Project {
    pub fn new(root: Option<PathBuf>, (runs, resting): (Vec<Run>, Resting)) -> Self {
        Self { root, runs, resting }
    }

    /// Its folder, or what else tells it from the others.
    pub fn label(&self) -> String {
        match (&self.root, self.runs.first()) {
            (Some(root), _) if is_gone(root) => format!("{} (gone)", root.display()),
            (Some(root), _) => root.display().to_string(),
            (None, run) => format!("the project {}", run.map_or("", |run| &run.record.project)),
        }
    }

    /// Brings the runs of all `projects` up to date, with as few calls as for one.
    pub fn refresh<'a>(
        projects: impl IntoIterator<Item = &'a mut Self>,
        environment: &Environment,
    ) {
        let mut projects = Vec::from_iter(projects.into_iter().map(|it| (it.runs.len(), it)));
        let mut all = Vec::from_iter(projects.iter_mut().flat_map(|(_, it)| it.runs.drain(..)));
        let mut resting = Resting::default();
        projects.iter_mut().for_each(|(_, it)| resting.extend(std::mem::take(&mut it.resting)));
        execute::refresh_unless(&resting, &mut all, environment);
        resting.enter_changes();
        let mut all = all.into_iter();
        projects.into_iter().for_each(|(length, it)| it.runs.extend(all.by_ref().take(length)));
    }
}

fn is_gone(root: &Path) -> bool {
    root.try_exists().is_ok_and(|it| !it)
}

/// `own`, and then each other project that has runs. No run is in two of them.
pub fn all_projects(own: Project, config: &Config) -> Vec<Project> {
    let checkouts = Checkouts::read(&config.state_dir());
    let mut folders: IndexMap<PathBuf, Vec<PathBuf>> =
        checkouts.all().map(|(root, _)| (root.to_owned(), checkouts.folders_of(root))).collect();
    for (folder, root) in all_folders(config) {
        folders.entry(root).or_default().push(folder);
    }
    let really = |folder: &PathBuf| folder.canonicalize().unwrap_or(folder.clone());
    let listed: HashSet<PathBuf> = folders.values().flatten().map(really).collect();
    // A home that was full or read-only has kept no list, and a folder of runs may be a whole group's.
    let is_mine = |folder: &PathBuf| {
        folder
            .metadata()
            .is_ok_and(|it| it.is_dir() && it.uid() == rustix::process::geteuid().as_raw())
    };
    let unlisted = config.runs_dirs().into_iter().flat_map(|dir| Runs::dirs_in(&dir));
    let unlisted = unlisted.filter(|folder| is_mine(folder) && !listed.contains(&really(folder)));
    folders.retain(|root, _| Some(root) != own.root.as_ref());
    folders.sort_by_cached_key(|root, _| is_gone(root));
    let known = folders.into_iter().map(|(root, folders)| {
        (Runs::in_folders(folders, checkouts.others_than(&root)), Some(root))
    });
    let identity = |run: &Run| (run.id().to_owned(), run.record.token.clone());
    let mut seen: HashSet<_> = own.runs.iter().map(identity).collect();
    let mut projects = vec![own];
    for (runs, root) in
        known.chain(unlisted.map(|it| (Runs::in_folders(vec![it], Vec::new()), None)))
    {
        let mut project = Project::new(root, runs.current());
        project.runs.retain(|run| seen.insert(identity(run)));
        projects.extend((!project.runs.is_empty()).then_some(project));
    }
    projects
}

/// Names the unfinished runs of checkouts that are gone, which no project's `status` would list.
pub fn mention_strays(config: &Config, environment: &Environment) {
    for (folder, root) in all_folders(config).iter().filter(|(_, root)| is_gone(root)) {
        let (mut runs, resting) = Runs::readable_in(folder);
        if runs.iter().any(|run| run.state().is_active()) {
            execute::refresh_unless(&resting, &mut runs, environment);
        }
        let unfinished = runs.iter().filter(|run| run.state().is_active()).count();
        if unfinished > 0 {
            console::note(format!(
                "{} is gone, and has {} in {}; `sortie status --all` lists them",
                root.display(),
                count(unfinished, "unfinished run"),
                folder.display(),
            ));
        }
    }
}
