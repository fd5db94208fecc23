//! Which MPI libraries a process holds, what can launch them, and whether they can take GPU buffers.

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::elf::Elf;
use super::loader::{Library, LoadedFiles};
use super::names::{KNOWN_NAMES, KnownMpi};
use super::span::FileReader;
use crate::diagnostic::{OkOrLog, Result, keywords};
use crate::host::Environment;

keywords! {
    /// An interface through which ranks find each other, by the name of its plugin in srun.
    pub enum Pmi as "PMI interface" {
        Pmi2 = "pmi2",
        Pmix = "pmix",
    }
}

impl Pmi {
    /// The interface of a value of `srun --mpi`, such as `pmix_v4`.
    pub fn of_plugin(plugin: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|pmi| plugin.starts_with(pmi.as_str()))
    }
}

/// An MPI library that a binary loads.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct LinkedMpi {
    /// The implementation, such as "Open MPI".
    pub name: String,
    /// Libraries of one ABI can stand in for each other: `mpich`, `openmpi`, `standard` and others.
    pub abi: String,
    pub library: String,
    pub path: Option<PathBuf>,
    pub needed_by: PathBuf,
    /// The variable that turns on GPU support, where that lies in a separate library.
    pub gpu_switch: Option<String>,
    /// The command that tells whether it was built with GPU support.
    #[serde(skip)]
    pub gpu_query: Option<String>,
    /// What a toolchain's `mpi` calls it.
    #[serde(skip)]
    pub kind: String,
    /// The interface that it expects of its launcher, where that is known.
    #[serde(skip)]
    pub pmi: Option<Pmi>,
    /// Whether it surely knows no other.
    #[serde(skip)]
    pub has_only_pmi: bool,
    /// Whether its recent releases turn to PMIx by themselves, where srun offers that.
    #[serde(skip)]
    pub may_find_pmix: bool,
}

impl LinkedMpi {
    /// The launcher that was installed with this library. The system's own MPIs share one prefix, and
    /// are found on the path.
    pub fn own_launcher(&self) -> Option<PathBuf> {
        let library = self.path.as_ref()?.canonicalize().ok()?;
        // The library lies in `lib`, or as deep as `lib/mpi/debug`.
        let prefixes = library.ancestors().skip(2).take(3);
        let prefixes = prefixes.take_while(|prefix| !["/", "/usr"].map(Path::new).contains(prefix));
        let mut launchers = prefixes.map(|prefix| prefix.join("bin/mpiexec"));
        launchers.find(|launcher| abi_of_launcher(launcher) == Some(&self.abi))
    }
}

/// The ABI of the MPI that `launcher` belongs to, where its name or its folder tells.
pub fn abi_of_launcher(launcher: &Path) -> Option<&'static str> {
    let real = launcher.canonicalize().ok()?;
    let (name, all) = (real.file_name()?, &KNOWN_NAMES.launchers);
    let by_name = all.iter().find(|(_, known)| known.names.iter().any(|own| name == own.as_str()));
    let by_folder = || {
        let mut beside = all.iter().filter(|(_, it)| real.with_file_name(&it.beside).exists());
        beside.next().filter(|_| beside.next().is_none())
    };
    by_name.or_else(by_folder).map(|(abi, _)| abi.as_str())
}

/// The library that lets MPI take GPU buffers.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct GpuMpi {
    pub library: String,
    /// `cuda`, `hip` or `sycl`.
    pub backend: String,
    /// The variable that must be 1 at run time, if there is one.
    pub switch: Option<String>,
}

