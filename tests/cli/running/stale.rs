//! Profiles that the cluster has outgrown: modules, partitions and limits that have moved on.

use serde_json::{Value, json};

use super::*;
use crate::support::{Cluster, repository};

const SITES: [&str; 7] = ["adastra", "delta", "frontier", "klone", "lumi", "snellius", "tillicum"];
const ON_LUMI: &str = "--site lumi --account a --cores-per-rank 1";

impl Sandbox {
    /// Writes a module file. The cluster's own modules are out of sight of `with_modules`.
    fn module(&self, name: &str, lines: &str) {
        self.write(format!("../modules/{name}"), format!("#%Module\n{lines}\n"));
    }

    fn with_modules(&self, script: &str) -> Outcome {
        self.bash(&format!("export MODULEPATH={}/../modules\n{script}", self.path().display()))
    }

    /// The modules of LUMI's default toolchain, with `rocm` in these versions. The last is the default.
    fn lumi_modules(&self, rocm: &[&str]) -> String {
        let (modules, mut pinned) = (self.modules_of("lumi", "hip"), String::new());
        for name in modules {
            match name.starts_with("rocm/") {
                true => pinned = name,
                false => self.module(&name, ""),
            }
        }
        for version in rocm {
            let name =
                if *version == "pinned" { pinned.clone() } else { format!("rocm/{version}") };
            self.module(&name, "");
        }
        pinned
    }

    fn modules_of(&self, site: &str, toolchain: &str) -> Vec<String> {
        let shown = self.call(&format!("site show {site} --json")).success().json();
        let mut all = shown["toolchains"].as_array().unwrap().iter();
        let modules = &all.find(|it| it["name"] == toolchain).unwrap()["modules"];
        serde_json::from_value(modules.clone()).unwrap()
    }

    fn profile(&self, name: &str, text: &str) {
        self.write(self.sortie_home().join(format!("sites/{name}.toml")), text);
    }
}

fn last_run(outcome: &Outcome) -> Value {
    outcome.json()["runs"].as_array().and_then(|runs| runs.last().cloned()).expect(&outcome.stderr)
}

/// `name` as it would be some years on.
fn moved_on(name: &str) -> String {
    match name.rsplit_once('/') {
        Some((family, version)) if version.starts_with(char::is_numeric) => {
            format!("{family}/99.1")
        }
        None if name.parse::<u32>().is_ok() => "2099".into(),
        None => format!("{name}/99.1"),
        _ => name.into(),
    }
}

#[test]
fn every_site_s_default_toolchains_run_heat_when_all_versions_have_moved_on() {
    // Adastra selects its nodes by a feature, in the default partition.
    let cluster = Cluster::private(
        "NodeName=a1 Port=17050 Sockets=8 CoresPerSocket=8 ThreadsPerCore=2 RealMemory=491520 Gres=gpu:8 Features=MI250,GENOA
         PartitionName=all Nodes=a1 Default=YES PreemptMode=OFF
         NodeName=a1 Name=gpu File=/var/lib/slurm/dev/gpu[0-7] Flags=amd_gpu_env",
    );
    let software = repository().join("dev/test-cluster/software");
    let cray = format!(
        "prepend-path PATH {}/craype/bin\nsetenv CRAY_MPICH_PREFIX /var/lib/slurm\nsetenv SLURM_MPI_TYPE pmi2",
        software.display()
    );
    let open_mpi = format!("prepend-path PATH {}/openmpi/bin", software.display());
    for site in SITES {
        let sandbox = Sandbox::on(&cluster);
        sandbox.copy_example("heat");
        sandbox.profile(site, "detect.cluster_names = ['testbed']");
        let shown = sandbox.call(&format!("site show {site} --json")).success().json();
        for toolchain in shown["default_toolchain"].as_object().unwrap().values().map(text) {
            let pinned = sandbox.modules_of(site, toolchain);
            let is_cray = pinned.iter().any(|name| name.starts_with("PrgEnv"));
            for name in &pinned {
                let lines = match name {
                    _ if name.starts_with("craype-accel") => "setenv CRAY_ACCEL_TARGET some",
                    _ if name.starts_with("PrgEnv") => &cray,
                    _ if is_cray => "",
                    _ => &open_mpi,
                };
                sandbox.module(&moved_on(name), lines);
            }
            let flags =
                format!("--site {site} --toolchain {toolchain} -A a --ranks 2 --cores-per-rank 1");
            // The stand-in for Cray's GPU library has AMD's name.
            let flags = format!("{flags} --allow gpu-mpi-not-linked");
            let outcome =
                sandbox.with_modules(&format!("sortie run smoke --json {flags}")).success();
            let run = last_run(&outcome);
            assert_eq!(run["metrics"]["ranks"], 2, "{site} {toolchain}");
            let record: Value =
                serde_json::from_str(&sandbox.read(file_of(&run, "run.json"))).unwrap();
            for name in &pinned {
                let now = moved_on(name);
                assert!(record["modules"].as_array().unwrap().contains(&json!(now)), "{record}");
                if !now.starts_with(name) {
                    assert_eq!(run["replaced_modules"][name], now, "{site} {toolchain}");
                    assert!(outcome.stderr.contains(&format!("{name}, which")), "{outcome}");
                }
            }
        }
    }
}

