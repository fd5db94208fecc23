//! A profiler's data file, and the bash that it adds to a job.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use indexmap::IndexMap;
use regex::Regex;
use serde::{Deserialize, Serialize};

use super::names::{OPEN_MPI_RANK, OTHER_RANKS, PMI_ID, SRUN_RANK};
use crate::diagnostic::{Error, Result};
use crate::host::{Command, Document, Environment, Word, Words, files, glob, keys_of, shipped};
use crate::node::{Backend, GpuModel, number_range};
use crate::slurm::SRUN;

/// The step that stands in front of each rank.
pub const RUN_STEP: &str = "run";
/// What the steps after the command print. In the job's output it could be taken for a metric.
pub const STEPS_LOG: &str = "profile/steps.log";
/// Starts a line of that log.
const FAILED_STEP: &str = "This step failed: ";
const WATCH: &str = "profile/.watch.sh";

/// `docs/profilers.md` describes the keys.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Profiler {
    pub names: Vec<String>,
    program: Option<String>,
    pub backends: Vec<Backend>,
    pub auto: Vec<Backend>,
    pub preference: i32,
    pub modules: Words,
    pub modules_at: IndexMap<String, Words>,
    pub reruns: bool,
    hides_status: bool,
    gpus: String,
    probe: Option<String>,
    denied: Option<String>,
    before: String,
    run: String,
    after: String,
    open: String,
    args: IndexMap<String, String>,
    on: IndexMap<Backend, IndexMap<String, String>>,
    table: Vec<TableLayout>,
    #[serde(skip)]
    refusal: OnceCell<Option<String>>,
}

/// Where a tool writes its table, and the names that each column has had.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TableLayout {
    pub files: String,
    pub name: Words,
    pub nanoseconds: Words,
    pub seconds: Words,
    pub percent: Words,
    pub amount: Words,
    pub start: Words,
    pub end: Words,
    pub only: IndexMap<String, Words>,
    pub strip: Option<String>,
    pub boxed: bool,
    pub rank: Option<String>,
}

/// What a record keeps of its profiler, so that it stands alone.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ProfilerUsed {
    pub tool: String,
    pub open: String,
    pub tables: Vec<TableLayout>,
}

pub struct Profiling {
    pub before: String,
    /// To stand in front of the command, inside the launcher.
    pub words: Vec<Word>,
    pub after: String,
    pub used: ProfilerUsed,
}

/// One rank, or a range such as `4-7`.
#[derive(Debug, Clone, Copy)]
pub struct RankRange {
    pub first: u32,
    last: u32,
}

impl FromStr for RankRange {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (first, last) = number_range(text).ok_or("write ranks as in `0,4-7`")?.into_inner();
        Ok(Self { first, last })
    }
}

impl ProfilerUsed {
    /// The first of the later steps that failed in the run's folder `dir`.
    pub fn failed_step(dir: &Path) -> Option<String> {
        let log = files::read_text(&dir.join(STEPS_LOG), 16 << 20).ok()?;
        Some(log.split_once(FAILED_STEP)?.1.lines().next()?.to_owned())
    }
}

impl RankRange {
    pub fn contains(&self, rank: u32) -> bool {
        (self.first..=self.last).contains(&rank)
    }
}

impl Profiler {
    /// The shipped ones, with the files of `folders` laid over those of the same name.
    pub fn all(folders: &[PathBuf]) -> Result<Vec<Self>> {
        let mut documents: IndexMap<String, Document> = IndexMap::new();
        for file in shipped::files("profilers") {
            documents.insert(file.name().to_owned(), file.document()?);
        }
        for file in folders.iter().flat_map(|folder| glob::matching(&folder.join("*.toml"))) {
            let name = file.file_stem().unwrap_or_default().to_string_lossy().into_owned();
            let document = documents.entry(name).or_default();
            *document = document.under(&Document::read(&file)?);
        }
        documents.into_iter().map(|(name, document)| Self::read(name, &document)).collect()
    }

    fn read(name: String, document: &Document) -> Result<Self> {
        document.allow_only(keys_of::<Self>())?;
        let mut profiler: Self = document.decode()?;
        if profiler.run.trim().is_empty() {
            return Err(Error::new(format!("profiler `{name}` has no `run`"))
                .at(document.locate(&[]))
                .hint("give the words that stand in front of each rank's command"));
        }
        if let Err(error) = Regex::new(&profiler.gpus) {
            return Err(Error::new(format!("`gpus` of profiler `{name}` is no pattern"))
                .at(document.locate(&["gpus"]))
                .quoting(error.to_string()));
        }
        if !profiler.names.contains(&name) {
            profiler.names.push(name);
        }
        profiler.args.entry(RUN_STEP.into()).or_default();
        Ok(profiler)
    }

