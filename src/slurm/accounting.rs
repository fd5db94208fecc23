//! The user's accounts and QOS, and the limits that they put on each partition.

use indexmap::{IndexMap, IndexSet};

use super::{Client, Fields};
use crate::host::Environment;
use crate::shape::TimeLimit;

/// The columns of `Limits::read`, which a QOS and an association share.
const QOS_FORMAT: &str = "format=Name,Flags,MaxWall,MaxTRES,MaxJobsPU,MaxSubmitPU,MaxTRESPU";
const ASSOCIATION_FORMAT: &str =
    "format=Account,Partition,QOS,DefaultQOS,MaxWall,MaxTRES,MaxJobs,MaxSubmit";

/// What Slurm's accounting database holds for this user.
#[derive(Debug, Clone, Default)]
pub struct Accounting {
    pub default_account: Option<String>,
    pub associations: Vec<Association>,
    pub qos: IndexMap<String, Qos>,
    /// The words of `AccountingStorageEnforce`.
    enforced: Vec<String>,
}

/// The user's right to charge an account, perhaps in one partition only.
#[derive(Debug, Clone)]
pub struct Association {
    pub account: String,
    partition: Option<String>,
    qos: Vec<String>,
    default_qos: Option<String>,
    limits: Limits,
}

/// One of Slurm's qualities of service.
#[derive(Debug, Clone)]
pub struct Qos {
    flags: String,
    pub limits: Limits,
}

/// The limits that a QOS, an association or a partition sets.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Limits {
    pub time: Option<TimeLimit>,
    pub nodes: Option<u32>,
    pub gpus: Option<u32>,
    pub running_jobs: Option<u32>,
    pub jobs: Option<u32>,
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

    pub fn read(qos: &str, associations: &str, default_account: &str, enforced: &str) -> Self {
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

    /// The association that a job in `partition` runs under. Without an `account`, it is the default one.
    fn association(&self, partition: &Fields, account: Option<&str>) -> Option<&Association> {
        let account = account.or(self.default_account.as_deref()).unwrap_or_default();
        let name = partition.get("PartitionName");
        let fitting = (self.associations.iter())
            .filter(|own| own.partition.is_none() || own.partition.as_deref() == name);
        fitting
            .min_by_key(|own| (!own.account.eq_ignore_ascii_case(account), own.partition.is_none()))
    }

    /// The QOS of a job that names none, and all those that it could name.
    pub fn qos_in(&self, partition: &Fields, account: Option<&str>) -> (&str, &[String]) {
        let association = self.association(partition, account);
        let listed = association.map_or(&[][..], |own| &own.qos);
        // Slurm takes the association's default QOS, or else its only one, or else `normal`.
        let only = listed.first().filter(|_| listed.len() == 1);
        let default = association.and_then(|own| own.default_qos.as_ref()).or(only);
        (default.map_or("normal", String::as_str), listed)
    }

    /// All the limits of a job in `partition`, those of the partition itself included.
    pub fn limits(&self, partition: &Fields, qos: &str, account: Option<&str>) -> Limits {
        let of_job = self.qos.get(qos);
        let has_flag = |flag| of_job.is_some_and(|qos| qos.flags.split(',').any(|own| own == flag));
        let mut order = [partition.get("QoS").and_then(|name| self.qos.get(name)), of_job];
        if has_flag("OverPartQOS") {
            order.reverse();
        }
        let association = self.association(partition, account).map(|own| own.limits);
        let places = order.into_iter().flatten().map(|qos| qos.limits).chain(association);
        let limits = places.filter(|_| self.enforces("limits")).fold(Limits::default(), Limits::or);
        let own_time = partition.time("MaxTime").filter(|_| !has_flag("PartitionTimeLimit"));
        let own_nodes = partition.read("MaxNodes").filter(|_| !has_flag("PartitionMaxNodes"));
        Limits {
            time: own_time.into_iter().chain(limits.time).min(),
            nodes: [own_nodes, partition.read("TotalNodes"), limits.nodes]
                .into_iter()
                .flatten()
                .min(),
            ..limits
        }
    }
}

impl Fields {
    /// Whether the settings of a cluster make it enforce the limits of QOS and associations.
    pub fn enforces_limits(&self) -> bool {
        let enforced = self.get("AccountingStorageEnforce").unwrap_or_default();
        enforced.split(',').any(|word| word == "limits")
    }

    /// Whether the settings of a cluster name plugins that can refuse a job by rules of their own.
    pub fn filters_submissions(&self) -> bool {
        self.get("JobSubmitPlugins").or(self.get("CliFilterPlugins")).is_some()
    }

    /// Whether a partition takes jobs with `qos`.
    pub fn allows_qos(&self, qos: &str) -> bool {
        let lists = |key| Some(self.get(key)?.split(',').any(|own| own == qos || own == "ALL"));
        lists("AllowQos").unwrap_or(lists("DenyQos") != Some(true))
    }
}
