//! `resume` with another request, another goal or today's code.

use serde_json::json;

use super::until::{STEPPER, edit, stepper};
use super::*;
use crate::support::{Cluster, require};

fn read(run: &Value, name: &str) -> String {
    std::fs::read_to_string(file_of(run, name)).unwrap()
}

fn of_each(run: &Value, path: &str) -> Value {
    run["history"].as_array().unwrap().iter().map(|it| it.pointer(path).unwrap().clone()).collect()
}

#[test]
fn a_raised_goal_extends_a_passed_run_with_the_code_that_it_had() {
    let sandbox = stepper(
        Sandbox::new(),
        "restart = './stepper {vars.steps} {source}'\ntemplates = 'deck'\nenv.HOOK = 'echo hook {vars.steps}; cat deck'\n\
         before = 'echo before {vars.steps}'\nafter = 'echo after {vars.steps}'\n\
         metric.all = { pattern = '^step (.*)', take = 'all' }\n[job.plot]\ndepends_on = 'a'\ncommand = 'true'",
    );
    sandbox.write("deck", "deck {vars.steps} of {ranks}\n");
    sandbox.runs("run plot").iter().for_each(assert_passed);
    sandbox.call("resume a --time 1h").success().says("nothing to resume");
    sandbox.script("stepper", "exit 1");
    edit(&sandbox, "sortie.toml", "steps = 8", "steps = 10");
    sandbox.call("clean").success();
    sandbox.call("resume a").success().says("plot-2 rests on what a-1 had at its old goal");
    edit(&sandbox, "sortie.toml", "steps = 10", "steps = 12");
    let run = sandbox.one("resume a");
    assert_passed(&run);
    assert_eq!(run["metrics"]["all"], json!(Vec::from_iter(1..=12)));
    assert!(
        output_of(&run).ends_with(
            "before 12\nstep 11\nstep 12\nenergy 144\nhook 12\ndeck 12 of 1\nafter 12\n"
        )
    );
    assert_eq!(of_each(&run, "/attempts"), json!([[1, 2, 3], [4], [5]]));
    sandbox
        .call("status a-1")
        .says("attempts 1 to 3: ")
        .says("until step at least 8; then changed");
    sandbox.call("resume a").success().says("nothing to resume");
    assert_eq!(sandbox.one("rerun a-1")["metrics"], run["metrics"]);
}

#[test]
fn a_goal_that_needs_other_inputs_or_keys_names_rebuild_and_leaves_the_pass() {
    let sandbox = stepper(Sandbox::new(), "inputs = 'deck'\nvars.dt = 1");
    edit(
        &sandbox,
        "sortie.toml",
        "'./stepper {vars.steps}'",
        "'bash -c \"bash stepper $(cut -c5- deck)\"'",
    );
    edit(&sandbox, "sortie.toml", "'deck'", "['deck', 'stepper']");
    sandbox.write("deck", "run 8\n");
    assert_passed(&sandbox.one("run"));
    edit(&sandbox, "sortie.toml", "steps = 8", "steps = 11");
    sandbox.write("deck", "run 11\n");
    sandbox.call("resume").status(2).says("its input `deck`").says("resume --rebuild a-1");
    edit(&sandbox, "sortie.toml", "dt = 1", "dt = 2");
    sandbox.call("resume").status(2).says("`vars.dt`").says("--rebuild");
    assert_passed(&sandbox.one("status"));
    let run = sandbox.one("resume --rebuild");
    assert_passed(&run);
    assert_eq!((&run["attempt"], &run["metrics"]["step"]), (&4.into(), &11.into()));
}

#[test]
fn rebuild_goes_on_with_mended_code_and_keeps_what_the_run_has_written() {
    let sandbox = stepper(Sandbox::new(), "inputs = ['state', 'tables']\n[build]\nsystem = 'make'");
    sandbox.write("Makefile", "word: main.c word.h\n\t$(CC) -o word main.c\n");
    sandbox.write("main.c", MAIN_C);
    sandbox.write("word.h", "#define WORD \"old\"\n");
    for (name, text) in [("state", "0\n"), ("tables/fixed", "old\n"), ("tables/log", "")] {
        sandbox.write(name, text);
    }
    let program = format!("word; cat tables/fixed; echo x >>tables/log\n{STEPPER}");
    sandbox.script("stepper", &format!("[[ $(cat state) != 3 ]] || exit 7\n{program}"));
    assert_state(&sandbox.one("run"), "failed", "status 7");
    sandbox.script("stepper", &program);
    sandbox.write("state", "1\n");
    sandbox.write("tables/fixed", "new\n");
    sandbox.write("word.h", "#error unfinished\n");
    let before = read(&sandbox.one("status"), "run.json");
    assert_ne!(sandbox.call("resume --rebuild").says("unfinished").status, 0);
    assert_eq!(read(&sandbox.one("status"), "run.json"), before);
    sandbox.write("word.h", "#define WORD \"new\"\n");
    let run = sandbox.one("resume --rebuild");
    assert_passed(&run);
    assert!(output_of(&run).contains("word = new\nnew\nstep 4\n"), "{}", output_of(&run));
    assert_eq!(read(&run, "tables/log"), "x\nx\nx\n");
    let code = of_each(&run, "/code");
    assert_ne!(code[0], code[1]);
    sandbox.call("report --output ../home/page.html").success();
    assert!(sandbox.read("../home/page.html").contains("attempts 3 to 4"));
    sandbox.write("word.h", "#define WORD \"later\"\n");
    let again = sandbox.call("rerun a-1 --json").says("had other code or inputs in attempt").json();
    assert!(output_of(&again["runs"][0]).starts_with("word = new\n"));
}

