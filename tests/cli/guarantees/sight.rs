//! A project keeps its runs in view wherever it moves, and a copy of a run leaves the original alone.

use super::*;
use crate::running::{assert_state, text};
use crate::support::Cluster;

fn ids(sandbox: &Sandbox, folder: &str) -> Vec<String> {
    let runs = sandbox.runs(&format!("-C {folder} status"));
    runs.iter().map(|run| text(&run["id"]).to_owned()).collect()
}

#[test]
fn a_moved_checkout_keeps_its_runs_and_a_copy_does_not_take_them() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.write(
        "../first/sortie.toml",
        format!("[defaults]\ncores_per_rank = 1\n{}", sandbox.gate()),
    );
    sandbox.bash("cd ..; sortie -C first run --detach; cp -a first copy; mv first second; echo >>second/sortie.toml").success();
    assert_eq!(ids(&sandbox, "../second"), ["gate-1"]);
    assert_eq!(ids(&sandbox, "../copy"), [""; 0]);
    // A move to another file system copies the files, and a new clone may take the old place.
    sandbox.bash("cd ..; cp -a second third; rm -r second; cp -r third first; sortie -C third run --detach").success();
    assert_eq!(ids(&sandbox, "../third"), ["gate-1", "gate-2"]);
    assert_eq!(ids(&sandbox, "../first"), [""; 0]);
    let cancelled = sandbox.runs("-C ../third cancel --all");
    assert_eq!(cancelled.len(), 2);
}

#[test]
fn runs_stay_in_view_when_another_folder_is_configured() {
    let sandbox = Sandbox::new();
    sandbox.recipe("[job.a]\ncommand = 'true'");
    for folder in ["one", "two", "three"] {
        sandbox.bash(&format!("sortie config runs \"$PWD/../{folder}\"; sortie config store \"$PWD/../{folder}.store\"; sortie run")).success();
    }
    assert_eq!(ids(&sandbox, "."), ["a-1", "a-2", "a-3"]);
}

#[test]
fn the_unfinished_runs_of_a_deleted_checkout_are_mentioned() {
    let sandbox = Sandbox::new();
    sandbox.write("../gone/sortie.toml", sandbox.gate());
    sandbox.bash("sortie -C ../gone run --detach; rm -r ../gone").success();
    sandbox.call("status").says("gone is gone, and has 1 unfinished run");
    sandbox.call("status --all").says("gone (gone)").says("gate-1");
    sandbox.call("cancel gate-1").success().says("Cancelled");
}

#[test]
fn a_copy_of_a_run_never_writes_in_the_original() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.write("deck", "deck\n");
    sandbox.recipe(
        "[defaults]\ncores_per_rank = 1\ninputs = 'deck'\n[job.free]\ncommand = \"bash -c 'cat deck >>out; false'\"\n\
         [job.tied]\ncommand = \"bash -c 'cat deck >>{run}/out'\"",
    );
    let runs = sandbox.runs("run free tied");
    let state =
        format!("cd {}/..; find free-1 tied-2 -printf '%p %s %T@\\n'", text(&runs[0]["dir"]));
    let before = sandbox.bash(&state).success().stdout;
    for (run, printed) in runs.iter().zip(["deck\ndeck\n", "deck\n"]) {
        let again = format!(
            "rm -rf ../copy; cp -a {} ../copy; cd ../copy; sbatch --wait job.sh >/dev/null || :; cat out",
            text(&run["dir"])
        );
        assert_eq!(sandbox.bash(&again).stdout, printed);
    }
    assert_eq!(sandbox.bash(&state).stdout, before);

    sandbox.bash(&format!("cp -a {0} {0}-copy", text(&runs[0]["dir"]))).success();
    assert_eq!(ids(&sandbox, "."), ["free-1", "tied-2"]);
    assert_state(&sandbox.one("resume free"), "failed", "exit status 1");
    assert_eq!(sandbox.read(format!("{}-copy/out", text(&runs[0]["dir"]))), "deck\n");
    sandbox.call("clean free").success();
    sandbox.call("resume free").status(2).says("copied or moved");
}
