use super::*;

#[test]
fn a_mistake_is_shown_at_its_line_with_the_nearest_word() {
    let sandbox = Sandbox::new();
    for (third_line, words) in [
        ("rank = 2", "did you mean `ranks`?"),
        ("Time = '5m'", "did you mean `time`?"),
        ("time = 'soon'", "write it as `90s`"),
        ("ranks = 0", "1 or more"),
        ("ranks = '4'", "whole number"),
        ("metric.e = { patern = 'x' }", "did you mean `pattern`?"),
        ("metric.e = { pattern = '(' }", "not a regular expression"),
        ("metric.e = { pattern = 'x', take = 'frist' }", "did you mean `first`?"),
        ("cases = [{ metric.e.pattern = '(' }]", "not a regular expression"),
        ("cases = [{ metric.e = { pattern = 'x', rtol = inf } }]", "a finite number"),
        ("env.A-B = '1'", "cannot name a variable"),
        ("needs = ['mip']", "did you mean `mpi`?"),
        ("toolchain = 'nope'", "unknown toolchain"),
        ("vary.rank = [1]", "did you mean `ranks`?"),
        ("before = 'if true'", "bash cannot read this"),
        ("after = 'echo {vars.n}'", "set `vars.n`"),
        ("[jobs.b]", "did you mean `job`?"),
        ("[on.lumi.job.a.metrik]", "did you mean `metric`?"),
        ("ranks = = 2", "not valid TOML"),
    ] {
        sandbox.recipe(&format!("[job.a]\ncommand = 'true'\n{third_line}\n"));
        sandbox.call("run").status(2).says("sortie.toml:3:").says(words);
    }
    let error = sandbox.recipe("[build]\nsystem = 'cmak'").call("build --json").status(2).json();
    assert_eq!(
        (&error["error"]["line"], &error["error"]["hints"][0]),
        (&2.into(), &"did you mean `cmake`?".into())
    );
}

#[test]
fn doubtful_text_draws_a_warning() {
    let sandbox = Sandbox::new();
    sandbox.recipe("[job.a]\ncommand = 'echo {rank}'\n[on.lumy.defaults]\nnodes = 2");
    let outcome =
        sandbox.call("run").success().says("did you mean `{ranks}`?").says("did you mean `lumi`?");
    assert_eq!(outcome.stdout, "{rank}\n");
}

#[test]
fn a_recipe_saved_on_windows_reads_the_same() {
    let sandbox = Sandbox::new();
    let recipe = "\u{feff}[build]\nsystem = 'Script'\nscript = '''\ncp /bin/echo say\n'''\n[job.a]\nbefore = \"\"\"\nexport A=1\n\"\"\"\ncommand = '''say\n$A'''\n";
    assert_eq!(sandbox.recipe(&recipe.replace('\n', "\r\n")).call("run").success().stdout, "1\n");
}

#[test]
fn layers_apply_in_order() {
    let sandbox = Sandbox::new();
    sandbox.recipe(
        "[defaults]\nenv = { A = 'defaults', B = 'defaults', C = 'defaults', D = 'defaults' }\n\
         [job.a]\ncommand = ['echo', '$A', '$B', '$C', '$D', '{ranks}']\nranks = 8\nenv = { B = 'job', C = 'job', D = 'job' }\n\
         [on.local.job.a]\nenv.D = 'site'\ncommand = ['...', 'spliced']\n\
         [on.cpu.job.a]\nenv = { C = 'backend', D = 'backend' }\n\
         [on.hip.job.a]\nenv.C = 'other'\n",
    );
    assert_eq!(
        sandbox.call("run --ranks 1").success().stdout,
        "defaults job backend site 1 spliced\n"
    );
}

#[test]
fn several_jobs_must_be_named() {
    let sandbox = Sandbox::new();
    sandbox.recipe("[job.smoke]\ncommand = 'echo 1'\n[job.large]\ncommand = 'echo 2'");
    sandbox.call("run").status(2).says("`smoke`, `large`");
    sandbox.call("run smok").status(2).says("did you mean `smoke`?");
    assert_eq!(sandbox.call("run large smoke").success().stdout, "2\n1\n");
}

#[test]
fn init_writes_a_recipe_that_runs() {
    let cmake = "cmake_minimum_required(VERSION 3.10)\nproject(Wave C)\n# add_executable(old a.c)\nadd_executable(${PROJECT_NAME}_sim main.c)\n";
    let make = "TARGET := bin/wave\nall: $(TARGET)\n$(TARGET): main.o\n\tmkdir -p bin\n\t$(CC) $^ -o $@\nclean:\n\trm -f *.o\n";
    for (name, text) in [("CMakeLists.txt", cmake), ("Makefile", make)] {
        let sandbox = Sandbox::new();
        sandbox.write(name, text);
        sandbox.write("main.c", MAIN_C);
        sandbox.write("word.h", "#define WORD \"one\"\n");
        sandbox.call("init").success();
        assert_eq!(sandbox.call("run").success().stdout, "word = one\n");
        sandbox.call("init").status(2).says("--force");
    }
    let sandbox = Sandbox::new();
    sandbox.call("init").status(2).says("no CMakeLists.txt");
    sandbox.copy("tests/projects/fortran");
    sandbox.call("init --force").success();
    assert!(sandbox.read("sortie.toml").contains("needs = [\"mpi\"]"));
}
