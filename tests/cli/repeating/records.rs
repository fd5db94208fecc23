//! What `rerun` restores of a user's own runs, and what it refuses.

use super::*;
use crate::support::{Cluster, repository};

#[test]
fn a_sweep_is_repeated_as_one_on_slurm_and_flags_go_over_its_request() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.write("n.txt", "n = 1\n");
    sandbox.recipe(
        "[job.a]\ncommand = 'cat n.txt'\ninputs = 'n.txt'\ntime = '2m'\nvary.vars.k = [1, 2]\n\
         metric.n = { pattern = 'n = (.*)', same_across = 'vars.k' }",
    );
    sandbox.call("run a --memory 100M --note first").success();
    sandbox.bash("rm sortie.toml n.txt").success();
    let runs = sandbox.call("rerun a --time 3m --json").success().says("2 values identical").json();
    let run = &runs["runs"][1];
    assert_eq!((&run["note"], &run["checked"]), (&"first".into(), &1.into()));
    let record = std::fs::read_to_string(file_of(run, "run.json")).unwrap();
    assert!(record.contains("--mem=100M") && record.contains("--time=00:03:00"), "{record}");
}

#[test]
fn a_value_that_does_not_come_back_fails_the_call() {
    let sandbox = Sandbox::new();
    let count = sandbox.write("../count", "1\n");
    sandbox.recipe(&format!(
        "[defaults]\ncommand = ['sed', 's/^/n = 100/', '{}']\nmetric.n.pattern = 'n = (.*)'\n\
         [job.exact]\n[job.loose]\nmetric.n = {{ expect = 1001, rtol = 0.01 }}",
        count.display()
    ));
    sandbox.call("run exact loose").success();
    sandbox.write("../count", "2\n");
    sandbox.call("rerun loose").success().says("1 value within tolerance");
    let outcome = sandbox.call("rerun exact --json").status(1).says("1 value different").json();
    assert_passed(&outcome["runs"][0]);
    assert_eq!(outcome["repeated"][0]["agrees"], false);
}

#[test]
fn a_typed_command_gets_the_files_and_the_variables_that_it_had() {
    let mut sandbox = Sandbox::new();
    let far = sandbox.write("../far.txt", "far\n");
    sandbox.write("../home/own.txt", "own\n");
    sandbox.write("sub/many/a", "a\n");
    sandbox.script("sub/show", "cat \"$@\" own.txt many/a; echo $WORD");
    sandbox.recipe("[defaults]\ninputs = ['~/own.txt', 'sub/many']\nenv.WORD = '$SAID'");
    sandbox.env("SAID", "then");
    let first = sandbox.one(&format!("-C sub run -- ./show {}", far.display()));
    assert_eq!(output_of(&first), "far\nown\na\nthen\n");
    sandbox
        .bash("echo new | tee ../far.txt ../home/own.txt sub/many/a sub/many/b sub/show")
        .success();
    sandbox.env("SAID", "now");
    assert_eq!(output_of(&sandbox.one("rerun last")), output_of(&first));

    sandbox.call("run -- echo --token abcdef123").success();
    sandbox.call("rerun last").status(2).says("started with a secret");
}

#[test]
fn what_was_used_in_place_and_has_changed_is_named_and_nothing_runs() {
    let sandbox = Sandbox::new();
    sandbox.write("../mesh", "coarse\n");
    sandbox.stand_in("tool", "cat mesh");
    sandbox.recipe("[job.a]\ncommand = 'tool'\ndata = '../mesh'");
    sandbox.call("run a").success();
    let again = sandbox.one("rerun a");
    sandbox.call("clean").success();
    assert_eq!(std::fs::read_to_string(file_of(&again, "mesh")).unwrap(), "coarse\n");
    sandbox.write("../mesh", "fine\n");
    sandbox.stand_in("tool", "echo other");
    sandbox.call("rerun a").status(2).says("mesh has changed").says("tool has changed");
    assert_eq!(sandbox.runs("status").len(), 2);
}

