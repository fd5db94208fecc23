//! Facts about a binary, read and never run: its GPU code, its libraries and its MPI.

mod cache;
mod device;
mod elf;
mod knowledge;
mod loader;
mod mpi;
mod report;
mod root;
mod serial;
mod span;
mod target;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use object::read::ReadCache;
use object::read::archive::ArchiveFile;

pub use loader::{Library, Loader};
pub use mpi::LinkedMpi;
pub use report::{BinaryReport, FileKind, GpuFit};
pub use serial::lacks_mpi;
pub use target::{CodeKind, GpuTarget};

use crate::diagnostic::{Context, Error, Result};
use crate::host::Environment;
use device::DeviceCode;
use elf::Elf;
use loader::Process;
use span::Span;

const ARCHIVE: &[u8] = b"!<arch>\n";

/// Reads `path` and the libraries that it would load on this machine under `environment`.
pub fn inspect(path: &Path, environment: &Environment) -> Result<BinaryReport> {
    Loader::new(Path::new("/"), environment).inspect(path)
}

/// Whether `path` starts as a program or shared library does, and so is no script.
pub fn is_elf(path: &Path) -> bool {
    let environment = Environment::default();
    let loader = Loader::new(Path::new("/"), &environment);
    let start =
        loader.open(&loader.absolute(path)).and_then(|(file, _)| file.whole().bytes::<4>(0));
    start.is_ok_and(|start| start == elf::MAGIC)
}

impl Loader<'_> {
    pub fn inspect(&self, path: &Path) -> Result<BinaryReport> {
        let mut report = self.inspect_linking(path)?;
        let libraries = report.libraries.iter().filter_map(|library| library.path.as_ref());
        for file in [&report.file].into_iter().chain(libraries) {
            let code = self.device_code(file).context(|| cannot_inspect(file))?;
            if !code.targets.is_empty() || !code.unread.is_empty() {
                report.devices.push((file.clone(), code));
            }
        }
        report.gpu_code = report::gpu_code(&report.devices);
        Ok(report)
    }

    /// A report without the GPU code.
    pub fn inspect_linking(&self, path: &Path) -> Result<BinaryReport> {
        self.read_linking(&self.absolute(path)).context(|| cannot_inspect(path))
    }

    fn read_linking(&self, path: &Path) -> Result<BinaryReport> {
        let (source, identity) = self.open(path)?;
        let objects = self.objects(path, source.whole())?;
        let Some(first) = objects.first() else {
            return Err(Error::new("it is a static library without object files"));
        };
        let mut report = BinaryReport::empty(path, FileKind::Archive, first.machine());
        if source.whole().head(ARCHIVE.len() as u64)? == ARCHIVE {
            return Ok(report);
        }
        if first.is_core_dump() {
            return Err(Error::new("it is a core dump").hint("name the program that left it"));
        }
        let process = self.load(path, first, identity).map_err(damaged)?;
        let own = &process.files[0].linkage;
        report.kind = match (own.is_program, &own.interpreter) {
            _ if first.is_object_file() => FileKind::Object,
            (true, Some(_)) => FileKind::Program,
            (true, None) => FileKind::StaticProgram,
            (false, _) => FileKind::SharedLibrary,
        };
        Ok(self.describe(process, report))
    }

    /// A report, without the GPU code, of a program that would need just the libraries `names`.
    pub fn inspect_named(&self, names: &[String]) -> Result<BinaryReport> {
        let machine = std::env::consts::ARCH.into();
        let report = BinaryReport::empty(Path::new(""), FileKind::Program, machine);
        Ok(self.describe(self.load_named(names)?, report))
    }

    /// Where the loader finds the library `name`.
    pub fn find(&self, name: &str) -> Option<PathBuf> {
        self.load_named(&[name.into()]).ok()?.libraries.into_iter().next()?.path
    }

    fn describe(&self, process: Process, mut report: BinaryReport) -> BinaryReport {
        report.cpu_level = process.files.iter().filter_map(|file| file.linkage.cpu_level).max();
        report.unmet_versions = report::unmet_versions(&process);
        report.needs = report::needs(&process);
        (report.mpi, report.gpu_mpi) = mpi::identify(&process, &self.root);
        report.libraries = process.libraries;
        report
    }

    fn device_code(&self, path: &Path) -> Result<DeviceCode> {
        let (source, _) = self.open(path)?;
        let mut code = DeviceCode::default();
        self.objects(path, source.whole())?.iter().for_each(|object| code.read(object));
        Ok(code)
    }

    /// The file itself, or the members of a static library.
    fn objects<'a>(&self, path: &Path, file: Span<'a>) -> Result<Vec<Elf<'a>>> {
        let start = file.head(256)?;
        if start.starts_with(elf::READABLE) {
            return Ok(vec![Elf::new(file).map_err(damaged)?]);
        }
        let Some(reached) = self.root.reach(path).filter(|_| start.starts_with(ARCHIVE)) else {
            return Err(not_a_binary(&start));
        };
        let unreadable = |error: object::Error| damaged(Error::new(error.to_string()));
        let archive = ReadCache::new(std::fs::File::open(reached)?);
        let mut objects = Vec::new();
        for member in ArchiveFile::parse(&archive).map_err(unreadable)?.members() {
            let (offset, length) = member.map_err(unreadable)?.file_range();
            objects.extend(Elf::new(file.part(offset, length).map_err(damaged)?));
        }
        Ok(objects)
    }
}

impl BinaryReport {
    fn empty(file: &Path, kind: FileKind, machine: String) -> Self {
        Self {
            file: file.into(),
            kind,
            machine,
            cpu_level: None,
            gpu_code: Vec::new(),
            libraries: Vec::new(),
            unmet_versions: Vec::new(),
            needs: BTreeMap::new(),
            mpi: Vec::new(),
            gpu_mpi: None,
            devices: Vec::new(),
        }
    }
}

fn cannot_inspect(path: &Path) -> String {
    format!("cannot inspect {}", path.display())
}

fn damaged(error: Error) -> Error {
    error.within("it is truncated or corrupt").hint("build or copy it again")
}

fn not_a_binary(start: &[u8]) -> Error {
    let wanted = "name a compiled Linux program, a shared library or a Python extension module";
    match start {
        [] => Error::new("it is empty").hint("build or copy it again"),
        [b'#', b'!', ..] => Error::new("it is a script")
            .hint("name the program that it starts; `sortie check` reads job scripts"),
        [b'P', b'K', 3, 4, ..] => Error::new("it is a zip archive, such as a wheel")
            .hint("unpack it (`python3 -m zipfile -e FILE DIR`) and name a `.so` file in it"),
        [0x7f, b'E', b'L', b'F', _, _, ..] => {
            Error::new("it is not a 64-bit little-endian ELF file").hint("build it for the cluster")
        }
        _ => Error::new("it is not an ELF file").hint(wanted),
    }
}
