//! Decides which packages are built on a compute node, and which on the login node.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::UNDER_WAY;
use crate::build::graph::Needs;
use crate::build::{BuildContext, PackageNode, RunningIn};
use crate::diagnostic::{Error, OkOrLog, Result};
use crate::host::files;
use crate::recipe::BuildPlace;

/// What decides, beside the site, whether a package is built in a job.
#[derive(Default)]
pub struct JobPolicy {
    /// Builds in a job although neither the site nor the recipe asks for one.
    pub forces_job: bool,
    /// The packages that ask for a job, and those that they are built on.
    asking: HashSet<String>,
    /// The first package that a dry run would have left to a job.
    pub(in crate::build) first_planned: Option<String>,
    /// Slurm has told this build job to stop.
    pub(super) is_stopping: Arc<AtomicBool>,
}

fn requested_place(node: &PackageNode) -> Option<BuildPlace> {
    node.package.request.as_ref().map(|request| request.place.unwrap_or(BuildPlace::Job))
}

impl JobPolicy {
    pub fn note_requests(&mut self, needs: &Needs) {
        for node in needs.packages.iter().filter(|it| requested_place(it) == Some(BuildPlace::Job))
        {
            let chain = node.needs.packages.iter().chain([node]);
            self.asking.extend(chain.map(|node| node.name.clone()));
        }
    }

    /// Whether `node` must be built on another kind of node than the one that this process is on.
    pub fn belongs_elsewhere(&self, context: &BuildContext, node: &PackageNode) -> bool {
        let (site, downloads) = (context.site, node.package.spack.is_some() || node.uses_pip());
        let stays_on_login = !site.builds_need_job()
            && match requested_place(node) {
                Some(place) => place == BuildPlace::Login,
                None => downloads && site.build.compute_nodes_online == Some(false),
            };
        let wants_job = match context.running_in {
            RunningIn::BuildJob(_) => return stays_on_login,
            RunningIn::Allocation(_) => true,
            RunningIn::Shell => self.forces_job || self.asking.contains(&node.name),
        };
        let can_have_job = context.is_login_node() && (context.is_dry_run() || site.is_here());
        context.lacks_modules() || (can_have_job && wants_job && !stays_on_login)
    }

    /// In a build job, tells the login node which `log` to show, or fails if the job must stop.
    pub fn note_start(&self, context: &BuildContext, log: &Path) -> Result<()> {
        if self.is_stopping.load(Ordering::Relaxed) {
            return Err(Error::new("the build job was stopped"));
        }
        if let RunningIn::BuildJob(folder) = &context.running_in {
            let log = log.as_os_str().as_encoded_bytes();
            files::write_atomic(&folder.join(UNDER_WAY), log).ok_or_log();
        }
        Ok(())
    }
}
