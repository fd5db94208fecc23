//! Runs Slurm's commands, with a time limit and without the user's output settings.

use std::time::Duration;

use crate::diagnostic::Result;
use crate::host::{Command, Environment};

/// Slurm's own retries against a silent controller last about a minute.
const PATIENCE: Duration = Duration::from_secs(45);

#[derive(Clone)]
pub struct Client {
    environment: Environment,
    patience: Duration,
}

impl Client {
    pub fn new(environment: &Environment) -> Self {
        let reformats_or_filters = |name: &str| {
            ["SINFO_", "SQUEUE_", "SACCT_", "SCANCEL_", "SCONTROL_", "SLURM_TIME_FORMAT"]
                .iter()
                .any(|prefix| name.starts_with(prefix))
        };
        let seconds =
            environment.get("SORTIE_SLURM_TIMEOUT").and_then(|text| text.parse::<u32>().ok());
        Self {
            environment: environment.without(reformats_or_filters),
            patience: seconds.map_or(PATIENCE, |seconds| Duration::from_secs(seconds.into())),
        }
    }

    pub fn command(&self, program: &str) -> Command {
        Command::new(program, &self.environment)
    }

    /// How long one call may take.
    pub fn patience(&self) -> Duration {
        self.patience
    }

    /// What `program` prints, or an error that quotes its complaint.
    pub fn ask(&self, program: &str, arguments: &[&str]) -> Result<String> {
        self.command(program).args(arguments).read(self.patience)
    }
}
