//! No sortie runs between the attempts of these jobs.

use super::*;
use crate::support::Cluster;

const HEAT: &str = "heat --steps 60 --pause 200 --checkpoint state";

fn heat(sandbox: Sandbox, keys: &str) -> (Sandbox, Value) {
    sandbox.copy_example("heat");
    sandbox.recipe(&format!(
        "[build]\n[job.long]\ncommand = '{HEAT}'\nrestart = '{HEAT} --restart state'\ncheckpoint = 'sta*e'\n\
         before = 'echo attempt'\nmetric.energy.pattern = 'energy = (.*)'\n{keys}"
    ));
    let printed = sandbox.call("run --site local -- heat --steps 60").success().stdout;
    let energy =
        printed.lines().find_map(|line| line.strip_prefix("energy = ")).unwrap().parse().unwrap();
    (sandbox, energy)
}

fn wait_for_attempt(run: &Value, attempt: usize) {
    wait_until("the attempt's program", || output_of(run).matches("ranks = ").count() == attempt);
}

fn wait_until_gone(sandbox: &Sandbox, run: &Value) {
    let ask = format!("squeue -h -j {}", text(&run["scheduler_id"]));
    wait_until("the job to leave the queue", || sandbox.bash(&ask).stdout.is_empty());
}

#[test]
fn a_job_preempted_twice_gives_the_uninterrupted_answer() {
    let cluster = Cluster::private("");
    let (sandbox, energy) = heat(
        Sandbox::on(&cluster),
        "partition = 'ckpt'\ngpu = 'a40'\ntoolchain = 'plain'\n[toolchain.plain]\nbackend = 'cpu'",
    );
    let run = sandbox.one("run --detach --gpus-per-rank 1");
    for attempt in [1, 2] {
        wait_for_attempt(&run, attempt);
        sandbox.bash("srun -p gpu-a40 --exclusive true").success();
    }
    wait_until_gone(&sandbox, &run);
    let run = sandbox.one("status");
    assert_passed(&run);
    assert_eq!((&run["attempt"], &run["metrics"]["energy"]), (&3.into(), &energy));
    assert_eq!(output_of(&run).matches("attempt\n").count(), 3);
}

#[test]
fn a_job_that_reaches_its_time_limit_goes_on_from_its_checkpoint() {
    // Warned by `signal`, and stopped by Slurm's own TERM. Slurm looks at limits every 30 seconds.
    let started = [("signal = 'USR1@100'", "now+90"), ("", "now+2")].map(|(signal, end)| {
        let (sandbox, energy) =
            heat(Sandbox::on(Cluster::shared()), &format!("time = '10m'\n{signal}"));
        sandbox.recipe(&sandbox.read("sortie.toml").replacen("--pause 200", "--pause 3000", 1));
        let run = sandbox.one("run --detach");
        wait_for_attempt(&run, 1);
        sandbox
            .bash(&format!("scontrol update job={} EndTime={end}", text(&run["scheduler_id"])))
            .success();
        (sandbox, run, energy)
    });
    for (sandbox, run, _) in &started {
        wait_until("the requeue", || {
            sandbox
                .bash(&format!("scontrol show job {}", text(&run["scheduler_id"])))
                .stdout
                .contains("Restarts=1")
        });
        // Refused if the second attempt has been quicker than this.
        sandbox.bash(&format!("scontrol update job={} TimeLimit=10", text(&run["scheduler_id"])));
    }
    for (sandbox, run, energy) in &started {
        wait_until_gone(sandbox, run);
        let run = sandbox.one("status");
        assert_passed(&run);
        assert_eq!((&run["attempt"], &run["metrics"]["energy"]), (&2.into(), energy));
    }
}

/// Each attempt adds `step` to its checkpoint and then waits for its signal, until that holds 3.
fn counter(step: u32, keys: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    let lines = format!(
        "trap 'exit 0' USR2\nn=$(($(cat state) + {step}))\necho $n >state\necho \"n = $n\"\nwhile ((n < 3)); do sleep 0.1; done"
    );
    sandbox.script("count", &lines);
    sandbox.recipe(&format!("[job.a]\ncommand = './count'\ncheckpoint = 'state'\nsignal = 'USR2@57'\ntime = '1m'\nmetric.n.pattern = 'n = (.*)'\n{keys}"));
    sandbox
}

#[test]
fn a_checkpoint_that_stands_still_ends_the_run() {
    let run = counter(0, "").one("run");
    assert_state(&run, "failed", "checkpoint did not advance");
    assert_eq!(run["attempt"], 2);
}

#[test]
fn resume_goes_on_where_the_attempts_ran_out() {
    let sandbox = counter(1, "attempts = 2");
    assert_state(&sandbox.one("run"), "failed", "its 2 attempts");
    let run = sandbox.one("resume a");
    assert_passed(&run);
    assert_eq!((&run["attempt"], &run["metrics"]["n"]), (&3.into(), &3.into()));
    assert!(output_of(&run).contains("n = 1\n"));
}

#[test]
fn a_restart_needs_a_checkpoint() {
    Sandbox::new()
        .recipe("[job.a]\ncommand = 'true'\nrestart = 'true'")
        .call("run")
        .status(2)
        .says("sortie.toml:3");
}
