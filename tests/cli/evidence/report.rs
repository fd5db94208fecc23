use serde_json::{Value, json};

use super::project;
use crate::running::file_of;
use crate::support::{Sandbox, require};

const MARKUP: &str = "<img/src=x/onerror=alert(1)>|`&amp;]]>";

/// Three runs of a scaling study, of which the last crashes. All print markup.
fn study() -> Sandbox {
    let sandbox = project(
        &format!(
            "printf 'word = %s\\a\\n' '{MARKUP}'; echo time = $((12 / $1 + n))\n\
             ((n < 2)) || {{ echo 'Segmentation fault (core dumped) {MARKUP}'; exit 139; }}"
        ),
        "",
    );
    sandbox.recipe(&format!(
        "name = 'p'\n[job.j]\ncommand = './program {{vars.t}}'\n\
         cases = [{{ name = '{MARKUP}', env.OMP_NUM_THREADS = 1, vars.t = 1 }}, \
                  {{ env.OMP_NUM_THREADS = 2, vars.t = 2 }}, {{ env.OMP_NUM_THREADS = 4, vars.t = 4 }}]\n\
         bind = 'auto'\nranks = 1\nscaling = 'weak'\n\
         metric.word.pattern = 'word = (.*)'\n\
         metric.time = {{ pattern = 'time = (.*)', better = 'lower', unit = '{MARKUP}' }}"
    ));
    sandbox.call("run j").status(1);
    sandbox
}

