//! Files that are not what `check` expects, and scripts that would never end.

use super::{LUMI, check};
use crate::support::{Sandbox, repository};

#[test]
fn nothing_in_the_script_is_run() {
    let sandbox = Sandbox::new();
    sandbox.script("helper", "touch ran");
    check(
        &sandbox,
        "lumi",
        "#SBATCH -N1\ntouch ran\nx=$(./helper)\n. ./helper\nsrun ./helper > ran\nmodule load $(./helper)\n",
    );
    assert!(!sandbox.path().join("ran").exists());
}

#[test]
fn endless_and_enormous_scripts_draw_a_note() {
    let sandbox = Sandbox::new();
    let deep = format!("{}ls{}", "( ".repeat(300), " )".repeat(300));
    for lines in [
        "source job.sh",
        "while :; do while :; do for i in {1..999}; do x=$x$i; done; done; done",
        &deep,
        &"x=1\n".repeat(900_000),
    ] {
        let verdict = check(&sandbox, "lumi", &format!("{LUMI}{lines}\n"));
        verdict.is(&[]);
        assert!(verdict.draws("not-checked"));
    }
    for lines in [
        "bash job.sh",
        "srun -n1 ./job.sh",
        "while true; do srun ./app; done",
        "srun -n 4000000000 -O ./app",
    ] {
        check(&sandbox, "lumi", &format!("{LUMI}{lines}\n")).is(&[]);
    }
}

#[test]
fn a_script_from_windows_gets_all_its_findings() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "job.sh",
        format!("\u{feff}#!/bin/bash\n{LUMI}mpirun \\\n  ./app # caf\u{e9}\n")
            .replace('\n', "\r\n"),
    );
    let outcome = sandbox.sortie(["check", "job.sh", "--site", "lumi"]).status(1);
    outcome.says("byte-order mark").says("carriage return").says("wrong-launcher").says("3 errors");
}

#[test]
fn what_is_no_script_is_refused_and_the_others_are_still_checked() {
    let sandbox = Sandbox::new();
    sandbox.write("latin.sh", b"#!/bin/bash\n# caf\xe9\n#SBATCH -N $N\n");
    sandbox.write("wide.sh", b"\xff\xfe#\0!\0");
    sandbox.write("empty.sh", "");
    sandbox.write("large.sh", vec![b'#'; 5 << 20]);
    for (name, reason) in [
        ("wide.sh", "UTF-16"),
        ("empty.sh", "empty"),
        ("large.sh", "limit"),
        ("absent.sh", "No such file"),
        ("./", "folder"),
    ] {
        sandbox.sortie(["check", name]).status(2).says(reason);
        sandbox
            .sortie(["check", name, "latin.sh"])
            .status(2)
            .says(reason)
            .says("directive-variable");
    }
    sandbox.sortie(["check"]).status(2).says("nothing to check");
    sandbox.bash("sortie check - < latin.sh").status(1).says("directive-variable");
}

#[test]
fn the_hook_checks_the_files_that_it_is_given() {
    let hooks = fs_err::read_to_string(repository().join(".pre-commit-hooks.yaml")).unwrap();
    let entry = hooks.lines().find_map(|line| line.trim().strip_prefix("entry: ")).unwrap();
    let sandbox = Sandbox::new();
    sandbox.script("good.sh", "module load absent\n./tool --all\n");
    sandbox.script("bad.sh", "#SBATCH -p small-g -N5\n");
    sandbox.bash(&format!("{entry} --site=lumi good.sh")).success().says("no problems found");
    sandbox.bash(&format!("{entry} --site=lumi good.sh bad.sh")).status(1).says("bad.sh:2");
}
