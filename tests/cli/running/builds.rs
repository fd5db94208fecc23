use rustix::process::Signal;

use super::*;

const JOB: &str = "[job.a]\ncommand = 'app'\nmetric.word.pattern = 'word = (.*)'\n";

fn project(system: &str, keys: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("main.c", MAIN_C);
    set_word(&sandbox, "one");
    sandbox.recipe(&format!("name = 'app'\n[build]\nsystem = '{system}'\n{keys}\n{JOB}"));
    sandbox
}

fn set_word(sandbox: &Sandbox, word: &str) {
    sandbox.write("word.h", format!("#ifndef WORD\n#define WORD \"{word}\"\n#endif\n"));
}

#[track_caller]
fn word(sandbox: &Sandbox) -> String {
    let run = sandbox.one("run");
    assert_passed(&run);
    text(&run["metrics"]["word"]).to_owned()
}

fn build(sandbox: &Sandbox) -> Value {
    sandbox.call("build --json").success().json()["packages"][0].clone()
}

const CMAKE: &str =
    "cmake_minimum_required(VERSION 3.10)\nproject(app C)\nadd_executable(app main.c)\n";

#[test]
fn each_system_builds_rebuilds_and_leaves_the_source_alone() {
    let automake = "AC_INIT([app], [1])\nAM_INIT_AUTOMAKE([foreign])\nAC_PROG_CC\nAC_CONFIG_FILES([Makefile])\nAC_OUTPUT\n";
    for (system, keys, files) in [
        ("cmake", "", vec![("CMakeLists.txt", CMAKE)]),
        ("make", "", vec![("Makefile", "app: main.o\n\t$(CC) -o $@ $^\n")]),
        (
            "autotools",
            "",
            vec![
                ("configure.ac", automake),
                ("Makefile.am", "bin_PROGRAMS = app\napp_SOURCES = main.c\n"),
            ],
        ),
        ("script", "script = 'mkdir out {prefix}/bin; cc main.c -o {prefix}/bin/app'", vec![]),
    ] {
        let sandbox = project(system, keys);
        files.iter().for_each(|(name, text)| drop(sandbox.write(name, text)));
        let first = build(&sandbox);
        assert_eq!((&first["name"], &first["built"]), (&"app".into(), &true.into()), "{system}");
        assert_eq!(build(&sandbox)["built"], false, "{system}");
        set_word(&sandbox, "two");
        assert_eq!(word(&sandbox), "two", "{system}");
        let frozen = sandbox.run(format!("{}/bin/app", text(&first["prefix"])), [""; 0]);
        assert_eq!(frozen.stdout, "word = one\n", "{system}");
        assert_eq!(std::fs::read_dir(sandbox.path()).unwrap().count(), 3 + files.len(), "{system}");
    }
}

#[test]
fn configure_gets_the_compiler_and_flags_for_both_kinds_of_fortran() {
    let sandbox = project("autotools", "fflags = '-DOWN'\n[toolchain.default]\nfc = 'gfortran -w'");
    let configure = "AC_INIT([app], [1])\nAC_PROG_FC\nAC_CONFIG_FILES([Makefile])\nAC_OUTPUT\n";
    sandbox.write("configure.ac", configure);
    sandbox.write("Makefile.in", "all:\n\techo \"told $(F77) @FCFLAGS@\"\n");
    let log = sandbox.read(format!("{}/.sortie/build.log", text(&build(&sandbox)["prefix"])));
    assert!(log.contains("told gfortran -w -g -O2 -DOWN"), "{log}");
}

#[test]
fn with_no_build_system_the_scripts_are_frozen() {
    let sandbox = project("none", "");
    sandbox.script("app", "echo word = one");
    let first = build(&sandbox);
    sandbox.script("app", "echo word = two");
    assert_eq!(word(&sandbox), "two");
    assert!(sandbox.read(format!("{}/app", text(&first["prefix"]))).contains("one"));
}

#[test]
fn only_what_changed_is_compiled() {
    let sandbox = project("make", "");
    sandbox.write("other.c", "int other;\n");
    sandbox.write("Makefile", "app: main.o other.o\n\t$(CC) -o $@ $^\n");
    build(&sandbox);
    sandbox.write("other.c", "int other = 1;\n");
    let second = build(&sandbox);
    let log = sandbox.read(format!("{}/.sortie/build.log", text(&second["prefix"])));
    assert!(log.contains("other.c") && !log.contains("main.c"), "{log}");
    sandbox.write("notes.txt", "not code");
    assert_eq!(
        build(&sandbox),
        serde_json::json!({ "name": "app", "prefix": second["prefix"], "built": false })
    );
}

#[test]
fn stale_code_never_gets_through() {
    let make = project("make", "");
    make.write("Makefile", "app: main.c\n\t$(CC) -o $@ $<\n");
    make.bash("cc -DWORD='\"by hand\"' main.c -o app").success();
    assert_eq!(word(&make), "one");

    let cmake = project("cmake", "");
    cmake.write("CMakeLists.txt", CMAKE);
    assert_eq!(word(&cmake), "one");
    set_word(&cmake, "older");
    cmake.bash("touch -d '2001-01-01' word.h").success();
    assert_eq!(word(&cmake), "older");
    cmake.write("../outside.h", "#define WORD \"outside\"\n");
    let outside = cmake.path().with_file_name("outside.h");
    cmake.write("word.h", format!("#include \"{}\"\n", outside.display()));
    assert_eq!(word(&cmake), "outside");
    cmake.write("../outside.h", "#define WORD \"changed\"\n");
    assert_eq!(word(&cmake), "changed");
}

