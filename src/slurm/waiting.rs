//! The facts behind the reason for which a job waits: the limit and its value, or the jobs before it.

use std::collections::HashMap;

use indexmap::IndexMap;
use jiff::Timestamp;

use super::reasons::{self, Subject};
use super::{Fields, Inquiry, JobFacts, JobId, JobPart, Resources, SACCTMGR, SCONTROL};
use crate::diagnostic::OkOrLog;
use crate::diagnostic::text::count;
use crate::host::shell::quote;
use crate::shape::{Memory, TimeLimit};

/// Longer lists end with "and more".
const MOST_ITEMS: usize = 6;
/// The most levels of accounts that are searched for a limit.
const DEEPEST_ACCOUNT: usize = 8;
const ABOVE_BY_ITSELF: &str =
    "that is above the limit by itself, so it will not start when other jobs end";
const ASK_FOR_LESS: &str =
    "Cancel it with `scancel {id}` and ask for less, or use another account or QOS.";
/// The words in a reason that name a resource, and how Slurm's lists of resources name that.
const RESOURCES: [(&str, &str); 7] = [
    ("GRES", "gres/"),
    ("Cpu", "cpu"),
    ("CPU", "cpu"),
    ("Mem", "mem"),
    ("Billing", "billing"),
    ("License", "license/"),
    ("Energy", "energy"),
];

/// More about why a job waits than the words for its reason.
#[derive(Debug, Clone, Default)]
pub struct Wait {
    /// Each is a clause, such as "the QOS normal has MaxJobsPU=1".
    pub facts: Vec<String>,
    pub help: Option<String>,
}

/// Looks into why jobs wait. It asks Slurm each question once, however many jobs raise it.
pub struct WaitExaminer<'a> {
    inquiry: &'a mut Inquiry,
    answers: HashMap<Vec<String>, String>,
    jobs_by_user: HashMap<u32, Vec<JobFacts>>,
    awaited: HashMap<JobId, Vec<JobFacts>>,
}

fn list(items: impl IntoIterator<Item = impl ToString>) -> Option<String> {
    let mut items = Vec::from_iter(items.into_iter().take(MOST_ITEMS + 1).map(|it| it.to_string()));
    if let Some(last) = items.get_mut(MOST_ITEMS) {
        *last = "and more".into();
    }
    (!items.is_empty()).then(|| items.join(", "))
}

/// A moment in the user's time zone.
pub fn local_time(time: Timestamp) -> String {
    time.to_zoned_datetime(jiff::tz::TimeZone::system()).strftime("%Y-%m-%d %H:%M:%S").to_string()
}

