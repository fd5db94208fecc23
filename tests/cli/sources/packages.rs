//! Shipped packages and Spack's settings, held to what those projects say that they support.

use serde_json::Value;

use crate::support::{Outcome, Sandbox};

/// A dry run of the build of `package`, with `keys` in its table.
fn rehearse(sandbox: &Sandbox, package: &str, keys: &str, flags: &str) -> Outcome {
    sandbox.recipe(&format!(
        "[job.a]\ncommand = 'true'\nneeds = '{package}'\n[package.{package}]\n{keys}"
    ));
    sandbox.call(&format!("build --dry-run {flags}"))
}

/// A cluster that is elsewhere, so that only the names of its modules tell their versions.
fn rehearse_with(module: &str, gpu: &str, package: &str, keys: &str) -> Outcome {
    let sandbox = Sandbox::new();
    let backend = if module.starts_with("rocm") { "hip" } else { "cuda" };
    let profile = format!(
        "[toolchain.own]\nbackend = '{backend}'\nmodules = ['{module}']\n\
         [node.own]\ncores = 8\nmemory = '64G'\ngpus = 1\ngpu = '{gpu}'\n\
         [partition.own]\nnodes = ['own']\n[detect]\ncluster_names = ['far']"
    );
    sandbox.write("far.toml", profile);
    let flags = "--site far.toml --partition own --toolchain own --account a";
    rehearse(&sandbox, package, keys, flags)
}

#[test]
fn a_package_gets_the_first_version_that_supports_the_toolkit_and_the_gpu() {
    for (package, module, gpu, tag) in [
        ("kokkos", "cuda/12.9.1", "b200", "4.7.02"),
        ("kokkos", "cuda/13.0.0", "h200", "4.7.02"),
        ("kokkos", "cudatoolkit/26.5_13.2", "a100", "4.7.04"),
        ("kokkos", "cuda/13.0.0", "b300", "5.1.1"),
        ("kokkos", "rocm/7.0.2", "mi300a", "4.7.02"),
        ("kokkos", "rocm/7.0.2", "mi355x", "5.1.1"),
        ("kokkos", "rocm/6.4.2", "rx9070", "5.1.1"),
        ("raja", "cudatoolkit/26.5_12.9-unsupported", "a100", "v2025.03.2"),
        ("raja", "cuda/13.0.0", "h200", "v2026.07.1"),
        ("raja", "rocm/6.4.2", "mi250x", "v2025.03.2"),
        ("raja", "rocm/7.0.2", "mi250x", "v2026.07.1"),
        ("adaptivecpp", "rocm/6.3.4", "mi250x", "v24.10.0"),
        ("adaptivecpp", "rocm/6.4.2", "mi250x", "v25.10.0"),
    ] {
        let said = rehearse_with(module, gpu, package, "").success().stderr;
        assert!(said.contains(&format!(".git at {tag}")), "{package} with {module}:\n{said}");
        let is_later = !["4.7.02", "v2025.03.2", "v24.10.0"].contains(&tag);
        assert_eq!(said.contains("does not support"), is_later, "{said}");
        assert_eq!(said.contains("-DACPP_EXPERIMENTAL_LLVM=ON"), tag == "v25.10.0", "{said}");
    }
}

#[test]
fn a_combination_that_is_not_supported_stops_before_the_build() {
    (rehearse_with("rocm/7.0.2", "mi350x", "kokkos", "version = '4.7.02'").status(2))
        .says("kokkos 4.7.02 does not support the AMD Instinct MI350X")
        .says("leave `version` out to get 5.1.1");
    (rehearse_with("cuda/12.0.1", "b300", "kokkos", "").status(2))
        .says("5.1.1 does not support CUDA 12.0.1");
    (rehearse_with("rocm/7.2.0", "mi250x", "adaptivecpp", "").status(2))
        .says("adaptivecpp 24.10.0 does not support ROCm 7.2.0")
        .says("ROCm older than 6.4");
    rehearse_with("cuda/13.0.0", "h200", "intel-llvm", "").status(2).says("CUDA older than 13");
}

