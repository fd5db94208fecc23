//! The run is the one that was asked for.

use super::*;
use crate::support::require;

const MELT: &str = "units lj\natom_style atomic\nlattice fcc 0.8442\nregion box block 0 4 0 4 0 4\ncreate_box 1 box\n\
                    create_atoms 1 box\nmass 1 1.0\npair_style lj/cut 2.5\npair_coeff 1 1 1.0 1.0\nfix 1 all nve\nrun 10\n";

#[test]
fn copies_of_a_program_without_mpi_are_no_run_on_several_ranks() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "Makefile",
        "all: serial loader stubbed\nserial loader stubbed: %: %.c\n\tgcc -fopenmp -o $@ $<\n",
    );
    sandbox.write(
        "serial.c",
        "int main(void) {\n#pragma omp parallel\n{ __builtin_puts(\"a\"); } }\n",
    );
    sandbox
        .write("loader.c", "#include <dlfcn.h>\nint main(void) { return !dlopen(0, RTLD_NOW); }\n");
    sandbox.write(
        "stubbed.c",
        "int MPI_Init(void) { return 0; }\nint main(void) { return MPI_Init(); }\n",
    );
    sandbox.recipe("[build]\nneeds = ['mpi']\n[defaults]\ncores_per_rank = 1");
    assert_passed(&sandbox.one("run --ranks 1 -- serial"));
    for command in ["serial", "env A=1 time serial"] {
        let refused = sandbox.call(&format!("--json run --ranks 2 -- {command}")).status(1).json();
        assert_eq!(refused["findings"][0]["rule"], "no-mpi");
    }
    sandbox.recipe("[build]\n[defaults]\ncores_per_rank = 1");
    sandbox.call("run --strict --ranks 2 -- serial").success().says("2 separate copies");
    sandbox.recipe("[build]\nneeds = ['mpi']\n[defaults]\ncores_per_rank = 1");
    for words in
        ["--allow no-mpi -- serial", "-- loader", "-- stubbed", "-- hostname", "-- python3 -c 1"]
    {
        assert_passed(&sandbox.one(&format!("run --ranks 2 {words}")));
    }
}

#[test]
fn lammps_reads_its_deck_from_standard_input() {
    if !require("lmp") {
        return;
    }
    for sandbox in here_and_on_slurm() {
        sandbox.write("in.melt", MELT);
        sandbox.write("in.wrong", MELT.replace("pair_style", "pair_stile"));
        for ranks in [1, 2] {
            let run = format!("sortie run --ranks {ranks} --cores-per-rank 1 -- lmp");
            sandbox
                .bash(&format!("{run} <in.melt"))
                .success()
                .says(&format!("on {ranks} procs for 10 steps"));
            sandbox.bash(&format!("{run} <in.wrong")).status(1).says("Unknown command: pair_stile");
        }
    }
}

#[test]
fn standard_input_comes_from_a_key_a_pipe_or_a_here_document() {
    let sandbox = Sandbox::new();
    sandbox.write("decks/a.in", "steps = {vars.steps}\n");
    sandbox.recipe(
        "[defaults]\ncommand = 'cat'\nvars.steps = 7\n[job.plain]\nstdin = 'decks/a.in'\n\
         [job.filled]\nstdin = 'deck'\ntemplates = [{ from = 'decks/a.in', to = 'deck' }]\n\
         [job.made]\nbefore = 'echo made >deck'\nstdin = 'deck'\n[job.absent]\nstdin = 'decks/b.in'",
    );
    for (script, printed) in [
        ("sortie run plain", "steps = {vars.steps}\n"),
        ("sortie run filled --ranks 2", "steps = 7\nsteps = 7\n"),
        ("sortie run made", "made\n"),
        ("sortie run plain <<<other; true", "other\n"),
        ("timeout 600 sortie run plain <<<other; true", "other\n"),
        ("{ sleep 1; echo slow; } | sortie run -- cat", "slow\n"),
        (
            "seq 2 | while read n; do sortie run plain; done",
            "steps = {vars.steps}\nsteps = {vars.steps}\n",
        ),
        ("seq 2 | while read n; do sortie run -- echo $n; done", "1\n2\n"),
        ("sortie script -- cat <decks/a.in >../job.sh; bash ../job.sh", "steps = {vars.steps}\n"),
    ] {
        assert_eq!(sandbox.bash(script).success().stdout, printed, "{script}");
    }
    sandbox.call("run absent").status(2).says("did you mean `a.in`?");
}

