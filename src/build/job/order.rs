//! The two files by which the login node and its build job talk.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::build::{BuildContext, BuildTarget, Fresh, Requirements, read_stored};
use crate::diagnostic::{Error, OkOrLog, Result};
use crate::host::{Document, files};
use crate::node::Backend;
use crate::recipe::Recipe;
use crate::shape::Request;
use crate::site::Toolchain;

const ORDER: &str = "order.json";
const REPORT: &str = "report.json";

/// What a build job is to build, with the state of the login node's builder.
#[derive(Serialize, Deserialize)]
pub struct BuildOrder {
    pub(super) wanted: Vec<StoredRequirements>,
    /// The part of the recipe that was made in memory, which the build job cannot read from a file.
    pub(super) builtin_job: Option<toml::Table>,
    pub(super) wants_debug_info: bool,
    /// Each source folder, and the file that lists it as it was when the job was submitted.
    pub(super) snapshots: Vec<(PathBuf, PathBuf)>,
    pub(super) data: BTreeSet<PathBuf>,
    pub(super) own_job: Option<String>,
    pub(super) fresh: Fresh,
    pub(super) updated_keys: HashSet<String>,
}

/// `Requirements` as the login node resolved them, which a compute node might do differently.
#[derive(Serialize, Deserialize)]
pub(super) struct StoredRequirements {
    backend: Option<Backend>,
    toolchain: Toolchain,
    request: Request,
    needs: Vec<String>,
    modules: Vec<String>,
    with_project: bool,
}

/// What a build job has done.
#[derive(Default, Serialize, Deserialize)]
pub struct BuildReport {
    /// The new prefixes, and the tree of each package that is up to date.
    pub built: Vec<PathBuf>,
    pub trees: Vec<PathBuf>,
    #[serde(default, rename = "seen_to")]
    pub updated_keys: HashSet<String>,
    pub failure: Option<Error>,
}

impl BuildOrder {
    pub fn write(&self, folder: &Path) -> Result<()> {
        files::write_json(&folder.join(ORDER), self)
    }

    /// Reads the order in `folder`, and gives `recipe` what the login node had added to it.
    pub fn read(folder: &Path, recipe: &mut Recipe) -> Result<Self> {
        let order: Self = files::read_json(&folder.join(ORDER))?;
        let job = order.builtin_job.as_ref().map(|it| Document::parse(ORDER, &it.to_string()));
        (recipe.builtin_job, recipe.wants_debug_info) = (job.transpose()?, order.wants_debug_info);
        Ok(order)
    }
}

impl StoredRequirements {
    pub fn of(required: &Requirements) -> Self {
        Self {
            backend: required.target.view.backend,
            toolchain: required.target.toolchain.clone(),
            request: required.target.request.clone(),
            needs: required.needs.to_vec(),
            modules: required.modules.to_vec(),
            with_project: required.with_project,
        }
    }

    pub fn target(&self, context: &BuildContext) -> Result<BuildTarget> {
        let view = context.recipe.view(self.backend, &context.site.lineage)?;
        Ok(BuildTarget { view, toolchain: self.toolchain.clone(), request: self.request.clone() })
    }

    pub fn requirements<'a>(&'a self, target: &'a BuildTarget) -> Requirements<'a> {
        let (Self { needs, modules, .. }, written) = (self, &target.view.document);
        Requirements { target, needs, modules, written, with_project: self.with_project }
    }
}

impl BuildReport {
    pub fn write(&self, folder: &Path) -> Result<()> {
        files::write_json(&folder.join(REPORT), self)
    }

    /// Removes the report that an earlier start of a requeued job has left.
    pub fn forget(folder: &Path) -> Result<()> {
        files::remove(&folder.join(REPORT))
    }

    pub fn read(folder: &Path) -> Option<Self> {
        read_stored(&folder.join(REPORT))
    }

    /// Waits a little, since a shared file system can show the report later than Slurm shows the end.
    pub fn awaited(folder: &Path) -> Option<Self> {
        [0, 100, 400, 1500].into_iter().find_map(|milliseconds| {
            std::thread::sleep(Duration::from_millis(milliseconds));
            // Listing the folder makes NFS forget that the file was absent.
            fs_err::read_dir(folder).map(Iterator::count).ok_or_log();
            Self::read(folder)
        })
    }
}
