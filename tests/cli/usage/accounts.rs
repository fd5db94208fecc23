//! What `status` takes from Slurm's accounts for a job that has no samples.

use serde_json::{Value, json};

use crate::running::{file_of, text};
use crate::support::{Cluster, Sandbox, wait_until};

/// Computes, and holds 100 MB until Slurm has seen it.
const HOLD: &str = "block=$(head -c 100000000 /dev/zero | tr '\\0' x)
    until sstat -nP -j $SLURM_JOB_ID.$SLURM_STEP_ID -o MaxRSS | grep -Eq '^([0-9]{6,}K|[0-9]{3,}(\\.[0-9]+)?M)'; do sleep 0.2; done
    sleep 2";

fn keys(object: &Value) -> Vec<&String> {
    object.as_object().unwrap().keys().collect()
}

#[test]
fn a_foreign_job_and_a_run_without_samples_show_what_the_accounts_have() {
    let mut sandbox = Sandbox::on(Cluster::with_accounting());
    sandbox.env("SORTIE_SAMPLE", "off").script("hold", HOLD);
    let sbatch = "sbatch --parsable --acctg-freq=task=1 --mem=500M -o /dev/null --wrap 'srun hold'";
    let foreign = sandbox.bash(sbatch).success().stdout.trim().to_owned();
    let run = sandbox.one("run --detach --memory 500M --sbatch=--acctg-freq=task=1 -- ./hold");
    for id in [&foreign, text(&run["scheduler_id"])] {
        let listed = || sandbox.run("sacct", ["-nPj", id, "-o", "State"]).stdout;
        let is_over = |states: String| {
            states.lines().count() > 2 && states.lines().all(|state| state == "COMPLETED")
        };
        wait_until("the accounts have its end", || is_over(listed()));
    }
    for name in [&foreign, text(&run["id"])] {
        let shown = sandbox.one(&format!("status {name}"));
        let usage = &shown["usage"];
        assert_eq!(keys(usage), keys(&run["usage"]));
        assert!(usage["peak_memory"].as_u64() > Some(90 << 20), "{shown:#}");
        assert!(usage["cpu_percent"].as_f64() > Some(0.0) && usage["queue_seconds"].is_u64());
        assert_eq!(usage["memory_limit"], 500 << 20);
        assert!(usage["energy_joules"].is_null() && usage["sampled_seconds"].is_null());
        assert_eq!(shown["findings"], json!([]));
        sandbox.call(&format!("status {name}")).success().says("of CPU time").says("of 500M");
    }
    // Another job that has got the run's id lends it nothing, whether it is newer or has another name.
    let record: Value =
        serde_json::from_slice(&std::fs::read(file_of(&run, "run.json")).unwrap()).unwrap();
    let renamed = format!("s/|{}|/|other|/g", text(&record["scheduler_name"]));
    for edit in ["s/|[12][0-9]\\{9\\}|/|4000000000|/g", &renamed] {
        sandbox.stand_in("sacct", &format!("/usr/bin/sacct \"$@\" | sed '{edit}'"));
        assert_eq!(sandbox.one("status last")["usage"]["cpu_seconds"], Value::Null, "{edit}");
    }
}
