//! A job runs the source and the programs that were submitted, and its record says which.

use super::*;
use crate::running::{assert_state, text};
use crate::support::{Cluster, wait_until};

#[test]
fn source_in_a_job_is_a_read_only_copy_from_the_submission() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.script("solve", "echo first; stat -c %A \"$0\"; echo result >out");
    sandbox.recipe(&format!(
        "[defaults]\ncores_per_rank = 1\n{}[job.a]\ndepends_on = 'gate'\ncommand = '{{source}}/solve'",
        sandbox.gate()
    ));
    sandbox.call("run a --detach").success();
    sandbox.script("solve", "echo second");
    sandbox.open_gate();
    let run = &sandbox.ended("a")[0];
    assert_eq!(output_of(run), "first\n-r-xr-xr-x\n");
    assert!(file_of(run, "out").exists());
    assert_eq!(sandbox.printed("a"), "second");
}

#[test]
fn a_frozen_source_that_was_damaged_is_made_again() {
    let sandbox = Sandbox::new();
    sandbox.write("word", "whole\n");
    sandbox.recipe("[job.a]\ncommand = 'cat {source}/word'\n[job.b]\ncommand = \"bash -c 'chmod u+w {source}/word; echo spoilt >{source}/word'\"");
    sandbox.call("run b").success();
    assert_eq!(sandbox.printed("a"), "whole");
}

#[test]
fn ignored_files_are_reached_from_the_source_as_data_is() {
    let sandbox = Sandbox::new();
    sandbox.write(".gitignore", "/meshes\n/unused\n*.log\n");
    sandbox.script("solve", "head -1 \"$(dirname \"$0\")/meshes/a\"");
    sandbox.recipe(&format!(
        "{}[job.a]\ndepends_on = 'gate'\ncommand = '{{source}}/solve'",
        sandbox.gate()
    ));
    sandbox.commit();
    sandbox.bash("mkdir meshes; { echo old; head -c 5M /dev/zero; } | tee unused >meshes/a; echo >my.log").success();
    for (edit, state) in
        [("echo more | tee -a unused my.log", "passed"), ("echo new >meshes/a", "failed")]
    {
        sandbox.bash("rm -f ../open; sortie run a --detach").success();
        sandbox.bash(edit).success();
        sandbox.open_gate();
        assert_state(sandbox.ended("a").last().unwrap(), state, "");
    }
    assert_eq!(sandbox.bash("find \"$SORTIE_HOME\"/store/{frozen,snapshots} -size +1M").stdout, "");
}

#[test]
fn python_imports_from_the_frozen_project() {
    let sandbox = Sandbox::new();
    sandbox.write("train.py", "import model\nprint(model.WORD)\n");
    sandbox.write("model.py", "WORD = 'first'\n");
    sandbox.recipe(&format!(
        "{}[job.a]\ndepends_on = 'gate'\ncommand = 'python3 -m train'",
        sandbox.gate()
    ));
    assert_eq!(sandbox.printed("-- python3 train.py"), "first");
    sandbox.call("run a --detach").success();
    sandbox.write("model.py", "WORD = 'second'\n");
    sandbox.open_gate();
    assert_eq!(output_of(&sandbox.ended("a")[0]), "first\n");
}

#[test]
fn a_program_outside_the_store_must_be_the_one_that_was_submitted() {
    let sandbox = Sandbox::new();
    let names = ["edited", "wrapped", "touched"];
    names.iter().for_each(|name| drop(sandbox.script(format!("../build/{name}"), "echo first")));
    sandbox.stand_in("searched", "echo first");
    let build = sandbox.outside("build");
    let job = |name: &str, command: String| {
        format!("[job.{name}]\ndepends_on = 'gate'\ncommand = '{command}'\n")
    };
    let jobs = names.map(|name| {
        job(
            name,
            format!("{} {}/{name}", if name == "wrapped" { "env" } else { "" }, build.display()),
        )
    });
    sandbox.recipe(&(sandbox.gate() + &jobs.concat() + &job("searched", "searched".into())));
    sandbox.bash("mkdir ../early; PATH=$PWD/../early:$PATH sortie run edited wrapped touched searched --detach").success();
    sandbox.bash("cd ../build; sed -i s/first/other/ edited wrapped; touch touched; cp edited ../early/searched").success();
    sandbox.open_gate();
    for name in ["edited", "wrapped"] {
        assert_state(&sandbox.ended(name)[0], "failed", "has changed since it was submitted");
    }
    assert_state(&sandbox.ended("searched")[0], "failed", "`searched` is now");
    assert_passed(&sandbox.ended("touched")[0]);
}

