//! `site` and `config`: which site is meant, and people's own profiles and values.

use serde_json::Value;

use crate::support::{Cluster, Sandbox};

const CAMPUS: &str = r#"
description = "Our cluster"
date = 2026-03-01

[node.small]
cores = 16

[partition.batch]
nodes = ["small"]
max_time = "4h"
"#;

fn show(sandbox: &Sandbox, args: &[&str]) -> Value {
    sandbox.sortie([&["site", "show", "--json"], args].concat()).success().json()
}

fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    let found = list.as_array().unwrap().iter().find(|item| item["name"] == name);
    found.unwrap_or_else(|| panic!("no {name} in {list}"))
}

/// With Slurm's commands installed and configured for a cluster of this name.
fn on_cluster_called(name: &str) -> Sandbox {
    let mut sandbox = Sandbox::new();
    let file = sandbox.write("slurm.conf", format!("# ClusterName=old\nclustername = {name}\n"));
    sandbox.env("SLURM_CONF", file);
    sandbox.stand_in("sbatch", "exit 1");
    sandbox.stand_in("scontrol", "echo \"$@\" >> ../asked; echo 'no controller' >&2; exit 1");
    sandbox
}

#[test]
fn slurm_that_is_only_installed_leaves_the_site_local() {
    let sandbox = Sandbox::new();
    sandbox.stand_in("sbatch", "exit 1");
    sandbox.stand_in("scontrol", "exit 1");
    let sites = sandbox.sortie(["site", "list", "--json"]).success().json();
    assert_eq!(named(&sites["sites"], "local")["current"], true);
    for name in ["lumi", "adastra", "delta", "klone", "tillicum", "snellius", "frontier"] {
        let site = show(&sandbox, &[name]);
        assert_eq!((&site["status"], &site["here"]), (&"untested".into(), &false.into()));
        assert!(site["source"].is_string() && site["date"].is_string(), "{name}");
    }
    insta::assert_snapshot!(sandbox.sortie(["site", "show", "Adastra"]).success().stdout);
    sandbox.sortie(["site", "show", "lumy"]).status(2).says("did you mean `lumi`?");
}

#[test]
fn a_cluster_is_recognised_without_asking_its_controller() {
    let sandbox = on_cluster_called("LUMI");
    let listed = sandbox.sortie(["site", "list", "--json"]).success().json();
    assert_eq!(named(&listed["sites"], "lumi")["current"], true);
    assert_eq!(show(&sandbox, &["klone"])["here"], false);
    assert!(!sandbox.path().join("../asked").exists());

    // Where the controller does not answer, the profile stands as it is written.
    let site = sandbox.sortie(["site", "show", "--json"]).success().says("no controller").json();
    assert_eq!((&site["name"], &site["here"]), (&"lumi".into(), &true.into()));
    assert_eq!(named(&site["partitions"], "small-g")["max_nodes"], 4);
}

#[test]
fn an_unknown_cluster_that_does_not_answer_says_so() {
    let outcome = on_cluster_called("campus").sortie(["site", "show", "--json"]);
    assert_eq!(outcome.success().says("no controller").json()["name"], "slurm");
}

#[test]
fn the_generic_site_asks_the_cluster() {
    let site = show(&Sandbox::on(Cluster::shared()), &[]);
    assert_eq!(
        (&site["name"], &site["partitions"][0]["name"]),
        (&"slurm".into(), &"compute".into())
    );
    let whole = named(&site["partitions"], "standard-g");
    assert_eq!((&whole["sharing"], &whole["max_time"]), (&"whole-nodes".into(), &"2d".into()));
    assert_eq!(named(&site["partitions"], "ckpt-all")["preemptible"], true);
    let node = named(&site["node_types"], "nid005001");
    assert_eq!((&node["gpu"], &node["gpus"]), (&"mi250x".into(), &8.into()));
    assert_eq!(
        (&node["cores"], &node["reserved_cores"]),
        (&64.into(), &"0,8,16,24,32,40,48,56".into())
    );
}

