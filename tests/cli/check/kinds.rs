//! A script for each kind of mistake that people report, beside working ones that look like it.

use serde_json::Value;

use super::check;
use crate::support::{Sandbox, repository};

const PAIR: &str = "@ -N2 --ntasks-per-node=1 --gpus-per-node=4";

fn serious(findings: &[Value]) -> impl Iterator<Item = &Value> {
    findings.iter().filter(|it| it["severity"] != "note")
}

#[test]
fn each_script_draws_its_findings_and_no_other() {
    let sandbox = Sandbox::new();
    let mut cases = Vec::new();
    for (number, case) in include_str!("kinds.txt").split("\n==").skip(1).enumerate() {
        let (expected, body) = case.split_once('\n').unwrap();
        let body = format!("\n{body}\n").replace("PAIR", PAIR).replace("\n@ ", "\n#SBATCH ");
        let script = match body.strip_prefix("\n#!") {
            Some(rest) => format!("#!{rest}"),
            None => format!("#!/bin/bash{body}"),
        };
        sandbox.write(format!("{number}.sh"), &script);
        cases.push((format!("{number}.sh"), expected.trim(), script));
    }
    let names = cases.iter().map(|it| it.0.as_str());
    let document = sandbox.sortie(["check", "--json"].into_iter().chain(names)).json();
    let findings = document["findings"].as_array().unwrap();
    let mut wrong = String::new();
    for (name, expected, script) in &cases {
        let own = Vec::from_iter(serious(findings).filter(|it| it["file"] == **name));
        let describe = |it: &&Value| format!("{} {}", it["severity"], it["rule"]).replace('"', "");
        if Vec::from_iter(own.iter().map(describe)).join(", ") != *expected {
            wrong += &format!("== {expected}\n{script}{}\n", serde_json::json!(own));
        }
    }
    assert!(wrong.is_empty(), "{wrong}");

    let known = fs_err::read_to_string(repository().join("data/mistakes.toml")).unwrap();
    for mistake in known.parse::<toml::Table>().unwrap()["mistake"].as_array().unwrap() {
        let fix = mistake["fix"].as_str().unwrap();
        let parts = || mistake["message"].as_str().unwrap().split(['{', '}']).step_by(2);
        let is_it = |it: &Value| parts().all(|part| it["message"].as_str().unwrap().contains(part));
        assert!(findings.iter().any(|it| it["fix"] == fix && is_it(it)), "no case for {mistake}");
    }
}

#[test]
fn the_scripts_of_the_public_reports_are_judged_rightly() {
    let Ok(text) = fs_err::read_to_string(repository().join("../shared/cases/reports.json")) else {
        return eprintln!("skipped: ../shared is not here");
    };
    let sandbox = Sandbox::new();
    let rules = [
        ("lightning-without-srun", "not-launched"),
        ("rendezvous-on-localhost", "wrong-rendezvous"),
        ("log-folder-made-too-late", "missing-log-folder"),
        ("conda-activate-in-batch", "conda-not-set-up"),
        ("nv-after-image-script", "invalid-option"),
        ("torque-node-count", "invalid-option"),
        ("miopen-variable-misspelt", "misspelt-variable"),
    ];
    for case in serde_json::from_str::<Value>(&text).unwrap()["scripts"].as_array().unwrap() {
        let site = case["site"].as_str().unwrap_or("local");
        let verdict = check(&sandbox, site, case["input"].as_str().unwrap());
        assert_eq!(verdict.problems().is_empty(), case["is_right"], "{verdict}");
        if let Some((_, rule)) = rules.iter().find(|it| it.0 == case["name"]) {
            assert!(serious(verdict.findings()).all(|it| it["rule"] == *rule), "{verdict}");
        }
    }
}

#[test]
fn the_folder_of_a_log_matters_only_to_an_old_slurm_that_lacks_it() {
    let sandbox = Sandbox::new();
    let script = "#SBATCH -o logs/%j.out\nmkdir -p logs\n";
    sandbox.write("new.toml", "extends = 'lumi'\nslurm_version = '23.02'");
    sandbox.write("old.toml", "extends = 'lumi'\nslurm_version = '22.05'");
    check(&sandbox, "new.toml", script).is(&[]);
    check(&sandbox, "old.toml", script).is(&["warning missing-log-folder 2"]);
    sandbox.write("logs/earlier.out", "");
    check(&sandbox, "old.toml", script).is(&[]);
}

#[test]
fn the_python_beside_a_script_tells_what_its_tasks_are_for() {
    let sandbox = Sandbox::new();
    let script = "#SBATCH -N1 --ntasks-per-node=4 --gpus-per-node=4\npython fit.py\n";
    sandbox.write("fit.py", "import torch\n");
    check(&sandbox, "local", script).is(&[]);
    sandbox.write("fit.py", "import lightning\n");
    check(&sandbox, "local", script).is(&["warning not-launched 3"]);
}

#[test]
fn away_from_the_cluster_what_was_not_checked_is_one_line() {
    let sandbox = Sandbox::new();
    let script = "#SBATCH -N1\nmodule load gcc\nsource a.sh\nsource b.sh\nsrun $MORE ./app\n";
    assert_eq!(check(&sandbox, "local", script).findings().len(), 1);
    let shown = sandbox.sortie(["check", "job.sh"]).success().stdout;
    let lines = Vec::from_iter(shown.lines().filter(|line| !line.is_empty()));
    assert_eq!(lines.len(), 2, "{shown}");
    for part in ["note[not-checked]", "`--site`", "modules (line 3)", "sourced files (lines 4, 5)"]
    {
        assert!(lines[0].contains(part), "{shown}");
    }
}
