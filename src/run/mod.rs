//! From a recipe's jobs to runs: plan, build, write each run's folder, submit and follow.

mod allocation;
mod arguments;
mod binding;
mod building;
mod chain;
mod check;
mod compose;
mod container;
mod create;
mod doubts;
mod finding;
mod freezing;
mod frozen_inputs;
mod inputs;
mod interactive;
mod no_mpi;
mod options;
mod pack;
mod plan;
mod profiler_choice;
mod profiling;
mod program;
mod python;
pub mod removal;
mod resume;
mod shell;
mod standalone;
mod starter;
mod stdin;
mod subject;
mod submit;
mod trial;
mod unchanged;
mod watch;

use std::path::Path;

pub use building::ProjectBuilder;
pub use compose::Draft;
pub use container::answer as survey_container;
pub use finding::{mention_strays, runs_of};
pub use interactive::{AllocOptions, Interactive};
pub use plan::PlannedPoint;
pub use resume::resume;
pub use stdin::Stdin;
pub use unchanged::verify;
pub use watch::{show_verdict, watch};

use crate::build::BuildMode;
use crate::diagnostic::{Error, Result, console};
use crate::host::Environment;
use crate::recipe::{Recipe, Sweep};
use crate::record::{Run, Runs};
use crate::shape::Shape;
use crate::site::{Config, Site};
use crate::slurm::SBATCH;
use allocation::Allocation;
use compose::Composer;

/// A project on a site.
pub struct Workspace<'a> {
    pub recipe: Recipe,
    pub site: Site,
    pub config: Config,
    pub environment: &'a Environment,
    /// Where the user is, which need not be the recipe's folder.
    pub folder: &'a Path,
    allocation: Option<Allocation>,
    /// The tests of packages whose software is being built.
    open_trials: std::cell::RefCell<Vec<String>>,
}

/// What `sortie run` was asked for.
#[derive(Debug, Default)]
pub struct RunOptions {
    pub jobs: Vec<String>,
    /// Added to each job's command; with no job, the command itself.
    pub arguments: Vec<String>,
    /// What the call itself has on its standard input.
    pub stdin: Option<Stdin>,
    pub sweep: Sweep,
    /// Rules whose findings do not count.
    pub allow: Vec<crate::check::Rule>,
    /// A warning stops the run, as an error does.
    pub strict: bool,
    pub profiler: Option<String>,
    /// Empty for all.
    pub profiled_ranks: Vec<crate::job::RankRange>,
}

impl RunOptions {
    /// With no flags but those of `shape`.
    pub fn of(jobs: Vec<String>, shape: Shape) -> Self {
        Self { jobs, sweep: Sweep::of(shape), ..Self::default() }
    }

    /// Whether it is for a command of its own, rather than for the recipe's jobs.
    pub fn is_ad_hoc(&self) -> bool {
        self.jobs.is_empty() && !self.arguments.is_empty()
    }
}

impl<'a> Workspace<'a> {
    pub fn new(
        recipe: Recipe,
        site: Site,
        config: Config,
        environment: &'a Environment,
        folder: &'a Path,
    ) -> Self {
        let allocation = Allocation::around(&site, environment);
        Self {
            recipe,
            site,
            config,
            environment,
            folder,
            allocation,
            open_trials: Default::default(),
        }
    }

    fn runs_folder(&self) -> std::path::PathBuf {
        Runs::folder(&self.recipe.root, &self.config.runs_dir(&self.site.name))
    }

    /// The runs that `order` would make. Nothing is changed.
    pub fn rehearse(&self, order: &RunOptions) -> Result<Vec<Draft>> {
        let planned = self.plan(order)?;
        if let Err(missing) = self.require_accounts(&planned) {
            console::warn(&missing);
        }
        let mut composer = Composer::new(self, order, self.builder(BuildMode::DryRun)?);
        composer.build(&planned)?;
        let drafts =
            composer.drafts(&planned, &finding::runs_as_noted(&self.recipe.root, &self.config))?;
        self.vet(&drafts, &planned, &composer, order)?;
        submit::announce(self, drafts.iter().map(|draft| &draft.record), true);
        Ok(drafts)
    }

    /// Builds what is stale, makes the runs and hands them over. An error after the first has been
    /// handed over comes with those that were.
    pub fn start(&self, order: &RunOptions) -> Result<(Vec<Run>, Option<Error>)> {
        let planned = self.plan(order)?;
        self.require_accounts(&planned)?;
        if self.site.has_slurm() && self.environment.which(SBATCH).is_none() {
            return Err(Error::new(format!(
                "site `{}` uses Slurm, and this machine has no `sbatch`",
                self.site.name
            ))
            .hint("run this on the cluster, or add `--dry-run` to see the script"));
        }
        self.require_profilers(order, &planned)?;
        let folder = self.runs_folder();
        let mut builder = self.builder(BuildMode::Build)?.with_git_state();
        builder.note_runs_folder(&folder)?;
        let project = runs_of(&self.recipe.root, &self.config, Some(&folder));
        let mut composer = Composer::new(self, order, builder);
        composer.build(&planned)?;
        let lock = Runs::lock(&folder)?;
        let drafts = composer.drafts(&planned, &project)?;
        self.vet(&drafts, &planned, &composer, order)?;
        submit::announce(self, drafts.iter().map(|draft| &draft.record), false);
        composer.builder.note_held(drafts.iter().flat_map(|draft| &draft.record.holds))?;
        let runs = create::create(&composer, drafts, project.checkout)?;
        drop((lock, composer));
        submit::submit(self, runs)
    }

    fn require_accounts(&self, planned: &[PlannedPoint]) -> Result<()> {
        let mut requests =
            planned.iter().map(|point| &point.target.request).filter(|_| self.allocation.is_none());
        requests.try_for_each(|request| self.site.require_account(request))
    }
}
