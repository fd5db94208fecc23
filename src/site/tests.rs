//! Shapes on the shipped sites, against the centres' published rules and prices.

use proptest::prelude::*;

use super::*;
use crate::host::shipped;
use crate::node::Backend;
use crate::shape::Shape;

/// As on a laptop, whatever machine the tests run on.
fn site(name: &str) -> Site {
    let file = shipped::files("sites").find(|file| file.name() == name).unwrap();
    Site::decode(name, &file.document().unwrap(), &Environment::default()).unwrap()
}

fn clusters() -> Vec<Site> {
    let all = shipped::files("sites").map(|file| site(file.name()));
    all.filter(|site| !site.partitions().is_empty()).collect()
}

/// Keys are separated by `;`.
fn resolve(name: &str, shape: &str) -> Result<Request> {
    let shape: Shape = toml::from_str(&shape.replace(';', "\n")).unwrap();
    site(name).resolve(&shape, &Config::default())
}

fn options(name: &str, shape: &str) -> String {
    resolve(name, shape).unwrap().options.join(" ")
}

fn partition(name: &str, shape: &str) -> String {
    resolve(name, shape).unwrap().partition.unwrap()
}

fn refusal(name: &str, shape: &str) -> String {
    resolve(name, shape).unwrap_err().to_string()
}

fn toolchain(name: &str, shape: &str, recipe: &str) -> Result<Toolchain> {
    let (site, recipe) = (site(name), Document::parse("sortie.toml", recipe).unwrap());
    let shape: Shape = toml::from_str(&shape.replace(';', "\n")).unwrap();
    let request = site.resolve_with(&shape, &Config::default(), &recipe)?;
    site.toolchain(shape.toolchain.as_deref(), &request, &recipe)
}

#[test]
fn the_usual_shapes_on_every_site() {
    let mut text = String::new();
    for site in clusters() {
        for shape in
            ["", "nodes = 2", "ranks = 3", "gpus_per_rank = 0", "nodes = 2; gpus_per_rank = 0"]
        {
            let request = resolve(&site.name, shape).unwrap();
            let toolchain = site.toolchain(None, &request, &Document::default()).unwrap();
            text += &format!(
                "{} [{shape}]: {}, toolchain {}\n  sbatch {}\n  srun {}\n",
                site.name,
                request.cost.unwrap(),
                toolchain.name,
                request.options.join(" "),
                request.step_options.join(" "),
            );
        }
    }
    insta::assert_snapshot!(text);
}

#[test]
fn an_hour_costs_what_the_centre_says() {
    for (name, shape, cost) in [
        ("lumi", "nodes = 2", "8 GPU-hours"),
        ("lumi", "ranks = 1", "0.5 GPU-hours"),
        ("lumi", "cores_per_rank = 17", "1.5 GPU-hours"),
        ("lumi", "memory = '200G'", "2 GPU-hours"),
        ("lumi", "partition = 'standard-g'", "4 GPU-hours"),
        ("lumi", "partition = 'standard'", "128 core-hours"),
        ("lumi", "partition = 'small'; ranks = 4; memory = '900G'", "450 core-hours"),
        ("adastra", "nodes = 2", "8 GPU-hours"),
        ("adastra", "nodes = 2; ranks = 2", "8 GPU-hours"),
        ("adastra", "ranks = 1; memory = '116G'", "2 GPU-hours"),
        ("adastra", "nodes = 1; gpu = 'mi300a'", "4 GPU-hours"),
        ("adastra", "nodes = 1; partition = 'genoa'", "192 core-hours"),
        ("adastra", "ranks = 1; cores_per_rank = 1; partition = 'genoa'", "8 core-hours"),
        ("adastra", "ranks = 9; cores_per_rank = 1; partition = 'genoa'", "16 core-hours"),
        ("adastra", "ranks = 1; memory = '32G'; partition = 'genoa'", "16 core-hours"),
        ("delta", "nodes = 2", "8 SU"),
        ("delta", "ranks = 1; cores_per_rank = 24", "1.5 SU"),
        ("delta", "nodes = 1; gpu = 'h200'", "24 SU"),
        ("delta", "partition = 'gpuA40x4-preempt'", "0.25 SU"),
        ("delta", "partition = 'gpuA40x4,gpuA100x4'", "1 SU"),
        ("delta", "nodes = 1; partition = 'cpu'", "128 SU"),
        ("tillicum", "nodes = 2", "14.4 USD"),
        ("tillicum", "qos = 'urgent'", "1.8 USD"),
        ("tillicum", "gpus_per_rank = 0; cores_per_rank = 20", "2.7 USD"),
        ("snellius", "nodes = 2", "1024 SBU"),
        ("snellius", "gpu = 'h100'; cores_per_rank = 17", "384 SBU"),
        ("snellius", "partition = 'genoa'; ranks = 25", "48 SBU"),
        ("frontier", "ranks = 1", "1 node-hours"),
    ] {
        let request = resolve(name, &format!("{shape}; time = '1h'")).unwrap();
        assert_eq!(request.cost.unwrap().to_string(), cost, "{name}: {shape}");
    }
}