#[test]
fn an_input_arrives_under_another_name() {
    let sandbox = Sandbox::new();
    for name in ["decks/a.in", "decks/b.in", "clover.in"] {
        sandbox.write(name, format!("{name}\n"));
    }
    let job = |inputs: &str| {
        sandbox.recipe(&format!(
            "[job.j]\ncommand = 'cat clover.in'\nvars.deck = 'a'\ninputs = [{inputs}]"
        ))
    };
    let runs = job("'*.in', { from = 'decks/{vars.deck}.in', to = 'clover.in' }")
        .runs("run --vary vars.deck=a,b");
    assert_eq!(Vec::from_iter(runs.iter().map(output_of)), ["decks/a.in\n", "decks/b.in\n"]);
    let run = job("'clover.in', { from = '{source}/decks/*', to = 'in/' }").one("run");
    assert!(file_of(&run, "in/b.in").exists());
    for (inputs, message) in [
        ("{ from = 'decks/*', to = 'clover.in' }", "2 files would all arrive"),
        ("{ from = 'decks/a.in', to = '../clover.in' }", "cannot arrive as"),
        ("{ from = 'decks/a.in', to = 'job.out' }", "cannot arrive as"),
        ("{ from = 'decks/a.in', to = 'x' }, { from = 'decks/b.in', to = 'x' }", "both"),
        ("{ from = 'decks/a.in', as = 'x' }", "`as`"),
    ] {
        job(inputs).call("run").status(2).says(message);
    }
}

#[test]
fn an_option_that_cmake_never_reads_draws_a_warning_each_time() {
    let sandbox = Sandbox::new();
    let project = "cmake_minimum_required(VERSION 3.16)\nproject(m C)\noption(M_USE_HIP \"\" OFF)\n\
                   if(M_PLAIN)\nendif()\nadd_executable(m m.c)\n";
    sandbox.write("CMakeLists.txt", project);
    sandbox.recipe("[build]\noptions = { M_USE_HIPP = true, M_PLAIN = 1, CMAKE_CUDA_ARCHITECTURES = 80 }\n[job.j]\ncommand = 'm'");
    for source in
        ["int main() { return 0; }", "int main() { return 0; }", "int n; int main() { return n; }"]
    {
        sandbox.write("m.c", source);
        let built = sandbox.call("build --strict").status(1).says("did you mean `M_USE_HIP`?");
        assert_eq!(built.stderr.matches("has no effect").count(), 1, "{}", built.stderr);
    }
    sandbox.call("run").success().says("`M_USE_HIPP` has no effect");
    sandbox.call("run --strict").status(2).says("nothing was started");
    sandbox.write("CMakeLists.txt", format!("{project}option(M_USE_HIPP \"\" OFF)\n"));
    sandbox.call("build --strict").success();
}

#[test]
fn every_point_of_a_sweep_is_checked() {
    let sandbox = Sandbox::new();
    sandbox.recipe("[job.j]\ncommand = 'app'\nnodes = 1\nbind = 'slurm'\nvars.mpi = 'cray_shasta'\nafter = 'srun --mpi={vars.mpi} app'");
    for key in ["env.SLURM_MPI_TYPE", "vars.mpi"] {
        for (values, status) in
            [("bogus,cray_shasta", 1), ("cray_shasta,bogus", 1), ("cray_shasta", 0)]
        {
            sandbox
                .call(&format!(
                    "run --site lumi --account project_465000001 --dry-run --vary {key}={values}"
                ))
                .status(status);
        }
    }
}

#[test]
fn a_job_that_will_compute_something_else_than_it_says_draws_a_remark() {
    let sandbox = Sandbox::new();
    sandbox.write("deck", "cells = {var.cells}\n");
    sandbox.recipe(
        "[defaults]\nvars.cells = 1\n[job.mesh]\ncommand = 'echo {vars.cells}'\n\
         [job.solve]\ndepends_on = 'mesh'\ncommand = 'true'\ntemplates = 'deck'\n\
         [job.left]\nbefore = 'ulimit -s unlimited'\ncommand = 'cat deck'",
    );
    let outcome = sandbox.call("run solve --dry-run --vary vars.cells=2,3 --gpu a100").success();
    outcome
        .says("did you mean `{vars.cells}`?")
        .says("job `mesh` before it keeps one value")
        .says("asks for a100");
    sandbox
        .call("run left --dry-run")
        .says("`deck` is in the project, but not in the run's folder");
}
