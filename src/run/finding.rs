//! Finds a project's runs wherever they were made, and those that no checkout shows any more.

use std::path::{Path, PathBuf};

use crate::build::{Store, clean};
use crate::diagnostic::text::count;
use crate::diagnostic::{OkOrLog, console};
use crate::execute;
use crate::host::Environment;
use crate::host::shell::quote_path;
use crate::record::{Checkouts, Run, Runs};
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
    let mut known: indexmap::IndexMap<PathBuf, PathBuf> = Default::default();
    for (folder, root) in pairs.chain(in_stores) {
        // A folder stays with a checkout that is still there.
        let owner = known.entry(folder).or_insert(root.clone());
        if !owner.exists() && root.exists() {
            *owner = root;
        }
    }
    known.into_iter().collect()
}

/// Names the unfinished runs of checkouts that are gone, which no `status` would list.
pub fn mention_strays(config: &Config, environment: &Environment) {
    let is_gone = |root: &Path| root.try_exists().is_ok_and(|it| !it);
    for (folder, root) in all_folders(config).iter().filter(|(_, root)| is_gone(root)) {
        let mut runs =
            Vec::from_iter(Runs::dirs_in(folder).filter_map(|it| Run::open(&it).ok_or_log()));
        if runs.iter().any(|run| run.state().is_active()) {
            execute::refresh(&mut runs, environment);
        }
        let unfinished = runs.iter().filter(|run| run.state().is_active()).count();
        if unfinished > 0 {
            console::note(format!(
                "{} is gone, and has {} in {}; `mkdir -p {3} && sortie -C {3} status` lists them",
                root.display(),
                count(unfinished, "unfinished run"),
                folder.display(),
                quote_path(root),
            ));
        }
    }
}
