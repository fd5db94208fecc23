//! A recipe's jobs: `check JOB`, and `run` checking first.

use serde_json::Value;

use super::check;
use crate::support::{Cluster, Sandbox, require};

fn rules(document: &Value) -> Vec<String> {
    let findings =
        document["findings"].as_array().unwrap().iter().filter(|it| it["severity"] != "note");
    findings.map(|it| format!("{} {}", it["rule"].as_str().unwrap(), it["line"])).collect()
}

#[test]
fn findings_are_shown_in_the_recipe() {
    let sandbox = Sandbox::new();
    let recipe = "\
name = 'demo'
[job.fine]
command = 'solver'
[job.crowded]
command = 'solver'
nodes = 1
env.OMP_NUM_THREADS = 9
[job.long]
command = 'solver'
partition = 'dev-g'
time = '4h'
[job.swapped]
command = 'solver'
nodes = 1
bind = ['41-47', '57-63', '17-23', '25-31', '0-7', '9-15', '33-39', '49-55']
[job.by-slurm]
command = 'solver'
nodes = 1
bind = 'slurm'
[job.pasted]
command = 'solver'
before = '''
mkdir out
convert \u{2013}fast input
'''
";
    sandbox.write("sortie.toml", recipe);
    sandbox
        .sortie(["check", "fine", "--site", "lumi"])
        .success()
        .says("job fine on lumi: no problems found");
    let all = sandbox.sortie(["check", "--site", "lumi", "--json"]).status(1).json();
    assert_eq!(
        rules(&all),
        [
            "shared-core 7",
            "over-limit 10",
            "reserved-core 15",
            "far-gpu 15",
            "typographic-character 24"
        ]
    );
    sandbox.sortie(["check", "crouded", "--site", "lumi"]).status(2).says("did you mean `crowded`");
    let rehearse = ["run", "crowded", "--dry-run", "--site", "lumi"];
    sandbox.sortie(rehearse).success().says("warning[shared-core]");
    sandbox.sortie(rehearse.iter().chain(&["--strict"])).status(1);
}

#[test]
fn a_program_for_another_gpu_is_stopped_before_sbatch() {
    if !require("hipcc") {
        return;
    }
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.write(
        "app.hip",
        "#include <hip/hip_runtime.h>\n__global__ void step() {}\nint main() {}\n",
    );
    sandbox.bash("hipcc --offload-arch=gfx908 -o app app.hip").success();
    sandbox
        .stand_in("sbatch", "echo \"$@\" >> \"$HOME/sbatch\"; PATH=${PATH#*:} exec sbatch \"$@\"");
    let recipe =
        "name = 'demo'\n[job.go]\ncommand = './app'\npartition = 'small-g'\ngpus_per_rank = 1\n";
    sandbox.write("sortie.toml", recipe);
    let stopped =
        sandbox.sortie(["run", "--json"]).status(1).says("gfx908").says("--allow wrong-gpu-arch");
    assert_eq!(rules(&stopped.json()), ["wrong-gpu-arch 4"]);
    sandbox.bash("test ! -e ~/sbatch").success();

    sandbox.sortie(["run", "--allow", "wrong-gpu-arch"]).success();
    sandbox.bash("test -e ~/sbatch").success();
    sandbox.write("sortie.toml", format!("{recipe}allow = ['wrong-gpu-arch']\n"));
    sandbox.sortie(["run", "--dry-run"]).success();
    sandbox.write("sortie.toml", format!("{recipe}allow = ['wrong-gpu']\n"));
    sandbox.sortie(["run", "--dry-run"]).status(2).says("sortie.toml:6");
}

