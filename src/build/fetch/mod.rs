//! Downloaded sources: each is pinned in `sortie.lock`, and kept unchanged in a store.

mod ahead;
mod archive;
mod download;
mod lockfile;
mod origin;

use std::path::{Path, PathBuf};
use std::rc::Rc;

pub use ahead::WheelOrder;
pub use lockfile::LockFile;
pub use origin::{Origin, Remote};

use super::history::History;
use super::manifest::Manifest;
use super::outside::FileStatus;
use super::shipped::Shipped;
use super::{BuildContext, PackageNode, Software};
use crate::diagnostic::{Error, OkOrLog, Result, console};
use crate::host::{Digest, Lock, files, mark};
pub use archive::unpack;
use download::Download;
use origin::RemoteKind;

/// The folder of a download that holds the source itself, beside the manifest.
pub const CONTENTS: &str = "src";

/// A downloaded source in a store, as `sortie fetch` shows it.
#[derive(Debug, Clone, serde::Serialize)]
pub struct Fetched {
    pub name: String,
    pub from: String,
    /// The commit or the checksum.
    pub pin: String,
    /// The top of the source.
    pub path: PathBuf,
    /// False when a store already had it.
    pub fetched: bool,
}

/// Fetches and pins the sources that come from `git` or `url`.
pub struct Downloads<'a> {
    context: Rc<BuildContext<'a>>,
    /// The file is read when the first pin is asked for.
    lock_file: Option<LockFile>,
}

impl<'a> Downloads<'a> {
    pub fn new(context: &Rc<BuildContext<'a>>) -> Self {
        Self { context: Rc::clone(context), lock_file: None }
    }

    /// The folder of pip's downloads. Some are compiled, so each environment has its own.
    pub fn folder_for_pip(&self, software: &Software) -> PathBuf {
        let Software { toolchain, loaded, mpi, .. } = software;
        let modules = loaded.iter().flat_map(|loaded| &loaded.all);
        let wrappers = mpi.iter().flat_map(|mpi| &mpi.wrappers);
        let names = modules.chain(wrappers).chain([&toolchain.name, &self.context.site.name]);
        let project = self.context.recipe.root.display().to_string();
        self.context.store.source("pip", &names.fold(project, |all, name| all + " " + name))
    }

    /// Adds the sources of `nodes` that `fetched` lacks.
    pub fn fetch_nodes(
        &mut self,
        nodes: &[Rc<PackageNode>],
        renewed: impl Fn(&str) -> bool,
        fetched: &mut Vec<Fetched>,
    ) -> Result<()> {
        for node in nodes {
            let Origin::Fixed(Some(remote)) = node.origin(&self.context)? else { continue };
            if !fetched.iter().any(|it| it.name == node.name && it.from == remote.to_string()) {
                fetched.push(self.fetch(node, &remote, renewed(&node.name))?);
            }
        }
        Ok(())
    }

    /// The source's commit or checksum. A source without a pin is fetched, except in a dry run.
    pub fn pin(&mut self, node: &PackageNode, remote: &Remote) -> Result<Option<String>> {
        match self.known_pin(node, remote)? {
            Some(pin) => self.check_local_archive(node, remote, &pin).map(|()| Some(pin)),
            None if self.context.is_dry_run() => Ok(None),
            None => Ok(Some(self.fetch(node, remote, false)?.pin)),
        }
    }

    /// Refuses an archive on this machine that has been replaced since it was pinned.
    fn check_local_archive(&self, node: &PackageNode, remote: &Remote, pin: &str) -> Result<()> {
        let path = remote.local_path().filter(|_| matches!(remote.kind, RemoteKind::Archive));
        let Some((path, state)) = path.and_then(|it| Some((it, FileStatus::of(it)?))) else {
            return Ok(());
        };
        let (key, fact) = (format!("archive {}", path.display()), serde_json::json!([state, pin]));
        if self.context.history().facts.get(&key) == Some(&fact) || !path.is_file() {
            return Ok(());
        }
        let sum = Digest::of_file(path)?;
        if sum != pin {
            let error = wrong_checksum(node, remote, pin, &sum).within(&node.name);
            return Err(error.at(node.document.locate(&[remote.key()])));
        }
        if self.context.is_dry_run() {
            return Ok(());
        }
        self.context.update_history(|history| {
            history.facts.insert(key.clone(), fact.clone()).as_ref() != Some(&fact)
        })
    }

    fn known_pin(&mut self, node: &PackageNode, remote: &Remote) -> Result<Option<String>> {
        let lock_file = match &mut self.lock_file {
            Some(read) => read,
            unread => unread.insert(LockFile::read(&self.context.recipe.root)?),
        };
        Ok(remote.given_pin.clone().or(lock_file.pin(&node.name, remote)))
    }

    /// The top of the source, if this store or a colleague's has all of it.
    pub fn in_store(&self, name: &str, pin: &str) -> Option<PathBuf> {
        let mut folders = self.context.stores().map(|store| store.source(name, pin));
        Some(folders.find(|folder| Manifest::of_whole(folder).is_some())?.join(CONTENTS))
    }

    /// The top of the source, if a store has it. Some of its files may be missing.
    pub fn unchecked_source(
        &mut self,
        node: &PackageNode,
        remote: &Remote,
    ) -> Result<Option<PathBuf>> {
        let Some(pin) = self.known_pin(node, remote)? else { return Ok(None) };
        let mut tops =
            self.context.stores().map(|store| store.source(&node.name, &pin).join(CONTENTS));
        Ok(tops.find(|top| top.is_dir()))
    }

