//! Builds on compute nodes. The login node goes as far as it can, hands the rest of the chain to a
//! copy of sortie in one job, and then finds it all up to date.

mod batch;
mod facts;
mod order;
mod request;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

pub use batch::active_in;
pub use order::BuildOrder;

use super::graph::{Needs, Node};
use super::history::History;
use super::step::Step;
use super::{Builder, Requirements, Software};
use crate::diagnostic::{Error, Result, console};
use crate::host::{Command, files, mark, shell};
use crate::recipe::BuildPlace;
use crate::slurm::SBATCH;
use crate::slurm::SRUN;
use crate::slurm::variable;
use batch::BuildJob;
use order::Report;

/// In the job's folder: names the log of the build under way.
const UNDER_WAY: &str = "building";

#[derive(Default)]
pub struct Venue {
    /// The id of the Slurm job that sortie is inside.
    pub allocation: Option<String>,
    /// Builds in a job although neither the site nor the recipe asks for one.
    pub insists_on_job: bool,
    /// Where this process is the build job: its folder.
    own_job: Option<PathBuf>,
    is_stopping: Arc<AtomicBool>,
    /// The packages that ask for a job, and those that they are built on.
    asking: HashSet<String>,
    /// The package at which the chain was stopped, to go on elsewhere.
    stopped_at: Option<String>,
    /// What jobs have built for this call, and the trees that they have just found up to date.
    built: HashSet<PathBuf>,
    vouched: HashSet<PathBuf>,
    /// The keys of the packages that this call and its jobs have brought up to date.
    seen_to: HashSet<String>,
}

impl Node {
    fn asks_for(&self) -> Option<BuildPlace> {
        self.package.request.as_ref().map(|request| request.place.unwrap_or(BuildPlace::Job))
    }
}

impl Venue {
    pub(super) fn note_requests(&mut self, needs: &Needs) {
        for node in needs.packages.iter().filter(|node| node.asks_for() == Some(BuildPlace::Job)) {
            let chain = node.needs.packages.iter().chain([node]);
            self.asking.extend(chain.map(|node| node.name.clone()));
        }
    }

    pub(super) fn has_built(&self, prefix: &Path) -> bool {
        self.built.contains(prefix)
    }

    pub(super) fn note_seen_to(&mut self, key: &str) {
        self.seen_to.insert(key.to_owned());
    }

    pub(super) fn has_seen_to(&self, key: &str) -> bool {
        self.seen_to.contains(key)
    }

    /// A compute node may see other files and variables than this one.
    pub(super) fn vouches_for(&self, step: &Step) -> bool {
        self.vouched.contains(&step.tree.folder)
    }

    pub(super) fn is_build_job(&self) -> bool {
        self.own_job.is_some()
    }
}