#[test]
fn the_versions_of_its_modules_come_back_and_one_that_is_gone_is_named() {
    let mut sandbox = Sandbox::new();
    let module = |sandbox: &Sandbox, name: &str| {
        sandbox.write(format!("../modules/{name}"), format!("#%Module\nsetenv SEEN {name}\n"))
    };
    let old = module(&sandbox, "gcc/12.1");
    let folder = sandbox.path().with_file_name("modules");
    sandbox.env("LMOD_CMD", "/usr/share/lmod/lmod/libexec/lmod").env("MODULEPATH", folder);
    sandbox.recipe("[job.a]\ncommand = 'printenv SEEN'\nmodules = 'gcc'").call("run").success();
    module(&sandbox, "gcc/13.2");
    assert_eq!(output_of(&sandbox.one("rerun a-1")), "gcc/12.1\n");
    std::fs::remove_file(old).unwrap();
    sandbox.call("rerun a-1").status(2).says("gcc/12.1").says("--module");
    assert_eq!(output_of(&sandbox.one("rerun a-1 --module gcc/13.2")), "gcc/13.2\n");
}

#[test]
fn an_earlier_run_is_not_repeated_and_what_was_taken_from_it_outlasts_it() {
    let sandbox = Sandbox::new();
    sandbox.recipe(
        "[job.make]\ncommand = \"bash -c 'date +%N >seed'\"\n\
         [job.take]\ndepends_on = 'make'\ninputs = '{run.make}/seed'\ncommand = 'cat seed'\n\
         [job.look]\ndepends_on = 'make'\ncommand = 'cat {run.make}/seed'",
    );
    let seed = output_of(&sandbox.one("run take look"));
    let again = sandbox.runs("rerun take look");
    assert_eq!(Vec::from_iter(again.iter().map(output_of)), [&*seed; 2]);
    sandbox.call("report take-2 look-3 --output ../a.tgz").success();
    sandbox.call("clean make").success();
    sandbox.call("run make").success();
    assert_eq!(output_of(&sandbox.one("rerun take-2")), seed);
    sandbox.call("rerun look-3").status(2).says("make-1, which is gone");
    assert_eq!(Vec::from_iter(sandbox.runs("rerun ../a.tgz").iter().map(output_of)), [&*seed; 2]);
}

#[test]
fn a_python_job_gets_its_whole_project_as_it_was() {
    let sandbox = Sandbox::new();
    sandbox.write("train.py", "import model\nprint(model.SIZE, open('conf/a.yaml').read())\n");
    sandbox.write("model.py", "SIZE = 1\n");
    sandbox.write("conf/a.yaml", "rate: 1");
    assert_eq!(output_of(&sandbox.one("run -- python3 train.py")), "1 rate: 1\n");
    sandbox.bash("echo 'SIZE = 2' >model.py; rm -r conf; sortie clean --builds").success();
    assert_eq!(output_of(&sandbox.one("rerun last")), "1 rate: 1\n");
    sandbox.call("report last --output ../a.tar.gz").success();
    assert_eq!(output_of(&sandbox.one("rerun ../a.tar.gz")), "1 rate: 1\n");
}

#[test]
fn a_python_job_writes_in_its_own_folder_and_its_large_file_travels() {
    let sandbox = Sandbox::new();
    let code = "import os, sys\nos.makedirs(sys.argv[2], exist_ok=True)\n\
                open(sys.argv[2] + '/r', 'w').write('new')\nprint(os.path.getsize('data/x.bin'))\n";
    sandbox.write("t.py", code);
    sandbox.write(".gitignore", "data/\nother\n");
    sandbox.bash("git init -q; mkdir data; truncate -s 5M data/x.bin other").success();
    sandbox.bash("sortie run -- python3 t.py --output_dir $PWD/out").success();
    sandbox.write("out/r", "precious");
    sandbox.call("rerun last --strict").success();
    assert_eq!(sandbox.read("out/r"), "precious");
    sandbox.call("report last -o ../a.tar.gz").success().says("need: data/x.bin");
    sandbox.bash("rm -r data other").success();
    assert_eq!(output_of(&sandbox.one("rerun ../a.tar.gz")), "5242880\n");
    assert_eq!(sandbox.read("out/r"), "precious");
    sandbox.call("report last -o ../b.tar.gz").success().says("need: data/x.bin");
}

