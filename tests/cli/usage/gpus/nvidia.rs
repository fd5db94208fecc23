//! NVIDIA's GPUs, through a stand-in for NVML that is built against the real header.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::{
    HeldRun, assert_near, gpus, has_lasted, knows_all_gpus, outside, source, watts, write_script,
};
use crate::support::{Cluster, Sandbox, require, tools_dir};

/// Prints for each GPU what NVIDIA's binding reads, with the power that two counts of energy give.
const BY_THE_BINDING: &str = r#"
import json, time, pynvml as n

def read(gpu):
    try:
        memory = n.nvmlDeviceGetMemoryInfo(gpu, n.nvmlMemory_v2)
        began, first = time.monotonic(), n.nvmlDeviceGetTotalEnergyConsumption(gpu)
        time.sleep(1)
        milliwatts = (n.nvmlDeviceGetTotalEnergyConsumption(gpu) - first) / (time.monotonic() - began)
    except n.NVMLError:
        memory, milliwatts = n.nvmlDeviceGetMemoryInfo(gpu), n.nvmlDeviceGetPowerUsage(gpu)
    pci = n.nvmlDeviceGetPciInfo(gpu)
    return {
        "pci": f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0",
        "busy_percent": float(n.nvmlDeviceGetUtilizationRates(gpu).gpu),
        "peak_memory": memory.used,
        "mean_watts": milliwatts / 1000,
    }

n.nvmlInit()
print(json.dumps([read(n.nvmlDeviceGetHandleByIndex(at)) for at in range(n.nvmlDeviceGetCount())]))
"#;

fn headers() -> PathBuf {
    tools_dir().join("nvml/nvidia/nvml_dev/include")
}

/// The folder of the library that NVIDIA ships, where Debian has it for this kind of machine.
pub fn real_library() -> PathBuf {
    let folder = format!("usr/lib/{}-linux-gnu/nvidia/current", std::env::consts::ARCH);
    tools_dir().join("nvidia-library").join(folder)
}

#[must_use]
pub fn has_tools() -> bool {
    require(headers().join("nvml.h")) && require(real_library().join("libnvidia-ml.so.1"))
}

/// Gives the sandbox's commands the stand-in, with the GPUs of these `lines`, which `nvml.c` explains.
pub fn with_gpus(mut sandbox: Sandbox, lines: &[&str]) -> Sandbox {
    let folder = outside(&sandbox, "driver");
    std::fs::create_dir(&folder).unwrap();
    std::fs::write(folder.join("gpus"), lines.join("\n")).unwrap();
    let paths =
        [source("nvml.c"), "-I".into(), headers(), "-o".into(), folder.join("libnvidia-ml.so.1")];
    let options = ["-Wall", "-Werror", "-shared", "-fPIC"].map(PathBuf::from);
    sandbox.run("cc", options.into_iter().chain(paths)).success();
    sandbox.env("NVML_GPUS", folder.join("gpus")).env("LD_LIBRARY_PATH", folder);
    sandbox
}

/// A script on this machine has all the GPUs that are visible.
fn start_script(sandbox: Sandbox) -> HeldRun {
    write_script(&sandbox, "", "solver");
    HeldRun::start(sandbox, "job.sh")
}

#[test]
fn agrees_with_nvidias_binding() {
    if !has_tools() {
        return;
    }
    let lines = ["87 20480 610 1 whole", "0 4 72 0 whole", "100 9000 250 2 old"];
    let mut sandbox = with_gpus(Sandbox::new(), &lines);
    sandbox.env("PYTHONPATH", tools_dir().join("nvml"));
    let theirs = sandbox.run("/usr/bin/python3", ["-B", "-c", BY_THE_BINDING]).success().json();
    let theirs = theirs.as_array().unwrap();
    let usage = start_script(sandbox).usage_once(knows_all_gpus);
    assert_eq!((gpus(&usage).len(), theirs.len()), (3, 3));
    let power = |gpu: &Value| gpu["mean_watts"].as_f64();
    for (ours, theirs) in gpus(&usage).iter().zip(theirs) {
        for key in ["pci", "busy_percent", "peak_memory"] {
            assert_eq!(ours[key], theirs[key], "{key}");
        }
        assert_near(power(ours), power(theirs).unwrap(), 0.2);
    }
    assert_eq!(usage["energy_of"], "gpus");
    assert_near(watts(&usage), theirs.iter().filter_map(power).sum(), 0.2);
}

#[test]
fn cudas_variable_counts_only_the_gpus_that_may_be_opened() {
    if !has_tools() {
        return;
    }
    let lines = ["10 1 70 1 denied", "20 1 70 1 whole", "30 1 70 1 denied", "40 1 70 1 whole"];
    let runs = ["1", "GPU-0000abc1"].map(|visible| {
        let mut sandbox = with_gpus(Sandbox::new(), &lines);
        sandbox.env("CUDA_VISIBLE_DEVICES", visible);
        start_script(sandbox)
    });
    let found = runs.map(|run| {
        let usage = run.usage_once(knows_all_gpus);
        Value::from_iter(gpus(&usage).iter().map(|gpu| gpu["busy_percent"].clone()))
    });
    assert_eq!(found, [json!([40.0]), json!([20.0])]);
}

#[test]
fn a_library_that_crashes_on_two_nodes_costs_them_only_their_gpus() {
    if !has_tools() {
        return;
    }
    let mut sandbox = with_gpus(Sandbox::on(Cluster::shared()), &["50 1 70 1 whole"; 8]);
    sandbox.env("NVML_FAULT", "crash-at-once");
    write_script(&sandbox, "--partition=ckpt-g2 --nodes=2 --gpus-per-node=1", "srun solver");
    let usage = HeldRun::start(sandbox, "job.sh")
        .usage_once(|usage| has_lasted(usage, 5.0) && usage["cpu_percent"].is_number());
    assert_eq!(usage["sampled_nodes"], 2);
    assert!(usage["peak_memory"].is_number(), "{usage}");
    assert_eq!(gpus(&usage).len(), 2);
    assert!(gpus(&usage).iter().all(|gpu| gpu["busy_percent"].is_null()), "{usage}");
}
