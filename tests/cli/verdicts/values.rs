//! A value is this attempt's, and is a number where one is meant.

use super::*;

const OLD_LOG: &str = "converged\nenergy = 41.7\n";

#[test]
fn only_what_this_attempt_wrote_in_an_old_file_counts() {
    let sandbox = Sandbox::new();
    sandbox.write("solver.log", OLD_LOG);
    let same = r"printf 'converged\nenergy = 41.7\n'";
    for (bash, passes) in [
        ("true", false),
        ("touch solver.log; cat solver.log", false),
        ("echo gave up >>solver.log", false),
        ("mv solver.log solver.1.log", false),
        ("echo gave up >>solver.log; touch -d 2099-01-01 solver.log", false),
        ("SAME >solver.log", true),
        ("SAME 1<>solver.log", true),
        ("(SAME; echo more) >solver.log", true),
        ("SAME >>solver.log", true),
        ("SAME >new; touch -d 1999-01-01 new; mv new solver.log", true),
    ] {
        sandbox.script("solver", &bash.replace("SAME", same));
        for metric in [ENERGY, "pattern = 'converged'"] {
            sandbox.recipe(&format!("[job.j]\ninputs = 'solver.log'\ncommand = './solver'\nmetric.e = {{ {metric}, file = 'solver*.log' }}"));
            assert_eq!(sandbox.one("run")["state"] == "passed", passes, "{bash} with {metric}");
        }
    }
}

#[test]
fn what_before_computes_counts_and_what_it_brings_does_not() {
    let sandbox = Sandbox::new();
    sandbox.write("case/reference.log", OLD_LOG);
    sandbox.bash("touch -d yesterday case/*; tar -cf case.tar -C case .").success();
    for (inputs, before, passes) in [
        ("[]", "echo energy = 41.7 >reference.log", true),
        ("['case.tar']", "tar -xf case.tar", false),
        ("['case']", "cp case/reference.log .", false),
        ("[]", "cp {source}/case/reference.log .", false),
        ("[]", "ln -s {source}/case/reference.log .", false),
    ] {
        sandbox.recipe(&format!(
            "[job.j]\ninputs = {inputs}\nbefore = '{before}'\ncommand = 'true'\nmetric.e = {{ {ENERGY}, file = 'reference.log' }}"
        ));
        assert_eq!(sandbox.one("run")["state"] == "passed", passes, "{before}");
    }
}

#[test]
fn neither_an_earlier_job_s_answer_counts_nor_an_earlier_attempt_s() {
    for sandbox in here_and_on_slurm() {
        sandbox.script(
            "solver",
            "[ -e state ] || { touch state; echo energy = 41.7 >>e.log; touch -d tomorrow e.log; exit 1; }\necho $* >>e.log",
        );
        sandbox.recipe(&format!(
            "[defaults]\nmetric.e = {{ {ENERGY}, file = 'e.log', count = 1 }}\n\
             [job.first]\ncommand = \"sh -c 'echo energy = 41.7 >e.log'\"\n\
             [job.second]\ndepends_on = 'first'\ninputs = '{{run.first}}/e.log'\ncommand = 'true'\n\
             [job.gives-up]\ncommand = './solver gave up'\n\
             [job.goes-on]\ncommand = './solver gave up'\ncheckpoint = 'state'\n\
             [job.mends]\ncommand = './solver energy = 41.7'"
        ));
        assert_state(&sandbox.one("run second"), "failed", "an input that the job did not write");
        sandbox.call("run gives-up goes-on mends").status(1);
        let runs = sandbox.runs("resume last");
        runs[..2]
            .iter()
            .for_each(|run| assert_state(run, "failed", "nothing in what this attempt added"));
        assert_passed(&runs[2]);
    }
}

#[test]
fn nan_from_one_rank_or_in_a_wrapping_fails_the_run() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.script(
        "rank",
        "[ $SLURM_PROCID = 2 ] && echo energy = nan || { sleep 1; echo energy = 41.7; }",
    );
    let job = "[job.j]\ncommand = './rank'\nranks = 4\ncores_per_rank = 1";
    sandbox.recipe(&format!("{job}\nmetric.e = {{ {ENERGY} }}"));
    assert_state(&sandbox.one("run"), "failed", "`finite = false`");
    sandbox.recipe(&format!("{job}\nmetric.e = {{ {ENERGY}, finite = false }}"));
    assert_passed(&sandbox.one("run"));
    sandbox.recipe(
        "[job.j]\ncommand = 'echo energy = {vars.text}'\nrepeat = 2\n\
         vary.vars.text = ['(nan,nan)', '[inf]', 'np.float64(nan)', 'NaN%', 'diverged']\n\
         metric.e = { pattern = 'energy = (\\S+)', same_across = ['ranks'], rtol = 1e-9 }",
    );
    sandbox.runs("run --site local").iter().for_each(|run| assert_state(run, "failed", "number"));
}

