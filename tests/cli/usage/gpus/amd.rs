//! AMD's GPUs and Cray's energy counter, in a written sysfs.

use std::collections::BTreeSet;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{HeldRun, assert_near, gpus, has_lasted, knows_all_gpus, outside, watts, write_script};
use crate::support::{Cluster, Sandbox, require, wait_until};

/// The buses of the eight dies of a node with four MI250X.
const BUSES: [u32; 8] = [0xc1, 0xc6, 0xc9, 0xce, 0xd1, 0xd6, 0xd9, 0xde];

/// What the driver says of one GPU.
#[derive(Clone, Copy)]
pub struct AmdGpu {
    pub busy: u32,
    pub watts: Option<u32>,
}

/// A written sysfs.
pub struct Tree(pub PathBuf);

fn address(gpu: usize) -> String {
    format!("0000:{:02x}:00.0", BUSES[gpu])
}

/// Four MI250X, whose first dies report the power of both.
fn dies() -> Vec<AmdGpu> {
    let die = |at: u32| AmdGpu { busy: 10 + at, watts: at.is_multiple_of(2).then_some(300 + at) };
    (0..8).map(die).collect()
}

impl Tree {
    /// Writes the tree, and has the sandbox's commands take it for sysfs.
    pub fn of(sandbox: &mut Sandbox, gpus: &[AmdGpu]) -> Self {
        let tree = Self(outside(sandbox, "sys"));
        tree.write("module/amdgpu/initstate", "live");
        tree.link("devices/system", "/sys/devices/system");
        tree.add_to_kfd(0, "cpu_cores_count 64\nsimd_count 0\nlocation_id 0\ndomain 0");
        gpus.iter().enumerate().for_each(|(at, gpu)| tree.add(at, *gpu));
        sandbox.env("SORTIE_SYSFS", &tree.0);
        tree
    }