#[test]
fn another_request_is_that_of_a_new_run_although_the_checkout_is_gone() {
    let keys = "attempts = 1\nsignal = 'USR1'\ntime = '10m'\nranks = 2\npartition = 'small'\naccount = 'project_1'";
    let sandbox = stepper(Sandbox::on(Cluster::shared()), keys);
    sandbox.script("stepper", &format!("[[ $SLURM_PROCID == 0 ]] || exit 0\n{STEPPER}"));
    let first = sandbox.one("--site lumi run");
    assert_state(&first, "failed", "its 1 attempt");
    let flags = "--time 20m --partition standard --account project_2";
    let wanted = sandbox.one(&format!("--site lumi run --dry-run {flags}"));
    let script = read(&first, "job.sh");
    sandbox.call("resume --time 9-00:00:00").status(2);
    sandbox.call("resume --partition nowhere").status(2);
    assert_eq!(read(&first, "job.sh"), script);
    sandbox.bash("rm -r ./*").success();
    sandbox.call(&format!("resume a-1 {flags}")).status(1).says("Cost at most");
    let run = sandbox.one("resume a-1");
    assert_passed(&run);
    let own_lines = |script: &str| {
        let lines = script.lines().filter(|it| it.starts_with("#SBATCH") || it.contains("srun "));
        Vec::from_iter(lines.filter(|it| !it.contains("--comment")).map(str::to_owned))
    };
    assert_eq!(own_lines(&read(&run, "job.sh")), own_lines(text(&wanted["script"])));
    assert_ne!(own_lines(&script).last(), own_lines(text(&wanted["script"])).last());
    assert_eq!(run["history"][1]["request"], wanted["request"]);
    assert_eq!(of_each(&run, "/attempts"), json!([[1], [2, 3]]));
    let shown = sandbox.bash(&format!("scontrol show job {}", text(&run["scheduler_id"]))).stdout;
    assert!(
        shown.contains("Partition=standard") && shown.contains("TimeLimit=00:20:00"),
        "{shown}"
    );
}

#[test]
fn a_partition_that_the_program_does_not_suit_is_refused() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.bash("cp /bin/false solver").success();
    sandbox.recipe("[job.a]\ncommand = './solver'\npartition = 'gpu-a40'\ngpus_per_rank = 1");
    assert_state(&sandbox.one("run"), "failed", "status 1");
    for (partition, why) in [("gpu-2080ti", "built for sm_86"), ("small-g", "toolchain")] {
        let refused = sandbox.call(&format!("resume --partition {partition}"));
        refused.status(2).says(why).says("resume --rebuild a-1");
    }
    let run = sandbox.one("resume --partition gpu-2080ti --rebuild");
    assert_eq!(of_each(&run, "/request/partition"), json!(["gpu-a40", "gpu-2080ti"]));
}

#[test]
fn a_mended_after_runs_although_the_command_has_nothing_left_to_print() {
    let sandbox = stepper(Sandbox::new(), "after = 'false'");
    assert_state(&sandbox.one("run"), "failed", "`after` failed");
    sandbox.call("resume --memory 1G").status(2).says("only its time");
    edit(&sandbox, "sortie.toml", "'false'", "'echo plotted'");
    let run = sandbox.one("resume --rebuild");
    assert_passed(&run);
    assert!(output_of(&run).ends_with("energy 64\nplotted\n"));
}

#[test]
fn tasks_of_a_script_and_points_of_a_sweep_get_more_time_one_by_one() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.may_change("");
    let limit = "limit=$(squeue -h -j $SLURM_JOB_ID -o %l | sort | tail -1); echo limit $limit";
    sandbox.script(
        "job.sh",
        &format!("#SBATCH --array=1-2\n#SBATCH --time=2\n{limit}; [[ $limit != 2:00 ]]"),
    );
    sandbox.script("ask", &format!("{limit}; [[ $limit != 2:00 ]]"));
    sandbox.recipe("[job.a]\ncommand = './ask'\nvary.vars.n = [1, 2]\ntime = '2m'");
    for (call, ids) in [("run job.sh", ["job-1", "job-2"]), ("run a", ["a-3", "a-4"])] {
        sandbox.call(call).status(1);
        for (id, minutes) in ids.into_iter().zip([3, 4]) {
            sandbox.call(&format!("resume {id} --time {minutes}m"));
            let run = sandbox.one(&format!("status {id}"));
            assert_passed(&run);
            assert_eq!(of_each(&run, "/request/time"), json!(["2m", format!("{minutes}m")]));
        }
    }
    sandbox.call("run job.sh --detach").success();
    sandbox.ended("job.sh");
    sandbox.call("resume job.sh --rebuild").status(2).says("nothing to rebuild");
}

