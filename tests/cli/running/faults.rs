//! Faults around a job: a few of `dev/faults`' random ones, and each that has done harm.

use super::*;
use crate::support::{Background, Cluster, repository};

const WAITS: &str =
    "[job.a]\ncommand = ['sh', '-c', 'echo ready; while test -e ~/gate; do sleep 0.2; done']";

fn id(run: &Value) -> &str {
    text(&run["scheduler_id"])
}

fn jobs_named(sandbox: &Sandbox, name: &str) -> usize {
    sandbox.run("/usr/bin/squeue", ["-h", "-t", "all", "-n", name]).success().stdout.lines().count()
}

fn wait_for_slurm(sandbox: &Sandbox, run: &Value) {
    let listed = || sandbox.run("/usr/bin/squeue", ["-h", "-j", id(run)]).stdout;
    wait_until("the job has ended", || listed().is_empty());
}

#[test]
fn injections_of_each_kind_do_no_harm_to_recipes_or_scripts() {
    let mut command = std::process::Command::new(repository().join("dev/faults"));
    command.args(["0", "20", "--sortie", env!("CARGO_BIN_EXE_sortie")]);
    Background::start(&mut command).wait().success().says("20 of 20 injections");
}

#[test]
fn a_job_that_squeue_leaves_out_is_neither_resumed_nor_cleaned() {
    let sandbox = Sandbox::on(Cluster::shared());
    let run = sandbox.one("run --detach --sbatch=--hold --sbatch=--job-name=unlisted -- true");
    let cached = sandbox.stand_in("squeue", "");
    sandbox.stand_in("sacct", "");
    assert_state(&sandbox.one("status"), "pending", "just accepted");
    sandbox.bash(&format!("touch -d yesterday {}", file_of(&run, "job.submit").display()));
    assert_state(&sandbox.one("status"), "lost", "no longer knows");
    sandbox.call("resume").status(2).says("Slurm still has its job");
    sandbox.call("clean --runs").success().says("keeping 1 run");
    sandbox.stand_in("squeue", "exit 1");
    sandbox.call("resume").status(2).says("cannot tell whether");
    std::fs::remove_file(cached).unwrap();
    assert_state(&sandbox.one("cancel last"), "cancelled", "");
    assert_eq!(jobs_named(&sandbox, "unlisted"), 1);
}

#[test]
fn a_job_that_slurm_has_really_forgotten_is_lost_at_once() {
    let sandbox = Sandbox::on(Cluster::shared());
    let run = sandbox.one("run --detach --sbatch=--hold -- true");
    sandbox.run("scancel", [id(&run)]).success();
    sandbox.stand_in("squeue", "");
    sandbox.stand_in("sacct", "");
    assert_state(&sandbox.one("status"), "lost", "no longer knows");
}

#[test]
fn a_job_is_known_by_more_than_its_folder() {
    let mut sandbox = Sandbox::on(Cluster::shared());
    sandbox.bash("mkdir ../real; ln -s real ../link").success();
    let home = sandbox.path().with_file_name("link");
    sandbox.env("SORTIE_HOME", home).recipe("[job.a]\ncommand = 'true'");
    // The user's comment takes the token's place, and Slurm resolves the link.
    sandbox.call("run --detach --sbatch=--hold --sbatch=--comment=mine").success();
    assert_state(&sandbox.one("status"), "pending", "it is held");
    let old = sandbox.one("cancel last");
    sandbox.call("clean --runs").success();

    // The next run has the same folder, and sbatch does not tell its id.
    sandbox.stand_in("sbatch", "/usr/bin/sbatch \"$@\" >/dev/null; echo 'no log' >&2; exit 1");
    let new = sandbox.one("run --detach --sbatch=--hold");
    assert!(new["dir"] == old["dir"] && id(&new) != id(&old));
    assert_state(&sandbox.one("cancel last"), "cancelled", "");
}

#[test]
fn a_client_that_slept_through_clean_leaves_the_next_run_s_record_alone() {
    use rustix::process::Signal;
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.recipe("[job.a]\ncommand = 'true'");
    let sleeper = sandbox.spawn(["run", "--sbatch=--hold"]);
    wait_until("it follows", || sleeper.stderr().contains("it is held"));
    sleeper.signal(Signal::STOP);
    sandbox.bash("sortie cancel last; sortie clean --runs").success();
    let run = sandbox.one("run");
    let record = sandbox.read(file_of(&run, "run.json"));
    sleeper.signal(Signal::CONT);
    sleeper.wait();
    assert_eq!(sandbox.read(file_of(&run, "run.json")), record);
}

