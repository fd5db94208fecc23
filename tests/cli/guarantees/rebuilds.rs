//! A build cannot write in the checkout, and after any edit it equals a fresh one.

use super::*;
use crate::support::wait_until;

const JOB: &str = "[job.a]\ncommand = 'app'\n";
const CMAKE: &str = "cmake_minimum_required(VERSION 3.15)\nproject(app C)\n";

/// A project with `files`, whose program `app` is to print `v = 1`.
fn project(build: &str, files: &[(&str, &str)]) -> Sandbox {
    let sandbox = Sandbox::new();
    let outside = sandbox.outside("outside");
    let fill = |text: &str| {
        text.replace("PRINTS_V", PRINTS_V).replace("OUTSIDE", outside.to_str().unwrap())
    };
    files.iter().for_each(|(name, text)| drop(sandbox.write(name, fill(text))));
    sandbox.recipe(&fill(&format!("name = 'app'\n[build]\n{build}\n{JOB}")));
    sandbox
}

/// Checks that `edit`, a line of bash, makes the program print 2 in place of 1.
#[track_caller]
fn assert_follows(sandbox: &Sandbox, edit: &str) {
    assert_eq!(sandbox.printed(""), "v = 1", "before `{edit}`");
    assert!(!sandbox.call("build").success().stderr.contains("Building"), "before `{edit}`");
    sandbox.bash(edit).success();
    assert_eq!(sandbox.printed(""), "v = 2", "after `{edit}`");
}

#[test]
fn a_build_writes_nothing_in_the_checkout() {
    let make = project(
        "",
        &[
            ("main.c", "#define V 1\nPRINTS_V"),
            ("Makefile", "app: main.c\n\tcc -o $@ $<\n\techo new | tee big near far\n"),
        ],
    );
    make.bash("head -c 65M /dev/zero >big; echo old | tee own ../other; ln -s \"$PWD/own\" near; ln -s ../other far").success();
    assert_eq!(make.printed(""), "v = 1");
    assert_eq!(make.read("../other"), "old\n");

    let lists = format!(
        "{CMAKE}file(WRITE ${{CMAKE_SOURCE_DIR}}/v.h \"#define V 1\")\nadd_executable(app main.c)\n"
    );
    let cmake = project(
        "before = 'touch {source}/mark'",
        &[("main.c", "#include \"v.h\"\nPRINTS_V"), ("CMakeLists.txt", &lists)],
    );
    assert_eq!(cmake.printed(""), "v = 1");

    for method in ["listener", "ptrace"] {
        for command in ["echo new >", "rm ", "mv own "] {
            let mut script = project("", &[("own", "old")]);
            script.recipe(&format!("[build]\nscript = '{command}{}/own'", script.path().display()));
            script.env("SORTIE_TRACE", method).call("build").status(2).says("kept from writing");
        }
    }
}

#[test]
fn what_make_is_not_told_of_is_built_again() {
    let sloppy = "app: main.o\n\tcc -o $@ main.o\n";
    for ending in ["h", "tpp", "fh", "c"] {
        let (name, main) = (format!("v.{ending}"), format!("#include \"v.{ending}\"\nPRINTS_V"));
        let sandbox = project(
            "",
            &[("main.c", &main), (&name, "#define V 1\n"), ("grid.d", "1 2"), ("Makefile", sloppy)],
        );
        assert_follows(&sandbox, &format!("sed -i s/1/2/ {name}; touch -d 2001-01-01 {name}"));
    }
    let included = [
        ("main.c", "PRINTS_V"),
        ("arch.make", "CFLAGS = -DV=1\n"),
        ("Makefile", &format!("include arch.make\n{sloppy}")),
    ];
    assert_follows(&project("", &included), "sed -i s/1/2/ arch.make");
    let optional = [
        ("main.c", "PRINTS_V"),
        ("Makefile", &format!("CFLAGS = -DV=1\n-include local\n{sloppy}")),
    ];
    assert_follows(&project("", &optional), "echo CFLAGS=-DV=2 >local");
    let asked = [
        ("main.c", "PRINTS_V"),
        ("v.c", "1"),
        ("Makefile", &format!("CFLAGS = -DV=$(shell cat v.c)\n{sloppy}")),
    ];
    assert_follows(&project("", &asked), "echo 2 >v.c");
    let unlinked =
        [("main.c", "#define V 1\nPRINTS_V"), ("Makefile", "app: | main.o\n\tcc -o $@ main.o\n")];
    assert_follows(&project("", &unlinked), "sed -i s/1/2/ main.c");

    let configured = project(
        "system = 'autotools'",
        &[
            ("main.c", "#include \"v.h\"\nPRINTS_V"),
            ("v.h", "#define V 1\n"),
            ("Makefile.in", sloppy),
        ],
    );
    configured.script("configure", "cp Makefile.in Makefile");
    assert_follows(&configured, "sed -i s/1/2/ v.h");
}

