use serde_json::json;

use super::*;
use crate::support::Cluster;

fn column(runs: &[Value], pointer: &str) -> Value {
    runs.iter().map(|run| run.pointer(pointer).cloned().unwrap_or_default()).collect()
}

#[test]
fn heat_gives_the_same_bits_at_each_rank_count_unless_its_sum_is_naive() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.copy_example("heat");
    let runs = sandbox.runs("run ranks");
    runs.iter().for_each(assert_passed);
    assert_eq!(column(&runs, "/metrics/ranks"), json!([1, 2, 4]));

    let runs = sandbox.runs("run ranks -- --naive-sum");
    for run in &runs {
        assert_state(run, "failed", "energy differs across ranks");
        let shows = |other: &Value| {
            text(&run["reason"]).contains(&format!(
                "{} at ranks={}",
                other["metrics"]["energy"], other["point"]["ranks"]
            ))
        };
        assert!(runs.iter().all(shows));
    }
}

#[test]
fn values_are_compared_only_along_the_named_keys() {
    let sandbox = Sandbox::new();
    let recipe = |command: &str, tolerance: &str| {
        format!(
            "[job.a]\ncommand = \"{command}\"\nvary.vars = {{ size = [1, 2], way = ['0', '00001'] }}\n\
             metric.v = {{ pattern = 'v = (.*)', same_across = ['vars.way']{tolerance} }}"
        )
    };
    let states = |command, tolerance| {
        column(&sandbox.recipe(&recipe(command, tolerance)).runs("run"), "/state")
    };
    assert_eq!(
        states("echo v = {vars.size}.{vars.way}", ", rtol = 1e-4"),
        json!(["passed", "passed", "passed", "passed"])
    );
    assert_eq!(
        states("echo v = {vars.size}.{vars.way}", ", rtol = 7e-6"),
        json!(["failed", "failed", "passed", "passed"])
    );
    assert_eq!(states("echo v = nan", ""), json!(["failed", "failed", "failed", "failed"]));
    assert_eq!(
        states("sh -c 'echo v = 1; test {vars.size}{vars.way} != 10'", ""),
        json!(["failed", "failed", "passed", "passed"])
    );
    sandbox.recipe(&recipe("true", "").replace("['vars.way']", "['vars.wy']"));
    sandbox.call("run").status(2).says("did you mean `vars.way`?");
}

#[test]
fn cases_move_keys_together_and_fill_templates() {
    let sandbox = Sandbox::new();
    sandbox.write("case.in", "cells = {vars.cells} on {ranks}; ${keep} {a,b}\r\n");
    sandbox.recipe(
        "[job.weak]\ncommand = 'cat case.in'\nlaunch = false\ntemplates = ['case.in']\nrepeat = 2\n\
         cases = [{ name = 'small', ranks = 1, vars.cells = 64 }, { name = 'large', ranks = 4, vars.cells = 128 }]",
    );
    let runs = sandbox.runs("run");
    assert_eq!(column(&runs, "/point/case"), json!(["small", "large", "small", "large"]));
    assert_eq!(output_of(&runs[3]), "cells = 128 on 4; ${keep} {a,b}\r\n");
    sandbox.call("run --repeat 5001").status(2).says("above the limit");
    assert_eq!(sandbox.runs("status").len(), 4);
}

#[test]
fn a_pack_is_one_job_in_which_each_run_has_its_own_verdict() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.recipe(
        "[job.a]\npack = true\nrepeat = 2\ntime = '5m'\nvary.nodes = [1, 2]\nranks_per_node = 2\ncores_per_rank = 1\n\
         before = 'echo {nodes} >>~/order; test -e ~/mended || test $(wc -l <~/order) != 2'\n\
         command = 'echo up'\nmetric.up = { pattern = '^up$', count = '{ranks}' }",
    );
    assert_eq!(
        sandbox.call("run --dry-run").success().stdout.matches("#SBATCH --time=00:20:00").count(),
        1
    );
    let runs = sandbox.runs("run");
    assert_eq!(column(&runs, "/state"), json!(["passed", "failed", "passed", "passed"]));
    assert!(runs.iter().all(|run| run["scheduler_id"] == runs[0]["scheduler_id"]));
    sandbox.write("../home/mended", "");
    sandbox.runs("resume").iter().for_each(assert_passed);
    assert_eq!(sandbox.read("../home/order"), "1\n2\n1\n2\n2\n");
}

