//! Sweeps as job arrays: each run keeps all that it has as a job of its own.

use rustix::process::Signal;

use super::*;
use crate::support::Cluster;

/// A run says that it is ready, and waits while a file with its number is in the home folder.
const GATED: &str = "['sh', '-c', 'echo ready; while test -e ~/gate{vars.n}; do sleep 0.1; done; echo n = {vars.n}']";

fn id(run: &Value) -> &str {
    text(&run["scheduler_id"])
}

fn states(runs: &[Value]) -> String {
    Vec::from_iter(runs.iter().map(|run| text(&run["state"]))).join(" ")
}

impl Sandbox {
    /// Has `sbatch` note each call, and run `before` first.
    fn count_sbatch(&self, before: &str) {
        self.stand_in(
            "sbatch",
            &format!("echo \"$*\" >>~/calls\n{before}\nexec /usr/bin/sbatch \"$@\""),
        );
    }

    fn sbatch_calls(&self) -> usize {
        self.bash("cat ~/calls").stdout.lines().count()
    }

    /// The ids of the jobs named `name` that Slurm knows, ended or not.
    fn jobs(&self, name: &str) -> Vec<String> {
        let listing =
            self.run("/usr/bin/squeue", ["-h", "-r", "-t", "all", "-o", "%i", "-n", name]);
        listing.success().stdout.lines().map(str::to_owned).collect()
    }
}

#[test]
fn a_sweep_takes_one_array_for_each_request_and_its_runs_stay_apart() {
    let mut sandbox = Sandbox::on(Cluster::shared());
    let home = sandbox.path().with_file_name("100%a of it");
    sandbox.env("SORTIE_HOME", home).count_sbatch("");
    sandbox.recipe(
        r#"[job.a]
        before = 'echo "from $SLURM_SUBMIT_DIR as ${SLURM_ARRAY_TASK_ID-none}"'
        command = "echo n = {vars.n}"
        vary = { vars.n = "1..3", time = ["2m", "3m"] }
        metric.n = { pattern = 'n = (\d)', max = 2 }"#,
    );
    let outcome = sandbox.call("run --json").status(1).says("a-1 to a-6 as 2 arrays");
    let runs = outcome.json()["runs"].as_array().unwrap().clone();
    assert_eq!(sandbox.sbatch_calls(), 2);
    for (number, run) in (1..).zip(&runs) {
        let (n, dir) = (&run["point"]["vars.n"], text(&run["dir"]));
        assert_state(run, if n == 3 { "failed" } else { "passed" }, "");
        assert_eq!(output_of(run), format!("from {dir} as none\nn = {n}\n"));
        assert!(id(run).ends_with(&format!("_{number}")) && file_of(run, "job.recipe").exists());
    }
    assert_eq!(sandbox.one(&format!("status {}", id(&runs[3])))["id"], "a-4");
    sandbox.call("clean --runs").success();
    assert_eq!(sandbox.bash("find \"$SORTIE_HOME\" -name '*.submit'").stdout, "");
}

#[test]
fn one_task_is_cancelled_or_resumed_and_the_others_go_on() {
    for cluster in [Cluster::shared(), Cluster::with_accounting()] {
        let sandbox = Sandbox::on(cluster);
        sandbox.recipe(&format!("[job.a]\ncommand = {GATED}\nvary.vars.n = '1..5'\nat_once = 4"));
        sandbox.bash("touch ~/gate{1..5}").success();
        let runs = sandbox.runs("run --detach");
        runs[..4].iter().for_each(|run| wait_for_output(run, "ready"));
        assert_state(&sandbox.one("status a-5"), "pending", "as the array allows");
        sandbox.call("resume a-5 --time 1h").status(2).says("`sortie cancel a-5`");
        assert_state(&sandbox.one("cancel a-5"), "cancelled", "");
        assert_state(&sandbox.one("cancel a-1"), "cancelled", "");
        sandbox.run("scancel", [id(&runs[1])]).success();
        sandbox.bash("rm ~/gate*").success();
        assert_eq!(states(&sandbox.ended("a")), "cancelled cancelled passed passed cancelled");
        // Slurm's own message has reached the run's output.
        assert!(output_of(&runs[1]).contains("*** JOB"), "{}", output_of(&runs[1]));

        sandbox.count_sbatch("");
        let resumed = sandbox.runs("resume a");
        resumed.iter().for_each(assert_passed);
        assert_eq!(sandbox.sbatch_calls(), 1);
        assert_eq!(Vec::from_iter(resumed.iter().map(|run| &run["attempt"])), [2, 2, 1, 1, 1]);
        assert_eq!(id(&resumed[2]), id(&runs[2]));
    }
}

