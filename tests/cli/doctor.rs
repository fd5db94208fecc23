//! `doctor`, with real compilers, MPIs and Slurm. There is no GPU, so no GPU probe may pass.

use serde_json::Value;

use crate::support::{Cluster, Outcome, Sandbox, require, tools_dir};

/// Two ranks are enough for the MPI probes, and quicker on a small machine.
const SMALL: &str = "--nodes 2 --ranks 2 --cores-per-rank 1";

/// The system's Python, which has Debian's mpi4py and so Open MPI.
fn on_cluster(toolchain: &str) -> Sandbox {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.stand_in("python3", "exec /usr/bin/python3 \"$@\"");
    sandbox.recipe(&format!("[toolchain.default]\n{toolchain}"));
    sandbox
}

struct Report(Value);

impl Report {
    #[track_caller]
    fn of(outcome: Outcome, status: i32) -> Self {
        Self(outcome.status(status).json())
    }

    /// Checks the state of `probe`, and that `text` is somewhere in its line.
    #[track_caller]
    fn has(&self, probe: &str, state: &str, text: &str) -> &Self {
        let line = self.0["probes"].as_array().unwrap().iter().find(|line| line["name"] == probe);
        let fits =
            line.is_some_and(|line| line["state"] == state && line.to_string().contains(text));
        assert!(fits, "expected {probe} {state} with {text:?} in {:#}", self.0["probes"]);
        self
    }
}

#[test]
fn open_mpi_passes_and_the_report_can_be_shown_again() {
    let sandbox = on_cluster("modules = ['openmpi']");
    let outcome = sandbox.call("doctor --json").says("Cost at most");
    Report::of(outcome, 0)
        .has("modules", "passed", "openmpi/4.1.4")
        .has("compilers", "passed", "++: (")
        .has("folders", "passed", "2 nodes")
        .has("placement", "passed", "4 ranks")
        .has("cpu", "passed", "4 ranks on 2 nodes")
        .has("gpu", "not tried", "for CPUs")
        .has("mpi", "passed", "GB/s between nodes")
        .has("mpi4py", "passed", "Open MPI");
    let again = sandbox.call("doctor last").success();
    again.says("--mpi=pmix").says("mpi        passed     Open MPI v4");
}

#[test]
fn mpich_passes_and_another_mpi_s_mpi4py_is_named() {
    let sandbox = on_cluster("modules = ['mpich']");
    Report::of(sandbox.call(&format!("doctor --json {SMALL}")), 1)
        .has("cpu", "passed", "2 ranks on 2 nodes")
        .has("mpi", "passed", "one world of 2 ranks on 2 nodes")
        .has("mpi4py", "failed", "it has Open MPI v4")
        .has("mpi4py", "failed", "--no-binary mpi4py");
    assert_eq!(sandbox.one("status")["state"], "failed");
}

#[test]
fn a_wrong_mpi_option_is_named() {
    let call = format!("doctor --json {SMALL} --skip mpi4py,folders,placement,cpu,compilers");
    let sandbox = on_cluster("modules = ['mpich']\nmpi = { kind = 'mpich', pmi = 'pmix' }");
    Report::of(sandbox.call(&call), 1)
        .has("mpi", "failed", "worlds of 1")
        .has("mpi", "failed", "`--mpi`");
    let sandbox = on_cluster("modules = ['openmpi']\nlauncher = ['srun', '--mpi=pmi2']");
    Report::of(sandbox.call(&call), 1).has("mpi", "failed", "--mpi=pmix");
}

#[test]
fn a_missing_module_is_named_and_nothing_is_submitted() {
    let sandbox = on_cluster("modules = ['openmpi/9']");
    Report::of(sandbox.call("doctor --json"), 1).has("modules", "failed", "openmpi/4.1.4").has(
        "mpi",
        "not tried",
        "modules",
    );
    assert!(sandbox.runs("status").is_empty());
}