    /// Brings the source into the store. With `renew`, the pin in `sortie.lock` does not hold.
    pub fn fetch(&mut self, node: &PackageNode, remote: &Remote, renew: bool) -> Result<Fetched> {
        let (store, name) = (&self.context.store, &node.name);
        let scratch = store.source("fetching", &format!("{name} {}", remote.address));
        let lock = store.lock(&scratch, &format!("another download of {name}"))?;
        // Whoever held the lock may have pinned the source.
        if LockFile::path(&self.context.recipe.root).exists() {
            self.lock_file = None;
        }
        let known = self.known_pin(node, remote)?;
        let pin = if renew { remote.given_pin.clone() } else { known.clone() };
        let stored = pin.as_ref().and_then(|pin| self.in_store(&node.name, pin));
        let fetched = stored.is_none();
        let (pin, path) = match (pin, stored) {
            (Some(pin), Some(path)) => (pin, path),
            (pin, _) => {
                console::step("Fetching", format!("{} from {remote}", node.name));
                files::remove(&scratch)?;
                mark::create_private(&scratch)?;
                let got = self.download(node, remote, pin.as_deref(), &scratch, &lock);
                files::remove(&scratch).ok_or_log();
                got.map_err(|it| it.within(name).at(node.document.locate(&[remote.key()])))?
            }
        };
        if let Some(old) = known.filter(|old| *old != pin && renew) {
            console::step("Updated", format!("{name} from {} to {}", &old[..12], &pin[..12]));
        }
        self.record_pin(node, remote, &pin)?;
        self.context.note_source(&format!("{} {}", node.name, self.context.site.name), &path)?;
        Ok(Fetched { name: node.name.clone(), from: remote.to_string(), pin, path, fetched })
    }

    /// Returns the pin of what was downloaded, and the top of the source.
    fn download(
        &self,
        node: &PackageNode,
        remote: &Remote,
        pin: Option<&str>,
        scratch: &Path,
        lock: &Lock,
    ) -> Result<(String, PathBuf)> {
        let whole = scratch.join("whole");
        fs_err::create_dir_all(&whole)?;
        let BuildContext { environment, store, .. } = &*self.context;
        let download = Download { remote, scratch, environment, lock };
        let found = match remote.kind {
            RemoteKind::Git { .. } => {
                let commit = download.checkout(pin, &whole.join(CONTENTS))?;
                // A pin may name an annotated tag's own object.
                pin.map_or(commit, str::to_owned)
            }
            RemoteKind::Archive => {
                let file = download.archive()?;
                let sum = Digest::of_file(&file)?;
                if let Some(pin) = pin.filter(|pin| *pin != sum) {
                    return Err(wrong_checksum(node, remote, pin, &sum));
                }
                let top = archive::unpack(&file, &scratch.join("unpacked"))
                    .map_err(|error| error.within(format!("cannot unpack {}", remote.written)))?;
                fs_err::rename(top, whole.join(CONTENTS))?;
                sum
            }
        };
        let folder = store.source(&node.name, &found);
        let _alone = store.lock(&folder, &format!("another download of {}", node.name))?;
        if Manifest::of_whole(&folder).is_none() {
            Manifest::refuse_newer(&folder)?;
            crate::snapshot::make_read_only(&whole.join(CONTENTS))?;
            Manifest::new(&node.name, &folder).finish(&whole)?;
            remote.readers().restrict(&whole)?;
            files::discard(&folder)?;
            fs_err::rename(&whole, &folder)?;
        }
        Ok((found, folder.join(CONTENTS)))
    }

    /// Writes the pin to `sortie.lock`, unless the file already has it.
    pub fn record_pin(&mut self, node: &PackageNode, remote: &Remote, pin: &str) -> Result<()> {
        let is_recorded = |file: &LockFile| file.pin(&node.name, remote).as_deref() == Some(pin);
        if self.context.is_dry_run() || self.lock_file.as_ref().is_some_and(is_recorded) {
            return Ok(());
        }
        let project = &self.context.recipe.root;
        let _lock = History::lock(&self.context.store, project)?;
        let on_disk = LockFile::path(project).exists().then(|| LockFile::read(project));
        let mut file = on_disk.transpose()?.or(self.lock_file.take()).unwrap_or_default();
        let name = Some(node.name.as_str()).filter(|_| !node.is_project);
        // Another toolchain may get another of a shipped package's versions.
        let offered = name.and_then(Shipped::named).map(Shipped::versions).transpose()?;
        let is_chosen = |all: Vec<String>| {
            all.len() > 1 && node.package.version.as_ref().is_some_and(|own| all.contains(own))
        };
        let keeps_others =
            offered.is_some_and(is_chosen) || self.context.recipe.has_other_sources_of(name);
        file.set(&node.name, remote, pin, keeps_others);
        if let Err(error) = file.write(project) {
            console::warn(&error.within(format!("the source of {} is not pinned", node.name)));
        }
        self.lock_file = Some(file);
        Ok(())
    }
}

fn wrong_checksum(node: &PackageNode, remote: &Remote, expected: &str, found: &str) -> Error {
    let error = error!("{} has the wrong checksum", remote.written)
        .quoting(format!("expected sha256 {expected}\n   found sha256 {found}"));
    match remote.given_pin {
        Some(_) => error
            .at(node.document.locate(&["sha256"]))
            .hint("the file is damaged or is another one; if you trust it, correct `sha256`"),
        None => error.hint(format!(
            "it has changed since sortie.lock pinned it; if you trust it, run `sortie fetch --update {}`",
            crate::host::shell::quote(&node.name)
        )),
    }
}