#[test]
fn the_last_task_is_warned_and_requeued_alone_though_it_has_the_array_s_number() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.script(
        "solve",
        "test -e state && exit\ntrap 'echo saved >state; exit' USR1\necho ready $SLURM_JOB_ID\n\
         while test -e ~/gate; do sleep 0.1; done",
    );
    sandbox.recipe("[job.a]\ncommand = './solve'\nrepeat = 2\ncheckpoint = 'state'\nsignal = 'USR1@10'\ntime = '1h'\n\
         [job.b]\ncommand = 'true'\ndepends_on = ['a']");
    sandbox.bash("touch ~/gate").success();
    let runs = sandbox.runs("run b --detach");
    let array = id(&runs[1]).split_once('_').unwrap().0;
    wait_for_output(&runs[0], "ready");
    wait_for_output(&runs[1], &format!("ready {array}\n"));
    sandbox.run("scancel", ["--batch", "--signal=USR1", id(&runs[1])]).success();
    let last = sandbox.ended("a-2").remove(0);
    assert_passed(&last);
    sandbox.bash("rm ~/gate").success();
    let first = sandbox.ended("a-1").remove(0);
    assert_passed(&first);
    assert_eq!([&first["attempt"], &last["attempt"]], [1, 2]);
    assert!(!file_of(&first, "state").exists());
    assert_passed(&sandbox.ended("b")[0]);
}

#[test]
fn a_program_that_requeues_its_own_job_reaches_no_other_task() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.script(
        "again",
        "echo jobs = $(squeue -h -r -t all --jobs=$SLURM_JOB_ID | wc -l)\ntest -e once && exit\n\
         touch once\nscontrol requeue $SLURM_JOB_ID\nsleep 600",
    );
    sandbox.recipe(
        "[job.a]\ncommand = './again'\nrepeat = 2\nat_once = 1\nsbatch = ['--requeue']\n\
         metric.jobs = { pattern = 'jobs = (.)', expect = 1 }\n\
         [job.b]\ncommand = 'squeue -h -j $SLURM_JOB_ID'\nrepeat = 2",
    );
    let runs = sandbox.runs("run a b");
    runs.iter().for_each(assert_passed);
    assert_eq!(Vec::from_iter(runs.iter().map(|run| &run["attempt"])), [2, 2, 1, 1]);
}

#[test]
fn a_task_waits_for_its_own_counterpart_and_a_later_job_for_all() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.count_sbatch("");
    sandbox.recipe(&format!(
        "[job.a]\ncommand = {GATED}\nvary.vars.n = '1..3'\nmetric.n = {{ pattern = 'n = (.)', min = 2 }}\n\
         [job.b]\ncommand = 'echo {{run.a}}'\nvary.vars.n = '1..3'\ndepends_on = ['a']\n\
         [job.c]\ncommand = 'true'\ndepends_on = ['b']"
    ));
    sandbox.bash("touch ~/gate3").success();
    let runs = sandbox.runs("run c --detach");
    assert_eq!(sandbox.sbatch_calls(), 3);
    assert_passed(&sandbox.ended("b-5")[0]);
    assert_eq!(output_of(&runs[4]).trim(), text(&runs[1]["dir"]));
    assert_state(&sandbox.ended("b-4")[0], "cancelled", "a-1 did not pass");
    assert_state(&sandbox.one("status b-6"), "pending", "");
    sandbox.bash("rm ~/gate3").success();
    assert_eq!(
        states(&sandbox.ended("last")),
        "failed passed passed cancelled passed passed cancelled"
    );
    sandbox.call("resume c").status(2).says("c-7 cannot be resumed before b-4 has passed");
    sandbox.call("resume b c").status(2).says("`sortie resume a-1 b-4 c-7`");
    sandbox.call("status b-5").says("uses      a-2\n");
    for unmet in [&runs[3], &runs[6]] {
        assert!(
            !std::fs::read_to_string(file_of(unmet, "job.events")).unwrap().contains("started")
        );
    }
}

#[test]
fn at_once_holds_across_arrays_that_the_cluster_keeps_small() {
    let cluster = Cluster::private("MaxArraySize=3");
    let sandbox = Sandbox::on(&cluster);
    sandbox.count_sbatch("");
    sandbox.recipe(
        "[job.a]\ncommand = ['sh', '-c', 'echo + >>~/log; sleep 1; echo - >>~/log; echo n = {vars.n}']\n\
         vary.vars.n = '1..7'\nat_once = 2\nmetric.n = { pattern = 'n = (.)', expect = '{vars.n}' }",
    );
    sandbox.call("run").success().says("7 of 7 runs passed");
    assert_eq!(sandbox.sbatch_calls(), 3);
    let log = sandbox.bash("cat ~/log").stdout;
    let running = log.lines().scan(0, |running, line| {
        *running += if line == "+" { 1 } else { -1 };
        Some(*running)
    });
    assert!(running.max() <= Some(2), "{log}");
    assert!(sandbox.bash("tail -1 ~/calls").stdout.contains("afterany"));
}

