//! The reading of directives against that of real `sbatch`.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use crate::support::{Cluster, Sandbox};

/// `check`'s name for each option, and `scontrol`'s.
const FIELDS: [(&str, &str); 4] = [
    ("job-name", "JobName"),
    ("comment", "Comment"),
    ("partition", "Partition"),
    ("cpus-per-task", "CPUs/Task"),
];

fn option() -> impl Strategy<Value = String> {
    let texts = [
        "plain",
        "'two words'",
        "\"it's\"",
        "a#b",
        "'a#b'",
        "a\\#b",
        "'a\\'b'",
        "x\"y z\"w",
        "a\\ b",
        "a\\\\b",
        "-N9",
        "\"\"",
    ];
    let kinds: [(&[&str], &[&str]); 6] = [
        (&["-J", "-J ", "--job-name=", "--job ", "--job-name\t"], &texts),
        (&["--comment=", "--comm "], &texts),
        (&["-p", "-p ", "--partition=", "--part="], &["small", "'standard'", "compute"]),
        (
            &["-c", "-Oc ", "--cpus-per-task=", "--cpus-per-t ", "--cpus="],
            &["1", "2", "3", "4", "02"],
        ),
        (
            &["-t", "--time=", "--time "],
            &["5", "1:30", "1:02:03", "1-0", "0-1:30", "0-0:0:61", "90:00", "1h"],
        ),
        (&["-N", "-N ", "--nodes=", "--nodes "], &["1", "2", "2-2", "2 # 1", "1#2", "=2"]),
    ];
    let owned = |texts: &[&str]| texts.iter().map(|text| text.to_string()).collect::<Vec<_>>();
    let kinds = kinds.map(|(names, values)| (owned(names), owned(values))).to_vec();
    select(kinds)
        .prop_flat_map(|(names, values)| (select(names), select(values)))
        .prop_map(|(name, value)| name + &value)
}

fn script() -> impl Strategy<Value = String> {
    let read =
        select(&["#SBATCH ", "#SBATCH\t", "#SBATCH   ", "#SBATCH", "\n # why\n#SBATCH "][..]);
    let unread = select(&["##SBATCH ", "# SBATCH ", " #SBATCH ", "#sbatch ", "true\n#SBATCH "][..]);
    let line = (prop_oneof![6 => read, 1 => unread], prop::collection::vec(option(), 1..3));
    let line = line.prop_map(|(start, options)| format!("{start}{}\n", options.join(" ")));
    prop::collection::vec(line, 1..4).prop_map(|lines| {
        format!("#!/bin/bash\n#SBATCH -J j -p small -c1 -t9 -N1\n{}true\n", lines.concat())
    })
}

#[test]
fn check_reads_what_sbatch_reads_and_refuses_what_it_refuses() {
    let sandbox = Sandbox::on(Cluster::shared());
    let mut runner = TestRunner::deterministic();
    // `check` reads an escaped space as later versions do.
    let splits_at_any_space = sandbox.bash("sbatch -V").stdout.contains(" 22.");
    let scripts = std::iter::repeat_with(|| script().new_tree(&mut runner).unwrap().current());
    let scripts: Vec<String> =
        scripts.filter(|it| !(splits_at_any_space && it.contains("a\\ b"))).take(120).collect();
    let names: Vec<String> = (0..scripts.len()).map(|number| format!("{number}.sh")).collect();
    names.iter().zip(&scripts).for_each(|(name, script)| drop(sandbox.write(name, script)));
    sandbox.bash(r#"for script in *.sh; do
            if id=$(sbatch --hold --parsable "$script" 2>/dev/null); then scontrol show job "$id"; echo "$id" >> ids; fi > "$script.job"
        done
        xargs scancel < ids"#).success();
    let arguments =
        ["check", "--json", "--site", "local"].into_iter().chain(names.iter().map(String::as_str));
    let document = sandbox.sortie(arguments).json();
    let mut accepted = 0;
    for ((name, script), read) in
        names.iter().zip(&scripts).zip(document["checked"].as_array().unwrap())
    {
        let shown = sandbox.read(format!("{name}.job"));
        let mut findings = document["findings"].as_array().unwrap().iter();
        let is_refused = findings.any(|it| it["file"] == **name && it["severity"] == "error");
        assert_eq!(is_refused, shown.is_empty(), "{script}");
        if is_refused {
            continue;
        }
        accepted += 1;
        let request = &read["requests"][0];
        let has = |field: &str, value: &str| {
            ["\n", " ", "-"].iter().any(|end| shown.contains(&format!("{field}={value}{end}")))
        };
        for (option, field) in FIELDS {
            match request["options"][option].as_str().filter(|value| !value.is_empty()) {
                Some(value) => assert!(
                    has(field, value.trim_start_matches('0')),
                    "{option}\n{script}\n{shown}"
                ),
                None => assert!(
                    !shown.contains(field) || has(field, "") || option == "job-name",
                    "{option}\n{script}\n{shown}"
                ),
            }
        }
        let minutes = request["minutes"].as_u64().unwrap();
        let days = if minutes < 1440 { String::new() } else { format!("{}-", minutes / 1440) };
        assert!(
            has("TimeLimit", &format!("{days}{:02}:{:02}:00", minutes / 60 % 24, minutes % 60)),
            "{script}\n{shown}"
        );
        assert!(has("NumNodes", &request["nodes"].to_string()), "{script}\n{shown}");
    }
    assert!((50..110).contains(&accepted), "{accepted}");
}

#[test]
fn odd_values_are_refused_just_where_sbatch_refuses_them() {
    let (on_cluster, away) = (Sandbox::on(Cluster::shared()), Sandbox::new());
    let values = "time=1- time=-5 time=- time=1-2: time=5m mem=+100 mem=+1G mem=++1 mem=1.5G \
                  nodes=1:ppn=1 nodes=1:1 nodes=-1 nodes=+1 nodes=1- ntasks=+1";
    for value in values.split_whitespace() {
        let script = away.write("job.sh", format!("#!/bin/bash\n#SBATCH --{value}\ntrue\n"));
        let by_slurm = on_cluster.run("sbatch", ["--test-only".as_ref(), script.as_os_str()]);
        let checked = away.sortie(["check", "job.sh"]);
        assert_eq!(checked.status == 0, by_slurm.status == 0, "{value}: {checked}{by_slurm}");
    }
}
