//! The planner and the judge together, on published nodes and on generated ones.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::Value;

use super::{cores::near_cpus, *};
use crate::diagnostic::Severity;
use crate::node::{CpuId, CpuSet, Gpu, GpuIndex, NumaDomain, Topology};

fn set(list: &str) -> CpuSet {
    list.parse().unwrap()
}

/// A regular node: `sizes` are the cores of the node, a socket, a NUMA domain and a cache group.
fn node(sizes: [u32; 4], threads: u32, gpu_domains: &[Option<u32>]) -> Topology {
    let [cores, socket, domain, cache] = sizes;
    let runs = |size: u32| -> Vec<CpuSet> {
        let with_threads = |core: u32| (0..threads).map(move |thread| CpuId(core + thread * cores));
        (0..cores / size)
            .map(|run| (run * size..(run + 1) * size).flat_map(with_threads).collect())
            .collect()
    };
    let gpu = |(at, index): (&Option<u32>, u32)| Gpu {
        index: GpuIndex(index),
        near: at.map(|at| runs(domain).swap_remove(at as usize)).unwrap_or_default(),
        ..Gpu::default()
    };
    Topology {
        cores: runs(1),
        sockets: runs(socket),
        numa: runs(domain).into_iter().zip(0..).map(|(cpus, id)| NumaDomain { id, cpus }).collect(),
        caches: runs(cache),
        gpus: gpu_domains.iter().zip(0..).map(gpu).collect(),
        ..Topology::default()
    }
}

/// Eight GPUs known only by their NUMA domain, as sysfs gives them, and every eighth core reserved.
fn eight_gpus() -> Topology {
    let node = node([64, 64, 16, 8], 2, &[3, 3, 1, 1, 0, 0, 2, 2].map(Some));
    Topology { reserved: set("0-127:8"), ..node }
}

fn demand(ranks: u32, gpus_per_rank: u32, cores: impl Into<Option<u32>>) -> Demand {
    Demand { ranks, gpus_per_rank, cores_per_rank: cores.into(), threads_per_core: 1 }
}

fn lists(topology: &Topology, grant: &Grant, demand: Demand) -> String {
    let plan = plan(topology, grant, demand).unwrap();
    plan.iter().map(|placed| placed.cpus.to_string()).collect::<Vec<_>>().join(" ")
}

fn seats(ranks: &[(&str, &[u32])]) -> Vec<RankPlacement> {
    let seat = |((cpus, gpus), rank): (&(&str, &[u32]), u32)| RankPlacement {
        rank,
        cpus: Some(set(cpus)),
        gpus: Some(gpus.iter().copied().map(GpuIndex).collect()),
        threads: None,
    };
    ranks.iter().zip(0..).map(seat).collect()
}

#[test]
fn gpus_divide_their_domain_in_order() {
    let node = eight_gpus();
    let whole = Grant::whole(&node);
    assert_eq!(
        lists(&node, &whole, demand(8, 1, None)),
        "49-55 57-63 17-23 25-31 1-7 9-15 33-39 41-47"
    );
    assert_eq!(lists(&node, &whole, demand(4, 2, 1)), "49 17 1 33");
    assert!(lists(&node, &whole, demand(16, 1, 3)).starts_with("49-51 52-54 57-59 60-62 17-19"));
    let second_only = Grant { gpus: vec![GpuIndex(1)], ..whole };
    assert_eq!(lists(&node, &second_only, demand(1, 1, 7)), "57-63");
}

#[test]
fn cache_groups_stay_whole_and_ranks_spread() {
    let node = node([32, 16, 8, 4], 1, &[]);
    let whole = Grant::whole(&node);
    assert_eq!(lists(&node, &whole, demand(2, 0, 1)), "0 16");
    assert_eq!(lists(&node, &whole, demand(6, 0, 4)), "0-3 4-7 8-11 16-19 20-23 24-27");
    assert_eq!(lists(&node, &whole, demand(3, 0, 10)), "0-9 10-19 21-30");
}

#[test]
fn a_share_stays_near_the_gpu_unless_more_is_asked() {
    let node = node([32, 16, 8, 8], 1, &[0, 0, 2, 2].map(Some));
    let whole = Grant::whole(&node);
    assert_eq!(lists(&node, &whole, demand(4, 1, None)), "0-3 4-7 16-19 20-23");
    assert_eq!(lists(&node, &whole, demand(4, 1, 6)), "0-3,8-9 4-7,10-11 16-19,24-25 20-23,26-27");
    let findings = judge(
        &node,
        &whole,
        &RankPlacement::of_plan(&plan(&node, &whole, demand(4, 1, 6)).unwrap()),
    );
    assert_eq!(findings.iter().map(|found| found.severity).collect::<Vec<_>>(), [Severity::Note]);
    assert!(findings[0].fix.contains("--cores-per-rank 4"));
}

