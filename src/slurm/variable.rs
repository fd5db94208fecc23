//! The names of the environment variables that Slurm sets or reads, as the manual pages of `sbatch`
//! and `srun` describe them.

/// The start of the name of most of them.
pub const PREFIX: &str = "SLURM_";
/// The starts of the names of those that set an option of `sbatch` or of `srun`.
pub const SBATCH_PREFIX: &str = "SBATCH_";
pub const SRUN_PREFIX: &str = "SRUN_";

pub const MEM_PREFIX: &str = "SLURM_MEM_PER_";
pub const NODE_NAME: &str = "SLURMD_NODENAME";
pub const OVERLAP: &str = "SLURM_OVERLAP";
pub const SBATCH_ACCOUNT: &str = "SBATCH_ACCOUNT";
pub const SRUN_CPUS_PER_TASK: &str = "SRUN_CPUS_PER_TASK";

/// Declares a constant such as `JOB_ID` for each variable such as `SLURM_JOB_ID`.
macro_rules! with_prefix {
    ($($name:ident)+) => { $(pub const $name: &str = concat!("SLURM_", stringify!($name));)+ };
}

with_prefix! {
    ACCOUNT ARRAY_JOB_ID ARRAY_TASK_COUNT ARRAY_TASK_ID ARRAY_TASK_MAX ARRAY_TASK_MIN ARRAY_TASK_STEP
    JOB_NUM_NODES RESTART_COUNT
    CONF_SERVER CPUS_ON_NODE CPUS_PER_TASK CPU_BIND CPU_BIND_LIST
    CPU_BIND_TYPE GPUS_ON_NODE GPUS_PER_NODE GPUS_PER_TASK GPU_BIND GRES_FLAGS GTIDS HINT JOBID
    JOB_GPUS JOB_ID JOB_NAME JOB_NODELIST LABELIO LOCALID MEM_PER_CPU MEM_PER_NODE
    MPI_TYPE NNODES NODEID NTASKS NTASKS_PER_GPU NTASKS_PER_NODE OVERCOMMIT PROCID SRUN_COMM_HOST
    SRUN_COMM_PORT STEP_GPUS STEP_ID STEP_NODELIST STEP_NUM_TASKS STEP_TASKS_PER_NODE SUBMIT_DIR TRES_BIND
    TRES_PER_TASK UNBUFFEREDIO
}

/// The bytes of each `$SLURM_NAME` in `script` that has no default, as `${SLURM_NAME:-1}` has.
pub fn uses_without_default(script: &str) -> impl Iterator<Item = std::ops::Range<usize>> {
    script.match_indices(PREFIX).filter_map(|(start, _)| {
        let (before, rest) = script.split_at(start);
        let after = rest.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '_');
        let has_default = after.trim_start_matches(':').starts_with(['-', '=', '+']);
        let is_used = before.ends_with('$') || (before.ends_with("${") && !has_default);
        is_used.then_some(start..script.len() - after.len())
    })
}
