//! The ways in which working scripts are written. None may draw an error or a warning.

use super::{LUMI, MAP, check};
use crate::support::Sandbox;

const SELECT: &str = "cat << EOF > select\n#!/bin/bash\nexport ROCR_VISIBLE_DEVICES=\\$SLURM_LOCALID\nexec \\$*\nEOF\n";

/// Each starts `./app` on eight ranks bound by `MAP`, which the reader must find.
#[test]
fn a_launch_is_found_wherever_it_stands() {
    let sandbox = Sandbox::new();
    for form in [
        "time srun --cpu-bind=MAP ./select ./app",
        "/usr/bin/time -f %e timeout -s TERM 10m env A=1 srun --cpu_bind=verbose,MAP -- ./select ./app",
        "run=\"srun -N$SLURM_NNODES -n$((SLURM_JOB_NUM_NODES * ${PER_NODE:-8})) --cpu-bind MAP\"\n$run ./select ./app",
        "run=(srun -ul --cpu-bind=MAP,verbose)\n\"${run[@]}\" ./select ./app",
        "line='srun --cpu-bind=MAP ./select ./app'\neval \"$line\"",
        "result=$(srun --cpu-bind=MAP ./select ./app)",
        "go() { srun --cpu-bind=\"$1\" ./select ./app \"$2\"; }\nfor n in 1 2; do go MAP $n; done",
        "IN=${IN:-}\nif [[ -z $IN ]]; then echo 'set IN' >&2; exit 2; fi\nsrun --cpu-bind=MAP ./select ./app $IN",
        "if [ -f input ]; then srun --cpu-bind=MAP ./select ./app || exit; fi",
        "srun --cpu-bind=MAP ./select ./app &\npid=$!\ntrap 'kill $pid' TERM\nwait $pid",
        "export SLURM_CPU_BIND=MAP\ncd \"$SLURM_SUBMIT_DIR\"\nsrun $PWD/select ./app",
        "while read -r case; do srun --cpu-bind=MAP ./select ./app $case < /dev/null; done < cases",
        "srun --cpu-bind=MAP singularity exec -B /scratch image.sif ./select ./app",
        "srun --cpu-bind=MAP bash -c \"export ROCR_VISIBLE_DEVICES=\\$SLURM_LOCALID; ./app; echo done\"",
        "echo 'srun --cpu-bind=MAP ./select ./app' > inner.sh\nbash inner.sh",
    ] {
        let script = |map| format!("{LUMI}{SELECT}{}\n", form.replace("MAP", map));
        check(&sandbox, "lumi", &script(MAP)).is(&[]);
        let swapped = check(&sandbox, "lumi", &script("map_cpu:41,57,17,25,1,9,33,49"));
        assert!(
            matches!(&swapped.problems()[..], [only] if only.starts_with("warning far-gpu")),
            "{swapped}"
        );
    }
}

