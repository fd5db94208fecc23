//! Finds a file's libraries in the order of glibc's loader, `ld.so(8)`, without running anything.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::cache::Cache;
use super::elf::{self, Elf, Linkage};
use super::knowledge::KNOWLEDGE;
use super::root::Root;
use super::span::Source;
use crate::diagnostic::{Error, Result, keywords};
use crate::host::{Environment, files};

const MOST_LIBRARIES: usize = 4096;
const HWCAPS: &str = "glibc-hwcaps";

keywords! {
    /// What led the loader to a library.
    pub enum Via as "search step" {
        Path = "path",
        Rpath = "RPATH",
        LibraryPath = "LD_LIBRARY_PATH",
        Runpath = "RUNPATH",
        System = "system",
    }
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Library {
    /// As it is asked for.
    pub name: String,
    /// As seen from inside the root. `None` when the loader would fail on it.
    pub path: Option<PathBuf>,
    pub via: Option<Via>,
    /// The first file that asks for it.
    pub needed_by: PathBuf,
    /// Why the file that the loader would take is of no use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub damage: Option<String>,
}

impl Library {
    /// Not here, and of a kind that only nodes with a GPU have.
    pub fn awaits_driver(&self) -> bool {
        self.path.is_none()
            && self.damage.is_none()
            && KNOWLEDGE.driver_libraries.contains(&self.name)
    }
}

/// A file in the process.
#[derive(Default)]
pub(super) struct Loaded {
    pub path: PathBuf,
    pub linkage: Linkage,
    /// The names under which it has been asked for.
    pub names: Vec<String>,
    identity: (u64, u64),
    /// The value of `$ORIGIN`.
    origin: PathBuf,
    /// The file that first asked for it.
    parent: usize,
}

impl Loaded {
    pub fn answers_to(&self, name: &str) -> bool {
        self.linkage.soname.as_deref() == Some(name) || self.names.iter().any(|own| own == name)
    }
}

pub(super) struct Process {
    /// The file itself, then its libraries in the order of loading.
    pub files: Vec<Loaded>,
    pub libraries: Vec<Library>,
}

/// The setting in which a file is loaded.
pub struct Loader<'a> {
    environment: &'a Environment,
    pub(super) root: Root,
    folder: PathBuf,
}

impl<'a> Loader<'a> {
    /// `root` is `/` or an unpacked image; all other paths are as seen from inside it. Relative
    /// paths start at the environment's `PWD` in an image, and at the working folder otherwise.
    pub fn new(root: &Path, environment: &'a Environment) -> Self {
        let folder = match root == Path::new("/") {
            true => std::env::current_dir().ok(),
            false => environment.get("PWD").map(PathBuf::from),
        };
        let folder = folder.unwrap_or_else(|| "/".into());
        Self { environment, root: Root(root.to_owned()), folder }
    }

    /// The libraries that `path` loads, directly or not, in the loader's order. Reads only headers.
    pub fn libraries(&self, path: &Path) -> Result<Vec<Library>> {
        Ok(self.inspect_linking(path)?.libraries)
    }

    pub(super) fn absolute(&self, path: &Path) -> PathBuf {
        self.folder.join(path).components().collect()
    }

    /// Opens a regular file only: a pipe would wait for ever.
    pub(super) fn open(&self, path: &Path) -> Result<(Source, (u64, u64))> {
        let reached = self.root.reach(path).ok_or_else(|| Error::new("there is no such file"))?;
        let metadata = std::fs::metadata(&reached)?;
        if !metadata.is_file() {
            let what = if metadata.is_dir() { "a folder" } else { "not a regular file" };
            return Err(Error::new(format!("it is {what}")));
        }
        Ok((Source::new(std::fs::File::open(reached)?)?, (metadata.dev(), metadata.ino())))
    }

    pub(super) fn load(&self, path: &Path, elf: &Elf, identity: (u64, u64)) -> Result<Process> {
        let linkage = elf.linkage()?;
        // The kernel tells a program its real path; a library keeps the one it was opened by.
        let real = self.root.real(path).filter(|_| linkage.is_program);
        let origin = folder_of(real.as_deref().unwrap_or(path));
        let first =
            Loaded { path: path.into(), linkage, names: Vec::new(), identity, origin, parent: 0 };
        self.search(first, elf.machine())
    }

    /// The process of a program of this machine that needs `names` and nothing else.
    pub(super) fn load_named(&self, names: &[String]) -> Result<Process> {
        let linkage = Linkage { needed: names.into(), ..Linkage::default() };
        self.search(Loaded { linkage, ..Loaded::default() }, std::env::consts::ARCH.into())
    }

    fn search(&self, first: Loaded, machine: String) -> Result<Process> {
        let search = Search {
            loader: self,
            machine,
            prefix: system_prefix(first.linkage.interpreter.as_deref()),
            cache: OnceCell::new(),
            folders: RefCell::default(),
        };
        search.run(first)
    }
}

