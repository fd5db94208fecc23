//! More ways to make each mistake than the manual shows, and how to allow one.

use super::{LUMI, MAP, check};
use crate::support::{Cluster, Sandbox};

#[test]
fn in_the_request() {
    let sandbox = Sandbox::new();
    for (site, directives, problem) in [
        ("lumi", "#SBACTH -N1", "warning directive-ignored"),
        ("lumi", "#sbatch -N1", "warning directive-ignored"),
        ("lumi", "  #SBATCH -N1", "warning directive-ignored"),
        ("lumi", "#SBATCH --ntask-per-node=8", "error directive-ignored"),
        ("lumi", "#SBATCH --cpu-bind=cores", "error invalid-option"),
        ("lumi", "#SBATCH -J my job", "error invalid-option"),
        ("lumi", "#SBATCH --time=2h", "error invalid-option"),
        ("lumi", "#SBATCH \u{2013}nodes=2", "error typographic-character"),
        ("lumi", "#SBATCH --nodes=${N}", "error directive-variable"),
        ("lumi", "#SBATCH -p dev-g -t 3:00:01", "error over-limit"),
        ("lumi", "#SBATCH -n $((2 * 4))", "error directive-variable"),
        ("lumi", "#SBATCH $MORE", "error directive-variable"),
        ("lumi", "#SBATCH --memory=4G", "error directive-ignored"),
        ("lumi", "#SBATCH -t 4-0", "error over-limit"),
        ("lumi", "#SBATCH -p small --gres=gpu:1", "error does-not-fit"),
        ("lumi", "#SBATCH -p small-g -N1 -G9", "error does-not-fit"),
        ("lumi", "#SBATCH -p small-g --gres=gpu:a100:1", "error does-not-fit"),
        ("lumi", "#SBATCH -p standard-g --mem=512G", "error does-not-fit"),
        ("lumi", "#SBATCH -p small -N1 -n8 --ntasks-per-node=4", "error conflicting-options"),
        ("lumi", "#SBATCH -p small-g -G1 -c7 --cpus-per-gpu=7", "error conflicting-options"),
        ("adastra", "#SBATCH -C MI250X -t 10", "error unknown-partition"),
        ("adastra", "#SBATCH -C MI250 -t 10 --qos=debug", "error site-rule"),
        ("frontier", "#SBATCH -p batch -N 91 -t 3:00:00", "error over-limit"),
        ("tillicum", "#SBATCH -G1 -t 2-0", "error over-limit"),
        ("tillicum", "#SBATCH -G1 --qos=short", "error unknown-partition"),
        ("tillicum", "#SBATCH -c4", "error site-rule"),
        ("snellius", "#SBATCH -p rome -J 'run 1'", "error site-rule"),
    ] {
        check(&sandbox, site, &format!("{directives}\nsrun ./app\n"))
            .is(&[&format!("{problem} 2")]);
    }
}

#[test]
fn in_the_launch() {
    let sandbox = Sandbox::new();
    for (lines, problem) in [
        ("srun -N2 ./app", "error does-not-fit 4"),
        ("srun -c8 ./app", "error does-not-fit 4"),
        ("srun --ntasks-per-gpu=1 ./app", "error conflicting-options 4"),
        ("srun --exact --whole ./app", "error conflicting-options 4"),
        ("srun --exclusive --overlap ./app", "error conflicting-options 4"),
        ("srun -n16 --gpus-per-task=1 ./app", "error does-not-fit 4"),
        ("srun --cpu-bind=map_cpu:1,9,17,25,33,41,49,200 ./app", "error does-not-fit 4"),
        (
            "srun --cpu-bind=mask_cpu:ff,fe00,fe0000,fe000000,fe00000000,fe0000000000,fe000000000000,fe00000000000000 ./app",
            "error reserved-core 4",
        ),
        ("srun --cpu-bind=map_cpu:49,57,17,25 ./app", "warning shared-core 4"),
        ("export OMP_NUM_THREADS=7\nsrun --cpu-bind=MAP ./app", "warning shared-core 4"),
        ("srun -c7 --gpu-bind=map:0,1,2,3,4,5,6,7 ./app", "warning far-gpu 4"),
        ("export HIP_VISIBLE_DEVICES=0\nsrun ./app", "warning shared-gpu 4"),
        (
            "srun bash -c 'export {ROCR,HIP}_VISIBLE_DEVICES=$SLURM_LOCALID; ./app'",
            "error no-visible-gpu 4",
        ),
        (
            "export ROCR_VISIBLE_DEVICES=$SLURM_LOCALID\nsrun ./app",
            "error rank-variable-expanded-early 4",
        ),
        ("id=$((SLURM_PROCID + 1))\nsrun ./app --seed $id", "error rank-variable-expanded-early 4"),
        (
            "cat > w <<EOF\n#!/bin/bash\nexport ROCR_VISIBLE_DEVICES=$SLURM_LOCALID\nexec \\$*\nEOF\nsrun ./w ./app",
            "error rank-variable-expanded-early 6",
        ),
        ("srun -n8 \\\n  # -c7 \\\n  ./app", "error broken-continuation 5"),
        ("srun -n8\n  ./app", "error broken-continuation 4"),
        ("srun -n8\u{a0}./app", "error typographic-character 4"),
        ("export FLAGS=\u{201c}-O3\u{201d}", "error typographic-character 4"),
        ("srun --mpi=pmix ./app", "warning wrong-launcher 4"),
        ("mpiexec -n 8 ./app", "error wrong-launcher 4"),
        ("srun ./app > log 2>&1 &\nsleep 5\necho done", "warning hidden-failure 4"),
    ] {
        check(&sandbox, "lumi", &format!("{LUMI}{}\n", lines.replace("MAP", MAP))).is(&[problem]);
    }
}

