//! Each run has its own copy of its inputs, and `data` is only read.

use super::*;
use crate::running::{assert_state, text};
use crate::support::Cluster;

const LARGE: &str = "{ echo old; head -c 17M /dev/zero; }";

#[test]
fn a_job_that_rewrites_its_inputs_changes_no_original() {
    let sandbox = Sandbox::new();
    sandbox.bash(&format!("mkdir case; {LARGE} >big; {LARGE} >../far; cp big case/big; ln -s ../../far case/link; ln -s . case/loop")).success();
    sandbox.script("rewrite", "for file; do head -1 \"$file\"; echo new >\"$file\"; done");
    sandbox.recipe("[job.a]\ninputs = ['big', 'case']\ncommand = './rewrite big case/big case/link'\nrepeat = 2");
    for run in sandbox.runs("run a") {
        assert_eq!(output_of(&run), "old\nold\nold\n");
    }
    let (inside, far) = (sandbox.path().join("case/big"), sandbox.outside("far"));
    for typed in ["big", "../far", inside.to_str().unwrap(), far.to_str().unwrap()] {
        assert_eq!(sandbox.printed(&format!("-- ./rewrite {typed}")), "old", "{typed}");
    }
    assert!(sandbox.read("../far").starts_with("old"));
}

#[test]
fn the_runs_after_a_job_each_get_their_own_copy_of_its_output() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.recipe(
        "[defaults]\ncores_per_rank = 1\n[job.init]\ncommand = \"bash -c 'echo 0 >state'\"\n[job.solve]\ndepends_on = 'init'\n\
         inputs = '{run.init}/state'\ncommand = \"bash -c 'cat state; echo 100 >state'\"\nrepeat = 2",
    );
    let runs = sandbox.runs("run solve");
    assert_eq!(sandbox.read(file_of(&runs[0], "state")), "0\n");
    assert_eq!([output_of(&runs[1]), output_of(&runs[2])], ["0\n", "0\n"]);
}

#[test]
fn inputs_are_frozen_once_and_before_the_build() {
    let sandbox = Sandbox::new();
    let (began, open) = (sandbox.outside("began"), sandbox.outside("open"));
    sandbox.write("deck", "first\n");
    sandbox.write("form", "first {vars.n}\n");
    sandbox.recipe(&format!(
        "[build]\nscript = 'touch {}; until [ -e {} ]; do sleep 0.05; done'\n\
         [job.a]\ninputs = 'deck'\ntemplates = 'form'\nvary.vars.n = [1, 2]\ncommand = 'cat deck form'",
        began.display(),
        open.display()
    ));
    let running = sandbox.spawn(["run", "--json"]);
    crate::support::wait_until("the build", || began.exists());
    sandbox.write("deck", "second\n");
    sandbox.write("form", "second {vars.n}\n");
    sandbox.open_gate();
    let runs = running.wait().success().json()["runs"].clone();
    assert_eq!(
        [output_of(&runs[0]), output_of(&runs[1])],
        ["first\nfirst 1\n", "first\nfirst 2\n"]
    );
    let digest = sandbox.bash("echo first | sha256sum").stdout[..64].to_owned();
    assert_eq!(record_of(&runs[0])["inputs"][0]["digest"], digest);
    let copies = format!("grep -rlx first {}/../.inputs | wc -l", text(&runs[0]["dir"]));
    assert_eq!(sandbox.bash(&copies).stdout, "1\n");
}

#[test]
fn compare_names_the_inputs_that_differ() {
    let sandbox = Sandbox::new();
    sandbox.write("same", "");
    sandbox.recipe("[job.a]\ninputs = ['deck', 'same']\ncommand = 'true'");
    for deck in ["one", "two"] {
        sandbox.write("deck", deck);
        sandbox.call("run").success();
    }
    assert!(!sandbox.call("compare a~1 a").says("input deck").stdout.contains("input same"));
}

#[test]
fn a_resumed_run_starts_from_its_inputs_or_else_from_its_checkpoint() {
    let sandbox = Sandbox::new();
    sandbox.write("state", "start\n");
    let command = "inputs = 'state'\ncommand = \"bash -c 'cat state; echo later >state; false'\"";
    sandbox.recipe(&format!("[job.plain]\n{command}\n[job.long]\n{command}\ncheckpoint = 'state'"));
    for (job, printed) in [("plain", "start\nstart\n"), ("long", "start\nlater\n")] {
        sandbox.call(&format!("run {job}")).status(1);
        assert_eq!(output_of(&sandbox.one(&format!("resume {job}"))), printed);
    }
    assert_eq!(sandbox.read(file_of(&sandbox.one("status plain"), "job.earlier/state")), "later\n");
}