#[test]
fn a_purged_program_is_not_replaced_by_another_of_its_name() {
    let sandbox = Sandbox::new();
    sandbox.stand_in("solver", "echo by hand");
    sandbox.write("solver.c", "int main(void) { return 0; }\n");
    sandbox.write("Makefile", "solver: solver.c\n");
    sandbox.recipe(&format!(
        "[build]\n[job.direct]\ndepends_on = 'gate'\ncommand = 'solver'\n\
         [job.later]\ndepends_on = 'gate'\ncommand = 'true'\nafter = 'solver'\n\
         [job.gate]\ncommand = \"bash -c 'touch {0}; until [ -e {1} ]; do sleep 0.05; done'\"",
        sandbox.outside("began").display(),
        sandbox.outside("open").display()
    ));
    sandbox.call("run direct later --detach").success();
    wait_until("the gate", || sandbox.outside("began").exists());
    sandbox.bash("rm \"$SORTIE_HOME\"/store/project-*/built/solver").success();
    sandbox.open_gate();
    for name in ["direct", "later"] {
        let run = &sandbox.ended(name)[0];
        assert_state(run, "failed", "since it was submitted");
        assert!(!output_of(run).contains("by hand"));
    }
}

#[test]
fn the_record_names_the_code_that_was_frozen() {
    let sandbox = Sandbox::new();
    let (began, open) = (sandbox.outside("began"), sandbox.outside("open"));
    let set = |value: u8| sandbox.write("main.c", format!("#define V {value}\n{PRINTS_V}"));
    set(1);
    let wait =
        format!("touch {}; until [ -e {} ]; do sleep 0.05; done", began.display(), open.display());
    sandbox.write("Makefile", format!("app: $(wildcard *.c)\n\t{wait}\n\tcc -o app $^\n"));
    sandbox.recipe("[build]\n[job.a]\ncommand = 'app'\n");
    let first = sandbox.commit();
    let running = sandbox.spawn(["run", "--json"]);
    wait_until("the build", || began.exists());
    set(2);
    let second = sandbox.commit();
    sandbox.open_gate();
    let run = &running.wait().success().json()["runs"][0];
    assert_eq!(output_of(run), "v = 1\n");
    let source = &record_of(run)["source"];
    assert_eq!((text(&source["commit"]), &source["changed"]), (&*first, &serde_json::json!([])));
    assert_eq!(sandbox.read(file_of(run, "job.recipe")), sandbox.read("sortie.toml"));

    sandbox.write("new.c", "int new;\n");
    sandbox.bash("git update-index --assume-unchanged main.c").success();
    set(3);
    let run = sandbox.one("run");
    let source = &record_of(&run)["source"];
    assert_eq!(text(&source["commit"]), second);
    assert_eq!(source["changed"], serde_json::json!(["main.c", "new.c"]));
    assert_eq!(source["untracked"], serde_json::json!(["new.c"]));
    assert!(sandbox.read(file_of(&run, "job.diff")).contains("+#define V 3"));
}

#[test]
fn a_build_job_builds_the_source_as_it_was_submitted() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.write("word", "first\n");
    sandbox.recipe(
        "[build]\nscript = 'cp word {prefix}'\nrequest = { cores = 1, memory = '1G', sbatch = '--hold' }\n\
         [job.a]\ncores_per_rank = 1\ncommand = 'cat {prefix}/word'",
    );
    let running = sandbox.spawn(["run", "--json"]);
    wait_until("the build job", || running.stderr().contains("Submitted"));
    sandbox.write("word", "second\n");
    sandbox
        .bash("scontrol release \"$(head -1 \"$SORTIE_HOME\"/store/jobs/project-*/job.submit)\"")
        .success();
    assert_eq!(output_of(&running.wait().success().json()["runs"][0]), "first\n");
}