#[test]
fn a_recipe_that_brings_its_own_source_or_llvm_is_not_held_to_the_limits() {
    for (package, keys, said) in [
        ("kokkos", "ref = 'develop'", "at develop"),
        ("kokkos", "version = 'develop'", "at develop"),
        ("kokkos", "git = 'https://example.org/k'\nversion = '4.7.02'", "example.org/k at 4.7.02"),
        ("adaptivecpp", "options.LLVM_DIR = '/opt/llvm-18'", "at v24.10.0"),
    ] {
        rehearse_with("rocm/7.2.0", "mi350x", package, keys).success().says(said);
    }
}

#[test]
fn the_toolkit_that_is_installed_decides_where_no_module_names_it() {
    let mut sandbox = Sandbox::new();
    let nvcc = |release| format!("echo 'Cuda compilation tools, release {release}, V{release}.51'");
    for (release, tag) in [("13.0", "at 4.7.02"), ("13.1", "at 4.7.04")] {
        sandbox.stand_in("nvcc", &nvcc(release));
        rehearse(&sandbox, "kokkos", "", "--gpu a100").success().says(tag);
    }
    sandbox.stand_in("hipcc", "echo 'HIP version: 6.3.42134-a9a80e791'");
    rehearse(&sandbox, "adaptivecpp", "", "--gpu mi210").success().says("at v24.10.0");
    let rocm = sandbox.path().join("rocm");
    sandbox.env("ROCM_PATH", rocm).write("rocm/.info/version", "6.4.2-120\n");
    rehearse(&sandbox, "adaptivecpp", "", "--gpu mi210").success().says("ROCm 6.4.2, so 25.10.0");
}

#[test]
fn toolchains_that_get_different_versions_keep_each_other_s_pins() {
    let mut sandbox = Sandbox::new();
    let repository = "git init -q kokkos; cd kokkos; for tag in 4.7.02 4.7.04; do
        git -c user.name=a -c user.email=a@example.org commit -q --allow-empty -m $tag; git tag $tag; done";
    sandbox.bash(repository).success();
    let rewrite = format!("url.file://{}/kokkos.insteadOf", sandbox.path().display());
    sandbox.env("GIT_CONFIG_COUNT", "1").env("GIT_CONFIG_KEY_0", rewrite);
    sandbox.env("GIT_CONFIG_VALUE_0", "https://github.com/kokkos/kokkos.git");
    sandbox.recipe("[job.a]\ncommand = 'true'\nneeds = 'kokkos'");
    for release in ["13.0", "13.2"] {
        sandbox.stand_in("nvcc", &format!("echo 'release {release}'"));
        sandbox.call("fetch --gpu a100").success();
    }
    let pins = sandbox.read("sortie.lock");
    assert!(pins.contains("ref = \"4.7.02\"") && pins.contains("ref = \"4.7.04\""), "{pins}");
}

#[test]
fn kokkos_and_raja_suit_every_toolchain_of_every_shipped_site() {
    let sandbox = Sandbox::new();
    sandbox.recipe("[job.a]\ncommand = 'true'\nneeds = ['kokkos', 'raja']");
    let mut with_cuda_13 = 0;
    for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/data/sites")).unwrap() {
        let path = file.unwrap().path();
        let site = path.file_stem().unwrap().to_str().unwrap();
        let profile: toml::Table = std::fs::read_to_string(&path).unwrap().parse().unwrap();
        let toolchains = profile.get("toolchain").and_then(|it| it.as_table());
        for (name, toolchain) in toolchains.into_iter().flatten() {
            let call = format!("build --dry-run --site {site} --toolchain {name} --account a");
            let said = sandbox.call(&call).success().stderr;
            let modules = toolchain.get("modules").map(ToString::to_string).unwrap_or_default();
            let has = |versions: &[&str]| versions.iter().any(|it| modules.contains(it));
            let is_13 = has(&["cuda/13.", "_13."]);
            assert_eq!(said.contains("RAJA.git at v2026.07.1"), is_13, "{call}\n{said}");
            assert_eq!(said.contains("kokkos.git at 4.7.04"), has(&["_13.2"]), "{call}\n{said}");
            with_cuda_13 += u32::from(is_13);
        }
    }
    assert!(with_cuda_13 > 0);
}