#[test]
fn the_partition_follows_the_shape() {
    for (name, shape, expected) in [
        ("lumi", "ranks = 8", "standard-g"),
        ("lumi", "ranks = 12", "small-g"),
        ("lumi", "nodes = 2; ranks = 4", "small-g"),
        ("lumi", "nodes = 8; ranks = 8", "standard-g"),
        ("lumi", "nodes = 2; time = '3d'", "small-g"),
        ("lumi", "exclusive = true", "standard-g"),
        ("lumi", "ranks_per_node = 128", "standard"),
        ("lumi", "toolchain = 'cpu'; ranks = 4", "small"),
        ("adastra", "toolchain = 'hip-mi300'", "MI300"),
        ("adastra", "gpu = 'l40'", "HPDA"),
        ("adastra", "sbatch = '-C GENOA'", "GENOA"),
        ("delta", "gpu = 'A40'", "gpuA40x4"),
        ("delta", "gpus_per_node = 8", "gpuA100x8"),
        ("delta", "toolchain = 'hip'", "gpuMI100x8"),
        ("tillicum", "partition = 'gpu-h200'", "normal"),
        ("tillicum", "partition = 'gpu-h200'; qos = 'debug'", "debug"),
        ("frontier", "nodes = 2; time = '3h'", "extended"),
        ("frontier", "nodes = 92; time = '3h'", "batch"),
        ("frontier", "qos = 'debug'", "debug"),
    ] {
        assert_eq!(partition(name, shape), expected, "{name}: {shape}");
    }
}

#[test]
fn ranks_divide_the_gpus_and_their_cores() {
    for (shape, expected) in [
        ("nodes = 1; ranks = 16", (1, 16, 8, 1, 3)),
        ("nodes = 2; gpus_per_rank = 2", (2, 8, 8, 2, 14)),
        ("nodes = 2; gpus_per_node = 2", (2, 4, 2, 1, 7)),
        ("nodes = 1; cores_per_rank = 14", (1, 4, 4, 1, 14)),
        ("ranks = 16; gpus_per_node = 8", (2, 16, 8, 1, 7)),
        ("ranks = 4; gpus_per_node = 1", (1, 4, 1, 1, 1)),
        ("ranks = 1; gpus_per_node = 8", (1, 1, 8, 8, 56)),
    ] {
        let r = resolve("lumi", shape).unwrap();
        assert_eq!(
            (r.nodes, r.ranks, r.gpus_per_node, r.gpus_per_rank, r.cores_per_rank),
            expected,
            "{shape}"
        );
    }
}

#[test]
fn a_mixed_partition_is_narrowed_to_the_wanted_cards() {
    assert!(options("klone", "gpu = 'rtx6000'").contains("--gpus-per-node=rtx6k:1"));
    let request = resolve("klone", "gpu = 'a40,L40S'").unwrap();
    assert!(request.options.contains(&"--constraint=a40|l40s".into()), "{request:?}");
    assert!(request.options.contains(&"--gpus-per-node=1".into()));
    assert_eq!(request.gpu_models, ["a40", "l40s"]);
    assert_eq!(site("klone").node_types(&request).len(), 2);
    let may_get_p100 = |shape| resolve("klone", shape).unwrap().gpu_models.contains(&"p100".into());
    assert!(may_get_p100("") && !may_get_p100("nodes = 1"));
}