#[test]
fn python_reaches_the_checkout_by_no_other_way() {
    let finder = "MAPPING: dict[str, str] = {'model': '$PWD/src/model'}";
    for way in [
        "export PYTHONPATH=$PWD/src".to_owned(),
        "echo $PWD/src >$(echo ../venv/lib/*/site-packages)/model.pth".to_owned(),
        format!(
            "echo \"{finder}\" >$(echo ../venv/lib/*/site-packages)/__editable___model_finder.py"
        ),
    ] {
        let sandbox = Sandbox::new();
        sandbox.write("src/model/__init__.py", "WORD = 'first'\n");
        sandbox.write("go.sh", "python3 -c 'import model; print(model.WORD)'");
        let job = "inputs = 'go.sh'\ncommand = 'bash go.sh'";
        sandbox.recipe(&format!("{}[job.a]\ndepends_on = 'gate'\n{job}", sandbox.gate()));
        let venv = "python3 -m venv --without-pip ../venv; PATH=${PWD%/*}/venv/bin:$PATH";
        sandbox.bash(&format!("{venv}; {way}; sortie run a --detach")).success();
        sandbox.write("src/model/__init__.py", "WORD = 'second'\n");
        sandbox.open_gate();
        assert_eq!(output_of(&sandbox.ended("a")[0]), "first\n", "{way}");
    }
}

#[test]
fn a_script_that_the_recipe_names_by_its_absolute_path_must_not_change() {
    for keys in ["command = 'bash SCRIPT'", "before = '. SCRIPT'\ncommand = 'true'"] {
        let sandbox = Sandbox::new();
        let script = sandbox.write("step.sh", "echo first");
        let keys = keys.replace("SCRIPT", script.to_str().unwrap());
        sandbox.recipe(&format!("{}[job.a]\ndepends_on = 'gate'\n{keys}", sandbox.gate()));
        sandbox.call("run a --detach").success();
        sandbox.write("step.sh", "echo second");
        sandbox.open_gate();
        let reason = sandbox.ended("a")[0]["reason"].to_string();
        assert!(reason.contains("step.sh has changed"), "{reason}");
    }
}

#[test]
fn resume_refuses_another_value_of_a_variable_in_the_command() {
    let sandbox = Sandbox::new();
    sandbox.recipe("[job.a]\ncommand = 'test $SIZE = 2'");
    sandbox.bash("SIZE=1 sortie run").status(1);
    sandbox.bash("SIZE=2 sortie resume a").status(2).says("`$SIZE`");
    sandbox.bash("SIZE=1 sortie resume a").status(1);
}

#[test]
fn a_large_ignored_file_is_watched_without_being_named() {
    for (build, name) in
        [("", "_core.abi3.so"), ("", "model_0.pt"), ("[build]\nscript = ':'\n", "out/big")]
    {
        let sandbox = Sandbox::new();
        sandbox.write("load.py", "open(f'model_{0}.pt'), 'out/'");
        sandbox.write("out/small", "");
        sandbox.write(".gitignore", "*.so\n*.pt\nout\n");
        sandbox.write(name, vec![0; 5 << 20]);
        let job = "[job.a]\ndepends_on = 'gate'\ncommand = 'realpath {source}/out/small'";
        sandbox.recipe(&format!("{build}{}{job}", sandbox.gate()));
        sandbox.commit();
        sandbox.call("run a --detach").success();
        sandbox.write(name, "new");
        sandbox.open_gate();
        let reason = sandbox.ended("a")[0]["reason"].to_string();
        assert!(reason.contains(&format!("{name} has changed")), "{reason}");

        sandbox.write(name, vec![0; 5 << 20]);
        let runs = sandbox.call("run a --json").success().json();
        assert!(output_of(&runs["runs"][1]).contains("/frozen/"));
    }
}
