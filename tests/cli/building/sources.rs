use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use super::*;

const GIT: &str = "git() { command git -c user.name=t -c user.email=t@example.org \
                   -c protocol.file.allow=always -c init.defaultBranch=main \"$@\"; }";

/// Commits `word` in the repository `../NAME`, and returns the commit.
fn commit(sandbox: &Sandbox, name: &str, word: &str) -> String {
    sandbox.write(format!("../{name}/word"), word);
    let lines = "git init -q; git add -A; git commit -qm word; git rev-parse HEAD";
    git(sandbox, name, lines).trim().to_owned()
}

fn git(sandbox: &Sandbox, name: &str, lines: &str) -> String {
    sandbox.bash(&format!("{GIT}; cd ../{name}; {lines}")).success().stdout
}

/// Serves the files of `folder` on this machine, and returns their address.
fn serve(folder: PathBuf) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let request: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
            let name = request[0].split([' ', '?']).nth(1).unwrap().trim_start_matches('/');
            let (status, body) = match std::fs::read(folder.join(name)) {
                Ok(body) => ("200 OK", body),
                Err(_) => ("404 Not Found", Vec::new()),
            };
            let head = format!("HTTP/1.0 {status}\r\nContent-Length: {}\r\n\r\n", body.len());
            stream.write_all(&[head.into_bytes(), body].concat()).ok();
        }
    });
    address
}

#[test]
fn a_branch_stays_pinned_until_it_is_updated() {
    let sandbox = Sandbox::new();
    let first = commit(&sandbox, "repo", "one");
    sandbox.depend_on("git = '../repo'\nref = 'main'");
    assert_eq!(sandbox.word(), "one");
    let lock = sandbox.read("sortie.lock");
    assert!(lock.contains("format = 1") && lock.contains(&first), "{lock}");

    let second = commit(&sandbox, "repo", "two");
    let written = || sandbox.path().join("sortie.lock").metadata().unwrap().modified().unwrap();
    let before = written();
    sandbox
        .bash(
            "rm -rf \"$SORTIE_HOME\" || { chmod -R u+w \"$SORTIE_HOME\"; rm -r \"$SORTIE_HOME\"; }",
        )
        .success();
    assert_eq!(sandbox.word(), "one");
    sandbox.call("fetch").success();
    assert_eq!(written(), before);

    sandbox.call("fetch --update dep").success().says(&format!("to {}", &second[..12]));
    sandbox.call("build").success().says("dep (source changed)");
    assert_eq!(sandbox.word(), "two");
    assert!(!sandbox.read("sortie.lock").contains(&first));
}

#[test]
fn every_kind_of_ref_is_found() {
    let sandbox = Sandbox::new();
    let first = commit(&sandbox, "repo", "one");
    git(&sandbox, "repo", "git tag -am tag v1.0; git branch old");
    commit(&sandbox, "repo", "two");
    let repository = format!("git = 'file://{}'", sandbox.beside("repo").display());
    for name in ["v1.0", "old", &first, &first[..8], "v{version}"] {
        sandbox.depend_on(&format!("{repository}\nref = '{name}'\nversion = '1.0'"));
        assert_eq!(sandbox.word(), "one", "{name}");
    }
    assert_eq!(sandbox.read("sortie.lock").matches("[[source]]").count(), 1);
    sandbox.depend_on(&format!("{repository}\nref = 'v1.1'"));
    sandbox.call("build").status(2).says("no branch, tag or commit `v1.1`").says("`v1.0`");
    sandbox.depend_on(&format!("{repository}\nref = '--upload-pack=false'"));
    sandbox.call("build").status(2).says("not a branch");
    sandbox.depend_on("git = '../absent'").call("build").status(2).says("cannot download");

    // A server of plain files gives no shallow history.
    git(&sandbox, "repo", "git update-server-info");
    sandbox.depend_on(&format!("git = '{}/.git'", serve(sandbox.beside("repo"))));
    assert_eq!(sandbox.word(), "two");
}

#[test]
fn submodules_come_at_their_recorded_commits() {
    let sandbox = Sandbox::new();
    commit(&sandbox, "inner", "recorded");
    commit(&sandbox, "outer", "outer");
    git(&sandbox, "outer", "git submodule -q add ../inner part; git commit -qm part");
    commit(&sandbox, "inner", "later");
    let outer = sandbox.beside("outer");
    sandbox.depend_on(&format!("git = 'file://{}'\nsubdir = 'part'", outer.display()));
    assert_eq!(sandbox.word(), "recorded");
}

