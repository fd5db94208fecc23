//! Opens the runs that some names mean, and no others where the names of the folders tell enough.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use super::index::{MANY_RUNS, Resting};
use super::project::number_of;
use super::{Run, Runs};
use crate::diagnostic::OkOrLog;
use crate::host::Sorting;

/// Which runs a command needs, of those that a job's name or `last` means.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    All,
    /// Those that the latest call made.
    LatestCall,
    /// As `LatestCall`, with the rest of each run's pack, or of its sweep unless that is large.
    LatestSweeps,
    LatestRun,
}

impl Reach {
    /// Whether `run` comes with the rest of its sweep. Without its siblings it would be judged wrongly.
    pub fn takes_sweep_of(self, Run { record, .. }: &Run) -> bool {
        let is_shown_whole = record.pack.is_some() || record.sweep_size < MANY_RUNS;
        record.compares_with_siblings() || (self == Self::LatestSweeps && is_shown_whole)
    }
}

impl Runs {
    /// As `current`, but it may leave out the runs that `names` do not mean.
    pub fn named(&self, names: &[String], reach: Reach) -> (Vec<Run>, Resting) {
        let few = self.few_named(names, reach).map(|runs| (runs, Resting::default()));
        few.unwrap_or_else(|| self.current())
    }

    /// Returns `None` if all runs must be looked through, or if the index is the shorter way.
    fn few_named(&self, names: &[String], reach: Reach) -> Option<Vec<Run>> {
        let dirs = std::cell::LazyCell::new(|| Vec::from_iter(self.dirs()));
        let mut runs = Vec::new();
        for name in names {
            let by_id = self.with_id(name);
            runs.extend(match by_id.is_empty() {
                true if dirs.len() >= MANY_RUNS => self.of_job_or_last(&dirs, name, reach)?,
                true => return None,
                false => by_id,
            });
        }
        let mut sweeps = HashSet::new();
        let firsts = runs.iter().filter(|run| reach.takes_sweep_of(run));
        let firsts = firsts.filter(|run| sweeps.insert(&run.record.sweep));
        let others = firsts.map(rest_of_sweep).collect::<Option<Vec<_>>>()?;
        runs.extend(others.into_iter().flatten());
        Some(self.in_order(runs))
    }

    fn with_id(&self, name: &str) -> Vec<Run> {
        if name.contains('/') || number_of(Path::new(name)).is_none() {
            return Vec::new();
        }
        let opened = self.folders().iter().filter_map(|it| Run::open(&it.join(name)).ok_or_log());
        opened.filter(|run| run.id() == name && self.owns(run)).collect()
    }

    fn of_job_or_last(&self, dirs: &[PathBuf], name: &str, reach: Reach) -> Option<Vec<Run>> {
        let is_of_job =
            |dir: &Path| number_of(dir).is_some_and(|at| dir.ends_with(Self::id(name, at)));
        let means_last = !dirs.iter().any(|dir| is_of_job(dir));
        if means_last && name != "last" {
            return None;
        }
        // A folder that a person has renamed may hold any run. It has no number, or that of another.
        let mut counts: HashMap<Option<u64>, usize> = HashMap::from([(None, 1)]);
        dirs.iter().for_each(|dir| *counts.entry(number_of(dir)).or_default() += 1);
        let (odd, mut usual): (Vec<_>, Vec<_>) =
            dirs.iter().partition(|it| counts[&number_of(it)] > 1);
        usual.retain(|dir| means_last || is_of_job(dir));
        usual.order_by_cached_key(|dir| std::cmp::Reverse(number_of(dir)));
        let wants_all = reach == Reach::All && !means_last;
        if odd.len() + if wants_all { usual.len() } else { 0 } >= MANY_RUNS {
            return None;
        }
        let is_meant = |run: &Run| self.owns(run) && (means_last || run.record.job == name);
        let mut runs: Vec<Run> = Vec::new();
        for dir in usual {
            // A damaged record is left to the long way, which warns of it.
            let Some(run) = Some(Run::open(dir).ok_or_log()?).filter(is_meant) else { continue };
            let is_older = runs.last().is_some_and(|it| run.record.created < it.record.created);
            if is_older && !wants_all {
                break;
            }
            let is_large = run.record.sweep_size >= MANY_RUNS || runs.len() >= MANY_RUNS;
            runs.push(run);
            if reach == Reach::LatestRun && runs.len() > 1 {
                break;
            } else if is_large && reach != Reach::LatestRun && !wants_all {
                return None;
            }
        }
        let odd = odd.into_iter().filter(|dir| Run::may_be_at(dir));
        let odd = odd.map(|dir| Run::open(dir).ok_or_log()).collect::<Option<Vec<_>>>()?;
        runs.extend(odd.into_iter().filter(is_meant));
        (!runs.is_empty()).then_some(runs)
    }
}

/// The other runs of a sweep, whose numbers follow each other. Returns `None` if they are many, or not all there.
fn rest_of_sweep(run: &Run) -> Option<Vec<Run>> {
    let size = Some(run.record.sweep_size).filter(|size| *size < MANY_RUNS)?;
    let mut others = Vec::new();
    for step in [-1, 1] {
        let dirs = (1..).map_while(|distance| Runs::at_distance(&run.dir, step * distance));
        let opened = dirs.map_while(|dir| Run::open(&dir).ok_or_log());
        let same =
            opened.take_while(|it| it.record.sweep == run.record.sweep && it.has_its_own_name());
        others.extend(same.take(size.saturating_sub(1 + others.len())));
    }
    (others.len() + 1 >= size).then_some(others)
}
