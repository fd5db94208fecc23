//! The part of sortie that runs inside a container, and answers questions about its files.
//!
//! It sees what the job will see, whichever runtime mounted whichever kind of image.

use std::collections::BTreeSet;
use std::io::{BufRead, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::json;
use walkdir::WalkDir;

use super::DATA;
use crate::binary::{BinaryReport, GpuSupport, Loader};
use crate::diagnostic::Result;
use crate::host::{Environment, glob};
use crate::node::GpuModel;
use crate::python::Installation;

/// Starts the line of an answer. The runtime and the image's start-up scripts print lines too.
pub const MARK: &str = "sortie-answer ";
/// The time for searching an interpreter's modules, of which an image may have thousands.
const SEARCH_TIME: Duration = Duration::from_secs(20);
const NEWEST_SONAME: u32 = 20;

/// A question about the image. Each comment gives the type of the answer.
#[derive(Serialize, Deserialize)]
pub enum Question {
    /// `Option<String>`
    Variable(String),
    /// `Option<PathBuf>`, as the shell finds it.
    Program(String),
    /// `Option<PathBuf>`, as the loader finds it.
    Library(String),
    /// `Option<PathBuf>`: the file of a library with this name and any version.
    AnyVersion(String),
    /// `Option<PathBuf>`, without links.
    Real(PathBuf),
    /// `Option<LoadedProgram>` of a program, if it is a binary.
    Linked(PathBuf),
    /// `Option<LoadedProgram>` of those of these libraries that the image has.
    Named(Vec<String>),
    /// `Option<UnsuitedCode>`
    GpuCode { program: PathBuf, arch: String },
    /// `Option<UnsuitedBuild>` of the frameworks that Python code imports, on GPUs of these models.
    Frameworks { python: PythonInImage, gpus: Vec<String> },
}

/// A Python program that runs in an image.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct PythonInImage {
    /// The word that names the interpreter or the launcher.
    pub starter: String,
    pub imports: BTreeSet<String>,
}

/// What the image's loader would do.
#[derive(Default, Serialize, Deserialize)]
pub struct LoadedProgram {
    pub libraries: IndexMap<String, Option<PathBuf>>,
    pub mpi: Option<MpiInside>,
    pub has_gpu_mpi: bool,
    /// The first symbol version that is lacking, in a sentence.
    pub unmet: Option<String>,
    /// The first library that is lacking, in a sentence.
    pub missing: Option<String>,
}

/// The MPI library of an image.
#[derive(Clone, Serialize, Deserialize)]
pub struct MpiInside {
    pub name: String,
    pub abi: String,
    pub library: String,
    /// The real path of the library.
    pub file: Option<PathBuf>,
}

/// A file whose GPU code does not suit a GPU.
#[derive(Serialize, Deserialize)]
pub struct UnsuitedCode {
    pub file: PathBuf,
    pub targets: String,
    /// This is false where only some kernels lack the code, or the program may never load the file.
    pub is_fatal: bool,
}

/// Answers each line of `questions`.
pub fn answer(questions: impl BufRead, environment: &Environment) -> Result<()> {
    let loader = Loader::new(environment);
    for line in questions.lines() {
        let question =
            serde_json::from_str(&line?).map_err(|error| error!("that is no question: {error}"))?;
        let answer = match question {
            Question::Variable(name) => json!(environment.get(&name)),
            Question::Program(name) => json!(environment.which(&name)),
            Question::Library(name) => json!(loader.find(&name)),
            Question::AnyVersion(name) => {
                let versions = (1..=NEWEST_SONAME).rev().map(|number| format!("{name}.{number}"));
                json!([name.clone()].into_iter().chain(versions).find_map(|it| loader.find(&it)))
            }
            Question::Real(path) => json!(path.canonicalize().ok()),
            Question::Linked(program) => {
                json!(loader.inspect_linking(&program).ok().map(LoadedProgram::of))
            }
            Question::Named(mut names) => {
                names.retain(|name| loader.find(name).is_some());
                json!(loader.inspect_named(&names).ok().map(LoadedProgram::of))
            }
            Question::GpuCode { program, arch } => json!(unsuited(&loader, &program, &arch)),
            Question::Frameworks { python, gpus } => {
                let gpus = Vec::from_iter(gpus.iter().map(|name| GpuModel::find(name)));
                let starter = environment.which(&python.starter);
                let found =
                    starter.and_then(|it| Installation::behind(&it, environment, Path::new("/")));
                json!(found.and_then(|it| it.unsuited_build(&python.imports, &gpus, environment)))
            }
        };
        std::io::stdout().write_all(format!("\n{MARK}{answer}\n").as_bytes())?;
    }
    Ok(())
}

impl LoadedProgram {
    fn of(report: BinaryReport) -> Self {
        let name = |path: &Path| path.file_name().unwrap_or_default().display().to_string();
        let unmet = report.unmet_versions.first().map(|unmet| {
            format!(
                "{} needs {}, and {} in the container has {}",
                name(&unmet.needed_by),
                unmet.version,
                name(&unmet.library),
                unmet.newest.as_ref().map_or("no such version".into(), |it| format!("only {it}")),
            )
        });
        let missing = report.missing().next().map(|it| {
            format!("{} needs {}, which the container lacks", name(&it.needed_by), it.name)
        });
        let mpi = report.mpi.into_iter().next().map(|mpi| MpiInside {
            file: mpi.path.and_then(|path| path.canonicalize().ok()),
            name: mpi.name,
            abi: mpi.abi,
            library: mpi.library,
        });
        let libraries = report.libraries.into_iter().map(|it| (it.name, it.path)).collect();
        Self { libraries, mpi, has_gpu_mpi: report.gpu_mpi.is_some(), unmet, missing }
    }
}

fn unsuited(loader: &Loader, program: &Path, arch: &str) -> Option<UnsuitedCode> {
    let of = |report: &BinaryReport, file: &Path, is_fatal| UnsuitedCode {
        file: file.into(),
        targets: report.targets_of(file),
        is_fatal,
    };
    let report = loader.inspect(program).ok()?;
    match report.fit(arch) {
        GpuSupport::No(file) => return Some(of(&report, file, true)),
        GpuSupport::Partly => return Some(of(&report, &report.file, false)),
        GpuSupport::NoGpuCode => {}
        _ => return None,
    }
    // Which modules a script will load is not known, so one that suits clears them all.
    let (began, mut first) = (Instant::now(), None);
    for module in modules_of(program) {
        let Ok(report) = loader.inspect(&module) else { continue };
        match report.fit(arch) {
            _ if began.elapsed() > SEARCH_TIME => return None,
            GpuSupport::NoGpuCode => {}
            GpuSupport::No(file) => first = first.or_else(|| Some(of(&report, file, false))),
            _ => return None,
        }
    }
    first
}

/// The compiled modules that are installed for `program`, if it is an interpreter.
fn modules_of(program: &Path) -> impl Iterator<Item = PathBuf> {
    let name = program.file_name().unwrap_or_default().to_string_lossy();
    let prefix = program.ancestors().nth(2).unwrap_or(program);
    let known = DATA.modules.iter().filter(|(interpreter, _)| name.starts_with(*interpreter));
    let patterns = known.flat_map(|(_, patterns)| patterns);
    let folders = Vec::from_iter(patterns.flat_map(|it| glob::matching(&prefix.join(it))));
    (folders.into_iter().flat_map(WalkDir::new).flatten())
        .map(walkdir::DirEntry::into_path)
        .filter(|path| path.extension().is_some_and(|ending| ending == "so"))
}