/// Returns the MPI libraries that are needed, whether found or not, and their GPU support.
pub(super) fn identify(
    process: &LoadedFiles,
    environment: &Environment,
) -> (Vec<LinkedMpi>, Option<GpuMpi>) {
    let mut all = Vec::new();
    let mut gpu = process.libraries.iter().find_map(separate_support);
    for library in &process.libraries {
        let file = process.files.iter().find(|file| file.has_name(&library.name));
        let needed = file.map_or(&[][..], |file| &file.linkage.needed);
        let soname = file.and_then(|file| file.linkage.soname.as_deref());
        let names = [soname.map(plain_name), Some(plain_name(&library.name))];
        let is_in = |folder: &String| {
            let real = library.path.as_ref().and_then(|path| path.canonicalize().ok());
            real.is_some_and(|real| real.to_string_lossy().to_lowercase().contains(folder))
        };
        let has = |symbol: &String| {
            library.path.as_ref().and_then(|path| has_symbol(path, symbol).ok_or_log())
                == Some(true)
        };
        let matches = |kind: &&KnownMpi| {
            names.iter().flatten().any(|name| starts_with_any(name, &kind.libraries))
                && kind.links.iter().all(|own| needed.iter().any(|name| name.starts_with(own)))
                && (kind.folders.is_empty() || kind.folders.iter().any(is_in))
                && kind.symbol.iter().all(has)
        };
        let Some(kind) = KNOWN_NAMES.mpi.iter().find(matches) else { continue };
        if kind.gpu_switch.is_none() && gpu.is_none() {
            gpu = needed.iter().find_map(|name| gpu_runtime(name)).map(|backend| GpuMpi {
                library: library.name.clone(),
                backend: backend.into(),
                switch: None,
            });
        }
        let pmi = pmi_of(kind, process, environment);
        all.push(LinkedMpi {
            name: kind.name.clone(),
            abi: kind.abi.clone(),
            library: library.name.clone(),
            path: library.path.clone(),
            needed_by: library.needed_by.clone(),
            gpu_switch: kind.gpu_switch.clone(),
            gpu_query: kind.gpu_query.clone(),
            kind: kind.kind.as_ref().unwrap_or(&kind.abi).clone(),
            pmi,
            has_only_pmi: kind.only_pmi && pmi == kind.pmi && library.path.is_some(),
            may_find_pmix: kind.finds_pmix
                && kind.pmi_variable.iter().all(|name| environment.get(name).is_none()),
        });
    }
    (all, gpu)
}

/// Whether `environment` names a PMIx library for the MPI that a toolchain calls `kind`.
pub fn is_told_to_load_pmix(kind: &str, environment: &Environment) -> bool {
    let known = KNOWN_NAMES.mpi.iter().filter(|mpi| mpi.kind.as_deref() == Some(kind));
    let mut named = known.filter_map(|mpi| environment.get(mpi.pmi_variable.as_ref()?));
    named.any(|library| starts_with_any(&plain_name(library), &KNOWN_NAMES.pmi_libraries.pmix))
}

/// The MPI's usual interface, unless a library that it loads brings another.
fn pmi_of(kind: &KnownMpi, process: &LoadedFiles, environment: &Environment) -> Option<Pmi> {
    let named = kind.pmi_variable.as_ref().and_then(|name| environment.get(name));
    let linked = process.libraries.iter().map(|library| library.name.as_str());
    let names = Vec::from_iter(named.into_iter().chain(linked).map(plain_name));
    let loads = |starts: &[String]| names.iter().any(|name| starts_with_any(name, starts));
    match kind.pmi? {
        _ if loads(&KNOWN_NAMES.pmi_libraries.pmix) => Some(Pmi::Pmix),
        _ if loads(&KNOWN_NAMES.pmi_libraries.any) => None,
        usual => Some(usual),
    }
}

fn has_symbol(library: &Path, piece: &str) -> Result<bool> {
    let (file, mut names) = (FileReader::open(library)?, None);
    Elf::new(file.whole())?.sections(|section, contents| {
        names = names.or((section == ".dynstr").then_some(contents));
    })?;
    names.map_or(Ok(false), |names| Ok(names.seek(&[piece.as_bytes()])?.is_some()))
}

/// The backend whose run-time library this is.
fn gpu_runtime(library: &str) -> Option<&'static str> {
    let name = plain_name(library);
    let mut backends = KNOWN_NAMES.gpu_runtimes.iter();
    backends.find(|(_, starts)| starts_with_any(&name, starts)).map(|(backend, _)| &**backend)
}

fn separate_support(library: &Library) -> Option<GpuMpi> {
    let name = plain_name(&library.name);
    let known = KNOWN_NAMES.gpu_transport.iter().find(|known| name.starts_with(&known.library))?;
    Some(GpuMpi {
        library: library.name.clone(),
        backend: known.backend.clone(),
        switch: Some(known.switch.clone()),
    })
}

pub(super) fn starts_with_any(name: &str, starts: &[String]) -> bool {
    starts.iter().any(|start| name.starts_with(start))
}

/// Strips a library's folder, and the hash that its name gets when it is copied into a wheel.
fn plain_name(library: &str) -> String {
    let name = library.rsplit('/').next().unwrap_or(library);
    let hashed = name.split_once(".so").and_then(|(stem, rest)| {
        let (stem, hash) = stem.rsplit_once('-')?;
        let is_hash = hash.len() == 8 && hash.bytes().all(|digit| digit.is_ascii_hexdigit());
        is_hash.then(|| format!("{stem}.so{rest}"))
    });
    hashed.unwrap_or_else(|| name.into())
}
