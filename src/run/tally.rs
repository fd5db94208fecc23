//! What the user sees of a sweep: a line for each run that ends, the counts, and each kind of failure once.

use std::collections::HashSet;
use std::io::{Read, Seek, SeekFrom};

use indexmap::IndexMap;

use crate::diagnostic::text::{count, one_line, shortened};
use crate::diagnostic::{OkOrLog, console};
use crate::explain;
use crate::host::{Sorting, files};
use crate::record::{Events, Run, RunState};
use crate::site::Site;
use crate::slurm::SRUN;

/// More would make a run's line wrap.
const MOST_VALUES: usize = 3;
const LONGEST_VALUE: usize = 60;
/// The kinds of failure that are explained, and the failed runs whose output is searched for a new kind.
const MOST_EXPLAINED: usize = 5;
const MOST_EXAMINED: usize = 500;
/// The end of the output that is shown for a failure without a known cause.
const LAST_LINES: usize = 6;
const LAST_BYTES: u64 = 16 << 10;

/// The failures and remarks that a sweep's lines have shown so far.
#[derive(Default)]
pub(super) struct Tally {
    /// The id and the reason of the first run with each kind of failure.
    kinds: IndexMap<String, (String, String)>,
    examined: usize,
    remarks: HashSet<String>,
}

/// The ids of the sweeps that have several of `runs`.
pub(super) fn sweeps_among<'a>(runs: impl Iterator<Item = &'a Run>) -> HashSet<String> {
    let mut seen = HashSet::new();
    runs.map(|run| &run.record.sweep).filter(|sweep| !seen.insert(*sweep)).cloned().collect()
}

/// Such as "3 passed, 1 failed, 2 running".
pub(super) fn counts(runs: &[Run]) -> String {
    let mut states = RunState::ALL.to_vec();
    states.order_by_key(|state| (state.is_active(), *state == RunState::Pending));
    let of_state = |state: RunState| {
        let number = runs.iter().filter(|run| run.state() == state).count();
        (number > 0).then(|| format!("{number} {state}"))
    };
    Vec::from_iter(states.into_iter().filter_map(of_state)).join(", ")
}

/// Such as "fit-7 (vars.lr=0.1, repeat 2)".
fn label(run: &Run, is_repeated: bool) -> String {
    let repeat = is_repeated.then(|| format!("repeat {}", run.record.repeat));
    let parts = [run.record.point_label()].into_iter().filter(|it| !it.is_empty()).chain(repeat);
    match Vec::from_iter(parts).join(", ") {
        parts if parts.is_empty() => run.id().to_owned(),
        parts => format!("{} ({parts})", run.id()),
    }
}

/// The first few values, those with `better` first.
fn values(Run { record, .. }: &Run) -> String {
    let mut all = Vec::from_iter(record.outcome.metrics.keys().zip(record.metric_labels()));
    all.order_by_key(|(name, _)| record.expectations.get(*name).and_then(|it| it.better).is_none());
    let more = (all.len() > MOST_VALUES).then(|| format!("{} more", all.len() - MOST_VALUES));
    let first = all.iter().take(MOST_VALUES).map(|(_, label)| shortened(label, LONGEST_VALUE));
    Vec::from_iter(first.chain(more)).join(", ")
}

/// Failures that differ only in their numbers and quoted words, such as a point's values, are of one kind.
fn gist(text: &str) -> String {
    let words = text
        .split_whitespace()
        .filter(|word| !word.contains(|c: char| c.is_ascii_digit() || "'\"".contains(c)));
    Vec::from_iter(words).join(" ")
}

/// The last lines of a program that has failed, without srun's words on that.
fn last_lines(run: &Run) -> Option<Vec<String>> {
    let attempt = Events::read(&run.dir).attempts.pop().filter(|it| it.status != Some(0))?;
    let mut file = files::open(&run.output()).ok_or_log()?;
    let start = file.metadata().ok()?.len().saturating_sub(LAST_BYTES).max(attempt.output.start);
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(start)).ok_or_log()?;
    file.take(LAST_BYTES).read_to_end(&mut bytes).ok_or_log()?;
    let text = String::from_utf8_lossy(&bytes);
    let lines = text.lines().map(|line| line.rsplit('\r').next().unwrap_or(line));
    let lines = lines.filter(|it| !it.trim().is_empty() && !it.starts_with(SRUN));
    let mut last = Vec::from_iter(lines.rev().take(LAST_LINES).map(|line| shortened(line, 200)));
    last.reverse();
    Some(last)
}

