//! Says in one clause why a foreign job stands as it does.

use super::ForeignState;
use crate::diagnostic::text::count;
use crate::host::user_name;
use crate::slurm::{Ending, Exit, JobFacts, StepFacts, in_plain_words};

const SIGKILL: u32 = libc::SIGKILL as u32;
const SIGTERM: u32 = libc::SIGTERM as u32;

pub fn reason(job: &JobFacts, state: ForeignState) -> Option<String> {
    let Some(ending) = job.state.ending() else {
        return match state {
            ForeignState::Lost => Some(format!(
                "the accounts list it as {}, but the controller has forgotten it or hides it from you",
                job.state.name()
            )),
            ForeignState::Pending if job.is_in_queue => Some(in_plain_words(&job.reason)),
            ForeignState::Pending => Some("only the controller knows why it waits".into()),
            _ if job.state.is_running() => failed_step(job).map(|step| format!("so far, {step}")),
            _ => Some(job.state.in_plain_words()),
        };
    };
    let step = failed_step(job);
    let after_step = |end: String| match &step {
        Some(step) => format!("{end}, after {step}"),
        None => end,
    };
    Some(match ending {
        Ending::Completed => format!("its script ended well, but {}", step?),
        Ending::Failed if job.exit.could_not_open_output() => {
            "it could not be started: Slurm could not open its output or input file".into()
        }
        Ending::Failed if job.exit.is_failure() => {
            let subject = if job.is_batch { "its script" } else { "its command" };
            after_step(format!("{subject} {}", exit_in_words(job.exit)))
        }
        Ending::Failed if job.started.is_none() && job.reason != "None" => {
            format!("it never started: {}", in_plain_words(&job.reason))
        }
        Ending::Failed => after_step("Slurm counts it as failed, and gives no exit status".into()),
        Ending::Cancelled => {
            let by = job.cancelled_by.map(|uid| match user_name(uid) {
                _ if Some(uid) == job.uid => format!(" by its owner, {}", job.user),
                _ if uid == 0 => " by root: an administrator, or Slurm itself".into(),
                Some(name) => format!(" by {name}"),
                None => format!(" by the user with the id {uid}"),
            });
            let when = match job.started {
                None if job.reason.starts_with("Dependency") => ", as it waited for another job",
                None => ", before it started",
                Some(_) => "",
            };
            after_step(format!("it was cancelled{}{when}", by.unwrap_or_default()))
        }
        Ending::TimeLimit => after_step(match job.time_limit {
            Some(limit) => format!("it reached its time limit of {limit}"),
            None => "it reached its time limit".into(),
        }),
        Ending::OutOfMemory | Ending::StepOutOfMemory(_) => match job.resources.memory() {
            Some(memory) => format!("it ran out of memory, of which it had {memory}"),
            None => "it ran out of memory".into(),
        },
        Ending::Preempted => "it was preempted by a job of higher priority".into(),
        Ending::NodeFailure => format!("one of its nodes failed; it ran on {}", job.nodes),
        Ending::Other(_) => job.state.in_plain_words(),
    })
}

/// The launches that failed by themselves, and were not just stopped with the job.
pub fn failed_steps(job: &JobFacts) -> impl Iterator<Item = &StepFacts> {
    job.steps.iter().filter(|step| {
        let is_last = job.ended.is_some() && step.ended >= job.ended;
        let was_stopped = match step.state.ending() {
            Some(Ending::Cancelled) => is_last && [0, SIGKILL, SIGTERM].contains(&step.exit.signal),
            _ => false,
        };
        let has_failed = step.state.ending().is_some_and(|ending| ending != Ending::Completed);
        step.is_launch() && has_failed && !was_stopped
    })
}

fn failed_step(job: &JobFacts) -> Option<String> {
    let mut failed = failed_steps(job);
    let Some(step) = failed.next() else {
        // Without accounts, the controller still knows the worst end of a step.
        let worst = job.worst_step;
        let is_own = ![SIGKILL, SIGTERM].contains(&worst.signal) && worst.is_failure();
        let is_told = job.steps.iter().any(|step| step.is_launch() && step.state.has_ended());
        return (is_own && !is_told).then(|| format!("a step {}", exit_in_words(worst)));
    };
    let how = match step.state.ending() {
        Some(Ending::OutOfMemory) => "ran out of memory".into(),
        Some(Ending::TimeLimit) => "reached its time limit".into(),
        Some(Ending::NodeFailure) => "lost a node".into(),
        _ if step.exit.is_failure() => exit_in_words(step.exit),
        _ => "was cancelled".into(),
    };
    let others = Some(failed.count()).filter(|others| *others > 0);
    let others = others.map(|others| format!(", and {} failed too", count(others, "later step")));
    Some(format!("step {} ({}) {how}{}", step.id, step.name, others.unwrap_or_default()))
}

fn exit_in_words(exit: Exit) -> String {
    let name = |signal: u32| signal_hook::low_level::signal_name(signal.try_into().ok()?);
    match exit {
        // Slurm reports a step that is killed for its memory with this number.
        Exit { signal: 125, .. } => "ran out of memory".into(),
        Exit { status: 126, .. } => {
            "failed with exit status 126 (a program cannot be executed)".into()
        }
        Exit { status: 127, .. } => {
            "failed with exit status 127 (a program or a library was not found)".into()
        }
        Exit { signal: 0, status } => match status.checked_sub(128).and_then(name) {
            Some(name) => format!("failed with exit status {status} ({name})"),
            None => format!("failed with exit status {status}"),
        },
        Exit { signal, .. } => {
            format!(
                "was killed by {}",
                name(signal).map_or(format!("signal {signal}"), String::from)
            )
        }
    }
}
