//! What each centre's own texts ask of a job.

use crate::support::Sandbox;

/// A project whose one job has the `keys` of a recipe.
fn project(keys: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.recipe(&format!("[job.j]\ncommand = '/bin/true'\ntime = '1h'\n{keys}"));
    sandbox
}

fn script(sandbox: &Sandbox, flags: &str) -> String {
    sandbox.call(&format!("run --dry-run --account a --site {flags}")).success().stdout
}

/// The modules that a job loads, in order and with spaces between them.
fn modules(sandbox: &Sandbox, flags: &str) -> String {
    let script = script(sandbox, flags);
    Vec::from_iter(script.lines().filter_map(|line| line.strip_prefix("module load "))).join(" ")
}

/// The rules that `check` finds broken in a script with the `options` of sbatch.
fn errors(site: &str, options: &str) -> Vec<String> {
    let sandbox = Sandbox::new();
    sandbox.write("job.sh", format!("#!/bin/bash\n#SBATCH -Aa -t5 {options}\nsrun ./a\n"));
    let report = sandbox.call(&format!("check job.sh --json --site {site}")).json();
    let findings = report["findings"].as_array().unwrap().iter();
    let errors = findings.filter(|finding| finding["severity"] == "error");
    errors.map(|finding| finding["rule"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn delta_loads_the_cuda_modules_that_it_has() {
    let sandbox = project("");
    for toolchain in ["default", "cuda-cray", "cuda-nvidia"] {
        let loaded = modules(&sandbox, &format!("delta --toolchain {toolchain}"));
        assert!(loaded.ends_with(" cudatoolkit/26.5_13.2"), "{loaded}");
    }
    let older = "delta --toolchain cuda-12";
    assert!(modules(&sandbox, older).ends_with(" cudatoolkit/26.5_12.9-unsupported"));
    assert!(script(&sandbox, older).contains("/cuda/13.2/lib64"), "MPI's runtime is out of reach");
}

#[test]
fn delta_s_interactive_partitions_take_two_jobs() {
    let site = Sandbox::new().call("site show delta --json").success().json();
    for name in ["gpuA100x4-interactive", "gpuA40x4-interactive"] {
        let mut partitions = site["partitions"].as_array().unwrap().iter();
        let limits = partitions.find(|partition| partition["name"] == name).unwrap();
        assert_eq!((&limits["max_jobs"], &limits["max_running_jobs"]), (&2.into(), &1.into()));
    }
}

#[test]
fn adastra_loads_the_target_modules_of_the_job_s_nodes() {
    let sandbox = project("");
    for (flags, targets) in [
        ("MI300", "craype-accel-amd-gfx942 craype-x86-genoa PrgEnv-cray amd-mixed"),
        ("MI250", "craype-accel-amd-gfx90a craype-x86-trento PrgEnv-cray amd-mixed"),
        ("GENOA", "craype-x86-genoa PrgEnv-gnu"),
        ("GENOA --toolchain cpu-cray", "craype-x86-genoa PrgEnv-cray"),
        ("MI250 --gpus-per-rank 0", "craype-x86-trento PrgEnv-gnu"),
    ] {
        let loaded = modules(&sandbox, &format!("adastra --partition {flags}"));
        assert_eq!(loaded, format!("cpe/25.09 {targets}"));
    }
}

#[test]
fn nccl_loads_only_a_module_that_the_centre_has() {
    let (plain, with_nccl) = (project(""), project("needs = ['nccl']"));
    for (site, module) in [
        ("lumi", ""),
        ("adastra", " aws-ofi-rccl/1.18.0_rocm6"),
        ("snellius", " NCCL/2.22.3-GCCcore-13.3.0-CUDA-12.6.0"),
    ] {
        assert_eq!(modules(&with_nccl, site), modules(&plain, site) + module);
    }
    assert!(script(&with_nccl, "lumi").contains("export NCCL_SOCKET_IFNAME=hsn0,"));
}

#[test]
fn frontier_loads_a_profiler_s_module_after_rocm() {
    let sandbox = project("");
    for (tool, module) in [
        ("rocprof-compute", "rocprofiler-compute"),
        ("omniperf", "rocprofiler-compute"),
        ("rocprof-sys", "rocprofiler-systems"),
    ] {
        let loaded = modules(&sandbox, &format!("frontier --profiler {tool}"));
        assert!(loaded.ends_with(&format!("rocm/6.4.2 {module}")), "{loaded}");
    }
    assert!(modules(&sandbox, "frontier").ends_with("rocm/6.4.2"));
}

#[test]
fn frontier_links_xpmem_where_hipcc_bypasses_the_wrappers() {
    let sandbox = project("[build]\nneeds = ['mpi']");
    sandbox.write("CMakeLists.txt", "project(app CXX)\n");
    let built = sandbox.call("build --dry-run --site frontier").success();
    built.says("-lmpi ${CRAY_XPMEM_POST_LINK_OPTS} -lxpmem ${PE_MPICH_GTL_DIR_amd_gfx90a}");
}

#[test]
fn lumi_has_an_interactive_partition() {
    assert!(errors("lumi", "-pinteractive -t8:00:00").is_empty());
    assert_eq!(errors("lumi", "-pinteractive -t9:00:00"), ["over-limit"]);
}

#[test]
fn lumi_s_dev_g_gives_more_nodes_less_time() {
    for (nodes, longest, too_long) in [(1, 180, 181), (8, 120, 121), (16, 60, 61), (32, 30, 31)] {
        let with = |time| errors("lumi", &format!("-pdev-g -N{nodes} --gpus-per-node=8 -t{time}"));
        assert!(with(longest).is_empty(), "{nodes} nodes");
        assert_eq!(with(too_long), ["over-limit"]);
    }
}

#[test]
fn an_mi300a_gets_xnack_on_any_site_unless_the_recipe_says_otherwise() {
    let sandbox = project("");
    let on_adastra = script(&sandbox, "adastra --partition MI300");
    assert!(on_adastra.contains("export HSA_XNACK=1\n"));
    assert!(on_adastra.contains("export MPICH_GPU_MANAGED_MEMORY_SUPPORT_ENABLED=1\n"));
    let shell = sandbox.call("alloc --dry-run --site adastra --account a --partition MI300");
    shell.success().says("export HSA_XNACK=1\n");
    assert!(!script(&sandbox, "adastra --partition MI250").contains("HSA_XNACK"));

    let profile =
        "[node.apu]\ngpu = 'mi300a'\ngpus = 4\ncores = 96\n[partition.apu]\nnodes = ['apu']";
    sandbox.write("own.toml", profile);
    assert!(script(&sandbox, "own.toml").contains("export HSA_XNACK=1\n"));
    for keys in ["env.HSA_XNACK = 0", "[toolchain.default]\nenv.HSA_XNACK = 0"] {
        let script = script(&project(keys), "adastra --partition MI300");
        assert!(script.contains("HSA_XNACK=0") && !script.contains("HSA_XNACK=1"), "{keys}");
    }
}

#[test]
fn on_snellius_a_job_of_several_nodes_takes_and_pays_for_them_whole() {
    let sandbox = project("");
    let with = |flags| sandbox.call(&format!("run --dry-run --site snellius {flags}")).success();
    with("--nodes 2 --ranks 2").says("#SBATCH --exclusive").says("at most 1024 SBU");
    with("--nodes 2 --ranks 2 --cores-per-rank 1 --partition rome").says("at most 256 SBU");
    assert!(!with("--ranks 1").says("at most 128 SBU").stdout.contains("--exclusive"));
}

#[test]
fn a_mig_slice_has_its_own_partition_share_and_price() {
    let sandbox = project("");
    for (site, slice, partition, cores, cost) in [
        ("snellius", "a100_3g.20gb", "gpu_mig", 9, "64 SBU"),
        ("tillicum", "h200_1g.18gb", "gpu-h200-mig", 2, "0.13 USD"),
    ] {
        for choice in [format!("--gpu {slice}"), format!("--partition {partition}")] {
            (sandbox.call(&format!("run --dry-run --site {site} {choice}")).success())
                .says(&format!("#SBATCH --partition={partition}\n"))
                .says(&format!("#SBATCH --cpus-per-task={cores}\n"))
                .says(&format!("at most {cost}"));
        }
        let card = slice.split_once('_').unwrap().0;
        assert!(!script(&sandbox, &format!("{site} --gpu {card}")).contains(partition));
    }
}

#[test]
fn on_tillicum_a_job_that_names_no_partition_is_held_to_the_usual_one() {
    assert!(errors("tillicum", "--qos=debug --gres=gpu:1 -c8 --mem=200G").is_empty());
    for options in ["--qos=normal", "--qos=debug -N1 --gres=gpu:1 -c16", "-N1 --gres=gpu:1 -c16"] {
        assert_eq!(errors("tillicum", options), ["site-rule"], "{options}");
    }
}

#[test]
fn tillicum_takes_the_requests_of_the_centre_s_own_portal() {
    let script = script(&project(""), "tillicum --memory 240G");
    assert!(script.contains("#SBATCH --gpus-per-node=1\n#SBATCH --mem=240G\n"));
    assert!(errors("tillicum", "-pgpu-h200-mig --qos=debug --gpus=1 -c2 --mem=34G").is_empty());
    assert_eq!(errors("tillicum", "-pgpu-h200-mig --qos=debug --gpus=1 -c4"), ["site-rule"]);
}