#[test]
fn a_job_that_turns_up_after_its_run_was_cancelled_is_cancelled() {
    let mut sandbox = Sandbox::on(Cluster::shared());
    let gate = sandbox.write("../home/gate", "");
    sandbox.stand_in("sbatch", "while [[ -e ~/gate ]]; do sleep 0.1; done; /usr/bin/sbatch \"$@\"");
    sandbox.env("SORTIE_SLURM_TIMEOUT", "2");
    sandbox.call("run --detach --sbatch=--hold -- true").says("no clear answer");
    let cancelling = sandbox.env("SORTIE_SLURM_TIMEOUT", "").spawn(["cancel", "last"]);
    let events = file_of(&sandbox.one("status"), "job.events");
    wait_until("the request", || events.exists());
    std::fs::remove_file(gate).unwrap();
    cancelling.wait().success();
    assert_state(&sandbox.ended("last")[0], "cancelled", "");
}

#[test]
fn a_cluster_that_shares_the_home_leaves_the_other_s_jobs_alone() {
    let other = Cluster::private("ClusterName=other");
    let mut sandbox = Sandbox::on(Cluster::shared());
    let gate = sandbox.write("../home/gate", "");
    let run = sandbox.recipe(WAITS).one("run --detach");
    wait_for_output(&run, "ready");
    sandbox.bash(&format!("touch -d yesterday {}", file_of(&run, "job.submit").display()));
    sandbox.move_to(&other);
    assert_state(&sandbox.one("status"), "running", "on the cluster testbed");
    sandbox.call("resume --detach").says("nothing to resume");
    sandbox.call("clean --runs").says("keeping 1 run");
    sandbox.call("cancel last").status(2);
    std::fs::remove_file(gate).unwrap();
    assert_passed(&sandbox.ended("last")[0]);
}

#[test]
fn a_job_is_followed_on_the_cluster_that_it_was_sent_to() {
    let cluster = Cluster::private_with_accounting("");
    let mut sandbox = Sandbox::on(&cluster);
    // A second controller, with the same database and no node that answers.
    let second = "mkdir state; cp /etc/slurm/*.conf .
        sed -i 's/^ClusterName=.*/ClusterName=second/; /^StateSave\\|PidFile/d; s/ Port=\\[\\?170[^ ]*//' slurm.conf
        printf '%s\\n' SlurmctldPort=6827 StateSaveLocation=$PWD/state SlurmctldPidFile=$PWD/pid >>slurm.conf
        daemon=$(sed -n 's|^PluginDir=\\(.*\\)/usr/lib/.*|\\1|p' slurm.conf)/usr/sbin/slurmctld
        SLURM_CONF=$PWD/slurm.conf exec $daemon -D -i";
    let _second = Background::start(sandbox.may_change("").command("bash").args(["-ec", second]));
    wait_until("it answers", || sandbox.bash("squeue -M second").status == 0);
    let held = "run --detach --sbatch=--hold";
    sandbox.recipe("[job.a]\ncommand = 'true'").call(held).success();
    sandbox.call(&format!("{held} --sbatch=--clusters=second")).success();
    sandbox.env("SLURM_CLUSTERS", "second").call(held).success();
    sandbox.runs("status").iter().for_each(|run| assert_state(run, "pending", "it is held"));
    assert_state(&sandbox.one("cancel a-2"), "cancelled", "");
    assert_state(&sandbox.one("status a-1"), "pending", "it is held");
    assert_eq!(sandbox.bash("squeue -o %T").stdout.matches("PENDING").count(), 1);

    // With the variable set, squeue prints a heading in the job too.
    assert_passed(&sandbox.env("SLURM_CLUSTERS", "testbed").one("run"));
}

