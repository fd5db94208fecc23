//! `sortie gpus`, on real Slurm and on other clusters' captured listings.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::support::{Cluster, Sandbox, shared_folder, wait_until};

/// Free, used and unavailable, by type.
fn counts(sandbox: &Sandbox, options: &[&str]) -> Value {
    let report = sandbox.sortie([&["gpus", "--json"], options].concat()).success().json();
    let entry = |row: &Value| {
        let parts = ["free", "used", "unavailable"].map(|key| row[key].as_u64().unwrap());
        assert_eq!(row["total"], parts.iter().sum::<u64>());
        (row["type"].as_str().unwrap().to_owned(), json!(parts))
    };
    report["types"].as_array().unwrap().iter().map(entry).collect()
}

#[test]
fn counts_a_busy_cluster_and_gives_flags_that_work() {
    let cluster = Cluster::private(
        "GresTypes=gpu,shard
         NodeName=sliced Port=17100 CPUs=8 RealMemory=8000 Gres=gpu:4,shard:16
         PartitionName=shards Nodes=sliced
         NodeName=sliced Name=gpu File=/var/lib/slurm/dev/gpu[0-3]
         NodeName=sliced Name=shard Count=16",
    );
    let sandbox = Sandbox::on(&cluster);
    let busy = "
        job() { sbatch --quiet --output=/dev/null --wrap='sleep 600' \"$@\"; }
        scontrol create reservation reservationname=class nodes=g3004 user=$USER start=now duration=60
        job -p ckpt --reservation=class --gres=gpu:rtx6k:1
        job -p ckpt --gres=gpu:a40:3
        job -p ckpt --gres=gpu:2080ti:2
        job -p ckpt --gres=gpu:p100:1 --mem=0
        job -p small-g --gres=gpu:1 --cpus-per-task=112
        job -p shards --gres=shard:3
        job -p shards --gres=shard:2";
    sandbox.bash(busy).success();
    let settled = "[[ -z $(squeue -ht PD) && $(sinfo -hn g3004 -O StateComplete) == *reserved* ]]";
    wait_until("the jobs run", || sandbox.bash(settled).status == 0);
    let close = "scontrol update nodename=g3001,g3005 state=drain reason=test
                 scontrol update partitionname=ckpt-g2 state=down";
    sandbox.bash(close).success();

    let expected = json!({
        "2080ti": [0, 2, 6], "a100": [0, 0, 8], "a40": [5, 3, 0], "gpu": [2, 2, 0],
        "h100": [4, 0, 0], "h200": [8, 0, 0], "l40": [8, 0, 0], "l40s": [8, 0, 0], "mi250": [15, 1, 0],
        "p100": [3, 1, 0], "rtx6k": [0, 1, 7],
    });
    assert_eq!(counts(&sandbox, &[]), expected);
    let in_closed_partition = counts(&sandbox, &["--partition", "ckpt-g2", "--gpu", "sm_89"]);
    assert_eq!(in_closed_partition, json!({ "l40": [0, 0, 8], "l40s": [0, 0, 8] }));
    // Where sinfo does not say which partitions give whole nodes, either will do.
    let is_told = sandbox.bash("sinfo -o %h").stdout.contains("EXCLUSIVE");
    let table = sandbox.sortie(["gpus"]).success().stdout;
    insta::assert_snapshot!(if is_told { table } else { table.replace("standard-g", "small-g") });
    let by = |view| sandbox.sortie(["gpus", "--gpu=A40,rtx6000", "--by", view]).success().stdout;
    insta::assert_snapshot!(by("partition") + "\n" + &by("node"));

    let report = sandbox.sortie(["gpus", "--json", "--gpu=a40,gpu,h200"]).success().json();
    for row in report["types"].as_array().unwrap() {
        let flags = row["flags"].as_array().unwrap().iter().map(|flag| flag.as_str().unwrap());
        sandbox.run("srun", flags.chain(["printenv", "SLURM_STEP_GPUS"])).success();
    }
}

#[test]
fn says_what_it_did_not_find() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.sortie(["gpus", "--partition=compute"]).success().says("no such GPUs in `compute`");
    sandbox.sortie(["gpus", "--partition=smal-g"]).status(2).says("`small-g`");
    sandbox.sortie(["gpus", "--gpu=a41"]).status(2).says("`a40`");
}