#[test]
fn a_profile_with_gaps_takes_the_nodes_from_the_cluster() {
    let site = show(&Sandbox::on(Cluster::shared()), &["klone"]);
    assert_eq!(site["partitions"][0]["name"], "ckpt-all");
    let node = named(&site["node_types"], "g3005");
    assert_eq!((&node["cores"], &node["gpu_memory"]), (&52.into(), &"80G".into()));
}

#[test]
fn profiles_are_laid_over_each_other() {
    let mut sandbox = Sandbox::new();
    let modules = |name| format!("toolchain.cpu.modules = ['...', '{name}']\n");
    let centre = sandbox.write("centre/lumi.toml", modules("centre"));
    sandbox.env("SORTIE_SITES", centre.parent().unwrap());
    sandbox.write(sandbox.sortie_home().join("sites/LUMI.toml"), modules("user"));
    sandbox.write("sortie.toml", "");
    sandbox.write("sites/lumi.toml", format!("\u{feff}extends = 'lumi'\r\n{}", modules("project")));
    sandbox.write(
        "deep/ours.toml",
        format!("extends = 'lumi'\nprefer = ['debug']\n{}", modules("ours")),
    );

    let site = show(&sandbox, &["-C", "deep", "--site", "ours.toml"]);
    assert_eq!((&site["name"], &site["partitions"][0]["name"]), (&"ours".into(), &"debug".into()));
    let loaded = named(&site["toolchains"], "cpu")["modules"].as_array().unwrap();
    assert_eq!(loaded[2..], ["PrgEnv-gnu", "centre", "user", "project", "ours"]);
    assert_eq!(show(&sandbox, &["sites/lumi.toml"])["files"].as_array().unwrap().len(), 4);
}

#[test]
fn a_profile_named_after_its_cluster_is_detected() {
    let sandbox = on_cluster_called("campus");
    sandbox.write(sandbox.sortie_home().join("sites/campus.toml"), CAMPUS);
    let site = show(&sandbox, &[]);
    assert_eq!((&site["name"], &site["date"]), (&"campus".into(), &"2026-03-01".into()));
}

#[test]
fn a_cluster_whose_name_is_unpublished_is_known_by_the_name_of_its_profile() {
    let site = show(&on_cluster_called("adastra"), &[]);
    assert_eq!((&site["name"], &site["here"]), (&"adastra".into(), &true.into()));
}

#[test]
fn a_mistake_in_a_profile_is_shown_at_its_line() {
    let sandbox = Sandbox::new();
    for (right, wrong, line, words) in [
        ("description", "descripton", 2, "did you mean `description`?"),
        ("date = 2026-03-01", "extends = 'campus'", 3, "extends itself"),
        ("date = 2026-03-01", "extends = 'lumy'", 3, "did you mean `lumi`?"),
        ("cores = 16", "cores = 16\nnuma_domains = 3", 7, "must divide its 16 cores"),
        ("cores = 16", "gpu = '2008ti'", 6, "did you mean `2080ti`?"),
        ("[\"small\"]", "['smal']", 9, "did you mean `small`?"),
        ("max_time", "max-time", 10, "did you mean `max_time`?"),
        ("max_time = \"4h\"", "sharing = 'whole-node'", 10, "did you mean `whole-nodes`?"),
        ("max_time = \"4h\"", "toolchain = 'gnu'", 10, "unknown toolchain `gnu`"),
        ("max_time = \"4h\"", "billing = { unit = 'SU', rate = nan }", 10, "0 or more"),
        ("\"4h\"", "'4 fortnights'", 10, "not a time limit"),
    ] {
        sandbox.write("campus.toml", CAMPUS.replace(right, wrong));
        let outcome = sandbox.sortie(["site", "show", "campus.toml"]);
        outcome.status(2).says(words).says(&format!("campus.toml:{line}:"));
    }
}

