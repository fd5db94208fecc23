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
