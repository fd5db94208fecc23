//! All that is known of one binary, and the questions that it answers.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::device::DeviceCode;
use super::loader::{Library, LoadedFiles};
use super::mpi::{GpuMpi, LinkedMpi};
use super::target::{CodeKind, GpuTarget};
use crate::diagnostic::keywords;
use crate::host::Environment;

keywords! {
    /// What a binary file is.
    #[derive(Default)]
    pub enum FileKind as "kind of binary" {
        #[default]
        Program = "program",
        StaticProgram = "static program",
        SharedLibrary = "shared library",
        Object = "object file",
        Archive = "static library",
    }
}

/// What a binary holds and needs, as `sortie inspect` reports it.
#[derive(Debug, Clone, Default, Serialize)]
pub struct BinaryReport {
    pub file: PathBuf,
    pub kind: FileKind,
    /// The CPU architecture, as `uname -m` spells it.
    pub machine: String,
    /// N of x86-64-vN, where the file or one of its libraries states it. Few do.
    pub cpu_level: Option<u8>,
    /// Each target of the file and of its libraries, once.
    pub gpu_code: Vec<GpuCode>,
    pub libraries: Vec<Library>,
    pub unmet_versions: Vec<UnmetVersion>,
    /// The newest symbol version that is needed of `GLIBC`, `GLIBCXX` and `CXXABI`.
    pub needs: BTreeMap<String, NeededVersion>,
    pub mpi: Vec<LinkedMpi>,
    pub gpu_mpi: Option<GpuMpi>,
    /// The GPU code of each file that has any. The inspected file comes first.
    #[serde(skip)]
    pub devices: Vec<(PathBuf, DeviceCode)>,
}

/// One GPU target, and the files that hold code for it.
#[derive(Debug, Clone, Serialize)]
pub struct GpuCode {
    #[serde(flatten)]
    pub target: GpuTarget,
    pub files: Vec<PathBuf>,
}

/// A symbol version that the library found lacks, so that the loader stops.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct UnmetVersion {
    /// The version's full name, such as `GLIBCXX_3.4.32`.
    pub version: String,
    pub library: PathBuf,
    pub needed_by: PathBuf,
    /// The newest version of that series which the library has.
    pub newest: Option<String>,
}

/// A symbol version, such as `2.34`, and a file that needs it.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct NeededVersion {
    pub version: String,
    pub needed_by: PathBuf,
}

/// Whether a binary can use a GPU, from the best case to the worst.
#[derive(Debug, Clone, PartialEq)]
pub enum GpuSupport<'a> {
    /// No GPU code was found, which does not prove that it uses no GPU.
    NoGpuCode,
    Native,
    /// The driver compiles this PTX at start-up, if it is no older than the toolkit.
    Ptx(&'a GpuTarget),
    /// Some of the binary's own source files have no code for the GPU, so their kernels will fail.
    Partly,
    /// No readable code in this file suits the GPU, but some of its code could not be read.
    Unknown(&'a Path),
    /// This file has GPU code, but none for this GPU.
    No(&'a Path),
}

impl BinaryReport {
    pub(super) fn with_libraries(
        mut self,
        process: LoadedFiles,
        environment: &Environment,
    ) -> Self {
        self.cpu_level = process.files.iter().filter_map(|file| file.linkage.cpu_level).max();
        self.unmet_versions = unmet_versions(&process);
        self.needs = needs(&process);
        (self.mpi, self.gpu_mpi) = super::mpi::identify(&process, environment);
        Self { libraries: process.libraries, ..self }
    }

    /// Tells whether the binary can run on a GPU such as `sm_80` or `gfx90a`. The worst file decides: a
    /// vendor's library with code for every GPU does not make up for the program.
    pub fn fit(&self, arch: &str) -> GpuSupport<'_> {
        let gpu = GpuTarget::new(arch, CodeKind::Native);
        let is_for_vendor =
            |code: &DeviceCode| code.runnable.iter().any(|own| own.backend() == gpu.backend());
        let files: Vec<_> = self.devices.iter().filter(|(file, _)| !self.is_mpi(file)).collect();
        let any_for_vendor = files.iter().any(|(_, code)| is_for_vendor(code));
        let mut worst = GpuSupport::NoGpuCode;
        for (file, code) in files {
            let is_own = *file == self.file;
            // A library for the other vendor is a backend that goes unused.
            if is_own || is_for_vendor(code) || !any_for_vendor {
                let fit = support_in_file(file, code, &gpu, is_own);
                worst = std::cmp::max_by_key(fit, worst, GpuSupport::severity);
            }
        }
        worst
    }

    /// The targets of one of its files, as in "sm_80, sm_80 PTX".
    pub fn targets_of(&self, file: &Path) -> String {
        let code = self.devices.iter().filter(|(path, _)| path == file);
        let mut names: Vec<_> =
            code.flat_map(|(_, code)| &code.runnable).map(GpuTarget::to_string).collect();
        names.dedup();
        names.join(", ")
    }

    /// The libraries that the loader would fail on, except those that come with a GPU's driver.
    pub fn missing(&self) -> impl Iterator<Item = &Library> {
        self.libraries
            .iter()
            .filter(|library| library.path.is_none() && !library.needs_gpu_driver())
    }

    /// Two MPI libraries of different ABIs. One that wraps another does not count.
    pub fn mixed_mpi(&self) -> Option<(&LinkedMpi, &LinkedMpi)> {
        let is_wrapped = |inner: &&LinkedMpi| {
            self.mpi.iter().any(|mpi| mpi.path.as_ref() == Some(&inner.needed_by))
        };
        let mut all = self.mpi.iter().filter(|mpi| !is_wrapped(mpi));
        let first = all.next()?;
        Some((first, all.find(|other| other.abi != first.abi)?))
    }

    /// MPI's own kernels run only when it is handed GPU buffers.
    fn is_mpi(&self, file: &Path) -> bool {
        let library = self.libraries.iter().find(|library| library.path.as_deref() == Some(file));
        let names = self.mpi.iter().map(|mpi| &mpi.library);
        let mut names = names.chain(self.gpu_mpi.iter().map(|gpu| &gpu.library));
        library.is_some_and(|library| names.any(|name| *name == library.name))
    }
}

impl GpuSupport<'_> {
    fn severity(&self) -> u8 {
        match self {
            Self::NoGpuCode => 0,
            Self::Native => 1,
            Self::Ptx(_) => 2,
            Self::Partly => 3,
            Self::Unknown(_) => 4,
            Self::No(_) => 5,
        }
    }
}

