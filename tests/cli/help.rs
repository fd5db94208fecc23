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
