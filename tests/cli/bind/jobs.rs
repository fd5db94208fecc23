//! The binding of a recipe's jobs: `run`, the `bind` key and `script`.

use serde_json::json;

use super::{AMD, Node};
use crate::support::{Cluster, Sandbox, require};

/// The launch of the command in a job script, without the path of sortie's copy.
fn launch(script: &str) -> String {
    let mut lines = script.split("# The command.\n").nth(1).unwrap().lines();
    let line = lines.find(|line| line.contains("srun")).unwrap();
    regex::Regex::new(r"\S+/sortie ").unwrap().replace(line, "sortie ").into_owned()
}

#[test]
fn a_run_is_bound_and_its_placement_recorded() {
    if !require("mpiexec") {
        return;
    }
    let node = Node::with_gpus(AMD);
    let [a, b] = node.cpus;
    let recipe = format!(
        "name = 'p'\n[job.j]\ncommand = './show OMP_PROC_BIND'\nranks = 2\ncores_per_rank = 1\n\
         gpus_per_rank = 0\nvary.bind = ['auto', ['{b}', {a}], 'none']\n"
    );
    node.sandbox.write("sortie.toml", recipe);
    let (shown, talk) = node.run("sortie run --json >runs; jq -r '.runs[].dir' runs | while read -r dir; do sort $dir/job.out; done");
    let mut shown: Vec<&str> = shown.split("; ").collect();
    shown.sort_unstable();
    assert_eq!(shown, ["A unset", "A unset", "AB unset", "AB unset", "B unset", "B unset"]);
    assert_eq!(talk.matches("its placement was faulty (shared-core)").count(), 1, "{talk}");

    let runs: serde_json::Value = serde_json::from_str(&node.sandbox.read("runs")).unwrap();
    let seen = |run: &serde_json::Value| {
        json!([
            run["state"],
            run["placement"]["verdict"],
            run["placement"]["nodes"][0]["ranks"][0]["cpus"]
        ])
    };
    assert_eq!(seen(&runs["runs"][0]), json!(["passed", "fine", a.to_string()]));
    assert_eq!(seen(&runs["runs"][1]), json!(["passed", "fine", b.to_string()]));
    assert_eq!(runs["runs"][2]["state"], "passed");
    node.sandbox.sortie(["status", "j-3"]).success().says("ranks 0, 1 share CPUs");
}

#[test]
fn a_failed_probe_or_a_simulated_node_leaves_the_verdict_alone() {
    let local = Sandbox::new();
    local.stand_in("timeout", "exit 124");
    let run = local.sortie(["run", "--json", "--", "true"]).success().json();
    assert_eq!(
        json!([run["runs"][0]["state"], run["runs"][0]["placement"]]),
        json!(["passed", null])
    );

    let sandbox = Sandbox::on(Cluster::shared());
    let options = "--partition small-g --ranks 2 --cores-per-rank 20 --vary bind=auto,slurm";
    let runs = sandbox.bash(&format!("sortie run --json {options} -- echo ran")).success().json();
    for run in runs["runs"].as_array().unwrap() {
        assert_eq!(
            json!([run["state"], run["placement"]["verdict"]]),
            json!(["passed", "unknown"])
        );
        let output = sandbox.read(format!("{}/job.out", run["dir"].as_str().unwrap()));
        let own: Vec<_> = output.lines().filter(|line| !line.starts_with("srun:")).collect();
        assert_eq!(own, ["ran", "ran"]);
    }
}

