//! Jobs that sortie did not submit or did not sample, for a terminal and as JSON.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::{Table, joined, or_dash};
use crate::diagnostic::text::{count, one_line};
use crate::explain::Explanation;
use crate::explain::foreign::{ForeignJob, ForeignState, JobScript, JobUsage, ScriptSource};
use crate::host::secrets;
use crate::record::{Record, Run};
use crate::shape::{Memory, TimeLimit};
use crate::slurm::{Ending, JobFacts, JobStream, local_time};
use crate::usage::{Usage, text::energy};

pub fn job_table(jobs: &[ForeignJob]) -> Table {
    let mut table = Table::new(["JOB ID", "STATE", "NAME", "USER", "MADE", "TIME", "RESULT"]);
    for job in jobs {
        let facts = &job.facts;
        table.row([
            job.id(),
            job.state.to_string(),
            or_dash(Some(&facts.name)),
            or_dash(Some(&facts.user)),
            or_dash(facts.submitted.map(super::short_time)),
            or_dash(facts.seconds.map(TimeLimit::from_seconds)),
            joined(job.reason.iter().chain(job.wait.facts.first()), "; "),
        ]);
        table.highlight(1, job.state.style());
    }
    table
}

fn heading(job: &ForeignJob) -> String {
    let style = job.state.style();
    format!("job {} {style}{}{style:#}", job.id(), job.state)
}

/// One line for each fact that has a value.
fn lines<'a>(facts: impl IntoIterator<Item = (&'a str, Option<String>)>) -> String {
    let line = |(name, value): (&str, Option<String>)| {
        Some(format!("  {name:<10}{}\n", one_line(&value.filter(|it| !it.is_empty())?)))
    };
    facts.into_iter().filter_map(line).collect()
}

pub fn job_details(job: &ForeignJob) -> String {
    let facts = &job.facts;
    let labelled =
        [("partition", &facts.partition), ("account", &facts.account), ("QOS", &facts.qos)];
    let place = labelled.into_iter().filter(|(_, value)| !value.is_empty());
    let identity = lines([
        ("reason", job.reason.clone()),
        ("name", Some(facts.name.clone())),
        ("user", Some(facts.user.clone())),
        ("in", Some(joined(place.map(|(label, value)| format!("{label} {value}")), ", "))),
        ("comment", Some(facts.comment.clone())),
        ("submitted", facts.submitted.map(local_time)),
        ("started", facts.started.map(local_time)),
        ("ended", facts.ended.map(local_time)),
        ("nodes", Some(facts.nodes.clone())),
    ]);
    let folder = lines([("folder", Some(facts.folder.to_string_lossy().into_owned()))]);
    let (wait, usage) = (wait_lines(&job.wait), usage_lines(facts));
    format!("{}\n{identity}{wait}{usage}{folder}{}", heading(job), file_lines(job))
}

/// The text of `explain`.
pub fn job_explanation(job: &ForeignJob, explained: &Explanation) -> String {
    let reason = job.reason.as_ref().map(|reason| format!(": {}", one_line(reason)));
    let has_log = job.logs.iter().any(|log| log.is_readable() && !log.is_another_job_s);
    let found = match explained.render().filter(|_| job.state != ForeignState::Pending) {
        Some(found) if job.state == ForeignState::Completed && !job.has_failure() => {
            format!("\nSlurm counts it as completed, but its output shows this:\n\n{found}\n")
        }
        Some(found) => format!("\n{found}\n"),
        None if job.state == ForeignState::Pending || !has_log => String::new(),
        None => "Its output shows no known cause, and no line that looks like an error.\n".into(),
    };
    let line = job.line_of_script(explained).map(|(number, line)| {
        format!("Line {number} of its script is: {}\n", one_line(&secrets::mask(line)))
    });
    let facts = &job.facts;
    let who = (!facts.user.is_empty()).then(|| format!("{}, of {}", facts.name, facts.user));
    let rest =
        wait_lines(&job.wait) + &lines([("name", who)]) + &usage_lines(facts) + &file_lines(job);
    let gap = if found.starts_with('\n') { "\n" } else { "" };
    format!(
        "{}{}\n{found}{}{gap}{rest}",
        heading(job),
        reason.unwrap_or_default(),
        line.unwrap_or_default()
    )
}

/// What has been found out about a job's wait, and what would help.
pub fn wait_lines(wait: &crate::slurm::Wait) -> String {
    lines(
        wait.facts
            .iter()
            .map(|fact| ("waiting", Some(fact.clone())))
            .chain([("help", wait.help.clone())]),
    )
}

