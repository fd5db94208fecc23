//! Mistakes of the kinds that stand in real clusters' pages and users' notes.

use super::{LUMI, check};
use crate::support::{Sandbox, require};

const ADASTRA: &str = "\
#SBATCH --account=abc1234 --constraint=MI250 --nodes=1 --exclusive --time=10
srun --ntasks-per-node=8 --cpu-bind=none --mem-bind=none -- ./pin.sh ./solver input
";

/// Its layout is chosen by the later of two functions with one name.
fn with_wrapper(cores: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    let wrapper = format!(
        r#"set -eu
function layout() {{ cores=(0 0 0 0 0 0 0 0); }}
function layout() {{
    cores=({cores})
    gpus=('0' '1' '2' '3' '4' '5' '6' '7')
}}
"${{LAYOUT:-layout}}"
if [ ! -z ${{gpus+x}} ]; then
    export ROCR_VISIBLE_DEVICES="${{gpus[$((${{SLURM_LOCALID}} % ${{#gpus[@]}}))]}}"
fi
exec numactl --localalloc --physcpubind="${{cores[SLURM_LOCALID]}}" -- "${{@}}"
"#
    );
    sandbox.script("pin.sh", &wrapper);
    sandbox
}

#[test]
fn core_lists_that_put_ranks_far_from_their_gpus() {
    let right = with_wrapper("48-55 56-63 16-23 24-31 0-7 8-15 32-39 40-47");
    check(&right, "adastra", ADASTRA).is(&[]);
    for (cores, ranks) in [
        ("40-47 56-63 16-23 24-31 0-7 8-15 32-39 48-55", "ranks 0, 7 run"),
        ("0-7 8-15 16-23 24-31 32-39 40-47 48-55 56-63", "ranks 0, 1, 4, 5, 6, 7 run"),
    ] {
        let sandbox = with_wrapper(cores);
        check(&sandbox, "adastra", ADASTRA).is(&["warning far-gpu 12"]);
        sandbox
            .sortie(["check", "job.sh", "--site", "adastra"])
            .success()
            .says(ranks)
            .says("pin.sh:12");
        sandbox.sortie(["check", "job.sh", "--site", "adastra", "--strict"]).status(1);
    }
}

#[test]
fn a_rank_in_a_profilers_file_name() {
    let sandbox = Sandbox::new();
    let command = "rocprof --stats -o trace_${SLURM_JOBID}.${SLURM_PROCID}.csv ../app input";
    check(&sandbox, "lumi", &format!("{LUMI}srun {command}\n"))
        .is(&["error rank-variable-expanded-early 4"]);
    check(&sandbox, "lumi", &format!("{LUMI}srun bash -c '{command}'\n")).is(&[]);
}

#[test]
fn a_comment_after_a_backslash_and_a_pasted_dash() {
    let sandbox = Sandbox::new();
    let script = "\
PARTITION=gpuMI100x8-interactive
srun --tasks-per-node=1 --nodes=1 --partition=$PARTITION --time=00:30:00 \\
  --account=abcd-delta-gpu \\    # <- one that \"accounts\" lists
  --gpus-per-node=1 --x11 \\
  xterm
hipcc \u{2013}offload-arch=gfx908 app.cpp
";
    check(&sandbox, "delta", script)
        .is(&["error broken-continuation 4", "error typographic-character 7"]);
    insta::assert_snapshot!(
        sandbox.sortie(["check", "job.sh", "--site", "delta"]).status(1).stdout
    );
    let corrected =
        script.replace("    # <- one that \"accounts\" lists", "").replace('\u{2013}', "--");
    check(&sandbox, "delta", &corrected).is(&[]);
    check(&sandbox, "delta", &corrected.replace("00:30", "02:30")).is(&["error over-limit 3"]);
}

#[test]
fn gpu_aware_mpi_for_a_program_that_hipcc_linked() {
    if !require("gcc") {
        return;
    }
    let sandbox = Sandbox::new();
    // Empty libraries under the names of Cray's.
    let build = "for name in libmpi_gnu_123.so.12 libmpi_gtl_hsa.so.0; do
            gcc -x c -shared -Wl,-soname,$name -o $name /dev/null
        done
        echo 'int main() {}' > app.c
        gcc -Wl,--no-as-needed -o without app.c libmpi_gnu_123.so.12
        gcc -Wl,--no-as-needed -o with app.c libmpi_gnu_123.so.12 libmpi_gtl_hsa.so.0";
    sandbox.bash(build).success();
    let script = |lines| format!("{LUMI}export MPICH_GPU_SUPPORT_ENABLED=1\n{lines}\n");
    check(&sandbox, "lumi", &script("srun ./without")).is(&["error gpu-mpi-not-linked 5"]);
    check(&sandbox, "lumi", &script("srun ./with")).is(&[]);
    check(&sandbox, "lumi", &script("export CXX=hipcc\nmake\nsrun ./app"))
        .is(&["warning gpu-mpi-not-linked 5"]);
    check(&sandbox, "lumi", &script("export CXX=CC\nmake\nsrun ./without")).is(&[]);
}
