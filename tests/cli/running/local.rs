use rustix::process::Signal;
use serde_json::json;

use super::*;

const AWKWARD: &str = "a b'c\"d$HOME `id` \\ é\nnext; *";

#[test]
fn the_verdict_and_the_exit_status_follow_the_metrics() {
    let sandbox = Sandbox::new();
    let with = |expect| {
        format!(
            "[job.a]\ncommand = 'echo e = 41.7'\nmetric.e = {{ pattern = 'e = (\\S+)', {expect} }}"
        )
    };
    let outcome = sandbox.recipe(&with("expect = 41.70001, rtol = 1e-6")).call("run").success();
    assert_eq!(outcome.stdout, "e = 41.7\n");
    sandbox.recipe(&with("expect = 41.8")).call("run").status(1).says("e is 41.7, expected 41.8");
    let runs = sandbox.runs("status");
    assert_passed(&runs[0]);
    assert_eq!((&runs[1]["state"], &runs[1]["metrics"]), (&json!("failed"), &json!({ "e": 41.7 })));
    assert_eq!(sandbox.call("logs a-1").success().stdout, "e = 41.7\n");
    sandbox.call("logs a-3").status(2).says("did you mean `a-");
}

#[test]
fn every_part_of_a_job_must_succeed() {
    let sandbox = Sandbox::new();
    for (keys, reason) in [
        ("command = 'sh -c \"exit 3\"'", "the command failed with exit status 3"),
        ("command = 'true'\nbefore = \"false\\ntrue\"", "`before` failed"),
        ("command = 'false'\nbefore = 'exit 0'", "`before` ended the script early"),
        ("command = 'false'\nbefore = 'set +e'", "the command failed"),
        ("command = 'true'\nafter = 'exit 4'", "`after` failed with exit status 4"),
        ("command = 'true'\nmetric.e.pattern = 'e = (.*)'", "e never appears"),
        ("command = 'true'\nmetric.e = { pattern = '(.*)', file = 'out' }", "e cannot be read"),
    ] {
        assert_state(&sandbox.recipe(&format!("[job.a]\n{keys}")).one("run"), "failed", reason);
    }
}

#[test]
fn awkward_text_arrives_intact() {
    let sandbox = Sandbox::new();
    let project = format!("p {AWKWARD}");
    let quoted = |text: &str| json!(text).to_string();
    let (plain, escaped) = (quoted(AWKWARD), quoted(&AWKWARD.replace('$', "$$")));
    sandbox.write(format!("{project}/in {AWKWARD}"), "input\n");
    sandbox.write(
        format!("{project}/sortie.toml"),
        format!(
            r#"name = {plain}
            [job.{plain}]
            vars.v = {escaped}
            env.E = {escaped}
            inputs = [{}]
            before = 'cat in*; printf "%s|" {{vars.v}} "{{vars.v}}"'
            command = ["printf", "%s|", {escaped}, "{{vars.v}}", "$E", "{{source}}"]"#,
            quoted(&format!("in {AWKWARD}"))
        ),
    );
    let printed = sandbox.sortie(["-C", &project, "run", AWKWARD, "--", AWKWARD]).success().stdout;
    let frozen = sandbox.sortie_home().join("store/frozen").read_dir().unwrap().next().unwrap();
    let source = frozen.unwrap().path().join(&project);
    assert_eq!(
        printed,
        format!(
            "input\n{}\n{}{}|{AWKWARD}|",
            format!("{AWKWARD}|").repeat(2),
            format!("{AWKWARD}|").repeat(3),
            source.display()
        )
    );
    let table = sandbox.sortie(["-C", &project, "status"]).success().stdout;
    assert_eq!(table.lines().count(), 2);
}

#[test]
fn inputs_arrive_under_their_names_and_their_paths() {
    let sandbox = Sandbox::new();
    sandbox.write("data/small.in", "small");
    sandbox.write("mesh/a/b", "nested");
    sandbox.recipe(
        "[job.a]\ninputs = ['data/*.in', 'mesh']\ncommand = 'cat small.in data/small.in mesh/a/b'",
    );
    let run = sandbox.one("run");
    assert_eq!(output_of(&run), "smallsmallnested");
    assert!(!file_of(&run, "small.in").is_symlink());

    sandbox.recipe("[job.a]\ncommand = 'true'\ninputs = ['data/smal.in']");
    sandbox.call("run").status(2).says("sortie.toml:3").says("did you mean `small.in`");
    assert_eq!(sandbox.runs("status").len(), 1);
}