impl<'a> WaitExaminer<'a> {
    /// `jobs` are all that will be examined.
    pub fn new<'j>(inquiry: &'a mut Inquiry, jobs: impl Iterator<Item = &'j JobFacts>) -> Self {
        let ids = Vec::from_iter(jobs.flat_map(JobFacts::dependencies).map(|(id, _)| id));
        let awaited = ids.iter().cloned().zip(inquiry.jobs(&ids)).collect();
        Self { inquiry, answers: HashMap::new(), jobs_by_user: HashMap::new(), awaited }
    }

    /// For a job above its partition's time limit, Slurm's two schedulers take turns with two reasons.
    pub fn sharpen_reason(&mut self, job: &mut JobFacts) {
        let is_too_short = |(_, own): &(_, Fields)| {
            own.time("MaxTime").is_some_and(|most| job.time_limit > Some(most))
        };
        if job.reason == "PartitionConfig" {
            let partitions = self.own_partitions(job);
            if !partitions.is_empty() && partitions.iter().all(is_too_short) {
                job.reason = "PartitionTimeLimit".into();
            }
        }
    }

    pub fn examine(&mut self, job: &JobFacts) -> Wait {
        let known = reasons::known(&job.reason);
        let subject = known.and_then(|known| known.about).filter(|_| job.is_in_queue);
        let mut facts = match subject {
            Some(Subject::Queue) => vec![self.place_in_queue(job)],
            Some(Subject::Maintenance) => vec![self.maintenance(job)],
            Some(Subject::Begin) => {
                vec![job.eligible.map(|time| format!("it may start from {}", local_time(time)))]
            }
            Some(Subject::Array) => {
                vec![job.id.tasks_at_once().map(|most| format!("the array allows {most} at once"))]
            }
            Some(Subject::Reservation) => vec![self.reservation(job)],
            Some(Subject::Licences) => vec![asks_for(&job.licences)],
            Some(Subject::Features) => vec![asks_for(&job.features), asks_for(&job.resources.0)],
            Some(Subject::PartitionTime) => self.partition_time(job),
            Some(Subject::PartitionSize) => self.partition_size(job),
            Some(Subject::Limit) => self.limit(job),
            Some(Subject::SharedLimit) => {
                [self.limit(job), vec![self.running_beside(job)]].concat()
            }
            Some(Subject::Dependency) | None => Vec::new(),
        };
        facts.extend(self.dependencies(job));
        let start = job.expected_start.filter(|start| Some(*start) != job.eligible);
        facts.push(start.map(|time| format!("Slurm expects to start it at {}", local_time(time))));
        let id = match job.id.part {
            JobPart::Task(_) if subject != Some(Subject::Array) => job.id.to_string(),
            JobPart::Tasks(ref tasks) if subject != Some(Subject::Array) => {
                format!("{}_[{}]", job.id.number, tasks.split('%').next().unwrap_or_default())
            }
            _ => job.id.number.to_string(),
        };
        let facts = Vec::from_iter(facts.into_iter().flatten());
        let is_hopeless = facts.iter().any(|fact| fact == ABOVE_BY_ITSELF);
        let help = known.map(|known| if is_hopeless { ASK_FOR_LESS } else { &known.help });
        Wait { facts, help: help.map(|help| help.replace("{id}", &quote(&id))) }
    }

    /// What `program` prints, which is nothing if it fails.
    fn answer(&mut self, program: &str, arguments: &[&str]) -> &str {
        let call = Vec::from_iter([program].iter().chain(arguments).map(|word| word.to_string()));
        self.answers.entry(call).or_insert_with(|| {
            self.inquiry.client.ask_in_full(program, arguments).ok_or_log().unwrap_or_default()
        })
    }

    fn shown(&mut self, kind: &str) -> Vec<Fields> {
        self.answer(SCONTROL, &["--oneliner", "show", kind]).lines().map(Fields::of_line).collect()
    }

    fn own_partitions(&mut self, job: &JobFacts) -> Vec<(String, Fields)> {
        let lines = self.answer(SCONTROL, &["--all", "--oneliner", "show", "partition"]).lines();
        let named =
            lines.map(Fields::of_line).filter_map(|it| Some((it.read("PartitionName")?, it)));
        named
            .filter(|(name, _): &(String, _)| job.partition.split(',').any(|it| it == name))
            .collect()
    }

    fn jobs_of_user(&mut self, job: &JobFacts) -> &[JobFacts] {
        let Some(uid) = job.uid else { return &[] };
        self.jobs_by_user.entry(uid).or_insert_with(|| self.inquiry.jobs_of_user(uid, None))
    }

    fn place_in_queue(&mut self, job: &JobFacts) -> Option<String> {
        let (own, partition) = (job.priority?, format!("--partition={}", job.partition));
        let listing =
            self.answer("squeue", &["-a", "-h", "-t", "PD", &partition, "-o", "%Q %A %r"]);
        let is_ahead = |line: &&str| {
            let mut words = line.splitn(3, ' ');
            let (priority, number) = (words.next().and_then(|it| it.parse().ok()), words.next());
            let is_older =
                number.and_then(|it| it.parse().ok()).is_some_and(|it: u32| it < job.number);
            // A job that waits for anything but its turn is in nobody's way.
            let known = words.next().and_then(reasons::known);
            known.is_some_and(|it| it.about == Some(Subject::Queue))
                && (priority > Some(own) || (priority == Some(own) && is_older))
        };
        let ahead = listing.lines().filter(is_ahead).count();
        (ahead > 0)
            .then(|| format!("it stands behind {} in {}", count(ahead, "job"), job.partition))
    }

    fn maintenance(&mut self, job: &JobFacts) -> Option<String> {
        let reservations = self.shown("reservation");
        let periods = reservations
            .iter()
            .filter_map(|it| it.get("Flags")?.contains("MAINT").then(|| period(it)).flatten());
        let (start, end) = periods.filter(|(_, end)| *end > Timestamp::now()).min()?;
        let left = start.duration_since(Timestamp::now()).as_secs().max(0) as u64;
        if job.time_limit.is_some_and(|limit| limit.seconds() < left) {
            return None;
        }
        let fits =
            (left >= 120).then(|| format!(", so at most {} minutes fit before it", left / 60 - 1));
        let (start, end) = (local_time(start), local_time(end));
        Some(format!("a maintenance lasts from {start} to {end}{}", fits.unwrap_or_default()))
    }

    fn reservation(&mut self, job: &JobFacts) -> Option<String> {
        let all = self.shown("reservation");
        let own = all.iter().find(|it| it.get("ReservationName") == Some(&job.reservation))?;
        let (start, end) = period(own).map(|(start, end)| (local_time(start), local_time(end)))?;
        Some(format!("the reservation {} lasts from {start} to {end}", job.reservation))
    }

    fn partition_time(&mut self, job: &JobFacts) -> Vec<Option<String>> {
        let allows = |(name, own): (String, Fields)| {
            Some(format!("the partition {name} allows {}", own.time("MaxTime")?))
        };
        let mut facts = Vec::from_iter(self.own_partitions(job).into_iter().map(allows));
        facts.push(job.time_limit.and_then(|time| asks_for(&time.to_string())));
        let others = self.shown("partition");
        let longer = others.iter().filter(|it| {
            let is_enough = |most| job.time_limit.is_some_and(|time: TimeLimit| time <= most);
            it.get("State") == Some("UP") && it.time("MaxTime").is_none_or(is_enough)
        });
        let longer = list(longer.filter_map(|it| it.get("PartitionName")));
        facts.push(longer.map(|names| format!("that much time is allowed in {names}")));
        facts
    }

    fn partition_size(&mut self, job: &JobFacts) -> Vec<Option<String>> {
        let keys =
            "MinNodes MaxNodes TotalNodes TotalCPUs MaxCPUsPerNode MaxMemPerNode MaxMemPerCPU";
        let has = |(name, own): (String, Fields)| {
            let set = keys.split(' ').filter_map(|key| {
                Some(format!("{key}={}", own.get(key).filter(|value| *value != "0")?))
            });
            Some(format!("the partition {name} has {}", list(set)?))
        };
        self.own_partitions(job).into_iter().map(has).chain([asks_for(&job.resources.0)]).collect()
    }

    fn limit(&mut self, job: &JobFacts) -> Vec<Option<String>> {
        let Some(column) = reasons::limit_column(&job.reason) else { return Vec::new() };
        let mut limits = match job.reason.starts_with("Assoc") {
            true => self.association_limits(job, column),
            false => self.qos_limits(job, column),
        };
        let (is_list, is_time) =
            (column.contains("TRES"), column.contains("Wall") || column.contains("Mins"));
        for (_, value) in limits.iter_mut().filter(|_| is_list) {
            *value = concerned(value, &job.reason);
        }
        limits.retain(|(_, value)| !value.is_empty());
        // A limit on single jobs is inherited, and only the nearest one counts.
        limits.truncate(if column.starts_with("Grp") { MOST_ITEMS } else { 1 });
        let resources =
            is_list.then(|| concerned(&job.resources.0, &job.reason)).filter(|it| !it.is_empty());
        let time = job.time_limit.filter(|_| is_time).map(|limit| limit.to_string());
        let asked = asks_for(&Vec::from_iter(resources.into_iter().chain(time)).join(" for "));
        let is_shared = ["GrpTRES", "MaxTRESPU", "MaxTRESPA"].contains(&column);
        let never = is_shared && limits.iter().any(|(_, value)| exceeds(&job.resources, value));
        let in_words = |(holder, value)| Some(format!("{holder} has the limit {column}={value}"));
        limits
            .into_iter()
            .map(in_words)
            .chain([asked, never.then(|| ABOVE_BY_ITSELF.into())])
            .collect()
    }

    /// The partition's QOS and the job's own, in the order in which they count, each with its value.
    fn qos_limits(&mut self, job: &JobFacts, column: &str) -> Vec<(String, String)> {
        let partitions = self.own_partitions(job);
        let mut names = Vec::from_iter(partitions.iter().filter_map(|(_, it)| it.get("QoS")));
        names.push(&job.qos);
        names.dedup();
        let format = format!("format=Name,Flags,{column}");
        let table = self.answer(SACCTMGR, &["-n", "-P", "show", "qos", &format]);
        let row = |name: &str| {
            table.lines().find_map(|row| row.strip_prefix(name)?.strip_prefix('|')?.split_once('|'))
        };
        if row(&job.qos).is_some_and(|(flags, _)| flags.contains("OverPartQOS")) {
            names.reverse();
        }
        let limit = |name| Some((format!("the QOS {name}"), row(name)?.1.to_owned()));
        names.into_iter().filter_map(limit).collect()
    }

    /// The user's association and then each account above it, each with its value.
    fn association_limits(&mut self, job: &JobFacts, column: &str) -> Vec<(String, String)> {
        let (mut limits, mut account) = (Vec::new(), job.account.clone());
        let format = format!("format=User,Partition,ParentName,{column}");
        let cluster = format!("cluster={}", job.cluster);
        for _ in 0..DEEPEST_ACCOUNT {
            let words = [
                "-n",
                "-P",
                "show",
                "associations",
                &cluster,
                &format!("account={account}"),
                &format,
            ];
            let table = self.answer(SACCTMGR, &words);
            let rows = Vec::from_iter(table.lines().map(|row| Vec::from_iter(row.split('|'))));
            let of = |user: &str, partition: &str| {
                rows.iter().find(|row| row.len() == 4 && row[..2] == [user, partition])
            };
            let of_user = of(&job.user, &job.partition).or(of(&job.user, ""));
            if let Some(row) = of_user.filter(|_| account == job.account) {
                limits.push((
                    format!("the user {} in the account {account}", job.user),
                    row[3].into(),
                ));
            }
            let Some(row) = of("", "") else { break };
            limits.push((format!("the account {account}"), row[3].to_owned()));
            account = row[2].to_owned();
            if account.is_empty() {
                break;
            }
        }
        limits
    }

    fn running_beside(&mut self, job: &JobFacts) -> Option<String> {
        let by_partition = self.own_partitions(job).iter().any(|(_, it)| it.get("QoS").is_some());
        let shares_limit = |other: &&JobFacts| match job.reason.contains("Assoc") {
            true => other.account == job.account,
            false => other.qos == job.qos || (by_partition && other.partition == job.partition),
        };
        let running = self.jobs_of_user(job).iter().filter(|other| other.state.is_running());
        let ids = list(running.filter(shares_limit).map(|other| &other.id))?;
        Some(format!("{} has these jobs running: {ids}", job.user))
    }

    fn dependencies(&mut self, job: &JobFacts) -> Vec<Option<String>> {
        let in_words = |(id, condition): (JobId, &str)| {
            let mut by_state: IndexMap<&str, Vec<&JobId>> = IndexMap::new();
            let jobs = self.awaited.get(&id).map_or(&[][..], Vec::as_slice);
            jobs.iter().for_each(|it| by_state.entry(it.state.name()).or_default().push(&it.id));
            let parts = by_state
                .iter()
                .filter_map(|(state, ids)| Some(format!("{state} ({})", list(ids)?)));
            let state = match jobs {
                [] => "Slurm no longer knows that job".into(),
                [only] if only.state.is_waiting() => {
                    format!("that job is {} ({})", only.state.name(), only.reason)
                }
                [only] => format!("that job's state is {}", only.state.name()),
                _ => format!("that job's parts are {}", Vec::from_iter(parts).join(", ")),
            };
            Some(format!("it needs job {id} to {condition}, and {state}"))
        };
        let mut facts =
            Vec::from_iter(job.dependencies().into_iter().take(MOST_ITEMS).map(in_words));
        let more = job.dependencies().len().saturating_sub(MOST_ITEMS);
        facts.push((more > 0).then(|| format!("it depends on {}", count(more, "more job"))));
        if job.is_singleton() {
            let is_before = |other: &&JobFacts| {
                other.name == job.name && !other.state.has_ended() && other.number < job.number
            };
            let ids = list(self.jobs_of_user(job).iter().filter(is_before).map(|it| &it.id));
            facts.push(
                ids.map(|ids| format!("it needs the earlier jobs of its name to end: {ids}")),
            );
        }
        facts
    }
}

/// Whether `asked` holds more of any resource than the list `limits` allows.
fn exceeds(asked: &Resources, limits: &str) -> bool {
    limits.split(',').filter_map(|item| item.split_once('=')).any(|(name, most)| {
        let amount = |text: &str| match name {
            "mem" => text.parse().ok().map(Memory::mebibytes),
            _ => text.parse().ok(),
        };
        asked.get(name).and_then(amount).zip(amount(most)).is_some_and(|(own, most)| own > most)
    })
}

fn asks_for(what: &str) -> Option<String> {
    (!what.is_empty()).then(|| format!("it asks for {what}"))
}

fn period(reservation: &Fields) -> Option<(Timestamp, Timestamp)> {
    let moment = |key| Timestamp::from_second(reservation.read(key)?).ok();
    moment("StartTime").zip(moment("EndTime"))
}

/// The items of a list of resources that `reason` is about.
fn concerned(resources: &str, reason: &str) -> String {
    let named = RESOURCES.iter().find(|(word, _)| reason.contains(word)).map(|(_, name)| *name);
    let start =
        named.unwrap_or(if reason.replace("PerNode", "").contains("Node") { "node" } else { "" });
    Vec::from_iter(resources.split(',').filter(|item| item.starts_with(start))).join(",")
}
