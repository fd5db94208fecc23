//! `site learn`, on real Slurm.

use toml::{Table, Value};

use crate::support::{Cluster, Sandbox, repository};

fn learnt(sandbox: &Sandbox) -> (Table, String) {
    let text = sandbox.read(sandbox.sortie_home().join("sites/testbed.toml"));
    (text.parse().unwrap(), text)
}

/// The `Key=Value` words of each line of the cluster's `slurm.conf` that starts with `key`.
fn configured(key: &str) -> Vec<Table> {
    let conf = std::fs::read_to_string(repository().join("dev/test-cluster/slurm.conf")).unwrap();
    let pairs = |line: &str| {
        let pairs = line.split(' ').filter_map(|word| word.split_once('='));
        pairs.map(|(key, value)| (key.to_owned(), value.into())).collect()
    };
    conf.lines().filter(|line| line.starts_with(key)).map(pairs).collect()
}

#[test]
fn what_is_learnt_matches_slurm_conf_and_runs_with_no_editing() {
    let cluster = Cluster::private("");
    let sandbox = Sandbox::on(&cluster);
    sandbox.bash("scontrol update nodename=g3003 state=drain reason=test").success();
    let said = sandbox.bash("module load mpich; sortie site learn --wait 12s").success();
    said.says("the layout of the p100 nodes is unknown").says("keeps no accounting");
    assert_eq!(sandbox.bash("squeue -h -t pending").success().stdout, "");

    let (profile, text) = learnt(&sandbox);
    let partitions = profile["partition"].as_table().unwrap();
    // `dev/cluster` adds the partition `real` to those of the file.
    assert_eq!(partitions.len(), configured("PartitionName").len() + 1);
    for conf in configured("PartitionName") {
        let own = &partitions[conf["PartitionName"].as_str().unwrap()];
        let time = conf.get("MaxTime").map(|time| match time.as_str().unwrap() {
            "30" => "30m".into(),
            "3:00:00" => "3h".into(),
            days => Value::from(days.replace("-0", "d")),
        });
        assert_eq!(own.get("max_time"), time.as_ref(), "{conf}");
        assert_eq!(own.get("sharing").is_some(), conf.contains_key("OverSubscribe"), "{conf}");
        assert_eq!(own.get("preemptible").is_none(), conf.contains_key("PreemptMode"), "{conf}");
        assert_eq!(own.get("slurm_default").is_some(), conf.contains_key("Default"), "{conf}");
    }
    for conf in configured("NodeName").iter().filter(|conf| conf.contains_key("Gres")) {
        let text = |key: &str| conf[key].as_str().unwrap();
        let number = |text: &str| text.parse::<i64>().unwrap();
        let [_, kind, gpus] = text("Gres").split(':').collect::<Vec<_>>()[..] else { panic!() };
        let node = &profile["node"][kind];
        let cores = number(text("Sockets")) * number(text("CoresPerSocket"));
        assert_eq!(
            (&node["gpus"], &node["cores"]),
            (&number(gpus).into(), &cores.into()),
            "{conf}"
        );
    }
    assert_eq!(partitions["ckpt-g2"]["nodes"], Value::from(vec!["l40", "l40s", "h200"]));
    assert_eq!(profile["toolchain"]["cpu"]["mpi"].as_str(), Some("mpich"));
    for remark in
        ["where Slurm counts 64. Slurm's count stands", "# guessed", "keeps no accounting"]
    {
        assert!(text.contains(remark), "{remark}:\n{text}");
    }

    // The module comes from the profile now.
    sandbox.copy_example("heat");
    let run = sandbox.one("run smoke --nodes 2 --ranks 2 --cores-per-rank 1");
    assert_eq!((&run["state"], &run["site"]), (&"passed".into(), &"testbed".into()), "{run}");
    let script = sandbox.read(std::path::Path::new(run["dir"].as_str().unwrap()).join("job.sh"));
    assert!(
        script.contains("module load mpich/4.0.2") && script.contains("--mpi=pmi2"),
        "{script}"
    );

    sandbox.call("site learn").success().says("nothing that differs");
    sandbox
        .bash(
            "scontrol update partitionname=dev-g maxtime=60
             scontrol update partitionname=gpu-a40 nodes=g3005
             scontrol delete partitionname=debug
             scontrol create partitionname=fresh nodes=n3003",
        )
        .success();
    insta::assert_snapshot!(sandbox.call("site learn").success().stdout);
    sandbox.call("site learn testbed --no-job").status(2).says("`--force` replaces");
    assert_eq!(learnt(&sandbox).1, text);
    sandbox.call("site learn --force --no-job").success();
    assert_eq!(sandbox.read(sandbox.sortie_home().join("sites/testbed.toml.old")), text);
    sandbox.call("site learn").success().says("nothing that differs");
}

#[test]
fn accounts_and_qos_come_from_the_accounting() {
    let sandbox = Sandbox::on(Cluster::with_accounting());
    sandbox
        .bash(
            "sacctmgr -i add qos learnt maxwall=30 maxtresperjob=node=2,gres/gpu=4
             sacctmgr -i add account geology
             sacctmgr -i add user $USER account=geology qos=normal,learnt",
        )
        .success();
    let said = sandbox.call("site learn --dry-run").success();
    said.says("geology").says("# QOS learnt: at most 30m, 2 nodes, 4 GPUs.");
    assert!(!sandbox.sortie_home().join("sites").exists());
}

#[test]
fn a_shipped_profile_is_compared_and_never_replaced() {
    let sandbox = Sandbox::on(Cluster::shared());
    let found = sandbox.call("site learn --site lumi --json").success().json();
    let differences = found["differences"].as_array().unwrap();
    assert!(differences.iter().any(|own| own["key"] == "partition.compute"), "{found:#}");
    assert!(differences.iter().all(|own| own["key"] != "partition.small-g.max_time"), "{found:#}");
    sandbox.call("site learn --site lumi --force").status(2).says("another name");
}

#[test]
fn without_an_answer_from_slurm_nothing_is_written() {
    Sandbox::new().call("site learn").status(2).says("no working Slurm");
    let mut sandbox = Sandbox::on(Cluster::shared());
    sandbox.env("SORTIE_SLURM_TIMEOUT", "1").stand_in("scontrol", "exec sleep 600");
    for command in ["site learn", "doctor", "alloc -- true"] {
        sandbox.call(command).status(2).says("`scontrol` gave no answer within 1 s");
    }
    assert!(!sandbox.sortie_home().join("sites").exists());
}