#[test]
fn a_probe_that_hangs_or_does_not_compile_does_not_stop_the_rest() {
    let sandbox = on_cluster("modules = ['openmpi']\ncc = 'false'");
    sandbox
        .stand_in("mktemp", "[[ $1 != *doctor* ]] || exec sleep 600\nexec /usr/bin/mktemp \"$@\"");
    let call = format!("doctor --json {SMALL} --probe-time 12s --skip mpi4py,placement");
    Report::of(sandbox.call(&call), 1)
        .has("compilers", "failed", "doctor-cpu")
        .has("folders", "failed", "it hung, and was stopped after 12s")
        .has("mpi", "passed", "2 nodes");
}

fn never_passes(sandbox: &Sandbox, shape: &str, compiler: &str, error: &str, code: &str) {
    let call = format!(
        "doctor --json {shape} --nodes 1 --ranks 1 --skip mpi4py,folders,placement,cpu,compilers"
    );
    Report::of(sandbox.call(&format!("{call} --no-job")), 0)
        .has("gpu", "not tried", &format!("built by {compiler}"))
        .has("gpu-mpi", "not tried", "built; no job");
    assert!(sandbox.runs("status").is_empty());
    let again = sandbox.call(&call);
    assert!(!again.stderr.contains("Building doctor-gpu "), "{again}");
    Report::of(again, 1)
        .has("gpu", "failed", error)
        .has("mpi", "passed", "1 rank")
        .has("gpu-mpi", "not tried", "needs gpu")
        .has("nccl", "not tried", "needs gpu");
    let library = sandbox.bash("sortie inspect --json $SORTIE_HOME/store/doctor-gpu-*/lib/*.so");
    assert_eq!(library.json()["gpu_code"][0]["arch"], code);
}

#[test]
fn the_cuda_probes_compile_and_do_not_pass_without_a_gpu() {
    let bin = tools_dir().join("cuda/bin");
    if require(bin.join("nvcc")) {
        let sandbox =
            on_cluster(&format!("modules = ['openmpi']\nenv.PATH = '$PATH:{}'", bin.display()));
        never_passes(&sandbox, "--partition ckpt --gpu a100", "nvcc", "cudaError", "sm_80");
    }
}

#[test]
fn the_hip_probes_compile_and_do_not_pass_without_a_gpu() {
    if require("hipcc") {
        let sandbox = on_cluster("modules = ['openmpi']");
        never_passes(&sandbox, "--partition small-g", "hipcc", "hipError", "gfx90a");
    }
}

/// `device.cu` with the host's memory for a GPU, and an NCCL that works through MPI.
const STAND_INS: &str = r#"
#include <mpi.h>
#include "probe.h"
const char *device_name(void) { return "stand-in"; }
const char *device_identity(void) { return getenv("SLURM_LOCALID"); }
int *device_buffer(void) { return malloc(ITEMS * sizeof(int)); }
const int *device_read(const int *buffer) { return buffer; }
void device_fill(int *buffer, int slope, int offset) {
    for (int i = 0; i < ITEMS; i++) buffer[i] = slope * (i % 1000) + offset;
}
struct id { char bytes[128]; };
int ncclGetUniqueId(struct id *id) { id->bytes[127] = 7; return 0; }
int ncclCommDestroy(void *own) { return 0; }
int ncclCommInitRank(void **own, int ranks, struct id id, int rank) {
    puts("NCCL INFO Using network Socket");
    return id.bytes[127] != 7;
}
int ncclAllReduce(void *from, void *to, size_t n, int type, int how, void *own, void *stream) {
    return MPI_Allreduce(from, to, n, MPI_INT, getenv("WRONG") ? MPI_MAX : MPI_SUM, MPI_COMM_WORLD);
}
"#;