#[test]
fn a_refusal_says_why_and_what_would_fit() {
    for (name, shape, words) in [
        ("lumi", "partition = 'standard_g'", "did you mean `standard-g`?"),
        ("lumi", "ranks = 40; time = '3d'", "in `small-g`, a job has at most 4 nodes, not 5"),
        ("lumi", "partition = 'small-g'; nodes = 5", "it fits `standard-g`, `dev-g`"),
        ("lumi", "gpus_per_node = 8; cores_per_rank = 8; ranks_per_node = 8", "56 cores for jobs"),
        ("lumi", "gpu = 'a100'", "lumi has no `a100` GPUs"),
        ("lumi", "partition = 'small'; gpus_per_rank = 1", "`small` of lumi has no GPUs"),
        ("lumi", "nodes = 3; ranks = 2", "2 ranks cannot fill 3 nodes"),
        ("lumi", "nodes = 4000000000", "at most"),
        ("lumi", "account = \"a\\n#SBATCH -N9\"", "line break"),
        ("lumi", "sbatch = '--array=1-9'", "cannot follow"),
        ("lumi", "sbatch = 'mail-type=END'", "not an option"),
        ("klone", "gpu = '2008ti'", "did you mean `2080ti`?"),
        ("adastra", "qos = 'debug'", "refuses `--qos`"),
        ("adastra", "sbatch = '-q debug'", "refuses `--qos`"),
        ("tillicum", "nodes = 3", "it fits `wide`, `urgent`"),
        ("tillicum", "cores_per_rank = 9", "at most 8 cores"),
        ("tillicum", "qos = 'debgu'", "did you mean `debug`?"),
        ("snellius", "partition = 'rome,genoa'", "names one partition"),
        ("frontier", "nodes = 80; time = '3h'", "a job of 80 nodes runs for at most 2h"),
    ] {
        let refusal = refusal(name, shape);
        assert!(refusal.contains(words), "{name}: {shape}: {refusal}");
    }
}

#[test]
fn extra_options_replace_the_derived_ones() {
    let extras = "sbatch = ['-N', '2', '--time=2:00:00  --mail-type END', '--mail-user=é $x']";
    let request = resolve("lumi", extras).unwrap();
    assert_eq!((request.ranks, request.cost.unwrap().amount), (16, 16.0));
    assert!(request.options.ends_with(&["--mail-type=END".into(), "--mail-user=é $x".into()]));

    let request = resolve("lumi", "sbatch = ['--mem-per-cpu=1G', '--gres=gpu:2']").unwrap();
    let all = [request.options, request.step_options].concat().join(" ");
    assert!(!all.contains("--mem=") && !all.contains("--gpus-per-node"), "{all}");
    assert_eq!(request.cost, None);

    let request = resolve("lumi", "sbatch = ['--export=NONE']").unwrap();
    assert_eq!(request.step_options.last().unwrap(), "--export=ALL");
}

#[test]
fn a_cluster_that_cannot_be_asked_gets_what_was_given() {
    assert_eq!(
        options("slurm", ""),
        "--nodes=1 --ntasks=1 --ntasks-per-node=1 --cpus-per-task=1 --time=00:30:00"
    );
    assert_eq!(
        options("slurm", "nodes = 2; ranks = 4; gpu = 'v100'; partition = 'gpu'; time = 5"),
        "--partition=gpu --nodes=2 --ntasks=4 --ntasks-per-node=2 --cpus-per-task=1 \
         --gpus-per-node=v100:2 --time=00:05:00"
    );
}

