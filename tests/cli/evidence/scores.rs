//! A sweep's best point, and what `run` shows on the way to it.

use serde_json::{Value, json};

use super::project;
use crate::running::{assert_passed, assert_state, output_of};
use crate::support::Sandbox;

const ACCURACY: &str = "metric.accuracy = { pattern = 'accuracy (\\S+)', better = 'higher' }\n";

fn score(sandbox: &Sandbox, words: &str) -> Value {
    sandbox.call(&format!("compare --json {words}")).json()["scores"][0].clone()
}

fn order(score: &Value) -> String {
    let ranks = score["ranking"].as_array().unwrap().iter();
    let ranks = ranks.map(|it| format!("{} {}", it["point"]["vars.m"], it["verdict"]));
    Vec::from_iter(ranks).join(", ").replace('"', "")
}

#[test]
fn the_best_point_has_the_best_mean_among_those_that_always_passed() {
    let sandbox = project(
        "case $1 in\nbad) a=(10 11 12);; near) a=(79 81 81);; lucky) a=(99 nan 99);;\n\
         crashed) echo accuracy 100; exit 1;;\n\
         best) a=(79 80 84); [ -e state ] || { touch state; exit 1; };; esac\necho accuracy ${a[$2 - 1]}",
        &format!(
            "command = './program {{vars.m}} {{repeat}}'\nrepeat = 3\ncheckpoint = 'state'\n\
             vary.vars.m = ['crashed', 'bad', 'lucky', 'near', 'best']\n{ACCURACY}"
        ),
    );
    sandbox.call("run").status(1);
    sandbox.call("resume").status(1);
    let found = score(&sandbox, "j");
    assert_eq!((&found["name"], &found["better"]), (&json!("accuracy"), &json!("higher")));
    assert_eq!(found["best"]["point"], json!({ "vars.m": "best" }));
    assert_eq!(found["best"]["runs"], json!(["j-5", "j-10", "j-15"]));
    assert_eq!(
        order(&found),
        "best best, near within noise, bad worse, lucky some failed, crashed no value"
    );
    let text = sandbox.call("compare j").stdout;
    insta::assert_snapshot!(text);
    sandbox.call("report -o report.html").success();
    let best = "Best accuracy: vars.m=best, with 81 ± 2.6 (j-5, j-10, j-15).";
    assert!(sandbox.read("report.html").contains(best));
    assert_eq!(score(&sandbox, "j-1 j-6")["best"], Value::Null);
    assert_eq!(order(&score(&sandbox, "j-2 j-4 j-5")), "near best, best tied, bad one run");
}

#[test]
fn a_run_that_has_not_ended_does_not_win() {
    let sandbox = project(
        "echo accuracy $1; [ $1 = 1 ] || sleep 600",
        &format!("command = './program {{vars.m}}'\nvary.vars.m = '1..2'\n{ACCURACY}"),
    );
    let runs = sandbox.runs("run --detach");
    crate::running::wait_for_output(&runs[1], "accuracy 2");
    sandbox.ended("j-1");
    assert_eq!(order(&score(&sandbox, "j")), "1 best, 2 no value");
    sandbox.call("compare j").says("This may change");
    sandbox.call("cancel j").success();
    sandbox.ended("j");
}

#[test]
fn many_points_with_long_labels_and_many_metrics_fit_a_screen() {
    let metrics = (0..15).map(|n| format!("metric.metric_{n} = {{ pattern = 'loss (.*)' }}\n"));
    let mut sandbox = project(
        "echo loss $(($1 * $1 + ${#2}))",
        &format!(
            "command = './program {{vars.warmup_steps_before_decay}} {{vars.data}}'\n\
             vary.vars.warmup_steps_before_decay = '-3..3'\n\
             vary.vars.data = ['/scratch/project/datasets/large/train.h5', '/scratch/project/datasets/tiny/train.h5']\n\
             {}metric.loss = {{ pattern = 'loss (.*)', better = 'lower' }}",
            String::from_iter(metrics)
        ),
    );
    sandbox.call("run").success();
    insta::assert_snapshot!(sandbox.call("compare j").success().stdout);
    for width in [60, 80, 140] {
        sandbox.env("COLUMNS", width.to_string());
        let text = sandbox.call("compare j").stdout;
        let widest = text.lines().map(|line| line.chars().count()).max().unwrap();
        assert!((width - 20..=width).contains(&widest) && text.lines().count() < 24, "{text}");
    }
    sandbox
        .call("compare j --all")
        .says("metric_14")
        .says("decay=3 vars.data=/scratch/project/datasets/large");
}