#[test]
fn only_a_shipped_version_that_is_gone_gives_way() {
    let sandbox = Sandbox::on(Cluster::shared());
    let pinned = sandbox.lumi_modules(&["1.0", "99.1"]);
    let dry_run = |flags: &str| {
        sandbox.with_modules(&format!("sortie run {ON_LUMI} --dry-run {flags} -- true"))
    };
    let script =
        dry_run("--strict").success().says("using the cluster's default, rocm/99.1").stdout;
    assert!(script.contains("module load rocm/99.1\n") && !script.contains(&pinned), "{script}");

    dry_run(&format!("--module {pinned}")).says("cannot load module");
    assert!(dry_run("--module rocm/1.0").success().stdout.contains("module load rocm/1.0\n"));
    for keys in ["defaults.modules = ['PIN']", "toolchain.default.modules = ['...', 'PIN']"] {
        sandbox.recipe(&format!("name = 'p'\n{}", keys.replace("PIN", &pinned)));
        sandbox.with_modules(&format!("sortie run {ON_LUMI} -- true")).status(2).says(&pinned);
    }
    sandbox.recipe("name = 'p'");
    sandbox.profile("lumi", &format!("toolchain.hip.modules = ['...', '{pinned}']"));
    sandbox.with_modules(&format!("sortie run {ON_LUMI} -- true")).status(2).says(&pinned);

    sandbox.profile("lumi", "");
    sandbox.module(&pinned, "prereq licence");
    sandbox.with_modules(&format!("sortie run {ON_LUMI} -- true")).status(2).says("it exists");
    sandbox.module(&pinned, "");
    assert!(dry_run("").success().stdout.contains(&format!("module load {pinned}\n")));
}

#[test]
fn a_default_that_needs_newer_modules_gets_them() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.lumi_modules(&[]);
    sandbox.module("LUMI/99.1", "");
    sandbox.module("rocm/99.1", "prereq LUMI/99.1");
    let run =
        last_run(&sandbox.with_modules(&format!("sortie run {ON_LUMI} --json -- true")).success());
    let taken = Vec::from_iter(run["replaced_modules"].as_object().unwrap().values());
    assert_eq!(taken, ["rocm/99.1", "LUMI/99.1"]);
    sandbox.call("status last").success().says(" by rocm/99.1");
}

