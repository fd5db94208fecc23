//! `run --from`, and the note that names it.

use super::*;
use crate::support::Cluster;

const CHAIN: &str = r#"
[build]
system = "make"

[job.mesh]
command = "sh -c 'cat deck >mesh; echo $$ >>mesh'"
inputs = ["deck"]

[job.solve]
command = "sh -c 'solver >result; cat mesh >>result'"
before = "true"
inputs = ["{run.mesh}/mesh"]
depends_on = ["mesh"]

[job.plot]
command = "sh plot.sh {run.mesh}"
inputs = ["plot.sh", "{run.solve}/result"]
depends_on = ["solve", "mesh"]
"#;

fn ids(runs: &[Value]) -> String {
    Vec::from_iter(runs.iter().map(|run| text(&run["id"]))).join(" ")
}

fn with_chain(sandbox: Sandbox) -> Sandbox {
    sandbox.recipe(CHAIN).write("deck", "cells\n");
    sandbox.write("main.c", MAIN_C);
    sandbox.write("word.h", "#define WORD \"one\"\n");
    sandbox.write("Makefile", "solver: main.c word.h\n\t$(CC) -o $@ main.c\n");
    sandbox.write("plot.sh", "exit 1");
    sandbox
}

#[test]
fn a_mended_last_job_runs_alone_on_the_results_of_those_before() {
    let sandbox = with_chain(Sandbox::on(Cluster::shared()));
    sandbox.call("run plot").status(1);
    sandbox.write("plot.sh", "tail -n 2 result | cmp - $1/mesh");
    sandbox.write("deck", "other cells\n");
    let outcome = sandbox.call("run plot --from solve-2 --json").success();
    let outcome = outcome.says("solve-2 in place of `solve`").says("mesh-1 in place of `mesh`");
    assert_eq!(ids(outcome.json()["runs"].as_array().unwrap()), "plot-4");
    assert_eq!(ids(&sandbox.runs("run plot --from solve --dry-run")), "plot-5");
    assert_eq!(ids(&sandbox.runs("run plot --from mesh-1 --dry-run")), "solve-5 plot-6");

    for (words, said) in [
        ("plot --from plot-3", "plot-3 is failed"),
        ("solve --from solve-2", "which you ask to run"),
        ("mesh --from plot-4", "no job of this call depends on `plot`"),
        ("plot --from solve-9", "solve-9"),
    ] {
        sandbox.call(&format!("run {words}")).status(2).says(said);
    }
    std::fs::remove_file(file_of(&sandbox.one("status solve-2"), "result")).unwrap();
    sandbox.call("run plot --from solve-2").status(2).says("solve-2 has no file `result`");
}

#[test]
fn a_repeat_is_pointed_out_only_while_nothing_has_changed() {
    let sandbox = with_chain(Sandbox::new());
    let advice = |flags: &str| {
        let said = sandbox.call(&format!("run plot {flags}")).stderr;
        Vec::from_iter(said.split("`--from ").skip(1).map(|it| it.split('`').next().unwrap()))
            .join(" ")
    };
    assert_eq!(advice(""), "");
    assert_eq!(advice("--dry-run"), "solve-2");
    sandbox.write("plot.sh", "true");
    assert_eq!(advice(""), "solve-2");
    sandbox.recipe(&CHAIN.replace("before = \"true\"", "before = \":\""));
    assert_eq!(advice("--dry-run"), "mesh-4");
    sandbox.recipe(CHAIN).write("deck", "other cells\n");
    assert_eq!(advice("--dry-run"), "");
    assert_eq!(advice(""), "");
    sandbox.write("word.h", "#define WORD \"two\"\n");
    assert!(!advice("--dry-run").contains("solve"));
    assert!(!advice("").contains("solve"));
}

#[test]
fn a_sweep_s_runs_are_paired_with_those_that_are_given() {
    let sandbox = Sandbox::new();
    sandbox.recipe(
        "[job.a]\ncommand = 'echo n = 1'\nvary.vars.n = '1..3'\nmetric.n = { pattern = 'n = (.)', same_across = ['vars'] }\n\
         [job.b]\ncommand = 'echo {run.a}'\nvary.vars.n = '1..3'\ndepends_on = ['a']",
    );
    let earlier = sandbox.runs("run a");
    sandbox.call("run b --dry-run").says("a-1 to a-3").says("`--from a`");
    let later = sandbox.runs("run b --from a");
    for (a, b) in earlier.iter().zip(&later) {
        assert_passed(b);
        assert_eq!(output_of(b).trim(), text(&a["dir"]));
    }
    sandbox.call("run b --from a-2").status(2).says("no run of `a` at vars.n=1");
    sandbox.call("run b --from a-2 --vary vars.n=2").success().says("one of a sweep of 3");
}
