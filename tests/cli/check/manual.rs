//! The examples in the manual of the rules are true.

use super::check;
use crate::support::{Cluster, Sandbox, repository, require};

#[test]
fn each_wrong_example_draws_its_rule_and_each_right_one_nothing() {
    if !["hipcc", "mpicc.mpich", "mpicc.openmpi", "sbatch"].into_iter().all(require) {
        return;
    }
    let entries = fs_err::read_to_string(repository().join("data/rules.toml")).unwrap();
    for (rule, entry) in entries.parse::<toml::Table>().unwrap() {
        let text = |key| entry.get(key).and_then(toml::Value::as_str);
        let (Some(wrong), Some(right)) = (text("wrong"), text("right")) else {
            // These need a recipe or a run, and have tests of their own.
            let apart = "environment-drift no-mpi large-copy idle-gpu idle-node idle-cores memory-near-limit \
                         oversized-request stalled";
            assert!(apart.split(' ').any(|it| it == rule), "{rule}");
            continue;
        };
        let site = text("site").unwrap_or("local");
        let sandbox = if site == "slurm" { Sandbox::on(Cluster::shared()) } else { Sandbox::new() };
        let is_x86_only = text("given").is_some_and(|commands| commands.contains("x86-64"));
        let is_old_slurm = || sandbox.bash("sbatch -V").stdout.contains(" 22.05");
        if (is_x86_only && !cfg!(target_arch = "x86_64"))
            || (rule == "cpus-not-inherited" && !is_old_slurm())
        {
            continue;
        }
        text("given").inspect(|commands| drop(sandbox.bash(commands).success()));
        let verdict = check(&sandbox, site, wrong);
        assert!(verdict.draws(&rule), "{verdict}");
        assert!(verdict.problems().iter().all(|it| it.contains(&rule)), "{verdict}");
        assert_eq!(verdict.problems().is_empty(), text("severity") == Some("note"), "{verdict}");
        check(&sandbox, site, right).is(&[]);
    }
}
