use super::*;
use crate::support::Cluster;

const RECIPE: &str = "name = 'heat'\n[build]\nsystem = 'make'\nneeds = ['mpi']\n\
                      [job.smoke]\ncommand = 'heat --steps 10'\ntime = '10m'\nmetric.ranks.pattern = 'ranks = (.*)'\n";

fn project(sandbox: Sandbox) -> Sandbox {
    sandbox.copy_example("heat");
    sandbox.recipe(RECIPE);
    sandbox
}

#[test]
fn every_site_s_script_is_as_reviewed_and_passes_shellcheck() {
    let sandbox = project(Sandbox::new());
    let mut settings = sandbox.snapshot_settings();
    settings.add_filter(r"\b[0-9a-f]{8,16}\b", "[hash]");
    settings.add_filter(r"sortie-\d+\.\d+\.\d+", "sortie-[version]");
    let _bound = settings.bind_to_scope();
    for site in ["lumi", "adastra", "delta", "klone", "tillicum", "snellius", "frontier"] {
        let script = sandbox
            .call(&format!("run --dry-run --site {site} --nodes 2 --account demo"))
            .success()
            .says("at most")
            .stdout;
        insta::assert_snapshot!(site, script);
        sandbox.run("shellcheck", [sandbox.write("../job.sh", &script)]).success();
    }
}

#[test]
fn a_missing_account_names_the_way_to_set_it() {
    let sandbox = project(Sandbox::new());
    sandbox.call("run --site lumi").status(2).says("sortie config --site lumi account");
    sandbox.call("run --site lumi --dry-run").success().says("needs an account");
    assert!(sandbox.is_untouched());
}

#[test]
fn the_lumi_and_klone_scripts_run_under_lmod() {
    let cluster = Cluster::private("");
    let sandbox = project(Sandbox::on(&cluster));
    for (site, module) in [("lumi", "craype-accel-amd-gfx90a"), ("klone", "ompi/")] {
        let run = sandbox.one(&format!(
            "run --site {site} --account demo --nodes 2 --ranks 4 --cores-per-rank 1"
        ));
        assert_passed(&run);
        assert_eq!(run["metrics"]["ranks"], 4);
        assert!(sandbox.read(file_of(&run, "run.json")).contains(module));
    }
}

#[test]
fn ranks_too_wide_for_the_gpus_are_named() {
    let sandbox = project(Sandbox::new());
    let with = |flags: &str| {
        sandbox.call(&format!("run --dry-run --site lumi --nodes 1 --cores-per-rank 8 {flags}"))
    };
    with("").success().says("leaves 1 GPU idle").says("--cores-per-rank 7");
    with("--gpus-per-node 8").status(2).says("56 cores");
}

#[test]
fn a_script_for_a_project_that_is_not_built_yet_has_its_path() {
    let script = project(Sandbox::new()).call("script --site lumi --account demo").success().stdout;
    assert!(script.contains("export PATH=") && script.contains("/store/heat-"));
}

#[test]
fn check_sees_implied_nodes_global_ranks_slips_and_flags() {
    let sandbox = Sandbox::new();
    let two_nodes = "-pstandard-g -N2 --ntasks-per-node=8 --gpus-per-node=8";
    for (options, launch, flags, rule) in [
        ("-psmall-g --gpus=40", "./a", "", Some("over-limit")),
        ("-psmall-g --gpus=32", "./a", "", None),
        ("-psmall -n2000", "./a", "", Some("over-limit")),
        ("-psmall-g --gpus=1", "./a", "--time 5d", Some("over-limit")),
        ("--partion=small", "./a", "", Some("directive-ignored")),
        (two_nodes, "bash -c 'ROCR_VISIBLE_DEVICES=$SLURM_PROCID ./a'", "", Some("no-visible-gpu")),
        (two_nodes, "bash -c 'ROCR_VISIBLE_DEVICES=$((SLURM_PROCID % 8)) ./a'", "", None),
    ] {
        sandbox.write(
            "job.sh",
            format!("#!/bin/bash\n#SBATCH -Aproject_465000001 -t5 {options}\nsrun {launch}\n"),
        );
        let report = sandbox.call(&format!("check job.sh --site lumi --json {flags}")).json();
        let mut findings = report["findings"].as_array().unwrap().iter();
        let first = findings.find(|finding| finding["severity"] == "error");
        assert_eq!(first.map(|finding| text(&finding["rule"])), rule, "{options} {launch}");
    }
}

