//! Arrays, signals, requeues, `cancel` and `resume`.

use super::*;

fn states(runs: &[Value]) -> Vec<&str> {
    runs.iter().map(|run| text(&run["state"])).collect()
}

#[test]
fn each_task_of_an_array_is_a_run_and_only_the_failed_ones_are_resumed() {
    for cluster in [Cluster::shared(), Cluster::with_accounting()] {
        let sandbox = on(cluster);
        sandbox.write(
            "job.sh",
            "#!/bin/bash\n#SBATCH --array=2-8:2%3 --mem=100\nn=$SLURM_ARRAY_TASK_ID\n\
             echo $n of $SLURM_ARRAY_TASK_COUNT to $SLURM_ARRAY_TASK_MAX >>starts\n\
             while [ $n = 8 -a ! -e go ]; do sleep 0.1; done\n[ $n = 4 -o $n = 8 -o -e mended ] || srun false\necho done\n",
        );
        let runs = sandbox.runs("run job.sh --detach");
        let array = id(&runs[0]).strip_suffix("_2").unwrap();
        assert_eq!((id(&runs[3]), &runs[3]["point"]["task"]), (&*format!("{array}_8"), &8.into()));
        assert_eq!(states(&sandbox.ended("job-1 job-2 job-3")), ["failed", "passed", "failed"]);
        // The first run holds the files of them all.
        sandbox.call("clean job-1").success().says("keeping 1 run");
        sandbox.write("mended", "");
        sandbox.call("resume --detach").success().says("2 of 4 runs");
        sandbox.write("go", "");
        let again = sandbox.ended("last");
        assert_eq!(states(&again), ["passed"; 4]);
        assert_eq!(id(&again[0]).replace("_2", "_6"), id(&again[2]));
        let mut starts = Vec::from_iter(sandbox.read("starts").lines().map(String::from));
        starts.sort();
        assert_eq!(starts, [2, 2, 4, 6, 6, 8].map(|task| format!("{task} of 4 to 8")));
    }
}

#[test]
fn tasks_are_cancelled_one_by_one_or_from_outside() {
    for cluster in [Cluster::shared(), Cluster::with_accounting()] {
        let sandbox = on(cluster);
        sandbox.write(
            "job.sh",
            "#!/bin/bash\n#SBATCH -a 1-4%1 --mem=100\necho ready\nsleep 600\necho done\n",
        );
        let runs = sandbox.runs("run job.sh --detach");
        wait_for_output(&runs[0], "ready");
        assert_state(&sandbox.one("cancel job-3"), "cancelled", "");
        assert_eq!(states(&sandbox.runs("status")), ["running", "pending", "cancelled", "pending"]);
        sandbox.run("scancel", [id(&runs[3])]).success();
        // The accounts may list it as pending for some seconds more.
        assert_state(&sandbox.ended("job-4")[0], "cancelled", "");
        sandbox.call("clean job-4 --dry-run").success().says("job-4");
        sandbox.run("scancel", [id(&runs[0]).trim_end_matches("_1")]).success();
        assert_eq!(states(&sandbox.ended("last")), ["cancelled"; 4]);
    }
}

#[test]
fn the_script_gets_each_signal_once() {
    let sandbox = on(Cluster::shared());
    sandbox.write(
        "job.sh",
        "#!/bin/bash\ntrap 'echo got USR1' USR1\ntrap 'echo got USR2' USR2\ntrap 'echo got TERM; sleep 1; echo left; exit 0' TERM\n\
         echo ready\nwhile :; do sleep 0.1 & wait; done\n",
    );
    let run = sandbox.one("run job.sh --detach");
    wait_for_output(&run, "ready");
    for (whom, signal) in [("--batch", "USR1"), ("--full", "USR2")] {
        sandbox.run("scancel", [whom, "--signal", signal, id(&run)]).success();
        wait_for_output(&run, signal);
    }
    sandbox.run("scancel", [id(&run)]).success();
    assert_state(&sandbox.ended("last")[0], "cancelled", "");
    let output = sandbox.read(format!("slurm-{}.out", id(&run)));
    let got = Vec::from_iter(output.lines().filter(|line| line.starts_with("got")));
    assert_eq!(got, ["got USR1", "got USR2", "got TERM"], "{output}");
}

#[test]
fn a_script_that_requeues_itself_is_one_run() {
    let sandbox = on(Cluster::shared());
    sandbox.write(
        "job.sh",
        "#!/bin/bash\n#SBATCH --requeue\n# sortie: metric.round = { pattern = 'round (.)', expect = 1, count = 1 }\n\
         echo round ${SLURM_RESTART_COUNT:-0}\n[ -n \"$SLURM_RESTART_COUNT\" ] || { scontrol requeue $SLURM_JOB_ID; sleep 60; }\n",
    );
    let run = sandbox.one("run job.sh");
    assert_passed(&run);
    assert_eq!(run["attempt"], 2);
    assert!(output_of(&run).starts_with("round 0\n"));
}

