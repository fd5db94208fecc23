//! What a job's program is linked to, which decides how it is launched.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;

use crate::binary::Loader;
use crate::host::Environment;
use crate::site::MpiKind;

/// The libraries and the MPI of a program. The default stands for a program that could not be read.
#[derive(Debug, Default)]
pub struct ProgramLinkage {
    pub libraries: IndexMap<String, Option<PathBuf>>,
    pub mpi: Option<MpiKind>,
    pub has_gpu_mpi: bool,
    /// Whether the program was found, and is no binary.
    pub is_script: bool,
}

impl ProgramLinkage {
    pub fn of(program: &Path, environment: &Environment) -> Self {
        let Ok(report) = Loader::new(environment).inspect_linking(program) else {
            return Self { is_script: true, ..Self::default() };
        };
        Self {
            mpi: report.mpi.first().and_then(|mpi| mpi.abi.parse().ok()),
            has_gpu_mpi: report.gpu_mpi.is_some(),
            is_script: false,
            libraries: report.libraries.into_iter().map(|it| (it.name, it.path)).collect(),
        }
    }

    pub fn links_pmix(&self) -> bool {
        self.libraries.keys().any(|name| name.starts_with("libpmix.so"))
    }
}
