//! `bench` on PoCL, as it is and disguised as a GPU.

use std::path::Path;

use serde_json::Value;

use crate::support::{Cluster, Sandbox, require};

const RATES: &str = "fp64 fp32 int64 int32 int16 int8 read_coalesced write_coalesced \
                     read_misaligned write_misaligned send receive bidirectional";

/// The real library, with the answers of an A40 in slot 0000:41:00.0.
const DISGUISE: &str = r#"
#include <dlfcn.h>
#include <stddef.h>
#include <string.h>
#define ANSWER(question, type, ...) if (asked == question) { type value[] = {__VA_ARGS__}; \
    if (to) memcpy(to, value, sizeof value); if (size) *size = sizeof value; return 0; }
int clGetDeviceInfo(void *device, unsigned asked, size_t room, void *to, size_t *size) {
    ANSWER(0x1000, long, 4) ANSWER(0x102B, char, "NVIDIA A40")
    ANSWER(0x4000, int, 8) ANSWER(0x4001, int, 6) ANSWER(0x4008, int, 0x41) ANSWER(0x4009, int, 0)
    __typeof__(clGetDeviceInfo) *real = dlsym(dlopen("libreal.so", RTLD_NOW), "clGetDeviceInfo");
    return real(device, asked, room, to, size);
}
"#;
/// PoCL has no half precision, but its compiler has.
const HALF: &str = "-Dhalf2=__typeof__((_Float16/**/__attribute__((ext_vector_type(2))))0)";

fn with_pocl(mut sandbox: Sandbox) -> Option<Sandbox> {
    let kernels = Path::new(env!("CARGO_TARGET_TMPDIR")).join("pocl");
    sandbox.env("OCL_ICD_VENDORS", "pocl.icd").env("POCL_CACHE_DIR", kernels);
    require("/etc/OpenCL/vendors/pocl.icd").then_some(sandbox)
}

/// Builds `source` as the OpenCL library, in front of the real one.
fn stand_in_for_opencl(sandbox: &mut Sandbox, source: &str) {
    sandbox.write("lib/stand-in.c", source);
    let build = "cd lib; cp \"$(gcc -print-file-name=libOpenCL.so.1)\" libreal.so
        patchelf --set-soname libreal.so libreal.so
        gcc -shared -fPIC stand-in.c -o libOpenCL.so.1 -Wl,--no-as-needed -L. -lreal";
    sandbox.bash(build).success();
    let folder = sandbox.path().join("lib");
    sandbox.env("LD_LIBRARY_PATH", folder);
}

fn words(line: &str) -> std::str::SplitWhitespace<'_> {
    line.split_whitespace()
}

#[track_caller]
fn assert_rates(run: &Value, keys: &str) {
    for key in words(keys) {
        let (rate, spread) = (&run["metrics"][key], &run["metrics"][format!("{key}_spread")]);
        assert!(rate.as_f64() > Some(0.0) && spread.is_number(), "{key} in {run:#}");
    }
}

#[test]
fn every_row_is_measured_and_kept_as_a_run() {
    let Some(sandbox) = with_pocl(Sandbox::new()) else { return };
    sandbox.sortie(words("bench --show")).status(2).says("no such benchmark");
    let table = sandbox.sortie(words("bench --quick")).success().stdout;
    let row = |title| table.lines().find(|line| line.starts_with(title)).unwrap();
    assert!(row("FP16").ends_with("not supported") && row("FP32").contains(" ± "), "{table}");
    assert!(!table.contains(" -\n"), "a row is missing:\n{table}");
    assert_eq!(sandbox.sortie(words("bench --show")).success().stdout, table);

    let status = sandbox.sortie(words("status --json")).success().json();
    let run = &status["runs"][0];
    assert_eq!(run["state"], "passed");
    assert_rates(run, RATES);
    let [double, single, ratio] =
        ["fp64", "fp32", "fp64_to_fp32"].map(|key| run["metrics"][key].as_f64().unwrap());
    assert!((double / single / ratio - 1.0).abs() < 0.01 && row("FP64/FP32").contains(" 1/"));
    let listing = sandbox.run("clinfo", ["--raw"]).success().stdout;
    for (key, name) in [("compute_units", "MAX_COMPUTE_UNITS"), ("clock", "MAX_CLOCK_FREQUENCY")] {
        let line = listing.lines().find(|line| line.contains(name)).unwrap();
        assert_eq!(words(line).last().unwrap(), run["metrics"][key].to_string());
    }
    assert_eq!(std::fs::read_dir(sandbox.path()).unwrap().count(), 0);
}

#[test]
fn a_kernel_that_skips_work_gives_no_figure() {
    let Some(mut sandbox) = with_pocl(Sandbox::new()) else { return };
    sandbox.env("POCL_EXTRA_BUILD_FLAGS", "-DROUNDS=490 -DFACTOR=1u");
    let outcome = sandbox.sortie(words("bench --quick --json")).status(1);
    let run = &outcome.says("fp32: the device computed wrong results").json()["runs"][0];
    assert_eq!(run["state"], "failed");
    let measured = words(RATES).filter(|key| !run["metrics"][key].is_null());
    assert_eq!(Vec::from_iter(measured), ["send", "receive", "bidirectional"]);
}

