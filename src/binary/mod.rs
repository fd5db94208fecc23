//! Facts about a binary, read and never run: its GPU code, its libraries and its MPI.

mod cache;
mod device;
mod elf;
mod loader;
mod mpi;
mod mpi4py;
mod names;
mod report;
mod serial;
mod span;
mod target;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use object::read::{ReadCache, archive::ArchiveFile};

pub use loader::{Library, Loader};
pub use mpi::{LinkedMpi, Pmi, abi_of_launcher, is_told_to_load_pmix};
pub use mpi4py::mentions_mpi4py;
pub use names::is_gpu_runtime;
pub use report::{BinaryReport, FileKind, GpuSupport};
pub use serial::lacks_mpi;
pub use target::{CodeKind, GpuTarget};

use crate::diagnostic::{Context, Error, OkOrLog, Result};
use crate::host::Environment;
use device::DeviceCode;
use elf::Elf;
use span::{FileReader, FileSpan};

const ARCHIVE: &[u8] = b"!<arch>\n";

/// Reads `path` and the libraries that it would load on this machine under `environment`.
pub fn inspect(path: &Path, environment: &Environment) -> Result<BinaryReport> {
    Loader::new(environment).inspect(path)
}

/// Whether `path` starts as a program or shared library does, and so is no script.
pub fn is_elf(path: &Path) -> bool {
    let start = FileReader::open(path).and_then(|file| file.whole().bytes::<4>(0));
    start.is_ok_and(|start| start == elf::MAGIC)
}

impl Loader<'_> {
    pub fn inspect(&self, path: &Path) -> Result<BinaryReport> {
        let mut report = self.inspect_linking(path)?;
        let libraries = report.libraries.iter().filter_map(|library| library.path.as_ref());
        for file in [&report.file].into_iter().chain(libraries) {
            let code = device_code(file, DeviceCode::default()).context(|| cannot_inspect(file))?;
            if !code.targets.is_empty() || !code.unread.is_empty() {
                report.devices.push((file.clone(), code));
            }
        }
        report.gpu_code = report::gpu_code(&report.devices);
        Ok(report)
    }

    /// Reports on `path` without reading its GPU code.
    pub fn inspect_linking(&self, path: &Path) -> Result<BinaryReport> {
        self.read_linking(&self.absolute(path)).context(|| cannot_inspect(path))
    }

    fn read_linking(&self, path: &Path) -> Result<BinaryReport> {
        let source = FileReader::open(path)?;
        let objects = objects(path, source.whole())?;
        let Some(first) = objects.first() else {
            return Err(Error::new("it is a static library without object files"));
        };
        let mut report =
            BinaryReport { file: path.into(), machine: first.machine(), ..Default::default() };
        if source.whole().head(ARCHIVE.len() as u64)? == ARCHIVE {
            return Ok(BinaryReport { kind: FileKind::Archive, ..report });
        }
        if first.is_core_dump() {
            return Err(Error::new("it is a core dump").hint("name the program that left it"));
        }
        let process = self.load(path, first, source.identity).map_err(damaged)?;
        let own = &process.files[0].linkage;
        report.kind = match (own.is_program, &own.interpreter) {
            _ if first.is_object_file() => FileKind::Object,
            (true, Some(_)) => FileKind::Program,
            (true, None) => FileKind::StaticProgram,
            (false, _) => FileKind::SharedLibrary,
        };
        Ok(report.with_libraries(process, self.environment))
    }

    /// Reports, without GPU code, on an imagined program that needs just the libraries `names`.
    pub fn inspect_named(&self, names: &[String]) -> Result<BinaryReport> {
        let machine = std::env::consts::ARCH.into();
        let report = BinaryReport { kind: FileKind::Program, machine, ..Default::default() };
        Ok(report.with_libraries(self.load_named(names)?, self.environment))
    }

    /// Where the loader finds the library `name`.
    pub fn find(&self, name: &str) -> Option<PathBuf> {
        self.load_named(&[name.into()]).ok_or_log()?.libraries.into_iter().next()?.path
    }
}

/// The GPU targets of the one file `path`, if it surely has code for others and none for `arch`.
pub fn targets_unless_for(path: &Path, arch: &str) -> Option<String> {
    let seeking = DeviceCode::seeking(GpuTarget::new(arch, CodeKind::Native));
    let code = device_code(path, seeking).ok_or_log()?;
    let mut names = Vec::from_iter(code.runnable.iter().map(GpuTarget::to_string));
    names.dedup();
    (!code.has_sought() && code.unread.is_empty() && !names.is_empty()).then(|| names.join(", "))
}

fn device_code(path: &Path, mut code: DeviceCode) -> Result<DeviceCode> {
    let source = FileReader::open(path)?;
    objects(path, source.whole())?.iter().for_each(|object| code.read(object));
    Ok(code)
}

/// Returns the ELF file itself, or the members of a static library.
fn objects<'a>(path: &Path, file: FileSpan<'a>) -> Result<Vec<Elf<'a>>> {
    let start = file.head(256)?;
    if start.starts_with(elf::READABLE) {
        return Ok(vec![Elf::new(file).map_err(damaged)?]);
    }
    if !start.starts_with(ARCHIVE) {
        return Err(not_a_binary(&start));
    }
    let unreadable = |error: object::Error| damaged(Error::new(error.to_string()));
    let archive = ReadCache::new(std::fs::File::open(path)?);
    let mut objects = Vec::new();
    for member in ArchiveFile::parse(&archive).map_err(unreadable)?.members() {
        let (offset, length) = member.map_err(unreadable)?.file_range();
        objects.extend(Elf::new(file.part(offset, length).map_err(damaged)?));
    }
    Ok(objects)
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
