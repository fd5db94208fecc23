//! Brings the records of runs up to date.

use super::scheduler;
use crate::host::Environment;
use crate::record::{Events, Outcome, Run, SchedulerChoice, Sighting, State, settle_siblings};

/// Asks each scheduler once, and only when a run may have changed. `runs` must hold whole batches.
pub fn refresh(runs: &mut [Run], environment: &Environment) {
    let open: Vec<usize> =
        (0..runs.len()).filter(|index| runs[*index].may_have_changed()).collect();
    for choice in [SchedulerChoice::Local, SchedulerChoice::Allocation, SchedulerChoice::Slurm] {
        let chosen: Vec<usize> =
            open.iter().copied().filter(|index| runs[*index].record.scheduler == choice).collect();
        if chosen.is_empty() {
            continue;
        }
        let sightings = scheduler(choice, environment)
            .sight(&chosen.iter().map(|index| &runs[*index]).collect::<Vec<_>>());
        for (index, (id, sighting)) in chosen.into_iter().zip(sightings) {
            apply(&mut runs[index], id, &sighting);
        }
    }
    settle_siblings(runs);
}

fn apply(run: &mut Run, id: Option<String>, sighting: &Sighting) {
    let events = Events::read(&run.dir).of_job(id.as_deref());
    let before = &run.record.outcome;
    // Only a new attempt reopens a verdict, not a person who reruns `job.sh` in the folder.
    if let Some(verdict) = &before.alone {
        let is_requeued = run.record.scheduler == SchedulerChoice::Slurm
            && events.attempts.len() as u32 > before.attempt;
        let has_news = verdict.state == State::Lost && !matches!(sighting, Sighting::Unknown(_));
        if !is_requeued && !has_news {
            return run.update(Outcome { events_read: events.length, ..before.clone() });
        }
    }
    let mut outcome = run.judge(id, sighting, &events);
    if outcome.state == State::Passed && run.compares_with_siblings() {
        outcome.state = State::Running;
    }
    run.update(outcome);
}
