//! Derives a run's outcome: gathers the evidence from its folder, has it judged, and adds time and cost.

use super::verdict::Evidence;
use super::{Attempt, Ending, Events, Outcome, Record, Run, RunState};
use crate::shape::{Cost, Memory, Request};
use crate::slurm::{SRUN, SampledMemory};
use crate::usage::Usage;

/// What the scheduler says of a run's job.
#[derive(Debug, Clone, PartialEq)]
pub enum JobStatus {
    Waiting(String),
    Running,
    Ended {
        ending: Ending,
        seconds: Option<u64>,
        peak_memory: Option<SampledMemory>,
    },
    /// The scheduler does not know the job. The text is the run's reason if its files tell nothing either.
    Gone(String),
    /// The scheduler did not answer.
    Unknown(String),
}

/// Each step starts as sortie's own `bind` or `where`, and Slurm may have looked only then. A sample
/// that is no larger than this may be of those, or of the script with its monitor and srun.
const OWN_MEMORY: Memory = Memory::from_mebibytes(64);

const ENDED_WITHOUT_EVENTS: &str =
    "the job has ended, but its events do not say how; the disk or quota may have been full";

const ENDED_WITHOUT_MONITOR: &str = "the job has ended, but sortie's monitor has recorded nothing; the node may not see the store or the run's folder, or the disk or quota may have been full";

impl Run {
    /// The outcome of this run alone. `events` must have been read after the scheduler was asked.
    pub fn judge(
        &self,
        scheduler_id: Option<String>,
        status: &JobStatus,
        events: &Events,
    ) -> Outcome {
        let attempt = events.attempts.last();
        let outcome = Outcome {
            scheduler_id,
            attempt: events.started().max(1),
            went_on: attempt.filter(|_| self.record.continuation.is_some()).map(Attempt::went_on),
            host: attempt.map(|attempt| attempt.host.clone()),
            placement: attempt.and_then(|_| self.placement()),
            awaited_inputs: attempt.map(|it| it.awaited_inputs.clone()).unwrap_or_default(),
            seen: attempt.and_then(|it| Some(Box::new(it.script.as_ref()?.seen.clone()))),
            events_read: events.length,
            resumes: events.earlier.jobs.len(),
            ..Outcome::default()
        };
        match status {
            JobStatus::Waiting(reason) => Outcome { reason: Some(reason.clone()), ..outcome },
            JobStatus::Running => Outcome { state: RunState::Running, ..outcome },
            JobStatus::Unknown(why) => {
                let state = if attempt.is_some() { RunState::Running } else { RunState::Pending };
                Outcome { state, reason: Some(why.clone()), ..outcome }
            }
            JobStatus::Gone(why) => self.conclude(outcome, self.evidence(None, why, events)),
            JobStatus::Ended { ending, seconds, peak_memory } => {
                // A job that was killed for its memory has used more than any sample shows.
                let sampled = peak_memory.filter(|_| !ending.is_out_of_memory());
                let peak_memory = sampled.and_then(|it| program_memory(&self.record, it));
                let outcome = Outcome { seconds: *seconds, peak_memory, ..outcome };
                let is_unmonitored = self.record.script.is_some() && events.attempts.is_empty();
                let why = if is_unmonitored { ENDED_WITHOUT_MONITOR } else { ENDED_WITHOUT_EVENTS };
                self.conclude(outcome, self.evidence(Some(ending), why, events))
            }
        }
    }

    /// Whether nothing is wrong with its last attempt, other than that it is short of its goal.
    pub fn is_only_short(&self, events: &Events) -> bool {
        let evidence = self.evidence(None, "", events);
        evidence.files.lasting.is_none()
            && evidence.script_verdict().is_none_or(|it| it.state == RunState::Passed)
    }

    /// Reads all that the verdict needs from the run's folder.
    fn evidence<'a>(
        &'a self,
        ending: Option<&'a Ending>,
        reason_if_lost: &'a str,
        events: &'a Events,
    ) -> Evidence<'a> {
        let files = self.read_metrics(events);
        let has_folder = self.dir.exists();
        Evidence { record: &self.record, ending, reason_if_lost, events, files, has_folder }
    }

    /// Completes the `outcome` of a job that has left the queue.
    fn conclude(&self, outcome: Outcome, evidence: Evidence) -> Outcome {
        let (verdict, events) = (evidence.verdict(), evidence.events);
        let finished = events.attempts.last().filter(|attempt| attempt.finished);
        let (seconds, cost) = spent(&self.record, outcome.seconds, events);
        let outcome = Outcome {
            state: verdict.state,
            reason: verdict.reason.clone(),
            awaits_files: outcome.scheduler_id.is_some() && evidence.may_lack_files(&verdict),
            alone: Some(verdict),
            metrics: evidence.files.values,
            command_seconds: finished
                .map(|it| it.command_time.end.saturating_sub(it.command_time.start)),
            seconds,
            cost,
            ..outcome
        };
        let (usage, findings) = self.judge_usage(&outcome, events);
        let usage = (usage != Usage::default()).then(|| usage.into());
        Outcome { usage, findings, ..outcome }
    }
}

