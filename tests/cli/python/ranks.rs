//! How many processes a Python program gets, and what each of them is told.

use serde_json::{Value, json};

use super::{passed, sortie};
use crate::support::{Cluster, Sandbox, require};

const DISTRIBUTED: &str = "import torch.distributed as d\nd.init_process_group()\n";

/// The run that `words` would make on LUMI, and what sortie says of it.
fn on_lumi(sandbox: &Sandbox, words: &str) -> (Value, String) {
    let line = format!("--site lumi run --dry-run --account project_465000001 {words}");
    let outcome = sortie(sandbox, &line).success();
    (outcome.json()["runs"][0].take(), outcome.stderr)
}

#[test]
fn the_shape_follows_from_the_program() {
    let sandbox = Sandbox::new();
    sandbox.write("plain.py", "import torch\n");
    sandbox.write("ddp.py", "import setup\n");
    sandbox.write("setup.py", DISTRIBUTED);
    sandbox.write("spawn.py", format!("{DISTRIBUTED}mp.spawn(main)\n"));
    sandbox.write("solve.py", "from mpi4py import MPI\n");
    sandbox.script("go.sh", "source env.sh\ntorchrun ddp.py\n");
    // The tasks, the GPUs on a node, the cores of a task, and the launcher's processes in it.
    for (words, shape, framework) in [
        ("-N 2 -- python ddp.py", json!([16, 8, 7, null]), "torch"),
        ("-N 1 -- python plain.py", json!([1, 8, 56, null]), "torch"),
        ("--gpus-per-node 2 -- python plain.py", json!([1, 2, 14, null]), "torch"),
        ("-n 4 -- python plain.py", json!([4, 4, 7, null]), "torch"),
        ("-N 2 --framework torch -- python plain.py", json!([16, 8, 7, null]), "torch"),
        ("-N 2 -- python spawn.py", json!([2, 8, 56, null]), "torch"),
        ("-N 2 -- python solve.py", json!([16, 8, 7, null]), "mpi"),
        ("-N 2 -- torchrun ddp.py", json!([2, 8, 56, 8]), "torch"),
        ("-N 2 -- ./go.sh", json!([2, 8, 56, 8]), "torch"),
        ("-N 2 -- uv run accelerate launch ddp.py", json!([2, 8, 56, 8]), "torch"),
        (
            "-N 2 -- python -m torch.distributed.run --nproc-per-node 2 ddp.py",
            json!([2, 8, 56, 2]),
            "torch",
        ),
        ("-- torchrun --nnodes 2 --nproc_per_node=4 ddp.py", json!([2, 4, 28, 4]), "torch"),
        (
            "-N 2 --ranks-per-node 1 --gpus-per-node 4 -- deepspeed ddp.py",
            json!([2, 4, 28, 4]),
            "torch",
        ),
        ("-N 2 --gpus-per-rank 0 -- python ddp.py", json!([2, 0, 128, null]), "torch"),
    ] {
        let (run, talk) = on_lumi(&sandbox, words);
        let counts = ["ranks", "gpus_per_node", "cores_per_rank", "workers"];
        assert_eq!(json!(counts.map(|key| &run["request"][key])), shape, "{words}");
        assert!(talk.contains(&format!("framework {framework}")), "{words}: {talk}");
        assert!(!talk.contains("no sign") || words.contains("plain.py"), "{words}: {talk}");
    }
    assert!(
        on_lumi(&sandbox, "-N 2 -- python plain.py")
            .1
            .contains("each of the 2 nodes runs all of it")
    );
}

#[test]
fn a_launcher_that_would_form_several_worlds_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.script("go.sh", "accelerate launch a.py\n");
    for (command, cause) in [
        ("torchrun --standalone a.py", "is told to use 1 node, and the job has 2 nodes"),
        ("torchrun --master-addr localhost a.py", "with `--master_addr=localhost`"),
        ("torchrun --node_rank=0 a.py", "with `--node_rank=0`"),
        ("accelerate launch --num_processes 3 a.py", "cannot divide 3 processes"),
        ("./go.sh", "would start a world on each of 2 nodes"),
    ] {
        sortie(&sandbox, &format!("--site lumi run --dry-run -N 2 -- {command}"))
            .status(2)
            .says(cause);
    }
}

const SHOW: &str = "import os\nnames = 'LOCAL_WORLD_SIZE WORLD_SIZE MASTER_ADDR CUDA_VISIBLE_DEVICES'.split()\n\
                    print('rank', os.environ['RANK'], os.environ['LOCAL_RANK'], *map(os.getenv, names))\n\
                    print('port', os.environ['MASTER_PORT'])\n";
const TWO_NODES: [&str; 4] =
    ["0 0 2 4 real1 0,1", "1 1 2 4 real1 0,1", "2 0 2 4 real1 0,1", "3 1 2 4 real1 0,1"];

#[test]
fn each_way_of_launching_tells_the_ranks_the_same() {
    let mut sandbox = Sandbox::on(Cluster::shared());
    sandbox.write("show.py", SHOW);
    let shape = "--partition=real --nodes=2 --gpus-per-node=2 --time=5";
    let script = format!(
        "sortie script {shape} -- python3 show.py >../job.sh && sbatch -W -o ../out ../job.sh && cat ../out"
    );
    let by_hand = format!(
        "srun {shape} --ntasks-per-node=2 sortie bind --framework torch -- python3 show.py"
    );
    let held = format!("salloc {shape} sortie run --nodes 2 -- python3 show.py");
    let unbound = format!("sortie run {shape} --vary bind=none -- python3 show.py");
    for (at, line) in [by_hand, script, held, unbound].iter().enumerate() {
        let output = sandbox.bash(line).success().stdout;
        let tagged = |tag| output.lines().filter_map(move |line: &str| line.strip_prefix(tag));
        let mut ranks = Vec::from_iter(tagged("rank "));
        ranks.sort_unstable();
        assert_eq!(ranks, TWO_NODES, "{line}");
        assert_eq!(
            std::collections::HashSet::<&str>::from_iter(tagged("port ")).len(),
            1,
            "{line}"
        );
        // What an earlier launch left in the shell must not reach a job.
        if at == 0 {
            sandbox.env("MASTER_ADDR", "elsewhere").env("RANK", "9");
        }
    }
}

#[test]
fn ranks_on_this_machine_need_no_mpi_and_end_together() {
    let sandbox = Sandbox::new();
    sandbox.write("show.py", SHOW);
    let run = passed(&sandbox, "-n 2 -- python3 show.py");
    assert_eq!(run.lines("rank"), ["0 0 2 2 127.0.0.1 None", "1 1 2 2 127.0.0.1 None"]);
    assert!(!run.read("job.sh").contains("mpiexec"));
    let crash =
        "import os, sys, time\nsys.exit(7) if os.environ['RANK'] == '1' else time.sleep(600)";
    sandbox.sortie(["run", "-n", "2", "--", "python3", "-c", crash]).status(1).says("status 7");
}

#[test]
fn a_child_and_a_thread_of_an_openmp_program_have_all_its_cores() {
    if !require("cc") {
        return;
    }
    let sandbox = Sandbox::new();
    let program = "#include <stdlib.h>\nint main(void) {\n#pragma omp parallel\n{ rand(); }\n\
                   return system(\"grep Cpus_allowed_list /proc/self/status\");\n}\n";
    sandbox.write("a.c", program);
    sandbox.as_user(|| sandbox.bash("cc -fopenmp a.c -o a").success());
    let whole = passed(&sandbox, "-- grep Cpus_allowed_list /proc/self/status").output;
    assert_eq!(passed(&sandbox, "-- ./a").output, whole);
}