/// `GPUS` is the GPU of each rank, when the ranks take the cache groups in order.
#[test]
fn masks_and_wrappers_are_worked_out() {
    let sandbox = Sandbox::new();
    let masks = "m=fe,0xfe00\nm=\"$m,fe0000,fe000000\"\nm+=,fe00000000,fe0000000000,fe000000000000,fe00000000000000\n";
    let smt: Vec<String> =
        (0..8).map(|group| format!("{:#x}", (0xfe_u128 << 64 | 0xfe) << (8 * group))).collect();
    for (launch, choice) in [
        (format!("{masks}srun --cpu-bind=mask_cpu=$m"), "a=(GPUS); g=${a[$SLURM_LOCALID]}; PIN="),
        (
            format!("srun --hint=multithread --cpu-bind=mask_cpu:{}", smt.join(",")),
            "set -- GPUS \"$@\"; i=$((SLURM_LOCALID + 1)); g=${!i}; shift 8; PIN=",
        ),
        ("srun -c 7".into(), "g=$(echo GPUS | cut -d ' ' -f $((SLURM_LOCALID + 1))); PIN="),
        (
            "srun --cpu-bind=none".into(),
            "a=(GPUS); r=$SLURM_LOCALID; g=${a[r]}; PIN=\"taskset -c $((r * 8 + 1))-$((r * 8 + 7))\"",
        ),
        (
            "srun".into(),
            "a=(GPUS); g=${a[SLURM_LOCALID]}\ncase $SLURM_LOCALID in 0|1) n=0;; [23]) n=1;; 4|5) n=2;; *) n=3;; esac\nPIN=\"numactl -N $n -m $n\"",
        ),
    ] {
        let script = |gpus| {
            let choice = choice.replace("GPUS", gpus);
            format!(
                "{LUMI}export OMP_NUM_THREADS=7\ncat > w <<'END'\n{choice}\nROCR_VISIBLE_DEVICES=$g exec $PIN \"$@\"\nEND\n{launch} ./w ./app\n"
            )
        };
        check(&sandbox, "lumi", &script("4 5 2 3 6 7 0 1")).is(&[]);
        let in_order = check(&sandbox, "lumi", &script("0 1 2 3 4 5 6 7"));
        assert!(in_order.draws("far-gpu"), "{in_order}");
    }
}

#[test]
fn other_working_scripts_are_quiet() {
    let sandbox = Sandbox::new();
    for (site, script) in [
        (
            "lumi",
            "#SBATCH -pstandard-g -N4 -t 10 # short\n#SBATCH --tasks-per-node 8 --gpus-per-n=8\n#SBATCH --time=99-0 --time=1-0 --uenv=x --view default\nsrun ./app",
        ),
        (
            "lumi",
            "##SBATCH -p none\n# SBATCH -p none\n#S BATCH -p none\n#!SBATCH -p none\n#xSBATCH -p none\n#SBATCH -N1\nls\n##SBATCH -N2\n#SBATCH lines are above",
        ),
        (
            "lumi",
            "{% if big %}\n#SBATCH -N {{ nodes }} -A YOUR ACCOUNT\n{% endif %}\n#SBATCH -t 5\n{{ command }}",
        ),
        (
            "lumi",
            "#SBATCH -A <project id>\n#SBATCH -p {{queue}} -N NODES --time=@TIME@\nexport DIR=/scratch/<project>\nsrun <executable> <args>",
        ),
        (
            "lumi",
            "#SBATCH --ntasks-per-node=8 --gpus-per-node=8\nsrun -n $((SLURM_NNODES * 8)) --cpu-bind=map_cpu:49,57,17,25,1,9,33,41 ./app",
        ),
        (
            "lumi",
            "#SBATCH -p small-g -N1 -n1 -G1\necho srun -N 9 --cpu-bind=map_cpu:0 ./app $SLURM_PROCID\n: mpirun ./app",
        ),
        (
            "lumi",
            "#SBATCH -p standard-g -N2 --gpus-per-node=8 -c56\nexport ROCR_VISIBLE_DEVICES=0,1,2,3,4,5,6,7 RANK=$SLURM_PROCID CACHE=/tmp/$SLURM_NODEID\nsrun torchrun --nnodes=2 --nproc_per_node=8 --rdzv_endpoint=$(hostname) --rdzv_backend=c10d --node_rank=$SLURM_NODEID train.py",
        ),
        (
            "lumi",
            "#SBATCH -p standard-g -N1 -G8\n#SBATCH hetjob\n#SBATCH -p standard -N2\nsrun -n8 ./gpu : -n256 ./cpu",
        ),
        (
            "lumi",
            "#SBATCH -p small-g -N1 -n2 -G2\nml LUMI/25.03 -cray-libsci\nsource ~/absent.sh\nconda activate x\nsrun --overlap -n1 ./monitor &\nsrun ./app | tee log",
        ),
        (
            "lumi",
            "#SBATCH -p small -n1\nsbatch <<EOF\n#!/bin/bash\n#SBATCH -N $1\nsrun ./app \\$SLURM_PROCID\nEOF\npython x.py --a 1 \\\n  # --b 2\necho \u{201c}done\u{201d} \u{2013}ok\nexit\nnotes (to self",
        ),
        (
            "lumi",
            "#SBATCH -p small -n4\nif command -v mpirun; then mpirun ./app; else srun ./app; fi",
        ),
        ("lumi", "#!/usr/bin/env python3\n#SBATCH -p small -n1\nprint('it''s', (1"),
        (
            "frontier",
            "#SBATCH -A abc123 -N2 -t 2:00:00 -C nvme\nexport MPICH_GPU_SUPPORT_ENABLED=1 OMP_NUM_THREADS=7\nsrun -n16 -c7 --gpus-per-task=1 --gpu-bind=closest ./app",
        ),
        ("frontier", "#SBATCH -p batch -N1 -S 0 --threads-per-core=2\nsrun -n8 -c16 ./app"),
        (
            "adastra",
            "#SBATCH -C MI250 -N1 --exclusive -t 10 --ntasks-per-node=8 -c16\nsrun -- ./app",
        ),
        (
            "delta",
            "#SBATCH -p gpuA100x4,gpuA40x4 --tasks=4 -N1 -c16 --gpus-per-node=4 --gpu-bind=closest --mem=208g\n#SBATCH --constraint=\"scratch&projects\" --qos=abcd-delta-gpu\nsrun ./app",
        ),
        ("snellius", "#SBATCH -p rome -N2\nmodule load 2023 intel/2023a\nsrun --mpi=pmi2 ./app"),
        ("snellius", "#SBATCH -p gpu_a100 --gres=gpu:1 -t 2:00:00\npython train.py"),
        (
            "snellius",
            "#SBATCH -p genoa -n 384 --gres=cpu:1\nmodule load 2023 foss/2023a\nmpirun -np $SLURM_NTASKS ./app",
        ),
        (
            "klone",
            "#SBATCH -p ckpt-all --gpus-per-node=l40:1 --constraint='l40s|l40' -t 100:00:00\neval \"$(conda shell.bash hook)\"\npython x.py",
        ),
    ] {
        check(&sandbox, site, &format!("{script}\n")).is(&[]);
    }
}

