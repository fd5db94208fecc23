use std::collections::BTreeSet;

use indexmap::IndexMap;

use super::catalogue::{CATALOGUE, FILES, KnownFailure, LineRole, compile};
use super::*;

/// Each entry with its samples.
fn entries() -> Vec<(&'static KnownFailure, Vec<String>)> {
    let known = [crate::host::keys_of::<KnownFailure>(), &["samples", "source"]].concat();
    let tables = FILES.map(|file| toml::from_str::<IndexMap<String, toml::Table>>(file).unwrap());
    let with_samples = |(name, table): (String, toml::Table)| {
        assert!(table.keys().all(|key| known.contains(&key.as_str())), "{name} has an unknown key");
        assert!(table.get("source").is_some_and(toml::Value::is_str), "{name} has no source");
        let mut named = CATALOGUE.entries.iter().filter(|entry| entry.name == name);
        let (Some(entry), None) = (named.next(), named.next()) else {
            panic!("{name} is there twice")
        };
        (entry, table["samples"].clone().try_into().unwrap())
    };
    tables.into_iter().flatten().map(with_samples).collect()
}

fn found(log: &str) -> Vec<(usize, String)> {
    text(log, None).into_iter().map(|cause| (cause.line, cause.name)).collect()
}

#[track_caller]
fn assert_found(log: &str, expected: &[(usize, &str)]) {
    let expected: Vec<_> = expected.iter().map(|(line, name)| (*line, name.to_string())).collect();
    assert_eq!(found(log), expected, "in:\n{log}");
}

