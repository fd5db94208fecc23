//! `status`, `logs` and `explain` on jobs that plain `sbatch` submitted, from their ids alone.

use serde_json::Value;

use crate::running::text;
use crate::support::{Cluster, Sandbox, require, wait_until};

/// A sandbox whose jobs work in `../work`, so that sortie is always asked from another folder.
fn on(cluster: &Cluster) -> Sandbox {
    let sandbox = Sandbox::on(cluster);
    sandbox.bash("mkdir -m 777 ../work").success();
    sandbox
}

#[track_caller]
fn sbatch(sandbox: &Sandbox, words: &str) -> String {
    sandbox.bash(&format!("cd ../work; sbatch --parsable {words}")).success().stdout.trim().into()
}

#[track_caller]
fn explained(sandbox: &Sandbox, id: &str) -> Value {
    sandbox.sortie(["explain", id, "--json"]).success().json()
}

#[track_caller]
fn assert_has(value: &Value, part: &str) {
    assert!(value.to_string().contains(part), "expected {part:?} in {value:#}");
}

#[track_caller]
fn wait_for(sandbox: &Sandbox, id: &str, part: &str) {
    wait_until(part, || sandbox.one(&format!("status {id}")).to_string().contains(part));
}

#[test]
fn a_crash_a_cancellation_and_a_time_limit_are_explained() {
    let sandbox = on(Cluster::shared());
    let [slow, stopped] = [(); 2].map(|()| sbatch(&sandbox, "-t 5 --wrap 'echo began; sleep 300'"));
    sandbox.script("../work/crash.sh", "#SBATCH -o o-%4j -e e-%N\necho fine\nnosuch --word\n");
    let crash = sbatch(&sandbox, r"-J $'a|b=\e[31m\n c' --comment $'\n JobState=RUNNING' crash.sh");
    let silent = sbatch(&sandbox, "-o /dev/null --wrap 'kill -SEGV $$'");
    let swallowed = sbatch(&sandbox, "--wrap 'srun false; echo done'");
    let unopened = sbatch(&sandbox, "-o /proc/no/such --wrap true");
    let twice = "echo attempt $SLURM_RESTART_COUNT; ((SLURM_RESTART_COUNT)) && exec seq 99
        until [[ -e seen ]]; do sleep 0.1; done; scontrol requeue $SLURM_JOB_ID; sleep 99";
    sandbox.script("../work/twice.sh", twice);
    let requeued = sandbox.spawn(["logs", "-f", &sbatch(&sandbox, "twice.sh")]);
    wait_until("its first attempt", || requeued.stdout() == "attempt\n");
    sandbox.write("../work/seen", "");
    let follower = sandbox.spawn(["logs", "-f", &stopped]);
    wait_until("its output", || follower.stdout() == "began\n");
    wait_for(&sandbox, &slow, "running");
    sandbox
        .bash(&format!("scancel {stopped}; scontrol update JobId={slow} EndTime=now+1"))
        .success();
    follower.wait().success().says("CANCELLED AT").says("it was cancelled");

    for (id, state, cause) in [
        (&crash, "failed", "command-missing"),
        (&silent, "failed", "segmentation-fault"),
        (&unopened, "failed", "output-not-opened"),
        (&stopped, "cancelled", "cancelled"),
        (&slow, "failed", "time-limit"),
    ] {
        sandbox.ended(id);
        let found = explained(&sandbox, id);
        assert_eq!(
            [&found["run"]["state"], &found["causes"][0]["name"]],
            [state, cause],
            "{found:#}"
        );
        assert_eq!([&found["run"]["id"], &found["run"]["scheduler_id"]], [id.as_str(); 2]);
    }
    let job = sandbox.ended(&swallowed).remove(0);
    assert_eq!(job["state"], "completed");
    assert_has(&job["reason"], "failed with exit status 1");

    assert_eq!(sandbox.one(&format!("status {crash}"))["job"], "a|b=\x1b[31m\n c");
    let logs = sandbox.call(&format!("logs {crash}")).success().stdout;
    assert!(logs.starts_with("fine\n") && logs.contains("nosuch: command not found"), "{logs}");
    sandbox.bash("echo edited >>../work/crash.sh").success();
    let shown =
        sandbox.call(&format!("explain {crash}")).says("Line 4 of its script is: nosuch --word");
    assert!(!shown.says("which has been edited since").stdout.contains('\x1b'));
    requeued.wait().success().says("attempt 1\n1\n2\n").says("completed");
    sandbox.call(&format!("logs {silent}")).status(2).says("/dev/null is a device");
}

