//! The rule `idle-gpu`. It takes a minute of running, so one test makes all the runs at once.

use std::time::{Duration, Instant};

use serde_json::Value;

use super::amd::{AmdGpu, Tree};
use super::nvidia::{has_tools, real_library, with_gpus};
use super::{HeldRun, gpus, has_lasted, knows_all_gpus, write_script};
use crate::support::{Cluster, Sandbox};

const IDLE: &str = "0 4 70 0 whole";
const ON_ONE_GPU: &str = "--partition ckpt-g2 --gpus-per-rank 1 --cores-per-rank 4 --memory 1G";

/// The message and the fix of the run's only finding, which must be `idle-gpu`.
#[track_caller]
fn idle_gpu(run: &Value) -> String {
    let [finding] = &run["findings"].as_array().unwrap()[..] else {
        panic!("not one finding: {run}")
    };
    assert_eq!(finding["rule"], "idle-gpu");
    format!("{}; {}", finding["message"].as_str().unwrap(), finding["fix"].as_str().unwrap())
}

#[track_caller]
fn assert_holds(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "expected {parts:?} in {text:?}");
}

#[track_caller]
fn assert_no_finding(run: &Value) {
    assert_eq!(run["findings"], serde_json::json!([]), "{run}");
}

/// Runs a recipe's job with more `keys`.
fn start(sandbox: Sandbox, keys: &str, words: &str) -> HeldRun {
    sandbox.write("sortie.toml", format!("[job.solve]\ncommand = 'solver'\ntime = '10m'\n{keys}"));
    HeldRun::start(sandbox, &format!("solve {words}"))
}

/// Two ranks on AMD's GPUs, which each leave the driver's note that they have memory on the first.
fn start_on_first_of_amds() -> HeldRun {
    let mut sandbox = Sandbox::new();
    Tree::of(&mut sandbox, &[95, 0].map(|busy| AmdGpu { busy, watts: Some(100) }));
    sandbox.script(
        "rank",
        "own=$SORTIE_SYSFS/class/kfd/kfd/proc/$$ && mkdir -p $own
        echo 1000000 >$own/vram_7000 && echo 0 >$own/vram_14000 && exec solver",
    );
    HeldRun::start(sandbox, "--ranks 2 --gpus-per-rank 1 -- ./rank")
}

#[test]
fn an_idle_gpu_is_named_after_a_minute_and_an_unknown_one_never() {
    if !has_tools() {
        return;
    }
    let cluster = Cluster::private("");
    let nvidia = |line: &str| with_gpus(Sandbox::on(&cluster), &[line; 8]);
    let strict = format!("{ON_ONE_GPU} --strict");
    let without_gpu_code = start(nvidia(IDLE), "", &strict);
    let first_minute = Instant::now() + Duration::from_secs(60);
    let on_first_of_amds = start_on_first_of_amds();
    let on_first = {
        let sandbox = with_gpus(Sandbox::on(&cluster), &["90 9000 300 4 whole", IDLE, IDLE, IDLE]);
        let directives = "--partition=ckpt --constraint=p100 --ntasks=4 --gres=gpu:4 --nodes=1";
        write_script(&sandbox, directives, "srun solver");
        HeldRun::start(sandbox, "job.sh")
    };
    let allowed = start(nvidia(IDLE), "allow = ['idle-gpu']", &strict);
    let busy = start(nvidia("95 9000 300 1 whole"), "", &strict);
    let faults = [
        ("NVML_FAULT", "hang-at-once".into()),
        ("NVML_FAULT", "hang-later".into()),
        ("NVML_FAULT", "crash-later".into()),
        ("NVML_FAULT", "abort-later".into()),
        ("LD_LIBRARY_PATH", real_library()),
    ];
    let mut unknown = Vec::from_iter(faults.map(|(name, value)| {
        let mut sandbox = nvidia(IDLE);
        sandbox.env(name, &value);
        (value, start(sandbox, "", &strict))
    }));
    unknown.push(("MIG".into(), start(nvidia("0 4 70 0 divided"), "", &strict)));

    let short = {
        let run = start(nvidia(IDLE), "", &strict);
        run.wait_for(knows_all_gpus);
        run.end_with_status(0)
    };
    assert_eq!(short["usage"]["gpus"][0]["busy_percent"], 0.0);
    assert_no_finding(&short);

    // To ask any sooner would only keep the machine busy.
    std::thread::sleep(first_minute.saturating_duration_since(Instant::now()));
    let after_a_minute = |run: HeldRun, status| {
        run.wait_for(|usage| has_lasted(usage, 60.0));
        run.end_with_status(status)
    };
    without_gpu_code.wait_for(|usage| has_lasted(usage, 60.0));
    let shown = without_gpu_code.sandbox.sortie(["status", "solve-1"]);
    shown.says("running").says("idle-gpu").says("its GPU was idle in its first 1m");
    assert_holds(
        &idle_gpu(&after_a_minute(without_gpu_code, 1)),
        &["its GPU was idle in its 1m", "`solver` ran no GPU code", "`--gpus-per-rank 0`"],
    );
    assert_holds(
        &idle_gpu(&after_a_minute(on_first_of_amds, 0)),
        &["1 of its 2 GPUs (0000:c6:00.0 on ", "2 processes all chose GPU 0"],
    );
    assert_holds(
        &idle_gpu(&after_a_minute(on_first, 0)),
        &["3 of its 4 GPUs", "4 processes all chose GPU 0", "`#SBATCH --gpus-per-node=1"],
    );
    for (run, percent) in [(allowed, 0.0), (busy, 95.0)] {
        let run = after_a_minute(run, 0);
        assert_eq!(run["usage"]["gpus"][0]["busy_percent"], percent);
        assert!(run["usage"]["cpu_percent"].as_f64().is_some_and(|it| it < 25.0), "{run}");
        assert_no_finding(&run);
    }
    for (cause, run) in unknown {
        let run = after_a_minute(run, 0);
        let usage = &run["usage"];
        let [gpu] = gpus(usage) else { panic!("{cause:?}: {usage}") };
        let of_gpu = [&gpu["busy_percent"], &gpu["mean_watts"], &usage["energy_joules"]];
        assert!(of_gpu.iter().all(|it| it.is_null()), "{cause:?}: {usage}");
        let of_node = [&usage["cpu_percent"], &usage["peak_memory"]];
        assert!(of_node.iter().all(|it| it.is_number()), "{cause:?}: {usage}");
        assert_no_finding(&run);
    }
}
