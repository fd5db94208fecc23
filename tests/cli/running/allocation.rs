//! `run` inside an allocation or a step, on real Slurm.

use serde_json::Value;

use super::{assert_passed, output_of, text};
use crate::support::{Cluster, Outcome, Sandbox};

impl Sandbox {
    /// Runs `script` under `launcher`, such as `srun -n2`, in its first task alone.
    pub(super) fn inside(&self, launcher: &str, script: &str) -> Outcome {
        let first_only = "[[ ${SLURM_PROCID:-0} = 0 ]] || exit 0";
        self.write(
            "../home/inside",
            format!("{first_only}\necho $SLURM_JOB_ID >~/held\n{script}\n"),
        );
        self.bash(&format!("timeout 100 {launcher} bash ~/inside </dev/null"))
    }

    fn is_in_allocation(&self, run: &Value) -> bool {
        text(&run["scheduler_id"]) == self.read("../home/held").trim()
    }
}

fn sorted_output(run: &Value) -> String {
    let output = output_of(run);
    let mut lines = Vec::from_iter(output.lines());
    lines.sort();
    lines.join(" ")
}

#[test]
fn a_step_s_shape_and_its_mpi_do_not_reach_the_run() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.stand_in("sbatch", "exit 99");
    sandbox.write(
        "world.c",
        "#include <mpi.h>\n#include <stdio.h>\nint main(void) { int n; MPI_Init(0, 0); \
        MPI_Comm_size(MPI_COMM_WORLD, &n); printf(\"%d\\n\", n); return MPI_Finalize(); }",
    );
    sandbox.bash("for mpi in mpich openmpi; do mpicc.$mpi world.c -o $mpi || exit; done").success();
    sandbox.recipe(
        "toolchain.default.modules = 'mpich'\n\
         toolchain.hydra = { modules = 'mpich', launcher = 'mpiexec' }\n\
         toolchain.open = { modules = 'openmpi', launcher = 'mpiexec' }\n\
         [defaults]\nranks = 4\ninputs = ['mpich', 'openmpi']\n\
         [job.srun]\ncommand = './mpich'\n\
         [job.hydra]\ncommand = './mpich'\ntoolchain = 'hydra'\n\
         [job.open]\ncommand = './openmpi'\ntoolchain = 'open'\n\
         [job.own]\nlaunch = false\ncommand = 'srun printenv SLURM_NTASKS'",
    );
    let step = "script -qec 'srun -N2 -n2 -c2 --mem=1G --mpi=pmi2 --pty bash ~/inside' /dev/null </dev/null #";
    let call = "sortie run srun hydra open own --json >~/runs";
    sandbox.inside(step, call).success().says("which you already hold");
    let report: Value = serde_json::from_str(&sandbox.read("../home/runs")).unwrap();
    let runs = report["runs"].as_array().unwrap();
    assert_eq!(runs.len(), 4);
    for run in runs {
        assert!(sandbox.is_in_allocation(run));
        assert_eq!(sorted_output(run), "4 4 4 4", "{}", run["job"]);
    }
}

#[test]
fn ranks_follow_the_cores_of_an_uneven_allocation() {
    let sandbox = Sandbox::on(Cluster::shared());
    let call = "sortie run --ranks 6 --json -- printenv SLURM_STEP_TASKS_PER_NODE";
    let run = &sandbox.inside("salloc -Q -N2 -n3 -c2", call).success().json()["runs"][0];
    assert!(sandbox.is_in_allocation(run));
    assert!(
        ["4,2\n", "2,4\n"].iter().any(|it| output_of(run) == it.repeat(6)),
        "{}",
        output_of(run)
    );
}

#[test]
fn only_the_first_of_several_tasks_makes_a_run() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.bash("srun -n3 sortie run -- true").status(2).says("only task 0 makes runs");
    let runs = sandbox.runs("status");
    assert_eq!(runs.len(), 1);
    assert_passed(&runs[0]);
}

#[test]
fn another_step_is_shared_with_only_where_there_is_no_room() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.write("lib/version", "1\n");
    sandbox.recipe("[package.p]\npath = 'lib'\nscript = 'srun -n1 true; touch {prefix}/p'\n[job.a]\nneeds = 'p'\ncommand = 'true'");
    let script = "hold() { srun -n1 --exact sh -c \"touch ~/$1; exec sleep 99\" 2>/dev/null & until [[ -e ~/$1 ]]; do sleep 0.1; done; }\n\
                  hold one; sortie run -- true; hold two; sortie run a; kill $(jobs -p)";
    let said = sandbox.inside("salloc -Q -N1 -n2", script).says("Built p");
    let runs = sandbox.runs("status");
    runs.iter().for_each(assert_passed);
    let has_shared = |run: &Value| output_of(run).contains("shares their cores");
    assert_eq!(Vec::from_iter(runs.iter().map(has_shared)), [false, true], "{}", said.stderr);
}