#[test]
fn a_command_needs_no_recipe() {
    let sandbox = Sandbox::new();
    sandbox.script("mine.sh", "echo \"rank $OMPI_COMM_WORLD_RANK$PMI_RANK\"");
    let mut lines: Vec<String> = sandbox
        .call("run --ranks 3 -- ./mine.sh")
        .success()
        .stdout
        .lines()
        .map(Into::into)
        .collect();
    lines.sort();
    assert_eq!(lines, ["rank 0", "rank 1", "rank 2"]);
    sandbox.call("run").status(2).says("sortie init");
}

#[test]
fn a_dry_run_changes_nothing() {
    let sandbox = Sandbox::new();
    sandbox.copy_example("heat");
    let script = sandbox.call("run smoke --dry-run").success().says("make -j").stdout;
    assert!(script.starts_with("#!/bin/bash\n") && script.contains("heat --cells"));
    assert!(sandbox.is_untouched());
}

#[test]
fn a_stopped_run_never_passes() {
    let sandbox = Sandbox::new();
    sandbox.write_graceful_program();
    sandbox.recipe("[job.a]\ncommand = './graceful'\nmetric.answer = { pattern = 'answer = (.*)', expect = 42 }");

    let run = sandbox.one("run --detach");
    wait_for_output(&run, "ready");
    let follower = sandbox.spawn(["logs", "-f"]);
    let cancelled = sandbox.one("cancel last");
    assert_state(&cancelled, "cancelled", "");
    assert_eq!(cancelled["metrics"]["answer"], 42);
    assert!(follower.wait().success().stdout.ends_with("answer = 42\n"));

    let watching = sandbox.spawn(["run"]);
    wait_until("output", || watching.stdout().contains("ready"));
    watching.signal(Signal::INT);
    watching.wait().status(1).says("Cancelled");

    assert_state(&sandbox.one("run --time 1s"), "failed", "time limit");
}

#[test]
fn a_run_outlives_sortie() {
    let sandbox = Sandbox::new();
    sandbox.recipe("[job.a]\ncommand = ['sh', '-c', 'echo ready; until [ -e \"$HOME/go\" ]; do sleep 0.1; done']");
    let watching = sandbox.spawn(["run"]);
    wait_until("output", || watching.stdout().contains("ready"));
    watching.signal(Signal::KILL);
    assert_state(&sandbox.one("status"), "running", "");
    sandbox.write("../home/go", "");
    assert_passed(&sandbox.ended("last")[0]);
}

#[test]
fn runs_at_once_share_one_build() {
    let sandbox = Sandbox::new();
    let tally = sandbox.sortie_home().with_file_name("tally");
    sandbox.recipe(&format!(
        "[build]\nscript = 'echo >>{}; sleep 1; cp /bin/true app'\n[job.a]\ncommand = 'app'",
        tally.display()
    ));
    let running: Vec<_> = (0..4).map(|_| sandbox.spawn(["run"])).collect();
    running.into_iter().for_each(|sortie| drop(sortie.wait().success()));
    let ids: Vec<Value> = sandbox.runs("status").iter().map(|run| run["id"].clone()).collect();
    assert_eq!(ids, ["a-1", "a-2", "a-3", "a-4"]);
    assert_eq!(sandbox.read(tally), "\n");
}

#[test]
fn the_record_names_the_code_and_keeps_no_secret() {
    let mut sandbox = Sandbox::new();
    sandbox.env("TOKEN", "hunter2").recipe("[job.a]\ncommand = 'true'\nenv.KEY = '$TOKEN'");
    sandbox.write("code.c", "old\n");
    let commit = sandbox.bash("git init -q; git add .; git -c user.name=t -c user.email=t@t commit -qm c; git rev-parse HEAD").success().stdout;
    sandbox.write("code.c", "new\n");
    let run = sandbox.one("run");
    let record = sandbox.read(file_of(&run, "run.json"));
    assert!(
        record.contains(commit.trim()) && record.contains("code.c") && !record.contains("hunter2")
    );
    assert!(sandbox.read(file_of(&run, "job.diff")).contains("+new"));
}

#[test]
fn a_damaged_record_hides_no_other_run() {
    let sandbox = Sandbox::new();
    let runs = [(); 3].map(|()| sandbox.one("run -- true"));
    sandbox.write(file_of(&runs[0], "run.json"), "{\"format\": 1, \"id");
    sandbox.write(file_of(&runs[1], "run.json"), "{\"format\": 99}");
    let listing = sandbox
        .call("status")
        .success()
        .says("command-1/run.json is damaged")
        .says("format 99 is newer");
    assert!(listing.stdout.contains("command-3"));
}
