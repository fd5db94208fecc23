//! The user's accounts and QOS, and the limits that they put on each partition.

use indexmap::{IndexMap, IndexSet};

use super::LearntPartition;
use crate::host::Environment;
use crate::shape::TimeLimit;
use crate::site::Partition;
use crate::slurm::{Client, Fields};

/// The columns of `Limits::read`, which a QOS and an association share.
const QOS_FORMAT: &str = "format=Name,Flags,MaxWall,MaxTRES,MaxJobsPU,MaxSubmitPU,MaxTRESPU";
const ASSOCIATION_FORMAT: &str =
    "format=Account,Partition,QOS,DefaultQOS,MaxWall,MaxTRES,MaxJobs,MaxSubmit";

/// What Slurm's accounting database holds for this user.
#[derive(Debug, Default)]
pub struct Accounting {
    pub default_account: Option<String>,
    pub associations: Vec<Association>,
    pub qos: IndexMap<String, Qos>,
    /// The words of `AccountingStorageEnforce`.
    enforced: Vec<String>,
}

/// The user's right to charge an account, perhaps in one partition only.
#[derive(Debug)]
pub struct Association {
    pub account: String,
    partition: Option<String>,
    qos: Vec<String>,
    default_qos: Option<String>,
    limits: Limits,
}

/// One of Slurm's qualities of service.
#[derive(Debug)]
pub struct Qos {
    flags: String,
    pub limits: Limits,
}

/// The limits that a QOS or an association sets.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Limits {
    time: Option<TimeLimit>,
    nodes: Option<u32>,
    gpus: Option<u32>,
    running_jobs: Option<u32>,
    jobs: Option<u32>,
}

impl Limits {
    /// Reads the columns: the time, a job's resources, running jobs, all jobs, and perhaps a user's
    /// resources.
    fn read(columns: &[&str]) -> Self {
        let column = |index: usize| columns.get(index).copied().unwrap_or_default();
        let resource = |name| {
            let lists = [1, 4].map(|index| Fields::of_line(&column(index).replace(',', " ")));
            lists.iter().filter_map(|list| list.read(name)).min()
        };
        Self {
            time: TimeLimit::from_slurm(column(0)),
            nodes: resource("node"),
            gpus: resource("gres/gpu"),
            running_jobs: column(2).parse().ok(),
            jobs: column(3).parse().ok(),
        }
    }

    /// Slurm takes each limit from the first place that sets it.
    fn or(self, next: Self) -> Self {
        Self {
            time: self.time.or(next.time),
            nodes: self.nodes.or(next.nodes),
            gpus: self.gpus.or(next.gpus),
            running_jobs: self.running_jobs.or(next.running_jobs),
            jobs: self.jobs.or(next.jobs),
        }
    }

    pub fn in_words(&self) -> String {
        let counts = [
            (self.nodes, "nodes"),
            (self.gpus, "GPUs"),
            (self.running_jobs, "running jobs"),
            (self.jobs, "jobs"),
        ];
        let counts =
            counts.into_iter().filter_map(|(most, what)| Some(format!("{} {what}", most?)));
        let all: Vec<String> = self.time.iter().map(TimeLimit::to_string).chain(counts).collect();
        if all.is_empty() { "no limits".into() } else { format!("at most {}", all.join(", ")) }
    }
}

impl Accounting {
    /// Asks `sacctmgr`. The error is the reason to give for leaving accounts and QOS out.
    pub fn ask(
        client: &Client,
        settings: &Fields,
        environment: &Environment,
    ) -> Result<Self, String> {
        if !settings.get("AccountingStorageType").is_some_and(|kind| kind.ends_with("slurmdbd")) {
            return Err("this cluster keeps no accounting".into());
        }
        let user = environment.get("USER").or(environment.get("LOGNAME"));
        let user = user.ok_or("the variable USER is not set")?;
        let cluster = format!("cluster={}", settings.get("ClusterName").unwrap_or_default());
        let show = |words: &[&str]| {
            let answer = client.accounting_table(words);
            answer.map_err(|error| error.message().to_owned())
        };
        Ok(Self::read(
            &show(&["qos", QOS_FORMAT])?,
            &show(&["associations", &format!("user={user}"), &cluster, ASSOCIATION_FORMAT])?,
            &show(&["user", &format!("name={user}"), "format=DefaultAccount"])?,
            settings.get("AccountingStorageEnforce").unwrap_or_default(),
        ))
    }

