//! Several ranks are one world, whatever stands between the launcher and the MPI, or the run fails.
//! `dev/acceptance/mpis` does the same with Intel MPI and Open MPI 5.

use super::*;

const PRINT_SIZE: &str =
    r#"int size; MPI_Comm_size(MPI_COMM_WORLD, &size); printf("world of %d\n", size);"#;
const TWO: &str = "run --ranks 2 --cores-per-rank 1";

#[track_caller]
fn assert_one_world(sandbox: &Sandbox, command: &str) {
    let run = sandbox.one(&format!("{TWO} -- {command}"));
    assert_passed(&run);
    assert_eq!(output_of(&run).matches("world of 2\n").count(), 2, "{command}");
}

#[test]
fn the_launcher_suits_the_mpi_behind_a_wrapper_or_python() {
    for sandbox in here_and_on_slurm() {
        sandbox.compile_with_both_mpis(PRINT_SIZE);
        let program = sandbox.path().join("mpich");
        sandbox.script("wrapper", &format!("exec '{}'", program.display()));
        // Open MPI is first on the path.
        assert_one_world(&sandbox, "./wrapper");
        assert_one_world(&sandbox, &format!("nice -n 1 {}", program.display()));
    }
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.write("world.py", "import solver\n");
    sandbox
        .write("solver.py", "from mpi4py import MPI\nprint(f'world of {MPI.COMM_WORLD.size}')\n");
    sandbox.recipe("toolchain.default.modules = ['mpich']");
    assert_one_world(&sandbox, "/usr/bin/python3 world.py");
}

#[test]
fn ranks_that_would_run_alone_fail_instead() {
    for mut sandbox in here_and_on_slurm() {
        sandbox.compile_with_both_mpis(PRINT_SIZE);
        let hidden =
            |mpi: &str| format!("bash -c 'exec {}/$(rev <<<{mpi})'", sandbox.path().display());
        let jobs = format!(
            "[defaults]\nranks = 2\ncores_per_rank = 1\n[job.openmpi]\ncommand = \"{}\"\n[job.mpich]\ncommand = \"{}\"\n",
            hidden("hcipm"),
            hidden("ipmnepo")
        );
        sandbox.env("OMPI_ALLOW_RUN_AS_ROOT", "1").env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
        // Each job starts the program of the MPI that it is not named after.
        for mpi in ["openmpi", "mpich"] {
            sandbox.recipe(&format!("toolchain.default.mpi = '{mpi}'\n{jobs}"));
            assert_state(&sandbox.one(&format!("run {mpi}")), "failed", "");
            sandbox.call("explain last").says("launcher does not suit");
        }
        sandbox.recipe(&format!("toolchain.default.mpi = 'openmpi'\n{jobs}"));
        let allowed = sandbox.one("run openmpi --allow wrong-launcher");
        assert_passed(&allowed);
        assert_eq!(output_of(&allowed).matches("world of 1\n").count(), 2);
    }
}

#[test]
fn check_knows_which_plugin_srun_takes_by_default() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.compile_with_both_mpis(PRINT_SIZE);
    sandbox.write("world.py", "from mpi4py import MPI\n");
    for (lines, severity) in [
        ("srun ./mpich", Some("error")),
        ("srun --mpi=pmix ./mpich", Some("error")),
        ("srun ./openmpi", Some("warning")),
        ("srun /usr/bin/python3 world.py", Some("warning")),
        ("srun --mpi=pmi2 ./mpich", None),
        ("export SLURM_MPI_TYPE=pmi2\nsrun ./mpich", None),
        ("srun -n 1 ./mpich", None),
        ("srun /usr/bin/python3 -c 1", None),
    ] {
        if lines.contains("pmix") && !sandbox.bash("srun --mpi=list 2>&1").stdout.contains("pmix") {
            continue;
        }
        sandbox.write("job.sh", format!("#!/bin/bash\n#SBATCH --ntasks=2 --time=5\n{lines}\n"));
        let said = sandbox.call("check --json job.sh").json();
        let mut findings = said["findings"].as_array().unwrap().iter();
        let found = findings.find(|it| it["rule"] == "wrong-launcher");
        assert_eq!(found.map(|it| text(&it["severity"])), severity, "{lines}");
    }
    sandbox.write("job.sh", "#!/bin/bash\n#SBATCH --ntasks=2 --time=5\nsrun ./mpich\n");
    sandbox.bash("SLURM_MPI_TYPE=pmi2 sortie check job.sh").success();
}

#[test]
fn a_script_that_has_a_launcher_is_not_started_for_each_rank() {
    let sandbox = Sandbox::new();
    sandbox.script("own", "cd .\nOMP_NUM_THREADS=1 mpirun -np 1 true");
    sandbox.call(&format!("{TWO} -- ./own")).status(2).says("`mpirun` in the command's script");
    sandbox.sortie(["run", "-n2", "--", "bash", "-c", "cd . && mpiexec true"]).status(2);
    sandbox.script("maybe", "echo mpirun\nif false; then\n    mpirun true\nfi");
    sandbox.call(&format!("{TWO} -- ./maybe")).success().says("warning");
}

#[test]
fn a_program_behind_a_script_must_not_change_while_the_job_waits() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.bash("cp /bin/true ../bin/solver").success();
    sandbox.script("wrapper", "solver");
    let held = sandbox.one("run --detach --sbatch=--hold -- ./wrapper");
    let id = held["scheduler_id"].as_str().unwrap();
    sandbox.bash(&format!("cp /bin/echo ../bin/solver; scontrol release {id}")).success();
    assert_state(&sandbox.ended("last")[0], "failed", "solver has changed");
}

#[test]
fn another_mpi_cannot_run_alone_on_a_toolchain_with_cray_s() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.compile_with_both_mpis(PRINT_SIZE);
    sandbox.script("hidden", &format!("exec {}/$(rev <<<ipmnepo)", sandbox.path().display()));
    let run = sandbox.one(&format!("{TWO} --site lumi -A a -p small -- ./hidden"));
    assert_state(&run, "failed", "");
}
