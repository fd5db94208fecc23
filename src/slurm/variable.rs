//! The names of the environment variables that Slurm sets or reads, as the manual pages of `sbatch`
//! and `srun` describe them.

/// The start of the name of most of them.
pub const PREFIX: &str = "SLURM_";
/// The starts of the names of those that set an option of `sbatch` or of `srun`.
pub const SBATCH_PREFIX: &str = "SBATCH_";
pub const SRUN_PREFIX: &str = "SRUN_";

pub const ACCOUNT: &str = "SLURM_ACCOUNT";
pub const ARRAY_JOB_ID: &str = "SLURM_ARRAY_JOB_ID";
pub const ARRAY_TASK_ID: &str = "SLURM_ARRAY_TASK_ID";
pub const CONF_SERVER: &str = "SLURM_CONF_SERVER";
pub const CPUS_ON_NODE: &str = "SLURM_CPUS_ON_NODE";
pub const CPUS_PER_TASK: &str = "SLURM_CPUS_PER_TASK";
pub const CPU_BIND: &str = "SLURM_CPU_BIND";
pub const CPU_BIND_LIST: &str = "SLURM_CPU_BIND_LIST";
pub const CPU_BIND_TYPE: &str = "SLURM_CPU_BIND_TYPE";
pub const GPUS_ON_NODE: &str = "SLURM_GPUS_ON_NODE";
pub const GPUS_PER_NODE: &str = "SLURM_GPUS_PER_NODE";
pub const GPUS_PER_TASK: &str = "SLURM_GPUS_PER_TASK";
pub const GPU_BIND: &str = "SLURM_GPU_BIND";
pub const GRES_FLAGS: &str = "SLURM_GRES_FLAGS";
pub const GTIDS: &str = "SLURM_GTIDS";
pub const HINT: &str = "SLURM_HINT";
pub const JOBID: &str = "SLURM_JOBID";
pub const JOB_CPUS_PER_NODE: &str = "SLURM_JOB_CPUS_PER_NODE";
pub const JOB_GPUS: &str = "SLURM_JOB_GPUS";
pub const JOB_ID: &str = "SLURM_JOB_ID";
pub const JOB_NAME: &str = "SLURM_JOB_NAME";
pub const JOB_NODELIST: &str = "SLURM_JOB_NODELIST";
pub const LABELIO: &str = "SLURM_LABELIO";
pub const LOCALID: &str = "SLURM_LOCALID";
pub const MEM_PER_CPU: &str = "SLURM_MEM_PER_CPU";
pub const MEM_PREFIX: &str = "SLURM_MEM_PER_";
pub const MEM_PER_NODE: &str = "SLURM_MEM_PER_NODE";
pub const MPI_TYPE: &str = "SLURM_MPI_TYPE";
pub const NNODES: &str = "SLURM_NNODES";
pub const NODEID: &str = "SLURM_NODEID";
pub const NODE_NAME: &str = "SLURMD_NODENAME";
pub const NTASKS: &str = "SLURM_NTASKS";
pub const NTASKS_PER_GPU: &str = "SLURM_NTASKS_PER_GPU";
pub const NTASKS_PER_NODE: &str = "SLURM_NTASKS_PER_NODE";
pub const OVERCOMMIT: &str = "SLURM_OVERCOMMIT";
pub const PROCID: &str = "SLURM_PROCID";
pub const SBATCH_ACCOUNT: &str = "SBATCH_ACCOUNT";
pub const SRUN_COMM_HOST: &str = "SLURM_SRUN_COMM_HOST";
pub const SRUN_COMM_PORT: &str = "SLURM_SRUN_COMM_PORT";
pub const SRUN_CPUS_PER_TASK: &str = "SRUN_CPUS_PER_TASK";
pub const STEP_GPUS: &str = "SLURM_STEP_GPUS";
pub const STEP_ID: &str = "SLURM_STEP_ID";
pub const STEP_NODELIST: &str = "SLURM_STEP_NODELIST";
pub const STEP_NUM_TASKS: &str = "SLURM_STEP_NUM_TASKS";
pub const STEP_TASKS_PER_NODE: &str = "SLURM_STEP_TASKS_PER_NODE";
pub const TRES_BIND: &str = "SLURM_TRES_BIND";
pub const TRES_PER_TASK: &str = "SLURM_TRES_PER_TASK";
pub const UNBUFFEREDIO: &str = "SLURM_UNBUFFEREDIO";
