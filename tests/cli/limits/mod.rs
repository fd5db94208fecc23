//! Input past each limit is refused under a memory cap.

use crate::support::Sandbox;

const PAST: &str = r#"
past() {
    local status=0 said
    said=$(ulimit -v 488281; sortie "${@:4}" 2>&1) || status=$?
    if [[ $status == "$2" && $said == *"$3"* ]]; then echo "$1"; else echo "$1: status $status: ${said:0:600}" >&2; fi
}"#;

fn check(group: &str) {
    let sandbox = Sandbox::new();
    let outcome = sandbox.bash(&format!("{PAST}\n{}\n{group}", include_str!("cases.sh"))).success();
    assert!(outcome.stderr.is_empty(), "{}", outcome.stderr);
    assert!(outcome.stdout.lines().count() > 5);
}

#[test]
fn files_that_are_too_large_or_are_no_files() {
    check("files");
}

#[test]
fn scripts_that_would_take_too_much() {
    check("scripts");
}

#[test]
fn recipes_flags_and_archives() {
    check("recipes");
}

#[test]
fn topologies_and_slurm_s_replies() {
    check("nodes");
}
