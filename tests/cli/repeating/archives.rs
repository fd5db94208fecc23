//! What an archive holds and leaves out, and what is refused as one.

use super::*;
use crate::support::Cluster;

#[test]
fn an_archive_holds_no_secret() {
    let mut sandbox = Sandbox::new();
    sandbox.env("MY_TOKEN", "SECRET-of-the-shell");
    sandbox.recipe(
        "[build]\nscript = 'cp parser.c {prefix}'\n[job.a]\nenv.API_KEY = 'SECRET-of-the-recipe'\n\
         command = \"bash -c 'echo seen $API_KEY $MY_TOKEN; cat {source}/.env {source}/mine; exit 1'\"",
    );
    sandbox.write("parser.c", "token = next_token(line);\n");
    sandbox.write("fetch.sh", "curl https://example.org\n");
    sandbox.bash(&format!("git init -q; git add -A; {GIT} commit -qm first")).success();
    sandbox.write("fetch.sh", "curl https://me:SECRET-of-an-address@example.org\n");
    sandbox.write(".env", "DATABASE=SECRET-of-dot-env\n");
    sandbox.write("settings.py", "password = 'SECRET-of-the-code'\n");
    sandbox.bash("gzip -k settings.py").success();
    let key = "SECRETofAKeyAAAAAAAAAAAAAAAAAAAAAAAAAAAA";
    sandbox.write(
        "deploy",
        format!("-----BEGIN PRIVATE KEY-----\n{key}\n-----END PRIVATE KEY-----\n"),
    );
    sandbox.write("mine", "SECRET of its owner\n");
    sandbox.write("shut/notes", "SECRET of a folder\n");
    sandbox.bash("chmod 600 mine; chmod 700 shut").success();
    assert_eq!(output_of(&sandbox.one("run a")).matches("SECRET").count(), 4);

    let packed = sandbox.call("report --output ../a.tar.gz --json").success().json();
    assert_eq!(packed["left_out"].as_array().unwrap().len(), 7, "{packed}");
    let all = sandbox.bash("tar -xzOf ../a.tar.gz").success().stdout;
    assert!(
        all.contains("next_token") && all.contains("seen ***") && all.contains("<!doctype html>")
    );
    assert_eq!(Vec::from_iter(all.lines().filter(|line| line.contains("SECRET"))), [""; 0]);
    let again = sandbox.call("rerun ../a.tar.gz").status(1);
    again.says("does without 7 files").says("the secret in `API_KEY`");
}

#[test]
fn ordinary_files_and_values_stay_and_the_user_has_the_last_word() {
    let sandbox = Sandbox::new();
    sandbox.recipe("[job.a]\ninputs = '*'\ncommand = 'echo resnet50_v2 0.000125'");
    sandbox.write("README.md", "http://user:password@proxy.example.org\n");
    sandbox.write("deck", "# https://matsci.org/t/lost-atoms-error-in-npt/1 needs no password\n");
    sandbox.write("modules.env", "module load gcc\n");
    sandbox.write("prod.env", "LR=0.000125\nMODEL=resnet50_v2\n");
    sandbox.write("check.py", "\npassword = 'needs1'\n");
    sandbox.call("run a").success();
    let packed =
        sandbox.call("report -o ../a.tar.gz --json").success().says("check.py: its line 2").json();
    assert_eq!(packed["left_out"].as_array().unwrap().len(), 2, "{packed}");
    assert_eq!(
        sandbox
            .bash("tar -xzOf ../a.tar.gz a/runs/a-1/job.out")
            .stdout
            .matches("resnet50_v2 0.000125")
            .count(),
        1
    );
    sandbox.call("report -o ../a.tar.gz --include check.py --include prod.env").success();
    sandbox.call("rerun ../a.tar.gz --strict").success();
}

