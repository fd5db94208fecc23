//! Brings the records of runs up to date.

use crate::diagnostic::OkOrLog;
use crate::host::Environment;
use crate::record::{Events, JobStatus, Outcome, Run, RunState, Verdict, compare_siblings};
use crate::shape::JobHost;
use crate::site::{Config, Validation};

/// Asks each scheduler once, and only when a run may have changed. `runs` must hold whole sweeps.
pub fn refresh(runs: &mut [Run], environment: &Environment) {
    let open = Vec::from_iter((0..runs.len()).filter(|index| runs[*index].may_have_changed()));
    for host in [JobHost::Local, JobHost::Allocation, JobHost::Batch] {
        let chosen: Vec<usize> =
            open.iter().copied().filter(|index| runs[*index].record.scheduler == host).collect();
        if chosen.is_empty() {
            continue;
        }
        let resumes: Vec<usize> =
            chosen.iter().map(|index| Events::read(&runs[*index].dir).earlier.jobs.len()).collect();
        let jobs = super::submissions_of(chosen.iter().map(|index| &runs[*index]));
        let statuses = super::status(host, &jobs, environment);
        for ((index, resumes), (id, status)) in chosen.into_iter().zip(resumes).zip(statuses) {
            let events = Events::read(&runs[index].dir).of_job(id.as_deref());
            // A run that was resumed meanwhile has another job than the one that was asked about.
            if events.earlier.jobs.len() == resumes {
                apply(&mut runs[index], id, &status, &events);
            }
        }
    }
    compare_siblings(runs);
    open.iter().for_each(|index| note_site_as_validated(&runs[*index], environment));
    open.into_iter().for_each(|index| name_failed_dependency(&mut runs[index]));
}

/// A run that passes on a site's own cluster shows that its profile works.
fn note_site_as_validated(Run { record, .. }: &Run, environment: &Environment) {
    if record.outcome.state == RunState::Passed
        && record.site_recognised
        && record.script.is_none()
        && record.scheduler.is_under_slurm()
    {
        let (run, project) = (record.id.clone(), record.project.clone());
        let validation = Validation { date: record.created, run, project };
        // A full disk must not spoil a verdict, and the next run that passes tries again.
        let config = Config::load(environment);
        config.and_then(|config| validation.note(&record.site, &config)).ok_or_log();
    }
}

fn apply(run: &mut Run, id: Option<String>, status: &JobStatus, events: &Events) {
    let before = &run.record.outcome;
    // Only a new attempt reopens a verdict, not a person who reruns `job.sh` in the folder.
    let is_same_job = before.resumes == events.earlier.jobs.len();
    if let Some(verdict) = before.alone.as_ref().filter(|_| is_same_job) {
        let is_requeued = run.record.scheduler.is_batch() && events.started() > before.attempt;
        let has_late_notes = before.awaits_files && !events.attempts.is_empty();
        let has_new_evidence = (verdict.state == RunState::Lost || has_late_notes)
            && !matches!(status, JobStatus::Unknown(_));
        if !is_requeued && !has_new_evidence {
            return run.update(Outcome { events_read: events.length, ..before.clone() });
        }
    }
    if let Some(loaded) = events.attempts.last().and_then(|attempt| attempt.modules.as_ref()) {
        run.record.take_modules(loaded);
    }
    if let Some(report) = events.attempts.last().and_then(|attempt| attempt.script.as_ref()) {
        run.record.take_report(report);
    }
    let mut outcome = run.judge(id, status, events);
    if outcome.state == RunState::Passed && run.record.compares_with_siblings() {
        outcome.state = RunState::Running;
    }
    run.update(outcome);
}

/// Slurm says only that it cancelled a job whose dependency failed, and later not even that.
fn name_failed_dependency(run: &mut Run) {
    let outcome = &run.record.outcome;
    if !matches!(outcome.state, RunState::Cancelled | RunState::Lost) || outcome.host.is_some() {
        return;
    }
    let mut earlier = run.record.dependencies.iter().filter_map(|dir| Run::open(dir).ok_or_log());
    let has_failed = |it: &Run| matches!(it.state(), RunState::Failed | RunState::Cancelled);
    if let Some(failed) = earlier.find(has_failed) {
        let verdict = Verdict::new(RunState::Cancelled, failed.as_unmet_dependency());
        let (state, reason) = (verdict.state, verdict.reason.clone());
        run.update(Outcome { state, reason, alone: Some(verdict), ..outcome.clone() });
    }
}
