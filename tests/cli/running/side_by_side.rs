//! `pack = "side-by-side"`: in a job of its own, in an allocation, and on this machine.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{assert_passed, assert_state, file_of, output_of, text, wait_for_output};
use crate::support::{Cluster, Sandbox, wait_until};

/// `trial N` fails if another run has one of its GPUs, and waits until N runs have begun.
const TRIAL: &str = r#"gpus=${ROCR_VISIBLE_DEVICES-$CUDA_VISIBLE_DEVICES}
for gpu in ${gpus//,/ }; do mkdir ~/"gpu.$(hostname).$gpu" || exit; done
echo "${PWD##*/}" >>~/begun
until (($(sort -u ~/begun | wc -l) >= $1)); do sleep 0.1; done
echo "gpus=$gpus cpus=$(taskset -pc $$ | sed 's/.* //') port=$MASTER_PORT"
for gpu in ${gpus//,/ }; do rmdir ~/"gpu.$(hostname).$gpu"; done"#;

const DEFAULTS: &str = "[defaults]\npack = 'side-by-side'\ntime = '5m'\n";

fn with_trial(sandbox: Sandbox, jobs: &str) -> Sandbox {
    sandbox.stand_in("trial", TRIAL);
    sandbox.recipe(&format!("{DEFAULTS}{jobs}"));
    sandbox
}

/// The different values of `name` that `runs` have printed. They must all have passed.
fn printed(runs: &[Value], name: &str) -> BTreeSet<String> {
    runs.iter().for_each(assert_passed);
    let output = String::from_iter(runs.iter().map(output_of));
    let values = output.split_whitespace().filter_map(|word| word.strip_prefix(name));
    values.map(str::to_owned).collect()
}

fn jobs_of(runs: &[Value]) -> usize {
    BTreeSet::from_iter(runs.iter().map(|run| text(&run["scheduler_id"]))).len()
}

fn host_of(run: &Value) -> String {
    let record = std::fs::read(file_of(run, "run.json")).unwrap();
    text(&serde_json::from_slice::<Value>(&record).unwrap()["host"]).to_owned()
}

fn on_lumi(job: &str) -> (String, String) {
    let sandbox = Sandbox::new();
    sandbox.recipe(&format!("[job.scan]\ncommand = 'true'\n{job}"));
    let outcome = sandbox.call("run --dry-run --site lumi --account project_1").success();
    (outcome.stderr, outcome.stdout)
}

#[test]
fn the_job_is_sized_for_the_worst_order_and_costs_what_it_holds() {
    let expect = |job: &str, layout: &str, cost: &str| {
        let (said, scripts) = on_lumi(&format!("pack = 'side-by-side'\n{job}"));
        assert!(said.contains(layout) && said.contains(cost), "{job}\n{said}");
        assert!(!said.contains("warning") && !said.contains("pays for"), "{said}");
        scripts
    };
    let scripts = expect(
        "partition = 'standard-g'\ntime = '59m'\nvary.vars.n = '1..16'",
        "16 runs side by side, 8 at a time, in one job on 1 whole node of standard-g, for up to 1h59m",
        "at most 7.94 GPU-hours",
    );
    assert_eq!(scripts.matches("#!/bin/bash").count(), 17);
    // Five lanes take as long as eight.
    expect(
        "partition = 'small-g'\ntime = '59m'\nvary.vars.n = '1..9'",
        "5 at a time, in one job on 5 GPUs and 35 cores of 1 node",
        "at most 4.96 GPU-hours",
    );
    expect(
        "partition = 'standard-g'\ntime = '1h'\nat_once = 16\nvary.vars.n = '1..16'",
        "16 at a time, in one job on 2 whole nodes of standard-g, for up to 1h\n",
        "at most 8 GPU-hours",
    );
    expect(
        "partition = 'small-g'\ntime = '1h'\nvary.ranks = [1, 2, 4]",
        "on 7 GPUs and 49 cores of 1 node of small-g, for up to 1h\n",
        "at most 3.5 GPU-hours",
    );
    expect(
        "partition = 'standard'\ntime = '1h'\nmemory = '50G'\nrepeat = 4",
        "4 at a time, in one job on 1 whole node of standard, for up to 1h\n",
        "at most 128 ",
    );
    // Two days are the limit there, and in `small-g` three days on four nodes.
    expect(
        "partition = 'standard-g'\ntime = '30h'\nrepeat = 24",
        "on 3 whole nodes",
        "360 GPU-hours",
    );
    expect("partition = 'small-g'\ntime = '48h'\nrepeat = 64", "2 times over", "1536 GPU-hours");
}

#[test]
fn a_sweep_that_would_waste_whole_nodes_is_told_so_once() {
    let remarks = |job: &str| on_lumi(job).0.matches("side-by-side").count();
    let (said, _) = on_lumi("partition = 'standard-g'\nvary.vars.n = '1..4'");
    assert!(said.contains("each of the 4 runs of scan uses 1 of a node's 8 GPUs"), "{said}");
    assert_eq!(said.matches("side-by-side").count(), 1);
    assert_eq!(remarks("partition = 'standard'\ncores_per_rank = 4\nrepeat = 2\npack = true"), 1);
    for job in [
        "partition = 'standard-g'",
        "partition = 'small-g'\nrepeat = 4",
        "partition = 'standard-g'\nrepeat = 4\nranks = 8",
        "partition = 'standard-g'\nrepeat = 4\nmemory = '400G'",
        "partition = 'standard-g'\nvary.ranks = [1, 2, 4]",
    ] {
        assert_eq!(remarks(job), 0, "{job}");
    }
}

#[test]
fn what_cannot_go_side_by_side_is_refused() {
    let sandbox = Sandbox::new();
    for (keys, why) in [
        ("pack = 'beside'", "`pack` is true, false or \"side-by-side\""),
        ("pack = 'side-by-side'\ncheckpoint = 'state'", "cannot go on from a checkpoint"),
        ("pack = 'side-by-side'\nbind = ['0-3']", "leave `bind` out"),
    ] {
        sandbox.recipe(&format!("[job.a]\ncommand = 'true'\nrepeat = 2\n{keys}"));
        sandbox.call("run").status(2).says(why);
    }
}

#[test]
fn runs_fill_a_node_each_on_its_own_gpus_and_port() {
    let sandbox = with_trial(
        Sandbox::on(Cluster::shared()),
        "[job.scan]\ncommand = 'trial 5'\npartition = 'standard-g'\nframework = 'torch'\n\
         cases = [{ gpus_per_rank = 1 }, { gpus_per_rank = 2 }]\nrepeat = 3",
    );
    let runs = sandbox.runs("run");
    assert_eq!((runs.len(), jobs_of(&runs)), (6, 1));
    // The last run had to wait for a seat.
    let first = ["0,1", "2,3", "4,5", "6", "7"].map(String::from).into();
    assert_eq!(printed(&[&runs[..4], &runs[5..]].concat(), "gpus="), first);
    assert_eq!(printed(&[&runs[..4], &runs[5..]].concat(), "port=").len(), 5);
    assert_eq!(printed(&runs[4..5], "gpus=").len(), 1);
    let cost = |run: &Value| run["most_cost"]["amount"].as_f64().unwrap();
    assert!((cost(&runs[1]) / cost(&runs[0]) - 2.0).abs() < 1e-9);
}

#[test]
fn each_run_has_the_cores_beside_its_gpu_however_it_is_launched() {
    let sandbox = with_trial(
        Sandbox::on(Cluster::shared()),
        "partition = 'real'\ncores_per_rank = 1\nat_once = 4\n\
         [job.scan]\ncases = [{ command = 'trial 4' }, { command = 'trial 4', bind = 'none' }, \
         { command = 'trial 4', launch = false }, { command = 'srun -c1 --gpus=1 trial 4', launch = false }]",
    );
    let runs = sandbox.runs("run");
    assert_eq!(printed(&runs, "gpus=").len(), 2);
    assert_eq!(printed(&runs, "cpus=").len(), 2);
    let seat = |run: &Value| (host_of(run), output_of(run));
    assert_eq!(BTreeSet::from_iter(runs.iter().map(seat)).len(), 4);
    assert_eq!(BTreeSet::from_iter(runs.iter().map(output_of)).len(), 2);
    assert_eq!(runs[0]["placement"]["findings"], serde_json::json!([]), "{:#}", runs[0]);
}

#[test]
fn a_crash_a_timeout_and_a_cancelled_run_leave_the_others_alone() {
    let sandbox = with_trial(
        Sandbox::on(Cluster::shared()),
        "[job.scan]\ncommand = 'act {vars.what}'\npartition = 'small'\nat_once = 3\n\
         cases = [{ vars.what = 'waits' }, { vars.what = 'hangs' }, { vars.what = 'hangs', time = '2s' }, \
         { vars.what = 'crashes' }, { vars.what = 'ends' }]",
    );
    sandbox.stand_in(
        "act",
        "[[ -e ~/mended ]] && exec squeue -h -j $SLURM_JOB_ID -O NumTasks:1\necho ready\ncase $1 in\nhangs) sleep 600 ;;\ncrashes) kill -SEGV $$ ;;\n\
         waits) until [[ -e ~/go ]]; do sleep 0.1; done ;;\nesac",
    );
    let runs = sandbox.runs("run --detach");
    wait_for_output(&runs[1], "ready");
    sandbox.call("cancel scan-2").success();
    (2..=5).for_each(|number| drop(sandbox.ended(&format!("scan-{number}"))));
    assert_state(&sandbox.one("status scan-1"), "running", "");
    sandbox.write("../home/go", "");
    let runs = sandbox.ended("scan");
    assert_passed(&runs[0]);
    assert_state(&runs[1], "cancelled", "");
    assert_state(&runs[2], "failed", "its time limit of 2s");
    assert_state(&runs[3], "failed", "segmentation fault");
    assert_passed(&runs[4]);

    sandbox.write("../home/mended", "");
    sandbox.call("resume --detach scan-2 scan-4").says("2 of 2");
    let runs = sandbox.ended("scan");
    assert_eq!(output_of(&runs[3]).lines().last(), Some("2"), "the second job is smaller");
    let gist = |run: &Value| format!("{} {}", text(&run["state"]), run["attempt"]);
    let expected = ["passed 1", "passed 2", "failed 1", "passed 2", "passed 1"];
    assert_eq!(Vec::from_iter(runs.iter().map(gist)), expected);
}

#[test]
fn a_requeued_pack_repeats_only_the_runs_that_it_interrupted() {
    let sandbox = with_trial(
        Sandbox::on(Cluster::shared()),
        "[job.scan]\ncommand = 'act {vars.n}'\npartition = 'small'\nat_once = 2\nvary.vars.n = '1..4'",
    );
    sandbox.stand_in(
        "act",
        "trap 'exit 0' TERM\necho $1 >>~/begun\n(($1 == 1 || SLURM_RESTART_COUNT)) || while :; do sleep 0.1; done",
    );
    sandbox.write("../home/begun", "");
    let runs = sandbox.runs("run --detach");
    wait_until("three runs to begin", || sandbox.read("../home/begun").lines().count() == 3);
    sandbox.bash(&format!("scontrol requeue {}", text(&runs[0]["scheduler_id"]))).success();
    sandbox.ended("scan").iter().for_each(assert_passed);
    assert_eq!(sandbox.bash("sort ~/begun | xargs").stdout, "1 2 2 3 3 4\n");
}

#[test]
fn a_run_waits_only_for_its_own_counterpart_to_pass() {
    let sandbox = with_trial(
        Sandbox::on(Cluster::shared()),
        "partition = 'small'\n[job.first]\ncommand = 'test {vars.n} = 2'\nvary.vars.n = [1, 2]\n\
         [job.then]\ncommand = 'true'\nvary.vars.n = [1, 2]\ndepends_on = 'first'",
    );
    let runs = sandbox.runs("run then");
    assert_state(&runs[2], "cancelled", "first-1");
    assert_passed(&runs[3]);
}

#[test]
fn ranks_of_mpi_go_side_by_side_in_an_allocation() {
    let sandbox = with_trial(
        Sandbox::on(Cluster::shared()),
        "modules = 'mpich'\ninputs = 'world'\ncommand = './world'\nranks = 2\n\
         metric.ranks = { pattern = 'ranks = (.*)', expect = 2 }\n\
         [job.one]\nrepeat = 2\nafter = 'trial 2'\n\
         [job.two]\nrepeat = 2\nnodes = 2\nafter = 'trial 4'\ndepends_on = 'one'",
    );
    sandbox.write(
        "world.c",
        "#include <mpi.h>\n#include <stdio.h>\nint main(void) { int n; MPI_Init(0, 0); \
        MPI_Comm_size(MPI_COMM_WORLD, &n); printf(\"ranks = %d\\n\", n); return MPI_Finalize(); }",
    );
    sandbox.bash("mpicc.mpich world.c -o world").success();
    let held = "salloc -p small-g -N2 --ntasks-per-node=2 -c2 --gpus-per-node=2";
    let report = sandbox.bash(&format!("{held} sortie run two --json")).success().json();
    let runs = report["runs"].as_array().unwrap();
    assert_eq!((runs.len(), jobs_of(runs)), (4, 1));
    assert_ne!(host_of(&runs[0]), host_of(&runs[1]));
    assert_eq!(printed(&runs[2..], "gpus=").len(), 2);
}

#[test]
fn mpiexec_keeps_a_run_on_its_own_gpu_of_each_node() {
    let sandbox = with_trial(
        Sandbox::on(Cluster::shared()),
        "[toolchain]\nhydra = { modules = 'mpich', launcher = 'mpiexec' }\n\
         open = { modules = 'openmpi', launcher = 'mpiexec' }\n\
         [job.scan]\ncommand = 'trial 3'\npartition = 'small-g'\nnodes = 2\nranks = 2\nframework = 'mpi'\n\
         cases = [{ toolchain = 'open' }, { toolchain = 'hydra' }, { toolchain = 'open' }]",
    );
    // Each node numbers its GPUs in its own way, as under a cgroup beside other jobs.
    sandbox.stand_in(
        "renumber",
        "[[ $SLURMD_NODENAME != *2 ]] || export ROCR_VISIBLE_DEVICES=11,12,13\nexec \"$@\"",
    );
    sandbox.stand_in("srun", "words=(); for word; do [[ $word != /*/sortie || $* != *' offer'* ]] || words+=(renumber); words+=(\"$word\"); done\nexec /usr/bin/srun \"${words[@]}\"");
    let runs = sandbox.runs("run");
    assert_eq!(printed(&runs, "gpus=").len(), 6);
}

#[test]
fn two_calls_in_one_allocation_do_not_share_a_gpu() {
    let sandbox = with_trial(
        Sandbox::on(Cluster::shared()),
        "repeat = 2\n[job.first]\ncommand = 'trial 3'\n[job.second]\ncommand = 'trial 5'",
    );
    // The first two runs wait for a third line, which comes once Slurm has turned the second call away.
    let calls = "sortie run first --detach; touch ~/begun\n\
        until (($(wc -l <~/begun) == 2)); do sleep 0.1; done; sortie run second >&2 &\n\
        until [[ -e ~/asked ]]; do sleep 0.1; done; echo third >>~/begun; wait $!";
    sandbox.write("../home/calls", calls);
    sandbox.stand_in(
        "srun",
        "[[ $* == *held* && -s ~/begun ]] || exec /usr/bin/srun \"$@\"\n\
         /usr/bin/srun --immediate=1 \"$@\" </dev/null >/dev/null || touch ~/refused\n\
         touch ~/asked; exec /usr/bin/srun \"$@\"",
    );
    sandbox.bash("salloc -p small-g -n2 -c2 -N1 --gpus-per-node=2 bash ~/calls").success();
    sandbox.read("../home/refused");
    sandbox.ended("first").iter().for_each(assert_passed);
}

#[test]
fn local_runs_go_side_by_side_on_their_own_cores() {
    if std::thread::available_parallelism().unwrap().get() < 2 {
        return;
    }
    let sandbox = with_trial(Sandbox::new(), "[job.scan]\ncommand = 'trial 2'\nrepeat = 3");
    let runs = sandbox.runs("run");
    assert_eq!(printed(&runs[..2], "cpus=").len(), 2);
    assert_passed(&runs[2]);
}
