//! `rerun`, and the archives of `report`.

mod archives;
mod records;
mod surroundings;

use serde_json::Value;

use crate::running::{assert_passed, file_of, output_of};
use crate::support::{Outcome, Sandbox};

const GIT: &str = "git -c user.name=a -c user.email=a@example.org";

const SOLVER: &str = r#"#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include "ignored.h"
#include "untracked.h"
#include "rate.h"
int main(int count, char **words) {
    double x, shift, piped;
    int steps = atoi(words[1]) * atoi(getenv("SCALE"));
    if (fscanf(fopen("start.txt", "r"), "%lf", &x) + fscanf(fopen("shift.txt", "r"), "%lf", &shift)
        + scanf("%lf", &piped) != 3) return 1;
    x += (shift + piped + atof(words[2]) + IGNORED + UNTRACKED + EDITED) * 1e-3;
    FILE *orbit = fopen("orbit.bin", "w");
    for (int step = 0; step < steps; step++) {
        x = RATE * x * (1 - x);
        fwrite(&x, sizeof x, 1, orbit);
    }
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    printf("x = %.17g\nclock = %ld\n", x, now.tv_sec % 1000 * 1000000000 + now.tv_nsec);
}
"#;

const RECIPE: &str = r#"
[package.rate]
path = "../rate"
script = "mkdir {prefix}/include; cp rate.h {prefix}/include"
[build]
needs = ["rate"]
script = "mkdir {prefix}/bin; cc solver.c -o {prefix}/bin/solver"
[job.orbit]
command = "solver {vars.steps}"
inputs = ["decks/start.txt"]
templates = ["shift.txt"]
env.SCALE = "1"
vars.steps = 5
metric.x = { pattern = 'x = (\S+)' }
metric.clock = { pattern = 'clock = (\S+)', better = "lower" }
"#;

/// Runs a chaotic map, which depends on each kind of file and flag that a run can have. Then all of
/// those change. Returns the second repeat of the second point.
fn run_and_move_on(sandbox: &Sandbox) -> Value {
    sandbox.recipe(RECIPE).write("solver.c", format!("#define EDITED 0\n{SOLVER}"));
    sandbox.write(".gitignore", "ignored.h\n");
    sandbox.bash(&format!("git init -q; git add -A; {GIT} commit -qm first")).success();
    let write_all = |digit: u32| {
        sandbox.write("solver.c", format!("#define EDITED {digit}\n{SOLVER}"));
        sandbox.write("ignored.h", format!("#define IGNORED {digit}\n"));
        sandbox.write("untracked.h", format!("#define UNTRACKED {digit}\n"));
        sandbox.write("../rate/rate.h", format!("#define RATE 3.9{digit}\n"));
        sandbox.write("decks/start.txt", format!("0.{digit}\n"));
        sandbox.write("shift.txt", format!("{{repeat}}.{digit}\n"));
    };
    write_all(1);
    let call = "echo 7 | sortie run orbit --json --vary vars.steps=50,60 --vary env.SCALE=3 --repeat 2 -- 9";
    let run = sandbox.bash(call).success().json()["runs"][3].clone();
    assert_eq!((&run["point"]["vars.steps"], &run["repeat"]), (&60.into(), &2.into()));
    write_all(2);
    sandbox.bash("echo 7 | sortie run orbit -- 9").success();
    sandbox.recipe("[job.orbit\n");
    run
}

/// The one run of `outcome`, which must have given all that `original` did.
#[track_caller]
fn assert_repeats(outcome: &Outcome, original: &Value) -> Value {
    let document = outcome.json();
    let (run, compared) = (&document["runs"][0], &document["repeated"][0]);
    assert_passed(run);
    assert_eq!((&run["rerun_of"]["id"], &compared["agrees"]), (&original["id"], &true.into()));
    let likeness = [0, 1].map(|at| compared["values"][at]["likeness"].as_str().unwrap());
    assert_eq!(likeness, ["identical", "varies"]);
    let [then, now] = [original, run].map(|it| std::fs::read(file_of(it, "orbit.bin")).unwrap());
    assert!(then.len() == 8 * 180 && then == now);
    run.clone()
}

#[test]
fn a_run_is_repeated_bit_for_bit_from_its_record_and_from_its_archive() {
    let sandbox = Sandbox::new();
    let original = run_and_move_on(&sandbox);
    sandbox.call("clean --builds").success().says("for `sortie rerun`");
    let built = "find ../sortie -name solver -type f | wc -l";
    assert_eq!(sandbox.bash(built).stdout.trim(), "0");

    sandbox.call("rerun orbit-4 --dry-run").success().says("solver 60 9");
    assert_eq!(sandbox.runs("status").len(), 5);
    let again = sandbox.call("rerun orbit-4 --json").success().says("1 value identical");
    let again = assert_repeats(&again, &original);
    let source = |run| std::fs::read_to_string(file_of(run, "job.diff")).unwrap();
    assert!(source(&again).contains("+#define EDITED 1"));

    sandbox.call("report orbit-4 --output ../paper.tar.gz").success();
    let colleague = Sandbox::new();
    let archive = sandbox.path().with_file_name("paper.tar.gz");
    let kept =
        colleague.write("../orbit.bin", std::fs::read(file_of(&original, "orbit.bin")).unwrap());

    // The repetition can be repeated in its turn, once the original is gone.
    sandbox.call("clean --builds orbit-1 orbit-2 orbit-3 orbit-4 orbit-5").success();
    assert_repeats(&sandbox.call("rerun orbit-6 --json").success(), &again);
    sandbox.call("clean --all").success();
    let left = "find ../sortie/runs -path '*/.kept/[!.]*' -o -path '*/.inputs/[!.]*'";
    assert_eq!(sandbox.bash(left).stdout, "");

    colleague.write("../paper.tar.gz", std::fs::read(archive).unwrap());
    drop(sandbox);
    let outcome = colleague.call("rerun ../paper.tar.gz --json").success();
    let shown = outcome.stderr.find("| script = \"mkdir {prefix}/bin; cc solver.c").unwrap();
    assert!(shown < outcome.stderr.find("Building").unwrap());
    let mut original = original;
    original["dir"] = kept.parent().unwrap().to_str().into();
    let run = assert_repeats(&outcome, &original);
    assert!(output_of(&run).starts_with("x = 0."));
    colleague.call("compare ../paper.tar.gz orbit-1").success().says("clock");
    colleague
        .call("report ../paper.tar.gz --output ../page.html")
        .success()
        .says("1 of 1 run passed");
}