#[test]
fn a_script_that_submits_itself_goes_on_and_its_jobs_are_named() {
    let sandbox = on(Cluster::shared());
    let ways = [
        "\"$0\"",
        "job.sh",
        "$(scontrol show job $SLURM_JOB_ID | grep -o 'Command=[^ ]*' | cut -d= -f2)",
    ];
    for (number, way) in ways.iter().enumerate() {
        sandbox.write(
            "job.sh",
            format!("#!/bin/bash\n#SBATCH -J chain\necho $1 >>rounds{number}\n[ $1 = 3 ] || next=$(sbatch --parsable {way} $(($1 + 1)))\n"),
        );
        let run = sandbox.one("run job.sh 1");
        assert_passed(&run);
        wait_until("the last round", || sandbox.read(format!("rounds{number}")) == "1\n2\n3\n");
        let next = text(&run["script"]["submitted"][0]);
        sandbox.call("status last").success().says(&format!("sortie status {next}"));
    }
    // A job that someone makes of the run's own `job.sh` leaves the record alone.
    let run = sandbox.one("status last");
    let events = std::fs::read(file_of(&run, "job.events")).unwrap();
    sandbox.bash(&format!("sbatch --wait {} 3", file_of(&run, "job.sh").display())).success();
    assert_eq!(sandbox.read("rounds2"), "1\n2\n3\n3\n");
    assert_eq!(std::fs::read(file_of(&run, "job.events")).unwrap(), events);
}

#[test]
fn a_chain_that_goes_on_is_not_resumed_beside_itself() {
    let sandbox = on(Cluster::shared());
    sandbox.write("job.sh", "#!/bin/bash\nsbatch --hold job.sh\nsrun false\n");
    let run = sandbox.one("run job.sh");
    let next = text(&run["script"]["submitted"][0]);
    sandbox.call("resume").status(2).says(&format!("{next} has not ended"));
    sandbox.call("cancel last").success().says(&format!("`scancel {next}`"));
    sandbox.run("scancel", [next]).success();
}

#[test]
fn resume_submits_the_same_script_in_the_same_way() {
    let mut sandbox = on(Cluster::shared());
    sandbox.write("deck/job.sh", "#!/bin/bash\n#SBATCH --wait\necho \"$1 ${SIZE:-1} $SLURM_JOB_NAME $SLURM_NTASKS\"\nsrun test -e mended\n");
    sandbox.env("SIZE", "8").env("SBATCH_JOB_NAME", "first");
    assert_state(&sandbox.one("run deck/job.sh -n 2 -- deck"), "failed", "test -e mended");
    sandbox.write("mended", "");
    sandbox.write("deck/job.sh", "#!/bin/bash\necho edited\n");
    sandbox
        .env("SIZE", "")
        .env("SBATCH_JOB_NAME", "second")
        .call("resume")
        .status(2)
        .says("`$SIZE`");
    let resumed = sandbox.env("SIZE", "8").call("resume").success().says("job.sh has changed");
    assert_eq!(resumed.stdout, "deck 8 first 2\n");
}

#[test]
fn resume_shows_only_the_runs_that_go_on() {
    let sandbox = on(Cluster::shared());
    sandbox.write(
        "job.sh",
        "#!/bin/bash\n#SBATCH -a 0-1 --mem=100\necho task $SLURM_ARRAY_TASK_ID\n[ $SLURM_ARRAY_TASK_ID = 0 -o -e mended ]\n",
    );
    sandbox.call("run job.sh").status(1);
    sandbox.write("mended", "");
    assert_eq!(sandbox.call("resume").success().says("2 of 2 runs passed").stdout, "task 1\n");
}

#[test]
fn a_script_that_works_beside_itself_cannot_write_in_its_run() {
    let sandbox = on(Cluster::shared());
    sandbox.write("job.sh", "#!/bin/bash\ncd \"$(dirname \"$0\")\"\nls\nstat -c %a .\n");
    assert_eq!(sandbox.call("run job.sh").success().stdout, "slurm_script\n555\n");
    sandbox.call("clean job-1").success();
    assert_eq!(sandbox.runs("status"), [""; 0]);
}

#[test]
fn a_node_that_cannot_start_sortie_runs_the_script_all_the_same() {
    let sandbox = on(Cluster::shared());
    let script = "#!/bin/sh\n#SBATCH --hold\ncp \"$0\" copy\nexit 1\n";
    sandbox.write("job.sh", script);
    let run = sandbox.one("run job.sh --detach");
    sandbox
        .bash(&format!("rm $SORTIE_HOME/store/sortie-*/sortie; scontrol release {}", id(&run)))
        .success();
    assert_state(&sandbox.ended("last")[0], "failed", "");
    assert_eq!(sandbox.read("copy"), script);
}

#[test]
fn inside_a_step_the_script_gets_a_job_of_its_own() {
    let sandbox = on(Cluster::shared());
    sandbox.write("job.sh", "#!/bin/bash\n#SBATCH -n 3 --mem=100\nsrun echo rank\n");
    let outcome =
        sandbox.bash("srun -n 2 --mem-per-cpu=50 sortie run job.sh || :").says("a job of its own");
    assert_eq!(outcome.stdout, "rank\n".repeat(3));
    assert_eq!(states(&sandbox.runs("status")), ["passed"]);
}