#[test]
fn a_broken_profile_does_not_hide_the_others() {
    let sandbox = Sandbox::new();
    sandbox.write(sandbox.sortie_home().join("sites/broken.toml"), "[node");
    let listing = sandbox.sortie(["site", "list"]).status(2).says("broken.toml:1:");
    assert!(listing.stdout.contains("frontier"));
    assert_eq!(listing.stderr.matches("not valid TOML").count(), 1);
    assert_eq!(show(&sandbox, &["lumi"])["name"], "lumi");
}

#[test]
fn config_changes_one_value_and_keeps_the_comments() {
    let sandbox = Sandbox::new();
    let file = sandbox.sortie_home().join("config.toml");
    sandbox.write(&file, "\u{feff}# Mine\r\n[sites.lumi]\r\naccount = 'old' # until May\r\n");
    let config = |args: &[&str]| sandbox.sortie([&["config", "--site", "lumi"], args].concat());
    config(&["account", "project_465000002"]).success();
    config(&["set", "partition.dev-g.account", "other"]).success().says("does not look like");
    config(&["store=~/my störe"]).success();
    config(&["shared-stores", "/a", "/b"]).success();
    config(&["unset", "partition.dev-g.account"]).success();
    let text = sandbox.read(&file);
    assert!(
        text.contains("# Mine") && text.contains("\"project_465000002\" # until May"),
        "{text}"
    );
    assert!(!text.contains("dev-g"), "{text}");
    assert_eq!(config(&["account"]).success().stdout, "project_465000002\n");
    assert!(config(&["get", "store"]).success().stdout.ends_with("/home/my störe\n"));
    assert_eq!(config(&["shared_stores"]).success().stdout, "/a\n/b\n");
    sandbox.sortie(["config", "--site", "delta", "account"]).success().says("account is not set");

    config(&["acount", "x"]).status(2).says("did you mean `account`?");
    config(&["account", "a\nb"]).status(2).says("one line");
    config(&["site", "lumy"]).status(2).says("did you mean `lumi`?");
    assert_eq!(sandbox.read(&file), text);
}

#[test]
fn the_default_site_yields_to_the_variable_and_the_flag() {
    let mut sandbox = Sandbox::new();
    sandbox.write("campus.toml", CAMPUS);
    sandbox.write("elsewhere/empty", "");
    sandbox.sortie(["config", "site", "campus.toml"]).success();
    assert_eq!(show(&sandbox, &["-C", "elsewhere"])["name"], "campus");
    sandbox.env("SORTIE_SITE", "delta");
    assert_eq!(show(&sandbox, &[])["name"], "delta");
    assert_eq!(show(&sandbox, &["--site", "klone"])["name"], "klone");
}

#[test]
fn a_mistake_in_the_configuration_is_shown_at_its_line() {
    let sandbox = Sandbox::new();
    sandbox.write(sandbox.sortie_home().join("config.toml"), "[sites.lumi]\nstroe = '/x'\n");
    sandbox.sortie(["config"]).status(2).says("config.toml:2:").says("did you mean `store`?");
}

#[test]
fn slurm_accepts_the_derived_requests() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.write("sortie.toml", "name = 'shapes'\n[job.only]\ncommand = 'true'\n");
    for flags in [
        "--site slurm",
        "--site slurm --nodes 2 --ranks 7",
        "--site slurm --gpu a40,l40 --partition ckpt-all",
        "--site lumi",
        "--site lumi --nodes 2",
        "--site lumi --nodes 2 --gpus-per-rank 0",
        "--site klone --nodes 2",
        "--site klone --gpu rtx6000",
    ] {
        let script = format!(
            "set -eo pipefail
             sortie run --dry-run --account ours {flags} > job.sh
             grep -q '^#SBATCH --ntasks=' job.sh
             sbatch --test-only job.sh"
        );
        sandbox.bash(&script).success().says("to start at");
    }
}