#[test]
fn data_is_linked_and_a_run_fails_if_it_changes() {
    let sandbox = Sandbox::new();
    for name in ["case/deck", "case/mesh", "queued", "written"] {
        sandbox.write(name, "old\n");
    }
    sandbox.may_change("written").recipe(&format!(
        "{}[job.reads]\ninputs = 'case'\ndata = 'case/mesh'\ncommand = \"bash -c 'cat case/mesh; test -L case/mesh -a ! -L case/deck'\"\n\
         [job.queued]\ndepends_on = 'gate'\ndata = 'queued'\ncommand = 'cat queued'\n\
         [job.writes]\ndata = 'written'\ncommand = \"bash -c 'echo new >>written'\"\n\
         [job.makes]\ncommand = 'touch out'\n\
         [job.spoils]\ndepends_on = 'makes'\ndata = '{{run.makes}}/out'\ncommand = \"bash -c 'echo new >>out'\"",
        sandbox.gate()
    ));
    assert_eq!(sandbox.printed("reads"), "old");
    assert_state(&sandbox.one("run writes"), "failed", "written has changed while it ran");
    assert_state(&sandbox.one("run spoils"), "failed", "out changed while it ran");
    sandbox.call("run queued --detach").success();
    sandbox.write("queued", "new\n");
    sandbox.open_gate();
    assert_state(
        &sandbox.ended("queued")[0],
        "failed",
        "queued has changed since it was submitted",
    );
}

#[test]
fn a_large_copy_is_refused_before_anything_is_copied() {
    let sandbox = Sandbox::new();
    sandbox.bash("truncate -s 11G huge; truncate -s 6G half; ln half twin").success();
    sandbox.recipe(
        "[defaults]\ncommand = 'true'\n[job.copied]\ninputs = 'huge'\n[job.linked]\ndata = 'huge'\n\
         [job.twice]\ninputs = ['half', 'twin']\nrepeat = 3",
    );
    let refused =
        sandbox.call("run copied --json").status(1).says("`data`").says("--allow large-copy");
    assert_eq!(refused.json()["findings"][0]["rule"], "large-copy");
    sandbox.call("check copied").status(1).says("large-copy");
    sandbox.call("run copied --dry-run --allow large-copy").success();
    sandbox.call("run twice --dry-run").success();
    sandbox.call("run linked").success();

    sandbox.recipe("[job.a]\ncommand = 'ls {source}'");
    sandbox.call("run").status(1).says("large-copy").says("the source");
    assert_eq!(
        sandbox.bash("du -sm \"$SORTIE_HOME\"/{runs,store/snapshots} | awk '$1 > 1'").stdout,
        ""
    );
}

#[test]
fn thousands_of_files_take_a_short_script() {
    let sandbox = Sandbox::new();
    sandbox.bash("for number in {1..3000}; do echo $number >$number.in; done").success();
    sandbox.recipe("[job.a]\ninputs = '*.in'\ncommand = \"bash -c 'cat *.in | wc -l; echo more >>1.in; false'\"");
    sandbox.call("run").status(1);
    let run = sandbox.one("resume");
    assert_eq!(output_of(&run), "3000\n3000\n");
    assert_eq!(sandbox.read(file_of(&run, "job.earlier/1.in")), "1\nmore\n");
    assert!(sandbox.read(file_of(&run, "job.sh")).lines().count() < 100);
}

#[test]
fn what_comes_from_an_earlier_job_has_one_origin_and_a_digest() {
    let sandbox = Sandbox::new();
    let recipe = "[job.a]\ncommand = \"bash -c 'pwd >made'\"\n\
                  [job.b]\ndepends_on = 'a'\ninputs = '{run.a}/made'\ncommand = 'true'";
    sandbox.recipe(recipe);
    sandbox.bash("sortie run b && sortie run b").success();
    let compared = sandbox.call("compare b-2 b-4").stdout;
    assert!(compared.contains("input made"), "{compared}");

    sandbox.recipe(&recipe.replace("[job.a]", "[job.a]\nvary.vars.n = [1, 2]\nvars.n = 1"));
    sandbox.call("run b").status(2).says("any of 2 runs of `a`");
}
