//! The test cluster itself, since every other test on it trusts these facts.

use crate::support::{Cluster, Sandbox, wait_until};

const WORLD: &str = r#"
#include <mpi.h>
#include <stdio.h>
int main(int argc, char **argv) {
    int rank, one = 1, ranks;
    char host[MPI_MAX_PROCESSOR_NAME];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Allreduce(&one, &ranks, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    MPI_Get_processor_name(host, &one);
    printf("%d of %d on %s\n", rank, ranks, host);
    return MPI_Finalize();
}
"#;

#[track_caller]
fn assert_one_world(build: &str, srun_options: &str, [first, second]: [&str; 2]) {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.write("world.c", WORLD);
    let launch = format!("srun --nodes=2 --ntasks-per-node=2 {srun_options} ./a.out | sort");
    assert_eq!(
        sandbox.bash(&format!("{build} world.c; {launch}")).success().stdout,
        format!("0 of 4 on {first}\n1 of 4 on {first}\n2 of 4 on {second}\n3 of 4 on {second}\n")
    );
}

#[test]
fn open_mpi_spans_two_nodes() {
    assert_one_world("module load openmpi; mpicc", "--mpi=pmix", ["n3001", "n3002"]);
}

#[test]
fn mpich_spans_two_nodes() {
    assert_one_world("module load mpich; mpicc", "--mpi=pmi2", ["n3001", "n3002"]);
}

#[test]
fn cray_wrappers_need_no_mpi_option() {
    let build = "module load PrgEnv-gnu craype-accel-amd-gfx90a; cc";
    assert_one_world(build, "--partition=small-g", ["nid005001", "nid005002"]);
}

#[test]
fn reserved_cores_cannot_be_requested() {
    let sandbox = Sandbox::on(Cluster::shared());
    let request = "sbatch --test-only --wrap=true -p standard-g --mem=480G --gpus-per-node=8 \
                   --threads-per-core=1 --nodes=1 --ntasks-per-node=8";
    sandbox.bash(&format!("{request} --cpus-per-task=7")).success();
    sandbox.bash(&format!("{request} --cpus-per-task=8")).status(1);
}

#[test]
fn accounting_records_a_job() {
    let sandbox = Sandbox::on(Cluster::with_accounting());
    let id = sandbox
        .bash("sbatch --parsable --account=any -o /dev/null --wrap='exit 3'")
        .success()
        .stdout;
    let query = format!("sacct -nPX --format=state,exitcode --jobs={id}");
    wait_until("sacct has the job", || sandbox.bash(&query).success().stdout == "FAILED|3:0\n");
}

#[test]
fn an_owner_preempts_a_checkpoint_job_which_then_restarts() {
    let cluster = Cluster::private("KillWait=1");
    let sandbox = Sandbox::on(&cluster);
    sandbox.may_change("");
    sandbox.script("job", "touch attempt${SLURM_RESTART_COUNT:-0}; sleep 600");
    sandbox.bash("sbatch -p ckpt-all --gpus-per-node=a40:8 job").success();
    wait_until("the job runs", || sandbox.path().join("attempt0").exists());
    let owner = sandbox.bash("srun -p gpu-a40 --gpus-per-node=2 printenv CUDA_VISIBLE_DEVICES");
    assert_eq!(owner.success().stdout, "0,1\n");
    wait_until("the job restarts", || sandbox.path().join("attempt1").exists());
}
