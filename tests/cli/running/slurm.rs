use rustix::process::Signal;

use super::*;
use crate::support::Cluster;

fn release(sandbox: &Sandbox, run: &Value) {
    sandbox.run("scontrol", ["release", text(&run["scheduler_id"])]).success();
}

#[test]
fn a_queued_job_runs_the_code_that_was_submitted() {
    let sandbox = Sandbox::on(Cluster::shared());
    let cmake = "cmake_minimum_required(VERSION 3.10)\nproject(app C)\nadd_library(word SHARED word.c)\n\
                 add_executable(app main.c)\ntarget_link_libraries(app word)\n";
    sandbox.write("CMakeLists.txt", cmake);
    sandbox.write("main.c", "void say(void);\nint main(void) { say(); }\n");
    let set_word = |word: &str| {
        sandbox.write(
            "word.c",
            format!("#include <stdio.h>\nvoid say(void) {{ puts(\"{word}\"); }}\n"),
        )
    };
    set_word("submitted");
    sandbox.recipe("[build]\n[job.frozen]\ncommand = 'app'\n[job.tree]\ncommand = '{build}/app'");
    let runs = sandbox.runs("run frozen tree --detach --sbatch=--hold");
    assert_state(&sandbox.one("status frozen"), "pending", "it is held");

    set_word("rebuilt");
    sandbox.call("build").success();
    sandbox.call("clean --all").success();
    runs.iter().for_each(|run| release(&sandbox, run));
    let runs = sandbox.ended("");
    assert_passed(&runs[0]);
    assert_eq!(output_of(&runs[0]), "submitted\n");
    assert_state(&runs[1], "failed", "build folder has changed");
}

#[test]
fn a_refused_job_leaves_no_run() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.recipe("[job.a]\ncommand = 'true'\npartition = 'comptue'");
    sandbox.call("run").status(2).says("sortie.toml:3").says("did you mean `compute`?");
    sandbox.call("run --partition compute --reservation none").status(2).says("reservation");
    sandbox
        .sortie(["run", "--partition", "compute", "--account", "a\n#SBATCH --hold"])
        .status(2)
        .says("line");
    assert!(sandbox.runs("status").is_empty());
}

#[test]
fn awkward_text_and_a_hostile_environment_change_nothing() {
    let mut sandbox = Sandbox::on(Cluster::shared());
    let home = sandbox.sortie_home().with_file_name("h %j \\ 'é\" $x");
    sandbox
        .env("SORTIE_HOME", home)
        .env("SBATCH_PARTITION", "none")
        .env("SQUEUE_PARTITION", "none")
        .env("SLURM_NTASKS", "3");
    sandbox.recipe("name = 'é \"a\" #b \\'\n[job.a]\ncommand = ['printf', '%s|', \"one\\ntwo\", '$SLURM_JOB_NAME', '$SLURM_PROCID']");
    assert_eq!(output_of(&sandbox.one("run")), "one\ntwo|é \"a\" #b \\-a|0|");
    let ranks =
        sandbox.sortie(["run", "--ranks", "2", "--", "printenv", "SLURM_PROCID"]).success().stdout;
    assert!(ranks.contains("0\n") && ranks.contains("1\n"));
}

#[test]
fn ctrl_c_detaches_and_the_job_goes_on() {
    let sandbox = Sandbox::on(Cluster::with_accounting());
    sandbox.recipe("[job.a]\ncommand = 'sleep 1'\nmemory = '1G'\ntime = '5m'");
    let watching = sandbox.spawn(["run", "--sbatch=--hold"]);
    wait_until("the reason", || watching.stderr().contains("it is held"));
    watching.signal(Signal::INT);
    watching.wait().status(2).says("Detached");
    let follower = sandbox.spawn(["logs", "--follow"]);
    release(&sandbox, &sandbox.one("status"));
    follower.wait().success();
    assert_passed(&sandbox.one("status"));
    sandbox.call("status last").success().says("of 5m");
}

