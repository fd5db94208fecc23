//! A script's verdict rests on its launches and its metrics, and not on its exit status alone.

use super::*;
use crate::support::require;

/// A project with the program `solve`, which ends with the status that it is given.
fn project(sandbox: Sandbox) -> Sandbox {
    sandbox.may_change("");
    sandbox.script(
        "solve",
        "#!/usr/bin/perl\nsleep $ARGV[1];\nprint \"answer = 42\\n\";\nexit $ARGV[0];\n",
    );
    sandbox
}

/// Each case is a script's body, and a part of the reason for which it fails. With none it passes.
#[track_caller]
fn judge(sandbox: &Sandbox, first_lines: &str, cases: &[(&str, &str)]) {
    let mut calls = String::new();
    for (number, (body, _)) in cases.iter().enumerate() {
        sandbox.write(format!("s{number}.sh"), format!("{first_lines}\n{body}\necho done\n"));
        calls += &format!("sortie run --detach s{number}.sh\n");
    }
    sandbox.bash(&calls).success();
    let runs = sandbox.ended(&String::from_iter((0..cases.len()).map(|it| format!("s{it}.sh "))));
    let wrong = runs.iter().zip(cases).filter(|(run, (_, reason))| match reason.is_empty() {
        true => run["state"] != "passed",
        false => run["state"] != "failed" || !text(&run["reason"]).contains(reason),
    });
    let wrong = wrong.map(|(run, case)| {
        format!("{case:?}: {} {}\n{}", run["state"], run["reason"], output_of(run))
    });
    assert_eq!(Vec::from_iter(wrong), [""; 0], "under {first_lines}");
}

const IN_ANY_SHELL: &[(&str, &str)] = &[
    ("./solve 3", "`./solve 3` on line 2 of s0.sh failed with exit status 3"),
    ("./solve 0", ""),
    ("./solve 3 || echo again", ""),
    ("./solve 3 && echo fine", "exit status 3"),
    ("if ./solve 3; then echo fine; fi", ""),
    ("./solve 3\nstatus=$?\nif [ $status = 3 ]; then ./solve 0; fi", ""),
    ("./solve 3\necho \"it gave $?\"", "exit status 3"),
    ("./solve 3 | tee log", "exit status 3"),
    ("./solve 3 &\n./solve 0 &\nwait", "exit status 3"),
    ("./solve 3 &\nwait $! || echo again", ""),
    ("echo \"$(./solve 3)\"", "exit status 3"),
    ("for code in 0 3 0; do timeout 60 ./solve $code; done", "exit status 3"),
    ("echo './solve 3; echo inner' >inner$$.sh\nsh inner$$.sh", "on line 1 of inner"),
    ("echo './solve 3; exit $?' >inner$$.sh\nsh inner$$.sh || echo again", ""),
    ("absent-solver input", "line 2 of s14.sh could not start: "),
    ("./absent input 2>/dev/null", "could not start"),
    ("./solve 0 <absent", "could not start"),
    ("./solve 0 >absent/log", "could not start"),
    ("absent-solver || echo again", ""),
    ("grep -q x /dev/null\nmkdir .\nls absent\ncd absent\nabsent-tool --version", ""),
    ("./solve 0 60 &\nhelper=$!\n./solve 0\nkill $helper\nwait", ""),
    ("./solve 0 60 &\n./solve 0", ""),
    ("./solve 0 60 &", "was still running when the script ended"),
    ("ln -sf /usr/bin/yes stream\n./stream | head -c 1", ""),
    ("python3 -c 'import os; os.abort()'", "exit status 134 (aborted)"),
    ("python3 -c 'import os; os._exit(141)'", "exit status 141"),
    ("./solve 3 1 &\nsleep 0.5\nkill -CONT $!\nwait", "exit status 3"),
    ("for code in 3 3 0; do ./solve $code && break; done", ""),
    ("for code in 3 3; do ./solve $code && break; done", "exit status 3"),
    ("./solve 3 || exit 5", "ended with exit status 5, after `./solve 3` on line 2"),
    ("(./solve 3 || exit 5)", "exit status 3"),
    ("command='./absent input'\neval \"$command\"", "could not start"),
    ("result=$(\n./absent input\n)", "could not start"),
    ("(. ./absent.sh)", ""),
    ("echo 0 3 0 | xargs -n1 -P2 ./solve", "exit status 3"),
    ("echo 3 | xargs ./solve || echo again", ""),
    ("echo 0 | xargs ./absent", "exit status 127"),
    ("find . -name solve -exec {} 3 \\;", "exit status 3"),
    ("flock lock$$ ./solve 3", "exit status 3"),
    ("echo './solve 3; echo inner' >nice$$.sh\nnice sh nice$$.sh", "on line 1 of nice"),
    ("n=0\nuntil ./solve 3; do n=$((n + 1)); [ $n = 2 ] && break; done", "exit status 3"),
    ("code=3\nuntil ./solve $code; do code=0; done", ""),
    ("./solve 3\nstatus=$?\necho \"code $status\"\ndate\ncase $status in 3) echo fine;; esac", ""),
    ("export E=$(./solve 3) || exit 1", "exit status 3"),
    ("python3 -c 'while True: print(1)' | head -n 1", ""),
    ("echo './solve $1' >try$$.sh\nfor code in 3 0; do sh try$$.sh $code && break; done", ""),
    (
        "echo './solve 3; exit $1' >hide$$.sh\nfor code in 3 0; do sh hide$$.sh $code && break; done",
        "exit status 3",
    ),
    ("exec ./solve 3", "exit status 3"),
    ("exit 4", "the script ended with exit status 4"),
    ("# sortie: allow hidden-failure\n./solve 3", ""),
];