#[test]
fn repeat_reaches_every_key_and_only_equal_repeats_must_agree() {
    let sandbox = project(
        "echo $* $SEED $(cat deck seed)",
        "command = './program {repeat} {vars.seed}'\nrepeat = 2\nvars.seed = '1{repeat}'\nenv.SEED = '{repeat}'\n\
         templates = 'deck'\ninputs = [{ from = 'seed{repeat}', to = 'seed' }]\nbefore = 'echo {repeat} >{repeat}.log'\n\
         metric.n = { pattern = '(.+)', file = '{repeat}.log', expect = '{repeat}' }",
    );
    for (name, text) in [("deck", "deck{repeat}"), ("seed1", " one"), ("seed2", " two")] {
        sandbox.write(name, text);
    }
    let runs = sandbox.runs("run");
    runs.iter().for_each(assert_passed);
    assert_eq!(
        Vec::from_iter(runs.iter().map(output_of)),
        ["1 11 1 deck1 one\n", "2 12 2 deck2 two\n"]
    );
    let comparison = sandbox.call("compare j --json").success().json();
    assert_eq!(comparison["configurations"].as_array().map(Vec::len), Some(1));

    let sandbox = project(
        "[ $n = 7 ] && echo 0 || cat deck",
        "command = './program {vars.way}'\ntemplates = 'deck'\nrepeat = 2\nvary.vars.way = '1..2'\n\
         metric.n = { pattern = '(.+)', same_across = 'vars.way' }",
    );
    sandbox.write("deck", "{repeat}");
    sandbox.call("run").success();
    sandbox.call("compare j").success().says("n: identical");
    let runs = sandbox.runs("run");
    runs[..2].iter().for_each(assert_passed);
    runs[2..].iter().for_each(|run| assert_state(run, "failed", "n differs across"));
    sandbox.call("compare j").status(1);
}

#[test]
fn a_sweep_shows_verdicts_and_each_failure_once_and_a_single_run_its_output() {
    let sandbox = project(
        "seq -f 'chatter %g' 20\n[ -e ~/mended ] || case $1 in\n\
         2|3) echo \"the mesh has $1 holes\"; exit 1;; 4) echo 'the deck is upside down'; exit 1;;\n\
         5|6) echo 'RuntimeError: CUDA out of memory.'; exit 1;; esac\necho accuracy $1",
        &format!(
            "command = './program {{vars.m}}'\nvary.vars.m = '1..6'\ndepends_on = 'first'\n{ACCURACY}\
             [job.first]\ncommand = 'echo prepared'"
        ),
    );
    let outcome = sandbox.call("run j").status(1).says("Passed j-2 (vars.m=1): accuracy = 1 [2/7]");
    assert_eq!(outcome.stdout, "prepared\n");
    for (words, times) in [("holes", 1), ("upside down", 1), ("CUDA out of", 1), ("chatter 1\n", 0)]
    {
        assert_eq!(outcome.stderr.matches(words).count(), times, "{words}: {outcome}");
    }
    outcome.says("(vars.m=3): as j-3").says("as j-6 [7/7, 5 failed]").says("`sortie logs j-3`");
    sandbox.write("../home/mended", "");
    let outcome = sandbox.call("resume j").success().says("j-7 (vars.m=6): accuracy = 6 [6/6]");
    assert_eq!(outcome.stdout, "");
    sandbox.call("run j --vary vars.m=9").success().says("chatter 1\n");
}
