//! A copy of the records of a large project, so that `status` reads only the runs that may have changed.
//!
//! The runs' own files stay the truth. An entry of the index is believed only while all this holds:
//!
//! - The project's folder lists the run, under the same name and inode.
//! - That folder has not changed, except that this release has added runs. Removing, copying in or renaming
//!   a run changes it, and so does the lock that any release takes to resume or clean.
//! - The run's mark on the `Board` is the same. Whoever changes a run renews its mark afterwards, and a mark
//!   is read before the run is, so an entry that has missed a change never has the present mark.
//! - The run is at `Rest`.
//!
//! Each entry carries its own proof, so clients need no lock, and one that is killed leaves nothing false.

mod board;
mod page;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::project::{Listed, number_of};
use super::{Events, Run, RunState};
use crate::diagnostic::{OkOrLog, Result};
use crate::host::{files, glob};
use crate::job::names;
use board::Board;
pub use board::{Addition, mark_changed};
use page::{Entry, Page};

const FOLDER: &str = ".index";
/// Fewer runs than this are read one by one, and have no index.
pub const MANY_RUNS: usize = 100;
/// So many of the latest runs are always looked at, which also notices a file that was edited by hand.
const LATEST: usize = 20;
/// The runs that share a file of the index, which is written again when one of them has changed.
const PAGE: u64 = 500;
/// Longer events are not kept.
const LONGEST_EVENTS: u64 = 16 << 10;

/// Why a run's folder need not be read again until its mark changes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Rest {
    /// It has its verdict. If a person requeues its job, the new attempt renews its mark.
    Ended,
    /// It was in the queue, with these events. This holds only while Slurm says that its job waits.
    Queued(String),
}

impl Rest {
    pub fn events_in_queue(&self) -> Option<&str> {
        if let Self::Queued(events) = self { Some(events) } else { None }
    }

    /// Looks at the events of `run`, and returns `None` if it may change unannounced.
    fn of(run: &Run) -> Option<Self> {
        let (record, outcome) = (&run.record, &run.record.outcome);
        if run.has_ended() {
            // The jobs of 0.1.0, whose records have no folder, know of no marks.
            let is_silent = record.scheduler.is_batch() && record.folder.is_none();
            let awaits_lines = outcome.awaits_files && outcome.host.is_some();
            return (!is_silent && !awaits_lines && !run.may_have_changed()).then_some(Self::Ended);
        }
        if !record.scheduler.is_batch()
            || outcome.state != RunState::Pending
            || outcome.scheduler_id.is_none()
        {
            return None;
        }
        let text = files::read_text(&run.dir.join(names::EVENTS), LONGEST_EVENTS).ok_or_log()?;
        let events = Events::parse(text.as_bytes());
        let is_current = events.earlier.jobs.len() == outcome.resumes
            && (events.attempts.is_empty() || events.length == outcome.events_read);
        (is_current && !events.cancel_requested).then_some(Self::Queued(text))
    }
}

/// The runs that are known to be at `Rest`, by their folders.
#[derive(Default)]
pub struct Resting {
    runs: HashMap<PathBuf, Rest>,
    /// The boards that this knowledge dates from.
    boards: Vec<Board>,
}

impl Resting {
    pub fn of(&self, run: &Run) -> Option<&Rest> {
        self.runs.get(&run.dir)
    }

    pub fn extend(&mut self, other: Self) {
        self.runs.extend(other.runs);
        self.boards.extend(other.boards);
    }

    /// Brings this up to date for a client that keeps `runs` in memory, and asks again and again.
    pub fn renew(&mut self, runs: &[Run]) {
        let earlier = std::mem::take(self);
        let mut rests = earlier.runs;
        for same in runs.chunk_by(|a, b| a.dir.parent() == b.dir.parent()) {
            let folder = same[0].dir.parent().filter(|_| same.len() >= MANY_RUNS);
            let Some(board) = folder.and_then(Board::open) else { continue };
            let before = earlier.boards.iter().find(|it| it.folder == board.folder);
            for run in same {
                let is_same = before.is_some_and(|it| it.mark(&run.dir) == board.mark(&run.dir));
                let known = rests.remove(&run.dir).filter(|_| is_same);
                let known = known.filter(|rest| match rest {
                    Rest::Ended => run.has_ended(),
                    Rest::Queued(_) => run.state() == RunState::Pending,
                });
                self.runs.extend(known.or_else(|| Rest::of(run)).map(|it| (run.dir.clone(), it)));
            }
            self.boards.push(board);
        }
    }