#[test]
fn where_only_jobs_have_modules_a_job_takes_the_default_and_a_build_notices_a_removal() {
    let cluster = Cluster::private("");
    let sandbox = Sandbox::on(&cluster);
    let pinned = sandbox.modules_of("klone", "cpu");
    pinned.iter().for_each(|name| sandbox.module(&moved_on(name), ""));
    let run = "sortie run --site klone -A a --gpus-per-rank 0 --json";
    let plain = last_run(&sandbox.with_modules(&format!("{run} -- true")).success());
    assert_eq!(plain["replaced_modules"][&pinned[0]], moved_on(&pinned[0]));
    assert!(output_of(&plain).contains(&format!("in place of {}", pinned[0])));

    sandbox.with_modules(&format!("{run} -- false")).status(1);
    let later = moved_on(&pinned[0]).replace("99.1", "99.9");
    sandbox.module(&later, "");
    let resumed = last_run(&sandbox.with_modules("sortie resume last --json"));
    assert_eq!(resumed["attempt"], 2);
    assert_eq!(resumed["replaced_modules"], plain["replaced_modules"]);
    assert_eq!(sandbox.call("explain last --json").json()["causes"], json!([]));
    sandbox.bash(&format!("rm ../modules/{later}")).success();

    sandbox.recipe("name = 'p'\nbuild.script = 'true'\njob.j.command = 'true'");
    sandbox.module("licence/1", "setenv API_TOKEN hunter2hunter2");
    sandbox.with_modules(&format!("{run} --module licence")).success();
    sandbox.bash("! grep -r hunter2 $SORTIE_HOME").success();
    sandbox.with_modules(run).success();
    let newer = moved_on(&pinned[0]).replace("99.1", "99.2");
    sandbox.bash(&format!("mv ../modules/{} ../modules/{newer}", moved_on(&pinned[0]))).success();
    assert_eq!(
        last_run(&sandbox.with_modules(run).success())["replaced_modules"][&pinned[0]],
        newer
    );
}

#[test]
fn a_purged_module_is_named_with_the_flag_that_keeps_it() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.lumi_modules(&["pinned"]);
    sandbox.module("zlib/1.3", "");
    sandbox.module("fftw/3.3", "depends-on zlib\nsetenv FFTW_ROOT /opt/fftw");
    sandbox.module("site-tools/1", "");
    sandbox.recipe(
        "name = 'p'\nbuild.script = 'test -n \"$FFTW_ROOT\"'\njob.j.command = 'printenv FFTW_ROOT'",
    );
    let run = |loaded: &str, flags: &str| {
        sandbox.with_modules(&format!(
            "export LMOD_SYSTEM_DEFAULT_MODULES=site-tools; module load site-tools {loaded}
             sortie run {ON_LUMI} {flags}"
        ))
    };
    let said = run("fftw", "").says("add `--module fftw/3.3`").stderr;
    assert!(!said.contains("zlib") && !said.contains("site-tools"), "{said}");
    let kept = run("fftw", "--module fftw/3.3").success();
    assert!(kept.stdout.contains("/opt/fftw") && !kept.stderr.contains("leaves out"), "{kept}");
    assert!(!run("", "--module fftw").success().stderr.contains("leaves out"));
    sandbox.module("PrgEnv-gnu", "family PrgEnv");
    sandbox.module("PrgEnv-cray", "family PrgEnv");
    run("PrgEnv-cray", "--module fftw").success().says("`--toolchain`");
    run("", "--module ftw").status(2).says("did you mean `fftw`");
}

/// Submits a held run that prints `$FOO`, calls `change`, and returns the run once it has ended.
fn across(sandbox: &Sandbox, change: impl FnOnce()) -> Value {
    let call = "sortie run --module app --detach --sbatch=--hold --json -- printenv FOO";
    let held = last_run(&sandbox.with_modules(call).success());
    change();
    sandbox.run("scontrol", ["release", text(&held["scheduler_id"])]).success();
    sandbox.ended(text(&held["id"])).remove(0)
}

