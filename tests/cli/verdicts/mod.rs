//! A pass is true: it rests on what this attempt computed, on the ranks that were asked for.

mod asked;
mod checked;
mod failures;
mod keys;
mod output;
mod values;
mod worlds;

use serde_json::Value;

use crate::running::{assert_passed, assert_state, file_of, output_of, text};
use crate::support::{Background, Cluster, Sandbox, repository};

const ENERGY: &str = r"pattern = 'energy = (\S+)', expect = 41.7";

fn here_and_on_slurm() -> [Sandbox; 2] {
    [Sandbox::new(), Sandbox::on(Cluster::shared())]
}

impl Sandbox {
    /// Compiles `body` as the `main` of `./openmpi` and `./mpich`. It has `rank` and `argv`.
    fn compile_with_both_mpis(&self, body: &str) {
        self.write(
            "main.c",
            format!(
                "#include <mpi.h>\n#include <stdio.h>\n#include <stdlib.h>\n#include <unistd.h>\n\
                 int main(int argc, char **argv) {{ int rank; MPI_Init(&argc, &argv);\n\
                 MPI_Comm_rank(MPI_COMM_WORLD, &rank); MPI_Barrier(MPI_COMM_WORLD);\n\
                 {body}\nMPI_Barrier(MPI_COMM_WORLD); MPI_Finalize(); }}\n"
            ),
        );
        self.bash("for mpi in openmpi mpich; do mpicc.$mpi main.c -o $mpi; done").success();
    }
}

#[test]
fn jobs_with_faults_of_their_own_get_true_verdicts() {
    let mut command = std::process::Command::new(repository().join("dev/faults"));
    command.args(["--jobs", "0", "40", "--sortie", env!("CARGO_BIN_EXE_sortie")]);
    Background::start(&mut command)
        .wait()
        .success()
        .says("0 false pass, 0 false failure, 0 wrong reason");
}
