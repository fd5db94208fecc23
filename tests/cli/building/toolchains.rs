use super::*;
use crate::running::file_of;

/// A project whose compiler is built first, under a module that only the compiler's build has.
fn project(sandbox: Sandbox, expected: u32, more: &str) -> Sandbox {
    sandbox.script("../llvm/clang", "exec cc -DMARK=42 \"$@\"");
    sandbox.archive("llvm", "");
    sandbox.write(
        "main.c",
        "#include <stdio.h>\nint main(void) { printf(\"mark = %d\\n\", MARK); }\n",
    );
    sandbox.recipe(&format!(
        r#"name = "app"
[build]
toolchain = "built"
script = "echo $LOADEDMODULES >~/project-modules; $CC main.c -o app"
[toolchain.built]
needs = ["llvm"]
cc = "{{package.llvm}}/bin/clang"
[job.proof]
inputs = ["main.c"]
before = "{{package.llvm}}/bin/clang main.c -o proof"
command = "./proof"
metric.mark = {{ pattern = 'mark = (\d+)', expect = {expected} }}
[job.a]
command = "app"
metric.mark = {{ pattern = 'mark = (\d+)', expect = 42 }}
[package.llvm]
url = "../llvm.tar.gz"
script = "echo $LOADEDMODULES >~/compiler-modules; install -D clang {{prefix}}/bin/clang"
test = "proof"
{more}
"#
    ));
    sandbox
}

#[test]
fn a_compiler_is_built_under_its_own_modules_and_tested_once() {
    let more = "toolchain = 'first'\nmodules = 'apptainer'\n[toolchain.first]\nmodules = 'gcc'";
    let sandbox = project(Sandbox::on(Cluster::shared()), 42, more);
    sandbox.call("run a --dry-run").success().says("Would test llvm with job proof");
    let run = sandbox.one("run a");
    assert_passed(&run);
    assert_eq!(sandbox.read("../home/compiler-modules"), "gcc/13.2.0:apptainer\n");
    assert_eq!(sandbox.read("../home/project-modules"), "\n");
    assert!(!sandbox.read(file_of(&run, "job.sh")).contains("module load"));
    assert_eq!(sandbox.runs("status").len(), 2);
    sandbox.call("clean --runs").success();
    assert!(sandbox.built("").is_empty() && sandbox.runs("status").is_empty());
}

#[test]
fn a_compiler_that_fails_its_test_is_not_used() {
    let sandbox = project(Sandbox::new(), 7, "");
    for _ in 0..2 {
        sandbox.call("run a").status(2).says("llvm did not pass its test");
    }
    assert!(!sandbox.beside("home/project-modules").exists());
    assert_eq!(sandbox.runs("status proof").len(), 2);
}

#[test]
fn the_test_run_by_hand_counts_and_a_new_compiler_is_tested_again() {
    let sandbox = project(Sandbox::new(), 42, "");
    assert_passed(&sandbox.one("run proof"));
    assert_eq!((sandbox.built(""), sandbox.runs("status").len()), (vec!["app".into()], 1));
    let sandbox = project(sandbox, 42, "options.NEW = 1");
    sandbox.call("fetch --update").success();
    assert_eq!(sandbox.built(""), ["llvm", "app"]);
    assert_eq!(sandbox.runs("status").len(), 2);
}

#[test]
fn a_toolchain_cannot_build_its_own_compiler() {
    let sandbox = project(Sandbox::new(), 42, "toolchain = 'built'");
    sandbox.call("build").status(2).says("a cycle").says("sortie.toml:");
}

fn tested_package() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("lib/version", "1\n");
    sandbox.recipe(
        "[package.q]\npath = 'lib'\nsystem = 'none'\ntest = 'proof'\n\
         [job.proof]\ninputs = 'proof.sh'\ncommand = 'sh proof.sh'\n[job.main]\nneeds = 'q'\ncommand = 'true'",
    );
    sandbox
}

#[test]
fn only_the_test_as_it_is_written_now_counts() {
    let sandbox = tested_package();
    sandbox.write("proof.sh", "test $# = 1\n");
    assert_passed(&sandbox.one("run proof -- extra"));
    sandbox.call("run main").status(2).says("q did not pass its test");
    sandbox.write("proof.sh", "true\n");
    assert_passed(&sandbox.one("run main"));
    sandbox.write("proof.sh", "false\n");
    sandbox.call("run main").status(2).says("q did not pass its test");
}

#[test]
fn calls_at_the_same_moment_start_one_test() {
    let sandbox = tested_package();
    sandbox.write("proof.sh", "sleep 1\n");
    sandbox.bash("for call in 1 2 3 4; do sortie run main & done; wait").success();
    assert_eq!((sandbox.runs("status proof").len(), sandbox.runs("status main").len()), (1, 4));
}
