//! What the user sees while runs wait, run and end.

use std::collections::{HashMap, HashSet};

use super::blocked::Blocked;
use super::tally::{self, Tally};
use crate::build::progress;
use crate::diagnostic::text::count;
use crate::diagnostic::{OkOrLog, Result, console};
use crate::execute::{self, Follower, Interrupt, Moment, Relay, Sink};
use crate::explain;
use crate::host::Environment;
use crate::place::PlacementVerdict;
use crate::record::{Events, Outcome, Run, RunState};
use crate::shape::TimeLimit;
use crate::site::Site;

/// The profiles of a larger sweep would bury its verdicts.
const MOST_PROFILES: usize = 8;
/// The failures and findings of one call tend to be alike.
const MOST_EXPLAINED: usize = 3;
/// More would push the verdict off the screen.
const MOST_METRICS: usize = 20;

/// Shows the verdicts of runs as they come, and the output of those that are not of a sweep.
struct RunDisplay<'a> {
    environment: &'a Environment,
    site: Option<&'a Site>,
    sink: Sink,
    interrupt: Interrupt,
    is_cancelling: bool,
    /// The runs are shown one at a time; this is the first that has not ended.
    current: usize,
    relay: Option<Relay>,
    /// For each run, the output of the attempts before it was resumed, or `u64::MAX` if none is shown.
    shown_before: Vec<u64>,
    announced: Vec<bool>,
    /// For each run, whether it is among the counts. It is once it has ended, even if it waits for siblings.
    counted: Vec<bool>,
    /// The sweeps of which several runs are followed. Their output is not shown.
    sweeps: HashSet<String>,
    /// The sweeps that run each point more than once.
    repeated: HashSet<String>,
    tally: Tally,
    /// Whether a terminal's last line holds the counts.
    shows_counts: bool,
    explained: usize,
    /// For each rule, the ended runs that have drawn it.
    findings_shown: HashMap<String, usize>,
    /// The rules that have been named while a run went on.
    warned_of: HashSet<String>,
    last_reason: Option<String>,
    /// The runs of a sweep tend to wait for the same reasons.
    reasons_of_sweep: HashSet<String>,
}

/// Follows `runs` until they end, and returns false if Ctrl-C left them running. A run whose id is among
/// `ended_before` only counts in the summary.
pub fn watch(
    runs: &mut [Run],
    ended_before: &[String],
    site: Option<&Site>,
    environment: &Environment,
    sink: Sink,
    interrupt: Interrupt,
) -> Result<bool> {
    let ended_before: HashSet<&str> = ended_before.iter().map(String::as_str).collect();
    let is_old = |run: &Run| ended_before.contains(run.id());
    let sweeps = tally::sweeps_among(runs.iter().filter(|run| !is_old(run)));
    let is_of_sweep = |run: &Run| sweeps.contains(&run.record.sweep);
    let shown =
        |run: &Run| if is_old(run) || is_of_sweep(run) { u64::MAX } else { earlier_output(run) };
    let repeats = runs.iter().filter(|run| run.record.repeat > 1);
    let mut display = RunDisplay {
        environment,
        site,
        sink,
        interrupt,
        is_cancelling: false,
        current: 0,
        relay: None,
        shown_before: runs.iter().map(shown).collect(),
        announced: runs.iter().map(is_old).collect(),
        counted: runs.iter().map(is_old).collect(),
        sweeps: sweeps.clone(),
        repeated: repeats.map(|run| run.record.sweep.clone()).collect(),
        tally: Tally::default(),
        shows_counts: false,
        explained: 0,
        findings_shown: HashMap::new(),
        warned_of: HashSet::new(),
        last_reason: None,
        reasons_of_sweep: HashSet::new(),
    };
    let new = runs.iter().filter(|it| !is_old(it));
    tally::introduce(&Vec::from_iter(new.clone().filter(|it| is_of_sweep(it))), new.count());
    let mut follower = Follower::default();
    while let Some(moment) = follower.next(runs, environment)
        && display.update(runs, moment == Moment::Refreshed)?
    {
        display.show_counts(runs);
    }
    display.hide_counts();
    let active = runs.iter().filter(|run| run.state().is_active()).count();
    if active > 0 {
        let name = if runs.len() == 1 { runs[0].id() } else { "last" };
        let text = format!(
            "from {}, still with Slurm; see `sortie logs -f {name}` or `sortie cancel {name}`",
            count(active, "run")
        );
        console::styled_step(console::DOUBTFUL, "Detached", text);
    } else if runs.len() > 1 {
        let passed = runs.iter().filter(|run| run.state() == RunState::Passed).count();
        let style = if passed == runs.len() { console::GOOD } else { console::BAD };
        let is_unchecked =
            |run: &&Run| run.state() == RunState::Passed && run.record.checked() == 0;
        let unchecked = match runs.iter().filter(is_unchecked).count() {
            0 => String::new(),
            all if all == passed => ", with no value checked".into(),
            some => format!(", {some} with no value checked"),
        };
        tally::point_onward(&Vec::from_iter(runs.iter().filter(|run| is_of_sweep(run))));
        let summary = format!("{passed} of {} passed{unchecked}", count(runs.len(), "run"));
        console::styled_step(style, "Finished", summary);
    }
    Ok(active == 0)
}