#[test]
fn a_gpu_shows_its_cores_its_link_and_half_precision_that_it_does_not_list() {
    let Some(mut sandbox) = with_pocl(Sandbox::new()) else { return };
    stand_in_for_opencl(&mut sandbox, DISGUISE);
    sandbox.write("sys/bus/pci/devices/0000:41:00.0/current_link_speed", "16.0 GT/s PCIe\n");
    sandbox.write("sys/bus/pci/devices/0000:41:00.0/current_link_width", "8\n");
    let sysfs = sandbox.path().join("sys");
    sandbox.env("SORTIE_SYSFS", sysfs).env("POCL_EXTRA_BUILD_FLAGS", HALF);
    let run = &sandbox.sortie(words("bench --quick --gpu a40 --json")).success().json()["runs"][0];
    assert_rates(run, "fp16");
    let metrics = &run["metrics"];
    assert_eq!(metrics["cores"], 128 * metrics["compute_units"].as_u64().unwrap());
    assert_eq!(metrics["pcie"], "Gen4 x8");
    sandbox.sortie(words("bench --gpu a40,l40")).status(2).says("matches `l40`").says("NVIDIA A40");
}

#[test]
fn without_a_working_opencl_it_says_why_and_makes_no_run() {
    let Some(mut sandbox) = with_pocl(Sandbox::new()) else { return };
    sandbox.sortie(words("bench --device gpu")).status(2).says("matches `gpu`").says("(cpu)");
    sandbox.sortie(words("bench --ranks 2")).status(2).says("one rank");
    let empty = sandbox.path().to_owned();
    sandbox.env("OCL_ICD_VENDORS", empty);
    sandbox.sortie(["bench"]).status(2).says("finds no device");
    stand_in_for_opencl(
        &mut sandbox,
        "int pause(void); int clGetPlatformIDs() { for (;;) pause(); }",
    );
    sandbox.sortie(words("bench --patience 1")).status(2).says("not answered for 1 s");
    stand_in_for_opencl(
        &mut sandbox,
        "int raise(int); int clGetPlatformIDs() { return raise(9); }",
    );
    sandbox.sortie(["bench"]).status(2).says("driver may be broken");
    sandbox.write("lib/libOpenCL.so.1", "");
    sandbox.sortie(["bench"]).status(2).says("OpenCL cannot be loaded").says("libOpenCL.so.1");
    assert_eq!(sandbox.sortie(words("status --json")).json()["runs"], serde_json::json!([]));
}

#[test]
fn each_model_gets_a_job_and_a_column_and_a_cpu_does_not_pass_for_it() {
    let Some(sandbox) = with_pocl(Sandbox::on(Cluster::shared())) else { return };
    let outcome = sandbox.sortie(words("bench --quick --gpu a40,l40")).status(1);
    let table = outcome.says("GPU-hours").says("device_type is cpu, expected gpu").stdout;
    let headings = words(table.lines().next().unwrap()).collect::<Vec<_>>();
    assert_eq!(headings, ["a40", "(bench-quick-1)", "l40", "(bench-quick-2)"]);
    let status = sandbox.sortie(words("status --json")).json();
    for (index, node) in ["g3002", "g3006"].into_iter().enumerate() {
        let run = &status["runs"][index];
        assert_rates(run, RATES);
        let record = sandbox.read(Path::new(run["dir"].as_str().unwrap()).join("run.json"));
        assert_eq!(serde_json::from_str::<Value>(&record).unwrap()["host"], node);
    }
}

#[test]
fn an_allocation_s_gpu_is_not_measured_under_another_name() {
    let sandbox = Sandbox::on(Cluster::shared());
    let inside = |flags| {
        let held = "salloc -p ckpt-all --gpus-per-node=a40:1 -t 5";
        sandbox.bash(&format!("{held} sortie bench --dry-run {flags}"))
    };
    inside("--gpu a40").success().says("--worker=measure");
    inside("--gpu a40,l40").success().says("takes a new job").says("#SBATCH --partition=ckpt-g2");
}

#[test]
fn a_dry_run_asks_each_site_for_one_gpu_and_changes_nothing() {
    let sandbox = Sandbox::new();
    for site in ["lumi", "adastra", "delta", "klone", "tillicum", "snellius", "frontier"] {
        let line = format!("bench --dry-run --json --account demo --site {site}");
        let outcome = sandbox.sortie(words(&line)).success();
        let request = &outcome.json()["runs"][0]["request"];
        assert_eq!(
            (&request["ranks"], &request["gpus_per_rank"]),
            (&1.into(), &1.into()),
            "{site}"
        );
    }
    assert!(sandbox.is_untouched());
}
