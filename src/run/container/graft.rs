//! The host's MPI and all that it loads, as binds that put it in place of the image's.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;

use super::KNOWLEDGE;
use super::inside::{Inside, SHELL, find_library, with};
use crate::binary::Loader;
use crate::diagnostic::Result;
use crate::host::{Environment, Word};
use crate::job::MpiInUse;

/// Where the host's libraries appear in the container.
const FOLDER: &str = "/.sortie-mpi";

#[derive(Default)]
pub struct Graft {
    /// The host's MPI library.
    pub library: PathBuf,
    /// For each place in the container, what the host puts there.
    pub binds: IndexMap<PathBuf, PathBuf>,
    pub variables: Vec<(&'static str, String)>,
}

impl Graft {
    /// `linked` are the program's libraries in the image. `None` if the host has no library of
    /// MPICH's ABI.
    pub fn of(
        mpi: &MpiInUse,
        host: &Environment,
        inside: &Inside,
        linked: &IndexMap<String, Option<PathBuf>>,
        has_gpus: bool,
    ) -> Result<Option<Self>> {
        let flags = Word::join(&mpi.libs, " ").expand(host);
        let after = |start| flags.split_whitespace().filter_map(move |it| it.strip_prefix(start));
        let known = KNOWLEDGE.host_folders.iter().map(|folder| Word::parse(folder));
        let folders: Vec<String> = (known.filter(|it| it.unset_variable(host).is_none()))
            .map(|folder| folder.expand(host))
            .chain(after("-L").chain(host.get("LD_LIBRARY_PATH")).map(str::to_owned))
            .collect();
        let host = with(host, "LD_LIBRARY_PATH", &folders.join(":"));
        let on_host = |name: &String| find_library(name, Path::new("/"), &host);

        let mut graft = Self::default();
        let mut starts = Vec::new();
        for names in &KNOWLEDGE.replaced {
            // The name that its wrapper links comes first: the other may be another MPI's.
            let is_linked =
                |name: &&String| after("-l").any(|it| name.starts_with(&format!("lib{it}.")));
            let Some(library) = names.iter().filter(is_linked).chain(names).find_map(on_host)
            else {
                if starts.is_empty() {
                    return Ok(None);
                }
                continue;
            };
            for name in names {
                let Some(own) =
                    linked.get(name).cloned().flatten().or_else(|| inside.library(name))
                else {
                    continue;
                };
                // Also over the image's file, which an RPATH would find first.
                graft.binds.extend(inside.loader().real(&own).map(|own| (own, library.clone())));
            }
            for name in names {
                graft.binds.insert(Path::new(FOLDER).join(name), library.clone());
            }
            starts.push(library);
        }
        graft.library = starts[0].clone();

        // The image's program was linked without the host's library for GPU buffers.
        let extras = after("-l").filter(|_| has_gpus).map(|name| format!("lib{name}.so"));
        let extras = with(&host, "LD_PRELOAD", &extras.collect::<Vec<_>>().join(":"));
        let gpu_mpi =
            Loader::new(Path::new("/"), &extras).inspect_linking(Path::new(SHELL))?.gpu_mpi;
        if let Some(name) = gpu_mpi.filter(|gpu| gpu.switch.is_some()).map(|gpu| gpu.library)
            && let Some(library) = on_host(&name)
        {
            graft.variables.push(("LD_PRELOAD", format!("{FOLDER}/{name}")));
            graft.binds.insert(Path::new(FOLDER).join(name), library.clone());
            starts.push(library);
        }
        graft.add_dependencies(starts, &host, inside);
        let own = inside.environment.get("LD_LIBRARY_PATH");
        let path: Vec<&str> = [FOLDER].into_iter().chain(own).collect();
        graft.variables.push(("LD_LIBRARY_PATH", path.join(":")));
        Ok(Some(graft))
    }

    fn add_dependencies(&mut self, mut files: Vec<PathBuf>, host: &Environment, inside: &Inside) {
        let loader = Loader::new(Path::new("/"), host);
        while let Some(file) = files.pop() {
            let mut left_out = Vec::new();
            for library in loader.libraries(&file).unwrap_or_default() {
                let (name, Some(path)) = (library.name, library.path) else { continue };
                let place = Path::new(FOLDER).join(&name);
                if name.contains('/') || self.binds.contains_key(&place) {
                    continue;
                }
                let stays = KNOWLEDGE.image_first.iter().any(|start| name.starts_with(start))
                    && inside.library(&name).is_some();
                if stays || left_out.contains(&library.needed_by) {
                    left_out.push(path);
                    continue;
                }
                let companions = KNOWLEDGE.companions.iter().filter(|it| name.starts_with(it.0));
                for companion in companions.flat_map(|(_, all)| all) {
                    let Ok(folder) = path.with_file_name("").join(companion).canonicalize() else {
                        continue;
                    };
                    self.binds.insert(Path::new(FOLDER).join(companion), folder.clone());
                    if Path::new(companion).is_relative() {
                        files.extend(
                            folder.read_dir().into_iter().flatten().flatten().map(|it| it.path()),
                        );
                        self.binds.insert(folder.clone(), folder);
                    }
                }
                self.binds.insert(place, path);
            }
        }
    }
}