#[test]
fn a_misfit_says_what_fits() {
    let node = eight_gpus();
    let refusal = |demand| plan(&node, &Grant::whole(&node), demand).unwrap_err().to_string();
    assert!(refusal(demand(8, 1, 8)).contains("--ranks-per-node 8 --cores-per-rank 7"));
    assert!(refusal(demand(3, 4, 1)).contains("--ranks-per-node 2 --gpus-per-rank 4"));
    assert!(refusal(demand(u32::MAX, 1, u32::MAX)).contains("--cores-per-rank 56"));
}

#[test]
fn the_judge_names_the_ranks() {
    let node = eight_gpus();
    let grant = Grant { gpus: [0, 2, 7].map(GpuIndex).into(), ..Grant::whole(&node) };
    let mut crowded = seats(&[("49-50", &[0]), ("17", &[2])]);
    crowded[1].threads = Some(4);
    let unknown = vec![RankPlacement::default(); 3];
    let cases = [
        seats(&[("41-47", &[0]), ("17-23", &[2]), ("49-55", &[7])]),
        seats(&[("48-55", &[0]), ("17-23", &[]), ("49-55", &[0])]),
        seats(&[("49", &[0]), ("113", &[0, 2, 7])]),
        seats(&[("1-7,49-55", &[0, 2, 7]), ("1-7,49-55", &[0, 2, 7])]),
        crowded,
        unknown,
    ];
    let verdict = |seats: &Vec<RankPlacement>| {
        let findings = judge(&node, &grant, seats).into_iter();
        findings
            .map(|f| format!("{} {}: {}\n  {}\n", f.severity, f.rule, f.message, f.fix))
            .collect()
    };
    insta::assert_snapshot!(cases.iter().map(verdict).collect::<Vec<String>>().join("--\n"));
}

#[test]
fn the_judge_says_when_the_grant_allows_nothing_better() {
    let node = eight_gpus();
    let grant = Grant { cpus: set("1-7"), gpus: vec![GpuIndex(0)] };
    let findings = judge(&node, &grant, &seats(&[("1-7", &[0])]));
    assert!(findings[0].fix.contains("enforce-binding"), "{findings:?}");
}

#[test]
fn published_placements_are_planned_and_judged() {
    let Some(file) = crate::node::tests::outside_case("bindings.json") else { return };
    let cases = std::fs::read(file).unwrap();
    for case in serde_json::from_slice::<Vec<Value>>(&cases).unwrap() {
        let (id, layout) = (&case["id"], &case["node_layout"]);
        let number = |value: &Value| value.as_u64().map(|number| number as u32);
        let list = |value: &Value| value.as_array().unwrap().clone();
        let cores = number(&layout["cores"]).unwrap();
        let domain = cores / list(&layout["numa"]).len() as u32;
        let cache = number(&layout["cores_per_l3"]).unwrap_or(domain);
        let domains: Vec<_> =
            list(&layout["gpus"]).iter().map(|gpu| number(&gpu["numa"])).collect();
        let sizes = [cores, cores / number(&layout["sockets"]).unwrap(), domain, cache];
        let mut topology = node(sizes, number(&layout["threads_per_core"]).unwrap(), &domains);
        let reserved =
            list(&layout["reserved_cores"]).into_iter().map(|core| CpuId(number(&core).unwrap()));
        topology.reserved = topology.cores_of(&reserved.collect()).collect();
        let grant = Grant::whole(&topology);
        let expected = list(&case["expected"]);
        let published = expected.iter().zip(0..).map(|(rank, number_in_node)| RankPlacement {
            rank: number_in_node,
            cpus: Some(set(rank["cpus"].as_str().unwrap())),
            gpus: Some(list(&rank["gpus"]).iter().filter_map(number).map(GpuIndex).collect()),
            threads: None,
        });
        let published: Vec<RankPlacement> = published.collect();
        let findings = judge(&topology, &grant, &published);
        if case["aligned"] == false {
            let far = expected.iter().filter(|rank| rank["gpu_is_closest"] == false);
            let far: Vec<_> = far.map(|rank| rank["local_rank"].to_string()).collect();
            assert_eq!((findings.len(), findings[0].severity), (1, Severity::Warning), "{id}");
            assert!(
                findings[0].message.starts_with(&format!("ranks {} run", far.join(", "))),
                "{id}"
            );
            continue;
        }
        assert_eq!(findings, [], "{id}");
        let (cpus, gpus) =
            (published[0].cpus.as_ref().unwrap(), published[0].gpus.as_ref().unwrap());
        let each = topology.cores_of(cpus).count() as u32;
        let shape = demand(published.len() as u32, gpus.len() as u32, each);
        let planned =
            plan(&topology, &grant, Demand { threads_per_core: cpus.len() as u32 / each, ..shape });
        let planned = planned.unwrap();
        for seat in published {
            let is_it = |placed: &PlannedRank| {
                Some(&placed.cpus) == seat.cpus.as_ref() && Some(&placed.gpus) == seat.gpus.as_ref()
            };
            assert!(planned.iter().any(is_it), "{id}: {seat:?}");
        }
    }
}

