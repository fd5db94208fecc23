//! Where a job runs.

use crate::diagnostic::keywords;

keywords! {
    /// Where a job runs. A run's record stores it as `scheduler`.
    #[derive(Default)]
    pub enum JobHost as "scheduler" {
        /// This machine, with no scheduler.
        #[default]
        Local = "local",
        /// A batch job of its own.
        Batch = "slurm",
        /// A Slurm job that the user already holds.
        Allocation = "allocation",
    }
}

impl JobHost {
    /// Whether sortie submits the job to Slurm. Otherwise sortie starts it, under its own supervisor.
    pub fn is_batch(self) -> bool {
        match self {
            Self::Batch => true,
            Self::Local | Self::Allocation => false,
        }
    }

    /// Whether the job's processes belong to a Slurm job.
    pub fn is_under_slurm(self) -> bool {
        match self {
            Self::Batch | Self::Allocation => true,
            Self::Local => false,
        }
    }

    pub fn is_allocation(self) -> bool {
        self.is_under_slurm() && !self.is_batch()
    }
}
