//! Runs that go on until a metric is as expected.

use serde_json::json;

use super::*;
use crate::support::{Cluster, require};

/// Takes three steps from its checkpoint, or as many as are left of `$1`, and then runs `hook`.
pub const STEPPER: &str = r#"n=$(cat state 2>/dev/null || echo 0)
for _ in 1 2 3; do ((n < $1)) && echo "step $((++n))" || :; done | tee steps.log
n=$((n + $(wc -l <steps.log)))
echo $n >state
echo "energy $((n * n))"
eval "${HOOK:-}""#;

pub fn stepper(sandbox: Sandbox, keys: &str) -> Sandbox {
    sandbox.script("stepper", STEPPER);
    sandbox.recipe(&format!(
        "[job.a]\ncommand = './stepper {{vars.steps}}'\nvars.steps = 8\ncheckpoint = 'state'\nuntil = 'step'\n\
         metric.step = {{ pattern = '^step (\\S+)', min = '{{vars.steps}}' }}\n{keys}"
    ));
    sandbox
}

pub fn edit(sandbox: &Sandbox, file: &str, old: &str, new: &str) {
    let text = sandbox.read(file);
    assert!(text.contains(old), "{old} is not in {text}");
    sandbox.write(file, text.replace(old, new));
}

const TO_THE_END: &str = "after = 'echo after $(cat state)'\n\
    metric.energy = { pattern = '^energy (.*)', expect = 64 }\n\
    metric.printed = { pattern = '^step (.*)', take = 'all' }\n\
    metric.logged = { pattern = '^step (.*)', take = 'all', file = 'steps.log' }\n\
    [job.b]\ndepends_on = 'a'\ncommand = 'cat {run.a}/state'\nmetric.n = { pattern = '^(\\d+)$', expect = 8 }";

#[track_caller]
fn assert_reached_the_end(runs: &[Value]) {
    runs.iter().for_each(assert_passed);
    let (metrics, all) = (&runs[0]["metrics"], json!([1, 2, 3, 4, 5, 6, 7, 8]));
    assert_eq!(
        (&runs[0]["attempt"], &metrics["printed"], &metrics["logged"]),
        (&3.into(), &all, &all)
    );
    let output = output_of(&runs[0]);
    assert_eq!(Vec::from_iter(output.lines().filter(|it| it.starts_with("after"))), ["after 8"]);
}

#[test]
fn a_program_that_stops_itself_goes_on_here_in_an_allocation_and_as_a_job() {
    assert_reached_the_end(&stepper(Sandbox::new(), TO_THE_END).runs("run b"));
    let sandbox = stepper(Sandbox::on(Cluster::shared()), TO_THE_END);
    sandbox.call("run b --detach").success();
    let inside = sandbox.inside("salloc -Q -t 10", "sortie run b --json").success().json();
    assert_reached_the_end(inside["runs"].as_array().unwrap());
    // This returns at the first state that is neither pending nor running.
    assert_reached_the_end(&sandbox.ended("a-1 b-2"));
}

#[test]
fn it_stops_where_another_attempt_would_not_help() {
    let fails = |old: &str, new: &str, attempt: u32, reason: &str| {
        let sandbox =
            stepper(Sandbox::new(), "after = 'echo after'\nmetric.e.pattern = '^energy (.*)'");
        edit(&sandbox, "sortie.toml", old, new);
        let run = sandbox.one("run");
        assert_state(&run, "failed", reason);
        assert_eq!(run["attempt"], attempt, "{new}");
        assert_eq!(
            output_of(&run).contains("after"),
            !sandbox.read("sortie.toml").contains("until")
        );
    };
    let with =
        |keys: &str, attempt, reason| fails("until", &format!("{keys}\nuntil"), attempt, reason);
    with("attempts = 2", 2, "step is 6, expected at least 8.0, and it has had its 2 attempts");
    with("env.HOOK = 'exit 3'", 1, "exit status 3");
    with("env.HOOK = 'echo energy NaN; echo energy 1'", 1, "not a finite number");
    with("env.HOOK = 'rm state'", 1, "left no checkpoint `state`");
    with("env.HOOK = 'echo 0 >state'", 2, "no progress");
    with("env.HOOK = 'echo step 3'", 2, "the attempt before had reached 3");
    fails("min = '{vars.steps}'", "min = 9", 4, "its checkpoint did not advance");
    fails("min = '{vars.steps}'", "expect = 5", 2, "step is 6, expected 5, and it has gone past");
    fails("until = 'step'", "", 1, "`until = \"step\"` goes on");
}

#[test]
fn a_run_is_cancelled_between_its_attempts() {
    let sandbox = stepper(Sandbox::on(Cluster::shared()), "");
    // The job holds itself, so that it stays in the queue after its first attempt.
    sandbox.stand_in("scontrol", "PATH=${PATH#*:}; [[ $1 != requeue ]] || exec scontrol requeuehold \"$2\"; exec scontrol \"$@\"");
    sandbox.call("run --detach").success();
    wait_until("the first attempt's end", || {
        let run = sandbox.one("status");
        assert!(run["state"] == "pending" || run["state"] == "running", "{run}");
        run["state"] == "pending" && output_of(&run).contains("step 3")
    });
    sandbox.call("cancel a").success();
    let run = sandbox.ended("a").remove(0);
    assert_state(&run, "cancelled", "");
    assert_eq!(run["attempt"], 1);
}

