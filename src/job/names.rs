//! sortie's own files in a run's folder.

pub const RECORD: &str = "run.json";
pub const SCRIPT: &str = "job.sh";
pub const OUTPUT: &str = "job.out";
pub const EVENTS: &str = "job.events";
/// What `sbatch` printed, or the processes of a run without a scheduler.
pub const SUBMISSION: &str = "job.submit";
/// The uncommitted changes, as a patch.
pub const CHANGES: &str = "job.diff";
/// A line from each rank, as `sortie where --raw` prints it.
pub const PLACEMENT: &str = "job.placement";

/// In the folder of a pack's first run: the script of the whole job, its output, and its runs.
pub const PACK_SCRIPT: &str = "pack.sh";
pub const PACK_OUTPUT: &str = "pack.out";
pub const PACK_LIST: &str = "pack.json";

pub const ALL: &[&str] = &[
    RECORD,
    SCRIPT,
    OUTPUT,
    EVENTS,
    SUBMISSION,
    CHANGES,
    PLACEMENT,
    PACK_SCRIPT,
    PACK_OUTPUT,
    PACK_LIST,
];