#[test]
fn ignored_hidden_and_outside_files_are_packed_only_if_the_run_needed_them() {
    let sandbox = Sandbox::new();
    sandbox.recipe(
        "[build]\nscript = 'cat ?uilt >{prefix}/sum'\n[job.a]\n\
         command = 'bash {source}/go.sh {source} {prefix}'\nmetric.n.pattern = 'n = (.*)'",
    );
    let script = "# See notes/review.txt\ncd $1; i=1\n\
                  echo n = $(cat $2/sum tables/one .rate near part_$i.dat $(cat more/list) | tr -d '\\n')\n";
    sandbox.write("go.sh", script);
    sandbox.write(".gitignore", "built\nnotes/\ntables/\nmore/\nold/\n*.dat\n");
    sandbox.write("README.md", "The notes/ are mine.\n");
    let needed = ["built", "tables/one", ".rate", "../outer", "part_1.dat", "more/last"];
    needed.iter().zip(1..).for_each(|(name, digit)| _ = sandbox.write(name, format!("{digit}\n")));
    sandbox.write("more/list", "more/last\n");
    for name in
        ["notes/review.txt", "tables/two", ".editor/state", "../other", "old/go.sh", "b.dat"]
    {
        sandbox.write(name, format!("PRIVATE {name}\n"));
    }
    sandbox.bash("git init -q; ln -s ../outer near; ln -s ../other far").success();
    assert_eq!(output_of(&sandbox.one("run a")).trim(), "n = 123456");
    sandbox.call("clean --builds").success();
    let private = || sandbox.bash("tar -xzOf ../a.tar.gz | grep ^PRIVATE || true").stdout;

    let packed = sandbox.call("report -o ../a.tar.gz").success();
    packed.says("Left out 7 ignored").says("Included 7 ignored").says("2 in more/, near");
    assert_eq!(private(), "");
    let colleague = Sandbox::new();
    colleague.write("../a.tar.gz", std::fs::read(sandbox.path().join("../a.tar.gz")).unwrap());
    colleague
        .call("rerun ../a.tar.gz --strict")
        .success()
        .says("without 7")
        .says("1 value identical");
    sandbox.call("report -o ../a.tar.gz --include notes").success();
    assert_eq!(private(), "PRIVATE notes/review.txt\n");
    sandbox.call("report -o ../a.tar.gz --include none").status(2).says("no run has a copy");
}

#[test]
fn a_large_input_and_data_are_listed_and_taken_from_the_receiver() {
    let sandbox = Sandbox::new();
    let make = "truncate -s 17M large; echo mesh >mesh";
    sandbox.bash(make).success();
    sandbox.recipe("[job.a]\ncommand = 'wc -c large mesh'\ninputs = 'large'\ndata = 'mesh'");
    let first = sandbox.one("run a");
    let digest = sandbox.bash("sha256sum large").stdout[..64].to_owned();
    sandbox.call("report a -o ../a.tar.gz").success().says("larger than 16 MiB").says(&digest);
    let colleague = Sandbox::new();
    colleague.write("../a.tar.gz", std::fs::read(sandbox.path().join("../a.tar.gz")).unwrap());
    let output = output_of(&first);
    drop(sandbox);
    colleague.call("rerun ../a.tar.gz").status(2).says("its data mesh").says("large (it is larger");
    colleague.bash(&format!("{make}; echo 1 | dd of=large conv=notrunc")).success();
    colleague.call("rerun ../a.tar.gz").status(2).says("large (it is larger");
    colleague.bash(&format!("rm large; {make}")).success();
    let again =
        colleague.call("rerun ../a.tar.gz --json").success().says("only their sizes").json();
    assert_eq!(output_of(&again["runs"][0]), output);
}