#[test]
fn a_fortran_module_reaches_all_that_use_it() {
    let files = [
        ("p.f90", "module p\ninteger, parameter :: n = 1\nend module\n"),
        ("main.f90", "program main\nuse p\nprint '(a,i0)', 'v = ', n\nend\n"),
        (
            "Makefile",
            ".NOTPARALLEL:\napp: p.o main.o\n\tgfortran -o $@ $^\n%.o: %.f90\n\tgfortran -c $<\n",
        ),
    ];
    assert_follows(&project("", &files), "sed -i 's/= 1/= 2/' p.f90");
}

#[test]
fn sources_that_are_deleted_or_added_count() {
    let hack = |value| {
        format!(
            "extern int V; __attribute__((constructor)) static void set(void) {{ V = {value}; }}"
        )
    };
    let makefile = ("Makefile", "app: $(patsubst %.c,%.o,$(wildcard *.c))\n\tcc -o $@ $^\n");
    let lists = format!("{CMAKE}file(GLOB all *.c)\nadd_executable(app ${{all}})\n");
    for top in [makefile, ("CMakeLists.txt", &lists)] {
        assert_follows(
            &project("", &[("main.c", "int V = 2;\nPRINTS_V"), ("hack.c", &hack(1)), top]),
            "rm hack.c",
        );
        assert_follows(
            &project("", &[("main.c", "int V = 1;\nPRINTS_V"), top]),
            &format!("echo '{}' >hack.c", hack(2)),
        );
    }
}

#[test]
fn a_generator_runs_again_and_an_append_does_not_pile_up() {
    let generator = "#include <stdio.h>\nint main(void) { puts(\"#define V 1\"); }\n";
    let makefile = "app: main.o\n\tcc -o $@ main.o\nmain.o: | v.h\nv.h: | gen\n\t./gen >>v.h\n";
    let files =
        [("main.c", "#include \"v.h\"\nPRINTS_V"), ("gen.c", generator), ("Makefile", makefile)];
    assert_follows(&project("cflags = '-Werror'", &files), "sed -i 's/V 1/V 2/' gen.c");

    let files = [
        ("main.c", "enum { V = 0\n#include \"v.h\"\n};\nPRINTS_V"),
        ("Makefile", "app: main.o v.h\n\tcc -o $@ main.o\nmain.o: v.h\n"),
    ];
    assert_follows(&project("before = 'echo +1 >>v.h'", &files), "sed -i 's/V = 0/V = 1/' main.c");
}

#[test]
fn a_file_that_is_saved_during_the_build_reaches_the_next() {
    let sandbox = project("", &[("main.c", "#define V 1\nPRINTS_V")]);
    let (began, open) = (sandbox.outside("began"), sandbox.outside("open"));
    sandbox.script(
        "../slow",
        &format!(
            "\"$@\"\ntouch {}\nuntil [ -e {} ]; do sleep 0.05; done",
            began.display(),
            open.display()
        ),
    );
    let launcher = format!("set(CMAKE_C_COMPILER_LAUNCHER {})", sandbox.outside("slow").display());
    sandbox.write("CMakeLists.txt", format!("{CMAKE}{launcher}\nadd_executable(app main.c)\n"));
    let building = sandbox.spawn(["build"]);
    wait_until("the compiler", || began.exists());
    sandbox.bash("sed -i s/1/2/ main.c").success();
    sandbox.open_gate();
    building.wait().success();
    assert_eq!(sandbox.printed(""), "v = 2");
}