fn support_in_file<'a>(
    file: &'a Path,
    code: &'a DeviceCode,
    gpu: &GpuTarget,
    is_own: bool,
) -> GpuSupport<'a> {
    let runs = |target: &&GpuTarget| target.runs_on(gpu);
    // Vendors' libraries keep kernels for each GPU in source files of their own.
    let in_part = is_own && code.units.iter().any(|unit| !unit.iter().any(|target| runs(&target)));
    let mut usable = code.runnable.iter().filter(runs);
    let native = usable.clone().find(|target| target.kind == CodeKind::Native);
    match native.or(usable.next_back()) {
        Some(_) if in_part => GpuSupport::Partly,
        Some(_) if native.is_some() => GpuSupport::Native,
        Some(ptx) => GpuSupport::Ptx(ptx),
        None if !code.unread.is_empty() => GpuSupport::Unknown(file),
        None if code.runnable.is_empty() => GpuSupport::NoGpuCode,
        None => GpuSupport::No(file),
    }
}

/// Splits a version such as `GLIBC_2.34` into `GLIBC` and [2, 34].
fn series_and_number(version: &str) -> Option<(&str, Vec<u32>)> {
    let (series, number) = version.rsplit_once('_')?;
    Some((series, number.split('.').map(|part| part.parse().ok()).collect::<Option<_>>()?))
}

fn unmet_versions(process: &LoadedFiles) -> Vec<UnmetVersion> {
    let mut unmet = Vec::new();
    for file in &process.files {
        for (name, version) in &file.linkage.versions_needed {
            let Some(library) = process.files.iter().find(|file| file.has_name(name)) else {
                continue;
            };
            // The loader only warns of a library that has no versions at all.
            let defined = &library.linkage.versions_defined;
            if defined.is_empty() || defined.contains(version) {
                continue;
            }
            let series = |version| series_and_number(version).map(|(series, _)| series);
            let same_series = defined.iter().filter(|other| series(other) == series(version));
            unmet.push(UnmetVersion {
                version: version.clone(),
                library: library.path.clone(),
                needed_by: file.path.clone(),
                newest: same_series.max_by_key(|other| series_and_number(other)).cloned(),
            });
        }
    }
    unmet
}

/// Finds the newest versions that the file and its own libraries need. The system's libraries are left
/// out, because another system has its own.
fn needs(process: &LoadedFiles) -> BTreeMap<String, NeededVersion> {
    const SYSTEM: [&str; 4] = ["/lib", "/lib64", "/usr/lib", "/usr/lib64"];
    let of_system = |path: &PathBuf| {
        process.libraries.iter().any(|library| library.path.as_ref() == Some(path))
            && SYSTEM.iter().any(|folder| path.starts_with(folder))
    };
    let mut newest: BTreeMap<&str, (Vec<u32>, NeededVersion)> = BTreeMap::new();
    for file in process.files.iter().filter(|file| !of_system(&file.path)) {
        for (_, version) in &file.linkage.versions_needed {
            if let Some((series @ ("GLIBC" | "GLIBCXX" | "CXXABI"), number)) =
                series_and_number(version)
                && newest.get(series).is_none_or(|(known, _)| *known < number)
            {
                let version = version[series.len() + 1..].to_owned();
                newest.insert(
                    series,
                    (number, NeededVersion { version, needed_by: file.path.clone() }),
                );
            }
        }
    }
    newest.into_iter().map(|(series, (_, need))| (series.into(), need)).collect()
}

pub(super) fn gpu_code(devices: &[(PathBuf, DeviceCode)]) -> Vec<GpuCode> {
    let mut all: BTreeMap<&GpuTarget, Vec<PathBuf>> = BTreeMap::new();
    for (file, code) in devices {
        for target in &code.targets {
            all.entry(target).or_default().push(file.clone());
        }
    }
    all.into_iter().map(|(target, files)| GpuCode { target: target.clone(), files }).collect()
}
