//! The program catches Slurm's signal, prints the right answer and exits 0.

use super::*;
use crate::support::Cluster;

const RECIPE: &str =
    "[job.a]\ncommand = './graceful'\nmetric.answer = { pattern = 'answer = (.*)', expect = 42 }";

fn start(cluster: &Cluster, flags: &str) -> (Sandbox, Value) {
    let sandbox = Sandbox::on(cluster);
    sandbox.write_graceful_program();
    let run = sandbox.recipe(RECIPE).one(&format!("run --detach {flags}"));
    wait_for_output(&run, "ready");
    (sandbox, run)
}

/// The verdict is the same from Slurm's state, and from the run's folder alone once Slurm has forgotten the job.
#[track_caller]
fn assert_verdict(sandbox: &Sandbox, run: &Value, state: &str, reason: &str) {
    let record = file_of(run, "run.json");
    let unjudged = sandbox.read(&record);
    assert_state(&sandbox.ended("last")[0], state, reason);
    sandbox.write(&record, unjudged);
    sandbox.stand_in("squeue", "");
    sandbox.stand_in("sacct", "");
    assert_state(&sandbox.one("status"), state, reason);
}

fn clusters() -> [&'static Cluster; 2] {
    [Cluster::shared(), Cluster::with_accounting()]
}

#[test]
fn a_cancelled_job_never_passes() {
    for cluster in clusters() {
        for options in [&[][..], &["--signal=TERM"]] {
            let (sandbox, run) = start(cluster, "");
            sandbox.run("scancel", [options, &[text(&run["scheduler_id"])]].concat()).success();
            assert_verdict(&sandbox, &run, "cancelled", "");
        }
    }
}

#[test]
fn a_job_that_reaches_its_time_limit_never_passes() {
    let started = clusters().map(|cluster| start(cluster, "--time 5m"));
    for (sandbox, run) in &started {
        sandbox
            .bash(&format!("scontrol update job={} EndTime=now+2", text(&run["scheduler_id"])))
            .success();
    }
    for (sandbox, run) in &started {
        assert_verdict(sandbox, run, "failed", "time limit");
    }
}

#[test]
fn a_preempted_attempt_never_passes_though_a_later_one_may() {
    for cluster in clusters() {
        let preempt =
            |sandbox: &Sandbox| sandbox.bash("srun -p gpu-2080ti --exclusive true").success();
        let (sandbox, run) = start(cluster, "--partition ckpt --gpu 2080ti --sbatch=--no-requeue");
        preempt(&sandbox);
        assert_verdict(&sandbox, &run, "failed", "preempted");

        // The first attempt prints the right answer, and the second a wrong one or none.
        for (second, state) in [("echo answer = 42", "passed"), ("true", "failed")] {
            let sandbox = Sandbox::on(cluster);
            sandbox.write_graceful_program();
            sandbox.script(
                "graceful",
                &format!(
                    "[[ $SLURM_RESTART_COUNT ]] && exec {second}\n{}",
                    sandbox.read("graceful")
                ),
            );
            let run = sandbox.recipe(RECIPE).one("run --detach --partition ckpt --gpu 2080ti");
            wait_for_output(&run, "ready");
            preempt(&sandbox);
            let run = &sandbox.ended("last")[0];
            assert_state(run, state, "");
            assert_eq!(run["attempt"], 2);
        }
    }
}

#[test]
fn a_job_preempted_with_a_grace_time_never_passes() {
    let cluster =
        Cluster::private("PartitionName=grace Nodes=g3002 PreemptMode=CANCEL GraceTime=60");
    let (sandbox, run) = start(&cluster, "--partition grace");
    sandbox.bash("srun -p gpu-a40 --exclusive true").success();
    assert_verdict(&sandbox, &run, "failed", "preempted");
}