#[test]
fn a_queued_job_gets_the_modules_that_it_was_submitted_with_or_fails() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.module("app/1", "depends-on foo");
    sandbox.module("foo/1.0", "setenv FOO one");
    let moved = across(&sandbox, || sandbox.module("foo/2.0", "setenv FOO two"));
    assert_passed(&moved);
    assert!(output_of(&moved).ends_with("one\n"), "{}", output_of(&moved));
    let edited = across(&sandbox, || sandbox.module("foo/2.0", "setenv FOO other"));
    assert_state(&edited, "failed", "module file");
    let removed = across(&sandbox, || drop(sandbox.bash("rm ../modules/foo/2.0").success()));
    assert_state(&removed, "failed", "");
    assert!(output_of(&removed).contains("module foo/2.0 is not among"), "{}", output_of(&removed));
}

#[test]
fn a_resumed_job_does_not_get_a_module_that_the_shell_has_gained() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.module("foo/1.0", "setenv FOO one");
    sandbox.recipe("name = 'p'\njob.j.command = ['bash', '-c', 'printenv FOO; test -e again || ! touch again']");
    sandbox.with_modules("sortie run").status(1);
    let run = last_run(&sandbox.with_modules("module load foo; sortie resume j --json").success());
    assert!(!output_of(&run).contains("one"), "{}", output_of(&run));
}

const OLD: &str =
    "node.old = { cores = 8, memory = '8G', gpu = 'mi250x', gpus = 2, gres = 'mi250' }
    partition.retired = { nodes = ['old'], max_time = '1h' }
    partition.small-g = { nodes = ['old'], max_time = '1h', max_nodes = 1, max_gpus = 2 }
    partition.dev-g = { extends = 'small-g', by_request = true, max_time = '9d', max_nodes = 9 }";

#[test]
fn the_cluster_s_partitions_and_limits_outrank_the_profile_s() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.profile("old", OLD);
    let dry_run = |flags: &str| sandbox.call(&format!("run --site old --dry-run {flags} -- true"));
    let script = dry_run("--nodes 2 --time 2d").success().says("16 GPUs").stdout;
    assert!(script.contains("--partition=small-g"), "{script}");
    dry_run("--time 4d").status(2).says("at most 3d");
    dry_run("-p dev-g --time 4h").status(2).says("at most 3h");
    dry_run("-p dev-g --nodes 3").status(2).says("at most 2 nodes");
    dry_run("-p retired").status(2).says("unknown partition");
    assert_passed(&sandbox.one("run --site old --time 2h --cores-per-rank 9 -- true"));

    let check = |options: &str| {
        sandbox.write("job.sh", format!("#!/bin/bash\n#SBATCH {options}\nsrun true\n"));
        sandbox.call("check --site old job.sh")
    };
    check("-p small-g -N2 --gpus-per-node=8 -t 2-0").success();
    check("-p dev-g --gpus=1 -t 4:00:00").status(1).says("allows 3h");
    check("-p retired --gpus=1 -t 5").status(1).says("unknown-partition");

    sandbox.profile("old", "node.n.cores = 4\npartition.retired.nodes = ['n']");
    assert_passed(&sandbox.one("run --site old -- true"));
}

#[test]
fn a_job_stays_on_gpus_when_their_partition_has_been_renamed() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.profile(
        "old",
        "node = { g = { gpu = 'a40', gpus = 8 }, c.cores = 40 }
         partition = { retired.nodes = ['g'], compute.nodes = ['c'] }",
    );
    sandbox.call("run --site old --dry-run -- true").success().says("1 GPU, on 1 node of gpu-a40");
}

#[test]
fn a_limit_of_the_account_stops_a_job_that_would_wait_for_ever() {
    let cluster = Cluster::private_with_accounting("AccountingStorageEnforce=associations,limits");
    let sandbox = Sandbox::on(&cluster);
    sandbox
        .bash("sacctmgr -i add account a MaxWall=10; sacctmgr -i add user $USER Account=a")
        .success();
    let call = "run --site lumi -A a --dry-run";
    sandbox.call(&format!("{call} -- true")).success().says("for up to 10m");
    sandbox.call(&format!("{call} --time 1h -- true")).status(2).says("at most 10m");
    sandbox.write("job.sh", "#!/bin/bash\n#SBATCH -Aa -psmall -t60\nsrun true\n");
    sandbox.call("check --site lumi job.sh").status(1).says("allows 10m");
}

