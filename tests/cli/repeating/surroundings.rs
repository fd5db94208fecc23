//! What reached a run from its shell and from folders outside its project.

use super::*;

#[test]
fn a_rerun_imports_the_old_code_wherever_the_environment_leads() {
    let mut sandbox = Sandbox::new();
    sandbox.recipe("[job.a]\ncommand = 'python3 t.py'\nmetric.k.pattern = 'k = (.*)'");
    sandbox.write("t.py", "import lib\nprint('k =', lib.K)\n");
    sandbox.write("src/lib/__init__.py", "K = 3\n");
    let folder = sandbox.path().join("src");
    sandbox.env("PYTHONPATH", folder).call("run").success();
    sandbox.call("report --output ../a.tar.gz").success();
    sandbox.write("src/lib/__init__.py", "K = 44\n");
    for run in ["a-1", "../a.tar.gz", "a-2"] {
        sandbox.call(&format!("rerun {run}")).success().says("1 value identical");
    }
}

#[test]
fn a_rerun_builds_with_the_old_variables_and_refuses_a_changed_header_elsewhere() {
    let mut sandbox = Sandbox::new();
    let header = sandbox.write("../elsewhere/base.h", "#define BASE 1\n");
    sandbox.recipe(
        "[build]\nsystem = 'make'\n[job.a]\ncommand = 'solver'\nmetric.k.pattern = 'k = (.*)'",
    );
    sandbox.write(
        "main.c",
        "#include <stdio.h>\nint main(void) { printf(\"k = %d\\n\", BASE + OPT + LATER); }\n",
    );
    let compile =
        format!("$(CC) -DOPT=$(OPT) -DLATER=$(LATER) -include {} -o $@ $<", header.display());
    sandbox.write("Makefile", format!("OPT ?= 0\nLATER ?= 0\nsolver: main.c\n\t{compile}\n"));
    sandbox.env("OPT", "10").call("run").success().says("k = 11");
    sandbox.env("OPT", "20").env("LATER", "100");
    sandbox.call("rerun a-1").success().says("1 value identical");
    sandbox.write("../elsewhere/base.h", "#define BASE 2\n");
    sandbox.call("rerun a-1").status(2).says("base.h, which has changed");
}

#[test]
fn a_frozen_input_that_was_damaged_is_not_used_again() {
    let sandbox = Sandbox::new();
    sandbox.recipe("[job.a]\ncommand = 'cat x'\ninputs = 'x'").write("x", "2\n");
    let inputs = file_of(&sandbox.one("run"), "../.inputs");
    sandbox.bash(&format!("for file in {}/*; do echo 9 >$file; done", inputs.display())).success();
    assert_eq!(output_of(&sandbox.one("run")), "2\n");
}
