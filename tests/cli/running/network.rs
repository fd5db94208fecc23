//! What a profile gives PyTorch and JAX: variables, a network plugin, and caches on the nodes.

use std::os::unix::fs::PermissionsExt;

use super::*;
use crate::support::Cluster;

const PROFILE: &str = r#"
ask_cluster = true
binding = { caches = ["MIOPEN_USER_DB_PATH", "TRITON_CACHE_DIR"], cache_folder = "$CACHES" }
framework.hip.modules = ["plugin"]
framework.hip.env = { NCCL_A = "site", NCCL_B = "site", NCCL_C = "site", NCCL_D = "site" }
"#;
const PLUGIN: &str = "#%Module\nsetenv NCCL_NET OFI\nsetenv NCCL_B module\nsetenv NCCL_C module\n";

fn on_campus(command: &str) -> Sandbox {
    let mut sandbox = Sandbox::on(Cluster::shared());
    sandbox.write("sites/campus.toml", PROFILE);
    sandbox.recipe(&format!(
        "[job.a]\ncommand = ['bash', '-c', '{command}']\nframework = 'torch'\npartition = 'small-g'\n\
         ranks_per_node = 1\nenv.NCCL_D = 'job'\n"
    ));
    let caches = sandbox.path().join("caches");
    sandbox.write("caches/keep", "");
    sandbox.may_change("caches");
    sandbox.env("SORTIE_SITE", "campus").env("CACHES", caches);
    sandbox
}

#[test]
fn the_job_counts_most_then_the_shell_then_the_plugin_which_may_be_absent() {
    let mut sandbox = on_campus("echo $$NCCL_A $$NCCL_B $$NCCL_C $$NCCL_D $$NCCL_NET");
    sandbox.write("modules/plugin/1", PLUGIN);
    sandbox.env("NCCL_C", "shell").env("NCCL_D", "shell");
    let run = |flags: &str| {
        let call = format!("module use $PWD/modules; sortie run --json {flags}");
        output_of(&sandbox.bash(&call).success().json()["runs"][0])
    };
    assert_eq!(run("--nodes 2"), "site module shell job\n".repeat(2));
    assert_eq!(run("--nodes 1 --framework jax"), "site site shell job\n");
    assert_eq!(run("--nodes 1 --framework none"), "shell job\n");
    assert_eq!(run("--nodes 1 --module plugin"), "site module shell job OFI\n");
    let without = sandbox.call("run --nodes 2").success().says("plugin of campus does not load");
    assert!(without.stdout.contains("site site shell job\n"), "{without}");
}

#[test]
fn each_job_has_private_caches_unless_the_user_has_chosen() {
    let mut sandbox = on_campus("echo $$MIOPEN_USER_DB_PATH $$TRITON_CACHE_DIR");
    sandbox.env("TRITON_CACHE_DIR", "mine");
    sandbox.recipe(&(sandbox.read("sortie.toml") + "vary.bind = ['auto', 'none']\n"));
    let folders = Vec::from_iter(sandbox.runs("run --nodes 1").iter().map(|run| {
        let output = output_of(run);
        let folder = PathBuf::from(output.strip_suffix(" mine\n").expect(&output));
        assert!(folder.is_dir() && folder.starts_with(sandbox.path()), "{output}");
        assert_eq!(
            folder.parent().unwrap().metadata().unwrap().permissions().mode() & 0o777,
            0o700
        );
        folder
    }));
    assert_ne!(folders[0], folders[1]);

    // A folder that others can write in is not used, and the program still runs. No real job is 0.
    let call = "mkdir -m 777 caches/sortie-$UID-0; SLURM_JOB_ID=0 sortie bind --framework torch \
                -- bash -c 'echo ${MIOPEN_USER_DB_PATH-unset}'";
    assert_eq!(sandbox.bash(call).success().says("yours alone").stdout, "unset\n");
}

#[test]
fn the_shipped_profiles_follow_their_centres() {
    let sandbox = Sandbox::new();
    for (site, line) in [
        ("lumi", "export NCCL_SOCKET_IFNAME=hsn0,hsn1,hsn2,hsn3\n"),
        ("frontier", "export FI_MR_CACHE_MONITOR=kdreg2\n"),
        ("adastra", "module load aws-ofi-rccl/1.18.0_rocm6\n"),
        ("delta", "module load aws-ofi-nccl\n"),
    ] {
        let call = format!("run --site {site} --account a --nodes 2 --dry-run --framework");
        for (framework, has_line) in [("torch", true), ("none", false)] {
            let script = sandbox.call(&format!("{call} {framework} -- app")).success().stdout;
            assert_eq!(script.contains(line), has_line, "{script}");
        }
    }
}
