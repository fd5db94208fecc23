//! Which MPI libraries a process holds, and whether they can take GPU buffers.

use std::path::PathBuf;

use serde::Serialize;

use super::loader::{Library, LoadedFiles};
use super::names::{KNOWN_NAMES, KnownMpi};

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
pub(super) fn identify(process: &LoadedFiles) -> (Vec<LinkedMpi>, Option<GpuMpi>) {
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
        let matches = |kind: &&KnownMpi| {
            names.iter().flatten().any(|name| starts_with_any(name, &kind.libraries))
                && kind.links.iter().all(|own| needed.iter().any(|name| name.starts_with(own)))
                && (kind.folders.is_empty() || kind.folders.iter().any(is_in))
        };
        let Some(kind) = KNOWN_NAMES.mpi.iter().find(matches) else { continue };
        if kind.gpu_switch.is_none() && gpu.is_none() {
            gpu = needed.iter().find_map(|name| gpu_runtime(name)).map(|backend| GpuMpi {
                library: library.name.clone(),
                backend: backend.into(),
                switch: None,
            });
        }
        all.push(LinkedMpi {
            name: kind.name.clone(),
            abi: kind.abi.clone(),
            library: library.name.clone(),
            path: library.path.clone(),
            needed_by: library.needed_by.clone(),
            gpu_switch: kind.gpu_switch.clone(),
            gpu_query: kind.gpu_query.clone(),
        });
    }
    (all, gpu)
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