#[test]
fn cancelling_a_pack_keeps_the_runs_that_were_done() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.write_graceful_program();
    sandbox.recipe("[job.a]\npack = true\ninputs = ['graceful']\nvary.vars.program = ['true', './graceful', './graceful', 'true']\ncommand = '{vars.program}'");
    let runs = sandbox.runs("run --detach");
    wait_for_output(&runs[1], "ready");
    assert_state(&sandbox.one("cancel a-2"), "cancelled", "");
    wait_for_output(&runs[2], "ready");
    sandbox.run("scancel", [text(&runs[0]["scheduler_id"])]).success();
    assert_eq!(
        column(&sandbox.ended("last"), "/state"),
        json!(["passed", "cancelled", "cancelled", "cancelled"])
    );
}

#[test]
fn a_sweep_keeps_to_the_limit_on_queued_jobs_and_resumes() {
    let cluster = Cluster::private("");
    let sandbox = Sandbox::on(&cluster);
    sandbox.write(
        "sites/tight.toml",
        "[node.n]\ncores = 40\n[partition.compute]\nnodes = ['n']\nmax_jobs = 2\n",
    );
    sandbox.recipe("[job.a]\nvary.vars.n = [1, 2, 3, 4, 5]\nbefore = 'echo {vars.n} >>~/ran'\ncommand = 'true'");
    let runs = sandbox.runs("run --site tight --detach --sbatch=--begin=now+2");
    assert_eq!(runs.iter().filter(|run| run["scheduler_id"].is_string()).count(), 2);
    assert_state(&sandbox.one("status"), "pending", "sortie resume");
    let resuming = [sandbox.spawn(["resume"]), sandbox.spawn(["resume"])];
    resuming.into_iter().for_each(|sortie| drop(sortie.wait().success()));
    let mut ran: Vec<String> = sandbox.read("../home/ran").lines().map(Into::into).collect();
    ran.sort();
    assert_eq!(ran, ["1", "2", "3", "4", "5"]);
    sandbox.call("resume").success().says("nothing to resume");
}

const CHAIN: &str = "[job.mesh]\ncommand = 'cp $HOME/cells mesh.out'\nmetric.cells = { pattern = '(.+)', file = 'mesh.out', expect = 8 }\n\
                     [job.solve]\ndepends_on = ['mesh']\ninputs = ['{run.mesh}/mesh.out']\ncommand = 'cp mesh.out solved'\n\
                     [job.plot]\ndepends_on = ['solve']\ncommand = 'cat {run.solve}/solved'\n";

#[test]
fn a_wrong_answer_stops_the_rest_of_a_chain_with_no_client() {
    for sandbox in [Sandbox::new(), Sandbox::on(Cluster::shared())] {
        sandbox.recipe(CHAIN).write("../home/cells", "7\n");
        let runs = sandbox.runs("run plot --detach");
        assert_eq!(column(&runs, "/job"), json!(["mesh", "solve", "plot"]));
        if let Some(last) = runs[2]["scheduler_id"].as_str() {
            wait_until("an empty queue", || {
                sandbox.bash(&format!("squeue -h -j {last}")).stdout.is_empty()
            });
        }
        let runs = sandbox.ended("last");
        assert_state(&runs[0], "failed", "cells is 7, expected 8");
        assert_state(&runs[1], "cancelled", "mesh-1 did not pass");
        assert_state(&runs[2], "cancelled", "solve-2 did not pass");
        assert!(runs[1..].iter().all(|run| output_of(run).is_empty()));

        sandbox.write("../home/cells", "8\n");
        let runs = sandbox.runs("resume");
        runs.iter().for_each(assert_passed);
        assert_eq!(output_of(&runs[2]), "8\n");
    }
}

