//! A failure anywhere counts, and nothing else does.

use super::*;

#[test]
fn before_and_after_fail_with_their_last_status_and_with_any_part_of_a_pipe() {
    let sandbox = Sandbox::new();
    for (bash, passes) in [
        ("grep -q converged job.sh.absent && echo ok", false),
        ("! grep -q sortie job.sh", false),
        ("diff job.sh /dev/null | tee diff.log", false),
        ("yes | head -1", true),
        ("# nothing yet", true),
    ] {
        for key in ["before", "after"] {
            sandbox.recipe(&format!("[job.j]\ncommand = 'true'\n{key} = '{bash}'"));
            let (state, reason) = if passes { ("passed", "") } else { ("failed", key) };
            assert_state(&sandbox.one("run"), state, reason);
            let by_hand = sandbox.bash("mkdir -p ../by-hand; sortie script >../job.sh; cd ../by-hand; cp ../job.sh .; bash job.sh");
            assert_eq!(by_hand.status == 0, passes, "{key} = {bash}: {}", by_hand.stderr);
        }
    }
}

#[test]
fn a_build_s_bash_fails_in_the_same_way() {
    let sandbox = Sandbox::new();
    for (bash, status) in
        [("false | tee log", 2), ("test -f absent && true", 2), ("yes | head -1", 0)]
    {
        for keys in [
            "script = 'BASH'",
            "system = 'none'\nbefore = 'BASH'",
            "system = 'none'\nafter = 'BASH'",
        ] {
            let keys = keys.replace("BASH", &format!("touch {{prefix}}/file; {bash}"));
            sandbox.recipe(&format!("[build]\n{keys}")).call("build").status(status);
        }
    }
}

#[test]
fn a_pipe_in_a_command_s_bash_does_not_hide_its_program_s_failure() {
    let sandbox = Sandbox::new();
    for (bash, status) in [
        ("false | tee log", 1),
        ("python3 -c 1/0 | tail", 1),
        ("seq 999999 | head -1", 0),
        ("grep x /dev/null | wc -l", 0),
    ] {
        sandbox.sortie(["run", "--", "bash", "-c", bash]).status(status);
    }
}

#[test]
fn a_shell_s_operator_in_a_command_is_refused_unless_it_is_quoted() {
    let sandbox = Sandbox::new();
    sandbox.recipe("[job.j]\ncommand = 'true && false'").call("run").status(2).says("`after`");
    sandbox.recipe("[job.j]\ncommand = 'lmp <in.melt'").call("run").status(2).says("`stdin`");
    sandbox.recipe(
        r#"[job.j]
command = '''echo 'a | b' "|" \> <tag> # c | d'''"#,
    );
    assert_eq!(output_of(&sandbox.one("run")), "a | b | > <tag>\n");
}

#[test]
fn mpi_abort_fails_a_run_whatever_its_code_and_wherever_stderr_goes() {
    for sandbox in here_and_on_slurm() {
        sandbox.compile_with_both_mpis(
            "if (atoi(argv[2])) freopen(\"errors.log\", \"a\", stderr);\n\
             if (rank == 0) MPI_Abort(MPI_COMM_WORLD, atoi(argv[1]));",
        );
        sandbox.recipe(
            "[job.j]\ncommand = './{vars.mpi} {vars.words}'\ncores_per_rank = 1\nvary.ranks = [1, 3]\n\
             vary.vars.mpi = ['openmpi', 'mpich']\n\
             cases = [{ name = 'zero', vars.words = [0, 0] }, { name = 'hidden', vars.words = [0, 1] }]",
        );
        sandbox.runs("run").iter().for_each(|run| assert_state(run, "failed", "called MPI_Abort"));
    }
}

#[test]
fn the_status_is_that_of_the_rank_that_failed_first() {
    let sandbox = Sandbox::on(Cluster::shared());
    for (end, reason) in [
        ("exit 3", "status 3 in rank 2"),
        ("kill -SEGV $$", "(segmentation fault) in rank 2"),
        ("kill -KILL $$", "status 137"),
    ] {
        sandbox.script("rank", &format!("[ $SLURM_PROCID != 2 ] || {end}\nexec sleep 600"));
        assert_state(&sandbox.one("run --ranks 4 --cores-per-rank 1 -- ./rank"), "failed", reason);
    }
}

