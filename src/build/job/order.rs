//! The two files by which the login node and its build job talk.

use std::collections::{BTreeSet, HashSet};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::build::{BuildTarget, Fresh, Requirements};
use crate::diagnostic::{Error, Location, Result};
use crate::host::{Document, files};
use crate::node::Backend;
use crate::recipe::Recipe;
use crate::shape::Request;
use crate::site::{Site, Toolchain};

const ORDER: &str = "order.json";
const REPORT: &str = "report.json";

/// What to build. It holds the targets as they were resolved, which a compute node might do otherwise.
#[derive(Serialize, Deserialize)]
pub struct BuildOrder {
    pub testing: Option<String>,
    /// The recipe's, which no file holds.
    pub(super) builtin_job: Option<toml::Table>,
    #[serde(default)]
    pub wants_debug_info: bool,
    pub(super) wishes: Vec<WrittenWish>,
    /// Each source folder, and the file that lists it as it was when the job was submitted.
    #[serde(default)]
    pub(super) snapshots: Vec<(PathBuf, PathBuf)>,
    /// These three are the builder's.
    #[serde(default)]
    pub(super) data: BTreeSet<PathBuf>,
    #[serde(default)]
    pub(super) fresh: Fresh,
    #[serde(default)]
    pub(super) seen_to: HashSet<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct WrittenWish {
    backend: Option<Backend>,
    toolchain: Toolchain,
    request: Request,
    needs: Vec<String>,
    modules: Vec<String>,
    with_project: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Report {
    /// The new prefixes, and the tree of each package that is up to date.
    pub built: Vec<PathBuf>,
    pub trees: Vec<PathBuf>,
    #[serde(default)]
    pub seen_to: HashSet<String>,
    pub failure: Option<Failure>,
}

/// An `Error`, in a file.
#[derive(Serialize, Deserialize)]
pub struct Failure {
    message: String,
    place: Option<(String, usize, String, Range<usize>)>,
    quoted: Option<String>,
    hints: Vec<String>,
}

impl BuildOrder {
    pub fn of(wishes: &[Requirements], testing: &Option<String>, recipe: &Recipe) -> Result<Self> {
        let written = |wish: &Requirements| WrittenWish {
            backend: wish.target.view.backend,
            toolchain: wish.target.toolchain.clone(),
            request: wish.target.request.clone(),
            needs: wish.needs.to_vec(),
            modules: wish.modules.to_vec(),
            with_project: wish.with_project,
        };
        let builtin_job = recipe.builtin_job.as_ref().map(Document::decode).transpose()?;
        Ok(Self {
            testing: testing.clone(),
            builtin_job,
            wants_debug_info: recipe.wants_debug_info,
            wishes: wishes.iter().map(written).collect(),
            snapshots: Vec::new(),
            data: BTreeSet::new(),
            fresh: Fresh::Nothing,
            seen_to: HashSet::new(),
        })
    }

    pub fn builtin_job(&self) -> Result<Option<Document>> {
        self.builtin_job
            .as_ref()
            .map(|table| Document::parse(ORDER, &table.to_string()))
            .transpose()
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        files::write_json(&folder.join(ORDER), self)
    }

    pub fn read(folder: &Path) -> Result<Self> {
        files::read_json(&folder.join(ORDER))
    }

    pub fn for_each_wish(
        self,
        recipe: &Recipe,
        site: &Site,
        mut fulfil: impl FnMut(&Requirements) -> Result<()>,
    ) -> Result<()> {
        for WrittenWish { backend, toolchain, request, needs, modules, with_project } in self.wishes
        {
            let target =
                &BuildTarget { view: recipe.view(backend, &site.lineage)?, toolchain, request };
            let written = &target.view.document;
            fulfil(&Requirements {
                target,
                needs: &needs,
                modules: &modules,
                written,
                with_project,
            })?;
        }
        Ok(())
    }
}

impl Report {
    pub fn write(&self, folder: &Path) -> Result<()> {
        files::write_json(&folder.join(REPORT), self)
    }

    /// For a job that Slurm has started again.
    pub fn forget(folder: &Path) -> Result<()> {
        files::remove(&folder.join(REPORT))
    }

    pub fn read(folder: &Path) -> Option<Self> {
        files::read_json(&folder.join(REPORT)).ok()
    }

    /// A shared file system can show a job's last file later than Slurm shows its end.
    pub fn awaited(folder: &Path) -> Option<Self> {
        [0, 100, 400, 1500].into_iter().find_map(|milliseconds| {
            std::thread::sleep(Duration::from_millis(milliseconds));
            // Listing the folder makes NFS forget that the file was absent.
            let _ = folder.read_dir().map(Iterator::count);
            Self::read(folder)
        })
    }
}

impl From<&Error> for Failure {
    fn from(error: &Error) -> Self {
        Self {
            message: error.message().to_owned(),
            place: error.location().cloned().map(|at| (at.file, at.line, at.text, at.columns)),
            quoted: error.quoted().map(str::to_owned),
            hints: error.hints().to_vec(),
        }
    }
}

impl From<Failure> for Error {
    fn from(Failure { message, place, quoted, hints }: Failure) -> Self {
        let place = place.map(|(file, line, text, columns)| Location { file, line, text, columns });
        let error = Self::new(message).at(place).quoting(quoted.unwrap_or_default());
        hints.into_iter().fold(error, Self::hint)
    }
}
