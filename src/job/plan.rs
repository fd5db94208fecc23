//! All that a job does, as values. The checks read these, and `render` makes the script of them.

use std::path::PathBuf;
use std::rc::Rc;

use super::{Binding, InputPlan, Rendezvous, SharedSetup};
use crate::host::Word;
use crate::profiler::Profiling;
use crate::recipe::StopSignal;
use crate::shape::JobHost;

/// One run's job, from its request to its last command.
#[derive(Clone, Default)]
pub struct JobPlan {
    /// The comment at the top of the script.
    pub title: String,
    pub host: JobHost,
    /// This is `None` unless the job runs in an allocation that the user holds.
    pub share: Option<Rc<AllocationShare>>,
    /// Whether it runs side by side with others, on the cores and GPUs that its supervisor gives it.
    pub is_seated: bool,
    /// The options for `sbatch`, each one unquoted word.
    pub options: Vec<String>,
    /// The folder that the job works in.
    pub dir: PathBuf,
    pub inputs: InputPlan,
    /// The modules and the variables, with the job's `env` among them.
    pub setup: Rc<SharedSetup>,
    /// The recipe's `before`, as bash with its placeholders filled in.
    pub before: Option<String>,
    pub launch: LaunchPlan,
    pub after: Option<String>,
    /// This is `None` for a script that must run without sortie.
    pub supervision: Option<Supervision>,
}

/// The part of a user's allocation that a job runs in.
#[derive(Debug, PartialEq)]
pub struct AllocationShare {
    pub id: String,
    /// Each node's name, and its number of ranks.
    pub ranks: Vec<(String, u32)>,
    pub cpus_per_rank: u32,
    pub gpus_per_node: u32,
}

/// The job's command, and all that stands in front of it.
#[derive(Clone, Default)]
pub struct LaunchPlan {
    /// The launcher, and what gives each rank its cores and GPUs.
    pub binding: Rc<Binding>,
    pub ranks: u32,
    /// Assignments for the launcher, from `Launcher::guards`.
    pub guards: Vec<&'static str>,
    /// This is present under the frameworks `torch` and `jax`.
    pub rendezvous: Option<Rendezvous>,
    pub container: Option<ContainerStart>,
    pub profiling: Option<Profiling>,
    pub command: Vec<Word>,
    /// The command of an attempt that finds the checkpoint of `InputPlan`.
    pub restart: Option<Vec<Word>>,
    pub stdin: Option<PathBuf>,
    /// Where the command is started, from the job's folder. It is empty for that folder itself.
    pub subfolder: PathBuf,
}

/// How each rank enters its container.
#[derive(Clone, Default)]
pub struct ContainerStart {
    /// A wrapper that makes the rank's variables outrank the image's own.
    pub carrier: Vec<Word>,
    /// The runtime, its options and the image.
    pub words: Vec<Word>,
    /// The image's file, and its size and time when it was examined.
    pub stamp: Option<(PathBuf, String)>,
}

/// What sortie does inside the job, so that it can judge the run afterwards.
#[derive(Clone, Default)]
pub struct Supervision {
    /// The copy of sortie that the job calls.
    pub sortie: PathBuf,
    /// Whether the job first asks if the runs before it have passed and it has attempts left.
    pub asks_at_start: bool,
    /// Whether the job asks at its end to be requeued, or to fail for the sake of the jobs after it.
    pub asks_at_end: bool,
    /// Whether the job compares the files that it uses in place with what was submitted.
    pub verifies_at_start: bool,
    pub verifies_at_end: bool,
    /// Whether the job works in a copy of its project.
    pub copies_project: bool,
    /// A file, and what it must hold for the build folder to be the one that was submitted.
    pub build_stamp: Option<(PathBuf, String)>,
    /// Whether a file beside the script names the job's folder, so that a copy of it cannot run.
    pub is_tied_to_dir: bool,
    pub signal: Option<StopSignal>,
    /// Defaults under which an MPI reports each `MPI_Abort`, whatever its launcher passes on.
    pub abort_variables: Vec<(&'static str, &'static str)>,
}