fn earlier_output(run: &Run) -> u64 {
    Events::read(&run.dir).earlier.attempts.last().map_or(0, |attempt| attempt.output.end)
}

impl RunDisplay<'_> {
    fn is_of_sweep(&self, run: &Run) -> bool {
        self.sweeps.contains(&run.record.sweep)
    }

    /// `is_refreshed` says that the records have just been brought up to date. Returns whether to go on.
    fn update(&mut self, runs: &mut [Run], is_refreshed: bool) -> Result<bool> {
        if is_refreshed || self.interrupt.is_pressed() {
            self.hide_counts();
        }
        if self.interrupt.is_pressed() && !self.is_cancelling {
            if runs[0].record.scheduler.is_batch() {
                return Ok(false);
            }
            self.is_cancelling = true;
            let unfinished: Vec<&Run> = runs.iter().rev().filter(|run| !run.has_ended()).collect();
            execute::cancel(&unfinished, self.environment)?;
        }
        while let Some(run) = runs.get(self.current) {
            let shown = self.shown_before[self.current];
            if shown < u64::MAX {
                self.hide_counts();
                let start = || Relay::new(run.output(), self.sink).skipping(shown);
                self.relay.get_or_insert_with(start).copy();
            }
            // Between two refreshes of the records, a verdict may still be held back for late files.
            if !run.has_ended() || (run.record.outcome.awaits_files && !is_refreshed) {
                break;
            }
            self.relay.take().iter_mut().for_each(Relay::finish);
            self.announce_ended(runs, self.current + 1);
            self.current += 1;
        }
        if is_refreshed {
            let mut deferred =
                Vec::from_iter(runs.iter_mut().filter(|it| execute::is_deferred(it)));
            execute::submit(&mut deferred, self.environment).map_err(|refused| refused.error)?;
            // A verdict must not cut into the output of a run before it.
            let quiet =
                self.shown_before[self.current..].iter().take_while(|it| **it == u64::MAX).count();
            self.announce_ended(runs, self.current + quiet);
            runs.get(self.current).into_iter().for_each(|run| self.warn_of_waste(run));
            return Ok(runs.get(self.current).is_none_or(|run| self.say_why_it_waits(run)));
        }
        Ok(true)
    }

    /// On a terminal, keeps the counts of a sweep in the last line.
    fn show_counts(&mut self, runs: &[Run]) {
        if !self.shows_counts && runs.get(self.current).is_some_and(|run| self.is_of_sweep(run)) {
            self.shows_counts = true;
            progress::show(self.environment, &format!("{:>10} {}", "So far", tally::counts(runs)));
        }
    }

    fn hide_counts(&mut self) {
        if std::mem::take(&mut self.shows_counts) {
            progress::show(self.environment, "");
        }
    }

    /// Such as "5/12, 1 failed".
    fn progress(&self, runs: &[Run]) -> String {
        let ended = self.counted.iter().filter(|is_counted| **is_counted).count();
        let announced = || runs.iter().zip(&self.announced).filter(|it| *it.1).map(|it| it.0);
        let others = [RunState::Failed, RunState::Cancelled, RunState::Lost].map(|state| {
            match announced().filter(|run| run.state() == state).count() {
                0 => String::new(),
                number => format!(", {number} {state}"),
            }
        });
        format!("{ended}/{}{}", runs.len(), others.concat())
    }

    /// Announces those of the `first` runs that have ended since the last call.
    fn announce_ended(&mut self, runs: &[Run], first: usize) {
        let shows_profiles = runs.len() <= MOST_PROFILES;
        for (at, run) in runs.iter().enumerate().take(first) {
            let has_verdict = !run.state().is_active();
            // A run that waits for its siblings may do so for hours, so its end is news too.
            let is_news =
                has_verdict || (self.is_of_sweep(run) && run.has_ended() && !self.counted[at]);
            if self.announced[at] || !is_news {
                continue;
            }
            (self.announced[at], self.counted[at]) = (has_verdict, true);
            self.hide_counts();
            if self.is_of_sweep(run) {
                let is_repeated = self.repeated.contains(&run.record.sweep);
                self.tally.show(run, is_repeated, &self.progress(runs), self.site);
            } else {
                show_verdict(run);
            }
            if !has_verdict {
                continue;
            }
            let most_shown = if self.is_of_sweep(run) { 1 } else { MOST_EXPLAINED };
            for finding in &run.record.outcome.findings {
                let shown = self.findings_shown.entry(finding.rule.clone()).or_default();
                *shown += 1;
                if *shown <= most_shown {
                    console::rendered(&finding.render());
                }
            }
            if shows_profiles && let Some(profile) = run.profile() {
                console::styled_step(console::STRONG, "Profiled", profile.text());
            }
            let is_unexplained = run.state_alone() == RunState::Failed && !self.is_of_sweep(run);
            if is_unexplained && self.explained < MOST_EXPLAINED {
                self.explained += 1;
                let explained = explain::run(run, self.site).ok_or_log().unwrap_or_default();
                explained.render_first().iter().for_each(|text| console::rendered(text));
            }
        }
    }

    /// Names a finding as soon as it holds, while cancelling the run can still save its hours.
    fn warn_of_waste(&mut self, run: &Run) {
        let findings = if run.has_ended() { Default::default() } else { run.usage().1 };
        for finding in findings.iter().filter(|it| self.warned_of.insert(it.rule.clone())) {
            let text = format!("{}: {} ({})", run.id(), finding.message, finding.rule);
            console::styled_step(console::DOUBTFUL, "Running", text);
        }
    }

    /// Returns false if it waits for the end of the allocation that this process is in.
    fn say_why_it_waits(&mut self, run: &Run) -> bool {
        let Outcome { state, reason, host, attempt, .. } = &run.record.outcome;
        let now = match (state, reason) {
            _ if !run.record.scheduler.is_batch() => return true,
            // Slurm's estimate of the start moves all the time, so a change in it is not shown.
            (_, Some(reason)) => reason.split("; Slurm expects").next().unwrap_or(reason).into(),
            (RunState::Running, None) => format!("attempt {attempt}"),
            _ => return true,
        };
        let is_known = self.is_of_sweep(run) && !self.reasons_of_sweep.insert(now.clone());
        if self.last_reason.replace(now.clone()) == Some(now) {
            return true;
        }
        let id = run.id();
        match (reason, host) {
            (Some(_), _) if is_known => {}
            (Some(why), _) => {
                console::styled_step(console::STRONG, "Waiting", format!("{id}: {why}"))
            }
            (None, Some(host)) if *attempt > 1 => {
                console::step("Running", format!("{id} again (attempt {attempt}), on {host}"))
            }
            _ => {}
        }
        let Some(blocked) = Blocked::of(run, self.environment) else { return true };
        console::note_once(blocked.why);
        !blocked.is_certain
    }
}

