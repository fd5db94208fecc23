//! The dry runs of the examples for real applications, beside the steps that people take by hand.

use super::*;

/// Checks that each step comes after the one before it, and that the whole is as it was.
fn rehearse(example: &str, site: &str, jobs: &str, files: &[&str], steps: &[&str]) {
    let mut sandbox = Sandbox::new();
    sandbox.env("SORTIE_JOBS", "8").copy_example(example);
    assert!(sandbox.read("sortie.toml").lines().count() <= 60);
    files.iter().for_each(|file| drop(sandbox.write(file, "")));
    let call = format!("run {jobs} --dry-run --site {site} --account project_465000001");
    let outcome = sandbox.call(&call).success();
    assert!(!outcome.stderr.contains("warning:"), "{}", outcome.stderr);
    let whole = outcome.stderr + &outcome.stdout;
    steps.iter().fold(whole.as_str(), |rest, step| {
        rest.split_once(step).unwrap_or_else(|| panic!("`{step}` is not next in:\n{rest}")).1
    });

    // What every job's script has is the subject of other tests.
    let starts =
        ["#SBATCH", "module load", "export MPI", "export OMPI", "export UCX", "srun", "mpirun"];
    let (commands, scripts) = whole.split_once("#!/bin/bash").unwrap();
    let is_own = |line: &&str| {
        starts.iter().any(|start| line.starts_with(start)) && !line.contains("sortie:")
    };
    let lines = commands.lines().map(str::trim).chain(scripts.lines().filter(is_own));
    let mut settings = sandbox.snapshot_settings();
    settings.add_filter(r"-[0-9a-f]{12}\b|-[0-9a-f]{8}\b", "");
    settings.bind(|| {
        insta::assert_snapshot!(format!("{example}-{site}"), Vec::from_iter(lines).join("\n"))
    });
}

#[test]
fn peclet() {
    let parts = ["morton", "geom", "core", "flow", "pnm", "dem", "voro", "amr", "coupling"];
    let sandbox_files = parts.map(|part| format!("{part}/setup.py"));
    let files: Vec<&str> = sandbox_files.iter().map(String::as_str).collect();
    let on_lumi = [
        "build morton",
        "craype-accel-amd-gfx90a rocm/6.3.4 cray-python",
        "pip wheel . --verbose --no-deps --no-build-isolation",
        "build geom",
        "build halo",
        "cp packaging/pyproject-core.toml",
        "build flow",
        "CXX=hipcc",
        "${PE_MPICH_GTL_LIBS_amd_gfx90a}",
        "MPIEXEC_EXECUTABLE=srun",
        "PECLET_FLOW_MPI=ON",
        "PECLET_PNM_MPI=ON",
        "PECLET_DEM_MPI=ON",
        "PECLET_VORO_MPI=ON",
        "build amr",
        "build coupling",
        "build python-environment",
        "mpi4py",
        "--gpus-per-node=8",
        "module load craype-accel-amd-gfx90a",
        "MPICH_GPU_SUPPORT_ENABLED=1",
        "verify_mpi_spheres_sdflow.py",
    ];
    let kokkos =
        ["kokkos.git at 5.1.1", "-DKokkos_ARCH_AMD_GFX90A=ON", "-DCMAKE_CXX_COMPILER=hipcc"];
    rehearse("peclet", "lumi", "spheres", &files, &[&kokkos[..], &on_lumi].concat());
    let on_snellius =
        ["CUDA/12.6.0", "CUDA_CONSTEXPR=ON", "Python/3.12.3", "OMPI_MCA_pml=ucx", "--mpi=pmix"];
    rehearse("peclet", "snellius", "spheres", &files, &on_snellius);
}

#[test]
fn shamrock() {
    let steps = [
        "intel/llvm.git at v6.",
        "PrgEnv-amd",
        "cray-python",
        "gpus=hip",
        "buildbot/configure.py",
        "all libsycldevice",
        "install",
        "build shamrock",
        "/bin/clang++",
        "-fsycl -fsycl-targets=amdgcn-amd-amdhsa -Xsycl-target-backend --offload-arch=gfx90a --rocm-path=",
        "-I${CRAY_MPICH_PREFIX}/include",
        "-G Ninja",
        "-lmpi ${PE_MPICH_GTL_DIR_amd_gfx90a} ${PE_MPICH_GTL_LIBS_amd_gfx90a}",
        "-DSYCL_IMPLEMENTATION=IntelLLVM",
        "-DCXX_FLAG_ARCH_NATIVE=OFF",
        "--ntasks-per-node=8",
        "MPICH_GPU_SUPPORT_ENABLED=1",
        "--sycl-cfg auto:HIP",
        "--smi --force-dgpu-on",
    ];
    for site in ["adastra", "lumi"] {
        let jobs = "sedov --repeat 1";
        rehearse("shamrock", site, jobs, &["CMakeLists.txt", "sedov.py"], &steps);
    }
}

#[test]
fn exadem() {
    let steps = [
        "build yaml-cpp",
        "onika.git at v1.1.0",
        "craype-accel-amd-gfx90a craype-x86-trento PrgEnv-gnu",
        "CXX=hipcc",
        "-DCMAKE_HIP_ARCHITECTURES=gfx90a",
        "${PE_MPICH_GTL_LIBS_amd_gfx90a}",
        "-DONIKA_BUILD_CUDA=ON",
        "-DONIKA_ENABLE_HIP=ON",
        "cmake --install",
        "exaNBody.git at v2.1.1",
        "-Donika_DIR=",
        "-DONIKA_USE_HIP=ON",
        "cmake --install",
        "exaDEM.git at v1.2.2",
        "-DexaNBody_DIR=",
        "-DONIKA_USE_HIP=ON",
        "--constraint=MI250",
        "--reservation=",
        "/exaDEM input.msp",
    ];
    rehearse("exadem", "adastra", "reserved", &["input.msp"], &steps);
}

#[test]
fn warpxm() {
    let steps = [
        "gcc/13.2.0 cuda/12.9.1 ompi/4.1.6-2",
        "cuda@12.9.1",
        "openmpi@4.1.6 +cuda",
        "add 'hpctoolkit +cuda +mpi'",
        "-DKokkos_ENABLE_CUDA=ON",
        "-DKokkos_ARCH_TURING75=ON",
        "-DHDF5_ENABLE_PARALLEL=ON",
        "build gklib",
        "shared=1",
        "build warpxm",
        "HDF5_ROOT=",
        "/bin/nvcc_wrapper",
        "CXX=mpicxx",
        "-DCMAKE_BUILD_TYPE=RelWithDebInfo",
        "-DWXM_ENABLE_KOKKOS=ON",
        "--constraint=2080ti|rtx6k|a40|a100|l40|l40s|h200",
        "--gpus-per-node=1",
        "--label-regex Unit",
        "hpcrun",
        "hpcstruct",
        "hpcprof",
    ];
    rehearse(
        "warpxm",
        "klone",
        "unit simulate --profiler hpctoolkit",
        &["CMakeLists.txt", "case.inp"],
        &steps,
    );
}