impl Builder<'_> {
    /// `salloc` may leave the shell on the login node, where Slurm names no node.
    fn is_on_compute_node(&self) -> bool {
        let is_in_step = self.environment.get(variable::NODE_NAME).is_some();
        self.venue.is_build_job() || (self.venue.allocation.is_some() && is_in_step)
    }

    fn can_hand_over(&self) -> bool {
        self.site.has_slurm() && !self.is_on_compute_node()
    }

    /// Whether this is a login node on which modules and compilers do not work.
    pub(super) fn lacks_modules(&self) -> bool {
        self.site.builds_need_job() && self.can_hand_over()
    }

    fn belongs_elsewhere(&self, node: &Node) -> bool {
        let downloads = node.package.spack.is_some() || node.uses_pip();
        let stays_on_login = !self.site.builds_need_job()
            && match node.asks_for() {
                Some(place) => place == BuildPlace::Login,
                None => downloads && self.site.build.compute_nodes_online == Some(false),
            };
        let Venue { allocation, insists_on_job, asking, .. } = &self.venue;
        let is_wanted = allocation.is_some() || *insists_on_job || asking.contains(&node.name);
        match self.venue.is_build_job() {
            true => stays_on_login,
            false => {
                let is_possible = self.can_hand_over() && (self.dry_run || self.site.is_here());
                self.lacks_modules() || (is_possible && is_wanted && !stays_on_login)
            }
        }
    }

    /// Lets the build of `step` start here, or else stops the chain.
    pub(super) fn admit(&mut self, step: &Step) -> Result<()> {
        match (self.belongs_elsewhere(&step.node), &self.venue.own_job) {
            (true, _) if self.dry_run => {
                self.venue.stopped_at.get_or_insert(step.node.name.clone());
            }
            (true, _) => return Err(self.stop_at(&step.node)),
            _ if self.venue.is_stopping.load(Ordering::Relaxed) => {
                return Err(Error::new("the build job was stopped"));
            }
            (false, Some(folder)) => {
                let log = step.tree.log();
                let _ = files::write_atomic(
                    &folder.join(UNDER_WAY),
                    log.as_os_str().as_encoded_bytes(),
                );
            }
            (false, None) => {}
        }
        Ok(())
    }

    /// An error that only unwinds the chain: whoever began it goes on from `node`.
    pub(super) fn stop_at(&mut self, node: &Node) -> Error {
        self.venue.stopped_at = Some(node.name.clone());
        Error::new(format!("{} cannot be built on this node", node.name))
    }

    /// Lets one job build for all of `wishes`, where `provide` would take one for each.
    pub fn prepare(&mut self, wishes: &[Requirements]) -> Result<()> {
        let may_save_jobs = wishes.len() > 1 && self.can_hand_over() && !self.dry_run;
        if may_save_jobs { self.fulfil(wishes).map(drop) } else { Ok(()) }
    }

    pub(super) fn fulfil(&mut self, wishes: &[Requirements]) -> Result<Vec<Software>> {
        let mut handed_over = Vec::new();
        loop {
            let (mut ready, mut stopped) = (Vec::new(), Vec::new());
            for (index, wish) in wishes.iter().enumerate() {
                let attempt = self.attempt(wish);
                let stop = self.venue.stopped_at.take();
                if stop.is_none() || self.dry_run {
                    ready.push(attempt?);
                }
                stopped.extend(stop.map(|name| (index, name)));
            }
            // This also renews what the login node knows of the modules.
            if self.venue.insists_on_job && self.lacks_modules() && stopped.is_empty() {
                stopped.extend((0..wishes.len()).map(|index| (index, String::new())));
            }
            if stopped.is_empty() || self.only_looks {
                return Ok(ready);
            }
            if stopped == handed_over {
                return Err(Error::new(format!("{} is still out of date after its build job", stopped[0].1))
                    .hint("if the recipe was edited meanwhile, run this again")
                    .hint("otherwise a variable that its options use differs between login and compute nodes"));
            }
            let mut pending = Vec::new();
            for (index, name) in &stopped {
                let chain = self.chain_of(&wishes[*index])?;
                pending.extend(chain.into_iter().skip_while(|node| node.name != *name));
            }
            if self.dry_run {
                self.describe_job(&wishes[stopped[0].0], &pending)?;
                return Ok(ready);
            }
            let open: Vec<Requirements> = stopped.iter().map(|(index, _)| wishes[*index]).collect();
            if self.hand_over(&open, &pending)? {
                handed_over = stopped;
            }
            self.venue.insists_on_job &= !self.lacks_modules();
        }
    }

    fn describe_job(&self, wish: &Requirements, pending: &[Rc<Node>]) -> Result<()> {
        let place = match &self.venue.allocation {
            Some(id) => format!("in allocation {id}"),
            None => format!(
                "in one job: {}",
                shell::join(&self.request_for(wish.target, pending)?.options)
            ),
        };
        console::step("Would", format!("build {place}"));
        Ok(())
    }

    /// Returns false if it only saw an earlier call's job to its end.
    fn hand_over(&mut self, wishes: &[Requirements], pending: &[Rc<Node>]) -> Result<bool> {
        if self.environment.which(SBATCH).is_none() || !self.site.is_here() {
            return Err(Error::new(format!(
                "site `{}` builds in a job, and this machine is not on it",
                self.site.name
            ))
            .hint("run this on the cluster, or add `--dry-run` to see the commands"));
        }
        let folder = self.store.job(self.recipe, &self.site.name);
        let _lock = self.store.lock(&folder, "another build's job")?;
        // While this call waited, another may have had the same built.
        let history = History::read(&self.store, &self.recipe.root)?;
        let is_overtaken = std::mem::replace(&mut self.history, history) != self.history;
        let (report, is_own) = match BuildJob::active_at(&folder, self.environment) {
            Some(earlier) => (earlier.rejoin()?, false),
            None if is_overtaken => (Report::default(), false),
            None => {
                self.freeze_folders(pending)?;
                self.fetch_nodes(pending, |_| false, &mut Vec::new())?;
                if self.site.build.compute_nodes_online == Some(false)
                    && pending.iter().any(|node| node.uses_pip() && self.belongs_elsewhere(node))
                {
                    self.fetch_wheels(wishes, false)?;
                }
                files::remove(&folder)?;
                mark::create_private(&folder)?;
                let order = BuildOrder {
                    snapshots: self.keep_for_job(&folder)?,
                    data: self.data.clone(),
                    fresh: self.fresh.clone(),
                    seen_to: self.venue.seen_to.clone(),
                    ..BuildOrder::of(wishes, &self.testing, self.recipe)?
                };
                order.write(&folder)?;
                (self.start_job(&folder, wishes[0], pending)?, true)
            }
        };
        if let Some(failure) = report.failure {
            return Err(failure.into());
        }
        self.history = History::read(&self.store, &self.recipe.root)?;
        self.loaded.clear();
        self.mpis.clear();
        self.venue.built.extend(report.built);
        self.venue.seen_to.extend(report.seen_to.into_iter().filter(|_| is_own));
        self.venue.vouched.extend(report.trees.into_iter().filter(|_| is_own));
        Ok(is_own)
    }

    fn start_job(
        &mut self,
        folder: &Path,
        wish: Requirements,
        pending: &[Rc<Node>],
    ) -> Result<Report> {
        let sortie = self.store.frozen_sortie(false)?;
        self.note_held([&sortie].into_iter())?;
        let mut command = [
            &*sortie.to_string_lossy(),
            "-C",
            &std::env::current_dir()?.to_string_lossy(),
            "build",
            "--order",
            &folder.to_string_lossy(),
        ]
        .map(str::to_owned)
        .to_vec();
        command.extend(self.site.flags());
        let Some(id) = &self.venue.allocation else {
            let request = self.request_for(wish.target, pending)?;
            self.site.require_account(&request)?;
            let name = self.site.job_name(&format!("{}-build", self.recipe.name).replace('$', "_"));
            return BuildJob::submit(
                folder,
                &name,
                request,
                &command,
                self.site,
                self.environment,
            )?
            .follow();
        };
        console::note(format!("building in allocation {id}, which you already hold"));
        // What `salloc` exports would shape the step as the user's ranks, and not as one build.
        let environment = self.environment.without(|name| {
            crate::slurm::overrides_a_script(name) && !name.starts_with("SLURM_MEM_PER_")
        });
        let status = Command::new(SRUN, &environment)
            .args([&format!("--jobid={id}"), "--nodes=1", "--ntasks=1", "--mpi=none"])
            .args(["--cpu-bind=none", "--quit-on-interrupt"])
            .args(&command)
            .stdout(std::io::stderr())
            .status()?;
        Report::awaited(folder).ok_or_else(|| {
            Error::new(format!("the build in allocation {id} was stopped, with status {status}"))
                .hint("the next build goes on from where it was")
        })
    }

    /// The work of the build job whose folder is `folder`. Returns whether it went well.
    pub fn carry_out(&mut self, order: BuildOrder, folder: &Path) -> Result<bool> {
        self.venue.own_job = Some(folder.to_owned());
        // Slurm signals the compilers too. By outliving them, this gives back its locks, which another
        // node could take only after minutes of silence.
        for signal in [libc::SIGTERM, libc::SIGINT] {
            signal_hook::flag::register(signal, Arc::clone(&self.venue.is_stopping))?;
        }
        Report::forget(folder)?;
        self.testing.clone_from(&order.testing);
        self.data.clone_from(&order.data);
        (self.fresh, self.venue.seen_to) = (order.fresh.clone(), order.seen_to.clone());
        let outcome = self.take_kept(&order.snapshots).and_then(|()| {
            order.for_each_wish(self.recipe, self.site, |wish| {
                let attempt = self.attempt(wish).map(drop);
                self.venue.stopped_at.take().map_or(attempt, |_| Ok(()))
            })
        });
        let built = self.packages().filter(|package| package.built);
        let report = Report {
            built: built.map(|package| package.prefix.clone()).collect(),
            trees: self.done.keys().cloned().collect(),
            seen_to: self.venue.seen_to.clone(),
            failure: outcome.as_ref().err().map(Into::into),
        };
        let written = report.write(folder);
        written.map_err(|unwritten| outcome.clone().err().unwrap_or(unwritten))?;
        Ok(outcome.is_ok())
    }
}
