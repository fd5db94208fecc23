use super::*;
use crate::support::Background;

/// `base`, then `dep` on it. The build of `dep` runs `first` first, and each build counts itself.
fn chain(sandbox: &Sandbox, first: &str) {
    if !sandbox.beside("dep").exists() {
        sandbox.archive("base", "base");
        sandbox.archive("dep", "one");
    }
    let counting =
        |name: &str| format!("after = 'echo {name} >>~/builds'\nurl = '../{name}.tar.gz'");
    let dep = SAY.replacen("mkdir", &format!("{first}\nmkdir"), 1);
    sandbox.recipe(&format!(
        "[package.base]\n{}\n{SAY}[package.dep]\nneeds = 'base'\n{}\n{dep}{JOB}",
        counting("base"),
        counting("dep")
    ));
}

/// Stops until `~/go` exists.
const PAUSE: &str = "echo $$ >~/paused; until [ -e ~/go ]; do sleep 0.1; done";

fn paused_build(sandbox: &Sandbox) -> Background {
    let building = sandbox.spawn(["build"]);
    let mark = sandbox.beside("home/paused");
    wait_until("the build to pause", || mark.metadata().is_ok_and(|file| file.len() > 0));
    building
}

#[test]
fn a_build_never_changes_the_source_and_keeps_its_tree_only_for_a_job() {
    let sandbox = Sandbox::new();
    let lists = "cmake_minimum_required(VERSION 3.10)\nproject(p NONE)\n\
                 file(APPEND ${CMAKE_SOURCE_DIR}/word +)\nfile(COPY word DESTINATION .)\n\
                 install(FILES word DESTINATION share)\n";
    sandbox.write("../app/CMakeLists.txt", lists);
    sandbox.archive("app", "word = one");
    for (file, word, trees) in [
        ("{prefix}/share/word", "one+", 0),
        ("{source}/word", "one", 0),
        ("{build}/word", "one+", 1),
    ] {
        sandbox.recipe(&format!(
            "[build]\nurl = '../app.tar.gz'\n[job.a]\ncommand = 'cat {file}'\nmetric.word.pattern = 'word = (.*)'"
        ));
        assert_eq!((sandbox.word().as_str(), sandbox.stored("trees").len()), (word, trees));
    }
    assert!(sandbox.built("").is_empty());
    assert_eq!(sandbox.word(), "one+");
}

#[test]
fn a_colleague_s_store_is_used_and_left_untouched() {
    let (mut sandbox, listing) = (Sandbox::new(), "find ../sortie -printf '%p %C@\\n'");
    chain(&sandbox, "");
    let theirs = sandbox.packages("");
    let (store, before) = (sandbox.sortie_home().join("store"), sandbox.bash(listing).stdout);
    sandbox.write("../mine/config.toml", format!("shared_stores = ['{}']", store.display()));
    let mine = sandbox.beside("mine");
    sandbox.env("SORTIE_HOME", mine).bash("rm ../*.tar.gz").success();
    assert_eq!(prefix(&sandbox.packages("")[1]), prefix(&theirs[1]));
    assert_eq!(sandbox.word(), "one");
    chain(&sandbox, ": changed");
    assert_eq!(sandbox.built(""), ["dep"]);
    sandbox.call("clean --all").success();
    assert_eq!(sandbox.bash(listing).stdout, before);

    // What was built on their prefix does not outlive it.
    sandbox.call("build").success();
    std::fs::remove_dir_all(prefix(&theirs[0])).unwrap();
    assert_eq!(sandbox.built(""), ["base", "dep"]);
}

#[test]
fn a_purge_is_noticed_in_a_prefix_and_in_a_source() {
    let sandbox = Sandbox::new();
    chain(&sandbox, "");
    let packages = sandbox.packages("");
    sandbox.bash("rm ../sortie/store/sources/dep-*/src/word").success();
    assert!(sandbox.built("").is_empty());
    std::fs::remove_file(prefix(&packages[1]).join("bin/say")).unwrap();
    sandbox.call("build").success().says("Fetching dep").says("missing or incomplete");
    assert_eq!(
        (sandbox.word().as_str(), &*sandbox.read("../home/builds")),
        ("one", "base\ndep\ndep\n")
    );
}

#[test]
fn two_builds_at_once_share_the_work() {
    let sandbox = Sandbox::new();
    chain(&sandbox, PAUSE);
    let (first, second) = (paused_build(&sandbox), sandbox.spawn(["build"]));
    wait_until("the second to wait", || second.stderr().contains("Waiting"));
    sandbox.write("../home/go", "");
    first.wait().success();
    second.wait().success();
    assert_eq!(sandbox.read("../home/builds"), "base\ndep\n");
}

#[test]
fn after_a_kill_the_lock_is_recovered_and_the_build_goes_on_from_that_package() {
    let sandbox = Sandbox::new();
    chain(&sandbox, PAUSE);
    let building = paused_build(&sandbox);
    let group = "kill -9 -- -$(cut -d' ' -f5 /proc/$(cat ~/paused)/stat)";
    sandbox.bash(group);
    building.wait().status(137);
    sandbox.write("../home/go", "");
    assert_eq!(sandbox.built(""), ["dep"]);
    assert_eq!(sandbox.word(), "one");
}