/// The memory of the program's largest rank, if the samples tell it.
fn program_memory(record: &Record, sampled: SampledMemory) -> Option<Memory> {
    let is_srun = record.launcher.first().is_some_and(|launcher| launcher.ends_with(SRUN));
    let largest = match is_srun && !record.launches_itself {
        true => sampled.launched,
        // Under mpiexec, Slurm takes all the ranks of a node for one task.
        false if record.request.ranks_per_node > 1 && !record.launches_itself => None,
        false => sampled.launched.max(sampled.script),
    };
    largest.filter(|memory| *memory > OWN_MEMORY)
}

/// The seconds of each attempt. For the last one, the scheduler's figure `reported` goes before the events.
fn seconds_of_each(reported: Option<u64>, events: &Events) -> Vec<u64> {
    let lasted = |attempt: &Attempt| attempt.time.end.saturating_sub(attempt.time.start);
    let last = events.attempts.last();
    // Slurm forgets the time of an attempt as it requeues the job.
    let is_over = last.is_some_and(|it| it.is_short || it.was_being_ended() || it.warned);
    let reported = reported.filter(|seconds| *seconds > 0 || !is_over);
    let mut all = Vec::from_iter(events.all_attempts().map(lasted));
    all.truncate(all.len() - usize::from(last.is_some()));
    all.extend(reported.or(last.map(lasted)));
    all
}

/// The time of all attempts, and their cost, each at the price of its own request.
pub(super) fn spent(
    record: &Record,
    reported: Option<u64>,
    events: &Events,
) -> (Option<u64>, Option<Cost>) {
    let all = seconds_of_each(reported, events);
    let costs =
        (1..).zip(&all).map(|(attempt, seconds)| cost(record.request_of(attempt), *seconds));
    let sum = |sum: Option<Cost>, more: Option<Cost>| {
        let (sum, more) = sum.zip(more).filter(|(sum, more)| sum.unit == more.unit)?;
        Some(Cost { amount: sum.amount + more.amount, ..sum })
    };
    (all.iter().copied().reduce(u64::saturating_add), costs.reduce(sum).flatten())
}

/// The cost of `seconds`, as a share of what the whole time limit would cost.
fn cost(request: &Request, seconds: u64) -> Option<Cost> {
    let (most, limit) = (request.cost.as_ref()?, request.time?.minutes().max(1) * 60);
    Some(Cost { amount: most.amount * seconds as f64 / limit as f64, unit: most.unit.clone() })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::names;

    #[test]
    fn each_attempt_costs_what_its_own_request_does() {
        let request = |amount, unit: &str| Request {
            time: Some(crate::shape::TimeLimit::from_seconds(600)),
            cost: Some(Cost { amount, unit: unit.into() }),
            ..Request::default()
        };
        let mut record = Record { request: request(6.0, "hours"), ..Record::default() };
        record.earlier_terms.push(record.terms(1));
        record.request = request(60.0, "hours");
        let events =
            "0 7 0 0 started n\n100 7 0 0 exited 1\n100 - 0 0 resumed 7\n200 8 0 0 started n\n";
        let events = Events::parse(events.as_bytes());
        let cost = Cost { amount: 1.0 + 5.0, unit: "hours".into() };
        assert_eq!(spent(&record, Some(50), &events), (Some(150), Some(cost)));
        record.request = request(60.0, "GPU-hours");
        assert_eq!(spent(&record, Some(50), &events), (Some(150), None));
    }

    #[test]
    fn a_run_whose_events_cannot_be_read_never_passes() {
        let folder = tempfile::tempdir().unwrap();
        let run = Run { dir: folder.path().to_owned(), record: Default::default() };
        let file = run.dir.join(names::EVENTS);
        let clean =
            ["started n1", "stage command", "finished", "exited 0", "slurm RUNNING None N/A"];
        std::fs::write(&file, clean.map(|event| format!("1 7 0 0 {event}\n")).concat()).unwrap();
        std::fs::write(run.output(), "").unwrap();
        let completed =
            JobStatus::Ended { ending: Ending::Completed, seconds: None, peak_memory: None };
        let statuses = [completed, JobStatus::Gone(String::new())];
        let states =
            || statuses.each_ref().map(|it| run.judge(None, it, &Events::read(&run.dir)).state);
        assert_eq!(states(), [RunState::Passed; 2]);
        // The same events, in a file that is above the limit.
        std::fs::File::options().write(true).open(&file).unwrap().set_len(1 << 30).unwrap();
        assert_eq!(states(), [RunState::Lost; 2]);
        std::fs::remove_file(&file).unwrap();
        std::fs::create_dir(&file).unwrap();
        assert_eq!(states(), [RunState::Lost; 2]);
    }
}
