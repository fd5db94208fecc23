//! Runs are found from any folder, and `status --all` lists those of all projects.

use crate::running::{assert_passed, text};
use crate::support::{Cluster, Sandbox, wait_until};

#[test]
fn a_run_is_found_from_any_folder_and_an_ambiguous_id_is_never_guessed() {
    let sandbox = Sandbox::new();
    for (project, own) in [("one", "first"), ("two", "second")] {
        let recipe = format!(
            "[job.a]\ncommand = 'echo {project}'\n[job.{own}]\ncommand = 'test -e {{run}}/go'"
        );
        sandbox.write(format!("../{project}/sortie.toml"), recipe);
        sandbox.call(&format!("-C ../{project} run a {own}")).status(1);
    }
    for command in ["status", "logs", "explain", "cancel", "resume", "compare", "report", "path"] {
        sandbox
            .call(&format!("{command} a-1"))
            .status(2)
            .says("ambiguous")
            .says("/one`")
            .says("/two`");
    }
    assert_eq!(sandbox.call("-C ../two logs a-1").success().stdout, "two\n");
    let path = sandbox.call("-C ../one path a").success().stdout;
    assert_eq!(sandbox.call(&format!("logs {path}")).success().stdout, "one\n");
    sandbox.call("status a").status(2).says("unknown run").says("status --all");
    sandbox.call("clean first-2").status(2);

    sandbox.call("explain first-2").success().says("first-2 failed").says("belongs to");
    sandbox.call("compare first-2 second-2").says("first").says("second");
    assert_eq!(
        sandbox.call("report first-2 second-2 -o ../all.md --json").success().json()["runs"],
        2
    );
    sandbox.bash("cd \"$(sortie path first-2)\"; touch go").success();
    assert_passed(&sandbox.one("-C ../two resume first-2"));

    sandbox.bash("mv ../one ../moved; sortie -C ../moved status; rm -r ../two").success();
    let all = sandbox.call("status --all --json").success().json();
    assert_eq!([&all["totals"]["runs"], &all["totals"]["states"]["passed"]], [4, 3]);
    assert!(text(&all["runs"][0]["project"]).ends_with("/moved"), "{all:#}");
    sandbox
        .call("status --all")
        .says("/two (gone)")
        .says("Total in 2 projects: 4 runs (3 passed, 1 failed)");
    // Without the list of checkouts, the folders of runs still tell.
    sandbox.bash("find \"$SORTIE_HOME\" -name checkouts.json -delete").success();
    assert_eq!(sandbox.runs("status --all").len(), 4);
}

#[test]
fn all_projects_take_one_call_and_running_runs_count_in_the_totals() {
    let sandbox = Sandbox::on(Cluster::shared());
    let start = "run --detach --site lumi --account project_465000001 --partition small --cores-per-rank 2 --time 10m";
    let ids = ["one", "two", "three"].map(|project| {
        sandbox.write(format!("../{project}/sortie.toml"), "[job.a]\ncommand = 'sleep 300'");
        text(&sandbox.one(&format!("-C ../{project} {start}"))["scheduler_id"]).to_owned()
    });
    wait_until("the runs to use time", || {
        sandbox.runs("status --all").iter().all(|run| run["seconds"].as_u64() > Some(0))
    });
    let outcome = sandbox.call("status --all --json -v").success();
    assert_eq!(outcome.stderr.matches("`squeue` ended").count(), 1, "{outcome}");
    let all = outcome.json();
    let (runs, totals) = (all["runs"].as_array().unwrap(), &all["totals"]);
    let seconds: f64 = runs.iter().map(|run| run["seconds"].as_f64().unwrap()).sum();
    let most = runs[0]["most_cost"]["amount"].as_f64().unwrap();
    assert!((totals["hours"].as_f64().unwrap() - seconds / 3600.0).abs() < 1e-9, "{all:#}");
    assert!((totals["costs"][0]["amount"].as_f64().unwrap() - most * seconds / 600.0).abs() < 1e-9);
    assert_eq!([&totals["costs"][0]["site"], &totals["costs"][0]["unit"]], ["lumi", "core-hours"]);

    assert_eq!(sandbox.one(&format!("status {}", ids[1]))["id"], "a-1");
    sandbox.call(&format!("cancel {}", ids.join(" "))).success();
    assert!(sandbox.ended(&ids.join(" ")).iter().all(|run| run["state"] == "cancelled"));
}

#[test]
fn a_job_with_the_id_of_another_cluster_s_run_is_not_taken_for_that_run() {
    let clusters = [(); 2].map(|()| Cluster::private(""));
    let mut sandbox = Sandbox::on(&clusters[0]);
    sandbox.write("../one/sortie.toml", "[job.a]\ncommand = 'true'\ncores_per_rank = 1");
    assert_eq!(sandbox.one("-C ../one run")["scheduler_id"], "1");
    sandbox.move_to(&clusters[1]);
    assert_eq!(sandbox.one("status 1")["id"], "a-1");
    sandbox.bash("sleep 1; sbatch -H --wrap true").success();
    assert_eq!(sandbox.one("status 1")["id"], "1");
    sandbox.call("cancel 1").status(2).says("did not submit");
}

#[test]
fn the_tasks_of_a_script_s_array_are_named_as_slurm_names_them() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.script("../one/tasks.sh", "#SBATCH --hold --array=1-4\necho $SLURM_JOB_ID\n");
    let first = sandbox.runs("-C ../one run tasks.sh --detach --note coarse").remove(0);
    let array = text(&first["scheduler_id"]).trim_end_matches("_1");
    for folder in [".", "../one"] {
        assert_eq!(sandbox.runs(&format!("-C {folder} status {array}")).len(), 4);
    }
    assert_eq!(sandbox.runs(&format!("cancel {array}_[3-4]")).len(), 2);
    sandbox.bash(&format!("scontrol release {array}")).success();
    let states = Vec::from_iter(sandbox.ended(array).iter().map(|run| run["state"].clone()));
    assert_eq!(states, ["passed", "passed", "cancelled", "cancelled"]);
    let own_number = sandbox.call(&format!("logs {array}_1")).success().stdout;
    assert_eq!(sandbox.one(&format!("status {own_number}"))["id"], first["id"]);
    sandbox.call("status --all").says("NOTE").says("coarse");
}
