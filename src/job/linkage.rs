//! What a job's program is linked to, which decides how it is launched.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;

use crate::binary::{BinaryReport, Loader, Pmi};
use crate::host::Environment;
use crate::site::MpiKind;

/// The libraries and the MPI of a program. The default stands for a program that could not be read.
#[derive(Debug, Default)]
pub struct ProgramLinkage {
    pub libraries: IndexMap<String, Option<PathBuf>>,
    pub mpi: Option<MpiKind>,
    /// The interface that its MPI expects of a launcher.
    pub pmi: Option<Pmi>,
    /// The launcher that was installed with its MPI, and the kind of that MPI.
    pub own_launcher: Option<(PathBuf, MpiKind)>,
    pub has_gpu_mpi: bool,
    /// Whether the program was found, and is no binary.
    pub is_script: bool,
}

impl ProgramLinkage {
    pub fn of(program: &Path, environment: &Environment) -> Self {
        match Loader::new(environment).inspect_linking(program) {
            Ok(report) => Self::of_report(report),
            Err(_) => Self { is_script: true, ..Self::default() },
        }
    }

    pub fn of_report(report: BinaryReport) -> Self {
        let mpi = report.mpi.first();
        Self {
            mpi: mpi.and_then(|mpi| mpi.abi.parse().ok()),
            pmi: mpi.and_then(|mpi| mpi.pmi),
            own_launcher: mpi.and_then(|mpi| mpi.own_launcher().zip(mpi.kind.parse().ok())),
            has_gpu_mpi: report.gpu_mpi.is_some(),
            is_script: false,
            libraries: report.libraries.into_iter().map(|it| (it.name, it.path)).collect(),
        }
    }

    pub fn links_pmix(&self) -> bool {
        self.pmi == Some(Pmi::Pmix)
            || self.libraries.keys().any(|name| name.starts_with("libpmix.so"))
    }
}
