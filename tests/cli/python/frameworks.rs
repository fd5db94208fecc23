//! The real PyTorch, its launchers, Lightning and JAX, on the two nodes where `bind` acts.

use super::{Ended, passed, sortie};
use crate::support::{Cluster, Sandbox, require, tools_dir, wait_until};

/// These builds compute on CPUs, and the nodes' GPUs exist only in Slurm and in sysfs.
const ON_TWO_NODES: &str = "--partition real --nodes 2 --allow cpu-only-framework";

/// `report` prints a rank's world, its GPU and whether it and its worker have the cores near that.
const REPORT: &str = r#"import os
def near_gpu(gpu):
    text = open(f"{os.environ['SORTIE_SYSFS']}/devices/system/node/node{1 - gpu}/cpulist").read()
    return {int(cpu) for cpu in text.split(",")}
def report(world, rank, local, of_worker):
    gpu = int(os.environ["CUDA_VISIBLE_DEVICES"].split(",")[local])
    own = os.sched_getaffinity(0)
    print("rank", rank, "of", int(world), "gpu", gpu, own <= near_gpu(gpu), set(of_worker) == own)
"#;
const DATA: &str = r#"import os, torch, report
class Cores(torch.utils.data.Dataset):
    def __len__(self): return 4
    def __getitem__(self, at): return torch.tensor(sorted(os.sched_getaffinity(0)))
loader = torch.utils.data.DataLoader(Cores(), num_workers=1)
"#;
const DDP: &str = r#"import torch.distributed as d
d.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
model(torch.ones(1)).sum().backward()
world = torch.ones(1)
d.all_reduce(world)
report.report(world, d.get_rank(), int(os.environ["LOCAL_RANK"]), next(iter(loader))[0].tolist())
d.barrier()
d.destroy_process_group()
"#;
const LIGHTNING: &str = r#"import lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def training_step(self, batch, at):
        world = self.all_gather(torch.ones(1)).sum()
        report.report(world, self.global_rank, self.local_rank, batch[0].tolist())
        return self.layer(torch.ones(1)).sum()
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
lightning.Trainer(accelerator="cpu", devices=2, num_nodes=2, max_epochs=1, enable_progress_bar=False).fit(Model(), loader)
"#;
const JAX: &str = r#"import os, jax, report
from jax.experimental import multihost_utils
jax.distributed.initialize()
world = multihost_utils.process_allgather(jax.numpy.ones(1)).sum()
report.report(world, jax.process_index(), int(os.environ["JAX_LOCAL_DEVICE_IDS"]), os.sched_getaffinity(0))
"#;

/// A sandbox on the cluster, with the environment `tool` first on its path.
fn with_environment(tool: &str, cluster: &Cluster) -> Option<Sandbox> {
    let bin = tools_dir().join(tool).join("bin");
    let mut sandbox = require(bin.join("python")).then(|| Sandbox::on(cluster))?;
    let path = sandbox.bash("echo $PATH").success().stdout;
    sandbox.env("PATH", format!("{}:{}", bin.display(), path.trim()));
    sandbox.write("report.py", REPORT);
    sandbox.write("train.py", format!("{DATA}{DDP}"));
    Some(sandbox)
}

#[track_caller]
fn assert_one_world(run: &Ended) {
    let expected = [0, 1, 2, 3].map(|rank| format!("{rank} of 4 gpu {} True True", rank % 2));
    assert_eq!(run.lines("rank "), expected, "{}", run.output);
}

#[test]
fn pytorch_forms_one_world_however_it_is_started() {
    let cluster = Cluster::private("");
    let Some(sandbox) = with_environment("torch", &cluster) else { return };
    sandbox.write("lit.py", format!("{DATA}{LIGHTNING}"));
    sandbox.script("go.sh", "set -e\ntorchrun train.py\n");
    sandbox.write("alone.py", LIGHTNING.replace("num_nodes=2, ", ""));
    sortie(&sandbox, &format!("run {ON_TWO_NODES} -- python alone.py"))
        .status(2)
        .says("`num_nodes=2`");
    let commands = [
        "python train.py",
        "torchrun train.py",
        "accelerate launch train.py",
        "./go.sh",
        "python lit.py",
    ];
    for command in commands {
        assert_one_world(&passed(&sandbox, &format!("{ON_TWO_NODES} -- {command}")));
    }
}

#[test]
fn jax_forms_one_world() {
    let Some(sandbox) = with_environment("jax", Cluster::shared()) else { return };
    sandbox.write("train.py", JAX);
    assert_one_world(&passed(&sandbox, &format!("{ON_TWO_NODES} -- python train.py")));
}

#[test]
fn two_jobs_on_one_node_do_not_collide() {
    let cluster = Cluster::private("");
    let Some(sandbox) = with_environment("torch", &cluster) else { return };
    // Each job's store listens until the other job has formed its world too.
    let script = "import os, sys, time, torch, torch.distributed as d\nd.init_process_group('gloo')\n\
                  total = torch.tensor([int(sys.argv[1])])\nd.all_reduce(total)\n\
                  open(f'{sys.argv[2]}/{sys.argv[1]}', 'w')\n\
                  while len(os.listdir(sys.argv[2])) < 2: time.sleep(0.2)\n\
                  print('total', total.item(), os.environ['SLURMD_NODENAME'])\nd.barrier()\n";
    sandbox.write("sum.py", script);
    let meeting = sandbox.path().with_file_name("meeting");
    std::fs::create_dir(&meeting).unwrap();
    let shape = "--partition gpu-a40 --ranks 2 --cores-per-rank 2 --memory 4G --time 5m --allow cpu-only-framework";
    let started = [("python", 1), ("torchrun", 100)].map(|(program, value)| {
        let line = format!("--json run {shape} -- {program} sum.py {value} {}", meeting.display());
        (sandbox.spawn(line.split(' ')), format!("{} g3002", 2 * value))
    });
    for (run, total) in started {
        assert_eq!(Ended::of(run.wait().success()).lines("total"), [&total, &total]);
    }
}

#[test]
fn the_warning_before_the_time_limit_reaches_torchruns_processes() {
    let Some(sandbox) = with_environment("torch", Cluster::shared()) else { return };
    let script = "import os, signal, sys, time\nname = 'saved' + os.environ['RANK']\n\
                  if os.path.exists(name): sys.exit(print('went on'))\n\
                  def save(*_):\n    time.sleep(1)\n    open(name, 'w')\n    sys.exit()\n\
                  signal.signal(signal.SIGUSR1, save)\nprint('ready')\ntime.sleep(280)\n";
    sandbox.write("wait.py", script);
    let job = "command = 'torchrun wait.py'\nranks = 2\ngpus_per_rank = 0\ncheckpoint = 'saved*'\nsignal = 'USR1'";
    sandbox.write("sortie.toml", format!("[job.wait]\n{job}\n"));
    let run = sortie(&sandbox, "run --detach wait").success().json()["runs"][0].take();
    let output = || sandbox.read(format!("{}/job.out", run["dir"].as_str().unwrap()));
    wait_until("both are ready", || output().matches("ready").count() == 2);
    let id = run["scheduler_id"].as_str().unwrap();
    sandbox.run("scancel", ["--batch", "--signal=USR1", id]).success();
    sandbox.sortie(["logs", "-f", "last"]).success();
    assert_eq!(output().matches("went on").count(), 2, "{}", output());
}
