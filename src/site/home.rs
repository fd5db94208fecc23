//! Tells a newcomer whose builds or runs would land in a small home folder where to put them.

use std::path::{Path, PathBuf};

use super::profile::FileSystem;
use super::{Config, Site};
use crate::diagnostic::text::count;
use crate::host::shell;
use crate::shape::Memory;

/// A few builds and the output of one large run fill a home of this size.
const SMALL_HOME: Memory = Memory::from_mebibytes(100 << 10);

impl Site {
    /// The advice, with a `config` command for each folder that lies in an unfit home.
    pub fn advice_on_home(&self, config: &Config, account: Option<&str>) -> Option<String> {
        let objection = self.file_system.get("home").filter(|_| self.is_here())?.objection()?;
        let home = Path::new(self.environment.get("HOME")?).canonicalize().ok()?;
        let folders = [
            ("store", "builds", config.store_dir(&self.name)),
            ("runs", "runs", config.runs_dir(&self.name)),
        ];
        let at_home = Vec::from_iter(folders.iter().filter(|it| real(&it.2).starts_with(&home)));
        let command = |(key, ..): &&(&str, &str, PathBuf)| {
            let system = self.file_system_for(key);
            let folder = system.map_or("FOLDER".into(), |it| it.own_folder(key, account));
            let purge = system.and_then(|it| it.purge_days);
            let remark = purge.map(|days| format!(" # purged after {}", count(days, "day")));
            let words = ["sortie", "config", "--site", &self.name, key, &folder];
            format!("\n  {}{}", shell::join(words), remark.unwrap_or_default())
        };
        let what = Vec::from_iter(at_home.iter().map(|it| it.1)).join(" and ");
        let commands = String::from_iter(at_home.iter().map(command));
        (!at_home.is_empty())
            .then(|| format!("{what} go to your home folder, {objection}; to move them:{commands}"))
    }

    fn file_system_for(&self, folder: &str) -> Option<&FileSystem> {
        let others = self.file_system.iter().filter(|(name, _)| *name != "home").map(|(_, it)| it);
        let shared = others.filter(|system| !system.node_local && !system.login_only);
        shared.min_by_key(|system| !system.suits.iter().any(|suited| suited == folder))
    }
}

impl FileSystem {
    /// A clause that says why this home is no place for builds and runs.
    fn objection(&self) -> Option<String> {
        let size = self.quota.as_ref().and_then(|quota| quota.split(',').next()?.parse().ok());
        let is_small = size.is_some_and(|size: Memory| size <= SMALL_HOME);
        let reasons = [
            self.quota
                .as_ref()
                .filter(|_| is_small)
                .map(|quota| format!("which holds only {quota}")),
            (self.login_only || self.node_local).then(|| "which compute nodes do not see".into()),
            self.unfit.clone(),
        ];
        reasons.into_iter().flatten().reduce(|one, other| format!("{one}, and {other}"))
    }

    /// A folder of the user's own in this file system, as the configuration takes it.
    fn own_folder(&self, name: &str, account: Option<&str>) -> String {
        let with = |project: &str| self.path.replace("<project>", project);
        // An account's name is the project's, or that with an ending such as `-delta-gpu`.
        let account = account.unwrap_or("PROJECT");
        let exists = Path::new(with(account).split("<user>").next().unwrap_or_default()).exists();
        let path = with(account.split('-').next().filter(|_| !exists).unwrap_or(account));
        match path.contains("<user>") || path.starts_with('$') {
            true => format!("{}/sortie/{name}", path.replace("<user>", "$USER")),
            false => format!("{path}/$USER/sortie/{name}"),
        }
    }
}

/// The nearest existing folder of `path`, without links: people often link `~/.local` to a larger disk.
fn real(path: &Path) -> PathBuf {
    path.ancestors().find_map(|folder| folder.canonicalize().ok()).unwrap_or_default()
}