#[test]
fn every_kind_of_archive_is_unpacked() {
    if !["xz", "bzip2", "zstd", "zip"].into_iter().all(require) {
        return;
    }
    let sandbox = Sandbox::new();
    for (file, packing) in [
        ("a.tar", "tar cf ../a.tar top"),
        ("a.tar.xz", "tar cJf ../a.tar.xz ./top"),
        ("a.tar.bz2", "tar cjf ../a.tar.bz2 -C top ."),
        ("a.tar.zst", "tar --zstd -cf ../a.tar.zst top"),
        ("a.crate", "tar czf ../a.crate top"),
        ("a é.zip", "zip -qr '../a é.zip' top"),
    ] {
        sandbox.write("../files/top/word", file);
        sandbox.bash(&format!("cd ../files; {packing}")).success();
        sandbox.depend_on(&format!("url = 'file://{}'", sandbox.beside(file).display()));
        assert_eq!(sandbox.word(), file);
    }
}

#[test]
fn a_bad_download_is_refused_with_its_cause_and_leaves_nothing() {
    let sandbox = Sandbox::new();
    let sum = sandbox.archive("dep", "one");
    sandbox.write("../page.tar.gz", "<html>Please sign in</html>");
    let spoiling = "head -c 60 dep.tar.gz >cut.tar.gz; cd dep; tar czPf ../up.tar.gz ../dep/word";
    sandbox.bash(&format!("cd ..; {spoiling}")).success();
    let server = serve(sandbox.beside(""));
    for (file, keys, cause) in [
        ("dep", format!("sha256 = '{}'", "0".repeat(64)), sum.as_str()),
        ("dep", "sha256 = 'abc'".into(), "64 hexadecimal"),
        ("dep", "path = '.'".into(), "not both"),
        ("dep", "ref = 'main'".into(), "goes with `git`"),
        ("absent", String::new(), "404"),
        ("page", String::new(), "Please sign in"),
        ("cut", String::new(), "cut short"),
        ("up", String::new(), "outside"),
    ] {
        sandbox.depend_on(&format!("url = '{server}/{file}.tar.gz'\n{keys}"));
        sandbox.call("build").status(2).says(cause).says("sortie.toml:");
        assert!(
            sandbox.stored("sources").is_empty() && !sandbox.path().join("sortie.lock").exists()
        );
    }
    sandbox.depend_on(&format!("url = '{server}/dep.tar.gz'\nsha256 = '{}'", sum.to_uppercase()));
    assert_eq!(sandbox.word(), "one");
}

#[test]
fn an_archive_without_a_checksum_is_held_to_its_first_download() {
    let sandbox = Sandbox::new();
    let first = sandbox.archive("dep", "one");
    sandbox.depend_on("url = '../dep.tar.gz'").call("fetch").success();
    assert!(sandbox.read("sortie.lock").contains(&first));
    sandbox.archive("dep", "two");
    sandbox
        .bash(
            "rm -rf \"$SORTIE_HOME\" || { chmod -R u+w \"$SORTIE_HOME\"; rm -r \"$SORTIE_HOME\"; }",
        )
        .success();
    sandbox.call("build").status(2).says("wrong checksum").says("fetch --update dep");
    sandbox.call("fetch --update").success();
    assert_eq!(sandbox.word(), "two");

    let lock = sandbox.read("sortie.lock");
    sandbox.write("sortie.lock", format!("\u{feff}{}", lock.replace('\n', "\r\n")));
    assert!(sandbox.built("").is_empty());
    sandbox.write("sortie.lock", format!("<<<<<<< HEAD\n{lock}"));
    sandbox.call("build").status(2).says("sortie.lock:1").says("remove it");
}

#[test]
fn after_fetch_a_build_needs_no_origin_and_a_dry_run_takes_none() {
    let sandbox = Sandbox::new();
    sandbox.archive("dep", "one");
    sandbox.archive("other", "elsewhere");
    commit(&sandbox, "repo", "project");
    sandbox.recipe(&format!(
        "name = 'app'\n[build]\ngit = '../repo'\n{SAY}[package.dep]\nurl = '../dep.tar.gz'\n{SAY}{JOB}\
         [on.lumi.package.dep]\nurl = '../other.tar.gz'\n"
    ));
    sandbox.call("run --dry-run").success().says("Would fetch dep");
    assert!(sandbox.is_untouched() && !sandbox.path().join("sortie.lock").exists());
    sandbox.call("fetch --site lumi").success();
    let fetched = sandbox.call("fetch --json").success().json();
    assert_eq!(fetched["sources"].as_array().unwrap().len(), 2);
    assert!(sandbox.read("sortie.lock").contains("other.tar.gz"));
    sandbox.bash("rm -r ../repo ../dep.tar.gz").success();
    sandbox.call("clean").success();
    assert_eq!(sandbox.word(), "project");
    assert!(sandbox.stored("trees").is_empty());
    sandbox.call("clean --all").success();
    assert!(sandbox.stored("sources").is_empty());
}