#[test]
fn the_warnings_are_about_the_job_alone_and_name_what_an_archive_cannot_bring() {
    let sandbox = Sandbox::new();
    sandbox.recipe(&format!(
        "[build]\nscript = 'git --version >{{prefix}}/v'\n[job.a]\ncommand = 'cat d'\ndata = 'd'\n\
         before = 'echo ${{MINE:-}}'\n[job.other]\ncommand = 'cat {}/$THEIRS'",
        sandbox.path().display()
    ));
    sandbox.write("d", "1\n");
    sandbox.bash("MINE=1 THEIRS=1 sortie run a; sortie report -o ../a.tar.gz").success();
    let again = sandbox.call("rerun a-1 --strict").success().says("`MINE`");
    assert!(!again.stderr.contains("`THEIRS`"));
    let again = sandbox.call("rerun ../a.tar.gz").success().says("`MINE`").says("no git");
    assert!(!again.stderr.contains("`THEIRS`"));
}

#[test]
fn data_is_found_in_a_checkout_that_has_moved() {
    let sandbox = Sandbox::new();
    sandbox.recipe("[job.a]\ncommand = 'cat d'\ndata = 'd'").write("d", "1\n");
    sandbox.bash("mkdir old; mv sortie.toml d old; cd old; git init -q; sortie run a").success();
    sandbox.bash("mv old new; cd new; sortie rerun a --strict").success();
}

#[test]
fn the_data_of_an_earlier_run_must_be_as_it_was_and_a_siblings_input_need_not_be() {
    let sandbox = Sandbox::new();
    sandbox.recipe(
        "[job.make]\ncommand = \"bash -c 'echo 1 >small; truncate -s 17M large'\"\n\
         [job.a]\ndepends_on = 'make'\ncommand = 'cat small'\ndata = '{run.make}/small'\n\
         [job.b]\ndepends_on = 'make'\ncommand = 'cat small'\ninputs = '{run.make}/small'\n\
         [job.c]\ndepends_on = 'make'\ncommand = 'wc -c large'\ninputs = '{run.make}/large'",
    );
    let runs = sandbox.runs("run a b c");
    sandbox.call("rerun a").success();
    sandbox.call("report b c -o ../a.tar.gz").success();
    sandbox.bash("mv ../a.tar.gz 'a.tar (1).gz'; sortie rerun 'a.tar (1).gz' b-3").success();
    std::fs::write(file_of(&runs[0], "small"), "22\n").unwrap();
    sandbox.call("rerun a-2").status(2).says("make-1, which has changed");
}

#[test]
fn a_script_runs_as_it_was_frozen_while_its_program_is_unchanged() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.may_change("out.txt").script("solve", "echo solved $1");
    sandbox.script("job.sh", "#SBATCH --time=1 --output=out.txt\nsrun ./solve $1");
    let first = sandbox.one("run job.sh -- 7");
    sandbox.script("job.sh", "#SBATCH --time=1\necho edited");
    let again = sandbox.call("rerun last --json").success().says("only the script").json();
    assert_eq!(again["runs"][0]["rerun_of"]["id"], first["id"]);
    assert!(output_of(&again["runs"][0]).contains("solved 7"));
    sandbox.script("solve", "echo other");
    sandbox.call("rerun last").status(2).says("solve has changed");
}

#[test]
fn a_run_of_the_first_release_is_repeated_only_at_its_commit() {
    let sandbox = Sandbox::new();
    sandbox.recipe("[job.a]\ncommand = 'echo {vars.n}'\nvary.vars.n = [1, 2]");
    sandbox.bash(&format!("git init -q; git add -A; {GIT} commit -qm first")).success();
    let file = file_of(&sandbox.one("run a"), "run.json");
    let mut record: Value = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
    let released =
        repository().join("tests/stored/0.1.0/home/runs/project-8acb96bc/sweep-1/run.json");
    let released: Value = serde_json::from_slice(&std::fs::read(released).unwrap()).unwrap();
    record.as_object_mut().unwrap().retain(|key, _| released.get(key).is_some());
    std::fs::write(file, record.to_string()).unwrap();
    let again = sandbox.call("rerun a-2 --json").success().says("from the checkout").json();
    assert_eq!(output_of(&again["runs"][0]), "2\n");
    sandbox.recipe("[job.a]\ncommand = 'echo new'");
    sandbox.call("rerun a-2").status(2).says("check out its commit");
}
