//! A Slurm step whose tasks are samplers.

use super::source::Source;
use crate::diagnostic::OkOrLog;
use crate::host::Command;

/// The exit status of the samplers' step. It is the one byte that the collector prints as it ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct StepStatus(pub(super) u8);

impl StepStatus {
    /// The step has ended well, or there was none.
    pub const SOUND: Self = Self(0);
    pub(super) const UNKNOWN: Self = Self(u8::MAX);

    /// Whether the samplers' step may be the one that Slurm reports as failed with `status`.
    pub fn may_explain(self, status: i32) -> bool {
        self != Self::SOUND && (status == i32::from(self.0) || status > 128)
    }
}

/// The step, or the ways to start it that Slurm has not refused yet.
pub struct Step {
    pub source: Option<Source>,
    tries: std::vec::IntoIter<Command>,
    status: StepStatus,
}

impl Step {
    pub fn new(tries: Vec<Command>) -> Self {
        Self { source: None, tries: tries.into_iter(), status: StepStatus::SOUND }
    }

    pub fn is_to_be_started(&self) -> bool {
        self.source.is_none() && self.tries.len() > 0
    }

    /// Starts it, or tries the next way if Slurm has refused the last.
    pub fn keep_going(&mut self) {
        if self.source.as_ref().is_some_and(|source| source.output().is_none()) {
            self.end();
        }
        if self.source.is_none() {
            self.source = self.tries.next().and_then(|srun| Source::start(srun).ok_or_log());
        }
    }

    pub fn end(&mut self) -> StepStatus {
        if let Some(source) = self.source.take() {
            let (was_heard, status) = (source.was_heard, source.end());
            // srun ends with 1 if Slurm refuses the step, and then there is none.
            if was_heard || status != Some(1) {
                self.status = status.map_or(StepStatus::UNKNOWN, |it| StepStatus(it as u8));
                self.tries = Default::default();
            }
        }
        self.status
    }
}
