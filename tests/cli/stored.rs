//! What each release stored, kept by `dev/keep-formats`, gives the answers that it gave then.

use std::path::Path;

use serde_json::Value;

use crate::support::{Outcome, Sandbox, repository};

/// Later releases may add keys, and nothing else.
#[track_caller]
fn assert_holds(now: &Value, then: &Value, place: &str) {
    match then {
        Value::Object(keys) => keys
            .iter()
            .for_each(|(key, then)| assert_holds(&now[key], then, &format!("{place}.{key}"))),
        Value::Array(items) => {
            assert_eq!(now.as_array().map(Vec::len), Some(items.len()), "{place}: {now}");
            for (at, then) in items.iter().enumerate() {
                assert_holds(&now[at], then, &format!("{place}[{at}]"));
            }
        }
        _ => assert_eq!(now, then, "{place}"),
    }
}

fn ask(sandbox: &Sandbox, words: &str) -> Outcome {
    let place = [sandbox.path().to_str().unwrap(), env!("CARGO_BIN_EXE_sortie"), "sortie"];
    sandbox.run(repository().join("tests/stored/at-srv"), place.into_iter().chain(words.split(' ')))
}

fn opens(release: &Path) {
    let sandbox = Sandbox::new();
    sandbox.copy(release.to_str().unwrap());
    let lock = sandbox.read("project/sortie.lock");
    // Without it, a new download or build of the package would fail.
    sandbox.bash("rm words.tar.gz").success();

    for answer in release.join("answers").read_dir().unwrap() {
        let answer = answer.unwrap().path();
        let question = answer.file_stem().unwrap().to_str().unwrap().replace('_', " ");
        let then = serde_json::from_str(&sandbox.read(&answer)).unwrap();
        let now = ask(&sandbox, &format!("{question} --json")).json();
        assert_holds(&now, &then, &answer.display().to_string());
    }
    ask(&sandbox, "logs sweep-1").success().says("word = kept");
    ask(&sandbox, "explain wrong").says("lost");
    ask(&sandbox, "report --output /srv/report.html").success();
    // The release's own copy of sortie is not kept, so this one stands in for it.
    let own = "own=$(grep -om1 'store/sortie-[^/]*' home/runs/*/wrong-*/job.sh | head -n1); mkdir home/$own; cp bin/sortie home/$own";
    sandbox.bash(own).success();
    ask(&sandbox, "clean").success();
    ask(&sandbox, "resume wrong").status(1).says("word = kept").says("expected lost");
    ask(&sandbox, "run sweep second").success();
    ask(&sandbox, "run first --site campus --dry-run").success().says("--account=on-compute");
    assert_eq!(sandbox.read("project/sortie.lock"), lock);
}

#[test]
fn every_release_still_opens() {
    let folders = repository().join("tests/stored").read_dir().unwrap();
    let releases: Vec<_> = folders
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.join("answers").is_dir())
        .collect();
    assert!(releases.iter().any(|release| release.ends_with("0.1.0")));
    releases.iter().for_each(|release| opens(release));
}