#[test]
fn in_what_depends_on_the_version_of_slurm() {
    let sandbox = Sandbox::new();
    for (version, problems) in [
        ("22.05", &[][..]),
        ("24.11", &["error conflicting-options 2"]),
        ("26.05", &["error conflicting-options 2", "error conflicting-options 3"]),
    ] {
        sandbox.write("own.toml", format!("extends = 'lumi'\nslurm_version = '{version}'"));
        let script = "#SBATCH --gpus-per-node=2 --exclusive -s\nsrun --gres=gpu:1 ./app\n";
        check(&sandbox, "own.toml", script).is(problems);
    }
}

#[test]
fn excluding_others_from_the_switch_gives_no_whole_node() {
    let script = "#SBATCH -p small -n1 --exclusive=topo\nsrun -n4 ./app\n";
    check(&Sandbox::new(), "lumi", script).is(&["error does-not-fit 3"]);
}

#[test]
fn in_a_job_that_gives_only_totals() {
    let sandbox = Sandbox::new();
    let script = |tasks| {
        format!(
            "#SBATCH -p small-g -G4 -n{tasks}\nsrun bash -c 'ROCR_VISIBLE_DEVICES=$SLURM_LOCALID ./app'\n"
        )
    };
    check(&sandbox, "lumi", &script(4)).is(&[]);
    check(&sandbox, "lumi", &script(8)).is(&["error no-visible-gpu 3"]);
    let threads = "#SBATCH -p small-g -G1 -c7\nexport OMP_NUM_THREADS=56\npython train.py\n";
    check(&sandbox, "lumi", threads).is(&["warning shared-core 3"]);
}

#[test]
fn a_rule_is_allowed_by_a_flag_or_a_comment() {
    let sandbox = Sandbox::new();
    let twice = |comment| format!("{LUMI}mpirun ./a {comment}\nmpirun ./b\n");
    check(&sandbox, "lumi", &twice("")).is(&["error wrong-launcher 4", "error wrong-launcher 5"]);
    sandbox
        .sortie(["check", "job.sh", "--site", "lumi", "--allow", "far-gpu,wrong-launcher"])
        .success();
    sandbox
        .sortie(["check", "job.sh", "--allow", "wrong-lancher"])
        .status(2)
        .says("wrong-launcher");
    check(&sandbox, "lumi", &twice("# sortie: allow wrong-launcher"))
        .is(&["error wrong-launcher 5"]);
    check(&sandbox, "lumi", &twice("\n# sortie: allow far-gpu, wrong-launcher because it is ours"))
        .is(&[]);
}

#[test]
fn options_of_the_command_line_count() {
    let sandbox = Sandbox::new();
    check(&sandbox, "lumi", "#SBATCH --nodes=8\nsrun ./app\n").is(&[]);
    sandbox
        .sortie(["check", "job.sh", "--site", "lumi", "--sbatch=-p small-g"])
        .status(1)
        .says("over-limit");
}

#[test]
fn the_live_cluster_is_asked() {
    let sandbox = Sandbox::on(Cluster::shared());
    for (lines, problems) in [
        (
            "#SBATCH -p debug -t 30\nmodule purge\nml LUMI/25.03 partition/C\nml -partition/C\nmodule list",
            &[][..],
        ),
        ("#SBATCH -p debug -t 31", &["error over-limit 2"]),
        ("#SBATCH -p dbug", &["error unknown-partition 2"]),
        ("#SBATCH -p compute -C fast", &["error unknown-partition 2"]),
        ("#SBATCH -p gpu-a40 --gres=gpu:9", &["error does-not-fit 2"]),
        ("#SBATCH -p compute --reservation=none", &["error site-rule 2"]),
        ("#SBATCH -n2\nmodule load gcc/13.2.0 cuda/1.0", &["error missing-module 3"]),
        ("#SBATCH -n2\nsrun --mpi=pmi3 ./app", &["error wrong-launcher 3"]),
    ] {
        check(&sandbox, "slurm", &format!("{lines}\n")).is(problems);
    }
}