#[test]
fn what_is_read_from_outside_counts() {
    let header = ("../outside/include/v.h", "#define V 1\n");
    let (main, plain) =
        (("main.c", "#include <v.h>\nPRINTS_V"), ("Makefile", "app: main.c\n\tcc -o $@ $<\n"));
    let edit = "sed -i s/1/2/ ../outside/include/v.h";
    let installed = "needs = 'lib'\n[package.lib]\nprefix = 'OUTSIDE'";
    for method in ["listener", "ptrace", "off"] {
        assert_follows(
            project(installed, &[header, main, plain]).env("SORTIE_TRACE", method),
            edit,
        );
    }
    let lists = format!(
        "{CMAKE}include_directories(OUTSIDE/first OUTSIDE/include)\nadd_executable(app main.c)\n"
    );
    let cmake =
        || project("", &[header, main, ("CMakeLists.txt", &lists), ("../outside/first/other", "")]);
    assert_follows(&cmake(), edit);
    assert_follows(&cmake(), "echo '#define V 2' >../outside/first/v.h");

    // A downloaded package gets a new prefix, since a queued job may use the old one.
    let downloaded = project(
        &format!("url = '../app.tar'\n{installed}"),
        &[header, ("../app/main.c", main.1), ("../app/Makefile", plain.1)],
    );
    downloaded.may_change("sortie.lock").bash("tar -C .. -cf ../app.tar app").success();
    assert_follows(&downloaded, edit);
    assert_eq!(
        downloaded
            .bash("for app in \"$SORTIE_HOME\"/store/app-*/bin/app; do $app; done | sort")
            .stdout,
        "v = 1\nv = 2\n"
    );
    downloaded.bash("echo >>../app/main.c; tar -C .. -cf ../app.tar app").success();
    downloaded.call("run").status(2).says("wrong checksum").says("fetch --update");
}

#[test]
fn a_module_that_leads_elsewhere_builds_again() {
    let mut sandbox = project(
        "modules = 'lib/1'",
        &[("main.c", "#include <v.h>\nPRINTS_V"), ("Makefile", "app: main.c\n\tcc -o $@ $<\n")],
    );
    sandbox.move_to(crate::support::Cluster::shared());
    sandbox.write("../one/v.h", "#define V 1\n");
    sandbox.write("../two/v.h", "#define V 2\n");
    sandbox.write(
        "../modules/lib/1.lua",
        format!("prepend_path('CPATH', '{}')", sandbox.outside("one").display()),
    );
    let run = "module use \"$PWD/../modules\"; sortie run --cores-per-rank 1";
    sandbox.bash(run).success().says("v = 1");
    assert!(!sandbox.bash(run).success().stderr.contains("Building"));
    sandbox
        .bash(&format!("sed -i s,/one,/two, ../modules/lib/1.lua; {run}"))
        .success()
        .says("v = 2");
}

#[test]
fn only_a_variable_that_the_build_names_builds_again() {
    let makefile = ("Makefile", "PREC ?= 2\napp: main.c\n\tcc -DV=$(PREC) -o $@ $<\n");
    let script = "script = 'cc -DV=${PREC:-2} -o app main.c'";
    for (build, method) in [("", "listener"), ("", "off"), (script, "listener")] {
        let mut sandbox = project(build, &[("main.c", "PRINTS_V"), makefile]);
        sandbox.env("SORTIE_TRACE", method).bash("PREC=1 sortie run").says("v = 1");
        assert!(
            !sandbox
                .bash("PREC=1 OTHER=1 TERM=x PATH=/absent:$PATH sortie build")
                .stderr
                .contains("Building")
        );
        sandbox.call("run").says("$PREC changed").says("v = 2");
    }
}