#[test]
fn fails_clearly_without_a_working_slurm() {
    let mut sandbox = Sandbox::new();
    sandbox.stand_in("sinfo", "sleep 600");
    sandbox.env("SORTIE_SLURM_TIMEOUT", "1").sortie(["gpus"]).status(2).says("gave no answer");
    sandbox.env("PATH", "/nowhere").sortie(["gpus"]).status(2).says("cannot start `sinfo`");
}

/// Lays the rows of `nodes` out as `-O` asks, and notes each call.
const SINFO: &str = r#"
echo "$*" >>../calls
awk -F '|' -v format="${@: -1}" '
    BEGIN { fields = split(format, field, ",") }
    NR == 1 { for (i = 1; i <= NF; i++) column[$i] = i; next }
    {
        for (i = 1; i <= fields; i++) {
            split(field[i], part, ":")
            width = part[2] + 0
            printf "%-" width "." width "s|", part[1] in column ? $column[part[1]] : "N/A"
        }
        print ""
    }' nodes
"#;

fn replay(rows: impl IntoIterator<Item = String>) -> Sandbox {
    let sandbox = Sandbox::new();
    let rows: Vec<String> = rows.into_iter().collect();
    sandbox.write("nodes", format!("NodeList|Gres|GresUsed|StateLong\n{}\n", rows.join("\n")));
    sandbox.stand_in("sinfo", SINFO);
    sandbox
}

#[test]
fn the_profile_tells_which_partition_gives_whole_nodes_where_sinfo_does_not() {
    let mut sandbox = replay([]);
    let rows = "n1|small-g|up|gpu:mi250:8|gpu:mi250:7|mixed\nn2|standard-g|up|gpu:mi250:8|gpu:mi250:0|idle";
    sandbox
        .write("nodes", format!("NodeList|Partition|Available|Gres|GresUsed|StateLong\n{rows}\n"));
    sandbox
        .env("SLURM_CLUSTER_NAME", "lumi")
        .sortie(["gpus"])
        .success()
        .says("--partition=small-g");
}

#[test]
fn an_unknown_state_is_never_free() {
    let sandbox = replay(["n1|gpu:h100_3g.40gb:2|gpu:h100_3g.40gb:1(IDX:0)|dozing".into()]);
    let report = sandbox.sortie(["gpus", "--json"]).success().says("`dozing`").json();
    let row = &report["types"][0];
    assert_eq!(
        [&row["free"], &row["unavailable"], &row["memory"]],
        [&json!(0), &json!(1), &json!("40G")]
    );
    assert_eq!(sandbox.read("../calls").lines().count(), 1);
}

#[test]
fn matches_the_counts_of_captured_clusters() {
    let Some(cases) = shared_folder().map(|shared| shared.join("cases/slurm")) else { return };
    let read = |name: &str| fs_err::read_to_string(cases.join(name)).unwrap();
    let row = |line: &str| {
        let words: Vec<&str> = line.split([' ', '|']).filter(|word| !word.is_empty()).collect();
        let named: HashMap<_, _> = words.iter().filter_map(|word| word.split_once('=')).collect();
        let columns = match words[..] {
            [node, gres, used, state] | [node, gres, used, _, _, state, _] => {
                [node, gres, used, state]
            }
            _ => {
                ["NodeName", "Gres", "GresUsed", "State"].map(|key| *named.get(key).unwrap_or(&""))
            }
        };
        columns.join("|")
    };
    let expected: HashMap<String, HashMap<String, Value>> =
        serde_json::from_str(&read("expected.json")).unwrap();
    for (file, types) in expected {
        let sandbox = replay(read(&file).lines().map(row));
        let parts =
            |(kind, n): (String, Value)| (kind, json!([n["free"], n["used"], n["unavailable"]]));
        assert_eq!(
            counts(&sandbox, &[]),
            types.into_iter().map(parts).collect::<Value>(),
            "{file}"
        );
    }
}