/// The verdict on a run that has ended, its metrics, and what it used of what it asked for.
pub fn show_verdict(run: &Run) {
    let outcome = &run.record.outcome;
    let has_passed = outcome.state == RunState::Passed;
    let checked = has_passed.then(|| match run.record.checked() {
        0 => format!("it ran to its end, with {}", run.record.checked_label()),
        _ => run.record.checked_label(),
    });
    let reason = outcome.reason.clone().or(checked).map(|reason| format!(": {reason}"));
    let mut lines = vec![run.record.label() + &reason.unwrap_or_default()];
    match outcome.metrics.len() {
        0..=MOST_METRICS => lines.extend(run.record.metric_labels()),
        many => lines.push(format!("{many} metrics, which `sortie status {}` lists", run.id())),
    }
    lines.extend(run.remarks_on_script());
    lines.extend(line_of_use(run));
    lines.extend(faulty_placement(run));
    console::styled_step(run.record.style(), &verb(outcome.state), lines.join("\n"));
}

pub(super) fn faulty_placement(run: &Run) -> Option<String> {
    let placement = run.record.outcome.placement.as_ref();
    let found = placement.filter(|it| it.verdict == PlacementVerdict::Faulty)?;
    let rules = Vec::from_iter(found.findings.iter().map(|it| it.rule.as_str())).join(", ");
    Some(format!("its placement was faulty ({rules}); see `sortie status {}`", run.id()))
}

/// The state as it opens a line.
pub(super) fn verb(state: RunState) -> String {
    let (initial, rest) = state.as_str().split_at(1);
    initial.to_uppercase() + rest
}

/// Such as "used 40s of 1m; 87% of 8 cores; 1.2G of 4G memory; about 0.1 core-hours; queued for 3s".
fn line_of_use(run: &Run) -> Option<String> {
    let (record, usage) = (&run.record, run.usage().0);
    let time = record.time_label().filter(|_| record.scheduler.is_batch());
    let of_slurm = record.outcome.peak_memory.filter(|_| usage.peak_memory.is_none());
    let of_slurm = of_slurm.map(|peak| format!("{peak} of memory in the largest rank"));
    let cost = record.outcome.cost.as_ref().map(|cost| format!("about {cost}"));
    let queued =
        usage.queue_seconds.map(|it| format!("queued for {}", TimeLimit::from_seconds(it)));
    let parts = time
        .into_iter()
        .chain(usage.labels())
        .chain([of_slurm, cost, queued].into_iter().flatten());
    Some(Vec::from_iter(parts))
        .filter(|it| !it.is_empty())
        .map(|it| format!("used {}", it.join("; ")))
}
