//! A project with many runs: what each command reads, and that the index never tells a stale state.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{assert_passed, assert_state, file_of, text, wait_for_output};
use crate::support::{Cluster, Sandbox, require, wait_until};

/// `gate` passes only once its folder has the file `open`.
const RECIPE: &str = r#"
[job.fill]
command = "true"
[job.gate]
command = "test -e open"
launch = false
[job.wait]
command = "bash -c 'echo ready; sleep 600'"
[job.pair]
command = "echo value = 1"
vars.n = 0
vary.vars.n = [1, 2]
metric.value = { pattern = 'value = (\S+)', same_across = ["vars.n"] }
"#;

/// Runs `fill` here and copies its run, as if it had been run `count` times. Returns the folder of the runs.
fn fill(sandbox: &Sandbox, count: u32) -> PathBuf {
    let first = sandbox.one("run fill --site local");
    let number: u32 = text(&first["id"]).strip_prefix("fill-").unwrap().parse().unwrap();
    let mut record: Value =
        serde_json::from_str(&sandbox.read(file_of(&first, "run.json"))).unwrap();
    let created: jiff::Timestamp = text(&record["created"]).parse().unwrap();
    let folder = Path::new(text(&first["dir"])).parent().unwrap().to_owned();
    for step in 1..count {
        let id = format!("fill-{}", number + step);
        let dir = folder.join(&id);
        for key in ["id", "token", "batch"] {
            record[key] = json!(id);
        }
        record["folder"] = json!(dir);
        record["created"] = json!(created + jiff::SignedDuration::from_micros(step.into()));
        std::fs::create_dir(&dir).unwrap();
        std::fs::write(dir.join("run.json"), format!("{record:#}")).unwrap();
        std::fs::copy(file_of(&first, "job.events"), dir.join("job.events")).unwrap();
    }
    folder
}

/// The system calls of `sortie WORDS` that name a file in sortie's folders, by its path or a descriptor.
fn calls(sandbox: &Sandbox, words: &str) -> usize {
    let script = format!("strace -fy -s0 -o ../calls sortie {words} >/dev/null || (($? == 1))");
    sandbox.bash(&script).success();
    let home = sandbox.sortie_home().to_str().unwrap();
    // Only a build without optimisation checks each descriptor as it closes it.
    let is_counted = |line: &&str| line.contains(home) && !line.contains("F_GETFD");
    sandbox.read("../calls").lines().filter(is_counted).count()
}

#[track_caller]
fn assert_calls_below(sandbox: &Sandbox, most: usize, words: &str) {
    let counted = calls(sandbox, words);
    assert!(counted < most, "{counted} calls for `{words}`");
}

/// The run `id` as the list of all runs has it.
fn listed(sandbox: &Sandbox, id: &str) -> Value {
    sandbox.runs("status").into_iter().find(|run| run["id"] == id).unwrap_or_default()
}

