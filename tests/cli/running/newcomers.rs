//! What people write when they come from job scripts.

use super::*;
use crate::support::require;

#[test]
fn files_named_on_the_command_line_reach_the_run() {
    let sandbox = Sandbox::new();
    sandbox.script("solver", "for word; do cat \"${word#*=}\"; done");
    for name in ["input", "cases/a.in", "../outside", "job.sh", "mesh"] {
        sandbox.write(name, format!("{name}\n"));
    }
    let run = sandbox.one("run -- ./solver input ./cases/a.in ../outside job.sh --mesh=mesh input");
    assert_eq!(output_of(&run), "input\ncases/a.in\n../outside\njob.sh\nmesh\ninput\n");
    assert!(!file_of(&run, "input").is_symlink());
    assert_eq!(output_of(&sandbox.one("run -- ls cases/")), "a.in\n");
    assert_eq!(output_of(&sandbox.one("run -- find . -name cases")), "");

    sandbox.recipe("[job.a]\ncommand = 'cat'");
    assert_eq!(sandbox.call("-C cases run a -- a.in").success().stdout, "cases/a.in\n");
}

#[test]
fn an_old_result_is_not_brought_along() {
    let sandbox = Sandbox::new();
    sandbox.write("result", "e = 1\n");
    sandbox
        .recipe("[job.a]\ncommand = 'true'\nmetric.e = { pattern = 'e = (.)', file = 'result' }");
    assert_eq!(sandbox.one("run a -- result")["state"], "failed");
}

#[test]
fn a_file_that_a_recipe_leaves_behind_is_named_before_the_queue() {
    let sandbox = Sandbox::new();
    sandbox.write("case.inp", "");
    let warns = |job: &str| {
        let outcome = sandbox.recipe(&format!("[job.a]\n{job}")).call("run --dry-run").success();
        outcome.stderr.contains("`case.inp` is in the project, but not in the run's folder")
    };
    assert!(warns("command = 'cat case.inp'"));
    assert!(warns("command = 'dd if=./case.inp'"));
    assert!(!warns("command = 'cat case.inp'\ninputs = '*.inp'"));
    assert!(!warns("command = 'cat case.inp'\nbefore = 'touch case.inp'"));
    assert!(!warns("command = 'touch {run}/case.inp'"));
}

#[test]
fn a_launcher_is_not_launched_once_for_each_rank() {
    let sandbox = Sandbox::new();
    let dry = "run --site lumi --account project_465000001 --dry-run";
    sandbox.call(&format!("{dry} --nodes 1 -- srun app")).status(2).says("would run `srun`");
    sandbox.call(&format!("{dry} -- /usr/bin/srun app")).success().says("would run `srun`");
    sandbox.recipe("[job.a]\ncommand = 'srun app'\nnodes = 1\nlaunch = false");
    assert!(!sandbox.call(dry).success().stderr.contains("each of them"));
}

#[test]
fn ctest_does_not_pass_with_no_tests() {
    if require("ctest") {
        let sandbox = Sandbox::new();
        sandbox.write("CTestTestfile.cmake", "add_test(one /bin/true)");
        sandbox.recipe("[job.a]\ncommand = 'ctest'\nlaunch = false\ninputs = '*.cmake'");
        assert_passed(&sandbox.one("run a"));
        assert_state(&sandbox.one("run a -- --label-regex Unit"), "failed", "exit status");
        assert_passed(&sandbox.one("run a -- --label-regex Unit --no-tests=ignore"));
    }
}

#[test]
fn every_binding_of_a_sweep_is_checked() {
    let sandbox = Sandbox::new();
    let swapped = "['40-47', '56-63', '16-23', '24-31', '0-7', '8-15', '32-39', '48-55']";
    for sweep in [
        format!("vary.bind = ['auto', {swapped}]"),
        format!("cases = [{{ name = 'a' }}, {{ name = 'b', bind = {swapped} }}]"),
    ] {
        sandbox.recipe(&format!("[job.a]\ncommand = 'app'\nnodes = 1\n{sweep}"));
        sandbox.call("check --site adastra --account bae1234 --strict").status(1).says("far-gpu");
    }
}

#[test]
fn no_gpu_model_or_count_is_dropped() {
    let sandbox = Sandbox::new();
    let run = |gpu| sandbox.sortie(["run", "--site=klone", "--dry-run", "--gpu", gpu, "--", "app"]);
    run("2080ti|a40").status(2).says("`2080ti,a40`");
    run("a40 a100").status(2).says("`a40,a100`");
    run("a40:2").status(2).says("--gpus-per-node 2");
    for gpu in ["a40:1", "RTX 6000", "NVIDIA A100 80GB"] {
        run(gpu).success();
    }
}

#[test]
fn the_options_of_sbatch_work_or_are_translated() {
    let sandbox = Sandbox::new();
    let script =
        |flags| sandbox.call(&format!("script --site lumi {flags} -- app")).success().stdout;
    assert_eq!(
        script("-A project_465000001 -p small-g -N2 -n 4 --ntasks-per-node 2 -t 100 --mem=24G"),
        script(
            "--account project_465000001 --partition small-g --nodes 2 --ranks 4 \
             --ranks-per-node 2 --time 100m --memory 24G"
        )
    );
    sandbox.call("alloc -c 20").status(2).says("`--cores-per-rank`");
    sandbox.call("run --gpus 8").status(2).says("`--gpus-per-node`");
    sandbox.call("run --mail-type END").status(2).says("--mail-type=END");
    sandbox.call("run --node 2").status(2).says("--nodes");
    sandbox.call("status -c").status(2).says("unexpected argument");
    for (line, hint) in [("cpus_per_task = 7", "`cores_per_rank`"), ("mem = '1G'", "`memory`")] {
        for table in ["job.a", "defaults"] {
            sandbox.recipe(&format!("[{table}]\n{line}")).call("run").status(2).says(hint);
        }
    }
}

#[test]
fn a_file_in_place_of_a_job_is_pointed_the_right_way() {
    let sandbox = Sandbox::new();
    sandbox.write("job.sh", "");
    sandbox.call("run job.sh").status(2).says("job.sh is empty");
    sandbox.call("run hostname").status(2).says("`sortie run -- hostname`");
    sandbox.call("run smoke").status(2).says("there is no sortie.toml");
    sandbox.write("heat", "");
    sandbox.recipe("[job.heat]\ncommand = 'true'").call("run heat").success();
    sandbox.call("run job.sh").status(2).says("job.sh is empty");
}

#[test]
fn an_installation_outside_the_store_draws_a_warning() {
    let sandbox = Sandbox::new();
    let warns = |option: &str| {
        sandbox.recipe(&format!("[build]\nsystem = 'make'\noptions = {{ {option} }}"));
        sandbox.call("build --dry-run").stderr.contains("outside sortie's store")
    };
    assert!(warns("CMAKE_INSTALL_PREFIX = '$HOME/install'") && warns("prefix = '/opt/app'"));
    assert!(!warns("PREFIX = '{prefix}'") && !warns("CMAKE_PREFIX_PATH = '/opt'"));
}

#[test]
fn the_shell_completes_sites_profilers_and_rules() {
    let shell = Sandbox::new().bash(
        "source <(sortie completions bash)
         for pair in '--site lu' '--profiler omnip' '--allow far'; do
             COMP_WORDS=(sortie run $pair) COMP_CWORD=3
             _sortie sortie ${COMP_WORDS[3]} ${COMP_WORDS[2]}; echo ${COMPREPLY[*]}
         done",
    );
    assert_eq!(shell.success().stdout, "lumi\nomniperf\nfar-gpu\n");
}
