//! `sortie bind` and `sortie where` under real launchers. The affinity is real; the GPUs are entries
//! in a made-up sysfs. `dev/guest` covers Slurm's own binding and cgroups.

mod cluster;
mod jobs;

use serde_json::{Value, json};

use crate::support::{Cluster, Sandbox, require};

/// Prints the rank's CPUs and the variables that its arguments name, in one line.
const SHOW: &str = r#"line=$(awk '/^Cpus_allowed_list/ { print $2 }' /proc/self/status)
for name; do line+=" ${!name-unset}"; done; echo "$line""#;

/// Two of this machine's CPUs as a node with a NUMA domain for each. GPUs 0 and 1 lie by the second
/// CPU, and 2 and 3 by the first.
struct Node {
    sandbox: Sandbox,
    cpus: [usize; 2],
}

impl Node {
    fn with_gpus(vendor: &str) -> Self {
        let allowed = rustix::thread::sched_getaffinity(None).unwrap();
        let mut allowed = (0..rustix::thread::CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu));
        let cpus = [(); 2].map(|()| allowed.next().expect("these tests need two CPUs"));
        let mut sandbox = Sandbox::new();
        sandbox.write("sys/devices/system/cpu/online", format!("{},{}\n", cpus[0], cpus[1]));
        for (domain, cpu) in cpus.iter().enumerate() {
            sandbox
                .write(format!("sys/devices/system/node/node{domain}/cpulist"), format!("{cpu}\n"));
        }
        for (bus, domain) in ["1", "1", "0", "0"].into_iter().enumerate() {
            for (file, text) in [("class", "0x030200"), ("vendor", vendor), ("numa_node", domain)] {
                sandbox.write(format!("sys/bus/pci/devices/0000:a{bus}:00.0/{file}"), text);
            }
        }
        let root = sandbox.path().join("sys");
        sandbox.env("SORTIE_SYSFS", root);
        sandbox.script("show", SHOW);
        Self { sandbox, cpus }
    }

    /// Runs a script, with the two CPUs as `A` and `B` in what it prints.
    fn run(&self, script: &str) -> (String, String) {
        let [a, b] = self.cpus;
        let outcome = self
            .sandbox
            .run("taskset", ["-c", &format!("{a},{b}"), "bash", "-ec", script])
            .success();
        let named = |line: &str| {
            let (cpus, rest) = line.split_once(' ').unwrap_or((line, ""));
            let names = [
                (format!("{a}"), "A"),
                (format!("{b}"), "B"),
                (format!("{a}-{b}"), "AB"),
                (format!("{a},{b}"), "AB"),
            ];
            let name = names.iter().find(|(list, _)| list == cpus).map_or(cpus, |(_, name)| name);
            format!("{name} {rest}").trim_end().to_owned()
        };
        (outcome.stdout.lines().map(named).collect::<Vec<_>>().join("; "), outcome.stderr)
    }

    /// As `run`, for each rank of a step of two in turn, with the variables that srun would set.
    fn step(&self, command: &str) -> (String, String) {
        self.run(&format!(
            "export SLURM_JOB_ID=1 SLURM_STEP_TASKS_PER_NODE=2 SLURM_NODEID=0 SLURM_CPUS_ON_NODE=2
             for rank in 0 1; do export SLURM_LOCALID=$rank SLURM_PROCID=$rank; {command}; done"
        ))
    }
}

const NVIDIA: &str = "0x10de";
const AMD: &str = "0x1002";

#[test]
fn binds_the_ranks_of_open_mpi_and_hydra() {
    let node = Node::with_gpus(NVIDIA);
    for launcher in ["mpirun.openmpi --oversubscribe --bind-to none", "mpiexec.hydra"] {
        if !require(launcher.split(' ').next().unwrap()) {
            continue;
        }
        let bound = format!("{launcher} -n 2 sortie bind --gpus-per-rank 2 --");
        let shown =
            node.run(&format!("{bound} ./show CUDA_VISIBLE_DEVICES OMP_NUM_THREADS | sort -k2"));
        assert_eq!(shown, ("B 0,1 1; A 2,3 1".into(), String::new()));
        let (table, _) = node.run(&format!("NO_COLOR=1 {bound} sortie where --wait 120"));
        assert!(
            table.contains("2 0000:a2:00.0, 3 0000:a3:00.0") && table.ends_with(": fine"),
            "{table}"
        );
        let (table, _) = node.run(&format!("{launcher} -n 2 sortie where --wait 120"));
        assert!(table.contains("ranks 0, 1 share CPUs"), "{table}");
    }
}