#[test]
fn arrays_and_heterogeneous_jobs_are_named_in_each_way_and_beside_runs() {
    let sandbox = on(Cluster::shared());
    let array =
        sbatch(&sandbox, "-a 1-3 --wrap 'echo $SLURM_JOB_ID; [ $SLURM_ARRAY_TASK_ID != 2 ]'");
    let mixed = sbatch(&sandbox, "-n1 --wrap 'echo both' : -n1");
    let held = sbatch(&sandbox, "-H -a 1-9:2 --wrap true");
    let run = sandbox.one("run --cores-per-rank 1 -- true");
    let states = Vec::from_iter(sandbox.ended(&array).iter().map(|task| task["state"].clone()));
    assert_eq!(states, ["completed", "failed", "completed"]);
    assert_eq!(explained(&sandbox, &array)["run"]["id"], format!("{array}_2"));
    let own_number = sandbox.call(&format!("logs {array}_1")).success().stdout;
    sandbox.ended(&mixed);
    assert_eq!(sandbox.call(&format!("logs {mixed}+1")).success().stdout, "both\n");

    let all =
        sandbox.runs(&format!("status {own_number} {mixed}+1 last {held} {held}_5 {array}_[2-3]"));
    let expected = format!(
        "{} {array}_1 {mixed}+1 {held}_[1,3,5,7,9] {held}_5 {array}_2 {array}_3",
        text(&run["id"])
    );
    let ids = Vec::from_iter(all.iter().map(|job| text(&job["id"]))).join(" ");
    assert_eq!(ids.replace("[1-9:2]", "[1,3,5,7,9]"), expected);
    assert!(run.as_object().unwrap().keys().all(|key| all[1].get(key).is_some()), "{:#}", all[1]);
    sandbox
        .call(&format!("status {held}_4 {held}_5"))
        .status(2)
        .says("does not know")
        .says("it is held");

    for (command, advice) in
        [("cancel", "scancel"), ("resume", "explain"), ("path", "/work"), ("compare", "status")]
    {
        sandbox.call(&format!("{command} {held}")).status(2).says("did not submit").says(advice);
    }
    assert_eq!(sandbox.one(&format!("status {held}"))["state"], "pending");
    sandbox.bash(&format!("scancel {held}")).success();
}

#[test]
fn a_wait_is_explained_with_its_limit_and_a_forgotten_job_from_the_accounts() {
    let cluster =
        Cluster::private_with_accounting("MinJobAge=2\nAccountingStorageEnforce=limits,qos");
    let sandbox = on(&cluster);
    let limits = "sacctmgr -i add qos one MaxJobsPU=1; sacctmgr -i add account all GrpTRES=cpu=2
        sacctmgr -i add account mine parent=all; sacctmgr -i add user $USER account=mine
        sacctmgr -i modify user $USER set qos+=one
        until sbatch --test-only -A mine -q one --wrap true; do sleep 0.2; done";
    sandbox.bash(limits).success();
    sandbox.script("../work/same.sh", "#SBATCH -o same.out\nnosuch$1\n");
    let first = sbatch(&sandbox, "--hold same.sh first");
    let second = sbatch(&sandbox, &format!("-d afterany:{first} same.sh second"));
    let never = sbatch(&sandbox, &format!("-d afterok:{first} --wrap true"));
    sandbox.bash(&format!("scontrol release {first}")).success();
    let work = "x=$(head -c 30M /dev/zero | tr -c x x); while ((SECONDS < 3)); do :; done";
    sandbox.script("../work/busy.sh", work);
    let busy = sbatch(&sandbox, "-t 2 --mem=500M --acctg-freq=1 -o 'a b-%j' busy.sh");
    sandbox.script(
        "../work/twice.sh",
        "((SLURM_RESTART_COUNT)) && exit 4\nnosuch\nscontrol requeue $SLURM_JOB_ID; sleep 99",
    );
    let twice = sbatch(&sandbox, "--open-mode=append twice.sh");
    let running = sbatch(&sandbox, "-q one --wrap 'sleep 300'");
    let limited = sbatch(&sandbox, "-q one --wrap true");
    let large = sbatch(&sandbox, "-A mine -n4 --wrap true");
    let long = sbatch(&sandbox, "-p debug -t 100 --wrap true");
    let after = sbatch(&sandbox, &format!("-d afterok:{running} --wrap true"));
    for (id, fact, help) in [
        (
            &limited,
            format!(
                "MaxJobsPU=1; {} has these jobs running: {running}",
                sandbox.bash("printf $USER").stdout
            ),
            "cancel one",
        ),
        (
            &large,
            "the account all has the limit GrpTRES=cpu=2; it asks for cpu=4; that is above".into(),
            "ask for less",
        ),
        (&long, "the partition debug allows 30m; it asks for 1h40m".into(), "TimeLimit="),
        (
            &after,
            format!("job {running} to succeed, and that job's state is RUNNING"),
            "Dependency=",
        ),
        (&never, format!("job {first} to succeed, and that job's state is FAILED"), "scancel"),
    ] {
        wait_for(&sandbox, id, &fact);
        let cause = &explained(&sandbox, id)["causes"][0];
        assert_has(&cause["cause"], &fact);
        assert_has(&cause["fix"], help);
    }

    let forgotten =
        format!("! squeue -h -t all -o %i | grep -qxE '{first}|{second}|{busy}|{twice}'");
    wait_until("Slurm forgets the jobs", || sandbox.bash(&forgotten).status == 0);
    let found = explained(&sandbox, &first);
    let is_of_state = |cause: &Value| cause["file"] == format!("the state of job {first}");
    assert!(found["causes"].as_array().unwrap().iter().all(is_of_state), "{found:#}");
    assert_has(
        &found["run"]["slurm"]["caveats"],
        &format!("overwritten or added to by the later job {second}"),
    );
    sandbox.call(&format!("logs {first}")).success().says("overwritten");
    sandbox
        .call(&format!("explain {second}"))
        .says("`nosuchsecond`")
        .says("may have been edited since");
    let found = explained(&sandbox, &twice);
    assert_eq!(
        (&found["run"]["attempt"], &found["causes"][0]),
        (&2.into(), &Value::Null),
        "{found:#}"
    );
    let slurm = &sandbox.one(&format!("status {busy}"))["slurm"];
    assert!(text(&slurm["log"]).ends_with(&format!("/a b-{busy}")), "{slurm:#}");
    let keeps_names = sandbox.bash("sacct --helpformat").stdout.contains("StdOut");
    assert_eq!(
        slurm["caveats"].to_string().contains("is a guess from its command line"),
        !keeps_names
    );
    assert_eq!([&slurm["asked"]["seconds"], &slurm["asked"]["memory"]], [120, 500 << 20]);
    assert!(slurm["used"]["memory"].as_u64() > Some(30 << 20), "{slurm:#}");
    assert!(slurm["used"]["cpu_seconds"].as_f64() > Some(0.1), "{slurm:#}");
}

