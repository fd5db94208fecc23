//! The parts of a profile that hold for the whole site.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::ModuleReset;
use super::toolchain::variables;
use crate::diagnostic::{OkOrLog, keywords};
use crate::host::{Words, shell};
use crate::node::Backend;
use crate::slurm::Version;

keywords! {
    /// What starts a site's jobs.
    #[derive(Default)]
    pub enum SchedulerKind as "scheduler" {
        #[default]
        Slurm = "slurm",
        Local = "local",
    }
}

keywords! {
    /// Whether the profile has been tested on its cluster.
    #[derive(Default)]
    pub enum ProfileStatus as "status" {
        #[default]
        Untested = "untested",
        Tested = "tested",
    }
}

/// The keys at the top of a profile.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SiteProfile {
    /// The cluster's name and its centre, for people.
    pub description: String,
    /// What starts its jobs; `slurm` by default.
    pub scheduler: SchedulerKind,
    /// Whether the profile has been tested on its cluster.
    pub status: ProfileStatus,
    /// Where the facts come from.
    pub source: Option<String>,
    /// When that source was written.
    #[serde(deserialize_with = "date_or_text")]
    pub date: Option<String>,
    /// The version of Slurm to assume away from the cluster.
    pub slurm_version: Option<Version>,
    /// On the cluster, take the nodes and limits from Slurm. A profile with no partitions does.
    pub ask_cluster: bool,
    /// Partitions to try before the others.
    pub prefer: Vec<String>,
    /// The toolchain for each backend.
    pub default_toolchain: BTreeMap<Backend, String>,
    /// What happens to the loaded modules, for the toolchains that do not say.
    pub module_reset: ModuleReset,
    pub account: AccountRule,
    pub rules: SubmissionRules,
    pub build: BuildRules,
    pub binding: BindingPolicy,
    #[schemars(with = "BTreeMap<String, FrameworkSettings>")]
    pub framework: BTreeMap<Backend, FrameworkSettings>,
    pub file_system: IndexMap<String, FileSystem>,
    pub container: Option<ContainerSettings>,
    /// What else a newcomer should know.
    pub notes: Vec<String>,
}

/// What the centre demands of the account that a job charges.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AccountRule {
    /// A job must name an account.
    pub required: bool,
    /// A regular expression that the usual accounts match in full.
    pub pattern: Option<String>,
    /// An account to show in messages.
    pub example: Option<String>,
    /// The command that lists a user's accounts.
    pub command: Option<String>,
}

impl AccountRule {
    /// Returns false only if there is a pattern and `account` does not match it.
    pub fn is_usual(&self, account: &str) -> bool {
        let whole =
            self.pattern.as_ref().map(|pattern| regex::Regex::new(&format!("^(?:{pattern})$")));
        whole.and_then(OkOrLog::ok_or_log).is_none_or(|pattern| pattern.is_match(account))
    }
}

/// What the centre demands of every job.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SubmissionRules {
    /// Options of sbatch that a job must have, by their long names.
    pub required_options: Vec<String>,
    /// Options that a job must not have, each with the reason.
    pub refused_options: IndexMap<String, String>,
    /// Options that belong on srun and not on sbatch, each with the reason.
    pub step_only_options: IndexMap<String, String>,
    /// Besides ASCII letters and digits, the only characters that a job's name may have.
    pub job_name_characters: Option<String>,
    /// A job cannot name a list of partitions.
    pub one_partition: bool,
    /// A job gets whole nodes by asking for all their GPUs, and not with `--exclusive`.
    pub whole_nodes_by_count: bool,
    /// The threads of each core that a job gets unless it says, where that is not all of them.
    pub threads_per_core: Option<u32>,
    /// A job gets a core's second thread with `--hint=multithread`, and not with `--threads-per-core`.
    pub threads_by_hint: bool,
    /// Launchers that the site lacks.
    pub absent_launchers: Vec<String>,
}

/// Where and how the centre lets people build.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct BuildRules {
    /// Login nodes cannot build.
    pub in_job: bool,
    /// Where build jobs go, if not where the shape would.
    pub partition: Option<String>,
    /// The most compilers at once on a login node.
    pub max_login_jobs: Option<u32>,
    /// Whether compute nodes can download.
    pub compute_nodes_online: Option<bool>,
}

