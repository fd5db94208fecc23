//! What `sbatch` must be given for a script to be read as it is written.

/// The `#SBATCH` line for one option, whose value holds no line break.
pub fn directive(option: &str) -> String {
    let is_special = |c: char| c.is_whitespace() || "\"'\\#".contains(c);
    match option.split_once('=') {
        Some((name, value)) if value.contains(is_special) && !name.contains(is_special) => {
            format!("#SBATCH {name}=\"{}\"", value.replace('\\', r"\\").replace('"', "\\\""))
        }
        _ => format!("#SBATCH {option}"),
    }
}

/// Whether the variable `name` silently beats a script's own options, or describes another job.
pub fn overrides_a_script(name: &str) -> bool {
    const HOW_TO_REACH_SLURM: [&str; 6] = [
        "SLURM_CONF",
        "SLURM_CONF_SERVER",
        "SLURM_CLUSTERS",
        "SLURM_JWT",
        "SLURM_SACK_SOCKET",
        "SLURM_MPI_TYPE",
    ];
    ["SBATCH_", "SRUN_", "SLURM_"].iter().any(|prefix| name.starts_with(prefix))
        && !HOW_TO_REACH_SLURM.contains(&name)
}