/// Each stand-in runs the real sbatch, and kills sortie or fails at one point around it.
#[test]
fn whatever_happens_around_sbatch_the_job_is_found_and_submitted_once() {
    let cluster = Cluster::private("");
    let sbatch = "PATH=${PATH#*:} sbatch \"$@\"";
    let shell = "$(ps -o sid= -p $$)";
    let kill_sortie = format!("kill -9 $(ps -o ppid= -p {shell})");
    for (case, stand_in) in [
        format!("{kill_sortie}; sleep 1; {sbatch}"),
        format!("{sbatch}; {kill_sortie}"),
        format!("{sbatch} >/dev/null; {kill_sortie} {shell}"),
        format!("{sbatch} >/dev/null; echo 'sbatch: error: Batch job submission failed: Socket timed out on send/recv operation' >&2; exit 1"),
    ]
    .iter()
    .enumerate()
    {
        let sandbox = Sandbox::on(&cluster);
        sandbox.stand_in("sbatch", &format!("[[ $* == *--test-only* ]] && exit\n{stand_in}"));
        sandbox.recipe(&format!("name = 'case{case}'\n[job.a]\ncommand = 'true'")).call("run --detach --sbatch=--hold");
        wait_until("the job's id", || {
            let run = sandbox.one("status");
            assert_state(&run, "pending", "");
            run["scheduler_id"].is_string()
        });
        release(&sandbox, &sandbox.one("status"));
        assert_passed(&sandbox.ended("last")[0]);
        assert_eq!(sandbox.bash(&format!("squeue -h -t all -n case{case}-a")).stdout.lines().count(), 1);
    }
}

#[test]
fn killed_at_any_moment_sortie_accounts_for_every_job() {
    let cluster = Cluster::private("");
    let sandbox = Sandbox::on(&cluster);
    sandbox.recipe("[job.a]\ncommand = 'true'");
    // Killing at the Nth system call that changes a file or starts a process reaches every step in turn.
    let calls = "rename,renameat,renameat2,mkdir,mkdirat,clone,clone3,vfork,wait4";
    let kill_at = |call: &str, nth| {
        format!(
            "strace -o /dev/null -e inject={call}:signal=KILL:when={nth} sortie run --detach --sbatch=--hold"
        )
    };
    for call in calls.split(',') {
        let survives = (1..60).any(|nth| {
            sandbox.bash(&kill_at(call, nth)).status == 0 || (call == "wait4" && nth > 20)
        });
        assert!(survives, "{call}");
    }
    let mut runs = Vec::new();
    wait_until("each sbatch to end", || {
        runs = sandbox.runs("status");
        runs.iter().all(|run| run["scheduler_id"].is_string() || run["state"] == "lost")
    });
    let mut known: Vec<&str> = runs.iter().filter_map(|run| run["scheduler_id"].as_str()).collect();
    let queue = sandbox.bash("squeue -h -o %i").success().stdout;
    let mut queued: Vec<&str> = queue.lines().collect();
    known.sort_unstable();
    queued.sort_unstable();
    assert_eq!(known, queued);
    let lost: Vec<&Value> = runs.iter().filter(|run| run["state"] == "lost").collect();
    assert!(!lost.is_empty() && known.len() > calls.split(',').count());
    lost.into_iter().for_each(|run| assert_state(run, "lost", "never submitted"));
}

#[test]
fn a_silent_controller_settles_nothing() {
    let sandbox = Sandbox::on(Cluster::shared());
    let run = sandbox.one("run --detach --sbatch=--hold -- true");
    let broken = sandbox.stand_in(
        "squeue",
        "echo 'slurm_load_jobs error: Unable to contact slurm controller' >&2; exit 1",
    );
    assert_state(&sandbox.one("status"), "pending", "Slurm does not answer");
    std::fs::remove_file(broken).unwrap();
    assert_state(&sandbox.one(&format!("cancel {}", text(&run["scheduler_id"]))), "cancelled", "");
}

#[test]
fn a_refusal_is_shown_although_slurm_lists_the_job() {
    let sandbox = Sandbox::on(Cluster::shared());
    let refused = sandbox.call("run --partition compute --sbatch=--nodelist=g3001 -- true");
    refused.status(2).says("Slurm refused");
    assert_eq!(sandbox.runs("status"), [""; 0]);
}