    fn place(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = self.0.join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn write(&self, path: impl AsRef<Path>, line: impl std::fmt::Display) {
        std::fs::write(self.place(path), format!("{line}\n")).unwrap();
    }

    fn link(&self, path: impl AsRef<Path>, target: impl AsRef<Path>) {
        symlink(target, self.place(path)).unwrap();
    }

    fn of_device(&self, gpu: usize, file: &str, line: impl std::fmt::Display) {
        self.write(format!("bus/pci/devices/{}/{file}", address(gpu)), line);
    }

    fn add_to_kfd(&self, node: usize, properties: &str) {
        let folder = format!("class/kfd/kfd/topology/nodes/{node}");
        self.write(format!("{folder}/gpu_id"), 7000 * node);
        self.write(format!("{folder}/name"), "");
        self.write(format!("{folder}/properties"), properties);
        std::fs::create_dir_all(self.0.join(folder).join("io_links")).unwrap();
    }

    /// The driver's node for a GPU, or for one of its partitions.
    fn add_node(&self, node: usize, gpu: usize, partition: u32) {
        let properties = [
            "cpu_cores_count 0\nsimd_count 440\nsimd_per_cu 4\ncu_per_simd_array 14".into(),
            "array_count 8\nsimd_arrays_per_engine 1\nhive_id 0\ndomain 0".into(),
            format!("location_id {}", BUSES[gpu] << 8 | partition),
            format!("drm_render_minor {}\nunique_id {}", 127 + node, 500 + gpu),
            "gfx_target_version 90010".into(),
        ];
        self.add_to_kfd(node, &properties.join("\n"));
    }

    fn add(&self, at: usize, gpu: AmdGpu) {
        let identity = [("class", "0x038000"), ("vendor", "0x1002"), ("device", "0x7408")];
        // rocm-smi passes over a card that lacks these.
        let for_rocm = [("vbios_version", "1"), ("hwmon/hwmon0/in0_label", "vddgfx")];
        for (file, line) in identity.into_iter().chain(for_rocm) {
            self.of_device(at, file, line);
        }
        self.of_device(at, "hwmon/hwmon0/name", "amdgpu");
        self.of_device(at, "gpu_busy_percent", gpu.busy);
        self.of_device(at, "mem_busy_percent", 3);
        self.of_device(at, "mem_info_vram_total", 64u64 << 30);
        self.of_device(at, "mem_info_vram_used", (u64::from(gpu.busy) << 28) + 11_000_000);
        if let Some(watts) = gpu.watts {
            self.of_device(at, "hwmon/hwmon0/power1_average", watts * 1_000_000);
        }
        for name in [format!("card{at}"), format!("renderD{}", 128 + at)] {
            let folder = format!("bus/pci/devices/{}/drm/{name}", address(at));
            self.link(format!("{folder}/device"), format!("../../../{}", address(at)));
            self.link(format!("class/drm/{name}"), format!("../../{folder}"));
        }
        self.add_node(at + 1, at, 0);
    }
}

fn on_this_machine(gpus: &[AmdGpu]) -> (Sandbox, Tree) {
    let mut sandbox = Sandbox::new();
    let tree = Tree::of(&mut sandbox, gpus);
    (sandbox, tree)
}

fn column(usage: &Value, key: &str) -> Value {
    gpus(usage).iter().map(|gpu| gpu[key].clone()).collect()
}

#[test]
fn agrees_with_rocm_smi() {
    if !require("rocm-smi") {
        return;
    }
    let written = [(87, 412), (0, 91), (100, 560)];
    let (sandbox, _) =
        on_this_machine(&written.map(|(busy, watts)| AmdGpu { busy, watts: Some(watts) }));
    let rights = if rustix::process::geteuid().is_root() { "" } else { "--map-root-user" };
    // Its status tells only that the tree lacks other files.
    let answer = sandbox.bash(&format!(
        "unshare {rights} --mount sh -ec 'mount --bind $SORTIE_SYSFS /sys
            /usr/bin/python3 /usr/bin/rocm-smi --json --showbus --showuse --showpower --showmeminfo vram'"
    ));
    let cards = answer.json();
    let usage = HeldRun::start(sandbox, "--gpus-per-rank 3 -- solver").usage_once(knows_all_gpus);
    assert_eq!((gpus(&usage).len(), cards.as_object().unwrap().len()), (3, 3), "{answer}");
    for (at, gpu) in gpus(&usage).iter().enumerate() {
        let card = &cards[format!("card{at}")];
        let says = |key: &str| card[key].as_str().unwrap_or_else(|| panic!("no {key}: {answer}"));
        assert_eq!(gpu["pci"], says("PCI Bus").to_lowercase());
        for (ours, theirs) in [
            ("busy_percent", "GPU use (%)"),
            ("peak_memory", "VRAM Total Used Memory (B)"),
            ("mean_watts", "Average Graphics Package Power (W)"),
        ] {
            assert_eq!(gpu[ours].as_f64(), Some(says(theirs).parse().unwrap()), "{ours} of {gpu}");
        }
    }
    assert_eq!(usage["energy_of"], "gpus");
    assert_near(watts(&usage), 412.0 + 91.0 + 560.0, 0.03);
}

#[test]
fn the_power_of_a_package_counts_only_for_a_job_with_both_its_dies() {
    let start = |filters: &[(&str, &str)], count: u32| {
        let (mut sandbox, tree) = on_this_machine(&dies());
        // A second die has no file, or one that says 0.
        tree.of_device(3, "hwmon/hwmon0/power1_average", 0);
        for (name, value) in filters {
            sandbox.env(name, value);
        }
        HeldRun::start(sandbox, &format!("--gpus-per-rank {count} -- solver"))
    };
    let runs = [
        start(&[("ROCR_VISIBLE_DEVICES", "2,3")], 2),
        start(&[("ROCR_VISIBLE_DEVICES", "1,2")], 2),
        // HIP counts the GPUs that ROCr has left.
        start(&[("ROCR_VISIBLE_DEVICES", "5,6"), ("HIP_VISIBLE_DEVICES", "1")], 1),
    ];
    let [both, of_two_packages, one] = runs.map(|run| run.usage_once(knows_all_gpus));
    assert_eq!(column(&both, "mean_watts"), json!([302.0, null]));
    assert_near(watts(&both), 302.0, 0.03);
    assert_eq!(column(&of_two_packages, "busy_percent"), json!([11.0, 12.0]));
    assert_eq!(column(&one, "busy_percent"), json!([16.0]));
    for usage in [of_two_packages, one] {
        assert!(gpus(&usage).iter().all(|gpu| gpu["mean_watts"].is_null()), "{usage}");
        assert!(usage["energy_joules"].is_null(), "{usage}");
    }
}

#[test]
fn a_partition_of_a_device_is_unknown() {
    let (sandbox, tree) = on_this_machine(&[AmdGpu { busy: 50, watts: Some(400) }; 3]);
    tree.of_device(0, "current_compute_partition", "SPX");
    // A device cgroup hides the other partitions of the second, and the third shows two.
    tree.of_device(1, "current_compute_partition", "CPX");
    tree.add_node(4, 2, 1);
    let usage = HeldRun::start(sandbox, "--gpus-per-rank 4 -- solver")
        .usage_once(|usage| has_lasted(usage, 3.0) && usage["gpus"][0]["busy_percent"].is_number());
    assert_eq!(column(&usage, "pci"), json!([0, 1, 2, 2].map(address)));
    assert_eq!(column(&usage, "busy_percent"), json!([50.0, null, null, null]));
    assert_eq!(column(&usage, "mean_watts"), json!([400.0, null, null, null]));
    assert!(gpus(&usage)[1..].iter().all(|gpu| gpu["peak_memory"].is_null()), "{usage}");
    assert!(usage["energy_joules"].is_null(), "{usage}");
}

/// A sandbox whose nodes have four MI250X. Its `job.sh` is a script with these `directives`.
fn on_cluster(cluster: &Cluster, directives: &str) -> (Sandbox, Tree) {
    let mut sandbox = Sandbox::on(cluster);
    let tree = Tree::of(&mut sandbox, &dies());
    write_script(&sandbox, directives, "srun solver");
    sandbox.write("sortie.toml", "[job.solve]\ncommand = 'solver'\ntime = '10m'\nmemory = '1G'\n");
    (sandbox, tree)
}

/// The node and the index of each GPU that Slurm has given to the sandbox's running job.
fn granted(sandbox: &Sandbox) -> BTreeSet<(String, usize)> {
    let status = sandbox.sortie(["--json", "status"]).json();
    let job = status["runs"][0]["scheduler_id"].as_str().unwrap();
    let details = sandbox.run("scontrol", ["--details", "show", "job", job]).success().stdout;
    let line = regex::Regex::new(r" Nodes=(\S+) .*IDX:([^)]+)").unwrap();
    let mut held = BTreeSet::new();
    for (_, [nodes, indices]) in line.captures_iter(&details).map(|it| it.extract()) {
        let expand = |list: &str| sandbox.run("scontrol", ["show", "hostnames", list]).stdout;
        let indices = expand(&format!("[{indices}]"));
        for node in expand(nodes).lines() {
            held.extend(indices.lines().map(|index| (node.to_owned(), index.parse().unwrap())));
        }
    }
    held
}

/// Checks that `run` lists just the GPUs that Slurm has granted, whose numbers on its nodes are `counts`.
#[track_caller]
fn assert_lists_its_own_gpus(run: &HeldRun, counts: &[usize]) {
    let usage = run.wait_for(knows_all_gpus);
    let held = Vec::from_iter(granted(&run.sandbox));
    let mut found = Vec::from_iter(held.chunk_by(|a, b| a.0 == b.0).map(<[_]>::len));
    found.sort();
    assert_eq!(found, counts);
    assert_eq!(column(&usage, "host"), Value::from_iter(held.iter().map(|it| it.0.as_str())));
    let mut left = Vec::from_iter(&held);
    for gpu in gpus(&usage).iter().filter(|gpu| gpu["busy_percent"].is_number()) {
        let figures = json!([gpu["host"], gpu["pci"], gpu["busy_percent"]]);
        let is_it =
            |(node, at): &&(_, _)| figures == json!([node, address(*at), 10.0 + *at as f64]);
        left.remove(
            left.iter().position(is_it).unwrap_or_else(|| panic!("{gpu} is not in {held:?}")),
        );
    }
    assert!(left.is_empty(), "{left:?} in {usage}");
}

#[test]
fn jobs_that_share_two_nodes_list_only_their_own_gpus() {
    let cluster = Cluster::private("");
    let jobs: [(_, _, &[usize]); 5] = [
        ("", "solve --partition small-g --nodes 2 --ranks 2 --gpus-per-rank 1", &[1, 1]),
        (
            "-p small-g --nodes=2 --ntasks=4 --gpus-per-task=1 --ntasks-per-node=2",
            "job.sh",
            &[2, 2],
        ),
        ("-p small-g --nodes=2 --gpus=3", "job.sh", &[1, 2]),
        ("-p small-g --nodes=2 --ntasks=3 --gpus-per-task=1", "job.sh", &[1, 2]),
        ("-p small-g --nodes=1", "job.sh", &[]),
    ];
    let runs = jobs.map(|(directives, words, counts)| {
        (HeldRun::start(on_cluster(&cluster, directives).0, words), counts)
    });
    // All hold their GPUs at once, so at most one has a node's first.
    for (run, counts) in runs.iter().filter(|(_, counts)| !counts.is_empty()) {
        assert_lists_its_own_gpus(run, counts);
    }
    for (run, counts) in runs {
        let usage = run.usage_once(|usage| has_lasted(usage, 1.0));
        assert_eq!(gpus(&usage).len(), counts.iter().sum::<usize>(), "{usage}");
    }
}

/// Does `action` while Cray's counter in `tree` counts `watts`.
fn while_counting<T>(tree: &Tree, watts: f64, action: impl FnOnce() -> T) -> T {
    let (began, (_running, is_running)) = (Instant::now(), channel::<()>());
    let count = move || {
        let elapsed = began.elapsed();
        let joules = 4_709_337_659 + (watts * elapsed.as_secs_f64()) as u64;
        tree.write("cray/next", format!("{joules} J {} us", elapsed.as_micros()));
        std::fs::rename(tree.place("cray/next"), tree.place("cray/pm_counters/energy")).unwrap();
    };
    count();
    std::thread::scope(|scope| {
        let _running = _running;
        scope.spawn(move || {
            while is_running.recv_timeout(Duration::from_millis(20))
                == Err(RecvTimeoutError::Timeout)
            {
                count();
            }
        });
        action()
    })
}

#[test]
fn the_energy_of_a_node_goes_only_to_a_job_that_has_all_of_it() {
    let cluster = Cluster::private("");
    let measure = |directives: &str, words: &str, counts: &[usize]| {
        let (sandbox, tree) = on_cluster(&cluster, directives);
        // The tree is removed with the run's sandbox, so the counter stops first.
        let (_sandbox, mut ended) = while_counting(&tree, 5000.0, || {
            let run = HeldRun::start(sandbox, words);
            assert_lists_its_own_gpus(&run, counts);
            run.wait_for(knows_all_gpus);
            run.end_and_keep(0)
        });
        ended["usage"].take()
    };
    let whole = measure("", "solve --partition standard-g --nodes 2 --ranks 2", &[8, 8]);
    assert_eq!(whole["energy_of"], "nodes");
    // A busy machine delays the counter, so this tells only one source from another, and two nodes from one.
    assert_near(watts(&whole), 10_000.0, 0.3);
    let part = measure("-p small-g --gpus=8", "job.sh", &[8]);
    assert_eq!(part["energy_of"], "gpus");
    assert_near(watts(&part), 300.0 + 302.0 + 304.0 + 306.0, 0.03);
}

#[test]
fn runs_that_go_side_by_side_count_only_their_own_gpus_and_cpu_time() {
    let mut sandbox = Sandbox::on(Cluster::shared());
    Tree::of(&mut sandbox, &dies());
    sandbox
        .stand_in("work", "(ulimit -t 1; while (($1)); do :; done)\necho worked\nexec sleep 600");
    sandbox.recipe(
        "[job.a]\ncommand = 'work {vars.busy}'\nvary.vars.busy = [1, 0]\npack = 'side-by-side'\n\
         partition = 'standard-g'\ngpus_per_rank = 2",
    );
    sandbox.call("run --detach").success();
    let mut runs = Vec::new();
    wait_until("both runs have been sampled", || {
        runs = sandbox.runs("status");
        runs.iter().all(|run| knows_all_gpus(&run["usage"]))
            && runs[0]["usage"]["cpu_seconds"].as_f64() >= Some(1.0)
    });
    sandbox.call("cancel --all").success();
    sandbox.ended("a");
    let own = |run: &Value| json!(Vec::from_iter(gpus(&run["usage"]).iter().map(|it| &it["pci"])));
    assert_eq!(own(&runs[0]), json!([address(0), address(1)]));
    assert_eq!(own(&runs[1]), json!([address(2), address(3)]));
    assert!(runs[1]["usage"]["cpu_seconds"].as_f64() < runs[0]["usage"]["cpu_seconds"].as_f64());
}