/// Returns what tells this failure from others, and the text that shows it.
fn examine(run: &Run, site: Option<&Site>) -> (String, Option<String>) {
    let explained = explain::run(run, site).ok_or_log().unwrap_or_default();
    if let Some(cause) = explained.causes.first() {
        let unknown = explained.unknown_first_error().map_or("", |error| &error.text);
        let symptom = cause.symptom.as_deref().unwrap_or_default();
        return ([unknown, symptom, &cause.cause].map(gist).concat(), explained.render_first());
    }
    let Some(last) = last_lines(run).filter(|it| !it.is_empty()) else { return Default::default() };
    let first_error =
        explained.first_error.map(|it| shortened(&it.text, 200)).filter(|it| !it.starts_with(SRUN));
    let kind = first_error.iter().chain(last.last()).map(|line| gist(line)).collect();
    let earlier = first_error.filter(|line| !last.iter().any(|it| it.trim() == line.trim()));
    let lines = earlier.into_iter().flat_map(|line| [line, "...".into()]).chain(last);
    let lines = lines.map(|line| format!("{:11}| {}", "", one_line(&line.replace('\t', "    "))));
    (kind, Some(Vec::from_iter(lines).join("\n")))
}

impl Tally {
    /// Shows a run whose job has ended. `progress` counts the runs so far.
    pub fn show(&mut self, run: &Run, is_repeated: bool, progress: &str, site: Option<&Site>) {
        let (record, state) = (&run.record, run.state());
        let mut parts = vec![values(run)];
        let mut below = None;
        match &record.outcome.reason {
            Some(reason) if !state.is_active() => {
                let (said, shown) = self.failure(run, reason, site);
                (parts, below) = (vec![said], shown);
            }
            Some(reason) => parts.push(reason.clone()),
            None if record.checked() > 0 => parts.insert(0, record.checked_label()),
            None => {}
        }
        parts.extend(super::watch::faulty_placement(run));
        parts.extend(record.outcome.findings.iter().map(|finding| finding.rule.clone()));
        parts.retain(|part| !part.is_empty());
        let colon = if parts.is_empty() { "" } else { ": " };
        let line = format!("{}{colon}{}", label(run, is_repeated), parts.join("; "));
        let mut lines = vec![format!("{} [{progress}]", one_line(&line))];
        lines.extend(
            run.remarks_on_script().into_iter().filter(|it| self.remarks.insert(it.clone())),
        );
        let verb = if state.is_active() { "Ended".into() } else { super::watch::verb(state) };
        console::styled_step(record.style(), &verb, lines.join("\n"));
        below.inspect(|text| console::rendered(text));
    }

    /// Returns the words for the run's line and, for the first failure of its kind, what to show below.
    fn failure(
        &mut self,
        run: &Run,
        reason: &str,
        site: Option<&Site>,
    ) -> (String, Option<String>) {
        let has_failed = run.state_alone() == RunState::Failed;
        self.examined += usize::from(has_failed);
        if has_failed && self.examined > MOST_EXAMINED {
            return (reason.to_owned(), None);
        }
        let (cause, shown) = if has_failed { examine(run, site) } else { Default::default() };
        let kind = format!("{}\n{cause}", gist(reason));
        match self.kinds.get(&kind) {
            Some((first, its_reason)) if its_reason == reason => (format!("as {first}"), None),
            Some((first, _)) if shown.is_some() => (format!("{reason}; as {first}"), None),
            Some(_) => (reason.to_owned(), None),
            None => {
                self.kinds.insert(kind, (run.id().to_owned(), reason.to_owned()));
                let explained = self.kinds.keys().filter(|kind| !kind.ends_with('\n')).count();
                let hint = format!("{reason}; see `sortie logs {}`", run.id());
                let said = if shown.is_some() { hint } else { reason.to_owned() };
                (said, shown.filter(|_| explained <= MOST_EXPLAINED))
            }
        }
    }
}

/// Says, as the runs start, why their output does not appear. `all` counts those outside sweeps too.
pub(super) fn introduce(runs: &[&Run], all: usize) {
    let Some(first) = runs.first() else { return };
    let (number, id) = (count(all, "run"), first.id());
    console::step("Following", format!("{number}; `sortie logs -f {id}` shows the output of one"));
}

/// Says, once the runs have ended, where their output and their results are.
pub(super) fn point_onward(runs: &[&Run]) {
    let Some(last) = runs.last() else { return };
    let failed = runs.iter().find(|run| run.state_alone() == RunState::Failed);
    let mut text = format!("`sortie logs {}` shows a run's output", failed.unwrap_or(last).id());
    if runs.iter().any(|run| !run.record.outcome.metrics.is_empty()) {
        let job = crate::host::shell::quote(&last.record.job);
        text += &format!(", and `sortie compare {job}` the results");
    }
    console::note(text);
}