#[test]
fn an_until_that_cannot_work_is_refused_at_its_line() {
    for (old, new, message) in [
        ("until = 'step'", "until = 'steps'", "did you mean `step`"),
        (", min = '{vars.steps}'", "", "no expectation"),
        ("checkpoint = 'state'", "", "the job has none"),
    ] {
        let sandbox = stepper(Sandbox::new(), "");
        edit(&sandbox, "sortie.toml", old, new);
        sandbox.call("run").status(2).says("sortie.toml:5").says(message);
    }
}

const MELT: &str = "units lj\nlattice fcc 0.8442\nregion box block 0 4 0 4 0 4\ncreate_box 1 box\n\
                    create_atoms 1 box\nmass 1 1.0\nvelocity all create 1.44 87287\n\
                    pair_style lj/cut 2.5\npair_coeff 1 1 1.0 1.0\ninclude in.run\n";
/// The pauses make the run outlast its timer on any machine.
const RUN: &str = "neigh_modify every 1 delay 0 check no\nfix 1 all nve\ntimer timeout ${limit} every 5\n\
                   label more\nrun $(10 * floor(step / 10) + 10) upto post no\nshell bash pause\n\
                   if \"$(step) < 100 && $(timeremain) > 0\" then \"jump in.run more\"\n\
                   timer timeout off\nrun 0 post no\nprint 'step $(step) energy $(pe:%.14g)'\n\
                   write_dump all custom atoms.txt id x y z vx vy vz modify sort id format float %.14g\n\
                   write_restart melt.restart\n";

#[test]
fn lammps_stops_itself_is_preempted_and_ends_as_an_uninterrupted_run() {
    if !require("lmp") {
        return;
    }
    let cluster = Cluster::private("");
    let sandbox = Sandbox::on(&cluster);
    sandbox.write("in.melt", MELT);
    sandbox.write("in.again", "read_restart melt.restart\ninclude in.run\n");
    sandbox.write("in.run", RUN);
    // The second attempt takes ten steps, and waits there to be preempted.
    sandbox.write(
        "pause",
        "sleep 0.4; [[ $SLURM_RESTART_COUNT != 1 ]] || { touch waits; sleep 600; }",
    );
    sandbox.recipe(
        "[defaults]\ninputs = ['in.*', 'pause']\ntoolchain = 'plain'\nlaunch = false\n\
         # Slurm 26 gives a batch script a step's id, which misleads Open MPI 4.\nbefore = 'unset SLURM_STEP_ID SLURM_STEPID'\n\
         metric.step = { pattern = '^step (\\d+)', expect = 100 }\nmetric.energy.pattern = '^step .* energy (\\S+)'\n\
         [job.whole]\ncommand = 'lmp -in in.melt -var limit 3600'\n\
         [job.melt]\ncommand = 'lmp -in in.melt -var limit 2'\nrestart = 'lmp -in in.again -var limit 2'\n\
         checkpoint = 'melt.restart'\nuntil = 'step'\nattempts = 20\npartition = 'ckpt'\ngpu = 'a40'\ngpus_per_rank = 1\n\
         [job.post]\ncommand = 'sh post {run.melt}/atoms.txt'\ninputs = ['post']\ndepends_on = ['melt']\n\
         [toolchain.plain]\nbackend = 'cpu'",
    );
    let whole = sandbox.one("run whole --detach");
    sandbox.write("post", "echo step 0 energy 0");
    let melt = sandbox.runs("run post --detach").remove(0);
    wait_until("the second attempt", || file_of(&melt, "waits").exists());
    sandbox.bash("srun -p gpu-a40 --exclusive true").success();
    let [whole, melt] = [whole, melt].map(|run| sandbox.ended(text(&run["id"])).remove(0));
    assert_passed(&whole);
    assert_passed(&melt);
    assert!(melt["attempt"].as_u64() >= Some(3), "{melt}");
    assert!(output_of(&melt).contains("DUE TO PREEMPTION"));
    let [expected, reached] = [&whole, &melt].map(|run| {
        let atoms = std::fs::read_to_string(file_of(run, "atoms.txt")).unwrap();
        let numbers = atoms.split_whitespace().filter_map(|word| word.parse::<f64>().ok());
        Vec::from_iter(numbers.chain(run["metrics"]["energy"].as_f64()))
    });
    assert!(expected.len() > 256 * 7 && expected.len() == reached.len());
    // A restart changes the order of the atoms, and so the last digits of the sums.
    assert!(expected.iter().zip(&reached).all(|(a, b)| (a - b).abs() < 1e-9), "{melt}");

    assert_state(&sandbox.ended("post")[0], "failed", "step");
    sandbox.write("post", "echo step $(sed -n 2p $1) energy 0");
    sandbox.call("run post --dry-run").says("`--from melt-2`");
    let mended = sandbox.runs("run post --from melt-2");
    assert!(mended.len() == 1 && mended[0]["state"] == "passed", "{mended:#?}");
}
