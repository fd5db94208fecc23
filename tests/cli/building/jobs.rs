use rustix::process::Signal;

use super::*;
use crate::running::{file_of, output_of};

const KLONE: &str = "--site klone --account demo --gpus-per-rank 0";
/// As on Klone, `module` works on compute nodes only.
const SHELL_START: &str = r#"if [[ -n ${SLURMD_NODENAME:-} ]]; then
    source /usr/share/lmod/lmod/init/bash
else
    module() { echo "The module command is not available on login nodes" >&2; }
fi"#;

/// A sandbox in which each `sbatch` is counted, and holds its job while `~/hold` exists.
fn on_cluster() -> Sandbox {
    let sandbox = Sandbox::on(Cluster::shared());
    let real = sandbox.bash("command -v sbatch").success().stdout;
    let lines = "echo $PWD >>~/submitted; [[ ! -e ~/hold ]] || set -- --hold \"$@\"";
    sandbox.stand_in("sbatch", &format!("{lines}\nexec {} \"$@\"", real.trim()));
    sandbox.write("../home/submitted", "");
    sandbox.archive("dep", "one");
    sandbox
}

fn build_jobs(sandbox: &Sandbox) -> usize {
    sandbox.read("../home/submitted").matches("/store/jobs/").count()
}

#[test]
fn where_login_nodes_have_no_modules_one_job_builds_the_chain() {
    let sandbox = on_cluster();
    let start = sandbox.write("../start.sh", SHELL_START);
    let klone = |words: &str| {
        sandbox.bash(&format!("export BASH_ENV={}; sortie {words} {KLONE}", start.display()))
    };
    sandbox.write(
        "app.c",
        "#include <mpi.h>\n#include <stdlib.h>\n\
         int main(void) { MPI_Init(0, 0); int status = system(\"say\"); MPI_Finalize(); return status != 0; }",
    );
    sandbox.recipe(&format!(
        "name = 'app'\n[build]\nneeds = ['mpi', 'dep']\nmodules = 'cuda'\n\
         script = 'test -n \"$SLURM_JOB_ID\"; $CC app.c -o app'\n\
         [package.dep]\nurl = '../dep.tar.gz'\n{SAY}\
         [job.a]\ncommand = 'app'\nvary.ranks = [1, 2]\nmetric.word = {{ pattern = 'word = (.*)', expect = 'one' }}\n\
         [job.b]\ncommand = 'true'\nmodules = 'apptainer'"
    ));
    klone("run a --dry-run").success().says("Would build in one job");
    // The log grows inside the source while the job runs.
    let runs = klone("run a --json 2>log").success().json();
    assert_passed(&runs["runs"][1]);
    assert!(sandbox.read(file_of(&runs["runs"][1], "job.sh")).contains("module load cuda/12.9.1"));
    assert_eq!(build_jobs(&sandbox), 1, "{}", sandbox.read("log"));
    assert!(sandbox.read("log").contains("Built dep"));

    // The build never looked at the log, so only the edit takes a job.
    sandbox.bash("rm log").success();
    klone("build").success();
    assert_eq!(build_jobs(&sandbox), 1);
    sandbox.bash("echo >>app.c").success();
    let rebuilt = klone("build --json").success().json();
    assert_eq!((&rebuilt["packages"][0]["built"], build_jobs(&sandbox)), (&Value::Bool(false), 2));
    klone("build").success();
    klone("run b --dry-run").success().says("module load cuda/12.9.1");
    klone("env").success().says(text(&rebuilt["packages"][1]["prefix"]));
    assert!(!klone("run a --dry-run").success().stderr.contains("Would build"));
    assert_eq!(build_jobs(&sandbox), 2);
    klone("build --as-job").success();
    assert_eq!(build_jobs(&sandbox), 3);

    // The build job of a rerun must not read today's recipe.
    let before = build_jobs(&sandbox);
    sandbox.recipe("[build\n").write("app.c", "broken");
    klone("rerun a-1").success().says("1 value identical");
    assert_eq!(build_jobs(&sandbox), before + 1);
}