    pub fn is_named(&self, name: &str) -> bool {
        self.names.iter().any(|own| own.eq_ignore_ascii_case(name))
    }

    pub fn measures(&self, gpu: &GpuModel) -> bool {
        Regex::new(&self.gpus).is_ok_and(|pattern| pattern.is_match(&gpu.arch))
    }

    /// What must be on the `PATH` where the tool goes by the name `tool`.
    pub fn program(&self, tool: &str) -> String {
        self.program.as_deref().unwrap_or("{tool}").replace("{tool}", tool)
    }

    /// The usual options of each step, as bash.
    pub fn usual_args(&self, backend: Backend) -> IndexMap<String, String> {
        let mut args = self.args.clone();
        args.extend(self.on.get(&backend).cloned().unwrap_or_default());
        args
    }

    /// Why this machine would not let the tool measure. It is asked once.
    pub fn denial(&self, environment: &Environment) -> Option<Error> {
        let ask = || {
            let probe = Command::new("bash", environment).args(["-c", self.probe.as_ref()?]);
            let failure = probe.read(Duration::from_secs(20)).err()?;
            Some(failure.quoted().unwrap_or_default().to_owned())
        };
        let said = self.refusal.get_or_init(ask).as_ref()?;
        let error = Error::new(format!("`{}` cannot measure on this machine", self.names[0]));
        Some(self.denied.iter().fold(error.quoting(said), Error::hint))
    }

    /// No `ranks` means all of them.
    pub fn profiling(
        &self,
        tool: &str,
        args: &IndexMap<String, String>,
        ranks: &[RankRange],
        launcher: &[Word],
    ) -> Profiling {
        let fill = |text: &str| {
            let text = text.trim().replace("{tool}", tool);
            args.iter().fold(text, |text, (step, options)| match options.as_str() {
                "" => text.replace(&format!(" {{{step}}}"), ""),
                _ => text.replace(&format!("{{{step}}}"), options),
            })
        };
        let chosen = ranks.iter().map(|it| format!("rank >= {} && rank <= {}", it.first, it.last));
        let others = match Vec::from_iter(chosen).join(" || ").as_str() {
            "" => String::new(),
            test => format!("(({test})) || exec \"$@\"; "),
        };
        let (mut before, run) = (String::from("mkdir -p profile\n"), fill(&self.run));
        let start = match self.hides_status {
            true => {
                before += &format!("cat >{WATCH} <<'END'\n{}END\n", include_str!("watch.sh"));
                format!("SORTIE_COMMAND=$(printf \"%q \" \"$@\") exec bash {WATCH} {run}")
            }
            false => format!("exec {run} \"$@\""),
        };
        // Each rank has a shell of its own, in which the number is that rank's.
        let wrapper = format!("rank={}; {others}{start}", rank_under(launcher));
        let after = match fill(&self.after).as_str() {
            "" => String::new(),
            steps => format!(
                "set +e\n(\nshopt -s nullglob\ntrap 'echo \"{FAILED_STEP}${{BASH_COMMAND%% *}}\"' ERR\n\
                 {steps}\n) >{STEPS_LOG} 2>&1\nset -e\n"
            ),
        };
        let first = ranks.iter().map(|range| range.first).min().unwrap_or(0);
        Profiling {
            before: (before + &fill(&self.before)).trim_end().to_owned() + "\n",
            words: ["bash", "-c", &wrapper, tool].map(Word::literal).into(),
            after,
            used: ProfilerUsed {
                tool: tool.to_owned(),
                open: fill(&self.open).replace("{rank}", &first.to_string()),
                tables: self.table.clone(),
            },
        }
    }
}

/// The rank's number, as bash. Under `mpiexec`, what `srun` has set is the number of the node's daemon.
fn rank_under(launcher: &[Word]) -> String {
    let names = match launcher.first() {
        None => Vec::new(),
        Some(program) if program.to_string().ends_with(SRUN) => vec![SRUN_RANK],
        Some(_) => [&[OPEN_MPI_RANK, PMI_ID][..], &OTHER_RANKS, &[SRUN_RANK]].concat(),
    };
    names.iter().rfold("0".into(), |otherwise, name| format!("${{{name}:-{otherwise}}}"))
}