#[test]
fn a_failed_launch_fails_the_run_unless_the_script_deals_with_it() {
    for shell in ["bash", "dash"] {
        judge(&project(Sandbox::new()), &format!("#!/bin/{shell}"), IN_ANY_SHELL);
    }
}

#[test]
fn launches_are_seen_in_other_shells_and_after_long_loops() {
    if !["zsh", "ksh", "tcsh"].into_iter().all(require) {
        return;
    }
    let plain = [
        ("./solve 3", "exit status 3"),
        ("./solve 3 || echo again", ""),
        ("absent-solver", "could not start"),
    ];
    for shell in ["zsh", "ksh", "tcsh"] {
        judge(&project(Sandbox::new()), &format!("#!/usr/bin/env {shell}"), &plain);
    }
    let busy = "seq 5000 >list$$\nwhile read -r line; do :; done <list$$";
    judge(
        &project(Sandbox::new()),
        "#!/bin/bash",
        &[
            (&format!("{busy}\n./solve 3"), "exit status 3"),
            (&format!("./solve 3 1 &\n{busy}\nwait"), "exit status 3"),
            (&format!("({busy}\nexec ./solve 3)"), "exit status 3"),
            ("eval \"$(echo ./solve 3 | rev | rev)\"", "exit status 3"),
            ("trap 'echo trouble' ERR\nset -x\n./solve 3", "exit status 3"),
            ("python3 -c 'assert \"TracerPid:\\t0\" in open(\"/proc/self/status\").read()'", ""),
        ],
    );
}

#[test]
fn what_fails_no_run_and_may_lose_results_is_mentioned() {
    let sandbox = project(Sandbox::new());
    sandbox
        .write("job.sh", "#!/bin/bash\ncd absent\n./solve 0\ncp absent.dat results\necho done\n");
    sandbox
        .call("run job.sh")
        .success()
        .says("line 2 of job.sh: cd: absent")
        .says("`cp absent.dat");
    sandbox.call("status").success().says("see `sortie status job-1`");
    assert_eq!(sandbox.one("status job")["script"]["overlooked"].as_array().unwrap().len(), 2);
}