#[test]
fn a_request_sizes_the_job_and_a_failure_reads_as_a_local_one() {
    let sandbox = on_cluster();
    let recipe = |script: &str| {
        sandbox.recipe(&format!(
            "name = 'app'\n[build]\nneeds = 'dep'\nscript = '''{script}'''\n\
             request = {{ cores = 3, memory = '3G', time = '7m', partition = 'compute' }}\n\
             [package.dep]\nurl = '../dep.tar.gz'\nafter = 'test -n \"$SLURM_JOB_ID\"'\n{SAY}"
        ));
    };
    sandbox.write("main.c", "int main(void) { return missing; }\n");
    recipe("cc main.c || { seq 100; exit 1; }");
    let failure = sandbox.call("build --json").status(2).json();
    assert!(text(&failure["error"]["output"]).contains("missing"), "{failure}");
    assert!(sandbox.stored("").iter().all(|name| !name.starts_with("app-")));

    recipe("squeue -hj $SLURM_JOB_ID -o '%C %m %l %P' >~/granted; echo {jobs} >>~/granted");
    assert_eq!(sandbox.built(""), ["app"]);
    assert_eq!(sandbox.read("../home/granted"), "3 3G 7:00 compute\n1\n");
    assert!(sandbox.built("").is_empty() && build_jobs(&sandbox) == 2);
}

#[test]
fn a_queued_build_is_never_submitted_twice_nor_cleaned_away() {
    let sandbox = on_cluster();
    sandbox.depend_on("url = '../dep.tar.gz'\nrequest.cores = 1").write("../home/hold", "");
    let waiting = || {
        let building = sandbox.spawn(["build"]);
        wait_until("the job to wait", || building.stderr().contains("Waiting build job"));
        building
    };
    let first = waiting();
    first.signal(Signal::INT);
    let said = first.wait().status(2).says("detached").stderr;
    let id = said.split("scancel ").nth(1).unwrap().split('`').next().unwrap();
    let second = waiting();
    second.signal(Signal::KILL);
    second.wait();
    sandbox.call("clean --all").success().says("has not ended");
    sandbox.bash("rm ../dep.tar.gz ~/hold").success();
    let third = waiting();
    sandbox.run("scontrol", ["release", id]).success();
    third.wait().success().says("Built dep");
    assert_eq!((sandbox.word().as_str(), build_jobs(&sandbox)), ("one", 1));

    sandbox.call("clean --all").success();
    assert!(
        sandbox.stored("").iter().all(|name| !name.contains('-'))
            && sandbox.stored("jobs").is_empty()
    );
}

#[test]
fn a_cancelled_build_job_is_reported_and_the_next_goes_on() {
    let sandbox = on_cluster();
    let stopping = "after = '[[ -e ~/go ]] || { scancel $SLURM_JOB_ID; sleep 100; }'";
    sandbox.depend_on(&format!("url = '../dep.tar.gz'\nrequest.where = 'job'\n{stopping}"));
    sandbox.call("build").status(2).says("was cancelled");
    sandbox.write("../home/go", "");
    assert_eq!(sandbox.word(), "one");
}

#[test]
fn inside_an_allocation_the_build_runs_on_its_node() {
    let sandbox = on_cluster();
    let noting = "after = 'echo $SLURMD_NODENAME {jobs} >~/node'";
    sandbox.depend_on(&format!("url = '../dep.tar.gz'\n{noting}"));
    sandbox.bash("salloc -p compute -n 1 --mem 8G sortie build").success().says("Built dep");
    let noted = sandbox.read("../home/node");
    assert!(
        noted.starts_with("n300") && noted.ends_with(" 1\n") && build_jobs(&sandbox) == 0,
        "{noted}"
    );
}

#[test]
fn a_test_job_comes_between_two_build_jobs() {
    let sandbox = on_cluster();
    sandbox.recipe(&format!(
        "name = 'app'\n[build]\nneeds = 'dep'\nrequest.cores = 1\nscript = 'test -e ~/tested; cp /bin/true app'\n\
         [package.dep]\nurl = '../dep.tar.gz'\ntest = 'proof'\n{SAY}\
         [job.proof]\ncommand = 'say'\nafter = 'touch ~/tested'\n[job.a]\ncommand = 'app'"
    ));
    assert_passed(&sandbox.one("run a"));
    assert!(output_of(&sandbox.one("status proof")).contains("word = one"));
    assert_eq!(build_jobs(&sandbox), 2);
}
