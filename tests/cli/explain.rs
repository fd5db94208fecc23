//! `sortie explain` on the logs of failures that really happen here, and on logs that are no text.

use serde_json::Value;

use crate::support::{Cluster, Sandbox, require, shared_folder, tools_dir, wait_until};

const MPI_HELLO: &str = r#"#include <mpi.h>
#include <stdio.h>
int main() {
    int rank, size;
    MPI_Init(0, 0); MPI_Comm_rank(MPI_COMM_WORLD, &rank); MPI_Comm_size(MPI_COMM_WORLD, &size);
    printf("rank %d of %d\n", rank, size);
    return MPI_Finalize();
}"#;

fn causes(sandbox: &Sandbox, log: &str) -> Vec<Value> {
    let document = sandbox.sortie(["explain", log, "--json"]).success().json();
    document["causes"].as_array().unwrap().clone()
}

/// Runs each script, and checks the first cause in its output; an empty name means none.
#[track_caller]
fn assert_explained(sandbox: &Sandbox, cases: &[(&str, &str)]) {
    let mut faults = Vec::new();
    for (script, expected) in cases {
        sandbox.script("job.sh", script);
        sandbox.bash("./job.sh >log 2>&1 || :").success();
        let first = causes(sandbox, "log").into_iter().next().unwrap_or_default();
        if first["name"].as_str().unwrap_or_default() != *expected {
            faults.push(format!(
                "{script}\nexpected {expected:?}, got {first} from:\n{}",
                sandbox.read("log")
            ));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn slurm_refusals() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.write("dos.sh", "#!/bin/bash\r\ntrue\r\n");
    sandbox.write("marked.sh", "\u{feff}#!/bin/bash\ntrue\n");
    sandbox.write("variable.sh", "#!/bin/bash\n#SBATCH --ntasks=$N\ntrue\n");
    assert_explained(
        &sandbox,
        &[
            ("sbatch --test-only --wrap true", ""),
            ("sbatch -p nowhere --wrap true", "invalid-partition"),
            ("sbatch -C nothing --wrap true", "invalid-constraint"),
            ("sbatch --gres=fpga:1 --wrap true", "invalid-gres"),
            ("sbatch --test-only --gres=gpu:99 --wrap true", "no-such-node"),
            ("sbatch --mem=99T --wrap true", "memory-above-node"),
            ("sbatch --mem=1G --mem-per-cpu=1G --wrap true", "conflicting-options"),
            ("sbatch --reservation=none --wrap true", "invalid-reservation"),
            ("sbatch -w nowhere --wrap true", "invalid-node-name"),
            ("sbatch -d sometime:1 --wrap true", "dependency-failed"),
            ("sbatch --array=1-99999999 --wrap true", "invalid-array"),
            ("sbatch --gpu-per-node=1 --wrap true", "invalid-option"),
            ("sbatch variable.sh", "invalid-option"),
            ("sbatch dos.sh", "dos-line-breaks"),
            ("sbatch marked.sh", "not-a-script"),
            ("sbatch absent.sh", "script-not-found"),
            ("SLURM_JOB_ID=999999 srun true", "allocation-gone"),
            ("srun ./absent", "program-not-started"),
            ("srun ./dos.sh", "program-not-executable"),
            ("salloc -n1 srun -n1 -c999 true", "step-above-job"),
        ],
    );
    let refused = sandbox.bash("sbatch -p nowhere --wrap true 2>&1 | sortie explain - || :");
    refused.says(sandbox.bash("sinfo -ho %R | sed -n 1p").success().stdout.trim());
}

#[test]
fn a_time_limit() {
    let sandbox = Sandbox::on(Cluster::shared());
    // Slurm's shortest limit is a minute, so the end is moved up instead.
    let script =
        "job=$(sbatch --parsable -t 5 -o out --wrap 'srun bash -c \"touch started; sleep 280\"')
                  until [[ -e started ]]; do sleep 0.2; done
                  scontrol update job=$job EndTime=now+1
                  until grep -q CANCELLED out; do sleep 0.5; done; cat out";
    assert_explained(&sandbox, &[(script, "time-limit")]);
}

#[test]
fn a_launcher_that_does_not_suit_the_mpi() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.write("hello.c", MPI_HELLO);
    sandbox.bash("mpicc.openmpi hello.c -o open; mpicc.mpich hello.c -o mpich").success();
    assert_explained(
        &sandbox,
        &[
            ("srun -n2 --mpi=pmi2 ./mpich", ""),
            ("srun -n2 --mpi=none ./mpich", "every-rank-alone"),
            ("srun -n2 --mpi=none ./open", "open-mpi-without-pmi"),
            ("srun -n2 --mpi=pmi9 ./open", "mpi-plugin-missing"),
            ("mpirun.openmpi -n 999 ./open", "not-enough-slots"),
        ],
    );
}

#[test]
fn lmod_and_environment_modules() {
    let mut sandbox = Sandbox::new();
    let lmod = "/usr/share/lmod/lmod/init/bash";
    if !require(lmod) {
        return;
    }
    sandbox.write(
        "core/gcc/12.lua",
        format!("prepend_path('MODULEPATH', '{}/gcc')", sandbox.path().display()),
    );
    sandbox.write("gcc/a-library-with-a-long-name/1.lua", "");
    sandbox.write("core/rival/1.lua", "conflict('gcc')");
    sandbox.write("core/needy/1.lua", "prereq('gcc')");
    sandbox.write("core/broken/1.lua", "setenv(");
    sandbox.env("MODULEPATH", sandbox.path().join("core")).env("LMOD_TERM_WIDTH", "72");
    assert_explained(&sandbox, &[("module load gcc", "module-command-missing")]);
    assert_explained(
        sandbox.env("BASH_ENV", lmod),
        &[
            ("module load gcc a-library-with-a-long-name; module list", ""),
            ("module load rocm/6.0.3; hipcc-6 --version", "module-unknown"),
            ("module load a-library-with-a-long-name", "module-hidden"),
            ("module load gcc rival", "module-conflict"),
            ("module load needy", "module-prerequisite"),
            ("module load broken", "module-file-broken"),
        ],
    );
}

#[test]
fn compiler_linker_and_loader() {
    let sandbox = Sandbox::new();
    sandbox.write("leaf.c", "int shared = 1; int leaf() { return shared; }");
    sandbox.write("main.c", "int leaf(); int main() { return leaf(); }");
    sandbox.write(
        "Makefile",
        "heat: main.c\n\tgcc -fdiagnostics-color=always $(FLAGS) main.c -o heat\n",
    );
    assert_explained(
        &sandbox,
        &[
            ("gcc -fPIC -shared leaf.c -o libleaf.so; gcc main.c -L. -lleaf -o linked", ""),
            ("./linked", "library-missing"),
            (
                "gcc -shared -xc /dev/null -o libleaf.so; LD_LIBRARY_PATH=. ./linked",
                "symbol-missing",
            ),
            (": >libleaf.so; LD_LIBRARY_PATH=. ./linked", "library-damaged"),
            ("make -j2", "symbol-not-linked"),
            ("make FLAGS=-lnowhere", "link-library-missing"),
            ("make FLAGS='-Dleaf=MPI_Init'", "mpi-not-linked"),
            ("make FLAGS='leaf.c leaf.c'", "symbol-defined-twice"),
            ("make FLAGS='-include nowhere.h'", "header-missing"),
            ("make FLAGS=-Dreturn=oops", "compile-error"),
            ("make FLAGS=-Werror=strict-prototypes", "warnings-as-errors"),
            ("make FLAGS=--offload-arch=gfx90a", "flag-unknown"),
            ("make FLAGS=-march=future9", "cpu-target-unknown"),
            ("make FLAGS=–O2", "pasted-dash"),
            ("make install", "no-rule"),
            ("gcc -fno-pic -shared leaf.c -o libleaf.so", "not-position-independent"),
            ("echo 'use netcdf; end' >a.f90; gfortran a.f90", "fortran-module-missing"),
            ("echo 'implicit none; n = 1; end' >a.f90; gfortran a.f90", "compile-error"),
        ],
    );
}

#[test]
fn cmake() {
    if !require("cmake") {
        return;
    }
    let configure = |body: &str| {
        format!(
            "rm -rf build; printf '%s\\n' 'cmake_minimum_required(VERSION 3.20)' 'project(a NONE)' '{body}' >CMakeLists.txt; cmake -B build"
        )
    };
    let cases = [
        ("find_package(Nowhere)", ""),
        ("find_package(ZLIB 99)", ""),
        ("find_package(AnUncommonlyLongPackageName REQUIRED)", "package-not-found"),
        ("cmake_minimum_required(VERSION 99.0)", "cmake-too-old"),
        ("add_subdirectory(blt)", "source-missing"),
        ("set(CMAKE_C_COMPILER nowhere)\nenable_language(C)", "compiler-not-found"),
        ("message(FATAL_ERROR \"choose a solver\")", "cmake-error"),
    ]
    .map(|(body, name)| (configure(body), name));
    assert_explained(&Sandbox::new(), &cases.each_ref().map(|(script, name)| (&**script, *name)));
}

#[test]
fn the_shell_python_and_signals() {
    assert_explained(
        &Sandbox::new(),
        &[
            ("set -x; echo 'error: 1e-9'; test Segmentation fault = x 2>/dev/null", ""),
            ("heat --cells 256", "command-missing"),
            ("true \\ # the account\n  --gpus-per-node=1 ./heat", "line-cut-short"),
            ("cd /no/such/case", "path-missing"),
            ("set -u; echo $CELLS", "unbound-variable"),
            ("if true; then", "shell-syntax"),
            ("true\r\n\r\n", "dos-line-breaks"),
            ("#!/bin/dash\nsource env.sh", "bash-script-under-sh"),
            ("echo 1 >/dev/full", "disk-full"),
            ("ulimit -c 0; bash -c 'kill -ILL $$'; :", "illegal-instruction"),
            ("ulimit -c 0; bash -c 'kill -SEGV $$'; :", "segmentation-fault"),
            ("bash -c 'kill -KILL $$'; :", "killed"),
            ("python3 -c 'import nowhere'", "python-module-missing"),
            ("python3 -c 'float(\"x\")'", ""),
        ],
    );
}

#[test]
fn no_device() {
    let nvcc = tools_dir().join("cuda/bin/nvcc");
    if !require(&nvcc) || !require("hipcc") {
        return;
    }
    let mut sandbox = Sandbox::new();
    let program =
        "#include <stdio.h>\nint main() { int n; puts(GPUGetErrorString(GPUGetDeviceCount(&n))); }";
    sandbox.write(
        "cuda.cpp",
        format!("#include <cuda_runtime_api.h>\n{}", program.replace("GPU", "cuda")),
    );
    sandbox.write(
        "hip.cpp",
        format!("#include <hip/hip_runtime_api.h>\n{}", program.replace("GPU", "hip")),
    );
    // Without a driver, CUDA calls it too old; with one, the variable hides the GPUs.
    let has_driver = std::path::Path::new("/proc/driver/nvidia").exists();
    assert_explained(
        sandbox
            .env("NVCC", nvcc)
            .env("CUDA_VISIBLE_DEVICES", "-1")
            .env("ROCR_VISIBLE_DEVICES", "-1"),
        &[
            (
                "$NVCC cuda.cpp -o cuda && ./cuda",
                if has_driver { "no-gpu" } else { "driver-too-old" },
            ),
            ("g++ -D__HIP_PLATFORM_AMD__ hip.cpp -lamdhip64 -o hip && ./hip", "no-gpu"),
            ("$NVCC -arch=sm_35 -x cu cuda.cpp", "gpu-target-unknown"),
            ("$NVCC -fopenmp cuda.cpp", "flag-unknown"),
        ],
    );
}

#[test]
fn the_fix_suits_the_site_and_a_thousand_ranks_are_one_cause() {
    let sandbox = Sandbox::new();
    let rank = |rank| {
        format!("{rank:4}: \x1b[31mHIP error:\x1b[0m invalid \x1b[1mdevice\x1b[0m function\r\n")
    };
    let ranks: String = (0..1000).map(rank).collect();
    sandbox.write(
        "job.out",
        format!("\u{feff}Départ\r\n{ranks}srun: error: n1: task 0: Exited with exit code 1\r\n"),
    );
    insta::assert_snapshot!(
        sandbox.sortie(["explain", "job.out", "--site", "lumi"]).success().stdout
    );
}

#[test]
fn noise_and_one_enormous_line_do_not_hide_the_cause() {
    let sandbox = Sandbox::new();
    let noise: Vec<u8> =
        (0..3_000_000_u64).map(|at| (at * at % 251) as u8).filter(|byte| *byte != b'\n').collect();
    sandbox.write("log", [b"start\n", &noise[..], b" Disk quota exceeded ", &noise[..]].concat());
    let found = causes(&sandbox, "log");
    assert_eq!(
        (found.len(), &found[0]["name"], &found[0]["line"]),
        (1, &"quota".into(), &2.into())
    );
    let shown = sandbox.sortie(["explain", "log"]).success().stdout;
    assert!(shown.len() < 3000 && !shown.contains(['\x1b', '\0', '\r', '\x07']), "{shown:?}");
}

#[test]
fn says_when_it_does_not_know_and_refuses_what_is_no_log() {
    let sandbox = Sandbox::new();
    sandbox.write("empty", "");
    sandbox.write(
        "own",
        "step 1\nheat: error: the mesh has no cells\nMPI_ABORT was invoked on rank 0\n",
    );
    sandbox
        .bash("gzip -k own; iconv -t UTF-16 own >wide; cp /bin/true program; mkdir folder")
        .success();
    sandbox.sortie(["explain", "empty"]).success().says("No known cause, and no line");
    sandbox.sortie(["explain", "own"]).success().says("> 2 | heat: error: the mesh has no cells");
    assert!(causes(&sandbox, "own").is_empty());
    sandbox.sortie(["explain", "own.gz"]).status(2).says("zcat FILE | sortie explain -");
    sandbox.bash("zcat own.gz | sortie explain -").success().says("the mesh has no cells");
    sandbox.sortie(["explain", "wide"]).status(2).says("UTF-16");
    sandbox.sortie(["explain", "program"]).status(2).says("sortie inspect");
    sandbox.sortie(["explain", "folder"]).status(2).says("folder");
    sandbox.sortie(["explain", "absent.out"]).status(2).says("absent.out");
}

/// The collected messages are mostly fragments, and each gets a cause all the same.
#[test]
fn collected_failures_are_known_and_their_aftermath_is_not_a_cause() {
    let Some(shared) = shared_folder() else { return };
    let list = std::fs::read_to_string(shared.join("cases/failures.md")).unwrap();
    let sandbox = Sandbox::new();
    let (failures, aftermath) = list.split_once("## Alarming").unwrap();
    let row = regex::Regex::new(r"(?m)^\| \d+ \| (?:``(.+?)``|`(.+?)`(?: then `(.+?)`)?)").unwrap();
    let mut unknown = Vec::new();
    for found in row.captures_iter(failures) {
        let message: Vec<_> = found.iter().skip(1).flatten().map(|part| part.as_str()).collect();
        sandbox.write("log", message.join(" "));
        if causes(&sandbox, "log").is_empty() {
            unknown.push(message.join(" "));
        }
    }
    assert_eq!(unknown, [""; 0]);
    let quoted = aftermath.split('`').skip(1).step_by(2);
    sandbox.write("log", quoted.collect::<Vec<_>>().join("\n"));
    assert_eq!(causes(&sandbox, "log"), [Value::Null; 0]);
}

#[test]
fn a_run_is_explained_by_its_id_its_job_or_last() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "sortie.toml",
        r#"name = "heat"
           [job.fine]
           command = ["bash", "-c", "tput-colours; echo done"]
           [job.wrong]
           command = "echo energy = 40"
           metric.energy = { pattern = 'energy = (\S+)', expect = 41 }
           [job.sweep]
           command = ["bash", "-c", "echo start; {vars.program}"]
           vary.vars.program = ["true", "nowhere", "echo"]"#,
    );
    sandbox.sortie(["explain"]).status(2).says("no runs yet");
    sandbox.sortie(["run", "fine"]).success();
    sandbox.sortie(["run", "wrong"]).status(1);
    sandbox.sortie(["run", "sweep"]).status(1).says("The command `nowhere` is not found");
    sandbox.bash("mkdir sweep").success();

    let last = sandbox.sortie(["explain", "--json"]).success().json();
    let (cause, run) = (&last["causes"][0], &last["run"]);
    assert_eq!(cause["name"], "command-missing");
    let output = sandbox.read(cause["file"].as_str().unwrap());
    assert_eq!(
        output.lines().nth(cause["line"].as_u64().unwrap() as usize - 1),
        cause["text"].as_str()
    );
    for name in ["last", "sweep", run["id"].as_str().unwrap(), run["dir"].as_str().unwrap()] {
        assert_eq!(&causes(&sandbox, name)[0], cause);
    }
    sandbox.sortie(["explain", "fine"]).success().says("no failure to explain");
    sandbox.sortie(["explain", "wrong"]).success().says("energy is 40, expected 41");
    sandbox.sortie(["explain", "swep-3"]).status(2).says("did you mean");
}