/// Each has run on Slurm 24.11 or 26.05.
#[test]
fn what_slurm_takes_is_quiet() {
    let sandbox = Sandbox::new();
    for (directives, lines) in [
        (r"-J a\ b --gres=gpu=2 --nodes=2,1", "srun --external-launcher=yes ./app"),
        ("-N1 -n2 --tres-per-task=cpu=7,gres/gpu=1", "srun -c7 --gpus-per-task=1 ./app"),
        ("-N1 --mincpus=8", "srun -n8 ./app"),
        ("-N1 --sockets-per-node=1 --cores-per-socket=4", "srun -n4 ./app"),
        ("-n1 --nodelist=nid[005001-005002]", "srun -N2 ./app"),
        ("-N1-2 -n1 --gpus=1", "srun --parsable --mpi=openmpi ./app"),
        ("-N1 -n4", "SLURM_OVERCOMMIT=1 srun -n8 ./app"),
        ("-N1 -n4", "export SLURM_NTASKS=2\nsrun -c2 ./app"),
        ("-N1 -n4 -c2", "export SLURM_CPUS_PER_TASK=1\nunset SLURM_TRES_PER_TASK\nsrun -n8 ./app"),
        ("-N1 -n2 -c2 --gpus-per-task=1", "srun -n4 -c1 --gres=none ./app"),
        (
            "-N1 -G2 --ntasks-per-node=4",
            "unset SLURM_NTASKS_PER_NODE\nsrun --ntasks-per-gpu=2 ./app",
        ),
    ] {
        check(&sandbox, "lumi", &format!("#SBATCH -p small-g {directives}\n{lines}\n")).is(&[]);
    }
}