prop_compose! {
    /// A node with its CPUs numbered at random, and a ragged grant on it.
    fn granted_node()(
        (sockets, domains, caches, cores, threads) in (1..=2u32, 1..=3u32, 1..=2u32, 1..=4u32, 1..=2u32),
        gpus in prop::collection::vec((prop::option::weighted(0.9, 0..6u32), prop::bool::weighted(0.8)), 0..9),
        numbering in Just((0..96).collect::<Vec<u32>>()).prop_shuffle(),
        granted in prop::collection::vec(prop::bool::weighted(0.8), 96),
    ) -> (Topology, Grant) {
        let sizes = [sockets * domains * caches * cores, domains * caches * cores, caches * cores, cores];
        let homes: Vec<_> = gpus.iter().map(|(at, _)| at.map(|at| at % (sockets * domains))).collect();
        let mut topology = Topology { reserved: set("0"), ..node(sizes, threads, &homes) };
        let Topology { cores, sockets, numa, caches, gpus: devices, .. } = &mut topology;
        let sets = cores.iter_mut().chain(sockets).chain(caches)
            .chain(numa.iter_mut().map(|domain| &mut domain.cpus))
            .chain(devices.iter_mut().map(|gpu| &mut gpu.near));
        for set in sets {
            *set = set.iter().map(|cpu| CpuId(numbering[cpu.0 as usize])).collect();
        }
        let grant = Grant {
            cpus: topology.cpus().iter().filter(|cpu| granted[cpu.0 as usize]).collect(),
            gpus: (0..).zip(gpus).filter(|(_, gpu)| gpu.1).map(|(index, _)| GpuIndex(index)).collect(),
        };
        (topology.normalized(), grant)
    }
}

/// The GPUs and the CPUs of each of `sizes`, which are GPUs and cores, as they are seated on one node.
fn seated(node: &Topology, sizes: &[(u32, u32)]) -> Vec<String> {
    let cores = cores_by_gpu(node, &Grant::whole(node));
    let mut seating =
        Seating::new(vec![Room { cores: cores.clone(), gpus: node.gpus.len(), memory: 0 }]);
    let seat = |&(gpus, wanted): &(u32, u32)| {
        let part = seating.take(Size { nodes: 1, gpus, cores: wanted, memory: 0 })?.remove(0);
        let cpus: CpuSet = part.cores.iter().filter_map(|at| cores[*at].threads.first()).collect();
        Some(format!("{:?} {cpus}", part.gpus))
    };
    sizes.iter().map_while(seat).collect()
}