/// Spack's `packages` for a toolchain of this machine.
fn spack_packages(sandbox: &Sandbox, toolchain: &str) -> Value {
    sandbox.recipe(&format!("[toolchain.own]\n{toolchain}"));
    sandbox.call("site spack --json --toolchain own").success().json()["packages"].take()
}

#[test]
fn spack_gets_rocm_s_llvm_and_the_libraries_that_are_installed() {
    let mut sandbox = Sandbox::new();
    let rocm = sandbox.path().join("rocm");
    sandbox.env("ROCM_PATH", &rocm).write("rocm/.info/version", "6.4.2-120\n");
    sandbox.write("rocm/lib/cmake/rocprim/rocprim-config.cmake", "");
    let compiler = sandbox.script("rocm/llvm/bin/amdclang++", "");
    let packages = spack_packages(&sandbox, "backend = 'hip'");
    for (name, prefix) in [
        ("hip", rocm.clone()),
        ("hsa-rocr-dev", rocm.clone()),
        ("llvm-amdgpu", rocm.join("llvm")),
        ("rocprim", rocm),
    ] {
        assert_eq!(packages[name]["buildable"], false, "{name}");
        assert_eq!(packages[name]["externals"][0]["spec"], format!("{name}@6.4.2"));
        assert_eq!(packages[name]["externals"][0]["prefix"], prefix.to_str().unwrap());
    }
    let compilers = &packages["llvm-amdgpu"]["externals"][0]["extra_attributes"]["compilers"];
    assert_eq!(compilers["cxx"], compiler.to_str().unwrap());
    assert!(packages["rocblas"].is_null());
    assert_eq!(packages["cxx"]["prefer"][0], "gcc");
}

#[test]
fn spack_prefers_the_toolchain_s_compiler() {
    let mut sandbox = Sandbox::new();
    sandbox.stand_in("craycc", "echo 'Cray clang version 19.0.0'");
    sandbox.stand_in("crayCC", "");
    let fortran = sandbox.stand_in("crayftn", "");
    let clang = sandbox.stand_in("clang-17", "echo 'clang version 17.0.6'");
    let packages = spack_packages(&sandbox, "cc = 'cc'");
    assert_eq!(packages["c"]["prefer"][0], "gcc");
    assert!(packages["cce"].is_null() && packages["llvm"].is_null());

    sandbox.env("PE_ENV", "CRAY");
    let packages = spack_packages(&sandbox, "cc = 'cc'");
    for language in ["c", "cxx", "fortran"] {
        assert_eq!(packages[language]["prefer"][0], "cce");
    }
    let cce = &packages["cce"]["externals"][0];
    assert_eq!(cce["spec"], "cce@19.0.0");
    assert_eq!(cce["extra_attributes"]["compilers"]["fortran"], fortran.to_str().unwrap());
    assert_eq!(packages["gcc"]["buildable"], false);

    let packages = spack_packages(&sandbox, "cc = 'clang-17'");
    let llvm = &packages["llvm"]["externals"][0];
    assert_eq!(
        (&packages["c"]["prefer"][0], &llvm["spec"]),
        (&"llvm".into(), &"llvm@17.0.6".into())
    );
    assert_eq!(llvm["extra_attributes"]["compilers"]["c"], clang.to_str().unwrap());
}

#[test]
fn spack_follows_the_programming_environment_of_a_shipped_toolchain() {
    let sandbox = Sandbox::new();
    for (toolchain, compiler) in [("hip", "cce"), ("hip-gnu", "gcc"), ("hip-amd", "llvm-amdgpu")] {
        let call = format!("site spack --json --site frontier --toolchain {toolchain}");
        let packages = sandbox.call(&call).success().json()["packages"].take();
        assert_eq!(packages["cxx"]["prefer"][0], compiler);
        assert_eq!(packages["llvm-amdgpu"]["externals"][0]["spec"], "llvm-amdgpu@6.4.2");
    }
}
