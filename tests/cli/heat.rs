//! The example solver, without sortie. Tests of sweeps and restarts rely on these properties.

use rustix::process::Signal;

use crate::support::{Background, Cluster, Outcome, Sandbox, wait_until};

#[track_caller]
fn value(outcome: Outcome, name: &str) -> f64 {
    let outcome = outcome.success();
    let found = outcome.stdout.lines().find_map(|line| line.strip_prefix(&format!("{name} = ")));
    found.unwrap_or_else(|| panic!("no {name} from {outcome}")).parse().unwrap()
}

fn without_mpi() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.copy_example("heat");
    sandbox.bash("make -B MPICC= CFLAGS='-O2 -Wall -Wextra -Werror'").success();
    sandbox
}

#[test]
fn converges_to_the_analytic_answer_at_second_order() {
    let sandbox = without_mpi();
    let coarse = value(sandbox.bash("./heat --cells 31 --steps 25"), "error");
    let fine = value(sandbox.bash("./heat --cells 63 --steps 100"), "error");
    assert!(fine < 1e-4 && (3.9..4.1).contains(&(coarse / fine)), "{coarse} then {fine}");
}

#[test]
fn only_the_naive_sum_depends_on_ranks_and_threads() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.copy_example("heat");
    sandbox.bash("module load mpich; make -B").success();
    let energies = |options: &str| {
        [(1, 3), (2, 2), (4, 1)].map(|(ranks, threads)| {
            let launch = format!("OMP_NUM_THREADS={threads} srun --mpi=pmi2 --ntasks={ranks}");
            let outcome = sandbox.bash(&format!("{launch} ./heat {options}"));
            value(outcome.says(&format!("ranks = {ranks}")), "energy")
        })
    };
    let [one, two, four] = energies("");
    assert_eq!([one, one], [two, four]);
    let [one, two, four] = energies("--naive-sum");
    assert!(one != two && one != four);
}

#[test]
fn a_restart_after_a_signal_gives_the_same_answer() {
    let sandbox = without_mpi();
    let mut command = sandbox.may_change("saved").command("./heat");
    let first = Background::start(command.args(["--checkpoint=saved", "--pause=1000"]));
    wait_until("it has started", || first.stdout().contains("ranks"));
    first.signal(Signal::USR1);
    assert!(!first.wait().status(75).says("checkpoint at step").stdout.contains("energy"));
    let restarted = sandbox.bash("./heat --restart saved").says("restart from step");
    assert_eq!(value(restarted, "energy"), value(sandbox.bash("./heat"), "energy"));
    sandbox.bash("./heat --restart saved --cells 8").status(1).says("this many cells");
}