    fn read(qos: &str, associations: &str, default_account: &str, enforced: &str) -> Self {
        let word = |text: &str| Some(text.trim().to_owned()).filter(|text| !text.is_empty());
        let words = |text: &str| text.split(',').filter_map(word).collect();
        let read_qos = |row: &str| {
            let [name, flags, limits @ ..] = &row.split('|').collect::<Vec<_>>()[..] else {
                return None;
            };
            Some((word(name)?, Qos { flags: flags.to_string(), limits: Limits::read(limits) }))
        };
        let read_association = |row: &str| {
            let columns: Vec<&str> = row.split('|').collect();
            let [account, partition, qos, default_qos, limits @ ..] = &columns[..] else {
                return None;
            };
            Some(Association {
                account: word(account)?,
                partition: word(partition),
                qos: words(qos),
                default_qos: word(default_qos),
                limits: Limits::read(limits),
            })
        };
        Self {
            default_account: default_account.lines().find_map(word),
            associations: associations.lines().filter_map(read_association).collect(),
            qos: qos.lines().filter_map(read_qos).collect(),
            enforced: words(enforced),
        }
    }

    pub fn enforces(&self, what: &str) -> bool {
        self.enforced.iter().any(|word| word == what)
    }

    /// The QOS that the user may name.
    pub fn usable_qos(&self) -> IndexSet<&str> {
        self.associations.iter().flat_map(|own| &own.qos).map(String::as_str).collect()
    }

    /// The association that a job in `partition` runs under if it names no account.
    fn association(&self, partition: &str) -> Option<&Association> {
        let fitting = (self.associations.iter())
            .filter(|own| own.partition.as_deref().is_none_or(|name| name == partition));
        fitting.min_by_key(|own| {
            (Some(&own.account) != self.default_account.as_ref(), own.partition.is_none())
        })
    }

    /// Returns each partition with the limits of a job that names no QOS, and then once more for each
    /// QOS that changes any limit.
    pub fn apply(&self, partitions: &[LearntPartition]) -> Vec<LearntPartition> {
        let mut all: Vec<LearntPartition> =
            partitions.iter().map(|learnt| self.under_default_qos(learnt)).collect();
        for qos in self.usable_qos() {
            let open = partitions.iter().zip(&all).filter(|(learnt, _)| allows(learnt, qos));
            let pairs: Vec<_> =
                open.map(|(learnt, plain)| (self.under_qos(learnt, qos), plain)).collect();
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

    fn under_default_qos(&self, learnt: &LearntPartition) -> LearntPartition {
        let association = self.association(&learnt.partition.name);
        let listed = association.map_or(&[][..], |own| &own.qos);
        // Slurm takes the association's default QOS, or else its only one, or else `normal`.
        let only = listed.first().filter(|_| listed.len() == 1);
        let default = association.and_then(|own| own.default_qos.as_ref()).or(only);
        let default = default.map_or("normal", String::as_str);
        match listed.iter().find(|qos| allows(learnt, qos)).filter(|_| !allows(learnt, default)) {
            None => self.under_qos(learnt, default),
            Some(qos) => {
                let mut own = self.under_qos(learnt, qos);
                own.partition.qos = Some(qos.clone());
                own.remarks.insert("qos", format!("guessed: it refuses your default, {default}"));
                own
            }
        }
    }

    fn under_qos(&self, learnt: &LearntPartition, qos: &str) -> LearntPartition {
        let LearntPartition { partition, reported, remarks } = learnt;
        let mut remarks = remarks.clone();
        let of_job = self.qos.get(qos);
        let has_flag = |flag| of_job.is_some_and(|qos| qos.flags.split(',').any(|own| own == flag));
        let mut order = [reported.get("QoS").and_then(|name| self.qos.get(name)), of_job];
        if has_flag("OverPartQOS") {
            order.reverse();
        }
        let association = self.association(&partition.name).map(|own| own.limits);
        let places = order.into_iter().flatten().map(|qos| qos.limits).chain(association);
        let limits = places.filter(|_| self.enforces("limits")).fold(Limits::default(), Limits::or);
        let own_time = partition.max_time.filter(|_| !has_flag("PartitionTimeLimit"));
        let own_nodes = match has_flag("PartitionMaxNodes") {
            true => reported.read("TotalNodes"),
            false => partition.max_nodes,
        };
        let limited = Partition {
            max_time: own_time.into_iter().chain(limits.time).min(),
            max_nodes: own_nodes.into_iter().chain(limits.nodes).min(),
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
        LearntPartition { partition: limited, reported: reported.clone(), remarks }
    }
}

fn allows(learnt: &LearntPartition, qos: &str) -> bool {
    let lists =
        |key| Some(learnt.reported.get(key)?.split(',').any(|own| own == qos || own == "ALL"));
    lists("AllowQos").unwrap_or(lists("DenyQos") != Some(true))
}

#[cfg(test)]
mod tests {
    use super::*;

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
        accounting
            .apply(&[LearntPartition::new(partition, reported)])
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