#[test]
fn runs_sit_beside_their_gpus() {
    let node = eight_gpus();
    let usual = ["49-55", "57-63", "17-23", "25-31", "1-7", "9-15", "33-39", "41-47"];
    let usual = Vec::from_iter((0..).zip(usual).map(|(gpu, cpus)| format!("[{gpu}] {cpus}")));
    assert_eq!(seated(&node, &[(1, 7); 9]), usual);
    assert_eq!(seated(&node, &[(1, 14); 2]), ["[0] 49-55,57-63", "[2] 17-23,25-31"]);
    assert_eq!(
        seated(&node, &[(2, 4), (1, 2), (0, 3)]),
        ["[0, 1] 49-50,57-58", "[2] 17-18", "[] 1-3"]
    );
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn seated_runs_share_nothing_and_end_within_the_bound(
        (nodes, at_once) in (1..=4u32, 1..=12u32),
        sizes in prop::collection::vec((1..=2u32, 0..=4u32, 1..=6u32, 0..=9u64), 1..=3),
        chosen in prop::collection::vec((0..3usize, 1..=5u64, 0..=2u64), 1..=30),
    ) {
        let held = Size { nodes, gpus: 4, cores: 8, memory: 10 };
        let mut runs = Vec::from_iter(chosen.iter().map(|&(kind, limit, spared)| {
            let (wide, gpus, cores, memory) = sizes[kind % sizes.len()];
            (Size { nodes: wide.min(nodes), gpus, cores, memory }, limit, limit.saturating_sub(spared))
        }));
        runs.sort_by_key(|(size, ..)| std::cmp::Reverse(*size));
        let room = Room { cores: vec![Core::default(); 8], gpus: 4, memory: 10 };
        let mut seating = Seating::new(vec![room; nodes as usize]);
        let (mut now, mut running) = (0, Vec::<(u64, Vec<Part>)>::new());
        for &(size, _, lasts) in &runs {
            let parts = loop {
                let parts = (running.len() < at_once as usize).then(|| seating.take(size));
                if let Some(parts) = parts.flatten() {
                    break parts;
                }
                running.sort_by_key(|(end, _)| std::cmp::Reverse(*end));
                let (end, parts) = running.pop().expect("an empty job has room");
                seating.release(&parts);
                now = end;
            };
            for own in &parts {
                prop_assert_eq!((own.gpus.len(), own.cores.len()), (size.gpus as usize, size.cores as usize));
                for other in running.iter().flat_map(|(_, parts)| parts).filter(|it| it.room == own.room) {
                    prop_assert!(!own.gpus.iter().any(|gpu| other.gpus.contains(gpu)));
                    prop_assert!(!own.cores.iter().any(|core| other.cores.contains(core)));
                }
            }
            running.push((now + lasts, parts));
        }
        let end = running.iter().map(|(end, _)| *end).max().unwrap_or(now);
        let limits = Vec::from_iter(runs.iter().map(|&(size, limit, _)| (size, limit)));
        prop_assert!(end <= longest(&limits, held, at_once));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn plans_are_disjoint_granted_and_near(
        (topology, grant) in granted_node(),
        (ranks, gpus_each, each, threads_per_core) in (1..=6u32, 0..=3u32, 1..=5u32, 1..=2u32),
    ) {
        let usable = grant.cpus.difference(&topology.reserved);
        let cores = |cpus: &CpuSet| topology.cores_of(cpus).count() as u32;
        let gpus = grant.gpus.len() as u32;
        let fits = ranks * each <= cores(&usable)
            && threads_per_core as usize <= topology.threads_per_core()
            && gpus >= if gpus_each > 1 { ranks * gpus_each } else { gpus_each };
        let planned = plan(&topology, &grant, Demand { threads_per_core, ..demand(ranks, gpus_each, each) });
        prop_assert_eq!(planned.is_ok(), fits);
        let planned = planned.unwrap_or_default();
        for placed in &planned {
            prop_assert_eq!((cores(&placed.cpus), placed.gpus.len() as u32), (each, gpus_each));
            prop_assert!(placed.cpus.is_subset(&usable));
            prop_assert!(placed.gpus.iter().all(|gpu| grant.gpus.contains(gpu)));
        }
        let taken: CpuSet = planned.iter().map(|placed| &placed.cpus).collect();
        prop_assert_eq!(cores(&taken), planned.len() as u32 * each);

        // Hall's theorem: all can be near unless some set of ranks has too few near cores between them.
        let homes: Vec<_> = planned.iter().map(|placed| near_cpus(&topology, &placed.gpus)).collect();
        let near_is_possible = (0..1u32 << homes.len()).all(|chosen| {
            let reach = homes.iter().zip(0..).filter(|(_, rank)| chosen >> rank & 1 == 1);
            cores(&reach.map(|(near_cpus, _)| near_cpus).collect::<CpuSet>().intersection(&usable)) >= chosen.count_ones() * each
        });
        let is_near = planned.iter().zip(&homes).all(|(placed, near_cpus)| placed.cpus.is_subset(near_cpus));
        prop_assert_eq!(is_near, near_is_possible);
        let findings = judge(&topology, &grant, &RankPlacement::of_plan(&planned));
        prop_assert_eq!(findings.is_empty(), is_near, "{:?}", findings);
        prop_assert!(findings.iter().all(|found| found.fix.starts_with("no better")), "{:?}", findings);
    }
}
