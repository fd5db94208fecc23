//! sortie removes and replaces only what it made, and nothing that a run needs.

use super::*;
use crate::running::{assert_state, text};
use crate::support::require;

/// A project that builds `app`, with the tables `more`.
fn project(more: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("app.c", format!("#define V 1\n{PRINTS_V}"));
    sandbox.write("Makefile", "app: app.c\n");
    sandbox.recipe(&format!("name = 'app'\n[build]\n{more}"));
    sandbox
}

#[test]
fn folders_that_are_only_named_like_ours_stay() {
    let sandbox = project("[job.a]\ncommand = 'app'");
    let run = sandbox.one("run");
    let make = format!(
        "cd \"$SORTIE_HOME/store\"; own=$(echo app-*); cp -a $own app-202612310210; cp -a trees/app-* trees/app-202612310210
         cp -a {0} {0}-backup; mkdir -p 550e8400-e29b-41d4-a716-446655440000 .partial-results {0}/../mine-7; echo >projects/mine.json
         touch -d 2001-01-01 .partial-results; echo $own",
        text(&run["dir"])
    );
    let own = sandbox.bash(&make).success().stdout;
    sandbox.call("clean --all").success();
    sandbox.call("clean --all").success();
    let kept = format!(
        "cd \"$SORTIE_HOME/store\"; ls -d {{.,trees}}/app-202612310210 550e* .partial-results projects/mine.json {0}-backup \"$(dirname {0})/mine-7\"; test ! -e {0} -a ! -e {own}",
        text(&run["dir"])
    );
    sandbox.bash(&kept).success();
}

#[test]
fn a_run_that_failed_can_be_resumed_after_clean() {
    let sandbox = project(
        "[job.a]\ninputs = 'deck'\ncheckpoint = 'state'\ncommand = \"bash -c 'touch state; false'\"\n\
         restart = \"bash -c 'app; cat deck {source}/deck'\"",
    );
    sandbox.write("deck", "first\n");
    sandbox.call("run").status(1);
    sandbox.bash("sed -i s/1/2/ app.c; echo second >deck; sortie build; sortie clean; sortie clean --builds").success();
    let run = sandbox.one("resume");
    assert_eq!(output_of(&run), "v = 1\nfirst\nfirst\n");
    sandbox.call("clean --builds").success();
    let left = "cd \"$SORTIE_HOME\"; ls store/frozen store/snapshots | grep project || :";
    assert_eq!(sandbox.bash(left).stdout, "");
    let inputs = "ls \"$SORTIE_HOME\"/runs/project-*/.inputs | wc -l";
    assert_eq!(sandbox.bash(inputs).stdout, "1\n");
    sandbox.call("clean --runs").success();
    assert_eq!(sandbox.bash(inputs).stdout, "0\n");
}

#[test]
fn a_run_that_another_reads_stays() {
    let sandbox = Sandbox::new();
    sandbox.recipe("[job.mesh]\ncommand = 'touch mesh'\n[job.solve]\ndepends_on = 'mesh'\ninputs = '{run.mesh}/mesh'\ncommand = 'false'");
    let mesh = sandbox.runs("run solve").remove(0);
    sandbox.call("clean mesh").success().says("keeping 1 run");
    sandbox.write(
        "../other/sortie.toml",
        format!("[job.a]\ndata = '{}/mesh'\ncommand = 'false'", text(&mesh["dir"])),
    );
    sandbox.call("-C ../other run").status(1);
    sandbox.call("clean --runs").success().says("keeping 1 run");
    sandbox.call("-C ../other clean --runs").success();
    assert!(file_of(&mesh, "mesh").exists());
    sandbox.call("clean --runs").success();
    assert!(sandbox.runs("status").is_empty());
}

#[test]
fn on_a_terminal_clean_asks_before_it_removes_output() {
    let sandbox = Sandbox::new();
    sandbox.recipe("[job.a]\ncommand = \"bash -c 'head -c 2M /dev/zero >out'\"");
    sandbox.call("run").success();
    let answer = |reply: &str| {
        sandbox.bash(&format!("echo {reply} | script -qec 'sortie clean --runs' /dev/null"))
    };
    answer("n").status(2).says("Remove 1 run with all their output, 3M?");
    assert_eq!(sandbox.runs("status").len(), 1);
    answer("y").success();
    assert!(sandbox.runs("status").is_empty());
}