#[test]
fn one_edit_compiles_one_file_also_after_a_mistake() {
    let names = ["main.c", "a.c", "b.c"];
    let lists = format!(
        "{CMAKE}configure_file(v.in v.h)\ninclude_directories(${{CMAKE_BINARY_DIR}})\nadd_library(parts a.c b.c)\n\
                         add_executable(app main.c)\ntarget_link_libraries(app parts)\ninstall(TARGETS app)\ninstall(FILES v.in DESTINATION include)\n"
    );
    let makefile = "CFLAGS = -MD\napp: main.o libparts.a\n\t$(CC) -o $@ $^\nlibparts.a: a.o b.o\n\tar rc $@ $^\nmain.o a.o b.o: v.h\n\
                    v.h: v.in\n\tcp $< $@\ninstall: app\n\tcp app $(PREFIX)/bin\n-include $(wildcard *.d)\n";
    for (build, top) in [
        ("", ("Makefile", makefile)),
        ("", ("CMakeLists.txt", &*lists)),
        ("generator = 'Ninja'", ("CMakeLists.txt", &*lists)),
    ] {
        let files = [
            ("main.c", "int a(void);\n#define V a()\nPRINTS_V"),
            ("b.c", "#include \"v.h\"\nint b;"),
            ("v.in", ""),
            top,
        ];
        let sandbox = project(&format!("{build}\n[toolchain.default]\ncc = 'counting-cc'"), &files);
        sandbox.stand_in(
            "counting-cc",
            &format!("echo \"$*\" >>{}\nexec cc \"$@\"", sandbox.outside("calls").display()),
        );
        let compiled = |edit: &str, status| {
            let said =
                sandbox.bash(&format!("{edit}; : >../calls; sortie build")).status(status).stderr;
            let calls = sandbox.read("../calls");
            (
                Vec::from_iter(
                    names.into_iter().filter(|name| calls.lines().any(|it| it.ends_with(name))),
                ),
                said,
            )
        };
        assert_eq!(compiled("echo 'int a(void) { return 1; }' >a.c", 0).0, names);
        for (edit, status, expected) in [
            ("echo mistake >>a.c", 2, &["a.c"][..]),
            ("printf '#include <stdio.h>\\nint a(void) { return 2; }' >a.c", 0, &["a.c"]),
            ("echo >notes.txt; echo >.a.c.swp; touch b.c", 0, &[]),
            ("echo >>main.c", 0, &["main.c"]),
        ] {
            let (found, said) = compiled(edit, status);
            assert_eq!(found, expected, "{build} {}: {edit}: {said}", top.0);
        }
        assert_eq!(sandbox.printed(""), "v = 2");
        sandbox.bash(": >../calls; sortie build --fresh; grep -q b.c ../calls").success();
    }
}

#[test]
fn what_an_interrupted_build_left_unfinished_is_done_again() {
    let makefile = "app: main.o slow\n\tcc -o $@ main.o\nslow: main.o\n\ttouch $@ OUTSIDE/began; until [ -e OUTSIDE/open ]; do sleep 0.05; done; echo whole >$@\n";
    let sandbox = project(
        "after = 'grep whole slow'",
        &[("main.c", "#define V 1\nPRINTS_V"), ("Makefile", makefile), ("../outside/other", "")],
    );
    let building = sandbox.spawn(["build"]);
    wait_until("the slow rule", || sandbox.outside("outside/began").exists());
    building.signal_group(rustix::process::Signal::INT);
    building.wait().status(2).says("interrupted");
    sandbox.write("../outside/open", "");
    assert_eq!(sandbox.printed(""), "v = 1");
}

#[test]
fn ignored_files_are_copied_and_a_huge_one_is_left_out_by_name() {
    let files = [
        ("main.c", "#include \"local/v.h\"\nPRINTS_V"),
        ("Makefile", "app: main.c\n\tcc -o $@ $<\n"),
        (".gitignore", "local"),
    ];
    let sandbox = project("", &files);
    sandbox.commit();
    sandbox
        .bash("mkdir local; echo '#define V 1' >local/v.h; truncate -s 11G local/dump")
        .success();
    sandbox.call("run").success().says("v = 1").says("does not get `local/dump`");
    sandbox.write("Makefile", "app: main.c\n\thead -c 1 local/dump\n");
    sandbox.call("build").status(2).says("`local/dump` is not in the build's copy");
}

#[test]
fn cmake_finds_the_commit_and_is_told_of_what_lies_above_its_copy() {
    let lists = format!(
        "{CMAKE}execute_process(COMMAND git describe --tags --dirty WORKING_DIRECTORY ${{CMAKE_SOURCE_DIR}} OUTPUT_VARIABLE tag OUTPUT_STRIP_TRAILING_WHITESPACE)\n\
         add_compile_definitions(V=${{tag}})\nadd_executable(app main.c)\n"
    );
    let sandbox = project("", &[("main.c", "PRINTS_V"), ("CMakeLists.txt", &lists)]);
    sandbox.commit();
    sandbox.bash("git tag 1").success();
    assert_follows(&sandbox, &format!("{GIT} commit -q --allow-empty -m next; git tag 2"));

    sandbox.write("../v.h", "");
    sandbox.write("CMakeLists.txt", format!("{CMAKE}include(../v.h)\n"));
    sandbox.call("build").status(2).says("v.h is outside the source").says("`subdir`");
}

