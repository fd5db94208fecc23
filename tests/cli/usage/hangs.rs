//! `stop_if_idle` ends a job that does nothing, and no other.

use crate::running::{assert_passed, assert_state, file_of, text};
use crate::support::{Cluster, Sandbox, require};

fn stacks_of(run: &serde_json::Value) -> String {
    std::fs::read_to_string(file_of(run, "job.stacks")).unwrap()
}

#[test]
fn a_hung_job_fails_and_keeps_what_each_rank_was_doing() {
    if !require("gdb") {
        return;
    }
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.may_change("");
    // It gives the right answer first, lets a debugger in, and ends well when it is told to end.
    sandbox.write(
        "hang.c",
        "#include <signal.h>\n#include <stdio.h>\n#include <sys/prctl.h>\n#include <unistd.h>\n\
         void leave(int signal) { fputs(\"Segmentation fault\\n\", stderr); _exit(0); }\nvoid wait_for_peer(void) { for (;;) pause(); }\n\
         int main(void) { prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY); signal(SIGTERM, leave);\n\
         puts(\"answer 42\"); fflush(stdout); wait_for_peer(); }\n",
    );
    sandbox.bash("cc hang.c -o hang").success();
    sandbox.recipe(
        "[job.hang]\nnodes = 2\nranks = 2\ninputs = ['hang']\ncommand = './hang'\nstop_if_idle = '3s'\n\
         metric.answer = { pattern = 'answer (\\d+)', expect = 42 }\n",
    );
    sandbox.write("job.sh", "#!/bin/bash\n#SBATCH -N2 -n2\n# Sortie: stop-if-idle = '3s'\ntrap 'exit 0' TERM\nsrun ./hang &\nwait\n");
    sandbox.bash("sortie run --detach hang; sortie run --detach job.sh").success();
    for run in sandbox.ended("hang job.sh") {
        assert_state(&run, "failed", "it was idle for 3s");
        assert_eq!(text(&run["findings"][0]["rule"]), "stalled");
        let stacks = stacks_of(&run);
        assert!(
            ["rank 0, ", "rank 1, ", "(hang): sleeping"].iter().all(|it| stacks.contains(it)),
            "{stacks}"
        );
        assert_eq!(stacks.matches("in wait_for_peer").count(), 2, "{stacks}");
    }
    assert_eq!(sandbox.call("--json explain hang").json()["causes"], serde_json::json!([]));
    sandbox.call("explain hang").says("`job.stacks`");
}

#[test]
fn a_job_that_ignores_the_signal_is_killed() {
    let sandbox = Sandbox::new();
    sandbox.recipe("[defaults]\nstop_if_idle = '2s'\n[job.deaf]\ncommand = ['env', '--ignore-signal=TERM', 'sleep', '987']\n");
    let run = sandbox.one("run deaf");
    assert_state(&run, "failed", "`stop_if_idle` stopped it");
    assert!(stacks_of(&run).contains("(sleep): sleeping"));
    crate::support::wait_until("it is gone", || {
        sandbox.run("pgrep", ["-xf", "sleep 987"]).stdout.is_empty()
    });
}

#[test]
fn a_job_that_computes_or_writes_on_any_node_goes_on() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.script(
        "quiet.py",
        r#"#!/usr/bin/python3
import mmap, os, sys, time
how, kept, end = sys.argv[1] if os.environ["SLURM_PROCID"] == "1" else "waits", [], time.time() + 12
with open(how, "w+b") as file:
    file.truncate(4096)
    mapped = mmap.mmap(file.fileno(), 0)
while time.time() < end:
    if how == "writes": open("log", "a").write(".")
    if how == "maps": mapped[0] ^= 1; mapped.flush()
    if how == "receives": kept.append(b"x" * 200_000)
    if how != "computes": time.sleep(0.5)
"#,
    );
    sandbox.recipe(
        "[job.quiet]\nnodes = 2\nranks = 2\ninputs = ['quiet.py']\ncommand = './quiet.py {vars.how}'\n\
         vary.vars.how = ['writes', 'maps', 'receives', 'computes']\nstop_if_idle = '5s'\n",
    );
    let runs = sandbox.runs("run quiet");
    assert_eq!(runs.len(), 4);
    runs.iter().for_each(assert_passed);
}

#[test]
fn a_time_that_cannot_be_read_is_refused_at_its_line() {
    let sandbox = Sandbox::new();
    sandbox.recipe("[job.a]\ncommand = 'true'\nstop_if_idle = 'soon'\n");
    sandbox.call("run a").status(2).says("sortie.toml:3").says("`soon`");
    sandbox.recipe("").write("job.sh", "#!/bin/bash\n# sortie: stop_if_idle = 'soon'\ntrue\n");
    sandbox.call("run job.sh").status(2).says("job.sh:2").says("`soon`");
}
