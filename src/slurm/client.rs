//! Runs Slurm's commands, with a time limit and without the user's output settings.

use std::time::Duration;

use super::{inherited, name_on_record};
use crate::diagnostic::Result;
use crate::host::{Command, Environment};

/// Slurm's own retries against a silent controller last about a minute.
const TIMEOUT: Duration = Duration::from_secs(45);

/// Runs Slurm's commands against one cluster.
#[derive(Clone)]
pub struct Client {
    environment: Environment,
    timeout: Duration,
    /// The name of this machine's cluster.
    home: Option<String>,
    other_cluster: Option<String>,
}

/// The cluster, or the list of them, that Slurm's commands reach unless they are told another.
pub fn default_cluster(environment: &Environment) -> Option<String> {
    environment.get("SLURM_CLUSTERS").map(str::to_owned).or_else(|| home_cluster(environment))
}

/// The configuration decides whom the commands reach. The variable may be left from another job.
fn home_cluster(environment: &Environment) -> Option<String> {
    name_on_record(&environment.without(|name| name == "SLURM_CLUSTER_NAME"))
        .or_else(|| name_on_record(environment))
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
            timeout: seconds.map_or(TIMEOUT, |seconds| Duration::from_secs(seconds.into())),
            home: None,
            other_cluster: None,
        }
    }

    /// A client that submits and follows jobs, which must not take after a job that the user is in.
    pub fn for_jobs(environment: &Environment) -> Self {
        let home = home_cluster(environment);
        Self { home, ..Self::new(&inherited::for_jobs(environment)) }
    }

    /// A client that asks `cluster`, whatever cluster this machine is on and `SLURM_CLUSTERS` now names.
    pub fn on(&self, cluster: Option<&str>) -> Self {
        let Some(cluster) = cluster else { return self.clone() };
        let is_home = self.home.as_ref().is_some_and(|home| home.eq_ignore_ascii_case(cluster));
        let is_outdated =
            |name: &str| name == "SLURM_CLUSTERS" && self.environment.get(name) != Some(cluster);
        Self {
            environment: self.environment.without(is_outdated),
            timeout: self.timeout,
            home: self.home.clone(),
            other_cluster: (!is_home).then(|| cluster.to_owned()),
        }
    }

    /// The same client, whose commands get just `environment`.
    pub fn with_environment(&self, environment: Environment) -> Self {
        Self { environment, ..self.clone() }
    }

    pub(super) fn variable(&self, name: &str) -> Option<&str> {
        self.environment.raw(name)
    }

    pub fn other_cluster(&self) -> Option<&str> {
        self.other_cluster.as_deref()
    }

    /// The option that sends a command to the other cluster.
    pub fn cluster_option(&self) -> Option<String> {
        self.other_cluster().map(|cluster| format!("--clusters={cluster}"))
    }

    pub fn command(&self, program: &str) -> Command {
        Command::new(program, &self.environment)
    }

    /// How long one call may take.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// What `program` prints, or an error that quotes its complaint.
    pub fn ask(&self, program: &str, arguments: &[&str]) -> Result<String> {
        self.command(program).args(self.cluster_option()).args(arguments).read(self.timeout)
    }
}