#[test]
fn an_old_result_that_is_only_copied_back_does_not_pass_after_a_failure() {
    let sandbox = project(Sandbox::new());
    sandbox.write("result", "answer = 42\n");
    sandbox.write(
        "job.sh",
        "#!/bin/bash\n# sortie: metric.a = { pattern = '= (\\d+)', file = 'result', expect = 42 }\n\
         cp result away\n./solve 3 >/dev/null || echo failed\nrm result\ncp away result\n",
    );
    assert_state(&sandbox.one("run job.sh"), "failed", "holds just what it held before");
}

#[test]
fn steps_are_judged_whoever_starts_them() {
    let python = "python3 -c 'import os; os.system(\"srun -n1 ./solve 3\")'";
    let sandbox = project(on(Cluster::shared()));
    sandbox.write(
        "abort.c",
        "#include <mpi.h>\nint main(void) { MPI_Init(0, 0); MPI_Abort(MPI_COMM_WORLD, 0); }\n",
    );
    sandbox.bash("mpicc.mpich abort.c -o abort").success();
    let abort = "-n1 --mpi=pmi2 ./abort";
    judge(
        &sandbox,
        "#!/bin/bash\n#SBATCH -n 2 --mem-per-cpu=100",
        &[
            ("srun ./solve 3 2>/dev/null", "`srun ./solve 3` on line 3"),
            ("srun ./solve 3 || srun ./solve 0", ""),
            ("srun -n 999 ./solve 0", "exit status 1"),
            ("srun ./absent", "exit status 2"),
            ("mpiexec.mpich -n 2 ./solve 3", "exit status 3"),
            (python, "one of its Slurm steps failed with exit status 3"),
            ("srun -n1 --overlap ./solve 0 60 &\nsrun --overlap ./solve 0 1\nkill %1\nwait", ""),
            (&format!("srun ./solve 3 || true\nsrun {abort}"), "called MPI_Abort with code 0"),
            (&format!("srun {abort} 2>abort.log"), "called MPI_Abort with code 0"),
            ("sbatch absent.sh", "`sbatch absent.sh` on line 3"),
        ],
    );
    sandbox.write("driver", "#!/usr/bin/env python3\n#SBATCH -n 1\nimport os, sys\nos.system('srun ./solve ' + sys.argv[1])\n");
    assert_state(&sandbox.one("run driver 3"), "failed", "one of its Slurm steps failed");
    sandbox
        .call("run driver 0")
        .success()
        .says("only its exit status and its Slurm steps were judged");
}

#[test]
fn without_tracing_a_pass_says_what_it_rests_on() {
    let mut sandbox = project(on(Cluster::shared()));
    sandbox.env("SORTIE_TRACE", "off").write("job.sh", "#!/bin/bash\nsrun ./solve $1\necho done\n");
    assert_state(&sandbox.one("run job.sh 3"), "failed", "one of its Slurm steps failed");
    sandbox.call("run job.sh 0").success().says("does not let sortie trace");
}

#[test]
fn metrics_come_from_what_this_job_wrote() {
    let sandbox = project(on(Cluster::shared()));
    sandbox.write(
        "job.sh",
        "#!/bin/bash\n#SBATCH -n 2 -o run.log -e run.err --open-mode=append\n\
         # sortie: metric.answer = { pattern = 'answer = (\\d+)', expect = 42, count = '{ranks}' }\n\
         #sortie:metric.time = { pattern = 'took (\\S+)', unit = 's', better = 'lower' }\n\
         # Sortie: Metric.energy = { pattern = 'E (\\S+)', file = 'energy.txt', min = 1 }\n\
         ## sortie: metric.off = { pattern = 'never' }\n\
         [ -z \"$1\" ] || srun ./solve 0\necho took 1.5 >&2\n[ -z \"$2\" ] || echo E $2 >energy.txt\n",
    );
    // The first run is judged only after the others have replaced its files.
    sandbox.call("run --detach job.sh go 2").success();
    wait_until("it has ended", || {
        sandbox.path().join("energy.txt").exists()
            && sandbox
                .run("squeue", ["-h", "-o", "%Z"])
                .stdout
                .lines()
                .all(|it| sandbox.path().to_str() != Some(it))
    });
    assert_state(&sandbox.one("run job.sh go 0.5"), "failed", "energy is 0.5, expected at least 1");
    assert_state(&sandbox.one("run job.sh go"), "failed", "`energy.txt` was there before");
    assert_state(&sandbox.one("run job.sh"), "failed", "answer never appears");
    let first = sandbox.one("status job-1");
    assert_passed(&first);
    assert_eq!(first["metrics"], serde_json::json!({ "answer": 42, "time": 1.5, "energy": 2 }));
    assert_eq!(
        (first["checked"].as_u64(), output_of(&first).matches("answer = 42").count()),
        (Some(2), 2)
    );
}

