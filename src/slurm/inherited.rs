//! What a job or a step leaves in the environment, and must not pass on to the next one.

use super::{overrides_a_script, variable};
use crate::host::Environment;

/// After `SLURM_`, the starts of the names that describe one step, or that srun reads as options. A
/// centre's own variables, such as `SLURM_TMPDIR`, are not among them.
const OF_A_STEP: &str = "BCAST CONSTRAINT CPUS_PER_ CPU_ DIST EPILOG EXACT EXCLUSIVE EXPORT_ENV GPU GRES \
    GTIDS HINT IMMEDIATE KILL_BAD_EXIT LABELIO LAUNCH_ LOCALID MEM_ NODEID NPROCS NTASKS OPEN_MODE \
    OVERCOMMIT PMI PROCID PROLOG PTY_ REMOTE_CWD SRUN_ STD STEP TASK_ THREAD TIMELIMIT TRES_ \
    UNBUFFEREDIO WAIT WORKING_DIR";
/// These tell which GPUs a process can reach, and shape no launch.
const OF_THE_PROCESS: [&str; 2] = [variable::GPUS_ON_NODE, variable::STEP_GPUS];
/// The starts of the names by which an MPI finds the launcher that started it.
const OF_A_RANK: &str = "MPI_LOCAL OMPI_COMM_WORLD_ PMIX_BFROP_ PMIX_DSTORE_ PMIX_GDS_MODULE PMIX_HOSTNAME \
    PMIX_NAMESPACE PMIX_PTL_MODULE PMIX_RANK PMIX_SECURITY_MODE PMIX_SERVER_ PMIX_SYSTEM_TMPDIR \
    PMIX_VERSION PMI_CONTROL_PORT PMI_FD PMI_ID PMI_JOBID PMI_LOCAL_ PMI_PORT PMI_RANK \
    PMI_SHARED_SECRET PMI_SIZE PMI_UNIVERSE_SIZE";
/// Slurm sets these to a job's GPUs. It leaves them as they are on a node that has other GPUs, or none.
pub(super) const VISIBLE_GPUS: [&str; 5] = [
    "CUDA_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
];
/// The ids from here on are those of a batch script, of the shell of `salloc`, and the like. Slurm 26
/// writes them as negative numbers.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

fn starts_with_one(name: &str, starts: &str) -> bool {
    starts.split(' ').any(|start| name.starts_with(start))
}

/// Whether this process belongs to a step that takes CPUs from its job, as under `srun --pty bash`.
pub fn is_in_step(environment: &Environment) -> bool {
    let id = environment.get(variable::STEP_ID).and_then(|id| id.parse::<u32>().ok());
    id.is_some_and(|id| id < FIRST_SPECIAL_STEP)
}

/// Whether `name` is a part of the link between the caller's own launcher and its MPI.
fn is_of_callers_mpi(name: &str, environment: &Environment) -> bool {
    // srun sets the plugin in every step. An interactive step's is `none`, unless the user has set it since.
    let is_steps_plugin = || {
        is_in_step(environment)
            || (environment.get(variable::STEP_ID).is_some()
                && environment.get(name) == Some("none"))
    };
    starts_with_one(name, OF_A_RANK) || (name == variable::MPI_TYPE && is_steps_plugin())
}

/// The environment for what starts steps in the caller's allocation: the job's variables, without the
/// caller's own shape. Inside a step, the new steps share that one's resources, which it never gives up.
pub fn for_steps(environment: &Environment) -> Environment {
    let is_of_a_step = |name: &str| {
        name.strip_prefix(variable::PREFIX).is_some_and(|rest| starts_with_one(rest, OF_A_STEP))
            && !OF_THE_PROCESS.contains(&name)
    };
    let mut left = environment.without(|name| {
        name.starts_with(variable::SRUN_PREFIX)
            || is_of_a_step(name)
            || is_of_callers_mpi(name, environment)
    });
    if is_in_step(environment) {
        left.set(variable::OVERLAP, "1");
    }
    left
}

