//! The states of a job, as `squeue`, `scontrol` and `sacct` name them.

/// A job's state, such as `PENDING`. New versions of Slurm add states, so any name is accepted.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct JobState(String);

/// How a job ended.
#[derive(Debug, Clone, PartialEq)]
pub enum Ending {
    Completed,
    Failed,
    Cancelled,
    TimeLimit,
    Preempted,
    OutOfMemory,
    /// The job itself completed or failed, after this step of it was killed for its memory.
    StepOutOfMemory(String),
    NodeFailure,
    Other(String),
}

/// The reason that `squeue` gives for a job which is being ended for its time.
pub const TIME_LIMIT_REASON: &str = "TimeLimit";

const ENDINGS: [(&str, Ending); 7] = [
    ("COMPLETED", Ending::Completed),
    ("FAILED", Ending::Failed),
    ("CANCELLED", Ending::Cancelled),
    ("TIMEOUT", Ending::TimeLimit),
    ("PREEMPTED", Ending::Preempted),
    ("OUT_OF_MEMORY", Ending::OutOfMemory),
    ("NODE_FAIL", Ending::NodeFailure),
];

impl JobState {
    pub fn parse(name: &str) -> Self {
        Self(name.to_owned())
    }

    pub fn name(&self) -> &str {
        &self.0
    }

    fn is_one_of(&self, names: &str) -> bool {
        names.split(' ').any(|name| name == self.0)
    }

    /// Returns `None` for a job that has not ended, which is also the safe reading of an unknown state.
    pub fn ending(&self) -> Option<Ending> {
        let known = ENDINGS.into_iter().find(|(name, _)| *name == self.0).map(|(_, ending)| ending);
        let is_other = self.is_one_of("BOOT_FAIL DEADLINE");
        known.or_else(|| is_other.then(|| Ending::Other(self.0.clone())))
    }

    pub fn has_ended(&self) -> bool {
        self.ending().is_some()
    }

    pub fn is_running(&self) -> bool {
        self.0 == "RUNNING"
    }

    pub fn is_pending_or_running(&self) -> bool {
        self.is_one_of("PENDING RUNNING")
    }

    /// Whether the job waits to start, or to start again.
    pub fn is_waiting(&self) -> bool {
        self.is_one_of(
            "PENDING REQUEUED REQUEUE_HOLD REQUEUE_FED RESV_DEL_HOLD SPECIAL_EXIT EXPEDITING",
        )
    }

    /// Whether the job has started, and Slurm is not ending it.
    pub fn is_undisturbed(&self) -> bool {
        self.is_one_of("RUNNING CONFIGURING RESIZING SIGNALING STOPPED SUSPENDED")
    }

    /// Plain words for a state that is neither waiting, running nor one of the usual endings.
    pub fn in_plain_words(&self) -> String {
        let words = match &*self.0 {
            "BOOT_FAIL" => "one of its nodes failed to boot",
            "DEADLINE" => "it could not end before its `--deadline`",
            "COMPLETING" | "STAGE_OUT" => "it has stopped, and Slurm is cleaning up after it",
            "CONFIGURING" => "its nodes are being prepared",
            "SUSPENDED" => "it is suspended, usually for a job of higher priority",
            "STOPPED" => "it was stopped by SIGSTOP, and keeps its nodes",
            "REVOKED" => "another cluster of the federation has taken it",
            other => return format!("Slurm gives the state {other}"),
        };
        format!("{words} ({})", self.0)
    }

    /// Whether the job is over, and the controller does not yet show how it ended.
    pub fn is_completing(&self) -> bool {
        self.0 == "COMPLETING"
    }

    /// Whether another cluster of the federation has taken the job.
    pub fn is_revoked(&self) -> bool {
        self.0 == "REVOKED"
    }
}

impl Ending {
    pub fn requeued() -> Self {
        Self::Other("REQUEUED".into())
    }

    pub fn is_out_of_memory(&self) -> bool {
        matches!(self, Self::OutOfMemory | Self::StepOutOfMemory(_))
    }

    /// Whether the job's script, and no step that it launched, was killed for its memory.
    pub fn is_script_out_of_memory(&self) -> bool {
        matches!(self, Self::StepOutOfMemory(step) if step.ends_with(".batch"))
    }

    pub fn as_slurm_state(&self) -> &str {
        match self {
            Self::Other(state) => state,
            known => ENDINGS.into_iter().find(|(_, it)| it == known).map_or("", |(name, _)| name),
        }
    }
}