/// What it has used, against what it asked for.
fn usage_lines(job: &JobFacts) -> String {
    let limit = job.time_limit.map(|limit| limit.to_string());
    let time = match (job.seconds.map(TimeLimit::from_seconds), limit) {
        (Some(used), Some(limit)) => Some(format!("{used} of {limit}")),
        (Some(used), None) => Some(format!("{used}, with no limit")),
        (None, limit) => limit.map(|limit| format!("{limit} asked for")),
    };
    let earlier = joined(job.earlier.iter().map(|state| state.name()), ", ");
    let attempt = (job.restarts > 0).then(|| match earlier.is_empty() {
        true => format!("{}, since it was requeued", job.restarts.saturating_add(1)),
        false => format!("{}, after {earlier}", job.restarts.saturating_add(1)),
    });
    let queued = JobUsage::of(job).queue_seconds.map(|it| TimeLimit::from_seconds(it).to_string());
    lines([("attempt", attempt), ("time", time), ("queued", queued)]) + &resource_lines(job)
}

/// What `status` adds to a run without samples.
pub fn accounted_details(job: &JobFacts) -> String {
    format!("\nIt has no samples. Slurm's accounts have this:\n{}", resource_lines(job))
}

fn resource_lines(job: &JobFacts) -> String {
    let (usage, held) = (JobUsage::of(job), &job.resources);
    let granted = if job.started.is_some() { "allocated" } else { "asked for" };
    // Slurm misses the CPU time of the processes that it kills.
    let was_killed = !matches!(job.state.ending(), Some(Ending::Completed | Ending::Failed));
    let cpu = held.cpus().map(|cpus| match usage.cpu_seconds {
        Some(seconds) => {
            let used = match seconds < 10.0 {
                true => format!("{seconds:.2}s"),
                false => TimeLimit::from_seconds(seconds.round() as u64).to_string(),
            };
            let share = usage.cpu_percent.map(|percent| format!("{percent:.0}% of "));
            let least = if was_killed { "at least " } else { "" };
            format!(
                "{least}{used} of CPU time, {}{}",
                share.unwrap_or("on ".into()),
                count(cpus, "CPU")
            )
        }
        None => format!("{} {granted}", count(cpus, "CPU")),
    });
    let nodes =
        held.nodes().filter(|nodes| *nodes > 1).map(|nodes| format!(" on {nodes} nodes together"));
    let memory = match (usage.memory, held.memory()) {
        (Some(used), Some(asked)) => Some(format!("at least {used} of {asked}")),
        (Some(used), None) => Some(format!("at least {used}")),
        (None, asked) => asked.map(|asked| format!("{asked} {granted}")),
    };
    let is_over = job.started.is_some() && job.state.has_ended();
    let gpus = held.gpus().map(|gpus| match usage.task_gpu_percent {
        None if is_over => format!("{gpus}, whose use Slurm has not recorded"),
        _ => gpus.to_string(),
    });
    let gpu_use = usage.task_gpu_percent.map(|percent| {
        format!(
            "{percent}% in the busiest task at its peak; on AMD, that counts occupied compute units"
        )
    });
    let gpu_memory =
        usage.task_gpu_memory.map(|it| format!("at least {it} of GPU memory in the largest task"));
    let energy = job.joules.map(|joules| {
        format!(
            "{} by Slurm's meter, which also counts other jobs on a shared node",
            energy(joules)
        )
    });
    lines([
        ("CPU", cpu),
        ("memory", memory.map(|memory| memory + &nodes.unwrap_or_default())),
        ("GPUs", gpus),
        ("", gpu_use),
        ("", gpu_memory),
        ("energy", energy),
    ])
}

fn file_lines(job: &ForeignJob) -> String {
    let logs = job.logs.iter().filter(|log| log.is_readable()).map(|log| {
        let name = if log.stream == JobStream::Output { "log" } else { "error log" };
        (name, Some(log.path.to_string_lossy().into_owned()))
    });
    let script = [("script", job.script.as_ref().map(script_label))];
    lines(
        logs.chain(script).chain(job.remarks().into_iter().map(|remark| ("caveat", Some(remark)))),
    )
}

