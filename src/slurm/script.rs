//! The lines of bash in which a job's script deals with Slurm.

/// The job's id and the number of its restarts, which together name an attempt.
pub const ATTEMPT: &str = "$SLURM_JOB_ID ${SLURM_RESTART_COUNT:-0}";

/// Notes the job's state, its reason and its time of preemption through the script's `sortie_note`.
pub const NOTE_STATE: &str = r#"# Slurm often signals the ranks before this script, so ask whether it is ending the job.
unset "${!SQUEUE_@}" SLURM_CLUSTERS SLURM_TIME_FORMAT
sortie_note slurm "$(timeout 30 squeue -a -h -t all -j "$SLURM_JOB_ID" -O State:30,Reason:60,PreemptTime:30 | grep -m1 '^[A-Z_]\+  ')"
"#;

/// Makes srun put the rank's number in front of each piece of output.
pub const LABEL_OUTPUT: &str = "unset SLURM_UNBUFFEREDIO
export SLURM_LABELIO=1 # the monitor joins long lines by these labels, and takes them off
";
pub const STOP_LABELLING: &str = "unset SLURM_LABELIO\n";

pub const EXPORT_ALL: &str =
    "export SLURM_EXPORT_ENV=ALL # or after --export=NONE the ranks lack what is set here\n";

/// Sends the script's output to `file`, unless it goes there already.
pub fn redirect_output(file: &str) -> String {
    format!(
        "# Slurm 26 drops each backslash from the path of the output.\n\
         [[ -z $SLURM_JOB_ID || /dev/stdout -ef {file} ]] || exec >>{file} 2>&1\n"
    )
}

/// Sends `signal` to every step of the job, and not to its script.
pub fn signal_steps(signal: impl std::fmt::Display) -> String {
    format!("scancel --signal={signal} \"$SLURM_JOB_ID\"")
}