#[test]
fn names_and_accounts_obey_the_site() {
    assert_eq!(site("snellius").job_name("café au lait/1.0"), "caf__au_lait/1.0");
    assert_eq!(site("lumi").job_name("café au\nlait"), "café au_lait");
    let request = resolve("lumi", "").unwrap();
    let refusal = site("lumi").require_account(&request).unwrap_err().to_string();
    assert!(refusal.contains("sortie config --site lumi account NAME"), "{refusal}");
    assert!(site("snellius").require_account(&request).is_ok());
    for site in clusters() {
        let rule = &site.account;
        assert!(rule.example.iter().all(|example| rule.is_usual(example)), "{}", site.name);
        assert_eq!(rule.is_usual("?"), rule.pattern.is_none(), "{}", site.name);
    }
}

#[test]
fn the_narrowest_account_wins() {
    let text =
        "account = 'any'\n[sites.delta]\ngpu_account = 'gpu'\npartition.gpuA40x4.account = 'a40'";
    let config = Config::default().with(Document::parse("config.toml", text).unwrap()).unwrap();
    for (shape, account) in [
        ("", "gpu"),
        ("gpu = 'a40'", "a40"),
        ("gpus_per_rank = 0", "any"),
        ("account = 'own'", "own"),
    ] {
        let request = site("delta").resolve(&toml::from_str(shape).unwrap(), &config).unwrap();
        assert_eq!(request.account.unwrap(), account);
    }
}

#[test]
fn the_default_toolchain_follows_the_nodes() {
    for (name, shape, expected, backend) in [
        ("delta", "", "cuda", Backend::Cuda),
        ("delta", "partition = 'gpuMI100x8-interactive'", "hip", Backend::Hip),
        ("delta", "partition = 'cpu'", "cpu", Backend::Cpu),
        ("adastra", "partition = 'MI300'", "hip-mi300", Backend::Hip),
        ("klone", "toolchain = 'cuda'; gpus_per_rank = 0", "cuda", Backend::Cuda),
        ("slurm", "gpu = 'a40'", "default", Backend::Cuda),
        ("slurm", "", "default", Backend::Cpu),
    ] {
        let found = toolchain(name, shape, "").unwrap();
        assert_eq!((found.name.as_str(), found.backend), (expected, backend), "{name}: {shape}");
    }
    for site in clusters() {
        assert!(site.toolchains().unwrap().iter().all(|toolchain| toolchain.mpi.is_some()));
    }
}

#[test]
fn a_recipe_changes_and_extends_toolchains() {
    let recipe = "default.modules = ['...', 'boost']\n\
                  hip.env.LEVEL = 2\n\
                  sycl = { extends = 'default', backend = 'sycl', cxx = 'clang++', needs = 'llvm' }\n\
                  plain = { backend = 'cpu', mpi = 'MPICH' }";
    let sycl = toolchain("lumi", "toolchain = 'sycl'", recipe).unwrap();
    assert!(sycl.modules.ends_with(&["rocm/6.3.4".into(), "boost".into()]), "{sycl:?}");
    assert_eq!((sycl.backend, sycl.env["LEVEL"].as_str()), (Backend::Sycl, "2"));
    assert_eq!(sycl.mpi.unwrap().libs.last().unwrap(), "$PE_MPICH_GTL_LIBS_amd_gfx90a");
    let plain = toolchain("lumi", "toolchain = 'plain'", recipe).unwrap();
    assert_eq!((plain.mpi, plain.modules.len()), (Some(MpiKind::Mpich.into()), 0));
    assert_eq!(toolchain("lumi", "", "default.backend = 'cpu'").unwrap().name, "cpu");

    for (recipe, line, words) in [
        ("a.extends = 'b'\nb.extends = 'a'", 2, "extends itself: a -> b -> a"),
        ("\na.extends = 'hip-cary'", 2, "did you mean `hip-cray`?"),
        ("[a]\nextends = 'hip'\nmpi.lbis = []", 3, "did you mean `libs`?"),
        ("a.mpi = 'open-mpi'", 1, "did you mean `openmpi`?"),
    ] {
        let error = toolchain("lumi", "toolchain = 'a'", recipe).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
        assert_eq!(error.location().unwrap().line, line, "{error}");
    }
}