#[test]
fn slurm_s_own_limit_on_queued_jobs_defers_runs() {
    let cluster = Cluster::private_with_accounting("AccountingStorageEnforce=limits");
    let sandbox = Sandbox::on(&cluster);
    let limit =
        "sacctmgr -i add account few; sacctmgr -i add user $USER account=few MaxSubmitJobs=2";
    sandbox.bash(limit).success();
    wait_until("the account", || sandbox.bash("sbatch --test-only -A few --wrap=:").status == 0);
    let gate = sandbox.write("../home/gate", "");
    sandbox.recipe(WAITS).call("run --account few --repeat 4 --detach").says("holds back 2 runs");
    std::fs::remove_file(gate).unwrap();
    let runs = sandbox.runs("resume");
    runs.iter().for_each(assert_passed);
    assert_eq!((runs.len(), jobs_named(&sandbox, "project-a")), (4, 4));

    sandbox.bash("sacctmgr -i modify user $USER where account=few set MaxSubmitJobs=0").success();
    wait_until("the limit", || sandbox.bash("sbatch --test-only -A few --wrap=:").status != 0);
    sandbox.call("run --account few").status(2).says("MaxSubmit");
}

#[test]
fn a_cancelled_step_is_cancelled_and_an_aborted_one_has_failed() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.write("../home/gate", "");
    let run = sandbox.recipe(WAITS).one("run --detach --ranks 2");
    wait_for_output(&run, "ready");
    sandbox
        .bash(&format!("scancel $(squeue -hs -j {} -o %i | grep '[.][0-9]' | tail -n1)", id(&run)))
        .success();
    assert_state(&sandbox.ended("last")[0], "cancelled", "");

    let aborts =
        "#include <mpi.h>\nint main(void) { MPI_Init(0, 0); MPI_Abort(MPI_COMM_WORLD, 3); }";
    sandbox.write("aborts.c", aborts);
    sandbox.bash("mpicc.mpich aborts.c").success();
    assert_state(
        &sandbox.one("run --ranks 2 -- ./a.out"),
        "failed",
        "called MPI_Abort with code 3",
    );
}

#[test]
fn an_input_that_the_earlier_job_did_not_write_is_named() {
    let sandbox = Sandbox::new();
    sandbox.recipe(
        "[job.a]\ncommand = 'touch mesh'\n\
         [job.b]\ndepends_on = 'a'\ninputs = ['{run.a}/mesh', '{run.a}/no such']\ncommand = 'true'",
    );
    assert_state(&sandbox.one("run b"), "failed", "`no such` was not written");
}

#[test]
fn output_that_a_full_disk_cut_short_does_not_pass() {
    let cluster = Cluster::private("");
    let mut sandbox = Sandbox::on(&cluster);
    sandbox.env("SORTIE_HOME", "/var/lib/slurm/small/sortie");
    sandbox.script(
        "drifts",
        "echo answer = 42; until grep -q 42 job.out; do sleep 0.1; done\n\
         cat /dev/zero >ballast 2>/dev/null; printf '%9000s\\nanswer = 41\\n'",
    );
    sandbox.recipe(
        "[job.a]\ncommand = './drifts'\nmetric.answer = { pattern = 'answer = (.*)', expect = 42 }",
    );
    assert_state(&sandbox.one("run"), "failed", "was full");
}

#[test]
fn resume_waits_for_clean_and_needs_whole_prefixes_but_no_build_folders() {
    let sandbox = Sandbox::new();
    sandbox.write("dep/word", "");
    sandbox.bash("tar czf dep.tar.gz dep").success();
    let recipe = format!(
        "[package.dep]\nurl = '{}/dep.tar.gz'\nscript = 'cp word {{prefix}}'\n\
         [job.a]\nneeds = 'dep'\ncommand = 'false'",
        sandbox.path().display()
    );
    sandbox.recipe(&recipe).call("run").status(1);
    let cleaning = sandbox.write("../sortie/store/locks/clean/holder", "");
    let resuming = sandbox.spawn(["resume", "--json"]);
    wait_until("it waits", || resuming.stderr().contains("for `sortie clean`"));
    std::fs::remove_file(cleaning).unwrap();
    assert_eq!(resuming.wait().json()["runs"][0]["attempt"], 2);
    sandbox.bash("rm $SORTIE_HOME/store/dep-*/.sortie/manifest.json").success();
    sandbox.call("resume").status(2).says("no longer whole");
}

#[test]
fn a_job_that_was_requeued_by_hand_is_not_resumed_beside_itself() {
    let sandbox = Sandbox::on(Cluster::shared());
    let run = sandbox.one("run -- false");
    wait_for_slurm(&sandbox, &run);
    sandbox.run("scontrol", ["requeuehold", id(&run)]).success();
    sandbox.call("resume").status(2).says(&format!("scancel {}", id(&run)));
    sandbox.run("scancel", [id(&run)]).success();
}