#[test]
fn a_site_s_own_limit_on_arrays_is_learnt_from_its_refusals() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.count_sbatch(
        "last=$(printf '%s\\n' \"$@\" | sed -n 's/^--array=.*-//p')\n\
         ((${last:-0} < 4)) || { echo 'sbatch: error: arrays are capped' >&2; exit 1; }",
    );
    let runs =
        sandbox.runs("run --detach --repeat 12 --sbatch=--hold --sbatch=--job-name=capped -- true");
    let mut ids = Vec::from_iter(runs.iter().map(|run| id(run).to_owned()));
    let mut queued = sandbox.jobs("capped");
    ids.sort();
    queued.sort();
    assert!(ids.len() == 12 && ids == queued && sandbox.sbatch_calls() <= 8, "{ids:?} {queued:?}");
    assert_eq!(states(&sandbox.runs("cancel last")), ["cancelled"; 12].join(" "));

    // A request that is wrong is tried once as an array and once alone, and leaves nothing.
    sandbox.bash("rm ~/calls").success();
    sandbox.count_sbatch("echo 'sbatch: error: no such account' >&2; exit 1");
    sandbox.call("run --repeat 12 -- true").status(2).says("no such account");
    assert_eq!((sandbox.sbatch_calls(), sandbox.runs("status").len()), (2, 12));
}

#[test]
fn an_array_is_submitted_once_whenever_sortie_is_killed_and_whatever_sbatch_says() {
    let run = |name: &str| {
        format!("run --detach --repeat 3 --sbatch=--hold --sbatch=--job-name={name} -- true")
    };
    let check = |sandbox: &Sandbox, name: &str| {
        let resume = || sandbox.spawn(["resume", "--detach"]);
        [resume(), resume()].into_iter().for_each(|it| drop(it.wait().success()));
        let runs = sandbox.runs("status");
        assert_eq!(Vec::from_iter(runs.iter().map(id)), sandbox.jobs(name));
        assert_eq!(states(&sandbox.runs("cancel last")), "cancelled cancelled cancelled");
    };
    for (name, sbatch) in [
        ("array-unclear", "/usr/bin/sbatch \"$@\" >/dev/null; echo 'Socket timed out' >&2; exit 1"),
        ("array-denied", "/usr/bin/sbatch \"$@\" >/dev/null; echo 'no log' >&2; exit 1"),
    ] {
        let sandbox = Sandbox::on(Cluster::shared());
        sandbox.stand_in("sbatch", sbatch);
        sandbox.call(&run(name)).success();
        check(&sandbox, name);
    }
    // The shell around sbatch is held up before it makes its file, and outlives sortie.
    let sandbox = Sandbox::on(Cluster::shared());
    let held = sandbox.stand_in(
        "bash",
        "if [[ $* == *--parsable* ]]; then touch ~/held; while test -e ~/held; do sleep 0.1; done\n\
         /bin/bash \"$@\"; touch ~/done; else exec /bin/bash \"$@\"; fi",
    );
    let first = sandbox.spawn(run("array-late").split(' '));
    wait_until("the shell to start", || sandbox.bash("test -e ~/held").status == 0);
    first.signal(Signal::KILL);
    first.wait();
    std::fs::remove_file(held).unwrap();
    sandbox.call("resume --detach").success().says("3 of 3");
    sandbox.bash("rm ~/held; until test -e ~/done; do sleep 0.1; done").success();
    check(&sandbox, "array-late");
}

#[test]
fn a_queued_run_is_five_files_and_arrays_end_where_the_numbers_gain_a_digit() {
    let sandbox = Sandbox::on(Cluster::shared());
    (0..10).for_each(|it| drop(sandbox.write(format!("deck/{it}"), "x")));
    sandbox.recipe("[job.a]\ncommand = 'echo {vars.n}'\ninputs = ['deck']\nvary.vars.n = '1..4'");
    let first = sandbox.one("run --detach --vary vars.n=0 --sbatch=--hold");
    sandbox.call("cancel last").success();
    std::fs::create_dir(file_of(&first, "../other-997")).unwrap();
    let runs = sandbox.runs("run --detach --sbatch=--hold");
    let tasks = Vec::from_iter(runs.iter().map(|run| id(run).split_once('_').unwrap().1));
    assert_eq!(tasks, ["998", "999", "0", "1"]);
    assert_eq!(std::fs::read_dir(file_of(&runs[0], "")).unwrap().count() + 1, 5);
    sandbox.run("scontrol", ["release", &Vec::from_iter(runs.iter().map(id)).join(",")]).success();
    for (n, run) in (1..).zip(sandbox.ended("last")) {
        assert_passed(&run);
        assert_eq!(output_of(&run), format!("{n}\n"));
    }
}

#[test]
fn runs_that_an_array_would_change_get_plain_jobs() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.recipe(
        "[defaults]\ncommand = 'true'\nrepeat = 2\nsbatch = ['--hold']\n\
         [job.apart]\nsbatch = ['--hold', '--error=errors']\n\
         [job.timed]\nvary.time = ['2m', '3m']\nscaling = 'strong'",
    );
    let runs = sandbox.runs("run apart timed --detach");
    let ids = Vec::from_iter(runs.iter().map(|run| id(run).parse::<u32>().unwrap()));
    assert!(ids.len() == 6 && ids.is_sorted(), "{ids:?}");
    sandbox.call("cancel last").success();
}
