//! A profiler's data file.

use std::cell::OnceCell;
use std::path::PathBuf;
use std::time::Duration;

use indexmap::IndexMap;
use regex::Regex;
use serde::{Deserialize, Serialize};

use crate::diagnostic::{Error, Result};
use crate::host::{Command, Document, Environment, Words, glob, keys_of, shipped};
use crate::node::{Backend, GpuModel};

/// The step that stands in front of each rank.
pub(super) const RUN_STEP: &str = "run";

/// One profiler, as a file of `data/profilers/` describes it. `docs/extending.md` explains the keys.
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
    pub(super) hides_status: bool,
    gpus: String,
    probe: Option<String>,
    denied: Option<String>,
    pub(super) before: String,
    pub(super) run: String,
    pub(super) after: String,
    pub(super) open: String,
    pub(super) args: IndexMap<String, String>,
    pub(super) on: IndexMap<Backend, IndexMap<String, String>>,
    pub(super) table: Vec<TableLayout>,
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

impl Profiler {
    /// The shipped profilers and those in `folders`, whose keys replace those of the same name.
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
            return Err(error!("profiler `{name}` has no `run`")
                .at(document.locate(&[]))
                .hint("give the words that stand in front of each rank's command"));
        }
        if let Err(error) = Regex::new(&profiler.gpus) {
            return Err(error!("`gpus` of profiler `{name}` is no pattern")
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

    /// Why this machine would not let the tool measure. The probe runs only once.
    pub fn denial(&self, environment: &Environment) -> Option<Error> {
        let ask = || {
            let probe = Command::new("bash", environment).args(["-c", self.probe.as_ref()?]);
            let failure = probe.read(Duration::from_secs(20)).err()?;
            Some(failure.quoted().unwrap_or_default().to_owned())
        };
        let answer = self.refusal.get_or_init(ask).as_ref()?;
        let error = error!("`{}` cannot measure on this machine", self.names[0]);
        Some(self.denied.iter().fold(error.quoting(answer), Error::hint))
    }
}