#[test]
fn keeps_a_launcher_s_own_binding_and_says_so_once() {
    if !require("mpiexec.hydra") {
        return;
    }
    let node = Node::with_gpus(NVIDIA);
    let [a, b] = node.cpus;
    let launch = format!("mpiexec.hydra -bind-to user:{a},{b} -n 2");
    let (shown, talk) =
        node.run(&format!("{launch} sortie bind -- ./show CUDA_VISIBLE_DEVICES | sort -k2"));
    assert_eq!(shown, "A 0; B 1");
    assert_eq!(talk.matches("-bind-to none").count(), 1, "{talk}");
}

#[test]
fn hands_back_only_inherited_tokens() {
    let node = Node::with_gpus(AMD);
    let show =
        "sortie bind -- ./show ROCR_VISIBLE_DEVICES HIP_VISIBLE_DEVICES CUDA_VISIBLE_DEVICES";
    for (variables, expected) in [
        ("ROCR_VISIBLE_DEVICES=3,1", "A 3 unset unset; B 1 unset unset"),
        ("ROCR_VISIBLE_DEVICES=1,2 CUDA_VISIBLE_DEVICES=1,2", "B 1 unset 0; A 2 unset 0"),
        ("ROCR_VISIBLE_DEVICES=0,1,3 HIP_VISIBLE_DEVICES=2,0", "A 3 0 unset; B 0 0 unset"),
        ("HIP_VISIBLE_DEVICES=2", "B unset 2 unset; A unset 2 unset"),
        ("SLURM_STEP_GPUS=1,3", "B 1 unset unset; A 3 unset unset"),
        // As under a device cgroup.
        ("SLURM_STEP_GPUS=1,3 ROCR_VISIBLE_DEVICES=0,1", "B 0 unset unset; A 1 unset unset"),
        ("ROCR_VISIBLE_DEVICES=", "A  unset unset; B  unset unset"),
    ] {
        assert_eq!(node.step(&format!("{variables} {show}")), (expected.into(), String::new()));
    }
    let (shown, talk) =
        node.step(&format!("SLURM_GPUS_PER_TASK=1 ROCR_VISIBLE_DEVICES=$rank {show}"));
    assert_eq!(shown, "A 0 unset unset; B 1 unset unset");
    assert!(talk.contains("--gpus-per-node"), "{talk}");

    // HIP ignores OpenCL's variable, so that one alone would leave every rank on GPU 0.
    let for_opencl = "SLURM_STEP_GPUS=1,3 GPU_DEVICE_ORDINAL=1,3";
    let (shown, _) = node.step(&format!("{for_opencl} {show} GPU_DEVICE_ORDINAL"));
    assert_eq!(shown, "B 1 unset unset 0; A 3 unset unset 0");
}

#[test]
fn sets_only_what_the_user_has_not() {
    let node = Node::with_gpus(AMD);
    let show = "sortie --site adastra bind -- ./show OMP_NUM_THREADS OMP_PLACES OMP_PROC_BIND MPICH_OFI_NIC_POLICY";
    let first = |variables: &str| {
        node.step(&format!("ROCR_VISIBLE_DEVICES=0,2 {variables} {show}; break")).0
    };
    assert_eq!(first(""), "B 1 unset unset NUMA");
    assert_eq!(
        first("OMP_NUM_THREADS=3 OMP_PLACES=cores OMP_PROC_BIND=close MPICH_OFI_NIC_POLICY=BLOCK"),
        "B 3 cores close BLOCK"
    );
    if require("numactl") && node.sandbox.run("numactl", ["--localalloc", "true"]).status == 0 {
        let policy = |before: &str| {
            node.run(&format!("{before} sortie --site adastra bind -- numactl --show")).0
        };
        assert!(policy("").contains("policy: local"), "{}", policy(""));
        assert!(policy("numactl --interleave=all").contains("policy: interleave"));
    }
}

#[test]
fn runs_the_program_whatever_it_cannot_tell() {
    let node = Node::with_gpus(AMD);
    for (before, options, reason) in [
        ("SORTIE_SYSFS=/nowhere", "", "lists no CPUs"),
        ("SLURM_STEP_TASKS_PER_NODE=many", "", "does not give this node's tasks"),
        ("SLURM_CPUS_ON_NODE=1", "", "does not say which"),
        ("", "--cores-per-rank 2", "what fits"),
        ("", "--cores '4000 4001'", "not granted"),
    ] {
        let (shown, talk) = node.step(&format!("{before} sortie bind {options} -- ./show"));
        assert_eq!(shown, "AB; AB");
        assert_eq!(talk.matches(reason).count(), 1, "{talk}");
    }
    node.sandbox.sortie(["bind", "--", "bash", "-c", "exit 7"]).status(7);
    node.sandbox.sortie(["bind", "--", "no-such-program"]).status(2).says("no-such-program");
}

