use super::*;
use crate::support::{Cluster, repository, require, tools_dir};

#[test]
fn metis_gives_its_known_edge_cut_locally_and_through_slurm() {
    let source = tools_dir().join("metis");
    if !require(&source) {
        return;
    }
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox
        .bash(&format!("tar -xf {}/metis_*.orig.tar.* --strip-components=1", source.display()))
        .success();
    let recipe = std::fs::read_to_string(repository().join("examples/metis/sortie.toml")).unwrap();
    assert!(recipe.lines().count() <= 15);
    for site in ["local", "slurm"] {
        let run = sandbox.recipe(&recipe).one(&format!("run --site {site}"));
        assert_passed(&run);
        assert_eq!(
            (&run["metrics"]["edge_cut"], run["scheduler_id"].is_string()),
            (&341.into(), site == "slurm")
        );
        sandbox
            .recipe(&recipe.replace("341", "340"))
            .call(&format!("run --site {site}"))
            .status(1)
            .says("is 341, expected 340");
    }
}

/// Under the wrong `--mpi`, MPICH would print four worlds of one and succeed.
#[test]
fn heat_and_a_fortran_program_are_one_world_under_each_mpi() {
    for (project, job) in [("examples/heat", "smoke"), ("tests/projects/fortran", "sum")] {
        let sandbox = Sandbox::on(Cluster::shared());
        sandbox.copy(project);
        for (module, plugin) in [("openmpi", "pmix"), ("mpich", "pmi2")] {
            let command =
                format!("module load {module}; sortie run {job} --nodes 2 --ranks 4 --json");
            let run = &sandbox.bash(&command).success().json()["runs"][0];
            assert_eq!(run["metrics"]["ranks"], 4, "{project} {module}");
            let script = sandbox.read(file_of(run, "job.sh"));
            assert!(script.contains("--nodes=2") && script.contains(module));
            assert!(script.contains(&format!("--mpi={plugin}")) || script.contains("mpiexec -n 4"));
        }
    }
}

#[test]
fn the_toolchain_chooses_among_a_laptop_s_mpis() {
    let sandbox = Sandbox::new();
    sandbox.copy_example("heat");
    let toolchains = "[toolchain.a]\nmpi = 'mpich'\n[toolchain.b]\nmpi = 'openmpi'\n";
    sandbox.recipe(&(sandbox.read("sortie.toml") + toolchains));
    for (toolchain, library) in [("a", "libmpich.so"), ("b", "libmpi.so.40")] {
        let run = sandbox.one(&format!("run smoke --nodes 2 --ranks 3 --toolchain {toolchain}"));
        assert_passed(&run);
        assert_eq!(run["metrics"]["ranks"], 3);
        assert!(sandbox.read(file_of(&run, "run.json")).contains(library));
    }
}

#[test]
fn a_program_built_by_hand_gets_the_launcher_of_its_own_mpi() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.copy_example("heat");
    sandbox.bash("rm sortie.toml; make MPICC=mpicc.mpich").success();
    for site in ["local", "slurm"] {
        let printed = sandbox
            .call(&format!("run --site {site} --ranks 2 -- ./heat --steps 1"))
            .success()
            .stdout;
        assert!(printed.contains("ranks = 2"), "{printed}");
    }
}