#[test]
fn a_step_that_was_killed_for_its_memory_is_named() {
    let sandbox = Sandbox::on(Cluster::with_accounting());
    // The test cluster limits no memory, so the real sacct's answer is edited.
    sandbox.stand_in(
        "sacct",
        r#"/usr/bin/sacct "$@" | sed -E 's/^([0-9]+\.1)\|[A-Z_]+/\1|OUT_OF_MEMORY/'"#,
    );
    let run = sandbox.one("run --detach -- true");
    let id = text(&run["scheduler_id"]);
    let is_accounted = || {
        let listed = sandbox.bash(&format!("/usr/bin/sacct -nPj {id} -o State,WorkDir")).stdout;
        listed.contains("COMPLETED|/") && listed.matches("COMPLETED").count() == 4
    };
    crate::support::wait_until("sacct knows", is_accounted);
    assert_state(&sandbox.one("status"), "failed", &format!("step {id}.1 ran out of memory"));

    sandbox.script(
        "rank",
        "echo \"slurmstepd: error: Detected 1 oom_kill event in StepId=$SLURM_JOB_ID.1.\"",
    );
    std::fs::remove_file(sandbox.stand_in("sacct", "")).unwrap();
    assert_state(&sandbox.one("run -- ./rank"), "failed", ".1 ran out of memory");
}

#[test]
fn the_peak_memory_is_the_program_s_or_unknown() {
    let sandbox = Sandbox::on(Cluster::with_accounting());
    // The program holds its memory until `sstat` shows it, and then for a few of Slurm's own samples.
    sandbox.script(
        "hold",
        "block=$(head -c 100000000 /dev/zero | tr '\\0' x)\n\
         until sstat -nP -j $SLURM_JOB_ID.$SLURM_STEP_ID -o MaxRSS | grep -Eq '^([0-9]{6,}K|[0-9]{3,}(\\.[0-9]+)?M)'; do sleep 0.2; done\n\
         sleep 3",
    );
    let peak_of = |arguments: &str| {
        let run = sandbox.one(&format!("run --detach --sbatch=--acctg-freq=task=1 {arguments}"));
        let id = text(&run["scheduler_id"]);
        let listed = || sandbox.run("sacct", ["-nPj", id, "-o", "State,MaxRSS"]).stdout;
        crate::support::wait_until("sacct knows", || listed().matches("COMPLETED").count() == 4);
        assert!(listed().contains("K\n"), "Slurm took no sample: {}", listed());
        sandbox.one("status last")["peak_memory"].clone()
    };
    assert_eq!(peak_of("-- sleep 1"), Value::Null);
    let peak = peak_of("-- ./hold");
    let mebibytes = text(&peak).strip_suffix('M').and_then(|it| it.parse::<u32>().ok());
    assert!(mebibytes.is_some_and(|it| it >= 95), "{peak}");
}

#[test]
fn a_verdict_survives_files_that_show_late() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.recipe(&format!(
        "[job.good]\ncommand = \"sh -c 'echo energy = 41.7 >e.log'\"\nmetric.e = {{ {ENERGY}, file = 'e.log' }}\n\
         [job.bad]\ncommand = \"sh -c 'exit 7'\""
    ));
    for (job, late, state, reason) in [
        ("good", "job.events", "passed", ""),
        ("good", "e.log", "passed", ""),
        ("bad", "job.events", "failed", "exit status 7"),
    ] {
        let run = sandbox.one(&format!("run {job} --detach"));
        let listed = || sandbox.run("squeue", ["-h", "-j", text(&run["scheduler_id"])]).stdout;
        crate::support::wait_until("the job has ended", || listed().is_empty());
        let (file, aside) = (file_of(&run, late), sandbox.path().with_file_name("aside"));
        std::fs::rename(&file, &aside).unwrap();
        assert_ne!(sandbox.one("status last")["state"], "passed");
        let follower = sandbox.spawn(["logs", "-f"]);
        std::fs::rename(aside, file).unwrap();
        follower.wait();
        assert_state(&sandbox.one("status last"), state, reason);
    }
}

#[test]
fn a_program_that_finishes_in_spite_of_its_signal_passes_on_what_it_computed() {
    let sandbox = Sandbox::new();
    sandbox.script(
        "solver",
        "[ ! -e state ] || { echo nothing to do; exit $3; }\n\
         trap 'touch state' USR1\nuntil [ -e state ]; do sleep 0.1; done\necho energy = $1 | tee e.log; exit $2",
    );
    for (words, metric, state, reason) in [
        ("41.7 0 0", ENERGY, "passed", ""),
        ("41.7 0 0", &format!("{ENERGY}, file = 'e.log'"), "passed", ""),
        ("41.9 0 0", ENERGY, "failed", "e is 41.9"),
        ("41.7 1 0", ENERGY, "failed", "never appears"),
        ("41.7 0 1", ENERGY, "failed", "exit status 1"),
        ("41.7 0 0", r"pattern = 'energy = (\S+)'", "failed", "never appears"),
    ] {
        sandbox.recipe(&format!(
            "[job.j]\ncommand = './solver {words}'\ncheckpoint = 'state'\nsignal = 'USR1@58'\ntime = '1m'\nmetric.e = {{ {metric} }}"
        ));
        let run = sandbox.one("run");
        assert_state(&run, state, reason);
        assert_eq!(run["attempt"], 2);
    }
    sandbox.call("status last").says("in 2 attempts, each limited to 1m");
}
