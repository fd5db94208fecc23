//! Placement under real Slurm, in the partition `real`: this machine's cores, and two written GPUs.

use serde_json::{Value, json};

use super::SHOW;
use crate::running::{assert_passed, output_of};
use crate::support::{Cluster, Sandbox};

/// The CPUs of a node's two NUMA domains. GPU 0 is in the second.
fn domains(sandbox: &Sandbox) -> [Vec<u32>; 2] {
    let lists = sandbox.bash("cat /var/lib/slurm/nodes/real1/sys/devices/system/node/*/cpulist");
    let lists = Vec::from_iter(lists.success().stdout.lines().map(numbers));
    lists.try_into().unwrap()
}

fn numbers(list: &str) -> Vec<u32> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        first.parse().unwrap()..=last.parse().unwrap()
    };
    list.split(',').flat_map(range).collect()
}

/// What each rank of `show` printed, with the domains of its CPUs in place of those.
fn ranks(sandbox: &Sandbox, output: &str) -> Vec<String> {
    let domains = domains(sandbox);
    let named = |line: &str| {
        let (cpus, rest) = line.split_once(' ').unwrap();
        let has = |domain: &usize| numbers(cpus).iter().any(|cpu| domains[*domain].contains(cpu));
        format!("{:?} {rest}", Vec::from_iter((0..2).filter(has)))
    };
    let mut ranks = Vec::from_iter(output.lines().filter(|it| !it.starts_with("srun:")).map(named));
    ranks.sort();
    ranks
}

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.script("show", SHOW);
    sandbox
}

#[test]
fn each_rank_gets_its_gpu_and_the_cores_beside_it_under_each_launcher() {
    let sandbox = sandbox();
    for toolchain in [
        "",
        "modules = ['openmpi'], launcher = 'mpiexec'",
        "modules = ['mpich'], launcher = 'mpiexec'",
    ] {
        sandbox.recipe(&format!(
            "name = 'p'\ntoolchain.default = {{ {toolchain} }}\n\
             job.j = {{ command = './show CUDA_VISIBLE_DEVICES', partition = 'real', nodes = 2 }}"
        ));
        let run = sandbox.one("run");
        assert_passed(&run);
        assert_eq!(
            ranks(&sandbox, &output_of(&run)),
            ["[0] 1", "[0] 1", "[1] 0", "[1] 0"],
            "{toolchain}"
        );
        assert_eq!(run["placement"]["verdict"], "fine", "{run:#}");
    }
}

#[test]
fn ranks_that_are_not_bound_are_seen_to_share_cores_and_gpus() {
    let sandbox = sandbox();
    let run = sandbox.one("run -p real --nodes 1 --vary bind=none -- ./show CUDA_VISIBLE_DEVICES");
    assert_eq!(ranks(&sandbox, &output_of(&run)), ["[0, 1] 0,1", "[0, 1] 0,1"]);
    let findings = run["placement"]["findings"].as_array().unwrap().iter();
    let rules = Vec::from_iter(findings.map(|finding: &Value| &finding["rule"]));
    assert!(rules.contains(&&json!("shared-core")), "{run:#}");
}

#[test]
fn bind_and_where_work_in_a_person_s_own_script() {
    let sandbox = sandbox();
    let launch = "srun -p real -N2 --ntasks-per-node=2 --gpus-per-node=2";
    let shown =
        sandbox.bash(&format!("{launch} sortie bind ./show CUDA_VISIBLE_DEVICES")).success();
    assert_eq!(ranks(&sandbox, &shown.stdout), ["[0] 1", "[0] 1", "[1] 0", "[1] 0"]);
    let judged =
        sandbox.bash(&format!("{launch} sortie bind sortie where --json")).success().json();
    assert_eq!(judged["verdict"], "fine");
}

#[test]
fn a_rank_that_spans_numa_domains_gets_a_nic_policy_that_mpi_accepts() {
    let mut sandbox = sandbox();
    sandbox.env("MPICH_OFI_NIC_POLICY", "NUMA");
    let policy = |step: &str| {
        let bind = "sortie --site frontier bind --gpus-per-rank 0 ./show MPICH_OFI_NIC_POLICY";
        ranks(&sandbox, &sandbox.bash(&format!("srun -p real {step} {bind}")).success().stdout)
    };
    assert_eq!(policy("-n2 -N1"), ["[0] NUMA", "[1] NUMA"]);
    assert_eq!(policy("-n1"), ["[0, 1] BLOCK"]);
    assert_eq!(policy("-n1 env MPICH_OFI_NIC_POLICY=ROUND-ROBIN"), ["[0, 1] ROUND-ROBIN"]);
}