/// The memory and network settings that go with a placement on this site.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct BindingPolicy {
    /// The centre advises taking memory from the NUMA domain of the rank's cores.
    pub local_memory: bool,
    /// The centre's own launch lines let Slurm bind GPUs to tasks, also with GPU-aware MPI.
    pub gpus_per_task: bool,
    pub nic_policy: Option<NicPolicy>,
    /// Variables that name a cache, such as `TRITON_CACHE_DIR`. Under PyTorch or JAX, each that is unset gets a folder of the job's own on each node.
    #[serde(deserialize_with = "variable_names")]
    #[schemars(with = "Vec<String>")]
    pub caches: Vec<String>,
    /// The folder on each node that holds those caches; `/tmp` by default. May hold `$VAR`.
    pub cache_folder: Option<String>,
}

impl BindingPolicy {
    /// Whether `sortie bind` has anything to do with it.
    pub fn concerns_ranks(&self) -> bool {
        self.local_memory || self.nic_policy.is_some() || !self.caches.is_empty()
    }
}

/// What the centre's guide gives a job of PyTorch or JAX on the GPUs of one backend.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct FrameworkSettings {
    /// NAME is the GPUs' backend. The network plugin of NCCL or RCCL: a job on several nodes gets these modules if they load.
    #[serde(deserialize_with = "Words::into_list")]
    #[schemars(with = "Words")]
    pub modules: Vec<String>,
    /// Variables for a job that has no value for them. Values may hold `$VAR`.
    #[serde(deserialize_with = "variables")]
    pub env: IndexMap<String, String>,
    /// Where these settings and the caches come from.
    pub source: Option<String>,
}

/// How to tell the MPI library to use the network card near a rank.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NicPolicy {
    /// The variable that tells the MPI library which network card to use.
    pub variable: String,
    /// The value for the card near the rank's cores, which must lie in one NUMA domain.
    pub near_cores: String,
    /// The value that takes the place of `near_cores` for a rank whose cores span NUMA domains.
    pub anywhere: Option<String>,
    /// Whether the site's environment sets `near_cores` for every job.
    #[serde(default)]
    pub is_default: bool,
    /// The value for the card near its GPU, which needs `gpu_switch` set to 1.
    pub near_gpu: Option<String>,
    /// The variable that switches GPU-aware MPI on.
    pub gpu_switch: Option<String>,
}

/// One of the centre's file systems.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FileSystem {
    /// May hold variables, and `<user>` and `<project>`.
    pub path: String,
    /// Shown as written.
    pub quota: Option<String>,
    /// Files are deleted after so many days.
    pub purge_days: Option<u32>,
    /// Each node sees its own.
    #[serde(default)]
    pub node_local: bool,
    /// Compute nodes do not see it.
    #[serde(default)]
    pub login_only: bool,
    /// For `home`, why builds and runs do not belong there. A `quota` of up to 100 GiB is a reason too.
    pub unfit: Option<String>,
    /// Which of the folders `store` and `runs` the centre would have here.
    #[serde(default)]
    pub suits: Vec<String>,
}

/// How containers run on this site.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ContainerSettings {
    /// `apptainer` or `singularity`.
    pub runtime: Option<String>,
    /// Loaded to get the runtime.
    pub modules: Vec<String>,
    /// Folders to bind. May hold `<project>`.
    pub binds: Vec<String>,
    /// Where the centre keeps images.
    pub images: Vec<String>,
    /// Login nodes cannot run containers.
    pub compute_nodes_only: bool,
    /// `srun --mpi` for an image that uses its own MPI.
    pub pmi: Option<String>,
    /// The oldest GPU toolkit that the driver accepts in an image.
    pub oldest_toolkit: Option<String>,
    /// The newest GPU toolkit that the driver accepts in an image.
    pub newest_toolkit: Option<String>,
}

/// Accepts text or one of TOML's bare dates.
fn date_or_text<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    Ok(Some(match toml::Value::deserialize(from)? {
        toml::Value::String(text) => text,
        other => other.to_string(),
    }))
}

fn variable_names<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    let names = Words::into_list(from)?;
    match names.iter().find(|name| !shell::is_variable_name(name)) {
        Some(name) => {
            Err(serde::de::Error::custom(format!("`{name}` is not a name for a variable")))
        }
        None => Ok(names),
    }
}
