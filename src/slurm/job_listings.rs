//! Asks `squeue` and `sacct` for every fact of some jobs.
//!
//! `scontrol show job` is of no use here: a name or a comment can imitate any of its lines, and before
//! Slurm 26 it expands the patterns of the output files wrongly.

use jiff::Timestamp;

use super::sampling::SAMPLER_STEP;
use super::{Client, Exit, JobFacts, JobId, JobState, Resources, StepFacts, hostlist};
use crate::diagnostic::Result;
use crate::host::unique_token;
use crate::shape::{Memory, TimeLimit};

const QUEUE_FIELDS: &str = "JobID JobArrayID Name UserName UserID Cluster Account Partition QOS Comment \
    WorkDir State Reason exit_code DerivedEC SubmitTime EligibleTime StartTime EndTime TimeUsed TimeLimit \
    tres-alloc NodeList BatchHost RestartCnt PriorityLong Dependency Reservation Licenses Feature \
    BatchFlag StdOut StdErr Command";
/// The fields that a version of `sacct` lacks are left out of the call.
const ACCOUNT_FIELDS: &str = "JobIDRaw JobID JobName User UID Cluster Account Partition QOS Comment \
    WorkDir State Reason ExitCode DerivedExitCode Submit Eligible Start End ElapsedRaw Timelimit AllocTRES \
    ReqTRES NodeList TotalCPU MaxRSS TRESUsageInTot TRESUsageInMax ConsumedEnergyRaw NNodes NTasks \
    SubmitLine StdOut StdErr Restarts SLUID";

/// The values of one job or step, under the names of their fields.
struct Row<'a> {
    fields: &'a [&'a str],
    values: &'a [&'a str],
}

impl Row<'_> {
    fn get(&self, field: &str) -> Option<&str> {
        let value = self.values[self.fields.iter().position(|it| *it == field)?];
        // Before the first value stand the last row's line break, and any banner of the site's.
        let value = if field == self.fields[0] { value.rsplit('\n').next()? } else { value };
        (!["", "(null)", "N/A", "n/a", "None assigned"].contains(&value)).then_some(value)
    }

    fn text(&self, field: &str) -> String {
        self.get(field).unwrap_or_default().to_owned()
    }

    fn read<T: std::str::FromStr>(&self, field: &str) -> Option<T> {
        self.get(field)?.parse().ok()
    }

    fn moment(&self, field: &str) -> Option<Timestamp> {
        Timestamp::from_second(self.read(field).filter(|second| *second > 0)?).ok()
    }

    fn duration(&self, field: &str) -> Option<TimeLimit> {
        TimeLimit::from_slurm(self.get(field)?)
    }

    /// The backfill scheduler gives a year to a job that has no limit.
    fn time_limit(&self, field: &str) -> Option<TimeLimit> {
        self.duration(field).filter(|limit| limit.seconds() != 365 * 86_400)
    }

    fn exit(&self, field: &str) -> Exit {
        Exit::parse(&self.text(field))
    }
}

/// Names and paths may hold any character, so each value ends with a mark that none of them can know.
fn new_mark() -> String {
    format!("|{}|", unique_token())
}

fn for_each_row(listing: &str, mark: &str, fields: &[&str], mut read: impl FnMut(Row)) {
    let values = Vec::from_iter(listing.split(mark));
    values.chunks_exact(fields.len()).for_each(|values| read(Row { fields, values }));
}

impl Client {
    /// As `ask`, with times as seconds since 1970 and lists of tasks at their full length.
    pub(super) fn ask_in_full(&self, program: &str, arguments: &[&str]) -> Result<String> {
        let command =
            self.command(program).env("SLURM_TIME_FORMAT", "%s").env("SLURM_BITSTR_LEN", "0");
        command.args(self.cluster_option()).args(arguments).read(self.timeout())
    }

    /// The controller's jobs that the option `selection` picks, with those that ended a moment ago.
    pub(super) fn queue_listing(&self, selection: &str) -> Result<Vec<JobFacts>> {
        let mark = new_mark();
        let format =
            Vec::from_iter(QUEUE_FIELDS.split(' ').map(|field| format!("{field}:0{mark}")));
        let arguments = ["-a", "-h", "-t", "all", selection, "-O", &format.join(",")];
        match self.ask_in_full("squeue", &arguments) {
            Err(error) if error.quoted().is_some_and(|it| it.contains("Invalid job id")) => {
                Ok(Vec::new())
            }
            listing => Ok(parse_queue(&listing?, &mark)),
        }
    }