#[test]
fn a_chain_waits_for_agreement_and_pairs_its_points() {
    let sandbox = Sandbox::on(Cluster::shared());
    let recipe = |value: &str| {
        format!(
            "[defaults]\nvary.vars.n = [1, 2]\n[job.a]\nafter = 'echo {{vars.n}} >n'\ncommand = 'echo v = {value}'\n\
             metric.v = {{ pattern = 'v = (.*)', same_across = 'vars.n' }}\n[job.b]\ndepends_on = 'a'\ncommand = 'cat {{run.a}}/n'"
        )
    };
    let runs = sandbox.recipe(&recipe("1")).runs("run b");
    assert_eq!([output_of(&runs[2]), output_of(&runs[3])], ["1\n", "2\n"]);
    let runs = sandbox.recipe(&recipe("{vars.n}")).runs("run b");
    assert_eq!(column(&runs, "/state"), json!(["failed", "failed", "cancelled", "cancelled"]));
    assert_eq!(output_of(&runs[3]), "");
}

#[test]
fn a_cycle_of_jobs_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.recipe(
        "[defaults]\ncommand = 'true'\n[job.a]\ndepends_on = ['b']\n[job.b]\ndepends_on = ['a']",
    );
    sandbox.call("run a").status(2).says("a -> b -> a").says("sortie.toml:6");
}

#[test]
fn cases_are_compared_by_what_they_set() {
    let sandbox = Sandbox::new();
    let recipe = |cases: &str, across: &str| {
        format!(
            "[job.a]\nlaunch = false\ncommand = 'echo v = {{ranks}}'\nvars.n = 1\ncases = [{cases}]\n\
             metric.v = {{ pattern = 'v = (.*)', same_across = '{across}' }}"
        )
    };
    let states = |recipe: String| column(&sandbox.recipe(&recipe).runs("run"), "/state");
    let three = "{ ranks = 1 }, { ranks = 2, time = '5m' }, { ranks = 2, vars.n = 2 }";
    assert_eq!(states(recipe(three, "ranks")), json!(["failed", "failed", "passed"]));
    assert_eq!(states(recipe(three, "case")), json!(["failed", "failed", "failed"]));
    sandbox.recipe(&recipe("{ ranks = 1 }, { ranks = 2, vars.n = 2 }", "ranks"));
    sandbox.call("run").status(0).says("`v` is compared with nothing");
}

#[test]
fn a_job_starts_when_its_own_part_of_a_pack_has_passed() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.recipe(
        "[defaults]\nvary.vars.n = [1, 2]\n[job.a]\npack = true\ncommand = 'test {vars.n} = 1'\n\
         [job.b]\ndepends_on = 'a'\ncommand = 'true'",
    );
    let states = column(&sandbox.runs("run b"), "/state");
    assert_eq!(states, json!(["passed", "failed", "passed", "cancelled"]));
}

#[test]
fn an_answer_that_came_with_the_inputs_is_no_evidence() {
    let sandbox = Sandbox::new();
    sandbox.write("case/result", "7\n");
    sandbox.recipe(
        "[defaults]\ninputs = 'case/*'\nmetric.v = { pattern = '(.+)', file = 'case/result' }\n\
         [job.idle]\ncommand = 'true'\nmetric.v.expect = 7\n\
         [job.works]\ncommand = ['sh', '-c', 'echo 7 >result']\nmetric.v.expect = 7\n\
         [job.notes]\ncommand = 'true'",
    );
    sandbox.call("run idle").status(1).says("an input that the job did not write");
    sandbox.call("run notes").status(1).says("an input that the job did not write");
    sandbox.call("run works").success();

    // So large a file is linked.
    sandbox.write("case/result", (" ".repeat(999) + "\n").repeat(17_000) + "7\n");
    sandbox.call("run idle").status(1).says("an input that the job did not write");
    sandbox.call("run works").success();
}

#[test]
fn a_file_that_an_earlier_attempt_wrote_is_no_evidence() {
    let sandbox = Sandbox::new();
    sandbox.recipe(
        "[job.a]\ncommand = ['sh', '-c', 'test -e result && exit; sleep 1; echo 7 >result; sleep 2; false']\n\
         metric.v = { pattern = '(.+)', file = 'result', expect = 7 }",
    );
    sandbox.call("run").status(1);
    sandbox.call("resume").status(1).says("`result` is from an earlier attempt");
}