#[test]
fn no_cost_is_promised_where_an_option_for_sbatch_can_exceed_it() {
    let call = "run --dry-run --site lumi --account demo --sbatch=--mem-per-cpu=60G -- true";
    let said = Sandbox::new().call(call).success().says("Cost unknown").stderr;
    assert!(!said.contains("at most") && !said.contains("a node"), "{said}");
}

#[test]
fn check_names_a_stale_build_without_its_commands() {
    let said = project(Sandbox::new()).call("check --site lumi --account demo").success().stderr;
    assert_eq!(said.trim(), "Would build heat (first build)");
}

#[test]
fn lumi_s_second_threads_are_asked_for_by_a_hint() {
    let sandbox = Sandbox::on(Cluster::shared());
    let call = "run --site lumi -A a --ranks 2 --threads-per-core 2";
    let script = sandbox.call(&format!("{call} --dry-run -- true")).success().stdout;
    assert!(script.contains("#SBATCH --hint=multithread\n"), "{script}");
    let options = script.split_whitespace().take_while(|word| *word != "bind");
    assert_eq!(
        options.filter(|it| it.starts_with("--hint") || it.starts_with("--threads")).count(),
        1
    );
    assert_passed(&sandbox.one(&format!("{call} -- true")));

    let away = Sandbox::new();
    away.write("job.sh", "#!/bin/bash\n#SBATCH -psmall -t5 --threads-per-core=2\nsrun ./a\n");
    away.call("check --site lumi job.sh").status(1).says("--hint=multithread");
}

#[test]
fn ranks_that_span_numa_domains_do_not_meet_frontier_s_nic_policy() {
    let sandbox = Sandbox::new();
    let wide = "--site frontier -A a --nodes 2 --ranks-per-node 2 --gpus-per-rank 0";
    let calls = ["script", "run --dry-run --vary bind=none", "run --dry-run --vary bind=slurm"];
    for call in calls {
        let script = sandbox.call(&format!("{call} {wide} -- ./a")).success().stdout;
        let line = script.lines().find(|line| line.contains("NIC_POLICY")).expect(&script);
        let show = format!("MPICH_OFI_NIC_POLICY=NUMA; {line}; echo $MPICH_OFI_NIC_POLICY");
        assert_eq!(sandbox.bash(&show).success().stdout, "BLOCK\n");
    }
    for (site, lines, is_faulty) in [
        ("frontier", "srun -N2 -n2 -c56 ./a", true),
        ("frontier", "srun -N2 -n16 -c7 ./a", false),
        ("frontier", "srun -N1 -n1 -c56 ./a", false),
        ("frontier", "export MPICH_OFI_NIC_POLICY=BLOCK\nsrun -N2 -n2 -c56 ./a", false),
        ("lumi", "srun -N2 -n2 -c56 ./a", false),
        ("lumi", "export MPICH_OFI_NIC_POLICY=NUMA\nsrun -N2 -n2 -c56 ./a", true),
    ] {
        let partition = if site == "lumi" { "standard-g" } else { "batch" };
        sandbox
            .write("job.sh", format!("#!/bin/bash\n#SBATCH -Aa -p{partition} -N2 -t5\n{lines}\n"));
        let said = sandbox.call(&format!("check --site {site} job.sh")).to_string();
        assert_eq!(said.contains("spans NUMA domains"), is_faulty, "{site} {lines}: {said}");
    }
}