    /// The fields that this `sacct` has, of those that are read. It fails where Slurm keeps no accounts.
    pub(super) fn account_fields(&self) -> Result<Vec<&'static str>> {
        let known = self.command("sacct").arg("--helpformat").read(self.timeout())?;
        let is_known = |field: &&str| known.split_whitespace().any(|it| it == *field);
        Ok(ACCOUNT_FIELDS.split(' ').filter(is_known).collect())
    }

    /// Each attempt of the jobs that the options `selection` pick.
    pub(super) fn account_listing(
        &self,
        fields: &[&str],
        selection: &[&str],
    ) -> Result<Vec<JobFacts>> {
        let mark = new_mark();
        let own = ["-n", "-p", "-D", &format!("--delimiter={mark}"), "-o", &fields.join(",")];
        Ok(parse_accounts(&self.ask_in_full("sacct", &[&own, selection].concat())?, &mark, fields))
    }
}

/// The facts that both commands give under the same names.
fn common_facts(row: &Row) -> JobFacts {
    let state = row.text("State");
    JobFacts {
        cluster: row.text("Cluster"),
        account: row.text("Account"),
        partition: row.text("Partition"),
        qos: row.text("QOS"),
        comment: row.text("Comment"),
        folder: row.text("WorkDir").into(),
        state: JobState::parse(state.split([' ', '+']).next().unwrap_or_default()),
        cancelled_by: state.split_once(" by ").and_then(|(_, uid)| uid.parse().ok()),
        reason: row.text("Reason"),
        nodes: row.text("NodeList"),
        output: row.read("StdOut"),
        error: row.read("StdErr"),
        ..JobFacts::default()
    }
}

pub(super) fn parse_queue(listing: &str, mark: &str) -> Vec<JobFacts> {
    let mut jobs = Vec::new();
    let fields = Vec::from_iter(QUEUE_FIELDS.split(' '));
    for_each_row(listing, mark, &fields, |row| jobs.extend(queued_job(&row)));
    jobs
}

fn queued_job(row: &Row) -> Option<JobFacts> {
    let common = common_facts(row);
    let (is_waiting, start) = (common.state.is_waiting(), row.moment("StartTime"));
    // A job that is cancelled as it waits gets a start time, but no nodes.
    let started = start.filter(|_| !is_waiting && row.get("BatchHost").is_some());
    Some(JobFacts {
        id: JobId::parse(row.get("JobArrayID")?)?,
        number: row.read("JobID")?,
        name: row.text("Name"),
        user: row.text("UserName"),
        uid: row.read("UserID"),
        is_in_queue: true,
        exit: row.exit("exit_code"),
        worst_step: row.exit("DerivedEC"),
        submitted: row.moment("SubmitTime"),
        eligible: row.moment("EligibleTime"),
        started,
        expected_start: start.filter(|_| is_waiting),
        ended: row.moment("EndTime").filter(|_| common.state.has_ended()),
        seconds: started.and(row.duration("TimeUsed")).map(TimeLimit::seconds),
        time_limit: row.time_limit("TimeLimit"),
        resources: Resources(row.text("tres-alloc")),
        first_node: row.read("BatchHost"),
        restarts: row.read("RestartCnt").unwrap_or(0),
        priority: row.read("PriorityLong"),
        dependency: row.text("Dependency"),
        reservation: row.text("Reservation"),
        licences: row.text("Licenses"),
        features: row.text("Feature"),
        is_batch: row.get("BatchFlag") != Some("0"),
        command: row.read("Command"),
        ..common
    })
}

pub(super) fn parse_accounts(listing: &str, mark: &str, fields: &[&str]) -> Vec<JobFacts> {
    let mut jobs: Vec<JobFacts> = Vec::new();
    if fields.is_empty() {
        return jobs;
    }
    for_each_row(listing, mark, fields, |row| match row.text("JobIDRaw").split_once('.') {
        None => jobs.extend(accounted_job(&row)),
        Some((number, step)) => {
            if let Some(job) = jobs.last_mut().filter(|job| number.parse() == Ok(job.number)) {
                if row.get("JobName") == Some(SAMPLER_STEP) {
                    let own = row.get("TotalCPU").and_then(cpu_seconds).unwrap_or(0.0);
                    let rest = job.cpu_seconds.map(|all| ((all - own) * 1e3).round() / 1e3);
                    job.cpu_seconds = rest.filter(|seconds| *seconds > 0.0);
                    return;
                }
                if step == "batch" {
                    job.is_batch = true;
                    job.first_node = row.read("NodeList").or(job.first_node.take());
                }
                job.steps.push(accounted_step(step, &row));
            }
        }
    });
    jobs
}