#[test]
fn ordinary_makefile_recipes_are_accepted() {
    let main = ("main.c", "#include <mpi.h>\n#define V 1\nPRINTS_V");
    let named = project(
        "needs = 'mpi'\noptions = { CC = '$CC' }",
        &[main, ("Makefile", "CC = absent\napp: main.c\n\t$(CC) -o $@ $<\n")],
    );
    assert_eq!(named.printed(""), "v = 1");
    let files = [("main.c", "PRINTS_V"), ("vanilla", "app: main.c\n\t$(CC) $(CFLAGS) -o $@ $<\n")];
    let made = project("system = 'make'\ncflags = '-DV=1'\nbefore = 'cp vanilla makefile'", &files);
    assert_follows(&made, "sed -i 's/, V)/, V + 1)/' main.c");
}

#[test]
fn what_a_job_made_in_the_build_folder_does_not_outlive_an_edit() {
    let makefile = "all: main.o\napp: main.o\n\tcc -o $@ main.o\ncheck: check.o\n";
    let main = "#include \"v.h\"\nPRINTS_V";
    let sandbox = project(
        "",
        &[("main.c", main), ("check.c", main), ("v.h", "#define V 1\n"), ("Makefile", makefile)],
    );
    sandbox
        .recipe("[build]\n[job.a]\nbefore = 'make -s -C {build} check'\ncommand = '{build}/check'");
    assert_follows(&sandbox, "sed -i s/1/2/ v.h");
}

#[test]
fn make_is_told_of_the_commit_and_of_whether_it_was_edited() {
    let makefile =
        "CFLAGS = -DV=$(shell git describe --tags --dirty=+1)\napp: main.o\n\tcc -o $@ $^\n";
    let sandbox = project("", &[("main.c", "PRINTS_V"), ("notes", ""), ("Makefile", makefile)]);
    sandbox.commit();
    sandbox.bash("git tag 1").success();
    assert_follows(&sandbox, "echo more >notes");
}

#[test]
fn a_command_that_hides_what_it_depends_on_is_still_done_again() {
    let compile = "cc -DV=$$V -o app main.c";
    for (rules, edit) in [
        (
            format!("app:\n\t[ -d gen ] || (mkdir gen; cp v gen); V=`cat gen/v`; {compile}"),
            "echo 2 >v",
        ),
        (
            format!("app:\n\t[ -d gen ] || (mkdir gen; cp v gen); V=0`cat gen/v`; {compile}"),
            "echo 2 >v",
        ),
        (
            format!(
                "all:\n\t(sleep 0.3; cat v) | $(MAKE) app\napp:\n\tV=`cat`; {compile}\n.NOTPARALLEL:"
            ),
            "echo 2 >v",
        ),
        (format!("app:\n\tV=`expr $$(stat -c %s v) - 1`; {compile}"), "echo 22 >v"),
        (
            format!("export V := $(shell test -x v && echo 2 || echo 1)\napp:\n\t{compile}"),
            "chmod +x v",
        ),
        (format!("export V := $(shell test -s v && echo 1 || echo 2)\napp:\n\t{compile}"), ": >v"),
    ] {
        println!("{rules}");
        let files = [("main.c", "PRINTS_V"), ("v", "1\n"), ("Makefile", &rules)];
        assert_follows(&project("", &files), edit);
    }
}

#[test]
fn a_build_that_reads_past_its_copy_fails_if_that_file_was_edited() {
    let sandbox = project("", &[("main.c", "#include <v.h>\nPRINTS_V"), ("v.h", "#define V 1\n")]);
    let (root, edited) = (sandbox.path().display().to_string(), sandbox.outside("edited"));
    let wait = format!("touch {0}.not; until [ -e {0} ]; do sleep 0.05; done", edited.display());
    sandbox.write("Makefile", format!("app:\n\t{wait}\n\tcc -I{root} -o app main.c\n"));
    let edit =
        "until [ -e ../edited.not ]; do sleep 0.05; done; sed -i s/1/2/ v.h; touch ../edited";
    sandbox.bash(&format!("({edit}) & sortie run")).status(2).says("v.h by its absolute path");
    assert_eq!(sandbox.printed(""), "v = 2");
}
