//! Finds a file's libraries in the order of glibc's loader, `ld.so(8)`, without running anything.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::cache::LoaderCache;
use super::elf::{self, Elf, LinkInfo};
use super::{names::KNOWN_NAMES, span::FileReader};
use crate::diagnostic::{OkOrLog, Result, keywords};
use crate::host::{Environment, Sorting, files};

const MOST_LIBRARIES: usize = 4096;
const HWCAPS: &str = "glibc-hwcaps";

keywords! {
    /// The step of the loader's search that found a library.
    pub enum SearchStep as "search step" {
        Path = "path",
        Rpath = "RPATH",
        LibraryPath = "LD_LIBRARY_PATH",
        Runpath = "RUNPATH",
        System = "system",
    }
}

/// A shared library that a binary needs, and where the loader finds it.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Library {
    /// The name under which it is requested.
    pub name: String,
    /// The path is `None` when the loader would fail to load the library.
    pub path: Option<PathBuf>,
    pub via: Option<SearchStep>,
    /// The first file that asks for it.
    pub needed_by: PathBuf,
    /// Why the file that the loader would take is of no use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub damage: Option<String>,
}

impl Library {
    /// Whether the library is absent here and belongs to a GPU's driver, which only GPU nodes have.
    pub fn needs_gpu_driver(&self) -> bool {
        self.path.is_none()
            && self.damage.is_none()
            && KNOWN_NAMES.driver_libraries.contains(&self.name)
    }
}

/// An ELF file that the loader maps into the process.
#[derive(Default)]
pub(super) struct LoadedFile {
    pub path: PathBuf,
    pub linkage: LinkInfo,
    /// The names under which it has been asked for.
    pub names: Vec<String>,
    identity: (u64, u64),
    /// The value of `$ORIGIN`.
    origin: PathBuf,
    /// The index of the file that first asked for it.
    parent: usize,
}

impl LoadedFile {
    pub fn has_name(&self, name: &str) -> bool {
        self.linkage.soname.as_deref() == Some(name) || self.names.iter().any(|own| own == name)
    }
}

/// All that the loader would load, or fail to load, for one file.
pub(super) struct LoadedFiles {
    /// The file itself, then its libraries in the order of loading.
    pub files: Vec<LoadedFile>,
    pub libraries: Vec<Library>,
}

/// Simulates the dynamic loader, with a given environment and this process's working folder.
pub struct Loader<'a> {
    pub(super) environment: &'a Environment,
    /// The files that callers name are taken to lie under this, which is `/` except in a fuzz target.
    pub root: PathBuf,
    folder: PathBuf,
}

impl<'a> Loader<'a> {
    pub fn new(environment: &'a Environment) -> Self {
        let folder = std::env::current_dir().ok_or_log().unwrap_or_else(|| "/".into());
        Self { environment, root: "/".into(), folder }
    }

    /// The libraries that `path` loads, directly or not, in the loader's order. Reads only headers.
    pub fn libraries(&self, path: &Path) -> Result<Vec<Library>> {
        Ok(self.inspect_linking(path)?.libraries)
    }

    pub(super) fn absolute(&self, path: &Path) -> PathBuf {
        self.root.components().chain(self.folder.join(path).components().skip(1)).collect()
    }

    pub(super) fn load(&self, path: &Path, elf: &Elf, identity: (u64, u64)) -> Result<LoadedFiles> {
        let linkage = elf.linkage()?;
        // The kernel tells a program its real path; a library keeps the one it was opened by.
        let real = path.canonicalize().ok().filter(|_| linkage.is_program);
        let origin = folder_of(real.as_deref().unwrap_or(path));
        let first =
            LoadedFile { path: path.into(), linkage, identity, origin, ..LoadedFile::default() };
        self.search(first, elf.machine())
    }

    /// Loads an imagined program for this machine that needs `names` and nothing else.
    pub(super) fn load_named(&self, names: &[String]) -> Result<LoadedFiles> {
        let linkage = LinkInfo { needed: names.into(), ..LinkInfo::default() };
        self.search(LoadedFile { linkage, ..LoadedFile::default() }, std::env::consts::ARCH.into())
    }

