use super::*;
use crate::support::Cluster;

#[test]
fn an_mpi4py_is_compared_with_its_launcher() {
    if !["mpicc.mpich", "mpiexec.openmpi"].into_iter().all(require) {
        return;
    }
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.write("solver/__main__.py", "from . import halo\n");
    sandbox.write("solver/halo.py", "from mpi4py import MPI\n");
    // A wheel has an extension for each ABI, and takes the MPI that lies in its environment, as in conda's.
    let prepare = r#"venv wheel; mkdir $(site wheel)/mpi4py; touch $(site wheel)/mpi4py/MPI.{mpich,openmpi}.so
        ln -s "$(mpicc.mpich -print-file-name=libmpich.so.12)" ~/wheel/lib/libmpi.so.12"#;
    shell(&sandbox, prepare).success();
    let (debian, wheel) = ("/usr/bin/python3 -m solver", "~/wheel/bin/python -m solver");
    for (line, expected) in [
        (format!("mpiexec.mpich {debian}"), "error wrong-launcher: mpi4py uses Open MPI"),
        (format!("mpiexec.openmpi {debian}"), ""),
        (format!("mpiexec.openmpi {wheel}"), "error wrong-launcher: mpi4py uses MPICH"),
        (format!("srun --mpi=pmi2 {wheel}"), ""),
        (format!("MPI4PY_LIBMPI=/absent/libmpi.so srun {wheel}"), "warning missing-library: wheel"),
    ] {
        sandbox.write("job.sh", format!("#!/bin/bash\n#SBATCH --ntasks=2 --time=5\n{line}\n"));
        assert_problem(&problems(&sandbox, "sortie check --json job.sh"), expected, &line);
    }

    let job = "[job.a]\ncommand = 'python -m solver'\nranks = 2\nnodes = 2\ntime = '5m'\n";
    let check = ". ~/wheel/bin/activate; sortie check --json";
    for (toolchain, expected) in [
        ("mpi = 'openmpi'", ""),
        ("launcher = ['mpiexec.openmpi']", "error wrong-launcher: mpi4py uses MPICH"),
        ("launcher = ['srun', '--mpi=cray_shasta']", "error wrong-launcher: mpi4py uses MPICH"),
    ] {
        sandbox.recipe(&format!("[toolchain.default]\n{toolchain}\n{job}"));
        assert_problem(&problems(&sandbox, check), expected, toolchain);
    }

    let header = "#!/bin/bash\n#SBATCH -A a -p small --nodes=2 --ntasks=2 --time=5";
    let python = sandbox.path().with_file_name("home/wheel/bin/python");
    sandbox.write("job.sh", format!("{header}\nsrun --mpi=pmi2 {} -m solver\n", python.display()));
    let found = problems(&sandbox, "sortie check --json --site lumi job.sh");
    assert_problem(&found, "warning wrong-launcher: not this cluster's Cray MPICH", "lumi");
}