#[test]
fn a_profile_of_another_cluster_stays_as_written() {
    let sandbox = Sandbox::on(Cluster::shared());
    let script =
        sandbox.call("run --site frontier -A a --nodes 64 --dry-run -- true").success().stdout;
    assert!(script.contains("--partition=batch"), "{script}");
}

#[test]
fn a_limit_that_no_partition_shows_is_asked_of_the_accounting_and_the_submit_plugin() {
    let cluster = Cluster::private_with_accounting(
        "AccountingStorageEnforce=associations,limits\nJobSubmitPlugins=require_timelimit",
    );
    let sandbox = Sandbox::on(&cluster);
    sandbox.profile("old", OLD);
    sandbox
        .bash(
            "sacctmgr -i add account short MaxWall=2:00:00; sacctmgr -i add account long
             sacctmgr -i add user $USER Account=short,long",
        )
        .success();
    let dry_run = |flags: &str| sandbox.call(&format!("run --site old --dry-run {flags} -- true"));
    wait_until("Slurm to know the account", || dry_run("-A long --time 3h").status == 0);
    dry_run("-A long --time 3h").says("the cluster's own limits allow the job");
    dry_run("-A short --time 2h").success();
    dry_run("-A short --time 3h").status(2).says("at most 2h");
    dry_run("-A nobody --time 2h").status(2).says("at most 1h").says("Invalid account");
}

#[test]
fn the_doctor_s_lines_correct_the_profile() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.lumi_modules(&["99.1"]);
    for (site, written, expected) in [
        ("lumi", "", ["rocm/99.1", "partition.largemem.absent = true"]),
        ("old", OLD, ["cores = 64", "partition.retired.absent = true"]),
    ] {
        sandbox.profile(site, written);
        let doctor = format!("sortie doctor --site {site} -A a --dry-run");
        let lines = text(&sandbox.with_modules(&format!("{doctor} --json")).json()["corrections"])
            .to_owned();
        assert!(expected.iter().all(|part| lines.contains(part)), "{lines}");
        assert!(sandbox.with_modules(&doctor).stdout.ends_with(&lines));

        sandbox.write(format!("sites/{site}.toml"), &lines);
        sandbox.recipe("name = 'p'");
        let again = sandbox.with_modules(&format!("{doctor} --json")).success();
        assert_eq!(again.json()["corrections"], "", "after\n{lines}");
    }
}

#[test]
fn a_small_home_is_named_with_commands_that_move_the_folders() {
    let mut sandbox = Sandbox::on(Cluster::shared());
    let root = sandbox.path().with_file_name("");
    sandbox.env("SORTIE_HOME", root.join("home/sortie"));
    let on_lumi = sandbox.call("run --site lumi -A project_465000001 --dry-run -- true").success();
    on_lumi
        .says("20 GB")
        .says("sortie config --site lumi runs '/scratch/project_465000001/$USER/sortie/runs'");

    let systems = format!(
        "home = {{ path = '$HOME', quota = '5 GB' }}\nwork.path = '{}<project>'",
        root.display()
    );
    sandbox.profile("campus", &format!("[file_system]\n{systems}"));
    let run = "run --site campus -A physics-gpu --dry-run -- true";
    let said = sandbox.call(run).success().says("builds and runs go to your home").stderr;
    let commands =
        Vec::from_iter(said.lines().filter(|line| line.trim().starts_with("sortie config")));
    sandbox.bash(commands[0]).success();
    sandbox.call(run).says("Note runs go to your home");
    sandbox.bash(commands[1]).success();
    assert!(!sandbox.call(run).stderr.contains("your home"));
    assert!(
        file_of(&sandbox.one("run --site campus -- true"), "").starts_with(root.join("physics"))
    );

    sandbox.profile("other", &format!("[file_system]\n{systems}"));
    sandbox.recipe("name = 'p'");
    assert!(!sandbox.call("run --site other -- true").success().stderr.contains("your home"));
}