#[test]
fn a_resume_that_is_killed_at_any_rename_leaves_the_record_and_the_script_alike() {
    if !require("strace") {
        return;
    }
    let sandbox = stepper(Sandbox::new(), "time = '10m'");
    edit(&sandbox, "sortie.toml", "steps = 8", "steps = 1");
    assert_passed(&sandbox.one("run"));
    for goal in 2.. {
        edit(&sandbox, "sortie.toml", &format!("steps = {}", goal - 1), &format!("steps = {goal}"));
        let calls = "rename,renameat,renameat2";
        let killed = sandbox.bash(&format!(
            "strace -o /dev/null -e trace={calls} -e inject={calls}:signal=KILL:when={goal} sortie resume --time {goal}h --detach"
        ));
        let run = sandbox.one("status");
        let is_true = run["state"] != "passed"
            || read(&run, "run.json").contains(&format!("\"steps\": {}", run["metrics"]["step"]));
        assert!(is_true, "{run}");
        sandbox.call("resume");
        let run = sandbox.ended("a").remove(0);
        let run = if run["state"] == "lost" { sandbox.one("resume") } else { run };
        assert_passed(&run);
        assert_eq!((&run["attempt"], &run["metrics"]["step"]), (&goal.into(), &goal.into()));
        if killed.status == 0 {
            assert!(goal > 8);
            break;
        }
    }
}

#[test]
fn rebuild_leaves_the_job_just_today_s_inputs_and_says_what_has_changed() {
    let keys = "vars.heat = 1\nbefore = 'echo JOB >>log; echo sees $(find -L deck pot tab gone old -type f | sort)'\n";
    let sandbox = stepper(
        Sandbox::new(),
        &format!("{keys}inputs = ['deck', 'gone']\ndata = ['pot', 'tab', 'old']"),
    );
    for file in ["deck/a", "deck/b", "gone", "pot/p", "tab", "old"] {
        sandbox.write(file, file);
    }
    let first = sandbox.one("run");
    assert_passed(&first);
    sandbox.as_user(|| std::fs::remove_file(sandbox.path().join("deck/b")).unwrap());
    sandbox.write("old", "changed");
    edit(&sandbox, "sortie.toml", "steps = 8", "steps = 10");
    sandbox.call("resume").status(2).says("old has changed").says("--rebuild");
    edit(&sandbox, "sortie.toml", "'gone']\ndata = ['pot', 'tab', 'old']", "'pot', 'tab']");
    edit(&sandbox, "sortie.toml", "JOB >>log", "JOB | tee -a tab >>pot/p");
    edit(&sandbox, "sortie.toml", "heat = 1", "heat = 7");
    let resumed = sandbox.call("resume --rebuild").success().says("vars.heat from 1 to 7");
    resumed.says("the input deck").says("sees deck/a pot/p tab\n");
    assert_eq!([sandbox.read("tab"), sandbox.read("pot/p")], ["tab", "pot/p"]);
    assert_eq!(read(&first, "job.earlier/terms-1/deck/b"), "deck/b");
    sandbox.call("status a-1").says("then changed: vars.steps from 8 to 10, vars.heat from 1 to 7");
}

#[test]
fn a_run_that_was_made_of_older_results_is_named_when_it_is_used() {
    let later =
        "[job.b]\ndepends_on = 'a'\ncommand = 'true'\n[job.c]\ndepends_on = 'b'\ncommand = 'false'";
    let sandbox = stepper(Sandbox::new(), later);
    sandbox.call("run c").status(1);
    // The events count whole seconds.
    std::thread::sleep(std::time::Duration::from_secs(1));
    edit(&sandbox, "sortie.toml", "steps = 8", "steps = 10");
    sandbox.call("resume a").success().says("b-2 rests on");
    sandbox.call("status b-2").says("a-1 as it was before it was resumed");
    for words in ["resume c", "run c --from b-2 --dry-run"] {
        sandbox.call(words).says("b-2 was made of what a-1 had");
    }
}

#[test]
fn a_run_keeps_its_pass_if_slurm_would_refuse_to_extend_it() {
    let sandbox = stepper(Sandbox::on(Cluster::shared()), "");
    edit(&sandbox, "sortie.toml", "steps = 8", "steps = 2");
    assert_passed(&sandbox.one("run"));
    edit(&sandbox, "sortie.toml", "steps = 2", "steps = 4");
    sandbox.stand_in("sbatch", "echo 'sbatch: error: AssocGrpBillingMinutes' >&2; exit 1");
    sandbox.call("resume").status(2).says("stays as it is").says("AssocGrpBillingMinutes");
    assert_passed(&sandbox.one("status"));
}