/// The environment for a build in the caller's allocation. A build may start steps, as a test of MPI
/// does, and sizes itself by the job's CPUs and memory.
pub fn for_builds(environment: &Environment) -> Environment {
    let mut left = for_steps(environment);
    left.set(variable::OVERLAP, "1");
    for name in [variable::CPUS_PER_TASK, variable::MEM_PER_NODE, variable::MEM_PER_CPU] {
        environment.get(name).inspect(|value| left.set(name, value));
    }
    left
}

/// The environment for the samplers' step. Its nodes must not take this one's GPUs for their own, and
/// the job's choices for its own steps, such as a plugin's options or an output file, do not suit it.
pub fn for_sampler(environment: &Environment) -> Environment {
    let is_kept = |name: &str| {
        [
            "CONF",
            "JOB_ID",
            "JOBID",
            "JOB_NODELIST",
            "NODELIST",
            "JOB_NUM_NODES",
            "NNODES",
            "JOB_CPUS_PER_NODE",
            "HET_",
        ]
        .iter()
        .any(|start| name.starts_with(start))
    };
    environment.without(|name| {
        name.strip_prefix(variable::PREFIX).is_some_and(|rest| !is_kept(rest))
            || name.starts_with(variable::SRUN_PREFIX)
            || name.starts_with("_SLURM_SPANK")
            || VISIBLE_GPUS.contains(&name)
    })
}

/// The environment for a new job, which must not take after a job that the caller is in.
pub fn for_jobs(environment: &Environment) -> Environment {
    // A centre's folder for one job's temporary files ends with that job.
    let is_jobs_folder = |path: &str| {
        path.split(|c: char| !c.is_ascii_digit())
            .any(|it| Some(it) == environment.get(variable::JOB_ID))
    };
    let is_of_node = |name: &str| {
        name.starts_with("SLURMD_")
            || VISIBLE_GPUS.contains(&name)
            || is_of_callers_mpi(name, environment)
            || (name == "TMPDIR" && environment.get(name).is_some_and(is_jobs_folder))
    };
    let is_on_node = environment.get(variable::NODE_NAME).is_some();
    environment.without(|name| overrides_a_script(name) || (is_on_node && is_of_node(name)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn left(of: fn(&Environment) -> Environment, text: &str) -> String {
        let given: Environment = text.split(' ').filter_map(|it| it.split_once('=')).collect();
        Vec::from_iter(of(&given).names()).join(" ")
    }

    #[test]
    fn only_what_the_caller_s_job_or_step_has_set_is_dropped() {
        let own =
            "CUDA_VISIBLE_DEVICES=1 PMIX_MCA_gds=hash SLURM_MPI_TYPE=pmix TMPDIR=/local/job.71";
        assert_eq!(left(for_jobs, own), "CUDA_VISIBLE_DEVICES PMIX_MCA_gds SLURM_MPI_TYPE TMPDIR");
        let job = format!("{own} SLURMD_NODENAME=n SLURM_JOB_ID=7 SLURM_NTASKS=2 SLURM_TMPDIR=/t");
        assert_eq!(left(for_jobs, &job), "PMIX_MCA_gds SLURM_MPI_TYPE TMPDIR");
        let step = format!("{job} SLURM_JOB_ID=71 SLURM_STEP_ID=0 PMI_FD=9 SLURM_CPU_BIND=cores");
        assert_eq!(left(for_jobs, &step), "PMIX_MCA_gds");
        assert_eq!(
            left(for_steps, &step),
            "CUDA_VISIBLE_DEVICES PMIX_MCA_gds SLURMD_NODENAME SLURM_JOB_ID SLURM_OVERLAP SLURM_TMPDIR TMPDIR"
        );
        assert_eq!(left(for_steps, "SLURM_STEP_ID=-5"), "");
        assert_eq!(left(for_steps, "SLURM_STEP_ID=4294967290 SLURM_MPI_TYPE=none"), "");
        assert_eq!(left(for_steps, "SLURM_STEP_ID=-6 SLURM_MPI_TYPE=pmix"), "SLURM_MPI_TYPE");
    }
}