#[test]
fn on_another_site_the_account_and_the_partition_stay_behind() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.recipe(
        "[job.a]\ncommand = 'echo n = 1'\npartition = 'compute'\nmetric.n.pattern = 'n = (.*)'",
    );
    sandbox.call("run a --time 2m --account senders --sbatch=--mail-user=sender").success();
    sandbox.call("report a -o ../a.tar.gz").success();
    let colleague = Sandbox::new();
    colleague.write("../a.tar.gz", std::fs::read(sandbox.path().join("../a.tar.gz")).unwrap());
    let script = colleague
        .call("rerun ../a.tar.gz --site lumi --account project_1 --dry-run")
        .success()
        .stdout;
    assert!(
        script.contains("--account=project_1") && script.contains("--time=00:02:00"),
        "{script}"
    );
    assert!(!script.contains("sender") && !script.contains("=compute"), "{script}");
    assert!(colleague.is_untouched());
    colleague.call("rerun ../a.tar.gz").success().says("1 value identical");
}

#[test]
fn a_damaged_or_foreign_archive_is_refused_by_name() {
    let sandbox = Sandbox::new();
    sandbox.write("deck", "n = 1\n");
    sandbox.recipe("[job.a]\ncommand = 'cat deck'\ninputs = 'deck'").call("run").success();
    sandbox.call("report -o ../good.tar.gz").success();
    sandbox.call("report -o ../good.tar.gz").success();
    let private = sandbox.write("../home/private", "not for them\n");
    let edit = |from: &str, to: &str| format!("sed -i 's|{from}|{to}|' good/archive.json");
    let repacked = [
        ("echo 'n = 2' >$(find good -name deck)".to_owned(), "does not have its digest"),
        ("rm good/runs/a-1/job.out".into(), "job.out` is missing"),
        (format!("ln -sf {} good/runs/a-1/job.out", private.display()), "is a link"),
        ("echo >good/runs/a-1/job.diff".into(), "is not on its list"),
        ("rm good/archive.json".into(), "sortie did not write it"),
        (edit("\"format\": 1", "\"format\": 99"), "use a newer release"),
        (edit("\"folder\": \"a-1\"", "\"folder\": \"../..\""), "cannot name a run"),
        (edit("^        \"/", "\"/../../"), "cannot be the path of a file"),
    ];
    let repack = |change: &str| {
        let script =
            format!("cd ..; rm -rf good; tar -xzf good.tar.gz; {change}; tar -czf bad.tar.gz good");
        sandbox.bash(&script).success();
    };
    let refused = |words: &str| {
        for command in ["rerun", "compare", "report -o ../page.html"] {
            sandbox
                .call(&format!("{command} ../bad.tar.gz"))
                .status(2)
                .says("bad.tar.gz")
                .says(words);
        }
    };
    for (change, words) in repacked {
        repack(&change);
        refused(words);
    }
    for (script, words) in [
        ("head -c 900 ../good.tar.gz >../bad.tar.gz", "cut short"),
        ("tar -czPf ../bad.tar.gz ../home/private", "outside the archive's folder"),
        ("echo text >../bad.tar.gz", "neither a tar nor a zip"),
    ] {
        sandbox.bash(script).success();
        refused(words);
    }
    sandbox.call("report -o ../bad.tar.gz").status(2).says("sortie did not write");

    for keys in ["inputs = ['deck', '~/private']", "inputs = 'deck'\ndata = '~/private'"] {
        repack("true");
        let mut contents: Value =
            serde_json::from_str(&sandbox.read("../good/archive.json")).unwrap();
        let recipe = format!("[job.a]\ncommand = 'cat private'\n{keys}\n# \u{9b}2J");
        contents["calls"][0]["surroundings"]["recipe"] = recipe.into();
        sandbox.write("../edited.json", contents.to_string());
        repack("cp edited.json good/archive.json");
        let outcome = sandbox.call("rerun ../bad.tar.gz").status(2).says("cannot repeat a-1");
        assert!(!outcome.stderr.contains('\u{9b}'), "{}", outcome.stderr);
        outcome.says("home/private, which is not");
    }
    assert_eq!(sandbox.runs("status").len(), 1);
}
