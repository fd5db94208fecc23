//! Loads whose CPU time and memory are known, measured on real Slurm.

use serde_json::Value;

use crate::running::{assert_passed, assert_state, file_of, output_of, text, wait_for_output};
use crate::support::{Cluster, Sandbox, wait_until};

const MIB: f64 = 1024.0 * 1024.0;

/// `load.py SECONDS MEBIBYTES [fork|early]` burns that much CPU time, however busy the machine is.
const LOAD: &str = r#"#!/usr/bin/python3
import os, sys, time
seconds, mebibytes, how = float(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
is_early = how == ["early"] and int(os.environ["SLURM_PROCID"]) % 2
held = b"x" * (mebibytes << 20)
child = os.fork() if how == ["fork"] else 0
while time.process_time() < (seconds / 2 if is_early else seconds):
    sum(range(10000))
if mebibytes and not is_early:
    time.sleep(2)
if child:
    os.wait()
os._exit(0)
"#;

fn project(sandbox: Sandbox) -> Sandbox {
    sandbox.may_change("");
    sandbox.script("load.py", LOAD);
    sandbox
}

fn figure(run: &Value, key: &str) -> f64 {
    run["usage"][key].as_f64().unwrap_or_else(|| panic!("no {key} in {:#}", run["usage"]))
}

#[track_caller]
fn assert_near(found: f64, expected: f64, run: &Value) {
    assert!((found / expected - 1.0).abs() < 0.05, "{found} is not {expected}: {:#}", run["usage"]);
}

/// The CPU time that Slurm has accounted for the run's steps, and the memory of its largest task.
fn accounted(sandbox: &Sandbox, run: &Value) -> (f64, f64) {
    let mut rows = String::new();
    let options = [
        "-nP",
        "--units=K",
        "-o",
        "JobName,State,TotalCPU,MaxRSS",
        "-j",
        text(&run["scheduler_id"]),
    ];
    wait_until("the accounts have the job", || {
        rows = sandbox.run("sacct", options).stdout;
        rows.lines().count() > 2 && rows.lines().all(|row| row.contains("|COMPLETED|"))
    });
    let steps = rows.lines().skip(1).filter(|row| !row.starts_with("sortie-sampler|"));
    steps.map(|row| Vec::from_iter(row.split('|'))).fold((0.0, 0.0), |(time, memory), step| {
        let seconds =
            step[2].split(':').fold(0.0, |all, part| all * 60.0 + part.parse::<f64>().unwrap());
        let bytes = step[3].trim_end_matches('K').parse().unwrap_or(0.0) * 1024.0;
        (time + seconds, f64::max(memory, bytes))
    })
}

#[test]
fn loads_on_two_nodes_are_measured_as_slurm_accounts_them() {
    let sandbox = project(Sandbox::on(Cluster::with_accounting()));
    sandbox.recipe(
        "[defaults]\nnodes = 2\ninputs = ['load.py']\nmemory = '2G'\nsbatch = ['--acctg-freq=task=1']\n\
         [job.plain]\nranks = 2\ncommand = './load.py 3 300'\n\
         [job.forking]\nranks = 2\ncommand = './load.py 1.5 300 fork'\n\
         [job.early]\nranks = 4\ncommand = './load.py 2 200 early'\n",
    );
    sandbox.write(
        "job.sh",
        "#!/bin/bash\n#SBATCH -N2 -n2 --mem=2G --acctg-freq=task=1\nsrun ./load.py 3 300\n",
    );
    // Each is a neighbour of the others, on the same two nodes.
    sandbox.call("run plain forking early --detach").success();
    sandbox.call("run job.sh --detach").success();
    let runs = sandbox.ended("plain forking early job.sh");
    for (run, (cores, mebibytes)) in
        runs.iter().zip([(2.0, 303.0), (2.0, 303.0), (4.0, 406.0), (2.0, 303.0)])
    {
        assert_passed(run);
        let (cpu_seconds, (accounted_seconds, largest_task)) =
            (figure(run, "cpu_seconds"), accounted(&sandbox, run));
        assert_near(cpu_seconds, 6.1, run);
        assert_near(cpu_seconds, accounted_seconds, run);
        assert_near(
            figure(run, "cpu_percent"),
            100.0 * cpu_seconds / cores / figure(run, "sampled_seconds"),
            run,
        );
        assert_near(figure(run, "peak_memory"), mebibytes * MIB, run);
        if run["job"] == "plain" {
            assert_near(figure(run, "peak_memory"), largest_task, run);
        }
        assert_eq!(
            ["cores", "sampled_nodes", "memory_limit"].map(|key| figure(run, key)),
            [cores, 2.0, 2048.0 * MIB]
        );
        assert!(run["usage"]["queue_seconds"].is_u64() && run["usage"]["energy_joules"].is_null());
    }
}

#[test]
fn short_steps_mpiexec_packs_and_allocations_are_counted_too() {
    let sandbox = project(Sandbox::on(Cluster::shared()));
    sandbox.write("steps.sh", "#!/bin/bash\nfor step in 1 2 3 4; do srun ./load.py 1 0; done\n");
    sandbox.write("hydra.sh", "#!/bin/bash\n#SBATCH -N2 -n2\nmpiexec.mpich ./load.py 2 100\n");
    sandbox.recipe(
        "[defaults]\ninputs = ['load.py']\ncommand = './load.py 2 100'\nnodes = 2\nranks = 2\n\
         [job.packed]\npack = true\nrepeat = 2\n[job.inside]\n",
    );
    sandbox.bash("for it in steps.sh hydra.sh packed; do sortie run --detach $it; done").success();
    // The allocation's other step is no part of the run.
    let beside = "srun --overlap ./load.py 1 300 & sortie run inside; wait";
    sandbox.bash(&format!("salloc -N2 -n2 --mem=1G bash -c '{beside}'")).success();
    let runs = sandbox.ended("steps.sh hydra.sh packed inside");
    assert_eq!(runs.len(), 5);
    for run in runs {
        assert_passed(&run);
        assert_near(figure(&run, "cpu_seconds"), 4.1, &run);
        if run["job"] != "steps.sh" {
            assert_near(figure(&run, "peak_memory"), 103.0 * MIB, &run);
        }
    }
}

#[test]
fn a_local_run_is_measured_and_shown_as_it_runs() {
    let sandbox = project(Sandbox::new());
    let gate = sandbox.path().join("go");
    sandbox.recipe(&format!(
        "[job.load]\ninputs = ['load.py']\nmetric.step = {{ pattern = 'step (\\d+)' }}\n\
         command = ['bash', '-c', './load.py 2 100; printf \"step 7\\nstep 8\"; until [ -e {} ]; do sleep 1; done; echo 0']\n",
        gate.display()
    ));
    wait_for_output(&sandbox.one("run load --detach"), "step 7");
    wait_until("the samples are written", || {
        sandbox.one("status load")["usage"]["cpu_seconds"].as_f64() > Some(1.9)
    });
    let running = sandbox.one("status load");
    assert_eq!((text(&running["state"]), &running["metrics"]["step"]), ("running", &7.into()));
    assert!(running["seconds"].as_u64() >= Some(3) && running["usage"]["queue_seconds"].is_null());
    sandbox
        .call("status load")
        .success()
        .says("step = 7")
        .says("░")
        .says("% of ")
        .says("over time");
    sandbox.write("go", "");
    let ended = sandbox.ended("load").remove(0);
    assert_eq!(
        (&ended["metrics"]["step"], &ended["findings"]),
        (&80.into(), &Value::Array(vec![]))
    );
    assert_near(figure(&ended, "peak_memory"), 103.0 * MIB, &ended);
    sandbox.write("job.sh", "#!/bin/bash\n(./load.py 1 100 &)\nsleep 1\nwhile pgrep -s 0 load.py; do sleep 1; done >/dev/null\n");
    sandbox.call("run job.sh").success().says("used ").says("M memory");
    let script = sandbox.one("status job.sh");
    assert_near(figure(&script, "peak_memory"), 103.0 * MIB, &script);
}

#[test]
fn a_peak_that_no_sample_sees_is_within_the_bound() {
    let sandbox = project(Sandbox::new());
    // The sampler is held while the program lives.
    sandbox.write(
        "job.sh",
        "#!/bin/bash\nsleep 1\nsampler=$(pgrep -P $(pgrep -P $PPID -f 'supervise collect'))\nkill -STOP $sampler\n\
         python3 -c 'b\"x\" * (1500 << 20)'\nkill -CONT $sampler\n",
    );
    let run = sandbox.one("run job.sh");
    let stored: Value =
        serde_json::from_slice(&std::fs::read(file_of(&run, "job.usage")).unwrap()).unwrap();
    assert!(run["usage"]["peak_memory"].is_null(), "{:#}", run["usage"]);
    assert!(
        stored["nodes"][0]["memory_bound"].as_f64() > Some(1500.0 * MIB),
        "{}",
        stored["nodes"]
    );
}

#[test]
fn a_sampler_that_fails_leaves_the_job_alone_and_its_figures_unknown() {
    let sandbox = project(Sandbox::on(Cluster::shared()));
    let step = "$(squeue -h -s -j $SLURM_JOB_ID -o '%i %j' | sed -n 's/ sortie-sampler//p')";
    let started = format!(
        "#!/bin/bash\n#SBATCH -N2 -n2\nsrun printenv SLURM_STEP_ID\nsrun sleep 2\nuntil [ \"{step}\" ]; do sleep 0.2; done\n"
    );
    sandbox.write("step.sh", format!("{started}scancel {step}\nsrun sleep 1\n"));
    sandbox.write(
        "killed.sh",
        format!("{started}pkill -KILL -P $PPID -f 'supervise collect'\nsrun true\n"),
    );
    sandbox.bash("sortie run --detach step.sh; sortie run --detach killed.sh").success();
    for run in sandbox.ended("step.sh killed.sh") {
        assert_passed(&run);
        assert_eq!(output_of(&run), "0\n0\n");
    }
    sandbox.stand_in(
        "srun",
        "#!/bin/bash\n[[ $* != *sortie-sampler* ]] && exec /usr/bin/srun \"$@\"\n",
    );
    let refused = sandbox.one("run --nodes 2 --ranks 2 -- sleep 1");
    assert_passed(&refused);
    assert!(refused["usage"]["cpu_percent"].is_null() && refused["usage"]["peak_memory"].is_null());
    sandbox.call("status last").says("1 of 2 nodes sampled");
    // A step of the script's own still counts beside the samplers'.
    std::fs::remove_file(sandbox.stand_in("srun", "")).unwrap();
    sandbox.write(
        "hidden.sh",
        format!("{started}python3 -c 'import os; os.system(\"srun false\")'\n"),
    );
    assert_state(&sandbox.one("run hidden.sh"), "failed", "one of its Slurm steps failed");
}

#[test]
fn a_new_attempt_does_not_show_the_use_of_the_one_before() {
    let mut sandbox = project(Sandbox::new());
    sandbox
        .recipe("[job.load]\ninputs = ['load.py']\ncommand = './load.py 0.5 0'\nafter = 'false'\n");
    let first = sandbox.one("run load");
    assert!(figure(&first, "cpu_seconds") > 0.4);
    let second = sandbox.env("SORTIE_SAMPLE", "off").one("resume");
    assert!(file_of(&second, "job.usage").exists() && second["usage"]["cpu_seconds"].is_null());
    sandbox
        .env("SORTIE_SAMPLE", "")
        .recipe("[job.off]\ncommand = 'sleep 0.5'\nenv.SORTIE_SAMPLE = 'off'\n");
    assert!(!file_of(&sandbox.one("run off"), "job.usage").exists());
}
