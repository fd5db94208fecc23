//! A metric's `key`, in the files that Python's libraries write.

use serde_json::json;

use super::*;

/// Appends the losses among its arguments to a file of each kind, and writes a JSON file anew. It then
/// exits with the status in its first argument.
const TRAIN: &str = r#"#!/usr/bin/python3
import csv, json, os, sys
rows = [{"step": n, "eval/loss": float(it)} for n, it in enumerate(sys.argv[2:])]
is_new = not os.path.exists("log.csv")
with open("log.csv", "a", newline="", encoding="utf-8-sig") as file:
    writer = csv.DictWriter(file, ["note", "eval/loss", "step"], delimiter=";")
    writer.writeheader() if is_new else None
    writer.writerows(rows + [{"note": 'one; "two"\nthree'}])
with open("log.jsonl", "a") as file:
    file.writelines(json.dumps(row) + "\n" for row in rows + [{"lr": 1}])
    file.write('{"eval/loss": 77, "st')
if rows:
    with open("state.json", "w") as file:
        json.dump({"log_history": rows + [{"runtime": 5}]}, file, indent=2)
open("checkpoint", "w")
sys.exit(int(sys.argv[1]))
"#;
const SOURCES: [&str; 3] = [
    "key = 'eval/loss', file = 'log.csv'",
    "key = 'eval/loss', file = 'log.jsonl'",
    "key = 'log_history.eval/loss', file = 'state.json'",
];

/// A job for each kind of file, with the metric `loss`.
fn project(job: &str, metric: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.script("train", TRAIN);
    let jobs = SOURCES
        .iter()
        .zip(["a", "b", "c"])
        .map(|(source, name)| format!("[job.{name}]\nmetric.loss = {{ {source}, {metric} }}\n"));
    sandbox.recipe(&format!("[defaults]\n{job}\n{}", String::from_iter(jobs)));
    sandbox
}

#[test]
fn each_kind_of_file_gives_its_values_and_its_nan() {
    let sandbox = project("command = './train 0'", "take = 'min', count = 3, max = 1");
    for run in sandbox.runs("run a b c -- 2 1e-7 0.5") {
        assert_passed(&run);
        assert_eq!(run["metrics"]["loss"], 1e-7);
    }
    for (losses, reason) in
        [("2 nan 0.5", "`finite = false`"), ("2 3 4", "is 2.0, expected at most 1")]
    {
        let runs = sandbox.runs(&format!("run a b c -- {losses}"));
        runs.iter().for_each(|run| assert_state(run, "failed", reason));
    }
    let sandbox = project("command = './train 0 inf 0.5'", "finite = false, expect = 0.5");
    sandbox.runs("run a b c").iter().for_each(assert_passed);
}

#[test]
fn an_attempt_has_only_its_own_values_under_an_old_header() {
    let job = |first: &str, restart: &str| {
        format!(
            "command = './train {first}'\nrestart = './train 0 {restart}'\ncheckpoint = 'checkpoint'"
        )
    };
    let sandbox = project(&job("1 0.1", "0.3 0.2"), "take = 'all'");
    sandbox.call("run a b c").status(1);
    for run in sandbox.runs("resume last") {
        assert_passed(&run);
        assert_eq!(run["metrics"]["loss"], json!([0.1, 0.3, 0.2]));
    }
    let sandbox = project(&job("1 0.1", ""), "expect = 0.1");
    sandbox.call("run a b c").status(1);
    let reasons = ["what this attempt added", "this attempt did not write it"];
    let runs = sandbox.runs("resume last");
    assert_state(&runs[0], "failed", reasons[0]);
    assert_state(&runs[1], "failed", reasons[0]);
    assert_state(&runs[2], "failed", reasons[1]);

    let sandbox = project(&job("0 nan", "0.1"), "expect = 0.1");
    sandbox.call("run a b").status(1);
    let runs = sandbox.runs("resume last");
    runs.iter().for_each(|run| assert_state(run, "failed", "in an attempt that it went on from"));
}

#[test]
fn lightning_s_sparse_table_is_read_in_a_recipe_and_in_a_script() {
    let sandbox = Sandbox::new();
    // Lightning's CSVLogger wrote this in three epochs of two steps.
    sandbox.write("written.csv", include_bytes!("lightning.csv"));
    let copy = "mkdir -p logs/version_0; cat written.csv >logs/version_0/metrics.csv";
    let metric = |key: &str| {
        format!("metric.loss = {{ key = '{key}', file = 'logs/*/metrics.csv', count = 3 }}")
    };
    let recipe = |key| {
        let job = format!("[job.j]\ninputs = 'written.csv'\ncommand = ['sh', '-c', '{copy}']");
        sandbox.recipe(&format!("{job}\n{}", metric(key))).one("run j")
    };
    assert_state(&recipe("val_loss"), "failed", "did you mean `val/loss`?");
    assert_state(&recipe("train_loss"), "failed", "appears 6 times");
    sandbox.may_change("logs");
    sandbox.script("job.sh", &format!("# sortie: {}\n{copy}\n", metric("val/loss")));
    for run in [recipe("val/loss"), sandbox.one("run job.sh")] {
        assert_passed(&run);
        assert_eq!(run["metrics"]["loss"], 0.08098636567592621);
    }
}

#[test]
fn a_null_at_the_end_is_no_pass_and_a_key_needs_its_file() {
    let sandbox = Sandbox::new();
    sandbox.script("train", r#"echo '{"loss": [null, 0.5, null]}' >result.json"#);
    let with = |keys: &str| {
        sandbox.recipe(&format!("[job.j]\ncommand = './train'\nmetric.l = {{ {keys} }}"))
    };
    assert_state(&with("key = 'loss', file = '*.json'").one("run"), "failed", "ends with a null");
    assert_passed(&with("key = 'loss', file = '*.json', finite = false, expect = 0.5").one("run"));
    with("key = 'loss'").call("run").status(2).says("needs a JSON or CSV `file`");
    with("key = 'loss', pattern = 'l', file = 'f'").call("run").status(2).says("not both");
    with("file = 'f'").call("run").status(2).says("needs a `pattern` or a `key`");
}
