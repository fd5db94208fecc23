//! The host's MPI and all that it loads, as binds that put it in place of the image's.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;

use super::DATA;
use super::inside::ContainerProbe;
use super::start::Binds;
use super::survey::Question;
use crate::binary::Loader;
use crate::diagnostic::{OkOrLog, Result};
use crate::host::{Environment, Word};
use crate::job::MpiInUse;

/// Where the host's libraries appear in the container.
const FOLDER: &str = "/.sortie-mpi";

/// What it takes to put the host's MPI in the place of the image's.
#[derive(Default)]
pub struct MpiSwap {
    /// The host's MPI library.
    pub library: PathBuf,
    pub binds: Binds,
    pub variables: Vec<(&'static str, String)>,
    /// The names of the libraries that a rank will load, whatever its program is linked to.
    pub loaded: Vec<String>,
}

/// The host's MPI, as its libraries are found.
pub struct HostMpi {
    /// The job's environment, with the MPI's folders on the library path.
    environment: Environment,
    /// What its wrapper links, each as `libNAME.so`.
    linked: Vec<String>,
}

impl HostMpi {
    pub fn of(mpi: &MpiInUse, host: &Environment) -> Self {
        let flags = Word::join(&mpi.libs, " ").expand(host);
        let after = |start| flags.split_whitespace().filter_map(move |it| it.strip_prefix(start));
        let known = DATA.host_folders.iter().map(|folder| Word::parse(folder));
        let folders: Vec<String> = (known.filter(|it| it.unset_variable(host).is_none()))
            .map(|folder| folder.expand(host))
            .chain(after("-L").chain(host.get("LD_LIBRARY_PATH")).map(str::to_owned))
            .collect();
        let mut environment = host.clone();
        environment.set("LD_LIBRARY_PATH", folders.join(":"));
        Self { environment, linked: after("-l").map(|name| format!("lib{name}.so")).collect() }
    }

    fn loader(&self) -> Loader<'_> {
        Loader::new(&self.environment)
    }

    /// The file of one of `names`. The one that the wrapper links comes first, since another may belong to
    /// another MPI.
    pub fn any_of(&self, names: &[String]) -> Option<PathBuf> {
        self.find(names)?.canonicalize().ok()
    }

    fn find(&self, names: &[String]) -> Option<PathBuf> {
        let is_linked = |name: &&String| self.linked.iter().any(|it| name.starts_with(it));
        names.iter().filter(is_linked).chain(names).find_map(|name| self.loader().find(name))
    }

    /// `linked` are the program's libraries in the image. Returns `None` if the host has no library of
    /// MPICH's ABI.
    pub fn swap(
        &self,
        inside: &mut ContainerProbe,
        linked: &IndexMap<String, Option<PathBuf>>,
        has_gpus: bool,
    ) -> Result<Option<MpiSwap>> {
        let main_names = &DATA.replaced[0];
        let Some(library) = self.find(main_names) else { return Ok(None) };
        let mut swap =
            MpiSwap { library, loaded: vec![main_names[0].clone()], ..MpiSwap::default() };
        let mut starts = Vec::new();
        for names in &DATA.replaced {
            let Some(library) = self.find(names) else { continue };
            for name in names {
                swap.binds.insert(Path::new(FOLDER).join(name), library.clone());
                // It is also bound over the image's file, which an RPATH would find first.
                if let Some(own) = linked.get(name).cloned().flatten().or(inside.library(name)?) {
                    let own: Option<PathBuf> = inside.ask(Question::Real(own))?;
                    swap.binds.extend(own.map(|own| (own, library.clone())));
                }
            }
            starts.push(library);
        }

        // The image's program was linked without the host's library for GPU buffers.
        let gpu_mpi = self.loader().inspect_named(&self.linked)?.gpu_mpi.filter(|_| has_gpus);
        if let Some(name) = gpu_mpi.filter(|gpu| gpu.switch.is_some()).map(|gpu| gpu.library)
            && let Some(library) = self.loader().find(&name)
        {
            let own = format!("{FOLDER}/{name}");
            swap.variables.push(("LD_PRELOAD", before(&own, self.environment.get("LD_PRELOAD"))));
            swap.binds.insert(own.into(), library.clone());
            swap.loaded.push(name);
            starts.push(library);
        }
        self.add_dependencies(starts, &mut swap.binds, inside)?;
        let own: Option<String> = inside.ask(Question::Variable("LD_LIBRARY_PATH".into()))?;
        swap.variables.push(("LD_LIBRARY_PATH", before(FOLDER, own.as_deref())));
        Ok(Some(swap))
    }

    fn add_dependencies(
        &self,
        mut files: Vec<PathBuf>,
        binds: &mut Binds,
        inside: &mut ContainerProbe,
    ) -> Result<()> {
        while let Some(file) = files.pop() {
            let mut left_out = Vec::new();
            for library in self.loader().libraries(&file).ok_or_log().unwrap_or_default() {
                let (name, Some(path)) = (library.name, library.path) else { continue };
                let place = Path::new(FOLDER).join(&name);
                if name.contains('/') || binds.contains_key(&place) {
                    continue;
                }
                let is_among = |starts: &[String]| starts.iter().any(|it| name.starts_with(it));
                if is_among(&DATA.never_bound)
                    || left_out.contains(&library.needed_by)
                    || (is_among(&DATA.image_first) && inside.library(&name)?.is_some())
                {
                    left_out.push(path);
                    continue;
                }
                let companions = DATA.companions.iter().filter(|it| name.starts_with(it.0));
                for companion in companions.flat_map(|(_, all)| all) {
                    let Ok(folder) = path.with_file_name("").join(companion).canonicalize() else {
                        continue;
                    };
                    binds.insert(Path::new(FOLDER).join(companion), folder.clone());
                    if Path::new(companion).is_relative() {
                        let entries = folder.read_dir().ok_or_log().into_iter().flatten().flatten();
                        files.extend(entries.map(|it| it.path()));
                        binds.insert(folder.clone(), folder);
                    }
                }
                binds.insert(place, path);
            }
        }
        Ok(())
    }
}

fn before(first: &str, list: Option<&str>) -> String {
    Vec::from_iter([first].into_iter().chain(list)).join(":")
}