#[test]
fn a_log_that_cannot_be_read_gets_a_plain_answer() {
    let sandbox = on(Cluster::shared());
    let [piped, removed, huge, private] =
        [(); 4].map(|()| sbatch(&sandbox, "--wrap 'echo secret; exit 3'"));
    sandbox.ended(&format!("{piped} {removed} {huge} {private}"));
    let spoil = format!(
        "cd ../work; rm slurm-{piped}.out slurm-{removed}.out; mkfifo slurm-{piped}.out; chmod 0 slurm-{private}.out"
    );
    sandbox.bash(&spoil).success();
    for (id, fault) in [(&piped, "is a pipe"), (&removed, "does not exist")] {
        sandbox.call(&format!("logs {id}")).status(2).says(fault);
        sandbox.call(&format!("explain {id}")).success().says("exit status 3").says(fault);
    }
    sandbox.bash(&format!("cd ../work; truncate -s 100G slurm-{huge}.out; printf '\\nBus error\\n' >>slurm-{huge}.out")).success();
    sandbox
        .call(&format!("explain {huge}"))
        .success()
        .says("bus-error")
        .says("only the last 512 MiB");
    assert_eq!(
        sandbox.call(&format!("logs {huge} --json")).success().json()["output"],
        Value::Null
    );

    // Root may read anything, unless it gives that right up.
    let asker = match rustix::process::geteuid().is_root() && require("setpriv") {
        true => "setpriv --bounding-set -dac_override,-dac_read_search sortie",
        false => "sortie",
    };
    sandbox.bash(&format!("{asker} logs {private}")).status(2).says("you lack the permission");
    let shown = sandbox.bash(&format!("{asker} explain {private}")).success().says("exit status 3");
    assert!(!shown.says("you lack the permission").stdout.contains("secret"));
}

#[test]
fn an_id_of_which_slurm_does_not_tell_gets_a_plain_answer() {
    let [here, cluster] = [Sandbox::new(), Sandbox::on(Cluster::shared())];
    for (sandbox, why) in [(&here, "has no Slurm"), (&cluster, "does not know job")] {
        sandbox.write("slurm-7654321_2.out", "Bus error\n");
        sandbox.write("heat.o7654322", "");
        for command in ["status", "logs", "explain", "cancel", "path"] {
            sandbox.call(&format!("{command} 7654322")).status(2).says(why);
        }
        sandbox.call("explain 7654322").says("sortie explain ./heat.o7654322");
        let found = explained(sandbox, "7654321");
        assert_eq!([&found["run"]["state"], &found["causes"][0]["name"]], ["lost", "bus-error"]);
        assert_eq!(sandbox.call("logs -f 7654321_2").success().says(why).stdout, "Bus error\n");
    }
    cluster.call("status 7654321_").status(2).says("neither a run nor a job's id");
    cluster.stand_in("sacct", "echo 'Problem talking to the database' >&2; exit 1");
    cluster.call("status 7654322").status(2).says("the accounts do not answer");
    cluster.stand_in("squeue", "echo 'Unable to contact slurm controller' >&2; exit 1");
    cluster.call("status 7654322").status(2).says("does not answer").says("Unable to contact");
}