#[test]
fn what_a_colleague_uses_or_what_cannot_be_read_stays() {
    let sandbox = project(
        "needs = 'lib'\n[package.lib]\nscript = 'echo 1 >{prefix}/word'\n[job.a]\ncommand = 'false'",
    );
    if !rustix::process::geteuid().is_root() {
        // One user can only shut a folder against themselves.
        sandbox.bash("! sortie run; chmod 0 \"$SORTIE_HOME\"/runs/project-*").success();
        let outcome = sandbox.call("-C .. clean --builds");
        sandbox.bash("chmod 700 \"$SORTIE_HOME\"/runs/project-*").success();
        outcome.says("cannot be told");
        return;
    }
    assert!(require("setpriv"));
    let script = r#"cd ..; chmod 755 .; cp "$(command -v sortie)" program; install -d -m 2775 -g 61000 store
        as() { setpriv --reuid "$1" --regid 61000 --clear-groups env -C "$PWD/$1" -u SORTIE_HOME HOME="$PWD/$1.home" TMPDIR="$PWD/$1.home" \
            PATH=/usr/bin:/bin bash -c 'umask 002; exec "$@"' - "$PWD/program" "${@:2}"; }
        for user in 61001 61002; do
            cp -r project $user; mkdir $user.home; chown -R $user $user $user.home; chmod 700 $user $user.home
            as $user config store "$PWD/store"
        done
        as 61002 build; ! as 61001 run
        sed -i s/"echo 1"/"echo 2"/ 6100?/sortie.toml; as 61001 build; as 61002 build
        # A colleague's failed build leaves a private folder under the name that both would use.
        sed -i 's/echo 2/test -O ~ -a -e ~\/fine; &/' 6100?/sortie.toml; ! as 61002 build; touch 61001.home/fine; as 61001 build
        as 61002 clean --all; as 61001 resume"#;
    sandbox
        .bash(script)
        .status(1)
        .says("Removed")
        .says("Resumed")
        .says("the command failed with exit status 1");
}

#[test]
fn files_of_a_newer_format_are_neither_replaced_nor_removed() {
    let sandbox = project(
        "needs = 'lib'\n[package.lib]\nurl = '../lib.tar'\nsystem = 'none'\n[job.a]\ncommand = 'false'",
    );
    sandbox.bash("mkdir ../lib; echo >../lib/x; tar -C .. -cf ../lib.tar lib; ! sortie run; cp -a \"$SORTIE_HOME\" ../kept").success();
    let listing =
        "cd \"$SORTIE_HOME\"; find . -name '*.json' -o -name .made-by-sortie | grep -v built-with";
    let files = sandbox.bash(listing).success().stdout;
    assert!(files.lines().count() > 12, "{files}");
    for file in files.lines() {
        let script = format!(
            "chmod -R u+w \"$SORTIE_HOME\"; rm -r \"$SORTIE_HOME\"; cp -a ../kept \"$SORTIE_HOME\"; file=$SORTIE_HOME/{file}
             sed -i -E 's/\"format\": ?1/\"format\": 2/' \"$file\"; cp \"$file\" ../newer; echo >>app.c
             sortie build || :; sortie status || :; sortie clean --all || :; cmp \"$file\" ../newer"
        );
        assert_eq!(sandbox.bash(&script).status, 0, "{file}");
    }
}

#[test]
fn a_command_replaces_only_what_it_wrote() {
    let sandbox = Sandbox::new();
    sandbox.recipe("[job.a]\ncommand = 'true'");
    assert_state(&sandbox.one("run"), "passed", "");
    let reports = ["html", "md", "xml", "csv"].map(|ending| ("report --output", ending));
    for (command, ending) in
        reports.into_iter().chain([("compare a --output", "csv"), ("place --svg", "svg")])
    {
        let (name, call) = (format!("out.{ending}"), format!("{command} out.{ending}"));
        sandbox.write(&name, "my own\n");
        sandbox.call(&call).status(2).says("did not write");
        assert_eq!(sandbox.read(&name), "my own\n");
        sandbox.bash(&format!("rm {name}; sortie {call}; sortie run; sortie {call}")).success();
        sandbox
            .bash(&format!("rm \"$SORTIE_HOME/state/written.json\"; sortie run; sortie {call}"))
            .success();
        sandbox.bash(&format!("sed -i '2s/$/ my note/' {name}; sortie {call}")).status(2);
    }
    sandbox.write("report.html", "my own\n");
    sandbox.call("report").status(2);
}

#[test]
fn man_replaces_only_its_own_pages() {
    let sandbox = Sandbox::new();
    sandbox.bash("sortie man ../pages && sortie man ../pages").success();
    sandbox.write("../pages/sortie-run.1", "my notes");
    sandbox.call("man ../pages").status(2).says("sortie did not write");
    assert_eq!(sandbox.read("../pages/sortie-run.1"), "my notes");
}
