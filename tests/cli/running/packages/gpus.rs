use super::*;
use crate::support::{Cluster, require, tools_dir};

fn with_nvcc(mut sandbox: Sandbox) -> Option<Sandbox> {
    let folder = tools_dir().join("cuda/bin");
    let path = sandbox.bash("printf %s \"$PATH\"").stdout;
    sandbox.env("PATH", format!("{path}:{}", folder.display()));
    require(folder.join("nvcc")).then_some(sandbox)
}

/// Each piece of GPU code in the built program, as `cuobjdump` names it.
fn nvidia_code(sandbox: &Sandbox, words: &str) -> Vec<String> {
    let program = sandbox.last_prefix(words).join("bin/heat");
    let listing = sandbox.bash(&format!("cuobjdump -lelf -lptx {}", program.display())).success();
    let pieces = listing.stdout.lines().filter_map(|line| Some(line.rsplit_once(".sm_")?.1.into()));
    pieces.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}

#[test]
fn heat_gets_one_target_for_klone_s_mix_and_is_kept_off_the_rest() {
    let Some(sandbox) = with_nvcc(Sandbox::on(Cluster::shared())) else { return };
    sandbox.copy_example("heat-gpu");
    assert_eq!(nvidia_code(&sandbox, "--site klone --account lab"), ["75.cubin", "75.ptx"]);
    let rehearsal = sandbox.call("run --dry-run --site klone --account lab").success();
    assert_holds(&rehearsal.stdout, &["--constraint=2080ti|rtx6k|a40|a100|l40|l40s|h200\n"]);
    assert_holds(&rehearsal.stderr, &["kept off the p100 nodes", "built for sm_75"]);
}

#[test]
fn a_plain_makefile_gets_code_for_every_card() {
    let Some(sandbox) = with_nvcc(Sandbox::new()) else { return };
    sandbox.copy_example("heat-gpu");
    sandbox.recipe(&sandbox.read("sortie.toml").replace("\"one\"", "\"all\""));
    let code = nvidia_code(&sandbox, "--gpu p100,a100");
    assert_eq!(code, ["60.cubin", "60.ptx", "80.cubin", "80.ptx"]);
}

#[test]
fn heat_gets_lumi_s_target_and_one_that_hipcc_lacks_is_refused() {
    if !require("hipcc") || !require("roc-obj-ls") {
        return;
    }
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.copy_example("heat-gpu");
    let program = sandbox.last_prefix("--site lumi --account project_465000001").join("bin/heat");
    let listing = sandbox.run("roc-obj-ls", [program]).success().stdout;
    let targets: Vec<&str> = listing.lines().filter(|line| line.contains("amdhsa")).collect();
    assert!(targets.len() == 1 && targets[0].contains("--gfx90a"), "{listing}");

    let refused = sandbox.call("build --site local --gpu mi355x");
    refused.status(2).says("cannot compile for gfx950");
    sandbox.call("build --site local --gpu mi100,mi210").status(2).says("none runs on all");
}

#[test]
fn each_package_gets_as_many_targets_as_it_takes() {
    let sandbox = Sandbox::new();
    sandbox.write("CMakeLists.txt", "");
    sandbox.recipe("name = 'app'\n[build]\nneeds = ['raja', 'kokkos']");
    let mixed = sandbox.rehearsed("--site klone");
    assert_holds(
        commands_of("raja", &mixed),
        &["ARCHITECTURES=75;80;86;89;90", "-DENABLE_CUDA=ON"],
    );
    assert_holds(commands_of("kokkos", &mixed), &["-DKokkos_ARCH_TURING75=ON"]);
    assert_holds(commands_of("app", &mixed), &["-DCMAKE_CUDA_ARCHITECTURES=75 "]);
    assert_holds(&sandbox.rehearsed("--site klone --gpu p100,a40"), &["ARCH_PASCAL60=ON"]);
    assert_holds(&sandbox.rehearsed("--site adastra --gpu mi300a"), &["ARCH_AMD_GFX942_APU=ON"]);

    sandbox.recipe("[build]\nscript = 'nvcc -arch={gpu_arch} a.cu'");
    assert_holds(&sandbox.rehearsed("--site klone"), &["nvcc -arch=sm_75 a.cu"]);
}

#[test]
fn a_compiler_that_bypasses_the_wrappers_still_gets_mpi() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "CMakeLists.txt",
        "cmake_minimum_required(VERSION 3.16)\nproject(a C)\nadd_executable(a a.c)",
    );
    sandbox.write(
        "a.c",
        "#include <mpi.h>\nint main(void) { MPI_Init(0, 0); return MPI_Finalize(); }",
    );
    sandbox.recipe("[build]\nneeds = 'mpi'\noptions.CMAKE_C_COMPILER = 'gcc'");
    sandbox.call("build").success();
    let libraries =
        "C_STANDARD_LIBRARIES=-L${CRAY_MPICH_PREFIX}/lib -lmpi ${PE_MPICH_GTL_DIR_amd_gfx90a}";
    assert_holds(&sandbox.rehearsed("--site lumi"), &[libraries, "-DMPIEXEC_EXECUTABLE=srun"]);
}

#[test]
fn native_means_the_compute_node() {
    let sandbox = Sandbox::new();
    sandbox.write("Makefile", "CFLAGS = -O2 -march=native\n");
    sandbox.recipe("[build]");
    assert_holds(&sandbox.rehearsed("--site adastra"), &["SORTIE_CFLAGS=-march=znver3"]);
    sandbox.recipe("[build]\nscript = 'cc -march=native a.c'");
    assert_holds(&sandbox.rehearsed("--site adastra --partition GENOA"), &["cc -march=znver4 a.c"]);
    assert_holds(&sandbox.rehearsed("--site local"), &["cc -march=native a.c"]);
}

#[test]
fn a_compiler_that_this_machine_lacks_is_named() {
    let sandbox = Sandbox::new();
    sandbox.recipe("[build]\nscript = 'true'\n[toolchain.default]\ncxx = 'crayCC'");
    sandbox.call("build").status(2).says("`crayCC`").says("[on.SITE]");
}