#[test]
fn a_requeued_run_is_explained_by_its_last_attempt() {
    let sandbox = Sandbox::on(Cluster::shared());
    let program = "[[ -e started ]] && exec ./absent
                   echo 'Disk quota exceeded'; touch started; scontrol requeue $SLURM_JOB_ID; sleep 280";
    let program = sandbox.script("twice", program);
    let submit =
        ["run", "--detach", "--json", "--sbatch=--requeue", "--", program.to_str().unwrap()];
    let run = sandbox.sortie(submit).success().json()["runs"][0].clone();
    let job = run["scheduler_id"].as_str().unwrap();
    wait_until("the second attempt to fail", || sandbox.sortie(["logs"]).stdout.contains("absent"));
    let found = causes(&sandbox, job);
    assert_eq!(found[0]["name"], "path-missing");
    assert!(found.iter().all(|cause| cause["line"] == found[0]["line"]), "{found:?}");
    let output = sandbox.read(found[0]["file"].as_str().unwrap());
    assert!(
        output
            .lines()
            .nth(found[0]["line"].as_u64().unwrap() as usize - 1)
            .unwrap()
            .contains("absent")
    );
}

#[test]
fn a_run_that_can_never_start_is_explained_by_its_reason() {
    let sandbox = Sandbox::on(Cluster::shared());
    let first = sandbox.bash("sbatch --parsable --hold --wrap true").success().stdout;
    let after = format!("--sbatch=--dependency=afterok:{}", first.trim());
    sandbox.sortie(["run", "--detach", &after, "--", "true"]).success();
    sandbox.run("scancel", [first.trim()]).success();
    wait_until("the reason", || {
        causes(&sandbox, "last").iter().any(|cause| cause["name"] == "dependency-failed")
    });
    sandbox.sortie(["cancel", "last"]);
}
