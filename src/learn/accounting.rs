//! Gives each partition the limits that the user's accounts and QOS put on it.

use super::LearntPartition;
use crate::site::Partition;
use crate::slurm::Accounting;

/// Returns each partition with the limits of a job that names no QOS, and then once more for each
/// QOS that changes any limit.
pub fn with_limits(
    accounting: &Accounting,
    partitions: &[LearntPartition],
) -> Vec<LearntPartition> {
    let mut all = Vec::from_iter(partitions.iter().map(|it| it.under_default_qos(accounting)));
    for qos in accounting.usable_qos() {
        let open = partitions.iter().zip(&all).filter(|(it, _)| it.reported.allows_qos(qos));
        let pairs: Vec<_> =
            open.map(|(learnt, plain)| (learnt.under_qos(accounting, qos), plain)).collect();
        if pairs.iter().all(|(own, plain)| own.partition == plain.partition) {
            continue;
        }
        let others =
            pairs.into_iter().filter(|(_, plain)| plain.partition.qos.as_deref() != Some(qos));
        let others: Vec<LearntPartition> = others.map(|(own, _)| own).collect();
        for mut own in others {
            let partition = &mut own.partition;
            partition.name = format!("{}+{qos}", partition.name);
            partition.qos = Some(qos.into());
            (partition.slurm_default, partition.by_request) = (false, true);
            own.remarks.insert("by_request", format!("`--qos {qos}` chooses it"));
            all.push(own);
        }
    }
    all
}

impl LearntPartition {
    fn under_default_qos(&self, accounting: &Accounting) -> Self {
        let (default, listed) = accounting.qos_in(&self.reported, None);
        let allows = |qos: &str| self.reported.allows_qos(qos);
        match listed.iter().find(|qos| allows(qos)).filter(|_| !allows(default)) {
            None => self.under_qos(accounting, default),
            Some(qos) => {
                let mut own = self.under_qos(accounting, qos);
                own.partition.qos = Some(qos.clone());
                own.remarks.insert("qos", format!("guessed: it refuses your default, {default}"));
                own
            }
        }
    }

    fn under_qos(&self, accounting: &Accounting, qos: &str) -> Self {
        let Self { partition, reported, remarks } = self;
        let (mut remarks, limits) = (remarks.clone(), accounting.limits(reported, qos, None));
        let limited = Partition {
            max_time: limits.time,
            max_nodes: limits.nodes,
            max_gpus: limits.gpus,
            max_running_jobs: limits.running_jobs,
            max_jobs: limits.jobs,
            ..partition.clone()
        };
        for (key, is_changed) in [
            ("max_time", limited.max_time != partition.max_time),
            ("max_nodes", limited.max_nodes != partition.max_nodes),
        ] {
            if is_changed {
                remarks.insert(key, "from a QOS or your account".into());
            }
        }
        Self { partition: limited, reported: reported.clone(), remarks }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::slurm::Fields;

    const QOS: &str = "normal||1-00:00:00||||\n\
                       long|PartitionTimeLimit|7-00:00:00|node=1|2|5|\n\
                       cards|||gres/gpu=8|||gres/gpu=4,cpu=64\n";

    fn applied(line: &str, enforced: &str) -> Vec<String> {
        let accounting =
            Accounting::read(QOS, "physics||long,normal|||||9\n", "physics\n", enforced);
        let reported = Fields::of_line(line);
        let max_time = reported.time("MaxTime");
        let partition = Partition { name: "gpu".into(), max_time, ..Partition::default() };
        let describe = |LearntPartition { partition: p, .. }: &LearntPartition| {
            let time = p.max_time.unwrap();
            format!("{} {:?} {time} {:?} {:?}", p.name, p.qos, p.max_gpus, p.max_jobs)
        };
        with_limits(&accounting, &[LearntPartition::new(partition, reported)])
            .iter()
            .map(describe)
            .collect()
    }

    #[test]
    fn each_limit_comes_from_the_first_place_that_sets_it() {
        assert_eq!(
            applied("MaxTime=2-00:00:00 QoS=cards AllowQos=ALL", "associations,limits"),
            ["gpu None 1d Some(4) Some(9)", r#"gpu+long Some("long") 7d Some(4) Some(5)"#]
        );
    }

    #[test]
    fn a_partition_that_refuses_the_default_qos_names_another() {
        assert_eq!(
            applied("MaxTime=2-00:00:00 DenyQos=normal", "limits"),
            [r#"gpu Some("long") 7d None Some(5)"#]
        );
    }

    #[test]
    fn limits_that_slurm_does_not_enforce_are_left_out() {
        assert_eq!(
            applied("MaxTime=2-00:00:00 AllowQos=normal", "none"),
            ["gpu None 2d None None"]
        );
    }
}
