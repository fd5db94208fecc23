use serde_json::{Value, json};

use super::project;
use crate::running::text;
use crate::support::Sandbox;

const TIME: &str = "metric.time = { pattern = 'time = (\\S+)', unit = 's', better = 'lower' }\n";
const ENERGY: &str = "metric.energy = { pattern = 'energy = (\\S+)', rtol = 1e-6 }\n";

fn column(rows: &Value, pointer: &str) -> Value {
    let rows = rows["configurations"].as_array().unwrap().iter();
    rows.map(|row| row.pointer(pointer).cloned().unwrap_or_default()).collect()
}

fn timing(sandbox: &Sandbox, words: &str) -> Value {
    sandbox.call(&format!("compare --json {words}")).success().json()["timings"][0].clone()
}

#[test]
fn repeats_tell_a_difference_from_noise_and_a_failed_run_is_no_timing() {
    let sandbox = project(
        "((n == 13)) && { echo time = 1; exit 3; }\necho time = $(($1 + n * 7 % 5))",
        &format!(
            "command = './program {{vars.t}}'\nvary.vars.t = [100, 101, 80]\nrepeat = 5\n{TIME}"
        ),
    );
    sandbox.call("run j").status(1);
    let time = timing(&sandbox, "j");
    assert_eq!(column(&time, "/verdict"), json!([null, "no clear difference", "faster"]));
    assert_eq!(column(&time, "/lowest"), json!([100.0, 101.0, 80.0]));
    assert_eq!(time["configurations"][1]["samples"].as_array().unwrap().len(), 4);
    sandbox.call("compare j").success().says("not j-14 (failed)").says("80 to 84");
    sandbox.call("compare j-1 j-3").success().says("only one run").says("cannot tell from one run");
    sandbox.call("compare j-1 j-14").status(1);
}

#[test]
fn strong_and_weak_scaling_are_told_apart() {
    let sandbox = project("echo time = $(($1 * 96 / $2 + 4))", "");
    sandbox.recipe(&format!(
        "name = 'p'\n[defaults]\nlaunch = false\ncores_per_rank = 1\n\
         command = './program {{vars.n}} {{ranks}}'\n{TIME}\
         [job.strong]\nscaling = 'strong'\nvars.n = 1\nvary.ranks = [2, 1]\n\
         [job.weak]\nscaling = 'weak'\ncases = [{{ ranks = 1, vars.n = 1 }}, {{ ranks = 2, vars.n = 2 }}]"
    ));
    sandbox.call("run strong weak").success();
    let strong = timing(&sandbox, "strong");
    assert_eq!(column(&strong, "/scaling/speedup"), json!([100.0 / 52.0, 1.0]));
    assert_eq!(column(&strong, "/scaling/efficiency"), json!([50.0 / 52.0, 1.0]));
    let weak = timing(&sandbox, "weak");
    assert_eq!(column(&weak, "/scaling/kind"), json!(["weak", "weak"]));
    assert_eq!(column(&weak, "/scaling/efficiency"), json!([1.0, 1.0]));
    let told = timing(&sandbox, "weak --scaling strong");
    assert_eq!(column(&told, "/scaling/efficiency"), json!([1.0, 0.5]));
}

#[test]
fn values_must_agree_only_where_the_problem_is_the_same() {
    let sandbox = project("echo energy = $1", &format!("command = './program'\n{ENERGY}"));
    for value in ["1.0", "1.0000005", "1.00001", "NaN", "NaN"] {
        sandbox.call(&format!("run j -- {value}"));
    }
    sandbox.call("compare j-1 j-2").success().says("within tolerance").says("elapsed");
    sandbox.call("compare j-1 j-3").status(1).says("outside tolerance").says("./program 1.00001");
    let values = &sandbox.call("compare --json j~1 j").status(1).json()["values"];
    assert_eq!(values[0]["verdict"], "differs");
    sandbox.call("compare j~5").status(2).says("has been run 5 times");

    sandbox.call("run j --vary vars.n=1,2 -- {vars.n}").success();
    sandbox.call("compare last").success().says("differs with the point");
    sandbox.call("compare j-6 j-7").status(1);
}

