//! The program that a command starts: where it is, and which MPI it is linked to.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;

use super::inputs::Input;
use crate::binary;
use crate::build::{Software, programs_in};
use crate::diagnostic::text::quoted_list;
use crate::diagnostic::{Error, nearest};
use crate::host::Environment;
use crate::site::MpiKind;

#[derive(Debug, Default)]
pub struct Linkage {
    pub libraries: IndexMap<String, Option<PathBuf>>,
    pub mpi: Option<MpiKind>,
    pub has_gpu_mpi: bool,
    /// The program was found, and is no binary.
    pub is_script: bool,
}

impl Linkage {
    /// Empty for a script, or for anything else that cannot be read as a binary.
    pub fn of(program: &Path, environment: &Environment) -> Self {
        let Ok(report) = binary::Loader::new(Path::new("/"), environment).inspect_linking(program)
        else {
            return Self { is_script: true, ..Self::default() };
        };
        let kind = |mpi: &binary::LinkedMpi| mpi.abi.parse().ok();
        Self {
            mpi: report.mpi.first().and_then(kind),
            has_gpu_mpi: report.gpu_mpi.is_some(),
            is_script: false,
            libraries: report
                .libraries
                .into_iter()
                .map(|library| (library.name, library.path))
                .collect(),
        }
    }

    pub fn links_pmix(&self) -> bool {
        self.libraries.keys().any(|name| name.starts_with("libpmix.so"))
    }
}

pub enum ProgramLocation {
    /// The job finds it at this path, or finds its copy.
    At(PathBuf),
    /// A relative path that means nothing in the run's folder, for a built program.
    Built(PathBuf),
    /// The same, for a file of the user's, which must become an input.
    Beside(PathBuf),
    Nowhere,
}

/// `base` is where a relative path was meant to start.
pub fn locate(
    name: &str,
    inputs: &[Input],
    software: &Software,
    environment: &Environment,
    base: &Path,
) -> ProgramLocation {
    let path = Path::new(name);
    if !name.contains('/') || path.is_absolute() {
        return environment.which(name).map_or(ProgramLocation::Nowhere, ProgramLocation::At);
    }
    let plain = path.strip_prefix(".").unwrap_or(path);
    if let Some((input, rest)) =
        inputs.iter().find_map(|input| Some((input, plain.strip_prefix(&input.to).ok()?)))
    {
        return ProgramLocation::At(input.from.join(rest).components().collect());
    }
    // The frozen build comes before a copy that was once compiled by hand in the checkout.
    let built = software.project().zip(path.file_name()).and_then(|(project, file)| {
        [project.prefix.join(plain), project.prefix.join("bin").join(file)]
            .into_iter()
            .find(|path| path.is_file())
    });
    let beside = Some(base.join(plain)).filter(|path| path.is_file());
    built
        .map(ProgramLocation::Built)
        .or(beside.map(ProgramLocation::Beside))
        .unwrap_or(ProgramLocation::Nowhere)
}

/// The message for a program that was not found, and whether a built one was surely meant.
pub fn not_found(name: &str, software: &Software, base: &Path) -> (Error, bool) {
    let folders = software
        .project()
        .into_iter()
        .flat_map(|project| [project.prefix.join("bin"), project.prefix.clone()]);
    let mut built: Vec<String> = folders
        .flat_map(|folder| programs_in(&folder))
        .filter_map(|path| Some(path.file_name()?.to_str()?.to_owned()))
        .collect();
    built.sort();
    let error = Error::new(format!("the program `{name}` is neither built nor on the path"));
    match nearest(name.trim_start_matches("./"), &built) {
        Some(near) => (error.hint(format!("did you mean `{near}`?")), true),
        None if base.join(name).is_file() => (error.hint(format!("write it as `./{name}`")), true),
        None if built.is_empty() => {
            (error.hint("check its name, and the modules and packages that the job needs"), false)
        }
        None => {
            (error.hint(format!("the build made {}", quoted_list(built.iter().take(20)))), false)
        }
    }
}