#[test]
fn the_bind_key_decides_the_launch() {
    let sandbox = Sandbox::new();
    let dry_run = |keys: &str| {
        sandbox.write("sortie.toml", format!("name = 'p'\n[job.j]\ncommand = 'true'\n{keys}\n"));
        sandbox.sortie(["run", "--dry-run", "--site", "lumi"])
    };
    let keys = [
        "nodes = 1",
        "ranks = 2\nexclusive = true",
        "ranks = 2\nbind = 'Slurm'",
        "ranks = 2\nbind = 'none'",
    ];
    insta::assert_snapshot!(keys.map(|keys| launch(&dry_run(keys).success().stdout)).join("\n"));
    let swapped = "nodes = 1\nbind = '41-47 57-63 17-23 25-31 1-7 9-15 33-39 49-55'";
    dry_run(swapped).success().says("ranks 0, 7 run in another NUMA domain").says("sortie.toml:5");
    dry_run("nodes = 1\nbind = ['1-7']").status(2).says("1 of the 8 ranks");
    dry_run("bind = 'atuo'").status(2).says("`auto`");
    dry_run("bind = ['7-1']").status(2).says("not a list of CPUs");
}

#[test]
fn a_script_has_the_masks_where_they_hold_and_passes_the_checks() {
    let sandbox = Sandbox::new();
    for (options, expected) in [
        (
            "--site lumi --nodes 2",
            "mask_cpu:0xfe000000000000,0xfe00000000000000,0xfe0000,0xfe000000,0xfe,",
        ),
        (
            "--site adastra --nodes 1 --gpus-per-rank 2",
            "mask_cpu:0xffff000000000000,0xffff0000,0xffff,",
        ),
        ("--site lumi --ranks 2", "no CPU masks: binding is left to Slurm"),
        ("--site snellius --nodes 1", "does not give the layout"),
    ] {
        sandbox.bash(&format!("sortie script {options} --account a -- ./solver >job.sh")).success();
        assert!(sandbox.read("job.sh").contains(expected), "{}", sandbox.read("job.sh"));
        sandbox
            .sortie(["check", "--strict", "--site", options.split(' ').nth(1).unwrap(), "job.sh"])
            .success();
        if require("shellcheck") {
            sandbox.run("shellcheck", ["job.sh"]).success();
        }
    }
}

#[test]
fn a_script_runs_on_slurm_without_sortie() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.write("deck.in", "ranks {ranks}, it's $HOME\n");
    sandbox.script("solver", r#"echo "$SLURM_PROCID has $ROCR_VISIBLE_DEVICES: $(cat "$1")""#);
    sandbox.write(
        "sortie.toml",
        "name = 'p'\n[job.j]\ncommand = './solver deck.in'\ntemplates = ['deck.in']\npartition = 'small-g'\n\
         gpus_per_node = 2\ncores_per_rank = 1\nvary.ranks = [2, 4]\nafter = 'echo done >result'\n",
    );
    sandbox.sortie(["script"]).status(2).says("--vary ranks=2");
    let submit = "PATH=$(dirname \"$(command -v sbatch)\"):/usr/bin sbatch --quiet --wait --output=out job.sh";
    let printed =
        sandbox.bash(&format!("sortie script --ranks 4 >job.sh; {submit}; sort out")).success();
    let gpus: Vec<&str> = printed
        .stdout
        .lines()
        .filter_map(|line| line.strip_suffix(": ranks 4, it's $HOME")?.split(' ').nth(2))
        .collect();
    assert!(
        matches!(gpus[..], [a, b, c, d] if a == b && c == d && a != c && !a.contains(',')),
        "{printed}"
    );
    assert_eq!(sandbox.read("j.run/result"), "done\n");
    assert!(sandbox.read("deck.in").contains("{ranks}"));
}

#[test]
fn ranks_that_slurm_could_not_start_do_not_pass() {
    let sandbox = Sandbox::on(Cluster::shared());
    // With no folder for PMIx the launch fails, and Slurm 22.05's srun still exits with 0.
    sandbox.write(
        "sortie.toml",
        "name = 'p'\n[toolchain.default]\nlauncher = ['srun', '--mpi=pmix']\n\
         [job.j]\ncommand = 'true'\nranks = 2\nenv.SLURM_PMIX_TMPDIR = '/proc/none'\n",
    );
    assert_eq!(sandbox.sortie(["run", "--json"]).status(1).json()["runs"][0]["state"], "failed");
}