#[test]
fn a_copy_from_another_cluster_is_compared_without_its_scheduler() {
    let sandbox = project("echo energy = 2.5", &format!("command = './program {{run}}'\n{ENERGY}"));
    sandbox
        .bash("git init -q; git add .; git -c user.name=a -c user.email=a@b commit -qm one")
        .success();
    let dir = text(&sandbox.one("run j")["dir"]).to_owned();
    sandbox
        .bash(&format!(
            "mkdir far; for n in 1 2 3; do cp -r {dir} far/j-$n; done; echo ' # more' >>program"
        ))
        .success();
    let mut record: Value = serde_json::from_str(&sandbox.read("far/j-1/run.json")).unwrap();
    for (key, value) in [
        ("site", json!("lumi")),
        ("modules", json!(["rocm/6.3.4"])),
        ("libraries", json!({ "libmpi.so": "/opt/cray/libmpi.so" })),
        ("packages", json!([{ "name": "p", "prefix": "/s/p-1", "options": { "FAST": true } }])),
        ("state", json!("running")),
        ("alone", Value::Null),
        ("metrics", json!({})),
    ] {
        record[key] = value;
    }
    record["request"]["gpu_models"] = json!(["mi250x"]);
    record["request"]["gpus_per_node"] = json!(1);
    sandbox.write("far/j-1/run.json", record.to_string());
    sandbox.write("far/j-2/run.json", "{\"format\": 1, \"id\"");
    sandbox.write("far/j-3/run.json", "{\"format\": 9}");
    sandbox.call("run j").success();

    let outcome = sandbox.call("compare j far --json").success();
    let comparison = outcome.says("j-2/run.json is damaged").says("format 9 is newer").json();
    assert_eq!(column(&comparison, "/runs/0/state"), json!(["passed", "passed"]));
    assert_eq!(comparison["values"][0]["verdict"], "identical");
    let changes = comparison["changes"].as_array().unwrap();
    let changed: Vec<&str> = changes.iter().map(|change| text(&change["what"])).collect();
    for what in [
        "site",
        "uncommitted changes",
        "module rocm",
        "library libmpi.so",
        "GPU model",
        "option FAST of p",
    ] {
        assert!(changed.contains(&what), "{what} is not in {changed:?}");
    }
    assert!(!changed.contains(&"command") && !changed.contains(&"commit"), "{changed:?}");
    assert_eq!(sandbox.read("far/j-1/run.json"), record.to_string());

    record["scheduler"] = json!("slurm");
    sandbox.write("far/j-1/run.json", record.to_string());
    for client in ["squeue", "sacct", "scontrol"] {
        sandbox.stand_in(client, "touch asked");
    }
    sandbox.call("compare j far/j-1/run.json").success().says("(running)");
    assert!(!sandbox.path().join("asked").exists());
    sandbox.call("compare j far/j-2").status(2).says("damaged").says("2.5");
    sandbox.call("compare j far/none").status(2).says("there is no folder");
}

#[test]
fn text_in_csv_is_never_a_formula() {
    let sandbox = project(
        "echo 'word = =1+1,\"x\"'; echo energy = -2.5",
        &format!("command = './program'\nmetric.'@word'.pattern = 'word = (.*)'\n{ENERGY}"),
    );
    sandbox.call("run j --repeat 2").success();
    let printed = sandbox.call("compare j --csv --output side.csv").success().stdout;
    assert_eq!(printed, sandbox.read("side.csv"));
    sandbox.call("report --output runs.csv").success();
    for table in [printed.clone(), sandbox.read("runs.csv")] {
        let rows = csv::Reader::from_reader(table.as_bytes()).into_records();
        let cells: Vec<String> =
            rows.flat_map(|row| Vec::from_iter(row.unwrap().iter().map(String::from))).collect();
        assert!(cells.contains(&"'=1+1,\"x\"".into()) && cells.contains(&"-2.5".into()), "{table}");
    }
    assert!(printed.contains(",'@word,"));
    sandbox.call("compare j --output side.html").status(2).says("sortie report");
}
