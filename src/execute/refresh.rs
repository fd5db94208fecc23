//! Brings the records of runs up to date.

use std::path::PathBuf;

use indexmap::IndexSet;

use super::Submission;
use crate::diagnostic::OkOrLog;
use crate::host::Environment;
use crate::record::{
    Events, JobStatus, Outcome, Rest, Resting, Run, RunState, Verdict, compare_siblings,
};
use crate::shape::JobHost;
use crate::site::{Config, Validation};

/// Asks each scheduler once, and only when a run may have changed. `runs` must hold whole sweeps.
pub fn refresh(runs: &mut [Run], environment: &Environment) {
    refresh_unless(&Resting::default(), runs, environment);
}

/// As `refresh`, without a look at the folders of the runs that are still `resting`.
pub fn refresh_unless(resting: &Resting, runs: &mut [Run], environment: &Environment) {
    let is_open = |run: &Run| resting.of(run) != Some(&Rest::Ended) && run.may_have_changed();
    let open = Vec::from_iter((0..runs.len()).filter(|index| is_open(&runs[*index])));
    for host in [JobHost::Local, JobHost::Allocation, JobHost::Batch] {
        let chosen: Vec<usize> =
            open.iter().copied().filter(|index| runs[*index].record.scheduler == host).collect();
        let missed = ask(host, resting, runs, chosen, environment);
        ask(host, &Resting::default(), runs, missed, environment);
    }
    compare_siblings(runs);
    open.iter().for_each(|index| note_site_as_validated(&runs[*index], environment));
    let unstarted = Vec::from_iter(open.into_iter().filter(|at| has_never_started(&runs[*at])));
    refresh_dependencies(runs, &unstarted, environment);
    unstarted.into_iter().for_each(|index| name_failed_dependency(&mut runs[index]));
}

/// Updates the `chosen` runs, and returns those that were resting and have another job by now.
fn ask(
    host: JobHost,
    resting: &Resting,
    runs: &mut [Run],
    chosen: Vec<usize>,
    environment: &Environment,
) -> Vec<usize> {
    if chosen.is_empty() {
        return Vec::new();
    }
    let resumes = Vec::from_iter(chosen.iter().map(|index| match resting.of(&runs[*index]) {
        Some(_) => runs[*index].record.outcome.resumes,
        None => resumes_of(&mut runs[*index]),
    }));
    let of_run = |at: &usize| Submission::of_resting_run(&runs[*at], resting.of(&runs[*at]));
    let statuses = super::status(host, &Vec::from_iter(chosen.iter().map(of_run)), environment);
    let mut missed = Vec::new();
    for ((index, resumes), (id, status)) in chosen.into_iter().zip(resumes).zip(statuses) {
        let run = &mut runs[index];
        if resting.of(run).is_some() {
            // The reason changes all the time, and is not worth writing in thousands of records.
            if let (Some(_), JobStatus::Waiting(reason)) = (&id, &status) {
                run.record.outcome.reason = Some(reason.clone());
                continue;
            }
            // Another client may have judged it while Slurm still knew how it ended.
            let stored = Run::open(&run.dir).ok_or_log();
            if let Some(stored) = stored.filter(|it| it.record.token == run.record.token) {
                *run = stored;
            }
            if id.is_none() {
                missed.push(index);
                continue;
            }
        }
        let events = Events::read(&run.dir).of_job(id.as_deref());
        // A run that was resumed meanwhile has another job than the one that was asked about.
        if events.earlier.jobs.len() == resumes {
            apply(run, id, &status, &events);
        }
    }
    missed
}

fn has_never_started(Run { record, .. }: &Run) -> bool {
    let outcome = &record.outcome;
    matches!(outcome.state, RunState::Cancelled | RunState::Lost) && outcome.host.is_none()
}

/// Refreshes the runs that the `chosen` ones depend on, unless they are among `runs`.
fn refresh_dependencies(runs: &[Run], chosen: &[usize], environment: &Environment) {
    let all = chosen.iter().flat_map(|index| &runs[*index].record.dependencies);
    let mut dirs: IndexSet<&PathBuf> = all.collect();
    runs.iter().for_each(|run| _ = dirs.swap_remove(&run.dir));
    let mut earlier = Vec::from_iter(dirs.into_iter().filter_map(|it| Run::open(it).ok_or_log()));
    // A later run has only taken the folder of one that was removed.
    let latest = chosen.iter().map(|index| runs[*index].record.created).max();
    earlier.retain(|run| Some(run.record.created) <= latest);
    if earlier.iter().any(|run| !run.has_ended()) {
        refresh(&mut earlier, environment);
    }
}

/// How often `run` has been resumed. If that has changed its record, it is read again.
fn resumes_of(run: &mut Run) -> usize {
    let events = Events::read(&run.dir);
    if events.revisions > run.record.earlier_terms.len() {
        *run = Run::open(&run.dir).ok_or_log().unwrap_or(run.clone());
    }
    events.earlier.jobs.len()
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
    let mut earlier = run.record.dependencies.iter().filter_map(|dir| Run::open(dir).ok_or_log());
    let has_failed = |it: &Run| matches!(it.state(), RunState::Failed | RunState::Cancelled);
    if let Some(failed) = earlier.find(has_failed) {
        let verdict = Verdict::new(RunState::Cancelled, failed.as_unmet_dependency());
        let (state, reason) = (verdict.state, verdict.reason.clone());
        run.update(Outcome { state, reason, alone: Some(verdict), ..outcome.clone() });
    }
}