#[test]
fn with_a_stand_in_for_the_gpu_sums_are_checked_and_a_slow_network_fails() {
    let mut sandbox = on_cluster("modules = ['openmpi']");
    let (source, project) = (sandbox.write("stand-ins.c", STAND_INS), sandbox.path().to_owned());
    sandbox.may_change("lib");
    sandbox.env("NCCL_HOME", &project).stand_in(
        "nvcc",
        &format!(
            "[[ $* == *-shared* ]] || exit 0
             mpicc -I. -shared -fPIC {} -o libdoctor-device.so
             install -D libdoctor-device.so $NCCL_HOME/lib/libnccl.so.2",
            source.display()
        ),
    );
    sandbox.write("sys/class/cxi/cxi0", "");
    sandbox.write("sys/devices/system/cpu/online", "0\n");
    sandbox.env("SORTIE_SYSFS", project.join("sys"));
    let call = format!(
        "doctor --json {SMALL} --partition ckpt --gpu a100,a40 --skip mpi4py,folders,placement,cpu,compilers"
    );
    Report::of(sandbox.call(&call), 1)
        .has("gpu", "passed", "2 distinct devices")
        .has("gpu-mpi", "passed", "2 ranks on 2 nodes")
        .has("nccl", "failed", "but through TCP");
    Report::of(sandbox.env("WRONG", "1").call(&call), 1).has("nccl", "failed", "item 1 is 2");
}

#[test]
fn a_store_that_the_nodes_cannot_see_is_named() {
    // Each node of the test cluster has its own /dev/shm.
    let store = tempfile::tempdir_in("/dev/shm").unwrap();
    let sandbox = on_cluster("");
    sandbox.call(&format!("config store {}", store.path().display())).success();
    let outcome = sandbox.call("doctor --json --ranks 1 --skip mpi,mpi4py,cpu,compilers");
    Report::of(outcome, 1).has("folders", "failed", "sortie config store");
}

#[test]
fn one_node_serves_where_there_is_no_second_of_its_kind() {
    let sandbox = on_cluster("");
    sandbox.call("doctor --dry-run --partition ckpt --gpu a100").success().says("on 1 node of");
    sandbox.call("doctor --dry-run --partition small-g").success().says("on 2 nodes of");
}

#[test]
fn away_from_the_cluster_it_only_shows_the_cost() {
    let sandbox = Sandbox::new();
    let outcome = sandbox.call("doctor --site lumi --dry-run --json").says("GPU-hours");
    Report::of(outcome, 0).has("gpu", "not tried", "not on lumi");
    sandbox.call("doctor --site lumi").status(2).says("--dry-run");
    sandbox.call("doctor --skip mip").status(2).says("mpi");
}

#[test]
fn pytorch_sums_over_its_ranks_and_a_build_for_cpus_fails_on_gpus() {
    let skip = "--skip mpi,mpi4py,gpu,folders,placement,cpu,compilers";
    let mut sandbox = on_cluster("");
    let outcome = sandbox.call(&format!("doctor --json --no-job {skip}"));
    Report::of(outcome, 0).has("pytorch", "not tried", "has no PyTorch");
    let python = tools_dir().join("torch/bin/python3");
    if !require(&python) {
        return;
    }
    sandbox.stand_in("python3", &format!("exec {} \"$@\"", python.display()));
    sandbox.env("GLOO_SOCKET_IFNAME", "lo");
    let call = format!("doctor --json --probe-time 3m {skip}");
    Report::of(sandbox.call(&format!("{call} {SMALL}")), 0).has(
        "pytorch",
        "passed",
        "with gloo, on CPUs: the right sum over 2 ranks on 2 nodes",
    );
    sandbox.stand_in("python3", "exec /usr/bin/python3 \"$@\"");
    sandbox.recipe(&format!("[defaults]\npython = '{}'", tools_dir().join("torch").display()));
    let on_gpu = format!("{call} --partition ckpt --gpu a100 --nodes 1 --ranks 1");
    Report::of(sandbox.call(&on_gpu), 1).has(
        "pytorch",
        "failed",
        "for cpu, and the GPUs need cuda",
    );
}
