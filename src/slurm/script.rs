//! The lines of bash in which a job's script deals with Slurm.

use super::hostlist;
use super::sampling::SAMPLER_STEP;
use crate::host::shell::quote;

/// The job's id and the number of its restarts, which together name an attempt.
pub const ATTEMPT: &str = "$sortie_job ${SLURM_RESTART_COUNT:-0}";
/// The number that Slurm's messages give the job.
pub const JOB_NUMBER: &str = "$SLURM_JOB_ID";

/// Sets `sortie_job` in an allocation, which the other lines here give to Slurm's commands.
pub const NAME_ALLOCATION: &str = "sortie_job=$SLURM_JOB_ID\n";
/// Does the same in a batch job.
pub const NAME_JOB: &str = r#"# In an array, the job's number can stand for all the tasks.
sortie_job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_JOB_ID:+_$SLURM_ARRAY_TASK_ID}
"#;
pub const HIDE_ARRAY: &str =
    "unset \"${!SLURM_ARRAY_@}\" # or a program could choose its work by the task's number\n";

/// Notes the job's state, its reason and its time of preemption through the script's `sortie_note`.
pub const NOTE_STATE: &str = r#"# Slurm often signals the ranks before this script, so ask whether it is ending the job.
unset "${!SQUEUE_@}" SLURM_CLUSTERS SLURM_TIME_FORMAT
sortie_note slurm "$(timeout 30 squeue -a -h -t all -j "$sortie_job" -O State:30,Reason:60,PreemptTime:30 | grep -m1 '^[A-Z_]\+  ')"
"#;

/// Makes srun put the rank's number in front of each piece of output.
pub const LABEL_OUTPUT: &str = "unset SLURM_UNBUFFEREDIO
export SLURM_LABELIO=1 # the monitor joins long lines by these labels, and takes them off
";
pub const STOP_LABELLING: &str = "unset SLURM_LABELIO\n";

pub const EXPORT_ALL: &str =
    "export SLURM_EXPORT_ENV=ALL # or after --export=NONE the ranks lack what is set here\n";

/// Has the ranks of PyTorch meet on the job's first node, at a port that follows from the job's id.
pub const MEETING_PLACE: &str = r#"MASTER_ADDR=${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)}
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((30010 + SLURM_JOB_ID % 2758))}
"#;

/// Sends the script's output to `file`, unless it goes there already.
pub fn redirect_output(file: &str) -> String {
    format!(
        "# Slurm 26 drops each backslash from the path of the output.\n\
         [[ -z $SLURM_JOB_ID || /dev/stdout -ef {file} ]] || exec >>{file} 2>&1\n"
    )
}

/// Sends `signal` to every step of the job, and not to its script.
pub fn signal_steps(signal: impl std::fmt::Display) -> String {
    format!("scancel --signal={signal} \"$sortie_job\"")
}

/// The name of the steps that sortie starts in a user's allocation, by which its runs know each other.
pub const STEP_NAME: &str = "sortie-run";

/// Gives a script in the allocation `id` the variables of a batch job with `ranks` on each of its nodes.
/// `srun` and `mpiexec` take their defaults from these. `gpus` is the number on each node.
pub fn as_own_job(id: &str, ranks: &[(String, u32)], cpus_per_rank: u32, gpus: u32) -> String {
    let hosts = quote(&hostlist::fold(ranks.iter().map(|(name, _)| name))).into_owned();
    let of_alike = |same: &[(String, u32)]| match same {
        [(_, each)] => each.to_string(),
        _ => format!("{}(x{})", same[0].1, same.len()),
    };
    let layout = Vec::from_iter(ranks.chunk_by(|a, b| a.1 == b.1).map(of_alike)).join(",");
    let (nodes, all) = (ranks.len(), ranks.iter().map(|(_, each)| each).sum::<u32>());
    let mut on_each = String::new();
    if let [(_, each), others @ ..] = ranks
        && others.iter().all(|(_, other)| other == each)
    {
        on_each += &format!(" SLURM_NTASKS_PER_NODE={each}");
        on_each.extend((gpus > 0).then(|| format!(" SLURM_GPUS_PER_NODE={gpus}")));
    }
    format!(
        r#"if [[ $SLURM_JOB_ID == {id} ]]; then
    export SLURM_JOB_NODELIST={hosts} SLURM_NODELIST={hosts} SLURM_JOB_NUM_NODES={nodes} SLURM_NNODES={nodes}
    export SLURM_NTASKS={all} SLURM_NPROCS={all} SLURM_TASKS_PER_NODE='{layout}' SLURM_CPUS_PER_TASK={cpus_per_rank}
    export SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0{on_each}
    unset SLURM_TRES_PER_TASK
fi
"#,
        id = quote(id)
    )
}

/// Keeps the script's steps from waiting for one that may never end, such as a shell. `trial` is the
/// `srun` of the script's only launch: if that finds room, nothing needs to be shared.
pub fn share_if_busy(trial: Option<&str>) -> String {
    let is_full = trial.map(|srun| format!(" &&\n    ! {srun} --immediate=1 true &>/dev/null"));
    format!(
        r#"sortie_steps=$(unset "${{!SQUEUE_@}}"; timeout 30 squeue -a -h -s -j "$SLURM_JOB_ID" -o '%i %j' 2>/dev/null || echo '?.0 ?')
sortie_steps=$(grep '^[^ ]*\.[0-9]' <<<"$sortie_steps" | grep -v ' {SAMPLER_STEP}$' || :)
if [[ $sortie_steps && -z ${{SLURM_OVERLAP:-}} ]]{is_full}; then
    if grep -qv ' {STEP_NAME}$' <<<"$sortie_steps"; then
        echo "sortie: other steps are running in allocation $SLURM_JOB_ID, and this run shares their cores, memory and GPUs" >&2
        export SLURM_OVERLAP=1
    else
        echo "sortie: other runs are using allocation $SLURM_JOB_ID, and this one starts as soon as they leave room" >&2
    fi
fi
"#,
        is_full = is_full.unwrap_or_default()
    )
}
