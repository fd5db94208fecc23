//! What the doctor found: a line for each probe.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use crate::diagnostic::{Error, OkOrLog, Result, keywords};
use crate::explain;
use crate::host::{Sorting, files};
use crate::node::Backend;
use crate::record::{self, Run};
use crate::shape::{Request, TimeLimit};
use crate::site::Site;

pub(super) const FILE: &str = "doctor.json";

keywords! {
    /// One thing that the doctor tries, in the order of the report.
    pub enum Probe as "probe" {
        Modules = "modules",
        Compilers = "compilers",
        Job = "job",
        Folders = "folders",
        Placement = "placement",
        Cpu = "cpu",
        Gpu = "gpu",
        Kokkos = "kokkos",
        Mpi = "mpi",
        GpuMpi = "gpu-mpi",
        Nccl = "nccl",
        Mpi4py = "mpi4py",
        Pytorch = "pytorch",
    }
}

keywords! {
    /// How a probe ended.
    pub enum ProbeState as "state" {
        Passed = "passed",
        Failed = "failed",
        NotTried = "not tried",
    }
}

/// The result of one probe.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ProbeResult {
    pub name: Probe,
    pub state: ProbeState,
    pub detail: String,
    /// What the compiler or the probe said.
    pub output: Option<String>,
    pub cause: Option<String>,
    pub fix: Option<String>,
    pub log: Option<PathBuf>,
    /// Figures and names, such as `latency_us`.
    pub values: IndexMap<String, serde_json::Value>,
    /// Whether the probe is ready, and the job has yet to try it.
    pub awaits_job: bool,
}

/// The contents of `doctor.json`: each probe's result, and what the job needs to try the rest.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DoctorReport {
    /// What a support ticket should say of the circumstances.
    pub facts: IndexMap<String, String>,
    pub probes: Vec<ProbeResult>,
    pub backend: Backend,
    pub request: Request,
    pub store: PathBuf,
    /// How long each probe may run.
    pub time_limit: TimeLimit,
    /// What differs from the site's profile, as TOML that corrects it.
    #[serde(default)]
    pub corrections: String,
    /// The Python that has PyTorch, unless that is the job's `python3`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub python: Option<PathBuf>,
}

impl Probe {
    /// The probes that must pass before this one means anything.
    fn prerequisites(self) -> &'static [Self] {
        match self {
            Self::GpuMpi | Self::Nccl => &[Self::Gpu, Self::Mpi],
            _ => &[],
        }
    }

    /// The package that builds this probe's program, which has the package's name.
    pub(super) fn package(self) -> Option<String> {
        let own = match self {
            Self::Compilers => Self::Cpu,
            Self::Nccl => Self::GpuMpi,
            Self::Cpu | Self::Gpu | Self::Kokkos | Self::Mpi | Self::GpuMpi => self,
            _ => return None,
        };
        Some(format!("doctor-{own}"))
    }
}

impl ProbeResult {
    pub(super) fn new(name: Probe, state: ProbeState, detail: impl Into<String>) -> Self {
        Self {
            name,
            state,
            detail: detail.into(),
            output: None,
            cause: None,
            fix: None,
            log: None,
            values: IndexMap::new(),
            awaits_job: false,
        }
    }

    pub(super) fn of_error(name: Probe, error: &Error) -> Self {
        let place = error.location().map(|place| format!(" ({}:{})", place.file, place.line));
        // A hint about `--dry-run` is meant for `sortie run`. The report shows the request itself.
        let mut hints = error.hints().to_vec();
        hints.retain(|hint| !hint.contains("--dry-run"));
        let detail = error.message().to_owned() + &place.unwrap_or_default();
        Self {
            output: error.quoted().map(str::to_owned),
            fix: Some(hints.join("\n")).filter(|hints| !hints.is_empty()),
            ..Self::new(name, ProbeState::Failed, detail)
        }
    }

    pub(super) fn because(self, cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { cause: Some(cause.into()), fix: Some(fix.into()), ..self }
    }

    /// Looks for the cause of a failure in the log, unless the cause is known already.
    fn explain(&mut self, site: Option<&Site>) {
        let log =
            self.log.as_ref().filter(|_| self.state == ProbeState::Failed && self.cause.is_none());
        let Some(found) = log.and_then(|log| explain::of_failure(log, site).ok_or_log()) else {
            return;
        };
        match found.causes.into_iter().next() {
            Some(known) => {
                (self.cause, self.output) = (Some(known.qualified()), Some(known.text));
                self.fix = Some(known.fix);
            }
            None => self.output = found.first_error.map(|error| error.text),
        }
    }
}