#[test]
fn each_sample_gives_its_own_entry_and_each_pattern_has_a_sample() {
    let mut faults = Vec::new();
    for (entry, samples) in entries() {
        for pattern in &entry.patterns {
            let regex = compile(pattern);
            let joined = |sample: &String| sample.replace("\n  ", " ").replace('\n', " ");
            if !samples.iter().any(|sample| regex.is_match(joined(sample).as_bytes())) {
                faults.push(format!("{}: no sample for {pattern}", entry.name));
            }
            let is_group = |name: &str| regex.capture_names().flatten().find(|own| *own == name);
            if wording::fill(&entry.cause, |name| is_group(name).map(String::from)).is_none() {
                faults.push(format!("{}: {pattern} lacks a group", entry.name));
            }
        }
        for sample in &samples {
            let hits = scan::scan(sample.as_bytes(), 1).unwrap();
            let names: BTreeSet<&str> = hits.iter().map(|hit| &*hit.entry.name).collect();
            if names
                != [&*entry.name].into_iter().filter(|_| entry.role != LineRole::Harmless).collect()
            {
                faults.push(format!("{}: {names:?} for {sample}", entry.name));
            }
        }
        let is_named = (LineRole::Cause..=LineRole::Doubt).contains(&entry.role);
        assert_eq!(is_named, !entry.cause.is_empty() && !entry.fix.is_empty(), "{}", entry.name);
        assert!(wording::fill(&entry.fix, |_| None).is_some(), "{}", entry.name);
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn each_failure_is_found_among_noise_behind_a_rank_label_and_with_crlf() {
    let all = entries();
    let of = |role| all.iter().filter(move |(entry, _)| entry.role == role);
    let lines = |role| of(role).flat_map(|(_, samples)| samples.clone()).collect::<Vec<_>>();
    let (before, after) =
        (lines(LineRole::Harmless).join("\n"), lines(LineRole::Consequence).join("\n"));
    assert_found(&format!("{before}\n{after}"), &[]);
    for (entry, samples) in
        of(LineRole::Cause).chain(of(LineRole::Ending)).chain(of(LineRole::Symptom))
    {
        let label = if samples[0].contains('\n') { "" } else { " 12: " };
        let log = format!("{before}\n{label}{}\n\n{after}\n", samples[0]).replace('\n', "\r\n");
        let found = found(&log);
        assert!(
            matches!(&found[..], [(_, name)] if *name == entry.name),
            "{}: {found:?}",
            entry.name
        );
        let own = before.lines().count() + 1..=before.lines().count() + samples[0].lines().count();
        assert!(own.contains(&found[0].0), "{}: {found:?}", entry.name);
    }
}

#[test]
fn a_cause_outranks_its_symptoms_wherever_they_stand() {
    let oom = "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.";
    assert_found(&format!("job.sh: line 3: 17 Killed ./heat\n{oom}"), &[(2, "out-of-memory")]);
    assert_found(
        "sbatch: error: QOSMaxWallDurationPerJobLimit\n\
         sbatch: error: Batch job submission failed: Job violates accounting/QOS policy",
        &[(1, "time-above-limit")],
    );
}

#[test]
fn a_crash_explains_a_time_limit_only_when_it_comes_first() {
    let (crash, limit) =
        ("task 3: Segmentation fault", "*** JOB 7 CANCELLED DUE TO TIME LIMIT ***");
    let lost = "OFI poll failed";
    assert_found(&[crash, lost, limit].join("\n"), &[(1, "segmentation-fault"), (3, "time-limit")]);
    assert_found(&[limit, lost, crash].join("\n"), &[(1, "time-limit")]);
}

#[test]
fn a_slip_that_the_job_outlived_comes_last() {
    let slip = "job.sh: line 2: tput: command not found\n";
    let log = |steps| format!("{slip}{}Segmentation fault\n", "step\n".repeat(steps));
    assert_found(&log(500), &[(502, "segmentation-fault"), (1, "command-missing")]);
    assert_found(&log(0), &[(1, "command-missing")]);
}

#[test]
fn doubts_give_way_to_what_follows() {
    let waits = "srun: Job 7 step creation temporarily disabled, retrying\n";
    assert_found(&format!("{waits}srun: Step created for job 7\n"), &[]);
    let sockets = "n1:7:7 [0] NCCL INFO NET/Socket : Using [0]eth0\n";
    assert_found(
        &format!("{sockets}n1:7:7 [0] NCCL INFO comm 0x1 rank 1 nRanks 2 nNodes 1 localRanks 2"),
        &[],
    );
    assert_found(&format!("{sockets}CUDA error: out of memory"), &[(2, "gpu-out-of-memory")]);
    assert_found("rank 0 of 1\nenergy 1\ndone\nrank 0 of 1\nenergy 1\n", &[]);
    assert_found("rank 0 of 16\nrank 0 of 16\n", &[]);
}

#[test]
fn a_warning_of_cmake_does_not_swallow_the_error_after_it() {
    let log = "  CMake Warning at a.cmake:1 (message):\n    Could NOT find Caliper\n\n  \
               CMake Error at b.cmake:2 (message):\n    Could NOT find\n    MPI (missing: MPI_C_FOUND)\n";
    assert_found(log, &[(5, "mpi-not-found")]);
}

#[test]
fn a_thousand_ranks_are_one_cause_across_blocks() {
    let rank =
        |rank| format!("{rank}: {} libx.so.1: cannot open shared object file\n", "x ".repeat(1000));
    let causes = text(&("step\n".repeat(300_000) + &(0..1000).map(rank).collect::<String>()), None);
    let [Cause { line: 300_001, count: 1000, cause, text, .. }] = &causes[..] else {
        panic!("{causes:?}")
    };
    assert!(cause.contains("libx.so.1") && text.contains("libx.so.1") && text.len() < 500);
}

#[test]
fn the_first_error_need_not_be_known() {
    let first = |log: &str| stream("log", log.as_bytes(), None).unwrap().first_error;
    let stops = "make[2]: *** [mesh.h] Error 3\nmake: *** [all] Error 2\n";
    let excerpt =
        first(&format!("[ 5%] Building error.cpp.o -Werror\nmesher: error: no cells\n{stops}"));
    insta::assert_snapshot!(anstream::adapter::strip_str(&excerpt.unwrap().render()), @r"
    log:2
      1 | [ 5%] Building error.cpp.o -Werror
    > 2 | mesher: error: no cells
      3 | make[2]: *** [mesh.h] Error 3
      4 | make: *** [all] Error 2
    ");
    assert_eq!(first(&format!("no cells\n{stops}")).unwrap().lines[0], (1, "no cells".into()));
    assert_eq!(first("L2 error: 1.5e-7\nerror = 0\n0 errors\n"), None);
}

#[test]
fn any_bytes_get_an_answer() {
    use proptest::prelude::*;
    use proptest::test_runner::TestRunner;
    let pieces: [&[u8]; 14] = [
        b"\n",
        b"\r",
        b"  ",
        b"\t",
        b"\x1b[1m",
        b"\x1b",
        b"\xff\0",
        "é".as_bytes(),
        &[b'x'; 390],
        b"CMake Error",
        b"Lmod has detected the following error",
        b"Could NOT find X",
        b": command not found",
        b"error: ",
    ];
    let logs = prop::collection::vec(prop::sample::select(pieces.to_vec()), 0..24);
    let answered = TestRunner::deterministic().run(&logs, |pieces| {
        let log = pieces.concat();
        let explanation = stream("log", &log[..], None).unwrap();
        let lines = log.split(|byte| *byte == b'\n').count();
        prop_assert!(explanation.causes.iter().all(|cause| cause.line <= lines));
        let shown = explanation.render().unwrap_or_default();
        prop_assert!(!shown.contains(['\0', '\r']));
        Ok(())
    });
    answered.unwrap();
}
