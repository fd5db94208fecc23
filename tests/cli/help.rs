//! `sortie --help`.

use regex::Regex;

use crate::support::Sandbox;

#[test]
fn each_visible_command_is_under_exactly_one_heading() {
    let sandbox = Sandbox::new();
    let help = sandbox.call("--help").success().stdout;
    let (_, rest) = help.split_once("Usage: sortie [OPTIONS] <COMMAND>\n\n").unwrap();
    let (groups, _) = rest.split_once("\nOptions:").unwrap();
    assert!(groups.starts_with("Every day:\n  run ") && !groups.contains("Commands:"), "{help}");
    let names = |pattern, text| {
        let pattern = Regex::new(pattern).unwrap();
        let mut names = Vec::from_iter(pattern.captures_iter(text).map(|it| it[1].to_owned()));
        names.sort();
        names
    };
    // The man page lists the visible commands other than `help`, and knows nothing of the headings.
    sandbox.may_change("pages").call("man pages").success();
    let page = sandbox.read("pages/sortie.1") + r"sortie\-help(1)";
    assert_eq!(names(r"(?m)^  (\w+) ", groups), names(r"sortie\\-(\w+)\(1\)", &page));
}

#[test]
fn each_way_to_ask_gives_the_same_help() {
    let sandbox = Sandbox::new();
    let help = sandbox.call("--help").success().stdout;
    assert_eq!(sandbox.call("-h").success().stdout, help);
    assert_eq!(sandbox.call("help").success().stdout, help);
    assert_eq!(sandbox.call("").status(2).stderr, help);
    sandbox.call("help run").success().says("--dry-run");
    sandbox.call("statsu").status(2).says("'status'");
}

#[test]
fn verbose_shows_outside_calls_and_no_secret() {
    let sandbox = Sandbox::new();
    sandbox.recipe("[job.a]\ncommand = 'true'\nbefore = '''\ntrue --token \\\n  abc123secret\n'''");
    let shown = sandbox.call("run -v").success().stderr;
    let call =
        Regex::new(r"started process \d+: bash .*--token.*\n.*`bash` ended with status 0 after \d");
    assert!(call.unwrap().is_match(&shown) && !shown.contains("abc123"), "{shown}");
    assert!(!sandbox.call("run").success().stderr.contains("Debug"));
}

#[test]
fn a_finding_in_a_list_of_lines_is_shown_at_its_line() {
    let sandbox = Sandbox::new();
    sandbox.recipe("[job.a]\ncommand = 'lmp'\nbefore = [\n  'echo one',\n  'mpirun ./x',\n]");
    sandbox.call("check --site lumi --account project_465000001").status(1).says("sortie.toml:5:");
}