impl DoctorReport {
    pub(super) fn line(&self, name: Probe) -> Option<&ProbeResult> {
        self.probes.iter().find(|line| line.name == name)
    }

    /// PyTorch gets twice the time, since its import alone reads thousands of files.
    pub(super) fn time_for(&self, probe: Probe) -> TimeLimit {
        let turns = if probe == Probe::Pytorch { 2 } else { 1 };
        TimeLimit::from_seconds(self.time_limit.seconds() * turns)
    }

    pub(super) fn set(&mut self, line: ProbeResult) {
        self.probes.retain(|old| old.name != line.name);
        self.probes.push(line);
        self.probes.order_by_key(|line| line.name);
    }

    pub(super) fn awaited(&self) -> Vec<Probe> {
        self.probes.iter().filter(|line| line.awaits_job).map(|line| line.name).collect()
    }

    /// Returns a "not tried" line for `name` if a prerequisite has neither passed nor is still to be
    /// tried.
    pub(super) fn missing_prerequisite(&self, name: Probe) -> Option<ProbeResult> {
        let mut bases = name.prerequisites().iter().filter_map(|base| self.line(*base));
        let base = bases.find(|base| base.state != ProbeState::Passed && !base.awaits_job)?;
        let why = match base.state {
            ProbeState::Failed => format!("it needs {}, which failed", base.name),
            _ => base.detail.clone(),
        };
        Some(ProbeResult::new(name, ProbeState::NotTried, why))
    }

    /// Says why the probes that were left to the job were not tried.
    pub(super) fn mark_untried(&mut self, why: &str) {
        for line in self.probes.iter_mut().filter(|line| line.awaits_job) {
            line.detail = [line.detail.as_str(), why].join("; ").trim_start_matches("; ").into();
        }
    }

    pub fn has_failure(&self) -> bool {
        self.probes.iter().any(|line| line.state == ProbeState::Failed)
    }

    pub(super) fn read(dir: &Path) -> Result<Self> {
        files::read_json(&dir.join(FILE))
    }

    /// The report in the folder of `run`, with the causes of its failures.
    pub fn of_run(run: &Run, site: Option<&Site>) -> Result<Self> {
        if !run.dir.join(FILE).exists() {
            return Err(error!("run {} was not made by `sortie doctor`", run.id()));
        }
        let mut report = Self::read(&run.dir)?;
        let outcome = &run.record.outcome;
        report.facts.extend(outcome.scheduler_id.clone().map(|id| ("job id".into(), id)));
        report.facts.insert("run".into(), run.dir.display().to_string());
        if run.state().is_active() {
            report.mark_untried(&format!("the job is still {}", run.state()));
        } else if !report.awaited().is_empty() {
            report.note_early_end(run);
        }
        report.probes.iter_mut().for_each(|line| line.explain(site));
        Ok(report)
    }

    fn note_early_end(&mut self, run: &Run) {
        let reason = run.record.outcome.reason.as_deref().unwrap_or("it ended early");
        let log = Some(run.output()).filter(|log| log.metadata().is_ok_and(|it| it.len() > 0));
        let output = log.as_ref().and_then(|log| files::read_text(log, 1 << 20).ok_or_log());
        let store = self.store.to_string_lossy().into_owned();
        let misses_store = |line: &str| line.contains(&store) && line.contains("No such file");
        let unseen = match output {
            _ if run.state() == record::RunState::Cancelled => None,
            None if log.is_none() => Some(("runs", "The job left no output, as when".to_owned())),
            Some(output) if output.lines().any(misses_store) => {
                Some(("store", format!("A program in {store} was not found, so")))
            }
            _ => None,
        };
        if let Some((key, evidence)) = unseen {
            self.set(
                ProbeResult::new(Probe::Folders, ProbeState::Failed, "the job could not start")
                    .because(
                        format!(
                            "{evidence} the compute node does not see sortie's `{key}` folder."
                        ),
                        format!(
                            "Put it on a shared file system with `sortie config {key} FOLDER`."
                        ),
                    ),
            );
        }
        let detail = format!("run {} {}: {reason}", run.id(), run.state());
        self.set(ProbeResult { log, ..ProbeResult::new(Probe::Job, ProbeState::Failed, detail) });
        self.mark_untried("the job ended before it");
    }
}