    /// Enters the runs that have changed since this was read, so that the next call need not read them.
    pub fn enter_changes(&self) {
        for before in &self.boards {
            let Some(board) = Board::open(&before.folder) else { continue };
            if board != *before {
                let listed = Listed::all_in(&board.folder);
                let has_changed = |it: &Listed| board.mark(&it.dir) != before.mark(&it.dir);
                for (number, runs) in by_page(&listed) {
                    if runs.iter().copied().any(has_changed) {
                        read_page(&board, number, &runs, u64::MAX, |_, _, _| {});
                    }
                }
            }
        }
    }
}

/// Opens the runs that are `listed` in a project's `folder`, and gives each to `take`.
pub(super) fn read(
    folder: &Path,
    listed: &[Listed],
    mut take: impl FnMut(&Path, Result<Run>),
) -> Resting {
    let mut resting = Resting::default();
    let Some(board) = (listed.len() >= MANY_RUNS).then(|| Board::open(folder)).flatten() else {
        listed.iter().for_each(|it| take(&it.dir, Run::open(&it.dir)));
        return resting;
    };
    let mut numbers = Vec::from_iter(listed.iter().map(|it| number_of(&it.dir).unwrap_or(0)));
    let first_latest = *numbers.select_nth_unstable(listed.len() - LATEST).1;
    for (number, runs) in by_page(listed) {
        read_page(&board, number, &runs, first_latest, |dir, run, rest| {
            resting.runs.extend(rest.map(|rest| (dir.to_owned(), rest)));
            take(dir, run);
        });
    }
    resting.boards.push(board);
    resting
}

fn by_page(listed: &[Listed]) -> BTreeMap<u64, Vec<&Listed>> {
    let mut pages: BTreeMap<u64, Vec<&Listed>> = BTreeMap::new();
    for run in listed {
        pages.entry(number_of(&run.dir).unwrap_or(0) / PAGE).or_default().push(run);
    }
    pages
}

/// Opens the `runs` of one page, and stores the page again if it was out of date.
fn read_page(
    board: &Board,
    number: u64,
    runs: &[&Listed],
    first_latest: u64,
    mut take: impl FnMut(&Path, Result<Run>, Option<Rest>),
) {
    let file = board.folder.join(FOLDER).join(number.to_string());
    let (mut stored, mut page) = (Page::read(&file), Page::default());
    let mut is_outdated = false;
    for Listed { dir, inode } in runs {
        let name = dir.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let (known, mark) = (stored.0.remove(&name), format!("{} {inode}", board.mark(dir)));
        let before = known.as_ref().map(|(entry, _)| entry.clone());
        let is_old = number_of(dir).unwrap_or(0) < first_latest;
        let is_believed = |entry: &Entry| is_old && entry.mark == mark && entry.rest.is_some();
        let opened = match known {
            Some((entry, text)) if is_believed(&entry) => {
                Run::parse(dir, &text).map(|run| (run, entry, text))
            }
            known => look_at(dir, mark, known),
        };
        is_outdated |= opened.as_ref().ok().map(|(_, entry, _)| entry) != before.as_ref();
        match opened {
            Ok((run, entry, text)) => {
                take(dir, Ok(run), entry.rest.clone());
                page.0.insert(name, (entry, text));
            }
            Err(error) => take(dir, Err(error), None),
        }
    }
    if is_outdated || !stored.0.is_empty() {
        page.write(&file).ok_or_log();
    }
}

/// Opens a run from its own files. Its record is read only if it is not the one that is `known`.
fn look_at(
    dir: &Path,
    mark: String,
    known: Option<(Entry, Vec<u8>)>,
) -> Result<(Run, Entry, Vec<u8>)> {
    let file = dir.join(names::RECORD);
    let stamp = file.metadata().ok().map(|it| files::stamp_of(&it));
    let text = match known {
        Some((entry, text)) if stamp.is_some() && entry.stamp == stamp => text,
        _ => files::read_bytes(&file, files::LARGEST_JSON)?,
    };
    let run = Run::parse(dir, &text)?;
    let entry = Entry { mark, stamp, rest: Rest::of(&run) };
    Ok((run, entry, text))
}

/// Removes the index of a project's `folder`, which holds copies of records.
pub fn remove_index(folder: &Path) {
    let index = folder.join(FOLDER);
    if !index.symlink_metadata().is_ok_and(|it| it.is_dir()) {
        return;
    }
    for name in glob::names_in(&index) {
        let file = index.join(&name);
        let is_page = file.file_name().and_then(|it| it.to_str()?.parse::<u64>().ok()).is_some();
        if is_page || file.ends_with(board::FILE) || files::is_temporary(&file) {
            fs_err::remove_file(file).ok_or_log();
        }
    }
    fs_err::remove_dir(index).ok_or_log();
}