#[test]
fn where_judges_what_wrappers_have_done() {
    let node = Node::with_gpus(AMD);
    let [a, b] = node.cpus;
    for (variables, status, expected) in [
        ("ROCR_VISIBLE_DEVICES=$((2 - 2 * rank))", 0, json!([])),
        ("ROCR_VISIBLE_DEVICES=$((2 * rank))", 0, json!(["far-gpu"])),
        ("ROCR_VISIBLE_DEVICES=2", 0, json!(["far-gpu", "shared-gpu"])),
        ("ROCR_VISIBLE_DEVICES=2 HIP_VISIBLE_DEVICES=$rank", 1, json!(["no-visible-gpu"])),
        ("ROCR_VISIBLE_DEVICES=$((2 - 2 * rank)) OMP_NUM_THREADS=4", 0, json!(["shared-core"])),
    ] {
        node.step(&format!(
            "{variables} taskset -c $((rank ? {b} : {a})) sortie where --raw >rank$rank"
        ));
        let survey = node.sandbox.bash("cat rank? | sortie where --json -").status(status).json();
        let rules =
            survey["findings"].as_array().unwrap().iter().map(|found| found["rule"].clone());
        assert_eq!(rules.collect::<Value>(), expected, "{variables}");
    }
}

#[test]
fn where_asks_the_openmp_runtime() {
    let node = Node::with_gpus("0x1a03");
    let survey = |variables: &str| {
        node.run(&format!(
            "OMP_NUM_THREADS=2 OMP_PLACES=threads {variables} sortie where --threads --json >survey"
        ));
        serde_json::from_str::<Value>(&node.sandbox.read("survey")).unwrap()
    };
    let spread = survey("OMP_PROC_BIND=close");
    assert_eq!(
        spread["nodes"][0]["ranks"][0]["thread_cpus"],
        json!(node.cpus.map(|cpu| cpu.to_string()))
    );
    assert_eq!(spread["verdict"], "fine");
    assert_eq!(survey("OMP_PROC_BIND=master")["findings"][0]["rule"], "shared-core");
}

#[test]
fn where_folds_identical_nodes_and_never_calls_a_gap_fine() {
    let node = Node::with_gpus(AMD);
    node.step("ROCR_VISIBLE_DEVICES=0,2 sortie bind -- sortie where --raw >>pair");
    let pair = node.sandbox.read("pair");
    let mut lines = Vec::new();
    for rank in (0..200).rev() {
        let mut line: Value = serde_json::from_str(pair.lines().nth(rank % 2).unwrap()).unwrap();
        line["host"] = json!(format!("n{:03}", rank / 2));
        (line["rank"], line["ranks"]) = (json!(rank), json!(200));
        if rank == 141 {
            line["has"]["gpus"] = json!([]);
        }
        lines.push(format!("{rank}: {line}\r\n"));
    }
    let judged = |text: String| {
        node.sandbox.write("lines", text);
        node.sandbox.sortie(["where", "lines"])
    };
    let all = judged(format!("a banner {{}}\n{}", lines.concat())).status(1);
    assert!(all.stdout.lines().count() < 15, "{all}");
    all.says("99 identical nodes: n[000-069,071-099]").says("on n070, rank 141 sees no GPU");
    judged(lines[100..].concat()).status(2).says("only 100 of 200 ranks").says(": unknown");
    judged(lines[0].repeat(2)).status(2).says("rank 199 reported more than once");
    judged("nothing\n".into()).status(2).says("no rank's placement");
}

#[test]
fn on_simulated_nodes_nothing_is_bound_and_the_placement_is_unknown() {
    let sandbox = Sandbox::on(Cluster::shared());
    let srun = "srun -p small-g -N2 -n3 -c 30 --mem 1G --gpus-per-node 2 -m cyclic sortie bind --";
    let printed = sandbox.bash(&format!("{srun} printenv ROCR_VISIBLE_DEVICES")).success();
    assert!(printed.stdout.lines().all(|tokens| tokens.contains(',')), "{printed}");
    assert_eq!(printed.stderr.matches("changes nothing").count(), 1, "{printed}");
    for reader in ["--json --wait 120", "--raw | sortie where --json -"] {
        let survey = sandbox.bash(&format!("{srun} sortie where {reader}")).success().json();
        assert_eq!((&survey["verdict"], &survey["ranks_reported"]), (&json!("unknown"), &json!(3)));
        assert_eq!(survey["nodes"][0]["ranks"][1]["rank"], 2);
    }
}

#[test]
fn a_rank_that_finds_no_collector_prints_its_own_line() {
    let node = Node::with_gpus(AMD);
    let (printed, talk) = node.step("SLURM_STEP_ID=$$ sortie where --wait 0 || echo status $?");
    assert!(
        printed.contains("only 1 of 2 ranks reported") && printed.contains("status 2"),
        "{printed}"
    );
    assert!(printed.contains(r#""rank":1"#) && talk.contains("--raw"), "{printed}");
}
