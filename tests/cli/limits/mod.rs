//! Input past each limit is refused under a memory cap, and `docs/limits.md` has the code's figures.

use regex::Regex;

use crate::support::{Sandbox, repository};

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

/// Each figure is a link to its constant, as in `[4 MiB](../src/check/mod.rs "LARGEST_SCRIPT")`.
#[test]
fn the_page_has_the_figures_of_the_code() {
    let read = |path: &str| fs_err::read_to_string(repository().join(path)).unwrap();
    let number = |text: &str| text.trim().replace([',', '_'], "").parse::<u64>().unwrap();
    let page = read("docs/limits.md");
    let link = Regex::new(r#"\[([\d,]+)(?: ([KMG])iB)?\]\(\.\./(\S+) "(\w+)"\)"#).unwrap();
    for found in link.captures_iter(&page) {
        let power = found.get(2).map_or(0, |unit| "KMG".find(unit.as_str()).unwrap() + 1);
        let constant = Regex::new(&format!(r"const {}: \w+ = ([\d_]+)(?: << (\d+))?;", &found[4]));
        let code = read(&found[3]);
        let value = constant.unwrap().captures(&code).unwrap_or_else(|| panic!("{}", &found[0]));
        let shift = value.get(2).map_or(0, |shift| number(shift.as_str()));
        assert_eq!(number(&found[1]) << (10 * power), number(&value[1]) << shift, "{}", &found[0]);
    }
    let rows = page.lines().filter(|line| line.starts_with("| ") && !line.starts_with("| Input"));
    for limit in rows.map(|row| row.split('|').nth(2).unwrap()) {
        let unlinked = link.replace_all(limit, "");
        assert!(!unlinked.contains(|c: char| c.is_ascii_digit()), "{limit} has a bare figure");
    }
}
