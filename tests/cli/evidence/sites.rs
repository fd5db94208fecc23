use serde_json::Value;

use crate::support::{Cluster, Sandbox};

fn shown(sandbox: &Sandbox, site: &str) -> Value {
    sandbox.call(&format!("site show {site} --json")).success().json()
}

#[test]
fn a_pass_on_the_site_s_own_cluster_validates_it_for_that_user() {
    let sandbox = Sandbox::on(Cluster::shared());
    let name = sandbox.bash("scontrol show config | awk '/^ClusterName/ { print $3 }'").success();
    let profile = |cluster: &str| {
        format!("extends = 'slurm'\nstatus = 'untested'\n[detect]\ncluster_names = ['{cluster}']")
    };
    sandbox.write("sites/campus.toml", profile(name.stdout.trim()));
    sandbox.recipe("name = 'p'\n[job.good]\ncommand = 'true'\n[job.bad]\ncommand = 'false'");
    sandbox.call("run bad").status(1);
    assert_eq!(shown(&sandbox, "campus")["status"], "untested");

    sandbox.call("run good --detach").success();
    sandbox.ended("good");
    let campus = shown(&sandbox, "campus");
    assert_eq!([&campus["status"], &campus["validated"]["run"]], ["tested", "good-2"]);
    let date = &campus["validated"]["date"].as_str().unwrap()[..10];
    for command in ["site show", "site list"] {
        sandbox.call(command).success().says(&format!("tested on {date} by run good-2 of p"));
    }
}

#[test]
fn a_profile_that_is_forced_onto_another_cluster_stays_untested() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.write(
        "far.toml",
        "extends = 'slurm'\nstatus = 'untested'\n[detect]\ncluster_names = ['far']",
    );
    sandbox.call("run --site far.toml -- true").success();
    let far = shown(&sandbox, "far.toml");
    assert_eq!((&far["status"], &far["validated"]), (&"untested".into(), &Value::Null));
}