#[test]
fn flags_and_counts_lead_out_of_the_allocation_and_other_keys_give_way() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.recipe(
        "[job.a]\ncommand = 'true'\n\
         [job.long]\ncommand = 'true'\ntime = '9h'\nmemory = '99G'\npartition = 'compute'\n\
         [job.wide]\ncommand = 'true'\nnodes = 2\nranks = 2\ndepends_on = 'a'",
    );
    let using = "which you already hold";
    let cases = [
        ("a --nodes 1 --time 5m --memory 4G -p ckpt-all -A own --gpu l40,a40", using),
        ("a --ranks 4", using),
        ("long", "overrules the recipe's `partition`, `memory`, `time`"),
        ("wide", "for `wide`: it has 1 node, not 2"),
        ("a --vary ranks=1,5", "it has 4 cores on a node, not 5"),
        ("a --ranks 3 --gpus-per-rank 1", "it has 2 GPUs on a node, not 3"),
        ("a --memory 5G", "it has 4G of a node's memory, not 5G"),
        ("a --time 1h", "left, not 1h"),
        ("a -p ckpt", "its partition is `ckpt-all`, not `ckpt`"),
        ("a -A other", "its account is `own`, not `other`"),
        ("a --reservation r", "`r` is asked for"),
        ("a --vary gpu=a40,l40", "does not hold l40 GPUs"),
        ("a --exclusive", "does not hold whole nodes"),
        ("a --sbatch=--comment=c", "is an option for a new job"),
    ];
    let calls = cases.map(|(words, _)| format!("sortie run --dry-run {words} 2>&1; echo =====\n"));
    let held = "salloc -Q -p ckpt-all -A own -N1 -n2 -c2 --mem=4G -t 20 --gpus-per-node=a40:2";
    let said = sandbox.inside(held, &calls.concat()).success().stdout;
    assert_eq!(said.matches("=====\n").count(), cases.len());
    for ((words, expected), said) in cases.iter().zip(said.split("=====\n")) {
        let batch_jobs = if said.contains(using) { 0 } else { said.matches("#!/bin/bash").count() };
        assert!(said.contains(expected), "{words}: {said}");
        assert_eq!(said.matches("#SBATCH --nodes").count(), batch_jobs, "{words}: {said}");
    }
}

#[test]
fn a_new_job_does_not_take_after_the_step_that_submits_it() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.recipe("[job.a]\nlaunch = false\ncommand = 'env'");
    let step = "srun -p ckpt-all -n1 -c2 --gpus=a40:1 --mpi=pmi2";
    let said =
        sandbox.inside(step, "sortie run a -p compute --json").success().says("takes a new job");
    let run = &said.json()["runs"][0];
    assert!(!sandbox.is_in_allocation(run));
    let output = output_of(run);
    let leaks =
        ["PMI_", "CUDA_VISIBLE", "SLURM_MPI_TYPE", "SLURM_STEP_GPUS", "SLURM_CPUS_PER_TASK=2"];
    assert!(output.contains("SLURM_JOB_PARTITION=compute"), "{output}");
    assert_eq!(output.lines().find(|line| leaks.iter().any(|it| line.starts_with(it))), None);
}

#[test]
fn a_job_that_needs_the_caller_s_own_node_is_not_waited_for() {
    let sandbox = Sandbox::on(Cluster::shared());
    let call = "sortie run -p ckpt --gpu p100 --gpus-per-node 4 --ranks 1 --cores-per-rank 1 -- true; status=$?; sortie cancel last; exit $status";
    let said = sandbox.inside("salloc -Q -p ckpt --gpus=p100:1", call).status(2);
    said.says("cannot start until that ends").says("Detached");
}

#[test]
fn runs_say_that_their_allocation_has_ended() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox
        .recipe("[job.a]\ncommand = ['sh', '-c', 'scancel $$SLURM_JOB_ID; sleep 60']\nrepeat = 2");
    sandbox.inside("salloc -Q -n1", "trap '' HUP; sortie run; touch ~/ended");
    crate::support::wait_until("the call has ended", || {
        sandbox.path().join("../home/ended").exists()
    });
    let gist = |run: &Value| format!("{}: {}", text(&run["state"]), text(&run["reason"]));
    assert_eq!(
        Vec::from_iter(sandbox.runs("status").iter().map(gist)),
        [
            "failed: its allocation ended while it ran",
            "cancelled: its allocation ended before its turn"
        ]
    );
}

#[test]
fn a_silent_controller_is_no_reason_for_a_new_job() {
    let sandbox = Sandbox::on(Cluster::shared());
    let failing = "[[ $* != *'show job'* ]] || { echo 'Socket timed out' >&2; exit 1; }";
    sandbox.stand_in("scontrol", &format!("{failing}\nPATH=${{PATH#*:}} exec scontrol \"$@\""));
    sandbox.inside("salloc -Q -n1", "sortie run -- true").status(2).says("cannot tell whether");
    assert!(sandbox.runs("status").is_empty());
}