/// What Chromium makes of `report.html`, with every host name made unknown.
fn in_browser(sandbox: &Sandbox) -> Value {
    sandbox.write("probe.js", include_str!("probe.js"));
    sandbox.write(
        "probe.html",
        "<script src=probe.js></script><iframe src=report.html width=900></iframe>",
    );
    let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync \
                 --disable-background-networking --disable-component-update \
                 --allow-file-access-from-files --user-data-dir=browser --dump-dom";
    let flags = flags.split(' ').chain(["--host-resolver-rules=MAP * ~NOTFOUND"]);
    let flags = flags.chain(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
    let address = format!("file://{}/probe.html", sandbox.path().display());
    let dom = sandbox.run("chromium", flags.chain([address.as_str()])).success().stdout;
    let body = dom.split_once("<body>").and_then(|(_, rest)| rest.split_once("</body>")).unwrap().0;
    let seen: Value = serde_json::from_str(body).unwrap_or_else(|_| panic!("{dom}"));
    for key in ["outside", "brokenLinks", "strayDots"] {
        assert_eq!(seen[key], 0, "{key}");
    }
    assert_eq!(seen["overflows"], false);
    seen
}

#[test]
fn the_page_works_in_a_browser_with_three_runs_and_with_thousands() {
    if !require("chromium") {
        return;
    }
    let sandbox = study();
    sandbox.call("report --output report.html").success().says("2 of 3 runs passed");
    let seen = in_browser(&sandbox);
    for part in ["Verdicts", "exit status 139", "Cause", "Fix", "Efficiency", "Provenance", MARKUP]
    {
        assert!(seen["text"].as_str().unwrap().contains(part), "{part} is not in {seen:#}");
    }
    assert_eq!([&seen["charts"], &seen["rows"], &seen["dots"]], [2, 3, 4]);

    let runs = sandbox.runs("status");
    let read = |run| std::fs::read(file_of(run, "run.json")).unwrap();
    let records: Vec<Value> =
        runs.iter().map(|run| serde_json::from_slice(&read(run)).unwrap()).collect();
    let mut written = 0;
    for (size, rows) in [(300, 300), (3000, 500)] {
        // The sandbox compares all its files around each change, so these are one change.
        sandbox.as_user(|| {
            for number in written..size {
                let mut record = records[number % 3].clone();
                record["id"] = json!(format!("j-{number}"));
                record["point"]["vars.n"] = json!(number / 15);
                record["metrics"]["time"] = json!(12 - number % 3 * 4 + number % 7);
                let folder = sandbox.path().join(format!("many/j-{number}"));
                std::fs::create_dir_all(&folder).unwrap();
                std::fs::write(folder.join("run.json"), record.to_string()).unwrap();
            }
        });
        written = size;
        sandbox.call("report many --output report.html").success();
        assert!(sandbox.read("report.html").len() < 600_000);
        let seen = in_browser(&sandbox);
        assert_eq!(seen["rows"], rows);
        assert!(seen["rowsAfterFilter"].as_u64().unwrap().abs_diff(rows / 3) <= 1);
        assert_eq!(
            seen["text"].as_str().unwrap().contains("Not shown: 2500 more runs"),
            size > 500
        );
    }
}

#[test]
fn junit_and_markdown_hold_the_verdicts_and_keep_text_as_text() {
    let sandbox = study();
    sandbox.call("report --output runs.XML").success();
    let xml = sandbox.read("runs.XML");
    let document = roxmltree::Document::parse(&xml).unwrap();
    let root = document.root_element();
    assert_eq!([root.attribute("tests"), root.attribute("failures")], [Some("3"), Some("1")]);
    let element = |name| document.descendants().find(|node| node.has_tag_name(name)).unwrap();
    assert_eq!(element("testcase").attribute("name").unwrap(), format!("j-1 case={MARKUP}"));
    assert!(element("failure").attribute("message").unwrap().contains("exit status 139"));
    assert!(element("failure").text().unwrap().contains(MARKUP));

    sandbox.call("report --output VALIDATED.md").success();
    let table = sandbox.read("VALIDATED.md");
    assert!(table.contains("| j | local | failed | 2 of 3 |") && !table.contains('<'), "{table}");
    for (part, bars) in table.split("\n\n").zip([9, 7]) {
        let has_all_cells = |line: &str| line.replace("\\|", "").matches('|').count() == bars;
        assert!(part.lines().all(has_all_cells), "{table}");
    }
    sandbox.call("report j-1 --output VALIDATED.md").success();
    assert!(sandbox.read("VALIDATED.md").contains("passed | 1 of 1 (2 more not included)"));
}

#[test]
fn the_table_names_the_commit_that_last_passed() {
    let sandbox = project(
        "echo e = 1",
        "command = './program'\nmetric.e = { pattern = 'e = (.)', expect = 1 }",
    );
    let commit = "git init -q; git add .; git -c user.name=a -c user.email=a@b commit -qm one";
    let head = sandbox.bash(&format!("{commit}; git rev-parse --short=10 HEAD")).success().stdout;
    sandbox.call("run j").success();
    sandbox.script("program", "echo e = 2");
    sandbox.call("run j").status(1);
    sandbox.call("report --output table.md").success();
    let (table, head) = (sandbox.read("table.md"), head.trim());
    for part in
        [&format!("failed; last passed at {head}"), &format!("{head} + uncommitted"), "e = 1"]
    {
        assert!(table.contains(part), "{part} is not in {table}");
    }
}

#[test]
fn what_cannot_be_reported_is_refused_and_nothing_is_lost() {
    let sandbox = project("true", "command = './program'");
    sandbox.call("report --output a.html").status(2).says("no runs yet");
    let runs = sandbox.runs("run j --repeat 2");
    sandbox.call("report --output a.pdf").status(2).says(".html");
    sandbox.call("report --output none/a.html").status(2).says("cannot write none/a.html");
    sandbox.write("README.md", "# Mine\n");
    sandbox.call("report --output README.md").status(2).says("did not write");
    assert_eq!(sandbox.read("README.md"), "# Mine\n");
    std::fs::write(file_of(&runs[0], "run.json"), "").unwrap();
    let report =
        sandbox.call("report --json --output a.html").success().says("j-1/run.json is damaged");
    assert_eq!(report.json()["runs"], 1);
}