#[test]
fn another_module_or_library_than_the_builds_is_drift() {
    let sandbox = Sandbox::on(Cluster::shared());
    let libraries = "for folder in old new; do mkdir ~/$folder; gcc -x c -shared -o ~/$folder/libsolver.so /dev/null; done";
    sandbox.bash(libraries).success();
    sandbox.write("app.c", "int main() {}\n");
    let recipe = r#"name = 'demo'
[toolchain.default]
modules = ['cuda/12.4.1']
env.LD_LIBRARY_PATH = '$HOME/old'
[build]
system = 'script'
script = 'mkdir -p {prefix}/bin; gcc -Wl,--no-as-needed -o {prefix}/bin/app app.c -L$HOME/old -lsolver'
[job.same]
command = 'app'
[job.module]
command = 'app'
modules = ['cuda/12.9.1']
[job.library]
command = 'app'
env.LD_LIBRARY_PATH = '$HOME/new'
"#;
    sandbox.write("sortie.toml", recipe);
    let built = sandbox.sortie(["build", "--json"]).success().json();
    let all = sandbox.sortie(["check", "--json"]).success().json();
    assert_eq!(rules(&all), ["environment-drift 12", "environment-drift 15"], "{all:#}");

    let prefix = built["packages"][0]["prefix"].as_str().unwrap();
    let script = |version| {
        format!(
            "#SBATCH -n1\nmodule load cuda/{version}\nexport LD_LIBRARY_PATH=~/old\nsrun {prefix}/bin/app\n"
        )
    };
    check(&sandbox, "slurm", &script("12.4.1")).is(&[]);
    check(&sandbox, "slurm", &script("12.9.1")).is(&["warning environment-drift 5"]);
}

#[test]
fn what_run_and_script_write_passes() {
    let sandbox = Sandbox::new();
    let recipe = "name = 'demo'\n[job.go]\ncommand = 'solver --rank $SLURM_PROCID'\nneeds = ['mpi']\nbefore = 'mkdir out'\n";
    sandbox.write("sortie.toml", recipe);
    let shapes = [
        "",
        "--nodes 2",
        "--ranks 3",
        "--nodes 1 --ranks-per-node 2",
        "--nodes 1 --ranks-per-node 16",
        "--ranks 4 --gpus-per-rank 0",
        "--ranks 2 --gpus-per-rank 2",
        "--nodes 1 --cores-per-rank 2",
    ];
    for site in ["lumi", "adastra", "delta", "frontier", "klone", "snellius", "tillicum"] {
        let mut arguments = ["check", "--strict", "--site", site].map(String::from).to_vec();
        for (number, shape) in shapes.iter().enumerate() {
            for command in ["run --dry-run --strict", "script"] {
                let line = format!("{command} --site {site} --account a {shape}");
                let name = format!("{site}-{number}-{}.sh", &command[..3]);
                sandbox.write(&name, sandbox.sortie(line.split_whitespace()).success().stdout);
                arguments.push(name);
            }
        }
        sandbox.sortie(arguments).success();
    }
}

#[test]
fn ranks_that_cannot_meet_are_found_in_a_recipe_and_stop_a_script() {
    let sandbox = Sandbox::new();
    let recipe = "\
name = 'demo'
[job.fine]
command = 'torchrun fit.py'
nodes = 2
[job.apart]
command = 'python3 fit.py'
nodes = 2
env.MASTER_ADDR = 'localhost'
env.NCCL_SOCKET_NAME = 'hsn0'
";
    sandbox.write("sortie.toml", recipe);
    sandbox.write("fit.py", "import torch\ntorch.distributed.init_process_group()\n");
    let all = sandbox.sortie(["check", "--site", "lumi", "--json"]).status(1).json();
    assert_eq!(rules(&all), ["wrong-rendezvous 8", "misspelt-variable 9"]);

    let sandbox = Sandbox::on(Cluster::shared());
    let script = "#!/bin/bash\n#SBATCH -N2\nsrun torchrun --standalone fit.py\n";
    sandbox.write("job.sh", script);
    sandbox.sortie(["run", "job.sh"]).says("wrong-rendezvous").says("nothing was started");
}