#[test]
fn a_command_reads_only_the_runs_that_it_is_about_or_that_may_have_changed() {
    if !require("strace") {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.recipe(RECIPE).may_change("page.html");
    sandbox.runs("run gate pair");
    fill(&sandbox, 400);
    for command in ["status", "status --json", "logs", "path", "explain", "cancel", "compare"] {
        for name in ["fill-77", "gate", "last"] {
            assert_calls_below(&sandbox, 60, &format!("{command} {name}"));
        }
    }
    for words in ["logs fill", "status pair-2", "report fill-77 --output page.html"] {
        assert_calls_below(&sandbox, 60, words);
    }
    assert_calls_below(&sandbox, 120, "resume fill-77");
    assert_eq!(sandbox.one("status last")["id"], "fill-403");
    assert_passed(&sandbox.one("status pair-2"));

    assert!(calls(&sandbox, "status") > 2000);
    for words in ["status", "status --json", "status --all", "status fill", "compare fill~1"] {
        assert_calls_below(&sandbox, 200, words);
    }
    calls(&sandbox, "run fill");
    assert!(!sandbox.read("../calls").contains("/fill-77"), "a new run has read the old ones");
    assert_calls_below(&sandbox, 200, "status");
    assert_eq!(sandbox.runs("status").len(), 404);
}

#[test]
fn the_list_of_many_runs_follows_what_commands_and_people_do_to_them() {
    let sandbox = Sandbox::new();
    sandbox.recipe(RECIPE);
    let gate = sandbox.one("run gate");
    let folder = fill(&sandbox, 130);
    let bash = |script: &str| sandbox.bash(&format!("cd {}; {script}", folder.display())).success();
    assert_state(&listed(&sandbox, "gate-1"), "failed", "");
    bash("cp -a gate-1 ../failed; touch gate-1/open");
    sandbox.call("resume gate-1").success();
    assert_passed(&listed(&sandbox, "gate-1"));

    // The folder keeps its name and its inode, as it can by chance.
    bash("mv gate-1 .away; cp ../failed/{run.json,job.events} .away; mv .away gate-1");
    assert_state(&listed(&sandbox, "gate-1"), "failed", "");
    bash("mv gate-1 kept; rm -r fill-5; cp -a fill-6 fill-6.copy");
    assert_eq!(listed(&sandbox, "gate-1")["dir"], json!(folder.join("kept")));
    assert_eq!(sandbox.one("status gate")["dir"], json!(folder.join("kept")));
    assert_eq!(sandbox.one("status gate-1")["dir"], json!(folder.join("kept")));
    assert_eq!(sandbox.runs("status").len(), 130);
    bash("mv kept gate-1; rm -r fill-6.copy");
    sandbox.runs("status");

    // A release that knows of no index leaves only the trace of its lock.
    bash("mkdir .lock; echo '1 - 0 0 resumed -' >>gate-1/job.events; rmdir .lock");
    assert_ne!(listed(&sandbox, "gate-1")["reason"], gate["reason"]);

    bash("echo '{' >fill-131/run.json");
    sandbox.call("status").success().says("fill-131/run.json is damaged");
    bash("rm -r fill-131");
    sandbox.call("clean fill-130 --yes").success();
    bash("test ! -e .index");
    assert_eq!(listed(&sandbox, "fill-130"), Value::Null);
    sandbox.call("run fill --note again").success();
    assert_eq!(listed(&sandbox, "fill-130")["note"], "again");
}

#[test]
fn the_index_is_private_and_nothing_depends_on_it() {
    let sandbox = Sandbox::new();
    sandbox.recipe(RECIPE);
    sandbox.runs("run gate");
    let folder = fill(&sandbox, 110);
    let truth = sandbox.runs("status");
    for name in [".index", ".index/0", ".index/marks"] {
        assert_eq!(folder.join(name).metadata().unwrap().permissions().mode() & 0o077, 0, "{name}");
    }
    for damage in [
        "sed -i 's/\"failed\"/\"passed\"/g' .index/0",
        "truncate -s 5000 .index/0 .index/marks",
        "rm .index/0; mkfifo .index/0; rm .index/marks; mkfifo .index/marks",
        "rm -r .index; echo mine >.index",
    ] {
        sandbox.bash(&format!("cd {}; {damage}", folder.display())).success();
        let clients = [(); 2].map(|()| sandbox.spawn(["status", "--json"]));
        for client in clients {
            let outcome = client.wait().success();
            assert!(outcome.json()["runs"] == json!(truth), "after `{damage}`");
            assert_eq!(outcome.stderr, "");
        }
    }
    assert_eq!(sandbox.read(folder.join(".index")), "mine\n");
}

#[test]
fn a_job_that_is_requeued_after_its_verdict_is_judged_anew_among_many_runs() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.recipe(RECIPE);
    let gate = sandbox.one("run gate --sbatch=--requeue");
    fill(&sandbox, 110);
    assert_state(&listed(&sandbox, "gate-1"), "failed", "");
    sandbox.write(file_of(&gate, "open"), "");
    let id = text(&gate["scheduler_id"]);
    // A node refuses a job in the very second in which its last attempt was ended.
    let ended = jiff::Timestamp::now().as_second();
    wait_until("a later second", || jiff::Timestamp::now().as_second() > ended + 1);
    sandbox
        .bash(&format!("scontrol requeue {id}; scontrol update JobId={id} StartTime=now"))
        .success();
    let has_ended = || sandbox.read(file_of(&gate, "job.events")).contains("exited 0");
    wait_until("the second attempt", has_ended);
    wait_until("the list to show it", || listed(&sandbox, "gate-1")["attempt"] == 2);
    wait_until("its verdict", || listed(&sandbox, "gate-1")["state"] != "running");
    assert_passed(&listed(&sandbox, "gate-1"));
}

#[test]
fn runs_that_wait_in_the_queue_are_not_read_until_they_leave_it() {
    if !require("strace") {
        return;
    }
    let cluster = Cluster::private("");
    let sandbox = Sandbox::on(&cluster);
    sandbox.recipe(RECIPE);
    let runs = sandbox.runs("run fill --repeat 200 --detach --sbatch=--hold");
    let job = |at: usize| text(&runs[at]["scheduler_id"]);
    assert_calls_below(&sandbox, 60, "status fill-7");
    assert_state(&listed(&sandbox, "fill-1"), "pending", "held");
    for words in ["status", "status --json", "status --all", &format!("status {}", job(9))] {
        assert_calls_below(&sandbox, 300, words);
    }
    sandbox.bash(&format!("scontrol release {}; scancel {}", job(0), job(1))).success();
    sandbox.call("cancel fill-3").success();
    wait_until("the first to pass", || listed(&sandbox, "fill-1")["state"] == "passed");
    for (id, state) in [("fill-2", "cancelled"), ("fill-3", "cancelled"), ("fill-4", "pending")] {
        assert_state(&listed(&sandbox, id), state, "");
    }
    sandbox.call("resume fill-2 --detach").success();
    let resumed = listed(&sandbox, "fill-2");
    assert_state(&resumed, "pending", "held");
    assert_ne!(resumed["scheduler_id"], job(1));
    let running = sandbox.one("run wait --detach");
    wait_for_output(&running, "ready");
    let status = format!("status {}", text(&running["id"]));
    assert_state(&sandbox.one(&status), "running", "");
    assert_calls_below(&sandbox, 60, &status);
    sandbox.call("cancel --all").success();
    sandbox.ended("");
    assert_calls_below(&sandbox, 300, "status --all");
}
