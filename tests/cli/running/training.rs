//! The example `pytorch`, with real PyTorch.

use super::*;
use crate::support::{Cluster, require, tools_dir};

/// Python loads this at its start. It holds the sweep's best point in its first two attempts, once
/// it has written one checkpoint and half of the next, so that the preemption finds it there.
const HOLD: &str = r#"
import os, signal, sys

replace, saves = os.replace, []

def held(partial, whole, **options):
    if str(whole).endswith("last.pt") and "0.01" in sys.argv and "/sweep-" in os.getcwd():
        saves.append(whole)
        if len(saves) == 2 and int(os.environ.get("SLURM_RESTART_COUNT", 0)) < 2:
            os.truncate(partial, 100)
            print("held", flush=True)
            signal.pause()
    replace(partial, whole, **options)

os.replace = held
"#;

#[test]
fn a_training_preempted_twice_gives_the_uninterrupted_answer_and_wins_its_sweep() {
    let programs = tools_dir().join("torch/bin");
    if !require(programs.join("python3")) {
        return;
    }
    let cluster = Cluster::private("");
    let mut sandbox = Sandbox::on(&cluster);
    sandbox.copy_example("pytorch");
    sandbox.stand_in("python3", &format!("exec {}/python3 \"$@\"", programs.display()));
    let hooks = tempfile::tempdir().unwrap();
    std::fs::write(hooks.path().join("sitecustomize.py"), HOLD).unwrap();
    sandbox.env("PYTHONPATH", hooks.path()).env("GLOO_SOCKET_IFNAME", "lo");
    let start =
        |job: &str| sandbox.runs(&format!("run {job} --detach --ranks 2 --gpus-per-rank 0"));

    let on_node = "--partition ckpt --sbatch=--nodelist=g3002";
    let sweep = start(&format!("sweep --vary vars.lr=0.0001,0.01 --repeat 1 {on_node}"));
    sandbox.ended(text(&sweep[0]["id"]));
    for attempt in [1, 2] {
        wait_until("the hold", || output_of(&sweep[1]).matches("held\n").count() == attempt);
        sandbox.bash("srun -p gpu-a40 --exclusive true").success();
        if attempt == 1 {
            // This one trains while Slurm keeps the other waiting.
            start("train");
        }
    }
    let [best, reference] = [text(&sweep[1]["id"]), "train"].map(|it| sandbox.ended(it).remove(0));
    assert_passed(&best);
    assert_passed(&reference);
    assert_eq!((&best["attempt"], &reference["attempt"]), (&3.into(), &1.into()));
    let output = output_of(&best);
    let epochs = output.lines().filter_map(|line| line.strip_prefix("epoch ")?.split(':').next());
    assert_eq!(Vec::from_iter(epochs).join(" "), "1 2 2 3 3 4 5 6 7 8 9 10");
    assert_eq!(best["metrics"]["loss"], reference["metrics"]["loss"]);

    let scores = &sandbox.call("compare sweep --json").success().json()["scores"];
    assert_eq!(scores[0]["name"], "loss");
    assert_eq!(scores[0]["best"]["point"], best["point"]);
    assert_eq!(scores[0]["best"]["runs"], serde_json::json!([best["id"]]));
}