    fn search(&self, first: LoadedFile, machine: String) -> Result<LoadedFiles> {
        let search = LibrarySearch {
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

struct LibrarySearch<'a> {
    loader: &'a Loader<'a>,
    machine: String,
    prefix: PathBuf,
    cache: OnceCell<LoaderCache>,
    /// For each folder, which of it and its hwcaps subfolders exist. They are remembered because a
    /// failed look-up is slow on a parallel file system.
    folders: RefCell<HashMap<PathBuf, Vec<PathBuf>>>,
}

impl LibrarySearch<'_> {
    fn run(&self, first: LoadedFile) -> Result<LoadedFiles> {
        let interpreter = first.linkage.interpreter.clone();
        let is_dynamic = interpreter.is_some() || !first.linkage.needed.is_empty();
        let mut process = LoadedFiles { files: vec![first], libraries: Vec::new() };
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
                return Err(error!("it loads more than {MOST_LIBRARIES} libraries"));
            }
            next += 1;
        }
        process.libraries.rotate_left(loader_entries);
        Ok(process)
    }

    fn preloaded(&self) -> Vec<String> {
        let listed = files::read_text(&self.prefix.join("etc/ld.so.preload"), 1 << 20).ok();
        let named = self.loader.environment.get("LD_PRELOAD");
        let names = named.into_iter().chain(listed.as_deref());
        let names = names.flat_map(|names| names.split([':', ' ', '\t', '\n']));
        names.filter(|name| !name.is_empty()).map(String::from).collect()
    }

    fn add(&self, process: &mut LoadedFiles, name: &str, parent: usize) {
        let LoadedFiles { files, libraries } = process;
        if files.iter().any(|file| file.has_name(name))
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

    fn find(
        &self,
        name: &str,
        files: &[LoadedFile],
        requester: usize,
    ) -> Option<(SearchStep, Result<LoadedFile>)> {
        let file = &files[requester];
        if name.contains('/') {
            let found = self.expand(name, file).iter().find_map(|path| self.try_file(path));
            return Some((SearchStep::Path, found?));
        }
        let along = |via, list: Option<&str>, owner: &LoadedFile| {
            let separators: &[char] =
                if via == SearchStep::LibraryPath { &[':', ';'] } else { &[':'] };
            let entries = list.filter(|list| !list.is_empty())?.split(separators);
            let mut folders = entries.flat_map(|entry| self.expand(entry, owner));
            Some((via, folders.find_map(|folder| self.try_folder(&folder, name))?))
        };
        // A file's libraries inherit its RPATH but not its RUNPATH. A file with a RUNPATH ignores all
        // RPATHs.
        let ancestors =
            std::iter::successors(Some(requester), |&at| (at > 0).then(|| files[at].parent));
        ancestors
            .filter(|_| file.linkage.runpath.is_none())
            .find_map(|at| along(SearchStep::Rpath, files[at].linkage.rpath.as_deref(), &files[at]))
            .or_else(|| {
                along(
                    SearchStep::LibraryPath,
                    self.loader.environment.get("LD_LIBRARY_PATH"),
                    &files[0],
                )
            })
            .or_else(|| along(SearchStep::Runpath, file.linkage.runpath.as_deref(), file))
            .or_else(|| Some((SearchStep::System, self.in_system(name, &file.linkage)?)))
    }

    fn in_system(&self, name: &str, requester: &LinkInfo) -> Option<Result<LoadedFile>> {
        let folders = self.library_folders().map(|lib| [lib.clone(), format!("usr/{lib}")]);
        let folders: Vec<_> = folders.iter().flatten().map(|to| self.prefix.join(to)).collect();
        let cache =
            self.cache.get_or_init(|| LoaderCache::read(&self.prefix.join("etc/ld.so.cache")));
        let mut listed = cache.paths(name);
        listed.retain(|path| self.preference(path).is_some());
        listed.order_by_key(|path| self.preference(path));
        if requester.skips_system_folders {
            listed.retain(|path| !folders.iter().any(|folder| path.starts_with(folder)));
        }
        listed.iter().find_map(|path| self.try_file(path)).or_else(|| {
            let mut folders = folders.iter().filter(|_| !requester.skips_system_folders);
            folders.find_map(|folder| self.try_folder(folder, name))
        })
    }

    /// Which of these the loader was built with depends on the distribution.
    fn library_folders(&self) -> [String; 3] {
        let machine = self.machine.replace("ppc", "powerpc");
        [format!("lib/{machine}-linux-gnu"), "lib64".into(), "lib".into()]
    }

    /// The `glibc-hwcaps` subfolders that this machine's CPU can use, best first.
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

    /// Ranks a library by its hwcaps level, lowest best. Returns `None` if this CPU cannot run it.
    fn preference(&self, path: &Path) -> Option<usize> {
        match path.iter().skip_while(|part| *part != HWCAPS).nth(1) {
            Some(level) => self.hwcaps().iter().position(|known| level == *known),
            None => Some(usize::MAX),
        }
    }

    /// The paths that an entry of a search path may mean.
    fn expand(&self, entry: &str, owner: &LoadedFile) -> Vec<PathBuf> {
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

    fn try_folder(&self, folder: &Path, name: &str) -> Option<Result<LoadedFile>> {
        let mut known = self.folders.borrow_mut();
        let folders = known.entry(folder.into()).or_insert_with(|| {
            let variants = self.hwcaps().iter().map(|level| folder.join(HWCAPS).join(level));
            let variants = variants.take(if folder.join(HWCAPS).is_dir() { usize::MAX } else { 0 });
            variants.chain([folder.into()]).filter(|path| path.is_dir()).collect()
        });
        folders.iter().find_map(|folder| self.try_file(&folder.join(name)))
    }

    /// The loader passes over a file for another machine, and stops at one that is damaged.
    fn try_file(&self, path: &Path) -> Option<Result<LoadedFile>> {
        let source = FileReader::open(path).ok()?;
        let start = source.whole().head(elf::READABLE.len() as u64).ok_or_log()?;
        if start.starts_with(elf::MAGIC) && start != elf::READABLE {
            return None;
        }
        let linkage = match Elf::new(source.whole()) {
            Ok(elf) if elf.machine() != self.machine => return None,
            elf => elf.and_then(|elf| elf.linkage()),
        };
        let (identity, origin) = (source.identity, folder_of(path));
        let loaded = |linkage| LoadedFile {
            path: path.into(),
            linkage,
            identity,
            origin,
            ..LoadedFile::default()
        };
        Some(
            linkage
                .map(loaded)
                .map_err(|error| error.within(format!("{} is damaged", path.display()))),
        )
    }
}
