//! Notes each read and write of a build, and refuses a write in the checkout.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::{BuildFolders, PathId, PathKind, Recorder, Role, Tracee};
use crate::build::outside::{FileStatus, PathUse};
use crate::snapshot::{Repository, key_of};
use crate::trace::Access;

/// This many entries of `Recording::above_copy` are enough for a hint.
const MOST_ABOVE: usize = 1000;

impl Recorder<'_> {
    fn real_folder(&mut self, folder: &Path) -> PathBuf {
        if let Some(real) = self.real_folders.get(folder) {
            return real.clone();
        }
        match (folder.canonicalize(), folder.parent()) {
            (Ok(real), _) => self.real_folders.entry(folder.to_owned()).or_insert(real).clone(),
            (Err(_), Some(above)) => match folder.file_name() {
                Some(name) => self.real_folder(above).join(name),
                None => self.real_folder(above).parent().unwrap_or(above).to_owned(),
            },
            (Err(_), None) => folder.to_owned(),
        }
    }

    /// `path` without links in its folders and, if it `follows`, in its last part.
    fn real(&mut self, path: &Path, follows: bool) -> PathBuf {
        let Some((folder, name)) = path.parent().zip(path.file_name()) else {
            return self.real_folder(path);
        };
        let real = self.real_folder(folder).join(name);
        if follows && real.is_symlink() { real.canonicalize().unwrap_or(real) } else { real }
    }

    fn place_of(&mut self, real: &Path) -> PathKind {
        let BuildFolders { tree, prefix, stores, .. } = &self.folders;
        match real.strip_prefix(tree).map(key_of) {
            // The copy of a repository counts as one file.
            Ok(key) if key.starts_with(&format!("{}/", self.repository)) => {
                self.intern(self.repository.clone())
            }
            Ok(key) if matches!(key.split('/').next(), Some("work" | "source")) => self.intern(key),
            _ if real.starts_with(prefix) => PathKind::Prefix,
            _ if stores.iter().any(|store| real.starts_with(store)) => PathKind::Unimportant,
            _ if key_of(real).contains("/.git/objects/")
                || !crate::build::outside::can_be_input(real) =>
            {
                PathKind::Unimportant
            }
            _ => PathKind::Outside,
        }
    }

    fn intern(&mut self, key: String) -> PathKind {
        PathKind::Tree(self.recording.trace.paths.insert_full(key).0)
    }

    pub(super) fn look_up(&mut self, path: &Path) -> (PathKind, Option<FileStatus>) {
        // A file that was absent may have been written since, under any of its names.
        match self.known.get(path) {
            Some((PathKind::Tree(id), None)) if self.written.contains(id) => {}
            Some(known) => return *known,
            None => {}
        }
        let real = self.real(path, true);
        let place = self.place_of(&real);
        let is_important = !matches!(place, PathKind::Prefix | PathKind::Unimportant);
        let found = (place, is_important.then(|| FileStatus::of(&real)).flatten());
        if matches!(place, PathKind::Unimportant) && self.recording.above_copy.len() < MOST_ABOVE {
            let tops = self.folders.tree.ancestors().zip(1..=3);
            let mut inside =
                tops.filter_map(|(top, levels)| Some((levels, real.strip_prefix(top).ok()?)));
            let above = inside.next().filter(|_| !real.ends_with(".git") && !real.exists());
            self.recording.above_copy.extend(above.map(|(levels, path)| (levels, path.to_owned())));
        }
        self.known.insert(path.to_owned(), found);
        found
    }

    pub(super) fn read(&mut self, process: Tracee, access: Access, path: &Path) {
        let (role, (place, found)) = (process.role, self.look_up(path));
        if let (PathKind::Tree(id), Some(_), Access::Read, true) =
            (place, found, access, process.is_make)
        {
            self.recording.makefiles.insert(id);
        }
        let is_source_of_task = matches!((role, place), (Role::Task(_), PathKind::Tree(id))
            if !self.written.contains(&id) && !self.written_earlier.contains(&id));
        match (place, found) {
            (PathKind::Tree(id), found)
                if process.is_version_control && !self.is_repository(id) =>
            {
                let is_its_own = self.recording.trace.paths[id].contains("/.git");
                if found.is_some_and(|it| !it.is_folder) && !is_its_own {
                    let state = format!("{}/{}", self.folders.copy, Repository::STATE);
                    let id = self.recording.trace.paths.insert_full(state).0;
                    self.accesses(role).map(|did| did.reads.insert(id));
                }
            }
            (PathKind::Tree(id), None) => {
                self.recording.trace.absent.insert(id);
                if let (Role::Task(index), Access::Read) = (role, access) {
                    self.tasks[index].missed.extend(self.expected.get(&id));
                }
            }
            (PathKind::Tree(id), Some(_)) if process.is_make && access == Access::List => {
                self.recording.trace.tool.listed.insert(id);
            }
            (PathKind::Tree(id), Some(found)) => match (access, self.accesses(role)) {
                (Access::List, Some(did)) => drop(did.listed.insert(id)),
                (Access::Read, Some(did)) if !found.is_folder || process.is_version_control => {
                    did.reads.extend([id])
                }
                // A command may act on the size or the rights of a source.
                (_, Some(did)) if is_source_of_task && !found.is_folder => did.reads.extend([id]),
                _ => drop(self.recording.trace.probed.insert(id)),
            },
            (PathKind::Outside, found) => match self.written_outside.get(path).copied() {
                Some(writer) if writer != role && access == Access::Read => {
                    let id = self.recording.trace.paths.insert_full(key_of(path)).0;
                    self.accesses(writer).map(|did| did.writes.insert(id));
                    self.accesses(role).map(|did| did.reads.insert(id));
                }
                Some(_) => {}
                None => {
                    let reader = self.sole_readers.entry(path.to_owned()).or_insert(Some(role));
                    reader.take_if(|first| *first != role);
                    let seen = self.recording.outside.entry(path.to_owned());
                    let seen = seen.or_insert(PathUse { first: found, ..PathUse::default() });
                    seen.is_read |= access == Access::Read;
                    seen.is_read_by_make |= access == Access::Read && process.is_make;
                    seen.is_listed |= access == Access::List && !process.is_make;
                    seen.is_listed_by_make |= access == Access::List && process.is_make;
                }
            },
            (PathKind::Prefix | PathKind::Unimportant, _) => {}
        }
    }

    fn is_repository(&self, id: PathId) -> bool {
        self.recording.trace.paths[id] == self.repository
    }

    /// Returns whether the write is allowed.
    pub(super) fn write(&mut self, process: Tracee, access: Access, path: &Path) -> bool {
        let is_of_name = matches!(access, Access::Replace | Access::Alter | Access::MakeFolder);
        let real = self.real(path, !is_of_name);
        let is_in = |folders: &[PathBuf]| folders.iter().any(|folder| real.starts_with(folder));
        if is_in(&self.folders.guarded) && !is_in(&self.folders.unguarded) {
            // `mkdir -p` tries each folder of a path, and Python writes caches wherever it can.
            let is_harmless = real.is_dir() || key_of(&real).contains("/__pycache__");
            self.recording.refused =
                self.recording.refused.take().or((!is_harmless).then_some(real.clone()));
            return self.folders.unguarded.iter().any(|inner| inner.starts_with(&real));
        }
        if access == Access::Update {
            self.read(process, Access::Read, path);
        }
        // A link or a folder that comes or goes changes what other paths lead to.
        if is_of_name {
            for top in [path, &real] {
                forget_under(&mut self.known, top);
                forget_under(&mut self.real_folders, top);
            }
        }
        match (self.place_of(&real), process.role) {
            (PathKind::Prefix, Role::Task(index)) => self.tasks[index].uses_prefix = true,
            (PathKind::Tree(id), _) if self.is_repository(id) => {}
            (PathKind::Tree(id), Role::Task(index)) if access == Access::MakeFolder => {
                self.tasks[index].folders.insert(id);
            }
            (PathKind::Tree(_), _) if matches!(access, Access::Alter | Access::MakeFolder) => {}
            (PathKind::Tree(id), role) => {
                if self.written.insert(id)
                    && matches!(access, Access::Append | Access::Update)
                    && real.exists()
                {
                    self.recording.extended.insert(id);
                }
                match self.accesses(role).filter(|_| role != Role::Ninja) {
                    Some(did) => did.writes.insert(id),
                    None => self.recording.trace.bookkeeping.insert(id),
                };
            }
            // A folder outside the tree counts as written only if the build makes it.
            (PathKind::Outside, _) if real.is_dir() => {}
            (PathKind::Outside, role) => {
                self.written_outside.extend([(path.to_owned(), role), (real, role)]);
            }
            (PathKind::Prefix | PathKind::Unimportant, _) => {}
        }
        true
    }
}

fn forget_under<T>(map: &mut BTreeMap<PathBuf, T>, top: &Path) {
    let from = map.range(top.to_owned()..).map(|(path, _)| path);
    let inside: Vec<PathBuf> = from.take_while(|path| path.starts_with(top)).cloned().collect();
    inside.iter().for_each(|path| drop(map.remove(path)));
}