#[test]
fn options_and_flags_reach_the_compiler() {
    let make = project("make", r#"cflags = ['''-DWORD='"a b"' ''']"#);
    make.write("Makefile", "CFLAGS = -DNEEDED\napp: main.c\n\techo $(CFLAGS) | grep NEEDED\n\t$(CC) $(CFLAGS) -o $@ $<\n");
    assert_eq!(word(&make), "a b");

    let mut cmake = project("cmake", "options = { TEXT = '$CHOICE', LOUD = true }");
    cmake.write(
        "CMakeLists.txt",
        format!("{CMAKE}add_compile_definitions(WORD=\"${{TEXT}} ${{LOUD}}\")\n"),
    );
    assert_eq!(word(cmake.env("CHOICE", "x")), "x ON");
    assert_eq!(word(cmake.env("CHOICE", "y")), "y ON");
}

#[test]
fn an_install_rule_is_used_only_if_it_stays_in_the_prefix() {
    let sandbox = project("make", "");
    let outside = sandbox.sortie_home().with_file_name("outside");
    let makefile =
        |target: &str| format!("app: main.c\n\t$(CC) -o $@ $<\ninstall:\n\tcp app {target}\n");
    sandbox.write("Makefile", makefile(outside.to_str().unwrap()));
    assert_eq!(word(&sandbox), "one");
    assert!(!outside.exists());
    sandbox.write("Makefile", makefile("$(PREFIX)/bin/renamed"));
    sandbox.call("run -- renamed").success();
}

#[test]
fn a_failed_build_shows_its_first_error_and_leaves_nothing() {
    let sandbox = project("make", "");
    sandbox.write("Makefile", "app: main.c\n\t$(CC) -o $@ $< || { seq 200; false; }\n");
    sandbox.write("word.h", "#error the first fault\n");
    sandbox.call("run").status(2).says("the first fault").says("build.log");
    assert!(sandbox.runs("status").is_empty());
    let store = std::fs::read_dir(sandbox.sortie_home().join("store")).unwrap();
    assert!(store.flatten().all(|entry| !entry.file_name().to_string_lossy().starts_with("app-")));
    set_word(&sandbox, "mended");
    assert_eq!(word(&sandbox), "mended");
}

#[test]
fn what_a_killed_build_half_wrote_is_built_again() {
    let sandbox = project("make", "");
    let mark = sandbox.sortie_home().with_file_name("mark");
    let rule = format!(
        "app: main.c\n\tcp /bin/false app\n\ttest -e {0} || {{ echo $$PPID >{0}; sleep 2; exit; }}; $(CC) -o $@ $<\n",
        mark.display()
    );
    sandbox.write("Makefile", rule);
    let building = sandbox.spawn(["build"]);
    wait_until("make", || std::fs::read_to_string(&mark).is_ok_and(|pid| pid.ends_with('\n')));
    building.signal(Signal::KILL);
    sandbox.bash(&format!("kill -9 $(cat {})", mark.display()));
    assert_eq!(word(&sandbox), "one");
}

#[test]
fn clean_spares_the_current_build_and_removes_the_rest() {
    let sandbox = project("script", "script = 'cc main.c -o app'");
    let old = build(&sandbox);
    set_word(&sandbox, "two");
    assert_eq!(word(&sandbox), "two");
    let current = build(&sandbox);
    let exists = |package: &Value| std::path::Path::new(text(&package["prefix"])).exists();
    sandbox.call("clean --dry-run").success();
    assert!(exists(&old));
    sandbox.call("clean").success();
    assert!(!exists(&old) && exists(&current) && sandbox.runs("status").len() == 1);
    sandbox.call("clean --all").success();
    assert!(!exists(&current) && sandbox.runs("status").is_empty());
    assert_eq!(word(&sandbox), "two");
}

#[test]
fn a_mistyped_program_is_caught_before_the_job() {
    let sandbox = project("script", "script = 'cc main.c -o solver'");
    sandbox.call("run -- solvre").status(2).says("did you mean `solver`");
    sandbox.call("run -- ./solver").success();
}

#[test]
fn a_recipe_can_name_the_compiler_where_the_toolchain_does_not() {
    assert_eq!(word(&project("script", "script = '$CC main.c -o app'")), "one");
    let make = project("make", "options = { CC = '$CC' }");
    make.write("Makefile", "CC = absent\napp: main.c\n\t$(CC) -o $@ $<\n");
    assert_eq!(word(&make), "one");
}

#[test]
fn an_edited_cmake_file_leaves_no_old_default_or_program() {
    let sandbox = project("cmake", "");
    let lists = |default: &str| {
        format!(
            "{CMAKE}set(TEXT {default} CACHE STRING \"\")\nadd_compile_definitions(WORD=\"${{TEXT}}\")\n"
        )
    };
    for default in ["old", "new"] {
        sandbox.write("CMakeLists.txt", lists(default));
        assert_eq!(word(&sandbox), default);
    }
    sandbox.write("CMakeLists.txt", CMAKE.replace("(app main.c)", "(renamed main.c)"));
    sandbox.call("run").status(1).says("the build made `renamed`");
}