fn script_label(script: &JobScript) -> String {
    let file = script.file.as_ref().map(|file| file.display());
    match (&script.source, file, script.is_edited) {
        (ScriptSource::Stored(command), None, _) => format!("`{command}` prints it"),
        (ScriptSource::Stored(_), Some(file), false) => {
            format!("{file}, which is as it was submitted")
        }
        (ScriptSource::Stored(command), Some(file), true) => {
            format!("{file}, which has been edited since; `{command}` prints the submitted one")
        }
        (ScriptSource::File, file, true) => {
            format!("{}, which has been edited since", or_dash(file))
        }
        (ScriptSource::File, file, false) => {
            format!("{}, which may have been edited since", or_dash(file))
        }
    }
}

fn bytes(memory: Option<Memory>) -> Option<u64> {
    memory.map(|it| it.mebibytes() << 20)
}

/// Slurm's own figures, with those that have no like among a run's.
fn used_json(job: &JobFacts, usage: &JobUsage) -> Value {
    json!({
        "seconds": job.seconds,
        "cpu_seconds": usage.cpu_seconds,
        "cpu_percent": usage.cpu_percent,
        "memory": bytes(usage.memory),
        "queue_seconds": usage.queue_seconds,
        "task_gpu_percent": usage.task_gpu_percent,
        "task_gpu_memory": bytes(usage.task_gpu_memory),
    })
}

/// A run without samples, whose `usage` is filled from the accounts of its `job`.
pub fn accounted_json(run: &Run, job: &JobFacts) -> Value {
    let (mut all, usage) = (json!(run.summary()), JobUsage::of(job));
    let queue_seconds = run.usage().0.queue_seconds.or(usage.queue_seconds);
    all["usage"] = json!(Usage { queue_seconds, ..usage.as_of_a_run(job) });
    all["accounted"] = used_json(job, &usage);
    all
}

/// The job with every key of a run, and with `slurm` for what only a foreign job has.
pub fn job_json(job: &ForeignJob, site: Option<&str>) -> Value {
    let (facts, usage) = (&job.facts, JobUsage::of(&job.facts));
    let text = |text: &str| (!text.is_empty()).then(|| text.to_owned());
    let log = |stream| {
        job.logs.iter().find(|log| log.stream == stream).map(|log| log.path.to_string_lossy())
    };
    let script = job.script.as_ref().map(|script| {
        json!({
            "file": script.file.as_ref().map(|file| file.to_string_lossy()),
            "stored": script.source != ScriptSource::File,
            "edited": script.is_edited,
            "text": secrets::mask(&script.text),
        })
    });
    let steps = facts.steps.iter().map(|step| {
        let (state, exit) = (step.state.name(), step.exit);
        json!({ "id": step.id, "name": step.name, "state": state, "status": exit.status, "signal": exit.signal })
    });
    let exit = facts.state.has_ended().then_some(facts.exit).filter(|_| facts.started.is_some());
    let own = json!({
        "id": job.id(),
        "job": facts.name,
        "repeat": 1,
        "state": job.state,
        "reason": job.full_reason(),
        "attempt": facts.restarts.saturating_add(1),
        "scheduler_id": job.id(),
        "dir": facts.folder.to_string_lossy(),
        "site": site,
        "created": facts.submitted,
        "seconds": facts.seconds,
        "peak_memory": usage.largest_task,
        "usage": usage.as_of_a_run(facts),
        "slurm": {
            "state": text(facts.state.name()),
            "user": text(&facts.user),
            "account": text(&facts.account),
            "partition": text(&facts.partition),
            "qos": text(&facts.qos),
            "comment": text(&facts.comment),
            "nodes": text(&facts.nodes),
            "started": facts.started,
            "ended": facts.ended,
            "expected_start": facts.expected_start,
            "status": exit.map(|exit| exit.status),
            "signal": exit.map(|exit| exit.signal),
            "asked": {
                "seconds": facts.time_limit.map(TimeLimit::seconds),
                "nodes": facts.resources.nodes(),
                "cpus": facts.resources.cpus(),
                "gpus": facts.resources.gpus(),
                "memory": bytes(facts.resources.memory()),
            },
            "used": used_json(facts, &usage),
            "steps": Vec::from_iter(steps),
            "waiting": job.wait.facts,
            "help": job.wait.help,
            "log": log(JobStream::Output),
            "error_log": log(JobStream::Error),
            "script": script,
            "caveats": job.remarks(),
        },
    });
    // An empty run has the right empty value for each key that means nothing for this job.
    let mut all = json!(Run { dir: PathBuf::new(), record: Record::default() }.summary());
    if let (Value::Object(all), Value::Object(own)) = (&mut all, own) {
        all.extend(own);
    }
    all
}