/// A loader outside the system's folders, as in a Gentoo prefix or Nix, has its own libraries.
fn system_prefix(interpreter: Option<&str>) -> PathBuf {
    let prefix = interpreter.and_then(|path| Path::new(path).parent()?.parent());
    let is_own = |prefix: &&Path| {
        prefix.is_absolute() && !["/usr", "/lib", "/usr/lib"].map(Path::new).contains(prefix)
    };
    prefix.filter(is_own).unwrap_or(Path::new("/")).into()
}

fn folder_of(path: &Path) -> PathBuf {
    path.parent().unwrap_or(path).into()
}

struct Search<'a> {
    loader: &'a Loader<'a>,
    machine: String,
    prefix: PathBuf,
    cache: OnceCell<Cache>,
    /// For each folder, those of it and its subfolders that exist: a failed look-up is slow on a
    /// parallel file system.
    folders: RefCell<HashMap<PathBuf, Vec<PathBuf>>>,
}

impl Search<'_> {
    fn run(&self, first: Loaded) -> Result<Process> {
        let interpreter = first.linkage.interpreter.clone();
        let is_dynamic = interpreter.is_some() || !first.linkage.needed.is_empty();
        let mut process = Process { files: vec![first], libraries: Vec::new() };
        if let Some(interpreter) = interpreter {
            self.add(&mut process, &interpreter, 0);
        }
        let loader_entries = process.libraries.len();
        for name in self.preloaded().iter().filter(|_| is_dynamic) {
            self.add(&mut process, name, 0);
            // The loader goes on without a preload that it cannot find.
            process.libraries.pop_if(|library| library.name == *name && library.path.is_none());
        }
        let mut next = 0;
        while let Some(file) = process.files.get(next) {
            for name in file.linkage.needed.clone() {
                self.add(&mut process, &name, next);
            }
            if process.libraries.len() > MOST_LIBRARIES {
                return Err(Error::new(format!("it loads more than {MOST_LIBRARIES} libraries")));
            }
            next += 1;
        }
        process.libraries.rotate_left(loader_entries);
        Ok(process)
    }

    fn preloaded(&self) -> Vec<String> {
        let list = self.loader.root.reach(&self.prefix.join("etc/ld.so.preload"));
        let listed = list.and_then(|list| files::read_text(&list, 1 << 20).ok());
        let named = self.loader.environment.get("LD_PRELOAD");
        let names = named.into_iter().chain(listed.as_deref());
        let names = names.flat_map(|names| names.split([':', ' ', '\t', '\n']));
        names.filter(|name| !name.is_empty()).map(String::from).collect()
    }

    fn add(&self, process: &mut Process, name: &str, parent: usize) {
        let Process { files, libraries } = process;
        if files.iter().any(|file| file.answers_to(name))
            || libraries.iter().any(|library| library.name == name)
        {
            return;
        }
        let needed_by = files[parent].path.clone();
        let mut library =
            Library { name: name.into(), path: None, via: None, needed_by, damage: None };
        match self.find(name, files, parent) {
            Some((via, Ok(mut found))) => {
                if let Some(same) = files.iter_mut().find(|file| file.identity == found.identity) {
                    return same.names.push(name.into());
                }
                (library.path, library.via) = (Some(found.path.clone()), Some(via));
                (found.names, found.parent) = (vec![name.into()], parent);
                files.push(found);
            }
            Some((_, Err(damage))) => library.damage = Some(damage.message().into()),
            None => {}
        }
        libraries.push(library);
    }

    fn find(&self, name: &str, files: &[Loaded], asker: usize) -> Option<(Via, Result<Loaded>)> {
        let file = &files[asker];
        if name.contains('/') {
            let found = self.expand(name, file).iter().find_map(|path| self.try_file(path));
            return Some((Via::Path, found?));
        }
        let along = |via, list: Option<&str>, owner: &Loaded| {
            let separators: &[char] = if via == Via::LibraryPath { &[':', ';'] } else { &[':'] };
            let entries = list.filter(|list| !list.is_empty())?.split(separators);
            let mut folders = entries.flat_map(|entry| self.expand(entry, owner));
            Some((via, folders.find_map(|folder| self.try_folder(&folder, name))?))
        };
        // RPATH is handed down to the libraries that a file loads. RUNPATH is not, and ends that.
        let ancestors =
            std::iter::successors(Some(asker), |&at| (at > 0).then(|| files[at].parent));
        ancestors
            .filter(|_| file.linkage.runpath.is_none())
            .find_map(|at| along(Via::Rpath, files[at].linkage.rpath.as_deref(), &files[at]))
            .or_else(|| {
                along(Via::LibraryPath, self.loader.environment.get("LD_LIBRARY_PATH"), &files[0])
            })
            .or_else(|| along(Via::Runpath, file.linkage.runpath.as_deref(), file))
            .or_else(|| Some((Via::System, self.in_system(name, &file.linkage)?)))
    }

    fn in_system(&self, name: &str, asker: &Linkage) -> Option<Result<Loaded>> {
        let folders = self.library_folders().map(|lib| [format!("usr/{lib}"), lib]);
        let folders: Vec<PathBuf> = folders
            .iter()
            .flat_map(|[usr, lib]| [lib, usr])
            .map(|to| self.prefix.join(to))
            .collect();
        let cache = self.cache.get_or_init(|| {
            let path = self.loader.root.reach(&self.prefix.join("etc/ld.so.cache"));
            path.map(|path| Cache::read(&path)).unwrap_or_default()
        });
        let mut listed = cache.paths(name);
        listed.retain(|path| self.preference(path).is_some());
        listed.sort_by_key(|path| self.preference(path));
        if asker.shuns_system_folders {
            listed.retain(|path| !folders.iter().any(|folder| path.starts_with(folder)));
        }
        listed.iter().find_map(|path| self.try_file(path)).or_else(|| {
            let mut folders = folders.iter().filter(|_| !asker.shuns_system_folders);
            folders.find_map(|folder| self.try_folder(folder, name))
        })
    }

    /// Which of these the loader was built with depends on the distribution.
    fn library_folders(&self) -> [String; 3] {
        let machine = self.machine.replace("ppc", "powerpc");
        [format!("lib/{machine}-linux-gnu"), "lib64".into(), "lib".into()]
    }

    /// The subfolders for this machine's CPU, best first.
    fn hwcaps(&self) -> &'static [&'static str] {
        #[cfg(target_arch = "x86_64")]
        if self.machine == "x86_64" {
            let lacks = [
                !is_x86_feature_detected!("avx512vl"),
                !is_x86_feature_detected!("avx2"),
                !is_x86_feature_detected!("sse4.2"),
            ];
            let skipped = lacks.into_iter().filter(|&lacks| lacks).count();
            return &["x86-64-v4", "x86-64-v3", "x86-64-v2"][skipped..];
        }
        &[]
    }

    /// Lower is better; `None` for a variant that this CPU cannot run.
    fn preference(&self, path: &Path) -> Option<usize> {
        match path.iter().skip_while(|part| *part != HWCAPS).nth(1) {
            Some(level) => self.hwcaps().iter().position(|known| level == *known),
            None => Some(usize::MAX),
        }
    }

    /// The paths that an entry of a search path may mean.
    fn expand(&self, entry: &str, owner: &Loaded) -> Vec<PathBuf> {
        let put = |text: &str, name: &str, value: &str| {
            text.replace(&format!("${{{name}}}"), value).replace(&format!("${name}"), value)
        };
        let entry = put(entry, "PLATFORM", &self.machine);
        let mut entries = self.library_folders().map(|lib| put(&entry, "LIB", &lib)).to_vec();
        entries.dedup();
        let origin = owner.origin.to_string_lossy();
        let path = |entry: &String| self.loader.absolute(put(entry, "ORIGIN", &origin).as_ref());
        entries.iter().map(path).collect()
    }

    fn try_folder(&self, folder: &Path, name: &str) -> Option<Result<Loaded>> {
        let exists = |path: &PathBuf| self.loader.root.reach(path).is_some_and(|at| at.is_dir());
        let mut known = self.folders.borrow_mut();
        let folders = known.entry(folder.into()).or_insert_with(|| {
            let variants = self.hwcaps().iter().map(|level| folder.join(HWCAPS).join(level));
            let variants = variants.take(if exists(&folder.join(HWCAPS)) { usize::MAX } else { 0 });
            variants.chain([folder.into()]).filter(exists).collect()
        });
        folders.iter().find_map(|folder| self.try_file(&folder.join(name)))
    }

    /// The loader passes over a file for another machine, and stops at one that is damaged.
    fn try_file(&self, path: &Path) -> Option<Result<Loaded>> {
        let (source, identity) = self.loader.open(path).ok()?;
        let start = source.whole().head(elf::READABLE.len() as u64).ok()?;
        if start.starts_with(elf::MAGIC) && start != elf::READABLE {
            return None;
        }
        let linkage = match Elf::new(source.whole()) {
            Ok(elf) if elf.machine() != self.machine => return None,
            elf => elf.and_then(|elf| elf.linkage()),
        };
        let linkage =
            linkage.map_err(|error| error.within(format!("{} is damaged", path.display())));
        Some(linkage.map(|linkage| Loaded {
            path: path.into(),
            linkage,
            names: Vec::new(),
            identity,
            origin: folder_of(path),
            parent: 0,
        }))
    }
}