fn shapes() -> impl Strategy<Value = Shape> {
    let count = |most: u32| {
        proptest::option::weighted(0.4, prop_oneof![9 => 1..=most, 1 => 1..=u32::MAX])
            .prop_map(|count| count.and_then(std::num::NonZeroU32::new))
    };
    let gpus = || proptest::option::weighted(0.3, prop_oneof![9 => 0..=8_u32, 1 => any::<u32>()]);
    let rare = |most: u64| proptest::option::weighted(0.3, 1..=most);
    let counts = (count(6), count(64), count(16), count(16), count(2));
    (counts, gpus(), gpus(), rare(80), rare(600), any::<Option<bool>>()).prop_map(
        |(counts, gpus_per_rank, gpus_per_node, hours, gibibytes, exclusive)| Shape {
            nodes: counts.0,
            ranks: counts.1,
            ranks_per_node: counts.2,
            cores_per_rank: counts.3,
            threads_per_core: counts.4,
            gpus_per_rank,
            gpus_per_node,
            time: hours.map(|hours| crate::shape::TimeLimit::from_seconds(hours * 3600)),
            memory: gibibytes.map(|size| crate::shape::Memory::from_mebibytes(size << 10)),
            exclusive,
            ..Shape::default()
        },
    )
}

fn check_within_limits(site: &Site, shape: &Shape, request: &Request) {
    let kept =
        |given: Option<std::num::NonZeroU32>, got| given.is_none_or(|given| given.get() == got);
    assert!(kept(shape.nodes, request.nodes) && kept(shape.ranks, request.ranks));
    assert!(kept(shape.cores_per_rank, request.cores_per_rank));
    assert!(shape.gpus_per_rank.is_none_or(|gpus| gpus == request.gpus_per_rank));
    assert!((request.nodes..=request.nodes * request.ranks_per_node).contains(&request.ranks));

    let partition = site.partition(request.partition.as_ref().unwrap()).unwrap();
    let cores = u64::from(request.ranks_per_node) * u64::from(request.cores_per_rank);
    let within = |asked: u64, most: Option<u32>| most.is_none_or(|most| asked <= most.into());
    let gpus = u64::from(request.gpus_per_node);
    assert!(within(request.nodes.into(), partition.max_nodes));
    assert!(within(u64::from(request.nodes) * gpus, partition.max_gpus));
    assert!(within(cores.div_ceil(gpus.max(1)), partition.max_cores_per_gpu));
    assert!(request.gpus_per_node >= partition.min_gpus);
    assert!(partition.time_limit(request.nodes).is_none_or(|most| request.time.unwrap() <= most));
    let nodes = site.node_types(request);
    assert!(!nodes.is_empty());
    for node in nodes {
        assert!(within(cores, node.usable_cores()) && request.gpus_per_node <= node.gpus);
        assert!(node.memory.is_none() || request.memory <= node.memory);
    }
    let mut names = Vec::from_iter(request.options.iter().map(|option| option.split('=').next()));
    names.sort();
    assert!(names.windows(2).all(|pair| pair[0] != pair[1]));
    assert!(
        site.rules
            .required_options
            .iter()
            .filter(|name| *name != "account")
            .all(|name| { names.contains(&Some(&format!("--{name}"))) })
    );
}

#[test]
fn no_request_exceeds_its_node_or_partition() {
    let (sites, resolved) = (clusters(), std::cell::Cell::new(0));
    let config = ProptestConfig { cases: 1000, failure_persistence: None, ..Default::default() };
    let seeded = proptest::test_runner::TestRng::deterministic_rng(config.rng_algorithm);
    let mut runner = proptest::test_runner::TestRunner::new_with_rng(config, seeded);
    let outcome = runner.run(&shapes(), |shape| {
        for site in &sites {
            if let Ok(request) = site.resolve(&shape, &Config::default()) {
                check_within_limits(site, &shape, &request);
                resolved.set(resolved.get() + 1);
            }
        }
        Ok(())
    });
    outcome.unwrap();
    assert!(resolved.get() > 2000, "only {} shapes fitted", resolved.get());
}