fn accounted_job(row: &Row) -> Option<JobFacts> {
    let common = common_facts(row);
    let started = row.moment("Start").filter(|_| !common.nodes.is_empty());
    let submit_line: Option<String> = row.read("SubmitLine");
    let program = submit_line.as_ref().and_then(|line| line.split(' ').next()?.rsplit('/').next());
    let (mut exit, worst_step) = (row.exit("ExitCode"), row.exit("DerivedExitCode"));
    // Slurm 22.05 and 24.11 take 128 off a higher status, but not in the worst one of the steps.
    if exit.status > 0 && worst_step.status.checked_sub(128) == Some(exit.status) {
        exit = worst_step;
    }
    Some(JobFacts {
        id: JobId::parse(row.get("JobID")?)?,
        number: row.read("JobIDRaw")?,
        name: row.text("JobName"),
        user: row.text("User"),
        uid: row.read("UID"),
        is_in_accounts: true,
        is_accounted_to_its_end: common.state.has_ended(),
        exit,
        worst_step,
        submitted: row.moment("Submit"),
        eligible: row.moment("Eligible"),
        started,
        ended: row.moment("End"),
        seconds: started.and(row.read("ElapsedRaw")),
        time_limit: row.time_limit("Timelimit"),
        resources: Resources(row.read("AllocTRES").unwrap_or(row.text("ReqTRES"))),
        first_node: hostlist::expand(&common.nodes).ok().and_then(|mut nodes| nodes.next()),
        restarts: row.read("Restarts").unwrap_or(0),
        unique_id: row.read("SLUID"),
        is_batch: !program.is_some_and(|it| [super::SRUN, super::SALLOC].contains(&it)),
        submit_line,
        cpu_seconds: row.get("TotalCPU").and_then(cpu_seconds),
        // Slurm writes 0, or one of the largest numbers, for energy that it has not measured.
        joules: row.read::<i64>("ConsumedEnergyRaw").filter(|it| *it > 0).map(|it| it as f64),
        ..common
    })
}

fn accounted_step(id: &str, row: &Row) -> StepFacts {
    // Without a unit, the figure is in bytes: the step ended before it was sampled.
    let sampled = |text: &str| {
        let has_unit = text.ends_with(|c: char| c.is_ascii_alphabetic());
        text.parse().ok().filter(|memory| has_unit && *memory != Memory::ALL)
    };
    let largest = Resources(row.text("TRESUsageInMax"));
    StepFacts {
        id: id.to_owned(),
        name: row.text("JobName"),
        state: common_facts(row).state,
        exit: row.exit("ExitCode"),
        ended: row.moment("End"),
        largest_task: row.get("MaxRSS").and_then(sampled),
        all_tasks: Resources(row.text("TRESUsageInTot")).get("mem").and_then(sampled),
        nodes: row.read("NNodes"),
        tasks: row.read("NTasks"),
        // A GPU that did nothing cannot be told from one that Slurm could not read.
        gpu_percent: largest
            .get("gres/gpuutil")
            .and_then(|it| it.parse().ok())
            .filter(|it| *it > 0),
        gpu_memory: largest.get("gres/gpumem").and_then(sampled),
    }
}

#[cfg(test)]
impl JobFacts {
    /// The jobs in what `sacct -n -p -o FIELDS` has printed.
    pub fn listed(listing: &str, fields: &str) -> Vec<Self> {
        parse_accounts(listing, "|", &Vec::from_iter(fields.split(',')))
    }
}

/// Reads `MM:SS.mmm` or `[D-]HH:MM:SS`. Slurm prints zero for what it has not measured.
fn cpu_seconds(text: &str) -> Option<f64> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, "0"));
    let seconds = TimeLimit::from_slurm(whole)?.seconds() as f64;
    Some(seconds + format!("0.{fraction}").parse::<f64>().ok()?).filter(|seconds| *seconds > 0.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_may_hold_anything_and_steps_join_their_attempt() {
        let fields = ["JobIDRaw", "JobID", "JobName", "State", "TotalCPU", "MaxRSS", "NodeList"];
        let listing = "Welcome\n8~7_1~a|b\n9|c~CANCELLED by 12~01:02.500~~n[2-3]~\n\
                       8.batch~7_1.batch~batch~CANCELLED~~0~n3~\n8.0~7_1.0~app~FAILED~~2048K~n2~\n";
        let [job] = &parse_accounts(listing, "~", &fields)[..] else { panic!() };
        assert_eq!((job.number, &*job.id.to_string(), &*job.name), (8, "7_1", "a|b\n9|c"));
        assert_eq!((job.cancelled_by, job.cpu_seconds), (Some(12), Some(62.5)));
        assert_eq!(job.first_node.as_deref(), Some("n3"));
        let memory = Vec::from_iter(job.steps.iter().map(|step| step.largest_task));
        assert_eq!(memory, [None, Some(Memory::from_mebibytes(2))]);
    }
}
