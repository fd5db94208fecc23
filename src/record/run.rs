//! One run: a folder and the record in it.

use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;

use super::profile::Profile;
use super::{Outcome, Record, State};
use crate::diagnostic::Result;
use crate::host::files;
use crate::job::names;
use crate::place::Survey;
use crate::recipe::{Point, Scalar};
use crate::shape::{Cost, Memory};

#[derive(Debug, Clone)]
pub struct Run {
    pub dir: PathBuf,
    pub record: Record,
}

impl Run {
    pub fn open(dir: &Path) -> Result<Self> {
        Ok(Self { dir: dir.to_owned(), record: files::read_json(&dir.join(names::RECORD))? })
    }

    pub fn id(&self) -> &str {
        &self.record.id
    }

    pub fn state(&self) -> State {
        self.record.outcome.state
    }

    /// Its own job is over. Its state may still wait for its siblings.
    pub fn has_ended(&self) -> bool {
        self.record.outcome.alone.is_some()
    }

    /// Its state, were it not compared with its siblings.
    pub fn state_alone(&self) -> State {
        self.record.outcome.alone.as_ref().map_or(self.state(), |alone| alone.state)
    }

    pub fn output(&self) -> PathBuf {
        self.dir.join(names::OUTPUT)
    }

    /// `None` until the probe has reported, and when it failed.
    pub(super) fn placement(&self) -> Option<Survey> {
        Survey::read(BufReader::new(File::open(self.dir.join(names::PLACEMENT)).ok()?)).ok()
    }

    /// What `sbatch` printed, or the processes of a run without a scheduler.
    pub fn submission_file(&self) -> PathBuf {
        self.record.pack.as_ref().unwrap_or(&self.dir).join(names::SUBMISSION)
    }

    /// Why a run that depends on this one did not start.
    pub fn as_unmet_dependency(&self) -> String {
        format!("it did not start, because {} did not pass", self.id())
    }

    pub fn events_length(&self) -> u64 {
        std::fs::metadata(self.dir.join(names::EVENTS)).map_or(0, |metadata| metadata.len())
    }

    /// Whether the scheduler or the events may have news. A job can be requeued after it has ended.
    pub fn may_have_changed(&self) -> bool {
        let outcome = &self.record.outcome;
        match outcome.alone.as_ref().map(|verdict| verdict.state) {
            None | Some(State::Lost) => true,
            Some(_) => self.events_length() > outcome.events_read,
        }
    }

    /// A record that cannot be saved is derived again next time, so the failure loses nothing.
    pub fn update(&mut self, outcome: Outcome) {
        if outcome != self.record.outcome {
            self.record.outcome = outcome;
            // After `clean`, a new run can have this one's folder.
            let file = self.dir.join(names::RECORD);
            let is_own = |stored: Vec<u8>| {
                memchr::memmem::find(&stored, self.record.token.as_bytes()).is_some()
            };
            if files::read_bytes(&file, 256 << 20).is_ok_and(is_own) {
                let _ = files::write_json(&file, &self.record);
            }
        }
    }

    /// Whether this run reads from `other`, or is compared with it.
    pub fn needs(&self, other: &Self) -> bool {
        self.dir == other.dir
            || self.record.dependencies.contains(&other.dir)
            || self.record.pack.as_ref() == Some(&other.dir)
            || (self.record.batch == other.record.batch && self.record.compares_with_siblings())
    }

    pub fn summary(&self) -> Summary<'_> {
        let Record { id, job, point, repeat, outcome, site, created, request, .. } = &self.record;
        let Outcome {
            state,
            reason,
            attempt,
            scheduler_id,
            metrics,
            seconds,
            peak_memory,
            cost,
            ..
        } = outcome;
        let (dir, most_cost) = (&self.dir, &request.cost);
        Summary {
            id,
            job,
            point,
            repeat,
            state,
            reason,
            attempt,
            scheduler_id,
            dir,
            metrics,
            site,
            created,
            seconds,
            peak_memory,
            cost,
            most_cost,
            placement: &outcome.placement,
            profile: self.profile().map(Box::new),
        }
    }
}

/// A run in the JSON of `run` and `status`.
#[derive(serde::Serialize)]
pub struct Summary<'a> {
    id: &'a str,
    job: &'a str,
    point: &'a Point,
    repeat: &'a u32,
    state: &'a State,
    reason: &'a Option<String>,
    attempt: &'a u32,
    scheduler_id: &'a Option<String>,
    dir: &'a Path,
    metrics: &'a IndexMap<String, Scalar>,
    site: &'a str,
    created: &'a jiff::Timestamp,
    seconds: &'a Option<u64>,
    peak_memory: &'a Option<Memory>,
    cost: &'a Option<Cost>,
    most_cost: &'a Option<Cost>,
    placement: &'a Option<Survey>,
    #[serde(skip_serializing_if = "Option::is_none")]
    profile: Option<Box<Profile>>,
}