#[test]
fn a_stopped_build_keeps_what_it_had_compiled() {
    let sandbox = Sandbox::new();
    let rules = "all: slow\n\ttest -e ~/go\nslow:\n\techo slow >>~/builds; cp /bin/true slow\n";
    sandbox.write("../dep/Makefile", rules);
    sandbox.archive("dep", "");
    sandbox.recipe("[package.dep]\nurl = '../dep.tar.gz'");
    sandbox.call("build dep").status(2).says("build.log");
    sandbox.write("../home/go", "");
    assert!(prefix(&sandbox.packages("dep")[0]).join("bin/slow").exists());
    assert_eq!(sandbox.read("../home/builds"), "slow\n");
}

#[test]
fn a_full_disk_is_named_and_leaves_nothing_that_looks_finished() {
    let sandbox = Sandbox::new();
    chain(&sandbox, "head -c 3000000 /dev/zero >{prefix}/large");
    sandbox.write("../large/zeros", vec![0; 3_000_000]);
    sandbox.archive("large", "");
    sandbox.write("../second/sortie.toml", "[build]\nurl = '../large.tar.gz'\nsystem = 'none'");
    let lines = "mount -t tmpfs -o size=2m none $SORTIE_HOME
        sortie -C ../second build 2>&1 | grep 'No space left'
        if sortie build; then exit 1; fi
        ls $SORTIE_HOME/store
        mount -o remount,size=500m $SORTIE_HOME
        sortie -C ../second build >&2
        sortie run >&2";
    let outcome = sandbox.run("unshare", ["--map-root-user", "--mount", "bash", "-ec", lines]);
    let outcome = outcome.success().says("disk or quota is full").says("word = one");
    assert!(outcome.stdout.contains("base-") && !outcome.stdout.contains("dep-"), "{outcome}");
    assert_eq!(sandbox.read("../home/builds"), "base\ndep\n");
}

#[test]
fn a_full_disk_is_named_although_the_build_has_removed_what_filled_it() {
    let sandbox = Sandbox::new();
    sandbox.recipe("[build]\nscript = 'cat /dev/zero >large 2>&- || rm large; false'");
    let lines = "mount -t tmpfs -o size=8m none $SORTIE_HOME; sortie build";
    let outcome = sandbox.run("unshare", ["--map-root-user", "--mount", "bash", "-ec", lines]);
    outcome.says("failed with status 1").says("disk or quota is full");
}

#[test]
fn clean_needs_no_room_to_make_room() {
    for fill in ["cat /dev/zero >full", "seq 1000 | xargs touch"] {
        let sandbox = Sandbox::new();
        sandbox.recipe("[build]\nscript = 'touch {prefix}/made'\n[job.a]\ncommand = 'true'");
        let lines = format!(
            "mount -t tmpfs -o size=200m,nr_inodes=500 none $SORTIE_HOME
            sortie run
            (cd $SORTIE_HOME && ! {{ {fill}; }} 2>/dev/null)
            if sortie run; then exit 1; fi
            sortie clean --runs
            (cd $SORTIE_HOME && ! {{ {fill}; }} 2>/dev/null)
            sortie clean --builds"
        );
        let outcome = sandbox.run("unshare", ["--map-root-user", "--mount", "bash", "-ec", &lines]);
        let outcome = outcome.success().says("No space left");
        assert!(
            outcome.stdout.contains("/a-1\n") && outcome.stdout.contains("/trees/"),
            "{outcome}"
        );
    }
}

#[test]
fn an_installed_package_is_used_in_place() {
    let sandbox = Sandbox::new();
    for name in ["recipe", "configured"] {
        sandbox.script(format!("../home/{name}/bin/say"), &format!("echo word = {name}"));
    }
    sandbox.depend_on("url = '../absent.tar.gz'\nprefix = '$HOME/recipe'");
    assert_eq!(sandbox.word(), "recipe");
    sandbox.depend_on("prefix = '$UNSET/x'").call("build").status(2).says("$UNSET");
    sandbox.depend_on("prefix = 'absent'").call("build").status(2).says("no such folder");
    sandbox.call("config package.dep.prefix ~/configured").success();
    assert_eq!(sandbox.word(), "configured");
    sandbox.call("clean --all").success();
    assert_eq!(sandbox.word(), "configured");
}

#[test]
fn an_up_to_date_build_lists_no_folder_of_the_store() {
    if !require("strace") {
        return;
    }
    let sandbox = Sandbox::new();
    chain(&sandbox, "");
    sandbox.call("build").success();
    let traced =
        sandbox.bash("strace -fy -e trace=getdents64,execve sortie build").success().stderr;
    let lists_one = |line: &str| line.contains("/store/") && !line.contains("/store/locks");
    assert!(traced.contains("execve") && !traced.lines().any(lists_one), "{traced}");
}