#[test]
fn runs_that_write_one_file_at_once_do_not_pass_on_each_other_s_values() {
    let sandbox = on(Cluster::shared());
    sandbox.write(
        "job.sh",
        "#!/bin/bash\n#SBATCH -a 0-1 --mem=100 --open-mode=append\n# sortie: metric.a = { pattern = 'a = (.)', expect = 1 }\n\
         touch started-$SLURM_ARRAY_JOB_ID-$SLURM_ARRAY_TASK_ID\n\
         until [ $(ls started-$SLURM_ARRAY_JOB_ID-* | wc -l) = 2 ]; do sleep 0.1; done\n\
         [ $SLURM_ARRAY_TASK_ID = 1 ] || echo a = 1\nsleep 1\n",
    );
    for run in sandbox.runs("run job.sh --sbatch=--output=all.log") {
        assert_state(&run, "failed", "at the same time");
    }
    assert_passed(&sandbox.runs("run job.sh --sbatch=--output=%x-%a.log")[0]);
    let apart = sandbox.runs("run job.sh");
    assert_passed(&apart[0]);
    assert_state(&apart[1], "failed", "a never appears");
}

#[test]
fn the_record_has_the_code_the_modules_and_the_programs_that_the_job_used() {
    let sandbox = project(on(Cluster::shared()));
    sandbox.write("job.sh", "#!/bin/bash\nmodule load cray-mpich\nsrun ./solve 0 <deck\npython3 plot.py --token=hunter2hunter2 >plot.log 2>&1\n");
    sandbox.write("plot.py", "print('plotted')\n");
    sandbox.write("deck", "first\n");
    let commit = "git add plot.py job.sh; git -c user.name=a -c user.email=a@b commit -qm one; git rev-parse HEAD";
    sandbox.bash(&format!("git init -q; {commit}")).success();
    let first = sandbox.one("run job.sh --note before");
    let held = sandbox.one("run job.sh --detach --sbatch=--hold");
    // Only the script is frozen.
    sandbox.write("job.sh", "#!/bin/bash\nexit 9\n");
    sandbox.write("plot.py", "import absent_module\n");
    sandbox.write("deck", "second\n");
    let later = sandbox.bash(commit).success().stdout;
    sandbox.run("scontrol", ["release", id(&held)]).success();
    let second = sandbox.ended("job-2").remove(0);
    assert_passed(&first);
    assert_state(&second, "failed", "python3 plot.py");
    assert!(!std::fs::read_to_string(file_of(&second, "run.json")).unwrap().contains("hunter2"));
    assert!(text(&second["modules"][0]).starts_with("cray-mpich/"), "{second:#}");
    sandbox
        .call("status job-2")
        .success()
        .says(later.trim())
        .says("project/solve")
        .says("project/plot.py");
    sandbox.call("status").success().says("before");
    sandbox.call("explain job.sh").success().says("absent_module");
    sandbox.call("logs job-1").success().says("answer = 42");
    sandbox.call("compare job-1 job-2").says("program plot.py").says("input deck").says("commit");
    sandbox.call("report -o r.html").success().says("1 of 2 runs passed");
}