#[test]
fn a_line_from_each_rank_must_be_right_on_each() {
    let sandbox = Sandbox::new();
    sandbox.script("rank", "[ $OMPI_COMM_WORLD_RANK$PMI_RANK = 0 ] && echo energy = 0 || { sleep 1; echo energy = 41.7; }");
    let job = format!(
        "[job.j]\ncommand = './rank'\nranks = 2\nmetric.e = {{ {ENERGY}, count = '{{ranks}}'"
    );
    assert_state(&sandbox.recipe(&format!("{job} }}")).one("run"), "failed", "e is 0");
    assert_passed(&sandbox.recipe(&format!("{job}, take = 'last' }}")).one("run"));
}

#[test]
fn bounds_extremes_and_wildcards() {
    let sandbox = Sandbox::new();
    sandbox.script("solver", "for n in 1 2 10; do echo loss $n >step$n.out; done; echo loss 99");
    let metric = |keys: &str| {
        sandbox.recipe(&format!("[job.j]\ncommand = './solver'\nvars.top = 9\nmetric.l = {{ pattern = 'loss (.*)', file = '*.out', {keys} }}"))
    };
    assert_eq!(metric("take = 'all'").one("run")["metrics"]["l"], serde_json::json!([1, 2, 10]));
    assert_eq!(metric("take = 'min', min = 1").one("run")["state"], "passed");
    assert_state(
        &metric("take = 'max', max = '{vars.top}'").one("run"),
        "failed",
        "l is 10, expected at most 9",
    );
    metric("expect = '>0.8'").call("run").status(2).says("write `min = 0.8`");
    metric("expect = '<= 1e-6'").call("run").status(2).says("write `max = 1e-6`");
    metric("expect = '41.7 ± 0.1'").call("run").status(2).says("`expect = 41.7, atol = 0.1`");
    metric("min = 2, max = 1").call("run").status(2).says("`min` is above `max`");
}

#[test]
fn a_log_that_is_cut_back_keeps_its_old_lines_old_and_one_that_fortran_writes_anew_does_not() {
    let sandbox = Sandbox::new();
    let steps = "seq -f 'step %g' 3000";
    sandbox.write(
        "anew.f90",
        "open(9, file='md.log'); do i=1,3001; write(9, '(a,i0)') 'step ', i; end do; end\n",
    );
    sandbox.bash(&format!("{steps} >md.log; gfortran anew.f90 -o anew")).success();
    for (command, first) in [
        ("'truncate -s 15000 md.log; printf \"\\nstep 7000\\n\" >>md.log'", 7000),
        ("'truncate -s -10 md.log; echo step 7000 >>md.log'", 7000),
        ("'./anew'", 1),
    ] {
        sandbox.recipe(&format!(
            "[job.j]\ninputs = ['md.log', 'anew']\ncommand = ['sh', '-c', {command}]\n\
             metric.step = {{ pattern = '^step (\\d{{4}}|1)$', take = 'first', file = 'md.log' }}"
        ));
        assert_eq!(sandbox.one("run")["metrics"]["step"], first, "{command}");
    }
}

#[test]
fn the_least_value_covers_the_attempts_that_a_run_went_on_from() {
    let sandbox = Sandbox::new();
    sandbox.script("train", "echo loss = $1 | tee -a loss.log; touch state; echo epoch = $2");
    sandbox.recipe(
        "[job.j]\ncommand = './train 1 5'\nrestart = './train 3 10'\ncheckpoint = 'state'\n\
         metric.epoch = { pattern = 'epoch = (.*)', expect = 10 }\n\
         metric.best = { pattern = 'loss = (.*)', take = 'min' }\n\
         metric.logged = { pattern = 'loss = (.*)', take = 'min', file = 'loss.log' }",
    );
    sandbox.call("run").status(1);
    let metrics = sandbox.one("resume")["metrics"].take();
    assert_eq!(metrics, serde_json::json!({ "epoch": 10, "best": 1, "logged": 1 }));
}

#[test]
fn going_on_from_a_checkpoint_does_not_undo_a_wrong_value() {
    let sandbox = Sandbox::new();
    sandbox.script("solver", "echo drift = $1 | tee -a drift.log; touch state; exit $2");
    for (first, file, state) in
        [("8 0", "", "failed"), ("8 0", ", file = 'drift.log'", "failed"), ("8 1", "", "passed")]
    {
        sandbox.recipe(&format!(
            "[job.j]\ncommand = './solver {first}'\nrestart = './solver 0 0'\ncheckpoint = 'state'\n\
             metric.drift = {{ pattern = 'drift = (.*)', take = 'all', expect = 0{file} }}"
        ));
        sandbox.call("run").status(1);
        let reason =
            if state == "failed" { "in an attempt that it went on from, drift is 8" } else { "" };
        assert_state(&sandbox.one("resume"), state, reason);
    }
    sandbox.call("status last").says("restart   ./solver 0 0");
    sandbox.write("state", "");
    sandbox.recipe(&format!("{}\ninputs = 'state'", sandbox.read("sortie.toml")));
    sandbox.call("run").says("starts with `restart`");
}
