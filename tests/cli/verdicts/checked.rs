//! sortie says what it has checked, and guesses no result.

use super::*;

#[test]
fn a_pass_says_how_many_values_it_rests_on() {
    let sandbox = Sandbox::new();
    sandbox.recipe(&format!(
        "[defaults]\ncommand = 'echo energy = 41.7'\nmetric.noted.pattern = 'energy'\n[job.bare]\n\
         [job.full]\nvary.ranks = [1, 2]\nmetric.e = {{ {ENERGY} }}\nmetric.errors = {{ pattern = 'ERROR', count = 0 }}\n\
         metric.same = {{ pattern = '= (.*)', same_across = 'ranks' }}"
    ));
    sandbox
        .call("run bare")
        .success()
        .says("Passed bare-1: it ran to its end, with no value checked");
    sandbox.call("run full").success().says("(ranks=2): 3 values checked");
    sandbox
        .call("run full --ranks 1")
        .success()
        .says("`same` is compared with nothing")
        .says("2 values checked");
    let checked = sandbox.runs("status").into_iter().map(|run| run["checked"].clone());
    assert_eq!(Vec::from_iter(checked), [0, 3, 3, 2]);
}

#[test]
fn same_across_that_compares_nothing_draws_a_warning_however_that_came_about() {
    let sandbox = Sandbox::new();
    for (keys, flags, warns) in [
        ("vary.ranks = [1, 2]", "", false),
        ("", "", true),
        ("repeat = 2", "", true),
        ("vary.ranks = [1, 2]", "--ranks 2", true),
        ("vary.vars.n = [1, 2]", "", true),
        ("cases = [{ name = 'a', ranks = 1 }, { name = 'b', ranks = 2 }]", "--ranks 1", true),
        (
            "cases = [{ name = 'a', ranks = 1 }, { name = 'b', ranks = 2 }, { name = 'c', vars.n = 2 }]",
            "",
            true,
        ),
    ] {
        sandbox.recipe(&format!("[job.j]\ncommand = 'echo 1'\n{keys}\nmetric.e = {{ pattern = '1', same_across = 'ranks' }}"));
        let outcome = sandbox.call(&format!("run --dry-run --strict {flags}")).status(if warns {
            2
        } else {
            0
        });
        assert_eq!(outcome.stderr.contains("compared with nothing"), warns, "{keys} {flags}");
    }
}

#[test]
fn no_speed_up_is_shown_until_the_kind_of_scaling_is_given() {
    let sandbox = Sandbox::new();
    let job = "[job.j]\ncommand = 'echo elapsed 10.0 {vars.grid}'\n\
               cases = [{ name = 'one', ranks = 1, vars.grid = '1x1' }, { name = 'two', ranks = 2, vars.grid = '2x1' }]\n\
               metric.time = { pattern = 'elapsed (\\S+)', unit = 's', better = 'lower' }\n";
    let efficiency = |words: &str| {
        sandbox.call(words).json()["timings"][0]["configurations"][1]["scaling"]["efficiency"]
            .clone()
    };
    sandbox.recipe(job).call("run").success();
    assert_eq!(efficiency("compare j --json"), Value::Null);
    sandbox.call("compare j").says("`--scaling strong`");
    assert_eq!(efficiency("compare j --json --scaling strong"), 0.5);
    for (flag, is_plotted) in [("", false), ("--scaling strong", true)] {
        sandbox.call(&format!("report -o report.html {flag}")).success();
        assert_eq!(sandbox.read("report.html").contains("strong scaling over ranks"), is_plotted);
    }
    sandbox.recipe(&format!("{job}scaling = 'weak'")).call("run").success();
    assert_eq!(efficiency("compare j --json"), 1.0);
}

#[test]
fn compare_keeps_a_run_of_several_attempts_and_calls_a_score_better_or_worse() {
    let sandbox = Sandbox::new();
    sandbox.script("train", "[ $1 = 1 -o -e state ] || { touch state; exit 1; }\necho accuracy 0.$1$((RANDOM % 9 + 1000)) time 5");
    sandbox.recipe(
        "[job.j]\ncommand = './train {vars.n}'\nvary.vars.n = [1, 9]\nrepeat = 3\ncheckpoint = 'state'\n\
         metric.accuracy = { pattern = 'accuracy (\\S+)', better = 'higher' }\n\
         metric.time = { pattern = 'time (\\S+)', better = 'lower' }",
    );
    sandbox.call("run").status(1);
    sandbox.call("resume").success();
    let timings = sandbox.call("compare j --json").json()["timings"].clone();
    let best = |metric: usize| timings[metric]["configurations"][1].clone();
    assert_eq!(
        (&best(0)["verdict"], best(0)["samples"].as_array().map(Vec::len)),
        (&"better".into(), Some(3))
    );
    assert_eq!(
        (&best(1)["verdict"], &best(1)["median"]),
        (&"cannot tell from a continued run".into(), &5.0.into())
    );
}

#[test]
fn the_cost_counts_all_the_gpus_of_a_whole_node() {
    let sandbox = Sandbox::on(Cluster::shared());
    for (flags, cost) in [
        ("--partition small-g", "at most 1 GPU-hours"),
        ("--partition small-g --exclusive", "at most 8 GPU-hours"),
        ("--partition standard-g", "at most 8 GPU-hours"),
        ("--partition ckpt --gpu a40", "as much again for each restart"),
    ] {
        sandbox
            .call(&format!("run --dry-run --ranks 1 --gpus-per-rank 1 --time 1h {flags} -- true"))
            .says(cost);
    }
}
